//! How a gate learns which channels have data, and how it sleeps until one has.
//!
//! Producers signal a channel in the gate's one ready set. A union keeps the set of one member, and the
//! others are forwarded to it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tidegate_shm::{Doorbell, ReadySet, Signal};
use tidegate_transport::NodeHandle;

use crate::wait::Alarm;

pub(super) struct Signals {
    /// The signal of channel 0. Those of the others follow it.
    first: Signal,
    /// The nodes that opened the channels.
    nodes: Vec<NodeHandle>,
    /// For as many of the nodes as have been asked: each wakes the gate's task when another process rings.
    relays: Vec<Box<dyn Send + Sync>>,
    /// The application's readiness descriptors. Each watches the doorbell.
    epolls: Vec<Epoll>,
    alarm: Alarm,
}

impl Signals {
    /// For a gate whose channels are the first entries of `ready`.
    pub(super) fn new(ready: &Arc<ReadySet>, node: NodeHandle) -> Self {
        let first = Signal::new(ready, 0).expect("a set has entries");
        Self { first, nodes: vec![node], relays: Vec::new(), epolls: Vec::new(), alarm: Alarm::default() }
    }

    /// Joins the signals of two gates, of which `left` has `left_channels` channels.
    pub(super) fn union(left: Self, left_channels: usize, right: Self) -> io::Result<Self> {
        // Each side's place is the number that its channel 0 has in the union.
        let ((mut kept, kept_place), (moved, moved_place)) = if left.set().height() >= right.set().height() {
            ((left, 0), (right, left_channels))
        } else {
            ((right, left_channels), (left, 0))
        };
        kept.first = kept.first.plus(kept_place.wrapping_neg());
        moved.set().forward(&kept.first.plus(moved_place.wrapping_sub(moved.first.entry())))?;
        for node in &moved.nodes {
            node.report_forwarded(moved.set().clone());
            if !kept.nodes.iter().any(|known| std::ptr::eq(&**known, &**node)) {
                kept.nodes.push(node.clone());
            }
        }
        let moved_doorbell = moved.doorbell().clone();
        for epoll in moved.epolls {
            epoll.delete(moved_doorbell.fd())?;
            kept.watch(epoll)?;
        }
        Ok(kept)
    }

    #[inline(always)]
    fn set(&self) -> &Arc<ReadySet> {
        self.first.set()
    }

    /// Whether [`Signals::collect`] may find something.
    #[inline(always)]
    pub(super) fn has_any(&self) -> bool {
        self.set().has_signals()
    }

    /// Takes the signals that have come. A faulty peer may give one for a channel that is not there.
    pub(super) fn collect(&self, mut found: impl FnMut(usize)) {
        self.set().collect(|entry| found(entry.wrapping_sub(self.first.entry()) % ReadySet::ENTRIES));
    }

    pub(super) fn nodes(&self) -> &[NodeHandle] {
        &self.nodes
    }

    /// Tells producers that the gate is about to sleep. Look for work once more afterwards.
    pub(super) fn prepare_to_sleep(&mut self, task: Option<&Waker>) {
        while let Some(node) = self.nodes.get(self.relays.len()).filter(|_| task.is_some()) {
            self.relays.push(node.relay(self.first.set().doorbell()));
        }
        self.doorbell().prepare(task);
    }

    /// A descriptor that is readable when the doorbell has rung, also that of a later union.
    pub(super) fn readiness_fd(&mut self) -> io::Result<OwnedFd> {
        if self.epolls.is_empty() {
            self.watch(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?)?;
        }
        self.doorbell().ring_always();
        self.epolls[0].0.try_clone()
    }

    fn watch(&mut self, epoll: Epoll) -> io::Result<()> {
        epoll.add(self.doorbell().fd(), EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        self.epolls.push(epoll);
        Ok(())
    }

    /// Whether the application has a readiness descriptor.
    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        !self.epolls.is_empty()
    }

    /// Ringing it wakes whoever waits for the gate: a thread, a task or an event loop.
    pub(super) fn doorbell(&self) -> &Arc<Doorbell> {
        self.set().doorbell()
    }

    /// Rings the doorbell at `deadline`, in place of any earlier request.
    pub(super) fn ring_at(&mut self, deadline: Instant) {
        self.alarm.set(&self.nodes[0], self.first.set().doorbell(), deadline);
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
