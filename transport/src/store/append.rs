//! Going on with a log that an earlier writer has left, however that one stopped.
//!
//! The files that may not have been synced are checked, and count up to the first batch that is not whole.
//! They are synced, and then so is the new writer's first segment. Only after that is a consumer served, so
//! no consumer has ever read from a writer that the files do not know of.

use super::cursor::FileCursor;
use super::files::{Segment, SegmentFiles};
use super::format::{Generation, Location, LogHeader};
use super::history::unless_damaged;
use super::log::{DiskLimits, Log};
use super::mark::Mark;
use super::segments::UNSYNCED_SEGMENTS;
use super::{opening, seek};
use crate::channel::{ExactPosition, PositionKind};
use crate::record::tag;
use crate::{Error, ErrorExt, ErrorKind, Escaped, Position, Result};

/// Where a writer began in one subpartition of its stored partition: what the log held of it already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AppendPoint {
    /// A consumer that starts here gets exactly what this writer has written.
    pub position: Position,
    /// The records before it, freed ones included.
    pub records: u64,
    /// The id of the last barrier before it. The writer's barriers must have higher ones.
    pub barrier: Option<u64>,
}

impl AppendPoint {
    /// The end of each subpartition.
    #[doc(hidden)]
    pub fn all(log: &Log) -> Box<[Self]> {
        let point = |(subpartition, end): (usize, &Mark)| Self {
            position: PositionKind::Exact(seek::position(log, subpartition, end)).position(),
            records: end.records,
            barrier: end.barrier,
        };
        log.ends.iter().enumerate().map(point).collect()
    }
}

/// Opens the log of `segments` for a new writer, who goes on after `barrier`, or else after the last whole
/// record or event. If there is no log, it starts one with `header`.
pub fn append_to_log(
    header: LogHeader,
    files: Box<dyn SegmentFiles>,
    segments: Vec<Segment>,
    limits: DiskLimits,
    barrier: Option<u64>,
) -> Result<Log> {
    let is_empty = segments.iter().all(|segment| segment.number == 0 && segment.len <= header.front_bytes());
    let mut log = Log::new(header.clone(), files, segments, limits);
    let newest = match log.segments.list().is_empty() {
        true => None,
        false if is_empty => unless_damaged(opening::load(&mut log))?,
        false => Some(opening::load(&mut log)?),
    };
    let Some(newest) = newest else {
        if let Some(id) = barrier {
            return Err(no_barrier(&header, id, "nothing is stored under its name"));
        }
        log.segments.clear()?;
        log.set_header(header);
        return log.begin(Generation::default()).map(|()| log);
    };
    check_fits(&log.header, &header)?;
    log.header.compression = header.compression;

    let last = check_tail(&mut log, newest)?;
    // No search may see what does not count. Its files stay until nothing can refuse the append any more.
    let dropped = log.segments.split_off(last + 1);
    let last_number = log.segments.list()[last].number;
    let (mut cuts_from, mut ends) = (last_number, log.ends.clone());
    let restart = barrier.and_then(|id| log.history.restart_past(id, log.segments.oldest().number));
    for (subpartition, end) in ends.iter_mut().enumerate() {
        // An end that stood for the barrier is gone once a writer has gone on there. The cut is where that one began.
        let began =
            restart.map(|number| FileCursor::at_segment(&mut log, number, subpartition)).transpose()?;
        let reopened = began.filter(|cursor| cursor.mark.barrier < barrier);
        if let Some(cursor) =
            reopened.map_or_else(|| find_cut(&mut log, subpartition, barrier), |it| Ok(Some(it)))?
        {
            // If the cut itself has been freed, this is the mark of the oldest segment.
            *end = Mark { remaining: 0, ending: None, ..cursor.mark };
            cuts_from = cuts_from.min(cursor.segment());
        }
    }
    let number = log.history.current().number.checked_add(1).ok_or_else(|| {
        Error::new(ErrorKind::Limit, format!("partition \"{}\" has had too many writers", header.name))
    })?;

    log.segments.remove(&dropped)?;
    log.segments.sync_now()?;
    log.ends = ends;
    log.begin(Generation { number, first_segment: last_number + 1, cuts_from, after_barrier: barrier })
        .map(|()| log)
}

fn check_fits(stored: &LogHeader, new: &LogHeader) -> Result<()> {
    let settings = [
        ("subpartitions", stored.subpartitions, new.subpartitions),
        ("alignment", stored.alignment, new.alignment),
    ];
    let Some((setting, stored, given)) = settings.into_iter().find(|(_, stored, given)| stored != given)
    else {
        return Ok(());
    };
    let message = format!(
        "cannot append to partition \"{}\": it is stored with {setting} = {stored}, not {given}",
        new.name
    );
    Err(Error::new(ErrorKind::InvalidState, message))
}

/// Moves the log's ends past every whole batch before the first that is not. `newest` is the index of the
/// newest segment whose front is whole. Returns the index of the last segment that counts.
fn check_tail(log: &mut Log, newest: usize) -> Result<usize> {
    let number = log.segments.list()[newest].number;
    let first_unsynced = match log.preface(number)? {
        Some(preface) => preface.first_unsynced.max(preface.generation.first_segment),
        None => number.saturating_sub(UNSYNCED_SEGMENTS),
    };
    let mut index = log.segments.list().partition_point(|segment| segment.number < first_unsynced);
    log.ends = opening::read_front(log, index)?;
    log.last_ms = log.earlier_ms(index)?;
    loop {
        let Segment { number, len, .. } = log.segments.list()[index];
        let mut at = Location { segment: number, offset: log.header.batches_offset() };
        while at.offset < len
            && let Some(batch_bytes) = unless_damaged(check_batch(log, at))?
        {
            at.offset += batch_bytes;
        }
        let next = log.segments.list().get(index + 1).map(|next| next.number);
        if at.offset == len && next == Some(number + 1) {
            if unless_damaged(opening::read_front(log, index + 1))?.is_some_and(|marks| marks == log.ends) {
                index += 1;
                continue;
            }
        } else if at.offset == len && next.is_none() {
            return Ok(index);
        }
        let (name, file) = (Escaped(&log.header.name), log.segments.files.name_of(number));
        log!(WARN, "partition \"{name}\" is whole up to byte {} of {file}; the rest is dropped", at.offset);
        return Ok(index);
    }
}

/// Reads all of the batch at `at`. If it is whole, this moves the log's ends past it and returns its size.
fn check_batch(log: &mut Log, at: Location) -> Result<u64> {
    let (batch, mut entries) = (log.batch(at)?, Vec::new());
    for index in 0..batch.entries {
        entries.push(log.entry(at, batch, index)?);
    }
    entries.iter().try_for_each(|entry| FileCursor::check_run(log, at, entry))?;
    if !entries.is_empty() {
        log.last_ms = log.last_ms.max(log.batch_ms(at.segment, batch)?);
    }
    entries.iter().for_each(|entry| log.ends[entry.subpartition as usize] = entry.end);
    Ok(batch.len)
}

/// A cursor where the new writer goes on. `None` if that is the subpartition's end.
fn find_cut(log: &mut Log, subpartition: usize, barrier: Option<u64>) -> Result<Option<FileCursor>> {
    let end = log.ends[subpartition];
    match barrier {
        Some(id) if end.barrier >= Some(id) => {
            let cursor = seek::walk_to_barrier(log, subpartition, id)?;
            if cursor.mark.barrier != Some(id) {
                return Err(no_barrier(&log.header, id, &format!("subpartition {subpartition} skips it")));
            }
            Ok(Some(cursor))
        }
        // For a checkpoint, a subpartition's end counts as its barrier.
        Some(id) if end.ending != Some(tag::END) => {
            Err(no_barrier(&log.header, id, &format!("subpartition {subpartition} stops before it")))
        }
        _ if end.remaining == 0 && end.ending.is_none() => Ok(None),
        _ => {
            let goal =
                PositionKind::Exact(ExactPosition { log: 0, records: end.records, events: end.events });
            let is_whole = |mark: &Mark| seek::compare(mark, goal).is_le() && mark.ending.is_none();
            let at = |log: &mut Log, index| FileCursor::at_index(log, index, subpartition);
            let index = seek::last_segment(log, |log, index| Ok(is_whole(&at(log, index)?.mark)));
            let cursor = at(log, index)?;
            seek::walk(log, cursor, goal).map(Some)
        }
    }
}

fn no_barrier(header: &LogHeader, id: u64, cause: &str) -> Error {
    let message = format!("cannot append to partition \"{}\" after barrier {id}: {cause}", header.name);
    Error::new(ErrorKind::NoSuchPosition, message)
}
