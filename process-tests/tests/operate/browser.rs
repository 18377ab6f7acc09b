//! The page in Chromium. With `SCREENSHOT` set to an absolute path, the first test takes docs/pages.png.

use std::{env, process::Command};

use crate::*;

/// The document as Chromium has parsed it, after any script has run.
fn dom(url: &str, more_flags: &[String]) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium");
    chromium.env("HOME", profile.path()).arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--no-proxy-server", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    chromium.arg("--host-resolver-rules=MAP shop.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    String::from_utf8(chromium.args(more_flags).arg(url).output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs chromium"]
fn page_shows_what_hangs_and_what_hung() {
    let server = service().set("service_timeout", 1).start();
    let mut total = 1;
    server.get("/panic/no%20such%20account");
    for count in [1, 3, 8, 14] {
        let _waiting = send(&server, "/balance/7", count);
        total += count;
        noted(server.probes(), total);
    }
    server.get("/patience");
    let _waiting = [send(&server, "/balance/7", 37), send(&server, "/export", 3), send(&server, "/block", 1)];
    for (marker, count) in [("POOL", 37), ("ROW", 3), ("BLOCK", 1)] {
        in_flight(server.probes(), marker, count);
    }

    let page = dom(&format!("http://{}/stacks", server.probes()), &[]);
    if let Ok(picture) = env::var("SCREENSHOT") {
        // Without the path of this checkout.
        let copy = tempfile::NamedTempFile::with_suffix(".html").unwrap();
        std::fs::write(&copy, page.replace(concat!(env!("CARGO_MANIFEST_DIR"), "/"), "")).unwrap();
        let flags = ["--window-size=1100,860", "--hide-scrollbars", &format!("--screenshot={picture}")];
        dom(&format!("file://{}", copy.path().display()), &flags.map(str::to_owned));
    }
    let (stacks, notes) = page.split_once("27 notes so far").expect(&page);
    let pool = format!("operate.rs:{})", line("POOL"));
    assert!(
        stacks.contains("41 in flight now") && stacks.contains(">37</b>") && stacks.contains(&pool),
        "{page}"
    );
    assert!(notes.contains(">26</b>") && notes.contains(&pool) && notes.contains("<path d=\"M"), "{page}");
    assert!(!["<script", "<link", "src=", "url("].iter().any(|load| page.contains(load)), "{page}");

    let page = dom(&format!("http://{}/notes", server.probes()), &[]);
    assert!(page.find("notes so far").unwrap() < page.find("in flight now").unwrap());
}

#[test]
#[ignore = "needs chromium"]
fn markup_from_a_request_stays_text() {
    let server = service().start();
    for route in ["job", "panic"] {
        server.get(&format!("/{route}/%3C%2Fpre%3E%3Cmark%3E%26lt;"));
    }
    in_flight(server.probes(), "JOB", 1);
    noted(server.probes(), 1);

    let page = dom(&format!("http://{}/stacks", server.probes()), &[]);
    let (stacks, notes) = page.split_once("notes so far").expect(&page);
    let text = "&lt;/pre&gt;&lt;mark&gt;&amp;lt;";
    assert!(stacks.contains(text) && notes.contains(text) && !page.contains("<mark"), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn browser_that_came_under_a_foreign_name_is_refused() {
    let server = service().start();
    let page = dom(&format!("http://shop.example:{}/stacks", server.probes().port()), &[]);
    assert!(page.contains("not served under that host name") && !page.contains("in flight"), "{page}");
}
