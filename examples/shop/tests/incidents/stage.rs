//! The shop, with its database, its partners and a collector.

use std::{future::pending, path::Path, sync::Arc};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::any,
};
use process_tests::{Client, Collector, Launch, Postgres, Server, Span, Watched, eventually};
use sqlx::{PgPool, PgTransaction};
use tokio::{net::TcpListener, runtime::Runtime};

/// What has become of the calls that the partners never answer.
#[derive(Default)]
pub struct Unanswered {
    /// The `grpc-timeout` of each, or nothing.
    pub arrived: Vec<String>,
    pub given_up: usize,
}

pub struct Stage {
    server: Server,
    collector: Collector,
    pub unanswered: Arc<Watched<Unanswered>>,
    database: PgPool,
    held: Vec<PgTransaction<'static>>,
    runtime: Runtime,
    _postgres: Postgres,
}

impl Stage {
    pub fn new() -> Self {
        Self::with_silent_partner("/none")
    }

    /// The partners never answer a call whose path starts with `silent`.
    pub fn with_silent_partner(silent: &'static str) -> Self {
        let (postgres, collector, runtime) = (Postgres::start(), Collector::start(), Runtime::new().unwrap());
        let unanswered = Arc::default();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let server = Launch::program(Path::new(env!("CARGO_BIN_EXE_shop")))
            .exporting(&collector)
            .env("DATABASE_URL", postgres.url())
            .env("PARTNERS_URL", format!("http://{}", listener.local_addr().unwrap()))
            .set("service_timeout", 2)
            .spawn();
        runtime.spawn(axum::serve(listener, partners(silent, Arc::clone(&unanswered))).into_future());
        assert_eq!(server.get("/accounts/1").body, "1000\n");
        let database = runtime.block_on(PgPool::connect(&postgres.url())).unwrap();
        Self { server, collector, unanswered, database, held: Vec::new(), runtime, _postgres: postgres }
    }

    pub fn sql(&self, statements: &'static str) {
        self.runtime.block_on(sqlx::raw_sql(statements).execute(&self.database)).unwrap();
    }

    /// Runs `statement` in a transaction that stays open.
    pub fn hold(&mut self, statement: &'static str) {
        let mut tx = self.runtime.block_on(self.database.begin()).unwrap();
        self.runtime.block_on(sqlx::raw_sql(statement).execute(&mut *tx)).unwrap();
        self.held.push(tx);
    }

    /// Returns once `pg_stat_activity` shows `count` statements that wait for a lock.
    #[track_caller]
    pub fn until_waiting_for_locks(&self, count: i64) {
        eventually(&format!("{count} statements that wait for a lock"), || {
            let query =
                sqlx::query_scalar("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'");
            let waiting: i64 = self.runtime.block_on(query.fetch_one(&self.database)).unwrap();
            (waiting == count).then_some(())
        });
    }

    /// Sends a request, and returns its connection and its trace id.
    pub fn send(&self, method: &str, path: &str) -> (Client, String) {
        let mut client = self.server.connect();
        let trace_id = client.send(method, path, &[]).unwrap();
        (client, trace_id)
    }

    /// The server span of a request that times out. It prints the note, for `--nocapture`.
    #[track_caller]
    pub fn note(&self, (mut client, trace_id): (Client, String)) -> Span {
        assert_eq!(client.read().unwrap().status, 503);
        self.server.logged(&format!("trace_id=\"{trace_id}\""));
        let log = self.server.log();
        let start = log[..log.find(&format!("trace_id={trace_id}")).unwrap()].rfind("ERROR").unwrap();
        let note: Vec<_> = log[start..].lines().take_while(|line| !line.contains("error.type=")).collect();
        println!("{}", note.join("\n"));
        assert!(note.len() <= 25, "the note is too long to read");
        self.collector.server_span(&trace_id)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // sqlx needs a runtime to roll a transaction back.
        let _entered = self.runtime.enter();
        self.held.clear();
    }
}

fn partners(silent: &'static str, unanswered: Arc<Watched<Unanswered>>) -> Router {
    let (health, warehouse) = tonic_health::server::health_reporter();
    let serving = health.set_service_status("warehouse", tonic_health::ServingStatus::Serving);
    futures_util::FutureExt::now_or_never(serving).unwrap();
    Router::new()
        .route_service("/grpc.health.v1.Health/Check", warehouse)
        .fallback(any(async || "ok"))
        .layer(middleware::from_fn_with_state((silent, unanswered), answer_or_not))
}

async fn answer_or_not(
    State((silent, unanswered)): State<(&'static str, Arc<Watched<Unanswered>>)>,
    request: Request,
    next: Next,
) -> Response {
    struct Call(Arc<Watched<Unanswered>>);
    impl Drop for Call {
        fn drop(&mut self) {
            self.0.change(|calls| calls.given_up += 1);
        }
    }

    if !request.uri().path().starts_with(silent) {
        return next.run(request).await;
    }
    let timeout =
        request.headers().get("grpc-timeout").map_or("", |value| value.to_str().unwrap()).to_owned();
    unanswered.change(|calls| calls.arrived.push(timeout));
    let _call = Call(unanswered);
    pending().await
}
