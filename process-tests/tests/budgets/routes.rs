//! Budgets by route, by rule and by the handler's own wish.

use std::time::Duration;

use axum::{Router, routing};
use lastwords::{Deadline, Limit, Phase, Reason, Settings, TimeoutLayer};
use tokio::time::sleep;
use tower::ServiceExt;

use crate::paused::*;

#[tokio::test(start_paused = true)]
async fn route_can_have_a_longer_budget_a_shorter_one_or_none() {
    let worker = worker(Settings::new());
    let app = Router::new()
        .route("/usual", hanging())
        .route("/longer", hanging().layer(TimeoutLayer::new(seconds(60))))
        .route("/shorter", hanging().layer(TimeoutLayer::new(seconds(2))))
        .route("/exempt", napping(9000).layer(TimeoutLayer::exempt()))
        .layer(TimeoutLayer::for_worker(&worker));

    assert_eq!(get(&app, "/usual").await, (503, 15));
    assert_eq!(get(&app, "/longer").await, (503, 60));
    assert_eq!(get(&app, "/shorter").await, (503, 2));
    assert_eq!(get(&app, "/exempt").await, (200, 9000));
    assert_eq!(worker.timeouts(), 3);
}

#[tokio::test(start_paused = true)]
async fn rule_computes_the_budget_from_the_request() {
    let layer = TimeoutLayer::for_worker(&worker(Settings::new())).budget(|head| match head.uri.query() {
        Some("report") => Limit::After(seconds(40)),
        Some("poll") => Limit::Exempt,
        _ => Limit::Default,
    });
    let app = Router::new().route("/", napping(100)).layer(layer);

    assert_eq!(get(&app, "/?report").await, (503, 40));
    assert_eq!(get(&app, "/?poll").await, (200, 100));
    assert_eq!(get(&app, "/").await, (503, 15));
}

#[tokio::test(start_paused = true)]
async fn handler_reads_the_time_left_and_extends_it() {
    let handler = async |deadline: Deadline| {
        sleep(seconds(10)).await;
        let before = deadline.remaining();
        deadline.extend(seconds(20));
        sleep(seconds(20)).await;
        format!("{before:?} {:?}", deadline.remaining())
    };
    let app = Router::new()
        .route("/", routing::get(handler))
        .route("/exempt", routing::get(handler).layer(TimeoutLayer::exempt()))
        .layer(TimeoutLayer::for_worker(&worker(Settings::new())));

    assert_eq!(text(app.clone().oneshot(request("/", &[])).await.unwrap()).await, "Some(5s) Some(5s)");
    assert_eq!(text(app.oneshot(request("/exempt", &[])).await.unwrap()).await, "None None");
}

#[tokio::test(start_paused = true)]
async fn extension_ends_too_and_never_passes_the_callers_deadline() {
    let worker = worker(Settings::new());
    let handler = async |deadline: Deadline| {
        tokio::spawn(async move { deadline.extend(seconds(30)) });
        sleep(seconds(9000)).await;
    };
    let app = Router::new().route("/", routing::get(handler)).layer(TimeoutLayer::for_worker(&worker));
    let call = request("/", &[("content-type", "application/grpc"), ("grpc-timeout", "20S")]);

    assert_eq!(get(&app, "/").await, (503, 45));
    assert_eq!(timed(app, call).await.1, 20);
    assert_eq!(worker.timeouts(), 1);
}

#[tokio::test(start_paused = true)]
async fn deadline_kept_past_its_request_does_not_touch_the_next() {
    let (keep, mut kept) = tokio::sync::mpsc::unbounded_channel();
    let app = Router::new()
        .route("/first", routing::get(async move |deadline: Deadline| keep.send(deadline).unwrap()))
        .route("/next", hanging())
        .layer(TimeoutLayer::for_worker(&worker(Settings::new())));
    get(&app, "/first").await;
    let stale = kept.recv().await.unwrap();

    let meddle = async {
        sleep(seconds(1)).await;
        stale.extend(seconds(100));
        stale.remaining()
    };
    assert_eq!(tokio::join!(get(&app, "/next"), meddle), ((503, 15), Some(Duration::ZERO)));
}

#[tokio::test]
async fn extractor_without_the_layer_says_what_is_missing() {
    let app = Router::new().route("/", routing::get(async |_: Deadline| ()));
    let response = app.oneshot(request("/", &[])).await.unwrap();

    assert_eq!(response.status(), 500);
    assert!(text(response).await.contains("TimeoutLayer"));
}

#[tokio::test(start_paused = true)]
async fn two_workers_in_one_process_do_not_share_a_count() {
    let [first, second] = [(); 2].map(|()| worker(Settings::new().term_on_timeout(2)));
    let app = |worker| Router::new().route("/", hanging()).layer(TimeoutLayer::for_worker(worker));
    for worker in [&first, &second, &first] {
        get(&app(worker), "/").await;
    }
    patiently(first.draining()).await;

    assert_eq!((first.timeouts(), first.reason()), (2, Some(Reason::Threshold)));
    assert_eq!((second.timeouts(), second.phase()), (1, Phase::Serving));
}

#[tokio::test(start_paused = true)]
async fn changed_budget_holds_for_requests_that_start_later() {
    let worker = worker(Settings::new());
    let app = Router::new().route("/", hanging()).layer(TimeoutLayer::for_worker(&worker));
    let later = async {
        sleep(seconds(1)).await;
        worker.set("service_timeout", "3s").unwrap();
        get(&app, "/").await
    };
    assert_eq!(tokio::join!(get(&app, "/"), later), ((503, 15), (503, 3)));
}

#[tokio::test(start_paused = true)]
async fn request_keeps_the_slow_after_that_it_started_with() {
    let worker = worker(Settings::new());
    let (mut observer, changer) = (worker.observe(), worker.clone());
    let handler = async move || {
        changer.set("slow_after", "1").unwrap();
        sleep(seconds(10)).await;
    };
    let app = Router::new().route("/", routing::get(handler)).layer(TimeoutLayer::for_worker(&worker));

    for slow in [false, true] {
        assert_eq!(get(&app, "/").await, (200, 10));
        next_event(&mut observer).await;
        assert_eq!(next_event(&mut observer).await.note.is_some(), slow);
    }
}
