//! The interleavings of a request's task with the watchdog, on the layer's and the watchdog's own code.
//! `.ci/loom` runs this.

use std::{
    convert::Infallible,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use loom::thread::JoinHandle;

use super::{Round, visit};
use crate::{
    Limit, TimeoutLayer, Worker,
    request::{
        Responder,
        sink::Peer,
        state::{Event, Observed},
        table,
        table::model,
    },
    util::{
        clock,
        clock::{NEVER, Nanos, SECOND},
        sync::Mutex,
    },
};

/// The most preemptions in one interleaving, unless `LOOM_MAX_PREEMPTIONS` is set.
const PREEMPTIONS: usize = 4;
/// A budget that has run out on the real clock too, which the task reads.
const SPENT: Limit = Limit::After(Duration::from_nanos(1));

/// Counts the watchdog's answers, or a task's wake-ups. Loom does not see it, so it orders nothing.
#[derive(Default)]
struct Count(AtomicUsize);

impl Count {
    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.add();
    }
}

impl Responder for Count {
    fn peer(&self) -> &Peer {
        Box::leak(Box::default())
    }

    fn answer(&self, _: Response<Bytes>) {
        self.add();
    }

    fn close_if_unanswered(&self) {}
    fn break_off(&self) {}
    fn abandon(&self) {}
    fn subscribe(&self, _: bool) {}

    fn is_closed_by_drain(&self) -> bool {
        false
    }
}

/// Loom's default stack is too small for an unoptimized build.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Runs `model` in each interleaving, and returns the outcomes that were seen.
fn explore<T: Ord + Send + 'static>(model: fn(Worker) -> T) -> Vec<T> {
    // There is one table in a process.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();

    let outcomes = Arc::new(Mutex::new(Vec::new()));
    let seen = outcomes.clone();
    let mut loom = loom::model::Builder::new();
    loom.preemption_bound.get_or_insert(PREEMPTIONS);
    loom.check(move || {
        let run = move || {
            model::reset();
            let worker = Worker::for_lone_layer();
            // With the cap used up, no real signal is sent.
            while worker.group().caps().allows_stack(true) {}
            model(worker)
        };
        let outcome = spawn(run).join().unwrap();
        seen.lock().push(outcome);
    });
    let mut outcomes = std::mem::take(&mut *outcomes.lock());
    println!("{} interleavings", outcomes.len());
    outcomes.sort();
    outcomes.dedup();
    outcomes
}

/// A request whose handler is pending `waits` times, and can be preempted inside each poll.
fn request(
    worker: &Worker,
    answers: &Arc<Count>,
    limit: Limit,
    waits: usize,
) -> std::pin::Pin<Box<impl Future<Output = Result<Response<String>, Infallible>> + use<>>> {
    let handler = move |_: Request<String>| {
        let mut left = waits;
        poll_fn(move |_| {
            // Loom switches threads only where they share something, and this takes the slot's lock.
            table::survey(|_, _| Some(())).for_each(drop);
            let Some(fewer) = left.checked_sub(1) else { return Poll::Ready(Ok(Response::default())) };
            left = fewer;
            Poll::Pending
        })
    };
    let layer = TimeoutLayer::for_worker(worker).budget(move |_| limit).keep_body();
    Box::pin(layer.serve(Request::default(), answers.clone(), handler))
}

/// One round of the watchdog's. Returns when it would wake by itself.
fn watch(round: &mut Round, now: Nanos) -> Nanos {
    round.now = now;
    round.sightings.look(now);
    table::visit_due(now, NEVER, |slot| visit::visit(slot, round))
}

/// Two rounds past the deadline: the first wakes the task, and the second gives up on it.
fn watchdog() -> JoinHandle<()> {
    spawn(|| {
        let (mut round, late) = (Round::default(), clock::now() + 3600 * SECOND);
        watch(&mut round, late);
        watch(&mut round, late + SECOND);
        model::finish_notes();
    })
}

/// Checks that the slot was freed once, with the future and the notes gone.
fn assert_freed() {
    model::finish_notes();
    assert_eq!(model::take_idle(), 1);
}

#[test]
fn either_the_handler_answers_or_the_timeout_does() {
    let outcomes = explore(|worker| {
        let answers = Arc::default();
        let mut future = request(&worker, &answers, SPENT, 1);
        let watchdog = watchdog();
        let status = loop {
            if let Poll::Ready(Ok(response)) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                break response.status().as_u16();
            }
        };
        drop(future);
        watchdog.join().unwrap();
        assert_freed();
        (status, answers.get(), worker.timeouts())
    });
    // The status that the future gave, the watchdog's own answers, and the count.
    assert_eq!(outcomes, [(200, 0, 0), (503, 0, 1), (503, 1, 1)]);
}

#[test]
fn task_that_parks_as_its_time_is_cut_is_woken() {
    let outcomes = explore(|worker| {
        let wakes = Arc::<Count>::default();
        let mut future = request(&worker, &Arc::default(), Limit::Default, usize::MAX);
        let group = worker.group().clone();
        let watchdog = spawn(move || {
            group.cut();
            watch(&mut Round::default(), clock::now())
        });
        let ready = future.as_mut().poll(&mut Context::from_waker(&wakes.clone().into())).is_ready();
        watchdog.join().unwrap();
        let outcome = (ready, !ready && wakes.get() == 1);
        drop(future);
        assert_freed();
        outcome
    });
    assert_eq!(outcomes, [(false, true), (true, false)]);
}

#[test]
fn client_that_leaves_as_the_deadline_passes_frees_the_slot_once() {
    let outcomes = explore(|worker| {
        let answers = Arc::default();
        let future = request(&worker, &answers, SPENT, usize::MAX);
        let watchdog = watchdog();
        drop(future);
        watchdog.join().unwrap();
        assert_freed();
        (answers.get(), worker.timeouts())
    });
    assert_eq!(outcomes, [(0, 0), (0, 1), (1, 1)]);
}

#[test]
fn watchdog_never_sleeps_through_a_deadline_that_was_brought_forward() {
    let outcomes = explore(|worker| {
        let future = request(&worker, &Arc::default(), Limit::Default, usize::MAX);
        let mut round = Round::default();
        let first_sample = watch(&mut round, clock::now());
        let handle = model::first_request();
        // That leaves the chunk due, and the slot not until its second sample, after 1.7 s.
        handle.with(|entry| entry.handle_at(Event::Timer(Observed::default()), first_sample));
        model::WOKEN.set(false);

        // This round resets the chunk's `earliest`, visits the slot, and plans for the second sample.
        let watchdog = spawn(move || watch(&mut round, first_sample));
        let deadline = handle.with(|entry| {
            entry.handle(Event::Grant(3 * SECOND / 2));
            entry.state().due()
        });
        let planned = watchdog.join().unwrap();
        // The plan holds, or the watchdog is woken and then makes one that does.
        let in_time = Some(planned) <= deadline;
        let woken = model::WOKEN.get();
        assert!(in_time || (woken && Some(watch(&mut Round::default(), first_sample)) <= deadline));
        drop(future);
        assert_freed();
        in_time
    });
    assert_eq!(outcomes, [false, true]);
}

#[test]
fn watchdog_never_sleeps_through_a_new_request() {
    let outcomes = explore(|worker| {
        // Otherwise the first poll on a thread wakes the watchdog, whatever is due.
        crate::request::threads::WATCHED.store(true, Relaxed);
        let watchdog = spawn(|| table::visit_due(0, NEVER, |slot| visit::visit(slot, &Round::default())));
        let future = request(&worker, &Arc::default(), Limit::Default, usize::MAX);
        let planned = watchdog.join().unwrap() != NEVER;
        assert!(planned || model::WOKEN.get());
        drop(future);
        assert_freed();
        planned
    });
    assert_eq!(outcomes, [false, true]);
}
