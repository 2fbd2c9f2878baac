//! The reading end of a lane. It trusts no word of the ring: each is copied once, then checked.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use crate::cpu::prefetch;
use crate::ring::{CANCELLED, Cursor, DATA, DETACHED, PARTING_PIN_SHIFT, Ring, Slot};
use crate::sync::AtomicU64;
use crate::{Corrupt, Gauge, Memory};

pub(crate) type Guard = Box<dyn Send + Sync>;

/// What a reader and its pins keep alive.
struct Hold {
    memory: Arc<Memory>,
    ring: Ring,
    pins: AtomicU64,
    pinned_buffers: AtomicUsize,
    _guard: Guard,
}

/// Newly committed bytes of one slot, or a note.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    ring: usize,
    slot: u64,
    offset: u32,
    len: u32,
    value: u64,
    count: u32,
    tag: u8,
    keepable: bool,
    /// The slot has nothing after this piece.
    last: bool,
    /// The lane's bytes of data up to the end of this piece.
    position: u64,
}

impl Piece {
    /// [`DATA`], or a note's tag.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag
    }

    /// The value of a note without a body.
    #[inline]
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The size of the data, or of the note's body.
    pub fn size_bytes(&self) -> usize {
        self.len as usize
    }

    /// The records that end in this piece.
    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    /// For data that is part of a spanning record: its bytes that are still to come.
    #[inline]
    pub fn remaining(&self) -> u32 {
        (self.value >> 32) as u32
    }

    /// The lane's bytes of data up to the end of this piece.
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// A slot's number, and the lane's bytes of data before it.
#[derive(Clone, Copy, Default)]
struct Mark {
    slot: u64,
    position: u64,
}

/// The one reader of a lane. Dropping it cancels the lane.
pub struct Reader {
    ring: Ring,
    hold: Arc<Hold>,
    flushed: Cursor,
    /// The slot being read, and how much of it was handed out.
    at: Mark,
    taken_len: u32,
    taken_count: u32,
    /// Where the next bytes of an open slot will appear.
    next_offset: usize,
    scanned: Mark,
    released: u64,
    /// The pin on the oldest unreleased slot.
    pin: Mutex<Option<Arc<Pinned>>>,
}

impl Reader {
    pub(crate) fn new(memory: Arc<Memory>, ring: Ring, guard: Guard) -> Self {
        let hold = Hold {
            memory,
            ring: ring.clone(),
            pins: AtomicU64::new(0),
            pinned_buffers: 0.into(),
            _guard: guard,
        };
        Self {
            ring,
            hold: Arc::new(hold),
            flushed: Cursor::default(),
            at: Mark::default(),
            taken_len: 0,
            taken_count: 0,
            next_offset: 0,
            scanned: Mark::default(),
            released: 0,
            pin: Mutex::new(None),
        }
    }

    /// Reads a lane that another process has lent. That process is trusted to leave committed
    /// bytes alone while `guard` lives, which is as long as the reader or any of its pins.
    pub fn attach(
        memory: Arc<Memory>,
        lane: usize,
        guard: impl Send + Sync + 'static,
    ) -> Result<Self, Corrupt> {
        let ring = memory.ring(lane).ok_or(Corrupt("the partition has no such ring"))?;
        Ok(Self::new(memory, ring, Box::new(guard)))
    }

    /// The alignment that the writer declared.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.hold.memory.alignment()
    }

    /// The lane's queue depth, for other threads.
    pub fn gauge(&self) -> Gauge {
        Gauge(self.ring.clone())
    }

    /// Whether the writer has flushed since the last [`Reader::refresh`]. Made for polling.
    #[inline]
    pub fn has_news(&self) -> bool {
        // The payload's lines then travel together with the cursor's, not after it.
        let next = self.hold.memory.payload.as_ptr().wrapping_add(self.next_offset);
        let news = self.ring.flushed() != self.flushed;
        prefetch(next);
        prefetch(next.wrapping_add(64));
        news
    }

    /// Starts to fetch what the next read will touch.
    #[inline]
    pub fn warm(&self) {
        self.ring.prefetch_flush();
        self.ring.prefetch_slot(self.at.slot);
        prefetch(self.hold.memory.payload.as_ptr().wrapping_add(self.next_offset));
    }

    /// Catches up with the writer's last flush.
    #[inline]
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let flushed = self.ring.flushed();
        let sealed = flushed.slots_after(self.released);
        if sealed > self.ring.slots() || self.released + sealed < self.at.slot.max(self.scanned.slot) {
            return Err(Corrupt("the cursor is outside the ring"));
        }
        self.flushed = flushed;
        Ok(())
    }

    /// Asks for a signal at the next flush. False if there was one since the last refresh.
    pub fn want_signal(&self) -> bool {
        self.ring.want();
        self.ring.flushed() == self.flushed
    }

    /// Whether [`Reader::next_piece`] may have something before the next refresh.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.flushed.slots_after(self.at.slot) > 0 || self.flushed.len() != self.taken_len as usize
    }

    /// The next piece up to the last refresh.
    #[inline(always)]
    pub fn next_piece(&mut self) -> Result<Option<Piece>, Corrupt> {
        while self.has_more() {
            let sealed = self.flushed.slots_after(self.at.slot) > 0;
            let mut slot = self.ring.load_slot(self.at.slot);
            if !sealed {
                // The writer may be sealing the slot right now, so only its offset counts.
                let (len, count) = (self.flushed.len() as u32, self.flushed.count());
                slot = Slot { value: slot.value & u64::from(u32::MAX), len, count, tag: DATA, ..slot };
            }
            let mut piece = self.check(self.at, slot, sealed)?;
            if piece.len < self.taken_len
                || piece.count < self.taken_count
                || (piece.tag != DATA && self.taken_len > 0)
            {
                return Err(Corrupt("a slot shrank"));
            }
            piece.offset += self.taken_len;
            piece.len -= self.taken_len;
            piece.count -= self.taken_count;
            if sealed {
                self.at = Mark { slot: self.at.slot + 1, position: piece.position };
                (self.taken_len, self.taken_count) = (0, 0);
            } else {
                (self.taken_len, self.taken_count) = (slot.len, slot.count);
            }
            if piece.tag != DATA || piece.len > 0 {
                self.next_offset = piece.range().end;
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// The next note that is not read yet and was not looked at before, ahead of the data.
    pub fn scan_note(&mut self) -> Result<Option<Piece>, Corrupt> {
        if self.scanned.slot < self.at.slot {
            self.scanned = self.at;
        }
        while self.flushed.slots_after(self.scanned.slot) > 0 {
            let piece = self.check(self.scanned, self.ring.load_slot(self.scanned.slot), true)?;
            self.scanned = Mark { slot: piece.slot + 1, position: piece.position };
            if piece.tag != DATA {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// The flushed bytes of data that are not read yet, once [`Reader::scan_note`] has run dry.
    pub fn unread_bytes(&self) -> u64 {
        let flushed = self.scanned.position + self.flushed.len() as u64;
        flushed.saturating_sub(self.at.position + u64::from(self.taken_len))
    }

    #[inline(always)]
    fn check(&self, at: Mark, slot: Slot, last: bool) -> Result<Piece, Corrupt> {
        let piece = Piece {
            ring: self.ring.identity(),
            slot: at.slot,
            offset: if slot.len == 0 { 0 } else { slot.value as u32 },
            len: slot.len,
            value: slot.value,
            count: slot.count,
            tag: slot.tag,
            keepable: slot.keepable,
            last,
            position: at.position + if slot.tag == DATA { u64::from(slot.len) } else { 0 },
        };
        if piece.range().end > self.hold.memory.payload.len() {
            return Err(Corrupt("a slot points outside the pool"));
        }
        if piece.tag == DATA
            && (piece.len == 0 || (piece.offset | piece.len) as usize & (self.alignment() - 1) != 0)
        {
            return Err(Corrupt("a slot is empty or misaligned"));
        }
        Ok(piece)
    }

    #[inline]
    fn assert_held(&self, piece: &Piece) {
        assert!(piece.ring == self.ring.identity() && piece.slot >= self.released, "the piece was released");
    }

    /// The bytes of a piece that is not released yet, where the writer put them.
    #[inline]
    pub fn bytes(&self, piece: &Piece) -> &[u8] {
        self.assert_held(piece);
        // SAFETY: the bytes are committed, and the writer leaves them alone until their slot is
        // released, which takes `&mut self`. A writer in another process is trusted to do so.
        unsafe { self.hold.memory.payload.bytes(piece.range()) }
    }

    /// Releases the slots before `piece`'s.
    #[inline]
    pub fn release_before(&mut self, piece: &Piece) {
        self.assert_held(piece);
        let data_bytes = if piece.tag == DATA { u64::from(piece.len) } else { 0 };
        self.release(Mark { slot: piece.slot, position: piece.position - data_bytes });
    }

    /// Releases the slots before `piece`'s, and its own if nothing more can come in it.
    pub fn release_through(&mut self, piece: &Piece) {
        self.assert_held(piece);
        self.release(Mark { slot: piece.slot + u64::from(piece.last), position: piece.position });
    }

    /// Releases every slot that was read to its end.
    #[inline]
    pub fn release_read(&mut self) {
        self.release(self.at);
    }

    #[inline]
    fn release(&mut self, until: Mark) {
        let slot = until.slot.min(self.at.slot);
        if slot > self.released {
            let pin = self.take_pin();
            if let Some(pin) = &pin {
                self.ring.mark_pinned(self.released, pin.number);
            }
            self.released = slot;
            self.ring.release(slot, until.position);
            self.hold.memory.bell.ring();
        }
    }

    /// Limits the writer's backlog on this lane. At 0 it opens no new slice.
    pub fn set_window(&self, bytes: Option<u64>) {
        self.ring.set_window(bytes);
        self.hold.memory.bell.ring();
    }

    /// Keeps `piece`'s bytes past their release, if it is the oldest piece held and its buffer
    /// fits this reader's allowance.
    pub fn pin(&self, piece: &Piece) -> Option<Pin> {
        self.assert_held(piece);
        if !piece.keepable || piece.slot != self.released {
            return None;
        }
        let mut pin = self.pin.lock().unwrap_or_else(PoisonError::into_inner);
        if pin.is_none() {
            let hold = &self.hold;
            let buffers = piece.size_bytes().div_ceil(hold.memory.buffer_bytes);
            // Acquire: the drop of a `Pinned`, whose bit in the ring is then clear.
            let number = hold.pins.load(Acquire).trailing_ones() as u8 + 1;
            let pinned_buffers = hold.pinned_buffers.load(Relaxed);
            // A first pin may be a run of any size, or a large record could never be kept in place.
            if number > 64 || (pinned_buffers > 0 && pinned_buffers + buffers > hold.memory.pin_buffers) {
                return None;
            }
            hold.pins.fetch_or(1 << (number - 1), Relaxed);
            hold.pinned_buffers.fetch_add(buffers, Relaxed);
            self.ring.pin(number);
            *pin = Some(Arc::new(Pinned { hold: hold.clone(), number, buffers }));
        }
        Some(Pin { pinned: pin.clone()?, range: piece.range() })
    }

    fn take_pin(&mut self) -> Option<Arc<Pinned>> {
        self.pin.get_mut().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let pin = self.take_pin().map_or(0, |pin| u64::from(pin.number));
        self.ring.add_state(CANCELLED | DETACHED | pin << PARTING_PIN_SHIFT);
        self.hold.memory.bell.ring();
    }
}

struct Pinned {
    hold: Arc<Hold>,
    number: u8,
    buffers: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.hold.ring.unpin(self.number);
        self.hold.pinned_buffers.fetch_sub(self.buffers, Relaxed);
        // Release: the load in `Reader::pin`.
        self.hold.pins.fetch_and(!(1 << (self.number - 1)), Release);
        self.hold.memory.bell.ring();
    }
}

/// The bytes of a piece, kept in place. It may outlive the reader and the writer.
pub struct Pin {
    pinned: Arc<Pinned>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Pin {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are committed, and the writer does not reuse their block while this
        // pin's bit is set. A writer in another process is trusted to do likewise.
        unsafe { self.pinned.hold.memory.payload.bytes(self.range.clone()) }
    }
}
