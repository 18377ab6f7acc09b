//! The line that a note names, for each kind of hang.

use crate::*;

/// Checks that the stack has the marked lines, the library `call`, and nothing of the runtime.
fn assert_shows(collector: &Collector, reply: &Reply, name: &str, call: &str, blocked: bool) {
    let span = collector.server_span(&reply.trace_id);
    let stack = stack(&span);
    println!("{name}:\n{stack}");
    assert_eq!(reply.status, 503);
    assert_noted(&span, "timeout", name);
    assert_eq!(span.get("lastwords.blocked"), blocked.to_string());
    assert!(span.get("code.function.name").starts_with("fixture_notes::hangs::"));
    for place in marked(name) {
        assert!(stack.contains(&format!("{place})")), "{name} lacks {place}");
    }
    for branch in stack.split("\nand\n") {
        let own = branch.lines().skip(usize::from(branch.starts_with("in ")));
        own.for_each(|line| assert!(line.starts_with("at fixture_notes::hangs::"), "noise in {name}"));
    }
    assert!(stack.lines().next().unwrap().contains(call), "{name} is not in {call}");
}

#[test]
fn awaiting_handler_shows_its_awaits_and_the_library_call() {
    let hangs = [
        ("timer", "tokio::time::sleep::Sleep"),
        ("reqwest_call", "reqwest::"),
        ("hyper_call", "hyper_util::client"),
        ("socket", "ReadU8"),
        ("semaphore", "Semaphore::acquire"),
        ("lock", "Mutex<T>::lock"),
        ("channel", "Receiver<T>::recv"),
        ("full_channel", "Sender<T>::send"),
        ("reply", "oneshot::Receiver"),
        ("join", "Sleep"),
        ("select", "Sleep"),
        ("task", "JoinHandle"),
        ("blocking_task", "JoinHandle"),
        ("unordered", "futures_util::stream"),
        ("nested", "Sleep"),
        ("instrumented", "Sleep"),
    ];
    let collector = Collector::start();
    let server = fixture("", &collector).set("service_timeout", 2).start();
    let clients = hangs.map(|(name, _)| send(&server, &format!("/{name}")).0);
    for ((name, call), mut client) in hangs.into_iter().zip(clients) {
        assert_shows(&collector, &client.read().unwrap(), name, call, false);
    }
}

#[test]
fn blocked_handler_shows_its_thread() {
    let hangs = [
        ("thread_sleep", "std::thread"),
        ("deadlock", "Mutex<T>::lock"),
        ("blocking_read", "read_exact"),
        ("in_place", "std::thread"),
        ("blocking_channel", "Receiver<T>::recv"),
        ("spin", ""),
    ];
    let collector = Collector::start();
    let server = fixture("", &collector).set("threads", hangs.len() + 1).start();
    for (name, call) in hangs {
        assert_shows(&collector, &server.get(&format!("/{name}")), name, call, true);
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
