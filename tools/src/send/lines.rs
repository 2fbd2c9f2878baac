//! Splits input into lines, in bounded memory.

use std::env;
use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, ensure};

use crate::residency::Spill;

/// Small enough to stay in the cache.
const READ_BYTES: usize = 128 * 1024;

/// A longer line is gathered in a temporary file.
const MAX_HELD_BYTES: usize = 8 * 1024 * 1024;

pub struct Lines<R> {
    input: R,
    buffer: Box<[u8]>,
    open: OpenLine,
    /// The number of the next line, counted from 1.
    number: u64,
    max_bytes: usize,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, max_bytes: usize) -> Self {
        Self { input, buffer: vec![0; READ_BYTES].into(), open: OpenLine::default(), number: 1, max_bytes }
    }

    /// Reads once, and hands over every line that is now complete. False at the end of input.
    pub fn read(&mut self, each: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let more = self.split(each);
        more.with_context(|| format!("line {}", self.number))
    }

    fn split(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let data = match self.input.read(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            read => &self.buffer[..read.context("cannot read the input")?],
        };
        if data.is_empty() {
            if self.open.len_bytes > 0 {
                self.open.close(&mut each)?;
            }
            return Ok(false);
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', data) {
            let line = &data[start..end];
            if self.open.len_bytes == 0 && line.len() <= self.max_bytes {
                each(line)?;
            } else {
                self.open.extend(line, self.max_bytes)?;
                self.open.close(&mut each)?;
            }
            self.number += 1;
            start = end + 1;
        }
        self.open.extend(&data[start..], self.max_bytes)?;
        Ok(true)
    }
}

/// The part of a line that has arrived so far.
#[derive(Default)]
struct OpenLine {
    len_bytes: usize,
    held: Vec<u8>,
    spilled: Option<Spill>,
}

impl OpenLine {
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
                format!("cannot keep this long line in {directory:?}; set TMPDIR")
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
        let (mut lines, mut lengths) = (Lines::new(input, max_bytes), Vec::new());
        while lines.read(|line| {
            lengths.push(line.len());
            Ok(())
        })? {}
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
    fn refuses_an_endless_line_by_its_number() {
        let error = lengths(b"ok\n".chain(std::io::repeat(b'x')), 1 << 20).unwrap_err();
        assert!(format!("{error:#}").starts_with("line 2: longer than"));
    }
}
