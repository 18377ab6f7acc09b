use std::io::Read;

use http_body_util::BodyExt;
use process_tests::{CALLER_SPAN, Signal, new_trace_id, signal};

use crate::{assert_note, site::*};

/// Each protocol with each way to tell where a body ends.
fn framings() -> impl Iterator<Item = (Http, &'static str)> {
    BOTH.into_iter().flat_map(|http| ["chunked", "declared", "sized"].map(|framing| (http, framing)))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn span_lasts_until_the_body_ends_and_is_the_parent_of_those_made_in_it() {
    for host in ["run", "tls", "axum"] {
        let site = Site::start(host, |it| it);
        for (http, framing) in framings() {
            let (response, trace) = site.get(http, &format!("/{framing}/whole")).await;
            assert_eq!(text(response).await.as_deref(), Some("row\nrow\n"), "{host} {http:?} {framing}");
            let (server, row) = (site.collector.server_span(&trace), site.collector.span(&trace, "row"));
            assert_eq!(
                (&row.parent_id, server.is_error),
                (&server.span_id, false),
                "{host} {http:?} {framing}"
            );
            assert!(server.end - server.start >= 50_000_000, "{server:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn body_that_dies_is_broken_for_the_client_and_has_a_note() {
    let endings =
        [("panic", "panic", "BODY_PANIC"), ("error", "body_error", ""), ("stall", "stalled", "BODY_STALL")];
    for host in ["run", "tls", "axum"] {
        let site = Site::start(host, |it| it.set("stall_timeout", 0.5));
        for (http, framing) in framings() {
            for (how, cause, marker) in endings {
                let (request, trace) = traced("GET", &format!("/{framing}/{how}"));
                assert!(site.connect(http).await.breaks(request).await, "{host} {http:?} {framing} {how}");
                let span = site.collector.server_span(&trace);
                assert_note(&span, cause, marker);
                assert_eq!(span.get("http.response.status_code"), "200");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn body_shorter_or_longer_than_its_content_length_has_a_note() {
    let site = Site::start("run", |it| it);
    for http in BOTH {
        for (how, said) in [("short", "ended 3 bytes short"), ("long", "went past its Content-Length of 8")] {
            for framing in ["declared", "sized"] {
                let (request, trace) = traced("GET", &format!("/{framing}/{how}"));
                assert!(site.connect(http).await.breaks(request).await);
                let span = site.collector.server_span(&trace);
                assert_note(&span, "body_error", "");
                assert!(span.event("exception").unwrap()["exception.message"].contains(said), "{span:?}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn burst_arrives_before_its_body_goes_on_and_in_fewer_frames_only_over_http2() {
    let site = Site::start("run", |it| it);
    let expected = (0..10_000).map(|number| format!("{number}\n")).collect::<String>() + "row\n";
    for http in BOTH {
        let (mut response, _) = site.get(http, "/burst/stall").await;
        let (mut read, mut frames) = (Vec::new(), 0);
        while read.len() < expected.len() {
            read.extend(patiently(response.frame()).await.unwrap().unwrap().into_data().unwrap());
            frames += 1;
        }
        assert_eq!(read, expected.as_bytes());
        assert_eq!(frames < 10_000, matches!(http, Http::Two), "{frames} frames over {http:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn blocked_body_is_broken_off_and_counted_without_a_stall_timeout() {
    for (host, http) in [("run", Http::One), ("run", Http::Two), ("tls", Http::One), ("tls", Http::Two)] {
        let site = Site::start(host, |it| it.set("service_timeout", 0.5).set("term_on_timeout", 1));
        let (response, trace) = site.get(http, "/chunked/block").await;
        assert_eq!(text(response).await, None, "{host} {http:?}");
        assert_note(&site.collector.server_span(&trace), "stalled", "BODY_BLOCK");
        site.server.logged("retires: threshold");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn blocked_body_does_not_hold_up_the_other_streams_of_its_connection() {
    let site = Site::start("run", |it| it.set("service_timeout", 600));
    let mut connection = site.connect(Http::Two).await;
    let (_blocked, _) = connection.get("/chunked/block-at-once").await;
    assert_eq!(text(connection.get("/others").await.0).await.as_deref(), Some("1"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn body_whose_destructor_blocks_has_a_note_and_its_rows_are_sent_meanwhile() {
    let site = Site::start("run", |it| it.set("service_timeout", 600));
    let (mut response, _) = site.get(Http::Two, "/guarded").await;
    assert!(patiently(response.frame()).await.unwrap().unwrap().is_data());

    let site = Site::start("run", |it| it.set("service_timeout", 0.5));
    for http in BOTH {
        let (request, trace) = traced("GET", "/guarded");
        assert!(site.connect(http).await.breaks(request).await);
        assert_note(&site.collector.server_span(&trace), "stalled", "DROP_BLOCK");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn route_can_have_a_stall_timeout_of_its_own() {
    let site = Site::start("run", |it| it);
    for http in BOTH {
        let (response, trace) = site.get(http, "/strict/stall").await;
        assert_eq!(text(response).await, None);
        assert_eq!(site.collector.server_span(&trace).get("lastwords.timeout.budget"), "0.2");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn time_that_the_client_takes_to_read_is_no_stall() {
    let site = Site::start("run", |it| it.set("stall_timeout", 0.5).set("service_timeout", 0.5));
    for http in BOTH {
        let (response, trace) = site.get(http, "/pieces/32").await;
        // Its end shows that both limits have passed.
        assert_eq!(text(site.get(http, "/chunked/stall").await.0).await, None);
        assert_eq!(text(response).await.map(|text| text.len()), Some(32 << 20));
        assert!(!site.collector.server_span(&trace).is_error);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn body_that_loses_its_worker_or_is_cut_by_the_drain_is_broken_and_has_a_note() {
    for host in ["run", "tls"] {
        for (sent, cause, marker) in
            [(Signal::KILL, "worker_died", ""), (Signal::TERM, "shutdown", "BODY_STALL")]
        {
            let site = Site::start(host, |it| it.set("drain_timeout", 0.3));
            let worker = text(site.get(Http::One, "/pid").await.0).await.unwrap().parse().unwrap();
            let open =
                [site.get(Http::One, "/chunked/stall").await, site.get(Http::Two, "/chunked/stall").await];
            assert_eq!(text(site.get(Http::One, "/others").await.0).await.as_deref(), Some("2"));
            process_tests::rig::until("both stall", || site.server.times_logged("second row: stall") == 2);
            signal(worker, sent);
            for (response, trace) in open {
                assert_eq!(text(response).await, None, "{host} {cause}");
                assert_note(&site.collector.server_span(&trace), cause, marker);
            }
        }
    }
}

#[test]
fn http10_body_that_does_not_end_well_is_a_reset() {
    let site = Site::start("run", |it| it.set("service_timeout", 0.5));
    let send = |how: &str| {
        let (mut client, trace) = (site.server.connect(), new_trace_id());
        client
            .write(format!("GET /chunked/{how} HTTP/1.0\r\ntraceparent: 00-{trace}-{CALLER_SPAN}-01\r\n\r\n"))
            .unwrap();
        assert_eq!(client.read_head().unwrap().status, 200);
        (client, trace)
    };
    let rest = |mut client: process_tests::Client| {
        client.stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind())
    };
    assert_eq!(rest(send("whole").0), Ok(8));
    for (how, cause) in
        [("panic", "panic"), ("error", "body_error"), ("stall", "worker_died"), ("block", "stalled")]
    {
        let (client, trace) = send(how);
        if how == "stall" {
            signal(site.server.worker(), Signal::KILL);
        }
        assert_eq!(rest(client), Err(std::io::ErrorKind::ConnectionReset), "{how}");
        assert_note(&site.collector.server_span(&trace), cause, "");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn client_that_leaves_a_stream_makes_no_note() {
    let site = Site::start("run", |it| it);
    for http in BOTH {
        let (mut response, trace) = site.get(http, "/chunked/stall").await;
        response.frame().await.unwrap().unwrap();
        drop(response);
        assert_eq!(site.collector.server_span(&trace).get("error.type"), "");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn layer_on_a_client_leaves_the_handlers_deadline_alone() {
    for host in ["run", "axum"] {
        let site = Site::start(host, |it| it.set("service_timeout", 600));
        for http in BOTH {
            assert_eq!(
                text(site.get(http, "/client").await.0).await.as_deref(),
                Some("503 10"),
                "{host} {http:?}"
            );
        }
    }
}
