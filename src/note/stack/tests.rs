use std::time::Duration;

use super::{Capture, Position, Symbols, select};
use crate::{
    note::{Cause, Frame, Note, WaitingOn, wait::location},
    sys::unwind,
};

fn frame(function: &str, file: &str, line: u32) -> Frame {
    Frame { function: function.into(), file: Some(file.into()), line: Some(line), application: false }
}

#[test]
#[cfg(target_os = "linux")]
fn note_goes_with_offsets_when_symbols_are_late_or_their_thread_has_failed() {
    for failed in [false, true] {
        let (mut symbols, questions) = Symbols::without_thread();
        let _never_answered = (!failed).then_some(questions);
        let mut note = Note::new(Cause::Panic, None, Duration::ZERO);
        Capture::Taken(vec![unwind::here()]).write(&mut note, &mut symbols, || !failed);

        assert!(note.stacks[0].iter().all(|frame| frame.function.contains("+0x")), "{note}");
    }
}

#[test]
fn packages_are_told_from_the_application_wherever_they_are_kept() {
    for (file, application) in [
        ("/home/me/.cargo/registry/src/index-1/sqlx-0.8.0/src/pool.rs", false),
        ("/usr/local/cargo/git/checkouts/sqlx-1/abc/src/pool.rs", false),
        ("/app/vendor/sqlx/src/pool.rs", false),
        ("/rustc/abc/library/std/src/thread/mod.rs", false),
        ("/app/native/driver.c", false),
        ("/app/src/vendor/orders.rs", true),
        ("/app/crates/db/src/lib.rs", true),
        ("src/main.rs", true),
    ] {
        let stacks = select::readable([vec![frame("any::function", file, 1)]].into_iter());
        assert_eq!(stacks[0][0].application, application, "{file}");
    }
}

const TOKIO: &str = "/cargo/registry/src/index/tokio-1.55.1/src";
const SQLX: &str = "/cargo/registry/src/index/sqlx-core-0.9.1/src";

fn library(package: &str, file: &str) -> Frame {
    frame(file, &format!("{package}/{file}.rs"), 1)
}

fn own(line: u32) -> Frame {
    frame("app::f", "src/main.rs", line)
}

/// What each branch waits on, and its innermost line.
fn branches<const N: usize>(stacks: [Vec<Frame>; N]) -> Vec<(WaitingOn, u32)> {
    let branches = select::branches(&Position::Awaiting(Vec::new()), stacks.into_iter());
    branches.iter().map(|branch| (branch.on, location(&branch.frames).unwrap().line.unwrap())).collect()
}

#[test]
fn branches_come_once_and_in_the_order_of_the_source() {
    let branch = |line| vec![library(TOKIO, "time/sleep"), own(line), own(30)];
    assert_eq!(
        branches([branch(20), branch(10), branch(20)]),
        [(WaitingOn::Timer, 10), (WaitingOn::Timer, 20)]
    );
}

#[test]
fn primitive_is_told_from_the_semaphore_that_it_is_built_on() {
    for (above, on) in [
        ("sync/semaphore", WaitingOn::Semaphore),
        ("sync/mutex", WaitingOn::Lock),
        ("sync/rwlock", WaitingOn::Lock),
        ("sync/mpsc/bounded", WaitingOn::Channel),
    ] {
        assert_eq!(
            branches([vec![library(TOKIO, "sync/batch_semaphore"), library(TOKIO, above), own(1)]]),
            [(on, 1)]
        );
    }
}

#[test]
fn timer_and_close_signal_that_guard_a_pool_are_not_the_answer() {
    let pool = [library(TOKIO, "sync/batch_semaphore"), library(SQLX, "sync"), library(SQLX, "pool/inner")];
    let guard = vec![library(TOKIO, "time/sleep"), library(SQLX, "rt/mod"), library(SQLX, "query"), own(7)];
    let closed = vec![library("/cargo/registry/src/index/event-listener-5.4.2/src", "lib"), own(7)];
    let stacks = [guard, closed, [&pool[..], &[library(SQLX, "query"), own(7)]].concat()];

    let [only] = &select::branches(&Position::Awaiting(Vec::new()), stacks.into_iter())[..] else { panic!() };
    assert_eq!(only.on, WaitingOn::Semaphore);
    assert_eq!(
        Vec::from_iter(only.frames.iter().map(|frame| &*frame.function)),
        ["pool/inner", "query", "app::f"]
    );
}

#[test]
fn names_read_the_same_under_either_mangling() {
    for (mangled, plain) in [
        ("shop::pay::{{closure}}::{{closure}}", "shop::pay"),
        ("shop::pay::{closure#0}::{closure#12}", "shop::pay"),
        ("<tokio::sync::Mutex<()>>::lock::{closure#0}", "tokio::sync::Mutex<()>::lock"),
        ("shop::retry::<shop::pay::{closure#0}>::{closure#1}", "shop::retry::<shop::pay>"),
        ("<shop::Cart as core::ops::Drop>::drop", "<shop::Cart as core::ops::Drop>::drop"),
    ] {
        assert_eq!(super::select::plain_name(mangled), plain);
    }
}

#[test]
fn thread_that_was_taking_a_stack_for_us_is_not_shown_as_computing() {
    let position = Position::Blocked { stack: Vec::new(), asleep: false, futex: None };
    let unwinding = frame("walk", concat!(env!("CARGO_MANIFEST_DIR"), "/src/sys/unwind.rs"), 1);
    assert_eq!(select::branches(&position, [vec![own(10)]].into_iter()).len(), 1);
    assert!(select::branches(&position, [vec![unwinding, own(10)]].into_iter()).is_empty());
}
