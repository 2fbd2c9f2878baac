//! Opening a log that an earlier writer has left: its header, its history, and where it ends.

use super::files::{Segment, SegmentFiles};
use super::format::{Location, LogHeader, SEGMENT_HEADER_BYTES};
use super::history::{History, unless_damaged};
use super::log::{DiskLimits, Log, damaged, unreadable};
use super::mark::Mark;
use crate::{ErrorKind, Result, limits};

/// Opens a log that is written no more, given its segments, of which there is at least one. It syncs
/// them, as their writer may have died first.
pub fn open_log(mut files: Box<dyn SegmentFiles>, segments: Vec<Segment>, checks_sums: bool) -> Result<Log> {
    let header = read_header(&mut *files, segments[0], checks_sums)?;
    let mut log = Log::new(header, files, segments, DiskLimits::default());
    // Damage is left to the consumers that come to it, so that all before it can still be read.
    if let Some(newest) = unless_damaged(load(&mut log))? {
        let _ = find_ends(&mut log, newest);
    }
    if log.segments.sync_now().is_ok() {
        log.durable.cover_all();
    }
    Ok(log)
}

/// Reads the log's header and its history. Returns the index of the newest segment that a crash has not
/// left without its front.
pub(super) fn load(log: &mut Log) -> Result<usize> {
    let oldest = log.segments.oldest();
    let header = read_header(&mut *log.segments.files, oldest, log.header.checks_sums)?;
    log.set_header(header);
    let mut index = log.segments.list().len() - 1;
    loop {
        let Segment { number, len, .. } = log.segments.list()[index];
        // A writer's first segment is durable before it gets a batch. So if it has one, its writer counts.
        let has_batch = len > log.header.front_bytes();
        match read_front(log, index) {
            Err(error) if error.kind() != ErrorKind::InvalidState => return Err(error),
            Ok(_) => break,
            Err(_) if has_batch && matches!(log.preface(number), Ok(Some(_))) => break,
            Err(error) if index == 0 => return Err(error),
            Err(_) if has_batch && shows_a_cut(log, index) => {
                log.history = History::unknown_before(number);
                return Ok(index);
            }
            Err(_) => index -= 1,
        }
    }
    log.history = History::read(log, index)?;
    Ok(index)
}

/// Whether a mark of the segment at `index` lies before the end of the segment before it. Only a later writer leaves that.
fn shows_a_cut(log: &mut Log, index: usize) -> bool {
    let (number, unread) = (log.segments.list()[index].number, log.ends.clone());
    let _ = find_ends(log, index - 1);
    let ends = std::mem::replace(&mut log.ends, unread);
    let is_cut = |(subpartition, end): (usize, &Mark)| {
        log.segment_mark(number, subpartition).is_ok_and(|mark| mark.offset < end.offset)
    };
    ends.iter().enumerate().any(is_cut)
}

/// Checks that the log would still open if the segment at `index` were its oldest.
pub(super) fn check_header(log: &mut Log, index: usize) -> Result<()> {
    let segment = log.segments.list()[index];
    read_header(&mut *log.segments.files, segment, log.header.checks_sums).map(drop)
}

/// Checks all of the segment at `index` that comes before its records, and returns its marks.
pub(super) fn read_front(log: &mut Log, index: usize) -> Result<Box<[Mark]>> {
    let number = log.segments.list()[index].number;
    check_header(log, index)?;
    log.preface(number)?;
    (0..log.ends.len()).map(|subpartition| log.segment_mark(number, subpartition)).collect()
}

/// Goes by the index of the segment at `index`, and reads no records.
fn find_ends(log: &mut Log, index: usize) -> Result<()> {
    let Segment { number, len, .. } = log.segments.list()[index];
    log.ends = read_front(log, index)?;
    let mut at = Location { segment: number, offset: log.header.batches_offset() };
    while at.offset < len {
        let batch = log.batch(at)?;
        log.check_range(number, at.offset..at.offset + batch.len)?;
        for index in 0..batch.entries {
            let entry = log.entry(at, batch, index)?;
            log.ends[entry.subpartition as usize] = entry.end;
        }
        at.offset += batch.len;
    }
    Ok(())
}

fn read_header(files: &mut dyn SegmentFiles, segment: Segment, checks_sums: bool) -> Result<LogHeader> {
    let Segment { number, len, .. } = segment;
    let mut bytes = vec![0; len.min((SEGMENT_HEADER_BYTES + limits::NAME_BYTES) as u64) as usize];
    files.read(number, 0, &mut bytes).map_err(|error| unreadable(&files.name_of(number), &error))?;
    LogHeader::decode(number, &bytes, checks_sums).map_err(|fault| damaged(&files.name_of(number), fault))
}
