//! The server's CPU time for a request, with its spans and metrics exported.

use anyhow::Result;
use lastwords_bench::stack;

use crate::{
    Options,
    contest::{Entrant, added, compete, method, times},
    load::Load,
    process::{installed, server},
    report::{row, table},
};

const GRPC: &[(&str, &str)] = &[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")];
/// At a million spans a second, neither side keeps up with its usual batches and room.
const LARGE_BATCHES: &[(&str, &str)] =
    &[("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "8192"), ("LASTWORDS_RECORDER_SIZE", "256MB")];
/// The usual stack has one process whatever this says.
const WORKERS: &[(&str, &str)] = &[("LASTWORDS_WORKERS", "8")];

pub fn run(options: &Options) -> Result<()> {
    if !installed(Load::Wrk.program()) {
        return Ok(());
    }
    let rounds = options.rounds(9);
    table(
        "CPU, traced and exported",
        &format!("{} The ratio is of what each adds to bare axum. HTTP/1.1, wrk.", method(rounds)),
        "spans | lastwords | usual stack | bare axum | ours arrived | theirs arrived | ratio | target",
    );
    for (name, spans, share, variables, most) in [
        ("1 span, all sampled", 1, 1.0, &[][..], 0.33),
        ("1 span, 1% sampled", 1, 0.01, &[], 0.33),
        ("10 spans, all sampled", 10, 1.0, &[], 0.5),
        ("10 spans, 1% sampled", 10, 0.01, &[], 0.6),
        ("1,000 spans, all sampled", 1000, 1.0, LARGE_BATCHES, 0.5),
        ("1,000 spans, 1% sampled", 1000, 0.01, &[], 0.6),
        ("10 spans over gRPC", 10, 1.0, GRPC, 0.5),
        ("10 spans, 8 workers", 10, 1.0, WORKERS, 0.5),
    ] {
        if !name.contains(&options.only) {
            continue;
        }
        let path = if spans == 1 { "/hello".to_owned() } else { format!("/spans/{spans}") };
        let mut bare = Entrant::of(server(stack::BARE))?;
        let mut ours = Entrant::traced(stack::TRACED, share, variables)?;
        let mut usual = Entrant::traced(stack::USUAL, share, variables)?;
        // With both cores making spans, the receiver would fall behind.
        let load = if variables == LARGE_BATCHES { Load::One } else { Load::Wrk };
        compete(vec![&mut bare, &mut usual, &mut ours], load, &path, rounds)?;

        ours.ensure_same_spans(&usual)?;
        let arrived = |side: &Entrant| side.arrived(spans.into(), share);
        let arrived = [arrived(&ours)?, arrived(&usual)?].join(" | ");
        row!(
            "{name} | {} | {arrived} | {}",
            times(&[&ours, &usual, &bare]),
            added(&ours, &usual, &bare, most)
        );
    }
    Ok(())
}
