//! The tower layer, and what a handler calls.

mod deadline;
mod follow;
mod future;
mod layer;
mod request_body;
mod response_body;
mod service;

#[cfg(feature = "serve")]
pub(crate) use self::layer::Rules;
pub use self::{
    deadline::Deadline,
    follow::{Follow, follow, spawn, spawn_blocking},
    future::ResponseFuture,
    layer::{Limit, TimeoutLayer},
    request_body::{BodyMode, KeepBody, MeterBody, Metered, RequestBody},
    service::Timeout,
};
