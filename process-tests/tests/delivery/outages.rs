use std::{
    collections::HashSet,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::*;

#[test]
fn notes_outlast_ordinary_spans_across_a_replacement_and_every_loss_is_counted() {
    const ORDINARY: usize = 1500;

    for ending in [Signal::HUP, Signal::KILL] {
        let mut collector = Collector::down();
        let launch =
            fixture("", &collector).set("workers", 1).set("flush_timeout", 2).set("service_timeout", 0.5);
        let mut server = launch.start();
        // Once a note has been logged, the debug information is read and the others follow at once.
        server.logged(&time_out(&server));
        let (worker, mut client) = (server.worker(), server.connect());
        let mut ordinary: HashSet<_> =
            (0..ORDINARY).map(|_| client.get("/bulky/8000/0").unwrap().trace_id).collect();
        let (mut clients, mut noted) = (Vec::from_iter((0..500).map(|_| server.connect())), HashSet::new());
        for _ in 0..10 {
            noted.extend(clients.iter_mut().map(|client| client.send("GET", "/pending", &[]).unwrap()));
            for client in &mut clients {
                let reply = client.read().unwrap();
                assert_eq!(reply.status, 503);
                // As it is when the watchdog has answered.
                if reply.header("connection") == Some("close") {
                    *client = server.connect();
                }
            }
        }
        drop((client, clients));
        if ending == Signal::HUP {
            server.signal(ending)
        } else {
            signal(worker, ending)
        }
        server.logged(&format!("(pid {worker}) is gone"));

        collector.come_up();
        assert!(server.stop().success());
        let mut others = 0;
        for span in collector.received.change(|received| std::mem::take(&mut received.spans)) {
            let is_note = span.get("error.type") == "timeout" && noted.remove(&span.trace_id);
            others += usize::from(!is_note && !ordinary.remove(&span.trace_id));
        }
        assert_eq!(noted.len(), 0, "notes are missing after {ending:?}");
        // The three others are the first note and two requests for the worker's id.
        let missing = (ordinary.len() + 3 - others) as i64;
        assert!(missing > 0);
        assert_eq!(highest(&collector, "lastwords.spans.lost"), Some(missing), "after {ending:?}");
    }
}

/// Forwards connections to `collector`. Raising the result makes those that exist silently drop everything.
fn firewall(collector: &Collector) -> (String, Arc<AtomicUsize>) {
    let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").unwrap(), collector.address);
    let (url, resets) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(AtomicUsize::new(0)));
    let current = resets.clone();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let (Ok(far), born) = (TcpStream::connect(upstream), current.load(Ordering::SeqCst)) else {
                return;
            };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let current = current.clone();
                thread::spawn(move || {
                    let mut buffer = [0; 8192];
                    while let Ok(len @ 1..) = from.read(&mut buffer) {
                        if current.load(Ordering::SeqCst) == born {
                            let _ = to.write_all(&buffer[..len]);
                        }
                    }
                });
            }
        }
    });
    (url, resets)
}

#[test]
fn a_connection_that_was_dropped_silently_does_not_hold_the_flush() {
    for protocol in PROTOCOLS {
        let collector = Collector::start();
        collector.behave(Behaviour::Reject(0));
        let (url, resets) = firewall(&collector);
        let launch =
            fixture("", &collector).env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("{url}/v1/traces"));
        let launch =
            launch.env("OTEL_EXPORTER_OTLP_TIMEOUT", 600_000).env("OTEL_BSP_EXPORT_TIMEOUT", 600_000);
        let mut server = launch.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol).start();
        collector.server_span(&time_out(&server));
        // The warning shows that the answer has come back, and the connection is idle.
        server.logged("not to my taste");
        resets.fetch_add(1, Ordering::SeqCst);
        let noted = time_out(&server);

        assert!(server.stop().success());
        assert_eq!(collector.spans(&noted).len(), 1, "{}", server.log());
    }
}

#[test]
fn logs_and_metrics_wait_for_a_collector_that_is_away() {
    for protocol in PROTOCOLS {
        let mut collector = Collector::down();
        let launch = fixture("", &collector).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        // A delta that is dropped never comes again.
        let launch = launch.env("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta");
        let server = launch.env("OTEL_METRIC_EXPORT_INTERVAL", 50).start();
        let noted = time_out(&server);
        server.logged(&noted);
        server.logged("log records cannot be delivered");
        server.logged("metric points cannot be delivered");

        collector.come_up();
        note_record(&collector, &noted);
        assert_eq!(eventually("the count", || highest(&collector, "lastwords.timeouts")), 1);
    }
}

#[test]
fn the_flush_tries_logs_and_metrics_again_while_the_collector_restarts() {
    let collector = Collector::start();
    collector.received.change(|received| received.restarting = true);
    let mut server = fixture("", &collector).start();
    let noted = time_out(&server);
    server.signal(Signal::TERM);
    server.logged("metric points cannot be delivered");

    collector.received.change(|received| received.restarting = false);
    assert!(server.exit().success());
    note_record(&collector, &noted);
    assert_eq!(highest(&collector, "lastwords.timeouts"), Some(1));
}

#[test]
fn a_warning_in_a_success_is_logged() {
    for protocol in PROTOCOLS {
        let collector = Collector::start();
        collector.behave(Behaviour::Reject(0));
        let server = fixture("", &collector).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol).start();
        time_out(&server);
        server.logged("took spans with a warning: not to my taste");
    }
}

#[test]
fn the_flush_needs_no_new_thread() {
    // A limit on threads does not bind root, so the address space is limited to less than one more stack.
    const STACK: u64 = 1 << 30;

    let collector = Collector::start();
    let by_name = collector.endpoint().replace("127.0.0.1", "localhost");
    let launch = fixture("gauge", &collector).env("OTEL_EXPORTER_OTLP_ENDPOINT", by_name);
    let mut server = launch.env("RUST_MIN_STACK", STACK).env("OTEL_BLRP_SCHEDULE_DELAY", 600_000).start();
    let (worker, trace_id) = (server.worker(), server.get("/pid").trace_id);
    let status = std::fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
    let kilobytes: u64 =
        status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    let limit = Some(kilobytes * 1024 + STACK * 3 / 4);
    prlimit(Pid::from_raw(worker as i32), Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();

    assert!(server.stop().success());
    assert_eq!(collector.spans(&trace_id).len(), 1);
    assert_eq!(highest(&collector, "lastwords.worker.exits"), Some(1));
    collector.received.change(|received| {
        assert!(
            received.metrics.iter().any(|metric| metric.name == "fixture.gauge") && !received.logs.is_empty()
        );
    });
}
