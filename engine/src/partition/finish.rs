//! Waiting for a partition's consumers to read its end.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_shm::Target;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use super::backpressure::Need;
use super::waiting::Waiter;
use super::writer::{PartitionWriter, WriteStep};

/// The end of a partition, on its way to the consumers. Wait for it, or await it.
///
/// `Ok` means that every consumer has read everything. Otherwise the error is that of the first
/// subpartition whose consumer cancelled or was lost, and it comes once the others are done.
/// Dropping this withdraws nothing: the node delivers for as long as it runs.
///
/// For a [stored](crate::PartitionBuilder::store) partition, `Ok` means that all of it is durable, whether
/// or not anybody has read it. For a [shared](crate::PartitionBuilder::shared) one, it means that each subscriber
/// has read the end or has left. More can join until then, or until this is dropped and the last has left.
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
    progress: FinishProgress,
}

#[derive(Default)]
struct FinishProgress {
    /// The partition was failed, so the wait skips subpartitions that have no consumer yet.
    failed: bool,
    /// A stored partition's wait lasts while it has consumers.
    awaits_consumers: bool,
    /// A consumer has not come in time.
    has_given_up: bool,
    /// The first subpartition that is still waited for.
    next: usize,
    error: Option<Error>,
}

impl FinishProgress {
    fn step(&mut self, writer: &mut PartitionWriter) -> Result<WriteStep> {
        let is_shared = writer.pool.shared().is_shared();
        if let Some(subpartition) = is_shared.then(|| writer.published.awaited_subscriber()).flatten() {
            self.next = subpartition;
            writer.check(Target::All)?;
            writer.backpressure.refused(Target::All, Need::Record, subpartition);
            return Ok(WriteStep::Full(subpartition));
        } else if is_shared {
            // A node that stops sends its subscribers away.
            writer.check(Target::All)?;
        }
        while let Some(status) = writer.published.subpartitions.get(self.next).filter(|_| !is_shared) {
            let (subpartition, absent) = (self.next, status.consumer.get().is_none());
            let has_reader = writer.pool.has_reader(subpartition) == Ok(true);
            let read = writer.told_of_end[subpartition] && writer.pool.is_all_released(subpartition)
                || status.ending.is_finished();
            if !(read || self.failed && absent) {
                writer.check(Target::All)?;
                let error = if !has_reader {
                    writer.published.why_closed(&mut writer.pool, subpartition)
                } else if let Err(overdue) = writer.check_consumer(subpartition) {
                    self.has_given_up = true;
                    overdue
                } else {
                    writer.backpressure.refused(Target::All, Need::Record, subpartition);
                    return Ok(WriteStep::Full(subpartition));
                };
                self.error.get_or_insert(error);
            }
            self.next += 1;
        }
        writer.backpressure.served(Target::All, Need::Record);
        if self.awaits_consumers && writer.store.as_ref().is_some_and(|store| store.entry().has_consumers()) {
            return Ok(WriteStep::Full(0));
        }
        if self.has_given_up {
            writer.node.withdraw(&writer.published, "the consumer came after the consumer_timeout");
        }
        writer.node.retire(&writer.published);
        self.error.clone().map_or(Ok(WriteStep::Done), Err)
    }
}

impl Finish {
    pub(super) fn new(mut waiter: Waiter, reason: Option<&str>) -> Self {
        if let Ok(writer) = waiter.own_writer() {
            writer.end(reason);
        }
        Self { waiter, progress: FinishProgress { failed: reason.is_some(), ..Default::default() } }
    }

    /// Makes a stored partition wait for the consumers that it has, too.
    pub(crate) fn and_consumers(mut self) -> Self {
        self.progress.awaits_consumers = true;
        self
    }

    /// Blocks until every consumer has read the end, or has left.
    pub fn wait(mut self) -> Result<()> {
        self.waiter.block(|writer| self.progress.step(writer))
    }

    /// Like [`wait`](Finish::wait), but gives [`ErrorKind::TimedOut`] after `timeout`. It can be
    /// called again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        match self.waiter.block_for(timeout, |writer| self.progress.step(writer)) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => {
                let message = format!("its consumer has not read the end within {timeout:?}");
                Err(Error::new(ErrorKind::TimedOut, message).on_channel(self.progress.next))
            }
        }
    }

    /// Stops waiting for consumers that have not come yet: they get `reason` as the producer's
    /// failure, and the memory is freed once those that did come are done.
    pub fn abort(mut self, reason: impl AsRef<str>) {
        if let Ok(writer) = self.waiter.own_writer() {
            writer.node.withdraw(&writer.published, reason.as_ref());
        }
    }
}

impl Future for Finish {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { waiter, progress } = self.get_mut();
        waiter.poll(cx, |writer| progress.step(writer))
    }
}

impl fmt::Debug for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finish")
            .field("partition", &self.waiter.writer.published.name)
            .finish_non_exhaustive()
    }
}
