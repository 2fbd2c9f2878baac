//! Walking through one subpartition's chunks in the files of a log.

use std::ops::Range;

use tidegate_shm::Chunk;

use super::format::{CHUNK_HEADER_BYTES, ChunkStart, IndexEntry, Location, StoredHead};
use super::history::{self, Cut};
use super::log::Log;
use super::mark::{ChunkRest, Mark, span};
use super::sparse;
use crate::proto::compression::{unpack, unpacked_len};
use crate::{Error, Result};

/// Small chunks are read this much at a time.
const READ_AHEAD_BYTES: u64 = 64 << 10;
/// Such a read would not bring two chunks of this size, so each gets a read of its own.
pub(super) const LARGE_CHUNK_BYTES: usize = READ_AHEAD_BYTES as usize / 2;

/// What [`FileCursor::advance`] came to.
pub(super) enum Found {
    /// The next chunk, which starts at the cursor's mark.
    Chunk(StoredHead),
    /// It has moved on, and has not come to a chunk yet.
    Nothing,
    /// The files hold no more of the subpartition.
    End,
    /// The segment that it was in has been freed. It now stands at the start of the oldest one.
    Freed,
}

#[derive(Default)]
pub(super) struct FileCursor {
    subpartition: usize,
    /// The mark before the next chunk.
    pub(super) mark: Mark,
    segment: u64,
    /// Where a later writer has cut the subpartition, if that may be in the segment.
    cut: Option<Cut>,
    /// Batches with an earlier time are passed over.
    pub(super) first_ms: u64,
    /// Where the next batch starts in the segment.
    next_batch: u64,
    /// What is left of the current run, and the mark at its end.
    run: Range<u64>,
    run_end: Mark,
    next_chunk: Option<StoredHead>,
    last_was_large: bool,
}

impl FileCursor {
    fn new(subpartition: usize, mark: Mark, segment: u64, next_batch: u64) -> Self {
        Self { subpartition, mark, segment, next_batch, run_end: mark, ..Self::default() }
    }

    pub(super) fn at_segment(log: &mut Log, number: u64, subpartition: usize) -> Result<Self> {
        let (mark, cut) = (log.segment_mark(number, subpartition)?, history::cut(log, number, subpartition)?);
        let mark = cut.filter(|cut| cut.mark.offset <= mark.offset).map_or(mark, |cut| cut.mark);
        Ok(Self { cut, ..Self::new(subpartition, mark, number, log.header.batches_offset()) })
    }

    /// Checks every chunk of `entry`'s run, which must follow the log's end. Its batch is at `at`.
    pub(super) fn check_run(log: &mut Log, at: Location, entry: &IndexEntry) -> Result<()> {
        let subpartition = entry.subpartition as usize;
        let mut cursor = Self::new(subpartition, log.ends[subpartition], at.segment, at.offset);
        cursor.enter(entry);
        while !cursor.run.is_empty() {
            let stored = cursor.read_head(log)?;
            cursor.skip(log, &stored)?;
        }
        cursor.check_run_end(log)
    }

    /// At the start of the segment at `index` of the log's list.
    pub(super) fn at_index(log: &mut Log, index: usize, subpartition: usize) -> Result<Self> {
        Self::at_segment(log, log.segments.list()[index].number, subpartition)
    }

    pub(super) fn segment(&self) -> u64 {
        self.segment
    }

    /// At the end of a log.
    #[inline]
    pub(super) fn at_end(log: &Log, subpartition: usize) -> Self {
        let last = log.segments.newest();
        Self::new(subpartition, log.ends[subpartition], last.number, last.len)
    }

    pub(super) fn damaged(&self, log: &Log, fault: &str) -> Error {
        log.damaged(Location { segment: self.segment, offset: self.run.start }, fault)
    }

    /// Takes one step towards the next chunk, with a few reads at most. A run is passed over unread if
    /// `skips` says so of the mark at its end.
    pub(super) fn advance(&mut self, log: &mut Log, skips: impl Fn(&Mark) -> bool) -> Result<Found> {
        let oldest = log.segments.oldest().number;
        if self.segment < oldest {
            *self = Self::at_segment(log, oldest, self.subpartition)?;
            return Ok(Found::Freed);
        }
        if let Some(cut) = self.cut.filter(|cut| cut.mark.offset <= self.mark.offset) {
            return self.go_on_in(log, cut.next_segment, "a later writer has cut it inside a chunk");
        }
        if !self.run.is_empty() {
            return self.read_head(log).map(Found::Chunk);
        }
        self.check_run_end(log)?;
        if self.next_batch >= log.segment(self.segment)?.len {
            let is_last = self.segment == log.segments.newest().number;
            return if is_last {
                Ok(Found::End)
            } else {
                self.go_on_in(log, self.segment + 1, "it was shortened")
            };
        }
        let at = Location { segment: self.segment, offset: self.next_batch };
        self.next_batch = sparse::next_batch_with(log, at, self.subpartition);
        if self.next_batch > at.offset {
            return Ok(Found::Nothing);
        }
        let batch = log.batch(at)?;
        if let Some(entry) = log.find_entry(at, batch, self.subpartition)? {
            let end =
                self.cut.filter(|cut| cut.mark.offset <= entry.end.offset).map_or(entry.end, |cut| cut.mark);
            if end.offset <= self.mark.offset {
                return Err(log.damaged(at, "a run is out of order"));
            } else if skips(&end) || self.first_ms > 0 && log.batch_ms(at.segment, batch)? < self.first_ms {
                (self.mark, self.run_end) = (end, end);
            } else {
                self.enter(&entry);
            }
        }
        self.next_batch += batch.len;
        Ok(Found::Nothing)
    }

    /// Begins a run of the next batch.
    fn enter(&mut self, entry: &IndexEntry) {
        let start = self.next_batch + u64::from(entry.start);
        (self.run, self.run_end) = (start..start + u64::from(entry.len), entry.end);
    }

    fn check_run_end(&self, log: &Log) -> Result<()> {
        if self.mark == self.run_end {
            Ok(())
        } else {
            Err(self.damaged(log, "a run does not end where its index says"))
        }
    }

    /// Moves to the start of segment `number`. It is a `fault` of this segment if that is another point.
    fn go_on_in(&mut self, log: &mut Log, number: u64, fault: &str) -> Result<Found> {
        let next = Self::at_segment(log, number, self.subpartition)?;
        if next.mark != self.mark {
            return Err(log.damaged(Location { segment: self.segment, offset: self.next_batch }, fault));
        }
        *self = Self { first_ms: self.first_ms, ..next };
        Ok(Found::Nothing)
    }

    fn read_ahead_to(&self) -> u64 {
        if self.last_was_large { 0 } else { self.run.end.min(self.run.start + READ_AHEAD_BYTES) }
    }

    fn read_head(&mut self, log: &mut Log) -> Result<StoredHead> {
        if let Some(stored) = self.next_chunk {
            return Ok(stored);
        }
        let (header, bytes) = log.read(
            Location { segment: self.segment, offset: self.run.start },
            CHUNK_HEADER_BYTES,
            self.read_ahead_to(),
        )?;
        let stored = header.decode_chunk(*bytes.first_chunk().expect("that many bytes were read"));
        let stored = stored.map_err(|fault| self.damaged(log, fault))?;
        if self.body_location().offset + stored.head.len as u64 > self.run.end {
            return Err(self.damaged(log, "a chunk overruns its run"));
        }
        self.last_was_large = stored.head.len >= LARGE_CHUNK_BYTES;
        Ok(*self.next_chunk.insert(stored))
    }

    fn body_location(&self) -> Location {
        Location { segment: self.segment, offset: self.run.start + CHUNK_HEADER_BYTES as u64 }
    }

    fn chunk_start(&self) -> ChunkStart {
        ChunkStart { subpartition: self.subpartition, offset: self.mark.offset }
    }

    /// Reads the body of the chunk that was found into `body`, checks it there, and moves past it.
    pub(super) fn take_into(&mut self, log: &mut Log, stored: &StoredHead, body: &mut [u8]) -> Result<()> {
        log.read_into(self.body_location(), body)?;
        log.header.check_chunk(self.chunk_start(), stored, body).map_err(|fault| self.damaged(log, fault))?;
        self.pass(stored, stored.head, body);
        Ok(())
    }

    /// Reads and checks the chunk that was found, and lends it to `visit` with the mark before it. `visit`
    /// returns how far it has come, and the cursor moves past the chunk if that is all of it.
    pub(super) fn lend(
        &mut self,
        log: &mut Log,
        stored: &StoredHead,
        visit: impl FnOnce(&Mark, ChunkRest<'_>) -> Result<Mark, &'static str>,
    ) -> Result<()> {
        let (header, bytes) = log.read(self.body_location(), stored.head.len, self.read_ahead_to())?;
        let outcome = header.check_chunk(self.chunk_start(), stored, bytes).and_then(|()| {
            let alignment = header.alignment;
            let unpacked;
            let (head, body) = match stored.packed {
                true => {
                    let head = Chunk { len: unpacked_len(bytes, alignment)?, ..stored.head };
                    header.check_bounds(head)?;
                    unpacked = unpack(bytes, head.len)?;
                    (head, unpacked.as_ref())
                }
                false => (stored.head, bytes),
            };
            if visit(&self.mark, ChunkRest { head, body, alignment })?.offset >= self.mark.offset + span(head)
            {
                self.pass(stored, head, body);
            }
            Ok(())
        });
        outcome.map_err(|fault| self.damaged(log, fault))
    }

    /// Reads and checks the chunk that was found, and moves past it.
    pub(super) fn skip(&mut self, log: &mut Log, stored: &StoredHead) -> Result<()> {
        self.lend(log, stored, |start, chunk| Ok(Mark { offset: start.offset + span(chunk.head), ..*start }))
    }

    fn pass(&mut self, stored: &StoredHead, head: Chunk, body: &[u8]) {
        self.mark.pass(head, body);
        (self.run.start, self.next_chunk) = (self.body_location().offset + stored.head.len as u64, None);
    }
}
