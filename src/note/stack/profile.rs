//! From a request's samples to each line's share of its time.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use super::{
    ChildSamples, Position, Symbols, capture,
    children::{Descendants, Found},
    described::Described,
    select,
};
use crate::{
    note::{Frame, Note, Wait, wait},
    util::clock::Nanos,
};

/// With fewer wake-ups than this, a line's time is not called many short waits.
const MANY_WAKES: u32 = 5;

/// One look at a request.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    /// The time since the sample before, all of which is put down to this position.
    pub(crate) time: Nanos,
    /// How often it was woken in that time.
    pub(crate) wakes: u32,
    pub(crate) position: Arc<Position>,
    pub(crate) children: Option<Arc<ChildSamples>>,
}

/// Fills in the note's waits and its last stacks. `samples` are in the order of their taking, and the last
/// was taken for the note unless the note says why it has no stack.
pub(crate) fn write_waits(
    note: &mut Note,
    samples: &[Sample],
    symbols: &mut Symbols,
    pressed: impl Fn() -> bool,
) {
    let descendants: Vec<_> = samples
        .iter()
        .map(|sample| sample.children.as_ref().map(|it| it.collect()).unwrap_or_default())
        .collect();
    let own = samples.iter().map(|sample| &sample.position);
    let described =
        Described::of(own.chain(descendants.iter().flat_map(Descendants::positions)), symbols, pressed);

    let mut profile = Profile::default();
    for (number, (sample, descendants)) in (1..).zip(samples.iter().zip(&descendants)) {
        let found = descendants.expand(described.branches(&sample.position), sample.wakes, &described);
        let last = number == samples.len() && note.no_stack.is_none();
        if last && found.is_empty() {
            note.no_stack = Some(capture::why_empty(&sample.position));
        }
        profile.add(found, Duration::from_nanos(sample.time), last);
    }
    note.waits = profile.into_waits();
    note.stacks = note.waits.iter().filter(|wait| wait.last).map(|wait| wait.frames.clone()).collect();
}

#[derive(Default)]
struct Profile {
    shares: Vec<Share>,
    /// The time of each line, whatever it waited on and whoever called it. It ranks the shares.
    lines: HashMap<Line, Duration>,
}

/// A place's figures while the samples are being added up.
struct Share {
    wait: Wait,
    /// The part of its time in which it was woken, and how often it was.
    moving: Duration,
    wakes: u32,
}

type Line = Option<(String, Option<String>, Option<u32>)>;

fn line_of(frames: &[Frame]) -> Line {
    wait::location(frames).map(|frame| (frame.function.clone(), frame.file.clone(), frame.line))
}

impl Profile {
    /// Adds one sample, in which each place and each line counts once.
    fn add(&mut self, found: Vec<Found>, time: Duration, last: bool) {
        let mut lines = HashMap::new();
        let mut seen = Vec::new();
        for found in found {
            lines.insert(line_of(&found.branch.frames), if found.unlikely { time / 2 } else { time });
            let index = self.share_of(&found);
            let share = &mut self.shares[index];
            if !seen.contains(&index) {
                seen.push(index);
                share.wait.time += time;
                share.wait.last = last;
                share.wait.children = 0;
                share.wait.follow_with = found.follow_with;
                share.wait.lock = found.branch.lock;
                if let Some(wakes @ 1..) = found.wakes {
                    share.moving += time;
                    share.wakes = share.wakes.saturating_add(wakes);
                }
            }
            share.wait.children += usize::from(found.in_child);
        }
        for (line, time) in lines {
            *self.lines.entry(line).or_default() += time;
        }
    }

    fn share_of(&mut self, Found { branch, .. }: &Found) -> usize {
        let same = |share: &Share| {
            share.wait.on == branch.on && select::same_place(&share.wait.frames, &branch.frames)
        };
        self.shares.iter().position(same).unwrap_or_else(|| {
            let wait = Wait {
                time: Duration::ZERO,
                short_waits: None,
                on: branch.on,
                lock: None,
                frames: branch.frames.clone(),
                children: 0,
                last: false,
                follow_with: None,
            };
            self.shares.push(Share { wait, moving: Duration::ZERO, wakes: 0 });
            self.shares.len() - 1
        })
    }

    fn into_waits(mut self) -> Vec<Wait> {
        // Stable, so that branches with equal shares stay in the order of the source.
        self.shares
            .sort_by_cached_key(|share| Reverse((self.lines[&line_of(&share.wait.frames)], share.wait.time)));
        let waits = self.shares.into_iter().map(|Share { wait, moving, wakes }| Wait {
            short_waits: (moving > wait.time / 2 && wakes >= MANY_WAKES).then_some(wakes),
            ..wait
        });
        waits.collect()
    }
}
