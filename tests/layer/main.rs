//! The layer in this process, on stacks other than axum's.

#[path = "../support/mod.rs"]
mod support;

use std::{convert::Infallible, future::pending, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use lastwords::{Observation, Phase, Reason, RequestState, Settings, TimeoutLayer, Worker};
use support::Client;
use tower::{Layer, ServiceExt};

fn simulated(settings: Settings) -> Worker {
    let worker = Worker::new(settings);
    worker.follow_tokio_clock();
    worker
}

async fn time_out<B: Default + 'static>(layer: &TimeoutLayer) -> Response<B> {
    let hanging = tower::service_fn(|_: Request<()>| pending::<Result<Response<B>, Infallible>>());
    layer.layer(hanging).oneshot(Request::new(())).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn timeout_has_its_text_in_the_common_body_types() {
    const TEXT: &str = "the request timed out\n";
    let layer = TimeoutLayer::for_worker(&simulated(Settings::new()));
    assert_eq!(time_out::<String>(&layer).await.body(), TEXT);
    assert_eq!(time_out::<Full<Bytes>>(&layer).await.collect().await.unwrap().to_bytes(), TEXT);
    assert_eq!(
        time_out::<BoxBody<Bytes, hyper::Error>>(&layer).await.collect().await.unwrap().to_bytes(),
        TEXT
    );
    assert_eq!(time_out::<()>(&layer).await.status(), 503);
}

#[tokio::test(start_paused = true)]
async fn service_error_passes_through_uncounted() {
    let worker = simulated(Settings::new());
    let failing = tower::service_fn(async |_: Request<()>| Err::<Response<String>, _>("no"));
    let result = TimeoutLayer::for_worker(&worker).layer(failing).oneshot(Request::new(())).await;
    assert_eq!((result.unwrap_err(), worker.timeouts(), worker.in_flight()), ("no", 0, 0));
}

#[tokio::test(start_paused = true)]
async fn clones_and_separate_layers_of_a_worker_share_its_count() {
    let worker = simulated(Settings::new().term_on_timeout(3));
    let layer = TimeoutLayer::for_worker(&worker);
    time_out::<()>(&layer).await;
    time_out::<()>(&layer.clone()).await;
    assert_eq!((worker.timeouts(), worker.phase()), (2, Phase::Serving));

    time_out::<()>(&TimeoutLayer::for_worker(&worker)).await;
    worker.draining().await;
    assert_eq!(worker.reason(), Some(Reason::Threshold));
}

#[tokio::test]
async fn pipelined_request_behind_an_unread_response_does_not_count() {
    let worker = Worker::new(Settings::new().service_timeout(Duration::from_millis(500)).term_on_timeout(1));
    let mut observer = worker.observe();
    let larger_than_any_buffer =
        async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(vec![0; 64 << 20]))));
    let service = TimeoutLayer::for_worker(&worker).layer(service_fn(larger_than_any_buffer));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = Client::connect(listener.local_addr().unwrap()).unwrap();
    let stream = TokioIo::new(listener.accept().await.unwrap().0);
    tokio::spawn(http1::Builder::new().serve_connection(stream, service));

    client.send("GET", "/first", &[]).unwrap();
    let note = loop {
        let Some(Observation::Request(event)) = observer.next().await else { panic!("events were lost") };
        match event.state {
            RequestState::Completed => _ = client.send("GET", "/second", &[]).unwrap(),
            RequestState::TimedOut => break event.note.unwrap(),
            _ => {}
        }
    };
    assert_eq!((note.request.as_ref().unwrap().path.as_str(), note.counted), ("/second", false));
    assert_eq!(worker.timeouts(), 0);
}
