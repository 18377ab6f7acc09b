//! The requests that have been received and not read when a drain is cut, as on a runtime that is wedged.
//! The exit thread answers those that it can.

use std::{
    iter, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, Request, Response, Version, header};
use rustix::{io::Errno, net::RecvFlags};

use super::protocol::LARGEST_HEAD;
use crate::{
    request::{
        group::RequestGroup,
        refusal::{Intake, Unserved},
    },
    server::http::{
        conn_state::{ConnState, WeakList, socket},
        response::render,
    },
    util::sync::Mutex,
};

/// How long a connection that is new, or has sent part of a head, is given to send the rest.
const HEAD_WAIT: Duration = Duration::from_millis(30);
/// The most connections taken from a backlog, which clients may fill as fast as it is emptied.
const MOST_QUEUED: usize = 4096;
/// hyper's limit.
const MOST_HEADERS: usize = 100;

/// One listener's connections.
pub(super) struct Connections {
    group: Weak<RequestGroup>,
    wrapped: bool,
    timeout_response: Option<Arc<Response<Bytes>>>,
    accepted: Mutex<WeakList<ConnState>>,
    /// While the worker accepts on it.
    listener: Mutex<Weak<OwnedFd>>,
}

/// A connection that may have a request for us.
enum Waiting {
    Accepted(Arc<ConnState>),
    /// From the listener's backlog.
    Queued(OwnedFd),
}

/// What a socket has to be read.
enum Input {
    Request(Box<Request<()>>),
    /// Nothing yet, or part of a head.
    Incomplete,
    /// Its end, or bytes that are not HTTP/1.
    Other,
}

impl Connections {
    pub(super) fn new(
        group: &Arc<RequestGroup>,
        wrapped: bool,
        timeout_response: Option<Arc<Response<Bytes>>>,
    ) -> Arc<Self> {
        let connections = Arc::new(Self {
            group: Arc::downgrade(group),
            wrapped,
            timeout_response,
            accepted: Mutex::default(),
            listener: Mutex::default(),
        });
        group.add_intake(connections.clone());
        connections
    }

    pub(super) fn add(&self, conn: &Arc<ConnState>) {
        self.accepted.lock().push(conn);
    }

    /// The backlog can be answered for as long as the result is held.
    pub(super) fn add_listener(&self, listener: BorrowedFd<'_>) -> Option<Arc<OwnedFd>> {
        let listener = Arc::new(listener.try_clone_to_owned().ok()?);
        *self.listener.lock() = Arc::downgrade(&listener);
        Some(listener)
    }
}

impl Intake for Connections {
    fn refuse_waiting(&self, backlog: bool) -> Unserved {
        let Some(group) = self.group.upgrade() else { return Unserved::default() };
        let mut sweep = Sweep {
            of: self,
            group,
            buffer: vec![0; LARGEST_HEAD],
            patient: true,
            unserved: Unserved::default(),
        };
        let accepted = mem::take(&mut *self.accepted.lock()).alive();
        let listener = self.listener.lock().upgrade().filter(|_| backlog);
        let backlog = iter::from_fn(|| accept(listener.as_ref()?)).take(MOST_QUEUED);
        let all = accepted.into_iter().map(Waiting::Accepted).chain(backlog.map(Waiting::Queued));
        let mut incomplete: Vec<_> = all.filter(|waiting| !sweep.settle(waiting)).collect();
        let deadline = Instant::now() + HEAD_WAIT;
        while !incomplete.is_empty() {
            thread::sleep(HEAD_WAIT / 10);
            sweep.patient = Instant::now() < deadline;
            incomplete.retain(|waiting| !sweep.settle(waiting));
        }
        sweep.unserved
    }
}

struct Sweep<'a> {
    of: &'a Connections,
    group: Arc<RequestGroup>,
    buffer: Vec<u8>,
    /// A head that has not come whole is still waited for.
    patient: bool,
    unserved: Unserved,
}

impl Sweep<'_> {
    /// Answers or counts the connection, and ends it if it is not in use. False if it is to be looked at again.
    fn settle(&mut self, waiting: &Waiting) -> bool {
        match waiting {
            Waiting::Queued(socket) => self.settle_unused(socket.as_fd(), !self.of.wrapped),
            Waiting::Accepted(conn) => self.settle_accepted(conn),
        }
    }

    fn settle_accepted(&mut self, conn: &ConnState) -> bool {
        let has_unstarted = conn.detached().iter().any(|exchange| exchange.is_unstarted());
        let mut socket = conn.socket();
        let usage = conn.usage();
        let Some(fd) = socket.fd().filter(|_| !usage.is_upgraded()) else { return true };
        if usage.open() > 0 || conn.is_unflushed() {
            // On HTTP/1, bytes behind a request that is open are its body.
            let may_be_requests = usage.is_http2() || !conn.is_uploading();
            self.unserved.unanswerable +=
                usize::from(has_unstarted || (may_be_requests && socket::has_unread_bytes(fd)));
            return true;
        }
        // The start of a head may be in hyper's buffer.
        let at_start = !(usage.owes_head() && socket.has_read());
        let is_idle = !usage.owes_head() && !socket::has_unread_bytes(fd);
        let settled = is_idle || self.settle_unused(fd, at_start && !self.of.wrapped && !usage.is_http2());
        if settled {
            // So that its client sends the next request elsewhere.
            socket.take(&[], false, self.group.lifecycle());
            let _released = socket.release();
            drop(socket);
        }
        settled
    }

    /// `readable` is whether a plain HTTP/1 request could start at the socket's next byte.
    fn settle_unused(&mut self, fd: BorrowedFd<'_>, readable: bool) -> bool {
        match if readable { read_head(fd, &mut self.buffer) } else { Input::Other } {
            Input::Request(request) => {
                let uploading = request.headers().contains_key(header::TRANSFER_ENCODING)
                    || request.headers().get(header::CONTENT_LENGTH).is_some_and(|length| length != "0");
                let is_head = request.method() == Method::HEAD;
                let response = self.group.refuse(*request, self.of.timeout_response.clone());
                socket::finish(fd, &render(&response, is_head), uploading, self.group.lifecycle());
                self.unserved.refused += 1;
            }
            Input::Incomplete if self.patient => return false,
            Input::Incomplete | Input::Other => {
                self.unserved.unanswerable += usize::from(socket::has_unread_bytes(fd))
            }
        }
        true
    }
}

fn accept(listener: &OwnedFd) -> Option<OwnedFd> {
    let socket = rustix::net::accept(listener).ok()?;
    rustix::io::ioctl_fionbio(&socket, true).ok()?;
    Some(socket)
}

/// Takes bytes from the socket only if they are a whole head.
fn read_head(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Input {
    let peeked = match rustix::net::recv(socket, &mut *buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((count @ 1.., _)) => count,
        Err(Errno::AGAIN) => return Input::Incomplete,
        _ => return Input::Other,
    };
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let length = match head.parse(&buffer[..peeked]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) => return Input::Incomplete,
        Err(_) => return Input::Other,
    };
    let mut request = Request::builder()
        .method(head.method.unwrap_or_default())
        .uri(head.path.unwrap_or_default())
        .version(if head.version == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 });
    for header in head.headers {
        request = request.header(header.name, header.value);
    }
    let Ok(request) = request.body(()) else { return Input::Other };
    let _ = rustix::net::recv(socket, &mut buffer[..length], RecvFlags::DONTWAIT);
    Input::Request(Box::new(request))
}
