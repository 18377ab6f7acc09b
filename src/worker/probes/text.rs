//! `/stacks` and `/notes` as plain text, and the phrases that the HTML shares.

use std::{collections::BTreeMap, time::Duration};

use super::stacks::{Group, Stacks};
use crate::note::{
    Frame,
    history::{LineOverview, Overview, Place},
};

const BARS: [char; 9] = ['.', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(super) fn stacks(stacks: &Stacks) -> String {
    let mut lines = vec![format!("{} in flight", stacks.total)];
    lines.extend(gaps(stacks));
    for group in &stacks.groups {
        let age = group.oldest_seconds.map(|age| format!(", for up to {}", age_of(age))).unwrap_or_default();
        lines.push(String::new());
        lines.push(format!("{}× {}{age}, {}", group.count, group.what, waiting(group)));
        lines.extend(group.frames().map(|frame| format!("    {frame}")));
        lines.push(format!("    {}", owners(group)));
    }
    joined(lines)
}

pub(super) fn notes(notes: &Overview) -> String {
    let mut lines = vec![format!("{} notes since {}", notes.total, notes.since)];
    lines.extend(forgotten(notes));
    for line in &notes.lines {
        let summary = &line.summary;
        let bars: String = heights(line, BARS.len() as u64 - 1).map(|height| BARS[height as usize]).collect();
        lines.push(String::new());
        lines.push(format!("{}× {}", summary.count, place(&summary.place)));
        lines.push(format!("    {}; {}", counts(&summary.causes), counts(&summary.routes)));
        lines.push(format!("    start |{bars}| now, the last {}", ago(line)));
        if !summary.trace_ids.is_empty() {
            lines.push(format!("    traces {}", Vec::from(summary.trace_ids.clone()).join(" ")));
        }
        lines.extend(summary.latest_note.lines().map(|text| format!("    > {text}")));
    }
    joined(lines)
}

/// A job's name may come from a request, and must not start a line or move a terminal's cursor.
fn joined(lines: Vec<String>) -> String {
    lines.iter().map(|line| line.replace(char::is_control, "\u{fffd}") + "\n").collect()
}

pub(super) fn gaps(stacks: &Stacks) -> impl Iterator<Item = String> {
    let left_out = stacks.left_out();
    let unlisted =
        (left_out > 0).then(|| format!("{left_out} of them are in small groups that are not listed."));
    stacks.gaps.iter().cloned().chain(unlisted)
}

pub(super) fn forgotten(notes: &Overview) -> Option<String> {
    (notes.forgotten > 0)
        .then(|| format!("{} of them were at lines that are no longer listed.", notes.forgotten))
}

pub(super) fn waiting(group: &Group) -> String {
    match group.waiting_on.as_deref() {
        None => "with no stack yet".to_owned(),
        Some("thread") => "blocked".to_owned(),
        Some("cpu") => "computing".to_owned(),
        Some("other") => "waiting".to_owned(),
        Some(on) => format!("waiting on a {on}"),
    }
}

/// The processes that the group is in, and its oldest traces.
pub(super) fn owners(group: &Group) -> String {
    let pids: Vec<_> = group.pids.iter().map(u32::to_string).collect();
    let traces = if group.trace_ids.is_empty() { "" } else { "; traces " };
    format!("pid {}{traces}{}", pids.join(", "), group.trace_ids.join(" "))
}

pub(super) fn place(place: &Place) -> String {
    match place.function.clone() {
        Some(function) => {
            Frame { function, file: place.file.clone(), line: place.line, application: true }.to_string()
        }
        None => format!("{}, with no line", place.route.as_deref().unwrap_or_default()),
    }
}

/// Such as `20 timeout, 3 cancelled`.
pub(super) fn counts(counts: &BTreeMap<String, u64>) -> String {
    let mut counts: Vec<_> = counts.iter().collect();
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

pub(super) fn age_of(seconds: f64) -> String {
    if seconds < 60.0 {
        format!("{seconds:.1} s")
    } else {
        humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
    }
}

pub(super) fn ago(line: &LineOverview) -> String {
    format!("{} ago", humantime::format_duration(Duration::from_secs(line.last_seconds_ago)))
}

/// The timeline, scaled so that its largest count is `tallest`. Only an empty bucket is 0.
pub(super) fn heights(line: &LineOverview, tallest: u64) -> impl Iterator<Item = u64> {
    let most = line.timeline.iter().copied().max().unwrap_or(0).max(1);
    line.timeline.iter().map(move |count| (count * tallest).div_ceil(most))
}
