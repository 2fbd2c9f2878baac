//! Flushes for a writer that has gone silent.
//!
//! After each commit the writer checks that its cursor is *armed*, that is, known to the timer. To disarm a
//! cursor the timer clears the flag, runs the heavy fence and looks at the cursor again: either it sees the
//! commit, or the writer sees the cleared flag.
//!
//! A writer whose caller flushes every record or two needs no timer. The timer disarms its cursor, and from
//! then on the writer flushes each commit itself instead of arming it again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::task::Waker;

use super::cursors::{ARMED, Cursors, FENCED, WriteCursor};
use crate::cpu::{has_membarrier, heavy_fence};
use crate::sync::{AtomicBool, Mutex, Queue, fence};

/// Passes in which a cursor saw no commit before the timer disarms it.
const IDLE_PASSES: u8 = if cfg!(loom) { 1 } else { 2 };

/// When commits become visible without a call to flush.
#[derive(Clone)]
pub enum FlushMode {
    /// At the next [`SharedWriter::flush_armed`](crate::SharedWriter::flush_armed). The waker is told when
    /// there is something to flush.
    Timer(Waker),
    /// At once.
    EveryCommit,
    /// When their buffer is full.
    Manual,
}

struct ArmedCursor {
    index: u32,
    idle_passes: u8,
    /// Its value at the last pass.
    seen: u64,
}

pub(super) struct Timer {
    mode: FlushMode,
    newly_armed: Queue<u32>,
    /// Some cursor is armed, so the timer must keep visiting this writer.
    scheduled: AtomicBool,
    watched: Mutex<Vec<ArmedCursor>>,
}

impl Timer {
    pub(super) fn new(mode: FlushMode, subpartitions: usize) -> Self {
        let (newly_armed, scheduled) = (Queue::new(subpartitions + 1), AtomicBool::new(false));
        Self { mode, newly_armed, scheduled, watched: Mutex::new(Vec::new()) }
    }

    /// Whether there is a timer to spare by flushing early.
    pub(super) fn is_on(&self) -> bool {
        matches!(self.mode, FlushMode::Timer(_))
    }

    /// Sees to the last commit at `index`. False if the writer must flush it itself.
    pub(super) fn arm(&self, write_cursor: &WriteCursor, index: usize) -> bool {
        let FlushMode::Timer(waker) = &self.mode else { return matches!(self.mode, FlushMode::Manual) };
        let mut armed = ARMED;
        if !has_membarrier() {
            armed |= FENCED;
            // Partner: the heavy fence in `pass`, which has no `membarrier` behind it.
            fence(SeqCst);
        }
        // Acquire: the update that disarmed it. The queue publishes the flag to the timer.
        let flags = &write_cursor.flags;
        if flags.load(Relaxed) & ARMED == 0 && flags.fetch_or(armed, Acquire) & ARMED == 0 {
            let pushed = self.newly_armed.push(index as u32).is_ok();
            assert!(pushed, "a cursor is armed only once");
            // AcqRel: the swaps in `pass`.
            if !self.scheduled.swap(true, AcqRel) {
                waker.wake_by_ref();
            }
        }
        true
    }

    /// Relaxed: the waker orders a change to true.
    pub(super) fn is_scheduled(&self) -> bool {
        self.scheduled.load(Relaxed)
    }

    /// Calls `flush` for the subpartitions of every armed cursor, and disarms those that have gone quiet.
    pub(super) fn pass(&self, cursors: &Cursors, flush: impl Fn(usize)) {
        let mut watched = self.watched.lock().unwrap_or_else(|poison| poison.into_inner());
        let flush = |watch: &ArmedCursor| cursors.recipients(watch.index as usize).for_each(&flush);
        self.adopt_armed(&mut watched);
        let mut disarming = false;
        for watch in watched.iter_mut() {
            flush(watch);
            let write_cursor = cursors.at(watch.index as usize);
            let before = std::mem::replace(&mut watch.seen, write_cursor.cursor.load(Relaxed));
            let is_idle = before == watch.seen || write_cursor.is_eager.load(Relaxed);
            watch.idle_passes = if is_idle { watch.idle_passes.saturating_add(1) } else { 0 };
            if watch.idle_passes >= IDLE_PASSES {
                // Release: the update in `arm`, whose push must find this cursor out of the queue.
                write_cursor.flags.fetch_and(!ARMED, Release);
                disarming = true;
            }
        }
        if disarming && heavy_fence() {
            watched.extract_if(.., |watch| watch.idle_passes >= IDLE_PASSES).for_each(|watch| flush(&watch));
        } else if disarming {
            // The fence was refused, so the cursors stay armed, and the next pass tries again. One that its
            // writer has armed meanwhile is in the queue, and must not be watched twice.
            watched.retain(|watch| {
                watch.idle_passes < IDLE_PASSES
                    || cursors.at(watch.index as usize).flags.fetch_or(ARMED, Relaxed) & ARMED == 0
            });
        }
        if watched.is_empty() {
            // AcqRel, both: the swap in `arm`. A cursor armed before it is in the queue by now.
            self.scheduled.swap(false, AcqRel);
            self.adopt_armed(&mut watched);
            if !watched.is_empty() {
                self.scheduled.swap(true, AcqRel);
            }
        }
    }

    fn adopt_armed(&self, watched: &mut Vec<ArmedCursor>) {
        while let Some(index) = self.newly_armed.pop() {
            watched.push(ArmedCursor { index, idle_passes: 0, seen: 0 });
        }
    }
}
