//! What the clients saw, set against what the collector got and which workers were made to die.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    sync::{Mutex, MutexGuard},
};

use crate::{procfs, rig::*, support::*};

/// A client's connection, with a number that no other has.
pub struct Connection {
    pub client: Client,
    pub number: u64,
}

#[derive(Default)]
pub struct Connections {
    opened: u64,
    /// The latest connection from each port.
    by_port: HashMap<u16, u64>,
}

impl Connections {
    pub fn open(&mut self, address: SocketAddr) -> Connection {
        let client = Client::connect(address).unwrap();
        self.opened += 1;
        self.by_port.insert(client.stream.get_ref().local_addr().unwrap().port(), self.opened);
        Connection { client, number: self.opened }
    }
}

#[derive(Debug)]
pub struct Entry {
    pub trace_id: String,
    pub path: &'static str,
    /// Known once its connection has answered `/pid`.
    pub worker: Option<u32>,
    pub connection: u64,
    pub outcome: Result<u16, Unanswered>,
}

/// The little of a server span that the audit needs, so that a long run fits in memory.
#[derive(Debug, PartialEq)]
struct Trace {
    span_id: String,
    error: String,
    worker: u32,
}

#[derive(Default)]
struct Records {
    entries: Vec<Entry>,
    traces: HashMap<String, Vec<Trace>>,
    resent: usize,
    killed: HashSet<u32>,
    /// The connections that those workers had accepted.
    lost_connections: HashSet<u64>,
}

#[derive(Default)]
pub struct Ledger {
    records: Mutex<Records>,
    connections: Mutex<Connections>,
}

impl Ledger {
    pub fn enter(&self, entry: Entry) {
        self.records.lock().unwrap().entries.push(entry);
    }

    /// No other client connects while this is held.
    pub fn connections(&self) -> MutexGuard<'_, Connections> {
        self.connections.lock().unwrap()
    }

    /// Says that a worker is about to die, with the connections that it has now.
    pub fn record_kill(&self, worker: u32, connections: &Connections) {
        let ports = procfs::client_ports(worker);
        let mut records = self.records.lock().unwrap();
        records.killed.insert(worker);
        records.lost_connections.extend(ports.iter().filter_map(|port| connections.by_port.get(port)));
    }

    pub fn was_killed(&self, worker: u32) -> bool {
        self.records.lock().unwrap().was_killed(worker)
    }

    /// Takes over what the collector has received.
    pub fn collect(&self, collector: &Collector) {
        let spans = collector.received.change(|it| {
            (it.logs, it.metrics) = Default::default();
            std::mem::take(&mut it.spans)
        });
        let records = &mut *self.records.lock().unwrap();
        for span in spans.into_iter().filter(|span| span.is_server) {
            let (error, worker) = (span.get("error.type").to_owned(), span.resource["process.pid"].parse());
            let trace = Trace { span_id: span.span_id, error, worker: worker.unwrap() };
            match records.traces.entry(span.trace_id).or_default() {
                known if known.contains(&trace) => records.resent += 1,
                known => known.push(trace),
            }
        }
    }

    pub fn summary(&self) -> String {
        let (records, mut counts) = (self.records.lock().unwrap(), BTreeMap::<_, usize>::new());
        for entry in &records.entries {
            let outcome = match &entry.outcome {
                Ok(status) => status.to_string(),
                Err(Unanswered::Refused) => "refused by GOAWAY".to_owned(),
                Err(Unanswered::Broken(_)) => "no answer".to_owned(),
            };
            let trace = records.traces(entry).first().map_or("no span", |trace| &trace.error);
            *counts.entry(format!("{outcome} {trace}").trim().to_owned()).or_default() += 1;
        }
        format!("{} requests: {counts:?}; {} server spans came twice", records.entries.len(), records.resent)
    }

    /// Everything that does not add up.
    pub fn audit(&self) -> Vec<String> {
        let records = self.records.lock().unwrap();
        let faults = records.entries.iter().filter_map(|entry| {
            Some(format!("{}: {entry:?}, {:?}", records.fault(entry)?, records.traces(entry)))
        });
        let idle = !records.entries.iter().any(|entry| entry.outcome == Ok(200));
        faults.chain(idle.then(|| "no request succeeded".to_owned())).collect()
    }
}

impl Records {
    fn was_killed(&self, worker: u32) -> bool {
        self.killed.contains(&worker)
    }

    fn traces(&self, entry: &Entry) -> &[Trace] {
        self.traces.get(&entry.trace_id).map_or(&[], Vec::as_slice)
    }

    fn fault(&self, entry: &Entry) -> Option<&'static str> {
        let traces = self.traces(entry);
        let has = |error: &str| traces.iter().any(|trace| trace.error == error);
        let lost_worker = match traces.first().map(|trace| trace.worker).or(entry.worker) {
            Some(worker) => self.was_killed(worker),
            None => self.lost_connections.contains(&entry.connection),
        };
        // A worker can die between an answer and its record. Its note then stands for both.
        let died = has("worker_died");
        let rules = [
            (traces.iter().any(|trace| trace.span_id != traces[0].span_id), "two server spans"),
            (died && !lost_worker, "a worker died that was not killed"),
            match &entry.outcome {
                Ok(_) if traces.is_empty() => (true, "answered, and no trace"),
                Ok(200) => (
                    !(has("") || died || (entry.path == "/events" && has("cancelled"))),
                    "succeeded, and has a note",
                ),
                Ok(503) => (!(has("timeout") || died), "timed out, and no note"),
                Ok(500) => (entry.path != "/panic" || !(has("panic") || died), "failed, and no panic's note"),
                Ok(_) => (true, "a status that no route gives"),
                Err(Unanswered::Refused) => (!traces.is_empty(), "refused, yet handled"),
                Err(Unanswered::Broken(_)) => (!lost_worker, "no answer, from a worker that was not killed"),
            },
        ];
        rules.into_iter().find_map(|(broken, rule)| broken.then_some(rule))
    }
}
