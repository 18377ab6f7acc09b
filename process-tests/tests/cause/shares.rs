//! Which line is blamed, when the time went to several.

use crate::*;

#[test]
fn awaits_that_follow_each_other_are_never_shown_as_waited_on_together() {
    let collector = Collector::start();
    let server = fixture(&collector).set("service_timeout", 0.1).start();
    let mut with_stack = 0;
    for _ in 0..10 {
        for (_client, trace_id) in [(); 10].map(|()| send(&server, "/in_turn")) {
            let stack = collector.server_span(&trace_id).stack().to_owned();
            let waits = stack.matches(" s waiting on").count();
            let last = stack.matches("at the end").count();
            assert!(waits <= 1 || last == 1 || stack.contains("no last stack"), "{stack}");
            with_stack += usize::from(waits > 0);
        }
    }
    assert!(with_stack > 0);
}

#[test]
fn blocking_in_short_pieces_is_blamed_and_the_last_await_is_shown() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    for milliseconds in [30, 4] {
        let span = note(&server, &collector, &format!("/pieces/{milliseconds}"));
        assert_eq!(blamed(&span), ["pieces", "thread"], "pieces of {milliseconds} ms");
        assert!(marks(&span).contains(&"innocent".to_owned()));
    }
}

#[test]
fn line_that_waits_on_two_things_in_turn_is_blamed_for_both() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    assert_eq!(blamed(&note(&server, &collector, "/two_kinds"))[0], "two_kinds");
}

#[test]
fn log_record_stays_short_with_many_branches_and_neighbours() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    server.get("/idle_tasks");
    let trace_id = server.get("/wide").trace_id;
    server.logged(&format!("trace_id=\"{trace_id}\""));

    let log = server.log();
    let record = log.split_once("timeout: GET /wide").unwrap().1.split_once("error.type=").unwrap().0;
    assert!((15..=27).contains(&record.lines().count()), "{record}");
}
