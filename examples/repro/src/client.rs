//! Requests to one server, as its users would send them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use lastwords::BoxError;
use tokio::time::timeout;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Status(StatusCode),
    HangUp,
    Nothing,
}

/// An answer, and how long it took.
pub type Timed = (Answer, Duration);

pub struct Client {
    http: legacy::Client<HttpConnector, Empty<Bytes>>,
    base: String,
    patience: Duration,
}

impl Client {
    pub fn new(base: &str, patience: Duration) -> Self {
        // A connection for each request, so that each meets whichever worker accepts by then.
        let http = legacy::Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build_http();
        Self { http, base: base.to_owned(), patience }
    }

    pub async fn ask(&self, path: &str) -> Timed {
        let start = Instant::now();
        let answer = match timeout(self.patience, self.get(path)).await {
            Ok(Ok(response)) => Answer::Status(response.status()),
            Ok(Err(_)) => Answer::HangUp,
            Err(_) => Answer::Nothing,
        };
        (answer, start.elapsed())
    }

    /// The process id of the worker that answers. Waits without a limit.
    pub async fn pid(&self) -> Option<u32> {
        str::from_utf8(self.get("/pid").await.ok()?.body()).ok()?.parse().ok()
    }

    async fn get(&self, path: &str) -> Result<Response<Bytes>, BoxError> {
        let (head, body) = self.http.get(format!("{}{path}", self.base).parse()?).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    }
}
