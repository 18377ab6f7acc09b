//! The tower layer.

mod body;
mod deadline;
mod future;
mod layer;
mod service;

pub use body::{KeepBody, MeterBody, Metered, RequestBody};
pub use deadline::Deadline;
pub use future::ResponseFuture;
#[cfg(feature = "serve")]
pub(crate) use layer::Rules;
pub use layer::{Limit, TimeoutLayer};
pub use service::Timeout;
