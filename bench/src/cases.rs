//! The situations in which the layers are compared.

use axum::{Router, body::Body, extract::Request, routing::get};
use futures_util::FutureExt;
use tower::ServiceExt;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Whether the handler is pending once before it answers.
    pub suspends: bool,
    pub realistic: bool,
    pub threads: usize,
    /// On each thread.
    pub in_flight: usize,
}

impl Case {
    pub const SIMPLEST: Self = Self { suspends: false, realistic: false, threads: 1, in_flight: 1 };

    pub fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for (suspends, totals) in [(false, &[1][..]), (true, &[1, 1_000, 100_000])] {
            for (realistic, threads) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
                let each = totals.iter().map(|total: &usize| total.div_ceil(threads));
                cases.extend(each.map(|in_flight| Self { suspends, realistic, threads, in_flight }));
            }
        }
        cases
    }

    pub fn name(&self) -> String {
        let handler = if self.suspends { "suspends" } else { "ready" };
        let request = if self.realistic { "realistic" } else { "empty" };
        format!("{handler}-{request}-{}t-{}", self.threads, self.threads * self.in_flight)
    }

    pub fn request(&self) -> Request {
        if self.realistic { routed() } else { Request::default() }
    }
}

/// A browser's request behind a proxy, with the extensions that axum's router gives it.
fn routed() -> Request {
    let request = Request::get("/users/4217/orders?page=2")
        .header("host", "shop.example")
        .header("user-agent", "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0")
        .header("accept", "application/json")
        .header("accept-encoding", "gzip, deflate, br")
        .header("cookie", "session=8f14e45fceea167a5a36dedd4bea2543")
        .header("x-forwarded-for", "192.0.2.17")
        .header("x-request-id", "3f2b8c1e-9d4a-4f6b-8a57-0c1d2e3f4a5b")
        .header("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let (keep, kept) = std::sync::mpsc::channel();
    let handler = async move |request: Request| keep.send(request).expect("the receiver is below");
    let router = Router::new().route("/users/{id}/orders", get(handler));
    router.oneshot(request.body(Body::empty()).expect("the head is valid")).now_or_never();
    kept.try_recv().expect("the route matches")
}
