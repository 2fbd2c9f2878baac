//! Finds a record's key.

use std::borrow::Cow;
use std::str::FromStr;

use anyhow::{Result, anyhow, bail};
use memchr::memmem::Finder;

use super::csv::CsvFields;
use crate::format::{Format, without_line_ending};
use crate::units::without_bom;

/// The value of `--key-field`.
#[derive(Clone)]
pub enum FieldChoice {
    /// Counted from 1.
    Number(usize),
    /// As the header has it.
    Name(String),
}

impl FromStr for FieldChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            _ if text.is_empty() => Err("expected a number or a name"),
            Ok(0) => Err("fields are counted from 1"),
            Ok(number) => Ok(Self::Number(number)),
            Err(_) => Ok(Self::Name(text.into())),
        }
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
}

impl KeyField {
    /// For CSV the delimiter must be ASCII.
    pub fn new(choice: Option<FieldChoice>, format: Format, delimiter: char) -> Self {
        let fields = match format {
            Format::Csv => Fields::Csv(Box::new(CsvFields::new(delimiter as u8))),
            _ => Fields::Plain(Box::new(Finder::new(&delimiter.to_string()).into_owned())),
        };
        Self { choice, format, delimiter, fields }
    }

    fn bare<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        without_bom(if self.format == Format::Nul { record } else { without_line_ending(record) })
    }

    /// Turns a field's name into its number.
    pub fn read_header(&mut self, header: &[u8]) -> Result<()> {
        const MOST_LISTED: usize = 30;
        let Some(FieldChoice::Name(wanted)) = &self.choice else { return Ok(()) };
        let (header, mut names) = (self.bare(header), Vec::new());
        for number in 1.. {
            let Ok(name) = self.fields.get(header, number) else { break };
            if name == wanted.as_bytes() {
                self.choice = Some(FieldChoice::Number(number));
                return Ok(());
            }
            names.extend((number <= MOST_LISTED).then(|| format!("{:.40}", String::from_utf8_lossy(name))));
        }
        bail!("the header has no field {wanted:?}; split at {:?} it has {names:?}", self.delimiter)
    }

    pub fn of<'a>(&'a mut self, record: &'a [u8]) -> Result<Cow<'a, str>> {
        let (record, delimiter) = (self.bare(record), self.delimiter);
        let key = match self.choice {
            Some(FieldChoice::Number(field)) if !record.is_empty() => self.fields.get(record, field).map_err(|found| {
                anyhow!("no field {field}, only {found} when split at {delimiter:?}; check --key-field and --delimiter")
            })?,
            _ => record,
        };
        Ok(String::from_utf8_lossy(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(format: Format, field: Option<usize>, delimiter: char, record: &str) -> Option<String> {
        let mut field = KeyField::new(field.map(FieldChoice::Number), format, delimiter);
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
