use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};

use crate::site::*;

/// More than the kernel's buffers hold.
const UPLOAD: usize = 16 << 20;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn download_that_moves_is_not_idle() {
    let site = Site::start("run", |it| it.set("idle_timeout", 1));
    let download = async |http, path| {
        let (mut response, mut received) = (site.get(http, path).await.0, 0);
        while let Some(frame) = patiently(response.frame()).await {
            let length = frame.unwrap().into_data().unwrap().len();
            received += length;
            // About 5 MB a second.
            sleep(Duration::from_nanos(200 * length as u64)).await;
        }
        assert_eq!(received, 16 << 20, "{http:?} {path}");
    };
    let all = BOTH.into_iter().flat_map(|http| ["/whole/16", "/pieces/16"].map(|path| download(http, path)));
    futures_util::future::join_all(all).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn http1_client_that_stops_reading_a_stream_is_closed() {
    let site = Site::start("run", |it| it.set("idle_timeout", 0.5));
    let (response, trace) = site.get(Http::One, "/pieces/1000").await;
    site.collector.server_span(&trace);
    assert_eq!(text(response).await, None);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn http2_client_that_stops_reading_is_closed_though_it_makes_other_requests() {
    let site = Site::start("run", |it| it.set("idle_timeout", 0.5));
    for path in ["/whole/8", "/pieces/8"] {
        let (mut sender, connection) = site.h2().await;
        let mut get = |path| sender.send_request(traced("GET", path).0.body(()).unwrap(), true);
        let unread = get(path).unwrap().0.await.unwrap();
        patiently(async {
            while let Ok((response, _)) = get("/pid") {
                let _ = response.await;
                sleep(Duration::from_millis(20)).await;
            }
            let _ = connection.await;
        })
        .await;
        drop(unread);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn timeout_reaches_an_http1_client_that_sends_a_large_upload_before_it_reads() {
    for (host, how) in [("run", "hang"), ("run", "block"), ("tls", "hang"), ("tls", "block")] {
        let site = Site::start(host, |it| it.set("service_timeout", 0.3).set("stuck_timeout", "off"));
        let (mut stream, mut reply) = (site.stream().await, [0; 12]);
        let head = format!("POST /unread/{how} HTTP/1.1\r\nhost: test\r\ncontent-length: {UPLOAD}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        patiently(stream.write_all(&vec![0; UPLOAD]))
            .await
            .unwrap_or_else(|error| panic!("{host} {how}: {error}"));
        patiently(stream.read_exact(&mut reply)).await.unwrap();
        assert_eq!(&reply, b"HTTP/1.1 503", "{host} {how}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn timeout_reaches_an_http2_client_and_ends_its_upload() {
    let site = Site::start("run", |it| it.set("service_timeout", 0.3).set("stuck_timeout", "off"));
    for path in ["/unread/hang", "/unread/block"] {
        let (mut sender, _connection) = site.h2().await;
        let (response, mut upload) =
            sender.send_request(traced("POST", path).0.body(()).unwrap(), false).unwrap();
        upload.send_data(Bytes::from(vec![0; UPLOAD]), false).unwrap();
        let reset = patiently(std::future::poll_fn(|cx| upload.poll_reset(cx))).await;
        assert_eq!(reset.unwrap(), h2::Reason::NO_ERROR);
        assert_eq!(response.await.unwrap().status(), 503);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn lingering_close_ends_though_the_client_sends_for_ever() {
    let site = Site::start("run", |it| it.set("service_timeout", 0.2));
    let mut stream = site.stream().await;
    stream
        .write_all(b"POST /unread/hang HTTP/1.1\r\nhost: test\r\ncontent-length: 9999999999\r\n\r\n")
        .await
        .unwrap();
    patiently(async {
        while stream.write_all(&[0; 1024]).await.is_ok() {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}
