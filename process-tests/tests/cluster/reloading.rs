use std::{
    fs,
    io::{IoSlice, Write},
    mem::MaybeUninit,
    net::TcpListener,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::symlink, net::UnixStream},
    },
    path::{Path, PathBuf},
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;

use crate::{rig::*, support::*};

/// A folder that programs are deployed to. Only the fixture answers `/index`, and `sleepy` does not.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        // Beside the examples, for hard links.
        Self(TempDir::new_in(example("sleepy").parent().unwrap()).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, make: impl FnOnce(&Path) -> std::io::Result<()>) {
        make(&self.path("staged")).unwrap();
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::rename(self.path("staged"), self.path(name)).unwrap();
    }

    fn deploy(&self, name: &str, program: &str) {
        self.put(name, |staged| fs::hard_link(example(program), staged));
    }

    fn start(&self, name: &str, workers: u64) -> (Server, Vec<u32>) {
        let launch = Launch::program(&self.path(name)).set("health_listen", "127.0.0.1:0");
        let server = launch.set("workers", workers).spawn();
        let workers = server.settled(workers, &[]);
        (server, workers)
    }
}

#[test]
fn hup_runs_the_new_binary_in_each_slot_in_turn_and_nothing_else_does() {
    let site = Site::new();
    site.deploy("app", "sleepy");
    let (server, first) = site.start("app", 2);
    site.deploy("app", "fixture-cluster");
    first.iter().for_each(|worker| signal(*worker, Signal::KILL));
    let old = server.settled(2, &first);
    assert_eq!(server.get("/index").status, 404);

    server.signal(Signal::HUP);
    let new = server.settled(2, &old);
    assert!((0..10).all(|_| server.get("/index").status == 200));
    let steps = new.iter().flat_map(|pid| [format!("(pid {pid}) started"), format!("(pid {pid}) is ready")]);
    server.logged_in_order(&steps.collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(fs::read_to_string(format!("/proc/{}/comm", new[0])).unwrap(), "app\n");
}

#[test]
fn hup_follows_a_switched_symlink() {
    let site = Site::new();
    site.deploy("v1/app", "sleepy");
    site.deploy("v2/app", "fixture-cluster");
    site.put("current", |staged| symlink("v1", staged));
    let (server, old) = site.start("current/app", 1);

    site.put("current", |staged| symlink("v2", staged));
    server.signal(Signal::HUP);
    server.settled(1, &old);
    assert_eq!(server.get("/index").status, 200);
}

#[test]
fn hup_with_a_broken_binary_changes_nothing() {
    let site = Site::new();
    site.deploy("app", "sleepy");
    let (server, old) = site.start("app", 2);
    let open = descriptors(server.child.id());
    let reload = |failures| {
        server.signal(Signal::HUP);
        until("the reload to be given up", || server.times_logged("does not boot") == failures);
        assert_eq!(server.settled(2, &[]), old);
    };
    site.put("app", |staged| symlink("/bin/false", staged));
    (1..=4).for_each(reload);
    site.put("app", |staged| fs::write(staged, "half an upload"));
    reload(5);
    until("the broken binaries to be closed", || descriptors(server.child.id()) <= open);

    fs::remove_file(site.path("app")).unwrap();
    server.signal(Signal::HUP);
    server.logged("so nothing is replaced");
    signal(old[0], Signal::KILL);
    server.settled(2, &old[..1]);

    site.deploy("app", "fixture-cluster");
    server.signal(Signal::HUP);
    until("the mended binary", || server.get("/index").status == 200);
}

#[test]
fn worker_with_another_control_version_says_so_and_the_old_one_serves_on() {
    let flags = Flags::new(&[]);
    let server = flags.fixture().start();
    let old = server.worker();
    flags.raise("other-version");
    server.signal(Signal::HUP);

    server.logged("the supervisor speaks control version 0 and this program 1");
    server.logged("does not boot");
    assert_eq!(server.settled(1, &[]), [old]);
    assert_eq!(server.worker(), old);
}

/// The test plays a supervisor of another release.
#[test]
fn worker_with_another_recorder_layout_says_so_and_serves_without_recording() {
    let (listener, memory) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempfile().unwrap());
    memory.set_len(1 << 20).unwrap();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let (mut space, passed) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))], [listener.as_fd(), memory.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    rustix::net::sendmsg(&ours, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    ours.write_all(b"{\"index\":4,\"layout\":99,\"from_the_future\":true}\n").unwrap();
    let role = format!("1:{}:{}", std::process::id(), rustix::fs::fstat(&theirs).unwrap().st_ino);
    let mut launch = fixture().env("__LASTWORDS_WORKER", role);
    launch.0.stdin(OwnedFd::from(theirs));
    let mut worker = launch.spawn();

    worker.logged("the supervisor reads recorder layout 99 and this worker writes ");
    assert_eq!(Client::connect(listener.local_addr().unwrap()).unwrap().get("/index").unwrap().body, "4");
    drop(ours);
    assert!(worker.exit().success());
    assert!(std::io::read_to_string(memory).unwrap().bytes().all(|byte| byte == 0));
}
