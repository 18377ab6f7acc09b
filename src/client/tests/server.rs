//! A hyper server that speaks the watch protocol and replaces its "worker" on command.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::sync::{mpsc, watch};

use super::{Builder, listen, within};

pub const WATCHING: &str = "event: watching\nretry: 250\ndata: {}\n\n:\n\n";

#[derive(Clone, Copy, Default)]
struct Current {
    worker: usize,
    /// What the workers before it promise in their notice.
    timeout: Duration,
}

pub struct Server {
    builder: Builder,
    current: watch::Sender<Current>,
    closed: watch::Receiver<usize>,
    /// The body of each request to `/record`.
    pub recorded: Arc<Mutex<Vec<String>>>,
}

impl Server {
    pub async fn watched() -> Self {
        Self::start(true, Router::new()).await
    }

    /// Has no watch endpoint unless `routes` has, and sends GOAWAY as soon as it is replaced.
    pub async fn plain(routes: Router) -> Self {
        Self::start(false, routes).await
    }

    async fn start(watched: bool, routes: Router) -> Self {
        let (listener, builder) = listen().await;
        let (current, workers) = watch::channel(Current::default());
        let (count_closed, closed) = watch::channel(0);
        let recorded = Arc::new(Mutex::new(Vec::new()));
        let log = recorded.clone();
        let routes = routes
            .route("/echo", post(async |request: Request| Response::new(request.into_body())))
            .route("/record", post(async move |body: String| log.lock().unwrap().push(body)));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let (workers, count_closed) = (workers.clone(), count_closed.clone());
                let me = workers.borrow().worker;
                let mut routes = routes.clone().route("/worker", get(async move || me.to_string()));
                if watched {
                    let workers = workers.clone();
                    routes = routes.route(crate::WATCH_PATH, get(async move || watch(workers, me)));
                }
                tokio::spawn(async move {
                    let mut connection = pin!(
                        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                            .max_concurrent_streams(8)
                            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes))
                    );
                    tokio::select! {
                        _ = &mut connection => {}
                        () = async { tokio::time::sleep(replaced(workers, me).await).await } => {
                            connection.as_mut().graceful_shutdown();
                            let _ = connection.await;
                        }
                    }
                    count_closed.send_modify(|count| *count += 1);
                });
            }
        });
        Self { builder, current, closed, recorded }
    }

    pub fn builder(&self) -> Builder {
        self.builder.clone()
    }

    /// New connections go to the next worker. Those open now get the notice, and GOAWAY after `timeout`.
    pub fn replace(&self, timeout: Duration) {
        self.current.send_modify(|current| *current = Current { worker: current.worker + 1, timeout });
    }

    pub async fn connections_closed(&self, count: usize) {
        within(self.closed.clone().wait_for(|&closed| closed >= count)).await.unwrap();
    }
}

async fn replaced(mut workers: watch::Receiver<Current>, me: usize) -> Duration {
    workers.wait_for(|current| current.worker > me).await.map_or(Duration::ZERO, |current| current.timeout)
}

fn watch(workers: watch::Receiver<Current>, me: usize) -> Response {
    let notice = stream::once(async move {
        let ms = replaced(workers, me).await.as_millis();
        format!("event: shutdown\nretry: 250\ndata: {{\"reason\":\"threshold\",\"timeout_ms\":{ms}}}\n\n")
    });
    events(Body::from_stream(stream::iter([WATCHING.to_owned()]).chain(notice).map(Ok::<_, Infallible>)))
}

pub fn events(body: impl Into<Body>) -> Response {
    ([("content-type", "text/event-stream")], body.into()).into_response()
}

/// A body that lasts as long as the sender.
pub fn channel_body() -> (mpsc::UnboundedSender<Bytes>, Body) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let chunks = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, Body::from_stream(chunks.map(Ok::<_, Infallible>)))
}
