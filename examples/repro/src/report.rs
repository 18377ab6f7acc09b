//! Turns the observations into a table and waterfalls.

use std::{
    array,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use humantime::format_duration;
use opentelemetry_proto::tonic::{
    common::v1::any_value::Value,
    trace::v1::{Span, status::StatusCode},
};

use crate::{
    client::{Answer, Timed},
    options::Options,
    receiver::Trace,
    trial::{Afterwards, Trial},
};

const COLUMNS: usize = 100;
const BAR: u64 = 30;

pub fn preamble(options: &Options) -> String {
    format!(
        "One application on two stacks: ordinary (tower-http, the OpenTelemetry SDK) and lastwords.\n\
         Each request hangs past its timeout of {}. Both stacks export finished spans every {}.\n\n",
        format_duration(options.timeout),
        format_duration(options.batch_delay),
    )
}

pub fn results(trials: &[Trial]) -> String {
    let mut lines = table(trials);
    lines.extend([String::new(), "What arrived of each case's last trace (░ still open at the end):".into()]);
    // One scale for all, so that a late answer looks late.
    let longest = trials.iter().filter_map(last_trace).map(length).max().unwrap_or_default().max(1);
    for trial in trials {
        lines.extend([String::new(), format!("{}, {}", trial.case.name, trial.case.stack.name())]);
        match last_trace(trial) {
            Some(trace) => lines.extend(waterfall(trace, longest)),
            None => lines.push("  nothing".into()),
        }
    }
    lines.iter().flat_map(|line| line.trim_end().chars().take(COLUMNS).chain(['\n'])).collect()
}

fn table(trials: &[Trial]) -> Vec<String> {
    let mut rows = vec![["case", "stack", "set-up", "client got", "traces", "then"].map(String::from)];
    for trial in trials {
        rows.push(row(trial));
        if !trial.others.is_empty() {
            let set_up = format!("and {} healthy requests", trial.others.len());
            rows.push(["", "", &set_up, &answers(&trial.others), "", ""].map(String::from));
        }
    }
    let widths: [usize; 6] =
        array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    rows.insert(1, widths.map(|width| "─".repeat(width)));
    let line = |row: &[String; 6]| row.iter().zip(widths).map(|(cell, w)| format!("{cell:w$}  ")).collect();
    rows.iter().map(line).collect()
}

fn row(trial: &Trial) -> [String; 6] {
    let arrived = trial.traces.iter().filter(|trace| trace.server.is_some()).count();
    let afterwards = match trial.afterwards {
        Afterwards::FreshWorker => "fresh worker",
        Afterwards::SameWorker => "same worker",
        Afterwards::NoAnswer => "no answer",
    };
    [
        trial.case.name.into(),
        trial.case.stack.name().into(),
        trial.case.description.clone(),
        answers(&trial.answers),
        format!("{arrived} of {}", trial.answers.len()),
        afterwards.into(),
    ]
}

/// Such as `2× 503, hang-up at 1.0 s`. The time is the last request's.
fn answers(answers: &[Timed]) -> String {
    let runs = answers.chunk_by(|a, b| a.0 == b.0).map(|run| {
        let answer = match run[0].0 {
            Answer::Status(status) => status.as_u16().to_string(),
            Answer::HangUp => "hang-up".into(),
            Answer::Nothing => "nothing".into(),
        };
        if run.len() > 1 { format!("{}× {answer}", run.len()) } else { answer }
    });
    let last = answers.last().map_or(0.0, |(_, time)| time.as_secs_f64());
    format!("{} at {last:.1} s", runs.collect::<Vec<_>>().join(", "))
}

/// The last request's, and not an earlier one in its place. The slack is for clocks that disagree a little.
fn last_trace(trial: &Trial) -> Option<&Trace> {
    let since = trial.last_sent - Duration::from_millis(20);
    trial.traces.last().filter(|trace| UNIX_EPOCH + Duration::from_nanos(trace.start()) >= since)
}

fn length(trace: &Trace) -> u64 {
    trace.spans().map(|span| span.end_time_unix_nano.saturating_sub(trace.start())).max().unwrap_or_default()
}

fn waterfall(trace: &Trace, longest: u64) -> Vec<String> {
    let bar = |indent: &str, span: &Span| {
        let column =
            |time: u64| ((time.saturating_sub(trace.start()) * BAR + longest / 2) / longest) as usize;
        let (from, to) = (column(span.start_time_unix_nano), column(span.end_time_unix_nano));
        let fill = if attribute(span, "lastwords.interrupted").is_some() { "░" } else { "█" };
        let bar = " ".repeat(from) + &fill.repeat(to.saturating_sub(from).max(1));
        let ms = span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano) / 1_000_000;
        let (name, width) = (format!("{indent}{}", span.name), BAR as usize + 1);
        format!("  {name:18}{ms:>6} ms  {bar:width$} {}", remarks(span))
    };
    let mut lines = vec![trace.server.as_ref().map_or("  (no server span)".into(), |span| bar("", span))];
    lines.extend(trace.children.iter().map(|span| bar("  ", span)));
    lines.extend(trace.server.as_ref().and_then(stuck_at));
    lines
}

fn remarks(span: &Span) -> String {
    if attribute(span, "lastwords.interrupted").is_some() {
        return "interrupted".into();
    }
    let failed = span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error);
    let remarks = [
        attribute(span, "http.response.status_code"),
        attribute(span, "error.type").or(failed.then(|| "error".into())),
        attribute(span, "lastwords.worker.exit"),
        attribute(span, "lastwords.blocked").map(|_| "thread blocked".into()),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The place that the span names, and the code that stands there.
fn stuck_at(span: &Span) -> Option<String> {
    // tracing-opentelemetry uses the same attributes for where a span was made.
    attribute(span, "error.type")?;
    let (path, line) = (attribute(span, "code.file.path")?, attribute(span, "code.line.number")?);
    let path = Path::new(&path);
    let code = match path.ends_with("repro/src/app.rs") {
        true => include_str!("app.rs").lines().nth(line.parse::<usize>().ok()?.checked_sub(1)?)?.trim(),
        false => "",
    };
    Some(format!("  stuck at {}:{line}   {code}", path.file_name()?.display()))
}

/// `None` for a flag that is false.
fn attribute(span: &Span, key: &str) -> Option<String> {
    let attribute = span.attributes.iter().rfind(|attribute| attribute.key == key)?;
    match attribute.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => Some(text.clone()),
        Value::IntValue(number) => Some(number.to_string()),
        Value::BoolValue(true) => Some(String::new()),
        _ => None,
    }
}
