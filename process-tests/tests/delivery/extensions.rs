//! The application's own exporters and instruments.

use crate::*;

#[test]
fn an_exporter_that_buffers_is_flushed_after_a_note_and_at_exit_and_then_shut_down() {
    let mut server = fixture("own_provider,buffering", &Collector::down()).start();
    server.logged(&format!("exporter wrote {}", time_out(&server)));
    let ordinary = server.get("/pid").trace_id;

    assert!(server.stop().success());
    server.logged_in_order(&[&format!("exporter wrote {ordinary}"), "exporter shut down"]);
}

#[test]
fn an_exporter_that_hangs_is_timed_out_and_tried_again() {
    let launch = fixture("own_provider,buffering,exporter_hangs", &Collector::down());
    let server = launch.env("OTEL_BSP_EXPORT_TIMEOUT", 200).start();
    let noted = time_out(&server);
    server.logged("no answer within 200ms");
    server.logged(&format!("exporter wrote {noted}"));
}

#[test]
fn the_applications_gauge_is_exported() {
    let collector = Collector::start();
    assert!(fixture("gauge", &collector).start().stop().success());
    assert!(collector.received.change(|it| it.metrics.iter().any(|metric| metric.name == "fixture.gauge")));
}

#[test]
fn a_gauge_that_blocks_or_panics_costs_only_the_applications_metrics() {
    for option in ["gauge_blocks", "gauge_panics"] {
        let collector = Collector::start();
        let mut server = fixture(option, &collector).set("flush_timeout", 3).start();
        server.logged(&time_out(&server));

        assert!(server.stop().success());
        assert_eq!(highest(&collector, "lastwords.timeouts"), Some(1), "{option}");
        assert!(server.logged("the application's metrics were not flushed: ").contains("callback"));
    }
}
