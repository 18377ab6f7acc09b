//! The line that a note names, for each kind of hang.

use crate::*;

/// Checks that the stack has the marked lines, the library `call`, and nothing of the runtime.
fn assert_shows(
    collector: &Collector,
    reply: &Reply,
    (name, call, waiting_on): (&str, &str, &str),
    blocked: bool,
) {
    let span = collector.server_span(&reply.trace_id);
    let stack = span.stack();
    println!("{name}:\n{stack}");
    assert_eq!(reply.status, 503);
    assert_noted(&span, "timeout", name);
    assert_eq!(span.get("lastwords.blocked"), blocked.to_string());
    assert!(span.get("code.function.name").starts_with("fixture_notes::hangs::"));
    for place in marked(name) {
        assert!(stack.contains(&format!("{place})")), "{name} lacks {place}");
    }
    let frames = |kind| stack.lines().filter_map(move |line| line.trim_start().strip_prefix(kind));
    assert!(frames("at ").all(|frame| frame.starts_with("fixture_notes::hangs::")), "noise in {name}");
    assert!(frames("in ").count() <= 2 * marked(name).len(), "noise in {name}");
    assert!(call.is_empty() || frames("in ").any(|frame| frame.contains(call)), "{name} is not in {call}");
    assert_eq!(span.get("lastwords.waiting_on"), waiting_on, "{name}");
}

#[test]
fn awaiting_handler_shows_its_awaits_and_the_library_call() {
    let hangs = [
        ("timer", "tokio::time::sleep::Sleep", "timer"),
        ("reqwest_call", "reqwest::", "socket"),
        ("hyper_call", "hyper_util::client", "socket"),
        ("socket", "ReadU8", "socket"),
        ("semaphore", "Semaphore::acquire", "semaphore"),
        ("lock", ">::lock", "lock"),
        ("channel", ">::recv", "channel"),
        ("full_channel", ">::send", "channel"),
        ("reply", "oneshot::Receiver", "channel"),
        ("join", "Sleep", "timer"),
        ("select", "Sleep", "timer"),
        ("task", "JoinHandle", "task"),
        ("blocking_task", "JoinHandle", "task"),
        ("unordered", "futures_util::stream", "task"),
        ("nested", "Sleep", "timer"),
        ("instrumented", "Sleep", "timer"),
    ];
    let collector = Collector::start();
    let server = fixture("", &collector).set("service_timeout", 2).start();
    let clients = hangs.map(|(name, ..)| send(&server, &format!("/{name}")).0);
    for (hang, mut client) in hangs.into_iter().zip(clients) {
        assert_shows(&collector, &client.read().unwrap(), hang, false);
    }
}

#[test]
fn blocked_handler_shows_its_thread() {
    let hangs = [
        ("thread_sleep", "::sleep", "thread"),
        ("deadlock", ">::lock", "thread"),
        ("blocking_read", "read_exact", "thread"),
        ("in_place", "::sleep", "thread"),
        ("blocking_channel", ">::recv", "thread"),
        ("spin", "", "cpu"),
    ];
    let collector = Collector::start();
    let server = fixture("", &collector).set("threads", hangs.len() + 1).start();
    for hang in hangs {
        assert_shows(&collector, &server.get(&format!("/{}", hang.0)), hang, true);
    }
}

#[test]
fn note_without_a_stack_says_so_and_names_the_open_spans() {
    let collector = Collector::start();
    let server = fixture("", &collector).start();
    let span = collector.server_span(&server.get("/never").trace_id);

    let why = "no stack: the handler waits on something that registers no waker";
    assert_eq!(stack(&span).split_once('\n').unwrap().0, why);
    assert_eq!(span.get("code.line.number"), "");
    for named in [stack(&span), &server.logged(&format!("{why}\n    "))] {
        assert!(["open spans: ", "outer", "inner"].iter().all(|text| named.contains(text)), "{named}");
    }
}

#[test]
fn application_keeps_its_own_sigurg_handler() {
    let (collector, gate) = (Collector::start(), Gate::new());
    let server = fixture("sigurg", &collector).start();
    let reply = server.get(&gate.path("block"));
    assert_noted(&collector.server_span(&reply.trace_id), "timeout", "block");
    drop(gate);

    let count = || server.get("/sigurgs").body.parse::<u32>().unwrap();
    let before = count();
    server.signal(Signal::URG);
    eventually("the application's handler to run", || (count() > before).then_some(()));
}
