//! The connector against real HTTP/2 servers on loopback.

mod connecting;
mod notice;
mod requests;
mod server;

use std::{future::poll_fn, time::Duration};

use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tower::{Service, ServiceExt};

use self::server::{Server, channel_body, events};
use super::{Builder, Connector, Error, State};

const SOON: Duration = Duration::from_millis(1);
/// Longer than [`within`] waits, so a test that passes did not wait for it.
const LONG: Duration = Duration::from_secs(600);

async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("the awaited event never came")
}

async fn reaches(connector: &Connector, wanted: State) {
    let mut states = connector.states();
    within(async { while states.next().await.expect("closed first") != wanted {} }).await;
}

fn get(path: &str) -> Request<Body> {
    Request::get(path).body(Body::empty()).unwrap()
}

fn post(path: &str, body: impl Into<Body>) -> Request<Body> {
    Request::post(path).body(body.into()).unwrap()
}

async fn text(response: Response<super::ResponseBody>) -> String {
    String::from_utf8(within(response.into_body().collect()).await.unwrap().to_bytes().into()).unwrap()
}

async fn fetch(connector: &Connector, request: Request<Body>) -> Result<String, Error> {
    Ok(text(within(connector.clone().oneshot(request)).await?).await)
}

async fn worker(connector: &Connector) -> String {
    fetch(connector, get("/worker")).await.unwrap()
}

async fn ready(connector: &mut Connector) -> Result<(), Error> {
    within(poll_fn(|cx| Service::<Request<Body>>::poll_ready(connector, cx))).await
}

async fn listen() -> (TcpListener, Builder) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    (listener, Connector::builder(origin.parse().unwrap()))
}
