//! Every note so far, counted by line, in bounded memory. A worker passes its history to its supervisor
//! as JSON, so fields can only be added.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{Note, RequestInfo};

/// Past this many lines, the one that has been quiet for longest is forgotten.
const MOST_LINES: usize = 200;
const MOST_ROUTES: usize = 8;
const MOST_TRACES: usize = 5;
const LONGEST_TEXT: usize = 8 << 10;
/// The most buckets that a timeline spans.
const BUCKETS: u64 = 60;
/// Stands for the routes of a line that are past [`MOST_ROUTES`].
const OTHER_ROUTES: &str = "other routes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct History {
    lines: Vec<Line>,
    /// How many notes were at lines that have been forgotten.
    forgotten: u64,
}

/// What notes are grouped by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Place {
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
    pub(crate) function: Option<String>,
    /// Only for notes that name no line.
    pub(crate) route: Option<String>,
}

/// The notes at one place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Summary {
    #[serde(flatten)]
    pub(crate) place: Place,
    pub(crate) count: u64,
    pub(crate) causes: BTreeMap<String, u64>,
    pub(crate) routes: BTreeMap<String, u64>,
    /// The newest first.
    pub(crate) trace_ids: VecDeque<String>,
    pub(crate) latest_note: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Line {
    summary: Summary,
    /// Since the Unix epoch.
    last: Duration,
    timeline: Timeline,
}

/// Counts by time, in buckets of `2^shift` seconds from the Unix epoch, which widen as time passes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Timeline {
    shift: u32,
    counts: BTreeMap<u64, u64>,
}

/// The body of `/notes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Overview {
    pub(crate) since: String,
    pub(crate) total: u64,
    pub(crate) forgotten: u64,
    /// The time that each count of a timeline stands for.
    pub(crate) bucket_seconds: u64,
    /// Most first.
    pub(crate) lines: Vec<LineOverview>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LineOverview {
    #[serde(flatten)]
    pub(crate) summary: Summary,
    pub(crate) last_seconds_ago: u64,
    /// From the server's start until now.
    pub(crate) timeline: Vec<u64>,
}

impl History {
    /// A note that was not `logged` is one of a crowd, and likely to lack its stack, so it replaces no text.
    pub(crate) fn add(&mut self, note: &Note, logged: bool, now: SystemTime) {
        let route = note.request.as_ref().map_or_else(|| "no request".to_owned(), RequestInfo::name);
        let place = match note.location() {
            Some(frame) => Place {
                file: frame.file.clone(),
                line: frame.line,
                function: Some(frame.function.clone()),
                route: None,
            },
            None => Place { route: Some(route.clone()), ..Place::default() },
        };
        let mut latest_note = String::new();
        if logged || self.position(&place).is_none() {
            latest_note = note.to_string();
            latest_note.truncate(latest_note.floor_char_boundary(LONGEST_TEXT));
        }
        let summary = Summary {
            place,
            count: 1,
            causes: [(note.cause.as_str().to_owned(), 1)].into(),
            routes: [(route, 1)].into(),
            trace_ids: note.request.iter().filter_map(RequestInfo::trace_id).collect(),
            latest_note,
        };
        let last = since_epoch(now);
        self.add_line(Line {
            summary,
            last,
            timeline: Timeline { shift: 0, counts: [(last.as_secs(), 1)].into() },
        });
    }

    #[cfg(any(test, feature = "supervisor"))]
    pub(crate) fn merge(&mut self, newer: Self) {
        self.forgotten += newer.forgotten;
        for line in newer.lines {
            self.add_line(line);
        }
    }

    fn position(&self, place: &Place) -> Option<usize> {
        self.lines.iter().position(|line| line.summary.place == *place)
    }

    /// Keeps the lines in the order of their latest notes.
    fn add_line(&mut self, mut line: Line) {
        if let Some(known) = self.position(&line.summary.place) {
            let newer = std::mem::replace(&mut line, self.lines.remove(known));
            line.summary.merge(newer.summary);
            line.timeline.merge(newer.timeline);
            line.last = line.last.max(newer.last);
        } else if self.lines.len() == MOST_LINES {
            self.forgotten += self.lines.remove(0).summary.count;
        }
        self.lines.push(line);
    }

    pub(crate) fn overview(&self, uptime: Duration, now: SystemTime) -> Overview {
        let end = since_epoch(now);
        let start = end.saturating_sub(uptime);
        let shift = shift_for(start.as_secs(), end.as_secs());
        let (first, last) = (start.as_secs() >> shift, end.as_secs() >> shift);
        let overview = |line: &Line| {
            let mut timeline = vec![0; (last - first + 1) as usize];
            for (second, count) in line.timeline.seconds() {
                // The clock may have been set since.
                timeline[((second >> shift).clamp(first, last) - first) as usize] += count;
            }
            let last_seconds_ago = end.saturating_sub(line.last).as_secs();
            LineOverview { summary: line.summary.clone(), last_seconds_ago, timeline }
        };
        let mut lines: Vec<_> = self.lines.iter().rev().map(overview).collect();
        lines.sort_by_key(|line| std::cmp::Reverse(line.summary.count));
        Overview {
            since: humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + start).to_string(),
            total: self.forgotten + lines.iter().map(|line| line.summary.count).sum::<u64>(),
            forgotten: self.forgotten,
            bucket_seconds: 1 << shift,
            lines,
        }
    }
}

impl Summary {
    fn merge(&mut self, newer: Self) {
        self.count += newer.count;
        for (cause, count) in newer.causes {
            *self.causes.entry(cause).or_default() += count;
        }
        for (route, count) in newer.routes {
            let has_room = self.routes.len() < MOST_ROUTES || self.routes.contains_key(&route);
            *self.routes.entry(if has_room { route } else { OTHER_ROUTES.to_owned() }).or_default() += count;
        }
        for id in newer.trace_ids.into_iter().rev() {
            self.trace_ids.retain(|known| *known != id);
            self.trace_ids.push_front(id);
        }
        self.trace_ids.truncate(MOST_TRACES);
        if !newer.latest_note.is_empty() {
            self.latest_note = newer.latest_note;
        }
    }
}

impl Timeline {
    /// Each bucket's first second, and its count.
    fn seconds(&self) -> impl Iterator<Item = (u64, u64)> {
        self.counts.iter().map(|(bucket, count)| (bucket << self.shift, *count))
    }

    fn merge(&mut self, other: Self) {
        let mut counts: Vec<_> = self.seconds().chain(other.seconds()).collect();
        counts.sort_unstable();
        let (Some((first, _)), Some((last, _))) = (counts.first(), counts.last()) else { return };
        self.shift = shift_for(*first, *last).max(self.shift).max(other.shift);
        self.counts.clear();
        for (second, count) in counts {
            *self.counts.entry(second >> self.shift).or_default() += count;
        }
    }
}

/// For the narrowest buckets of which [`BUCKETS`] reach from `first` to `last`.
fn shift_for(first: u64, last: u64) -> u32 {
    (0..u64::BITS).find(|shift| (last >> shift) - (first >> shift) < BUCKETS).unwrap_or_default()
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::note::{Cause, Frame};

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn note_at(line: u32) -> Note {
        let frame =
            Frame { function: "f".into(), file: Some("app.rs".into()), line: Some(line), application: true };
        Note { stacks: vec![vec![frame]], ..Note::new(Cause::Timeout, None, Duration::ZERO) }
    }

    #[test]
    fn timeline_puts_each_note_at_its_time() {
        let mut history = History::default();
        for second in [1024, 1025, 1100, 1500] {
            history.add(&note_at(1), true, at(second));
        }
        let overview = history.overview(Duration::from_secs(900), at(1924));
        let filled = overview.lines[0].timeline.iter().copied().enumerate().filter(|(_, count)| *count > 0);
        assert_eq!((overview.bucket_seconds, filled.collect()), (16, vec![(0, 2), (4, 1), (29, 1)]));
        assert_eq!(overview.lines[0].last_seconds_ago, 424);
    }

    #[test]
    fn full_history_forgets_the_line_that_has_been_quiet_for_longest() {
        let mut history = History::default();
        for line in (0..MOST_LINES as u32).chain([0, 1000]) {
            history.add(&note_at(line), true, at(1));
        }
        let has = |number| history.lines.iter().any(|line| line.summary.place.line == Some(number));
        assert_eq!(([0, 1, 1000].map(has), history.forgotten), ([true, false, true], 1));
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 16, ..crate::seeded() })]

        #[test]
        fn counts_stay_true_and_memory_bounded_whatever_the_clock_does(
            notes in prop::collection::vec((0..600u32, 0..1u64 << 32, any::<bool>()), 0..1000),
        ) {
            let (mut supervisor, mut worker) = (History::default(), History::default());
            for (line, second, report) in &notes {
                worker.add(&note_at(line.saturating_sub(300)), *report, at(*second));
                if *report {
                    let json = serde_json::to_string(&std::mem::take(&mut worker)).unwrap();
                    supervisor.merge(serde_json::from_str(&json).unwrap());
                }
            }
            supervisor.merge(worker);
            let overview = supervisor.overview(Duration::from_secs(1 << 30), at(1 << 31));
            prop_assert_eq!(overview.total, notes.len() as u64);
            prop_assert!(supervisor.lines.len() <= MOST_LINES);
            prop_assert!(supervisor.lines.iter().all(|line| line.timeline.counts.len() as u64 <= BUCKETS));
            for line in overview.lines {
                prop_assert_eq!(line.timeline.iter().sum::<u64>(), line.summary.count);
            }
        }
    }
}
