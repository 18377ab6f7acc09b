use crate::{rig::*, support::*};

/// Far beyond [`PATIENCE`], so a test that ends has not waited for it.
const AGES: u32 = 600;

fn patient(launch: Launch) -> Launch {
    let bounds = ["service_timeout", "drain_timeout", "hook_timeout", "flush_timeout"];
    bounds.iter().fold(launch, |launch, bound| launch.set(bound, AGES)).set("stop_timeout", 10 * AGES)
}

#[test]
fn supervisor_hook_runs_once_after_the_workers_and_all_are_told_the_signal() {
    for (workers, stop, name) in
        [(2, Signal::TERM, "SIGTERM"), (1, Signal::QUIT, "SIGQUIT"), (0, Signal::INT, "SIGINT")]
    {
        let flags = Flags::new(&["hooks"]);
        let mut server = flags.fixture().set("workers", workers).spawn();
        server.settled(workers.max(1), &[]);
        server.signal(stop);

        assert!(server.exit().success());
        let mut expected = vec![format!("worker hook: {name}"); workers.max(1) as usize];
        expected.push(format!("supervisor hook: {name}"));
        assert_eq!(
            server.log().lines().filter(|line| line.contains(" hook: ")).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn signal_that_is_left_to_the_application_replaces_nobody() {
    let flags = Flags::new(&["leave-hup"]);
    let mut server = flags.fixture().start();
    server.signal(Signal::HUP);
    server.logged("the application got HUP");

    assert!(server.stop().success());
    assert_eq!((server.times_logged("SIGHUP"), server.times_logged(") started")), (0, 1));
}

#[test]
fn code_in_a_worker_or_in_the_supervisor_stops_the_whole_server() {
    let ways: [fn(&Server); 2] = [|server| drop(server.get("/stop")), |server| server.signal(Signal::USR1)];
    for (stop, workers) in ways.into_iter().flat_map(|stop| [(stop, 0), (stop, 2)]) {
        let flags = Flags::new(&["hooks", "stop-on-usr1"]);
        let mut server = flags.fixture().set("workers", workers).start();
        stop(&server);

        assert!(server.exit().success());
        assert_eq!(server.logged("supervisor hook: "), "application");
    }
}

#[test]
fn stop_timeout_bounds_a_hanging_request_hook_and_collector_together() {
    for workers in [0, 1] {
        let (collector, flags) = (Collector::start(), Flags::new(&["hooks", "hang-hooks"]));
        collector.behave(Behaviour::Hang);
        let launch = patient(flags.fixture().exporting(&collector)).set("workers", workers);
        let mut server = launch.set("flush_timeout", 0.5).set("stop_timeout", 3).start();
        // A debug build takes seconds over its first stack, which this stop does not have.
        server.get("/panic");
        server.logged("panic: GET /panic");
        let (mut waiting, trace) = server.begin("wait", &[]);

        assert!(server.stop().success());
        assert_eq!(waiting.read().unwrap().status, 503);
        assert!(server.logged("shutdown: GET /wait").contains(&trace));
        server.logged("exit hook \"farewell\" did not finish");
        assert!(server.logged("exits: SIGTERM; ").starts_with("0 spans delivered"));
    }
}

#[test]
fn worker_that_outstays_a_stop_is_killed_and_its_notes_are_delivered() {
    let collector = Collector::start();
    let launch = patient(fixture().exporting(&collector)).set("stuck_timeout", "off");
    let mut server = launch.set("stop_timeout", 3).start();
    let (worker, (_waiting, trace)) = (server.worker(), server.begin("wait", &[]));
    signal(worker, Signal::STOP);

    assert!(server.stop().success());
    server.logged("is gone (SIGKILL): it outstayed its bounds");
    assert_eq!(collector.server_span(&trace).get("error.type"), "worker_died");
}

#[test]
fn second_int_skips_the_drain_and_the_hooks_but_not_the_flush() {
    for workers in [0, 1] {
        let (collector, flags) = (Collector::start(), Flags::new(&["hooks", "hang-hooks"]));
        let mut server = patient(flags.fixture().exporting(&collector)).set("workers", workers).start();
        let (_waiting, trace) = server.begin("wait", &[]);
        server.signal_group(Signal::INT);
        until("the drain", || server.members()[0].2 == "draining");
        server.signal_group(Signal::INT);

        assert!(server.exit().success());
        assert_eq!(collector.server_span(&trace).get("error.type"), "shutdown");
    }
}

#[test]
fn signal_to_the_whole_group_is_one_graceful_stop() {
    for stop in [Signal::INT, Signal::TERM] {
        let flags = Flags::new(&[]);
        let mut server = flags.fixture().set("workers", 2).spawn();
        server.settled(2, &[]);
        let (mut waiting, _) = server.begin("wait", &[]);
        server.signal_group(stop);
        until("the drain", || server.members().iter().any(|(.., phase)| phase == "draining"));
        flags.raise("release");

        assert_eq!(waiting.read().unwrap().status, 200);
        assert!(server.exit().success());
        assert!(server.times_logged("is gone (exit status 0): SIG") >= 2);
    }
}

#[test]
fn stop_does_not_wait_for_a_boot() {
    for workers in [0, 1] {
        let flags = Flags::new(&["hold-boot"]);
        let mut server = patient(flags.fixture()).set("boot_timeout", AGES).set("workers", workers).spawn();
        server.logged("holding the boot");
        assert!(server.stop().success());
    }
}

#[test]
fn workers_finish_flush_and_exit_when_their_supervisor_is_killed() {
    let (collector, flags) = (Collector::start(), Flags::new(&[]));
    let mut server = flags.fixture().exporting(&collector).start();
    let (mut waiting, trace) = server.begin("wait", &[]);
    server.signal(Signal::KILL);
    server.logged("retires: supervisor_gone");
    flags.raise("release");

    assert_eq!(waiting.read().unwrap().status, 200);
    server.exit();
    assert!(!collector.server_span(&trace).is_error);
}
