//! From a request's samples to each line's share of its time.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    sync::{Arc, Condvar},
    time::{Duration, Instant},
};

use super::{
    Position, Symbols, capture,
    select::{self, Branch},
    waiting::Children,
};
use crate::{
    note::{Frame, Note, Wait, WaitingOn},
    util::{
        clock::Nanos,
        sync::{self, Mutex},
    },
};

/// How long after they were asked the children of the last sample are waited for.
const CHILDREN_WAIT: Duration = Duration::from_millis(50);

/// How long a position's frames serve further notes.
const REUSED_FOR: Duration = Duration::from_secs(1);

/// One look at a request or a task.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    /// The time since the sample before, all of which is put down to this position.
    pub(crate) time: Nanos,
    /// How often it was woken in that time.
    pub(crate) wakes: u32,
    pub(crate) position: Arc<Position>,
    pub(crate) children: Option<Arc<ChildSamples>>,
}

/// The samples that a request's descendants give when it is sampled, each from its own thread.
#[derive(Debug)]
pub(crate) struct ChildSamples {
    root: usize,
    asked: usize,
    asked_at: Instant,
    answers: Mutex<Vec<ChildSample>>,
    answered: Condvar,
}

#[derive(Clone, Debug)]
pub(crate) struct ChildSample {
    pub(crate) id: usize,
    pub(crate) parent: usize,
    pub(crate) started: Nanos,
    /// It has a task or a thread of its own.
    pub(crate) spawned: bool,
    pub(crate) sample: Sample,
}

impl ChildSamples {
    pub(crate) fn new(root: usize, asked: usize) -> Self {
        Self { root, asked, asked_at: Instant::now(), answers: Mutex::default(), answered: Condvar::new() }
    }

    pub(crate) fn add(&self, answer: ChildSample) {
        self.answers.lock().push(answer);
        self.answered.notify_all();
    }

    /// The youngest first, because a task is most often awaited right after it is started.
    fn answers(&self) -> Vec<ChildSample> {
        let (deadline, mut answers) = (self.asked_at + CHILDREN_WAIT, self.answers.lock());
        while answers.len() < self.asked && Instant::now() < deadline {
            answers = sync::wait(&self.answered, answers, Some(deadline));
        }
        let mut answers = answers.clone();
        answers.sort_by_key(|answer| std::cmp::Reverse(answer.started));
        answers
    }
}

/// The branches of many positions, each symbolized once.
#[derive(Default)]
pub(super) struct Described(HashMap<Arc<Position>, Arc<[Branch]>>);

thread_local! {
    /// What the notes of the last moment have needed, and since when. A crowd hangs in the same few places.
    static RECENT: RefCell<Option<(Instant, Described)>> = const { RefCell::new(None) };
}

impl Described {
    pub(super) fn of<'a>(
        positions: impl Iterator<Item = &'a Arc<Position>>,
        symbols: &mut Symbols,
        pressed: impl Fn() -> bool,
    ) -> Self {
        let wanted: HashSet<_> = positions.collect();
        RECENT.with_borrow_mut(|recent| {
            recent.take_if(|(since, _)| since.elapsed() > REUSED_FOR);
            let (_, Self(known)) = recent.get_or_insert_with(|| (Instant::now(), Self::default()));
            let new: Vec<_> = wanted.iter().filter(|position| !known.contains_key(**position)).collect();
            let stacks = new.iter().flat_map(|position| position.stacks().to_vec()).collect();
            let mut frames = symbols.frames(stacks, pressed).into_iter();
            for position in new {
                let branches = select::branches(position, frames.by_ref().take(position.stacks().len()));
                known.insert(Arc::clone(position), branches.into());
            }
            Self(wanted.iter().map(|position| (Arc::clone(position), known[*position].clone())).collect())
        })
    }

    pub(super) fn branches(&self, position: &Position) -> &[Branch] {
        self.0.get(position).map_or(&[], |branches| branches)
    }
}

/// Where one sample found the request, or one of its children.
struct Found {
    frames: Vec<Frame>,
    on: WaitingOn,
    follow_with: Option<&'static str>,
    in_child: bool,
    /// `None` if it has several branches, which leaves open which of them woke it.
    wakes: Option<u32>,
}

/// The branches of the entry `id`, continued into the children that it waits for.
fn expand(
    id: usize,
    sample: &Sample,
    children: &[ChildSample],
    followed: bool,
    described: &Described,
) -> Vec<Found> {
    let (branches, mut found) = (described.branches(&sample.position), Vec::new());
    for branch in branches {
        let before = found.len();
        if let Some(kind) = branch.children {
            let own =
                |child: &&ChildSample| child.parent == id && (kind == Children::Spawned || !child.spawned);
            for child in children.iter().filter(own) {
                // Its own are younger, which also rules out a loop through an id that was used again.
                let younger = &children[..children.iter().position(|it| it.id == child.id).unwrap_or(0)];
                let has_own = younger.iter().any(|it| it.parent == child.id);
                for mut inner in expand(child.id, &child.sample, younger, has_own, described) {
                    if !inner.frames.iter().any(|frame| frame.application) {
                        // A child that is a library's future, with no line of its own.
                        inner.frames.drain(..inner.frames.len().saturating_sub(1));
                    }
                    inner.frames.extend(branch.frames.iter().filter(|frame| frame.application).cloned());
                    found.push(Found { in_child: true, ..inner });
                }
            }
        }
        if found.len() == before {
            found.push(Found {
                frames: branch.frames.clone(),
                on: branch.on,
                follow_with: branch.children.filter(|_| !followed).map(Children::follow_with),
                in_child: false,
                wakes: (branches.len() == 1).then_some(sample.wakes),
            });
        }
    }
    found
}

/// A place's figures while the samples are being added up.
struct Share {
    wait: Wait,
    /// The part of its time in which it was woken, and how often it was.
    moving: Duration,
    wakes: u32,
}

/// Fills in the note's waits and its last stacks. `samples` are in the order of their taking, and the last
/// was taken for the note unless the note says why it has no stack.
pub(crate) fn write_waits(
    note: &mut Note,
    samples: &[Sample],
    symbols: &mut Symbols,
    pressed: impl Fn() -> bool,
) {
    let children: Vec<_> = samples
        .iter()
        .map(|sample| sample.children.as_ref().map(|it| it.answers()).unwrap_or_default())
        .collect();
    let positions = samples.iter().chain(children.iter().flatten().map(|child| &child.sample));
    let described = Described::of(positions.map(|sample| &sample.position), symbols, pressed);

    let mut shares: Vec<Share> = Vec::new();
    for (number, (sample, children)) in (1..).zip(samples.iter().zip(&children)) {
        let root = sample.children.as_ref().map(|it| it.root);
        let found = expand(root.unwrap_or(0), sample, children, root.is_some(), &described);
        let last = number == samples.len() && note.no_stack.is_none();
        if last && found.is_empty() {
            note.no_stack = Some(capture::why_empty(&sample.position));
        }
        add_sample(&mut shares, found, Duration::from_nanos(sample.time), last);
    }

    note.stacks =
        shares.iter().filter(|share| share.wait.last).map(|share| share.wait.frames.clone()).collect();
    // Stable, so that branches with equal shares stay in the order of the source.
    shares.sort_by_key(|share| std::cmp::Reverse(share.wait.time));
    note.waits = shares
        .into_iter()
        .map(|Share { wait, moving, wakes }| Wait {
            short_waits: (moving > wait.time / 2 && wakes >= 5).then_some(wakes),
            ..wait
        })
        .collect();
}

fn add_sample(shares: &mut Vec<Share>, found: Vec<Found>, time: Duration, last: bool) {
    let mut counts: HashMap<usize, usize> = HashMap::new();
    for Found { frames, on, follow_with, in_child, wakes } in found {
        let same = |share: &Share| share.wait.on == on && select::same_place(&share.wait.frames, &frames);
        let index = shares.iter().position(same).unwrap_or_else(|| {
            let wait =
                Wait { time: Duration::ZERO, short_waits: None, on, frames, children: 0, last, follow_with };
            shares.push(Share { wait, moving: Duration::ZERO, wakes: 0 });
            shares.len() - 1
        });
        let (share, count) = (&mut shares[index], counts.entry(index).or_insert(0));
        *count += 1;
        share.wait.last = last;
        share.wait.children = share.wait.children.max(if in_child { *count } else { 0 });
        if *count == 1 {
            share.wait.time += time;
            if let Some(wakes @ 1..) = wakes {
                share.moving += time;
                share.wakes = share.wakes.saturating_add(wakes);
            }
        }
    }
}
