//! What a write does when there is no room: return `Full`, block the thread, or register a task's waker.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tidegate_shm::{Awaited, ProcessBound, Spin, Spun};
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, Transport, check_origin};

use super::writer::{PartitionWriter, WriteStep};
use crate::wait::{Alarm, deadline_after, time_until};

/// A [`PartitionWriter`], and the state for waiting until it has room. Its methods take a `step`, which
/// is one attempt at a write.
pub(crate) struct Waiter {
    pub(super) writer: ProcessBound<PartitionWriter>,
    /// The subpartition that the last step found full.
    blocked_on: Option<usize>,
    /// An event loop watches the doorbell, so a refused call must leave that armed.
    pub(super) watched: bool,
    /// While it lives, the control thread wakes this writer's task for consumers in other processes.
    relay: ProcessBound<Option<Box<dyn Send + Sync>>>,
    alarm: ProcessBound<Alarm>,
}

impl Waiter {
    pub(super) fn new(writer: PartitionWriter) -> Self {
        Self {
            writer: ProcessBound::new(writer),
            blocked_on: None,
            watched: false,
            relay: ProcessBound::new(None),
            alarm: ProcessBound::new(Alarm::default()),
        }
    }

    /// The writer, except in a forked child. Only the hot path may go without this check.
    #[inline]
    pub(super) fn own_writer(&mut self) -> Result<&mut PartitionWriter> {
        check_origin(self.writer.origin()).map(|()| &mut *self.writer)
    }

    fn attempt(
        &mut self,
        step: &mut impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        self.writer.retry_at = None;
        let outcome = self.own_writer().and_then(step);
        self.blocked_on =
            if let Ok(WriteStep::Full(subpartition)) = outcome { Some(subpartition) } else { None };
        if self.blocked_on.is_some() { Poll::Pending } else { Poll::Ready(outcome.map(drop)) }
    }

    /// `Pending` if there is no room now.
    pub(super) fn try_once(
        &mut self,
        mut step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        match self.attempt(&mut step) {
            Poll::Pending if self.watched => self.attempt_before_sleep(None, &mut step),
            outcome => outcome,
        }
    }

    pub(super) fn once(&mut self, step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>) -> Result<()> {
        let outcome = self.try_once(step);
        self.or_full(outcome)
    }

    #[inline]
    pub(super) fn or_full(&self, outcome: Poll<Result<()>>) -> Result<()> {
        let Poll::Ready(outcome) = outcome else {
            let full = Error::new(ErrorKind::Full, "there is no room until the consumer catches up");
            return Err(full.on_channel(self.blocked_on.unwrap_or_default()));
        };
        outcome
    }

    #[inline]
    pub(super) fn or_timed_out(&self, outcome: Poll<Result<()>>, timeout: Duration) -> Result<()> {
        let Poll::Ready(outcome) = outcome else {
            let late =
                Error::new(ErrorKind::TimedOut, format!("the consumer made no room within {timeout:?}"));
            return Err(late.on_channel(self.blocked_on.unwrap_or_default()));
        };
        outcome
    }

    /// `Pending` if `timeout` passes.
    pub(super) fn block_for(
        &mut self,
        timeout: Duration,
        step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        self.block_until(deadline_after(timeout), step)
    }

    /// `Pending` if the deadline passes.
    fn block_until(
        &mut self,
        deadline: Option<Instant>,
        mut step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        let (mut outcome, mut slept) = (self.attempt(&mut step), false);
        while let Some(subpartition) = self.blocked_on {
            let remote = self.writer.published.subpartitions[subpartition]
                .consumer
                .get()
                .is_some_and(|peer| peer.transport == Transport::Tcp);
            let awaited = if remote { Awaited::Stream } else { Awaited::Memory };
            let spin = Spin { awaited, never_sleeps: false, deadline };
            let ready = || {
                outcome = self.attempt(&mut step);
                outcome.is_ready()
            };
            if spin.until(ready, drop) != Spun::Sleep {
                break;
            }
            outcome = self.attempt_before_sleep(None, &mut step);
            if outcome.is_pending() {
                let until = deadline.into_iter().chain(self.writer.retry_at).min();
                self.writer.pool.shared().doorbell().wait(time_until(until));
                slept = true;
            }
        }
        if self.watched && outcome.is_pending() {
            outcome = self.attempt_before_sleep(None, &mut step);
        }
        // The sleep may have consumed a wake-up that was meant for the event loop.
        if slept && self.watched {
            self.writer.pool.shared().doorbell().ring_always();
        }
        outcome
    }

    pub(super) fn block(
        &mut self,
        step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Result<()> {
        let Poll::Ready(outcome) = self.block_until(None, step) else { unreachable!("there is no deadline") };
        outcome
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        if let Poll::Ready(outcome) = self.attempt(&mut step) {
            return Poll::Ready(outcome);
        }
        self.relay.get_or_insert_with(|| self.writer.node.relay(self.writer.pool.shared().doorbell()));
        self.attempt_before_sleep(Some(cx), &mut step)
    }

    /// Arms the doorbell and tries once more, so that no release between the two is missed.
    fn attempt_before_sleep(
        &mut self,
        cx: Option<&mut Context<'_>>,
        step: &mut impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        let sleeps_elsewhere = cx.is_some() || self.watched;
        self.writer.pool.shared().doorbell().prepare(cx.map(|cx| cx.waker()));
        let outcome = self.attempt(step);
        if let Some(at) = self.writer.retry_at.filter(|_| sleeps_elsewhere) {
            self.alarm.set(&self.writer.node, self.writer.pool.shared().doorbell(), at);
        }
        // An event loop may still be waiting to retry an earlier write, so its doorbell stays armed.
        if outcome.is_ready() && !self.watched {
            self.writer.pool.shared().doorbell().cancel();
        }
        outcome
    }
}

/// Keeps a slow path out of the caller's loop.
#[cold]
#[inline(never)]
pub(super) fn outlined<T>(slow_path: impl FnOnce() -> T) -> T {
    slow_path()
}
