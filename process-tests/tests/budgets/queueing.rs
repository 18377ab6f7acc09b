//! Queue time. Stamps are in real time, so the limits are hours and the results are rounded to minutes.

use std::{fs, os::unix::net::UnixStream, path::Path, time::Duration};

use axum::{Router, body::Body, routing};
use lastwords::{Cause, Deadline, Settings, TimeoutLayer};
use tower::ServiceExt;

use crate::{fixture, paused::*, stamp, support::*};

const fn minutes(minutes: u64) -> Duration {
    seconds(60 * minutes)
}

fn settings() -> Settings {
    Settings::new().service_timeout(minutes(30)).wait_timeout(minutes(60)).wait_overtime(minutes(20))
}

/// The minutes that the handler is left; `None` if the request expires.
async fn budget(settings: Settings, stamp: &str, body: &'static str) -> Option<u64> {
    let worker = worker(settings);
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |deadline: Deadline| tell.send(deadline.remaining().unwrap()).unwrap();
    let app = Router::new().route("/", routing::any(handler)).layer(TimeoutLayer::for_worker(&worker));
    let response =
        app.oneshot(request("/", &[("x-request-start", stamp)]).map(|_| Body::from(body))).await.unwrap();

    let left = told.try_recv().ok();
    let expected = if left.is_some() { (200, None) } else { (503, Some(&Cause::Expired)) };
    assert_eq!((response.status().as_u16(), response.extensions().get()), expected);
    assert_eq!(worker.timeouts(), 0);
    left.map(|left| left.as_secs().div_ceil(60))
}

#[tokio::test(start_paused = true)]
async fn wait_shortens_the_budget_and_then_expires_the_request() {
    for (waited, left) in [(10, Some(30)), (50, Some(10)), (61, None)] {
        assert_eq!(budget(settings(), &stamp(minutes(waited)), "").await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_a_body_has_overtime() {
    for (waited, left) in [(70, Some(10)), (81, None)] {
        assert_eq!(budget(settings(), &stamp(minutes(waited)), "body").await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn service_past_wait_keeps_the_budget_and_still_expires() {
    for (waited, left) in [(50, Some(30)), (61, None)] {
        assert_eq!(budget(settings().service_past_wait(true), &stamp(minutes(waited)), "").await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn stamp_is_ignored_if_untrusted_garbled_or_in_the_future() {
    assert_eq!(budget(settings().wait_timeout(None), &stamp(minutes(600)), "").await, Some(30));
    for stamp in ["yesterday", "-5", "0", "t=9000000000.000"] {
        assert_eq!(budget(settings(), stamp, "").await, Some(30), "{stamp}");
    }
}

#[test]
#[ignore = "needs nginx"]
fn request_that_queues_behind_nginx_expires() {
    use std::io::{Read, Write};

    let launch = fixture("run").set("wait_timeout", 2).set("wait_overtime", 0).set("stuck_timeout", "off");
    let server = launch.set("service_past_wait", true).start();
    let folder = tempfile::tempdir().unwrap();
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};"));
    let (socket, config) = (folder.path().join("socket"), folder.path().join("nginx.conf"));
    let text = format!(
        r#"daemon off; master_process off; pid pid; error_log stderr; events {{}}
        http {{ access_log off; {} server {{ listen unix:{};
            location / {{ proxy_pass http://{}; proxy_set_header X-Request-Start "t=${{msec}}"; }} }} }}"#,
        temporary.concat(),
        socket.display(),
        server.address(),
    );
    fs::write(&config, text).unwrap();
    let mut nginx = Launch::program(Path::new("nginx"));
    nginx.0.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    nginx.0.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(config);
    let _nginx = nginx.spawn();
    let through_nginx = |path: &str, header: &str| {
        let (mut stream, mut reply) =
            (eventually("nginx", || UnixStream::connect(&socket).ok()), String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n{header}\r\n").unwrap();
        stream.read_to_string(&mut reply).map(|_| reply).unwrap()
    };

    let forged = format!("x-request-start: {}\r\n", stamp(minutes(60)));
    assert!(through_nginx("/pid", &forged).starts_with("HTTP/1.1 200"));

    // A blocked handler would keep no request waiting, so the whole worker stops for longer than one may.
    let worker = server.worker();
    process_tests::signal(worker, process_tests::Signal::STOP);
    let reply = std::thread::scope(|scope| {
        let queued = scope.spawn(|| through_nginx("/hang", ""));
        std::thread::sleep(std::time::Duration::from_secs(5));
        process_tests::signal(worker, process_tests::Signal::CONT);
        queued.join().unwrap()
    });
    assert!(reply.starts_with("HTTP/1.1 503") && reply.ends_with("waited too long\n"), "{reply}");
    server.logged("expired: GET /hang");
    assert!(!server.log().contains("hanging"));
}
