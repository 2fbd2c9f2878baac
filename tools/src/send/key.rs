//! Finds a record's key.

use std::borrow::Cow;

use anyhow::{Result, anyhow, bail};
use memchr::memmem::Finder;

use super::csv::CsvFields;
use super::json::JsonKey;
use super::misread::MisreadCheck;
use crate::failure::listed;
use crate::format::{Format, without_line_ending};
use crate::units::without_bom;

/// Where a record has its key.
pub enum Key {
    Field(KeyField),
    Json(JsonKey),
}

impl Key {
    #[inline]
    pub fn of<'a>(&'a mut self, record: &'a [u8]) -> Result<Cow<'a, str>> {
        match self {
            Self::Field(field) => field.of(record),
            Self::Json(member) => member.of(record).map(Cow::Owned),
        }
    }
}

/// The value of `--key-field`.
#[derive(Clone)]
pub enum FieldChoice {
    /// Counted from 1.
    Number(usize),
    /// As the header has it.
    Name(String),
}

impl From<&str> for FieldChoice {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Name(text.into()), Self::Number)
    }
}

enum Fields {
    /// Split at every delimiter, as by `cut`.
    Plain(Box<Finder<'static>>),
    Csv(Box<CsvFields>),
}

impl Fields {
    /// Field `wanted`, or else how many fields there are.
    fn get<'a>(&'a mut self, mut record: &'a [u8], wanted: usize) -> Result<&'a [u8], usize> {
        let delimiter = match self {
            Self::Csv(fields) => return fields.get(record, wanted),
            Self::Plain(delimiter) => delimiter,
        };
        for found in 1..wanted {
            record = &record[delimiter.find(record).ok_or(found)? + delimiter.needle().len()..];
        }
        Ok(&record[..delimiter.find(record).unwrap_or(record.len())])
    }
}

pub struct KeyField {
    /// `None` takes the whole record.
    choice: Option<FieldChoice>,
    format: Format,
    delimiter: char,
    fields: Fields,
    /// The header has the field's name, which proves the delimiter right.
    is_named: bool,
    pub check: MisreadCheck,
}

impl KeyField {
    /// `chosen` is the user's delimiter. For CSV it must be ASCII.
    pub fn new(choice: Option<FieldChoice>, format: Format, chosen: Option<char>) -> Self {
        let delimiter = chosen.unwrap_or(format.delimiter());
        let fields = match format {
            Format::Csv => Fields::Csv(Box::new(CsvFields::new(delimiter as u8))),
            _ => Fields::Plain(Box::new(Finder::new(&delimiter.to_string()).into_owned())),
        };
        let is_named = matches!(choice, Some(FieldChoice::Name(_)));
        let check = MisreadCheck::new(format, delimiter, chosen.is_some());
        Self { choice, format, delimiter, fields, is_named, check }
    }

    fn bare<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        if self.format == Format::Nul {
            return without_bom(record);
        }
        // A file whose line endings were converted twice has two carriage returns.
        let mut line = without_line_ending(record);
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        without_bom(line)
    }

    /// Turns a field's name into its number. A header is checked like any record, but needs no key.
    pub fn read_header(&mut self, header: &[u8]) -> Result<()> {
        let header = self.bare(header);
        self.check.check_quotes(header, 0)?;
        self.check.check_record(header, header)?;
        let wanted = match &self.choice {
            Some(FieldChoice::Name(wanted)) => wanted,
            Some(FieldChoice::Number(field)) if !self.is_named => {
                return self
                    .fields
                    .get(header, *field)
                    .map_or(Ok(()), |name| self.check.check_field(header, name));
            }
            _ => return Ok(()),
        };
        for number in 1.. {
            let Ok(name) = self.fields.get(header, number) else { break };
            if name == wanted.as_bytes() {
                self.choice = Some(FieldChoice::Number(number));
                return Ok(());
            }
        }
        let name = |number| Some(String::from_utf8_lossy(self.fields.get(header, number).ok()?).into_owned());
        let names = listed((1..).map_while(name));
        bail!("the header has no field {wanted:?}; split at {:?} it has {names:?}", self.delimiter)
    }

    pub fn of<'a>(&'a mut self, record: &'a [u8]) -> Result<Cow<'a, str>> {
        let (record, delimiter) = (self.bare(record), self.delimiter);
        let key = match self.choice {
            Some(FieldChoice::Number(field)) if !record.is_empty() => {
                self.check.check_quotes(record, field)?;
                let key = self.fields.get(record, field).map_err(|found| {
                    anyhow!("no field {field}, only {found} when split at {delimiter:?}; check --key-field and --delimiter")
                })?;
                if !self.is_named {
                    self.check.check_field(record, key)?;
                }
                key
            }
            _ => self.check.check_quotes(record, 0).map(|()| record)?,
        };
        self.check.check_record(record, key)?;
        Ok(String::from_utf8_lossy(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(format: Format, field: Option<usize>, delimiter: char, record: &str) -> Option<String> {
        let mut field = KeyField::new(field.map(FieldChoice::Number), format, Some(delimiter));
        field.of(record.as_bytes()).ok().map(String::from)
    }

    #[test]
    fn splits_lines_as_cut_does() {
        let key = |field, delimiter, line| key(Format::Lines, field, delimiter, line);
        assert_eq!(key(None, '\t', "\u{feff}a\tb\r").unwrap(), "a\tb");
        assert_eq!(key(Some(1), ',', "\u{feff}a,b").unwrap(), "a");
        assert_eq!(key(Some(3), ',', "\r").unwrap(), "");
        assert_eq!(key(Some(2), ',', "a,,c").unwrap(), "");
        assert_eq!(key(Some(3), '§', "a§b§c\r").unwrap(), "c");
        assert_eq!(key(Some(3), ',', "a,b"), None);
    }

    #[test]
    fn a_csv_key_is_the_fields_value() {
        let (key, long) = (|field, record| key(Format::Csv, Some(field), ',', record), "k".repeat(1000));
        assert_eq!(key(2, "\"a,b\",\"say \"\"c\"\"\"\r\n").unwrap(), "say \"c\"");
        assert_eq!(key(1, "\u{feff}\"a\nb\"\r").unwrap(), "a\nb");
        assert_eq!(key(2, "a,\n").unwrap(), "");
        assert_eq!(key(2, "\r\n").unwrap(), "");
        assert_eq!(key(2, "\"a,b\"\n"), None);
        assert_eq!(self::key(Format::Csv, Some(2), ',', &format!("{long},{long}")).unwrap(), long);
    }
}
