//! The lingering close (RFC 9112, section 9.6).
//!
//! Closing a socket that has unread bytes resets the connection, and a client that is still sending
//! then loses the response. So a thread reads on for a while. It is no task, because the response may be
//! the watchdog's, on a runtime whose threads are all blocked.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, LazyLock, mpsc},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use crate::{
    lifecycle::{Hold, Holder, Lifecycle},
    util::sync,
};

/// A socket is closed once its client has sent nothing for this long.
const SILENCE: Duration = Duration::from_secs(2);
/// Or after this long in all.
const LONGEST: Duration = Duration::from_secs(10);
/// With this many lingering, a further socket is closed at once.
const MOST_SOCKETS: usize = 256;
/// How soon a new socket is noticed while others linger.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

struct Lingering {
    socket: OwnedFd,
    since: Instant,
    last_read: Instant,
    /// The process's exit would reset the connection too.
    _hold: Hold,
}

static QUEUE: LazyLock<mpsc::SyncSender<Lingering>> = LazyLock::new(|| {
    let (sender, queue) = mpsc::sync_channel(MOST_SOCKETS);
    sync::spawn("linger", move || run(&queue));
    sender
});

/// Starts the thread, while one can still be had.
pub(in crate::server::http) fn start() {
    LazyLock::force(&QUEUE);
}

/// Keeps `socket`, which has been shut down for writing and does not block, open until its client is done.
pub(super) fn close(socket: BorrowedFd<'_>, lifecycle: &Arc<Lifecycle>) {
    if let Ok(socket) = socket.try_clone_to_owned() {
        let (now, hold) = (Instant::now(), lifecycle.hold(Holder::Subscriber));
        let _ = QUEUE.try_send(Lingering { socket, since: now, last_read: now, _hold: hold });
    }
}

fn run(queue: &mpsc::Receiver<Lingering>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(first) = queue.recv() {
        let mut sockets = vec![first];
        while !sockets.is_empty() {
            let mut polled: Vec<_> =
                sockets.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN)).collect();
            let _ = poll(&mut polled, Some(&PERIOD));
            let ready: Vec<_> = polled.iter().map(|it| !it.revents().is_empty()).collect();
            let mut ready = ready.into_iter();
            sockets.retain_mut(|it| {
                (ready.next() != Some(true) || it.discard(&mut buffer)) && !it.has_expired()
            });
            sockets.extend(queue.try_iter());
            sockets.truncate(MOST_SOCKETS);
        }
    }
}

impl Lingering {
    /// Reads once. False if the client is done.
    fn discard(&mut self, buffer: &mut [u8]) -> bool {
        self.last_read = Instant::now();
        matches!(rustix::io::read(&self.socket, buffer), Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }

    fn has_expired(&self) -> bool {
        self.last_read.elapsed() >= SILENCE || self.since.elapsed() >= LONGEST
    }
}
