//! A partition's log: appending batches to its segments within the quota, and reading them.

use std::fmt::Display;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::durable::DurableBarriers;
use super::files::{Segment, SegmentFiles};
use super::format::{BATCH_HEADER_BYTES, BatchHeader, ENTRY_BYTES, IndexEntry, Location, LogHeader};
use super::format::{Generation, PREFACE_BYTES, Preface, SEGMENT_HEADER_BYTES, SEGMENT_MARK_BYTES};
use super::history::History;
use super::mark::Mark;
use super::segments::Segments;
use super::sparse::SparseIndex;
use crate::record::tag;
use crate::{Durability, Error, ErrorExt, ErrorKind, Result};

const LARGEST_DEFAULT_SEGMENT_BYTES: u64 = 64 << 20;
/// What is read with a batch's header, and the most of its index that is read at once. The disk reads a page anyway.
pub(super) const INDEX_READ_BYTES: u64 = tidegate_shm::PAGE_BYTES as u64;
/// How many batch headers are remembered. Every subpartition's consumer passes the same ones.
const KNOWN_BATCHES: usize = 64;

/// How much disk a log may use. `tidegate::Store` documents each field.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct DiskLimits {
    pub max_bytes: Option<u64>,
    pub keep_bytes: Option<u64>,
    pub keep_for: Option<Duration>,
    pub segment_bytes: Option<u64>,
}

/// The segments of one partition.
pub struct Log {
    pub(super) header: LogHeader,
    pub(super) segments: Segments,
    limits: DiskLimits,
    /// Where each subpartition ends in the files.
    pub(super) ends: Box<[Mark]>,
    pub(super) history: History,
    pub(super) durable: DurableBarriers,
    /// The time of the last batch, and the base time of the newest segment.
    pub(super) last_ms: u64,
    base_ms: u64,
    /// The time of the newest segment's first batch, while more may follow.
    first_batch_ms: Option<u64>,
    /// When a segment is next to be closed or freed for its age.
    expiry: Option<Instant>,
    /// The size of the files when the quota last refused a write.
    refused_at_bytes: Option<u64>,
    pub(super) sparse: SparseIndex,
    /// The preface that was read last, and its segment.
    known_preface: Option<(u64, Option<Preface>)>,
    /// The last bytes that were read, and where they lie.
    cache: Vec<u8>,
    cached_segment: u64,
    cached: Range<u64>,
    /// Headers that were read lately, by segment and offset.
    known_batches: HashMap<(u64, u64), BatchHeader>,
}

impl Log {
    /// It has read and written nothing yet.
    pub(super) fn new(
        header: LogHeader,
        files: Box<dyn SegmentFiles>,
        segments: Vec<Segment>,
        limits: DiskLimits,
    ) -> Self {
        let ends = Box::from(vec![Mark::default(); header.subpartitions]);
        Self {
            durable: DurableBarriers::up_to(&ends),
            ends,
            history: History::default(),
            last_ms: 0,
            base_ms: 0,
            first_batch_ms: None,
            expiry: None,
            refused_at_bytes: None,
            sparse: SparseIndex::default(),
            known_preface: None,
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
        match log.start_segment(0, log.segments.files.now_ms()) {
            Ok(()) => Ok(log),
            Err(error) => {
                let _ = log.delete();
                Err(error)
            }
        }
    }

    /// Writes the first segment of a writer that goes on at [`Log::ends`], and blocks until that is durable.
    pub(super) fn begin(&mut self, generation: Generation) -> Result<()> {
        // Segments have been removed, and their numbers may be used again.
        (self.cached, self.known_preface, self.known_batches) = Default::default();
        if generation.number > 0 {
            self.history.push(generation);
            self.expire(Instant::now());
            while self.awaits_room(self.header.front_bytes()) {
                self.segments.await_sync();
                self.segments.check()?;
            }
        }
        self.start_segment(generation.first_segment, self.segments.files.now_ms())?;
        self.durable = DurableBarriers::up_to(&self.ends);
        self.segments.sync_now()
    }

    /// Removes every file. The log is of no use afterwards.
    pub(super) fn delete(&mut self) -> Result<()> {
        self.segments.delete(self.history.current().first_segment)
    }

    /// Deletes a log that nothing was ever written to.
    pub(super) fn discard_if_new(&mut self) {
        if self.history.current().number == 0 {
            let _ = self.delete();
        }
    }

    pub(super) fn set_header(&mut self, header: LogHeader) {
        (self.ends, self.header) = (vec![Mark::default(); header.subpartitions].into(), header);
    }

    /// Whether every subpartition has its end, and no segment is missing.
    pub(super) fn is_complete(&self) -> bool {
        let later_segments = self.segments.newest().number - self.segments.oldest().number;
        later_segments < self.segments.list().len() as u64
            && self.ends.iter().all(|end| end.ending == Some(tag::END))
    }

    /// The size past which a new segment starts.
    pub(super) fn segment_bytes(&self) -> u64 {
        let DiskLimits { max_bytes, keep_bytes, segment_bytes, .. } = self.limits;
        let fractions = [max_bytes.map(|bytes| bytes / 8), keep_bytes.map(|bytes| bytes / 4)];
        let default_bytes = fractions.into_iter().flatten().fold(LARGEST_DEFAULT_SEGMENT_BYTES, u64::min);
        // The quota must hold what is kept, the oldest segment with its last batch, and a new batch.
        let spare_bytes = max_bytes.zip(keep_bytes).and_then(|(max, keep)| max.checked_sub(keep));
        let bytes =
            segment_bytes.unwrap_or(default_bytes).min(spare_bytes.map_or(u64::MAX, |bytes| bytes / 4));
        // Each segment starts with a mark for every subpartition, which must stay a small part of it.
        bytes.max(16 * self.header.batches_offset()).min(tidegate_shm::max_file_bytes() as u64 / 2)
    }

    /// Starts a new segment if the last is full, and says where a batch of up to `most_bytes` will lie, and
    /// what its delay is if its time is `time_ms`. `None` if it must wait for a sync.
    pub(super) fn next_batch(&mut self, most_bytes: u64, time_ms: u64) -> Result<Option<(Location, u32)>> {
        self.segments.check()?;
        self.check_quota()?;
        // The clock may have been set back.
        let (last, time_ms) = (self.segments.newest(), time_ms.max(self.last_ms));
        let is_full = last.len >= self.segment_bytes() && last.len > self.header.front_bytes();
        if (is_full || time_ms > self.base_ms + u64::from(u32::MAX)) && !self.close_segment(time_ms)? {
            return Ok(None);
        }
        let delay_ms = time_ms.saturating_sub(self.base_ms) as u32;
        Ok((!self.awaits_room(most_bytes)).then_some((self.segments.end(), delay_ms)))
    }

    /// Starts the next segment. False if that must wait for a sync.
    fn close_segment(&mut self, time_ms: u64) -> Result<bool> {
        if self.segments.is_behind() || self.awaits_room(self.header.front_bytes()) {
            return Ok(false);
        }
        self.start_segment(self.segments.newest().number + 1, time_ms).map(|()| true)
    }

    /// The quota, if `bytes` more would exceed it.
    fn exceeded_quota(&self, bytes: u64) -> Option<u64> {
        self.limits.max_bytes.filter(|quota| self.segments.disk_bytes() + bytes > *quota)
    }

    fn awaits_room(&self, bytes: u64) -> bool {
        self.exceeded_quota(bytes).is_some() && self.segments.is_freeing()
    }

    fn start_segment(&mut self, number: u64, base_ms: u64) -> Result<()> {
        let preface = Preface {
            generation: self.history.current(),
            first_unsynced: self.segments.durable_end().segment,
            earlier_ms: self.last_ms,
            base_ms,
        };
        let bytes = self.header.encode_segment(number, &self.ends, &preface);
        self.write(Location { segment: number, offset: 0 }, &mut [IoSlice::new(&bytes)])?;
        (self.base_ms, self.first_batch_ms) = (base_ms, None);
        Ok(())
    }

    /// Writes the batch that [`Log::next_batch`] has placed.
    pub(super) fn append(
        &mut self,
        parts: &mut [IoSlice<'_>],
        index: &[IndexEntry],
        delay_ms: u32,
    ) -> Result<()> {
        self.write(self.segments.end(), parts)?;
        self.last_ms = self.base_ms + u64::from(delay_ms);
        self.first_batch_ms.get_or_insert(self.last_ms);
        for entry in index {
            let before = std::mem::replace(&mut self.ends[entry.subpartition as usize], entry.end);
            self.durable.on_written(&before, &entry.end);
        }
        Ok(())
    }

    fn write(&mut self, at: Location, parts: &mut [IoSlice<'_>]) -> Result<()> {
        if self.exceeded_quota(parts.iter().map(|part| part.len() as u64).sum()).is_some() {
            self.refused_at_bytes = Some(self.segments.disk_bytes());
            return self.check_quota();
        }
        self.segments.append(at, parts).inspect(|()| self.refused_at_bytes = None)
    }

    /// Fails from when the quota has refused a write until something is freed.
    pub(super) fn check_quota(&self) -> Result<()> {
        let is_reached = self.refused_at_bytes.is_some_and(|bytes| self.segments.disk_bytes() >= bytes);
        let Some(quota) = self.limits.max_bytes.filter(|_| is_reached) else { return Ok(()) };
        let advice = match self.limits.keep_bytes {
            Some(_) => "raise max_bytes, or lower keep_bytes",
            None => "raise max_bytes, or free what is no longer needed",
        };
        let name = &self.header.name;
        let message = format!("partition \"{name}\" has reached its disk quota of {quota} bytes; {advice}");
        Err(Error::new(ErrorKind::Limit, message))
    }

    /// The log has all that it will ever have, and that is to be made durable.
    pub(super) fn finish(&mut self) {
        self.first_batch_ms = None;
        self.segments.finish();
    }

    /// No more will be written, so other nodes may serve the log.
    pub(super) fn stop_writing(&mut self) {
        self.first_batch_ms = None;
        self.segments.files.stop_writing();
    }

    /// Moves the syncing and the freeing on, without waiting. Returns whether anything has changed, and
    /// whether the [`Log::durability`] of a subpartition may have.
    pub(super) fn advance(&mut self, now: Instant) -> (bool, bool) {
        let has_changed = self.segments.advance();
        let has_failed = has_changed && self.segments.check().is_err();
        self.expire(now);
        let has_news = self.durable.advance(&mut self.segments, &self.ends, now);
        (self.segments.advance() || has_changed || has_news, has_news || has_failed)
    }

    /// When [`Log::advance`] is due even if no sync ends.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.durable.deadline().into_iter().chain(self.expiry).min()
    }

    pub(super) fn durability(&self, subpartition: usize) -> Durability {
        let has_stopped = self.segments.check().and_then(|()| self.check_quota()).is_err();
        Durability { below: self.durable.below(subpartition), has_stopped }
    }

    /// Frees the segments that are past their age. Only whole ones go, so the newest is closed at a quarter of it.
    fn expire(&mut self, now: Instant) {
        let Some(age) = self.limits.keep_for else { return };
        let (age_ms, now_ms) = (age.as_millis().min(1 << 50) as u64, self.segments.files.now_ms());
        let closes_ms = self.first_batch_ms.map(|first_ms| first_ms + age_ms / 4);
        if closes_ms.is_some_and(|closes_ms| closes_ms <= now_ms) && self.segments.check().is_ok() {
            // If this fails, so does the next batch, and that is reported.
            let _ = self.close_segment(now_ms);
        }
        let frees_ms = self.segments.expire(now_ms, age_ms);
        let next_ms = closes_ms.into_iter().chain(frees_ms).filter(|ms| *ms > now_ms).min();
        self.expiry = next_ms.and_then(|ms| now.checked_add(Duration::from_millis(ms - now_ms)));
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

    /// Segment `number`, which must not be before the oldest.
    pub(super) fn segment(&self, number: u64) -> Result<Segment> {
        let index = self.segments.list().binary_search_by_key(&number, |segment| segment.number);
        let missing = |_| Error::new(ErrorKind::InvalidState, format!("{} is missing", self.name_of(number)));
        index.map(|index| self.segments.list()[index]).map_err(missing)
    }

    /// Checks that segment `number` has the bytes of `range`, and returns its size.
    pub(super) fn check_range(&self, number: u64, range: Range<u64>) -> Result<u64> {
        match self.segment(number)?.len {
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

    /// Where `subpartition` stood when segment `number` was begun. A later writer may have cut it before that.
    pub(super) fn segment_mark(&mut self, number: u64, subpartition: usize) -> Result<Mark> {
        let at = Location { segment: number, offset: self.header.mark_offset(subpartition) };
        let (header, bytes) = self.read(at, SEGMENT_MARK_BYTES, at.offset + INDEX_READ_BYTES)?;
        header.decode_segment_mark(at, bytes).map_err(|fault| self.damaged(at, fault))
    }

    /// `None` for a segment of version 1.
    pub(super) fn preface(&mut self, number: u64) -> Result<Option<Preface>> {
        if let Some((_, preface)) = self.known_preface.filter(|(known, _)| *known == number) {
            return Ok(preface);
        }
        let (mut at, mut preface) = (Location { segment: number, offset: 0 }, None);
        if LogHeader::has_preface(self.read(at, SEGMENT_HEADER_BYTES, INDEX_READ_BYTES)?.1) {
            at.offset = self.header.batches_offset();
            let (header, bytes) = self.read(at, PREFACE_BYTES, 0)?;
            preface = Some(header.decode_preface(at, bytes).map_err(|fault| self.damaged(at, fault))?);
        }
        self.known_preface = Some((number, preface));
        Ok(preface)
    }

    /// A time by which all before the segment at `index` was written. Version 1 has only the files' own times.
    pub(super) fn earlier_ms(&mut self, index: usize) -> Result<u64> {
        let (number, before) =
            (self.segments.list()[index].number, self.segments.list()[index.saturating_sub(1)]);
        Ok(self.preface(number)?.map_or(before.modified_ms, |preface| preface.earlier_ms))
    }

    /// A time by which all of `batch` of segment `number` was written.
    pub(super) fn batch_ms(&mut self, number: u64, batch: BatchHeader) -> Result<u64> {
        match self.preface(number)? {
            Some(preface) => Ok(preface.base_ms + u64::from(batch.delay_ms)),
            None => self.segment(number).map(|segment| segment.modified_ms),
        }
    }

    pub(super) fn batch(&mut self, at: Location) -> Result<BatchHeader> {
        let Location { segment: number, offset } = at;
        if let Some(batch) = self.known_batches.get(&(number, offset)) {
            return Ok(*batch);
        }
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

    /// Entry `index` of the batch at `at`.
    pub(super) fn entry(&mut self, at: Location, batch: BatchHeader, index: usize) -> Result<IndexEntry> {
        let at = entry_location(at, index);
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
            let entry = self.entry(at, batch, middle)?;
            match (entry.subpartition as usize).cmp(&subpartition) {
                std::cmp::Ordering::Equal => return Ok(Some(entry)),
                std::cmp::Ordering::Less => places.start = middle + 1,
                std::cmp::Ordering::Greater => places.end = middle,
            }
        }
        Ok(None)
    }
}

/// Where entry `index` of the batch at `at` lies.
pub(super) fn entry_location(Location { segment: number, offset }: Location, index: usize) -> Location {
    Location { segment: number, offset: offset + (BATCH_HEADER_BYTES + index * ENTRY_BYTES) as u64 }
}

const SHORTENED: &str = "it was shortened";

pub(super) fn damaged(file: &str, fault: impl Display) -> Error {
    Error::new(ErrorKind::InvalidState, format!("{file} is damaged: {fault}"))
}

pub(super) fn unreadable(file: &str, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged(file, SHORTENED),
        _ => Error::os(format_args!("read {file}"), error),
    }
}
