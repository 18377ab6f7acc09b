use proptest::prelude::*;

use super::*;

const MS: Nanos = MILLISECOND;
const IDLE: Event = Event::Timer(SEEN);
const SEEN: Observed = Observed {
    polling_for: None,
    panicking: false,
    still_for: 0,
    any_held: false,
    all_held: false,
    awake_since: 0,
    stuck_timeout: Some(5 * SECOND),
};

fn terms(budget: Nanos) -> Terms {
    Terms { budget: Budget::new(0, budget, NEVER), exempt: false, ..Terms::unlimited(Kind::Request, 0) }
}

fn blocked(time: Nanos) -> Event {
    Event::Timer(Observed { polling_for: Some(time), ..SEEN })
}

/// Gives the timer event whenever it is due, and returns the first action that is not about a sample.
fn run(state: &mut State, event: impl Fn(Nanos) -> Event) -> (Nanos, Action) {
    loop {
        let now = state.due();
        assert_ne!(now, NEVER, "nothing happens any more");
        match state.handle(event(now), now) {
            Action::None | Action::SampleDue { .. } => {}
            action => return (now, action),
        }
    }
}

#[test]
fn deadline_wakes_the_task_and_its_last_poll_decides() {
    let mut state = State::new(terms(SECOND));
    assert_eq!(run(&mut state, |_| IDLE), (SECOND, Action::Wake));
    let probe = Probe::Note(Cause::Timeout);
    assert_eq!(state.handle(Event::Poll, SECOND), Action::Probe(probe));
    assert!(state.clone().complete());
    assert_eq!(state.handle(Event::Probed(probe), SECOND), Action::Report(Cause::Timeout));
    assert!(!state.complete());
    assert_eq!(state.handle(Event::Poll, SECOND), Action::Reply);
}

#[test]
fn extension_in_the_last_poll_resumes_the_request() {
    let mut state = State::new(terms(SECOND));
    run(&mut state, |_| IDLE);
    state.handle(Event::Poll, SECOND);
    state.handle(Event::Extend(SECOND), SECOND);
    assert_eq!(state.handle(Event::Probed(Probe::Note(Cause::Timeout)), SECOND), Action::None);
    assert_eq!(run(&mut state, |_| IDLE), (2 * SECOND, Action::Wake));
}

#[test]
fn blocked_handler_is_answered_for_and_then_abandoned() {
    let mut state = State::new(terms(SECOND));
    assert_eq!(
        [(); 4].map(|()| run(&mut state, |now| Event::Timer(Observed {
            polling_for: Some(now),
            all_held: true,
            ..SEEN
        }))),
        [
            (SECOND, Action::Report(Cause::Timeout)),
            (SECOND, Action::Answer),
            (1500 * MS, Action::CloseIfUnanswered),
            (6 * SECOND, Action::Abandon { stuck: true }),
        ]
    );
}

#[test]
fn answer_may_wait_longer_for_a_runtime_that_is_only_busy() {
    let mut state = State::new(terms(SECOND));
    let patient = |now| Event::Timer(Observed { polling_for: Some(now), stuck_timeout: None, ..SEEN });
    assert_eq!([(); 3].map(|()| run(&mut state, patient))[2], (6 * SECOND, Action::CloseIfUnanswered));
}

#[test]
fn destructor_that_blocks_after_the_failure_is_answered_for() {
    let mut state = State::new(terms(SECOND));
    state.handle(Event::Fail(Cause::Panic), MS);
    assert_eq!(state.due(), NEVER);
    state.handle(Event::LongPoll, 9 * MS);
    assert_eq!(run(&mut state, blocked), (51 * MS, Action::Answer));
}

#[test]
fn task_that_is_never_polled_is_given_up_on() {
    let given_up_after = |still: bool, any_held, all_held| {
        let mut state = State::new(terms(SECOND));
        let seen = |now| {
            Event::Timer(Observed { still_for: if still { now } else { 0 }, any_held, all_held, ..SEEN })
        };
        let failed = std::iter::repeat_with(|| run(&mut state, seen)).find(|(_, it)| *it != Action::Wake);
        (failed.unwrap().0 - SECOND) / MS
    };
    assert_eq!(given_up_after(true, true, true), 10);
    assert_eq!(given_up_after(true, true, false), 250);
    assert_eq!(given_up_after(false, true, false), 1_000);
    assert_eq!(given_up_after(false, false, false), 5_000);
}

#[test]
fn samples_begin_at_a_tenth_or_a_second_and_are_at_most_twenty() {
    for (budget, first) in [(2 * SECOND, 200 * MS), (60 * SECOND, SECOND), (NEVER, SECOND)] {
        let (mut state, mut times) = (State::new(terms(budget)), Vec::new());
        while state.due() < budget {
            times.push(state.due());
            assert!(matches!(state.handle(IDLE, state.due()), Action::SampleDue { .. }));
        }
        assert!((first..first + 5 * MS).contains(&times[0]) && (18..=20).contains(&times.len()), "{times:?}");
    }
}

fn body(stall_timeout: Nanos) -> State {
    let mut state = State::new(Terms { stall_timeout, ..terms(SECOND) });
    state.handle(Event::BeginBody, 0);
    state
}

#[test]
fn body_stalls_only_while_it_is_what_is_waited_for() {
    let mut state = body(3 * SECOND);
    state.handle(Event::Pending, SECOND);
    assert_eq!(state.deadline(), 4 * SECOND);
    state.handle(Event::Progress, 2 * SECOND);
    assert_eq!(state.deadline(), NEVER);
    state.handle(Event::Pending, 60 * SECOND);
    assert_eq!(state.handle(IDLE, 63 * SECOND), Action::Wake);
    assert_eq!(state.handle(Event::Poll, 63 * SECOND), Action::Probe(Probe::Note(Cause::Stalled)));
}

#[test]
fn body_that_went_pending_after_the_watchdog_read_the_clock_is_not_late() {
    let mut state = body(3 * SECOND);
    state.handle(Event::Pending, SECOND + MS);
    assert_eq!(state.handle(IDLE, SECOND), Action::SampleDue { late: false });
}

#[test]
fn body_may_block_for_as_long_as_its_handler_could() {
    let mut state = body(NEVER);
    state.handle(Event::LongPoll, 0);
    assert_eq!(run(&mut state, blocked), (SECOND, Action::Report(Cause::Stalled)));
}

#[test]
fn drain_cuts_a_body_that_moves_and_one_that_is_not_read() {
    let mut state = body(NEVER);
    state.handle(Event::Cut, MS);
    assert_eq!(state.clone().handle(Event::Progress, MS), Action::Report(Cause::Shutdown));
    assert_eq!(state.handle(IDLE, MS), Action::Report(Cause::Shutdown));
}

#[test]
fn client_that_leaves_is_news_after_a_second_or_at_its_own_deadline() {
    let dropped = |terms, now| State::new(terms).handle(Event::Dropped { by_drain: false }, now);
    let noted = |cause| Action::Probe(Probe::Note(cause));
    let grpc = Terms { protocol: Protocol::Grpc, budget: Budget::new(0, 9 * SECOND, 300 * MS), ..terms(0) };
    assert_eq!(dropped(terms(9 * SECOND), 999 * MS), Action::ReportQuietly);
    assert_eq!(dropped(terms(9 * SECOND), SECOND), noted(Cause::Cancelled));
    assert_eq!(dropped(Terms { exempt: true, ..terms(NEVER) }, SECOND), Action::ReportQuietly);
    assert_eq!(dropped(grpc, 100 * MS), Action::ReportQuietly);
    assert_eq!(dropped(grpc, 290 * MS), noted(Cause::Timeout));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn request_ends_once_whatever_happens(
        steps in prop::collection::vec((0..14usize, 0..700 * MS, 0..300 * MS), 0..60),
    ) {
        let events = [
            IDLE, blocked(SECOND), Event::LongPoll, Event::SampleWanted, Event::Cut, Event::Poll, Event::Pending,
            Event::Probed(Probe::Note(Cause::Timeout)), Event::BeginBody, Event::Progress, Event::Fail(Cause::Panic),
            Event::Dropped { by_drain: false }, Event::Extend(SECOND),
        ];
        let terms = Terms { slow_after: 2 * SECOND, stall_timeout: SECOND, ..terms(3 * SECOND) };
        let (mut state, mut now, mut endings) = (State::new(terms), SECOND, 0);
        for (step, pause, lag) in steps {
            now += pause;
            // The first three are the watchdog's, whose time is that of its round's start.
            let at = if step < 3 { now - lag } else { now };
            endings += usize::from(match events.get(step).map(|event| state.handle(*event, at)) {
                Some(Action::Report(cause)) => cause != Cause::Slow,
                Some(action) => action == Action::ReportQuietly,
                None => state.complete(),
            });
            prop_assert_eq!(endings, usize::from(!state.is_open()));
            prop_assert!(!state.is_open() || state.due() <= state.deadline().max(now + 2 * TICK));
        }
    }
}
