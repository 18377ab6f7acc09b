//! The client's side of the watch endpoint: a stream of server-sent events that ends with the notice.

use std::{future::pending, mem, time::Duration};

use h2::{RecvStream, client::ResponseFuture};
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT, CONTENT_TYPE},
    uri::PathAndQuery,
};

use super::connection::Link;

const EVENT_STREAM: &str = "text/event-stream";
/// Far more than any event of the protocol needs.
const MAX_EVENT: usize = 8 << 10;
/// The wait before watching again, when something between us and the server has cut the stream.
const RETRY: Duration = Duration::from_millis(250);
/// The server's default `notice_timeout`, for a notice that doesn't say.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

/// A server's word that it is about to go.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// One word, such as `threshold`, `signal` or `reload`. Servers may add others.
    pub reason: String,
    /// How long the server goes on serving this connection as usual.
    pub timeout: Duration,
}

impl Notice {
    /// The event's name is the notice, so data that cannot be read costs only the details.
    fn parse(data: &str) -> Self {
        let json: serde_json::Value = serde_json::from_str(data).unwrap_or_default();
        Self {
            reason: json["reason"].as_str().unwrap_or("unknown").to_owned(),
            timeout: json["timeout_ms"].as_u64().map_or(DEFAULT_TIMEOUT, Duration::from_millis),
        }
    }
}

pub(super) struct Watch {
    link: Link,
    path: PathAndQuery,
    stage: Stage,
}

enum Stage {
    Asked(ResponseFuture),
    Open(RecvStream),
    Absent,
}

enum End {
    Notice(Notice),
    Cut,
    /// Whatever answered, it was not the watch endpoint.
    Foreign,
}

impl Watch {
    pub fn start(link: Link, path: PathAndQuery) -> Self {
        let mut watch = Self { link, path, stage: Stage::Absent };
        // The watch must not take the only stream there is.
        if watch.link.max_streams() > 1 {
            watch.ask();
        }
        watch
    }

    fn ask(&mut self) {
        let (mut head, ()) = Request::new(()).into_parts();
        head.uri = self.path.clone().into();
        head.headers.insert(ACCEPT, HeaderValue::from_static(EVENT_STREAM));
        if let Ok(Some((response, _))) = self.link.start(head, true) {
            self.stage = Stage::Asked(response);
        }
    }

    /// Waits for the response head, whatever it says. Can be cancelled and called again.
    pub async fn answered(&mut self) {
        if let Stage::Asked(response) = &mut self.stage {
            self.stage = match response.await {
                Ok(response) if is_event_stream(&response) => Stage::Open(response.into_body()),
                _ => Stage::Absent,
            };
        }
    }

    /// Never resolves against a server without the endpoint.
    pub async fn notice(&mut self) -> Notice {
        loop {
            self.answered().await;
            let end = match mem::replace(&mut self.stage, Stage::Absent) {
                Stage::Open(stream) => read(stream).await,
                _ => End::Foreign,
            };
            match end {
                End::Notice(notice) => return notice,
                End::Cut => tokio::time::sleep(RETRY).await,
                End::Foreign => {
                    tracing::debug!(path = %self.path, "no watch endpoint, so there will be no notice");
                    return pending().await;
                }
            }
            self.ask();
        }
    }
}

fn is_event_stream<B>(response: &Response<B>) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    response.status() == StatusCode::OK && media_type.trim().eq_ignore_ascii_case(EVENT_STREAM)
}

async fn read(mut stream: RecvStream) -> End {
    let mut parser = Parser::default();
    let mut watching = false;
    while let Some(Ok(chunk)) = stream.data().await {
        let _ = stream.flow_control().release_capacity(chunk.len());
        for byte in chunk {
            match parser.push(byte) {
                Some(event) if event.name == "shutdown" => return End::Notice(Notice::parse(&event.data)),
                Some(event) if event.name == "watching" => watching = true,
                Some(_) if !watching => return End::Foreign,
                _ if parser.len() > MAX_EVENT => return End::Foreign,
                _ => {}
            }
        }
    }
    if watching { End::Cut } else { End::Foreign }
}

#[derive(Default, PartialEq)]
struct Event {
    name: String,
    data: String,
}

#[derive(Default)]
struct Parser {
    line: Vec<u8>,
    event: Event,
}

impl Parser {
    fn push(&mut self, byte: u8) -> Option<Event> {
        if byte != b'\n' {
            self.line.push(byte);
            return None;
        }
        let line = mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        match line.split_once(':') {
            Some(("event", name)) => self.event.name = name.trim().to_owned(),
            Some(("data", data)) => self.event.data.push_str(data),
            None if line.trim().is_empty() && self.event != Event::default() => {
                return Some(mem::take(&mut self.event));
            }
            _ => {}
        }
        None
    }

    fn len(&self) -> usize {
        self.line.len() + self.event.data.len()
    }
}
