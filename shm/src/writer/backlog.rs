//! The writer's private record of what one subpartition's reader holds.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;

use crate::buffer::pool::{Block, Pool};
use crate::ring::{CANCELLED, DETACHED, PARTING_PIN_SHIFT};
use crate::writer::shared::SharedRing;

/// The memory that each slot takes: its two words in the ring, and its entry in `Backlog`.
pub const SLOT_BYTES: usize = 16 + size_of::<(Option<Block>, u32)>();

#[derive(Default)]
pub(crate) struct Backlog {
    /// The reader has cancelled, or its lease has ended.
    pub(crate) has_left: bool,
    /// The reader has written an impossible value into the ring.
    pub(crate) is_corrupt: bool,
    /// Its last event has been written.
    pub(crate) ended: bool,
    /// The allocator's sweep will visit it.
    pub(crate) in_sweep: bool,
    /// Sealed slots that the reader has not released, oldest first, with their bytes of data.
    held: VecDeque<(Option<Block>, u32)>,
    /// Blocks of released slots, by the pin that keeps each.
    pinned: Vec<(u8, Block)>,
    released: u64,
    /// The bytes of data in the held slots.
    pub(crate) data_bytes: usize,
    /// The held slots that are events with a body.
    pub(crate) event_bodies: usize,
    /// The reader has detached or is dead, so even its unreleased slots may be reused.
    reader_gone: bool,
    /// The pin that a leaving reader put on its first unreleased slot, or 0.
    parting_pin: u8,
}

impl Backlog {
    pub(crate) fn new(slots: usize) -> Self {
        Self { held: VecDeque::with_capacity(slots), ..Self::default() }
    }

    /// The number of the next slot.
    pub(crate) fn next_slot(&self) -> u64 {
        self.released + self.held.len() as u64
    }

    /// The number of the first slot that is held.
    pub(crate) fn oldest_slot(&self) -> u64 {
        self.released
    }

    /// The block of `slot`, if that is held and has one.
    pub(crate) fn block_of(&self, slot: u64) -> Option<Block> {
        self.held.get(slot.checked_sub(self.released)? as usize)?.0
    }

    /// For a subpartition with subscribers, whose slots no one reader releases.
    pub(crate) fn drop_oldest(&mut self, pool: &mut Pool) {
        self.take_back(0, pool);
    }

    pub(crate) fn is_open(&self) -> bool {
        !(self.has_left || self.is_corrupt || self.ended)
    }

    pub(crate) fn slots(&self) -> usize {
        self.held.len()
    }

    /// Every block that the reader holds.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.held.iter().filter_map(|(block, _)| *block).chain(self.pinned.iter().map(|(_, block)| *block))
    }

    pub(crate) fn holds_nothing(&self) -> bool {
        self.held.is_empty() && self.pinned.is_empty()
    }

    /// Whether the reader itself released every slot.
    pub(crate) fn all_released(&self, shared_ring: &SharedRing) -> bool {
        !self.is_corrupt && shared_ring.ring.released() == self.next_slot()
    }

    pub(crate) fn push(&mut self, block: Option<Block>, data_bytes: u32) {
        self.held.push_back((block, data_bytes));
        self.data_bytes += data_bytes as usize;
        self.event_bodies += usize::from(block.is_some() && data_bytes == 0);
    }

    /// Returns released and unpinned blocks to the pool, and notes if the reader has left.
    pub(crate) fn reclaim(&mut self, shared_ring: &SharedRing, pool: &mut Pool) {
        let ring = &shared_ring.ring;
        // Acquire: the drop of the `ReadLease`. The reader's words are read after it, and in the
        // reverse of the order in which a leaving reader writes them.
        let returned = shared_ring.returned.load(Acquire);
        let state = ring.state();
        if !self.reader_gone {
            let newly = ring.released().wrapping_sub(self.released);
            if newly > self.held.len() as u64 {
                self.is_corrupt = true;
            } else {
                (0..newly).for_each(|_| self.take_back(ring.pin_of(self.released), pool));
            }
        }
        self.note_leaving(returned, state);
        // A reader that is dead, or has broken the protocol, loses its pins too.
        let forfeited = returned || self.is_corrupt;
        if !self.reader_gone && (forfeited || state & DETACHED != 0) {
            self.reader_gone = true;
            self.parting_pin = (state >> PARTING_PIN_SHIFT) as u8;
        }
        while self.reader_gone && !self.held.is_empty() {
            let pin = std::mem::take(&mut self.parting_pin);
            self.take_back(pin, pool);
        }
        if !self.pinned.is_empty() {
            let pins = if forfeited { 0 } else { ring.pins() };
            self.unpin(pool, |pin| pins >> (pin - 1) & 1 == 0);
        }
    }

    /// In place of [`Backlog::reclaim`], if subscribers may read the slots too: notes if the reader has
    /// left, and returns the first slot that the ring's own reader has not released.
    pub(crate) fn check_reader(&mut self, SharedRing { ring, returned, .. }: &SharedRing) -> u64 {
        // Acquire: the drop of the `ReadLease`.
        self.note_leaving(returned.load(Acquire), ring.state());
        let released = ring.released();
        if !(self.released..=self.next_slot()).contains(&released) {
            self.is_corrupt = true;
            return self.released;
        }
        released
    }

    fn note_leaving(&mut self, returned: bool, state: u64) {
        if !self.has_left && (returned || state != 0) {
            let has_detached = state & !(0x7f << PARTING_PIN_SHIFT) == CANCELLED | DETACHED;
            self.has_left = true;
            self.is_corrupt |= !(state == 0 || state == CANCELLED || has_detached);
        }
    }

    fn take_back(&mut self, pin: u8, pool: &mut Pool) {
        let (block, data_bytes) = self.held.pop_front().expect("the caller counted the slots");
        self.data_bytes -= data_bytes as usize;
        self.released += 1;
        let Some(block) = block else { return };
        self.event_bodies -= usize::from(data_bytes == 0);
        if (1..=64).contains(&pin) && block.is_floating() {
            // The reader reuses a pin's number only after it has dropped the earlier pin.
            self.unpin(pool, |old| old == pin);
            self.pinned.push((pin, block));
        } else {
            pool.release(block);
        }
    }

    fn unpin(&mut self, pool: &mut Pool, is_free: impl Fn(u8) -> bool) {
        self.pinned.extract_if(.., |(pin, _)| is_free(*pin)).for_each(|(_, block)| pool.release(block));
    }
}
