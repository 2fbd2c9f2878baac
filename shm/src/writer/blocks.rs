//! Chooses the block for a new slice, or else the reader that the writer must wait for.
//!
//! In order, it tries a floating buffer that is already committed, one for which the pool grows, the
//! exclusive buffer, a block that was promised for an overdraft, and the spare.

use super::{MIN_PART_BYTES, Stall, Writer};
use crate::buffer::pool::{Block, EXCLUSIVE_BYTES};

/// How many subpartitions a sweep visits before the pool grows or the exclusive buffer is used. The
/// limit keeps thousands of stalled subpartitions from adding to the cost of each buffer.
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

    /// A block of at least `len` bytes for the recipients. `promised` says that the claim lies
    /// within what [`Writer::room`] promised them.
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
        // A claim above the guaranteed size waits only for the target's own readers: the other blocks
        // may be open or pinned, and so never come back.
        Err(match (backlogged, self.pool.commit_error) {
            (Some(subpartition), _) => Stall::Full(subpartition),
            (None, Some(errno)) => Stall::NoMemory(errno as i32),
            (None, None) if len <= EXCLUSIVE_BYTES => Stall::Full(self.recipients[0]),
            (None, None) if guaranteed => Stall::Crowded(self.recipients[0]),
            (None, None) => Stall::NoRun,
        })
    }

    /// A block for a promised claim that its owner's share does not allow.
    fn take_promised(&mut self, owner: usize, len: usize) -> Option<Block> {
        self.pool.take_floating(owner, len, len).or_else(|| {
            if len > self.config.overdraft_bytes {
                return None;
            }
            if let Some(block) = self.standby.take() {
                self.pool.transfer(block, owner);
                return Some(block);
            }
            let block = self.pool.take_overdraft(owner)?;
            // An idle subpartition's tail would hold its overdraft block for ever. So only one of the two
            // blocks may have a tail, and the other is free again once it has been read.
            if let Some(before) = self.overdrawn.replace(owner)
                && self.tails[before].as_ref().is_some_and(|(block, _)| block.is_overdraft())
            {
                self.evict_tail(before);
            }
            Some(block)
        })
    }

    /// Seals the slices that `owner` has open in its tail, and gives the tail up.
    fn evict_tail(&mut self, owner: usize) {
        let is_broadcast = owner == self.states.len();
        for subpartition in if is_broadcast { 0..owner } else { owner..owner + 1 } {
            if self.states[subpartition].is_broadcast == is_broadcast {
                self.seal(subpartition, 0, 0);
            }
        }
        self.drop_tail(owner);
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
