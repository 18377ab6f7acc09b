//! The signal path, against threads that are in the allocator, in the unwinder, or ending.

use std::{
    hint::black_box,
    panic,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Snapshot, ThreadId};
use crate::sys::unwind;

const PATIENCE: Duration = Duration::from_secs(40);
/// More than there are buffers, so that one which is not given back shows.
const ROUNDS: usize = 150;

fn start(work: impl FnOnce() + Send + 'static) -> (ThreadId, JoinHandle<()>) {
    let (tell, told) = mpsc::channel();
    let thread = thread::spawn(move || {
        tell.send(ThreadId::current()).unwrap();
        work();
    });
    (told.recv().unwrap(), thread)
}

fn allocate() {
    black_box((0..8).map(|power| vec![1_u8; 7_usize.pow(power)]).collect::<Vec<_>>());
}

/// Unwinds as a panic does, without the hook and its output.
fn unwind_a_panic() {
    assert!(panic::catch_unwind(|| panic::resume_unwind(Box::new(()))).is_err());
}

fn take_own_stack() {
    assert!(!unwind::here().is_empty());
}

#[test]
fn threads_that_allocate_panic_and_exit_give_their_stacks_and_are_unharmed() {
    let stop = Arc::new(AtomicBool::new(false));
    let busy = [allocate, unwind_a_panic, take_own_stack].map(|work| {
        let stop = stop.clone();
        start(move || {
            // Relaxed: it guards no other memory.
            while !stop.load(Ordering::Relaxed) {
                work();
            }
        })
    });
    for round in 0..ROUNDS {
        let (ending, thread) = start(allocate);
        let asked_while_ending = Snapshot::ask(ending);
        thread.join().unwrap();
        for asked in asked_while_ending.into_iter().chain(Snapshot::ask(ending)) {
            asked.wait(Instant::now());
        }

        // One whose asker leaves before or during the write, then one that is waited for.
        let unwanted = Snapshot::ask(busy[round % busy.len()].0).unwrap();
        let asked = busy.each_ref().map(|(thread, _)| Snapshot::ask(*thread).expect("no buffer is free"));
        drop(unwanted);
        for asked in asked {
            let stack = asked.wait(Instant::now() + PATIENCE).expect("the thread is stuck in the handler");
            assert!(!stack.is_empty());
        }
    }
    stop.store(true, Ordering::Relaxed);
    busy.into_iter().for_each(|(_, thread)| thread.join().unwrap());
}
