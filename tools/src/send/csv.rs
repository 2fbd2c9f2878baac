//! Finds where CSV records end, and their fields. The records themselves stay as they were written.

use std::ops::Range;

use csv_core::{ReadFieldResult, ReadRecordResult, Reader, ReaderBuilder};

use super::records::Splitter;

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy)]
enum State {
    /// At the start of the input, after this many bytes of a byte-order mark.
    Bom(usize),
    BeforeRecord,
    InRecord,
    /// After a carriage return that ends a record. A newline would belong to it.
    AfterReturn,
}

/// Cuts after each line ending that is not inside quotes. A blank line, which the parser would skip, is a record.
pub struct CsvSplitter {
    reader: Reader,
    state: State,
    /// For the parser's output, which is not used.
    fields: [u8; 1024],
    field_ends: [usize; 64],
}

impl CsvSplitter {
    pub fn new(delimiter: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        let mut this = Self { reader, state: State::Bom(0), fields: [0; _], field_ends: [0; _] };
        // The parser looks for a byte-order mark in its first input, and would miss one that two reads share.
        this.parse(b"\n");
        this
    }

    fn parse(&mut self, bytes: &[u8]) -> (ReadRecordResult, usize) {
        let (result, read, ..) = self.reader.read_record(bytes, &mut self.fields, &mut self.field_ends);
        (result, read)
    }

    fn next_end(&mut self, data: &[u8], mut at: usize) -> Option<usize> {
        loop {
            let (state, len, is_end) = match (self.state, *data.get(at)?) {
                (State::Bom(seen), byte) if BOM.get(seen) == Some(&byte) => (State::Bom(seen + 1), 1, false),
                (State::Bom(0 | 3), _) => (State::BeforeRecord, 0, false),
                (State::Bom(seen), _) => {
                    self.parse(&BOM[..seen]);
                    (State::InRecord, 0, false)
                }
                (State::BeforeRecord | State::AfterReturn, b'\n') => (State::BeforeRecord, 1, true),
                (State::AfterReturn, _) => (State::BeforeRecord, 0, true),
                (State::BeforeRecord, b'\r') => (State::AfterReturn, 1, false),
                (State::BeforeRecord | State::InRecord, _) => match self.parse(&data[at..]) {
                    (ReadRecordResult::Record, len) if data[at + len - 1] == b'\r' => {
                        (State::AfterReturn, len, false)
                    }
                    (ReadRecordResult::Record, len) => (State::BeforeRecord, len, true),
                    (_, len) => (State::InRecord, len, false),
                },
            };
            (self.state, at) = (state, at + len);
            if is_end {
                return Some(at);
            }
        }
    }
}

impl Splitter for CsvSplitter {
    fn gaps(&mut self, data: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let mut at = 0;
        std::iter::from_fn(move || {
            at = self.next_end(data, at)?;
            Some(at..at)
        })
    }
}

/// Takes single fields out of whole records.
pub struct CsvFields {
    reader: Reader,
    unquoted: Vec<u8>,
}

impl CsvFields {
    pub fn new(delimiter: u8) -> Self {
        Self { reader: ReaderBuilder::new().delimiter(delimiter).build(), unquoted: vec![0; 256] }
    }

    /// Field `wanted`, counted from 1, without its quotes. Or else how many fields there are.
    pub fn get(&mut self, mut record: &[u8], wanted: usize) -> Result<&[u8], usize> {
        self.reader.reset();
        let (mut number, mut len) = (1, 0);
        loop {
            if len == self.unquoted.len() {
                self.unquoted.resize(2 * len, 0);
            }
            let (result, read, written) = self.reader.read_field(record, &mut self.unquoted[len..]);
            (record, len) = (&record[read..], if number == wanted { len + written } else { 0 });
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                _ if number == wanted => return Ok(&self.unquoted[..len]),
                ReadFieldResult::Field { record_end: false } => number += 1,
                ReadFieldResult::Field { .. } | ReadFieldResult::End => return Err(number),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::super::records::RecordReader;
    use super::*;

    #[test]
    fn records_are_the_same_wherever_the_reads_end() {
        let wide = format!("{}\"{}\n\"\n", ",".repeat(200), "x".repeat(3000));
        let cases: [&[&[u8]]; 4] = [
            &[
                b"\xef\xbb\xbf\"a\nb\",c\r\n",
                b"\r\n",
                b"\"\"\"\r\",5\" disk\r",
                b"\r",
                b"x\n",
                b"\n",
                b"last",
            ],
            &[b"\xef\xbb\"\n", b"\xef\xbb\xbf\r", b"\"open\nto the end\r"],
            &[b"\xef\xbb\xbf\n", b"a\r"],
            &[wide.as_bytes(), b"b\n"],
        ];
        for expected in cases {
            let input = expected.concat();
            for cut in 1..input.len() {
                let parts = input[..cut].chain(&input[cut..=cut]).chain(&input[cut + 1..]);
                let (mut reader, mut records) =
                    (RecordReader::new(parts, CsvSplitter::new(b','), 1 << 20), Vec::new());
                let mut keep = |record: &[u8]| {
                    records.push(record.to_vec());
                    Ok(())
                };
                while reader.read(&mut keep).unwrap() > 0 {}
                reader.finish(keep).unwrap();
                assert_eq!(records, expected, "cut at {cut}");
            }
        }
    }
}
