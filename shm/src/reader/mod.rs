//! The reading end of a subpartition. It trusts no word of the ring: each is copied once, then checked.
//!
//! A [`Reader`] is a cursor in one slice of the pool. While the writer flushes more of that slice, a read
//! loads one word and compares it with the cursor. Moving from slice to slice is the job of [`slots`].
#![allow(unsafe_code)]

mod pin;
mod slots;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use pin::Guard;
pub use pin::Pin;
pub use slots::Extent;

use crate::cpu::prefetch;
use crate::ring::{Cursor, Ring, SIGNAL, WAKE_UP};
use crate::word::Word;
use crate::{Chunk, Corrupt, DATA, Gauge, Memory, ReaderId};
use slots::Slots;

/// What a reader finds without leaving its slice.
pub enum Glance {
    /// The writer has flushed nothing new.
    Nothing,
    /// More whole records, which are now the current chunk, and their alignment.
    Records(Chunk, usize),
    /// Anything else, which [`Reader::advance`] gives.
    Other,
}

/// The one reader of a subpartition, or a subscriber of a shared one. Dropping it cancels it.
pub struct Reader {
    flushed_word: Word,
    /// That word's value when it was last loaded.
    flushed: Cursor,
    /// How far the reader has come.
    at: Cursor,
    /// The start of the slice that was entered last.
    slice: *const u8,
    /// The bytes from there to the end of the pool, or 0 once the slice is read to its end.
    limit: u32,
    /// Where in the slice the current chunk lies. Empty once that is released.
    current: Range<u32>,
    /// One less than the alignment.
    misalignment: u8,
    /// A slot was read to its end, and is not released.
    holds_slots: bool,
    slots: Box<Slots>,
}

// SAFETY: the pointer is into a mapping that `slots` keeps alive, and only shared slices are made from it.
unsafe impl Send for Reader {}
// SAFETY: as above.
unsafe impl Sync for Reader {}

impl Reader {
    pub(crate) fn new(memory: Arc<Memory>, ring: Ring, id: ReaderId, guard: Guard) -> Self {
        let flushed_word = ring.flushed.clone();
        let mut slots = Box::new(Slots::new(memory.clone(), ring, guard));
        let at = if id.subscriber.is_some() { slots.subscribe() } else { Cursor::default() };
        Self {
            flushed_word,
            flushed: at,
            at,
            slice: memory.payload.as_ptr(),
            limit: 0,
            current: 0..0,
            misalignment: memory.alignment() as u8 - 1,
            holds_slots: false,
            slots,
        }
    }

    /// Reads a subpartition that another process has lent. That process is trusted to leave committed
    /// bytes alone while `guard` lives, which is as long as the reader or any of its pins.
    pub fn attach(
        memory: Arc<Memory>,
        id: ReaderId,
        guard: impl Send + Sync + 'static,
    ) -> Result<Self, Corrupt> {
        let ring = memory.ring_of(id).ok_or(Corrupt("the partition has no such ring"))?;
        Ok(Self::new(memory, ring, id, Box::new(guard)))
    }

    /// Moves on within the slice. It releases no slot.
    #[inline(always)]
    pub fn glance(&mut self) -> Glance {
        self.flushed = Cursor::load(&self.flushed_word);
        self.move_in_slice()
    }

    #[inline(always)]
    fn move_in_slice(&mut self) -> Glance {
        if self.flushed == self.at {
            return Glance::Nothing;
        }
        if self.flushed.is_in_slot_of(self.at)
            && let Ok(chunk) = self.take(self.flushed.len() as u32, self.flushed.count())
        {
            self.at = self.flushed;
            return Glance::Records(chunk, self.alignment());
        }
        Glance::Other
    }

    /// Moves to the next chunk that is flushed, and releases those before it.
    pub fn advance(&mut self) -> Result<Option<Chunk>, Corrupt> {
        if let Glance::Records(chunk, _) = self.glance() { Ok(Some(chunk)) } else { self.enter_slot(true) }
    }

    /// Moves to the next chunk, and releases nothing. It goes no further than [`Reader::scan_event`] has
    /// looked, so no event passes unseen.
    pub fn advance_holding(&mut self) -> Result<Option<Chunk>, Corrupt> {
        match self.move_in_slice() {
            Glance::Nothing => Ok(None),
            Glance::Records(chunk, _) => Ok(Some(chunk)),
            Glance::Other => self.enter_slot(false),
        }
    }

    /// Makes the current chunk of what is unread in the slice's first `len` bytes and `records`.
    #[inline(always)]
    fn take(&mut self, len: u32, records: u32) -> Result<Chunk, Corrupt> {
        let (start, earlier_records) = (self.at.len() as u32, self.at.count());
        if len > self.limit {
            return Err(Corrupt("a slot points outside the pool"));
        }
        if len < start || records < earlier_records {
            return Err(Corrupt("a slot shrank"));
        }
        if len == start || len & u32::from(self.misalignment) != 0 {
            return Err(Corrupt("a slot is empty or misaligned"));
        }
        self.current = start..len;
        Ok(Chunk { tag: DATA, len: (len - start) as usize, records: records - earlier_records, value: 0 })
    }

    /// Looks at the slot that the reader stands in, and at the next if that is sealed and has no more.
    fn enter_slot(&mut self, releases: bool) -> Result<Option<Chunk>, Corrupt> {
        self.slots.check(self.flushed)?;
        while self.flushed != self.at {
            if releases {
                self.release();
            }
            let is_sealed = !self.flushed.is_in_slot_of(self.at);
            (self.current, self.limit) = (0..0, 0);
            let (slot, rest_of_pool) = self.slots.enter(is_sealed)?;
            (self.slice, self.limit) = (rest_of_pool.cast(), rest_of_pool.len() as u32);
            if !is_sealed {
                let chunk = self.take(self.flushed.len() as u32, self.flushed.count())?;
                self.at = self.flushed;
                if self.slots.yields() {
                    // A cursor's slot number wraps, so one that may be lapped cannot trust it unchecked.
                    self.limit = 0;
                }
                return Ok(Some(chunk));
            }
            let chunk = match slot.tag {
                DATA if slot.len > 0 && slot.len as usize == self.at.len() => None,
                DATA => Some(Chunk { value: slot.value >> 32, ..self.take(slot.len, slot.count)? }),
                _ if self.at.len() > 0 => return Err(Corrupt("a slot shrank")),
                _ => {
                    self.current = 0..slot.len;
                    Some(slot.event())
                }
            };
            (self.at, self.limit, self.holds_slots) = (self.slots.leave(slot), 0, true);
            if chunk.is_some() {
                return Ok(chunk);
            }
        }
        if releases {
            self.release();
        }
        Ok(None)
    }

    /// The bytes of the current chunk, where the writer put them. Empty once it is released.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        let Range { start, end } = self.current;
        // SAFETY: the range was checked to lie in the pool. It is committed, and the writer leaves it alone
        // until its slot is released, which takes `&mut self` and empties `current`. A writer in another
        // process is trusted to do so.
        unsafe { std::slice::from_raw_parts(self.slice.add(start as usize), (end - start) as usize) }
    }

    /// The alignment that the writer declared.
    #[inline(always)]
    pub fn alignment(&self) -> usize {
        usize::from(self.misalignment) + 1
    }

    /// Releases the current chunk, and all before it.
    #[inline(always)]
    pub fn release(&mut self) {
        self.current = 0..0;
        if self.holds_slots {
            self.holds_slots = false;
            self.slots.release_read();
        }
    }

    /// Keeps the current chunk's bytes past their release, if it is the oldest chunk held and its buffer
    /// fits this reader's allowance.
    pub fn pin(&self) -> Option<Pin> {
        self.slots.pin(&self.extent()?)
    }

    /// Where the current chunk lies, unless it is released or has no bytes.
    pub fn extent(&self) -> Option<Extent> {
        (!self.current.is_empty()).then(|| self.slots.extent(self.current.clone()))
    }

    /// The bytes of a chunk that is not released yet.
    #[inline]
    pub fn bytes_at(&self, extent: &Extent) -> &[u8] {
        // SAFETY: as in `bytes`, and `held_range` has checked that the slot is not released.
        unsafe { self.slots.memory().payload.bytes(self.slots.held_range(extent)) }
    }

    /// Releases the slots before the current chunk's.
    pub fn release_earlier(&mut self) {
        self.slots.release_before_entered();
    }

    /// Releases the slots before `extent`'s, and its own if nothing more can come in it.
    pub fn release_through(&mut self, extent: &Extent) {
        self.slots.release_through(extent);
        if self.slots.has_released_entered() {
            self.current = 0..0;
        }
    }

    /// Looks ahead, past unread data, for the next event that no earlier call has returned. A subscriber
    /// may read only the body of the last one that it has found so, and finds none once it is lapped.
    pub fn scan_event(&mut self) -> Result<Option<(Chunk, Extent)>, Corrupt> {
        self.flushed = Cursor::load(&self.flushed_word);
        self.slots.scan_event(self.flushed).or_else(|fault| self.is_lapped().then_some(None).ok_or(fault))
    }

    /// The flushed bytes of data that are not read yet, once [`Reader::scan_event`] has returned `None`.
    pub fn unread_bytes(&self) -> u64 {
        (self.slots.scanned_bytes() + self.flushed.len() as u64).saturating_sub(self.at.len() as u64)
    }

    /// Whether the writer has flushed since the reader last looked. It is cheap enough to spin on.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        Cursor::load(&self.flushed_word) != self.flushed
    }

    /// Starts to fetch the next `len` bytes of the slice.
    #[inline(always)]
    pub fn prefetch(&self, len: usize) {
        (0..len).step_by(64).for_each(|offset| prefetch(self.slice.wrapping_add(self.at.len() + offset)));
    }

    /// Starts to fetch what the next read will touch, up to `most_bytes` of data. It takes no cache line
    /// from a writer that has flushed nothing.
    #[inline]
    pub fn warm(&self, most_bytes: usize) {
        let flushed = Cursor::load(&self.flushed_word);
        if flushed.is_in_slot_of(self.at) && self.limit > 0 {
            self.prefetch(flushed.len().saturating_sub(self.at.len()).min(most_bytes));
        } else if flushed != self.at {
            self.slots.prefetch();
        }
    }

    /// Asks for a signal at the next flush. False if there was one since the reader last looked.
    pub fn want_signal(&self) -> bool {
        self.slots.want(SIGNAL);
        !self.has_news()
    }

    /// [`Reader::want_signal`] for a reader that polls the ring, and has prepared its doorbell. The flush
    /// rings that, and does not mark the ready set.
    pub fn want_wake_up(&self) -> bool {
        self.slots.want(WAKE_UP);
        !self.has_news()
    }

    /// Limits the writer's backlog on this subpartition. At 0 it opens no new slice.
    pub fn set_window(&self, bytes: Option<u64>) {
        self.slots.set_window(bytes);
    }

    /// The subpartition's bytes of data before the next chunk.
    pub fn position(&self) -> u64 {
        self.slots.position() + self.at.len() as u64
    }

    /// Whether it is a subscriber that the writer has lapped. Then it has what it holds, and its reads give
    /// errors or nothing. Its signal is raised when that happens.
    pub fn is_lapped(&self) -> bool {
        self.slots.is_lapped()
    }

    /// Whether it is a subscriber of a ring whose own reader has left. Its signal is raised when that happens.
    pub fn is_orphaned(&self) -> bool {
        self.slots.is_orphaned()
    }

    /// Whether it [is orphaned](Self::is_orphaned), and has read at least all that the ring's own reader had.
    pub fn has_outlasted_reader(&self) -> bool {
        self.is_orphaned() && Cursor::load(&self.flushed_word) == self.at
    }

    /// The subpartition's queue depth, for other threads.
    pub fn gauge(&self) -> Gauge {
        self.slots.gauge()
    }
}
