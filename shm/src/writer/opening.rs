//! The writer's slow path: opening a new slice when a claim does not fit the open one.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::Claim;
use super::{MIN_PART_BYTES, Stall, Target, WINDOW_STEPS, Writer};
use crate::UNIT_BYTES;
use crate::ring::Slot;

impl Writer {
    /// Makes room for `len` adjacent bytes, in a new slice if the open one is too small.
    pub fn prepare(&mut self, target: Target, len: usize) -> Result<(), Stall> {
        if self.fits(target, len) {
            return Ok(());
        }
        let floating_bytes = self.config.buffers * self.config.buffer_bytes;
        let guaranteed_bytes = self.config.max_claim_bytes.max(self.config.overdraft_bytes);
        if len > guaranteed_bytes.max(floating_bytes.min(Self::MAX_CLAIM_BYTES)) {
            return Err(Stall::NoRun);
        }
        let slice = self.open(target, len, len)?;
        if self.single_use {
            self.prepared = Some((target, slice));
        } else {
            self.cursors.open(target, self.address(slice.start), slice.len());
        }
        Ok(())
    }

    /// Claims the bytes that [`Writer::prepare`] has just made room for.
    #[inline(always)]
    pub fn claim_prepared(&mut self, target: Target, len: usize) -> Claim<'_> {
        match self.prepared.take().filter(|(prepared, slice)| *prepared == target && len <= slice.len()) {
            Some((_, slice)) => self.claim_single(target, self.address(slice.start), len),
            None => self.claim_open(target, len).expect("the room was prepared"),
        }
    }

    /// Prepares and claims `len` adjacent bytes.
    pub fn claim(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        self.prepare(target, len).map(|()| self.claim_prepared(target, len))
    }

    /// Claims as much of `len` bytes as one buffer gives, for a record that spans buffers.
    pub fn claim_part(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        let slice = self.open(target, len.min(MIN_PART_BYTES), len)?;
        Ok(self.claim_single(target, self.address(slice.start), slice.len().min(len)))
    }

    /// Opens a slice of at least `min_len` bytes.
    fn open(&mut self, target: Target, min_len: usize, wanted_len: usize) -> Result<Range<usize>, Stall> {
        self.pool.follow_budget();
        self.reclaim_detached();
        self.select_recipients(target, |writer, subpartition| {
            writer.has_slot(subpartition, writer.config.reserved_slots)
                && (writer.is_under_limit(subpartition) || writer.states[subpartition].promised_bytes > 0)
        })?;
        let (owner, promised_bytes) = (self.owner(target), self.promised_bytes(min_len));
        // No slice can follow the one in the last slot for data, so it must hold the rest of the overdraft.
        let leave_slots = self.config.reserved_slots + 1;
        let is_last = self.recipients.iter().any(|&subpartition| !self.has_slot(subpartition, leave_slots));
        let rest = promised_bytes
            .filter(|_| is_last)
            .map_or(0, |bytes| bytes & self.config.alignment.wrapping_neg());
        let min_len = min_len.max(rest);
        let (block, mut slice) = match self.tails[owner].clone() {
            Some((block, tail)) if tail.len() >= min_len => (self.pool.share(block), tail),
            _ => {
                self.drop_tail(owner);
                let block = self.take_block(owner, min_len, promised_bytes.is_some())?;
                let mut range = self.pool.range(block);
                let is_oversized =
                    block.is_floating() && range.len() >= self.config.buffer_bytes + UNIT_BYTES;
                if block.is_spare() {
                    range.end = range.start + min_len;
                } else if !is_oversized
                    || (promised_bytes.is_some() && min_len <= self.config.overdraft_bytes)
                {
                    self.tails[owner] = Some((self.pool.share(block), range.clone()));
                }
                self.clear_block(block, range.clone(), owner);
                (block, range)
            }
        };
        // Under a small window, small slices let the reader free its backlog in steps.
        let windows =
            self.recipients.iter().filter_map(|&subpartition| self.shared.rings[subpartition].ring.window());
        if let Some(window) = windows.min() {
            let overdrawn =
                self.recipients.iter().filter(|&&subpartition| !self.is_under_limit(subpartition));
            let step_bytes = overdrawn
                .map(|&subpartition| self.states[subpartition].promised_bytes)
                .fold(window.min(1 << 30) as usize / WINDOW_STEPS, usize::max)
                .max(256)
                .next_multiple_of(64);
            let whole = if min_len < wanted_len { min_len.max(MIN_PART_BYTES) } else { min_len };
            slice.end = slice.end.min(slice.start + step_bytes.max(whole));
        }
        let slot = Slot { value: slice.start as u64, keepable: self.is_keepable(block), ..Slot::default() };
        for &subpartition in &self.recipients {
            let state = &mut self.states[subpartition];
            state.open = Some((self.pool.share(block), slice.start));
            state.is_broadcast = target == Target::All;
            self.shared.rings[subpartition].ring.store_slot(state.held_slots.next_slot(), slot);
        }
        if target == Target::All {
            self.cursors.start_broadcast(&self.recipients);
        }
        self.pool.release(block);
        self.shared.used_bytes.store(self.pool.used_bytes() as u64, Relaxed);
        self.single_use = self.tails[owner].is_none();
        Ok(slice)
    }

    /// What is left of the bytes that [`Writer::room`] promised to every recipient, if that covers a claim
    /// of `len` bytes. Without an overdraft the promise is for one claim of any size.
    fn promised_bytes(&self, len: usize) -> Option<usize> {
        let promises = self.recipients.iter().map(|&subpartition| self.states[subpartition].promised_bytes);
        promises.min().filter(|&bytes| bytes >= len || (bytes > 0 && self.config.overdraft_bytes == 0))
    }
}
