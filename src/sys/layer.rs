//! Wrappers for a `tracing` layer. They are here because passing on a downcast is `unsafe`.

use std::any::TypeId;

use tracing::{
    Event, Metadata, Subscriber,
    span::{Attributes, Id, Record},
    subscriber::Interest,
};
use tracing_subscriber::{
    Layer,
    filter::{Filtered, LevelFilter},
    layer::{Context, Filter},
    registry::LookupSpan,
};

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

/// A filtered layer that is told of every span that is entered, left or closed. Checking each of those against
/// the filter takes a look-up in the registry, which is wasted on a layer that ignores spans it was not given.
pub(crate) struct FilteredAtStart<L, F, S>(pub(crate) Filtered<L, F, S>);

impl<S, L, F> Layer<S> for FilteredAtStart<L, F, S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    L: Layer<S>,
    F: Filter<S> + 'static,
{
    fn on_layer(&mut self, subscriber: &mut S) {
        self.0.on_layer(subscriber);
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.0.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.0.max_level_hint()
    }

    fn enabled(&self, metadata: &Metadata<'_>, context: Context<'_, S>) -> bool {
        self.0.enabled(metadata, context)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.0.on_new_span(attributes, id, context);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        self.0.on_event(event, context);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        self.0.on_record(id, values, context);
    }

    fn on_follows_from(&self, id: &Id, follows: &Id, context: Context<'_, S>) {
        self.0.on_follows_from(id, follows, context);
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        self.0.inner().on_enter(id, context);
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        self.0.inner().on_exit(id, context);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        self.0.inner().on_close(id, context);
    }

    unsafe fn downcast_raw(&self, id: TypeId) -> Option<*const ()> {
        // SAFETY: as for `Guarded`.
        unsafe { self.0.downcast_raw(id) }
    }
}
