//! How a thread waits before it sleeps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::Doorbell;
use tidegate_transport::NodeHandle;

/// About what it costs to wake a sleeping core, so spinning this long at most doubles a wait's cost.
pub(crate) const SPIN: Duration = Duration::from_micros(50);
/// After this, the thread that is waited for may be waiting for this core.
const YIELD_AFTER: Duration = Duration::from_micros(10);
const POLLS_PER_CLOCK_READ: u32 = 64;

/// How a gate waits for data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spins for 50 µs, and then sleeps. After a full buffer from TCP it sleeps at once.
    #[default]
    Default,
    /// Never sleeps. The lowest latency, at the price of a core.
    Spin,
}

/// Why a spin ended.
#[derive(PartialEq, Eq)]
pub(crate) enum Spun {
    Ready,
    TimedOut,
    Sleep,
}

pub(crate) struct Spin {
    pub(crate) wait: Wait,
    /// Another thread of this process must run before the wait can end.
    pub(crate) needs_io_thread: bool,
    /// During a bulk transfer, sleep at once: spinning would take the core from the I/O thread.
    pub(crate) bulk: bool,
    pub(crate) deadline: Option<Instant>,
}

impl Spin {
    /// Polls `ready` for as long as the policy says. The clock is read only if that takes a while,
    /// and `tick` gets each reading.
    #[inline]
    pub(crate) fn until(&self, mut ready: impl FnMut() -> bool, mut tick: impl FnMut(Instant)) -> Spun {
        let (mut start, mut yields) = (None, self.needs_io_thread);
        loop {
            for _ in 0..if yields { 1 } else { POLLS_PER_CLOCK_READ } {
                if ready() {
                    return Spun::Ready;
                }
                if yields { std::thread::yield_now() } else { std::hint::spin_loop() }
            }
            let now = Instant::now();
            tick(now);
            let waited = now - *start.get_or_insert(now);
            if self.deadline.is_some_and(|deadline| now >= deadline) {
                return Spun::TimedOut;
            }
            if self.wait == Wait::Default {
                if waited >= SPIN || (self.bulk && self.needs_io_thread) {
                    return Spun::Sleep;
                }
                yields |= waited >= YIELD_AFTER;
            }
        }
    }
}

/// A deadline for a waiter that sleeps elsewhere, as a task does. Dropping it calls that off.
#[derive(Default)]
pub(crate) struct Alarm(Option<(Instant, Box<dyn Send + Sync>)>);

impl Alarm {
    /// Rings `doorbell` at `deadline`, in place of any earlier request.
    pub(crate) fn set(&mut self, node: &NodeHandle, doorbell: &Arc<Doorbell>, deadline: Instant) {
        if self.0.as_ref().is_none_or(|(set, _)| *set != deadline) {
            self.0 = Some((deadline, node.ring_at(doorbell, deadline)));
        }
    }
}

pub(crate) fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

/// `None` for a timeout too long to matter.
pub(crate) fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}
