use std::{
    collections::HashSet,
    sync::{Arc, Barrier, mpsc},
    thread,
    time::Duration,
};

use opentelemetry::{
    Context, KeyValue,
    trace::{Span as _, SpanId, SpanKind, TraceContextExt, Tracer as _},
};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{Sampler, SpanData, SpanExporter},
};

use super::*;
use crate::{
    note::{Cause, Note},
    request::{
        head::{Head, Known},
        sink::{Outcome, Trace},
    },
};

#[derive(Debug)]
struct Exporter(mpsc::Sender<Vec<SpanData>>);

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.send(batch).unwrap();
        Ok(())
    }
}

struct Setup(&'static Tracing, mpsc::Receiver<Vec<SpanData>>);

impl Setup {
    fn new(sampler: Sampler) -> Self {
        let (sender, batches) = mpsc::channel();
        let processor = Processor::new(Exporter(sender)).unwrap();
        let provider = SdkTracerProvider::builder().with_span_processor(processor.clone()).build();
        Self(
            Tracing::with_sampler(provider, processor, TraceContextPropagator::new(), None, Some(sampler)),
            batches,
        )
    }

    fn start(&self, route: &str, job: bool) -> Arc<dyn Trace> {
        let (request, mut known) = (http::Request::new(()), Known::default());
        known.job = job;
        start(self.0, &Head { route, ..Head::of(&request, &mut known) }, None)
    }

    fn exported(&self) -> Vec<SpanData> {
        self.0.provider.force_flush().unwrap();
        self.1.try_iter().flatten().collect()
    }
}

fn attribute(span: &SpanData, key: &str) -> Option<String> {
    span.attributes.iter().find(|it| it.key.as_str() == key).map(|it| it.value.to_string())
}

fn timeout() -> Note {
    Note::new(Cause::Timeout, None, Duration::ZERO)
}

#[test]
fn job_started_in_a_request_is_a_root_without_http_attributes() {
    let setup = Setup::new(Sampler::AlwaysOn);
    let request = setup.start("/", false);
    request.enter();
    let job = setup.start("nightly report", true);
    request.exit();
    job.finish(Outcome::default());

    let [span] = &setup.exported()[..] else { panic!("not one span") };
    assert_eq!((&*span.name, &span.span_kind), ("nightly report", &SpanKind::Internal));
    assert_eq!((span.parent_span_id, &span.attributes[..]), (SpanId::INVALID, &[][..]));
    assert_ne!(job.ids().trace, request.ids().trace);
}

#[test]
fn threads_inside_one_request_at_once_all_have_their_spans_kept() {
    let setup = Setup::new(Sampler::AlwaysOff);
    let (request, inside, tracer) = (setup.start("/", false), Barrier::new(4), &setup.0.tracer);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                request.enter();
                inside.wait();
                for _ in 0..50 {
                    tracer.start("child").end();
                }
                request.exit();
            });
        }
    });
    assert!(setup.exported().is_empty());
    request.note(&mut timeout(), true);

    let spans = setup.exported();
    assert_eq!(spans.iter().filter(|span| span.parent_span_id == request.ids().span.into()).count(), 200);
    assert!(spans.iter().all(|span| span.span_context.is_sampled()));
}

#[test]
fn attribute_that_is_set_more_often_than_the_count_limit_keeps_its_last_value() {
    let setup = Setup::new(Sampler::AlwaysOn);
    let mut span = setup.0.tracer.start("counting");
    for count in 1..=300 {
        span.set_attribute(KeyValue::new("count", count));
    }
    span.end();

    let span = setup.exported().remove(0);
    assert_eq!((span.attributes, span.dropped_attributes_count), (vec![KeyValue::new("count", 300)], 0));
}

#[test]
fn adopted_span_lasts_until_its_request_ends_and_is_exported_once() {
    let setup = Setup::new(Sampler::AlwaysOn);
    let tracer = &setup.0.tracer;
    let outer =
        Context::new().with_span(tracer.span_builder("outer").with_kind(SpanKind::Server).start(tracer));
    let attached = outer.clone().attach();
    let request = setup.start("/", false);
    drop(attached);
    outer.span().end();
    request.set_request_id("generated");
    request.note(&mut timeout(), true);

    let [span] = &setup.exported()[..] else { panic!("not one span") };
    assert_eq!(span.name, "outer");
    assert_eq!(attribute(span, "error.type").unwrap(), "timeout");
    assert_eq!(attribute(span, "lastwords.request.id").unwrap(), "generated");
}

#[test]
fn flush_exports_every_span_that_busy_threads_have_ended_once() {
    let setup = Setup::new(Sampler::AlwaysOn);
    let tracer = &setup.0.tracer;
    for count in [1, 40, 777] {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..count).for_each(|_| tracer.start("busy").end()));
            }
        });
        let ids: Vec<_> = setup.exported().iter().map(|span| span.span_context.span_id()).collect();
        assert_eq!((ids.len(), HashSet::<&SpanId>::from_iter(&ids).len()), (4 * count, 4 * count));
    }
}
