//! Release folders behind a link, and successors that do not boot.

use std::{fs, os::unix::fs::symlink, path::Path};

use tempfile::TempDir;

use crate::*;

/// The folders `1` and `2`, each with the program and a file `release`, and the link `current` to `1`.
struct Releases(TempDir);

impl Releases {
    fn new() -> Self {
        let releases = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for release in ["1", "2"] {
            let folder = releases.0.path().join(release);
            fs::create_dir(&folder).unwrap();
            fs::hard_link(example("fixture-operate"), folder.join("app")).unwrap();
            fs::write(folder.join("release"), release).unwrap();
        }
        releases.switch("1");
        releases
    }

    fn switch(&self, release: &str) {
        symlink(release, self.0.path().join("next")).unwrap();
        fs::rename(self.0.path().join("next"), self.0.path().join("current")).unwrap();
    }

    fn launch(&self, script: &str) -> Launch {
        let mut launch = configured(Launch::program(Path::new("sh"))).env("ROOT", self.0.path().display());
        launch.0.args(["-c", script]).current_dir(self.0.path());
        launch
    }
}

/// The releases of the worker's program and of its folder.
fn running(server: &Server) -> [String; 2] {
    let program = fs::read_link(format!("/proc/{}/exe", server.worker())).unwrap();
    [program.parent().unwrap().file_name().unwrap().display().to_string(), server.get("/release").body]
}

#[test]
fn hup_follows_a_switched_link_to_the_program_and_the_folder() {
    for (script, folder) in [
        ("cd current && exec ./app", "2"),
        ("cd current && exec $ROOT/current/app", "2"),
        // As systemd starts it, with a `WorkingDirectory` and no `PWD`.
        ("cd current && exec env -u PWD $ROOT/current/app", "2"),
        ("cd 1 && exec $ROOT/current/app", "1"),
    ] {
        let releases = Releases::new();
        let server = releases.launch(script).start();
        let old = server.worker();
        releases.switch("2");
        server.signal(Signal::HUP);
        server.replaced(old);
        assert_eq!(running(&server), ["2", folder], "{script}");
    }
}

#[test]
fn release_that_does_not_boot_leaves_successors_in_the_old_folder() {
    let releases = Releases::new();
    let server = releases.launch("cd current && exec ./app").env("FAIL_IF", "broken").start();
    fs::write(releases.0.path().join("2/broken"), "").unwrap();
    releases.switch("2");
    server.signal(Signal::HUP);
    server.logged("does not boot");

    let old = server.worker();
    signal(old, Signal::TERM);
    server.replaced(old);
    assert_eq!(running(&server), ["1", "1"]);
}

#[test]
fn hup_says_when_the_program_has_not_changed() {
    let server = service().start();
    server.signal(Signal::HUP);
    assert!(server.logged("reloading from ").ends_with("which is the program that runs already"));
}

#[test]
fn failing_replacements_show_on_status_and_in_a_metric_until_one_boots() {
    let (collector, folder) = (Collector::start(), TempDir::new().unwrap());
    let flag = folder.path().join("broken");
    let launch = service().exporting(&collector).env("OTEL_METRIC_EXPORT_INTERVAL", 50);
    let server = launch.env("FAIL_IF", flag.display()).start();
    let old = server.worker();
    fs::write(&flag, "").unwrap();
    signal(old, Signal::TERM);

    until("two failures", || server.status()["failed_boots"].as_u64() >= Some(2));
    assert_eq!(server.status()["boot_error"], "the port is taken");
    let counted = collector.received.wait(|received| {
        let mut exits = received.metrics.iter().filter(|metric| metric.name == "lastwords.worker.exits");
        exits.any(|metric| format!("{metric:?}").contains("boot_failed")).then_some(())
    });
    assert!(counted.is_some());

    fs::remove_file(&flag).unwrap();
    server.replaced(old);
    let status = server.status();
    assert!(status["failed_boots"] == 0 && status["boot_error"].is_null(), "{status}");
}
