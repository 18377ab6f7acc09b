use super::*;

fn uri(signal: Signal, options: &[(&str, &str)]) -> String {
    configure(signal, options).unwrap().config.uri.to_string()
}

fn refusal(options: &[(&str, &str)]) -> String {
    configure(Signal::Traces, options).unwrap_err().to_string()
}

#[test]
fn only_the_general_endpoint_gets_the_signals_path() {
    assert_eq!(uri(Signal::Traces, &[]), "http://localhost:4318/v1/traces");
    let options = [("ENDPOINT", " https://a.test/otlp/?k=v "), ("LOGS_ENDPOINT", "http://[::1]:9")];
    assert_eq!(uri(Signal::Metrics, &options), "https://a.test/otlp/v1/metrics?k=v");
    assert_eq!(uri(Signal::Logs, &options), "http://[::1]:9/");
}

#[test]
#[cfg(feature = "otlp-grpc")]
fn a_grpc_endpoint_without_a_scheme_is_secure_unless_told_otherwise() {
    let grpc = |url, insecure| {
        uri(Signal::Logs, &[("PROTOCOL", "gRPC"), ("ENDPOINT", url), ("INSECURE", insecure)])
            .trim_end_matches('/')
            .to_owned()
    };
    assert_eq!(grpc("", ""), "http://localhost:4317");
    assert_eq!(grpc("a.test:4317", ""), "https://a.test:4317");
    assert_eq!(grpc("a.test:4317", "true"), "http://a.test:4317");
    assert_eq!(grpc("https://a.test", "true"), "https://a.test");
}

#[test]
fn the_exporter_variable_switches_one_signal_off() {
    let on = |signal, value| {
        Endpoint::from_vars(signal, &Vars::of(&[("OTEL_LOGS_EXPORTER", value)]))
            .ok()
            .map(|found| found.is_some())
    };
    assert_eq!(on(Signal::Logs, "None"), Some(false));
    assert_eq!(on(Signal::Traces, "none"), Some(true));
    assert_eq!(on(Signal::Logs, "console, otlp"), Some(true));
    assert_eq!(on(Signal::Logs, "jaeger"), Some(true));
}

#[test]
fn a_bad_endpoint_is_refused_by_name() {
    let urls = ["a.test:4318", "ftp://a.test", "http://", "http://:1", "http://a:x", "http://a:70000", "a b"];
    for (name, value) in urls.map(|url| ("ENDPOINT", url)) {
        let message = refusal(&[(name, value)]);
        assert!(message.starts_with(&format!("OTEL_EXPORTER_OTLP_{name}={value:?}: ")), "{message}");
    }
}

#[test]
fn a_bad_value_gives_way_to_the_general_one_or_the_default() {
    let options =
        [("PROTOCOL", "udp"), ("TRACES_COMPRESSION", "lz4"), ("COMPRESSION", "gzip"), ("TIMEOUT", "1s")];
    let config = configure(Signal::Traces, &options).unwrap().config;
    assert_eq!((config.uri.port_u16(), config.timeout.as_secs()), (Some(4318), 10));
    assert_eq!(config.compression, Some(opentelemetry_otlp::Compression::Gzip));
}

#[test]
fn secrets_are_never_shown() {
    let messages = [
        refusal(&[("ENDPOINT", "https://me:secret@a.test")]),
        refusal(&[("ENDPOINT", "me:secret@a.test")]),
        refusal(&[("ENDPOINT", "ftp://a.test/?to=a@b&key=secret")]),
        refusal(&[("HEADERS", "a=secret,Bearer secret")]),
        refusal(&[("HEADERS", "a=secret%0A1")]),
        refusal(&[("ENDPOINT", "https://a.test"), ("CLIENT_KEY", "-----BEGIN secret")]),
        format!("{:?}", endpoint("https://a.test/?key=secret", &[("HEADERS", "a=secret")])),
    ];
    for message in messages {
        assert!(!message.contains("secret"), "{message}");
    }
}
