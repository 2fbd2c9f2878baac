//! The next batch of a log, while it is gathered in memory. Consumers that are catching up read it here.

use std::io::IoSlice;
use std::ops::Range;

use tidegate_shm::Chunk;

use super::format::{BATCH_HEADER_BYTES, BatchHeader, CHUNK_BYTES, CHUNK_HEADER_BYTES, ENTRY_BYTES};
use super::format::{ChunkStart, IndexEntry};
use super::log::{Log, entry_location};
use super::mark::{Mark, span};
use crate::proto::compression::Packer;
use crate::record::tag;
use crate::{Compression, Result};

/// The least capacity, which holds the largest chunk.
pub(super) const MIN_STAGING_BYTES: usize = CHUNK_BYTES + CHUNK_HEADER_BYTES + size_of::<StagedChunk>();

struct StagedChunk {
    head: Chunk,
    /// Where the room for its header starts. Its body follows that.
    start: u32,
    /// The next chunk of its subpartition.
    next: Option<u32>,
}

impl StagedChunk {
    fn body(&self) -> Range<usize> {
        let start = self.start as usize + CHUNK_HEADER_BYTES;
        start..start + self.head.len
    }
}

#[derive(Clone, Copy, Default)]
struct StagedRun {
    /// Its first chunk and its last.
    chunks: Option<(u32, u32)>,
    /// The last one is all of whole records.
    last_is_whole: bool,
    /// Where the subpartition ends, with them.
    end: Mark,
}

/// A chunk in a [`Staging`], and the mark before it.
#[derive(Clone, Copy)]
pub(super) struct StagedCursor {
    batch: u64,
    index: u32,
    start: Mark,
}

#[derive(Default)]
pub(super) struct Staging {
    bytes: Vec<u8>,
    capacity_bytes: usize,
    chunks: Vec<StagedChunk>,
    runs: Box<[StagedRun]>,
    /// The subpartitions that have chunks here.
    touched: Vec<u32>,
    /// Counts the batches, so that a cursor into an earlier one is known to be stale.
    batch: u64,
    /// A time by which all of it was written. `None` if more has come since the clock was read.
    time_ms: Option<u64>,
    /// It holds a barrier or an ending, whose consumers wait for the disk.
    is_urgent: bool,
    packer: Packer,
    scratch: Vec<u8>,
}

impl Staging {
    /// For a log whose subpartitions stand at `ends`.
    pub(super) fn new(ends: &[Mark], capacity_bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity_bytes),
            capacity_bytes,
            runs: ends.iter().map(|&end| StagedRun { end, ..StagedRun::default() }).collect(),
            ..Self::default()
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// A time by which all of it was written.
    pub(super) fn time_ms(&self, log: &Log) -> u64 {
        self.time_ms.unwrap_or_else(|| log.segments.files.now_ms())
    }

    /// Reads the clock if more has come.
    pub(super) fn note_time(&mut self, log: &Log) {
        self.time_ms = Some(self.time_ms(log));
    }

    /// Where `subpartition` ends, with what is gathered here.
    #[inline]
    pub(super) fn end(&self, subpartition: usize) -> &Mark {
        &self.runs[subpartition].end
    }

    /// Copies a chunk in. False if the batch is full.
    #[inline]
    pub(super) fn push(&mut self, subpartition: usize, head: Chunk, body: &[u8]) -> bool {
        let chunks_bytes = (self.chunks.len() + 1) * size_of::<StagedChunk>();
        if self.bytes.len() + chunks_bytes + CHUNK_HEADER_BYTES + body.len() > self.capacity_bytes {
            return false;
        }
        let (run, index) = (&mut self.runs[subpartition], self.chunks.len() as u32);
        let is_whole = run.end.has_whole_records(head);
        let newest = self.chunks.last_mut().filter(|_| run.chunks.is_some_and(|(_, last)| last + 1 == index));
        match newest {
            // Without this, a writer that flushes each record would store a header for each.
            Some(StagedChunk { head: newest, .. })
                if is_whole && run.last_is_whole && newest.len + head.len <= CHUNK_BYTES =>
            {
                (newest.len, newest.records) = (newest.len + head.len, newest.records + head.records);
            }
            _ => {
                match &mut run.chunks {
                    Some((_, last)) => {
                        self.chunks[std::mem::replace(last, index) as usize].next = Some(index)
                    }
                    None => {
                        run.chunks = Some((index, index));
                        self.touched.push(subpartition as u32);
                    }
                }
                self.chunks.push(StagedChunk { head, start: self.bytes.len() as u32, next: None });
                self.bytes.extend([0; CHUNK_HEADER_BYTES]);
            }
        }
        self.bytes.extend_from_slice(body);
        run.last_is_whole = is_whole;
        run.end.pass(head, body);
        self.time_ms = None;
        self.is_urgent |= head.tag == tag::BARRIER || tag::is_last(head.tag);
        true
    }

    /// Moves `cursor` to the chunk of `subpartition` that `at` lies in, and returns that chunk. `stored` is
    /// where the subpartition ends in the files. `None` if nothing follows `at` yet.
    #[inline]
    pub(super) fn chunk_at(
        &self,
        subpartition: usize,
        stored: &Mark,
        at: &Mark,
        cursor: &mut Option<StagedCursor>,
    ) -> Option<(Mark, Chunk, &[u8])> {
        let (first, _) =
            self.runs[subpartition].chunks.filter(|_| at.offset < self.end(subpartition).offset)?;
        cursor.take_if(|cursor| cursor.batch != self.batch);
        let cursor = cursor.get_or_insert(StagedCursor { batch: self.batch, index: first, start: *stored });
        loop {
            let chunk = &self.chunks[cursor.index as usize];
            let body = &self.bytes[chunk.body()];
            if at.offset < cursor.start.offset + span(chunk.head) {
                return Some((cursor.start, chunk.head, body));
            }
            cursor.index = chunk.next?;
            cursor.start.pass(chunk.head, body);
        }
    }

    /// Appends what is gathered to `log` as one batch. False if that must wait for a sync. Then, and after
    /// an error, it is all still here.
    pub(super) fn write_to(&mut self, log: &mut Log) -> Result<bool> {
        let mut len = BATCH_HEADER_BYTES + self.touched.len() * ENTRY_BYTES;
        let Some((at, delay_ms)) = log.next_batch((len + self.bytes.len()) as u64, self.time_ms(log))? else {
            return Ok(false);
        };
        self.touched.sort_unstable();
        let (mut index, mut parts, mut packed) =
            (Vec::with_capacity(self.touched.len()), Vec::new(), Vec::new());
        for place in 0..self.touched.len() {
            let subpartition = self.touched[place];
            let run_len = self.seal_run(subpartition as usize, log, &mut parts, &mut packed);
            let end = *self.end(subpartition as usize);
            index.push(IndexEntry { subpartition, start: len as u32, len: run_len as u32, end });
            len += run_len;
        }
        let mut front = log
            .header
            .encode_batch(at, BatchHeader { entries: index.len(), len: len as u64, delay_ms })
            .to_vec();
        for (place, entry) in index.iter().enumerate() {
            front.extend(log.header.encode_entry(entry_location(at, place), entry));
        }
        let slice =
            |part: Part| IoSlice::new(&(if part.is_packed { &packed } else { &self.bytes })[part.range]);
        let mut slices =
            Vec::from_iter([IoSlice::new(&front)].into_iter().chain(parts.into_iter().map(slice)));
        log.append(&mut slices, &index, delay_ms)?;

        self.touched.drain(..).for_each(|subpartition| self.runs[subpartition as usize].chunks = None);
        self.bytes.clear();
        self.chunks.clear();
        (self.batch, self.is_urgent) = (self.batch + 1, false);
        Ok(true)
    }

    /// Gives each chunk of a run its header, adds it to `parts`, and returns the run's length.
    fn seal_run(
        &mut self,
        subpartition: usize,
        log: &Log,
        parts: &mut Vec<Part>,
        packed: &mut Vec<u8>,
    ) -> usize {
        let (mut offset, mut len) = (log.ends[subpartition].offset, 0);
        let mut next = self.runs[subpartition].chunks.map(|(first, _)| first);
        let packs = log.header.compression == Compression::Lz4;
        while let Some(chunk) = next.map(|index| &self.chunks[index as usize]) {
            let (at, body) = (ChunkStart { subpartition, offset }, &self.bytes[chunk.body()]);
            let may_pack = packs && chunk.head.tag == tidegate_shm::DATA;
            let part = match may_pack.then(|| self.packer.pack(body, &mut self.scratch)).flatten() {
                Some(body) => {
                    let start = packed.len();
                    packed.extend(log.header.encode_chunk(at, chunk.head, true, body));
                    packed.extend_from_slice(body);
                    Part { is_packed: true, range: start..packed.len() }
                }
                None => {
                    let header = log.header.encode_chunk(at, chunk.head, false, body);
                    self.bytes[chunk.start as usize..chunk.body().start].copy_from_slice(&header);
                    Part { is_packed: false, range: chunk.start as usize..chunk.body().end }
                }
            };
            (offset, len, next) = (offset + span(chunk.head), len + part.range.len(), chunk.next);
            match parts.last_mut() {
                Some(last) if last.is_packed == part.is_packed && last.range.end == part.range.start => {
                    last.range.end = part.range.end;
                }
                _ => parts.push(part),
            }
        }
        len
    }
}

/// Adjacent bytes of a batch, among the packed chunks or the gathered ones.
struct Part {
    is_packed: bool,
    range: Range<usize>,
}
