//! Signals, read on a thread of their own so that they work while every runtime thread is blocked.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicUsize, Ordering},
};

use signal_hook::{consts, iterator::Signals, low_level};

use super::Worker;
use crate::{
    Error,
    lifecycle::{
        Event,
        phase::{Phase, Reason, Signal},
    },
    util::sync,
};

fn number(signal: Signal) -> c_int {
    match signal {
        Signal::Term => consts::SIGTERM,
        Signal::Quit => consts::SIGQUIT,
        Signal::Int => consts::SIGINT,
        Signal::Hup => consts::SIGHUP,
        Signal::Ttin => consts::SIGTTIN,
        Signal::Ttou => consts::SIGTTOU,
    }
}

/// Calls `handle` for each of the `wanted` signals that is not `left` to the application.
pub(crate) fn listen(
    wanted: &[Signal],
    left: &[Signal],
    mut handle: impl FnMut(Signal) + Send + 'static,
) -> Result<(), Error> {
    let numbers = wanted.iter().filter(|signal| !left.contains(signal)).map(|signal| number(*signal));
    read(numbers, move |caught| {
        if let Some(signal) = Signal::ALL.into_iter().find(|signal| number(*signal) == caught) {
            handle(signal);
        }
    })
}

/// Calls `handle` when a child process may have ended.
#[cfg(feature = "supervisor")]
pub(crate) fn listen_for_children(mut handle: impl FnMut() + Send + 'static) -> Result<(), Error> {
    read([consts::SIGCHLD], move |_| handle())
}

fn read(
    numbers: impl IntoIterator<Item = c_int>,
    mut handle: impl FnMut(c_int) + Send + 'static,
) -> Result<(), Error> {
    let mut signals = Signals::new(numbers).map_err(Error::io("handle signals"))?;
    sync::spawn("signals", move || {
        for signal in signals.forever() {
            handle(signal);
        }
    });
    Ok(())
}

/// Makes a worker with no supervisor the owner of its process.
pub(crate) fn stop_on_signals(worker: &Worker, left: &[Signal]) -> Result<(), Error> {
    /// Workers that own this process and have not been seen to exit. Relaxed: a plain counter.
    static OWNERS: AtomicUsize = AtomicUsize::new(0);

    if worker.shared().owns_process.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    OWNERS.fetch_add(1, Ordering::Relaxed);
    let mut worker = Some(worker.clone());
    let mut interrupted = false;
    listen(&[Signal::Term, Signal::Quit, Signal::Int], left, move |signal| {
        // A handler cannot be taken off again, so once the application has its process back, the
        // signal has to be given its usual effect by hand.
        let outlived = |worker: &mut Worker| {
            worker.phase() == Phase::Exited && !matches!(worker.reason(), Some(Reason::Signal(_)))
        };
        if worker.take_if(outlived).is_some() && OWNERS.fetch_sub(1, Ordering::Relaxed) == 1 {
            let _ = low_level::emulate_default_handler(number(signal));
        }
        let Some(worker) = &worker else { return };
        worker.stop(Reason::Signal(signal));
        if signal == Signal::Int && std::mem::replace(&mut interrupted, true) {
            worker.lifecycle().handle(Event::Hurry);
        }
    })
}
