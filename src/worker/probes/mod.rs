//! `/livez` and `/readyz`, and the pages `/status`, `/stacks` and `/notes`.

mod access;
mod html;
mod inspector;
mod listener;
mod source;
pub(crate) mod stacks;
pub(crate) mod status;
mod text;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{HeaderMap, StatusCode, header};
use serde::Serialize;

pub(crate) use self::listener::serve;
pub(super) use self::source::Probes;
use self::{access::Access, stacks::Stacks};
use crate::{
    config::Settings,
    note::history::Overview,
    request::{RequestHandle, state::Event},
    util::clock::NEVER,
};

/// What the probes speak for: a supervisor, or a worker.
pub(crate) trait Source: Send + Sync + 'static {
    fn is_ready(&self) -> bool;
    /// As JSON.
    fn status(&self) -> impl Future<Output = String> + Send;
    fn stacks(&self) -> impl Future<Output = Stacks> + Send;
    fn notes(&self) -> impl Future<Output = Overview> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Page {
    Status,
    Stacks,
    Notes,
}

impl Page {
    #[cfg(feature = "supervisor")]
    pub(crate) const ALL: [Self; 3] = [Self::Status, Self::Stacks, Self::Notes];

    /// Its path, without the slash.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Stacks => "stacks",
            Self::Notes => "notes",
        }
    }

    pub(crate) async fn json(self, source: &impl Source) -> String {
        match self {
            Self::Status => source.status().await,
            Self::Stacks => to_json(&source.stacks().await),
            Self::Notes => to_json(&source.notes().await),
        }
    }
}

pub(crate) fn to_json(page: &impl Serialize) -> String {
    serde_json::to_string(page).expect("a page is plain data") + "\n"
}

/// All that `health_listen` serves.
pub(crate) fn routes(source: impl Source + Clone, settings: &Settings) -> Router {
    health_routes(source.clone(), settings).merge(page_routes(source, settings))
}

fn health_routes<S>(source: impl Source, settings: &Settings) -> Router<S> {
    guarded(&[Page::Status], settings)
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(readyz))
        .with_state(Arc::new(source))
}

/// Apart from the others, because an application may well have a `/notes` of its own.
fn page_routes<S>(source: impl Source, settings: &Settings) -> Router<S> {
    guarded(&[Page::Stacks, Page::Notes], settings).with_state(Arc::new(source))
}

fn guarded<T: Source>(pages: &[Page], settings: &Settings) -> Router<Arc<T>> {
    let mut router = Router::new();
    for &page in pages {
        let show = move |State(source), headers| show::<T>(page, source, headers);
        router = router.route(&format!("/{}", page.name()), get(show));
    }
    router.route_layer(middleware::from_fn_with_state(Arc::new(Access::new(settings)), guard))
}

async fn readyz(State(source): State<Arc<impl Source>>) -> impl IntoResponse {
    if source.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    // Looking must not time out, and so count toward `term_on_timeout`.
    if let Some(own) = RequestHandle::current() {
        own.with(|entry| entry.handle(Event::Grant(NEVER)));
    }
    let response = match access.check(&request) {
        Ok(()) => next.run(request).await,
        Err(why) => (StatusCode::FORBIDDEN, why).into_response(),
    };
    let headers = [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
        ),
    ];
    (headers, response).into_response()
}

async fn show<T: Source>(page: Page, source: Arc<T>, headers: HeaderMap) -> Response {
    let (media_type, body) = match (page, Format::accepted(&headers)) {
        (Page::Status, _) | (_, Format::Json) => ("application/json", page.json(&*source).await),
        (Page::Stacks, Format::Text) => (TEXT, text::stacks(&source.stacks().await)),
        (Page::Notes, Format::Text) => (TEXT, text::notes(&source.notes().await)),
        (_, Format::Html) => {
            let (stacks, notes) = tokio::join!(source.stacks(), source.notes());
            ("text/html; charset=utf-8", html::page(page, &stacks, &notes))
        }
    };
    ([(header::CONTENT_TYPE, media_type)], body).into_response()
}

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Text,
    Json,
    Html,
}

impl Format {
    /// Of those that `Accept` names, the one with the most weight, and the first of equals.
    fn accepted(headers: &HeaderMap) -> Self {
        let values = headers.get_all(header::ACCEPT).into_iter().filter_map(|value| value.to_str().ok());
        let mut best = (Self::Text, 0.0);
        for range in values.flat_map(|value| value.split(',')).map(str::to_ascii_lowercase) {
            let mut parts = range.split(';').map(str::trim);
            let format = match parts.next() {
                Some("text/plain") => Self::Text,
                Some("application/json") => Self::Json,
                Some("text/html") => Self::Html,
                _ => continue,
            };
            let weight = parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0);
            if weight > best.1 {
                best = (format, weight);
            }
        }
        best.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accept_chooses_the_format() {
        for (accept, format) in [
            ("*/*", Format::Text),
            ("text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8", Format::Html),
            ("application/json, text/plain, */*", Format::Json),
            ("text/html; q=0.2 , Application/JSON; charset=utf-8", Format::Json),
            ("text/html;q=0", Format::Text),
            ("image/png;;,", Format::Text),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]);
            assert_eq!(Format::accepted(&headers), format, "{accept}");
        }
    }
}
