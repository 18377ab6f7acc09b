//! Workers that grow.

use std::{fs, path::PathBuf};

use crate::{dying::death_note, lines::assert_at, rig::*, support::*};

#[test]
fn worker_that_passes_max_memory_is_replaced_and_no_request_fails() {
    let server = fixture().set("max_memory", "80MB").start();
    let worker = server.worker();
    let load = |going_on: &dyn Fn() -> bool| {
        while going_on() {
            assert_eq!(server.get("/hello").status, 200);
        }
    };
    under_load(&[&load], || {
        assert_eq!(server.get("/grow/100").status, 200);
        server.replaced(worker);
    });
    server.logged("which is over max_memory");
    server.logged(&format!("(pid {worker}) is gone (exit status 0): memory"));
}

/// A memory cgroup with a limit of 300 MB, inside this process's own.
struct Container(PathBuf);

impl Container {
    /// `None` where this process may not make one.
    fn new() -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let (parent, limit) = match own.split_once(":memory:") {
            Some((_, path)) => {
                (format!("/sys/fs/cgroup/memory{}", path.lines().next()?), "memory.limit_in_bytes")
            }
            None => (format!("/sys/fs/cgroup{}", own.split_once("0::")?.1.trim()), "memory.max"),
        };
        let container = Self(PathBuf::from(parent).join(format!("lastwords-test-{}", new_trace_id())));
        let made =
            fs::create_dir(&container.0).and_then(|()| fs::write(container.0.join(limit), "300000000"));
        made.inspect_err(|error| println!("skipped: no memory cgroup can be made here: {error}")).ok()?;
        let _ = fs::write(container.0.join("memory.swappiness"), "0");
        let _ = fs::write(container.0.join("memory.swap.max"), "0");
        Some(container)
    }

    fn fixture(&self) -> Launch {
        through_shell(r#"echo $$ > "$CGROUP/cgroup.procs"; exec "$0""#).env("CGROUP", self.0.display())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        until("the cgroup to empty", || fs::remove_dir(&self.0).is_ok() || !self.0.exists());
    }
}

#[test]
fn oom_kill_is_named_and_has_the_lines_taken_near_the_limit() {
    let Some(container) = Container::new() else { return };
    for workers in [1, 0] {
        let (collector, folder) = (Collector::start(), tempfile::tempdir().unwrap());
        let launch = || {
            let launch = container.fixture().exporting(&collector).set("service_timeout", 600);
            launch.set("workers", workers).set("recorder_dir", folder.path().display())
        };
        let mut server = launch().start();
        // So that the request is too young for any other sample when the kill comes.
        server.get("/grow/190");
        let (_held, trace) = server.begin("hold", &[]);
        assert!(server.connect().get("/grow/400").is_err());
        if workers == 0 {
            server.exit();
            server = launch().start();
        }

        let span = death_note(&collector, &trace, "SIGKILL, OOM", true);
        assert!(span.get("lastwords.worker.memory").parse::<u64>().unwrap() > 200_000_000, "{span:#?}");
        assert_at(&span, "hold");
        server.stop();
    }
}

#[test]
fn share_of_the_containers_limit_retires_a_worker_before_the_kernel_kills_it() {
    let Some(container) = Container::new() else { return };
    let mut server = container.fixture().set("max_memory", "50%").start();
    let worker = server.worker();
    assert_eq!(server.get("/grow/170").status, 200);

    server.logged(&format!("(pid {worker}) is gone (exit status 0): memory"));
    server.stop();
}
