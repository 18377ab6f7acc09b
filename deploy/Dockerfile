# A small image whose notes still name files and lines. From the application's workspace:
#
#   docker build --build-arg BIN=my-app -f Dockerfile .
#
# List `target` in .dockerignore.
FROM rust:1.95-bookworm AS build
ARG BIN=app
WORKDIR /src
COPY . .
# These override the manifest's profile, where `strip` would remove the lines.
ENV CARGO_PROFILE_RELEASE_DEBUG=line-tables-only CARGO_PROFILE_RELEASE_STRIP=none
RUN cargo build --release --locked --bin "$BIN" \
 && objcopy --compress-debug-sections=zlib "target/release/$BIN" /app

FROM debian:bookworm-slim
# For an OTLP endpoint with TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /app /usr/local/bin/app
USER 10001
ENV LASTWORDS_LISTEN=0.0.0.0:3000 LASTWORDS_HEALTH_LISTEN=0.0.0.0:3001
EXPOSE 3000 3001
# No shell in between, so that the supervisor gets the stop signal.
ENTRYPOINT ["/usr/local/bin/app"]
