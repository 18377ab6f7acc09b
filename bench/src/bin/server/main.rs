//! One application on the stack that `BENCH_STACK` names. It logs the address it listens on.

mod children;
mod routes;
mod tls;
mod usual;

use std::{env, net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use axum::{Router, error_handling::HandleErrorLayer, serve::ListenerExt};
use http::StatusCode;
use lastwords::{Server, TimeoutLayer};
use lastwords_bench::stack;
use tokio::{net::TcpSocket, runtime::Builder};
use tokio_rustls::TlsAcceptor;
use tower::BoxError;
use tracing_subscriber::prelude::*;

const THREADS: usize = 2;
const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;

fn main() -> Result<ExitCode> {
    let budget = Duration::from_millis(env::var(stack::BUDGET_MS).map_or(Ok(15_000), |ms| ms.parse())?);
    let tower_http = tower_http::timeout::TimeoutLayer::with_status_code(UNAVAILABLE, budget);
    let ours = || -> Result<Server> {
        let server =
            Server::new().listen("127.0.0.1:0").threads(THREADS).service_timeout(budget).with_env()?;
        Ok(match acceptor()? {
            Some(tls) => server.wrap_connections(move |connection| tls.accept(connection)),
            None => server,
        })
    };
    let boot = async |_| Ok(routes::router());
    match env::var(stack::STACK).unwrap_or_default().as_str() {
        stack::BARE => axum_serve(|| Ok(routes::router()), false),
        stack::TOWER => {
            let answer = HandleErrorLayer::new(async |_: BoxError| UNAVAILABLE);
            let timeout = (answer, tower::timeout::TimeoutLayer::new(budget));
            axum_serve(|| Ok(routes::router().layer(timeout)), false)
        }
        stack::TOWER_HTTP => axum_serve(|| Ok(routes::router().layer(tower_http)), false),
        stack::USUAL => axum_serve(|| usual::trace(routes::router(), tower_http), true),
        stack::LAYER => axum_serve(|| Ok(routes::router().layer(TimeoutLayer::new(budget))), false),
        stack::RUN => Ok(ours()?.run(boot)?),
        stack::TRACED => {
            let telemetry = lastwords::otel::from_env()?;
            tracing_subscriber::registry().with(telemetry.layer()).init();
            Ok(ours()?.telemetry(telemetry).run(boot)?)
        }
        other => bail!("{}={other:?} names no stack; see bench/run --help", stack::STACK),
    }
}

fn acceptor() -> Result<Option<TlsAcceptor>> {
    env::var_os(stack::TLS).map(|_| tls::acceptor()).transpose()
}

/// `axum::serve` with the threads, the backlog and the `TCP_NODELAY` that ours has.
fn axum_serve(app: impl FnOnce() -> Result<Router>, connect_info: bool) -> Result<ExitCode> {
    Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?.block_on(async {
        let app = app()?;
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener = socket.listen(65_535)?;
        eprintln!("listening on {}", listener.local_addr()?);
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        eprintln!("the server is ready");
        if let Some(tls) = acceptor()? {
            axum::serve(tls::Secured(listener, tls), app).await?;
        } else if connect_info {
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
        } else {
            axum::serve(listener, app).await?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
