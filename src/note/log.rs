//! A note as a log record.

use tracing::Level;

use super::{Cause, Note};
use crate::util::log;

impl Note {
    pub(crate) fn log(&self) {
        let mild = matches!(self.cause, Cause::Cancelled | Cause::Slow);
        log::record(if mild { Level::WARN } else { Level::ERROR }, self.to_string(), self.ids());
    }
}
