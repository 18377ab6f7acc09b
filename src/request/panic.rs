//! A panic's location and stack, which only the panic hook can see.

use std::{any::Any, cell::Cell, panic};

use super::threads;
use crate::{
    note::stack::{self, Capture},
    recorder,
    sys::snapshot::ThreadId,
    util::sync::Mutex,
};

/// Longer messages are cut.
const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Debug)]
struct Panic {
    text: String,
    stack: Vec<usize>,
}

/// The requests' panics that are still in the application's hook, which blocks if stderr is a full pipe.
static IN_HOOK: Mutex<Vec<(ThreadId, Panic)>> = Mutex::new(Vec::new());

thread_local! {
    static LAST: Cell<Option<Panic>> = const { Cell::new(None) };
}

/// Puts our hook in front of the one that is installed.
pub(super) fn install_hook() {
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let mut text = message(panic.payload());
        if let Some(location) = panic.location() {
            text = format!("{text} (at {location})");
        }
        // Any panic may end in an abort: by the build, by another hook, or in a destructor.
        recorder::set_panic(&text);
        if threads::current().is_none() {
            return previous(panic);
        }
        let (thread, seen) = (ThreadId::current(), Panic { text, stack: stack::in_panic_hook() });
        IN_HOOK.lock().push((thread, seen.clone()));
        previous(panic);
        IN_HOOK.lock().retain(|(panicking, _)| *panicking != thread);
        let _ = LAST.try_with(|last| last.set(Some(seen)));
    }));
}

/// The message and stack of the panic that this thread has just caught.
pub(super) fn caught(payload: &(dyn Any + Send)) -> (String, Capture) {
    recorder::set_panic("");
    let message = message(payload);
    // What the hook saw is another panic's if this one was resumed, or the hook has been replaced.
    match LAST.take().filter(|last| last.text.starts_with(&message)) {
        Some(Panic { text, stack }) => (text, Capture::Taken(vec![stack])),
        None => (message, Capture::Missing("the panic did not pass through lastwords' panic hook")),
    }
}

pub(super) fn is_in_hook(thread: ThreadId) -> bool {
    IN_HOOK.lock().iter().any(|(panicking, _)| *panicking == thread)
}

/// The message and stack of the panic whose hook `thread` is in.
pub(super) fn in_hook(thread: ThreadId) -> Option<(String, Capture)> {
    let (_, Panic { text, stack }) =
        IN_HOOK.lock().iter().find(|(panicking, _)| *panicking == thread)?.clone();
    Some((text, Capture::Taken(vec![stack])))
}

pub(crate) fn message(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    let text = text.unwrap_or("a value that is not text");
    text[..text.floor_char_boundary(LONGEST_MESSAGE)].to_owned()
}
