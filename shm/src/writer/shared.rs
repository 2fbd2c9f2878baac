//! The part of a writer that other threads share: its cursors, who reads each subpartition, and the
//! flush timer's half of the arming handshake.
//!
//! A commit is a release store to a private cursor. A flush copies that cursor into the ring, so
//! a reader that polls the ring never takes a cache line from a busy writer. After each commit the
//! writer checks that the subpartition is *armed*, that is, known to the timer. To disarm a subpartition the timer
//! clears the flag, runs the heavy fence and looks at the cursor again: either it sees the commit,
//! or the writer sees the cleared flag.
//!
//! A writer whose caller flushes every record or two needs no timer. The timer disarms its
//! subpartition, and from then on the writer flushes each commit itself instead of arming it again.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::task::Waker;

use nix::errno::Errno;

use crate::cpu::{has_membarrier, heavy_fence};
use crate::fork::ChildAction;
use crate::reader::Guard;
use crate::ring::{Cursor, Ring, Slot};
use crate::sync::{AtomicBool, AtomicU8, AtomicU64, Mutex, OnceLock, Queue, fence};
use crate::{Doorbell, Gauge, Memory, PoolBudget, PoolConfig, Reader, Signal};

// Gauges and the writer's own fields order nothing, so loom need not explore them.
type Counter = std::sync::atomic::AtomicU64;

const DISARMED: u8 = 0;
pub(crate) const ARMED: u8 = 1;
/// Armed, on a host without `membarrier`. Each commit then takes the slow path, and runs a fence there.
const ARMED_FENCED: u8 = 2;

/// Passes in which a subpartition saw no commit before the timer disarms it.
const IDLE_PASSES: u8 = if cfg!(loom) { 1 } else { 2 };

/// How many subpartitions ahead in its list the timer prefetches.
const PREFETCH_SUBPARTITIONS: usize = 8;

/// When commits become visible without a call to flush.
#[derive(Clone)]
pub enum FlushMode {
    /// At the next [`SharedWriter::flush_armed`]. The waker is told when there is something to flush.
    Timer(Waker),
    /// At once.
    EveryCommit,
    /// When their buffer is full.
    Manual,
}

/// The state of one subpartition that a commit reads and writes, packed into half a cache line.
#[repr(C, align(32))]
pub(crate) struct WriteCursor {
    pub(crate) cursor: AtomicU64,
    /// The start of the open slice. Only the writer uses it.
    pub(crate) base: std::sync::atomic::AtomicPtr<u8>,
    /// The open slice's capacity, or 0. Only the writer uses it.
    pub(crate) limit: std::sync::atomic::AtomicUsize,
    pub(crate) armed: AtomicU8,
    /// How many more commits the writer will flush itself before it arms the subpartition. Relaxed: to
    /// the timer it is a hint, as disarming is safe at any time.
    pub(crate) eager_commits: std::sync::atomic::AtomicU8,
}

/// One subpartition's ring, and what other threads may know of it.
pub(crate) struct SharedRing {
    pub(crate) ring: Ring,
    signal: OnceLock<Signal>,
    /// Its [`ReadLease`] was dropped, so nobody can be reading this subpartition.
    pub(crate) returned: AtomicBool,
    /// What its sealed slots have carried.
    pub(crate) sealed: SharedTotals,
    /// The highest figures that [`SharedWriter::totals`] has returned.
    reported: SharedTotals,
}

/// What a subpartition has carried so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Committed bytes.
    pub bytes: u64,
    /// Committed records.
    pub records: u64,
    /// Sealed buffers.
    pub buffers: u64,
}

/// [`Totals`] that other threads can read.
#[derive(Default)]
pub(crate) struct SharedTotals {
    bytes: Counter,
    records: Counter,
    buffers: Counter,
}

impl SharedTotals {
    /// Counts a sealed slot of data. Only the writer calls it.
    pub(crate) fn add(&self, slot: Slot) {
        for (total, more) in [(&self.bytes, slot.len), (&self.records, slot.count), (&self.buffers, 1)] {
            // Release: `load`.
            total.store(total.load(Relaxed) + u64::from(more), Release);
        }
    }

    pub(crate) fn load(&self) -> Totals {
        // Acquire: `add`.
        let [bytes, records, buffers] =
            [&self.bytes, &self.records, &self.buffers].map(|it| it.load(Acquire));
        Totals { bytes, records, buffers }
    }
}

/// The timer's entry for a subpartition that it flushes.
struct ArmedSubpartition {
    subpartition: u32,
    /// The cursor at the timer's last pass.
    seen: Cursor,
    idle_passes: u8,
}

/// Hands a writer's subpartitions to readers, and flushes for a writer that has gone silent.
pub struct SharedWriter {
    pub(crate) memory: Arc<Memory>,
    pub(crate) cursors: Arc<[WriteCursor]>,
    /// Leaves a forked child no room in any open slice. So its writes leave the hot path, which has no
    /// check of its own, and are refused.
    _close_slices: ChildAction,
    pub(crate) rings: Box<[SharedRing]>,
    pub(crate) used_bytes: Counter,
    /// The writer has ended. Relaxed: it is only reported.
    pub(crate) finished: std::sync::atomic::AtomicBool,
    /// Held here, so that the memory stays charged until the last reader and pin are gone.
    budget: Arc<dyn PoolBudget>,
    config: PoolConfig,
    regions: [OwnedFd; 2],
    mode: FlushMode,
    newly_armed: Queue<u32>,
    /// Some subpartition is armed, so the timer must keep visiting this writer.
    scheduled: AtomicBool,
    watched: Mutex<Vec<ArmedSubpartition>>,
}

impl SharedWriter {
    pub(crate) fn create(
        config: &PoolConfig,
        mode: FlushMode,
        budget: Arc<dyn PoolBudget>,
    ) -> std::io::Result<Self> {
        let (memory, regions) = Memory::create(config, budget.limit_bytes(0))?;
        let rings: Box<[_]> = (0..)
            .map_while(|subpartition| memory.ring(subpartition))
            .map(|ring| SharedRing {
                ring,
                signal: OnceLock::new(),
                returned: AtomicBool::new(false),
                sealed: Default::default(),
                reported: Default::default(),
            })
            .collect();
        let armed = if matches!(mode, FlushMode::Manual) { ARMED } else { DISARMED };
        let write_cursor = |_| WriteCursor {
            cursor: AtomicU64::new(0),
            base: Default::default(),
            limit: Default::default(),
            armed: AtomicU8::new(armed),
            eager_commits: 0.into(),
        };
        let cursors: Arc<[_]> = (0..rings.len()).map(write_cursor).collect();
        let inherited = cursors.clone();
        let close_slices = move || inherited.iter().for_each(|cursor| cursor.limit.store(0, Relaxed));
        Ok(Self {
            memory: Arc::new(memory),
            cursors,
            _close_slices: ChildAction::new(close_slices),
            newly_armed: Queue::new(rings.len()),
            rings,
            used_bytes: Counter::new(0),
            finished: false.into(),
            budget,
            config: *config,
            regions,
            mode,
            scheduled: AtomicBool::new(false),
            watched: Mutex::new(Vec::new()),
        })
    }

    pub(crate) fn commit_payload(&self, range: Range<usize>) -> Result<(), Errno> {
        self.memory.payload.commit(&self.regions[1], range)
    }

    /// The descriptors that [`Memory::attach`] needs.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.regions[0].as_fd(), self.regions[1].as_fd(), self.doorbell().fd()]
    }

    /// The number of subpartitions.
    pub fn subpartitions(&self) -> usize {
        self.rings.len()
    }

    /// The writer's doorbell.
    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.memory.doorbell
    }

    /// Gives `subpartition` its one reader, who is told of data through `signal`.
    /// `None` if there is no such subpartition, or it has had a reader.
    pub fn lend(self: &Arc<Self>, subpartition: usize, signal: Signal) -> Option<ReadLease> {
        self.rings.get(subpartition)?.signal.set(signal).ok()?;
        Some(ReadLease { shared: self.clone(), subpartition, returns: true })
    }

    /// What `subpartition` has carried. No figure ever goes down.
    pub fn totals(&self, subpartition: usize) -> Totals {
        let SharedRing { sealed, reported, .. } = &self.rings[subpartition];
        // The writer adds to the totals after it has reset the cursor. So, read in this order, a slice
        // that is being sealed may be missed, but is never counted twice.
        let Totals { bytes, records, buffers } = sealed.load();
        let open = Cursor(self.cursors[subpartition].cursor.load(Relaxed));
        let rising = |highest: &Counter, now: u64| highest.fetch_max(now, Relaxed).max(now);
        Totals {
            bytes: rising(&reported.bytes, bytes + open.len() as u64),
            records: rising(&reported.records, records + u64::from(open.count())),
            buffers,
        }
    }

    /// `subpartition`'s queue depth.
    pub fn gauge(&self, subpartition: usize) -> Gauge {
        Gauge(self.rings[subpartition].ring.clone())
    }

    /// The payload memory in use when the writer last looked.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    /// The shared memory that it may use now. Only the pages that it has needed are committed.
    pub fn capacity_bytes(&self) -> usize {
        let (unit_bytes, units) = self.config.floating_units();
        self.config.size_bytes() - (unit_bytes * units).saturating_sub(self.budget.limit_bytes(0))
    }

    /// The bytes that are charged to the budget for this pool.
    pub fn charged_bytes(&self) -> usize {
        self.budget.charged_bytes()
    }

    /// Whether [`Writer::finish`](crate::Writer::finish) was called.
    pub fn is_finished(&self) -> bool {
        self.finished.load(Relaxed)
    }

    /// The buffers that `subpartition`'s reader has pinned.
    pub fn pinned_buffers(&self, subpartition: usize) -> u32 {
        let shared_ring = &self.rings[subpartition];
        if shared_ring.returned.load(Relaxed) { 0 } else { shared_ring.ring.pins().count_ones() }
    }

    /// Whether any reader has pinned a buffer.
    pub fn is_pinned(&self) -> bool {
        (0..self.rings.len()).any(|subpartition| self.pinned_buffers(subpartition) > 0)
    }

    /// Whether `subpartition` has sealed slots that its reader, present or to come, has yet to release.
    pub fn is_unread(&self, subpartition: usize) -> bool {
        let SharedRing { ring, returned, .. } = &self.rings[subpartition];
        !returned.load(Relaxed) && ring.state() == 0 && ring.flushed().slots_after(ring.released()) > 0
    }

    /// Copies the writer's `cursor` to the ring, and signals the reader if it asked for that.
    pub(crate) fn flush(&self, subpartition: usize, cursor: Cursor) {
        self.rings[subpartition].ring.store_flushed(cursor);
        self.notify(subpartition);
    }

    fn notify(&self, subpartition: usize) {
        let shared_ring = &self.rings[subpartition];
        if shared_ring.ring.take_wanted()
            && let Some(signal) = shared_ring.signal.get()
        {
            signal.raise();
        }
    }

    /// Whether a commit to a subpartition that is not plainly [`ARMED`] must be flushed at once.
    /// If not, the timer will see to it.
    #[inline]
    pub(crate) fn arm(&self, index: usize) -> bool {
        let write_cursor = &self.cursors[index];
        let FlushMode::Timer(timer) = &self.mode else { return true };
        if let Some(left) = write_cursor.eager_commits.load(Relaxed).checked_sub(1) {
            write_cursor.eager_commits.store(left, Relaxed);
            return true;
        }
        // Partner: the heavy fence in `flush_armed`, where that has no `membarrier` behind it.
        fence(SeqCst);
        // Relaxed: the queue publishes the flag to the timer. A swap, so that it follows the
        // timer's own swap in the flag's history.
        let armed = if has_membarrier() { ARMED } else { ARMED_FENCED };
        if write_cursor.armed.load(Relaxed) == DISARMED && write_cursor.armed.swap(armed, Acquire) == DISARMED
        {
            let pushed = self.newly_armed.push(index as u32).is_ok();
            assert!(pushed, "a subpartition is armed only once");
            // AcqRel: the swaps in `flush_armed`.
            if !self.scheduled.swap(true, AcqRel) {
                timer.wake_by_ref();
            }
        }
        false
    }

    /// Whether [`SharedWriter::flush_armed`] has work. Relaxed: the waker orders a change to true.
    pub fn is_scheduled(&self) -> bool {
        self.scheduled.load(Relaxed)
    }

    /// One pass of the timer: flushes every armed subpartition, and disarms those that have gone quiet.
    pub fn flush_armed(&self) {
        let mut watched = self.watched.lock().unwrap_or_else(|poison| poison.into_inner());
        self.adopt_armed(&mut watched);
        let mut disarming = false;
        for index in 0..watched.len() {
            if let Some(ahead) = watched.get(index + PREFETCH_SUBPARTITIONS) {
                self.rings[ahead.subpartition as usize].ring.prefetch_flush();
                crate::prefetch((&raw const self.cursors[ahead.subpartition as usize]).cast());
            }
            let watch = &mut watched[index];
            let cursor = self.catch_up(watch.subpartition as usize);
            let flushes_itself = self.cursors[watch.subpartition as usize].eager_commits.load(Relaxed) > 0;
            let is_idle = cursor == watch.seen || flushes_itself;
            watch.idle_passes = if is_idle { watch.idle_passes.saturating_add(1) } else { 0 };
            watch.seen = cursor;
            if watch.idle_passes >= IDLE_PASSES {
                // Release: the swap in `arm`, whose push must find this subpartition out of the queue.
                self.cursors[watch.subpartition as usize].armed.swap(DISARMED, Release);
                disarming = true;
            }
        }
        if disarming && heavy_fence() {
            for watch in watched.extract_if(.., |watch| watch.idle_passes >= IDLE_PASSES) {
                self.catch_up(watch.subpartition as usize);
            }
        } else if disarming {
            // The fence was refused, so the subpartitions stay armed, and the next pass tries again. One
            // that its writer has armed meanwhile is in the queue, and must not be watched twice.
            watched.retain(|watch| {
                watch.idle_passes < IDLE_PASSES
                    || self.cursors[watch.subpartition as usize].armed.swap(ARMED, Relaxed) == DISARMED
            });
        }
        if watched.is_empty() {
            // AcqRel, both: the swap in `arm`. A subpartition armed before it is in the queue by now.
            self.scheduled.swap(false, AcqRel);
            self.adopt_armed(&mut watched);
            if !watched.is_empty() {
                self.scheduled.swap(true, AcqRel);
            }
        }
    }

    fn adopt_armed(&self, watched: &mut Vec<ArmedSubpartition>) {
        while let Some(subpartition) = self.newly_armed.pop() {
            watched.push(ArmedSubpartition { subpartition, seen: Cursor::default(), idle_passes: 0 });
        }
    }

    /// Flushes what is committed on `subpartition`, and returns that cursor.
    fn catch_up(&self, subpartition: usize) -> Cursor {
        let ring = &self.rings[subpartition].ring;
        let mut cursor = Cursor::default();
        // The writer's own flush can win the race. Its second win covers every commit made before
        // this call, so two tries are enough, and a reader that overwrites the word cannot stall the timer.
        for _ in 0..2 {
            // In this order the cursor is never behind the flush that it replaces.
            let flushed = ring.flushed();
            // Acquire: the writer's commit.
            cursor = Cursor(self.cursors[subpartition].cursor.load(Acquire));
            if cursor == flushed {
                break;
            }
            if ring.replace_flushed(flushed, cursor) {
                self.notify(subpartition);
                break;
            }
        }
        cursor
    }
}

/// The right to read one subpartition. Once it is dropped the writer reuses all that the subpartition held, so
/// for a reader in another process it must live until that reader is done or dead.
pub struct ReadLease {
    shared: Arc<SharedWriter>,
    subpartition: usize,
    /// Whether dropping the lease lets the writer reuse what the reader held.
    returns: bool,
}

impl ReadLease {
    /// Whether its reader has cancelled the ring.
    pub fn is_cancelled(&self) -> bool {
        self.shared.rings[self.subpartition].ring.state() & crate::ring::CANCELLED != 0
    }

    /// Cancels the subpartition, but does not reuse what its reader holds, as that may still be alive.
    pub fn revoke(mut self) {
        self.returns = false;
        self.shared.memory.cancel(self.subpartition);
    }

    /// Reads the subpartition in this process. `guard` lives as long as the reader or any of its pins.
    pub fn read(self, guard: impl Send + Sync + 'static) -> Reader {
        let (memory, ring) = (self.shared.memory.clone(), self.shared.rings[self.subpartition].ring.clone());
        Reader::new(memory, ring, Box::new((guard, self)) as Guard)
    }
}

impl Drop for ReadLease {
    fn drop(&mut self) {
        // Release: the load in `HeldSlots::reclaim`.
        self.shared.rings[self.subpartition].returned.store(self.returns, Release);
        self.shared.doorbell().ring_always();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::task::Wake;

    use super::*;
    use crate::{Target, Writer};

    #[derive(Default)]
    struct WakeCount(Counter);

    impl Wake for WakeCount {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn a_writer_whose_caller_flushes_leaves_the_timer_asleep_until_it_stops_doing_so() {
        let wakes = Arc::new(WakeCount::default());
        let mut writer = Writer::create(PoolConfig::SMALL, FlushMode::Timer(wakes.clone().into())).unwrap();
        let shared = writer.shared().clone();
        let commit = |writer: &mut Writer| writer.claim(Target::Subpartition(0), 4).unwrap().commit();
        for round in 0..100 {
            (0..=round % 2).for_each(|_| commit(&mut writer));
            writer.flush(0);
            shared.flush_armed();
            assert!(round < IDLE_PASSES || !shared.is_scheduled());
        }
        // The first record, before which the writer had seen no flush.
        assert_eq!(wakes.0.load(Relaxed), 1);
        (0..3).for_each(|_| commit(&mut writer));
        assert!(wakes.0.load(Relaxed) == 2 && shared.is_scheduled());
    }

    #[test]
    fn every_kind_of_commit_calls_the_waker_of_a_writer_that_flushes_them_all() {
        for target in [Target::Subpartition(0), Target::All] {
            for is_part in [false, true] {
                let wakes = Arc::new(WakeCount::default());
                let mut writer = Writer::create(PoolConfig::SMALL, FlushMode::EveryCommit).unwrap();
                writer.wake_after_commits(wakes.clone().into());
                match is_part {
                    false => writer.claim(target, 4).unwrap().commit(),
                    true => writer.claim_part(target, 4).unwrap().commit_part(0),
                }
                assert_ne!(wakes.0.load(Relaxed), 0);
            }
        }
    }
}
