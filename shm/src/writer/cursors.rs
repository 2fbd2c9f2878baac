//! What a writer has committed. A commit is a release store to one of these cursors, which lie in the
//! writer's own memory. A *flush* copies a cursor into its ring, so a reader that polls the ring never takes
//! a cache line from a busy writer.
//!
//! Broadcasts have one cursor for all. While a subpartition's open slice is a broadcast, its own cursor names
//! only the slot, and *follows* that one for the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Target;
use crate::ring::Cursor;
use crate::sync::{AtomicU8, AtomicU64};

/// The timer knows of the cursor: see `timer.rs`.
pub(super) const ARMED: u8 = 1;
/// It is in the flusher's list. Only the writer changes this flag, so Relaxed will do for it.
pub(super) const DIRTY: u8 = 2;
/// The host has no `membarrier`. Each commit then takes the slow path, and runs a fence there.
pub(super) const FENCED: u8 = 4;

/// The state of one target that a commit reads and writes, packed into half a cache line.
#[repr(C, align(32))]
pub(crate) struct WriteCursor {
    pub(crate) cursor: AtomicU64,
    /// The start of the open slice. Only the writer uses it.
    pub(crate) base: AtomicPtr<u8>,
    /// The open slice's capacity, or 0. Only the writer uses it.
    pub(crate) limit: AtomicUsize,
    /// Who knows of it. The flags share one byte, so that a commit checks them with one instruction.
    pub(crate) flags: AtomicU8,
    /// The writer flushes its commits itself. Relaxed: to the timer it is a hint, as disarming is safe at any
    /// time.
    pub(crate) is_eager: std::sync::atomic::AtomicBool,
}

impl WriteCursor {
    pub(super) fn new(flags: u8) -> Self {
        Self {
            cursor: AtomicU64::new(0),
            base: Default::default(),
            limit: Default::default(),
            flags: AtomicU8::new(flags),
            is_eager: false.into(),
        }
    }

    /// Sets or clears [`DIRTY`]. Without a timer nobody else changes the flags, and a plain store will do.
    pub(super) fn toggle_dirty(&self, has_timer: bool) {
        if has_timer {
            self.flags.fetch_xor(DIRTY, Relaxed);
        } else {
            self.flags.store(self.flags.load(Relaxed) ^ DIRTY, Relaxed);
        }
    }
}

#[derive(Clone)]
pub(crate) struct Cursors {
    pub(crate) subpartitions: Arc<[WriteCursor]>,
    pub(crate) broadcast: Arc<WriteCursor>,
}

impl Cursors {
    pub(super) fn new(subpartitions: usize, flags: u8) -> Self {
        let new = || WriteCursor::new(flags);
        Self { subpartitions: (0..subpartitions).map(|_| new()).collect(), broadcast: new().into() }
    }

    /// A target's *index* is its subpartition, or for broadcasts the number of subpartitions.
    #[inline(always)]
    pub(super) fn index(&self, target: Target) -> usize {
        if let Target::Subpartition(subpartition) = target { subpartition } else { self.subpartitions.len() }
    }

    #[inline(always)]
    pub(super) fn at(&self, index: usize) -> &WriteCursor {
        self.subpartitions.get(index).unwrap_or(&self.broadcast)
    }

    /// The subpartitions that the commits at `index` go to.
    #[inline]
    pub(super) fn recipients(&self, index: usize) -> std::ops::Range<usize> {
        if index < self.subpartitions.len() { index..index + 1 } else { 0..index }
    }

    /// Lets claims take the `len` bytes at `base`. A slice of no bytes takes none.
    pub(super) fn open(&self, target: Target, base: *mut u8, len: usize) {
        let write_cursor = self.at(self.index(target));
        write_cursor.base.store(base, Relaxed);
        write_cursor.limit.store(len, Relaxed);
    }

    /// Starts a broadcast slice in the next slot of each of `recipients`. No other is open.
    pub(super) fn start_broadcast(&self, recipients: &[usize]) {
        // Release, both: the loads in `committed`.
        self.broadcast.cursor.store(0, Release);
        for write_cursor in recipients.iter().map(|&subpartition| &self.subpartitions[subpartition]) {
            write_cursor.cursor.store(Cursor(write_cursor.cursor.load(Relaxed)).following().0, Release);
        }
    }

    /// Leaves `subpartition` with no open slice, at `slot`.
    pub(super) fn move_to(&self, subpartition: usize, slot: u64) -> Cursor {
        let cursor = Cursor::at_slot(slot);
        // Release: the loads in `committed`.
        self.subpartitions[subpartition].cursor.store(cursor.0, Release);
        cursor
    }

    /// Leaves no room in any slice.
    pub(super) fn close_all(&self) {
        self.subpartitions.iter().chain([&*self.broadcast]).for_each(|it| it.limit.store(0, Relaxed));
    }

    /// How far `subpartition` is committed. `None` if the writer has sealed a broadcast slice meanwhile, which
    /// flushes it. So only another thread can get that.
    #[inline]
    pub(super) fn committed(&self, subpartition: usize) -> Option<Cursor> {
        // Acquire, all three: the writer's commit, `start_broadcast` and `move_to`.
        let own = || Cursor(self.subpartitions[subpartition].cursor.load(Acquire));
        let cursor = own();
        if cursor != cursor.following() {
            return Some(cursor);
        }
        let broadcast = Cursor(self.broadcast.cursor.load(Acquire));
        // The broadcasts' cursor starts again only after this one has moved on.
        (own() == cursor).then(|| broadcast.in_slot_of(cursor))
    }
}
