//! A wrapper for a `tracing` layer. It is here because passing on a downcast is `unsafe`.

use std::any::TypeId;

use tracing::{
    Event, Metadata, Subscriber,
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context};

/// Keeps from `inner` the events and new spans that `wanted` refuses. Unlike a per-layer filter, it decides at
/// the moment of delivery and keeps no state. `inner` must bear being told of spans that it was not given.
pub(crate) struct Guarded<L, F> {
    pub(crate) inner: L,
    pub(crate) wanted: F,
}

impl<S: Subscriber, L: Layer<S>, F: Fn(&Metadata<'_>) -> bool + 'static> Layer<S> for Guarded<L, F> {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if (self.wanted)(attributes.metadata()) {
            self.inner.on_new_span(attributes, id, context);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if (self.wanted)(event.metadata()) {
            self.inner.on_event(event, context);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        self.inner.on_record(id, values, context);
    }

    fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
        self.inner.on_follows_from(id, follows, context);
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        self.inner.on_enter(id, context);
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        self.inner.on_exit(id, context);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        self.inner.on_close(id, context);
    }

    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        // SAFETY: the pointer is the inner layer's answer for the same type, and that layer lives as long as this.
        unsafe { self.inner.downcast_raw(id) }
    }
}
