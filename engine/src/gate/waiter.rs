//! How a gate with nothing to read waits: as a thread, as a task, or in an event loop.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use tidegate_shm::{Awaited, Spin, Spun};
use tidegate_transport::{SharedLoop, Sockets};

use super::channels::Channels;
use super::pace::Pace;
use super::scheduler::Scheduler;
use super::signals::{Interrupt, Signals};
use crate::Wait;
use crate::metrics::stopwatch::Stopwatch;
use crate::wait::time_until;

/// A frame of at least this size comes from a full buffer, so a bulk transfer is under way.
const BULK_BYTES: usize = 96 << 10;

/// A run that came over TCP.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) bytes: usize,
    /// See [`ChannelReader::io_thread`](tidegate_transport::ChannelReader::io_thread).
    pub(super) io_thread: u64,
}

pub(super) struct GateWaiter {
    pub(super) signals: Signals,
    pub(super) wait: Wait,
    /// Raised when a handle has changed the gate's table.
    pub(super) changed: Arc<Interrupt>,
    /// Lets a stage's outputs end the wait when they have room.
    pub(super) woken: Option<Arc<Interrupt>>,
    /// The time that the gate has had nothing to read.
    pub(super) idle: Arc<Stopwatch>,
    pace: Pace,
    /// The last run, unless that was local. The next one is expected the same way.
    frame: Option<Frame>,
}

impl GateWaiter {
    pub(super) fn new(signals: Signals, wait: Wait) -> Self {
        let (changed, (idle, pace)) = (Interrupt::new(signals.doorbell().clone()), Default::default());
        Self { signals, wait, changed, woken: None, idle, pace, frame: None }
    }

    /// The gate has a run to report.
    #[inline(always)]
    pub(super) fn on_run(&mut self, frame: Option<Frame>) {
        self.frame = frame;
        self.pace.count_run();
        self.idle.stop(Instant::now);
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    #[inline]
    pub(super) fn block(
        &mut self,
        scheduler: &mut Scheduler,
        channels: &Channels,
        deadline: Option<Instant>,
    ) -> bool {
        let (awaited, mut sockets) = match self.frame {
            None => (Awaited::Memory, None),
            Some(Frame { bytes: BULK_BYTES.., .. }) => (Awaited::Stream, None),
            Some(_) => match self.io_loop().and_then(SharedLoop::lease) {
                None => (Awaited::Thread, None),
                sockets => (Awaited::Socket, sockets),
            },
        };
        let ready = || {
            let keeps_sockets = sockets.as_mut().is_none_or(Sockets::receive);
            scheduler.poll(&self.signals, channels)
                || self.is_interrupted()
                // A gate that never sleeps starts over when it gives the sockets up, as it must yield from then on.
                || (sockets.take_if(|_| !keeps_sockets).is_some() && self.wait == Wait::Spin)
        };
        let mut last_seen = None;
        let spin = Spin { awaited, never_sleeps: self.wait == Wait::Spin, deadline };
        let spun = spin.until(ready, |now| self.idle.start(*last_seen.insert(now)));
        while spun == Spun::Sleep && self.prepare_to_sleep(scheduler, channels, None) {
            last_seen = None;
            let timeout = time_until(deadline);
            if !self.signals.doorbell().wait_or(sockets.as_ref().map(Sockets::fd), timeout)
                || timeout.is_some_and(|timeout| timeout.is_zero())
            {
                break;
            }
            // After records for another gate it sleeps on without the sockets, so that one can take them.
            sockets.take_if(|sockets| !sockets.receive());
        }
        sockets.filter(|_| spun == Spun::Ready).into_iter().for_each(Sockets::leave);
        // After a spin, reuse its last reading of the clock, so that the record does not wait for another.
        self.idle.stop(|| last_seen.unwrap_or_else(Instant::now));
        match spun {
            Spun::Ready => deadline.is_none_or(|deadline| Instant::now() < deadline),
            Spun::Sleep => true,
            Spun::TimedOut => false,
        }
    }

    /// Arranges for the task to be woken when a step may be ready.
    pub(super) fn register(&mut self, scheduler: &mut Scheduler, channels: &Channels, cx: &mut Context<'_>) {
        if self.should_yield() || !self.prepare_to_sleep(scheduler, channels, Some(cx.waker())) {
            cx.waker().wake_by_ref();
        }
    }

    /// Makes the readiness descriptor unreadable until a step may be ready.
    #[inline(never)]
    pub(super) fn arm_descriptor(&mut self, scheduler: &mut Scheduler, channels: &Channels) {
        self.signals.doorbell().clear();
        if !self.prepare_to_sleep(scheduler, channels, None) {
            self.signals.doorbell().ring_always();
        }
    }

    /// Looks at the sockets once, if the node is set up so. False if it is not.
    #[inline]
    pub(super) fn drive(&self) -> bool {
        self.frame.is_some()
            && self.signals.nodes().iter().any(|node| node.is_caller_driven())
            && self.io_loop().map(|io_loop| io_loop.receive()).is_some()
    }

    /// The loop that the last run came through.
    #[inline(never)]
    fn io_loop(&self) -> Option<Arc<SharedLoop>> {
        self.signals.nodes().iter().find_map(|node| node.io_loop(self.frame?.io_thread))
    }

    /// Only local channels gain from it. A remote one needs the core for its I/O.
    fn should_yield(&mut self) -> bool {
        if self.frame.is_some() {
            return false;
        }
        let now = Instant::now();
        self.idle.start(now);
        self.pace.expects_run(now)
    }

    /// False if there is work after all, so no sleep may follow.
    fn prepare_to_sleep(
        &mut self,
        scheduler: &mut Scheduler,
        channels: &Channels,
        task: Option<&Waker>,
    ) -> bool {
        self.signals.prepare_to_sleep(task);
        if scheduler.poll_all(&self.signals, channels) || self.is_interrupted() {
            self.signals.doorbell().cancel();
            return false;
        }
        self.idle.start(Instant::now());
        true
    }

    #[inline]
    fn is_interrupted(&self) -> bool {
        self.changed.is_raised() || self.woken.as_ref().is_some_and(|woken| woken.is_raised())
    }
}
