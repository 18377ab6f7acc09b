use axum::{Router, routing};
use lastwords::{Cause, Observation, Phase, RequestState::*, Settings, TimeoutLayer, Worker};

use crate::{paused::*, stamp};

fn app(worker: &Worker) -> Router {
    Router::new()
        .route("/", routing::get("at once"))
        .route("/nap/{id}", napping(10))
        .route("/hang", hanging())
        .layer(TimeoutLayer::for_worker(worker))
}

#[tokio::test(start_paused = true)]
async fn slow_request_is_reported_with_its_stack_and_runs_on() {
    let worker = worker(Settings::new().slow_after(seconds(4)).wait_timeout(seconds(9000)));
    let mut observer = worker.observe();
    let headers = [("x-request-id", "r-1"), ("x-request-start", &stamp(seconds(600)))];
    assert_eq!(timed(app(&worker), request("/nap/7?token=secret", &headers)).await, (200, 10));

    for (state, served) in [(Started, 0), (Slow, 4), (Completed, 10)] {
        let event = next_event(&mut observer).await;
        assert_eq!((event.state, event.service, event.budget), (state, seconds(served), Some(seconds(15))));
        assert_eq!(event.wait.unwrap().as_secs() / 60, 10);
        let request = event.request;
        assert_eq!((request.id.as_deref(), request.route.as_deref()), (Some("r-1"), Some("/nap/{id}")));
        assert_eq!(request.path, "/nap/7");
        assert_eq!(
            event.note.map(|note| (note.cause, note.stacks.len())),
            (state == Slow).then_some((Cause::Slow, 1))
        );
    }
    assert_eq!(worker.timeouts(), 0);
}

#[tokio::test(start_paused = true)]
async fn slow_after_observes_with_service_timeout_off() {
    let worker = worker(Settings::new().service_timeout(None).slow_after(seconds(4)));
    let mut observer = worker.observe();
    assert_eq!(get(&app(&worker), "/hang").await.0, 200);

    for state in [Started, Slow, Completed] {
        let event = next_event(&mut observer).await;
        assert_eq!((event.state, event.budget), (state, None));
    }
}

#[tokio::test(start_paused = true)]
async fn each_ending_is_one_step() {
    let worker = worker(Settings::new().wait_timeout(seconds(60)));
    let (app, mut observer) = (app(&worker), worker.observe());
    let mut expect = async |states: &[_]| {
        for state in states {
            assert_eq!(next_event(&mut observer).await.state, *state);
        }
    };

    timed(app.clone(), request("/", &[("x-request-start", &stamp(seconds(61)))])).await;
    expect(&[Expired]).await;
    get(&app, "/hang").await;
    expect(&[Started, TimedOut]).await;
    tokio::time::timeout(seconds(5), get(&app, "/hang")).await.unwrap_err();
    expect(&[Started, Aborted]).await;
    get(&app, "/").await;
    expect(&[Started, Completed]).await;
}

#[tokio::test(start_paused = true)]
async fn observer_that_stops_reading_learns_what_it_missed() {
    let worker = worker(Settings::new());
    let (app, mut observer) = (app(&worker), worker.observe());
    for id in 0..1000 {
        timed(app.clone(), request("/", &[("x-request-id", &id.to_string())])).await;
    }

    assert!(matches!(observer.next().await, Some(Observation::Missed(missed)) if missed == 2000 - 1024));
    assert_eq!(next_event(&mut observer).await.request.id.unwrap(), (1000 - 512).to_string());
}

#[tokio::test]
async fn reader_of_phases_resumes_at_the_latest() {
    let worker = Worker::new(Settings::new());
    let mut phases = worker.phases();
    assert_eq!(phases.next().await, Some(Phase::Serving));

    worker.retire();
    patiently(worker.finish()).await;
    assert_eq!(phases.next().await, Some(Phase::Exited));
}

#[tokio::test(start_paused = true)]
async fn note_has_the_status_that_was_sent() {
    let worker = worker(Settings::new());
    let mut observer = worker.observe();
    for content_type in ["text/plain", "application/grpc"] {
        let (status, _) = timed(app(&worker), request("/hang", &[("content-type", content_type)])).await;
        next_event(&mut observer).await;
        assert_eq!(next_event(&mut observer).await.note.unwrap().status.unwrap(), status);
    }
}
