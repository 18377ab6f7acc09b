//! The command line.

use std::time::Duration;

use humantime::parse_duration;
use lastwords::BoxError;

pub const HELP: &str = "\
Usage: cargo run -p repro -- [FLAGS]

  --case NAME          kill, first, nth, blocked, deadlock, storm; repeatable    [all]
  --nth N              the timeout on which the worker quits in the nth case     [3]
  --timeout TIME       the time a request has, such as 500ms or 2s               [1s]
  --patience TIME      how long to wait for an answer, and then for its trace    [4 timeouts]
  --batch-delay TIME   how often spans are exported; the SDK uses 5s             [timeout / 4]

With `--features forward` before the `--`, the traces also go to OTEL_EXPORTER_OTLP_ENDPOINT.
OTEL_EXPORTER_OTLP_PROTOCOL and OTEL_EXPORTER_OTLP_HEADERS apply.
";

pub struct Options {
    pub cases: Vec<String>,
    pub nth: u32,
    pub timeout: Duration,
    pub patience: Duration,
    pub batch_delay: Duration,
}

impl Options {
    /// `None` if the user asked for help.
    pub fn from_args() -> Result<Option<Self>, BoxError> {
        let mut args = pico_args::Arguments::from_env();
        if args.contains(["-h", "--help"]) {
            return Ok(None);
        }
        let timeout = args.opt_value_from_fn("--timeout", parse_duration)?.unwrap_or(Duration::from_secs(1));
        if !(Duration::from_millis(100)..=Duration::from_secs(600)).contains(&timeout) {
            return Err("--timeout must be between 100ms and 10m".into());
        }
        let options = Self {
            cases: args.values_from_str("--case")?,
            nth: args.opt_value_from_str("--nth")?.unwrap_or(3),
            timeout,
            patience: args.opt_value_from_fn("--patience", parse_duration)?.unwrap_or(timeout * 4),
            // Well under the timeout, so that a trace that is missing was lost and not merely queued.
            batch_delay: args.opt_value_from_fn("--batch-delay", parse_duration)?.unwrap_or(timeout / 4),
        };
        if options.nth == 0 {
            return Err("--nth must be at least 1".into());
        }
        match args.finish().first() {
            Some(unknown) => Err(format!("unknown argument {unknown:?}; try --help").into()),
            None => Ok(Some(options)),
        }
    }
}
