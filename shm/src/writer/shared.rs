//! The part of a writer that other threads share: its rings, who reads each, and what each has carried.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use nix::errno::Errno;

use super::cursors::{ARMED, Cursors};
use super::subscribers::{JoinError, JoinTerms, Places, SharedLog, Subscriber};
use super::timer::{FlushMode, Timer};
use crate::buffer::region::Words;
use crate::fork::ChildAction;
use crate::reader::Guard;
use crate::ring::{CANCELLED, Ring, SIGNAL, Slot, WAKE_UP};
use crate::sync::{AtomicBool, Mutex, OnceLock};
use crate::{Doorbell, Gauge, History, Memory, PoolConfig, PoolLoan, Reader, ReaderId, Signal};

// Gauges and the writer's own fields order nothing, so loom need not explore them.
type Counter = std::sync::atomic::AtomicU64;

/// One subpartition's ring, and what other threads may know of it.
pub(crate) struct SharedRing {
    pub(crate) ring: Ring,
    signal: OnceLock<ReaderSignal>,
    /// Its [`ReadLease`] was dropped, so nobody can be reading this subpartition.
    pub(crate) returned: AtomicBool,
    /// What its sealed slots have carried.
    pub(crate) sealed: SharedTotals,
    /// The highest figures that [`SharedWriter::totals`] has returned.
    reported: SharedTotals,
}

impl SharedRing {
    /// After a flush: signals or wakes the reader, if it wants that.
    #[inline(always)]
    pub(super) fn notify(&self) {
        let wanted = self.ring.take_wanted();
        match self.signal.get() {
            Some(ReaderSignal::Kept(signal)) => answer(wanted, signal),
            Some(ReaderSignal::WhileLent(signal)) if wanted != 0 => answer_if_lent(wanted, signal),
            _ => {}
        }
    }
}

/// A signal keeps its set's descriptors open.
enum ReaderSignal {
    Kept(Signal),
    /// See [`SharedWriter::drop_signals_with_leases`].
    WhileLent(Box<Mutex<Option<Signal>>>),
}

#[inline(never)]
fn answer_if_lent(wanted: u64, signal: &Mutex<Option<Signal>>) {
    // Raising a signal may run its reader, which may drop its lease.
    let signal = signal.lock().unwrap_or_else(PoisonError::into_inner).clone();
    signal.iter().for_each(|signal| answer(wanted, signal));
}

/// What a reader has given back, and how much it takes. Each change may make room for a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReaderStand {
    released: u64,
    pins: u64,
    window: Option<u64>,
}

/// Gives a reader what it `wanted` at a flush.
#[inline(always)]
pub(super) fn answer(wanted: u64, signal: &Signal) {
    if wanted & SIGNAL != 0 {
        signal.raise();
    } else if wanted & WAKE_UP != 0 {
        signal.wake();
    }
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

/// Hands a writer's subpartitions to readers, and flushes for a writer that has gone silent.
pub struct SharedWriter {
    pub(crate) memory: Arc<Memory>,
    pub(super) cursors: Cursors,
    /// Leaves a forked child no room in any open slice. So its writes leave the hot path, which has no
    /// check of its own, and are refused.
    _close_slices: ChildAction,
    pub(crate) rings: Box<[SharedRing]>,
    /// One for each ring, if they may have subscribers.
    pub(super) logs: Box<[SharedLog]>,
    pub(super) places: Arc<std::sync::Mutex<Places>>,
    keeps_all: AtomicBool,
    /// Relaxed: it is set before the writer is shared.
    drops_signals: std::sync::atomic::AtomicBool,
    pub(crate) used_bytes: Counter,
    /// The writer has ended. Relaxed: it is only reported.
    pub(crate) finished: std::sync::atomic::AtomicBool,
    /// Held here, so that the memory stays charged until the last reader and pin are gone.
    pub(super) loan: Arc<PoolLoan>,
    config: PoolConfig,
    regions: [OwnedFd; 2],
    pub(super) timer: Timer,
}

impl SharedWriter {
    pub(crate) fn create(config: &PoolConfig, mode: FlushMode, loan: PoolLoan) -> std::io::Result<Self> {
        let (memory, regions) = Memory::create(config, loan.pin_buffers(config))?;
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
        let armed = if matches!(mode, FlushMode::Manual) { ARMED } else { 0 };
        let cursors = Cursors::new(rings.len(), armed);
        let inherited = cursors.clone();
        Ok(Self {
            memory: Arc::new(memory),
            cursors,
            _close_slices: ChildAction::new(move || inherited.close_all()),
            timer: Timer::new(mode, rings.len()),
            logs: rings.iter().filter(|_| config.subscribers > 0).map(|_| SharedLog::default()).collect(),
            places: Arc::default(),
            keeps_all: AtomicBool::new(false),
            drops_signals: false.into(),
            rings,
            used_bytes: Counter::new(0),
            finished: false.into(),
            loan: Arc::new(loan),
            config: *config,
            regions,
        })
    }

    pub(crate) fn commit_payload(&self, range: Range<usize>) -> Result<(), Errno> {
        self.memory.payload.commit(&self.regions[1], range)
    }

    pub(super) fn commit_subscriber(&self, place: usize) -> Result<(), Errno> {
        Words::commit(&self.regions[0], self.memory.subscriber_words(place))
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
    /// `None` if there is no such subpartition, or it is shared, or it has had a reader.
    pub fn lend(self: &Arc<Self>, subpartition: usize, signal: Signal) -> Option<ReadLease> {
        let signal = match self.drops_signals.load(Relaxed) {
            true => ReaderSignal::WhileLent(Mutex::new(Some(signal)).into()),
            false => ReaderSignal::Kept(signal),
        };
        self.rings.get(subpartition).filter(|_| !self.is_shared())?.signal.set(signal).ok()?;
        Some(ReadLease { shared: self.clone(), subpartition, subscriber: None, returns: true })
    }

    /// Lets go of each reader's signal when its lease is dropped, at the price of a lock for each wake-up.
    /// For a writer that outlasts many readers. Call it before the first [`lend`](Self::lend).
    pub fn drop_signals_with_leases(&self) {
        self.drops_signals.store(true, Relaxed);
    }

    /// Whether its subpartitions have subscribers, in place of one reader each.
    pub fn is_shared(&self) -> bool {
        self.config.is_shared
    }

    /// How many subscribers they may have together, with or without readers of their own.
    pub fn subscriber_places(&self) -> usize {
        self.config.subscribers
    }

    /// Gives `subpartition` one more subscriber, which starts where `seek` has walked to.
    pub fn subscribe<T, E>(
        self: &Arc<Self>,
        subpartition: usize,
        terms: JoinTerms,
        seek: impl FnOnce(&mut History<'_>) -> Result<T, E>,
    ) -> Result<(ReadLease, T), JoinError<E>> {
        let (subscriber, found) = self.join(subpartition, terms, seek)?;
        Ok((
            ReadLease { shared: self.clone(), subpartition, subscriber: Some(subscriber), returns: true },
            found,
        ))
    }

    /// While the result lives, `subpartition` keeps what its own reader releases from now on, until the
    /// writer needs the room. So a subscriber can still join there. `None` if it takes no subscribers.
    pub fn keep_history(&self, subpartition: usize) -> Option<Arc<()>> {
        Some(self.logs.get(subpartition)?.history_holders.clone())
    }

    /// While this is set, shared subpartitions drop nothing, as if a subscriber stood at their oldest slot.
    pub fn keep_all(&self, keeps_all: bool) {
        // Release: the load in `keeps_all`.
        self.keeps_all.store(keeps_all, Release);
        self.doorbell().ring();
    }

    /// See [`SharedWriter::keep_all`].
    pub fn keeps_all(&self) -> bool {
        // Acquire: the store in `keep_all`.
        self.keeps_all.load(Acquire)
    }

    /// The most that a subscriber holds while it reads records of a usual size.
    pub fn buffer_bytes(&self) -> usize {
        self.config.buffer_bytes
    }

    /// What `subpartition` has carried. No figure ever goes down.
    pub fn totals(&self, subpartition: usize) -> Totals {
        let SharedRing { sealed, reported, .. } = &self.rings[subpartition];
        // The writer adds to the totals after it has reset the cursor. So, read in this order, a slice
        // that is being sealed may be missed, but is never counted twice.
        let Totals { bytes, records, buffers } = sealed.load();
        let open = self.cursors.committed(subpartition).unwrap_or_default();
        let rising = |highest: &Counter, now: u64| highest.fetch_max(now, Relaxed).max(now);
        Totals {
            bytes: rising(&reported.bytes, bytes + open.len() as u64),
            records: rising(&reported.records, records + u64::from(open.count())),
            buffers,
        }
    }

    /// `subpartition`'s queue depth.
    pub fn gauge(&self, subpartition: usize) -> Gauge {
        Gauge::new(&self.rings[subpartition].ring, None)
    }

    /// The payload memory in use when the writer last looked.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    /// The shared memory that it may use now. Only the pages that it has needed are committed.
    pub fn capacity_bytes(&self) -> usize {
        let (unit_bytes, units) = self.config.floating_units();
        self.config.size_bytes()
            - (unit_bytes * units).saturating_sub(self.loan.limit_bytes(Default::default()))
    }

    /// The bytes that are charged to the budget for this pool.
    pub fn charged_bytes(&self) -> usize {
        self.loan.loan.bytes()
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

    /// Where the reader stands, if `subpartition` [is unread](Self::is_unread). A write that has stalled
    /// since can wait until this changes.
    pub fn reader_stand(&self, subpartition: usize) -> Option<ReaderStand> {
        let ring = &self.rings[subpartition].ring;
        let stand = ReaderStand { released: ring.released(), pins: ring.pins(), window: ring.window() };
        self.is_unread(subpartition).then_some(stand)
    }

    /// Whether [`SharedWriter::flush_armed`] has work.
    pub fn is_scheduled(&self) -> bool {
        self.timer.is_scheduled()
    }

    /// One pass of the timer.
    pub fn flush_armed(&self) {
        self.timer.pass(&self.cursors, |subpartition| self.catch_up(subpartition));
    }

    /// Flushes what is committed, for a writer that has stopped writing.
    pub fn flush_all(&self) {
        (0..self.rings.len()).for_each(|subpartition| self.catch_up(subpartition));
    }

    /// Flushes what is committed on `subpartition`, from a thread that is not the writer's.
    #[inline]
    fn catch_up(&self, subpartition: usize) {
        let shared_ring = &self.rings[subpartition];
        // The writer's own flush can win the race. Its second win covers every commit made before
        // this call, so two tries are enough, and a reader that overwrites the word cannot stall the timer.
        for _ in 0..2 {
            // In this order the cursor is never behind the flush that it replaces.
            let flushed = shared_ring.ring.flushed();
            let Some(cursor) = self.cursors.committed(subpartition).filter(|&it| it != flushed) else {
                return;
            };
            if shared_ring.ring.replace_flushed(flushed, cursor) {
                shared_ring.notify();
                self.logs.get(subpartition).into_iter().for_each(SharedLog::notify);
                return;
            }
        }
    }
}

/// The right to read one subpartition. Once it is dropped the writer reuses all that the subpartition held, so
/// for a reader in another process it must live until that reader is done or dead.
pub struct ReadLease {
    shared: Arc<SharedWriter>,
    subpartition: usize,
    /// Set if it is a subscriber's.
    subscriber: Option<Arc<Subscriber>>,
    /// Whether dropping the lease lets the writer reuse what the reader held.
    returns: bool,
}

impl ReadLease {
    fn ring(&self) -> &Ring {
        self.subscriber.as_ref().map_or(&self.shared.rings[self.subpartition].ring, |it| &it.ring)
    }

    /// What [`Reader::attach`] needs in another process.
    pub fn id(&self) -> ReaderId {
        let subscriber = self.subscriber.as_ref().map(|subscriber| subscriber.place as u32);
        ReaderId { subpartition: self.subpartition as u32, subscriber }
    }

    /// How far its reader is behind.
    pub fn gauge(&self) -> Gauge {
        Gauge::new(self.ring(), self.subscriber.clone().map(|subscriber| subscriber as _))
    }

    /// Whether its reader has cancelled the ring.
    pub fn is_cancelled(&self) -> bool {
        self.ring().state() & CANCELLED != 0
    }

    /// Cancels the reader, but does not reuse what it holds, as it may still be alive.
    pub fn revoke(mut self) {
        self.returns = false;
        self.ring().add_state(CANCELLED);
    }

    /// Reads the subpartition in this process. `guard` lives as long as the reader or any of its pins.
    pub fn read(self, guard: impl Send + Sync + 'static) -> Reader {
        let (memory, ring, id) = (self.shared.memory.clone(), self.ring().clone(), self.id());
        Reader::new(memory, ring, id, Box::new((guard, self)) as Guard)
    }
}

impl Drop for ReadLease {
    fn drop(&mut self) {
        match &self.subscriber {
            Some(subscriber) if self.returns => self.shared.logs[self.subpartition].leave(subscriber),
            // It stays listed until the writer laps it.
            Some(_) => {}
            None => {
                let SharedRing { signal, returned, .. } = &self.shared.rings[self.subpartition];
                if let Some(ReaderSignal::WhileLent(signal)) = signal.get() {
                    let signal = signal.lock().unwrap_or_else(PoisonError::into_inner).take();
                    drop(signal);
                }
                // Release: the load in `Backlog::reclaim`.
                returned.store(self.returns, Release);
                // They may have to go on without it: see `Reader::is_orphaned`.
                self.shared.logs.get(self.subpartition).into_iter().for_each(SharedLog::signal_all);
            }
        }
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
            writer.flush();
            shared.flush_armed();
            assert!(round < 2 || !shared.is_scheduled());
        }
        // The first record, before which the writer had seen no flush.
        assert_eq!(wakes.0.load(Relaxed), 1);
        (0..3).for_each(|_| commit(&mut writer));
        assert!(wakes.0.load(Relaxed) == 2 && shared.is_scheduled());
    }
}
