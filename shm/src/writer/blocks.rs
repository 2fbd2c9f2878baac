//! Which block a new slice gets, and whom the writer waits for if there is none.

use super::MIN_PART_BYTES;
use crate::buffer::pool::{Block, EXCLUSIVE_BYTES};
use crate::{Stall, Writer};

/// Subpartitions looked at for released buffers before the pool grows, or a subpartition settles
/// for its exclusive buffer. So thousands of stalled ones add nothing to the cost of a buffer.
pub(super) const QUICK_SWEEP_SUBPARTITIONS: usize = 16;

impl Writer {
    /// The subpartition whose reader holds the most data, or with `events` the most bodies of events.
    pub fn largest_holder(&self, events: bool) -> Option<usize> {
        let held = |&subpartition: &usize| {
            let held_slots = &self.states[subpartition].held_slots;
            if events { held_slots.event_bodies } else { held_slots.backlog_bytes }
        };
        self.sweep.iter().copied().max_by_key(held).filter(|subpartition| held(subpartition) > 0)
    }

    /// A block of at least `len` bytes for the recipients. `promised` says that [`Writer::room`]
    /// has answered for them.
    pub(super) fn take_block(&mut self, owner: usize, len: usize, promised: bool) -> Result<Block, Stall> {
        self.pool.commit_error = None;
        let has_backlog = |&subpartition: &usize| self.states[subpartition].held_slots.backlog_bytes > 0;
        let backlogged = self.recipients.iter().copied().find(has_backlog);
        let guaranteed = len <= self.config.max_claim_bytes.max(MIN_PART_BYTES);
        let no_other_way = len > EXCLUSIVE_BYTES && backlogged.is_none();
        let reuse = |writer: &mut Self| {
            let buffer_bytes = writer.pool.grant(owner, len, no_other_way)?;
            writer.pool.reuse_floating(owner, buffer_bytes.max(len))
        };
        let any = |writer: &mut Self| {
            let buffer_bytes = writer.pool.grant(owner, len, no_other_way);
            buffer_bytes
                .and_then(|buffer_bytes| writer.pool.take_floating(owner, len, buffer_bytes))
                .or_else(|| (len <= EXCLUSIVE_BYTES).then(|| writer.pool.take_exclusive(owner))?)
                .or_else(|| promised.then(|| writer.take_promised(owner, len))?)
                .or_else(|| {
                    (guaranteed && len > EXCLUSIVE_BYTES).then(|| writer.pool.take_spare(owner, len))?
                })
        };
        // A target with a backlog is woken by its own reader, so it need not look at every sibling.
        let sweep = if backlogged.is_some() { 0 } else { usize::MAX };
        if let Some(block) =
            self.take_or_sweep(QUICK_SWEEP_SUBPARTITIONS, reuse).or_else(|| self.take_or_sweep(sweep, any))
        {
            return Ok(block);
        }
        // A sweep may have emptied the backlog, and then no release is left to ring the doorbell.
        if backlogged.is_some_and(|subpartition| self.states[subpartition].held_slots.backlog_bytes == 0) {
            return self.take_block(owner, len, promised);
        }
        // For a run, wait only on the target's own readers. The rest may be open or pinned.
        Err(match (backlogged, self.pool.commit_error) {
            (Some(subpartition), _) => Stall::Full(subpartition),
            (None, Some(errno)) => Stall::NoMemory(errno as i32),
            (None, None) if len <= EXCLUSIVE_BYTES => Stall::Full(self.recipients[0]),
            (None, None) if guaranteed => Stall::Crowded(self.recipients[0]),
            (None, None) => Stall::NoRun,
        })
    }

    /// Tries `take`, and then again after reclaiming from up to `subpartitions` subpartitions.
    pub(super) fn take_or_sweep<T>(
        &mut self,
        subpartitions: usize,
        take: impl Fn(&mut Self) -> Option<T>,
    ) -> Option<T> {
        take(self).or_else(|| {
            let count = Some(subpartitions.min(self.sweep.len())).filter(|&count| count > 0)?;
            for _ in 0..count {
                let subpartition = self.sweep.pop_front()?;
                self.reclaim(subpartition);
                let state = &mut self.states[subpartition];
                state.in_sweep = !state.held_slots.holds_nothing();
                if state.in_sweep {
                    self.sweep.push_back(subpartition);
                }
            }
            take(self)
        })
    }
}
