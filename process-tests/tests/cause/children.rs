//! The stack goes on into followed children, and says where one is not followed.

use crate::*;

#[test]
fn stack_goes_on_into_each_kind_of_child() {
    let kinds: [(&str, &str, &[&str]); 8] = [
        ("spawn", "semaphore", &["fetch"]),
        ("spawn_blocking", "thread", &["resize"]),
        ("join_set", "semaphore", &["fetch"]),
        ("buffer_unordered", "semaphore", &["fetch"]),
        ("join_all", "semaphore", &["fetch"]),
        ("join_few", "semaphore", &["fetch"]),
        ("join_handles", "semaphore", &["fetch"]),
        ("nested", "semaphore", &["fetch", "buffer_unordered", "middle"]),
    ];
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let requests = kinds.map(|(route, ..)| send(&server, &format!("/{route}")));
    for ((route, waiting_on, inner), (_client, trace_id)) in kinds.into_iter().zip(requests) {
        let span = collector.server_span(&trace_id);
        assert_eq!(blamed(&span), [inner[0], waiting_on], "{route}");
        assert_eq!(marks(&span)[..=inner.len()], [inner, &[route]].concat());
        assert!(span.stack().lines().next().unwrap().ends_with("in a child"), "{route}");
        let own = format!("task of GET /{route},");
        assert!(!span.neighbours().iter().any(|line| line.contains(&own)), "{route} lists its child twice");
    }
}

#[test]
fn child_that_blocks_a_thread_of_the_runtime_is_named() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    assert_eq!(blamed(&note(&server, &collector, "/blocked_child")), ["resize", "thread"]);
}

#[test]
fn children_at_the_same_line_are_counted() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let span = note(&server, &collector, "/three_hang");
    assert!(span.stack().contains("waiting on a semaphore in 3 children"), "{}", span.stack());
}

#[test]
fn child_that_hangs_comes_before_loops_on_a_timer() {
    let collector = Collector::start();
    let server = fixture(&collector).start();
    assert_eq!(blamed(&note(&server, &collector, "/beside_a_heartbeat")), ["fetch", "semaphore"]);
}

#[test]
fn stack_that_ends_at_a_child_names_the_call_that_would_follow_it() {
    let kinds = [
        ("bare_spawn", "lastwords::spawn or lastwords::spawn_blocking"),
        ("beside_a_followed_child", "lastwords::spawn or lastwords::spawn_blocking"),
        ("bare_join_set", "lastwords::follow"),
        ("bare_join_all", "lastwords::follow"),
    ];
    let collector = Collector::start();
    let server = fixture(&collector).start();
    let requests = kinds.map(|(route, _)| send(&server, &format!("/{route}")));
    for ((route, call), (_client, trace_id)) in kinds.into_iter().zip(requests) {
        let span = collector.server_span(&trace_id);
        assert_eq!(blamed(&span), [route, "task"]);
        assert!(span.stack().contains(&format!("not followed; {call} would follow it")), "{route}");
    }
}
