//! Reads "name=value" options.

use tidegate_binding::settings::Setting;

use crate::borrowed::Options;
use crate::code::{Outcome, invalid};

impl Options {
    pub(crate) fn settings(&self) -> Outcome<Vec<Setting<'_>>> {
        let settings = self.iter().enumerate().map(|(index, option)| {
            let mut halves = option.splitn(2, |&byte| byte == b'=');
            match (halves.next().map(str::from_utf8), halves.next()) {
                (Some(Ok(name)), Some(value)) => Ok(Setting { name, value }),
                // It is not quoted, because it may be a secret.
                _ => Err(invalid(format_args!("option {index} is not of the form name=value"))),
            }
        });
        settings.collect()
    }
}
