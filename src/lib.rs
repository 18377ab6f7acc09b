//! No request dies without a note.

mod error;

pub use error::{BoxError, Error};
