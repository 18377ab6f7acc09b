//! Runs the reproduction, and checks what it prints.

use std::{env, process::Command};

/// What the reproduction printed for one case.
struct Output(String);

impl Output {
    /// `REPRO_TEST_FLAGS` gives an emulated machine more time.
    fn of(case: &str) -> Self {
        let flags = env::var("REPRO_TEST_FLAGS").unwrap_or("--patience 10s".into());
        let mut command = Command::new(env!("CARGO_BIN_EXE_repro"));
        command.env_remove("OTEL_EXPORTER_OTLP_ENDPOINT").args(["--case", case]).args(flags.split(' '));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8(output.stdout).unwrap();
        println!("{text}");
        Self(text)
    }

    /// The table's rows, from the column `client got` on and without its times.
    fn rows(&self) -> Vec<String> {
        let mut lines = self.0.lines().skip_while(|line| !line.starts_with("case "));
        let column = lines.next().unwrap().find("client got").unwrap();
        let row = |line: &str| {
            let cells = line[column..].split("  ").map(str::trim).filter(|cell| !cell.is_empty());
            cells.map(|cell| cell.split(" at ").next().unwrap()).collect::<Vec<_>>().join(" | ")
        };
        lines.skip(1).take_while(|line| !line.is_empty()).map(row).collect()
    }

    /// Whether the last trace, which is that of lastwords, names a line that holds `code`.
    fn is_stuck_at(&self, code: &str) -> bool {
        self.0
            .lines()
            .last()
            .is_some_and(|line| line.starts_with("  stuck at app.rs:") && line.contains(code))
    }
}

#[test]
fn trace_survives_sigkill_only_with_lastwords() {
    let output = Output::of("kill");
    assert_eq!(output.rows(), ["hang-up | 0 of 1 | fresh worker", "hang-up | 1 of 1 | fresh worker"]);
}

#[test]
fn first_timeout_is_answered_and_traced_only_with_lastwords() {
    let output = Output::of("first");
    assert_eq!(output.rows(), ["hang-up | 0 of 1 | fresh worker", "503 | 1 of 1 | fresh worker"]);
    assert!(output.is_stuck_at("tokio::time::sleep"));
}

#[test]
fn nth_timeout_is_answered_and_traced_only_with_lastwords() {
    let output = Output::of("nth");
    assert_eq!(output.rows(), ["2× 503, hang-up | 2 of 3 | fresh worker", "3× 503 | 3 of 3 | fresh worker"]);
}

#[test]
fn blocked_handler_times_out_only_with_lastwords() {
    let output = Output::of("blocked");
    assert_eq!(output.rows(), ["200 | 1 of 1 | same worker", "503 | 1 of 1 | fresh worker"]);
    assert!(output.is_stuck_at("std::thread::sleep"));
}

#[test]
fn deadlock_is_answered_with_its_line_only_with_lastwords() {
    let output = Output::of("deadlock");
    let rows = output.rows();
    // The ordinary worker goes on answering unless the blocked thread was the one that drove its sockets.
    assert!(rows[0].starts_with("nothing | 0 of 1 | "));
    assert_eq!(rows[1], "503 | 1 of 1 | fresh worker");
    assert!(output.is_stuck_at("LEDGER.lock()"));
}

#[test]
fn storm_costs_other_requests_nothing_only_with_lastwords() {
    let output = Output::of("storm");
    let rows = output.rows();
    assert_eq!(rows[0], "50× nothing | 0 of 50 | no answer");
    assert!(rows[1].ends_with("nothing"));
    assert_eq!(rows[2..], ["50× 503 | 50 of 50 | fresh worker", "20× 200"]);
    assert!(output.is_stuck_at("LEDGER.lock()"));
}
