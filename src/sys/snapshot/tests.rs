//! Stacks of threads that wait, compute, allocate, unwind or end.

use std::{
    hint::black_box,
    io::{Read, Write},
    os::unix::net::UnixStream,
    panic,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    Snapshot, ThreadId,
    copy::{self, Observed},
    unwinder,
};
use crate::sys::unwind;

const PATIENCE: Duration = Duration::from_secs(40);
/// Together they ask more often than there are slots, so that one which is not given back shows.
const ROUNDS: usize = 260;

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
        let asked = busy.each_ref().map(|(thread, _)| Snapshot::ask(*thread).expect("no slot is free"));
        drop(unwanted);
        for asked in asked {
            let stack = asked.wait(Instant::now() + PATIENCE).expect("the thread is stuck in the handler");
            assert!(!stack.is_empty());
        }
    }
    stop.store(true, Ordering::Relaxed);
    for (_, thread) in busy {
        thread.join().unwrap();
    }
}

/// Runs `work` on a thread. Also returns the outer frames that any stack of that thread must end with.
fn start_below_known_frames(work: impl FnOnce() + Send + 'static) -> (ThreadId, Vec<usize>, JoinHandle<()>) {
    let (tell, told) = mpsc::channel();
    let (id, thread) = start(move || {
        tell.send(unwind::here()).unwrap();
        work();
    });
    let here = told.recv().unwrap();
    (id, here[here.len() - 6..].to_vec(), thread)
}

fn wait_until_asleep(thread: ThreadId) {
    let path = format!("/proc/self/task/{}/stat", thread.as_u32());
    while !std::fs::read_to_string(&path).unwrap().contains(") S ") {
        thread::yield_now();
    }
}

#[test]
fn read_with_a_timeout_gives_its_stack_and_is_not_interrupted() {
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    // With a timeout, the kernel does not restart the call after a handler.
    theirs.set_read_timeout(Some(PATIENCE)).unwrap();
    let (id, outer, thread) = start_below_known_frames(move || assert_eq!(theirs.read(&mut [0]).unwrap(), 1));
    wait_until_asleep(id);

    assert!(id.peek().unwrap().ends_with(&outer));
    assert!(Snapshot::ask(id).unwrap().wait(Instant::now() + PATIENCE).unwrap().ends_with(&outer));
    ours.write_all(&[0]).unwrap();
    thread.join().unwrap();
}

#[test]
fn hundreds_of_threads_behind_a_mutex_are_asked_at_once() {
    static LOCK: Mutex<()> = Mutex::new(());
    let held = LOCK.lock().unwrap();
    let threads: Vec<_> = (0..300).map(|_| start_below_known_frames(|| drop(LOCK.lock()))).collect();
    let asked: Vec<_> = threads.iter().map(|(id, ..)| Snapshot::ask(*id).unwrap()).collect();

    for (asked, (_, outer, _)) in asked.into_iter().zip(&threads) {
        assert!(asked.wait(Instant::now() + PATIENCE).unwrap().ends_with(outer));
    }
    drop(held);
}

#[test]
fn copy_without_a_frame_pointer_unwinds_to_the_same_callers() {
    static LOCK: Mutex<()> = Mutex::new(());
    let _held = LOCK.lock().unwrap();
    let (id, ..) = start_below_known_frames(|| drop(LOCK.lock()));
    wait_until_asleep(id);

    let Ok(Observed::Copied(copy)) = copy::observe(std::process::id(), id, false) else {
        panic!("not copied")
    };
    assert_eq!(unwinder::unwind_own(&copy).unwrap()[1..], id.peek().unwrap()[1..]);
}

#[test]
fn peeking_at_a_thread_that_computes_between_short_calls_fails_none_of_them() {
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = stop.clone();
    let (id, outer, thread) = start_below_known_frames(move || {
        // Relaxed: it guards no other memory.
        while !stopped.load(Ordering::Relaxed) {
            allocate();
            let pause = rustix::thread::Timespec { tv_sec: 0, tv_nsec: 1000 };
            assert!(matches!(rustix::thread::nanosleep(&pause), rustix::thread::NanosleepRelativeResult::Ok));
        }
    });
    let whole = (0..200).filter_map(|_| id.peek()).filter(|stack| stack.ends_with(&outer)).count();
    stop.store(true, Ordering::Relaxed);

    thread.join().unwrap();
    assert!(whole > 0);
}
