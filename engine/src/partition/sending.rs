//! [`Sending`]: a write of a record or an event, for which the caller chooses how to wait.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_shm::Target;
use tidegate_transport::{Error, ErrorExt, Result};

use super::record::Record;
use super::round_robin::RoundRobin;
use super::waiting::{Waiter, outlined};
use super::writer::{PartitionWriter, WriteStep};
use crate::Event;

/// Where [`Partition::send`](crate::Partition::send) writes. A number converts into that subpartition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// One subpartition. For a key, ask [`Partition::key_groups`](crate::Partition::key_groups).
    Subpartition(usize),
    /// The next in turn. The turn passes unless the write finds no room.
    RoundRobin,
    /// Every subpartition that is still open, or none.
    All,
}

impl From<usize> for Destination {
    #[inline]
    fn from(subpartition: usize) -> Self {
        Self::Subpartition(subpartition)
    }
}

/// What [`Partition::send`](crate::Partition::send) writes. Bytes, a [`Record`] and an [`Event`] all convert into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Element<'a> {
    /// A record.
    Record(Record<'a>),
    /// An event. It follows the records so far, and flushes them.
    Event(&'a Event),
}

impl<'a, R: Into<Record<'a>>> From<R> for Element<'a> {
    #[inline]
    fn from(record: R) -> Self {
        Self::Record(record.into())
    }
}

impl<'a> From<&'a Event> for Element<'a> {
    fn from(event: &'a Event) -> Self {
        Self::Event(event)
    }
}

/// A write that has not happened yet. If it is dropped, times out or is refused, the consumer gets
/// nothing of it.
#[must_use = "nothing is written until this is waited for, tried or awaited"]
pub struct Sending<'a> {
    waiter: &'a mut Waiter,
    write: PendingWrite<'a>,
    /// Set for a round-robin write, which advances it when it is done.
    round_robin: Option<&'a mut RoundRobin>,
}

pub(super) struct PendingWrite<'a> {
    pub(super) target: Target,
    pub(super) element: Element<'a>,
    pub(super) written_bytes: usize,
}

impl PendingWrite<'_> {
    /// The hot path. False if the write needs [`PendingWrite::step`].
    #[inline(always)]
    pub(super) fn append(&self, writer: &mut PartitionWriter) -> bool {
        matches!(&self.element, Element::Record(record) if self.written_bytes == 0 && writer.append(self.target, record))
    }

    pub(super) fn step(&mut self, writer: &mut PartitionWriter, may_go_in_parts: bool) -> Result<WriteStep> {
        match self.element {
            Element::Record(record) => {
                writer.write(self.target, &record, may_go_in_parts.then_some(&mut self.written_bytes))
            }
            Element::Event(Event::Barrier(_)) if self.target != Target::All => {
                Err(Error::invalid("a barrier goes to every subpartition: use `emit`"))
            }
            Element::Event(event) => writer.write_event(self.target, event.encode()?.raw()),
        }
    }
}

impl<'a> Sending<'a> {
    #[inline]
    pub(super) fn new(
        waiter: &'a mut Waiter,
        round_robin: &'a mut RoundRobin,
        to: Destination,
        element: Element<'a>,
    ) -> Self {
        let (target, round_robin) = match to {
            Destination::Subpartition(subpartition) => (Target::Subpartition(subpartition), None),
            Destination::RoundRobin => {
                (Target::Subpartition(round_robin.next_open(&waiter.writer.pool)), Some(round_robin))
            }
            Destination::All => (Target::All, None),
        };
        Self { waiter, write: PendingWrite { target, element, written_bytes: 0 }, round_robin }
    }

    /// Blocks until it is written.
    #[inline]
    pub fn wait(mut self) -> Result<()> {
        let outcome = self.run(|waiter, write| Poll::Ready(waiter.block(|writer| write.step(writer, true))));
        self.waiter.or_full(outcome)
    }

    /// Like [`wait`](Self::wait), but gives [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    /// Then it can be called again, and a record that goes in parts goes on where it stopped.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        let outcome = self.run(|waiter, write| waiter.block_for(timeout, |writer| write.step(writer, true)));
        self.waiter.or_timed_out(outcome, timeout)
    }

    /// Writes it whole now, or gives [`ErrorKind::Full`](crate::ErrorKind::Full), as
    /// [`Partition::try_write`](crate::Partition::try_write) does.
    #[inline]
    pub fn try_now(mut self) -> Result<()> {
        let outcome = self.run(|waiter, write| waiter.try_once(|writer| write.step(writer, false)));
        self.waiter.or_full(outcome)
    }

    /// Whether some parts of a large record have been sent, which dropping this would waste.
    pub fn is_partly_written(&self) -> bool {
        self.write.written_bytes > 0
    }

    #[inline(always)]
    fn run(
        &mut self,
        slow_path: impl FnOnce(&mut Waiter, &mut PendingWrite<'_>) -> Poll<Result<()>>,
    ) -> Poll<Result<()>> {
        let (waiter, write) = (&mut *self.waiter, &mut self.write);
        let outcome = if write.append(&mut waiter.writer) {
            Poll::Ready(Ok(()))
        } else {
            outlined(|| slow_path(waiter, write))
        };
        if let Some(round_robin) = &mut self.round_robin
            && outcome.is_ready()
        {
            round_robin.advance();
        }
        outcome
    }
}

impl Future for Sending<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().run(|waiter, write| waiter.poll(cx, |writer| write.step(writer, true)))
    }
}

impl fmt::Debug for Sending<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sending")
            .field("partition", &self.waiter.writer.published.name)
            .finish_non_exhaustive()
    }
}
