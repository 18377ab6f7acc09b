use proptest::prelude::*;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const HUP: Reason = Reason::Signal(Signal::Hup);

/// A policy and a clock.
struct Harness {
    policy: Policy,
    now: Instant,
    /// Workers whose watchdog is not heard.
    silent: Vec<Id>,
}

impl Harness {
    fn new(settings: Settings) -> Self {
        Self { policy: Policy::new(settings, 1), now: Instant::now(), silent: Vec::new() }
    }

    /// With workers `0..workers` ready.
    fn serving(workers: usize) -> Self {
        let mut harness = Self::new(Settings::new().workers(workers));
        assert_eq!(harness.step().len(), workers);
        for id in 0..workers as Id {
            assert_eq!(harness.on(Event::Ready(id)), []);
        }
        harness
    }

    fn step(&mut self) -> Vec<Action> {
        self.policy.step(self.now).0
    }

    fn on(&mut self, event: Event) -> Vec<Action> {
        self.policy.on(event, self.now);
        self.step()
    }

    /// Steps as often as the policy asks to, until it acts or `most` has passed. Also gives the time taken.
    fn run(&mut self, most: Duration) -> (Vec<Action>, Duration) {
        let since = self.now;
        loop {
            let heard: Vec<_> =
                self.policy.members.keys().filter(|id| !self.silent.contains(id)).copied().collect();
            for id in heard {
                self.policy.on(Event::Heard(id), self.now);
            }
            let (actions, next) = self.policy.step(self.now);
            if !actions.is_empty() || self.now == since + most {
                return (actions, self.now - since);
            }
            assert!(next > self.now, "the shell would spin");
            self.now = next.min(since + most);
        }
    }

    /// Replaces the only worker after `event`, and returns how long its successor's start waited.
    fn replace(&mut self, event: impl Fn(Id) -> Event) -> Duration {
        let old = self.policy.next_id - 1;
        self.policy.on(event(old), self.now);
        self.policy.actions.retain(|action| !matches!(action, Action::Hold(..)));
        let (actions, waited) = self.run(2 * LONGEST_HOLD);
        assert!(matches!(actions[..], [Action::Start { .. }]), "{actions:?}");
        self.on(Event::Ready(old + 1));
        self.on(Event::Exited(old));
        waited
    }
}

fn start(id: Id, index: usize, image: Image) -> Action {
    Action::Start { id, index, image }
}

fn threshold(id: Id) -> Event {
    Event::Retiring(id, Reason::Threshold)
}

fn stuck(id: Id) -> Event {
    Event::Retiring(id, Reason::Stuck)
}

#[track_caller]
fn assert_about(waits: &[Duration], seconds: &[f64]) {
    let near =
        |(wait, seconds): (&Duration, &f64)| (0.9 * seconds..=1.1 * seconds).contains(&wait.as_secs_f64());
    assert!(waits.len() == seconds.len() && waits.iter().zip(seconds).all(near), "{waits:?}");
}

#[test]
fn worker_is_relieved_only_when_its_successor_is_ready() {
    let mut harness = Harness::serving(1);
    assert_eq!(harness.on(threshold(0)), [start(1, 0, 0)]);
    assert_eq!(harness.run(59 * SECOND).0, []);
    assert_eq!(harness.on(Event::Ready(1)), [Action::Relieve(0, HUP)]);
}

#[test]
fn storm_slows_replacements_up_to_30_s_and_a_calm_minute_ends_that() {
    let mut harness = Harness::serving(1);
    let waits = [(); 11].map(|()| harness.replace(stuck));
    assert_about(&waits, &[0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0, 30.0]);
    assert!(waits.iter().all(|wait| *wait <= 30 * SECOND) && waits[1] != FIRST_WAIT);

    harness.run(YOUNG);
    assert_about(&[(); 2].map(|()| harness.replace(threshold)), &[0.0, 0.25]);
}

#[test]
fn after_three_replacements_that_did_not_help_the_next_waits_a_minute_doubling_to_ten() {
    let mut harness = Harness::serving(1);
    let waits = [(); 9].map(|()| harness.replace(threshold));
    assert_about(&waits, &[0.0, 0.25, 0.5, 60.0, 120.0, 240.0, 480.0, 600.0, 600.0]);

    harness.run(YOUNG);
    assert_eq!(harness.replace(threshold), Duration::ZERO);
}

#[test]
fn worker_that_is_held_is_replaced_once_it_has_a_blocked_thread() {
    let mut harness = Harness::serving(1);
    for _ in 0..3 {
        harness.replace(threshold);
    }
    assert_eq!(harness.on(threshold(3)), [Action::Hold(3, FIRST_HOLD)]);
    assert_eq!(harness.run(10 * SECOND).0, []);
    assert_eq!(harness.on(Event::Urgent(3)), [start(4, 0, 0)]);
}

#[test]
fn workers_that_have_grown_are_replaced_one_at_a_time() {
    let mut harness = Harness::serving(2);
    assert_eq!(harness.on(Event::Retiring(0, Reason::Memory)), [start(2, 0, 0)]);
    assert_eq!(harness.on(Event::Retiring(1, Reason::Memory)), []);
    assert_eq!(harness.on(Event::Ready(2)), [Action::Relieve(0, HUP), start(3, 1, 0)]);
}

#[test]
fn core_dump_goes_on_beside_the_successor_until_the_server_stops() {
    let mut harness = Harness::serving(1);
    harness.silent.push(0);
    assert_eq!(harness.on(Event::Dumping(0)), [start(1, 0, 0)]);
    assert_eq!(harness.on(Event::Ready(1)), []);
    assert_eq!(harness.run(9 * YOUNG).0, []);
    assert!(harness.on(Event::Stop(harness.now)).contains(&Action::Kill(0, Offence::Overstayed)));
}

#[test]
fn with_nobody_serving_the_wait_stops_at_a_second() {
    let mut harness = Harness::serving(1);
    assert_about(&[(); 7].map(|()| harness.replace(Event::Exited)), &[0.0, 0.25, 0.5, 1.0, 1.0, 1.0, 1.0]);

    let last = harness.policy.next_id - 1;
    assert_eq!(harness.on(threshold(last)), []);
    assert_eq!(harness.replace(Event::Draining), SECOND);
}

#[test]
fn hup_and_max_requests_never_wait() {
    let mut harness = Harness::serving(1);
    for _ in 0..8 {
        harness.replace(threshold);
    }
    assert_eq!(harness.replace(|id| Event::Retiring(id, Reason::RequestLimit)), Duration::ZERO);
    assert_eq!(harness.on(threshold(9)), [Action::Hold(9, LONGEST_HOLD)]);
    assert_eq!(harness.replace(|_| Event::Reload(1)), Duration::ZERO);
}

#[test]
fn server_gives_up_only_if_no_worker_has_ever_booted() {
    let mut harness = Harness::new(Settings::new());
    for id in 0..3 {
        assert_eq!(harness.run(YOUNG).0, [start(id, 0, 0)]);
        harness.policy.on(Event::Exited(id), harness.now);
    }
    assert_eq!(harness.step(), [Action::GiveUp]);

    let mut harness = Harness::serving(1);
    for id in 0..20 {
        harness.policy.on(Event::Exited(id), harness.now);
        assert_eq!(harness.run(YOUNG).0, [start(id + 1, 0, 0)]);
    }
}

#[test]
fn reload_takes_the_slots_in_turn() {
    let mut harness = Harness::serving(2);
    assert_eq!(harness.on(Event::Reload(1)), [start(2, 0, 1)]);
    assert!(harness.policy.needs(0));
    assert_eq!(harness.on(Event::Ready(2)), [Action::Relieve(0, HUP), start(3, 1, 1)]);
    assert_eq!(harness.on(Event::Ready(3)), [Action::Relieve(1, HUP)]);
    assert!(!harness.policy.needs(0));
}

#[test]
fn reload_that_does_not_boot_is_abandoned_and_its_program_let_go() {
    let mut harness = Harness::serving(2);
    harness.on(Event::Reload(1));
    assert_eq!(harness.on(Event::Exited(2)), [Action::AbandonReload]);
    assert!(!harness.policy.needs(1));
    assert_eq!(harness.on(Event::Exited(1)), [start(3, 1, 0)]);
}

#[test]
fn each_offence_is_killed_at_its_bound() {
    let mut harness = Harness::serving(1);
    harness.on(threshold(0));
    assert_eq!(harness.run(9 * YOUNG), (vec![Action::Kill(1, Offence::SlowBoot)], 60 * SECOND));
    assert_eq!(harness.run(YOUNG).0, [start(2, 0, 0)]);
    harness.on(Event::Ready(2));
    assert_eq!(harness.run(9 * YOUNG), (vec![Action::Kill(0, Offence::Overstayed)], 71 * SECOND));
    harness.silent.push(2);
    assert_eq!(harness.run(YOUNG), (vec![Action::Kill(2, Offence::Frozen), start(3, 0, 0)], 5 * SECOND));
    harness.on(Event::Stop(harness.now + 2 * SECOND));
    assert_eq!(harness.run(YOUNG), (vec![Action::Kill(3, Offence::Overstayed)], 2 * SECOND));
}

#[test]
fn pause_of_the_supervisor_excuses_silence_a_boot_and_a_drain_once() {
    let mut harness = Harness::serving(2);
    for event in [threshold(0), Event::Ready(2), threshold(1)] {
        harness.on(event);
    }
    harness.now += 3600 * SECOND;
    assert_eq!(harness.step(), []);

    harness.silent.push(2);
    let (actions, after) = harness.run(YOUNG);
    assert_eq!((actions[0], after), (Action::Kill(2, Offence::Frozen), 5 * SECOND));
}

#[test]
fn workers_that_are_slow_to_leave_hold_back_further_replacements() {
    let (mut harness, most) = (Harness::serving(1), MOST_LEAVING as Id);
    let worn = |id| Event::Retiring(id, Reason::RequestLimit);
    for id in 0..most {
        assert_eq!(harness.on(worn(id)), [start(id + 1, 0, 0)]);
        harness.on(Event::Ready(id + 1));
    }
    assert_eq!(harness.on(worn(most)), []);
    assert_eq!(harness.on(Event::Exited(0)), [start(most + 1, 0, 0)]);
}

#[test]
fn workers_that_stop_accepting_and_never_leave_do_not_pile_up() {
    let mut harness = Harness::serving(1);
    for _ in 0..100 {
        let last = harness.policy.next_id - 1;
        let mut actions = [Event::Ready(last), Event::Draining(last)].map(|event| harness.on(event)).concat();
        while !actions.iter().any(|action| matches!(action, Action::Start { .. })) {
            let (more, waited) = harness.run(YOUNG);
            assert!(waited <= SECOND, "the slot stayed empty");
            actions.extend(more);
        }
        for action in actions {
            if let Action::Kill(id, _) = action {
                harness.on(Event::Exited(id));
            }
        }
        assert!(harness.policy.members.len() <= MOST_IN_SLOT);
    }
}

/// What the shell would know of a process, from the actions and events alone.
#[derive(Clone, Copy, Debug, Default)]
struct Process {
    index: usize,
    ready: bool,
    /// Relieved, draining or killed.
    leaving: bool,
    killed: bool,
}

#[derive(Default)]
struct World {
    processes: BTreeMap<Id, Process>,
    stopped: bool,
}

impl World {
    fn accepting(&self, index: usize) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(move |it| it.index == index && !it.leaving)
    }

    fn apply(&mut self, actions: Vec<Action>, harness: &mut Harness) {
        for action in actions {
            match action {
                Action::Start { id, index, image } => {
                    assert!(!self.stopped && harness.policy.needs(image));
                    assert!(self.accepting(index).all(|it| it.ready), "two boots in one slot");
                    assert!(self.processes.insert(id, Process { index, ..Process::default() }).is_none());
                }
                Action::Relieve(id, reason) => {
                    let process = self.processes.get_mut(&id).unwrap();
                    assert!(!std::mem::replace(&mut process.leaving, true));
                    let index = process.index;
                    let succeeded = self.accepting(index).any(|it| it.ready);
                    assert!(succeeded || reason == Reason::Signal(Signal::Ttou), "relieved by nobody");
                }
                Action::Kill(id, _) => {
                    let process = self.processes.get_mut(&id).unwrap();
                    assert!(!process.killed);
                    process.leaving = true;
                    process.killed = true;
                }
                Action::GiveUp => self.tell(Event::Stop(harness.now), harness),
                Action::AbandonReload | Action::Hold(..) => {}
            }
        }
        for index in 0..harness.policy.slots.len() {
            assert!(
                self.processes.values().filter(|it| it.index == index && !it.killed).count() <= MOST_IN_SLOT
            );
            assert!(self.accepting(index).filter(|it| it.ready).count() <= 1);
        }
    }

    fn tell(&mut self, event: Event, harness: &mut Harness) {
        match event {
            Event::Ready(id) if let Some(process) = self.processes.get_mut(&id) => process.ready = true,
            Event::Draining(id) if let Some(process) = self.processes.get_mut(&id) => {
                process.leaving |= process.ready
            }
            Event::Exited(id) => drop(self.processes.remove(&id)),
            Event::Stop(_) => self.stopped = true,
            _ => {}
        }
        let actions = harness.on(event);
        self.apply(actions, harness);
    }

    /// Lets time pass, with every worker doing what it should.
    fn behave(&mut self, seconds: usize, harness: &mut Harness) {
        harness.silent.clear();
        for _ in 0..seconds {
            for (id, process) in self.processes.clone() {
                self.tell(if process.leaving { Event::Exited(id) } else { Event::Ready(id) }, harness);
            }
            let actions = harness.run(SECOND).0;
            self.apply(actions, harness);
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn in_any_order_of_events_processes_are_bounded_nobody_is_relieved_early_and_all_slots_recover(
        workers in 1..4usize,
        steps in prop::collection::vec((0..20u8, 0..8usize, 0..3000u64), 0..200),
    ) {
        let (mut harness, mut world, mut image) = (Harness::new(Settings::new().workers(workers)), World::default(), 0);
        for (kind, pick, millis) in steps {
            // Sometimes one that is not there.
            let id = world.processes.keys().rev().nth(pick).copied().unwrap_or(Id::MAX);
            let event = match kind {
                0..6 => Event::Ready(id),
                6..8 => threshold(id),
                8 => Event::Retiring(id, Reason::RequestLimit),
                9..11 => Event::Draining(id),
                11 => Event::Exited(id),
                12 => {
                    image += 1;
                    Event::Reload(image)
                }
                13 => Event::AddWorker,
                14 => Event::RemoveWorker,
                _ => {
                    harness.silent.extend((kind == 15).then_some(id));
                    harness.now += if kind == 16 { millis as u32 * SECOND } else { Duration::ZERO };
                    let actions = harness.run(Duration::from_millis(millis)).0;
                    world.apply(actions, &mut harness);
                    continue;
                }
            };
            world.tell(event, &mut harness);
        }

        for id in world.processes.clone().into_keys() {
            world.tell(Event::Urgent(id), &mut harness);
        }
        world.behave(100, &mut harness);
        if !world.stopped {
            let policy = &harness.policy;
            let mut slots: Vec<_> = policy.members.values().map(|it| (it.index, it.stage, it.image)).collect();
            slots.sort_by_key(|slot| slot.0);
            let calm = (0..policy.slots.len()).map(|index| (index, Stage::Serving { retiring: false }, policy.wanted));
            prop_assert_eq!(slots, calm.collect::<Vec<_>>());
        }
        world.tell(Event::Stop(harness.now + SECOND), &mut harness);
        world.behave(3, &mut harness);
        prop_assert!(harness.policy.is_done() && world.processes.is_empty());
    }
}
