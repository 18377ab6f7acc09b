//! The crate's own log. A thread writes it, so a subscriber stuck on a full pipe holds up nothing else.

use std::{
    fmt,
    io::{self, Write},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc,
    },
    time::{Duration, SystemTime},
};

use tracing::Level;

use crate::{
    note::TraceIds,
    util::{sync, sync::Mutex},
};

/// Records that may wait for the writer; further ones are counted and left out.
const BACKLOG: usize = 1024;
const FLUSH_WAIT: Duration = Duration::from_millis(200);

/// A second destination for every record. It must not block.
pub(crate) type Mirror = Arc<dyn Fn(Level, &str, Option<TraceIds>) + Send + Sync>;

enum Message {
    Record(Level, String),
    Flush(mpsc::Sender<()>),
}

static MIRROR: Mutex<Option<Mirror>> = Mutex::new(None);
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);
static WRITER: LazyLock<mpsc::SyncSender<Message>> = LazyLock::new(|| {
    let (sender, messages) = mpsc::sync_channel(BACKLOG);
    sync::spawn("log", move || messages.into_iter().for_each(handle));
    sender
});

pub(crate) fn info(text: String) {
    record(Level::INFO, text, None);
}

pub(crate) fn warn(text: String) {
    record(Level::WARN, text, None);
}

pub(crate) fn error(text: String) {
    record(Level::ERROR, text, None);
}

pub(crate) fn record(level: Level, text: String, ids: Option<TraceIds>) {
    let mirror = MIRROR.lock().clone();
    if let Some(mirror) = mirror {
        mirror(level, &text, ids);
    }
    if WRITER.try_send(Message::Record(level, text)).is_err() {
        // Relaxed: a plain counter.
        LEFT_OUT.fetch_add(1, Ordering::Relaxed);
    }
}

#[cfg(feature = "otel")]
pub(crate) fn set_mirror(mirror: Mirror) {
    *MIRROR.lock() = Some(mirror);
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
        count => write(Level::WARN, &format!("{count} log records were left out while the log was blocked")),
    }
    match message {
        // A subscriber's panic costs one record, not the thread.
        Message::Record(level, text) => drop(std::panic::catch_unwind(|| write(level, &text))),
        Message::Flush(done) => drop(done.send(())),
    }
}

/// Offers the record to the subscriber, and writes it to stderr if no layer took it. A filter can
/// silence routine records, but not a warning or a note.
fn write(level: Level, text: &str) {
    let message = Watched { text, read: AtomicBool::new(false) };
    match level {
        Level::ERROR => tracing::error!(target: "lastwords", "{message}"),
        Level::WARN => tracing::warn!(target: "lastwords", "{message}"),
        _ => tracing::info!(target: "lastwords", "{message}"),
    }
    let silenced = level == Level::INFO
        && tracing::dispatcher::has_been_set()
        && !tracing::enabled!(target: "lastwords", Level::INFO);
    if !message.read.into_inner() && !silenced {
        let time = humantime::format_rfc3339_micros(SystemTime::now());
        // One write, so that records of several processes do not interleave.
        let _ = io::stderr().write_all(format!("{time} {level:>5} lastwords: {text}\n").as_bytes());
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
