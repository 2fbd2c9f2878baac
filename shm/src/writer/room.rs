//! Whether a subpartition has room, and how the overdraft that this promises is kept.
//!
//! The promise does not count free bytes, which may be scattered. It is made only while one block
//! that holds the whole overdraft is free, and the writer takes that block only if it gets no other.

use super::blocks::QUICK_SWEEP_SUBPARTITIONS;
use super::shared::Totals;
use super::{Stall, WINDOW_STEPS, Writer};
use crate::PoolConfig;
use crate::buffer::pool::EXCLUSIVE_BYTES;

impl Writer {
    /// Succeeds if `subpartition` is under its backlog limit, and promises that it takes a whole overdraft.
    pub fn room(&mut self, subpartition: usize) -> Result<(), Stall> {
        self.reclaim(subpartition);
        if !self.is_open(subpartition) {
            return Err(Stall::Closed(subpartition));
        }
        self.pool.follow_budget();
        self.pool.commit_error = None;
        // Leave slots for the overdraft's buffers, and for an event after each of them.
        let PoolConfig { overdraft_bytes, buffer_bytes, reserved_slots, slots, .. } = self.config;
        let burst_slots = overdraft_bytes.div_ceil(buffer_bytes) * 2 + WINDOW_STEPS + 2;
        if !self.has_slot(subpartition, (reserved_slots + burst_slots).min(slots - 1))
            || !self.is_under_limit(subpartition)
            || !self.has_buffer(subpartition)
        {
            return Err(Stall::Full(subpartition));
        }
        if self.take_or_sweep(usize::MAX, |writer| writer.hold_overdraft(subpartition)).is_none() {
            return Err(match self.pool.commit_error {
                _ if self.states[subpartition].held_slots.backlog_bytes > 0 => Stall::Full(subpartition),
                Some(errno) => Stall::NoMemory(errno as i32),
                None => Stall::Crowded(subpartition),
            });
        }
        self.states[subpartition].promised_bytes =
            self.open_cursor(subpartition).len() + overdraft_bytes.max(1);
        Ok(())
    }

    /// Whether a record of `subpartition`'s average size fits within its share. If not, a release
    /// by its own reader will change that.
    fn has_buffer(&mut self, subpartition: usize) -> bool {
        let Totals { bytes, records, .. } = self.shared.rings[subpartition].sealed.load();
        let open = self.open_cursor(subpartition);
        let len = ((bytes + open.len() as u64) / (records + u64::from(open.count())).max(1)).max(1) as usize;
        let fits = |writer: &mut Self| {
            let can_use_exclusive =
                len <= EXCLUSIVE_BYTES || writer.states[subpartition].held_slots.len() == 0;
            (writer.tail_bytes(subpartition) >= len
                || writer.pool.grant(subpartition, len, false).is_some()
                || (can_use_exclusive && writer.pool.is_exclusive_free(subpartition)))
            .then_some(())
        };
        self.take_or_sweep(QUICK_SWEEP_SUBPARTITIONS, fits).is_some() || {
            // A reader can release only what is sealed.
            self.seal(subpartition, 0, 0);
            self.drop_tail(subpartition);
            fits(self).is_some()
        }
    }

    /// Makes sure that one block is free for the whole of `subpartition`'s overdraft. `None` if none is.
    fn hold_overdraft(&mut self, subpartition: usize) -> Option<()> {
        let len = self.config.overdraft_bytes;
        if self.tail_bytes(subpartition) >= len {
            return Some(());
        }
        if self.pool.has_overdraft() {
            self.drop_standby();
        } else if self.standby.is_none() {
            self.standby = self.pool.take_floating(self.states.len(), len, len);
            let fits_exclusive = len <= EXCLUSIVE_BYTES && self.pool.is_exclusive_free(subpartition);
            return (self.standby.is_some() || fits_exclusive).then_some(());
        }
        Some(())
    }
}
