//! The three ways to meet backpressure: refuse, block, or leave a waker.

use std::task::{Context, Poll};
use std::time::Instant;

use tidegate_transport::{Error, ErrorKind, Result, Transport};

use super::outlet::{Outlet, Step};
use crate::Wait;
use crate::probe::{Listed, PartitionProbe};
use crate::wait::{Alarm, Spin, Spun, time_until};

/// An [`Outlet`], and what it takes to wait for it.
pub(crate) struct Waiter {
    pub(super) outlet: Outlet,
    pub(super) probe: Listed<PartitionProbe>,
    /// The subpartition whose stopwatch runs.
    blocked_on: Option<usize>,
    relay: Option<Box<dyn Send + Sync>>,
    alarm: Alarm,
}

impl Waiter {
    pub(super) fn new(outlet: Outlet, probe: Listed<PartitionProbe>) -> Self {
        Self { outlet, probe, blocked_on: None, relay: None, alarm: Alarm::default() }
    }

    /// Takes one step, and keeps the account of time spent without room.
    fn attempt(&mut self, step: &mut impl FnMut(&mut Outlet) -> Result<Step>) -> Poll<Result<()>> {
        self.outlet.retry_at = None;
        let outcome = step(&mut self.outlet);
        let blocked_on = if let Ok(Step::Full(lane)) = outcome { Some(lane) } else { None };
        if blocked_on != self.blocked_on {
            let (watches, now) = (&self.probe.backpressured, Instant::now());
            std::mem::replace(&mut self.blocked_on, blocked_on)
                .into_iter()
                .for_each(|lane| watches[lane].stop(|| now));
            blocked_on.into_iter().for_each(|lane| watches[lane].start(now));
        }
        if blocked_on.is_some() { Poll::Pending } else { Poll::Ready(outcome.map(drop)) }
    }

    pub(super) fn once(&mut self, mut step: impl FnMut(&mut Outlet) -> Result<Step>) -> Result<()> {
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
        mut step: impl FnMut(&mut Outlet) -> Result<Step>,
    ) -> Poll<Result<()>> {
        let mut outcome = self.attempt(&mut step);
        while let Some(lane) = self.blocked_on {
            let remote = self.outlet.export.lanes[lane]
                .consumer
                .get()
                .is_some_and(|(transport, _)| *transport == Transport::Tcp);
            let spin = Spin {
                wait: Wait::Default,
                needs_io_thread: remote,
                bulk: self.outlet.port.assist().is_none(),
                deadline,
            };
            let ready = || {
                self.outlet.port.assist().into_iter().for_each(|assist| assist.drive(true));
                outcome = self.attempt(&mut step);
                outcome.is_ready()
            };
            if spin.until(ready, drop) != Spun::Sleep {
                break;
            }
            outcome = self.attempt_before_sleep(None, &mut step);
            if outcome.is_pending() {
                let until = deadline.into_iter().chain(self.outlet.retry_at).min();
                self.outlet.writer.source().bell().wait(time_until(until));
            }
        }
        outcome
    }

    pub(super) fn block(&mut self, step: impl FnMut(&mut Outlet) -> Result<Step>) -> Result<()> {
        let Poll::Ready(outcome) = self.block_until(None, step) else { unreachable!("there is no deadline") };
        outcome
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut step: impl FnMut(&mut Outlet) -> Result<Step>,
    ) -> Poll<Result<()>> {
        if let Poll::Ready(outcome) = self.attempt(&mut step) {
            return Poll::Ready(outcome);
        }
        self.relay.get_or_insert_with(|| self.outlet.port.relay(self.outlet.writer.source().bell()));
        let outcome = self.attempt_before_sleep(Some(cx), &mut step);
        if let Some(at) = self.outlet.retry_at {
            self.alarm.set(&self.outlet.port, self.outlet.writer.source().bell(), at);
        }
        outcome
    }

    fn attempt_before_sleep(
        &mut self,
        cx: Option<&mut Context<'_>>,
        step: &mut impl FnMut(&mut Outlet) -> Result<Step>,
    ) -> Poll<Result<()>> {
        self.outlet.writer.source().bell().prepare(cx.map(|cx| cx.waker()));
        let outcome = self.attempt(step);
        match outcome {
            Poll::Ready(_) => self.outlet.writer.source().bell().cancel(),
            Poll::Pending => self.outlet.port.assist().into_iter().for_each(|assist| assist.hand_over()),
        }
        outcome
    }
}
