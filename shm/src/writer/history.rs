//! What a shared subpartition still holds, for a subscriber that looks for its start.
#![allow(unsafe_code)]

use crate::ring::{Cursor, Ring, Slot};
use crate::{Chunk, Corrupt, DATA, Memory};

/// The events of one tag that come before a point.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassedEvents {
    /// How many there are.
    pub count: u64,
    /// The slot of the last. It orders the events of different tags.
    pub last_slot: u64,
    /// The value of the last, or if it has a body the first eight bytes of that.
    pub last_value: u64,
}

/// A point in a shared subpartition, by what comes before it.
#[derive(Clone, Debug, Default)]
pub struct LogPoint {
    pub(crate) slot: u64,
    /// The bytes of data before that slot.
    pub(crate) slot_position: u64,
    /// The bytes and the records of that slot that come before the point.
    pub(crate) within: (u32, u32),
    /// Whole records.
    pub records: u64,
    /// The bytes still to come of a record that the point lies in.
    pub remaining: u32,
    /// By their tag.
    pub events: [PassedEvents; 16],
}

impl LogPoint {
    /// Moves past the rest of its slot, which is sealed as `slot`. The caller holds the subpartition's lock,
    /// and the slot is not dropped yet.
    pub(super) fn pass(&mut self, slot: Slot, memory: &Memory) {
        if slot.tag == DATA {
            self.records += u64::from(slot.count.saturating_sub(self.within.1));
            self.slot_position += u64::from(slot.len);
        } else {
            // SAFETY: as in `History::peek`.
            let body = unsafe { memory.payload.bytes(memory.range_of(slot).unwrap_or_default()) };
            let last_value =
                body.first_chunk().map_or(slot.event().value, |bytes| u64::from_le_bytes(*bytes));
            let events = &mut self.events[usize::from(slot.tag)];
            *events = PassedEvents { count: events.count + 1, last_slot: self.slot, last_value };
        }
        self.remaining = if slot.tag == DATA { (slot.value >> 32) as u32 } else { 0 };
        (self.slot, self.within) = (self.slot + 1, (0, 0));
    }

    /// The same point, as a reader of the ring keeps it.
    pub(crate) fn cursor(&self) -> Cursor {
        let (len, count) = self.within;
        Cursor(Cursor::at_slot(self.slot).0 + u64::from(count) * Cursor::ONE_RECORD + u64::from(len))
    }
}

/// Walks from the oldest slot that is kept to the last record that was flushed. The writer drops none of
/// them while this lives.
#[derive(Clone)]
pub struct History<'a> {
    memory: &'a Memory,
    ring: &'a Ring,
    flushed: Cursor,
    point: LogPoint,
}

impl<'a> History<'a> {
    /// `oldest` is borrowed from under the lock that the writer takes to drop slots.
    pub(super) fn new(memory: &'a Memory, ring: &'a Ring, oldest: &'a LogPoint) -> Result<Self, Corrupt> {
        let flushed = ring.flushed();
        if flushed.slots_after(oldest.slot) > ring.slots() {
            return Err(Corrupt("the cursor is outside the ring"));
        }
        Ok(Self { memory, ring, flushed, point: oldest.clone() })
    }

    /// Where it stands.
    pub fn point(&self) -> &LogPoint {
        &self.point
    }

    /// The alignment of the records.
    pub fn alignment(&self) -> usize {
        self.memory.alignment()
    }

    fn is_in_open_slot(&self) -> bool {
        self.flushed.slots_after(self.point.slot) == 0
    }

    fn slot(&self) -> Slot {
        let slot = self.ring.load_slot(self.point.slot);
        if !self.is_in_open_slot() {
            return slot;
        }
        // The writer may be sealing it right now, so only its offset counts.
        let (len, count) = (self.flushed.len() as u32, self.flushed.count());
        Slot { value: u64::from(slot.value as u32), len, count, ..Slot::default() }
    }

    /// What follows in the slot that it stands in. `None` at the end.
    pub fn peek(&self) -> Result<Option<(Chunk, &'a [u8])>, Corrupt> {
        let (slot, (skipped, skipped_records)) = (self.slot(), self.point.within);
        if self.is_in_open_slot() && slot.len == skipped {
            return Ok(None);
        }
        let range = self.memory.range_of(slot)?;
        let (len, records) = (slot.len.checked_sub(skipped).zip(slot.count.checked_sub(skipped_records)))
            .ok_or(Corrupt("a slot shrank"))?;
        let data = Chunk { tag: DATA, len: len as usize, records, value: slot.value >> 32 };
        // SAFETY: the range lies in the pool, and is committed. The writer leaves it alone until it drops
        // the slot, for which it needs the lock that is held for `'a`.
        let bytes = unsafe { self.memory.payload.bytes(range.start + skipped as usize..range.end) };
        Ok(Some((if slot.tag == DATA { data } else { slot.event() }, bytes)))
    }

    /// Moves past what [`History::peek`] has given.
    pub fn pass(&mut self) {
        let slot = self.slot();
        if !self.is_in_open_slot() {
            return self.point.pass(slot, self.memory);
        }
        self.point.records += u64::from(slot.count.saturating_sub(self.point.within.1));
        self.point.within = (slot.len, slot.count);
    }

    /// Moves past the first `records` of what [`History::peek`] has given, which take `len` bytes.
    pub fn pass_records(&mut self, len: usize, records: u32) {
        let (skipped, skipped_records) = self.point.within;
        self.point.records += u64::from(records);
        self.point.within = (skipped + len as u32, skipped_records + records);
    }
}
