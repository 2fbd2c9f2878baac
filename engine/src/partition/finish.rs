//! Waiting for a partition's consumers to read its end.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_shm::LaneState;
use tidegate_transport::{Error, ErrorKind, Result};

use super::outlet::{Outlet, Step};
use super::waiting::Waiter;
use crate::wait::deadline_after;

/// The end of a partition, on its way to the consumers. Wait for it, or await it.
///
/// `Ok` means that every consumer has read everything. Otherwise the error is that of the first
/// subpartition whose consumer cancelled or was lost, and it comes once the others are done.
/// Dropping this withdraws nothing: the node delivers for as long as it runs.
///
/// ```
/// use tidegate::{Address, ErrorKind, Node};
///
/// let node = Node::builder().start()?;
/// let mut finish = node.partition("empty").open()?.finish();
/// let unread = finish.wait_timeout(std::time::Duration::ZERO).unwrap_err();
/// assert_eq!(unread.kind(), ErrorKind::TimedOut);
///
/// let mut gate = node.gate().channel(Address::this_node(), "empty", 0).open()?;
/// while gate.next()?.is_some() {}
/// finish.wait()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "only the wait tells whether the consumers got everything"]
pub struct Finish {
    waiter: Waiter,
    progress: Progress,
}

struct Progress {
    /// The subpartitions that got the ending, in order.
    audience: Vec<usize>,
    /// A failure is not kept for consumers that have not come yet.
    failed: bool,
    next: usize,
    error: Option<Error>,
}

impl Progress {
    fn step(&mut self, outlet: &mut Outlet) -> Result<Step> {
        while let Some(status) = outlet.export.lanes.get(self.next) {
            let (lane, absent) = (self.next, status.consumer.get().is_none());
            let (state, released) = outlet.writer.progress(lane);
            if !(released && self.audience.binary_search(&lane).is_ok() || self.failed && absent) {
                outlet.check(tidegate_shm::Target::All)?;
                if state == LaneState::Open {
                    return Ok(Step::Full(lane));
                }
                self.error.get_or_insert_with(|| outlet.why_closed(lane));
            }
            self.next += 1;
        }
        outlet.port.retire(&outlet.export);
        self.error.clone().map_or(Ok(Step::Done), Err)
    }
}

impl Finish {
    pub(super) fn new(mut waiter: Waiter, reason: Option<&str>) -> Self {
        let audience = waiter.outlet.end(reason);
        Self { waiter, progress: Progress { audience, failed: reason.is_some(), next: 0, error: None } }
    }

    /// Blocks until every consumer has read the end, or has left.
    pub fn wait(mut self) -> Result<()> {
        self.waiter.block(|outlet| self.progress.step(outlet))
    }

    /// Like [`wait`](Finish::wait), but gives [`ErrorKind::TimedOut`] after `timeout`. It can be
    /// called again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        match self.waiter.block_until(deadline_after(timeout), |outlet| self.progress.step(outlet)) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => {
                let message = format!("its consumer has not read the end within {timeout:?}");
                Err(Error::new(ErrorKind::TimedOut, message).on_channel(self.progress.next))
            }
        }
    }

    /// Stops waiting for consumers that have not come yet: they get `reason` as the producer's
    /// failure, and the memory is freed once those that did come are done.
    pub fn abort(self, reason: impl AsRef<str>) {
        self.waiter.outlet.port.withdraw(&self.waiter.outlet.export, reason.as_ref());
    }
}

impl Future for Finish {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { waiter, progress } = self.get_mut();
        waiter.poll(cx, |outlet| progress.step(outlet))
    }
}

impl fmt::Debug for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finish").field("partition", &self.waiter.outlet.export.name).finish_non_exhaustive()
    }
}
