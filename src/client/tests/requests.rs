//! Bodies, gRPC, and which failures are sent again.

use std::io;

use axum::{Router, routing::any};
use bytes::Bytes;
use futures_util::stream;
use h2::Reason;
use http::{HeaderMap, StatusCode};
use http_body_util::Full;
use tokio::sync::mpsc;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::*;

fn chunks(count: usize, size: usize) -> Body {
    Body::from_stream(stream::iter(
        (0..count).map(move |n| io::Result::Ok(vec![b'a' + (n % 26) as u8; size])),
    ))
}

#[tokio::test]
async fn a_body_larger_than_the_windows_goes_both_ways_at_once() {
    let server = Server::watched().await;
    let connector = server.builder().connect().await.unwrap();
    let echoed = fetch(&connector, post("/echo", chunks(320, 64 << 10))).await.unwrap();
    assert!(echoed.as_bytes() == chunks(320, 64 << 10).collect().await.unwrap().to_bytes());
}

#[tokio::test]
async fn trailers_go_both_ways_and_http1_headers_are_left_out() {
    let server = Server::watched().await;
    let connector = server.builder().connect().await.unwrap();
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 7.into())]);
    let body = Full::new(&b"data"[..]).with_trailers(std::future::ready(Some(Ok(trailers.clone()))));
    let request = Request::post("/echo").header("connection", "close").header("te", "gzip").body(body);
    let echoed = connector.send(request.unwrap()).await.unwrap().into_body().collect().await.unwrap();
    assert_eq!(echoed.trailers(), Some(&trailers));
    assert_eq!(echoed.to_bytes(), "data");
}

#[tokio::test]
async fn an_early_answer_is_whole_and_ends_the_upload() {
    let routes = Router::new().route("/full", any(async || (StatusCode::PAYLOAD_TOO_LARGE, "too much")));
    let server = Server::plain(routes).await;
    let connector = server.builder().connect().await.unwrap();
    let (upload, body) = channel_body();
    let response = within(connector.send(post("/full", body))).await.unwrap();
    within(upload.closed()).await;
    assert_eq!(text(response).await, "too much");
}

#[tokio::test]
async fn a_failing_body_fails_only_its_own_request() {
    let server = Server::watched().await;
    let connector = server.builder().connect().await.unwrap();
    let body = Body::from_stream(stream::iter([Ok("half"), Err(io::Error::other("disk"))]));
    let error = fetch(&connector, post("/record", body)).await.unwrap_err();
    assert_eq!(error.to_string(), "the request body failed: disk");
    assert_eq!(worker(&connector).await, "0");
    assert!(server.recorded.lock().unwrap().is_empty());
}

#[tokio::test]
async fn tonic_takes_it_as_a_channel() {
    fn shareable(_: &(impl Clone + Send + Sync)) {}
    let (reporter, health) = tonic_health::server::health_reporter();
    let server = Server::plain(tonic::service::Routes::new(health).into_axum_router()).await;
    let connector = server.builder().connect().await.unwrap();
    shareable(&connector);
    let mut client = HealthClient::new(connector);

    let mut updates = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(updates.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    reporter.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    assert_eq!(updates.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    // Spawned, because a channel whose errors trip the compiler's `Send` check is of little use.
    let unknown = tokio::spawn(async move { client.check(HealthCheckRequest { service: "x".into() }).await });
    assert_eq!(unknown.await.unwrap().unwrap_err().code(), tonic::Code::NotFound);
}

#[derive(Clone, Copy)]
enum Fate {
    Reset(Reason),
    /// GOAWAY that names the request as the last to be processed, then the end of the connection.
    Crash,
}

/// Reads each POST whole, reports its body and deals it the next fate; answers once those run out.
async fn dealing(fates: Vec<Fate>) -> (Connector, mpsc::UnboundedReceiver<Vec<u8>>) {
    let (listener, builder) = listen().await;
    let (report, bodies) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut fates = fates.into_iter();
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let mut connection = h2::server::Builder::new().handshake::<_, Bytes>(socket).await.unwrap();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                let mut fate = None;
                if request.method() == "POST" {
                    let body = crate::client::ResponseBody::new(request.into_body()).collect();
                    tokio::select! {
                        body = body => report.send(body.unwrap().to_bytes().into()).unwrap(),
                        _ = poll_fn(|cx| connection.poll_closed(cx)) => break,
                    }
                    fate = fates.next();
                }
                match fate {
                    Some(Fate::Reset(reason)) => respond.send_reset(reason),
                    Some(Fate::Crash) => connection.abrupt_shutdown(Reason::INTERNAL_ERROR),
                    None => drop(respond.send_response(Response::new(()), true)),
                }
            }
        }
    });
    (builder.reconnect_after(SOON).connect().await.unwrap(), bodies)
}

const REFUSE: Fate = Fate::Reset(Reason::REFUSED_STREAM);

#[tokio::test]
async fn a_refused_request_is_sent_again_with_its_whole_body() {
    for (count, size) in [(0, 0), (5, 1000), (1, 2 << 20)] {
        let (connector, mut bodies) = dealing(vec![REFUSE; 2]).await;
        fetch(&connector, post("/", chunks(count, size))).await.unwrap();
        let whole = chunks(count, size).collect().await.unwrap().to_bytes();
        for _ in 0..3 {
            assert!(bodies.try_recv().unwrap() == whole);
        }
    }
}

#[tokio::test]
async fn a_request_refused_too_often_or_too_late_fails_as_unprocessed() {
    for (refusals, body) in [(4, chunks(1, 1)), (1, chunks(3, 1 << 19))] {
        let (connector, bodies) = dealing(vec![REFUSE; refusals]).await;
        let error = fetch(&connector, post("/", body)).await.unwrap_err();
        assert!(matches!(error, Error::Refused) && error.is_unprocessed(), "{error}");
        assert_eq!(bodies.len(), refusals);
    }
}

#[tokio::test]
async fn a_request_that_may_have_run_is_never_sent_again() {
    for fate in [Fate::Reset(Reason::INTERNAL_ERROR), Fate::Crash] {
        let (connector, bodies) = dealing(vec![fate]).await;
        let error = fetch(&connector, post("/", "once")).await.unwrap_err();
        assert!(matches!(error, Error::Transport(_)) && !error.is_unprocessed(), "{error}");
        assert_eq!(bodies.len(), 1);
    }
}
