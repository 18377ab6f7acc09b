//! How late the 503 is, and how soon a worker that has timed out is gone.

use std::{
    io::Read,
    net::SocketAddr,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use lastwords_bench::stack;
use tokio::{io::AsyncReadExt, net::TcpStream, runtime::Builder, task::JoinSet, time::timeout};

use crate::{
    Options, client,
    process::{PATIENCE, Server, gone, until},
    receiver::Receiver,
    report::{median, quantile, ratio, row, table, verdict},
};

const UNAVAILABLE: &[u8; 12] = b"HTTP/1.1 503";

#[derive(Clone, Copy)]
struct Trial {
    route: &'static str,
    together: usize,
    budget: Duration,
    /// Crowds sent to each server, one after the other.
    repeats: usize,
}

#[derive(Default)]
struct Answers {
    late_millis: Vec<f64>,
    timeouts: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let receiver = Receiver::start()?;
    let (budget, together) = (Duration::from_millis(20), options.size(10_000, 1_000));
    let one = Trial { route: "/hang", together: 1, budget, repeats: options.size(70, 10) };
    let crowd = Trial { together, budget: Duration::from_millis(700), repeats: 1, ..one };
    let blocked = Trial { route: "/block", repeats: options.size(7, 2), ..one };
    let (plain, traced) = ([stack::RUN, stack::TOWER_HTTP], [stack::TRACED, stack::USUAL]);

    table(
        "Lateness of the 503",
        "Milliseconds from the handler's start plus the budget until the client has the status line: \
         median / p99. Ours writes a note for each, in a crowd after the answers. The ratio is of the p99s.",
        "requests | samples | lastwords | tower-http | 503s, ours / theirs | ratio | target",
    );
    for (name, trial, stacks) in [
        ("1".to_owned(), one, plain),
        ("1, traced".to_owned(), one, traced),
        (format!("{together} together"), crowd, plain),
        (format!("{together} together, traced"), crowd, traced),
        (format!("1 that blocks its thread for {:?}", stack::BLOCK), blocked, plain),
    ] {
        if !name.contains(&options.only) {
            continue;
        }
        let mut sides: [Answers; 2] = Default::default();
        for _ in 0..options.rounds(3) {
            for (stack, answers) in stacks.iter().zip(&mut sides) {
                let millis = trial.budget.as_millis().to_string();
                receiver.take();
                let server = Server::start(receiver.server(stack).env(stack::BUDGET_MS, millis))?;
                (0..trial.repeats).try_for_each(|_| trial.send(server.address, answers))?;
                if *stack == stack::TRACED {
                    // A crowd comes with two other requests, and one showed the server to be up.
                    let count = ((trial.together + 2) * trial.repeats + 1) as u64;
                    until("every note has arrived", || Ok(receiver.spans() >= count))?;
                }
            }
        }
        ensure!(sides[0].timeouts == sides[0].late_millis.len(), "not every answer was a 503");
        let [ours, theirs] = sides.each_ref().map(|side| quantile(&side.late_millis, 0.99));
        let [our_median, their_median] = sides.each_ref().map(|side| median(&side.late_millis));
        row!(
            "{name} | {} | {our_median:.2} / {ours:.2} | {their_median:.2} / {theirs:.2} | {} / {} | {}",
            sides[0].late_millis.len(),
            sides[0].timeouts,
            sides[1].timeouts,
            ratio(ours, theirs, 1.0)
        );
    }
    match "gone".contains(&options.only) {
        true => retirement(&receiver, options.size(15, 2)),
        false => Ok(()),
    }
}

impl Trial {
    fn send(self, address: SocketAddr, answers: &mut Answers) -> Result<()> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let _context = runtime.enter();
        let mut readers = JoinSet::new();
        for (number, stream) in client::crowd(address, self.route, self.together)?.into_iter().enumerate() {
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream)?;
            readers.spawn(async move {
                let mut status = [0; UNAVAILABLE.len()];
                stream.read_exact(&mut status).await?;
                // The stream stays open, because closing it would delay the others' answers.
                anyhow::Ok((number, SystemTime::now(), status, stream))
            });
        }
        let arrivals = runtime.block_on(timeout(PATIENCE, readers.join_all()))?;
        let starts = client::starts(address, self.together)?;
        for arrival in arrivals {
            let (number, at, status, _) = arrival?;
            let served = at.duration_since(starts[number])?;
            answers.late_millis.push((served.as_secs_f64() - self.budget.as_secs_f64()) * 1e3);
            answers.timeouts += usize::from(status == *UNAVAILABLE);
        }
        if self.route == "/block" {
            thread::sleep(stack::BLOCK.saturating_sub(starts[0].elapsed()?));
        }
        Ok(())
    }
}

fn retirement(receiver: &Receiver, samples: usize) -> Result<()> {
    let sample = |stack, budget: Duration| -> Result<f64> {
        let mut command = receiver.server(stack);
        command.env(stack::BUDGET_MS, budget.as_millis().to_string()).env("LASTWORDS_TERM_ON_TIMEOUT", "1");
        // A new server each time, because replacements in a row are slowed on purpose.
        let server = Server::start(&mut command)?;
        let worker = server.worker()?;
        receiver.take();
        let mut stream = client::crowd(server.address, "/hang", 1)?.remove(0);
        let deadline = Instant::now() + budget;
        let mut status = [0; UNAVAILABLE.len()];
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_exact(&mut status)?;
        drop(stream);
        gone(worker)?;
        let millis = deadline.elapsed().as_secs_f64() * 1e3;
        ensure!(status == *UNAVAILABLE, "the request did not time out");
        // Two requests for `/hello` came before the one that hung.
        ensure!(stack != stack::TRACED || receiver.spans() == 3, "the worker left before its spans arrived");
        Ok(millis)
    };
    table(
        "From the last timeout until the worker is gone",
        &format!(
            "Milliseconds from the deadline until the supervisor has reaped the worker, over {samples} \
             servers. That includes the successor's boot and the flush. Debug information is read from \
             half the budget on, so with the shorter one the note still waits for that."
        ),
        "telemetry | budget | median | worst | target",
    );
    let stacks = [("off", stack::RUN), ("on", stack::TRACED)];
    for (budget, (name, stack)) in [500, 100].into_iter().flat_map(|millis| stacks.map(|it| (millis, it))) {
        let budget = Duration::from_millis(budget);
        let millis = (0..samples).map(|_| sample(stack, budget)).collect::<Result<Vec<_>>>()?;
        let (median, worst) = (median(&millis), quantile(&millis, 1.0));
        row!("{name} | {budget:?} | {median:.1} | {worst:.1} | {}", verdict("under 50", median < 50.0));
    }
    Ok(())
}
