//! Finding the point that a consumer wants to start at, and saying why there is none.

use std::cmp::Ordering;

use super::cursor::FileCursor;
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
        PositionKind::Oldest => at_counts.reverse(),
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
    goal != PositionKind::Oldest && compare(mark, goal).is_lt()
}

/// A cursor at the start of the last segment that begins before `goal`, or else of the oldest.
pub(super) fn start_for(log: &mut Log, subpartition: usize, goal: PositionKind) -> Result<FileCursor> {
    if matches!(goal, PositionKind::Exact(exact) if exact.log != log.header.id) {
        return Err(no_such_position(
            goal,
            "it belongs to another partition, or an earlier one of this name",
        ));
    }
    let mut later = 1..if goal.is_beginning() { 1 } else { log.segments().len() };
    while !later.is_empty() {
        let middle = later.start.midpoint(later.end);
        // A damaged segment does not keep a consumer from those before it.
        match log.segment_mark(log.segments()[middle].number, subpartition) {
            Ok(mark) if may_skip_to(&mark, goal) => later.start = middle + 1,
            _ => later.end = middle,
        }
    }
    let cursor = FileCursor::at_segment(log, log.segments()[later.start - 1].number, subpartition)?;
    check_kept(&cursor.mark, goal).map(|()| cursor)
}

/// Checks that `goal` is not before `oldest`, the mark at which the kept segments begin.
pub(super) fn check_kept(oldest: &Mark, goal: PositionKind) -> Result<()> {
    match compare(oldest, goal) {
        // The barrier itself has been freed, and with it whatever followed it in its segment.
        Ordering::Equal if matches!(goal, PositionKind::AfterBarrier(_)) => Err(gone(goal, oldest)),
        Ordering::Greater => Err(gone(goal, oldest)),
        _ => Ok(()),
    }
}

pub(super) fn gone(goal: PositionKind, oldest: &Mark) -> Error {
    let oldest = PositionKind::AfterRecords(oldest.records.saturating_add((oldest.remaining > 0).into()));
    no_such_position(goal, &format!("it is gone, and the oldest one kept is {}", oldest.position()))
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
