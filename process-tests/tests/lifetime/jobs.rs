use process_tests::Span;

use crate::{assert_note, site::*};

fn job(site: &Site, name: &str) -> Span {
    site.collector.find(name, |span| span.name == name)
}

#[test]
fn process_without_http_notes_its_jobs_and_finishes_the_last_before_it_stops() {
    let mut site = Site::start("jobs", |it| it.env("JOBS", "quick,hang,panic,outlast,never"));
    site.server.logged("began outlast");
    assert!(site.server.stop().success());
    site.server.logged_in_order(&[
        "quick: ok",
        "hang: timeout",
        "panic: panic",
        "outlast: ok",
        "takes no more",
    ]);
    assert!(!site.server.log().contains("began never"));
    assert_note(&job(&site, "hang"), "timeout", "JOB_HANG");
    assert_note(&job(&site, "panic"), "panic", "JOB_PANIC");
    assert!(!job(&site, "quick").is_error && !job(&site, "outlast").is_error);
}

#[test]
fn job_that_blocks_counts_and_its_process_ends() {
    let mut site =
        Site::start("jobs", |it| it.env("JOBS", "block").set("term_on_timeout", 1).set("stuck_timeout", 0.5));
    assert!(!site.server.exit().success());
    assert_note(&job(&site, "block"), "timeout", "JOB_BLOCK");
}

#[test]
fn job_that_the_drain_cuts_has_a_note() {
    let mut site = Site::start("jobs", |it| it.env("JOBS", "endless").set("drain_timeout", 0.3));
    site.server.logged("began endless");
    site.server.stop();
    assert_note(&job(&site, "endless"), "shutdown", "JOB_HANG");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn drain_waits_for_what_a_request_spawned() {
    for (host, http, how) in [
        ("run", Http::One, "task"),
        ("run", Http::Two, "thread"),
        ("axum", Http::Two, "task"),
        ("axum", Http::One, "thread"),
    ] {
        let mut site = Site::start(host, |it| it);
        let (response, trace) = site.get(http, &format!("/spawn/{how}")).await;
        text(response).await.unwrap();
        assert!(site.server.stop().success());
        site.server.logged_in_order(&["written", "exits"]);
        assert_eq!(
            site.collector.span(&trace, "write").parent_id,
            site.collector.server_span(&trace).span_id
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn spawned_work_that_the_drain_cuts_has_a_note_in_its_requests_trace() {
    let mut site = Site::start("run", |it| it.set("drain_timeout", 0.3));
    let traces = [
        (site.get(Http::One, "/spawn/endless-task").await.1, "TASK_HANG"),
        (site.get(Http::Two, "/spawn/endless-thread").await.1, "THREAD_HANG"),
    ];
    site.server.stop();
    for (trace, marker) in traces {
        let span = site.collector.find("the note", |span| span.trace_id == trace && span.is_error);
        assert_note(&span, "shutdown", marker);
        assert_eq!(span.parent_id, site.collector.server_span(&trace).span_id);
    }
}
