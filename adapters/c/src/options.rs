//! Reads "name=value" options.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use crate::borrowed::Options;
use crate::code::{Code, Outcome, invalid};

pub(crate) struct Setting<'a> {
    pub(crate) name: &'a str,
    pub(crate) value: &'a [u8],
}

/// Passes `builder` through `apply` for each option.
pub(crate) fn fold<'a, B>(
    options: &'a Options,
    builder: B,
    mut apply: impl FnMut(B, Setting<'a>) -> Outcome<B>,
) -> Outcome<B> {
    options.iter().enumerate().try_fold(builder, |builder, (index, option)| {
        let mut halves = option.splitn(2, |&byte| byte == b'=');
        match (halves.next().map(str::from_utf8), halves.next()) {
            (Some(Ok(name)), Some(value)) => apply(builder, Setting { name, value }),
            // It is not quoted, because it may be a secret.
            _ => Err(invalid(format_args!("option {index} is not of the form name=value"))),
        }
    })
}

impl<'a> Setting<'a> {
    fn wrong(&self, why: impl Display) -> Code {
        invalid(format_args!("option {}=\"{}\": {why}", self.name, self.value.escape_ascii()))
    }

    pub(crate) fn unknown(&self) -> Code {
        invalid(format_args!("there is no option {:?}", self.name))
    }

    pub(crate) fn text(&self) -> Outcome<&'a str> {
        str::from_utf8(self.value).map_err(|error| self.wrong(error))
    }

    pub(crate) fn parse<T: FromStr<Err: Display>>(&self) -> Outcome<T> {
        self.text()?.parse().map_err(|error| self.wrong(error))
    }

    pub(crate) fn seconds(&self) -> Outcome<Duration> {
        Duration::try_from_secs_f64(self.parse()?).map_err(|error| self.wrong(error))
    }

    pub(crate) fn path(&self) -> &'a Path {
        Path::new(OsStr::from_bytes(self.value))
    }

    pub(crate) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Outcome<T> {
        choices.iter().find(|(word, _)| word.as_bytes() == self.value).map(|(_, choice)| *choice).ok_or_else(
            || {
                self.wrong(format_args!(
                    "expected one of {:?}",
                    Vec::from_iter(choices.iter().map(|(word, _)| word))
                ))
            },
        )
    }
}
