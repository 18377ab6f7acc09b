//! One request's server span, from its start to its end or its note.

use std::{
    any::Any,
    cell::RefCell,
    sync::{Arc, Once},
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, ContextGuard, KeyValue,
    propagation::Extractor,
    trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt},
};
use opentelemetry_semantic_conventions::attribute as key;

use super::{
    Span, Tracing,
    request_spans::{Open, RequestSpans},
    tracer::{self, HANDOFF},
};
use crate::{
    note::{Cause, METHODS, Note, TraceIds},
    otel::{
        conventions,
        conventions::{Details, Identity, Route},
        export::Scratch,
        metrics::Measured,
        noted,
    },
    request::{
        RequestHandle,
        head::Head,
        sink::{Outcome, Peer, Trace},
    },
    util::log,
};

/// Room for every attribute that an ordinary server span gets.
const ATTRIBUTES: usize = 12;

/// Cheaper to set than the standard library's, which each request would do twice.
type SpinOnce<T> = spin::once::Once<T, spin::Yield>;

struct RequestTrace {
    tracing: &'static Tracing,
    ids: TraceIds,
    family: Arc<RequestSpans>,
    /// Other instrumentation started the server span, and will end it.
    adopted: bool,
    /// The caller's context, and this family.
    parent: Context,
    scope: SpinOnce<Scope>,
    started: SystemTime,
    method: usize,
    scheme: &'static str,
    grpc: bool,
    route: SpinOnce<&'static Route>,
}

/// How the server span becomes the current one.
struct Scope {
    span: tracing::Span,
    /// Where no `tracing` span stands for it, because a filter has switched ours off or it is adopted.
    context: Option<Context>,
}

thread_local! {
    /// For each [`Scope`] with a context that this thread is inside.
    static ATTACHED: RefCell<Vec<ContextGuard>> = const { RefCell::new(Vec::new()) };
}

/// The family of the request whose code this thread is running.
pub(super) fn current_family() -> Option<Arc<RequestSpans>> {
    let trace: Arc<dyn Any + Send + Sync> = RequestHandle::current()?.with(|entry| entry.trace.clone())??;
    Some(trace.downcast_ref::<RequestTrace>()?.family.clone())
}

pub(crate) fn start(tracing: &'static Tracing, head: &Head<'_>, peer: Option<&Peer>) -> Arc<dyn Trace> {
    let (method, grpc) = (head.method_index(), head.known.grpc);
    let identity = Identity { method, route: Route::of(head.route), path: head.uri.path(), grpc };
    let (current, started) = (Context::current(), SystemTime::now());
    let outer = current
        .has_active_span()
        .then(|| RequestSpans::claim(current.span().span_context().span_id()))
        .flatten();
    let adopted = outer.is_some();
    let (family, mut parent) = match outer {
        Some(family) => (family, current),
        None => {
            let parent = tracing.propagator.extract_with_context(&current, &Headers(head));
            (open(tracing, head, peer, identity, &parent, started), parent)
        }
    };
    if family.context.is_sampled() {
        parent = parent.with_value(family.clone());
    }
    Arc::new(RequestTrace {
        tracing,
        ids: TraceIds {
            trace: u128::from_be_bytes(family.context.trace_id().to_bytes()),
            span: u64::from_be_bytes(family.context.span_id().to_bytes()),
            parent: u64::from_be_bytes(family.parent.to_bytes()),
        },
        family,
        adopted,
        parent,
        scope: SpinOnce::new(),
        started,
        method,
        scheme: conventions::scheme(head, peer),
        grpc,
        route: identity.route.map_or_else(SpinOnce::new, SpinOnce::initialized),
    })
}

#[inline]
fn open(
    tracing: &Tracing,
    head: &Head<'_>,
    peer: Option<&Peer>,
    identity: Identity<'_>,
    parent: &Context,
    started: SystemTime,
) -> Arc<RequestSpans> {
    let (tracer, name) = (&tracing.tracer, identity.name());
    let mut attributes = Vec::with_capacity(ATTRIBUTES);
    identity.add_attributes(&mut attributes);
    let builder = SpanBuilder {
        name: name.clone(),
        span_kind: Some(SpanKind::Server),
        start_time: Some(started),
        attributes: Some(attributes),
        ..SpanBuilder::default()
    };
    let mut open = Open::start(&tracer.sdk, builder, parent);
    let parent = parent.span();
    if open.span.is_recording() {
        // The record leaves out what the request's card has.
        let mut details = Details::new();
        conventions::add_details(head, peer, &mut details);
        let mut opening = Scratch::take();
        tracer.opening(&name, &SpanKind::Server, Some(started), &details, &mut opening);
        tracer.record(&mut open, parent.span_context(), &mut opening);
        details.drain(..).for_each(|detail| open.span.set_attribute(detail));
    }
    RequestSpans::new(open, parent.span_context().span_id())
}

impl RequestTrace {
    /// Makes and enters the `tracing` span, which the tracer then gives the server span.
    fn enter_first(&self) -> Scope {
        if self.adopted {
            return Scope { span: tracing::Span::none(), context: Some(self.parent.clone()) };
        }
        let span = {
            let _parent = self.parent.clone().attach();
            tracing::info_span!(target: "lastwords", "request")
        };
        HANDOFF.set(Some(self.family.clone()));
        span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
        let context = HANDOFF.take().map(|family| self.parent.with_span(Span::of_server(family)));
        if context.is_some() {
            warn_if_no_layer(&span);
        }
        Scope { span, context }
    }

    fn measure(&self, status: Option<http::StatusCode>, error: Option<&'static str>, duration: Duration) {
        let Some(metrics) = &self.tracing.metrics else { return };
        let (method, route) = (METHODS[self.method], self.route.get().map(|route| route.text));
        metrics.request(&Measured {
            method,
            scheme: self.scheme,
            route,
            status: status.map(u16::from),
            error,
            duration,
        });
        if error == Some(Cause::Timeout.as_str()) {
            metrics.timeout(route);
        }
    }
}

/// Our span may only have been filtered out, which loses nothing. With no layer at all, the
/// application's spans are lost.
#[cold]
fn warn_if_no_layer(span: &tracing::Span) {
    static CHECKED: Once = Once::new();
    CHECKED.call_once(|| {
        let no_subscriber =
            tracing::dispatcher::get_default(|it| it.is::<tracing::subscriber::NoSubscriber>());
        if no_subscriber || !span.is_disabled() {
            log::error(
                "the tracing subscriber lacks Telemetry::layer, or filters the target `lastwords` from it; \
                 without that layer the application's spans are not exported with their requests"
                    .to_owned(),
            );
        }
    });
}

impl Trace for RequestTrace {
    fn ids(&self) -> &TraceIds {
        &self.ids
    }

    fn enter(&self) {
        let scope = match self.scope.get() {
            Some(scope) => {
                scope.span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
                scope
            }
            None => {
                let scope = self.enter_first();
                self.scope.call_once(|| scope)
            }
        };
        if let Some(context) = &scope.context {
            let attached = context.clone().attach();
            ATTACHED.with_borrow_mut(|all| all.push(attached));
        }
    }

    fn exit(&self) {
        let Some(scope) = self.scope.get() else { return };
        if scope.context.is_some() {
            drop(ATTACHED.with_borrow_mut(Vec::pop));
        }
        scope.span.with_subscriber(|(id, subscriber)| subscriber.exit(id));
    }

    fn set_route(&self, route: &str) {
        let Some(route) = Route::of(route).filter(|_| !self.route.is_completed()) else { return };
        self.route.call_once(|| route);
        if let Some(server) =
            self.family.members.lock().server.as_mut().filter(|_| !self.adopted && !self.grpc)
        {
            server.span.update_name(
                Identity { method: self.method, route: Some(route), path: "", grpc: false }.name(),
            );
            server.span.set_attribute(KeyValue::new(key::HTTP_ROUTE, route.text));
        }
    }

    fn set_request_id(&self, id: &str) {
        if let Some(server) = &mut self.family.members.lock().server {
            server.span.set_attribute(KeyValue::new(conventions::REQUEST_ID, id.to_owned()));
        }
    }

    fn checkpoint(&self) {}

    fn finish(&self, outcome: Outcome) {
        self.measure(outcome.status, outcome.failed.then_some("_OTHER"), outcome.elapsed);
        self.family.end_unwound();
        if !self.adopted {
            let last = |span: &mut _| conventions::set_outcome(span, &outcome, self.grpc);
            self.family.end_server(self.started + outcome.elapsed, &self.tracing.processor, last);
        }
    }

    fn interrupt(&self) {
        self.family.members.lock().interrupted.get_or_insert_with(SystemTime::now);
    }

    fn note(&self, note: &mut Note, forced: bool) {
        let mut members = self.family.members.lock();
        if note.cause == Cause::Slow {
            members.slow = Some(Box::new(note.clone()));
            return;
        }
        let (server, children, slow) = (members.server.take(), members.take_children(), members.slow.take());
        drop(members);

        let processor = &self.tracing.processor;
        let mut open: Vec<_> =
            children.filter_map(|child| tracer::interrupt(child, note.at, processor, forced)).collect();
        open.sort();
        note.open_spans = open.into_iter().map(|(_, name)| name).collect();
        self.measure(note.status, Some(note.cause.as_str()), note.elapsed);

        let export = |mut span| {
            if let Some(slow) = &slow {
                span = Some(noted::server_span(slow, span));
            }
            if forced || slow.is_some() || self.family.context.is_sampled() {
                processor.encode(processor.resource(), &noted::server_span(note, span), forced);
            }
        };
        match server {
            Some(mut server) => {
                // For the provider's other processors, which see the span as the SDK has it.
                server.span.set_attribute(KeyValue::new(key::ERROR_TYPE, note.cause.as_str()));
                if note.cause != Cause::Cancelled {
                    server.span.set_status(Status::error(""));
                }
                server.end_into(note.at, export);
            }
            // An adopted span that its owner ended before the request did.
            None => export(None),
        }
    }

    fn discard(&self) {
        let server = self.family.members.lock().server.take_if(|_| !self.adopted);
        server.into_iter().for_each(|server| server.end_into(SystemTime::now(), drop));
    }
}

struct Headers<'a>(&'a Head<'a>);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        let value = match name {
            "traceparent" => self.0.known.traceparent,
            "tracestate" => self.0.known.tracestate,
            "baggage" => self.0.known.baggage,
            _ => self.0.headers.get(name),
        };
        let value = value?.to_str().ok()?.trim();
        (name != "traceparent" || is_traceparent(value)).then_some(value)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.headers.keys().map(http::HeaderName::as_str).collect()
    }
}

/// The SDK's propagator takes ids of any length, which would join a request to a trace that is not its own.
fn is_traceparent(value: &str) -> bool {
    let mut parts = value.split('-');
    [2, 32, 16, 2].into_iter().all(|len| {
        parts.next().is_some_and(|part| part.len() == len && part.bytes().all(|it| it.is_ascii_hexdigit()))
    })
}
