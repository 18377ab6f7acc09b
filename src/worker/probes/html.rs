//! `/stacks` and `/notes` as one page, with no script and nothing to load.

use html_escape::encode_text as escaped;

use super::{
    Page,
    stacks::{Group, Stacks},
    text,
};
use crate::note::history::{LineOverview, Overview};

/// The height of a timeline, in the units of its `viewBox`.
const TALLEST: u64 = 16;

/// The section that was `asked` for comes first.
pub(super) fn page(asked: Page, stacks: &Stacks, notes: &Overview) -> String {
    let mut sections = [
        section(
            &format!("{} in flight now", stacks.total),
            "Grouped by stack: what holds a thread first, then the largest group.",
            text::gaps(stacks),
            stacks.groups.iter().map(group),
        ),
        section(
            &format!("{} notes so far", notes.total),
            &format!("Where requests have hung or died since {}, most first.", notes.since),
            text::forgotten(notes).into_iter(),
            notes.lines.iter().map(|it| line(it, notes.bucket_seconds)),
        ),
    ];
    if asked == Page::Notes {
        sections.reverse();
    }
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta name=viewport content='width=device-width, initial-scale=1'>\
         <title>lastwords</title><style>{}</style>\
         <nav><b>lastwords</b><a href=stacks>Stacks</a><a href=notes>Notes</a><a href=status>Status</a></nav>\
         <main>{}</main></html>\n",
        include_str!("page.css"),
        sections.concat()
    )
}

fn section(
    title: &str,
    about: &str,
    gaps: impl Iterator<Item = String>,
    articles: impl Iterator<Item = String>,
) -> String {
    let gaps = gaps.map(|gap| format!("<p class=gap>{}</p>", escaped(&gap)));
    let body: String = gaps.chain(articles).collect();
    format!("<section><h1>{title}</h1><p class=dim>{}</p>{body}</section>", escaped(about))
}

fn group(group: &Group) -> String {
    let frame = |frame: crate::Frame| {
        let class = if frame.application { "own" } else { "dim" };
        format!("<code class={class}>{}</code>", escaped(&frame.to_string()))
    };
    format!(
        "<article class={}><b class=count>{}</b><div><h2>{} <span class=tag>{}</span></h2>{}\
         <p class=dim>{}</p></div><aside>{}</aside></article>",
        if group.holds_a_thread() { "blocked" } else { "waiting" },
        group.count,
        escaped(&group.what),
        escaped(&text::waiting(group)),
        group.frames().map(frame).collect::<String>(),
        escaped(&text::owners(group)),
        group.oldest_seconds.map(|age| format!("oldest {}", text::age_of(age))).unwrap_or_default(),
    )
}

fn line(line: &LineOverview, bucket_seconds: u64) -> String {
    let summary = &line.summary;
    let traces: String = summary.trace_ids.iter().map(|id| format!(" {id}")).collect();
    format!(
        "<article class=noted><b class=count>{}</b><div><h2><code>{}</code></h2>\
         <p><span class=tag>{}</span> {}</p><p class=dim>{}{}</p>\
         <details><summary>Latest note</summary><pre>{}</pre></details></div>\
         <aside>{}last {}</aside></article>",
        summary.count,
        escaped(&text::place(&summary.place)),
        escaped(&text::counts(&summary.causes)),
        escaped(&text::counts(&summary.routes)),
        if traces.is_empty() { "" } else { "traces" },
        escaped(&traces),
        escaped(&summary.latest_note),
        timeline(line, bucket_seconds),
        text::ago(line),
    )
}

fn timeline(line: &LineOverview, bucket_seconds: u64) -> String {
    let bar = |(x, height): (usize, u64)| format!("M{x} {TALLEST}v-{height}h.8v{height}z");
    format!(
        "<svg role=img viewBox='0 0 {} {TALLEST}' preserveAspectRatio=none>\
         <title>From the server's start until now, {bucket_seconds} s a bar</title><path d='{}'/></svg>",
        line.timeline.len(),
        text::heights(line, TALLEST)
            .enumerate()
            .filter(|(_, height)| *height > 0)
            .map(bar)
            .collect::<String>()
    )
}
