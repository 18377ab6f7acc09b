use std::{fmt, marker::PhantomData, mem::swap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_layer::Layer;

use super::{KeepBody, MeterBody, Timeout};
use crate::{
    Worker,
    util::{
        clock,
        clock::{NEVER, Nanos},
    },
};

/// The budget that a rule gives a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The budget it would have without the rule.
    #[default]
    Default,
    /// This long, from the request's start.
    After(Duration),
    /// No deadline, and no note when the client leaves or the request is slow.
    Exempt,
}

impl Limit {
    fn nanos(self) -> Option<Nanos> {
        match self {
            Self::Default => None,
            Self::After(time) => Some(clock::nanos(time)),
            Self::Exempt => Some(NEVER),
        }
    }
}

type Rule = Arc<dyn Fn(&Parts) -> Limit + Send + Sync>;

/// Lends the request's head to `rule`. A `Request` gives its parts away, but does not lend them.
#[inline(never)]
fn apply<B>(rule: &Rule, request: &mut Request<B>) -> Option<Nanos> {
    let (mut parts, ()) = Request::new(()).into_parts();
    let mut trade = |parts: &mut Parts| {
        swap(request.method_mut(), &mut parts.method);
        swap(request.uri_mut(), &mut parts.uri);
        swap(request.version_mut(), &mut parts.version);
        swap(request.headers_mut(), &mut parts.headers);
        swap(request.extensions_mut(), &mut parts.extensions);
    };
    trade(&mut parts);
    let limit = rule(&parts);
    trade(&mut parts);
    limit.nanos()
}

/// What a layer adds to its worker's settings.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    /// `None` leaves it to the worker's `service_timeout`.
    pub(super) limit: Option<Nanos>,
    pub(super) rule: Option<Rule>,
    pub(super) response: Option<Arc<Response<Bytes>>>,
}

impl Rules {
    #[inline]
    pub(super) fn limit_of<B>(&self, request: &mut Request<B>) -> Option<Nanos> {
        self.rule.as_ref().and_then(|rule| apply(rule, request)).or(self.limit)
    }

    pub(crate) fn set_rule(&mut self, rule: impl Fn(&Parts) -> Limit + Send + Sync + 'static) {
        self.rule = Some(Arc::new(rule));
    }

    pub(crate) fn set_response(&mut self, response: Response<impl Into<Bytes>>) {
        self.response = Some(Arc::new(response.map(Into::into)));
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules")
            .field("limit", &self.limit)
            .field("response", &self.response)
            .finish_non_exhaustive()
    }
}

/// Shared by a layer's clones and all their services. axum clones a service for each request, so this
/// is aligned to keep its reference count on a cache line apart.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub(super) struct Shared {
    pub(super) worker: Worker,
    pub(super) rules: Rules,
}

/// Gives each request a deadline, answers the ones that miss it, and writes a note for each.
///
/// The response and error types stay the service's own. A layer inside another only changes the
/// budget or the timeout response of the request: there is one deadline and one count.
///
/// ```
/// use std::time::Duration;
/// use axum::{Router, routing::get};
/// use lastwords::{Settings, TimeoutLayer, Worker};
///
/// let worker = Worker::new(Settings::new().term_on_timeout(3));
/// let app: Router = Router::new()
///     .route("/", get(async || "hello"))
///     .route("/report", get(async || "done").layer(TimeoutLayer::new(Duration::from_secs(60))))
///     .layer(TimeoutLayer::for_worker(&worker));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TimeoutLayer<M = MeterBody> {
    pub(super) shared: Arc<Shared>,
    mode: PhantomData<M>,
}

impl TimeoutLayer {
    /// A layer with a budget of its own.
    ///
    /// Inside another layer, or under `serve` or `run`, it sets the budget for the routes it covers.
    /// With none around it, it answers and logs timeouts, and retires nobody.
    pub fn new(budget: Duration) -> Self {
        Self::with_limit(Limit::After(budget))
    }

    /// A layer that takes the deadline away from the routes it covers, such as a long poll.
    pub fn exempt() -> Self {
        Self::with_limit(Limit::Exempt)
    }

    /// A layer that follows the worker's settings, and counts toward its `term_on_timeout`.
    pub fn for_worker(worker: &Worker) -> Self {
        Self::with_rules(worker.clone(), Rules::default())
    }

    fn with_limit(limit: Limit) -> Self {
        Self::with_rules(Worker::for_lone_layer(), Rules { limit: limit.nanos(), ..Rules::default() })
    }

    pub(crate) fn with_rules(worker: Worker, rules: Rules) -> Self {
        Self { shared: Arc::new(Shared { worker, rules }), mode: PhantomData }
    }

    /// Passes request bodies on as they are, for a service that is fixed to hyper's `Incoming` or to
    /// a body type that is not [`Metered`](super::Metered).
    ///
    /// The layer then cannot tell a slow upload from a slow handler. So the timeout of a request with
    /// a body is answered 503, and does not count toward `term_on_timeout`.
    pub fn keep_body(self) -> TimeoutLayer<KeepBody> {
        TimeoutLayer { shared: self.shared, mode: PhantomData }
    }
}

impl<M> TimeoutLayer<M> {
    /// Computes each request's budget from its head.
    pub fn budget(mut self, rule: impl Fn(&Parts) -> Limit + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.shared).rules.set_rule(rule);
        self
    }

    /// Replaces the 503. Its headers also go on the 408, the 500 and the gRPC status.
    ///
    /// It is a value and not a function because it is also sent while the handler's thread is
    /// blocked. That answer passes through no outer middleware, so put CORS headers here.
    pub fn timeout_response(mut self, response: Response<impl Into<Bytes>>) -> Self {
        Arc::make_mut(&mut self.shared).rules.set_response(response);
        self
    }
}

impl<S, M> Layer<S> for TimeoutLayer<M> {
    type Service = Timeout<S, M>;

    fn layer(&self, inner: S) -> Self::Service {
        Timeout::new(inner, self.shared.clone())
    }
}
