//! Runs the criterion program, and compares its medians.

use std::{fs, io, path::Path};

use anyhow::{Result, ensure};
use lastwords_bench::{
    cases::Case,
    contenders::{BARE, OURS, PEERS},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    Options,
    process::sibling,
    report::{median, ratio, row, table},
};

/// One run of criterion. It returns the folder with the results.
fn measure(options: &Options) -> Result<TempDir> {
    let home = tempfile::tempdir()?;
    let mut criterion = std::process::Command::new(sibling("layer"));
    criterion.env("CRITERION_HOME", home.path()).env("CARGO_TARGET_DIR", home.path()).stdout(io::stderr());
    criterion.args(["--bench", "--quiet", &options.only]);
    if options.quick {
        criterion.args(["--warm-up-time", "0.02", "--measurement-time", "0.06", "--sample-size", "10"]);
    }
    ensure!(criterion.status()?.success(), "criterion failed");
    Ok(home)
}

pub fn run(options: &Options) -> Result<()> {
    // A virtual machine can be slow for longer than one case takes.
    let runs = options.rounds(5);
    let homes = (0..runs).map(|_| measure(options)).collect::<Result<Vec<_>>>()?;
    table(
        "The layer alone",
        "Nanoseconds a request on each thread, the median of criterion's runs: the bare service's time, and what each \
         layer adds to it. A case is handler-request-threads-in flight. The ratio is to tower-http.",
        &format!("case | {BARE} | {OURS} | {} | ratio | target", PEERS.join(" | ")),
    );
    for case in Case::all() {
        let name = case.name();
        let time = |contender| {
            let times = homes.iter().map(|home| estimate(&home.path().join(&name).join(contender)));
            Some(median(&times.collect::<Option<Vec<_>>>()?))
        };
        let Some(bare) = time(BARE) else { continue };
        let added = |contender| time(contender).map_or(f64::NAN, |time| time - bare);
        let (ours, [tower, tower_http, pingora]) = (added(OURS), PEERS.map(added));
        let result = ratio(ours, tower_http, 0.5);
        row!("{name} | {bare:.1} | {ours:+.1} | {tower:+.1} | {tower_http:+.1} | {pingora:+.1} | {result}");
    }
    Ok(())
}

/// `None` if the benchmark was filtered out.
fn estimate(folder: &Path) -> Option<f64> {
    let estimates: Value = serde_json::from_slice(&fs::read(folder.join("new/estimates.json")).ok()?).ok()?;
    estimates["median"]["point_estimate"].as_f64()
}
