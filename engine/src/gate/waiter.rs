//! How a gate with nothing to read waits: as a thread, as a task, or in an event loop.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use super::channels::Channels;
use super::pace::Pace;
use super::scheduler::Scheduler;
use super::signals::{Interrupt, Signals};
use crate::Wait;
use crate::metrics::stopwatch::Stopwatch;
use crate::wait::{Spin, Spun, time_until};

/// A frame of at least this size comes from a full buffer, so a bulk transfer is under way.
const BULK_BYTES: usize = 96 << 10;
/// About what an I/O thread receives in a millisecond, if it has a core to itself and the data is encrypted.
const BURST_BYTES: usize = 512 << 10;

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
    /// The size of the last run, if that came through an I/O thread.
    frame_bytes: Option<usize>,
    /// What has come through I/O threads since the last wait.
    burst_bytes: usize,
}

impl GateWaiter {
    pub(super) fn new(signals: Signals, wait: Wait) -> Self {
        let (changed, (idle, pace)) = (Interrupt::new(signals.doorbell().clone()), Default::default());
        Self { signals, wait, changed, woken: None, idle, pace, frame_bytes: None, burst_bytes: 0 }
    }

    /// The gate has a run to report. `frame_bytes` is `None` for a local channel.
    #[inline(always)]
    pub(super) fn on_run(&mut self, frame_bytes: Option<usize>) {
        self.frame_bytes = frame_bytes;
        self.burst_bytes = self.burst_bytes.wrapping_add(frame_bytes.unwrap_or(0));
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
        let spin = Spin {
            wait: self.wait,
            needs_io_thread: self.frame_bytes.is_some() && self.signals.caller_drivers().next().is_none(),
            bulk: self.frame_bytes >= Some(BULK_BYTES),
            after_burst: std::mem::take(&mut self.burst_bytes) >= BURST_BYTES,
            deadline,
        };
        let ready = || {
            scheduler.poll(&self.signals, channels) || self.is_interrupted() || {
                self.drive();
                false
            }
        };
        let mut last_seen = None;
        let spun = spin.until(ready, |now| self.idle.start(*last_seen.insert(now)));
        if spun == Spun::Sleep && self.prepare_to_sleep(scheduler, channels, None) {
            self.signals.doorbell().wait(time_until(deadline));
            last_seen = None;
        }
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

    /// Does the I/O of the nodes whose callers do that. False if there is none.
    #[inline]
    pub(super) fn drive(&self) -> bool {
        self.signals.caller_drivers().map(|caller_driver| caller_driver.drive(true)).count() > 0
    }

    /// Only local channels gain from it. A remote one needs the core for its I/O.
    fn should_yield(&mut self) -> bool {
        if self.frame_bytes.is_some() || self.signals.caller_drivers().next().is_some() {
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
        self.signals.caller_drivers().for_each(|caller_driver| caller_driver.hand_over());
        self.idle.start(Instant::now());
        true
    }

    #[inline]
    fn is_interrupted(&self) -> bool {
        self.changed.is_raised() || self.woken.as_ref().is_some_and(|woken| woken.is_raised())
    }
}
