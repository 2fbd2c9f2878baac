//! The writer's hot path: taking bytes of an open slice, and committing them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::allocator::BlockHold;
use super::cursors::{ARMED, DIRTY, WriteCursor};
use super::{Target, Writer};
use crate::buffer::pool::Block;
use crate::cpu::{light_fence, prefetch_for_write};
use crate::ring::Cursor;

/// Keeps the count of a slice's records inside its field of the cursor.
const MIN_RECORD_BYTES: usize = 4;

/// Where a claim goes: its first byte, the cursor that its commit advances, and that cursor's value now.
type Place = (*mut u8, *const WriteCursor, u64);

/// Bytes of the pool that no reader can see yet. Dropping the claim gives them back.
pub struct Claim<'w> {
    writer: &'w mut Writer,
    /// The first uncommitted byte of an open slice. The claim is the `len` bytes from here.
    start: *mut u8,
    len: usize,
    /// The part of the claim that [`Claim::bytes`] returns.
    shown: *mut [u8],
    /// The one cursor that the commit advances.
    write_cursor: *const WriteCursor,
    /// That cursor's value, with the claim's bytes but without its records.
    cursor: u64,
    target: Target,
}

// SAFETY: the pointers are into memory that the writer keeps alive, and that moves between
// threads with it.
unsafe impl Send for Claim<'_> {}

/// The bytes of a claim that will never be committed. The writer leaves them alone while this lives.
pub struct DetachedClaim {
    bytes: *mut [u8],
    _hold: BlockHold,
}

// SAFETY: it has the only access to its bytes, which the hold keeps mapped, and lends them only to read.
unsafe impl Send for DetachedClaim {}
// SAFETY: as above.
unsafe impl Sync for DetachedClaim {}

impl DetachedClaim {
    /// What the claim showed, at the same address.
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the hold keeps the block mapped and out of the writer's use, and no slot covers the range.
        unsafe { &*self.bytes }
    }
}

impl WriteCursor {
    /// The open slice's start, its cursor and its capacity. These are plain reads, because the compiler
    /// does not merge repeated atomic ones.
    #[inline(always)]
    fn open_slice(&self, _sole_writer: &Writer) -> (*mut u8, u64, usize) {
        #[cfg(loom)]
        return (self.base.load(Relaxed), self.cursor.load(Relaxed), self.limit.load(Relaxed));
        #[cfg(not(loom))]
        // SAFETY: only the writer stores these, through `&mut`, and it is borrowed here. The timer
        // only loads the cursor, and two reads do not race.
        unsafe {
            (*self.base.as_ptr(), *self.cursor.as_ptr(), *self.limit.as_ptr())
        }
    }

    /// Commits up to `cursor`. False unless both the flusher and the timer know of the cursor.
    #[inline(always)]
    fn commit(&self, cursor: u64) -> bool {
        // Release: the timer's load in `Cursors::committed`.
        self.cursor.store(cursor, Release);
        // Partner: the heavy fence in `Timer::pass`.
        light_fence();
        self.flags.load(Relaxed) == ARMED | DIRTY
    }
}

impl Writer {
    /// The place of `len` bytes in the target's open slice, if they fit.
    #[inline(always)]
    fn place(&self, target: Target, len: usize) -> Option<Place> {
        let write_cursor = match target {
            Target::Subpartition(subpartition) => self.slices.cursors.subpartitions.get(subpartition)?,
            Target::All => &self.slices.cursors.broadcast,
        };
        let (base, cursor, limit) = write_cursor.open_slice(self);
        let used = Cursor(cursor).len();
        (len >= MIN_RECORD_BYTES && len <= u32::MAX as usize && used + len <= limit)
            .then(|| (base.wrapping_add(used), &raw const *write_cursor, cursor))
    }

    /// Whether [`Writer::claim_open`] would succeed.
    #[inline(always)]
    pub fn fits(&self, target: Target, len: usize) -> bool {
        self.place(target, len).is_some()
    }

    /// Claims `len` bytes of the target's open slice, if they fit. No fence, lock or syscall.
    #[inline(always)]
    pub fn claim_open(&mut self, target: Target, len: usize) -> Option<Claim<'_>> {
        let place = self.place(target, len)?;
        // The processor's own prefetching leaves a line shared with the reader, and the store would then wait.
        prefetch_for_write(place.0, self.prefetch_bytes);
        Some(self.claim_at(place, target, len))
    }

    /// Claims the bytes that [`Writer::prepare`] has just made room for.
    #[inline(always)]
    pub fn claim_prepared(&mut self, target: Target, len: usize) -> Claim<'_> {
        let prepared = self.slices.prepared.take();
        match prepared.filter(|(prepared, slice)| *prepared == target && len <= slice.len()) {
            Some((_, slice)) => self.claim_single(target, self.address(slice.start), len),
            None => self.claim_open(target, len).expect("the room was prepared"),
        }
    }

    /// Claims `len` bytes at `start`, in a slice or an event's block that serves this claim alone.
    #[inline]
    pub(super) fn claim_single(&mut self, target: Target, start: *mut u8, len: usize) -> Claim<'_> {
        self.claim_at((start, &raw const *self.single_use_cursor, 0), target, len)
    }

    #[inline(always)]
    fn claim_at(&mut self, (start, write_cursor, cursor): Place, target: Target, len: usize) -> Claim<'_> {
        let (shown, cursor) = (slice_from_raw_parts_mut(start, len), cursor + len as u64);
        Claim { writer: self, start, len, shown, write_cursor, cursor, target }
    }
}

impl Claim<'_> {
    /// The claimed bytes. They hold whatever was there before.
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in the open slice of a block that the writer holds, and past the
        // committed cursor, so no reader looks at it. The claim borrows the only writer.
        unsafe { &mut *self.shown }
    }

    /// The claimed bytes, to read.
    #[inline(always)]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: as in `bytes`.
        unsafe { &*self.shown }
    }

    /// Makes [`Claim::bytes`] return only `range` of the claim. A commit still covers all of it.
    #[inline(always)]
    pub fn show(&mut self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.len);
        self.shown = slice_from_raw_parts_mut(self.start.wrapping_add(range.start), range.end - range.start);
    }

    /// Cuts the claim to its first `len` bytes, which must be at least 4.
    #[inline(always)]
    pub fn shorten(&mut self, len: usize) {
        assert!(len >= MIN_RECORD_BYTES);
        self.show(0..len);
        self.cursor -= (self.len - len) as u64;
        self.len = len;
    }

    /// Whether [`Claim::detach`] would succeed.
    pub fn can_detach(&self) -> bool {
        self.detachable_block().is_some()
    }

    fn detachable_block(&self) -> Option<(usize, Block)> {
        let Target::Subpartition(subpartition) = self.target else { return None };
        let (block, _) = self.writer.slices.fillings[subpartition].open?;
        self.writer.allocator.can_detach(block).then_some((subpartition, block))
    }

    /// Aborts the claim, and keeps its bytes out of use if [`Claim::can_detach`].
    pub fn detach(self) -> Option<DetachedClaim> {
        let (subpartition, block) = self.detachable_block()?;
        let Writer { slices, allocator, .. } = self.writer;
        let hold = allocator.detach(block);
        slices.close(allocator, subpartition);
        Some(DetachedClaim { bytes: self.shown, _hold: hold })
    }

    /// Commits the claim as one record.
    #[inline(always)]
    pub fn commit(self) {
        self.commit_by(Cursor::ONE_RECORD);
    }

    /// Commits the claim as `count` whole records, of at least 4 bytes each.
    #[inline]
    pub fn commit_records(self, count: u32) {
        assert!(count as usize <= (self.len / MIN_RECORD_BYTES).min(Cursor::MAX_COUNT));
        self.commit_by(Cursor::ONE_RECORD * u64::from(count));
    }

    #[inline(always)]
    fn commit_by(self, records: u64) {
        let cursor = self.cursor + records;
        // SAFETY: it is one of the cursors that the borrowed writer keeps alive.
        if !unsafe { &*self.write_cursor }.commit(cursor) {
            std::hint::cold_path();
            if self.is_single_use() {
                return self.writer.seal_with(cursor, 0);
            }
            let index = self.writer.slices.cursors.index(self.target);
            self.writer.slices.flusher.on_commit(index, Cursor(cursor));
        }
    }

    #[inline(always)]
    fn is_single_use(&self) -> bool {
        std::ptr::eq(self.write_cursor, &*self.writer.single_use_cursor)
    }

    /// Commits a claim from [`Writer::claim_part`], whole, as part of a record with
    /// `remaining` bytes still to come.
    pub fn commit_part(self, remaining: u32) {
        assert!(self.is_single_use());
        let records = if remaining == 0 { Cursor::ONE_RECORD } else { 0 };
        self.writer.seal_with(records + self.len as u64, remaining);
    }
}
