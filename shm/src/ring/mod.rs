//! The layout of one subpartition's ring in control memory, and the ordering of each of its words.
//!
//! ```text
//!           content           written by
//! flushed   cursor            writer, timer   how far the reader may read
//! wanted    1: a signal       both            what the reader wants at the next flush
//!           2: a wake-up
//!
//! word 0    sealed bytes      writer          for gauges only
//!      16   released slots    reader          a count that never wraps
//!      17   released bytes    reader          for gauges only
//!      18   state             reader          1 cancelled, 2 detached; bits 8 to 14: the pin
//!                                             on the first slot that it did not release
//!      19   window            reader          0: none, else the backlog limit in bytes, plus 1
//!      20   pins              reader          bit p: pin p + 1 is held
//!      32   slots, two words each
//!
//! Each subscriber has words 16 to 20 for itself, apart from the ring, and these after them:
//!
//!      21   entered slots     reader          a count; bit 63, by the writer: it is lapped
//!      22   peeked slot       reader          0: none, else an event ahead of it whose body it reads, plus 1
//!      23   start             on joining      a cursor
//!      24   yields            on joining      1: the writer does not wait for it
//!      32   wanted            both            as above
//!
//! cursor    | 63  slot  44 | 43  count  26 | 25  length  0 |
//! slot      | 63              aux  32 | 31        offset  0 |   or a 64-bit value, at length 0
//!           | 63 pin 57 | 56 keepable | 55 tag 52 | 51 count 32 | 31 length 0 |
//! ```
//!
//! The first two words lie apart from the rest, with those of the other rings (`memory.rs`).
//!
//! The slots before the cursor's are sealed. The cursor's own slot is open: it names a buffer,
//! and the cursor says how much of that is committed. `count` is a number of records. For data, `aux`
//! is the bytes of a spanning record that are still to come, and for an event the top of its value.
//! `keepable` says that the reader may pin the slot's buffer.

pub(crate) mod memory;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Chunk;
use crate::buffer::region::Words;
use crate::sync::{AtomicU64, fence};
use crate::word::Word;

// Each side's words have a pair of cache lines to themselves: processors fetch lines in pairs.
const SEALED_BYTES: usize = 0;
const READER: usize = 16;
const SLOTS: usize = 32;
const _: () = assert!(READER * 8 == 128 && SLOTS * 8 == 256);

// These count from the reader's first word.
const RELEASED: usize = 0;
const RELEASED_BYTES: usize = 1;
const STATE: usize = 2;
const WINDOW: usize = 3;
const PINS: usize = 4;
const ENTERED: usize = 5;
const PEEKED: usize = 6;
const START: usize = 7;
const YIELDS: usize = 8;
const SUBSCRIBER_WANTED: usize = 16;
const SUBSCRIBER_WORDS: usize = 32;

const LAPPED: u64 = 1 << 63;

/// The reader wants its entry signalled at the next flush.
pub(crate) const SIGNAL: u64 = 1;
/// The reader polls the ring, and only wants the next flush to end its sleep.
pub(crate) const WAKE_UP: u64 = 2;

/// The reader has cancelled, but may still be reading the slots that it has not released.
pub(crate) const CANCELLED: u64 = 1;
/// The reader is gone. Only the buffers that it has pinned are still in use.
pub(crate) const DETACHED: u64 = 2;

/// Where in the state a leaving reader puts the pin on its first unreleased slot. That slot may still be
/// open, so the pin cannot go into the slot itself.
pub(crate) const PARTING_PIN_SHIFT: u32 = 8;

/// A position in a subpartition. Committing adds to it, so bytes and records are counted by one store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor(pub(crate) u64);

impl Cursor {
    pub(crate) const MAX_LEN: usize = (1 << 26) - 1;
    pub(crate) const MAX_COUNT: usize = (1 << 18) - 1;
    pub(crate) const ONE_RECORD: u64 = 1 << 26;
    const SLOT_SHIFT: u32 = 44;

    /// The value of a ring's flushed word.
    #[inline(always)]
    pub(crate) fn load(flushed: &Word) -> Self {
        // Acquire: `Ring::store_flushed` and `Ring::replace_flushed`.
        Self(flushed.load(Acquire))
    }

    pub(crate) fn at_slot(slot: u64) -> Self {
        Self(slot << Self::SLOT_SHIFT)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.0 as usize & Self::MAX_LEN
    }

    #[inline]
    pub(crate) fn count(self) -> u32 {
        (self.0 >> 26) as u32 & Self::MAX_COUNT as u32
    }

    #[inline]
    pub(crate) fn is_in_slot_of(self, other: Self) -> bool {
        (self.0 ^ other.0) >> Self::SLOT_SHIFT == 0
    }

    /// This count and length, of a cursor in slot 0, in the slot of `other`.
    #[inline]
    pub(crate) fn in_slot_of(self, other: Self) -> Self {
        Self(other.0 >> Self::SLOT_SHIFT << Self::SLOT_SHIFT | self.0)
    }

    /// Its slot, with a count and a length that no slice has.
    #[inline]
    pub(crate) fn following(self) -> Self {
        Self(self.0 | ((1 << Self::SLOT_SHIFT) - 1))
    }

    /// How many slots this cursor is ahead of `slot`.
    #[inline]
    pub(crate) fn slots_after(self, slot: u64) -> u64 {
        (self.0 >> Self::SLOT_SHIFT).wrapping_sub(slot) & (u64::MAX >> Self::SLOT_SHIFT)
    }
}

/// A slot's two words, decoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) value: u64,
    pub(crate) len: u32,
    pub(crate) count: u32,
    pub(crate) tag: u8,
    pub(crate) keepable: bool,
}

impl Slot {
    /// What it says as an event. With a body, the lower half of its value is only that body's offset.
    pub(crate) fn event(self) -> Chunk {
        let value = if self.len > 0 { self.value >> 32 << 32 } else { self.value };
        Chunk { tag: self.tag, len: self.len as usize, records: 0, value }
    }
}

const PIN_SHIFT: u32 = 57;

#[derive(Clone)]
pub(crate) struct Ring {
    pub(crate) flushed: Word,
    wanted: Word,
    words: Words,
    /// The reader's words.
    reader: Words,
    slots: u64,
}

impl Ring {
    pub(crate) const fn word_count(slots: usize) -> usize {
        SLOTS + 2 * slots
    }

    pub(crate) fn new(flushed: Word, wanted: Word, words: Words) -> Self {
        let slots = (words.len() - SLOTS) as u64 / 2;
        assert!(slots.is_power_of_two());
        Self { flushed, wanted, reader: words.part(READER, SLOTS - READER), words, slots }
    }

    /// The same ring, for the subscriber that has these words.
    fn of_subscriber(self, wanted: Word, reader: Words) -> Self {
        Self { wanted, reader, ..self }
    }

    #[inline]
    pub(crate) fn slots(&self) -> u64 {
        self.slots
    }

    /// A number that no other live ring of this process has: its address.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        self.reader.as_ptr().addr()
    }

    #[inline]
    fn slot_words(&self, slot: u64) -> &[AtomicU64] {
        &self.words[SLOTS + 2 * (slot & (self.slots - 1)) as usize..][..2]
    }

    #[inline]
    pub(crate) fn prefetch_slot(&self, slot: u64) {
        crate::prefetch(self.slot_words(slot).as_ptr().cast());
    }

    // The writer's side.

    /// Relaxed: the cursor publishes it.
    pub(crate) fn store_slot(&self, at: u64, slot: Slot) {
        let words = self.slot_words(at);
        let fields = u64::from(slot.count) << 32 | u64::from(slot.tag) << 52 | u64::from(slot.keepable) << 56;
        words[0].store(slot.value, Relaxed);
        words[1].store(fields | u64::from(slot.len), Relaxed);
    }

    pub(crate) fn store_sealed_bytes(&self, bytes: u64) {
        self.words[SEALED_BYTES].store(bytes, Relaxed);
    }

    #[inline]
    pub(crate) fn store_flushed(&self, cursor: Cursor) {
        // Release: `Cursor::load`.
        self.flushed.store(cursor.0, Release);
    }

    /// The timer's flush. False if the writer has flushed since `old` was read.
    pub(crate) fn replace_flushed(&self, old: Cursor, new: Cursor) -> bool {
        // Release: `Cursor::load`.
        self.flushed.compare_exchange(old.0, new.0, Release, Relaxed).is_ok()
    }

    /// After a flush: what the reader wants. A request is answered only once.
    #[inline(always)]
    pub(crate) fn take_wanted(&self) -> u64 {
        // Partners: the fences in `want` and `Doorbell::prepare`.
        fence(SeqCst);
        self.take_wanted_after_fence()
    }

    #[inline(always)]
    pub(crate) fn take_wanted_after_fence(&self) -> u64 {
        // Acquire, both: the `fetch_or` in `want`.
        if self.wanted.load(Acquire) == 0 { 0 } else { self.wanted.swap(0, Acquire) }
    }

    pub(crate) fn released(&self) -> u64 {
        // Acquire: `release`.
        self.reader[RELEASED].load(Acquire)
    }

    /// The pin that the reader put on a released slot, from 1, or 0.
    pub(crate) fn pin_of(&self, slot: u64) -> u8 {
        (self.slot_words(slot)[1].load(Relaxed) >> PIN_SHIFT) as u8
    }

    pub(crate) fn pins(&self) -> u64 {
        // Acquire: `unpin`.
        self.reader[PINS].load(Acquire)
    }

    pub(crate) fn state(&self) -> u64 {
        // Acquire: `add_state`.
        self.reader[STATE].load(Acquire)
    }

    pub(crate) fn window(&self) -> Option<u64> {
        self.reader[WINDOW].load(Relaxed).checked_sub(1)
    }

    /// Makes a subscriber's words those of one that stands at `start`, in `slot`, which has `position` bytes of
    /// data before it. Relaxed: handing the subscription to its reader and to the writer publishes them.
    pub(crate) fn reset_subscriber(&self, slot: u64, position: u64, start: Cursor, yields: bool) {
        let values = [
            (RELEASED, slot),
            (RELEASED_BYTES, position),
            (ENTERED, slot),
            (START, start.0),
            (YIELDS, yields.into()),
        ];
        let zeros = [STATE, WINDOW, PEEKED, SUBSCRIBER_WANTED].map(|word| (word, 0));
        values.into_iter().chain(zeros).for_each(|(word, value)| self.reader[word].store(value, Relaxed));
    }

    /// Lets a subscriber enter no more slots. Returns how many it has entered, and the one that it peeks at.
    pub(crate) fn lap(&self) -> (u64, Option<u64>) {
        // Acquire, both: `enter` and `peek`. So the reader's loads of the slots come before their reuse.
        let entered = self.reader[ENTERED].fetch_or(LAPPED, Acquire);
        (entered, self.reader[PEEKED].load(Acquire).checked_sub(1))
    }

    // The reader's side.

    /// The arguments of `reset_subscriber`.
    pub(crate) fn subscriber_start(&self) -> (u64, u64, Cursor, bool) {
        let [slot, position, start, yields] =
            [RELEASED, RELEASED_BYTES, START, YIELDS].map(|word| self.reader[word].load(Relaxed));
        (slot, position, Cursor(start), yields != 0)
    }

    /// A subscriber has loaded the slots before `count`, and wants their bytes. False if it is lapped, and
    /// then what it has loaded means nothing.
    pub(crate) fn enter(&self, count: u64) -> bool {
        // Release: `lap`.
        self.reader[ENTERED].fetch_max(count, Release) & LAPPED == 0
    }

    /// The same for one slot further on, in place of the one that it peeked at before.
    pub(crate) fn peek(&self, slot: u64) -> bool {
        // Release: `lap`.
        self.reader[PEEKED].store(slot.wrapping_add(1), Release);
        self.enter(0)
    }

    /// Relaxed: a reader that has seen a later flush, or the signal that follows `lap`, sees this too.
    pub(crate) fn is_lapped(&self) -> bool {
        self.reader[ENTERED].load(Relaxed) & LAPPED != 0
    }

    /// For a subscriber: whether the ring's own reader has left.
    pub(crate) fn is_deserted(&self) -> bool {
        // Acquire: `add_state`. So the subscriber then sees every flush that this reader has seen.
        self.words[READER + STATE].load(Acquire) != 0
    }

    #[inline]
    pub(crate) fn flushed(&self) -> Cursor {
        Cursor::load(&self.flushed)
    }

    #[inline]
    pub(crate) fn load_slot(&self, at: u64) -> Slot {
        let words = self.slot_words(at);
        let fields = words[1].load(Relaxed);
        Slot {
            value: words[0].load(Relaxed),
            len: fields as u32,
            count: (fields >> 32) as u32 & 0xf_ffff,
            tag: (fields >> 52) as u8 & 0xf,
            keepable: fields >> 56 & 1 == 1,
        }
    }

    /// Asks for a [`SIGNAL`] or a [`WAKE_UP`]. Look at the cursor again afterwards.
    pub(crate) fn want(&self, wanted: u64) {
        // Release: `take_wanted`, whose caller then finds the signal, and the doorbell prepared. It is written
        // even if it is set, so that it cannot be ordered before a `take_wanted` that missed it.
        self.wanted.fetch_or(wanted, Release);
        // Partner: the fence in `take_wanted`.
        fence(SeqCst);
    }

    pub(crate) fn release(&self, slots: u64, bytes: u64) {
        self.reader[RELEASED_BYTES].store(bytes, Relaxed);
        // Release: `released`.
        self.reader[RELEASED].store(slots, Release);
    }

    /// Relaxed: the `release` of the slot, or `add_state`, publishes it.
    pub(crate) fn pin(&self, pin: u8) {
        self.reader[PINS].fetch_or(1 << (pin - 1), Relaxed);
    }

    /// Marks a sealed slot. Relaxed: as `pin`.
    pub(crate) fn mark_pinned(&self, slot: u64, pin: u8) {
        self.slot_words(slot)[1].fetch_or(u64::from(pin) << PIN_SHIFT, Relaxed);
    }

    pub(crate) fn unpin(&self, pin: u8) {
        // Release: `pins`.
        self.reader[PINS].fetch_and(!(1 << (pin - 1)), Release);
    }

    pub(crate) fn add_state(&self, state: u64) {
        // Release: `state`.
        self.reader[STATE].fetch_or(state, Release);
    }

    pub(crate) fn set_window(&self, bytes: Option<u64>) {
        self.reader[WINDOW].store(bytes.map_or(0, |bytes| bytes.saturating_add(1)), Relaxed);
    }
}

/// Reads a subpartition's queue depth from any thread.
#[derive(Clone)]
pub struct Gauge {
    ring: Ring,
    /// Keeps a subscriber's words from going to another.
    _guard: Option<Arc<dyn Send + Sync>>,
}

impl Gauge {
    pub(crate) fn new(ring: &Ring, guard: Option<Arc<dyn Send + Sync>>) -> Self {
        Self { ring: ring.clone(), _guard: guard }
    }

    /// The bytes in sealed buffers that the reader has not released.
    pub fn queued_bytes(&self) -> u64 {
        let Ring { words, reader, .. } = &self.ring;
        words[SEALED_BYTES].load(Relaxed).saturating_sub(reader[RELEASED_BYTES].load(Relaxed))
    }

    /// Whether the reader is a subscriber that the writer has lapped.
    pub fn is_lapped(&self) -> bool {
        self.ring.is_lapped()
    }
}
