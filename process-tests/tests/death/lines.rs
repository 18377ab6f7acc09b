//! The line that the note of a death names.

use std::{fs, process::Command};

use crate::{
    dying::{death_note, nap},
    rig::*,
    support::*,
};

/// Asserts that the span names the line that the fixture marks with `// at: NAME`.
#[track_caller]
pub fn assert_at(span: &Span, name: &str) {
    let mark = format!("// at: {name}");
    let line =
        include_str!("../../fixtures/cluster.rs").lines().position(|line| line.ends_with(&mark)).unwrap();
    assert!(span.get("code.file.path").ends_with("cluster.rs"), "{span:#?}");
    assert_eq!(span.get("code.line.number"), (line + 1).to_string(), "{span:#?}");
}

/// Stops the worker once none of its threads is on its way anywhere.
pub fn freeze(worker: u32) {
    until("the worker to rest", || {
        let mut threads = fs::read_dir(format!("/proc/{worker}/task")).unwrap();
        threads.all(|task| {
            fs::read_to_string(task.unwrap().path().join("stat")).is_ok_and(|stat| stat.contains(") S "))
        })
    });
    signal(worker, Signal::STOP);
}

pub fn without_core_dumps() -> Launch {
    through_shell(r#"ulimit -c 0; exec "$0""#)
}

#[test]
fn crash_names_its_line_and_goes_on_as_it_would_have() {
    let collector = Collector::start();
    let server = without_core_dumps().exporting(&collector).start();
    for (how, exit, message) in [
        ("abort", "SIGABRT", ""),
        ("segfault", "SIGSEGV", ""),
        ("libc", "SIGSEGV", ""),
        ("bus", "SIGBUS", ""),
        ("overflow", "SIGABRT", "has overflowed its stack"),
        ("allocation", "SIGABRT", "memory allocation of"),
    ] {
        let (worker, mut client) = (server.worker(), server.connect());
        let trace = client.send("GET", &format!("/die/{how}"), &[]).unwrap();
        assert_at(&death_note(&collector, &trace, exit, true), how);
        server.logged(message);
        server.replaced(worker);
    }
}

#[test]
fn crash_outside_any_request_has_a_note_of_its_own_and_reaches_the_applications_handler() {
    let (collector, flags) = (Collector::start(), Flags::new(&["crash-handler"]));
    let server = flags.steer(without_core_dumps()).exporting(&collector).start();
    let _answer = server.connect().get("/die/outside");

    let note = collector.find("the crash", |span| !span.get("code.line.number").is_empty());
    assert_at(&note, "segfault");
    server.logged("worker_died: the worker crashed outside any request (SIGSEGV)");
    server.logged("the application saw the crash");
}

#[test]
fn worker_that_freezes_outside_any_request_has_its_stacks_read() {
    let (collector, flags) = (Collector::start(), Flags::new(&["hold-freeze"]));
    let server = flags.fixture().exporting(&collector).set("stuck_timeout", 2).start();
    server.get("/die/freeze");
    flags.lower("hold-freeze");

    let note = collector.find("the note", |span| span.get("error.type") == "stuck");
    assert!(
        note.event("exception").unwrap()["exception.stacktrace"].contains("fixture_cluster::freeze"),
        "{note:#?}"
    );
}

#[test]
fn killed_worker_leaves_the_last_known_line_of_an_old_request_and_its_size() {
    let collector = Collector::start();
    let server = fixture().exporting(&collector).set("service_timeout", 600).set("slow_after", 3).start();
    server.get("/grow/50");
    let (worker, (_napping, trace)) = (server.worker(), nap(&server));
    server.logged("slow: GET /sleepy");
    signal(worker, Signal::KILL);

    let span =
        collector.find("the note", |span| span.trace_id == trace && span.get("error.type") == "worker_died");
    assert!(span.get("code.file.path").ends_with("routes.rs"), "{span:#?}");
    assert!(span.get("lastwords.worker.memory").parse::<u64>().unwrap() > 50_000_000);
}

#[test]
fn worker_of_another_build_than_its_supervisor_is_symbolized_with_its_own() {
    let (collector, folder) =
        (Collector::start(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let path = folder.path().join("app");
    // With no build id and no symbols, the supervisor's own file would be of no use.
    let mut strip = Command::new("strip");
    strip.args(["-R", ".note.gnu.build-id", "-o"]).arg(&path).arg(example("fixture-cluster"));
    assert!(strip.status().unwrap().success());
    let server = Launch::program(&path).exporting(&collector).set("stuck_timeout", 2).start();
    let first = server.worker();
    fs::remove_file(&path).unwrap();
    fs::hard_link(example("fixture-cluster"), &path).unwrap();
    server.signal(Signal::HUP);
    let (worker, (_held, trace)) = (server.replaced(first), server.begin("hold", &[]));
    fs::remove_file(&path).unwrap();
    freeze(worker);

    assert_at(&death_note(&collector, &trace, "SIGKILL", true), "hold");
}

#[test]
fn limit_on_file_size_leaves_a_server_without_a_recorder_that_says_why() {
    let mut server = through_shell(r#"ulimit -f 10000; exec "$0""#).start();
    assert!(server.logged("workers have no recorder").contains("RLIMIT_FSIZE"));
    assert!(server.stop().success());
}

#[test]
fn core_dump_that_outlasts_stuck_timeout_is_not_cut() {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    if pattern.contains(['|', '/', '@'])
        || rustix::process::getrlimit(rustix::process::Resource::Core).maximum.is_some()
    {
        return println!("skipped: core dumps are limited here, or do not go to the working folder");
    }
    let (collector, folder) =
        (Collector::start(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let mut launch = through_shell(r#"ulimit -c unlimited; exec "$0""#).exporting(&collector);
    launch.0.current_dir(folder.path());
    let server = launch.set("stuck_timeout", 0.5).set("service_timeout", 600).start();
    server.get("/grow/1000");
    let mut client = server.connect();
    let trace = client.send("GET", "/die/abort", &[]).unwrap();

    assert_at(&death_note(&collector, &trace, "SIGABRT", true), "abort");
    server.logged("has crashed, and dumps core");
    let core = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap();
    assert!(core.metadata().unwrap().len() > 1_000_000_000);
}
