//! Takes a worker's stacks for `/stacks`. It has a thread and a symbolizer of its own, so that it needs
//! nothing from the request runtime and no note waits for it.

use std::{
    cell::Cell,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::stacks::Stacks;
use crate::{
    note::stack::{Sighted, Symbols},
    request::{census::Census, group::RequestGroup},
    util::{clock, sync::Mutex},
};

/// How long a look serves further requests for the page.
const REUSED_FOR: Duration = Duration::from_secs(1);
/// The pause between two checks of whether everything has given its stack.
const PAUSE: Duration = Duration::from_millis(40);
/// From the start of a look: when it stops waiting for requests, for other threads, and for symbols.
const SAMPLES_BY: Duration = Duration::from_millis(350);
const THREADS_BY: Duration = Duration::from_millis(450);
const SYMBOLS_BY: Duration = Duration::from_millis(750);

#[derive(Debug, Default)]
pub(super) struct Inspector {
    /// `Some` once the thread has been started, which ends when this is dropped.
    asks: Mutex<Option<mpsc::SyncSender<()>>>,
    answers: watch::Sender<Stacks>,
}

impl Inspector {
    pub(super) fn answers(&self) -> watch::Receiver<Stacks> {
        self.answers.subscribe()
    }

    /// Returns at once. An answer follows, unless the system has no thread to give.
    pub(super) fn ask(&self, group: &Arc<RequestGroup>) {
        let mut asks = self.asks.lock();
        if asks.is_none() {
            let (sender, receiver) = mpsc::sync_channel(1);
            let (group, answers) = (group.clone(), self.answers.clone());
            let thread = thread::Builder::new().name("lw-stacks".to_owned());
            *asks = thread.spawn(move || answer(&group, &receiver, &answers)).ok().map(|_| sender);
        }
        if let Some(asks) = &*asks {
            // If the channel is full, the ask that is in it stands for this one too.
            let _ = asks.try_send(());
        }
    }
}

fn answer(group: &RequestGroup, asks: &mpsc::Receiver<()>, answers: &watch::Sender<Stacks>) {
    let mut symbols = Symbols::default();
    let mut fresh_until = Instant::now();
    for () in asks {
        if Instant::now() < fresh_until {
            answers.send_modify(|_| {});
        } else {
            answers.send_replace(look(group, &mut symbols));
            fresh_until = Instant::now() + REUSED_FOR;
        }
        group.lifecycle().notify();
    }
}

fn look(group: &RequestGroup, symbols: &mut Symbols) -> Stacks {
    let began = Instant::now();
    symbols.warm(Vec::new());

    // Each thread that computes can take a while to give its stack.
    let (sender, other_threads) = mpsc::channel();
    let known = Census::take(group, false).threads().to_vec();
    let thread = thread::Builder::new().name("lw-threads".to_owned());
    let _ = thread.spawn(move || sender.send(Sighted::threads(&known, true)));

    let asked = Instant::now();
    group.sample_until(began + SAMPLES_BY);
    let mut sighted = loop {
        thread::sleep(PAUSE);
        let sighted = Census::take(group, true).sighted(group.now(), None);
        // What has started since was not asked.
        let is_awaited = |it: &Sighted| it.position.is_none() && it.age >= Some(asked.elapsed());
        if began.elapsed() >= SAMPLES_BY || !sighted.iter().any(is_awaited) {
            break sighted;
        }
    };
    let taken = Duration::from_nanos(clock::unix_now());
    let threads = other_threads.recv_timeout(THREADS_BY.saturating_sub(began.elapsed()));
    let lacks_threads = threads.is_err();
    // A thread may have begun to run a request while the threads were read.
    let running = Census::take(group, false);
    let others = threads.into_iter().flatten().filter(|(id, _)| !running.threads().contains(id));
    sighted.extend(others.map(|(_, thread)| thread));

    let lacks_symbols = Cell::new(false);
    let described = Sighted::describe(sighted, symbols, || {
        lacks_symbols.set(began.elapsed() >= SYMBOLS_BY);
        lacks_symbols.get()
    });
    let mut stacks = Stacks::of(described.into_iter().map(|(group, _)| group), taken);
    if lacks_threads {
        stacks.add_gap("Threads that run no request were not read in time.".to_owned());
    }
    if lacks_symbols.get() {
        stacks
            .add_gap("The debug information is still being read; ask again for names and lines.".to_owned());
    }
    stacks
}
