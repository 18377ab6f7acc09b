use std::{ffi::OsString, time::Duration};

use proptest::prelude::*;

use super::{LIVE, PREFIX, Settings, for_each_setting};
use crate::Error;

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $kind:ident = $default:expr;)*) => {
        const NAMES: &[&str] = &[$(stringify!($name)),*];
    };
}
for_each_setting!(names);

const BOUNDS: [&str; 5] =
    ["notice_timeout", "drain_timeout", "hook_timeout", "flush_timeout", "stop_timeout"];

fn variable(name: &str) -> String {
    format!("{PREFIX}{}", name.to_uppercase())
}

fn read_over(settings: Settings, name: &str, value: impl Into<OsString>) -> Result<Settings, Error> {
    Ok(settings.with_variables([(variable(name).into(), value.into())].into_iter())?.0)
}

fn read(name: &str, value: impl Into<OsString>) -> Result<Settings, Error> {
    read_over(Settings::new(), name, value)
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn durations_read_as_people_type_them() {
    for (text, milliseconds) in [
        ("15", 15_000),
        ("0.5", 500),
        (".5", 500),
        ("500ms", 500),
        ("500 ms", 500),
        ("1.5s", 1_500),
        ("15 seconds", 15_000),
        ("2m", 120_000),
        ("2M", 120_000),
        ("2min", 120_000),
        ("1m 30s", 90_000),
        ("1m30s", 90_000),
        ("  1m  30s\n", 90_000),
        ("1h", 3_600_000),
    ] {
        let read = read("service_timeout", text).unwrap().service_timeout;
        assert_eq!(read, Some(Duration::from_millis(milliseconds)), "{text:?}");
    }
}

#[test]
fn off_false_and_zero_switch_a_feature_off() {
    for text in ["off", "OFF", "False", "0", " off "] {
        let over = |settings, name| read_over(settings, name, text).unwrap();
        assert_eq!(over(Settings::new(), "service_timeout").service_timeout, None);
        assert_eq!(over(Settings::new(), "wait_overtime").wait_overtime, Duration::ZERO);
        assert_eq!(over(Settings::new(), "recorder_size").recorder_size, 0);
        assert_eq!(over(Settings::new().term_on_timeout(1), "term_on_timeout").term_on_timeout, None);
        assert_eq!(over(Settings::new().health_listen("a:1"), "health_listen").health_listen, None);
        assert!(!over(Settings::new().service_past_wait(true), "service_past_wait").service_past_wait);
    }
}

#[test]
fn bound_of_a_phase_can_be_zero_but_not_off() {
    for name in BOUNDS {
        assert!(read(name, "Off").unwrap_err().to_string().contains("cannot be switched off"), "{name}");
        assert_ne!(read(name, "0").unwrap(), Settings::new(), "{name}");
    }
    assert_eq!(read("drain_timeout", "0").unwrap().drain_timeout, Duration::ZERO);
}

#[test]
fn variable_overrides_the_builder_unless_it_is_empty() {
    let built = Settings::new().service_timeout(seconds(7));
    assert_eq!(read_over(built.clone(), "service_timeout", "9").unwrap().service_timeout, Some(seconds(9)));
    for name in NAMES {
        assert_eq!(read_over(built.clone(), name, " ").unwrap(), built, "{name}");
    }
}

#[test]
fn bad_value_is_refused_with_its_variable_and_value() {
    let durations = ["fast", "-1", "1,5", "1e3", "NaN", "inf", ".", "1.2.3", "15 secnds", "1m 30", "11years"];
    let extremes = ["99999999999999999999999", "18446744073709551615s 1000000000ns", "0.0000000001"];
    let others = [
        ("term_on_timeout", "1.5"),
        ("term_on_timeout", "-1"),
        ("term_on_timeout", "true"),
        ("workers", "100000"),
        ("service_past_wait", "maybe"),
        ("recorder_size", "1kB"),
        ("max_memory", "150"),
        ("max_memory", "101%"),
        ("recorder_dir", "true"),
        ("listen", "3000"),
        ("listen", ":3000"),
        ("listen", "localhost:70000"),
        ("listen", "http://localhost:3000"),
        ("listen", "unix:"),
    ];
    for (name, value) in durations.into_iter().chain(extremes).map(|it| ("service_timeout", it)).chain(others)
    {
        let error = read(name, value).expect_err(value).to_string();
        assert!(error.starts_with(&format!("{}={value:?}: ", variable(name))), "{error}");
    }
}

#[test]
fn max_memory_is_a_size_or_a_share() {
    use super::MemoryLimit::{Bytes, Off, Percent};

    for (text, limit) in
        [("150MB", Bytes(150_000_000)), ("512Mi", Bytes(512 << 20)), ("70 %", Percent(70)), ("Off", Off)]
    {
        assert_eq!(read("max_memory", text).unwrap(), Settings::new().max_memory(limit), "{text}");
    }
    assert_eq!(Settings::new().max_memory(0).max_memory, Off);
}

#[test]
fn recorder_dir_is_on_by_itself_in_kubernetes_and_under_systemd() {
    let with =
        |set: &str| super::default_recorder_dir(|name| (name == set).then(|| "/run/app:/run/more".into()));
    assert!(with("KUBERNETES_SERVICE_HOST").unwrap().starts_with("/dev/shm"));
    assert_eq!(with("RUNTIME_DIRECTORY"), Some("/run/app/lastwords".into()));
    assert_eq!(with("HOME"), None);
    assert_eq!(
        read_over(Settings::new().recorder_dir("/x"), "recorder_dir", "OFF").unwrap().recorder_dir,
        None
    );
}

#[test]
fn addresses_are_tcp_or_unix() {
    for text in ["0.0.0.0:80", "[::]:3000", "localhost:0", "unix:/run/app.sock", "unix:app.sock"] {
        assert_eq!(read("listen", text).unwrap().listen, text);
    }
}

#[cfg(unix)]
#[test]
fn value_that_is_not_utf8_is_refused() {
    use std::os::unix::ffi::OsStringExt;

    for name in NAMES {
        assert!(read(name, OsString::from_vec(b"unix:/run/\xff".into())).is_err(), "{name}");
    }
}

#[test]
fn only_unknown_variables_of_ours_are_reported() {
    let variables = ["LASTWORDS_SERVICE_TIMOUT", "LASTWORDS_WORKERS", "SERVICE_TIMEOUT"];
    let (_, unknown) =
        Settings::new().with_variables(variables.map(|name| (name.into(), "1".into())).into_iter()).unwrap();
    assert_eq!(unknown, ["LASTWORDS_SERVICE_TIMOUT"]);
}

#[test]
fn only_live_settings_change_and_a_refusal_changes_nothing() {
    for name in NAMES {
        let mut settings = Settings::new();
        assert!(settings.change(name, "nonsense").is_err());
        assert_eq!(settings, Settings::new());
        assert_eq!(settings.change(name, "1").is_ok(), LIVE.contains(name), "{name}");
        assert_eq!(settings != Settings::new(), LIVE.contains(name), "{name}");
    }
}

#[test]
fn settings_that_defeat_each_other_get_one_warning() {
    let counting = || Settings::new().term_on_timeout(1);
    for (settings, start) in [
        (counting().wait_timeout(seconds(15)), "wait_timeout"),
        (counting().service_timeout(None), "term_on_timeout"),
        (Settings::new().timeout_window(seconds(60)), "timeout_window"),
        (Settings::new().slow_after(seconds(15)), "slow_after"),
        (Settings::new().shutdown_delay(seconds(20)), "shutdown_delay"),
    ] {
        let warnings: Vec<_> = settings.conflicts().collect();
        assert!(matches!(warnings[..], [only] if only.starts_with(start)), "{warnings:?}");
    }
    for settings in [
        Settings::new().shutdown_delay(seconds(5)),
        counting().wait_timeout(seconds(30)),
        counting().wait_timeout(seconds(1)).service_past_wait(true),
        Settings::new().service_timeout(None).slow_after(seconds(60)),
    ] {
        assert_eq!(settings.conflicts().next(), None);
    }
}

#[test]
fn longest_durations_can_be_added_up() {
    let settings = Settings::new().shutdown_delay(Duration::MAX).hook_timeout(Duration::MAX);
    assert_eq!(settings.conflicts().count(), 1);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_form_of_a_duration_reads_the_same(milliseconds in 1..100_000_000u64) {
        let (whole, part) = (milliseconds / 1000, milliseconds % 1000);
        for text in [
            format!("{whole}.{part:03}"),
            format!("{whole}.{part:03}s"),
            format!(" {milliseconds}MS "),
            format!("{}m {}s {part}ms", whole / 60, whole % 60),
        ] {
            let read = read("slow_after", &text).unwrap().slow_after;
            prop_assert_eq!(read, Some(Duration::from_millis(milliseconds)), "{}", text);
        }
    }

    #[test]
    fn any_text_is_read_or_refused_and_only_zero_switches_off(
        text in prop_oneof![".{0,12}", "(-?[0-9]{0,21}(\\.[0-9]{0,21})? ?(ns|us|ms|s|m|h|d|y|GB)? ?){1,3}"],
    ) {
        for name in NAMES {
            if let Err(error) = read(name, &text) {
                prop_assert!(error.to_string().starts_with(&variable(name)));
                prop_assert!(!error.to_string().contains('\n'));
            }
        }
        if read("service_timeout", &text).is_ok_and(|settings| settings.service_timeout.is_none()) {
            prop_assert!(!text.contains(|digit| matches!(digit, '1'..='9')));
        }
    }
}
