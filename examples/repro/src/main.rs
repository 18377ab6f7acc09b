//! Shows which traces survive when a request hangs and its worker is killed or replaced.
//!
//! `cargo run -p repro` starts real servers and an OTLP receiver, sends real
//! requests and prints what it saw. Add `-- --help` for the flags.

mod app;
mod cases;
mod client;
#[cfg(feature = "forward")]
mod forward;
mod options;
mod ordinary;
mod process;
mod receiver;
mod report;
mod trial;
mod unicorn;
mod with_lastwords;

use std::{env, process::ExitCode};

use futures_util::future::join_all;
use lastwords::BoxError;

use crate::options::Options;

fn main() -> ExitCode {
    let outcome = match env::var(process::ROLE) {
        Ok(role) => serve(&role),
        Err(_) => reproduce(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("repro: {error}");
        ExitCode::FAILURE
    })
}

/// Every server process is this same program, started again.
fn serve(role: &str) -> Result<ExitCode, BoxError> {
    process::exit_with_parent()?;
    match role {
        process::LASTWORDS => Ok(with_lastwords::run()?),
        process::ORDINARY_SUPERVISOR => unicorn::supervise(),
        process::ORDINARY_WORKER => ordinary::work(),
        _ => Err(format!("unknown role {role:?}").into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn reproduce() -> Result<ExitCode, BoxError> {
    let Some(options) = Options::from_args()? else {
        print!("{}", options::HELP);
        return Ok(ExitCode::SUCCESS);
    };
    #[cfg(feature = "forward")]
    let backend = forward::Backend::from_env()?;
    let cases = cases::selected(&options)?;

    print!("{}", report::preamble(&options));
    // Not `try_join_all`: each trial has servers to stop, even when another has failed.
    let trials = join_all(cases.into_iter().map(|case| trial::run(case, &options))).await;
    let trials = trials.into_iter().collect::<Result<Vec<_>, _>>()?;
    print!("{}", report::results(&trials));

    #[cfg(feature = "forward")]
    if let Some(backend) = backend {
        let spans = trials.into_iter().flat_map(|trial| trial.exported).collect();
        backend.send(spans).await.map_err(|error| format!("cannot forward the traces: {error}"))?;
        println!("\nThe same spans went to OTEL_EXPORTER_OTLP_ENDPOINT.");
    }
    if !cfg!(feature = "forward") && env::var_os("OTEL_EXPORTER_OTLP_ENDPOINT").is_some() {
        println!("\nTo send these spans to OTEL_EXPORTER_OTLP_ENDPOINT, run with --features forward.");
    }
    Ok(ExitCode::SUCCESS)
}
