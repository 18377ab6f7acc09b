//! One request's server span, from its start to its end or its note.

use std::{
    borrow::Cow,
    cell::RefCell,
    sync::{Arc, Once},
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, ContextGuard, KeyValue,
    trace::{SpanBuilder, Status, TraceContextExt},
};
use opentelemetry_semantic_conventions::attribute as key;
use tracing_opentelemetry::{OpenTelemetrySpanExt, SetParentError};

use super::{
    Span, Tracing,
    headers::Headers,
    recording::{Change, Recording},
    request_spans::RequestSpans,
    span::Role,
    tracer::{HANDOFF, Purpose},
};
use crate::{
    note::{Cause, Note, TraceIds},
    otel::{
        conventions::{self, Description, Identity, Method, Route, rpc},
        metrics::{Measured, MeasuredCall},
    },
    request::{
        head::Head,
        sink::{Outcome, Peer, Trace},
    },
    util::log,
};

/// Cheaper to set than the standard library's, which each request would do twice.
type SpinOnce<T> = spin::once::Once<T, spin::Yield>;

struct RequestTrace {
    tracing: &'static Tracing,
    ids: TraceIds,
    spans: Arc<RequestSpans>,
    /// Other instrumentation started the server span, and describes it.
    adopted: bool,
    /// The caller's context, with `spans` as a value.
    parent: Context,
    scope: SpinOnce<Scope>,
    started: SystemTime,
    labels: Labels,
}

/// What the request's metrics need of its head.
enum Labels {
    Http { method: Method, scheme: &'static str, route: SpinOnce<&'static Route> },
    Rpc { method: Box<str> },
    Job,
}

/// How the server span becomes the current one.
struct Scope {
    span: tracing::Span,
    /// Where no `tracing` span stands for it, because a filter has switched ours off or it is adopted.
    context: Option<Context>,
}

thread_local! {
    /// The requests that this thread is inside, innermost last.
    static ENTERED: RefCell<Vec<(Arc<RequestSpans>, Option<ContextGuard>)>> = const { RefCell::new(Vec::new()) };
}

/// The spans of the request whose code this thread is running.
pub(super) fn entered() -> Option<Arc<RequestSpans>> {
    ENTERED.try_with(|entered| Some(entered.borrow().last()?.0.clone())).ok()?
}

pub(crate) fn start(tracing: &'static Tracing, head: &Head<'_>, peer: Option<&Peer>) -> Arc<dyn Trace> {
    let (identity, started) = (Identity::of_head(head), SystemTime::now());
    let current = if head.is_job() { Context::new() } else { Context::current() };
    let outer =
        current.has_active_span().then(|| RequestSpans::adopt(current.span().span_context().span_id()));
    let adopted = matches!(outer, Some(Some(_)));
    let (spans, parent) = match outer.flatten() {
        Some(spans) => (spans, current),
        None if head.is_job() => (open(tracing, head, peer, identity, &current, started), current),
        None => {
            let parent = tracing.propagator.extract_with_context(&current, &Headers::of(head));
            (open(tracing, head, peer, identity, &parent, started), parent)
        }
    };
    Arc::new(RequestTrace {
        tracing,
        ids: TraceIds {
            trace: u128::from_be_bytes(spans.context().trace_id().to_bytes()),
            span: u64::from_be_bytes(spans.context().span_id().to_bytes()),
            parent: u64::from_be_bytes(spans.parent().to_bytes()),
        },
        parent: parent.with_value(spans.clone()),
        spans,
        adopted,
        scope: SpinOnce::new(),
        started,
        labels: match identity {
            Identity::Http { method, route, .. } => Labels::Http {
                method,
                scheme: conventions::scheme(head, peer),
                route: route.map_or_else(SpinOnce::new, SpinOnce::initialized),
            },
            Identity::Rpc { method } => Labels::Rpc { method: method.into() },
            Identity::Job { .. } => Labels::Job,
        },
    })
}

fn open(
    tracing: &'static Tracing,
    head: &Head<'_>,
    peer: Option<&Peer>,
    identity: Identity<'_>,
    parent: &Context,
    started: SystemTime,
) -> Arc<RequestSpans> {
    let builder = SpanBuilder {
        name: identity.name(),
        span_kind: Some(identity.kind()),
        start_time: Some(started),
        ..SpanBuilder::default()
    };
    let purpose = Purpose::Server(Some(&Description { head, peer, identity }));
    let (context, server) = tracing.tracer.begin(builder, parent, purpose);
    let parent = parent.span().span_context().span_id();
    RequestSpans::new(context, parent, server, Cow::Borrowed(&tracing.processor), head.is_job())
}

impl RequestTrace {
    /// Makes and enters the `tracing` span, which the tracer then gives the server span.
    fn enter_first(&self) -> Scope {
        if self.adopted {
            return Scope { span: tracing::Span::none(), context: Some(self.parent.clone()) };
        }
        let span = {
            let _parent = self.parent.clone().attach();
            match self.labels {
                Labels::Job => tracing::info_span!(target: "lastwords", "job"),
                _ => tracing::info_span!(target: "lastwords", "request"),
            }
        };
        HANDOFF.set(Some(self.spans.clone()));
        span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
        let context = HANDOFF.take().map(|spans| self.parent.with_span(Span::server(spans, Role::Handler)));
        if context.is_some() {
            warn_if_no_layer(&span, &self.parent);
        }
        Scope { span, context }
    }

    fn measure_request(
        &self,
        status: Option<http::StatusCode>,
        error: Option<&'static str>,
        duration: Duration,
    ) {
        if let (Some(metrics), Labels::Http { method, scheme, route }) = (&self.tracing.metrics, &self.labels)
        {
            let (route, status) = (route.get().map(|route| route.text), status.map(u16::from));
            metrics.request(&Measured { method: method.as_str(), scheme, route, status, error, duration });
        }
    }

    fn measure_call(&self, call: &rpc::Ending, duration: Duration) {
        if let Some(metrics) = &self.tracing.metrics {
            metrics.call(&MeasuredCall {
                method: call.method,
                status: call.status,
                error: call.error,
                duration,
            });
        }
    }

    fn measure_note(&self, note: &Note) {
        let route = match &self.labels {
            Labels::Http { route, .. } => {
                self.measure_request(note.status, Some(note.cause.as_str()), note.elapsed);
                route.get().map(|route| route.text)
            }
            Labels::Rpc { method } => {
                let call = rpc::Ending::of_note(method, note);
                self.measure_call(&call, note.elapsed);
                Some(call.method).filter(|_| call.is_known())
            }
            Labels::Job => None,
        };
        if let Some(metrics) = self.tracing.metrics.as_ref().filter(|_| note.cause == Cause::Timeout) {
            metrics.timeout(route);
        }
    }
}

/// Our span may only have been filtered out, which loses nothing. With no layer at all, the
/// application's spans are lost.
#[cold]
fn warn_if_no_layer(span: &tracing::Span, parent: &Context) {
    static CHECKED: Once = Once::new();
    CHECKED.call_once(|| {
        let no_subscriber =
            tracing::dispatcher::get_default(|it| it.is::<tracing::subscriber::NoSubscriber>());
        // The span has this parent already. Only the error is of interest.
        if no_subscriber || matches!(span.set_parent(parent.clone()), Err(SetParentError::LayerNotFound)) {
            log::error(
                "the tracing subscriber lacks Telemetry::layer, so the application's spans are not exported"
                    .to_owned(),
            );
        }
    });
}

fn set_error(server: &mut Recording, error: Cow<'static, str>) {
    server.apply(Change::Attribute(KeyValue::new(key::ERROR_TYPE, error)));
    server.apply(Change::Status(Status::error("")));
}

fn describe_call(server: &mut Recording, call: &rpc::Ending, method: &str) {
    if !call.is_known() {
        server.apply(Change::Name(rpc::SYSTEM.into()));
    }
    for attribute in call.attributes(method) {
        server.apply(Change::Attribute(attribute));
    }
}

impl Trace for RequestTrace {
    fn ids(&self) -> &TraceIds {
        &self.ids
    }

    fn enter(&self) {
        let mut first = false;
        let scope = self.scope.call_once(|| {
            first = true;
            self.enter_first()
        });
        if !first {
            scope.span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
        }
        let attached = scope.context.clone().map(Context::attach);
        ENTERED.with_borrow_mut(|entered| entered.push((self.spans.clone(), attached)));
    }

    fn exit(&self) {
        let Some(scope) = self.scope.get() else { return };
        drop(ENTERED.with_borrow_mut(Vec::pop));
        scope.span.with_subscriber(|(id, subscriber)| subscriber.exit(id));
    }

    fn set_route(&self, text: &str) {
        let Labels::Http { method, route, .. } = &self.labels else { return };
        let Some(found) = Route::of(text).filter(|_| !route.is_completed()) else { return };
        route.call_once(|| found);
        if !self.adopted {
            self.spans.change_server(|server| {
                server.apply(Change::Name(found.span_name(*method).into()));
                server.apply(Change::Attribute(KeyValue::new(key::HTTP_ROUTE, found.text)));
            });
        }
    }

    fn set_request_id(&self, id: &str) {
        self.spans.change_server(|server| conventions::add_request_id(id.as_bytes(), server));
    }

    fn checkpoint(&self) {
        self.spans.checkpoint();
    }

    fn finish(&self, outcome: Outcome) {
        let failure = outcome.failed.then_some(conventions::OTHER);
        let call = match &self.labels {
            Labels::Rpc { method } => Some((rpc::Ending::of_outcome(method, &outcome), method)),
            _ => None,
        };
        match &call {
            Some((call, _)) => self.measure_call(call, outcome.elapsed),
            None => self.measure_request(outcome.status, failure, outcome.elapsed),
        }
        self.spans.end_server(self.started + outcome.elapsed, |server| {
            if self.adopted {
                return;
            }
            let mut error = failure.map(Cow::Borrowed);
            if let Some((call, method)) = &call {
                describe_call(server, call, method);
                error = call.error.map(Cow::Borrowed);
            } else if let Some(status) = outcome.status.filter(|_| !self.spans.is_job()) {
                let code = KeyValue::new(key::HTTP_RESPONSE_STATUS_CODE, i64::from(status.as_u16()));
                server.apply(Change::Attribute(code));
                if status.is_server_error() {
                    error = Some(status.as_str().to_owned().into());
                }
            }
            if let Some(error) = error {
                set_error(server, error);
            }
        });
    }

    fn interrupt(&self) {
        self.spans.interrupt();
    }

    fn note(&self, note: &mut Note, forced: bool) {
        let cause = note.cause;
        if cause == Cause::Slow {
            return self.spans.note_slow(note);
        }
        self.measure_note(note);
        // For the provider's other processors, which see the span as the SDK has it.
        self.spans.note_end(note, forced, |server| match cause {
            Cause::Cancelled => {
                server.apply(Change::Attribute(KeyValue::new(key::ERROR_TYPE, cause.as_str())))
            }
            _ => set_error(server, cause.as_str().into()),
        });
    }

    fn discard(&self) {
        if self.adopted {
            self.spans.end_server(SystemTime::now(), |_| {});
        } else {
            self.spans.discard();
        }
    }
}
