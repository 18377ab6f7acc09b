use std::time::Duration;

use super::{Capture, Symbols, select};
use crate::{
    note::{Cause, Frame, Note},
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

#[test]
fn branches_come_in_the_order_of_the_source() {
    let branch = |line| vec![frame("app::f", "src/main.rs", line), frame("app::f", "src/main.rs", 30)];
    let mut branches = select::readable([branch(20), branch(10), branch(20)].into_iter());
    select::sort_branches(&mut branches);

    assert_eq!(branches.iter().map(|branch| branch[0].line).collect::<Vec<_>>(), [Some(10), Some(20)]);
}
