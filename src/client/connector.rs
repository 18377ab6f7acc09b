//! The handle that callers hold.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response, Uri};
use http_body::Body;
use tokio::sync::watch;
use tower_service::Service;

use super::{
    Builder, Error, ResponseBody, State, States,
    connection::Link,
    exchange::exchange,
    state::{Status, next_link},
    upload::Upload,
};
use crate::BoxError;

type Waiting = Pin<Box<dyn Future<Output = Result<Link, Error>> + Send + Sync>>;
type ResponseFuture = Pin<Box<dyn Future<Output = Result<Response<ResponseBody>, Error>> + Send>>;

/// A tower `Service` over one HTTP/2 connection that watches for the server's shutdown notice.
///
/// Clones share the connection, which closes when the last clone and the last response are dropped.
/// Every request goes to the builder's origin, whatever scheme and host its own URI has.
pub struct Connector {
    status: watch::Receiver<Status>,
    user: watch::Receiver<()>,
    waiting: Option<Waiting>,
}

impl Connector {
    /// Starts configuring a connector to `origin`, such as `http://127.0.0.1:3000`.
    pub fn builder(origin: Uri) -> Builder {
        Builder::new(origin)
    }

    pub(super) fn new(status: watch::Receiver<Status>, user: watch::Receiver<()>) -> Self {
        Self { status, user, waiting: None }
    }

    /// The state at this moment.
    pub fn state(&self) -> State {
        self.status.borrow().state
    }

    /// The state from now on.
    pub fn states(&self) -> States {
        States::new(self.status.clone())
    }

    /// Sends a request, waiting for a connection if need be: `poll_ready` and `call` in one.
    ///
    /// A request that the server provably did not process (it was refused, or crossed a GOAWAY) is
    /// sent again, on the next connection if this one is closing.
    pub fn send<B>(&self, request: Request<B>) -> ResponseFuture
    where
        B: Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let (head, body) = request.into_parts();
        let upload = Upload::new(body);
        // Taken now, so that a request made before the notice counts as in flight however late its
        // future is polled.
        let link = self.status.borrow().link().and_then(Result::ok);
        let connector = self.clone();
        Box::pin(async move {
            // The driver must live on while this request may need another connection.
            let Self { status, user: _user, .. } = connector;
            exchange(link, status, head, upload).await
        })
    }
}

impl<B> Service<Request<B>> for Connector
where
    B: Body + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    // Readiness reserves nothing, or a clone that is ready and idle would hold up the server's drain.
    // If the connection goes before `call`, the response future waits for the next one.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let now = self.status.borrow().link();
        let link = match now {
            Some(link) => link,
            None => {
                let waiting = self.waiting.get_or_insert_with(|| Box::pin(next_link(self.status.clone())));
                ready!(waiting.as_mut().poll(cx))
            }
        };
        self.waiting = None;
        Poll::Ready(link.map(drop))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.send(request)
    }
}

impl Clone for Connector {
    fn clone(&self) -> Self {
        Self::new(self.status.clone(), self.user.clone())
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").field("state", &self.state()).finish_non_exhaustive()
    }
}
