//! The layer alone, around a plain hyper service.
//!
//! ```sh
//! LASTWORDS_SERVICE_TIMEOUT=1 LASTWORDS_TERM_ON_TIMEOUT=1 cargo run --example plain_hyper
//! curl -i localhost:3000/slow
//! ```

use std::{convert::Infallible, env, pin::pin, process::ExitCode, time::Duration};

use http_body_util::Full;
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::{rt::TokioIo, server::graceful::GracefulShutdown};
use lastwords::{BoxError, RequestBody, Settings, TimeoutLayer, Worker};
use tokio::net::TcpListener;
use tower::Layer;
use tracing_subscriber::prelude::*;

/// `RequestBody` lets the layer charge a slow upload to the client. For a handler that must have
/// `Request<Incoming>`, there is `TimeoutLayer::keep_body`.
async fn handle(request: Request<RequestBody<Incoming>>) -> Result<Response<Full<Bytes>>, Infallible> {
    if request.uri().path() == "/slow" {
        tokio::time::sleep(Duration::from_secs(600)).await;
    }
    Ok(Response::new("hello".into()))
}

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    let (worker, telemetry) = (Worker::new(Settings::new().with_env()?), lastwords::otel::from_env()?);
    tracing_subscriber::registry().with(telemetry.layer()).init();
    telemetry.attach(&worker);
    worker.own_process()?;

    let service = TimeoutLayer::for_worker(&worker).layer(service_fn(handle));
    let listener = TcpListener::bind(env::var("LASTWORDS_LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    eprintln!("listening on {}", listener.local_addr()?);

    let (connections, mut draining) = (GracefulShutdown::new(), pin!(worker.draining()));
    loop {
        tokio::select! {
            () = &mut draining => break,
            accepted = listener.accept() => {
                let connection = http1::Builder::new().serve_connection(TokioIo::new(accepted?.0), service.clone());
                tokio::spawn(connections.watch(connection));
            }
        }
    }
    drop(listener);
    connections.shutdown().await;
    Ok(worker.finish().await)
}
