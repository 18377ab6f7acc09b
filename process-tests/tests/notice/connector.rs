//! The connector against supervised workers.

use std::{collections::BTreeSet, time::Duration};

use http::Request;
use http_body_util::BodyExt;
use lastwords::client::{Builder, Connector, Error, State};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{fixture, patient, support::*};

const SOON: Duration = Duration::from_millis(10);

fn builder(server: &Server) -> Builder {
    Connector::builder(format!("http://{}", server.address()).parse().unwrap())
}

/// The worker that answers a POST, which no layer below may repeat on its own.
async fn worker(connector: &Connector) -> Result<u32, Error> {
    let request = Request::post("/pid").body("body".to_owned()).unwrap();
    let response = timeout(PATIENCE, connector.send(request)).await.unwrap()?;
    assert_eq!(response.status(), 200);
    Ok(str::from_utf8(&response.into_body().collect().await?.to_bytes()).unwrap().parse().unwrap())
}

async fn reaches(connector: &Connector, state: State) {
    let mut states = connector.states();
    while timeout(PATIENCE, states.next()).await.unwrap().unwrap() != state {}
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_is_lost_over_fifty_replacements() {
    let mut server = fixture().start();
    let (noticed, mut notices) = mpsc::unbounded_channel();
    let builder = builder(&server).reconnect_after(SOON).on_shutdown(move |connector, _| {
        let noticed = noticed.clone();
        async move { noticed.send(worker(&connector).await.unwrap()).unwrap() }
    });
    let connector = builder.connect().await.unwrap();
    let (seen, mut callers) = (watch::Sender::new(BTreeSet::new()), JoinSet::new());
    let mut workers = seen.subscribe();
    for _ in 0..4 {
        let (connector, seen) = (connector.clone(), seen.clone());
        callers.spawn(async move {
            while !seen.is_closed() {
                let worker = worker(&connector).await.unwrap();
                seen.send_if_modified(|seen| seen.insert(worker));
            }
        });
    }
    drop(seen);

    let mut left = BTreeSet::new();
    loop {
        let answered = workers.wait_for(|seen| seen.len() > left.len());
        timeout(PATIENCE, answered).await.unwrap().unwrap();
        if left.len() == 50 {
            break;
        }
        server.signal(Signal::HUP);
        left.insert(timeout(PATIENCE, notices.recv()).await.unwrap().unwrap());
        assert!(left.is_subset(&workers.borrow()), "a callback's request went to another worker");
    }
    drop(workers);
    // A caller that lost a request has panicked, and this does so in turn.
    callers.join_all().await;
    assert!(tokio::task::block_in_place(|| server.stop()).success());
}

#[tokio::test]
async fn request_in_flight_finishes_on_the_old_worker_while_new_ones_go_to_the_next() {
    let server = fixture().start();
    let connector = builder(&server).reconnect_after(SOON).connect().await.unwrap();
    let old = worker(&connector).await.unwrap();
    let (finish, finished) = tokio::sync::oneshot::channel::<&str>();
    let body = axum::body::Body::from_stream(futures_util::stream::once(finished));
    let slow = tokio::spawn(connector.send(Request::post("/pid").body(body).unwrap()));

    server.signal(Signal::HUP);
    timeout(PATIENCE, async { while worker(&connector).await.unwrap() == old {} }).await.unwrap();
    finish.send("at last").unwrap();
    assert_eq!(slow.await.unwrap().unwrap().into_body().collect().await.unwrap().to_bytes(), old.to_string());
}

#[tokio::test]
async fn without_reconnect_after_it_closes_and_says_why() {
    let mut server = fixture().start();
    let connector = builder(&server).connect().await.unwrap();
    server.signal(Signal::TERM);
    reaches(&connector, State::Closed).await;

    let error = worker(&connector).await.unwrap_err();
    assert!(matches!(&error, Error::ShutDown(notice) if notice.reason == "signal"), "{error}");
    assert!(server.exit().success());
}

#[tokio::test]
async fn it_finds_the_successor_of_a_worker_that_was_killed() {
    let server = fixture().start();
    let connector = builder(&server).reconnect_after(SOON).connect().await.unwrap();
    let old = worker(&connector).await.unwrap();
    let mut states = connector.states();
    states.next().await;
    signal(old, Signal::KILL);
    timeout(PATIENCE, states.next()).await.unwrap();

    assert_ne!(worker(&connector).await.unwrap(), old);
}

#[tokio::test]
async fn without_the_endpoint_it_carries_grpc_across_a_replacement_and_runs_no_callback() {
    let server = patient("grpc").spawn();
    let (noticed, notices) = mpsc::unbounded_channel();
    let builder = builder(&server).reconnect_after(SOON);
    let builder = builder.on_shutdown(move |_, notice| {
        noticed.send(notice).unwrap();
        async {}
    });
    let mut client = HealthClient::new(builder.connect().await.unwrap());
    server.signal(Signal::HUP);

    let calls = async {
        while !server.log().contains(" exits: ") {
            client.check(HealthCheckRequest::default()).await.unwrap();
        }
        client.check(HealthCheckRequest::default()).await.unwrap();
    };
    timeout(PATIENCE, calls).await.unwrap();
    assert!(notices.is_empty());
}
