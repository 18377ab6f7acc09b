//! The crate's own log. A thread writes it, so a subscriber stuck on a full pipe holds up nothing else.

use std::{
    fmt,
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc,
    },
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc::UnboundedSender;
use tracing::Level;

use crate::util::sync::{self, Mutex};

/// Records that may wait for the writer; further ones are counted and left out.
const BACKLOG: usize = 1024;
const FLUSH_WAIT: Duration = Duration::from_millis(200);

/// A name, and its value if it has one.
pub(crate) type Field = (&'static str, Option<Value>);

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Text(String),
    Integer(i64),
    Float(f64),
    Flag(bool),
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) level: Level,
    pub(crate) at: SystemTime,
    pub(crate) text: String,
    /// The trace id and the span id that it is about.
    #[cfg_attr(not(feature = "otel"), allow(dead_code))]
    pub(crate) span: Option<(u128, u64)>,
    pub(crate) fields: Vec<Field>,
    /// Makes the `tracing` event, whose field names are fixed where it is written.
    pub(crate) event: fn(Level, &dyn fmt::Display, &[Field]),
}

enum Message {
    Record(Record),
    Flush(mpsc::Sender<()>),
}

static SUBSCRIBER: Mutex<Option<UnboundedSender<Record>>> = Mutex::new(None);
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);
static WRITER: LazyLock<mpsc::SyncSender<Message>> = LazyLock::new(|| {
    let (sender, messages) = mpsc::sync_channel(BACKLOG);
    sync::spawn("log", move || {
        for message in messages {
            handle(message);
        }
    });
    sender
});

/// Starts the writer's thread now, because by the first record the system may have none to give.
#[cfg_attr(not(feature = "otel"), allow(dead_code))]
pub(crate) fn start() {
    LazyLock::force(&WRITER);
}

pub(crate) fn info(text: String) {
    record(Record::plain(Level::INFO, text));
}

pub(crate) fn warn(text: String) {
    record(Record::plain(Level::WARN, text));
}

pub(crate) fn error(text: String) {
    record(Record::plain(Level::ERROR, text));
}

pub(crate) fn record(record: Record) {
    if let Some(subscriber) = &*SUBSCRIBER.lock() {
        let _ = subscriber.send(record.clone());
    }
    if WRITER.try_send(Message::Record(record)).is_err() {
        // Relaxed: a plain counter.
        LEFT_OUT.fetch_add(1, Ordering::Relaxed);
    }
}

/// A copy of every later record, also while the writer is blocked. It ends the channel of an earlier call.
#[cfg(feature = "otel")]
pub(crate) fn subscribe() -> tokio::sync::mpsc::UnboundedReceiver<Record> {
    let (sender, records) = tokio::sync::mpsc::unbounded_channel();
    *SUBSCRIBER.lock() = Some(sender);
    records
}

/// Waits until everything logged so far is written, unless the log is blocked.
pub(crate) fn flush() {
    let (done, written) = mpsc::channel();
    if WRITER.try_send(Message::Flush(done)).is_ok() {
        let _ = written.recv_timeout(FLUSH_WAIT);
    }
}

fn handle(message: Message) {
    match LEFT_OUT.swap(0, Ordering::Relaxed) {
        0 => {}
        count => write(&Record::plain(
            Level::WARN,
            format!("{count} log records were left out while the log was blocked"),
        )),
    }
    match message {
        // A subscriber's panic costs one record, not the thread.
        Message::Record(record) => drop(std::panic::catch_unwind(|| write(&record))),
        Message::Flush(done) => drop(done.send(())),
    }
}

/// Offers the record to the subscriber, and writes it to stderr if no layer took it. A filter can
/// silence routine records, but not a warning or a note.
fn write(record: &Record) {
    let Record { level, at, ref text, .. } = *record;
    let message = Watched { text, read: AtomicBool::new(false) };
    (record.event)(level, &message, &record.fields);
    let silenced = level == Level::INFO
        && tracing::dispatcher::has_been_set()
        && !tracing::enabled!(target: "lastwords", Level::INFO);
    if !message.read.into_inner() && !silenced {
        let time = humantime::format_rfc3339_micros(at);
        // One write, so that records of several processes do not interleave.
        let _ = io::stderr().write_all(format!("{time} {level:>5} lastwords: {text}\n").as_bytes());
    }
}

impl Record {
    fn plain(level: Level, text: String) -> Self {
        let event = |level, text: &dyn fmt::Display, _: &[Field]| match level {
            Level::ERROR => tracing::error!(target: "lastwords", "{text}"),
            Level::WARN => tracing::warn!(target: "lastwords", "{text}"),
            _ => tracing::info!(target: "lastwords", "{text}"),
        };
        Self { level, at: SystemTime::now(), text, span: None, fields: Vec::new(), event }
    }
}

impl Value {
    pub(crate) fn as_tracing(&self) -> &dyn tracing::Value {
        match self {
            Self::Text(text) => text,
            Self::Integer(number) => number,
            Self::Float(number) => number,
            Self::Flag(flag) => flag,
        }
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Integer(number.try_into().unwrap_or(i64::MAX))
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Float(number)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

/// Text that knows whether anyone has formatted it.
struct Watched<'a> {
    text: &'a str,
    read: AtomicBool,
}

impl fmt::Display for Watched<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Relaxed: read back by the same thread.
        self.read.store(true, Ordering::Relaxed);
        f.write_str(self.text)
    }
}
