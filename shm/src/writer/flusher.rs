//! The flushes that a writer makes on its own thread: when its caller asks, and at once for a caller
//! that has been asking after every record or two.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::SharedWriter;
use crate::ring::Cursor;

/// A caller that flushes after at most this many records is likely to do so again. So the writer flushes
/// that many of the next commits itself, and does not wake the timer for them.
const EAGER_COMMITS: u8 = 2;

#[derive(Clone, Copy, Default)]
struct Flushed {
    /// The cursor that the writer last copied to the ring.
    to_ring: Cursor,
    /// The cursor at the caller's last flush.
    by_caller: Cursor,
}

pub(super) struct Flusher {
    shared: Arc<SharedWriter>,
    /// By the index of each target.
    flushed: Box<[Flushed]>,
    /// The targets with commits since the caller's last flush.
    dirty: Vec<u32>,
    /// Called after each commit that readers can see at once.
    pub(super) after_commit: Option<Waker>,
}

impl Flusher {
    pub(super) fn new(shared: Arc<SharedWriter>) -> Self {
        let targets = shared.subpartitions() + 1;
        let flushed = vec![Flushed::default(); targets].into();
        Self { shared, flushed, dirty: Vec::with_capacity(targets), after_commit: None }
    }

    /// Sees to a commit at `index` that is the first since a flush, or that the timer may not know of.
    #[inline(never)]
    pub(super) fn on_commit(&mut self, index: usize) {
        let write_cursor = self.shared.cursors.at(index);
        if write_cursor.is_dirty.load(Relaxed) == 0 {
            write_cursor.is_dirty.store(1, Relaxed);
            self.dirty.push(index as u32);
        }
        if self.shared.timer.leaves_flush_to_writer(write_cursor, index) {
            self.flush_target(index);
            self.after_commit.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Makes every commit visible.
    #[inline]
    pub(super) fn flush(&mut self) {
        while let Some(index) = self.dirty.pop().map(|index| index as usize) {
            self.flush_target(index);
            let write_cursor = self.shared.cursors.at(index);
            // Relaxed: only this thread stores the cursor.
            let cursor = Cursor(write_cursor.cursor.load(Relaxed));
            let before = std::mem::replace(&mut self.flushed[index].by_caller, cursor);
            let earlier = if cursor.is_in_slot_of(before) { before.count() } else { 0 };
            let is_eager = cursor.count().wrapping_sub(earlier) <= EAGER_COMMITS.into();
            write_cursor.eager_commits.store(if is_eager { EAGER_COMMITS } else { 0 }, Relaxed);
            write_cursor.is_dirty.store(0, Relaxed);
        }
    }

    #[inline(always)]
    fn flush_target(&mut self, index: usize) {
        for subpartition in self.shared.cursors.recipients(index) {
            self.flush_to(subpartition, self.shared.cursors.committed(subpartition).unwrap_or_default());
        }
    }

    /// Copies `cursor` to the ring, unless the writer has done so already.
    #[inline(always)]
    pub(super) fn flush_to(&mut self, subpartition: usize, cursor: Cursor) {
        if std::mem::replace(&mut self.flushed[subpartition].to_ring, cursor) != cursor {
            let shared_ring = &self.shared.rings[subpartition];
            shared_ring.ring.store_flushed(cursor);
            shared_ring.notify();
        }
    }
}
