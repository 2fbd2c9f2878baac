//! What gates and writers share of waiting: the setting, and deadlines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::Doorbell;
use tidegate_transport::NodeHandle;

/// A read gives `Pending` after this many turns that report nothing, such as parts of a large record or watermarks
/// that are put off. So a flood of them cannot keep the caller's thread.
pub(crate) const BUSY_TURNS: usize = 64;

/// How a gate waits for data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spins for 50 µs, or for 100 µs on a socket, and then sleeps. It sleeps sooner after a full buffer
    /// from TCP, and while it shares its core with a thread that never waits.
    #[default]
    Default,
    /// Never sleeps. The lowest latency, at the price of a core.
    Spin,
}

/// A deadline for a waiter that sleeps elsewhere, as a task does. Dropping it calls that off.
#[derive(Default)]
pub(crate) struct Alarm {
    /// The deadline, and whether it had passed when it was asked for.
    request: Option<(Instant, bool)>,
    _guard: Option<Box<dyn Send + Sync>>,
}

impl Alarm {
    /// Rings `doorbell` at `deadline`, in place of any earlier request. Call it after preparing to sleep.
    ///
    /// A deadline that has passed since it was asked for rings again. The first ring may have come after the
    /// waiter looked at the clock, and before it prepared to sleep.
    pub(crate) fn set(&mut self, node: &NodeHandle, doorbell: &Arc<Doorbell>, deadline: Instant) {
        let request = Some((deadline, deadline <= Instant::now()));
        if self.request != request {
            *self = Self { request, _guard: Some(node.ring_at(doorbell, deadline)) };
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
