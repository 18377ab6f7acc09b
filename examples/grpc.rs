//! A tonic service under `run`: a call that times out, and a stream that ends on the shutdown notice.
//!
//! It implements `grpc.health.v1.Health`, whose generated code is in `tonic-health`. A `Check` of the
//! service `sleepy` gets DEADLINE_EXCEEDED.
//!
//! ```sh
//! LASTWORDS_SERVICE_TIMEOUT=1 cargo run --example grpc
//! ```

use std::{process::ExitCode, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use lastwords::Notice;
use tonic::{Request, Response, Result, Status, service::Routes};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health, HealthServer},
};

const SERVING: HealthCheckResponse = HealthCheckResponse { status: ServingStatus::Serving as i32 };

struct Service;

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>> {
        if request.get_ref().service == "sleepy" {
            tokio::time::sleep(Duration::from_secs(600)).await;
        }
        Ok(Response::new(SERVING))
    }

    async fn watch(&self, _: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>> {
        let notice = Notice::current().ok_or_else(|| Status::internal("not served by lastwords"))?;
        let changes = stream::iter([Ok(SERVING)]).chain(stream::pending());
        // UNAVAILABLE is the status on which gRPC clients try again.
        let changes = notice.end_stream(changes, |reason| Some(Err(Status::unavailable(reason.as_str()))));
        Ok(Response::new(changes.boxed()))
    }
}

fn main() -> Result<ExitCode, lastwords::Error> {
    let app = Routes::new(HealthServer::new(Service)).into_axum_router();
    lastwords::Server::new().with_env()?.run(async |_worker| Ok(app))
}
