//! `recorder_dir`: what a start delivers after every process of the one before was killed.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
    thread,
    time::Duration,
};

use tempfile::TempDir;

use crate::{
    dying::death_note,
    lines::{assert_at, without_core_dumps},
    rig::*,
    support::*,
};

fn files(folder: impl AsRef<Path>) -> Vec<fs::DirEntry> {
    fs::read_dir(folder).unwrap().map(Result::unwrap).collect()
}

fn recording(launch: Launch, folder: &TempDir, collector: &Collector) -> Launch {
    launch.exporting(collector).set("recorder_dir", folder.path().display())
}

fn kill(mut server: Server) {
    // Stopped first, so that no process has the time to react to another's death.
    server.signal_group(Signal::STOP);
    server.signal_group(Signal::KILL);
    server.exit();
}

#[test]
fn next_start_delivers_once_and_as_the_dead_process_under_run_serve_and_the_layer_alone() {
    for (options, workers) in [("", 1), ("", 0), ("current_thread", 0), ("layer_alone", 0)] {
        let (collector, folder) = (Collector::start(), TempDir::new().unwrap());
        let launch = || {
            let launch = Launch::example("fixture-notes").env("FIXTURE", options).set("workers", workers);
            recording(launch, &folder, &collector).set("service_timeout", 600).set("slow_after", 0.05)
        };
        let server = launch().start();
        let (answered, mut client) = (server.get("/pid"), server.connect());
        let hanging = client.send("GET", "/timer", &[]).unwrap();
        server.logged("slow: GET /timer");
        assert!(files(&folder).iter().all(|file| file.metadata().unwrap().mode() & 0o777 == 0o600));
        kill(server);

        let mut server = launch().start();
        let died = death_note(&collector, &hanging, "killed", false);
        assert_eq!(died.resource["process.pid"], answered.body, "{options}");
        assert!(died.start < died.end);
        assert!(!collector.server_span(&answered.trace_id).is_error);
        server.logged("worker_died: GET /timer");
        until("the delivered file to go", || files(&folder).len() == 1);
        kill(server);

        server = launch().start();
        assert!(server.stop().success());
        assert_eq!(
            collector.spans(&hanging).iter().filter(|span| span.get("error.type") == "worker_died").count(),
            1
        );
        assert!(files(&folder).is_empty(), "{options}");
    }
}

#[test]
fn crash_with_no_supervisor_has_its_line_at_the_next_start_of_the_same_build_only() {
    for next in ["fixture-cluster", "sleepy"] {
        let (collector, folder) = (Collector::start(), TempDir::new().unwrap());
        let mut server = recording(without_core_dumps(), &folder, &collector).set("workers", 0).start();
        let mut client = server.connect();
        let trace = client.send("GET", "/die/segfault", &[]).unwrap();
        server.exit();

        let server = recording(Launch::example(next), &folder, &collector).start();
        let span = death_note(&collector, &trace, "SIGSEGV", true);
        if next == "sleepy" {
            server.logged("it ran another build");
            assert_eq!(span.get("code.line.number"), "");
        } else {
            assert_at(&span, "segfault");
        }
    }
}

#[test]
fn crash_loop_during_an_outage_keeps_few_files_and_among_them_the_one_with_a_note() {
    let (mut collector, folder) = (Collector::down(), TempDir::new().unwrap());
    let server = recording(fixture(), &folder, &collector).start();
    let (_held, trace) = server.begin("hold", &[]);
    kill(server);
    for _ in 0..14 {
        kill(recording(fixture(), &folder, &collector).start());
        assert!(files(&folder).len() <= 11);
    }

    collector.come_up();
    let _server = recording(fixture(), &folder, &collector).start();
    death_note(&collector, &trace, "killed", true);
}

#[test]
fn start_that_fails_during_an_outage_leaves_the_files_for_the_next() {
    let (collector, folder, flags) = (Collector::start(), TempDir::new().unwrap(), Flags::new(&[]));
    let launch = || recording(flags.fixture(), &folder, &collector).set("flush_timeout", 0.5);
    let server = launch().start();
    let (_client, trace) = server.begin("wait", &[]);
    kill(server);

    collector.behave(Behaviour::Status(503));
    flags.raise("fail-boot");
    assert!(!launch().spawn().exit().success());

    collector.behave(Behaviour::Accept);
    flags.lower("fail-boot");
    let _server = launch().start();
    assert_eq!(collector.server_span(&trace).get("error.type"), "worker_died");
}

#[test]
fn recorder_of_a_live_instance_is_left_alone() {
    let (collector, folder) = (Collector::start(), TempDir::new().unwrap());
    let live = recording(fixture(), &folder, &collector).start();
    let (_held, trace) = live.begin("hold", &[]);
    assert!(recording(fixture(), &folder, &collector).start().stop().success());

    assert_eq!((files(&folder).len(), collector.spans(&trace).len()), (1, 0));
}

#[test]
fn damaged_and_foreign_files_get_one_warning_and_links_are_not_followed() {
    let (collector, folder, elsewhere) =
        (Collector::start(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let target = elsewhere.path().join("precious");
    fs::write(&target, "precious").unwrap();
    symlink(&target, folder.path().join("link.recorder")).unwrap();
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    fs::write(folder.path().join("damaged.recorder"), vec![7; 100_000]).unwrap();

    let mut server = recording(fixture(), &folder, &collector).start();
    assert!(server.logged("damaged.recorder").contains("damaged, or not a recorder"));
    assert!(server.stop().success());
    assert_eq!([server.times_logged("is ignored"), server.times_logged("WARN")], [1, 2]);
    assert_eq!((files(&folder).len(), fs::read_to_string(target).unwrap()), (2, "precious".to_owned()));
}

#[test]
fn folder_that_cannot_be_used_gets_one_warning_and_the_supervisor_still_recovers() {
    let root = TempDir::new().unwrap();
    symlink(root.path(), root.path().join("link")).unwrap();
    // Nobody can make a folder or a file in `/proc`.
    for folder in [root.path().join("link/"), "/proc/missing".into(), "/proc/sys/vm".into()] {
        let collector = Collector::start();
        let mut server = fixture().exporting(&collector).set("recorder_dir", folder.display()).start();
        let (worker, (_held, trace)) = (server.worker(), server.begin("hold", &[]));
        signal(worker, Signal::KILL);

        death_note(&collector, &trace, "SIGKILL", true);
        server.replaced(worker);
        assert!(server.stop().success());
        assert_eq!(server.times_logged("cannot be used"), 1);
    }
}

/// Every later release must deliver this file whole. It is never rewritten; a new version adds another.
#[test]
fn stored_sample_of_version_2_is_delivered_whole() {
    let (collector, folder) = (Collector::start(), TempDir::new().unwrap());
    let mut bytes = Vec::new();
    for line in include_str!("version-2.recorder.txt").lines() {
        let (offset, hex) = line.split_once(' ').unwrap();
        bytes.resize(usize::from_str_radix(offset, 16).unwrap(), 0);
        bytes.extend((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()));
    }
    bytes.resize(1 << 20, 0);
    fs::write(folder.path().join("sample.recorder"), bytes).unwrap();
    let mut server = recording(fixture(), &folder, &collector).start();
    assert!(server.stop().success());

    let trace = |digit: &str| digit.repeat(32);
    let names = |digit| {
        let mut names: Vec<_> = collector.spans(&trace(digit)).into_iter().map(|span| span.name).collect();
        names.sort();
        names
    };
    assert_eq!(names("1"), ["GET /sleepy", "compute_dynamism", "napping"]);
    assert_eq!(names("2"), ["GET /sleepy", "compute_dynamism", "napping"]);
    assert_eq!(names("3"), ["GET /die/{how}", "dying"]);
    assert!(!collector.server_span(&trace("1")).is_error);
    let (waiting, crashed) = (
        death_note(&collector, &trace("2"), "SIGSEGV", false),
        death_note(&collector, &trace("3"), "SIGSEGV", true),
    );
    assert_eq!(
        (waiting.resource["service.name"].as_str(), crashed.get("url.path")),
        ("sample", "/die/segfault")
    );
    assert!(crashed.get("lastwords.worker.memory").parse::<u64>().unwrap() > 0);
    assert!(server.logged("worker_died: GET /sleepy").contains("request_id=\"waiting\""));
    for span in [waiting, crashed] {
        assert!(span.event("exception").unwrap()["exception.stacktrace"].contains("]+0x"), "{span:#?}");
    }
}

/// `GROUP_KILLS=200 cargo test --test death whole_group` is the long run, and `KILLS_SEED` gives another.
#[test]
fn random_kills_of_the_whole_group_under_load_lose_no_trace_of_an_answered_request() {
    let (kills, mut random) = (knob("GROUP_KILLS", 8), fastrand::Rng::with_seed(knob("KILLS_SEED", 1)));
    let (collector, folder, answered) =
        (Collector::start(), TempDir::new().unwrap(), Watched::<Vec<String>>::default());
    let launch = |workers| {
        recording(fixture(), &folder, &collector).env("OTEL_BSP_SCHEDULE_DELAY", 50).set("workers", workers)
    };
    for _ in 0..kills {
        let mut server = launch(random.usize(..3)).spawn();
        let address = server.address();
        let load = |going_on: &dyn Fn() -> bool| {
            let Ok(mut client) = Client::connect(address) else { return };
            while going_on()
                && let Ok(reply) = client.get("/sleepy?nap_seconds=0.001")
            {
                answered.change(|answered| answered.push(reply.trace_id));
            }
        };
        under_load(&[&load, &load, &load], || {
            // One kill in four falls in the boot, while the last one's files are being delivered.
            let more = if random.u8(..4) == 0 { 0 } else { random.usize(1..150) };
            let enough = answered.change(|answered| answered.len()) + more;
            answered.wait(|all| (all.len() >= enough).then_some(())).expect("no answers");
            thread::sleep(Duration::from_micros(random.u64(..10_000)));
            server.signal_group(Signal::KILL);
        });
        server.exit();
    }
    assert!(launch(1).start().stop().success());

    let answered = answered.change(std::mem::take);
    collector.received.change(|received| {
        let arrived: HashSet<_> = received.spans.iter().map(|span| (&*span.trace_id, &*span.name)).collect();
        let whole = |trace: &&String| {
            ["GET /sleepy", "compute_dynamism", "napping"].iter().all(|name| arrived.contains(&(trace, name)))
        };
        let lost: Vec<_> = answered.iter().filter(|trace| !whole(trace)).collect();
        let twice = received.spans.len() - arrived.len();
        println!("{kills} kills: {} answered, {} lost, {twice} spans twice", answered.len(), lost.len());
        assert!(!answered.is_empty() && lost.is_empty(), "{lost:?}");
    });
    assert!(files(&folder).is_empty());
}
