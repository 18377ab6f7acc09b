//! The server's CPU time for a request, with telemetry off.

use anyhow::Result;
use lastwords_bench::stack;

use crate::{
    Options,
    contest::{Entrant, added, compete, method, paired, share, speed, times},
    load::Load,
    process::{installed, server},
    report::{row, table, verdict},
};

fn entrant(stack: &str) -> Result<Entrant> {
    Entrant::of(server(stack))
}

pub fn untraced(options: &Options) -> Result<()> {
    let rounds = options.rounds(12);
    table("CPU, telemetry off", &method(rounds), "request | `run` | bare axum | ratio | target");
    for (name, load, path) in [
        ("HTTP/1.1", Load::Wrk, "/hello"),
        ("HTTP/2", Load::H2load, "/hello"),
        ("HTTP/1.1 over TLS", Load::Tls, "/hello"),
        ("a response of 1 MiB", Load::Wrk, "/whole"),
        ("an upload of 1 MiB", Load::Upload, "/upload"),
    ] {
        if name.contains(&options.only) && installed(load.program()) {
            let entrant = |stack| {
                let mut command = server(stack);
                command.envs((load == Load::Tls).then_some((stack::TLS, "1")));
                Entrant::of(command)
            };
            let (mut ours, mut bare) = (entrant(stack::RUN)?, entrant(stack::BARE)?);
            compete(vec![&mut ours, &mut bare], load, path, rounds)?;
            row!("{name} | {} | {}", times(&[&ours, &bare]), share(&ours, &bare, 1.0));
        }
    }
    if "layer".contains(&options.only) && installed(Load::Wrk.program()) {
        layers(rounds)?;
    }
    Ok(())
}

pub fn streams(options: &Options) -> Result<()> {
    let rounds = options.rounds(12);
    let columns = "response | `run` | the layer alone | bare axum | CPU ratios | speed ratios | target";
    table("CPU, streamed responses", &method(rounds), columns);
    for (protocol, load) in [("HTTP/1.1", Load::Wrk), ("HTTP/2", Load::H2load)] {
        for (chunks, path) in [("256 × 64 B", "/stream/256/64"), ("16 × 64 KiB", "/stream/16/65536")] {
            let name = format!("{protocol}, {chunks}");
            if !name.contains(&options.only) || !installed(load.program()) {
                continue;
            }
            let (mut ours, mut layer, mut bare) =
                (entrant(stack::RUN)?, entrant(stack::LAYER)?, entrant(stack::BARE)?);
            compete(vec![&mut ours, &mut layer, &mut bare], load, path, rounds)?;
            let [cpu, layer_cpu] = [&ours, &layer].map(|it| paired(it, &bare, |it, bare| it / bare));
            let [pace, layer_pace] = [&ours, &layer].map(|it| speed(it, &bare));
            row!(
                "{name} | {} | {cpu:.2}, {layer_cpu:.2} | {pace:.2}, {layer_pace:.2} | {}; {}",
                times(&[&ours, &layer, &bare]),
                verdict("0.97 under `run`", pace >= 0.97),
                verdict("under the layer", layer_pace >= 0.97)
            );
        }
    }
    Ok(())
}

fn layers(rounds: usize) -> Result<()> {
    let columns = "lastwords' layer | tower-http's | bare axum | ratio | target";
    table("CPU, a layer under `axum::serve`", "The ratio is of what each adds. HTTP/1.1, wrk.", columns);
    let (mut ours, mut peer, mut bare) =
        (entrant(stack::LAYER)?, entrant(stack::TOWER_HTTP)?, entrant(stack::BARE)?);
    compete(vec![&mut ours, &mut peer, &mut bare], Load::Wrk, "/hello", rounds)?;
    row!("{} | {}", times(&[&ours, &peer, &bare]), added(&ours, &peer, &bare, 0.5));
    Ok(())
}
