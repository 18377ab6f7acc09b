# An OpenTelemetry Collector that prints what it receives: otelcol --config otel-collector.yaml
# docs/collector.md shows how to run it in a container and how to add a backend.

receivers:
  otlp:
    protocols:
      # The receiver asks for no credentials, so it stays on loopback unless COLLECTOR_HOST says otherwise.
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:4318

processors:
  batch:

exporters:
  debug:
    # A note is in a span's attributes and events, and only this level prints the events.
    verbosity: detailed

  # To use it, uncomment it and add otlp_http/honeycomb to each pipeline's exporters.
  # otlp_http/honeycomb:
  #   endpoint: https://api.honeycomb.io
  #   headers:
  #     x-honeycomb-team: ${env:HONEYCOMB_API_KEY}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [debug]
    metrics:
      receivers: [otlp]
      processors: [batch]
      exporters: [debug]
    logs:
      receivers: [otlp]
      processors: [batch]
      exporters: [debug]
