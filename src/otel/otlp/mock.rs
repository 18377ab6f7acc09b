//! An HTTP collector for tests, on a port of its own.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

pub(crate) struct Collector {
    pub(crate) url: String,
    requests: mpsc::Receiver<Request<Bytes>>,
    runtime: Option<Runtime>,
}

impl Collector {
    /// Answers everything with this status.
    pub(crate) fn answering(status: u16) -> Self {
        Self::start(None, move || response(status, &[], ""))
    }

    /// Each request it hands over has the client's `SocketAddr` as an extension.
    pub(crate) fn start(
        tls: Option<TlsAcceptor>,
        answer: impl Fn() -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let (sender, requests) = mpsc::channel();
        let handle = Arc::new(move |request| {
            let _ = sender.send(request);
            answer()
        });
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((stream, peer)) = listener.accept().await {
                let stream = match &tls {
                    None => Either::Left(stream),
                    Some(tls) => match tls.accept(stream).await {
                        Ok(stream) => Either::Right(stream),
                        Err(_) => continue,
                    },
                };
                let handle = Arc::clone(&handle);
                let service = service_fn(move |request: Request<Incoming>| {
                    let handle = Arc::clone(&handle);
                    async move {
                        let (mut head, body) = request.into_parts();
                        head.extensions.insert::<SocketAddr>(peer);
                        let body = body.collect().await.unwrap().to_bytes();
                        let response = handle(Request::from_parts(head, body));
                        let grpc = response
                            .headers()
                            .get("content-type")
                            .is_some_and(|kind| kind == "application/grpc");
                        let trailers = grpc
                            .then(|| Ok(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())])));
                        Ok::<_, Infallible>(
                            response.map(|body| Full::new(body).with_trailers(async { trailers })),
                        )
                    }
                });
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service).into_owned());
            }
        });
        Self { url, requests, runtime: Some(runtime) }
    }

    /// Waits for the next request.
    pub(crate) fn request(&self) -> Request<Bytes> {
        self.requests.recv_timeout(Duration::from_secs(30)).expect("no request arrived")
    }

    /// How many requests have arrived and not been taken.
    pub(crate) fn count(&self) -> usize {
        self.requests.try_iter().count()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

pub(crate) fn response(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response<Bytes> {
    let head = Response::builder().status(status);
    headers.iter().fold(head, |head, &(name, value)| head.header(name, value)).body(body.into()).unwrap()
}
