use proptest::prelude::*;

use super::{
    Budget, Fault,
    headers::{grpc_timeout, queued},
};
use crate::util::clock::{MILLISECOND, NEVER, Nanos, SECOND};

const NOW: Nanos = 1_700_000_010 * SECOND;

#[test]
fn stamps_are_read_as_proxies_write_them() {
    for (writer, stamp, microseconds) in [
        ("nginx, t=${msec}", "t=1700000000.250", 9_750_000),
        ("nginx, ${msec}", "1700000000.250", 9_750_000),
        ("Heroku", "1700000000250", 9_750_000),
        ("Apache, %t", "t=1700000000250001", 9_749_999),
        ("Apache, %t %D", "t=1700000000250001 D=412", 9_749_999),
        ("HAProxy, t=%Ts", "t=1700000000", 10_000_000),
        ("HAProxy, t=%Ts%ms", "t=1700000000025", 9_975_000),
        ("HAProxy, date and date_us", "t=1700000000250001", 9_749_999),
        ("the same, early in a second", "t=170000000025001", 9_974_999),
        ("the same, at its start", "t=17000000007", 9_999_993),
        ("nanoseconds", "1700000000250001000", 9_749_999),
        ("two proxies", " t=1700000000.250, t=1700000009.000", 9_750_000),
    ] {
        assert_eq!(queued(stamp.as_bytes(), NOW), Some(microseconds * 1_000), "{writer}");
    }
}

#[test]
fn garbled_and_future_stamps_are_ignored() {
    let stamps = [
        "",
        "t=",
        "0",
        "12",
        "soon",
        "-1700000000",
        "+700000000",
        "t=t=1700000000",
        "1700000000.2.5",
        "1.7e9",
        "0000000000000",
        "170000000é0",
        "1700000010.001",
        "9999999999999999999",
        "17000000000000000000000000",
        "14/Nov/2023:22:13:20.250",
    ];
    for stamp in stamps {
        assert_eq!(queued(stamp.as_bytes(), NOW), None, "{stamp}");
    }
    assert_eq!(queued(b"1700000000\xff", NOW), None);
}

#[test]
fn grpc_timeout_has_up_to_eight_digits_and_a_unit() {
    for (value, expected) in [
        ("2H", 7200 * SECOND),
        ("2M", 120 * SECOND),
        ("2S", 2 * SECOND),
        ("2m", 2 * MILLISECOND),
        ("2u", 2_000),
        ("00000002n", 2),
        ("0S", 0),
        ("99999999H", NEVER),
    ] {
        assert_eq!(grpc_timeout(value.as_bytes()), Some(expected), "{value}");
    }
    for value in ["", "S", "2", "2s", "-2S", "+2S", "2.5S", "2 S", "123456789n"] {
        assert_eq!(grpc_timeout(value.as_bytes()), None, "{value}");
    }
}

/// A budget of 1,000 that started at 0, and waited for its body in these periods.
fn uploaded(waits: &[(Nanos, Option<Nanos>)]) -> Budget {
    let mut budget = Budget::new(0, 1000, NEVER);
    for (from, until) in waits {
        budget.set_waiting(true, *from);
        until.iter().for_each(|until| budget.set_waiting(false, *until));
    }
    budget
}

#[test]
fn fault_follows_the_time_spent_waiting_for_the_body() {
    for (waits, fault) in [
        (&[][..], Fault::Server),
        (&[(0, Some(50))], Fault::Server),
        (&[(990, None)], Fault::Server),
        (&[(0, Some(51))], Fault::Shared),
        (&[(0, Some(30)), (100, Some(130))], Fault::Shared),
        (&[(0, Some(999))], Fault::Upload),
        (&[(900, None)], Fault::Upload),
    ] {
        assert_eq!(uploaded(waits).fault(1000), fault, "{waits:?}");
    }
}

#[test]
fn headers_do_not_cut_an_exempt_request() {
    assert_eq!(Budget::new(5, NEVER, 10).deadline(), NEVER);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_form_of_a_stamp_gives_the_same_wait(
        milliseconds in 1_000_000_000_000..NOW / MILLISECOND,
        prefix in "(t=)?",
    ) {
        let fractional = format!("{}.{:03}", milliseconds / 1000, milliseconds % 1000);
        let whole = ["", "000", "000000"].map(|zeros| format!("{milliseconds}{zeros}"));
        for stamp in whole.iter().chain([&fractional]) {
            let wait = queued(format!("{prefix}{stamp}").as_bytes(), NOW);
            prop_assert_eq!(wait, Some(NOW - milliseconds * MILLISECOND));
        }
    }

    #[test]
    fn no_header_overflows(
        value in prop_oneof![
            any::<Vec<u8>>(),
            "(t=)?-?[0-9]{0,22}(\\.[0-9]{0,30})?[HMSmun]?".prop_map(String::into_bytes),
        ],
        now: Nanos,
    ) {
        prop_assert!(queued(&value, now).is_none_or(|wait| wait < now));
        prop_assert!(grpc_timeout(&value).is_none() || value.trim_ascii().len() <= 9);
    }

    #[test]
    fn timeout_counts_only_if_the_handler_had_its_budget(
        granted in 1..2000u64,
        ceiling in 0..4000u64,
        mut turns in prop::collection::vec(0..2000u64, 0..6),
    ) {
        let mut budget = Budget::new(0, granted, ceiling);
        let deadline = budget.deadline();
        turns.retain(|at| *at < deadline);
        turns.sort_unstable();
        turns.iter().enumerate().for_each(|(turn, at)| budget.set_waiting(turn % 2 == 0, *at));
        let waited: Nanos = turns.chunks(2).map(|wait| wait.get(1).unwrap_or(&deadline) - wait[0]).sum();

        prop_assert_eq!(deadline, granted.min(ceiling));
        prop_assert_eq!(budget.fault(deadline) == Fault::Server, ceiling >= granted && waited * 20 <= granted);
        prop_assert_eq!(budget.full_deadline(deadline) - waited, granted);
    }

    #[test]
    fn unmetered_body_is_never_the_servers_fault_whatever_budget_a_route_sets(
        first in prop_oneof![1..2000u64, Just(NEVER)],
        granted in 1..2000u64,
    ) {
        let mut budget = Budget::new(0, first, NEVER);
        budget.suspect_upload();
        budget.granted = granted;

        prop_assert_eq!(budget.fault(granted), Fault::Shared);
        // The upload may have ended just before the deadline.
        prop_assert_eq!(budget.full_deadline(granted), 2 * granted);
    }
}
