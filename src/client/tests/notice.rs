//! What the shutdown notice sets off.

use std::{
    convert::Infallible,
    future::pending,
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, response::IntoResponse, routing::any};
use futures_util::{StreamExt, stream};
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

use super::{server::WATCHING, *};

#[tokio::test]
async fn a_callback_reaches_the_old_worker_and_later_requests_the_new() {
    let server = Server::watched().await;
    let (report, mut reports) = mpsc::unbounded_channel();
    let builder = server.builder().reconnect_after(SOON).on_shutdown(move |connector, notice| {
        let report = report.clone();
        async move { report.send((notice, connector.state(), worker(&connector).await)).unwrap() }
    });
    let connector = builder.connect().await.unwrap();
    assert_eq!(connector.state(), State::Active);

    for old in 0..2 {
        server.replace(LONG);
        let (notice, state, reached) = within(reports.recv()).await.unwrap();
        assert_eq!((&*notice.reason, notice.timeout), ("threshold", LONG));
        assert_eq!((state, reached), (State::Notified, old.to_string()));
        server.connections_closed(old + 1).await;
        assert_eq!(worker(&connector).await, (old + 1).to_string());
    }
}

#[tokio::test]
async fn a_hung_or_panicking_callback_costs_the_others_nothing() {
    let server = Server::watched().await;
    let (report, mut reports) = mpsc::unbounded_channel();
    let held = Arc::new(Semaphore::new(1));
    let hung = held.clone();
    let builder = server
        .builder()
        .on_shutdown(move |_, _| {
            let permit = hung.clone().try_acquire_owned();
            async move {
                let _permit = permit;
                pending().await
            }
        })
        // Not `panic!`: its hook may print a backtrace, on this test's only thread, for the whole second.
        .on_shutdown(|_, _| -> std::future::Ready<()> { resume_unwind(Box::new("before the future")) })
        .on_shutdown(|_, _| async { resume_unwind(Box::new("inside the future")) })
        .on_shutdown(move |connector, _| {
            let report = report.clone();
            async move { report.send(worker(&connector).await).unwrap() }
        });
    let connector = builder.reconnect_after(SOON).connect().await.unwrap();

    server.replace(Duration::from_secs(1));
    assert_eq!(within(reports.recv()).await.unwrap(), "0");
    assert!(within(held.acquire()).await.is_ok(), "the hung callback is dropped");
    server.connections_closed(1).await;
    assert_eq!(worker(&connector).await, "1");
}

#[tokio::test]
async fn without_reconnect_after_requests_in_flight_finish_and_new_ones_fail() {
    let server = Server::watched().await;
    let mut connector = server.builder().connect().await.unwrap();
    let (upload, body) = channel_body();
    let streaming = within(connector.send(post("/echo", body))).await.unwrap();
    let not_yet_polled = connector.send(get("/worker"));

    server.replace(LONG);
    reaches(&connector, State::GracefulShutdown).await;
    let error = ready(&mut connector).await.unwrap_err();
    assert_eq!(error.to_string(), "the server is shutting down (threshold) and reconnect_after is not set");
    assert!(error.is_unprocessed());

    assert_eq!(text(within(not_yet_polled).await.unwrap()).await, "0");
    upload.send("late".into()).unwrap();
    drop(upload);
    assert_eq!(text(streaming).await, "late");
    reaches(&connector, State::Closed).await;
    assert!(matches!(connector.send(get("/worker")).await, Err(Error::ShutDown(_))));
}

#[tokio::test]
async fn a_long_response_does_not_hold_up_the_next_connection() {
    let server = Server::watched().await;
    let connector = server.builder().reconnect_after(SOON).connect().await.unwrap();
    let (upload, body) = channel_body();
    let streaming = within(connector.send(post("/echo", body))).await.unwrap();

    server.replace(LONG);
    within(async { while worker(&connector).await != "1" {} }).await;
    upload.send("still here".into()).unwrap();
    drop(upload);
    assert_eq!(text(streaming).await, "still here");
    server.connections_closed(1).await;
}

#[tokio::test]
async fn a_caller_that_was_ready_before_the_notice_holds_nothing_and_loses_nothing() {
    let server = Server::watched().await;
    let mut connector = server.builder().reconnect_after(SOON).connect().await.unwrap();
    ready(&mut connector).await.unwrap();

    server.replace(LONG);
    server.connections_closed(1).await;
    assert_eq!(text(within(connector.call(get("/worker"))).await.unwrap()).await, "1");
}

/// Sixteen callers on eight streams, so that some requests are always queued inside the connection.
async fn every_request_runs_once_over_50_replacements(server: Server, timeout: Duration) {
    let connector = server.builder().reconnect_after(SOON).connect().await.unwrap();
    let (stop, sent) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let mut callers = JoinSet::new();
    for _ in 0..16 {
        let (connector, stop, sent) = (connector.clone(), stop.clone(), sent.clone());
        callers.spawn(async move {
            while !stop.load(SeqCst) {
                let id = sent.fetch_add(1, SeqCst);
                fetch(&connector, post("/record", id.to_string())).await.unwrap();
            }
        });
    }
    for next in 1..=50 {
        server.replace(timeout);
        within(async { while worker(&connector).await != next.to_string() {} }).await;
    }
    stop.store(true, SeqCst);
    callers.join_all().await;

    let mut ids: Vec<usize> = server.recorded.lock().unwrap().iter().map(|id| id.parse().unwrap()).collect();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..sent.load(SeqCst)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_request_is_lost_or_repeated_across_notices() {
    every_request_runs_once_over_50_replacements(Server::watched().await, LONG).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_request_is_lost_or_repeated_when_goaway_comes_with_the_notice() {
    every_request_runs_once_over_50_replacements(Server::watched().await, Duration::ZERO).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_request_is_lost_or_repeated_across_goaways_alone() {
    every_request_runs_once_over_50_replacements(Server::plain(Router::new()).await, Duration::ZERO).await;
}

#[tokio::test]
async fn against_a_server_without_the_endpoint_it_is_an_ordinary_client() {
    const LOOKALIKE: &str = "event: news\ndata: 1\n\nevent: shutdown\ndata: {}\n\n";
    let grpc = [("content-type", "application/grpc"), ("grpc-status", "12")];
    let servers = [
        Router::new(),
        Router::new().fallback(async move || grpc.into_response()),
        Router::new().fallback(async || "event: shutdown\ndata: {}\n\n"),
        Router::new().fallback(async || events(LOOKALIKE)),
        Router::new().fallback(async || events("x".repeat(1 << 20) + "\n\nevent: shutdown\ndata: {}\n\n")),
        Router::new().fallback(pending::<()>),
    ];
    for routes in servers {
        let server = Server::plain(routes).await;
        let connector = server.builder().on_shutdown(|_, _| pending()).connect().await.unwrap();
        assert_eq!(worker(&connector).await, "0");
        assert_eq!(connector.state(), State::Active);

        server.replace(Duration::ZERO);
        let error = loop {
            if let Err(error) = fetch(&connector, get("/worker")).await {
                break error;
            }
        };
        assert!(matches!(error, Error::Disconnected), "{error}");
    }
}

async fn notice_from(routes: Router) -> crate::client::Notice {
    let server = Server::plain(routes).await;
    let mut connector = server.builder().watch_path("/bye").connect().await.unwrap();
    reaches(&connector, State::Closed).await;
    match ready(&mut connector).await {
        Err(Error::ShutDown(notice)) => notice,
        other => panic!("expected a notice, got {other:?}"),
    }
}

#[tokio::test]
async fn a_notice_is_read_in_any_chunks_past_unknown_events() {
    let wire = format!(
        "{WATCHING}event: later\ndata: 1\n\nevent:shutdown\r\ndata: {}\r\ndata: {}\r\n\r\n",
        r#"{"reason":"déjà","#, r#""timeout_ms":7,"more":1}"#
    );
    let bytes = move || stream::iter(wire.into_bytes()).map(|byte| Ok::<_, Infallible>(vec![byte]));
    let routes = Router::new().route("/bye", any(async move || events(Body::from_stream(bytes()))));
    let notice = notice_from(routes).await;
    assert_eq!((&*notice.reason, notice.timeout), ("déjà", Duration::from_millis(7)));
}

#[tokio::test]
async fn a_notice_with_unreadable_data_still_counts() {
    let routes = Router::new().route("/bye", any(async || events("event: shutdown\ndata: [\n\n")));
    let notice = notice_from(routes).await;
    assert_eq!((&*notice.reason, notice.timeout), ("unknown", Duration::from_secs(3)));
}

#[tokio::test]
async fn a_watch_that_is_cut_is_opened_again() {
    let asked = Arc::new(AtomicBool::new(false));
    let cut_once = async move || match asked.swap(true, SeqCst) {
        false => events(WATCHING),
        true => events("event: shutdown\ndata: {\"reason\":\"signal\"}\n\n"),
    };
    assert_eq!(notice_from(Router::new().route("/bye", any(cut_once))).await.reason, "signal");
}
