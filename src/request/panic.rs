//! A panic's location and stack, which only the panic hook can see.

use std::{any::Any, cell::Cell, panic, sync::Once};

use crate::{note::stack::Capture, recorder, sys::unwind};

/// Longer messages are cut.
const MESSAGE: usize = 1024;

thread_local! {
    static LAST: Cell<Option<(String, Vec<usize>)>> = const { Cell::new(None) };
}

/// Puts our hook in front of the one that is installed. Stacks are taken only where `in_request` holds.
pub(crate) fn watch(in_request: fn() -> bool) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            let mut text = message(panic.payload());
            if let Some(location) = panic.location() {
                text = format!("{text} (at {location})");
            }
            // Any panic may end in an abort: by the build, by another hook, or in a destructor.
            recorder::set_panic(&text);
            if in_request() {
                let _ = LAST.try_with(|last| last.set(Some((text, unwind::here()))));
            }
            previous(panic);
        }));
    });
}

/// The message and stack of the panic that this thread has just caught.
pub(crate) fn caught(payload: &(dyn Any + Send)) -> (String, Capture) {
    recorder::set_panic("");
    let message = message(payload);
    // What the hook saw is another panic's if this one was resumed, or the hook has been replaced.
    match LAST.take().filter(|(text, _)| text.starts_with(&message)) {
        Some((text, stack)) => (text, Capture::Taken(vec![stack])),
        None => (message, Capture::Missing("the panic did not pass through lastwords' panic hook")),
    }
}

pub(crate) fn message(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    let text = text.unwrap_or("a value that is not text");
    text[..text.floor_char_boundary(MESSAGE)].to_owned()
}
