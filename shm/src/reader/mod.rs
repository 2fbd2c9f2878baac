//! The reading end of a subpartition. It trusts no word of the ring: each is copied once, then checked.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use crate::cpu::prefetch;
use crate::ring::{CANCELLED, Cursor, DATA, DETACHED, PARTING_PIN_SHIFT, Ring, Slot};
use crate::sync::AtomicU64;
use crate::{Corrupt, Gauge, Memory, Origin, ProcessBound};

/// Any value that must live as long as a reader or one of its pins.
pub(crate) type Guard = Box<dyn Send + Sync>;

/// What a reader and its pins keep alive.
struct ReaderShared {
    memory: Arc<Memory>,
    ring: Ring,
    /// A private copy of the ring's word of pins, which other processes could overwrite.
    pins: AtomicU64,
    pinned_buffers: AtomicUsize,
    _guard: Guard,
}

/// Newly committed bytes of one slot, or an event.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    ring: usize,
    slot: u64,
    offset: u32,
    len: u32,
    value: u64,
    count: u32,
    tag: u8,
    keepable: bool,
    /// The slot has nothing after this chunk.
    last: bool,
    /// The subpartition's bytes of data up to the end of this chunk.
    position: u64,
}

impl Chunk {
    /// [`DATA`], or an event's tag.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag
    }

    /// The value of an event without a body.
    #[inline]
    pub fn value(&self) -> u64 {
        self.value
    }

    /// The size of the data, or of the event's body.
    pub fn size_bytes(&self) -> usize {
        self.len as usize
    }

    /// The records that end in this chunk.
    #[inline]
    pub fn count(&self) -> u32 {
        self.count
    }

    /// For data that is part of a spanning record: its bytes that are still to come.
    #[inline]
    pub fn remaining(&self) -> u32 {
        (self.value >> 32) as u32
    }

    /// The subpartition's bytes of data up to the end of this chunk.
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// A slot's number, and the subpartition's bytes of data before it.
#[derive(Clone, Copy, Default)]
struct Position {
    slot: u64,
    position: u64,
}

/// The one reader of a subpartition. Dropping it cancels the subpartition.
pub struct Reader {
    ring: Ring,
    shared: Arc<ReaderShared>,
    flushed: Cursor,
    /// The slot being read, and how much of it was handed out.
    at: Position,
    taken_len: u32,
    taken_count: u32,
    /// Where the next bytes of an open slot will appear.
    next_offset: usize,
    /// Whether that slot's buffer may be pinned.
    keepable: bool,
    /// How far [`Reader::scan_event`] has looked.
    scanned: Position,
    released: u64,
    /// The pin on the oldest unreleased slot.
    pin: Mutex<Option<Arc<Pinned>>>,
    origin: Origin,
}

impl Reader {
    pub(crate) fn new(memory: Arc<Memory>, ring: Ring, guard: Guard) -> Self {
        let shared = ReaderShared {
            memory,
            ring: ring.clone(),
            pins: AtomicU64::new(0),
            pinned_buffers: 0.into(),
            _guard: guard,
        };
        Self {
            ring,
            shared: Arc::new(shared),
            flushed: Cursor::default(),
            at: Position::default(),
            taken_len: 0,
            taken_count: 0,
            next_offset: 0,
            keepable: false,
            scanned: Position::default(),
            released: 0,
            pin: Mutex::new(None),
            origin: Origin::here(),
        }
    }

    /// Reads a subpartition that another process has lent. That process is trusted to leave committed
    /// bytes alone while `guard` lives, which is as long as the reader or any of its pins.
    pub fn attach(
        memory: Arc<Memory>,
        subpartition: usize,
        guard: impl Send + Sync + 'static,
    ) -> Result<Self, Corrupt> {
        let ring = memory.ring(subpartition).ok_or(Corrupt("the partition has no such ring"))?;
        Ok(Self::new(memory, ring, Box::new(guard)))
    }

    /// The alignment that the writer declared.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.shared.memory.alignment()
    }

    /// The subpartition's queue depth, for other threads.
    pub fn gauge(&self) -> Gauge {
        Gauge(self.ring.clone())
    }

    /// Whether the writer has flushed since the last [`Reader::refresh`]. It is cheap enough to spin on.
    #[inline]
    pub fn has_news(&self) -> bool {
        // Prefetching the next payload lets its cache misses overlap with the miss on the cursor.
        let next = self.shared.memory.payload.as_ptr().wrapping_add(self.next_offset);
        let news = self.ring.flushed() != self.flushed;
        prefetch(next);
        prefetch(next.wrapping_add(64));
        news
    }

    /// Starts to fetch what the next read will touch.
    #[inline]
    pub fn warm(&self) {
        self.ring.prefetch_slot(self.at.slot);
        prefetch(self.shared.memory.payload.as_ptr().wrapping_add(self.next_offset));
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
        self.ring.want(crate::ring::SIGNAL);
        self.ring.flushed() == self.flushed
    }

    /// Whether the last refresh saw slots or bytes that [`Reader::next_chunk`] has not returned yet.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.flushed.slots_after(self.at.slot) > 0 || self.flushed.len() != self.taken_len as usize
    }

    /// The next chunk up to the last refresh.
    #[inline(always)]
    pub fn next_chunk(&mut self) -> Result<Option<Chunk>, Corrupt> {
        while self.has_more() {
            let sealed = self.flushed.slots_after(self.at.slot) > 0;
            let mut slot = self.ring.load_slot(self.at.slot);
            if !sealed {
                // The writer may be sealing the slot right now, so only its offset counts.
                let (len, count) = (self.flushed.len() as u32, self.flushed.count());
                slot = Slot { value: slot.value & u64::from(u32::MAX), len, count, tag: DATA, ..slot };
            }
            let mut chunk = self.check(self.at, slot, sealed)?;
            if chunk.len < self.taken_len
                || chunk.count < self.taken_count
                || (chunk.tag != DATA && self.taken_len > 0)
            {
                return Err(Corrupt("a slot shrank"));
            }
            chunk.offset += self.taken_len;
            chunk.len -= self.taken_len;
            chunk.count -= self.taken_count;
            if sealed {
                self.at = Position { slot: self.at.slot + 1, position: chunk.position };
                (self.taken_len, self.taken_count) = (0, 0);
            } else {
                (self.taken_len, self.taken_count) = (slot.len, slot.count);
            }
            if chunk.tag != DATA || chunk.len > 0 {
                (self.next_offset, self.keepable) = (chunk.range().end, chunk.keepable);
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    /// A short way to the next chunk, for when all was read and the writer has since flushed more of the
    /// same open slot. In any other case, and for a faulty cursor, it changes nothing and returns `None`.
    #[inline(always)]
    pub fn next_chunk_in_slot(&mut self) -> Option<Chunk> {
        let flushed = self.ring.flushed();
        if self.taken_len == 0 || self.has_more() || !flushed.is_in_slot_of(self.flushed) {
            return None;
        }
        let slot = Slot {
            value: u32::try_from(self.next_offset).ok()?.into(),
            len: (flushed.len() as u32).checked_sub(self.taken_len)?,
            count: flushed.count().checked_sub(self.taken_count)?,
            tag: DATA,
            keepable: self.keepable,
        };
        let at = Position { position: self.at.position + u64::from(self.taken_len), ..self.at };
        let chunk = self.check(at, slot, false).ok()?;
        (self.flushed, self.next_offset) = (flushed, chunk.range().end);
        (self.taken_len, self.taken_count) = (flushed.len() as u32, flushed.count());
        Some(chunk)
    }

    /// Looks ahead, past unread data, for the next event that no earlier call has returned.
    pub fn scan_event(&mut self) -> Result<Option<Chunk>, Corrupt> {
        if self.scanned.slot < self.at.slot {
            self.scanned = self.at;
        }
        while self.flushed.slots_after(self.scanned.slot) > 0 {
            let chunk = self.check(self.scanned, self.ring.load_slot(self.scanned.slot), true)?;
            self.scanned = Position { slot: chunk.slot + 1, position: chunk.position };
            if chunk.tag != DATA {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    /// The flushed bytes of data that are not read yet, once [`Reader::scan_event`] has returned `None`.
    pub fn unread_bytes(&self) -> u64 {
        let flushed = self.scanned.position + self.flushed.len() as u64;
        flushed.saturating_sub(self.at.position + u64::from(self.taken_len))
    }

    #[inline(always)]
    fn check(&self, at: Position, slot: Slot, last: bool) -> Result<Chunk, Corrupt> {
        let chunk = Chunk {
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
        if chunk.range().end > self.shared.memory.payload.len() {
            return Err(Corrupt("a slot points outside the pool"));
        }
        if chunk.tag == DATA
            && (chunk.len == 0 || (chunk.offset | chunk.len) as usize & (self.alignment() - 1) != 0)
        {
            return Err(Corrupt("a slot is empty or misaligned"));
        }
        Ok(chunk)
    }

    #[inline]
    fn assert_held(&self, chunk: &Chunk) {
        assert!(chunk.ring == self.ring.identity() && chunk.slot >= self.released, "the chunk was released");
    }

    /// The bytes of a chunk that is not released yet, where the writer put them.
    #[inline]
    pub fn bytes(&self, chunk: &Chunk) -> &[u8] {
        self.assert_held(chunk);
        // SAFETY: the bytes are committed, and the writer leaves them alone until their slot is
        // released, which takes `&mut self`. A writer in another process is trusted to do so.
        unsafe { self.shared.memory.payload.bytes(chunk.range()) }
    }

    /// Releases the slots before `chunk`'s.
    #[inline]
    pub fn release_before(&mut self, chunk: &Chunk) {
        self.assert_held(chunk);
        let data_bytes = if chunk.tag == DATA { u64::from(chunk.len) } else { 0 };
        self.release(Position { slot: chunk.slot, position: chunk.position - data_bytes });
    }

    /// Releases the slots before `chunk`'s, and its own if nothing more can come in it.
    pub fn release_through(&mut self, chunk: &Chunk) {
        self.assert_held(chunk);
        self.release(Position { slot: chunk.slot + u64::from(chunk.last), position: chunk.position });
    }

    /// Releases every slot that was read to its end.
    #[inline]
    pub fn release_read(&mut self) {
        self.release(self.at);
    }

    #[inline]
    fn release(&mut self, until: Position) {
        let slot = until.slot.min(self.at.slot);
        if slot > self.released {
            let pin = self.take_pin();
            if let Some(pin) = &pin {
                self.ring.mark_pinned(self.released, pin.number);
            }
            self.released = slot;
            self.ring.release(slot, until.position);
            self.shared.memory.doorbell.ring();
        }
    }

    /// Limits the writer's backlog on this subpartition. At 0 it opens no new slice.
    pub fn set_window(&self, bytes: Option<u64>) {
        self.ring.set_window(bytes);
        self.shared.memory.doorbell.ring();
    }

    /// Keeps `chunk`'s bytes past their release, if it is the oldest chunk held and its buffer
    /// fits this reader's allowance.
    pub fn pin(&self, chunk: &Chunk) -> Option<Pin> {
        self.assert_held(chunk);
        if !chunk.keepable || chunk.slot != self.released || self.origin.is_inherited() {
            return None;
        }
        let mut pin = self.pin.lock().unwrap_or_else(PoisonError::into_inner);
        if pin.is_none() {
            let shared = &self.shared;
            let buffers = chunk.size_bytes().div_ceil(shared.memory.buffer_bytes);
            // Acquire: the drop of a `Pinned`, whose bit in the ring is then clear.
            let pins = shared.pins.load(Acquire);
            let number = pins.trailing_ones() as u8 + 1;
            let is_allowed = shared.pinned_buffers.load(Relaxed) + buffers <= shared.memory.pin_buffers;
            // Two pins may exceed the allowance, so that a large record is kept in place beside the one before.
            if number > 64 || (pins.count_ones() >= 2 && !is_allowed) {
                return None;
            }
            shared.pins.fetch_or(1 << (number - 1), Relaxed);
            shared.pinned_buffers.fetch_add(buffers, Relaxed);
            self.ring.pin(number);
            *pin = Some(Arc::new(Pinned { shared: shared.clone(), number, buffers }));
        }
        Some(Pin { pinned: ProcessBound::new(pin.clone()?), range: chunk.range() })
    }

    fn take_pin(&mut self) -> Option<Arc<Pinned>> {
        self.pin.get_mut().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let pin = self.take_pin().map_or(0, |pin| u64::from(pin.number));
        self.ring.add_state(CANCELLED | DETACHED | pin << PARTING_PIN_SHIFT);
        self.shared.memory.doorbell.ring();
    }
}

/// One pinned buffer. Dropping it lets the writer reuse the buffer.
struct Pinned {
    shared: Arc<ReaderShared>,
    number: u8,
    buffers: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.shared.ring.unpin(self.number);
        self.shared.pinned_buffers.fetch_sub(self.buffers, Relaxed);
        // Release: the load in `Reader::pin`.
        self.shared.pins.fetch_and(!(1 << (self.number - 1)), Release);
        self.shared.memory.doorbell.ring();
    }
}

/// The bytes of a chunk, kept in place. It may outlive the reader and the writer.
pub struct Pin {
    /// A forked child must not unpin what its parent still reads.
    pinned: ProcessBound<Arc<Pinned>>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Pin {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are committed, and the writer does not reuse their block while this
        // pin's bit is set. A writer in another process is trusted to do likewise.
        unsafe { self.pinned.shared.memory.payload.bytes(self.range.clone()) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{FlushMode, PoolConfig, ReadySet, Signal, Target, Writer};

    #[test]
    fn the_short_way_gives_the_usual_chunk_and_leaves_a_faulty_cursor_to_be_reported() {
        let cursor = |len: u64, count: u64| Cursor(count * Cursor::ONE_RECORD + len);
        let faulty = [cursor(4, 2), cursor(16, 0), cursor(18, 2), cursor(1 << 25, 2)];
        for flushed in faulty.into_iter().chain([cursor(24, 3)]) {
            let [short, usual] = [true, false].map(|is_short| {
                let mut writer = Writer::create(PoolConfig::SMALL, FlushMode::EveryCommit).unwrap();
                let signal = Signal::new(&Arc::new(ReadySet::new(1).unwrap()), 0).unwrap();
                let mut reader = writer.shared().lend(0, signal).unwrap().read(());
                writer.claim(Target::Subpartition(0), 8).unwrap().commit();
                reader.refresh().unwrap();
                reader.next_chunk().unwrap().unwrap();
                reader.ring.store_flushed(flushed);
                let in_slot = is_short.then(|| reader.next_chunk_in_slot()).flatten();
                assert_eq!(in_slot.is_some(), is_short && !faulty.contains(&flushed));
                reader.refresh().unwrap();
                let chunk = in_slot.or_else(|| reader.next_chunk().ok().flatten());
                chunk
                    .map(|chunk| format!("{:?}", Chunk { ring: 0, value: chunk.remaining().into(), ..chunk }))
            });
            assert_eq!((&short, short.is_none()), (&usual, faulty.contains(&flushed)));
        }
    }
}
