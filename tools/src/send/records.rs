//! Splits input into records, in bounded memory.

use std::env;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::residency::Spill;

/// Small enough to stay in the cache.
const READ_BYTES: usize = 128 * 1024;

/// A longer record is gathered in a temporary file.
const MAX_HELD_BYTES: usize = 8 * 1024 * 1024;

/// On AMD's Zen 3 the kernel copies at half speed to an address just past the start of a page, which is
/// where a large `Vec` begins.
#[repr(align(4096))]
pub struct ReadBuffer(pub [u8; READ_BYTES]);

impl ReadBuffer {
    pub fn new() -> Box<Self> {
        Box::new(Self([0; READ_BYTES]))
    }
}

/// Finds where records end.
pub trait Splitter {
    /// What lies between each record that ends in `data` and the next. `data` goes on where the last ended.
    fn gaps(&mut self, data: &[u8]) -> impl Iterator<Item = Range<usize>>;
}

/// Cuts at every such byte, and leaves it out.
pub struct Terminator(pub u8);

impl Splitter for Terminator {
    #[inline]
    fn gaps(&mut self, data: &[u8]) -> impl Iterator<Item = Range<usize>> {
        memchr::memchr_iter(self.0, data).map(|at| at..at + 1)
    }
}

pub struct RecordReader<R, S> {
    input: R,
    splitter: S,
    buffer: Box<ReadBuffer>,
    open: OpenRecord,
    /// The records that have been handed over.
    pub count: u64,
    max_bytes: usize,
}

impl<R: Read, S: Splitter> RecordReader<R, S> {
    pub fn new(input: R, splitter: S, max_bytes: usize) -> Self {
        Self { input, splitter, buffer: ReadBuffer::new(), open: OpenRecord::default(), count: 0, max_bytes }
    }

    /// Reads once, and hands over every record that is now complete. Returns the size of the read, which
    /// is 0 at the end of the input. [`Self::finish`] follows that.
    pub fn read(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<usize> {
        let len = self.input.read(&mut self.buffer.0).context("cannot read the input")?;
        let (data, mut start) = (&self.buffer.0[..len], 0);
        for gap in self.splitter.gaps(data) {
            let record = &data[start..gap.start];
            if self.open.len_bytes == 0 && record.len() <= self.max_bytes {
                each(record)?;
            } else {
                self.open.extend(record, self.max_bytes)?;
                self.open.close(&mut each)?;
            }
            self.count += 1;
            start = gap.end;
        }
        self.open.extend(&data[start..], self.max_bytes)?;
        Ok(len)
    }

    /// Hands over the last record, if nothing has ended it.
    pub fn finish(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if self.open.len_bytes > 0 {
            self.open.close(&mut each)?;
            self.count += 1;
        }
        Ok(())
    }
}

/// The part of a record that has arrived so far.
#[derive(Default)]
struct OpenRecord {
    len_bytes: usize,
    held: Vec<u8>,
    spilled: Option<Spill>,
}

impl OpenRecord {
    fn extend(&mut self, bytes: &[u8], max_bytes: usize) -> Result<()> {
        self.len_bytes += bytes.len();
        ensure!(
            self.len_bytes <= max_bytes,
            "longer than the record limit of {max_bytes} bytes; raise --max-record at both ends"
        );
        self.held.extend_from_slice(bytes);
        if self.len_bytes > MAX_HELD_BYTES {
            self.spill().with_context(|| {
                let directory = env::temp_dir();
                format!("cannot keep this long record in {directory:?}; set TMPDIR")
            })?;
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let file = match &mut self.spilled {
            Some(file) => file,
            none => none.insert(Spill::new()?),
        };
        file.append(&self.held)?;
        self.held.clear();
        Ok(())
    }

    #[cold]
    fn close(&mut self, each: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.spilled.take() {
            Some(spill) => spill.lend(each)??,
            None => each(&self.held)?,
        }
        self.held.clear();
        self.len_bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(input: impl Read, max_bytes: usize) -> Result<Vec<usize>> {
        let (mut lines, mut lengths) = (RecordReader::new(input, Terminator(b'\n'), max_bytes), Vec::new());
        let mut keep = |line: &[u8]| {
            lengths.push(line.len());
            Ok(())
        };
        while lines.read(&mut keep)? > 0 {}
        lines.finish(keep)?;
        Ok(lengths)
    }

    #[test]
    fn joins_lines_across_reads() {
        let input = b"a\n\nb".chain(&b"c"[..]).chain(&b"\r\nlast"[..]);
        assert_eq!(lengths(input, 4).unwrap(), [1, 0, 3, 4]);
        assert_eq!(lengths(&b"a\n"[..], 4).unwrap(), [1]);
        assert!(lengths(&b""[..], 4).unwrap().is_empty());
    }

    #[test]
    fn refuses_an_endless_line() {
        let error = lengths(b"ok\n".chain(std::io::repeat(b'x')), 1 << 20).unwrap_err();
        assert!(format!("{error:#}").starts_with("longer than"));
    }
}
