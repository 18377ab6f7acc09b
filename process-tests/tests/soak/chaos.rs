//! The faults.

use std::collections::{BTreeMap, HashMap};

use rustix::process::{Pid, kill_process};

use crate::{ledger::Ledger, load::Load, support::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Freeze,
    Abort,
    Deadlock,
    Retire,
    Reload,
    Outage,
    Recovery,
}

const FAULTS: [Fault; 9] = {
    use Fault::*;
    [Kill, Freeze, Abort, Deadlock, Retire, Reload, Outage, Recovery, Recovery]
};
/// Fewer than a worker has threads: one with none left cannot answer what it has accepted.
const MOST_DEADLOCKS: usize = 3;

pub struct Chaos<'a> {
    server: &'a Server,
    collector: &'a Collector,
    ledger: &'a Ledger,
    random: fastrand::Rng,
    /// Dealt like cards, so that a short run has every kind.
    deck: Vec<Fault>,
    deadlocks: HashMap<u32, usize>,
    pub struck: BTreeMap<Fault, usize>,
}

impl<'a> Chaos<'a> {
    pub fn new(server: &'a Server, collector: &'a Collector, ledger: &'a Ledger, seed: u64) -> Self {
        let (random, deck, deadlocks, struck) =
            (fastrand::Rng::with_seed(seed), Vec::new(), HashMap::new(), BTreeMap::new());
        Self { server, collector, ledger, random, deck, deadlocks, struck }
    }

    pub fn strike(&mut self) {
        if self.deck.is_empty() {
            self.deck = FAULTS.to_vec();
            self.random.shuffle(&mut self.deck);
        }
        let (fault, luck) = (self.deck.pop().unwrap(), self.random.usize(..1000));
        *self.struck.entry(fault).or_default() += 1;
        match fault {
            Fault::Kill => self.signal_one(luck, Signal::KILL),
            Fault::Freeze => self.signal_one(luck, Signal::STOP),
            Fault::Retire => self.signal_one(luck, Signal::TERM),
            Fault::Abort | Fault::Deadlock => self.request(fault),
            Fault::Reload => self.server.signal(Signal::HUP),
            Fault::Outage => {
                self.collector
                    .behave([Behaviour::Hang, Behaviour::Status(429), Behaviour::Status(503)][luck % 3]);
            }
            Fault::Recovery => self.collector.behave(Behaviour::Accept),
        }
    }

    fn signal_one(&self, luck: usize, sent: Signal) {
        let mut members = self.server.members();
        // One that is frozen while it boots would be waited for until `boot_timeout`.
        members.retain(|(.., phase)| sent == Signal::KILL || phase != "booting");
        let Some(&(_, pid, _)) = members.get(luck % members.len().max(1)) else { return };
        if sent != Signal::TERM {
            self.ledger.doom(pid);
        }
        // It may have left since it was listed.
        let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), sent);
    }

    fn request(&mut self, fault: Fault) {
        let load = Load::new(self.server.address(), self.ledger, 0);
        let Some((mut client, pid)) = load.introduce() else { return };
        if fault == Fault::Abort {
            self.ledger.doom(pid);
            load.ask(&mut client, "/abort", Some(pid));
            return;
        }
        let count = self.deadlocks.entry(pid).or_default();
        *count += 1;
        if *count <= MOST_DEADLOCKS {
            load.ask(&mut client, "/deadlock", Some(pid));
        }
    }
}
