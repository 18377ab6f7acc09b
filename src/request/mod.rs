//! The requests, bodies, jobs and tasks in flight, and who may answer each.
//!
//! Each has a slot in the [`table`] from its start until its future and every note about it are done
//! with it. The slot holds its [`state`] machine, which its future drives through [`InFlight`] and the
//! [`watchdog`] by the clock. The slot's lock decides each race: whoever ends the request answers it.

pub(crate) mod blocking;
pub(crate) mod budget;
pub(crate) mod cap;
pub(crate) mod census;
pub(crate) mod entry;
pub(crate) mod events;
pub(crate) mod group;
mod handle;
pub(crate) mod head;
mod in_flight;
pub(crate) mod live;
mod pacing;
pub(crate) mod panic;
pub(crate) mod refusal;
pub(crate) mod reply;
pub(crate) mod report;
mod sampling;
pub(crate) mod sink;
pub(crate) mod state;
pub(crate) mod table;
mod tally;
pub(crate) mod tasks;
mod threads;
pub(crate) mod watchdog;

use bytes::Bytes;
use http::Response;

use self::sink::Peer;
pub(crate) use self::{
    handle::RequestHandle,
    in_flight::{Failed, InFlight},
};

/// A server's way to answer a request whose own thread cannot. None of these may block.
pub(crate) trait Responder: Send + Sync {
    fn peer(&self) -> &Peer;
    /// A poll of the request has outlasted a tick, so its connection must not wait for that poll's end.
    fn found_long_poll(&self) {}
    /// Sends `response`, unless another has been begun.
    fn answer(&self, response: Response<Bytes>);
    /// Closes the connection if no thread has been free to send that response.
    fn close_if_unanswered(&self);
    /// Ends the response that has been begun, so that the client sees it broken.
    fn break_off(&self);
    /// The drain is not to wait for this request's thread any longer.
    fn abandon(&self);
    /// The response listens for the shutdown notice; if `watching`, on behalf of its connection.
    fn subscribe(&self, watching: bool);
    /// Whether it was the drain that closed the connection, and not the client.
    fn is_closed_by_drain(&self) -> bool;
}
