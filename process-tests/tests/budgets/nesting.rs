//! Layers inside layers make one deadline and one count.

use axum::{
    Router,
    extract::Request,
    middleware::{self, Next},
    response::Response,
};
use lastwords::{Deadline, Settings, TimeoutLayer};
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceBuilder};

use crate::paused::*;

async fn hang(_: Request) -> Result<Response, BoxError> {
    sleep(seconds(9000)).await;
    Ok(Response::default())
}

#[tokio::test(start_paused = true)]
async fn same_layer_twice_counts_once() {
    let worker = worker(Settings::new());
    let layer = TimeoutLayer::for_worker(&worker);
    let app = Router::new().route("/", hanging()).layer(layer.clone()).layer(layer);

    assert_eq!((get(&app, "/").await, worker.timeouts()), ((503, 15), 1));
}

#[tokio::test(start_paused = true)]
async fn innermost_budget_wins_inside_a_layer_around_the_whole_router() {
    let worker = worker(Settings::new());
    let api = Router::new()
        .route("/usual", hanging())
        .route("/report", hanging().layer(TimeoutLayer::new(seconds(90))))
        .layer(TimeoutLayer::new(seconds(5)));
    let app = TimeoutLayer::for_worker(&worker).layer(Router::new().nest("/api", api));
    // What `axum::serve` asks of a service.
    let _ = axum::ServiceExt::<Request>::into_make_service(app.clone());

    assert_eq!(get(&app, "/api/usual").await, (503, 5));
    assert_eq!(get(&app, "/api/report").await, (503, 90));
    assert_eq!(worker.timeouts(), 2);
}

#[tokio::test(start_paused = true)]
async fn time_in_middleware_is_part_of_the_budget() {
    let worker = worker(Settings::new());
    let authenticate = async |deadline: Deadline, request: Request, next: Next| {
        sleep(seconds(4)).await;
        assert_eq!(deadline.remaining(), Some(seconds(11)));
        next.run(request).await
    };
    let stack = ServiceBuilder::new()
        .layer(TimeoutLayer::for_worker(&worker))
        .layer(middleware::from_fn(authenticate));
    let app = Router::new()
        .route("/", hanging())
        .route("/longer", hanging().layer(TimeoutLayer::new(seconds(30))))
        .layer(stack);

    assert_eq!(get(&app, "/").await, (503, 15));
    assert_eq!(get(&app, "/longer").await, (503, 30));
    assert_eq!(worker.timeouts(), 2);
}

#[tokio::test(start_paused = true)]
async fn layer_behind_a_buffer_joins_the_outer_one() {
    let worker = worker(Settings::new());
    let outer = TimeoutLayer::for_worker(&worker);
    for (inner, expected) in
        [(TimeoutLayer::new(seconds(60)), 60), (TimeoutLayer::new(seconds(2)), 2), (outer.clone(), 15)]
    {
        let app = ServiceBuilder::new().layer(outer.clone()).buffer(1).layer(inner).service_fn(hang);
        assert_eq!(get(&app, "/").await, (503, expected));
    }
    assert_eq!(worker.timeouts(), 3);
}

#[tokio::test]
async fn workers_layer_counts_inside_a_plain_one() {
    let worker = lastwords::Worker::new(Settings::new());
    let plain = TimeoutLayer::new(seconds(1) / 5);
    let app = ServiceBuilder::new().layer(plain).layer(TimeoutLayer::for_worker(&worker)).service_fn(hang);

    assert_eq!((get(&app, "/").await.0, worker.timeouts()), (503, 1));
}

#[tokio::test]
async fn workers_layer_counts_inside_a_plain_one_and_behind_a_buffer() {
    let worker = lastwords::Worker::new(Settings::new().service_timeout(seconds(9000)));
    let stack = ServiceBuilder::new().layer(TimeoutLayer::new(seconds(1))).buffer(1);
    let app = stack.layer(TimeoutLayer::for_worker(&worker)).service_fn(hang);

    assert_eq!((patiently(get(&app, "/")).await.0, worker.timeouts()), (503, 1));
}
