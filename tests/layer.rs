//! The layer in this process, on stacks other than axum's.

use std::{convert::Infallible, future::pending, io, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{
    BodyExt, Full, StreamBody,
    combinators::{BoxBody, UnsyncBoxBody},
};
use lastwords::{BoxError, Deadline, Phase, Reason, Settings, TimeoutLayer, Worker};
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

/// One frame, and then nothing for ever.
fn stalling<E: Send + Sync + 'static>() -> impl Body<Data = Bytes, Error = E> + Send + Sync + 'static {
    StreamBody::new(stream::iter([Ok(Frame::data(Bytes::from("row")))]).chain(stream::pending()))
}

async fn respond<B: Default + 'static>(worker: &Worker, body: B) -> B {
    let mut body = Some(body);
    let service = tower::service_fn(|_: Request<()>| {
        std::future::ready(Ok::<_, Infallible>(Response::new(body.take().unwrap())))
    });
    TimeoutLayer::for_worker(worker).layer(service).oneshot(Request::new(())).await.unwrap().into_body()
}

async fn assert_watched<B: Body + Default + Unpin + 'static>(body: B) {
    let worker = simulated(Settings::new().stall_timeout(Duration::from_secs(5)));
    let mut body = respond(&worker, body).await;
    assert!(body.frame().await.unwrap().is_ok());
    assert_eq!(worker.in_flight(), 1);
    assert!(body.frame().await.unwrap().is_err());
    assert_eq!((worker.in_flight(), worker.timeouts()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn stalled_body_is_cut_in_each_type_that_can_be_wrapped() {
    #[cfg(feature = "axum")]
    assert_watched(axum::body::Body::new(stalling::<io::Error>())).await;
    #[cfg(feature = "grpc")]
    assert_watched(tonic::body::Body::new(stalling::<io::Error>())).await;
    assert_watched(BoxBody::new(stalling::<BoxError>())).await;
    assert_watched(BoxBody::new(stalling::<io::Error>())).await;
    assert_watched(UnsyncBoxBody::new(stalling::<BoxError>())).await;
    assert_watched(UnsyncBoxBody::new(stalling::<io::Error>())).await;
}

#[tokio::test(start_paused = true)]
async fn request_ends_at_the_head_if_its_body_is_whole_or_cannot_be_wrapped() {
    let worker = simulated(Settings::new());
    let whole = respond(&worker, Full::new(Bytes::from("all")).map_err(BoxError::from).boxed()).await;
    let _unwrapped = respond(&worker, BoxBody::new(stalling::<Infallible>())).await;
    assert_eq!((worker.in_flight(), whole.size_hint().exact()), (0, Some(3)));
    assert_eq!(whole.collect().await.unwrap().to_bytes(), "all");
}

#[tokio::test]
async fn spawned_work_that_outlives_its_request_has_no_deadline() {
    let (answered, told) = tokio::sync::oneshot::channel::<()>();
    let mut told = Some(told);
    let service = tower::service_fn(move |_: Request<String>| {
        let (told, deadline) = (told.take().unwrap(), Deadline::current().unwrap());
        let task = lastwords::spawn(async move {
            let during = deadline.remaining();
            told.await.unwrap();
            (during, deadline.remaining())
        });
        async move {
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(Response::new(Some((task, deadline))))
        }
    });
    let layer = TimeoutLayer::new(Duration::from_secs(60)).keep_body();
    let (task, deadline) =
        layer.layer(service).oneshot(Request::default()).await.unwrap().into_body().unwrap();
    answered.send(()).unwrap();

    let (during, after) = task.await.unwrap();
    assert!(during.is_some_and(|left| !left.is_zero()));
    assert_eq!((after, deadline.remaining()), (None, Some(Duration::ZERO)));
}
