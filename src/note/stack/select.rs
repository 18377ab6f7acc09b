//! Which frames of a stack are worth reading: the application's, and the library call they were in.

use super::{
    Position,
    waiting::{self, Children},
};
use crate::note::{Frame, WaitingOn, text::within_package};

/// Where Cargo, rustc and vendoring tools keep packages that are not the application's.
const LIBRARY_PLACES: [&str; 7] =
    ["/registry/src/", "/git/checkouts/", "/vendor/", "/rustc/", "/rust/deps/", "/rustlib/", "-vendor-"];

/// Crates that run a handler and never are one; all that a build without file names can go by.
pub(super) const RUNTIME: [&str; 24] = [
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
    "lastwords::",
    // The compiler merges TCP's calls with UDP's and keeps the latter's name. The frame below fits both.
    "std::net::udp::",
    "::socket::UdpSocket",
];

/// The functions through which a panic reaches its hook.
const PANICKING: [&str; 3] = ["rust_begin_unwind", "std::panicking::begin_panic", "panic_with_hook"];

/// In the name of the frame of `capture::request_boundary`.
pub(super) const LAYER: &str = "request_boundary";

/// In the name of the frame of `capture::in_panic_hook`.
const IN_HOOK: &str = "in_panic_hook";

/// The most frames shown of one stack.
const SHOWN: usize = 48;

/// The stacks that say something, without repeats. Those with application frames hide those without.
pub(super) fn readable(stacks: impl Iterator<Item = Vec<Frame>>) -> Vec<Vec<Frame>> {
    let mut kept: Vec<Vec<Frame>> = Vec::new();
    for stack in stacks.map(inside_request).map(shown) {
        if !stack.is_empty() && !kept.contains(&stack) {
            kept.push(stack);
        }
    }
    if kept.iter().flatten().any(|frame| frame.application) {
        kept.retain(|stack| stack.iter().any(|frame| frame.application));
    }
    kept
}

/// One thing that a future waits on, or the stack of a blocked thread.
#[derive(Clone, Debug)]
pub(super) struct Branch {
    pub(super) frames: Vec<Frame>,
    pub(super) on: WaitingOn,
    /// The `static` that a blocked thread waits on.
    pub(super) lock: Option<String>,
    pub(super) children: Option<Children>,
    /// It is a thread that only waits for work.
    pub(super) idle: bool,
}

/// The branches of a position that say something, from the frames of each of its stacks.
pub(super) fn branches(position: &Position, stacks: impl Iterator<Item = Vec<Frame>>) -> Vec<Branch> {
    let mut found: Vec<Branch> = Vec::new();
    for stack in stacks {
        // The thread was caught taking a stack for us, which is not the request's time.
        if matches!(position, Position::Blocked { .. }) && stack.iter().any(is_unwinding) {
            continue;
        }
        let idle = is_idle(&stack);
        let stack = inside_request(stack);
        let (on, children) = match position {
            Position::Blocked { asleep: true, .. } => (WaitingOn::Thread, None),
            Position::Blocked { asleep: false, .. } => (WaitingOn::Cpu, None),
            Position::Awaiting(_) => waiting::classify(library_frames(&stack)),
        };
        let frames = shown(stack);
        let is_new = !found.iter().any(|other| other.on == on && same_place(&other.frames, &frames));
        if is_new && (!frames.is_empty() || children.is_some()) {
            found.push(Branch { frames, on, lock: None, children, idle });
        }
    }
    if found.iter().any(|branch| own_frames(&branch.frames).next().is_some()) {
        found.retain(|branch| own_frames(&branch.frames).next().is_some());
    }
    let is_guard = |branch: &&Branch| found.iter().any(|other| guards(branch, other));
    let mut kept: Vec<_> = found.iter().filter(|branch| !is_guard(branch)).cloned().collect();
    // `join!` and `select!` poll their branches in turn or at random, which would give the same hang a
    // different location from one note to the next.
    kept.sort_by_cached_key(|branch| {
        let own = own_frames(&branch.frames).rev();
        own.map(|frame| (frame.file.clone(), frame.line, frame.function.clone())).collect::<Vec<_>>()
    });
    kept
}

/// Whether `guard` is only there to end the wait of `other`: a timer that is polled at the same line or
/// further out, or something unknown at the same line, such as a pool's signal that it has been closed.
fn guards(guard: &Branch, other: &Branch) -> bool {
    let outer = Vec::from_iter(own_frames(&guard.frames));
    let inner = Vec::from_iter(own_frames(&other.frames));
    match guard.on {
        WaitingOn::Timer => inner.ends_with(&outer) && (other.on != WaitingOn::Timer || inner != outer),
        WaitingOn::Other => inner == outer && !matches!(other.on, WaitingOn::Timer | WaitingOn::Other),
        _ => false,
    }
}

fn is_unwinding(frame: &Frame) -> bool {
    frame.function.starts_with("lastwords::sys::unwind::")
        || frame.file.as_deref().is_some_and(|file| is_ours(file) && file.ends_with("/sys/unwind.rs"))
}

fn own_frames(frames: &[Frame]) -> impl DoubleEndedIterator<Item = &Frame> {
    frames.iter().filter(|frame| frame.application)
}

/// Those inside the application's innermost frame.
fn library_frames(frames: &[Frame]) -> &[Frame] {
    &frames[..frames.iter().position(|frame| frame.application).unwrap_or(frames.len())]
}

/// Whether two stacks are at the same line of the application's, by the same calls.
pub(super) fn same_place(one: &[Frame], other: &[Frame]) -> bool {
    if own_frames(one).next().is_some() { own_frames(one).eq(own_frames(other)) } else { one == other }
}

/// Whether a thread only waits for work: `main` in `block_on`, or a spare one of the blocking pool.
pub(super) fn is_idle(frames: &[Frame]) -> bool {
    let passes = |modules: [&str; 2]| {
        frames.iter().any(|frame| modules.iter().any(|module| self_type(&frame.function).starts_with(module)))
    };
    passes(["tokio::runtime::park::", "tokio::runtime::blocking::pool::"])
        && !passes(["tokio::runtime::task::", LAYER])
}

/// Cuts a stack to the request's own part, and marks the application's frames.
fn inside_request(mut frames: Vec<Frame>) -> Vec<Frame> {
    // A panic's stack is taken in our hook, which one of the application's may have called.
    if frames.iter().any(|frame| frame.function.contains(IN_HOOK)) {
        let raises = |frame: &Frame| PANICKING.iter().any(|name| frame.function.contains(name));
        frames.drain(..frames.iter().rposition(raises).map_or(0, |outermost| outermost + 1));
    }
    if let Some(boundary) = frames.iter().position(|frame| frame.function.contains(LAYER)) {
        frames.truncate(boundary);
    }
    // Even without debug information, a build has the file names of the standard library.
    let by_file = frames.iter().any(|frame| frame.file.as_deref().is_some_and(is_application_file));
    for frame in &mut frames {
        frame.application = match &frame.file {
            Some(file) => is_application_file(file),
            None => !by_file && crate_of(&frame.function).is_some_and(|name| !RUNTIME.contains(&name)),
        };
    }
    frames
}

/// The application's frames, under the library call that they made and the frame that tells most about it.
fn shown(frames: Vec<Frame>) -> Vec<Frame> {
    let library = library_frames(&frames);
    let mut shown: Vec<Frame> = if library.len() == frames.len() {
        frames.iter().filter(|frame| !is_glue(frame)).cloned().collect()
    } else {
        let call = library.iter().rev().find(|frame| !is_glue(frame));
        waiting::telling_frame(library).into_iter().chain(call).chain(own_frames(&frames)).cloned().collect()
    };
    for frame in &mut shown {
        frame.function = plain_name(&frame.function);
        if !frame.application {
            if let Some(future) = frame.function.strip_suffix(" as core::future::future::Future>::poll") {
                frame.function = future.trim_start_matches('<').to_owned();
            }
            frame.file = frame.file.as_deref().map(|file| within_package(file).to_owned());
        }
    }
    shown.dedup_by(|outer, inner| outer == inner || (!outer.application && outer.function == inner.function));
    shown.truncate(SHOWN);
    shown
}

pub(super) fn is_glue(frame: &Frame) -> bool {
    let (function, module) = (self_type(&frame.function), module_of(frame));
    GLUE.iter().any(|glue| function.contains(glue) || module.starts_with(glue))
}

/// The module that a library's frame is in, such as `tokio::sync::mutex`. It goes by the file if there is
/// one, because a build with only line tables leaves the modules out of an inlined function's name.
pub(super) fn module_of(frame: &Frame) -> String {
    let by_file = frame.file.as_deref().and_then(|file| {
        if is_ours(file) {
            return Some("lastwords::".to_owned());
        }
        let (package, path) = within_package(file).split_once("/src/")?;
        let version = package
            .match_indices('-')
            .find(|(at, _)| package[at + 1..].starts_with(|it: char| it.is_ascii_digit()));
        let name = version.map_or(package, |(at, _)| &package[..at]).replace('-', "_");
        Some(format!("{name}::{}::", path.trim_end_matches(".rs").replace('/', "::")))
    });
    by_file.unwrap_or_else(|| self_type(&frame.function).to_owned())
}

fn is_ours(file: &str) -> bool {
    file.starts_with(concat!(env!("CARGO_MANIFEST_DIR"), "/src/"))
}

fn is_application_file(file: &str) -> bool {
    // A package has a `src` of its own, which tells it from the application's module `vendor`.
    let packaged = |place: &&str| file.split_once(place).is_some_and(|(_, rest)| rest.contains("/src/"));
    let library = file.starts_with("library/")
        || file.contains("cargo/registry/")
        || LIBRARY_PLACES.iter().any(packaged);
    file.ends_with(".rs") && !is_ours(file) && !library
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

/// A function's name without the compiler's own parts, which differ between its two ways of mangling.
pub(super) fn plain_name(function: &str) -> String {
    let is_generated =
        |part: &str| ["{{closure}}", "{{synthetic}}", "{closure#"].iter().any(|it| part.starts_with(it));
    let mut parts = function.split("::");
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        // What follows such a part closes the generic arguments that it is in.
        let after = part.rsplit_once('}').filter(|_| is_generated(part));
        name.extend(after.map_or(["::", part], |(_, rest)| ["", rest]));
    }
    // `<Type>::method`, unless it is a trait's.
    match name.strip_prefix('<').and_then(|rest| rest.rsplit_once(">::")) {
        Some((owner, method))
            if !owner.contains(" as ") && !method.contains('>') && !owner.contains("::<") =>
        {
            format!("{owner}::{method}")
        }
        _ => name,
    }
}
