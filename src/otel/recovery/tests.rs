use std::{
    env,
    sync::mpsc,
    time::{Duration, Instant, SystemTime},
};

use opentelemetry::{
    KeyValue,
    trace::{SpanContext, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{SpanData, SpanExporter, SpanProcessor},
};

use super::*;
use crate::{
    note::{Cause, Note},
    recorder::tests::{Image, TRACE, framed, read},
};

#[derive(Debug)]
struct Exporter(mpsc::Sender<SpanData>);

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        batch.into_iter().for_each(|span| drop(self.0.send(span)));
        Ok(())
    }
}

struct Supervisor(Processor, mpsc::Receiver<SpanData>);

impl Supervisor {
    fn new() -> Self {
        let (sender, exported) = mpsc::channel();
        let mut processor = Processor::new(Exporter(sender)).unwrap();
        processor.set_resource(&Resource::builder_empty().build());
        Self(processor, exported)
    }

    /// The notes as they are logged, and the spans, of which every one must have been fit to export.
    fn inherit(&self, memory: &[u8]) -> (Vec<String>, Vec<SpanData>) {
        let Ok(mut recovered) = read(memory, "SIGABRT") else { return Default::default() };
        export(&mut recovered, &self.0);
        assert_eq!(self.0.flush(Instant::now() + Duration::from_secs(30), false, false).lost, 0);
        (recovered.notes.iter().map(Note::to_string).collect(), self.1.try_iter().collect())
    }
}

fn record(name: &'static str, id: u64, parent: u64) -> Vec<u8> {
    ended_at(SystemTime::now(), name, id, parent)
}

fn ended_at(end: SystemTime, name: &'static str, id: u64, parent: u64) -> Vec<u8> {
    // Any span with attributes, an event and a status will do.
    let mut span = noted::server_span(&Note::new(Cause::Stuck, None, Duration::from_secs(1)), None);
    span.span_context =
        SpanContext::new(TRACE.into(), id.into(), TraceFlags::SAMPLED, false, TraceState::NONE);
    (span.name, span.parent_span_id, span.status) = (name.into(), parent.into(), Status::Ok);
    span.attributes =
        vec![KeyValue::new("rows", 3), KeyValue::new("table", "naps"), KeyValue::new("load", 0.5)];
    span.end_time = end;
    let encoded = codec::EncodedSpan::of(&span, &codec::Limits::NONE);
    framed(encoded.record().scope, encoded.record().span)
}

fn image() -> Image {
    let mut image = Image::new();
    image.resource(&codec::encode_resource(&Resource::builder_empty().with_service_name("dead").build()));
    image.panic(5, "oh no (at src/a.rs:12:3)");
    image.request("/stuck", 1, 2, true);
    // The worker died between queueing this one's span and clearing its card and cell.
    image.request("/done", 4, 2, false);
    let open = [("server", 1, 0), ("outer", 2, 1), ("inner", 3, 2), ("done", 4, 0)];
    // Damage can make spans their own ancestors.
    for (name, id, parent) in open.into_iter().chain([("hen", 5, 6), ("egg", 6, 5)]) {
        image.open(&ended_at(UNIX_EPOCH, name, id, parent));
    }
    // These had ended, and waited in a lane. The second had just been queued too.
    image.open(&record("in a lane", 9, 1));
    image.open(&record("early", 8, 1));
    image.finished(&record("sent", 7, 1), &[record("done", 4, 0), record("early", 8, 1)].concat());
    image
}

#[test]
fn each_span_goes_out_once_and_only_the_open_ones_as_errors() {
    let (notes, spans) = Supervisor::new().inherit(&image().bytes);

    let mut spans: Vec<_> = spans.iter().map(|span| (&*span.name, span.status == Status::Ok)).collect();
    spans.sort_unstable();
    let open = ["egg", "hen", "inner", "outer", "server"].map(|name| (name, false));
    let mut expected = [&[("done", true), ("early", true), ("in a lane", true)][..], &open].concat();
    expected.sort_unstable();
    assert_eq!(spans, expected);
    assert!(
        matches!(&notes[..], [note] if note.contains("/stuck") && note.ends_with("open spans: outer, inner"))
    );
}

#[test]
fn any_bytes_in_pages_of_any_kind_are_survived() {
    let (supervisor, mut random) = (Supervisor::new(), fastrand::Rng::with_seed(1));
    for _ in 0..24 {
        let mut bytes = Image::new().bytes;
        // Small values, so that lengths and flags are often plausible.
        let mask = [0x01, 0x0f, 0xff][random.usize(..3)];
        for byte in bytes.chunks_mut(1 << 16).flat_map(|page| &mut page[8..]) {
            *byte = if random.u8(..4) == 0 { random.u8(..) & mask } else { 0 };
        }
        let (notes, spans) = supervisor.inherit(&bytes);
        assert!(spans.len() >= notes.len());
    }
}

/// `FUZZ_ROUNDS=1000000 FUZZ_SEED=2 cargo test --lib damaged_memory` is a longer run.
#[test]
fn damaged_memory_gives_only_spans_that_a_collector_would_take() {
    let number = |variable, default: u64| env::var(variable).map_or(default, |text| text.parse().unwrap());
    let (supervisor, image, seed) = (Supervisor::new(), image(), number("FUZZ_SEED", 1));
    let (mut random, mut exported) = (fastrand::Rng::with_seed(seed), 0);
    for round in 0..number("FUZZ_ROUNDS", 1000) {
        let (notes, spans) = supervisor.inherit(&image.damaged(&mut random));
        assert!(spans.len() >= notes.len(), "round {round}");
        assert!(spans.iter().all(|span| span.span_context.is_valid()), "round {round}: {spans:?}");
        exported += spans.len();
    }
    assert!(exported > 0);
}
