//! Runs one case against its own server and receiver, and records what happened.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use lastwords::BoxError;
use opentelemetry_proto::tonic::trace::v1::ResourceSpans;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::{
    cases::{Case, Policy, STORM, Stack},
    client::{Client, Timed},
    options::Options,
    process::{self, Server},
    receiver::{Receiver, Trace, traces},
};

const BOOT: Duration = Duration::from_secs(30);
/// The least time that a trace or a fresh worker has to turn up, beyond the batch delay.
const SETTLE: Duration = Duration::from_secs(3);
/// The healthy requests that are sent during a storm.
const HEALTHY: u32 = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Afterwards {
    FreshWorker,
    SameWorker,
    NoAnswer,
}

pub struct Trial {
    pub case: Case,
    pub answers: Vec<Timed>,
    /// The answers to the healthy requests of a storm.
    pub others: Vec<Timed>,
    pub last_sent: SystemTime,
    pub afterwards: Afterwards,
    pub traces: Vec<Trace>,
    #[cfg_attr(not(feature = "forward"), expect(dead_code))]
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
    let client = Client::new(base, options.patience);
    let first = timeout(BOOT, client.pid()).await.ok().flatten().ok_or("no worker answered")?;

    let mut answers = Vec::new();
    let mut others = Vec::new();
    let mut last_sent = SystemTime::now();
    if case.is_storm {
        (answers, others) = storm(&client, case.route, options.timeout).await;
    } else {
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
            let (answer, killed) = tokio::join!(client.ask(case.route), kill);
            killed?;
            answers.push(answer);
        }
    }

    let mut afterwards = Afterwards::NoAnswer;
    let replaced = async {
        while afterwards != Afterwards::FreshWorker {
            afterwards = match client.pid().await {
                Some(pid) if pid == first => Afterwards::SameWorker,
                Some(_) => Afterwards::FreshWorker,
                None => Afterwards::NoAnswer,
            };
            sleep(Duration::from_millis(100)).await;
        }
    };
    let settled = async { tokio::join!(replaced, receiver.wait_for_server_spans(answers.len())) };
    let _ = timeout(options.patience.max(SETTLE) + options.batch_delay, settled).await;
    // Children may travel in the batch after their server span.
    sleep(options.batch_delay * 2).await;

    // Taken while the server still runs, so that neither stack gains from how it is stopped.
    let exported = receiver.received();
    Ok(Trial { case, answers, others, last_sent, afterwards, traces: traces(&exported), exported })
}

/// The answers to [`STORM`] requests for `route`, and to the healthy ones that follow them over about
/// two timeouts. Each list is sorted, so that equal answers are together and the slowest of them is last.
async fn storm(client: &Client, route: &str, timeout: Duration) -> (Vec<Timed>, Vec<Timed>) {
    let blocking = join_all((0..STORM).map(|_| client.ask(route)));
    let healthy = join_all((0..HEALTHY).map(async |n| {
        sleep(timeout / 4 + timeout * 2 * n / HEALTHY).await;
        client.ask("/pid").await
    }));
    let (mut blocking, mut healthy) = tokio::join!(blocking, healthy);
    blocking.sort();
    healthy.sort();
    (blocking, healthy)
}
