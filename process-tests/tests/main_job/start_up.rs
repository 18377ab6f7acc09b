use std::net::TcpListener;

use crate::support::*;

fn refusal(launch: Launch) -> String {
    let mut server = launch.spawn();
    assert_eq!(server.exit().code(), Some(1));
    let log = server.log();
    assert_eq!(log.lines().count(), 1, "{log}");
    log
}

#[test]
fn bad_setting_stops_start_up_with_its_name_and_value() {
    let log = refusal(Launch::example("sleepy").set("service_timeout", "fifteen"));
    assert!(log.contains(r#"LASTWORDS_SERVICE_TIMEOUT="fifteen""#), "{log}");
}

#[test]
fn address_in_use_stops_start_up() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    for setting in ["listen", "health_listen"] {
        let log = refusal(Launch::example("sleepy").set(setting, address));
        assert!(log.contains(&format!("cannot listen on {address} ({setting})")), "{log}");
    }
}

#[test]
fn bad_endpoint_stops_start_up() {
    let launch = Launch::example("sleepy").env("OTEL_TRACES_EXPORTER", "otlp");
    let log = refusal(launch.env("OTEL_EXPORTER_OTLP_ENDPOINT", "not a url"));
    assert!(log.contains("OTEL_EXPORTER_OTLP_ENDPOINT"), "{log}");
}

#[test]
fn unknown_variable_and_conflicting_settings_are_warned_of_once() {
    let launch =
        Launch::example("sleepy").set("servce_timeout", 1).set("term_on_timeout", 1).set("wait_timeout", 1);
    let mut server = launch.start();
    server.stop();
    assert_eq!(server.log().matches("LASTWORDS_SERVCE_TIMEOUT is not a setting").count(), 1);
    assert_eq!(server.log().matches("wait_timeout is not longer than service_timeout").count(), 1);
}
