//! Finding the point that a consumer wants to start at, and saying why there is none.

use std::cmp::Ordering;

use super::cursor::FileCursor;
use super::format::LogHeader;
use super::log::Log;
use super::mark::Mark;
use crate::channel::{ExactPosition, PositionKind};
use crate::record::tag;
use crate::{Error, ErrorExt, ErrorKind, Result};

/// Whether `mark` is before `goal`, at it, or past it.
pub(super) fn compare(mark: &Mark, goal: PositionKind) -> Ordering {
    // The point at which a record starts is before all of the record's parts.
    let at_counts = if mark.remaining == 0 { Ordering::Equal } else { Ordering::Greater };
    match goal {
        PositionKind::Start => mark.offset.cmp(&0),
        // The search for these begins at their place, and only leaves the record that this may lie in.
        PositionKind::Oldest | PositionKind::Latest => at_counts.reverse(),
        PositionKind::AfterRecords(records) => mark.records.cmp(&records).then(at_counts),
        PositionKind::AfterBarrier(id) => mark.barrier.cmp(&Some(id)),
        PositionKind::Exact(ExactPosition { records, events, .. }) => {
            match (mark.records.cmp(&records), mark.events.cmp(&events)) {
                (Ordering::Greater, _) | (_, Ordering::Greater) => Ordering::Greater,
                (records, events) => records.then(events).then(at_counts),
            }
        }
    }
}

/// Whether all that comes before `mark` is before `goal` too, and so need not be read.
pub(super) fn may_skip_to(mark: &Mark, goal: PositionKind) -> bool {
    !matches!(goal, PositionKind::Oldest | PositionKind::Latest) && compare(mark, goal).is_lt()
}

/// Stands for one subpartition of one log in the positions that consumers are given.
pub(super) fn position_id(log: &LogHeader, subpartition: usize) -> u64 {
    ExactPosition::log_of(log.id, subpartition)
}

/// A cursor at the start of the last segment that begins before `goal`, or else of the oldest.
pub(super) fn start_for(log: &mut Log, subpartition: usize, goal: PositionKind) -> Result<FileCursor> {
    let id = position_id(&log.header, subpartition);
    if matches!(goal, PositionKind::Exact(exact) if !exact.is_in(log.header.id, subpartition)) {
        let cause = "it belongs to another partition or subpartition, or an earlier one of this name";
        return Err(no_such_position(goal, cause));
    }
    let mut later = 1..if goal.is_beginning() { 1 } else { log.segments.list().len() };
    while !later.is_empty() {
        let middle = later.start.midpoint(later.end);
        // A damaged segment does not keep a consumer from those before it.
        match log.segment_mark(log.segments.list()[middle].number, subpartition) {
            Ok(mark) if may_skip_to(&mark, goal) => later.start = middle + 1,
            _ => later.end = middle,
        }
    }
    let cursor = FileCursor::at_segment(log, log.segments.list()[later.start - 1].number, subpartition)?;
    check_kept(&cursor.mark, goal, id).map(|()| cursor)
}

/// Whether all that follows `goal` is kept, when the kept segments begin at `oldest`.
fn is_kept(oldest: &Mark, goal: PositionKind) -> bool {
    match (compare(oldest, goal), goal) {
        (Ordering::Greater, _) => false,
        // The barrier itself has been freed, and with it whatever followed it in its segment.
        (Ordering::Equal, PositionKind::AfterBarrier(_)) => false,
        // A mark does not say which of the freed events came after the last freed record.
        (Ordering::Equal, PositionKind::AfterRecords(_)) => oldest.events == 0,
        _ => true,
    }
}

/// `id` is the subpartition's [`position_id`].
pub(super) fn check_kept(oldest: &Mark, goal: PositionKind, id: u64) -> Result<()> {
    if is_kept(oldest, goal) { Ok(()) } else { Err(gone(goal, oldest, id)) }
}

/// The error for a position that has been freed. It names the first one that can still be opened.
pub(super) fn gone(goal: PositionKind, oldest: &Mark, id: u64) -> Error {
    let Mark { records, events, remaining, .. } = *oldest;
    let first = Some(PositionKind::AfterRecords(records.saturating_add((remaining > 0).into())))
        .filter(|counted| is_kept(oldest, *counted))
        .unwrap_or(PositionKind::Exact(ExactPosition { log: id, records, events }));
    no_such_position(goal, &format!("it is gone, and the oldest one kept is {}", first.position()))
}

/// The error for a search that has come to `mark`, which is past `goal` or at the subpartition's ending.
pub(super) fn missed(goal: PositionKind, mark: &Mark) -> Error {
    let cause = match (mark.ending, goal, mark.barrier) {
        (Some(tag::END), ..) => format!("the channel ends before it, after {} records", mark.records),
        (Some(_), ..) => format!("its writer failed before it, after {} records", mark.records),
        (None, PositionKind::AfterBarrier(_), Some(next)) => {
            format!("the channel has no such barrier; the next is {next}")
        }
        _ => "the channel has no such point".into(),
    };
    no_such_position(goal, &cause)
}

fn no_such_position(goal: PositionKind, cause: &str) -> Error {
    Error::new(ErrorKind::NoSuchPosition, format!("cannot read from position {}: {cause}", goal.position()))
}
