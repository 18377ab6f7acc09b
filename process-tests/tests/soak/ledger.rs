//! What the clients saw, set against what the collector got and which workers were made to die.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{rig::*, support::*};

/// The longest from a worker's doom to its end: a frozen one lasts `stuck_timeout`.
const DYING: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Entry {
    pub trace_id: String,
    pub path: &'static str,
    /// Known once its connection has answered `/pid`.
    pub worker: Option<u32>,
    pub sent: Instant,
    pub ended: Instant,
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
struct Books {
    entries: Vec<Entry>,
    traces: HashMap<String, Vec<Trace>>,
    resent: usize,
    doomed: Vec<(u32, Instant)>,
}

#[derive(Default)]
pub struct Ledger(Mutex<Books>);

impl Ledger {
    pub fn enter(&self, entry: Entry) {
        self.0.lock().unwrap().entries.push(entry);
    }

    /// Says that a worker is being made to die.
    pub fn doom(&self, worker: u32) {
        self.0.lock().unwrap().doomed.push((worker, Instant::now()));
    }

    pub fn is_victim(&self, worker: u32) -> bool {
        self.0.lock().unwrap().is_victim(worker)
    }

    /// Takes over what the collector has received.
    pub fn collect(&self, collector: &Collector) {
        let spans = collector.received.change(|it| {
            (it.logs, it.metrics) = Default::default();
            std::mem::take(&mut it.spans)
        });
        let books = &mut *self.0.lock().unwrap();
        for span in spans.into_iter().filter(|span| span.is_server) {
            let (error, worker) = (span.get("error.type").to_owned(), span.resource["process.pid"].parse());
            let trace = Trace { span_id: span.span_id, error, worker: worker.unwrap() };
            match books.traces.entry(span.trace_id).or_default() {
                known if known.contains(&trace) => books.resent += 1,
                known => known.push(trace),
            }
        }
    }

    pub fn summary(&self) -> String {
        let (books, mut counts) = (self.0.lock().unwrap(), BTreeMap::<_, usize>::new());
        for entry in &books.entries {
            let outcome = match &entry.outcome {
                Ok(status) => status.to_string(),
                Err(Unanswered::Refused) => "refused by GOAWAY".to_owned(),
                Err(Unanswered::Broken(_)) => "no answer".to_owned(),
            };
            let trace = books.traces(entry).first().map_or("no span", |trace| &trace.error);
            *counts.entry(format!("{outcome} {trace}").trim().to_owned()).or_default() += 1;
        }
        format!("{} requests: {counts:?}; {} server spans came twice", books.entries.len(), books.resent)
    }

    /// Everything that does not add up.
    pub fn audit(&self) -> Vec<String> {
        let books = self.0.lock().unwrap();
        let faults = books.entries.iter().filter_map(|entry| {
            Some(format!("{}: {entry:?}, {:?}", books.fault(entry)?, books.traces(entry)))
        });
        let idle = !books.entries.iter().any(|entry| entry.outcome == Ok(200));
        faults.chain(idle.then(|| "no request succeeded".to_owned())).collect()
    }
}

impl Books {
    fn is_victim(&self, worker: u32) -> bool {
        self.doomed.iter().any(|(doomed, _)| *doomed == worker)
    }

    fn traces(&self, entry: &Entry) -> &[Trace] {
        self.traces.get(&entry.trace_id).map_or(&[], Vec::as_slice)
    }

    fn fault(&self, entry: &Entry) -> Option<&'static str> {
        let traces = self.traces(entry);
        let has = |error: &str| traces.iter().any(|trace| trace.error == error);
        let lost_worker = match traces.first().map(|trace| trace.worker).or(entry.worker) {
            Some(worker) => self.is_victim(worker),
            // Accepted and never read, so only the time says by whom.
            None => self.doomed.iter().any(|(_, at)| *at <= entry.ended && entry.sent <= *at + DYING),
        };
        // A worker can die between an answer and its record. Its note then stands for both.
        let died = has("worker_died");
        let rules = [
            (traces.iter().any(|trace| trace.span_id != traces[0].span_id), "two server spans"),
            (died && !lost_worker, "a worker died that nobody harmed"),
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
                Err(Unanswered::Broken(_)) => (!lost_worker, "no answer, from a worker that nobody harmed"),
            },
        ];
        rules.into_iter().find_map(|(broken, rule)| broken.then_some(rule))
    }
}
