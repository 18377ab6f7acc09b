//! Builds that lack something, and one that a deployment has replaced.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::*;

const WARNING: &str = "this build has no line tables";

/// The fixture as `tool` writes it to a new place. Written by this process, the file would be open in
/// the children of other tests for a moment, and could not be run.
fn copy(tool: &[&str]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("app");
    let mut command = Command::new(tool[0]);
    command.arg(example("fixture-notes")).args(&tool[1..]).arg(&path);
    assert!(command.status().unwrap().success());
    (folder, path)
}

/// The notes of an awaiting and of a blocked handler.
fn notes(server: &Server, collector: &Collector) -> [Span; 2] {
    ["/timer", "/thread_sleep"].map(|path| collector.server_span(&server.get(path).trace_id))
}

#[test]
fn stack_is_readable_after_the_binary_was_replaced() {
    let (collector, (folder, path)) = (Collector::start(), copy(&["cp"]));
    let server = prepared(Launch::program(&path), &collector).set("service_timeout", 2).start();
    fs::write(folder.path().join("next"), "another release").unwrap();
    fs::rename(folder.path().join("next"), &path).unwrap();

    let [awaiting, blocked] = notes(&server, &collector);
    assert_noted(&awaiting, "timeout", "timer");
    assert_noted(&blocked, "timeout", "thread_sleep");
    assert!(!server.log().contains(WARNING));
}

// Rust links through a C toolchain, which has `strip`.
#[test]
fn build_without_debug_information_names_the_function_and_warns_once() {
    let (collector, (_folder, path)) = (Collector::start(), copy(&["strip", "--strip-debug", "-o"]));
    let server = prepared(Launch::program(&path), &collector).set("workers", 2).start();

    for (span, name) in notes(&server, &collector).iter().zip(["timer", "thread_sleep"]) {
        assert_eq!(span.get("code.function.name"), format!("fixture_notes::hangs::{name}"));
        assert_eq!(span.get("code.line.number"), "");
        assert_eq!(stack(span).lines().count(), 3);
    }
    assert_eq!(server.log().matches(WARNING).count(), 1);
}

#[test]
fn stripped_build_gives_offsets_that_the_unstripped_one_resolves() {
    let (collector, (_folder, path)) = (Collector::start(), copy(&["strip", "-o"]));
    let server = prepared(Launch::program(&path), &collector).start();
    let unstripped = addr2line::Loader::new(example("fixture-notes")).unwrap();

    for (span, name) in notes(&server, &collector).iter().zip(["timer", "thread_sleep"]) {
        let offsets = stack(span)
            .lines()
            .filter_map(|line| line.trim_start().strip_prefix("in app[")?.split_once("]+0x"));
        let mut places = offsets.filter_map(|(_build_id, offset)| {
            let place = unstripped.find_location(u64::from_str_radix(offset, 16).unwrap()).unwrap()?;
            Some(format!("{}:{}", place.file?, place.line?))
        });
        assert!(places.any(|place| place.ends_with(&marked(name)[0])));
    }
    server.logged(WARNING);
}

#[test]
fn lines_come_from_compressed_sections() {
    let (collector, (_folder, path)) =
        (Collector::start(), copy(&["objcopy", "--compress-debug-sections=zlib"]));
    let server = prepared(Launch::program(&path), &collector).start();

    assert_noted(&collector.server_span(&server.get("/timer").trace_id), "timeout", "timer");
    assert!(!server.log().contains(WARNING));
}

#[test]
fn lines_come_from_a_separate_debug_file() {
    let (collector, (_folder, path)) = (Collector::start(), copy(&["strip", "-o"]));
    let debug_file = path.with_extension("debug");
    fs::hard_link(example("fixture-notes"), &debug_file).unwrap();
    assert!(
        Command::new("objcopy")
            .arg("--add-gnu-debuglink")
            .args([&debug_file, &path])
            .status()
            .unwrap()
            .success()
    );
    let server = prepared(Launch::program(&path), &collector).start();

    assert_noted(&collector.server_span(&server.get("/timer").trace_id), "timeout", "timer");
    assert!(!server.log().contains(WARNING));
}

#[test]
fn debug_information_that_cannot_be_opened_is_tried_again_for_the_next_note() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let collector = Collector::start();
    let server = fixture("", &collector).spawn();
    let mut client = server.connect();
    assert_eq!(client.get("/pid").unwrap().status, 200);
    let (process, usual) = (Some(Pid::from_child(&server.child)), getrlimit(Resource::Nofile));
    prlimit(process, Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    assert_eq!(client.get("/timer").unwrap().status, 503);
    server.logged("the next one tries again");
    server.logged("timeout: GET /timer");

    prlimit(process, Resource::Nofile, usual).unwrap();
    assert_noted(&collector.server_span(&server.get("/timer").trace_id), "timeout", "timer");
}
