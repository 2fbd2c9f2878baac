//! The flushes that a writer makes on its own thread: when its caller asks, and at once for a caller
//! that has been asking after every record or two.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::SharedWriter;
use super::cursors::DIRTY;
use super::subscribers::Roster;
use crate::ring::Cursor;

/// A caller that flushes after at most this many records is likely to do so again. So the writer flushes
/// that many of the next commits itself, and does not wake the timer for them.
const EAGER_COMMITS: u8 = 2;

/// What the flusher knows of one target. A *batch* is its commits between two flushes of the caller.
#[derive(Clone, Copy, Default)]
struct Flushed {
    /// The cursor that the writer last copied to the ring.
    to_ring: Cursor,
    /// The caller's flushes before the present batch. It wraps.
    batch: u32,
    /// The commits of that batch that the writer has flushed at once.
    commits: u8,
    /// The most that it flushes at once in a batch.
    eager_commits: u8,
}

pub(super) struct Flusher {
    shared: Arc<SharedWriter>,
    /// By the index of each target.
    flushed: Box<[Flushed]>,
    /// The targets with commits that wait for a flush, each with its cursor after the first of them.
    dirty: Vec<(u32, Cursor)>,
    /// The caller's flushes. It wraps.
    batch: u32,
    /// For each subpartition, if they may have subscribers.
    rosters: Box<[Roster]>,
}

impl Flusher {
    pub(super) fn new(shared: Arc<SharedWriter>) -> Self {
        let targets = shared.subpartitions() + 1;
        let flushed = vec![Flushed::default(); targets].into();
        let rosters = vec![Roster::default(); shared.logs.len()].into();
        Self { shared, flushed, rosters, dirty: Vec::with_capacity(targets), batch: 0 }
    }

    /// Sees to a commit of `cursor` at `index` that is not in the list, or that the timer may not know of.
    #[inline(never)]
    pub(super) fn on_commit(&mut self, index: usize, cursor: Cursor) {
        let flushed = &mut self.flushed[index];
        if std::mem::replace(&mut flushed.batch, self.batch) != self.batch {
            flushed.commits = 0;
        }
        if flushed.commits >= flushed.eager_commits {
            return self.defer(index, cursor);
        }
        flushed.commits += 1;
        self.flush_commit(index, cursor);
    }

    #[inline(always)]
    fn flush_commit(&mut self, index: usize, cursor: Cursor) {
        if index < self.shared.rings.len() {
            self.flushed[index].to_ring = cursor;
            self.flush_ring(index, cursor);
        } else {
            self.flush_target(index);
        }
    }

    /// Leaves the commit to the caller's next flush or to the timer, unless every commit is to be flushed.
    #[cold]
    fn defer(&mut self, index: usize, cursor: Cursor) {
        let write_cursor = self.shared.cursors.at(index);
        if !self.shared.timer.arm(write_cursor, index) {
            return self.flush_commit(index, cursor);
        }
        if write_cursor.flags.load(Relaxed) & DIRTY == 0 {
            write_cursor.toggle_dirty(self.shared.timer.is_on());
            write_cursor.is_eager.store(false, Relaxed);
            self.dirty.push((index as u32, cursor));
        }
    }

    /// Makes every commit visible.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        self.batch = self.batch.wrapping_add(1);
        if !self.dirty.is_empty() {
            self.flush_dirty();
        }
    }

    fn flush_dirty(&mut self) {
        while let Some((index, first)) = self.dirty.pop() {
            self.flush_target(index as usize);
            let (write_cursor, flushed) =
                (self.shared.cursors.at(index as usize), &mut self.flushed[index as usize]);
            // Relaxed: only this thread stores the cursor.
            let last = Cursor(write_cursor.cursor.load(Relaxed));
            let later = last.count().wrapping_sub(if last.is_in_slot_of(first) { first.count() } else { 0 });
            let is_short = later.saturating_add(flushed.commits.into()) < EAGER_COMMITS.into();
            let is_eager = is_short && self.shared.timer.is_on();
            flushed.eager_commits = if is_eager { EAGER_COMMITS } else { 0 };
            write_cursor.is_eager.store(is_eager, Relaxed);
            write_cursor.toggle_dirty(self.shared.timer.is_on());
        }
    }

    #[inline(never)]
    fn flush_target(&mut self, index: usize) {
        for subpartition in self.shared.cursors.recipients(index) {
            self.flush_to(subpartition, self.shared.cursors.committed(subpartition).unwrap_or_default());
        }
    }

    /// Copies `cursor` to the ring, unless the writer has done so already.
    #[inline(always)]
    pub(super) fn flush_to(&mut self, subpartition: usize, cursor: Cursor) {
        if std::mem::replace(&mut self.flushed[subpartition].to_ring, cursor) != cursor {
            self.flush_ring(subpartition, cursor);
        }
    }

    #[inline(always)]
    fn flush_ring(&mut self, subpartition: usize, cursor: Cursor) {
        let shared_ring = &self.shared.rings[subpartition];
        shared_ring.ring.store_flushed(cursor);
        shared_ring.notify();
        if let Some(roster) = self.rosters.get_mut(subpartition) {
            roster.notify(&self.shared.logs[subpartition]);
        }
    }
}
