//! The clients. None retries, and each writes every request into the ledger.

use std::{
    io,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use crate::{
    ledger::{Connection, Entry, Ledger},
    rig::*,
    support::*,
};

const BETWEEN_REQUESTS: Duration = Duration::from_millis(5);
/// A draining worker may close a connection that has been idle for a second, so none is reused that late.
const STALE: Duration = Duration::from_millis(500);

pub struct Load<'a> {
    address: SocketAddr,
    ledger: &'a Ledger,
    random: fastrand::Rng,
}

impl<'a> Load<'a> {
    pub fn new(address: SocketAddr, ledger: &'a Ledger, seed: u64) -> Self {
        Self { address, ledger, random: fastrand::Rng::with_seed(seed) }
    }

    fn path(&mut self) -> &'static str {
        match self.random.u32(..100) {
            0 => NAP,
            1 => "/panic",
            2..5 => "/block?seconds=0.01",
            5..30 => "/sleepy?nap_seconds=0.01",
            _ => "/hello",
        }
    }

    fn exchange(
        &self,
        connection: &mut Connection,
        path: &'static str,
        worker: Option<u32>,
        read: impl FnOnce(&mut Client) -> io::Result<Reply>,
    ) -> Option<Reply> {
        let trace_id = new_trace_id();
        let parent = format!("00-{trace_id}-{CALLER_SPAN}-01");
        let Connection { client, number } = connection;
        let reply = client.send("GET", path, &[("traceparent", &parent)]).and_then(|_| read(client));
        let outcome = reply.as_ref().map(|it| it.status).map_err(|it| Unanswered::Broken(it.to_string()));
        self.ledger.enter(Entry { trace_id, path, worker, connection: *number, outcome });
        reply.ok()
    }

    /// The reply, if the connection can be used again.
    pub fn ask(&self, client: &mut Connection, path: &'static str, worker: Option<u32>) -> Option<Reply> {
        let reply = self.exchange(client, path, worker, Client::read);
        reply.filter(|reply| reply.header("connection") != Some("close"))
    }

    pub fn connect(&self) -> Connection {
        self.ledger.connections().open(self.address)
    }

    /// The worker that has the connection, if that can be used again.
    pub fn ask_worker(&self, connection: &mut Connection) -> Option<u32> {
        self.ask(connection, "/pid", None)?.body.parse().ok()
    }

    fn connect_to_worker(&self) -> Option<(Connection, u32)> {
        let mut connection = self.connect();
        self.ask_worker(&mut connection).map(|worker| (connection, worker))
    }

    pub fn kept_alive(mut self, going_on: &dyn Fn() -> bool) {
        while going_on() {
            let Some((mut client, worker)) = self.connect_to_worker() else { continue };
            loop {
                let (path, asked) = (self.path(), Instant::now());
                let reply = self.ask(&mut client, path, Some(worker));
                thread::sleep(BETWEEN_REQUESTS);
                if reply.is_none() || asked.elapsed() > STALE || !going_on() {
                    break;
                }
            }
        }
    }

    pub fn fresh(mut self, going_on: &dyn Fn() -> bool) {
        while going_on() {
            let path = self.path();
            self.ask(&mut self.connect(), path, None);
            thread::sleep(2 * BETWEEN_REQUESTS);
        }
    }

    /// Event streams, each read to its end: a whole one ends with the shutdown notice.
    pub fn streams(self, going_on: &dyn Fn() -> bool) {
        while going_on() {
            let Some((mut client, worker)) = self.connect_to_worker() else { continue };
            self.exchange(&mut client, "/events", Some(worker), |client| {
                let (reply, mut last) = (client.read_head()?, String::new());
                while reply.status == 200 && going_on() {
                    match client.read_chunk()? {
                        chunk if !chunk.is_empty() => last = chunk,
                        _ if last.contains("event: shutdown") => break,
                        _ => return Err(io::Error::other("the stream ended without the notice")),
                    }
                }
                Ok(reply)
            });
        }
    }

    async fn ask_http2(
        &self,
        &(ref connection, number): &(Http2, u64),
        path: &'static str,
        worker: Option<u32>,
    ) -> Option<String> {
        let trace_id = new_trace_id();
        let (outcome, body) = match connection.get(path, &trace_id).await {
            Ok((status, body)) => (Ok(status), Some(body)),
            Err(why) => (Err(why), None),
        };
        self.ledger.enter(Entry { trace_id, path, worker, connection: number, outcome });
        body
    }

    pub fn http2(mut self, going_on: &dyn Fn() -> bool) {
        block_on(async {
            while going_on() {
                let Connection { client, number } = self.connect();
                let stream = client.stream.into_inner();
                stream.set_nonblocking(true).unwrap();
                let connection =
                    (Http2::over(tokio::net::TcpStream::from_std(stream).unwrap()).await, number);
                let worker = self.ask_http2(&connection, "/pid", None).await.and_then(|it| it.parse().ok());
                while worker.is_some() && going_on() {
                    let paths = [self.path(), self.path(), self.path()];
                    let bodies = join_all(paths.map(|path| self.ask_http2(&connection, path, worker))).await;
                    if bodies.contains(&None) {
                        break;
                    }
                    tokio::time::sleep(2 * BETWEEN_REQUESTS).await;
                }
            }
        });
    }
}
