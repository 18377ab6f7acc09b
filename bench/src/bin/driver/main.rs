//! Runs the parts of the benchmark and prints their tables. `help.txt` lists them.

mod blocking;
mod build;
mod children;
mod client;
mod contest;
mod cpu;
mod idle;
mod lateness;
mod layer;
mod load;
mod memory;
mod process;
mod procfs;
mod receiver;
mod replacement;
mod report;
mod rolling;
mod scale;
mod traced;

use std::{process::ExitCode, time::Instant};

use anyhow::{Context, Result};

type Part = (&'static str, fn(&Options) -> Result<()>);

const USUAL: &[Part] = &[
    ("layer", layer::run),
    ("memory", memory::run),
    ("cpu", cpu::untraced),
    ("streams", cpu::streams),
    ("traced", traced::run),
    ("children", children::run),
    ("lateness", lateness::run),
    ("blocking", blocking::run),
    ("idle", idle::run),
    ("replacement", replacement::run),
    ("rolling", rolling::run),
    ("scale", scale::run),
    ("build", build::run),
];
const BY_NAME: &[Part] = &[("receiver", receiver::run)];

struct Options {
    quick: bool,
    only: String,
    rounds: Option<usize>,
}

impl Options {
    fn size<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    fn rounds(&self, full: usize) -> usize {
        self.rounds.unwrap_or(self.size(full, 1))
    }
}

fn main() -> Result<ExitCode> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        print!(include_str!("help.txt"));
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options {
        quick: arguments.contains("--quick"),
        only: arguments.opt_value_from_str("--only")?.unwrap_or_default(),
        rounds: arguments.opt_value_from_str("--rounds")?,
    };
    let find = |name| {
        let part = USUAL.iter().chain(BY_NAME).find(|part| name == part.0);
        part.copied().with_context(|| format!("{name:?} is no part; see bench/run --help"))
    };
    let named = arguments.finish().into_iter().map(find).collect::<Result<Vec<_>>>()?;

    println!("{}{}", procfs::hardware()?, options.size("", " A quick run: the figures are rough."));
    let mut status = ExitCode::SUCCESS;
    for (name, run) in if named.is_empty() { USUAL } else { &named } {
        let began = Instant::now();
        if let Err(error) = run(&options) {
            println!("\n**{name} failed:** {error:#}");
            status = ExitCode::FAILURE;
        }
        eprintln!("{name} took {:.0?}", began.elapsed());
    }
    Ok(status)
}
