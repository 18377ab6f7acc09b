//! Routes that start children, in the way that `BENCH_CHILD_KIND` names.

use std::env;

use await_tree::{InstrumentAwait, Registry};
use axum::{Router, extract::Path, routing::get};
use futures_util::{StreamExt, stream::FuturesUnordered};
use lastwords_bench::stack;
use tokio::task::JoinHandle;
use tracing::Instrument;

pub fn router() -> Router {
    let [_, plain, tree, backtrace] = stack::CHILD_KINDS;
    let kind = env::var(stack::CHILD_KIND).unwrap_or_default();
    if kind == plain {
        routes(|| tokio::spawn(child().in_current_span()), || child().in_current_span(), |parent| parent)
    } else if kind == backtrace {
        let framed = || async_backtrace::frame!(child()).in_current_span();
        routes(move || tokio::spawn(framed()), framed, |parent| async_backtrace::frame!(parent))
    } else if kind == tree {
        let registry: &Registry = Box::leak(Box::new(Registry::new(await_tree::Config::default())));
        routes(
            || tokio::spawn(registry.register_anonymous("child").instrument(child()).in_current_span()),
            || child().instrument_await("child").in_current_span(),
            |parent| registry.register_anonymous("parent").instrument(parent),
        )
    } else {
        routes(|| lastwords::spawn(child()), || lastwords::follow(child()), |parent| parent)
    }
}

async fn child() {
    tokio::task::yield_now().await;
}

type Parent = futures_util::future::BoxFuture<'static, ()>;

/// `root` wraps the future that polls followed children, for the kinds that need that.
fn routes<C: Future<Output = ()> + Send + 'static, R: Future<Output = ()> + Send>(
    spawn: impl Fn() -> JoinHandle<()> + Copy + Send + Sync + 'static,
    follow: impl Fn() -> C + Copy + Send + Sync + 'static,
    root: impl Fn(Parent) -> R + Copy + Send + Sync + 'static,
) -> Router {
    let spawning = move |Path(count): Path<usize>| async move {
        for child in (0..count).map(|_| spawn()).collect::<Vec<_>>() {
            child.await.expect("a child does not panic");
        }
    };
    let following = move |Path(count): Path<usize>| async move {
        let children: FuturesUnordered<_> = (0..count).map(|_| follow()).collect();
        root(Box::pin(children.collect())).await;
    };
    Router::new().route("/spawn/{count}", get(spawning)).route("/follow/{count}", get(following))
}
