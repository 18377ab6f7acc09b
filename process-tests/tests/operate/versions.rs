//! A worker under a supervisor of version 0.1.0, whose part the test plays.

use std::{
    io::{BufRead, BufReader, IoSlice},
    mem::MaybeUninit,
    net::TcpListener,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::*;

const ORDERS: &str = r#"{"index":0,"layout":1,"heir":false,"relieved":null,"stop":null,"hurried":false,"settings":{},"poll":0,"status":[0,""]}"#;

struct OldSupervisor {
    socket: BufReader<UnixStream>,
    address: SocketAddr,
    worker: Server,
}

impl OldSupervisor {
    fn start(launch: Launch) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let descriptors = [listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
        writeln!(&socket, "{ORDERS}").unwrap();

        let role = format!("1:{}:{}", std::process::id(), rustix::fs::fstat(&theirs).unwrap().st_ino);
        let mut launch = launch.env("__LASTWORDS_WORKER", role);
        launch.0.stdin(OwnedFd::from(theirs));
        Self {
            socket: BufReader::new(socket),
            address: listener.local_addr().unwrap(),
            worker: launch.spawn(),
        }
    }

    fn report(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let lines = self.socket.by_ref().lines();
        lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).find(is_wanted).unwrap()
    }

    fn order(&self, from: &str, to: &str) {
        writeln!(self.socket.get_ref(), "{}", ORDERS.replace(from, to)).unwrap();
    }
}

#[test]
fn worker_serves_reports_and_obeys() {
    let mut old = OldSupervisor::start(Launch::example("fixture-operate").set("service_timeout", 5));
    old.report(|report| report["booted"] == true);
    assert_eq!(get_with(old.address, "/panic/now", &[]).status, 500);
    old.report(|report| report["notes"][0]["cause"] == "panic");

    let mut client = Client::connect(old.address).unwrap();
    client.send("GET", "/status", &[]).unwrap();
    old.report(|report| report["status_wanted"] == 1);
    old.order(r#"[0,""]"#, r#"[1,"the whole server"]"#);
    assert_eq!(client.read().unwrap().body, "the whole server");

    old.order(r#""relieved":null"#, r#""relieved":"SIGHUP""#);
    assert!(old.worker.exit().success());
}

#[test]
fn worker_with_a_listener_that_its_supervisor_lacks_says_what_to_do() {
    let report = OldSupervisor::start(service()).report(|report| report["boot_error"].is_string());
    assert_eq!(
        report["boot_error"],
        r#"the supervisor has no listener "admin"; restart the supervisor to add one"#
    );
}
