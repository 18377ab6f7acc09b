//! Runs one case against its own server and receiver, and records what happened.

use std::time::{Duration, Instant, SystemTime};

use lastwords::BoxError;
use opentelemetry_proto::tonic::trace::v1::ResourceSpans;
use reqwest::{Client, StatusCode};
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::{
    cases::{Case, Policy, Stack},
    options::Options,
    process::{self, Server},
    receiver::{Receiver, Trace, traces},
};

const BOOT: Duration = Duration::from_secs(10);
/// How long a trace or a fresh worker has to turn up, beyond the batch delay.
const SETTLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Status(StatusCode),
    HangUp,
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Afterwards {
    FreshWorker,
    SameWorker,
    NoAnswer,
}

pub struct Trial {
    pub case: Case,
    pub answers: Vec<(Answer, Duration)>,
    pub last_sent: SystemTime,
    pub afterwards: Afterwards,
    pub traces: Vec<Trace>,
    pub exported: Vec<ResourceSpans>,
}

pub async fn run(case: Case, options: &Options) -> Result<Trial, BoxError> {
    let label = format!("{} on {}", case.name, case.stack.name());
    let trial = async {
        let receiver = Receiver::start().await?;
        let server = Server::start(case.settings(options, &receiver.endpoint)).await?;
        let trial = observe(case, options, &format!("http://{}", server.address), &receiver).await;
        server.stop().await?;
        trial
    };
    trial.await.map_err(|error: BoxError| format!("{label}: {error}").into())
}

async fn observe(case: Case, options: &Options, base: &str, receiver: &Receiver) -> Result<Trial, BoxError> {
    // A connection for each request, so that the last one meets whichever worker accepts by then.
    let client = Client::builder().no_proxy().pool_max_idle_per_host(0).build()?;
    let first = timeout(BOOT, pid(&client, base)).await.ok().flatten().ok_or("no worker answered")?;

    let url = format!("{base}{}?ms={}", case.route, (options.timeout * 3).as_millis());
    let mut answers = Vec::new();
    let mut last_sent = SystemTime::now();
    for _ in 0..case.requests() {
        last_sent = SystemTime::now();
        // lastwords' supervisor has no reason to kill this worker, so the signal comes from here.
        let kill = async {
            if (case.stack, case.policy) == (Stack::Lastwords, Policy::Kill) {
                sleep(options.timeout).await;
                process::signal(first, Signal::KILL)?;
            }
            Ok::<_, BoxError>(())
        };
        let (answer, killed) = tokio::join!(ask(&client, &url, options.patience), kill);
        killed?;
        answers.push(answer);
    }

    let mut afterwards = Afterwards::NoAnswer;
    let replaced = async {
        while afterwards != Afterwards::FreshWorker {
            afterwards = match pid(&client, base).await {
                Some(pid) if pid == first => Afterwards::SameWorker,
                Some(_) => Afterwards::FreshWorker,
                None => Afterwards::NoAnswer,
            };
            sleep(Duration::from_millis(100)).await;
        }
    };
    let settled = async { tokio::join!(replaced, receiver.wait_for_server_spans(answers.len())) };
    let _ = timeout(SETTLE + options.batch_delay, settled).await;
    // Children may travel in the batch after their server span.
    sleep(options.batch_delay * 2).await;

    // Taken while the server still runs, so that neither stack gains from how it is stopped.
    let exported = receiver.received();
    Ok(Trial { case, answers, last_sent, afterwards, traces: traces(&exported), exported })
}

async fn ask(client: &Client, url: &str, patience: Duration) -> (Answer, Duration) {
    let start = Instant::now();
    let answer = match timeout(patience, client.get(url).send()).await {
        Ok(Ok(response)) => Answer::Status(response.status()),
        Ok(Err(_)) => Answer::HangUp,
        Err(_) => Answer::Nothing,
    };
    (answer, start.elapsed())
}

async fn pid(client: &Client, base: &str) -> Option<u32> {
    client.get(format!("{base}/pid")).send().await.ok()?.text().await.ok()?.parse().ok()
}
