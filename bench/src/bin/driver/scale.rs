//! Whether anything grows faster than its job.

use std::{hint::black_box, net::SocketAddr, process::Command, time::Instant};

use anyhow::{Result, ensure};
use futures_util::{FutureExt, TryStreamExt, stream};
use http::Request;
use http_body_util::BodyExt;
use lastwords::{Observation, Settings, TimeoutLayer, Worker, client::Connector};
use lastwords_bench::{
    cases::Case,
    ring::{Handler, Ring},
    stack,
};
use nix::{sys::signal::Signal, unistd::Pid};
use serde_json::Value;
use tokio::{runtime::Builder, time::timeout};
use tower::Layer;

use crate::{
    Options, client,
    process::{PATIENCE, Process, Server, server},
    procfs,
    receiver::Receiver,
    report::{median, ratio, row, table},
    rolling::{ANY_PORT, instance},
};

/// The growth allowed to a job that stays the same, for caches and noise.
const FLAT: f64 = 1.5;
const LINEAR: f64 = 10.0;

pub fn run(options: &Options) -> Result<()> {
    let (rounds, requests) = options.size((3, 20_000), (1, 2_000));
    let receiver = Receiver::start()?;
    table(
        "At ten times the size",
        &format!("Medians of {rounds} rounds. The ratio is of the larger size's cost to the usual one's."),
        "work | sizes | usual | ten times | ratio | target",
    );
    let compare = |name: &str,
                   usual: usize,
                   most: f64,
                   measure: &dyn Fn(usize) -> Result<f64>|
     -> Result<()> {
        let pairs = (0..rounds).map(|_| Ok((measure(usual)?, measure(10 * usual)?)));
        let (small, large): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
        let (small, large) = (median(&small), median(&large));
        row!("{name} | {usual}, {} | {small:.2} | {large:.2} | {}", 10 * usual, ratio(large, small, most));
        Ok(())
    };
    compare("routes with a budget each: server µs a request", 100, FLAT, &|routes| {
        over_routes(&mut server(stack::RUN), routes, requests)
    })?;
    compare("routes with metrics: server µs a request", 100, FLAT, &|routes| {
        let mut command = receiver.server(stack::TRACED);
        command.env("OTEL_TRACES_SAMPLER", "always_off").env("OTEL_METRIC_EXPORT_INTERVAL", "250");
        over_routes(&mut command, routes, requests)
    })?;
    compare("observers: µs a request, their reading included", 1, LINEAR, &observed)?;
    compare("requests at once in the connector: client µs a request", 100, FLAT, &|at_once| {
        let server = Server::start(&mut server(stack::RUN))?;
        micros_each(&[Pid::this()], server.address, &["/hello".to_owned()], at_once, requests)
    })?;
    compare("requests in flight: ms for `/status`", options.size(1_000, 100), LINEAR, &status)?;
    compare("requests in flight: ms for the first `/stacks`", options.size(1_000, 100), LINEAR, &stacks)?;
    compare("jobs at once: µs a job", 1_000, FLAT, &jobs)?;
    compare("recorders of dead workers: ms until ready", 1, FLAT, &|dead| over_recorders(&receiver, dead))?;
    compare("workers: ms until all are ready", 1, LINEAR, &|workers| {
        start_up(receiver.server(stack::TRACED).env("LASTWORDS_WORKERS", workers.to_string()), workers)
    })?;
    compare("routes with a budget each: ms until ready", 100, LINEAR, &|routes| {
        start_up(receiver.server(stack::TRACED).env(stack::ROUTES, routes.to_string()), 1)
    })
}

fn over_routes(command: &mut Command, routes: usize, requests: usize) -> Result<f64> {
    let server = Server::start(command.env(stack::ROUTES, routes.to_string()))?;
    let paths: Vec<_> = (0..routes).map(|number| format!("/route/{number}")).collect();
    micros_each(&server.process.family()?, server.address, &paths, 64, requests)
}

/// The CPU that `pids` take for a request through the connector, once every path has been asked for.
fn micros_each(
    pids: &[Pid],
    address: SocketAddr,
    paths: &[String],
    at_once: usize,
    count: usize,
) -> Result<f64> {
    let measure = async {
        let connector = Connector::builder(format!("http://{address}").parse()?).connect().await?;
        let get = async |path: &String| {
            let response = connector.send(Request::get(path).body(String::new())?).await?;
            ensure!(response.status().is_success(), "GET {path} was answered {}", response.status());
            response.into_body().collect().await?;
            Ok(())
        };
        let send = |count| {
            stream::iter(paths.iter().cycle().take(count).map(Ok)).try_for_each_concurrent(at_once, get)
        };
        send(paths.len().max(at_once)).await?;
        let before = procfs::cpu(pids)?;
        send(count).await?;
        Ok((procfs::cpu(pids)? - before).as_secs_f64() * 1e6 / count as f64)
    };
    Builder::new_current_thread().enable_all().build()?.block_on(async { timeout(PATIENCE, measure).await? })
}

fn observed(observers: usize) -> Result<f64> {
    // Few enough at a time that no observer misses a step.
    const BATCH: u64 = 250;
    const BATCHES: u64 = 200;
    let worker = Worker::new(Settings::new());
    let mut observers: Vec<_> = (0..observers).map(|_| worker.observe()).collect();
    let service = TimeoutLayer::for_worker(&worker).layer(Handler { suspends: false });
    let mut ring = Ring::new(service, Case { realistic: true, ..Case::SIMPLEST });
    let began = Instant::now();
    for _ in 0..BATCHES {
        ring.turn(BATCH);
        for observer in &mut observers {
            while let Some(step) = observer.next().now_or_never() {
                ensure!(matches!(black_box(step), Some(Observation::Request(_))), "an observer fell behind");
            }
        }
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 / (BATCH * BATCHES) as f64)
}

fn status(in_flight: usize) -> Result<f64> {
    let (server, probes) = instance(ANY_PORT, ANY_PORT)?;
    let _crowd = client::crowd(server.address, "/hang", in_flight)?;
    client::starts(server.address, in_flight)?;
    let sample = |_| {
        let began = Instant::now();
        let body = client::get(probes, "/status")?;
        let millis = began.elapsed().as_secs_f64() * 1e3;
        let status: Value = serde_json::from_str(&body)?;
        ensure!(status["workers"][0]["in_flight"] == in_flight, "expected {in_flight} in flight: {body}");
        Ok(millis)
    };
    Ok(median(&(0..21).map(sample).collect::<Result<Vec<_>>>()?))
}

fn stacks(in_flight: usize) -> Result<f64> {
    let (server, probes) = instance(ANY_PORT, ANY_PORT)?;
    let _crowd = client::crowd(server.address, "/hang", in_flight)?;
    client::starts(server.address, in_flight)?;
    let began = Instant::now();
    let page = client::get(probes, "/stacks")?;
    let millis = began.elapsed().as_secs_f64() * 1e3;
    ensure!(page.contains(&format!("{in_flight}× GET /hang")), "not every request is in one group: {page}");
    Ok(millis)
}

/// Each is pending once.
fn jobs(at_once: usize) -> Result<f64> {
    const JOBS: usize = 200_000;
    let worker = Worker::new(Settings::new());
    let job = |()| worker.job("job", PATIENCE, tokio::task::yield_now());
    let all = stream::iter(std::iter::repeat_n(Ok(()), JOBS)).try_for_each_concurrent(at_once, job);
    let began = Instant::now();
    Builder::new_current_thread().enable_all().build()?.block_on(all)?;
    Ok(began.elapsed().as_secs_f64() * 1e6 / JOBS as f64)
}

/// Starts a server on a folder that `dead` workers were killed in, each with spans that it had not exported.
fn over_recorders(receiver: &Receiver, dead: usize) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let command = || {
        let mut command = receiver.server(stack::TRACED);
        command.env("LASTWORDS_RECORDER_DIR", folder.path()).env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2000");
        command
    };
    let killed = (0..dead).map(|_| Server::start(command().env("OTEL_BSP_SCHEDULE_DELAY", "600000")));
    let killed = killed.collect::<Result<Vec<_>>>()?;
    killed.iter().try_for_each(|server| client::get(server.address, "/spans/1000").map(drop))?;
    killed.iter().try_for_each(|server| server.process.signal(Signal::SIGSTOP))?;
    drop(killed);
    start_up(&mut command(), 1)
}

fn start_up(command: &mut Command, workers: usize) -> Result<f64> {
    let began = Instant::now();
    let process = Process::start(command)?;
    (0..workers).try_for_each(|_| process.logged("is ready").map(drop))?;
    Ok(began.elapsed().as_secs_f64() * 1e3)
}
