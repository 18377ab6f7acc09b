//! The supervisor's decisions: which workers to start, relieve and kill, and when. No I/O, and the time
//! is an argument.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{Reason, Settings, Signal};

/// A worker that leaves younger than this makes its slot's next replacement wait.
const YOUNG: Duration = Duration::from_secs(60);
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The longest wait while nobody serves in the slot.
const LONGEST_VACANCY: Duration = Duration::from_secs(1);
/// After this many replacements in a row whose successors reached `term_on_timeout` while young, the
/// cause is outside the worker, and each further one would only add to the load on it.
const FUTILE: u32 = 3;
const FIRST_HOLD: Duration = Duration::from_secs(60);
const LONGEST_HOLD: Duration = Duration::from_secs(600);
/// While a slot has this many workers on their way out, one that still serves is not replaced.
const MOST_LEAVING: usize = 4;
/// An empty slot is filled however many are on their way out. Past this many, the oldest is killed for it.
const MOST_IN_SLOT: usize = 12;
/// If no worker has ever booted, a slot's failures end the server at this many.
const BOOT_TRIES: u32 = 3;
/// A worker is killed this long after the sum of its own bounds.
const LEEWAY: Duration = Duration::from_secs(1);
const MOST_SLOTS: usize = 1024;

pub(super) type Id = u64;
/// Which program a worker runs: 0 for the supervisor's own, and one more for each HUP.
pub(super) type Image = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Ready(Id),
    /// Its watchdog is alive.
    Heard(Id),
    Retiring(Id, Reason),
    /// It has stopped accepting by itself.
    Draining(Id),
    /// It gets worse by serving on.
    Urgent(Id),
    /// It has crashed, and the kernel is writing its core dump.
    Dumping(Id),
    Exited(Id),
    Reload(Image),
    AddWorker,
    RemoveWorker,
    /// No more workers; those left at this time are killed.
    Stop(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Start {
        id: Id,
        index: usize,
        image: Image,
    },
    Relieve(Id, Reason),
    Kill(Id, Offence),
    /// The program on disk does not boot, so the workers stay on the one before.
    AbandonReload,
    /// The worker serves on for this long, because replacing its predecessors has not helped.
    Hold(Id, Duration),
    GiveUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Offence {
    SlowBoot,
    Frozen,
    Overstayed,
    Crowding,
}

impl Offence {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::SlowBoot => "it was not ready within boot_timeout",
            Self::Frozen => "it was silent for stuck_timeout",
            Self::Overstayed => "it outstayed its bounds",
            Self::Crowding => "too many workers were on their way out",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Booting,
    Serving { retiring: bool },
    Leaving,
    Dumping,
    Killed,
}

#[derive(Clone, Copy, Debug)]
struct Member {
    index: usize,
    image: Image,
    stage: Stage,
    started: Instant,
    /// When it entered its stage, and when it was last heard; both moved past any pause.
    since: Instant,
    heard: Instant,
    /// Until when it is not replaced, though it has retired.
    held_until: Option<Instant>,
    /// Whether it retired for its memory.
    oversized: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// Replacements in a row of workers that were young.
    streak: u32,
    /// Workers in a row that reached `term_on_timeout`, all but the first of them young.
    thresholds: u32,
    /// Since when, and how long, the next start waits.
    wait: Option<(Instant, Duration)>,
}

#[derive(Debug)]
pub(super) struct Policy {
    settings: Settings,
    random: fastrand::Rng,
    members: BTreeMap<Id, Member>,
    slots: Vec<Slot>,
    next_id: Id,
    wanted: Image,
    /// The latest image of which a worker has booted.
    proven: Option<Image>,
    kill_all_at: Option<Instant>,
    last_step: Option<Instant>,
    actions: Vec<Action>,
}

impl Policy {
    pub(super) fn new(settings: Settings, seed: u64) -> Self {
        Self {
            slots: vec![Slot::default(); settings.workers.min(MOST_SLOTS)],
            settings,
            random: fastrand::Rng::with_seed(seed),
            members: BTreeMap::new(),
            next_id: 0,
            wanted: 0,
            proven: None,
            kill_all_at: None,
            last_step: None,
            actions: Vec::new(),
        }
    }

    pub(super) fn is_serving(&self, id: Id) -> bool {
        self.members.get(&id).is_some_and(|member| matches!(member.stage, Stage::Serving { .. }))
    }

    /// Whether every worker that serves runs `image`.
    pub(super) fn serves_only(&self, image: Image) -> bool {
        self.members.iter().all(|(id, member)| member.image == image || !self.is_serving(*id))
    }

    pub(super) fn is_done(&self) -> bool {
        self.kill_all_at.is_some() && self.members.is_empty()
    }

    /// Whether a worker may still be started from `image`.
    pub(super) fn needs(&self, image: Image) -> bool {
        let booting = |member: &Member| member.stage == Stage::Booting && member.image == image;
        image == self.wanted || Some(image) == self.proven || self.members.values().any(booting)
    }

    pub(super) fn on(&mut self, event: Event, now: Instant) {
        match event {
            Event::Ready(id) => self.on_ready(id, now),
            Event::Heard(id) => self.update(id, |member| member.heard = now),
            Event::Retiring(id, reason) => self.on_retiring(id, Some(reason), now),
            Event::Urgent(id) => self.update(id, |member| member.held_until = None),
            Event::Dumping(id)
                if self.members.get(&id).is_some_and(|member| member.stage != Stage::Killed) =>
            {
                self.lose(id, now);
                self.set_stage(id, Stage::Dumping, now);
            }
            Event::Draining(id) if self.is_serving(id) => self.set_stage(id, Stage::Leaving, now),
            Event::Draining(_) | Event::Dumping(_) => {}
            Event::Exited(id) => {
                self.lose(id, now);
                self.members.remove(&id);
            }
            Event::Reload(image) => {
                self.wanted = image;
                for slot in &mut self.slots {
                    slot.wait = None;
                    slot.thresholds = 0;
                }
                for member in self.members.values_mut() {
                    member.held_until = None;
                }
            }
            Event::AddWorker if self.slots.len() < MOST_SLOTS => self.slots.push(Slot::default()),
            Event::RemoveWorker if self.slots.len() > 1 => {
                self.slots.pop();
                self.relieve(self.slots.len(), None, Reason::Signal(Signal::Ttou), now);
            }
            Event::AddWorker | Event::RemoveWorker => {}
            Event::Stop(kill_at) => self.kill_all_at = self.kill_all_at.or(Some(kill_at)),
        }
    }

    fn update(&mut self, id: Id, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.members.get_mut(&id) {
            change(member);
        }
    }

    fn set_stage(&mut self, id: Id, stage: Stage, now: Instant) {
        self.update(id, |member| {
            member.stage = stage;
            member.since = now;
        });
    }

    fn on_ready(&mut self, id: Id, now: Instant) {
        let Some(member) = self.members.get_mut(&id).filter(|member| member.stage == Stage::Booting) else {
            return;
        };
        member.stage = Stage::Serving { retiring: false };
        member.heard = now;
        let index = member.index;
        self.proven = self.proven.max(Some(member.image));
        self.wanted = self.wanted.max(member.image);
        if self.kill_all_at.is_none() {
            self.relieve(index, Some(id), Reason::Signal(Signal::Hup), now);
        }
    }

    /// Sends off everyone in a slot but the `successor`. One that has a reason of its own keeps that.
    fn relieve(&mut self, index: usize, successor: Option<Id>, reason: Reason, now: Instant) {
        for (&id, member) in
            self.members.iter_mut().filter(|(id, member)| member.index == index && Some(**id) != successor)
        {
            if matches!(member.stage, Stage::Booting | Stage::Serving { .. }) {
                *member = Member { stage: Stage::Leaving, since: now, heard: now, ..*member };
                self.actions.push(Action::Relieve(id, reason));
            }
        }
    }

    /// A worker that is lost has no `reason`.
    fn on_retiring(&mut self, id: Id, reason: Option<Reason>, now: Instant) {
        let Some(member) =
            self.members.get_mut(&id).filter(|it| it.stage == Stage::Serving { retiring: false })
        else {
            return;
        };
        member.stage = Stage::Serving { retiring: true };
        let (index, young) = (member.index, now.saturating_duration_since(member.started) < YOUNG);
        member.oversized = reason == Some(Reason::Memory);
        if let Some(slot) = self.slots.get_mut(index) {
            slot.thresholds = if young { slot.thresholds } else { 0 };
            if reason == Some(Reason::Threshold) {
                if let Some(doublings) = slot.thresholds.checked_sub(FUTILE) {
                    let hold = (FIRST_HOLD * (1 << doublings.min(10))).min(LONGEST_HOLD);
                    member.held_until = Some(now + hold);
                    self.actions.push(Action::Hold(id, hold));
                }
                slot.thresholds = slot.thresholds.saturating_add(1);
            }
        }
        if reason != Some(Reason::RequestLimit) {
            self.back_off(index, young, now);
        }
    }

    /// A worker is gone or about to be, without having been relieved.
    fn lose(&mut self, id: Id, now: Instant) {
        self.on_retiring(id, None, now);
        let Some(&Member { index, image, stage: Stage::Booting, .. }) = self.members.get(&id) else { return };
        if self.kill_all_at.is_some() {
            return;
        }
        if let Some(proven) = self.proven.filter(|proven| image == self.wanted && image > *proven) {
            self.wanted = proven;
            return self.actions.push(Action::AbandonReload);
        }
        self.back_off(index, true, now);
        if self.proven.is_none() && self.slots.get(index).is_some_and(|slot| slot.streak >= BOOT_TRIES) {
            self.actions.push(Action::GiveUp);
        }
    }

    fn back_off(&mut self, index: usize, young: bool, now: Instant) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        let streak = if young { slot.streak } else { 0 };
        let wait =
            streak.checked_sub(1).map_or(Duration::ZERO, |doublings| FIRST_WAIT * (1 << doublings.min(10)));
        let wait = wait.min(LONGEST_WAIT).mul_f64(0.9 + self.random.f64() / 5.0).min(LONGEST_WAIT);
        *slot = Slot { streak: streak.saturating_add(1), wait: Some((now, wait)), ..*slot };
    }

    /// The longest time between two steps.
    pub(super) fn tick(&self) -> Duration {
        let tick = self.settings.stuck_timeout.map_or(YOUNG, |stuck| stuck / 5);
        tick.clamp(Duration::from_millis(10), Duration::from_secs(1))
    }

    /// What to do now, and when to ask again at the latest.
    pub(super) fn step(&mut self, now: Instant) -> (Vec<Action>, Instant) {
        let tick = self.tick();
        let gap =
            self.last_step.replace(now).map_or(Duration::ZERO, |last| now.saturating_duration_since(last));
        if gap > 2 * tick {
            // This process did not run, so the workers may not have either.
            for member in self.members.values_mut() {
                member.since = (member.since + gap).min(now);
                member.heard = now;
            }
        }
        let mut next = now + tick;
        for (id, member) in self.members.clone() {
            match self.limit(&member) {
                Some((at, offence)) if at <= now => {
                    self.lose(id, now);
                    self.set_stage(id, Stage::Killed, now);
                    self.actions.push(Action::Kill(id, offence));
                }
                Some((at, _)) => next = next.min(at),
                None => {}
            }
        }
        for index in (0..self.slots.len()).filter(|_| self.kill_all_at.is_none()).collect::<Vec<_>>() {
            match self.start_at(index, now) {
                Some(at) if at <= now => self.start(index, now),
                Some(at) => next = next.min(at),
                None => {}
            }
        }
        (std::mem::take(&mut self.actions), next)
    }

    /// When the worker is to be killed if nothing changes, and for what.
    fn limit(&self, member: &Member) -> Option<(Instant, Offence)> {
        let settings = &self.settings;
        let frozen = settings.stuck_timeout.map(|stuck| (member.heard + stuck, Offence::Frozen));
        let own_bounds = settings.drain_timeout + settings.hook_timeout + settings.flush_timeout + LEEWAY;
        let limits = match member.stage {
            Stage::Killed => return None,
            Stage::Dumping => [None, None],
            Stage::Booting => {
                [settings.boot_timeout.map(|boot| (member.since + boot, Offence::SlowBoot)), None]
            }
            Stage::Serving { .. } => [frozen, None],
            Stage::Leaving => [frozen, Some((member.since + own_bounds, Offence::Overstayed))],
        };
        limits
            .into_iter()
            .flatten()
            .chain(self.kill_all_at.map(|at| (at, Offence::Overstayed)))
            .min_by_key(|(at, _)| *at)
    }

    /// When the slot's next worker is to start, if it needs one.
    fn start_at(&self, index: usize, now: Instant) -> Option<Instant> {
        let in_slot = || self.members.values().filter(|member| member.index == index);
        if in_slot().any(|member| member.stage == Stage::Booting) {
            return None;
        }
        let (since, wait) = self.slots[index].wait.unwrap_or((now, Duration::ZERO));
        let Some(serving) = in_slot().find(|member| matches!(member.stage, Stage::Serving { .. })) else {
            return Some(since + wait.min(LONGEST_VACANCY));
        };
        // A reload takes the slots in turn, and so do workers that have grown: the container has room
        // for one successor.
        let others_boot = self.members.values().any(|member| member.stage == Stage::Booting);
        let retiring = serving.stage == Stage::Serving { retiring: true };
        let wanted =
            (retiring && !serving.oversized) || ((retiring || serving.image != self.wanted) && !others_boot);
        let at = (since + wait).max(serving.held_until.unwrap_or(since));
        (wanted && in_slot().count() <= MOST_LEAVING).then_some(at)
    }

    fn start(&mut self, index: usize, now: Instant) {
        let living = || self.members.iter().filter(|(_, it)| it.index == index && it.stage != Stage::Killed);
        if let Some((&oldest, _)) = living().next().filter(|_| living().count() >= MOST_IN_SLOT) {
            self.set_stage(oldest, Stage::Killed, now);
            self.actions.push(Action::Kill(oldest, Offence::Crowding));
        }
        let (id, image) = (self.next_id, self.wanted);
        self.next_id += 1;
        self.slots[index].wait = None;
        self.members.insert(
            id,
            Member {
                index,
                image,
                stage: Stage::Booting,
                started: now,
                since: now,
                heard: now,
                held_until: None,
                oversized: false,
            },
        );
        self.actions.push(Action::Start { id, index, image });
    }
}

#[cfg(test)]
mod tests;
