//! Finds a line's key.

use std::borrow::Cow;

use anyhow::{Context, Result};
use memchr::memmem::Finder;

use crate::units::without_bom;

pub struct KeyField {
    /// Counted from 1. `None` takes the whole line.
    field: Option<usize>,
    delimiter: char,
    finder: Box<Finder<'static>>,
}

impl KeyField {
    pub fn new(field: Option<usize>, delimiter: char) -> Self {
        let finder = Finder::new(&delimiter.to_string()).into_owned();
        Self { field, delimiter, finder: Box::new(finder) }
    }

    pub fn of<'a>(&self, line: &'a [u8]) -> Result<Cow<'a, str>> {
        let mut key = without_bom(line.strip_suffix(b"\r").unwrap_or(line));
        if let Some(field) = self.field {
            for found in 1..field {
                let end = self.finder.find(key).with_context(|| {
                    format!(
                        "no field {field}, only {found} when split at {:?}; \
                         check --key-field and --delimiter",
                        self.delimiter
                    )
                })?;
                key = &key[end + self.delimiter.len_utf8()..];
            }
            key = &key[..self.finder.find(key).unwrap_or(key.len())];
        }
        Ok(String::from_utf8_lossy(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_as_cut_does() {
        let key = |field, delimiter, line: &str| {
            let key = KeyField::new(field, delimiter).of(line.as_bytes());
            key.ok().map(String::from)
        };
        assert_eq!(key(None, '\t', "\u{feff}a\tb\r").unwrap(), "a\tb");
        assert_eq!(key(Some(1), ',', "\u{feff}a,b").unwrap(), "a");
        assert_eq!(key(Some(1), ',', "").unwrap(), "");
        assert_eq!(key(Some(2), ',', "a,,c").unwrap(), "");
        assert_eq!(key(Some(3), '§', "a§b§c\r").unwrap(), "c");
        assert_eq!(key(Some(3), ',', "a,b"), None);
    }
}
