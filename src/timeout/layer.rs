use std::{borrow::Cow, fmt, marker::PhantomData, mem::swap, sync::Arc, time::Duration};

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

type Rule<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;

/// Lends the request's head to `rule`. A `Request` gives its parts away, but does not lend them.
#[inline(never)]
fn apply<B, T>(rule: &Rule<T>, request: &mut Request<B>) -> T {
    let (mut parts, ()) = Request::new(()).into_parts();
    let mut trade = |parts: &mut Parts| {
        swap(request.method_mut(), &mut parts.method);
        swap(request.uri_mut(), &mut parts.uri);
        swap(request.version_mut(), &mut parts.version);
        swap(request.headers_mut(), &mut parts.headers);
        swap(request.extensions_mut(), &mut parts.extensions);
    };
    trade(&mut parts);
    let result = rule(&parts);
    trade(&mut parts);
    result
}

/// What a layer adds to its worker's settings. `None` leaves a time to those.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    limit: Option<Nanos>,
    limit_rule: Option<Rule<Limit>>,
    stall_timeout: Option<Nanos>,
    response: Option<Arc<Response<Bytes>>>,
    response_rule: Option<Rule<Response<Bytes>>>,
}

impl Rules {
    #[inline]
    pub(super) fn limit_of<B>(&self, request: &mut Request<B>) -> Option<Nanos> {
        self.limit_rule.as_ref().and_then(|rule| apply(rule, request).nanos()).or(self.limit)
    }

    #[inline]
    pub(super) fn response_for<B>(&self, request: &mut Request<B>) -> Option<Cow<'_, Arc<Response<Bytes>>>> {
        match &self.response_rule {
            Some(rule) => Some(Cow::Owned(Arc::new(apply(rule, request)))),
            None => self.response.as_ref().map(Cow::Borrowed),
        }
    }

    #[inline]
    pub(super) fn stall_timeout(&self) -> Option<Nanos> {
        self.stall_timeout
    }

    pub(crate) fn set_rule(&mut self, rule: impl Fn(&Parts) -> Limit + Send + Sync + 'static) {
        self.limit_rule = Some(Arc::new(rule));
    }

    pub(crate) fn set_response(&mut self, response: Response<impl Into<Bytes>>) {
        self.response = Some(Arc::new(response.map(Into::into)));
        self.response_rule = None;
    }

    pub(crate) fn set_response_rule<B: Into<Bytes>>(
        &mut self,
        rule: impl Fn(&Parts) -> Response<B> + Send + Sync + 'static,
    ) {
        self.response_rule = Some(Arc::new(move |head| rule(head).map(Into::into)));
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
    /// The worker is the application's, and takes the count from a layer further out that has none.
    pub(super) has_worker: bool,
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

    /// A layer that leaves the budget as it is, for routes that only set something else, such as
    /// [`stall_timeout`](Self::stall_timeout).
    pub fn inherit() -> Self {
        Self::with_limit(Limit::Default)
    }

    /// A layer that follows the worker's settings, and counts toward its `term_on_timeout`.
    pub fn for_worker(worker: &Worker) -> Self {
        Self::with_rules(worker.clone(), Rules::default())
    }

    fn with_limit(limit: Limit) -> Self {
        let rules = Rules { limit: limit.nanos(), ..Rules::default() };
        Self {
            shared: Arc::new(Shared { worker: Worker::for_lone_layer(), has_worker: false, rules }),
            mode: PhantomData,
        }
    }

    pub(crate) fn with_rules(worker: Worker, rules: Rules) -> Self {
        Self { shared: Arc::new(Shared { worker, has_worker: true, rules }), mode: PhantomData }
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
    /// The timeout response, unless it depends on the request.
    #[cfg(feature = "serve")]
    pub(crate) fn fixed_response(&self) -> Option<Arc<Response<Bytes>>> {
        self.shared.rules.response.clone()
    }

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

    /// Like [`timeout_response`](Self::timeout_response), for a response that depends on the request's head,
    /// as one that echoes its `Origin` does. `rule` runs at the start of every request.
    pub fn timeout_response_for<B: Into<Bytes>>(
        mut self,
        rule: impl Fn(&Parts) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.shared).rules.set_response_rule(rule);
        self
    }

    /// Cuts a response body that has produced nothing for this long, in place of the worker's
    /// `stall_timeout`. `None` and zero switch that off.
    pub fn stall_timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        let limit = clock::limit(limit.into().filter(|limit| !limit.is_zero()));
        Arc::make_mut(&mut self.shared).rules.stall_timeout = Some(limit);
        self
    }
}

impl<S, M> Layer<S> for TimeoutLayer<M> {
    type Service = Timeout<S, M>;

    fn layer(&self, inner: S) -> Self::Service {
        Timeout::new(inner, self.shared.clone())
    }
}
