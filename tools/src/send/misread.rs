//! Recognizes a record that was evidently not written in the format that the options name. Its key would
//! be wrong, so equal keys would reach different receivers. Nothing here guesses the real format.

use anyhow::{Result, bail, ensure};
use memchr::{memchr, memchr_iter, memchr2, memmem};

use crate::format::Format;

/// What tables are usually split at.
const SEPARATORS: &[u8] = b"\t;,|";

/// The checks of one input's records, which come without their line endings.
pub struct MisreadCheck {
    format: Format,
    delimiter: char,
    /// The user has named the delimiter.
    is_chosen: bool,
    /// A record has had several fields, so the delimiter is right.
    is_confirmed: bool,
}

impl MisreadCheck {
    pub fn new(format: Format, delimiter: char, is_chosen: bool) -> Self {
        Self { format, delimiter, is_chosen, is_confirmed: false }
    }

    /// Another input begins, which may have been saved in another way.
    pub fn restart(&mut self) {
        self.is_confirmed = false;
    }

    /// Refuses a record that holds several. `key` is the part of it that would route them all.
    #[inline]
    pub fn check_record(&self, record: &[u8], key: &[u8]) -> Result<()> {
        match self.format {
            Format::Csv => self.check_stray_byte(memchr(0, record), record, key),
            Format::Lines => self.check_stray_byte(memchr2(b'\r', 0, record), record, key),
            Format::Nul | Format::Json | Format::Raw => Ok(()),
        }
    }

    /// A carriage return or a NUL does no harm in a last field that is not the key.
    #[inline]
    fn check_stray_byte(&self, first: Option<usize>, record: &[u8], key: &[u8]) -> Result<()> {
        let Some(at) = first else { return Ok(()) };
        if !key.contains(&record[at]) && !self.has_delimiter(&record[at..]) {
            return Ok(());
        }
        match record[at] {
            0 => bail!(
                "a NUL byte would hide keys; give --format nul if it ends records, and convert UTF-16 or \
                 unpack a compressed file first"
            ),
            _ => bail!(
                "a carriage return without a newline would hide keys; if it ends lines, give --format csv \
                 or convert the input with `tr '\\r' '\\n'`"
            ),
        }
    }

    /// Refuses quotes that make the record's fields other than they seem.
    #[inline]
    pub fn check_quotes(&self, record: &[u8], key_field: usize) -> Result<()> {
        match self.format {
            Format::Csv if memchr(b'"', record).is_some() => ensure!(
                closes_its_quotes(record, self.delimiter as u8),
                "a quote is never closed, so the rows after it would count as one field; close it, or \
                 write it twice inside quotes"
            ),
            Format::Lines if matches!(self.delimiter, ',' | ';') && memchr(b'"', record).is_some() => {
                let mut fields = record.split(|&byte| byte == self.delimiter as u8).take(key_field);
                ensure!(
                    !fields
                        .any(|field| field.starts_with(b"\"") && memchr_iter(b'"', field).count() % 2 == 1),
                    "a quoted field would be split at the {:?} inside it; give --format csv",
                    self.delimiter
                )
            }
            _ => {}
        }
        Ok(())
    }

    /// Refuses a `key` field that is evidently several fields, with another delimiter between them.
    #[inline]
    pub fn check_field(&mut self, record: &[u8], key: &[u8]) -> Result<()> {
        if self.is_confirmed {
            return Ok(());
        }
        let is_csv = self.format == Format::Csv;
        let in_record = |wanted: u8| match is_csv {
            true => outside_quotes(record).any(|byte| byte == wanted),
            false => record.contains(&wanted),
        };
        self.is_confirmed = if is_csv { in_record(self.delimiter as u8) } else { self.has_delimiter(record) };
        let suspects: &[u8] = match (self.is_confirmed, self.is_chosen) {
            // The commas of a file with semicolons or tabs may be those of its numbers.
            (true, false) if is_csv => b"\t;",
            (true, _) => b"",
            (false, false) if !is_csv => b"\t;,| ",
            (false, _) => SEPARATORS,
        };
        let Some(&found) = suspects.iter().find(|&&byte| key.contains(&byte) && in_record(byte)) else {
            return Ok(());
        };
        let (key, delimiter) = (format!("{:.40}", String::from_utf8_lossy(key)), self.delimiter);
        let (what, otherwise) = match self.is_confirmed {
            true => ("several fields", format!("--delimiter {delimiter:?} if it is one")),
            false => ("the whole row", "leave out --key-field to use all of it".into()),
        };
        bail!(
            "split at {delimiter:?}, the key {key:?} looks like {what}; give --delimiter {:?}, or {otherwise}",
            char::from(found)
        )
    }

    /// Refuses an input that has no terminator at all, and is evidently made of lines.
    pub fn check_whole_input(&self, input: &[u8]) -> Result<()> {
        ensure!(
            self.format != Format::Nul || !input.trim_ascii_end().contains(&b'\n'),
            "the input has lines but no NUL byte, so it would be one record; leave out --format nul"
        );
        Ok(())
    }

    fn has_delimiter(&self, bytes: &[u8]) -> bool {
        memmem::find(bytes, self.delimiter.encode_utf8(&mut [0; 4]).as_bytes()).is_some()
    }
}

fn outside_quotes(record: &[u8]) -> impl Iterator<Item = u8> {
    record.split(|&byte| byte == b'"').step_by(2).flatten().copied()
}

/// The CSV parser forgives a quote that is left open: the field runs to the end of the input, or to a
/// quote that was meant to open a field of a later row. Text follows that one, and not a delimiter.
fn closes_its_quotes(record: &[u8], delimiter: u8) -> bool {
    let (mut quotes, mut opened) = (memchr_iter(b'"', record), None);
    while let Some(at) = quotes.next() {
        match (opened, record.get(at + 1)) {
            (None, _) => opened = (at == 0 || record[at - 1] == delimiter).then_some(at),
            (Some(_), Some(b'"')) => _ = quotes.next(),
            (Some(start), Some(&next))
                if next != delimiter && memchr2(b'\n', b'\r', &record[start..at]).is_some() =>
            {
                return false;
            }
            (Some(_), _) => opened = None,
        }
    }
    opened.is_none()
}
