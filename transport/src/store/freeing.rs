//! Finding the segments that a checkpoint replaces.

use std::collections::BTreeSet;

use super::cursor::FileCursor;
use super::log::Log;
use super::mark::Mark;
use super::{opening, seek};
use crate::{Error, ErrorExt, ErrorKind, Result};

/// Whether the files hold barrier `id` or a later one, in every subpartition that had not ended before it and is
/// not `excepted`.
pub(super) fn has_barrier(log: &Log, id: u64, excepted: &BTreeSet<usize>) -> bool {
    let is_past = |(subpartition, end): (usize, &Mark)| {
        end.barrier >= Some(id) || end.ending.is_some() || excepted.contains(&subpartition)
    };
    log.ends.iter().any(|end| end.barrier >= Some(id)) && log.ends.iter().enumerate().all(is_past)
}

/// The subpartitions whose end stood for barrier `id`, until a writer went on after that or a later barrier.
fn reopened(log: &mut Log, id: u64) -> BTreeSet<usize> {
    let Some(number) = log.history.restart_past(id, log.segments.oldest().number) else {
        return BTreeSet::new();
    };
    // A segment that is damaged shows none.
    (0..log.ends.len())
        .filter(|&subpartition| {
            log.segment_mark(number, subpartition).is_ok_and(|mark| mark.barrier < Some(id))
        })
        .collect()
}

/// The number of the oldest segment that a restart from barrier `id` needs.
pub(super) fn oldest_needed(log: &mut Log, id: u64) -> Result<u64> {
    let reopened = reopened(log, id);
    // If retention has freed the barrier, it may also have freed the marks that show what was reopened.
    if !has_barrier(log, id, &reopened) && starts_before(log, 0, id)? {
        let message =
            format!("partition \"{}\" has not come to the barrier of checkpoint {id}", log.header.name);
        return Err(Error::new(ErrorKind::NoSuchPosition, message));
    }
    let mut index = 0;
    while index + 1 < log.segments.list().len() && starts_before(log, index + 1, id)? {
        index += 1;
    }
    // A crash of the writer's host may have left the index of a barrier, and not the barrier.
    if index > 0 && !log.segments.is_written() {
        opening::check_header(log, index)?;
        (0..log.ends.len())
            .filter(|subpartition| !reopened.contains(subpartition))
            .try_for_each(|subpartition| seek::walk_to_barrier(log, subpartition, id).map(drop))?;
    }
    Ok(log.segments.list()[index].number)
}

/// Whether the segment at `index` starts before barrier `id` in every subpartition.
fn starts_before(log: &mut Log, index: usize, id: u64) -> Result<bool> {
    for subpartition in 0..log.ends.len() {
        if FileCursor::at_index(log, index, subpartition)?.mark.barrier >= Some(id) {
            return Ok(false);
        }
    }
    Ok(true)
}
