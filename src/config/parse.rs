//! The kinds of setting. Each has a `Value`, `given` for a builder's argument and `read` for text.

use std::time::Duration;

use crate::util::address::address;

/// Longer times are refused, so that sums of them cannot overflow a clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// With more digits, a duration's parts can add up to a sum on which `humantime` panics.
const MOST_DIGITS: usize = 11;

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn is_off(text: &str) -> bool {
    is_one_of(text, &["off", "false", "0"])
}

fn duration(text: &str) -> Result<Duration, String> {
    let read = if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    } else if text.bytes().filter(u8::is_ascii_digit).count() > MOST_DIGITS {
        None
    } else {
        // Lower case, because nobody who types `2M` here means months.
        humantime::parse_duration(&text.to_lowercase()).ok()
    };
    match read {
        // Rounded down to zero, it would switch its feature off.
        Some(Duration::ZERO) if text.contains(|digit| matches!(digit, '1'..='9')) => {
            Err("shorter than a nanosecond".to_owned())
        }
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err("longer than the limit of ten years".to_owned()),
        None => Err("expected a duration such as 15, 0.5, 500ms or 1m 30s".to_owned()),
    }
}

fn number(text: &str, most: u64) -> Result<u64, String> {
    match text.parse() {
        Ok(number) if number <= most => Ok(number),
        Ok(_) => Err(format!("above the limit of {most}")),
        Err(_) if is_off(text) => Ok(0),
        Err(_) => Err("expected a whole number".to_owned()),
    }
}

/// A time that can be switched off.
pub(super) mod switch {
    use super::{Duration, LONGEST};

    pub(crate) type Value = Option<Duration>;

    pub(crate) fn given(value: Value) -> Value {
        value.filter(|time| !time.is_zero()).map(|time| time.min(LONGEST))
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        super::extra::read(text).map(|time| given(Some(time)))
    }
}

/// A time for which off means none.
pub(super) mod extra {
    pub(crate) use super::bound::{Value, given};

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        if super::is_off(text) { Ok(Value::ZERO) } else { super::duration(text) }
    }
}

/// A time that always bounds its phase.
pub(super) mod bound {
    pub(crate) type Value = super::Duration;

    pub(crate) fn given(value: Value) -> Value {
        value.min(super::LONGEST)
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        if super::is_one_of(text, &["off", "false"]) {
            return Err("this bound cannot be switched off; 0 means no wait".to_owned());
        }
        super::duration(text)
    }
}

pub(super) mod count {
    pub(crate) type Value = Option<u64>;

    pub(crate) fn given(value: Value) -> Value {
        value.filter(|count| *count > 0)
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        super::number(text, u64::MAX).map(|count| given(Some(count)))
    }
}

pub(super) mod processes {
    pub(crate) type Value = usize;

    pub(crate) fn given(value: Value) -> Value {
        value
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        super::number(text, 1024).map(|count| count as usize)
    }
}

/// Zero leaves the choice to us.
pub(super) mod threads {
    pub(crate) type Value = Option<usize>;

    pub(crate) fn given(value: usize) -> Value {
        (value > 0).then_some(value)
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        super::processes::read(text).map(given)
    }
}

pub(super) mod flag {
    pub(crate) type Value = bool;

    pub(crate) fn given(value: Value) -> Value {
        value
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        let on = super::is_one_of(text, &["on", "true", "yes", "1"]);
        let off = super::is_off(text) || super::is_one_of(text, &["no"]);
        (on || off).then_some(on).ok_or_else(|| "expected true or false".to_owned())
    }
}

pub(super) mod size {
    const SMALLEST: u64 = 1_000_000;
    const LARGEST: u64 = 1 << 32;

    pub(crate) type Value = u64;

    pub(crate) fn given(value: Value) -> Value {
        if value == 0 { 0 } else { value.clamp(SMALLEST, LARGEST) }
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        let bytes = if super::is_off(text) { Ok(0) } else { parse_size::parse_size(text) };
        bytes
            .ok()
            .filter(|bytes| *bytes == given(*bytes))
            .ok_or_else(|| "expected off, or 1MB to 4GB".to_owned())
    }
}

pub(super) mod place {
    pub(crate) type Value = String;

    pub(crate) fn given(value: Value) -> Value {
        value
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        super::address(text).map(|_| text.to_owned())
    }
}

pub(super) mod optional_place {
    pub(crate) type Value = Option<String>;

    pub(crate) fn given(value: String) -> Value {
        (!super::is_off(&value)).then_some(value)
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        given(text.to_owned()).map(|text| super::place::read(&text)).transpose()
    }
}

/// Host names, each of which may be written with a scheme and a port.
pub(super) mod hosts {
    pub(crate) type Value = Vec<String>;

    fn hosts(text: &str) -> impl Iterator<Item = Option<String>> {
        let words = text.split([',', ' ']).filter(|word| !word.is_empty() && !super::is_off(word));
        words.map(|word| match word {
            "*" => Some(word.to_owned()),
            _ => word.parse::<http::Uri>().ok()?.host().filter(|host| !host.contains('*')).map(str::to_owned),
        })
    }

    pub(crate) fn given(value: String) -> Value {
        hosts(&value).flatten().collect()
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        let all: Option<Value> = hosts(text).collect();
        all.ok_or_else(|| "expected whole host names with commas between them, or *".to_owned())
    }
}

pub(super) mod memory {
    /// A smaller number is one of megabytes that lacks its unit.
    const SMALLEST: u64 = 1_000_000;

    pub(crate) type Value = crate::config::MemoryLimit;

    pub(crate) fn given(value: Value) -> Value {
        match value {
            Value::Bytes(0) | Value::Percent(0) => Value::Off,
            Value::Percent(percent) => Value::Percent(percent.min(100)),
            value => value,
        }
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        let read = match text.strip_suffix('%') {
            _ if super::is_off(text) => Some(Value::Off),
            Some(percent) => {
                percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Value::Percent)
            }
            None => parse_size::parse_size(text).ok().filter(|bytes| *bytes >= SMALLEST).map(Value::Bytes),
        };
        read.map(given).ok_or_else(|| "expected off, a size from 1MB, or a share such as 70%".to_owned())
    }
}

pub(super) mod path {
    use std::path::PathBuf;

    pub(crate) type Value = Option<PathBuf>;

    pub(crate) fn given(value: PathBuf) -> Value {
        (!value.to_str().is_some_and(|text| text.is_empty() || super::is_off(text))).then_some(value)
    }

    pub(crate) fn read(text: &str) -> Result<Value, String> {
        if super::is_one_of(text, &["on", "true", "yes", "1"]) {
            return Err("expected a path, or off".to_owned());
        }
        Ok(given(text.into()))
    }
}
