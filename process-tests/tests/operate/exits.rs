//! What a worker's exit must take with it: its child processes, and other calls of `serve`.

use crate::*;

fn child(server: &Server, holder: &str) -> u32 {
    server.get(&format!("/child/{holder}")).body.parse().unwrap()
}

#[test]
fn clean_exit_under_load_ends_a_kill_on_drop_child_and_no_other() {
    let server = service().start();
    let load = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            server.worker();
        }
    };
    let free = child(&server, "nobody");
    under_load(&[&load], || {
        for _ in 0..knob("RELOADS", 10) {
            let (worker, held) = (server.worker(), child(&server, "task"));
            server.signal(Signal::HUP);
            server.replaced(worker);
            until("the child to go", || !alive(held));
        }
    });
    assert!(alive(free));
}

#[test]
fn exit_with_a_blocked_thread_ends_the_children_of_every_task() {
    for holder in ["blocked-request", "blocked-task"] {
        let server = service().set("drain_timeout", 0.2).start();
        let (worker, waiting) = (server.worker(), child(&server, "task"));
        let _client = send(&server, &format!("/child/{holder}"), 1);
        let blocked = server.logged("blocking with ").parse().unwrap();
        server.signal(Signal::HUP);
        server.replaced(worker);
        until("the children to go", || !alive(waiting) && !alive(blocked));
    }
}

#[test]
fn frozen_worker_is_killed_with_its_children() {
    let server = service().set("stuck_timeout", 2).start();
    let (worker, held) = (server.worker(), child(&server, "task"));
    signal(worker, Signal::STOP);
    server.replaced(worker);
    until("the child to go", || !alive(held));
}

#[test]
fn process_with_two_calls_of_serve_ends_when_either_retires() {
    for (second, retiring) in
        [("joined", "first"), ("joined", "second"), ("thread", "first"), ("thread", "second")]
    {
        let launch = Launch::example("fixture-operate").set("service_timeout", 0.2).set("term_on_timeout", 1);
        let mut server = launch.env("SECOND", second).spawn();
        let address = |name: &str| server.logged(&format!("{name} at ")).parse().unwrap();
        for name in ["first", "second"] {
            assert_eq!(get_with(address(name), "/pid", &[]).status, 200);
        }
        assert_eq!(get_with(address(retiring), "/nap", &[]).status, 503);
        assert_eq!(server.exit().code(), Some(1));
        assert_eq!(server.times_logged("exits: "), 2);
    }
}
