//! A reader's way through the slots of its ring: entering them, looking ahead, and releasing them.

use std::ops::Range;
use std::sync::Arc;

use super::pin::{Guard, Pin, Pins};
use crate::ring::{CANCELLED, Cursor, DETACHED, PARTING_PIN_SHIFT, Ring, Slot};
use crate::{Chunk, Corrupt, DATA, Gauge, Memory};

/// The start of a slot: its number, and the subpartition's bytes of data before it.
#[derive(Clone, Copy, Debug, Default)]
struct SlotStart {
    number: u64,
    position: u64,
}

impl SlotStart {
    fn after(self, slot: Slot) -> Self {
        let data_bytes = if slot.tag == DATA { slot.len } else { 0 };
        Self { number: self.number + 1, position: self.position + u64::from(data_bytes) }
    }
}

/// Where a chunk lies. It names the chunk after its reader has moved on.
#[derive(Clone, Debug)]
pub struct Extent {
    ring: usize,
    slot: u64,
    range: Range<usize>,
    /// What may be released once the chunk is done with.
    next: SlotStart,
}

impl Extent {
    /// For an event: the subpartition's bytes of data before it.
    pub fn position(&self) -> u64 {
        self.next.position
    }
}

/// What a subscriber has told the writer that it reads. Those bytes stay put even if it is lapped.
struct Hold {
    entered_slots: u64,
    peeked_slot: Option<u64>,
    yields: bool,
}

const LAPPED: Corrupt = Corrupt("the writer has lapped the reader");

pub(super) struct Slots {
    /// The slot that the reader stands in.
    at: SlotStart,
    /// The slot of the current chunk, with its offset and whether its buffer may be pinned.
    entered: (SlotStart, usize, bool),
    released: u64,
    /// How far [`Slots::scan_event`] has looked.
    scanned: SlotStart,
    /// Only a subscriber has it.
    hold: Option<Hold>,
    ring: Ring,
    memory: Arc<Memory>,
    pins: Pins,
}

impl Slots {
    pub(super) fn new(memory: Arc<Memory>, ring: Ring, guard: Guard) -> Self {
        let (start, pins) = (SlotStart::default(), Pins::new(memory.clone(), ring.clone(), guard));
        let entered = (start, 0, false);
        Self { at: start, entered, released: 0, scanned: start, hold: None, ring, memory, pins }
    }

    /// Moves a subscriber to where it has joined, and returns that as a cursor.
    pub(super) fn subscribe(&mut self) -> Cursor {
        let (number, position, cursor, yields) = self.ring.subscriber_start();
        // The bounds keep sums from overflowing, whatever a peer has written.
        let start = SlotStart { number: number.min(u64::MAX / 4), position: position.min(u64::MAX / 4) };
        (self.at, self.entered.0, self.scanned, self.released) = (start, start, start, start.number);
        self.hold = Some(Hold { entered_slots: start.number, peeked_slot: None, yields });
        cursor
    }

    #[inline]
    pub(super) fn yields(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.yields)
    }

    pub(super) fn position(&self) -> u64 {
        self.at.position
    }

    pub(super) fn is_lapped(&self) -> bool {
        self.hold.is_some() && self.ring.is_lapped()
    }

    pub(super) fn is_orphaned(&self) -> bool {
        self.hold.is_some() && self.ring.is_deserted()
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(super) fn check(&self, flushed: Cursor) -> Result<(), Corrupt> {
        let sealed = flushed.slots_after(self.released);
        if sealed > self.ring.slots() || self.released + sealed < self.at.number.max(self.scanned.number) {
            return Err(Corrupt("the cursor is outside the ring"));
        }
        Ok(())
    }

    /// The slot that the reader stands in, and the pool from its offset on.
    pub(super) fn enter(&mut self, is_sealed: bool) -> Result<(Slot, *const [u8]), Corrupt> {
        let mut slot = self.ring.load_slot(self.at.number);
        if let Some(hold) = &mut self.hold {
            hold.entered_slots =
                Some(self.at.number + 1).filter(|&count| self.ring.enter(count)).ok_or(LAPPED)?;
        }
        if !is_sealed {
            // The writer may be sealing it right now, so only its offset counts.
            slot = Slot { value: slot.value, keepable: slot.keepable, ..Slot::default() };
        }
        let (offset, payload) = (self.memory.range_of(slot)?.start, &self.memory.payload);
        self.entered = (self.at, offset, slot.keepable);
        let len = (payload.len() - offset).min(u32::MAX as usize);
        Ok((slot, std::ptr::slice_from_raw_parts(payload.as_ptr().wrapping_add(offset), len)))
    }

    /// Moves past `slot`, which is sealed, and returns the cursor at the start of the next.
    pub(super) fn leave(&mut self, slot: Slot) -> Cursor {
        self.at = self.at.after(slot);
        Cursor::at_slot(self.at.number)
    }

    pub(super) fn scan_event(&mut self, flushed: Cursor) -> Result<Option<(Chunk, Extent)>, Corrupt> {
        self.check(flushed)?;
        if self.scanned.number < self.at.number {
            self.scanned = self.at;
        }
        while flushed.slots_after(self.scanned.number) > 0 {
            let (number, slot) = (self.scanned.number, self.ring.load_slot(self.scanned.number));
            let range = self.memory.range_of(slot)?;
            self.scanned = self.scanned.after(slot);
            if slot.tag != DATA {
                if let Some(hold) = &mut self.hold {
                    hold.peeked_slot = self.ring.peek(number).then_some(number);
                    hold.peeked_slot.ok_or(LAPPED)?;
                }
                let extent = Extent { ring: self.ring.identity(), slot: number, range, next: self.scanned };
                return Ok(Some((slot.event(), extent)));
            }
        }
        Ok(None)
    }

    /// The bytes of data from the start of the reader's slot to where the scan has come.
    pub(super) fn scanned_bytes(&self) -> u64 {
        self.scanned.position.saturating_sub(self.at.position)
    }

    /// `range` of the slot that was entered last.
    pub(super) fn extent(&self, range: Range<u32>) -> Extent {
        let (SlotStart { number, .. }, offset, _) = self.entered;
        let range = offset + range.start as usize..offset + range.end as usize;
        Extent { ring: self.ring.identity(), slot: number, range, next: self.at }
    }

    #[inline]
    pub(super) fn held_range(&self, extent: &Extent) -> Range<usize> {
        assert!(
            extent.ring == self.ring.identity() && extent.slot >= self.released,
            "the chunk was released"
        );
        let is_held = |hold: &Hold| extent.slot < hold.entered_slots || hold.peeked_slot == Some(extent.slot);
        assert!(self.hold.as_ref().is_none_or(is_held), "a later event was scanned");
        extent.range.clone()
    }

    pub(super) fn pin(&self, extent: &Extent) -> Option<Pin> {
        let (.., is_keepable) = self.entered;
        (is_keepable && extent.slot == self.released).then(|| self.pins.pin(extent.range.clone()))?
    }

    /// Releases every slot that was read to its end.
    #[inline(never)]
    pub(super) fn release_read(&mut self) {
        self.release(self.at);
    }

    pub(super) fn release_before_entered(&mut self) {
        self.release(self.entered.0);
    }

    pub(super) fn release_through(&mut self, extent: &Extent) {
        self.held_range(extent);
        self.release(if extent.next.number <= self.at.number { extent.next } else { self.at });
    }

    pub(super) fn has_released_entered(&self) -> bool {
        self.entered.0.number < self.released
    }

    fn release(&mut self, until: SlotStart) {
        if until.number > self.released {
            // The pin must not be dropped before the writer can see that the slot has it.
            let pin = self.pins.take_current();
            pin.iter().for_each(|pin| self.ring.mark_pinned(self.released, pin.number));
            self.released = until.number;
            self.ring.release(until.number, until.position);
            self.memory.doorbell.ring();
        }
    }

    pub(super) fn want(&self, wanted: u64) {
        self.ring.want(wanted);
    }

    pub(super) fn set_window(&self, bytes: Option<u64>) {
        self.ring.set_window(bytes);
        self.memory.doorbell.ring();
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        self.ring.prefetch_slot(self.at.number);
    }

    pub(super) fn gauge(&self) -> Gauge {
        Gauge::new(&self.ring, None)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        let pin = self.pins.take_current().map_or(0, |pin| u64::from(pin.number));
        self.ring.add_state(CANCELLED | DETACHED | pin << PARTING_PIN_SHIFT);
        self.memory.doorbell.ring();
    }
}
