//! The examples' own pages in Chromium, whose console goes to its stderr.

use std::path::Path;

use crate::{patient, support::*};

const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-logging=stderr",
];

/// The page logs `greeting` with a worker's process id, and `farewell` on the notice.
fn page_moves_to_the_next_worker(example: &str, greeting: &str, farewell: &str) {
    let (server, profile) = (patient(example).spawn(), tempfile::tempdir().unwrap());
    let mut launch = Launch::program(Path::new("chromium")).env("HOME", profile.path().display());
    launch.0.args(FLAGS).args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    // With no port for a debugger, a headless browser may quit once the page has loaded.
    launch.0.arg("--remote-debugging-port=0").arg(format!("--user-data-dir={}", profile.path().display()));
    launch.0.arg(format!("http://{}/", server.address()));
    let browser = launch.spawn();
    let worker = |text: &str| text.split_once('"')?.0.parse::<u32>().ok();

    let old = worker(&browser.logged(greeting)).unwrap();
    server.signal(Signal::HUP);
    browser.logged(farewell);
    let new = eventually("the page to reconnect", || {
        worker(browser.log().split_once(farewell)?.1.split_once(greeting)?.1)
    });
    assert_ne!(new, old);
    eventually("the worker to go", || (!alive(old)).then_some(()));
}

#[test]
#[ignore = "needs chromium"]
fn event_source_sees_the_notice_and_reconnects() {
    page_moves_to_the_next_worker("events", "tick from worker ", "the worker is leaving: signal");
}

#[test]
#[ignore = "needs chromium"]
fn websocket_sees_1012_and_reconnects() {
    page_moves_to_the_next_worker("websocket", "hello from worker ", "closed with 1012: signal");
}
