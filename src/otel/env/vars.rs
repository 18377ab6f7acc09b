//! Reading variables, in the value types of the OpenTelemetry specification.

use std::{collections::HashMap, ffi::OsString, fmt, time::Duration};

use percent_encoding::percent_decode_str;

use crate::{
    Error,
    util::{log, sync::Mutex},
};

/// The most that the specification asks for, almost 25 days; safe to add to any `Instant`.
const LONGEST: Duration = Duration::from_millis(i32::MAX as u64);

/// Several signals read the same variable, and one warning is enough.
pub(crate) fn warn_once(warning: String) {
    static WARNED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock();
    if !warned.contains(&warning) {
        warned.push(warning.clone());
        log::warn(warning);
    }
}

/// A copy of the environment, so that tests can supply their own.
pub(crate) struct Vars(HashMap<OsString, OsString>);

impl Vars {
    pub(crate) fn from_env() -> Self {
        Self(std::env::vars_os().collect())
    }

    #[cfg(test)]
    pub(crate) fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// The variable, trimmed, unless it is unset or empty.
    fn get(&self, name: &str) -> Result<Option<Var<'_>>, Error> {
        let Some((name, value)) = self.0.get_key_value(std::ffi::OsStr::new(name)) else { return Ok(None) };
        let name = name.to_str().unwrap_or_default();
        // The value is not shown: it may be a secret.
        let value = value.to_str().ok_or_else(|| Error::setting(name, "***", "not valid UTF-8"))?.trim();
        Ok((!value.is_empty()).then_some(Var { name, value }))
    }

    /// The first of these that is set, for a value that has no default to fall back on.
    pub(crate) fn first(&self, names: &[impl AsRef<str>]) -> Result<Option<Var<'_>>, Error> {
        names.iter().find_map(|name| self.get(name.as_ref()).transpose()).transpose()
    }

    /// The first of these that is set and can be parsed. One that cannot is ignored with a warning, as
    /// the specification says.
    pub(crate) fn read<'a, T>(
        &'a self,
        names: &[impl AsRef<str>],
        parse: impl Fn(&Var<'a>) -> Result<T, Error>,
    ) -> Option<T> {
        names.iter().find_map(|name| {
            let value = self.get(name.as_ref()).transpose()?.and_then(|var| parse(&var));
            value.inspect_err(|error| warn_once(format!("ignoring {error}"))).ok()
        })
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

    pub(crate) fn needs_feature(&self, feature: &str) -> Error {
        self.refuse(format_args!("this build lacks lastwords' Cargo feature {feature}"))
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
