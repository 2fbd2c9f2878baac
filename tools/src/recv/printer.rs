//! Writes records to standard output.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::format::{Format, without_line_ending};
use crate::residency;
use crate::stdio::{self, Blocking, write_failed};

const BUFFER_BYTES: usize = 256 * 1024;
/// A record of this size is written from where it lies.
const UNBUFFERED_BYTES: usize = 16 * 1024;
/// A record after a pause is printed at once. Those that follow within this time share a write.
const WRITE_GAP: Duration = Duration::from_millis(1);

pub struct Printer {
    out: BufWriter<Blocking<File>>,
    /// `None` takes each sender's.
    format: Option<Format>,
    write_at: Instant,
    /// The last record was a CSV row without a line ending. It gets one only if another follows.
    owes_newline: bool,
}

impl Printer {
    pub fn new(format: Option<Format>) -> Result<Self> {
        let out = BufWriter::with_capacity(BUFFER_BYTES, stdio::output()?);
        Ok(Self { out, format, write_at: Instant::now(), owes_newline: false })
    }

    pub fn is_terminal(&self) -> bool {
        self.out.get_ref().0.is_terminal()
    }

    /// Prints `records` of a sender whose format is `sent`, and returns their size.
    #[inline]
    pub fn print<'a>(&mut self, sent: Format, records: impl Iterator<Item = &'a [u8]>) -> Result<usize> {
        self.print_all(sent, records).map_err(write_failed)
    }

    #[inline]
    fn print_all<'a>(&mut self, sent: Format, records: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
        let (format, mut size_bytes) = (self.format.unwrap_or(sent), 0);
        let keeps_endings = format == Format::Raw || (format, sent) == (Format::Csv, Format::Csv);
        let terminator = [if format == Format::Nul { 0 } else { b'\n' }];
        for record in records {
            if self.owes_newline {
                self.owes_newline = false;
                self.out.write_all(b"\n")?;
            }
            if keeps_endings {
                self.write(record)?;
                self.owes_newline =
                    format == Format::Csv && without_line_ending(record).len() == record.len();
            } else {
                self.write(if sent == Format::Csv { without_line_ending(record) } else { record })?;
                self.out.write_all(&terminator)?;
            }
            size_bytes += record.len() + usize::from(!keeps_endings);
        }
        Ok(size_bytes)
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < UNBUFFERED_BYTES { self.out.write_all(bytes) } else { self.write_large(bytes) }
    }

    fn write_large(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.out.flush()?;
        for part in bytes.chunks(residency::STEP_BYTES) {
            self.out.get_mut().write_all(part)?;
            if bytes.len() > residency::STEP_BYTES {
                residency::evict(part);
            }
        }
        Ok(())
    }

    /// Writes what is buffered if that is due. Otherwise returns how long it may still wait.
    pub fn flush_if_due(&mut self) -> Result<Option<Duration>> {
        if self.out.buffer().is_empty() {
            return Ok(None);
        }
        let left = self.write_at.checked_duration_since(Instant::now());
        if left.is_none() {
            self.flush()?;
            self.write_at = Instant::now() + WRITE_GAP;
        }
        Ok(left)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.out.flush().map_err(write_failed)
    }
}
