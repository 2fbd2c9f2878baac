//! How a gate learns which channels have data, and how it sleeps until one has.
//!
//! Producers signal a channel in its ready set. A gate starts with one set. A union has those of
//! all its members, and channels that are added later bring more. With several sets the gate sleeps
//! on an epoll instance that holds all their doorbells.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tidegate_shm::{Doorbell, ReadySet};
use tidegate_transport::{CallerDriver, NodeHandle};

use crate::wait::Alarm;

/// Identifies a ready set for as long as a gate holds it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SetId(u64);

impl SetId {
    pub(super) fn of(ready: &Arc<ReadySet>) -> Self {
        Self(Arc::as_ptr(ready).addr() as u64)
    }
}

/// A ready set, and the channels that are signalled in it.
struct ChannelSet {
    ready: Arc<ReadySet>,
    /// The number of each entry's channel, less [`Signals::offset`].
    numbers: Vec<usize>,
    open_channels: usize,
    node: NodeHandle,
    /// Wakes the gate's task when another process rings the doorbell.
    relay: Option<Box<dyn Send + Sync>>,
    /// Every epoll instance that holds the doorbell.
    epolls: Vec<Arc<Epoll>>,
}

impl ChannelSet {
    fn new(ready: Arc<ReadySet>, node: NodeHandle, channels: usize) -> Self {
        let numbers = (0..channels).collect();
        Self { ready, numbers, open_channels: channels, node, relay: None, epolls: Vec::new() }
    }

    fn join(&mut self, epoll: &Arc<Epoll>) -> io::Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, SetId::of(&self.ready).0);
        epoll.add(self.ready.doorbell().fd(), event)?;
        self.epolls.push(epoll.clone());
        Ok(())
    }

    /// Closing the doorbell would not take it out of the epoll instances, as producers hold copies.
    fn close(self) {
        self.epolls.iter().for_each(|epoll| _ = epoll.delete(self.ready.doorbell().fd()));
        self.node.caller_driver().into_iter().for_each(CallerDriver::hand_over);
    }
}

pub(super) struct Signals {
    /// The first set stays for the gate's life, and its doorbell takes the wake-ups that belong to
    /// no channel. Any other goes with its last channel.
    sets: Vec<ChannelSet>,
    /// Each set's index in `sets`.
    places: HashMap<SetId, usize>,
    /// Added to every stored channel number, with wrapping, so that a union renumbers in one step.
    offset: usize,
    /// Made for the second set, or for a readiness descriptor.
    epoll: Option<Arc<Epoll>>,
    /// The application has a readiness descriptor.
    watched: bool,
    alarm: Alarm,
}

impl Signals {
    /// For a gate whose channels are the first entries of `ready`.
    pub(super) fn new(ready: Arc<ReadySet>, node: NodeHandle, channels: usize) -> Self {
        Self {
            places: HashMap::from([(SetId::of(&ready), 0)]),
            sets: vec![ChannelSet::new(ready, node, channels)],
            offset: 0,
            epoll: None,
            watched: false,
            alarm: Alarm::default(),
        }
    }

    /// Joins the signals of two gates, of which `left` has `left_channels` channels.
    ///
    /// The sets of the smaller side move, so a chain of unions is not quadratic. A side with a
    /// readiness descriptor stays instead, so that the descriptor covers the whole union.
    pub(super) fn union(left: Self, left_channels: usize, mut right: Self) -> io::Result<Self> {
        right.offset = right.offset.wrapping_add(left_channels);
        let rank = |side: &Self| (side.watched, side.sets.len());
        let (mut kept, moved) = if rank(&left) >= rank(&right) { (left, right) } else { (right, left) };
        let shift = moved.offset.wrapping_sub(kept.offset);
        for mut set in moved.sets {
            if set.open_channels == 0 {
                set.close();
                continue;
            }
            if !moved.watched {
                set.epolls.clear();
            }
            set.numbers.iter_mut().for_each(|number| *number = number.wrapping_add(shift));
            kept.insert(set)?;
        }
        Ok(kept)
    }

    /// Reports `entry` of `ready` as `channel` from now on.
    pub(super) fn add_channel(
        &mut self,
        channel: usize,
        ready: &Arc<ReadySet>,
        entry: usize,
        node: &NodeHandle,
    ) -> io::Result<()> {
        let id = SetId::of(ready);
        if !self.places.contains_key(&id) {
            self.insert(ChannelSet::new(ready.clone(), node.clone(), 0))?;
        }
        let (set, number) = (&mut self.sets[self.places[&id]], channel.wrapping_sub(self.offset));
        // Entries that are skipped belong to ended channels, and a needless signal does no harm.
        set.numbers.resize(set.numbers.len().max(entry + 1), number);
        set.numbers[entry] = number;
        set.open_channels += 1;
        Ok(())
    }

    /// A channel of set `id` has ended. With the last one the set's descriptors are closed.
    pub(super) fn remove_channel(&mut self, id: SetId) {
        let place = self.places[&id];
        self.sets[place].open_channels -= 1;
        if self.sets[place].open_channels == 0 && place > 0 {
            self.places.remove(&id);
            self.sets.swap_remove(place).close();
            self.places.extend(self.sets.get(place).map(|moved| (SetId::of(&moved.ready), place)));
        }
    }

    fn insert(&mut self, mut set: ChannelSet) -> io::Result<()> {
        set.join(self.epoll()?)?;
        self.places.insert(SetId::of(&set.ready), self.sets.len());
        self.sets.push(set);
        Ok(())
    }

    fn epoll(&mut self) -> io::Result<&Arc<Epoll>> {
        let epoll = match self.epoll.take() {
            Some(epoll) => epoll,
            None => {
                let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
                self.sets[0].join(&epoll)?;
                epoll
            }
        };
        Ok(self.epoll.insert(epoll))
    }

    /// Takes the signals that have come, from threads of this process and from other processes.
    #[inline]
    pub(super) fn collect(&self, found: &mut impl FnMut(usize)) {
        for set in &self.sets {
            let mut found = |entry: usize| {
                set.numbers.get(entry).into_iter().for_each(|number| found(number.wrapping_add(self.offset)))
            };
            set.ready.collect(&mut found);
        }
    }

    pub(super) fn caller_drivers(&self) -> impl Iterator<Item = &CallerDriver> {
        self.sets.iter().filter_map(|set| set.node.caller_driver())
    }

    /// Tells producers that the gate is about to sleep. Collect once more afterwards.
    pub(super) fn prepare_to_sleep(&mut self, task: Option<&Waker>) {
        for set in &mut self.sets {
            if task.is_some() {
                set.relay.get_or_insert_with(|| set.node.relay(set.ready.doorbell()));
            }
            set.ready.doorbell().prepare(task);
        }
    }

    pub(super) fn cancel_sleep(&self) {
        self.sets.iter().for_each(|set| set.ready.doorbell().cancel());
    }

    /// Sleeps after [`Signals::prepare_to_sleep`]. It may return early.
    pub(super) fn sleep(&self, timeout: Option<Duration>) {
        let Some(epoll) = self.epoll_of_several() else { return self.doorbell().wait(timeout) };
        let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(86_400)).into());
        // An interruption is just an early return.
        let _ = ppoll(&mut [PollFd::new(epoll.0.as_fd(), PollFlags::POLLIN)], timeout, None);
        self.clear();
        self.cancel_sleep();
    }

    /// Makes the readiness descriptor unreadable.
    pub(super) fn clear(&self) {
        let Some(epoll) = self.epoll_of_several() else { return self.doorbell().clear() };
        let mut rung = [EpollEvent::empty(); 64];
        for _ in 0..self.sets.len().div_ceil(rung.len()) {
            let count = epoll.wait(&mut rung, EpollTimeout::ZERO).unwrap_or(0);
            for event in &rung[..count] {
                self.sets[self.places[&SetId(event.data())]].ready.doorbell().clear();
            }
        }
    }

    fn epoll_of_several(&self) -> Option<&Arc<Epoll>> {
        self.epoll.as_ref().filter(|_| self.sets.len() > 1)
    }

    /// A descriptor that is readable when any doorbell has rung, also one that joins later.
    pub(super) fn readiness_fd(&mut self) -> io::Result<OwnedFd> {
        let fd = self.epoll()?.0.try_clone()?;
        self.watched = true;
        self.doorbell().ring_always();
        Ok(fd)
    }

    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.watched
    }

    /// Ringing it wakes whoever waits for the gate: a thread, a task or an event loop.
    pub(super) fn doorbell(&self) -> &Arc<Doorbell> {
        self.sets[0].ready.doorbell()
    }

    /// Rings the doorbell at `deadline`, in place of any earlier request.
    pub(super) fn ring_at(&mut self, deadline: Instant) {
        let set = &self.sets[0];
        self.alarm.set(&set.node, set.ready.doorbell(), deadline);
    }
}

/// Ends a gate's wait from any thread, for a reason other than data. It can serve as a `Waker`.
///
/// The flag is set before the doorbell rings, and the gate checks it after arming the doorbell. The
/// doorbell orders those two, so the flag is Relaxed. The state that changed has its own lock or ordering.
pub(crate) struct Interrupt {
    raised: AtomicBool,
    doorbell: Arc<Doorbell>,
}

impl Interrupt {
    pub(super) fn new(doorbell: Arc<Doorbell>) -> Arc<Self> {
        Arc::new(Self { raised: false.into(), doorbell })
    }

    pub(super) fn raise(&self) {
        self.raised.store(true, Relaxed);
        self.doorbell.ring();
    }

    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.raised.load(Relaxed)
    }

    /// Call it before reading the state that changed, so that a later change raises it again.
    pub(super) fn clear(&self) {
        self.raised.store(false, Relaxed);
    }
}

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}
