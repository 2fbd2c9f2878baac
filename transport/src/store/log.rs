//! A partition's log: appending batches to its segments within the quota, and reading them.

use std::fmt::Display;
use std::io::{self, IoSlice};
use std::ops::Range;

use foldhash::HashMap;

use super::files::{Segment, SegmentFiles};
use super::format::{BATCH_HEADER_BYTES, BatchHeader, ENTRY_BYTES, IndexEntry, Location, LogHeader};
use super::format::{SEGMENT_HEADER_BYTES, SEGMENT_MARK_BYTES};
use super::mark::Mark;
use super::segments::Segments;
use crate::record::tag;
use crate::{Error, ErrorExt, ErrorKind, Result, limits};

const LARGEST_DEFAULT_SEGMENT_BYTES: u64 = 64 << 20;
/// What is read with a batch's header, and the most of its index that is read at once.
const INDEX_READ_BYTES: u64 = 4096;
/// How many batch headers are remembered. Every subpartition's consumer passes the same ones.
const KNOWN_BATCHES: usize = 64;

/// How much disk a log may use. `tidegate::Store` documents each field.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct DiskLimits {
    pub max_bytes: Option<u64>,
    pub keep_bytes: Option<u64>,
    pub segment_bytes: Option<u64>,
}

/// The segments of one partition.
pub struct Log {
    pub(super) header: LogHeader,
    pub(super) segments: Segments,
    limits: DiskLimits,
    /// Where each subpartition ends in the files.
    pub(super) ends: Box<[Mark]>,
    /// The last bytes that were read, and where they lie.
    cache: Vec<u8>,
    cached_segment: u64,
    cached: Range<u64>,
    /// Headers that were read lately, by segment and offset.
    known_batches: HashMap<(u64, u64), BatchHeader>,
}

impl Log {
    fn new(
        header: LogHeader,
        files: Box<dyn SegmentFiles>,
        segments: Vec<Segment>,
        limits: DiskLimits,
    ) -> Self {
        Self {
            ends: vec![Mark::default(); header.subpartitions].into(),
            segments: Segments::new(files, segments, limits.keep_bytes),
            header,
            limits,
            cache: Vec::new(),
            cached_segment: 0,
            cached: 0..0,
            known_batches: HashMap::default(),
        }
    }

    /// Writes the first segment of a new log.
    pub fn create(header: LogHeader, files: Box<dyn SegmentFiles>, limits: DiskLimits) -> Result<Self> {
        let mut log = Self::new(header, files, Vec::new(), limits);
        match log.start_segment(0) {
            Ok(()) => Ok(log),
            Err(error) => {
                let _ = log.segments.delete();
                Err(error)
            }
        }
    }

    /// Opens a log that is written no more, given its segments, of which there is at least one.
    pub fn open(mut files: Box<dyn SegmentFiles>, segments: Vec<Segment>, checks_sums: bool) -> Result<Self> {
        let header = read_header(&mut *files, segments[0], checks_sums)?;
        let mut log = Self::new(header, files, segments, DiskLimits::default());
        // Damage is left to the consumers that come to it, so that all before it can still be read.
        let _ = log.find_ends();
        Ok(log)
    }

    /// Checks that the log would still open if the segment at `index` were its oldest.
    pub(super) fn check_header(&mut self, index: usize) -> Result<()> {
        let segment = self.segments.list()[index];
        read_header(&mut *self.segments.files, segment, self.header.checks_sums).map(drop)
    }

    fn find_ends(&mut self) -> Result<()> {
        // After a crash the newest segments may have no marks.
        let marked = (0..self.segments.list().len()).rev().find_map(|index| {
            let segment = self.segments.list()[index];
            let marks =
                (0..self.ends.len()).map(|subpartition| self.segment_mark(segment.number, subpartition));
            Some((segment, marks.collect::<Result<_>>().ok()?))
        });
        let Some((Segment { number, len }, marks)) = marked else { return Ok(()) };
        self.ends = marks;
        let mut offset = self.header.batches_offset();
        while offset < len {
            let batch = self.batch(number, offset)?;
            self.check_range(number, offset..offset + batch.len)?;
            for index in 0..batch.entries {
                let entry = self.entry(number, offset, batch, index)?;
                self.ends[entry.subpartition as usize] = entry.end;
            }
            offset += batch.len;
        }
        Ok(())
    }

    /// Whether every subpartition has its end, and no segment is missing.
    pub(super) fn is_complete(&self) -> bool {
        let later_segments = self.segments.newest().number - self.segments.oldest().number;
        later_segments < self.segments.list().len() as u64
            && self.ends.iter().all(|end| end.ending == Some(tag::END))
    }

    /// The size past which a new segment starts.
    pub(super) fn segment_bytes(&self) -> u64 {
        let DiskLimits { max_bytes, keep_bytes, segment_bytes } = self.limits;
        let fractions = [max_bytes.map(|bytes| bytes / 8), keep_bytes.map(|bytes| bytes / 4)];
        let default_bytes = fractions.into_iter().flatten().fold(LARGEST_DEFAULT_SEGMENT_BYTES, u64::min);
        // Each segment starts with a mark for every subpartition, which must stay a small part of it.
        let bytes = segment_bytes.unwrap_or(default_bytes).max(16 * self.header.batches_offset());
        bytes.min(tidegate_shm::max_file_bytes() as u64 / 2)
    }

    /// Starts a new segment if the last is full, and says where a batch of up to `most_bytes` will lie.
    /// `None` if it must wait for a sync.
    pub(super) fn next_batch(&mut self, most_bytes: u64) -> Result<Option<Location>> {
        self.segments.check()?;
        let (last, front_bytes) = (self.segments.newest(), self.header.batches_offset());
        if last.len >= self.segment_bytes() && last.len > front_bytes {
            if self.segments.is_behind() || self.awaits_room(front_bytes) {
                return Ok(None);
            }
            self.start_segment(last.number + 1)?;
        }
        let Segment { number, len } = self.segments.newest();
        Ok((!self.awaits_room(most_bytes)).then_some(Location { segment: number, offset: len }))
    }

    /// The quota, if `bytes` more would exceed it.
    fn exceeded_quota(&self, bytes: u64) -> Option<u64> {
        self.limits.max_bytes.filter(|quota| self.segments.disk_bytes() + bytes > *quota)
    }

    fn awaits_room(&self, bytes: u64) -> bool {
        self.exceeded_quota(bytes).is_some() && self.segments.is_freeing()
    }

    fn start_segment(&mut self, number: u64) -> Result<()> {
        let bytes = self.header.encode_segment(number, &self.ends);
        self.write(Segment { number, len: 0 }, &mut [IoSlice::new(&bytes)])
    }

    /// Writes the batch that [`Log::next_batch`] has placed.
    pub(super) fn append(&mut self, parts: &mut [IoSlice<'_>], index: &[IndexEntry]) -> Result<()> {
        self.write(self.segments.newest(), parts)?;
        index.iter().for_each(|entry| self.ends[entry.subpartition as usize] = entry.end);
        Ok(())
    }

    fn write(&mut self, segment: Segment, parts: &mut [IoSlice<'_>]) -> Result<()> {
        if let Some(quota) = self.exceeded_quota(parts.iter().map(|part| part.len() as u64).sum()) {
            let (name, advice) = (&self.header.name, "raise max_bytes, or free what is no longer needed");
            let message =
                format!("partition \"{name}\" has reached its disk quota of {quota} bytes; {advice}");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        self.segments.append(segment, parts)
    }

    fn name_of(&self, number: u64) -> String {
        self.segments.files.name_of(number)
    }

    pub(super) fn damaged(
        &self,
        Location { segment: number, offset }: Location,
        fault: impl Display,
    ) -> Error {
        damaged(&self.name_of(number), format_args!("{fault}, near byte {offset}"))
    }

    /// The error for a subpartition that has no more in the files, and no ending.
    pub(super) fn unfinished(&self) -> Error {
        let last = self.name_of(self.segments.newest().number);
        let causes = "its writer stopped first, or the file was shortened, or later ones are missing";
        Error::new(ErrorKind::InvalidState, format!("{last} ends before the partition does: {causes}"))
    }

    /// The size of segment `number`, which must not be before the oldest.
    pub(super) fn segment_len(&self, number: u64) -> Result<u64> {
        let index = self.segments.list().binary_search_by_key(&number, |segment| segment.number);
        let missing = |_| Error::new(ErrorKind::InvalidState, format!("{} is missing", self.name_of(number)));
        index.map(|index| self.segments.list()[index].len).map_err(missing)
    }

    /// Checks that segment `number` has the bytes of `range`, and returns its size.
    fn check_range(&self, number: u64, range: Range<u64>) -> Result<u64> {
        match self.segment_len(number)? {
            len if range.end <= len => Ok(len),
            _ if number == self.segments.newest().number => Err(self.unfinished()),
            _ => Err(damaged(&self.name_of(number), SHORTENED)),
        }
    }

    /// Reads straight into `bytes`.
    pub(super) fn read_into(
        &mut self,
        Location { segment: number, offset }: Location,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.check_range(number, offset..offset + bytes.len() as u64)?;
        self.segments
            .files
            .read(number, offset, bytes)
            .map_err(|error| unreadable(&self.name_of(number), &error))
    }

    /// The `len` bytes at `at`. If they must be read, those up to `ahead` are read with them for later calls.
    pub(super) fn read(&mut self, at: Location, len: usize, ahead: u64) -> Result<(&LogHeader, &[u8])> {
        let (Location { segment: number, offset: start }, end) = (at, at.offset + len as u64);
        if self.cached_segment != number || start < self.cached.start || end > self.cached.end {
            let end = ahead.clamp(end, self.check_range(number, start..end)?);
            let mut cache = std::mem::take(&mut self.cache);
            cache.resize(cache.len().max((end - start) as usize), 0);
            let outcome = self.read_into(at, &mut cache[..(end - start) as usize]);
            (self.cache, self.cached_segment) = (cache, number);
            self.cached = if outcome.is_ok() { start..end } else { 0..0 };
            outcome?;
        }
        Ok((&self.header, &self.cache[(start - self.cached.start) as usize..][..len]))
    }

    /// Where `subpartition` stands at the start of segment `number`.
    pub(super) fn segment_mark(&mut self, number: u64, subpartition: usize) -> Result<Mark> {
        let at = Location { segment: number, offset: self.header.mark_offset(subpartition) };
        let (header, bytes) = self.read(at, SEGMENT_MARK_BYTES, at.offset + INDEX_READ_BYTES)?;
        header.decode_segment_mark(at, bytes).map_err(|fault| self.damaged(at, fault))
    }

    pub(super) fn batch(&mut self, number: u64, offset: u64) -> Result<BatchHeader> {
        if let Some(batch) = self.known_batches.get(&(number, offset)) {
            return Ok(*batch);
        }
        let at = Location { segment: number, offset };
        let index_bytes = (self.header.subpartitions * ENTRY_BYTES) as u64;
        let ahead = if index_bytes < INDEX_READ_BYTES { offset + INDEX_READ_BYTES } else { 0 };
        let (header, bytes) = self.read(at, BATCH_HEADER_BYTES, ahead)?;
        let batch = header.decode_batch(at, bytes).map_err(|fault| self.damaged(at, fault))?;
        if self.known_batches.len() == KNOWN_BATCHES {
            self.known_batches.clear();
        }
        self.known_batches.insert((number, offset), batch);
        Ok(batch)
    }

    fn entry(
        &mut self,
        number: u64,
        batch_offset: u64,
        batch: BatchHeader,
        index: usize,
    ) -> Result<IndexEntry> {
        let at = entry_location(Location { segment: number, offset: batch_offset }, index);
        let (header, bytes) = self.read(at, ENTRY_BYTES, 0)?;
        header.decode_entry(at, bytes, batch).map_err(|fault| self.damaged(at, fault))
    }

    /// `subpartition`'s entry in the batch at `at`, if it has one.
    pub(super) fn find_entry(
        &mut self,
        at: Location,
        batch: BatchHeader,
        subpartition: usize,
    ) -> Result<Option<IndexEntry>> {
        // The entries are in order, so its place is short of its number by at most those that are left out.
        let left_out = self.header.subpartitions - batch.entries;
        let mut places = subpartition.saturating_sub(left_out)..batch.entries.min(subpartition + 1);
        while !places.is_empty() {
            if places.len() * ENTRY_BYTES <= INDEX_READ_BYTES as usize {
                self.read(entry_location(at, places.start), places.len() * ENTRY_BYTES, 0)?;
            }
            let middle = places.start.midpoint(places.end);
            let entry = self.entry(at.segment, at.offset, batch, middle)?;
            match (entry.subpartition as usize).cmp(&subpartition) {
                std::cmp::Ordering::Equal => return Ok(Some(entry)),
                std::cmp::Ordering::Less => places.start = middle + 1,
                std::cmp::Ordering::Greater => places.end = middle,
            }
        }
        Ok(None)
    }
}

fn read_header(files: &mut dyn SegmentFiles, segment: Segment, checks_sums: bool) -> Result<LogHeader> {
    let Segment { number, len } = segment;
    let mut bytes = vec![0; len.min((SEGMENT_HEADER_BYTES + limits::NAME_BYTES) as u64) as usize];
    files.read(number, 0, &mut bytes).map_err(|error| unreadable(&files.name_of(number), &error))?;
    LogHeader::decode(number, &bytes, checks_sums).map_err(|fault| damaged(&files.name_of(number), fault))
}

/// Where entry `index` of the batch at `at` lies.
pub(super) fn entry_location(Location { segment: number, offset }: Location, index: usize) -> Location {
    Location { segment: number, offset: offset + (BATCH_HEADER_BYTES + index * ENTRY_BYTES) as u64 }
}

const SHORTENED: &str = "it was shortened";

fn damaged(file: &str, fault: impl Display) -> Error {
    Error::new(ErrorKind::InvalidState, format!("{file} is damaged: {fault}"))
}

fn unreadable(file: &str, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged(file, SHORTENED),
        _ => Error::os(format_args!("read {file}"), error),
    }
}
