//! Log records that the collector has not acknowledged. Ours, with the notes, have room of their own.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
};

use opentelemetry::{
    InstrumentationScope,
    logs::{AnyValue, LogRecord, Logger, LoggerProvider},
};
use opentelemetry_sdk::logs::{SdkLogRecord, SdkLogger, SdkLoggerProvider};

use crate::otel::{
    export::{Backlog, MAX_BATCH_BYTES},
    otlp::Signal,
};

/// The memory for our own records, and again for the application's.
const ROOM: usize = 16 << 20;
/// More than a record takes on the wire beside its body and attributes, and a value beside its content.
const RECORD_OVERHEAD: usize = 256;
const VALUE_OVERHEAD: usize = 16;

/// Only a logger can make a record.
pub(super) fn blank_record() -> SdkLogRecord {
    static LOGGER: LazyLock<SdkLogger> =
        LazyLock::new(|| SdkLoggerProvider::builder().build().logger("lastwords"));
    LOGGER.create_log_record()
}

pub(super) struct Entry {
    record: SdkLogRecord,
    scope: InstrumentationScope,
    size: usize,
}

impl Entry {
    pub(super) fn new(record: SdkLogRecord, scope: InstrumentationScope) -> Arc<Self> {
        Arc::new(Self { size: record_size(&record), record, scope }).fit(MAX_BATCH_BYTES)
    }

    pub(super) fn parts(&self) -> (&SdkLogRecord, &InstrumentationScope) {
        (&self.record, &self.scope)
    }

    /// Itself, or a copy whose body and values are cut so that it takes about `limit` bytes at most.
    pub(super) fn fit(self: Arc<Self>, limit: usize) -> Arc<Self> {
        if self.size <= limit {
            return self;
        }
        let (old, mut record) = (&self.record, blank_record());
        if let Some(at) = old.timestamp() {
            record.set_timestamp(at);
        }
        if let Some(at) = old.observed_timestamp() {
            record.set_observed_timestamp(at);
        }
        if let (Some(number), Some(text)) = (old.severity_number(), old.severity_text()) {
            record.set_severity_number(number);
            record.set_severity_text(text);
        }
        if let Some(name) = old.event_name() {
            record.set_event_name(name);
        }
        if let Some(target) = old.target() {
            record.set_target(target.clone());
        }
        if let Some(context) = old.trace_context() {
            record.set_trace_context(context.trace_id, context.span_id, context.trace_flags);
        }
        if let Some(body) = old.body() {
            record.set_body(cut(body, limit / 2));
        }
        let longest = limit / 4 / old.attributes_iter().count().max(1);
        record.add_attributes(old.attributes_iter().map(|(key, value)| (key.clone(), cut(value, longest))));
        record.add_attribute("lastwords.truncated", true);
        Arc::new(Self { size: record_size(&record), record, scope: self.scope.clone() })
    }
}

fn cut(value: &AnyValue, longest: usize) -> AnyValue {
    match value {
        _ if value_size(value) <= longest + VALUE_OVERHEAD => value.clone(),
        AnyValue::String(text) => {
            text.as_str()[..text.as_str().floor_char_boundary(longest)].to_owned().into()
        }
        _ => "…".into(),
    }
}

fn record_size(record: &SdkLogRecord) -> usize {
    let attributes = record.attributes_iter().map(|(key, value)| key.as_str().len() + value_size(value));
    RECORD_OVERHEAD + record.body().map_or(0, value_size) + attributes.sum::<usize>()
}

fn value_size(value: &AnyValue) -> usize {
    VALUE_OVERHEAD
        + match value {
            AnyValue::String(text) => text.as_str().len(),
            AnyValue::Bytes(bytes) => bytes.len(),
            AnyValue::ListAny(values) => values.iter().map(value_size).sum(),
            AnyValue::Map(map) => map.iter().map(|(key, value)| key.as_str().len() + value_size(value)).sum(),
            _ => 0,
        }
}

#[derive(Default)]
struct Fifo {
    entries: VecDeque<Arc<Entry>>,
    size: usize,
    /// How many at the front are in the batch that is being sent.
    sending: usize,
}

impl Fifo {
    fn push(&mut self, entry: Arc<Entry>, most: usize) -> bool {
        let fits = self.entries.len() < most && self.size + entry.size <= ROOM;
        if fits {
            self.size += entry.size;
            self.entries.push_back(entry);
        }
        fits
    }
}

pub(super) struct Queue {
    own: Fifo,
    application: Fifo,
    most_application: usize,
    lost: u64,
}

impl Queue {
    pub(super) fn new(most_application: usize) -> Self {
        Self { own: Fifo::default(), application: Fifo::default(), most_application, lost: 0 }
    }

    pub(super) fn push_own(&mut self, entry: Arc<Entry>) {
        self.lost += u64::from(!self.own.push(entry, usize::MAX));
    }

    pub(super) fn push_application(&mut self, entry: Arc<Entry>) {
        self.lost += u64::from(!self.application.push(entry, self.most_application));
    }
}

impl Backlog for Queue {
    type Batch = Vec<Arc<Entry>>;

    const SIGNAL: Signal = Signal::Logs;

    fn len(&self) -> usize {
        self.own.entries.len() + self.application.entries.len()
    }

    fn is_filling(&self) -> bool {
        self.own.size + self.application.size >= MAX_BATCH_BYTES
    }

    /// Our own records go first.
    fn batch(&mut self, most: usize, bytes: usize) -> Option<(Self::Batch, usize)> {
        let (mut batch, mut size) = (Vec::new(), 0);
        for fifo in [&mut self.own, &mut self.application] {
            fifo.sending = 0;
            for entry in fifo.entries.iter().take(most - batch.len()) {
                if !batch.is_empty() && size + entry.size > bytes {
                    break;
                }
                batch.push(entry.clone());
                size += entry.size;
                fifo.sending += 1;
            }
        }
        (!batch.is_empty()).then_some((batch, size))
    }

    fn settle(&mut self, rejected: u64) {
        self.lost += rejected.min((self.own.sending + self.application.sending) as u64);
        for fifo in [&mut self.own, &mut self.application] {
            fifo.size -= fifo.entries.drain(..fifo.sending).map(|entry| entry.size).sum::<usize>();
            fifo.sending = 0;
        }
    }

    fn lost(&self) -> u64 {
        self.lost
    }
}
