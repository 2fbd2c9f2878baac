//! The slices that the writer is filling, and how it opens and seals them.
//!
//! A *block* is memory taken from the pool, and a *slice* is the part of a block that one slot of a ring
//! names. The writer commits records to a subpartition's open slice, and *seals* the slice when nothing
//! more will be added. An event, or a switch between one subpartition and all, seals the slice but keeps
//! its block: the next slice starts in the unused rest of the block, its *tail*.

use std::ops::Range;
use std::sync::Arc;

use super::allocator::Allocator;
use super::cursors::Cursors;
use super::flusher::Flusher;
use super::{SharedWriter, Stall, Target};
use crate::DATA;
use crate::buffer::pool::Block;
use crate::ring::{Cursor, Slot};

/// What is being filled for one subpartition. For broadcasts, only the tail is used.
#[derive(Clone, Default)]
pub(super) struct Filling {
    /// The open slice's block and offset.
    pub(super) open: Option<(Block, u32)>,
    /// Whether the open slice is a broadcast.
    is_broadcast: bool,
    /// The unused end of the current block, with the open slice.
    pub(super) tail: Option<(Block, Range<usize>)>,
    /// The bytes that `Writer::room` promised, less those sealed since. They may exceed the backlog limit.
    pub(super) promised_bytes: usize,
}

pub(super) struct Slices {
    pub(super) cursors: Cursors,
    pub(super) flusher: Flusher,
    pub(super) shared: Arc<SharedWriter>,
    /// By the index of each target, which is also its number as an owner of blocks.
    pub(super) fillings: Box<[Filling]>,
    /// The subpartitions that the last claim or event went to. They all have the open broadcast slice.
    pub(super) recipients: Vec<usize>,
    /// The recipients' slice is an oversized block or the spare. Those serve one claim, and leave no tail.
    pub(super) single_use: bool,
    /// The single-use slice that `Writer::prepare` opened, until it is claimed or anything is sealed.
    pub(super) prepared: Option<(Target, Range<usize>)>,
    /// The owner that took an overdraft block last. No other owner's tail lies in such a block.
    overdrawn: Option<usize>,
}

impl Slices {
    pub(super) fn new(shared: Arc<SharedWriter>) -> Self {
        Self {
            cursors: shared.cursors.clone(),
            flusher: Flusher::new(shared.clone()),
            fillings: vec![Filling::default(); shared.subpartitions() + 1].into(),
            recipients: Vec::with_capacity(shared.subpartitions()),
            single_use: false,
            prepared: None,
            overdrawn: None,
            shared,
        }
    }

    #[inline]
    pub(super) fn open_cursor(&self, subpartition: usize) -> Cursor {
        self.cursors.committed(subpartition).unwrap_or_default()
    }

    /// What is left of the block that `subpartition` is filling.
    pub(super) fn unfilled(&self, subpartition: usize) -> Range<usize> {
        let Filling { open, is_broadcast, tail, .. } = &self.fillings[subpartition];
        let open_bytes =
            if open.is_some() && !is_broadcast { self.open_cursor(subpartition).len() } else { 0 };
        tail.as_ref().map_or(0..0, |(_, tail)| tail.start + open_bytes..tail.end)
    }

    /// Seals `owner`'s subpartitions, and lists the open ones in `recipients`. It fails if one of them is
    /// not `ready`.
    pub(super) fn select_recipients(
        &mut self,
        allocator: &mut Allocator,
        owner: usize,
        ready: impl Fn(&Allocator, &Filling, usize) -> bool,
    ) -> Result<(), Stall> {
        if std::mem::take(&mut self.single_use) {
            // Its claim may have been dropped, and the next one may need its block.
            self.seal_recipients(allocator, 0, 0);
        }
        self.recipients.clear();
        let subpartitions = self.cursors.recipients(owner);
        for subpartition in subpartitions.clone() {
            self.seal(allocator, subpartition, 0, 0);
            allocator.reclaim(subpartition);
            if allocator.backlogs[subpartition].is_open() {
                if !ready(allocator, &self.fillings[subpartition], subpartition) {
                    return Err(Stall::Full(subpartition));
                }
                self.recipients.push(subpartition);
            }
        }
        if self.recipients.is_empty() { Err(Stall::Closed(subpartitions.start)) } else { Ok(()) }
    }

    /// Makes `range` of `block` the tail of `owner`, which has none.
    pub(super) fn set_tail(
        &mut self,
        allocator: &mut Allocator,
        owner: usize,
        block: Block,
        range: Range<usize>,
    ) {
        // An idle subpartition's tail would hold its overdraft block for ever. So only one of the two
        // blocks may have a tail, and the other is free again once it has been read.
        if block.is_overdraft()
            && let Some(before) = self.overdrawn.replace(owner)
            && self.fillings[before].tail.as_ref().is_some_and(|(block, _)| block.is_overdraft())
        {
            for subpartition in self.cursors.recipients(before) {
                if self.fillings[subpartition].is_broadcast == (subpartition != before) {
                    self.seal(allocator, subpartition, 0, 0);
                }
            }
            self.drop_tail(allocator, before);
        }
        self.fillings[owner].tail = Some((allocator.pool.share(block), range));
    }

    pub(super) fn drop_tail(&mut self, allocator: &mut Allocator, owner: usize) {
        if let Some((block, _)) = self.fillings[owner].tail.take() {
            allocator.pool.release(block);
        }
    }

    /// Opens a slice at `offset` of `block` in the next slot of each recipient.
    pub(super) fn open(&mut self, allocator: &mut Allocator, target: Target, block: Block, offset: usize) {
        let slot =
            Slot { value: offset as u64, keepable: allocator.pool.is_keepable(block), ..Slot::default() };
        for &subpartition in &self.recipients {
            let filling = &mut self.fillings[subpartition];
            filling.open = Some((allocator.pool.share(block), offset as u32));
            filling.is_broadcast = target == Target::All;
            self.shared.rings[subpartition]
                .ring
                .store_slot(allocator.backlogs[subpartition].next_slot(), slot);
        }
        if target == Target::All {
            self.cursors.start_broadcast(&self.recipients);
        }
        self.single_use = self.fillings[self.cursors.index(target)].tail.is_none();
    }

    /// Seals `subpartition`'s slice, and lets go of the block that it was filling.
    pub(super) fn close(&mut self, allocator: &mut Allocator, subpartition: usize) {
        self.seal(allocator, subpartition, 0, 0);
        self.drop_tail(allocator, subpartition);
    }

    /// As [`Slices::seal`], for each recipient.
    pub(super) fn seal_recipients(&mut self, allocator: &mut Allocator, by: u64, remaining: u32) {
        (0..self.recipients.len())
            .for_each(|index| self.seal(allocator, self.recipients[index], by, remaining));
    }

    /// Seals `subpartition`'s open slice, if it has one, after adding `by` to its cursor. `remaining` is the
    /// bytes of a spanning record that will follow in later slices.
    fn seal(&mut self, allocator: &mut Allocator, subpartition: usize, by: u64, remaining: u32) {
        let Some((block, offset)) = self.fillings[subpartition].open.take() else { return };
        self.prepared = None;
        let cursor = Cursor(self.open_cursor(subpartition).0 + by);
        let filling = &mut self.fillings[subpartition];
        filling.promised_bytes = filling.promised_bytes.saturating_sub(cursor.len());
        let target = if filling.is_broadcast { Target::All } else { Target::Subpartition(subpartition) };
        self.cursors.open(target, std::ptr::null_mut(), 0);
        // No later slice of the block may cover what this one committed.
        if let Some((tail_block, tail)) = &mut self.fillings[self.cursors.index(target)].tail
            && *tail_block == block
        {
            tail.start = tail.start.max(offset as usize + cursor.len());
        }
        if cursor.len() == 0 {
            self.cursors.move_to(subpartition, allocator.backlogs[subpartition].next_slot());
            return allocator.pool.release(block);
        }
        let slot = Slot {
            value: u64::from(remaining) << 32 | u64::from(offset),
            len: cursor.len() as u32,
            count: cursor.count(),
            tag: DATA,
            keepable: allocator.pool.is_keepable(block),
        };
        self.publish(allocator, subpartition, slot, Some(block));
    }

    /// Writes the final content of `subpartition`'s next slot, and flushes.
    pub(super) fn publish(
        &mut self,
        allocator: &mut Allocator,
        subpartition: usize,
        slot: Slot,
        block: Option<Block>,
    ) {
        let (shared_ring, number) =
            (&self.shared.rings[subpartition], allocator.backlogs[subpartition].next_slot());
        shared_ring.ring.store_slot(number, slot);
        allocator.push(subpartition, block, if slot.tag == DATA { slot.len } else { 0 });
        let cursor = self.cursors.move_to(subpartition, number + 1);
        if slot.tag == DATA {
            shared_ring.sealed.add(slot);
            shared_ring.ring.store_sealed_bytes(shared_ring.sealed.load().bytes);
        }
        self.flusher.flush_to(subpartition, cursor);
    }
}
