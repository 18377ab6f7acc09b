//! Reading variables, in the value types of the OpenTelemetry specification.

use std::{collections::HashMap, ffi::OsString, fmt, time::Duration};

use percent_encoding::percent_decode_str;

use crate::Error;

/// The most that the specification asks for, almost 25 days; safe to add to any `Instant`.
const LONGEST: Duration = Duration::from_millis(i32::MAX as u64);

/// A copy of the `OTEL_*` variables, so that tests can supply their own.
pub(crate) struct Vars(HashMap<OsString, OsString>);

impl Vars {
    pub(crate) fn from_env() -> Self {
        Self(std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"OTEL_")).collect())
    }

    #[cfg(test)]
    pub(crate) fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// The variable, trimmed, unless it is unset or empty.
    pub(crate) fn get(&self, name: &str) -> Result<Option<Var<'_>>, Error> {
        let Some((name, value)) = self.0.get_key_value(std::ffi::OsStr::new(name)) else { return Ok(None) };
        let name = name.to_str().unwrap_or_default();
        // The value is not shown: it may be a secret.
        let value = value.to_str().ok_or_else(|| Error::setting(name, "***", "not valid UTF-8"))?.trim();
        Ok((!value.is_empty()).then_some(Var { name, value }))
    }

    /// The first of these that is set.
    pub(crate) fn first(&self, names: &[&str]) -> Result<Option<Var<'_>>, Error> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    /// Parses the variable, if it is set.
    pub(crate) fn read<'a, T>(
        &'a self,
        name: &str,
        parse: impl FnOnce(&Var<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get(name)?.as_ref().map(parse).transpose()
    }
}

/// A variable that is set.
pub(crate) struct Var<'a> {
    pub(crate) name: &'a str,
    pub(crate) value: &'a str,
}

impl Var<'_> {
    /// An error that shows the value.
    pub(crate) fn refuse(&self, problem: impl fmt::Display) -> Error {
        Error::setting(self.name, self.value, problem)
    }

    /// One of `choices`, in any letter case.
    pub(crate) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(self.value));
        found.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
            self.refuse(format_args!("expected {}", words.join(" or ")))
        })
    }

    pub(crate) fn boolean(&self) -> Result<bool, Error> {
        self.choice(&[("true", true), ("false", false)])
    }

    /// The words between commas, in lower case, each once.
    pub(crate) fn list(&self) -> Vec<String> {
        let mut words = Vec::new();
        for word in self.value.split(',').map(|word| word.trim().to_ascii_lowercase()) {
            if !word.is_empty() && !words.contains(&word) {
                words.push(word);
            }
        }
        words
    }

    pub(crate) fn number(&self) -> Result<usize, Error> {
        self.value.parse().map_err(|_| self.refuse("expected a whole number"))
    }

    pub(crate) fn positive(&self) -> Result<usize, Error> {
        let number = self.value.parse().ok().filter(|&number| number > 0);
        number.ok_or_else(|| self.refuse("expected a whole number, 1 or more"))
    }

    /// A period of something repeated. Zero is raised to a millisecond, or the loop would spin.
    pub(crate) fn interval(&self) -> Result<Duration, Error> {
        Ok(self.millis()?.max(Duration::from_millis(1)))
    }

    /// A time limit, where zero means none.
    pub(crate) fn timeout(&self) -> Result<Duration, Error> {
        self.millis().map(|limit| if limit.is_zero() { LONGEST } else { limit })
    }

    fn millis(&self) -> Result<Duration, Error> {
        let millis =
            self.value.parse().map_err(|_| self.refuse("expected a whole number of milliseconds"))?;
        Ok(Duration::from_millis(millis).min(LONGEST))
    }
}

/// The percent-decoded entries of `key=value,key=value`, with `None` for one that is malformed.
pub(crate) fn pairs(text: &str) -> impl Iterator<Item = Option<(String, String)>> {
    let decode = |part: &str| Some(percent_decode_str(part.trim()).decode_utf8().ok()?.into_owned());
    text.split(',').filter(|entry| !entry.trim().is_empty()).map(move |entry| {
        let (key, value) = entry.split_once('=')?;
        Some((decode(key).filter(|key| !key.is_empty())?, decode(value)?))
    })
}
