//! The layer in this process, on stacks other than axum's.

use std::{convert::Infallible, future::pending};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use lastwords::{Phase, Reason, Settings, TimeoutLayer, Worker};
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
