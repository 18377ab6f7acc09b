//! tonic's client against a tonic service: under `serve` and `run`, and under tonic's own server with the layer.

use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tonic::{Code, Request, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    fixture,
    support::{CALLER_SPAN, Collector, Server, new_trace_id},
};

const HOSTS: [&str; 2] = ["serve", "tonic"];
const METHOD: &str = "grpc.health.v1.Health/Check";

fn check(service: &str) -> (Request<HealthCheckRequest>, String) {
    let (mut request, id) =
        (Request::new(HealthCheckRequest { service: service.to_owned() }), new_trace_id());
    request.metadata_mut().insert("traceparent", format!("00-{id}-{CALLER_SPAN}-01").parse().unwrap());
    (request, id)
}

async fn channel(server: &Server) -> HealthClient<Channel> {
    HealthClient::new(
        Channel::from_shared(format!("http://{}", server.address())).unwrap().connect().await.unwrap(),
    )
}

/// A `Channel` would also keep `grpc-timeout` itself, and so hide what the server does.
fn timerless(server: &Server) -> HealthClient<Client<HttpConnector, tonic::body::Body>> {
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    HealthClient::with_origin(client, format!("http://{}", server.address()).parse().unwrap())
}

#[tokio::test]
async fn hang_is_deadline_exceeded_and_its_span_follows_the_rpc_conventions() {
    for host in HOSTS {
        let collector = Collector::start();
        let server = fixture(host).exporting(&collector).set("service_timeout", 0.5).start();
        let (mut client, (request, id)) = (channel(&server).await, check("hang"));

        assert_eq!(client.check(request).await.unwrap_err().code(), Code::DeadlineExceeded, "{host}");
        client.check(check("").0).await.unwrap();
        let span = collector.server_span(&id);
        assert_eq!((span.name.as_str(), span.parent_id.as_str(), span.is_error), (METHOD, CALLER_SPAN, true));
        assert_eq!(
            [
                "rpc.system.name",
                "rpc.method",
                "rpc.response.status_code",
                "error.type",
                "http.request.method"
            ]
            .map(|key| span.get(key)),
            ["grpc", METHOD, "DEADLINE_EXCEEDED", "timeout", ""]
        );
        assert!(span.get("code.file.path").ends_with("streams/grpc.rs"), "{span:?}");
    }
}

#[tokio::test]
async fn blocked_call_is_answered_and_its_connection_serves_on() {
    let server = fixture("run").set("service_timeout", 0.5).set("stuck_timeout", "off").start();
    let mut client = channel(&server).await;

    assert_eq!(client.check(check("block").0).await.unwrap_err().code(), Code::DeadlineExceeded);
    client.check(check("").0).await.unwrap();
}

#[tokio::test]
async fn grpc_timeout_shortens_the_budget_and_never_lengthens_it() {
    for host in HOSTS {
        let collector = Collector::start();
        let server = fixture(host).exporting(&collector).set("service_timeout", 1).start();
        for (asked, budget) in [("100m", "0.1"), ("1H", "1")] {
            let (mut request, id) = check("hang");
            request.metadata_mut().insert("grpc-timeout", asked.parse().unwrap());

            let status = timerless(&server).check(request).await.unwrap_err();
            assert_eq!(status.code(), Code::DeadlineExceeded, "{host} {asked} {status:?}");
            assert_eq!(collector.server_span(&id).get("lastwords.timeout.budget"), budget);
        }
    }
}

#[tokio::test]
async fn only_the_servers_own_statuses_make_a_span_an_error() {
    let collector = Collector::start();
    let mut server = fixture("run").exporting(&collector).start();
    let mut client = channel(&server).await;
    let [(missing, missing_id), (broken, broken_id), (unknown, unknown_id)] =
        ["missing", "broken", ""].map(check);
    client.check(missing).await.unwrap_err();
    client.check(broken).await.unwrap_err();
    client.watch(unknown).await.unwrap_err();
    drop(client);
    tokio::task::spawn_blocking(move || server.stop()).await.unwrap();

    for (id, name, status, is_error) in [
        (missing_id, METHOD, "NOT_FOUND", false),
        (broken_id, METHOD, "INTERNAL", true),
        (unknown_id, "grpc", "UNIMPLEMENTED", true),
    ] {
        let span = collector.server_span(&id);
        assert_eq!(
            (span.name.as_str(), span.get("rpc.response.status_code"), span.is_error),
            (name, status, is_error)
        );
    }
}
