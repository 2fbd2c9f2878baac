//! Finding the point that a consumer wants to start at, and saying why there is none.

use std::cmp::Ordering;

use super::cursor::{FileCursor, Found};
use super::history;
use super::log::Log;
use super::mark::Mark;
use crate::channel::{ExactPosition, PositionKind};
use crate::record::tag;
use crate::{Error, Result};

/// Whether `mark` is before `goal`, at it, or past it.
pub(super) fn compare(mark: &Mark, goal: PositionKind) -> Ordering {
    // The point at which a record starts is before all of the record's parts.
    let at_counts = if mark.remaining == 0 { Ordering::Equal } else { Ordering::Greater };
    match goal {
        PositionKind::Start => mark.offset.cmp(&0),
        // The search for these begins at their place, and only leaves the record that this may lie in.
        PositionKind::Oldest | PositionKind::Latest | PositionKind::Time(_) => at_counts.reverse(),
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
    !matches!(goal, PositionKind::Oldest | PositionKind::Latest | PositionKind::Time(_))
        && compare(mark, goal).is_lt()
}

/// The position that a consumer is given for `mark`.
pub(super) fn position(log: &Log, subpartition: usize, mark: &Mark) -> ExactPosition {
    let id = ExactPosition::log_in(log.header.id, subpartition, log.history.current().number);
    ExactPosition { log: id, records: mark.records, events: mark.events }
}

/// The index of the last segment that `is_early`, or else of the oldest.
pub(super) fn last_segment(log: &mut Log, is_early: impl Fn(&mut Log, usize) -> Result<bool>) -> usize {
    let mut later = 1..log.segments.list().len();
    while !later.is_empty() {
        let middle = later.start.midpoint(later.end);
        // A damaged segment does not keep a consumer from those before it.
        match is_early(log, middle) {
            Ok(true) => later.start = middle + 1,
            _ => later.end = middle,
        }
    }
    later.start - 1
}

/// A cursor at the start of the last segment that begins before `goal`, or else of the oldest.
pub(super) fn start_for(log: &mut Log, subpartition: usize, goal: PositionKind) -> Result<FileCursor> {
    let at = |log: &mut Log, index| FileCursor::at_index(log, index, subpartition);
    if let PositionKind::Exact(exact) = goal {
        check_history(log, subpartition, exact)?;
    }
    let index = match goal {
        PositionKind::Time(ms) => last_segment(log, |log, index| Ok(log.earlier_ms(index)? < ms)),
        _ if goal.is_beginning() => 0,
        _ => last_segment(log, |log, index| Ok(may_skip_to(&at(log, index)?.mark, goal))),
    };
    let mut cursor = at(log, index)?;
    match goal {
        PositionKind::Time(ms) if cursor.mark.offset == 0 || log.earlier_ms(index)? < ms => {
            cursor.first_ms = ms
        }
        _ => check_kept(log, subpartition, &cursor.mark, goal)?,
    }
    Ok(cursor)
}

/// Checks that what a consumer had read up to `exact` is still what the log holds there.
fn check_history(log: &mut Log, subpartition: usize, exact: ExactPosition) -> Result<()> {
    history::check_last_writer(log)?;
    let (goal, current) = (PositionKind::Exact(exact), log.history.current().number);
    let Some(generation) = exact.generation_in(log.header.id, subpartition).filter(|own| *own <= current)
    else {
        let cause = "it belongs to another partition or subpartition, or an earlier one of this name";
        return Err(goal.refused(cause));
    };
    for earlier in generation..current {
        let oldest = log.segments.oldest().number;
        let Some(number) = log.history.first_segment(earlier + 1).filter(|number| *number >= oldest) else {
            let mark = FileCursor::at_segment(log, oldest, subpartition)?.mark;
            return Err(gone(log, subpartition, &mark, goal));
        };
        let Mark { records, events, .. } = log.segment_mark(number, subpartition)?;
        if exact.records > records || exact.events > events {
            let cause = format!(
                "a restarted writer has taken back what followed {records} records and {events} events"
            );
            return Err(goal.refused(&cause));
        }
    }
    Ok(())
}

/// Moves `cursor` on by whole chunks, until it is at `goal`, past it, or at the subpartition's ending.
pub(super) fn walk(log: &mut Log, mut cursor: FileCursor, goal: PositionKind) -> Result<FileCursor> {
    while may_skip_to(&cursor.mark, goal) && cursor.mark.ending.is_none() {
        match cursor.advance(log, |end| may_skip_to(end, goal))? {
            Found::Chunk(stored) => cursor.skip(log, &stored)?,
            Found::End => return Err(log.unfinished()),
            Found::Nothing | Found::Freed => {}
        }
    }
    Ok(cursor)
}

/// Goes to barrier `id` as a consumer would, and so fails where that would.
pub(super) fn walk_to_barrier(log: &mut Log, subpartition: usize, id: u64) -> Result<FileCursor> {
    let goal = PositionKind::AfterBarrier(id);
    start_for(log, subpartition, goal).and_then(|cursor| walk(log, cursor, goal))
}

/// Whether all that follows `goal` is kept, when the kept segments begin at `oldest`.
fn is_kept(oldest: &Mark, goal: PositionKind) -> bool {
    match (compare(oldest, goal), goal) {
        (Ordering::Greater, _) | (_, PositionKind::Latest | PositionKind::Time(_)) => false,
        // The barrier itself has been freed, and with it whatever followed it in its segment.
        (Ordering::Equal, PositionKind::AfterBarrier(_)) => false,
        // Events that came after the last freed record may have been freed too.
        (Ordering::Equal, PositionKind::AfterRecords(_)) => oldest.follows_record || oldest.events == 0,
        _ => true,
    }
}

pub(super) fn check_kept(log: &Log, subpartition: usize, oldest: &Mark, goal: PositionKind) -> Result<()> {
    if is_kept(oldest, goal) { Ok(()) } else { Err(gone(log, subpartition, oldest, goal)) }
}

/// The error for a position that has been freed. It names the first one that can still be opened.
pub(super) fn gone(log: &Log, subpartition: usize, oldest: &Mark, goal: PositionKind) -> Error {
    let first = match oldest.remaining {
        0 => Some(PositionKind::AfterRecords(oldest.records)).filter(|counted| is_kept(oldest, *counted)),
        _ => Some(PositionKind::AfterRecords(oldest.records.saturating_add(1))),
    };
    let first = first.unwrap_or(PositionKind::Exact(position(log, subpartition, oldest)));
    goal.refused(&format!("it is gone, and the oldest one kept is {}", first.position()))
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
    goal.refused(&cause)
}
