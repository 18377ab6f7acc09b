//! What the tests of `fixture-cluster` share: its flags, its probes, an HTTP/2 client and `/proc`.

use std::{env, fs, net::SocketAddr, path::Path, str::FromStr, sync::Arc, thread};

use bytes::Bytes;
use rustix::process::{Resource, Rlimit};
use serde_json::Value;
use tempfile::TempDir;

use crate::*;

pub const NAP: &str = "/sleepy?nap_seconds=600";

/// The files that steer the fixture.
pub struct Flags(TempDir);

impl Flags {
    pub fn new(raised: &[&str]) -> Self {
        let flags = Self(TempDir::new().unwrap());
        for name in raised {
            flags.raise(name);
        }
        flags
    }

    pub fn raise(&self, name: &str) {
        fs::write(self.0.path().join(name), "").unwrap();
    }

    pub fn lower(&self, name: &str) {
        fs::remove_file(self.0.path().join(name)).unwrap();
    }

    pub fn fixture(&self) -> Launch {
        self.steer(fixture())
    }

    pub fn steer(&self, launch: Launch) -> Launch {
        launch.env("FIXTURE_FLAGS", self.0.path().display())
    }
}

pub fn fixture() -> Launch {
    Launch::example("fixture-cluster").set("health_listen", "127.0.0.1:0")
}

/// The fixture as `script` starts it, where it is `$0`.
pub fn through_shell(script: &str) -> Launch {
    let mut launch = Launch::program(Path::new("sh")).set("health_listen", "127.0.0.1:0");
    launch.0.args(["-c", script]).arg(example("fixture-cluster"));
    launch
}

/// A number by which a longer or another run is asked for.
pub fn knob<T: FromStr>(variable: &str, default: T) -> T {
    env::var(variable).map_or(default, |text| text.parse().ok().expect(variable))
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// Raises this process's limit, which its children inherit, and returns it.
pub fn most_descriptors() -> u64 {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    maximum.unwrap_or(u64::MAX)
}

pub fn descriptors(process: u32) -> usize {
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()
}

/// Resident memory that is not backed by a file.
pub fn kilobytes(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

impl Server {
    pub fn probe(&self, path: &str) -> Reply {
        Client::connect(self.probes()).unwrap().get(path).unwrap()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.probe("/status").body).unwrap()
    }

    /// Every worker's index, process id and phase, by index.
    pub fn members(&self) -> Vec<(u64, u32, String)> {
        let status = self.status();
        let member = |it: &Value| {
            Some((it["index"].as_u64()?, it["pid"].as_u64()? as u32, it["phase"].as_str()?.to_owned()))
        };
        let mut members: Vec<_> =
            status["workers"].as_array().unwrap().iter().map(|it| member(it).unwrap()).collect();
        members.sort();
        members
    }

    /// Waits until `count` workers serve, with no others and none of `gone`. Their ids, by index.
    #[track_caller]
    pub fn settled(&self, count: u64, gone: &[u32]) -> Vec<u32> {
        eventually("the workers to settle", || {
            let members = self.members();
            let steady = members.iter().all(|(_, pid, phase)| phase == "serving" && !gone.contains(pid));
            (steady && members.iter().map(|member| member.0).eq(0..count))
                .then(|| members.iter().map(|member| member.1).collect())
        })
    }

    /// Sends a request to `/wait` or `/hold`, and returns once its handler runs. Also gives the trace.
    pub fn begin(&self, route: &str, headers: &[(&str, &str)]) -> (Client, String) {
        let (mut client, tag) = (self.connect(), new_trace_id());
        let trace = client.send("GET", &format!("/{route}/{tag}"), headers).unwrap();
        self.logged(&format!("{route}ing {tag}"));
        (client, trace)
    }

    pub fn times_logged(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }

    /// Asserts that each text has been logged, in this order.
    #[track_caller]
    pub fn logged_in_order(&self, texts: &[&str]) {
        self.logged(texts[texts.len() - 1]);
        let log = self.log();
        texts.iter().fold(log.as_str(), |rest, text| rest.split_once(text).expect(text).1);
    }
}

/// Why an HTTP/2 request has no answer.
#[derive(Debug, PartialEq)]
pub enum Unanswered {
    /// It was not sent, or the server's GOAWAY says that it was not taken.
    Refused,
    Broken(String),
}

/// One HTTP/2 connection, which never retries.
#[derive(Clone)]
pub struct Http2(h2::client::SendRequest<Bytes>);

impl Http2 {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self::over(stream).await
    }

    pub async fn over(
        io: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let (requests, connection) = h2::client::handshake(io).await.unwrap();
        tokio::spawn(connection);
        Self(requests)
    }

    pub async fn get(&self, path: &str, trace_id: &str) -> Result<(u16, String), Unanswered> {
        let request = http::Request::get(format!("http://test{path}"))
            .header("traceparent", format!("00-{trace_id}-{CALLER_SPAN}-01"));
        let mut requests = self.0.clone().ready().await.map_err(|_| Unanswered::Refused)?;
        let (response, _) =
            requests.send_request(request.body(()).unwrap(), true).map_err(|_| Unanswered::Refused)?;
        let answer = async {
            let (head, mut body) = response.await?.into_parts();
            let mut text = String::new();
            while let Some(chunk) = body.data().await {
                text += &String::from_utf8_lossy(&chunk?);
            }
            Ok((head.status.as_u16(), text))
        };
        tokio::time::timeout(PATIENCE, answer).await.expect("no answer").map_err(|error: h2::Error| {
            match error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR) {
                true => Unanswered::Refused,
                false => Unanswered::Broken(error.to_string()),
            }
        })
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// Makes requests for as long as its argument says so.
pub type Traffic<'a> = &'a (dyn Fn(&dyn Fn() -> bool) + Sync);

/// Runs `work` while each of `loads` runs on a thread.
pub fn under_load(loads: &[Traffic<'_>], work: impl FnOnce()) {
    let working = Arc::new(());
    let watching = Arc::downgrade(&working);
    thread::scope(|scope| {
        // Dropped also when `work` panics.
        let _working = working;
        for load in loads {
            scope.spawn(|| load(&|| watching.strong_count() > 0));
        }
        work();
    });
}
