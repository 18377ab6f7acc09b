//! Our own server in this process: routes of every kind, and what goes over one connection.

use process_tests as support;

use std::{
    future::pending,
    io::Read,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread,
    time::Duration,
};

use axum::{Router, extract::Path, routing::get};
use lastwords::{Observation, Server};
use support::{Client, eventually};
use tokio::runtime::Runtime;

/// Runs `client` against `app`, and then stops the server. Returns the route of each note.
fn serve(server: Server, app: Router, client: impl FnOnce(SocketAddr) + Send) -> Vec<Option<String>> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, handle, runtime) =
        (listener.local_addr().unwrap(), server.handle(), Runtime::new().unwrap());
    let mut observer = None;
    thread::scope(|scope| {
        scope.spawn(move || {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| client(address)));
            handle.stop();
            outcome.unwrap();
        });
        let boot = |worker: lastwords::Worker| {
            observer = Some(worker.observe());
            async { Ok(app) }
        };
        runtime.block_on(server.shutdown_delay(Duration::ZERO).serve(listener, boot)).unwrap();
    });
    let mut observer = observer.unwrap();
    let steps = std::iter::from_fn(|| futures_util::FutureExt::now_or_never(observer.next())?);
    let route = |step| match step {
        Observation::Request(event) => event.note.map(|_| event.request.route),
        _ => None,
    };
    steps.filter_map(route).collect()
}

#[test]
fn every_kind_of_route_has_its_own_handler_and_a_deadline() {
    let hang = || get(pending::<()>);
    let inner = |name: &'static str| Router::new().route("/name", get(name)).route("/{id}/hang", hang());
    let app = Router::new()
        .route("/methods", get("get").post("post").fallback(pending::<()>))
        .nest("/nested", inner("nested"))
        .nest_service("/service", inner("service"))
        .fallback(pending::<()>);
    let routes = serve(Server::new().service_timeout(Duration::from_millis(500)), app, |address| {
        let mut client = Client::connect(address).unwrap();
        let mut ask = |method, path| client.send(method, path, &[]).and_then(|_| client.read()).unwrap();
        for (method, path, body) in [
            ("GET", "/methods", "get"),
            ("POST", "/methods", "post"),
            ("GET", "/nested/name", "nested"),
            ("GET", "/service/name", "service"),
        ] {
            assert_eq!(ask(method, path).body, body);
        }
        assert_eq!(ask("PUT", "/nested/name").header("allow"), Some("GET,HEAD"));
        for (method, path) in
            [("PUT", "/methods"), ("GET", "/nested/1/hang"), ("GET", "/service/1/hang"), ("GET", "/")]
        {
            assert_eq!(ask(method, path).status, 503, "{path}");
        }
    });
    let routes: Vec<_> = routes.iter().map(Option::as_deref).collect();
    assert_eq!(routes, [Some("/methods"), Some("/nested/{id}/hang"), None, None]);
}

#[test]
fn pipelined_requests_get_whole_answers_in_order_whatever_their_size_and_however_they_wait() {
    let text = |len: usize| ('a'..='z').cycle().take(len).collect::<String>();
    let handler = async move |Path(len): Path<usize>| {
        match len % 3 {
            0 => {}
            1 => tokio::task::yield_now().await,
            _ => tokio::spawn(async {}).await.unwrap(),
        }
        text(len)
    };
    // A lost wake-up would be healed by a deadline.
    let server = Server::new().service_timeout(Duration::from_secs(600));
    serve(server, Router::new().route("/{len}", get(handler)), |address| {
        // Around the size up to which a response is joined into one buffer.
        let sizes = || (1850..2100).chain([0, 100_000, 1]);
        let mut client = Client::connect(address).unwrap();
        client
            .write(
                sizes().map(|len| format!("GET /{len} HTTP/1.1\r\nhost: test\r\n\r\n")).collect::<String>(),
            )
            .unwrap();
        sizes().for_each(|len| assert_eq!(client.read().unwrap().body, text(len)));
    });
}

#[test]
fn header_timeout_runs_for_half_a_head_after_a_request_and_not_after_a_body() {
    let app = Router::new().route("/", get("").post(async |body: String| body));
    serve(Server::new().header_timeout(Duration::from_secs(1)), app, |address| {
        let [mut uploader, mut dawdler] = [(); 2].map(|()| Client::connect(address).unwrap());
        uploader.send("POST", "/", &[("content-length", "2"), ("expect", "100-continue")]).unwrap();
        assert_eq!(uploader.read_head().unwrap().status, 100);
        uploader.write("hi").unwrap();
        assert_eq!(uploader.read().unwrap().body, "hi");
        dawdler.get("/").unwrap();
        dawdler.write("GET / HTTP/1.1\r\n").unwrap();

        assert_eq!(dawdler.read_rest(), "");
        assert_eq!(uploader.get("/").unwrap().status, 200);
    });
}

#[test]
fn applications_state_is_dropped_when_its_server_has_stopped() {
    let state = Arc::new(());
    let watching = Arc::downgrade(&state);
    let app = Router::new().route("/", get(async move || Arc::strong_count(&state).to_string()));
    serve(Server::new(), app, |address| {
        assert_eq!(Client::connect(address).unwrap().get("/").unwrap().status, 200)
    });
    eventually("the state to be dropped", || (watching.strong_count() == 0).then_some(()));
}

#[test]
fn request_behind_an_unread_response_does_not_run_out_of_time_meanwhile() {
    const LARGE: usize = 16 << 20;
    let app = Router::new()
        .route("/large", get(async || vec![b'z'; LARGE]))
        .route("/quick", get(tokio::task::yield_now))
        .route("/hang", get(pending::<()>));
    let routes = serve(Server::new().service_timeout(Duration::from_secs(1)), app, |address| {
        let mut client = Client::connect(address).unwrap();
        // While it sends a response, hyper reads the next request only if the last one had a body.
        let large =
            "GET /large HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n";
        client.write([large, "GET /quick HTTP/1.1\r\nhost: test\r\n\r\n"].concat()).unwrap();
        assert_eq!(client.read_head().unwrap().status, 200);
        // More than one budget passes.
        (0..2).for_each(|_| assert_eq!(Client::connect(address).unwrap().get("/hang").unwrap().status, 503));

        client.stream.read_exact(&mut vec![0; LARGE]).unwrap();
        assert_eq!(client.read().unwrap().status, 200);
    });
    assert!(routes.iter().all(|route| route.as_deref() == Some("/hang")), "{routes:?}");
}

#[test]
fn handler_does_not_run_for_a_client_that_has_left_already() {
    let (calls, called) = std::sync::mpsc::channel();
    serve(Server::new(), Router::new().route("/", get(async move || calls.send(()).unwrap())), |address| {
        let mut client = Client::connect(address).unwrap();
        client.get("/").unwrap();
        // Held back, so that the request arrives together with the end of the stream.
        let stream = client.stream.get_ref();
        rustix::net::send(stream, b"GET / HTTP/1.1\r\nhost: test\r\n\r\n", rustix::net::SendFlags::MORE)
            .unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(client.read_rest(), "");
    });
    assert_eq!(called.try_iter().count(), 1);
}
