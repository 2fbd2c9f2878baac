//! A subpartition's subscribers. They come and go while the writer runs, and all read its one ring. In a
//! stored partition they do so beside the ring's own reader, which is the store.
//!
//! A subscriber joins under the subpartition's lock, so that the slots that it starts in are not dropped
//! meanwhile (`trim.rs`). For all else the writer uses a [`Roster`], which is its own copy of the list.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};

use nix::errno::Errno;

use super::history::{History, LogPoint};
use crate::ring::{CANCELLED, DETACHED, Ring};
use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard};
use crate::{Corrupt, Loan, SharedWriter, Signal};

/// Why a subscriber cannot join.
#[derive(Debug)]
pub enum JoinError<E> {
    /// The caller's own reason.
    Refused(E),
    /// The partition has as many subscribers as it has room for.
    Full,
    /// The host refused the page for its words.
    NoMemory(Errno),
    /// A reader has overwritten the ring.
    Corrupt(Corrupt),
}

/// What a subscriber brings.
pub struct JoinTerms {
    /// Tells it of data.
    pub signal: Signal,
    /// The writer laps it, instead of waiting for it.
    pub yields: bool,
    /// Pays for the buffer that it holds when it is lapped.
    pub charge: Loan,
}

/// Hands out the places for subscribers' words in the control region, lowest first.
#[derive(Default)]
pub(super) struct Places {
    returned: BTreeSet<usize>,
    first_unused: usize,
}

pub(super) struct Subscriber {
    /// The subpartition's ring, with this reader's own words.
    pub(super) ring: Ring,
    pub(super) place: usize,
    pub(super) signal: Signal,
    yields: bool,
    pub(super) charge: std::sync::Mutex<Loan>,
    /// Its lease was dropped, so nobody can be reading for it.
    returned: AtomicBool,
    places: Arc<std::sync::Mutex<Places>>,
}

impl Subscriber {
    /// Whether the writer waits for it. One that has cancelled may still read what it holds, but no more.
    pub(super) fn holds_back(&self) -> bool {
        !self.yields && self.ring.state() & CANCELLED == 0
    }

    /// Whether all that it held may be reused.
    pub(super) fn is_gone(&self) -> bool {
        // Acquire: the store in `SharedLog::leave`.
        self.returned.load(Acquire) || self.ring.state() & DETACHED != 0
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        // After a lease that was revoked, a reader may still use the words.
        if self.returned.load(Relaxed) {
            self.places.lock().unwrap_or_else(PoisonError::into_inner).returned.insert(self.place);
        }
    }
}

#[derive(Default)]
pub(super) struct LogState {
    /// The start of the oldest slot that is kept.
    pub(super) oldest: LogPoint,
    /// The subscribers that have not been lapped.
    pub(super) subscribers: Arc<[Arc<Subscriber>]>,
}

/// What the writer of a shared subpartition and those who join it share.
#[derive(Default)]
pub(super) struct SharedLog {
    state: Mutex<LogState>,
    /// Rises with each change of the subscribers.
    version: AtomicU64,
    /// See [`SharedWriter::keep_history`].
    pub(super) history_holders: Arc<()>,
}

impl SharedLog {
    pub(super) fn lock(&self) -> MutexGuard<'_, LogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the subscribers in `state`, which is this log's.
    pub(super) fn set_subscribers(&self, state: &mut LogState, list: impl Iterator<Item = Arc<Subscriber>>) {
        state.subscribers = list.collect();
        // Relaxed: whoever sees it takes the lock. A flush that must wake a new subscriber sees it by the
        // fences in `Ring::want` and `Ring::take_wanted`.
        self.version.fetch_add(1, Relaxed);
    }

    /// `subscriber`'s lease has ended, and its reader is done or dead.
    pub(super) fn leave(&self, subscriber: &Arc<Subscriber>) {
        // Release: the load in `Subscriber::is_gone`.
        subscriber.returned.store(true, Release);
        subscriber.charge.lock().unwrap_or_else(PoisonError::into_inner).resize(0);
        let mut state = self.lock();
        let before = state.subscribers.clone();
        self.set_subscribers(&mut state, before.iter().filter(|it| !Arc::ptr_eq(it, subscriber)).cloned());
    }

    /// After a flush by a thread that has no [`Roster`].
    pub(super) fn notify(&self) {
        // A waker is the application's code, which must not run under the lock.
        let subscribers = self.lock().subscribers.clone();
        notify(&subscribers);
    }

    /// Signals each subscriber, whether or not it has asked.
    pub(super) fn signal_all(&self) {
        let subscribers = self.lock().subscribers.clone();
        subscribers.iter().for_each(|subscriber| subscriber.signal.raise_always());
    }
}

/// A copy of a subpartition's subscribers, which takes no lock while they stay the same.
#[derive(Clone, Default)]
pub(super) struct Roster {
    version: u64,
    subscribers: Arc<[Arc<Subscriber>]>,
}

impl Roster {
    pub(super) fn current(&mut self, log: &SharedLog) -> &[Arc<Subscriber>] {
        if log.version.load(Relaxed) != self.version {
            let state = log.lock();
            (self.version, self.subscribers) = (log.version.load(Relaxed), state.subscribers.clone());
        }
        &self.subscribers
    }

    /// After a flush and its fence: signals or wakes the subscribers that want that.
    #[inline(never)]
    pub(super) fn notify(&mut self, log: &SharedLog) {
        notify(self.current(log));
    }
}

fn notify(subscribers: &[Arc<Subscriber>]) {
    subscribers.iter().for_each(|it| super::shared::answer(it.ring.take_wanted_after_fence(), &it.signal));
}

impl SharedWriter {
    /// Lets `look` walk through what `subpartition` holds, as a subscriber does that joins.
    pub fn with_history<T>(
        &self,
        subpartition: usize,
        look: impl FnOnce(&mut History<'_>) -> T,
    ) -> Result<T, Corrupt> {
        let state = self.logs[subpartition].lock();
        Ok(look(&mut History::new(&self.memory, &self.rings[subpartition].ring, &state.oldest)?))
    }

    /// Adds a subscriber to `subpartition`, at the point to which `seek` has walked.
    pub(super) fn join<T, E>(
        &self,
        subpartition: usize,
        JoinTerms { signal, yields, charge }: JoinTerms,
        seek: impl FnOnce(&mut History<'_>) -> Result<T, E>,
    ) -> Result<(Arc<Subscriber>, T), JoinError<E>> {
        let log = &self.logs[subpartition];
        let mut state = log.lock();
        let history = History::new(&self.memory, &self.rings[subpartition].ring, &state.oldest);
        let mut history = history.map_err(JoinError::Corrupt)?;
        let found = seek(&mut history).map_err(JoinError::Refused)?;

        let mut places = self.places.lock().unwrap_or_else(PoisonError::into_inner);
        let place = places.returned.first().copied().unwrap_or(places.first_unused);
        let ring = self.memory.subscriber_ring(subpartition, place).ok_or(JoinError::Full)?;
        if !places.returned.remove(&place) {
            self.commit_subscriber(place).map_err(JoinError::NoMemory)?;
            places.first_unused += 1;
        }
        drop(places);

        let start = history.point();
        ring.reset_subscriber(start.slot, start.slot_position, start.cursor(), yields);
        let (charge, returned, places) = (charge.into(), AtomicBool::new(false), self.places.clone());
        let subscriber = Arc::new(Subscriber { ring, place, signal, yields, charge, returned, places });
        let before = state.subscribers.clone();
        log.set_subscribers(&mut state, before.iter().cloned().chain([subscriber.clone()]));
        Ok((subscriber, found))
    }
}
