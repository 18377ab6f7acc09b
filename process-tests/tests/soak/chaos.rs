//! The faults.

use std::{collections::BTreeMap, thread};

use rustix::process::{Pid, kill_process};

use crate::{ledger::Ledger, load::Load, rig::until, support::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Freeze,
    Abort,
    Deadlock,
    /// Many more handlers block at once than the workers have threads.
    Storm,
    Retire,
    Reload,
    Outage,
    Recovery,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [Kill, Freeze, Abort, Deadlock, Storm, Retire, Reload, Outage, Recovery, Recovery]
};
const STORM_REQUESTS: usize = 60;

pub struct Chaos<'a> {
    server: &'a Server,
    collector: &'a Collector,
    ledger: &'a Ledger,
    random: fastrand::Rng,
    /// The rest of this round of faults, so that a short run has every kind.
    shuffled: Vec<Fault>,
    pub injected: BTreeMap<Fault, usize>,
}

/// The worker may have left since it was listed.
fn send(worker: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(worker as i32).unwrap(), signal);
}

impl<'a> Chaos<'a> {
    pub fn new(server: &'a Server, collector: &'a Collector, ledger: &'a Ledger, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { server, collector, ledger, random, shuffled: Vec::new(), injected: BTreeMap::new() }
    }

    pub fn inject(&mut self) {
        if self.shuffled.is_empty() {
            self.shuffled = FAULTS.to_vec();
            self.random.shuffle(&mut self.shuffled);
        }
        let (fault, choice) = (self.shuffled.pop().unwrap(), self.random.usize(..1000));
        *self.injected.entry(fault).or_default() += 1;
        match fault {
            Fault::Kill => self.signal_one(choice, Signal::KILL),
            Fault::Freeze => self.signal_one(choice, Signal::STOP),
            Fault::Retire => self.signal_one(choice, Signal::TERM),
            Fault::Abort => self.abort_one(),
            Fault::Deadlock => self.deadlock(1),
            Fault::Storm => self.deadlock(STORM_REQUESTS),
            Fault::Reload => self.server.signal(Signal::HUP),
            Fault::Outage => {
                let outages = [Behaviour::Hang, Behaviour::Status(429), Behaviour::Status(503)];
                self.collector.behave(outages[choice % outages.len()]);
            }
            Fault::Recovery => self.collector.behave(Behaviour::Accept),
        }
    }

    fn load(&self) -> Load<'a> {
        Load::new(self.server.address(), self.ledger, 0)
    }

    fn signal_one(&self, choice: usize, signal: Signal) {
        let mut members = self.server.members();
        // One that is frozen while it boots would be waited for until `boot_timeout`.
        members.retain(|(.., phase)| signal == Signal::KILL || phase != "booting");
        let Some(&(_, worker, _)) = members.get(choice % members.len().max(1)) else { return };
        if signal != Signal::TERM {
            // Stopped, it accepts nothing while its connections are listed.
            send(worker, Signal::STOP);
            until("the worker to stop", || !is_running(worker));
            self.ledger.record_kill(worker, &self.ledger.connections());
        }
        send(worker, signal);
    }

    fn abort_one(&self) {
        // No other client connects until the worker is dead. Once this one is answered, the kernel's queue is empty.
        let (load, mut connections) = (self.load(), self.ledger.connections());
        let mut client = connections.open(self.server.address());
        let Some(worker) = load.ask_worker(&mut client) else { return };
        self.ledger.record_kill(worker, &connections);
        load.ask(&mut client, "/abort", Some(worker));
        until("the worker to die", || !alive(worker));
    }

    fn deadlock(&self, requests: usize) {
        thread::scope(|scope| {
            for _ in 0..requests {
                let load = self.load();
                scope.spawn(move || load.ask(&mut load.connect(), "/deadlock", None));
            }
        });
    }
}
