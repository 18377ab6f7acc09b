//! Which frames of a stack are worth reading: the application's, and the library call they were in.

use crate::note::Frame;

/// Where Cargo, rustc and vendoring tools keep packages that are not the application's.
const LIBRARY_PLACES: [&str; 7] =
    ["/registry/src/", "/git/checkouts/", "/vendor/", "/rustc/", "/rust/deps/", "/rustlib/", "-vendor-"];

/// Crates that run a handler and never are one; all that a build without file names can go by.
const RUNTIME: [&str; 24] = [
    "std",
    "core",
    "alloc",
    "lastwords",
    "tokio",
    "tokio_util",
    "mio",
    "hyper",
    "hyper_util",
    "h2",
    "http",
    "http_body",
    "http_body_util",
    "axum",
    "axum_core",
    "tonic",
    "tower",
    "tower_http",
    "tower_service",
    "tracing",
    "futures_util",
    "futures_core",
    "futures_channel",
    "reqwest",
];

/// Library frames that only pass a call on, and say nothing about what is awaited.
const GLUE: [&str; 11] = [
    "core::pin::",
    "core::future::",
    "core::ops::",
    "core::task::",
    "core::panic",
    "tracing::",
    "maybe_done::",
    "poll_fn::",
    "lastwords::sys::",
    // The compiler merges TCP's calls with UDP's and keeps the latter's name. The frame below fits both.
    "std::net::udp::",
    "::socket::UdpSocket",
];

/// The functions through which a panic reaches its hook.
const PANICKING: [&str; 3] = ["rust_begin_unwind", "std::panicking::begin_panic", "panic_with_hook"];

/// In the name of the frame by which the layer runs a request.
pub(super) const LAYER: &str = "lastwords::request::Flight";

/// The most frames shown of one stack.
const SHOWN: usize = 48;

/// The stacks that say something, without repeats. Those with application frames hide those without.
pub(super) fn readable(stacks: impl Iterator<Item = Vec<Frame>>) -> Vec<Vec<Frame>> {
    let mut kept: Vec<Vec<Frame>> = Vec::new();
    for stack in stacks.map(trim) {
        if !stack.is_empty() && !kept.contains(&stack) {
            kept.push(stack);
        }
    }
    if kept.iter().flatten().any(|frame| frame.application) {
        kept.retain(|stack| stack.iter().any(|frame| frame.application));
    }
    kept
}

/// Puts a handler's branches in the order of the source. `join!` and `select!` poll them in turn or at
/// random, which would give the same hang a different location from one note to the next.
pub(super) fn sort_branches(branches: &mut [Vec<Frame>]) {
    branches.sort_by_cached_key(|branch| {
        let own = branch.iter().rev().filter(|frame| frame.application);
        own.map(|frame| (frame.file.clone(), frame.line, frame.function.clone())).collect::<Vec<_>>()
    });
}

/// Whether a thread only waits for work: `main` in `block_on`, or a spare one of the blocking pool.
pub(super) fn is_idle(frames: &[Frame]) -> bool {
    let passes = |modules: [&str; 2]| {
        frames.iter().any(|frame| modules.iter().any(|module| self_type(&frame.function).starts_with(module)))
    };
    passes(["tokio::runtime::park::", "tokio::runtime::blocking::pool::"])
        && !passes(["tokio::runtime::task::", LAYER])
}

fn trim(mut frames: Vec<Frame>) -> Vec<Frame> {
    // A panic's stack is taken in our hook, which one of the application's may have called.
    if frames.iter().any(|frame| frame.function.contains("lastwords::request::panic::")) {
        let raises = |frame: &Frame| PANICKING.iter().any(|name| frame.function.contains(name));
        frames.drain(..frames.iter().rposition(raises).map_or(0, |outermost| outermost + 1));
    }
    // What called the layer is the same for every request.
    if let Some(layer) = frames.iter().rposition(|frame| frame.function.contains(LAYER)) {
        frames.truncate(layer);
    }
    // Even without debug information, a build has the file names of the standard library.
    let by_file = frames.iter().any(|frame| frame.file.as_deref().is_some_and(is_application_file));
    for frame in &mut frames {
        frame.application = match &frame.file {
            Some(file) => is_application_file(file),
            None => !by_file && crate_of(&frame.function).is_some_and(|name| !RUNTIME.contains(&name)),
        };
    }
    let is_glue = |frame: &Frame| GLUE.iter().any(|glue| self_type(&frame.function).contains(glue));
    let innermost = frames.iter().position(|frame| frame.application);
    let mut shown: Vec<Frame> = match innermost {
        Some(innermost) => {
            let call = frames[..innermost].iter().rev().find(|frame| !is_glue(frame)).cloned();
            call.into_iter().chain(frames.into_iter().filter(|frame| frame.application)).collect()
        }
        None => frames.into_iter().filter(|frame| !is_glue(frame)).collect(),
    };
    for frame in &mut shown {
        frame.function = frame.function.replace("::{{closure}}", "").replace("::{{synthetic}}", "");
        if !frame.application {
            frame.file = frame.file.as_deref().map(|file| within_package(file).to_owned());
        }
    }
    shown.dedup();
    shown.truncate(SHOWN);
    shown
}

fn is_application_file(file: &str) -> bool {
    let ours = file.starts_with(concat!(env!("CARGO_MANIFEST_DIR"), "/src/"));
    // A package has a `src` of its own, which tells it from the application's module `vendor`.
    let packaged = |place: &&str| file.split_once(place).is_some_and(|(_, rest)| rest.contains("/src/"));
    let library = file.starts_with("library/")
        || file.contains("cargo/registry/")
        || LIBRARY_PLACES.iter().any(packaged);
    file.ends_with(".rs") && !ours && !library
}

/// Of `<a::B as c::D>::e`, the `a::B`.
fn self_type(function: &str) -> &str {
    function.split(" as ").next().unwrap_or(function).trim_start_matches(['<', '&'])
}

fn crate_of(function: &str) -> Option<&str> {
    let (name, _) = self_type(function).split_once("::")?;
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (plain && !name.starts_with("__")).then_some(name)
}

/// A library's file from its package's folder on: `tokio-1.55.1/src/time/sleep.rs`.
fn within_package(file: &str) -> &str {
    let package = file.rfind("/src/").and_then(|source| file[..source].rfind('/'));
    package.map_or(file, |slash| &file[slash + 1..])
}
