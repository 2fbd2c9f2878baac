//! The three ways to meet backpressure: refuse, block, or leave a waker.

use std::task::{Context, Poll};
use std::time::Instant;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, Transport};

use super::writer::{PartitionWriter, WriteStep};
use crate::Wait;
use crate::probe::{Listed, PartitionProbe};
use crate::wait::{Alarm, Spin, Spun, time_until};

/// An [`PartitionWriter`], and what it takes to wait for it.
pub(crate) struct Waiter {
    pub(super) writer: PartitionWriter,
    pub(super) probe: Listed<PartitionProbe>,
    /// The subpartition whose stopwatch runs.
    blocked_on: Option<usize>,
    relay: Option<Box<dyn Send + Sync>>,
    alarm: Alarm,
}

impl Waiter {
    pub(super) fn new(writer: PartitionWriter, probe: Listed<PartitionProbe>) -> Self {
        Self { writer, probe, blocked_on: None, relay: None, alarm: Alarm::default() }
    }

    /// Takes one step, and keeps the account of time spent without room.
    fn attempt(
        &mut self,
        step: &mut impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        self.writer.retry_at = None;
        let outcome = step(&mut self.writer);
        let blocked_on =
            if let Ok(WriteStep::Full(subpartition)) = outcome { Some(subpartition) } else { None };
        if blocked_on != self.blocked_on {
            let (watches, now) = (&self.probe.backpressured, Instant::now());
            std::mem::replace(&mut self.blocked_on, blocked_on)
                .into_iter()
                .for_each(|subpartition| watches[subpartition].stop(|| now));
            blocked_on.into_iter().for_each(|subpartition| watches[subpartition].start(now));
        }
        if blocked_on.is_some() { Poll::Pending } else { Poll::Ready(outcome.map(drop)) }
    }

    pub(super) fn once(
        &mut self,
        mut step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Result<()> {
        let Poll::Ready(outcome) = self.attempt(&mut step) else {
            let full = Error::new(ErrorKind::Full, "there is no room until the consumer catches up");
            return Err(full.on_channel(self.blocked_on.unwrap_or_default()));
        };
        outcome
    }

    /// `Pending` if the deadline passes.
    pub(super) fn block_until(
        &mut self,
        deadline: Option<Instant>,
        mut step: impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        let mut outcome = self.attempt(&mut step);
        while let Some(subpartition) = self.blocked_on {
            let remote = self.writer.published.subpartitions[subpartition]
                .consumer
                .get()
                .is_some_and(|(transport, _)| *transport == Transport::Tcp);
            let spin = Spin {
                wait: Wait::Default,
                needs_io_thread: remote,
                bulk: self.writer.node.caller_driver().is_none(),
                deadline,
            };
            let ready = || {
                self.writer
                    .node
                    .caller_driver()
                    .into_iter()
                    .for_each(|caller_driver| caller_driver.drive(true));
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
            }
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
        let outcome = self.attempt_before_sleep(Some(cx), &mut step);
        if let Some(at) = self.writer.retry_at {
            self.alarm.set(&self.writer.node, self.writer.pool.shared().doorbell(), at);
        }
        outcome
    }

    fn attempt_before_sleep(
        &mut self,
        cx: Option<&mut Context<'_>>,
        step: &mut impl FnMut(&mut PartitionWriter) -> Result<WriteStep>,
    ) -> Poll<Result<()>> {
        self.writer.pool.shared().doorbell().prepare(cx.map(|cx| cx.waker()));
        let outcome = self.attempt(step);
        match outcome {
            Poll::Ready(_) => self.writer.pool.shared().doorbell().cancel(),
            Poll::Pending => self
                .writer
                .node
                .caller_driver()
                .into_iter()
                .for_each(|caller_driver| caller_driver.hand_over()),
        }
        outcome
    }
}
