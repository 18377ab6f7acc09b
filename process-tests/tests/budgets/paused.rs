//! What the tests on tokio's paused clock share.

use std::{fmt::Debug, future::pending, thread, time::Duration};

use axum::{
    body::Body,
    extract::Request,
    response::Response,
    routing::{MethodRouter, any},
};
use http_body_util::BodyExt;
use lastwords::{Observation, Observer, RequestEvent, Settings, Worker};
use tokio::{sync::oneshot, time::Instant};
use tower::{Service, ServiceExt};

use crate::support::PATIENCE;

pub const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Its `service_timeout` is the default, 15 s, unless `settings` has another.
pub fn worker(settings: Settings) -> Worker {
    let worker = Worker::new(settings);
    worker.follow_tokio_clock();
    worker
}

/// Answers after this many seconds.
pub fn napping(time: u64) -> MethodRouter {
    any(async move || tokio::time::sleep(seconds(time)).await)
}

/// Outlasts every budget.
pub fn hanging() -> MethodRouter {
    napping(1_000_000)
}

pub fn request(path: &str, headers: &[(&str, &str)]) -> Request {
    let builder = headers.iter().fold(Request::get(path), |it, (name, value)| it.header(*name, *value));
    builder.body(Body::empty()).unwrap()
}

/// A body that comes after `time`, or never.
pub fn upload(path: &str, time: Option<Duration>) -> Request {
    let body = Body::from_stream(futures_util::stream::once(async move {
        match time {
            Some(time) => tokio::time::sleep(time).await,
            None => pending().await,
        }
        Ok::<_, axum::Error>("body")
    }));
    Request::post(path).body(body).unwrap()
}

/// The status, and the seconds it took on the paused clock.
pub async fn timed(
    app: impl Service<Request, Response = Response, Error: Debug>,
    request: Request,
) -> (u16, u64) {
    let started = Instant::now();
    let response = app.oneshot(request).await.unwrap();
    (response.status().as_u16(), started.elapsed().as_secs())
}

pub async fn get(
    app: &(impl Service<Request, Response = Response, Error: Debug> + Clone),
    path: &str,
) -> (u16, u64) {
    timed(app.clone(), request(path, &[])).await
}

pub async fn text(response: Response) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

/// Waits in real time, for what comes from another thread. A paused clock would give up at once.
pub async fn patiently<T>(future: impl Future<Output = T>) -> T {
    let (alarm, rung) = oneshot::channel::<()>();
    let (_waiting, done) = std::sync::mpsc::channel::<()>();
    thread::spawn(move || drop((done.recv_timeout(PATIENCE), alarm)));
    tokio::select! {
        output = future => output,
        _ = rung => panic!("gave up waiting"),
    }
}

pub async fn next_event(observer: &mut Observer) -> RequestEvent {
    match patiently(observer.next()).await {
        Some(Observation::Request(event)) => event,
        other => panic!("expected a request's step, and got {other:?}"),
    }
}
