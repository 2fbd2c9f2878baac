//! A partition as a `Sink`.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_sink::Sink;
use tidegate_shm::Target;
use tidegate_transport::{Error, ErrorExt, Result};

use super::{Finish, Partition, Record};

impl Partition {
    /// The partition as a `Sink` of subpartitions and records.
    pub fn into_sink<B: AsRef<[u8]>>(self) -> PartitionSink<B> {
        PartitionSink { partition: Some(self), waiting: None, finish: None }
    }
}

/// A partition as a `Sink` of `(subpartition, record)`, on any executor.
///
/// `feed` writes a record, `send` also flushes, and `close` finishes the partition and waits for
/// its consumers. Dropping the sink before that fails its channels.
///
/// The sink holds at most one record that has no room yet. It is written exactly once, by whatever
/// call comes next, even if the `send` that brought it was dropped. An error costs only that
/// record: the other subpartitions go on.
///
/// ```
/// use futures_util::SinkExt;
/// # use tidegate::{Address, Message, Node};
/// # let node = Node::builder().start()?;
/// let mut sink = node.partition("lines").open()?.into_sink();
/// futures_executor::block_on(sink.send((0, "to subpartition 0")))?;
/// # let mut gate = node.gate().channel(Address::this_node(), "lines", 0).open()?;
/// # assert!(matches!(gate.next_message()?, Some(Message::Record { bytes, .. }) if bytes == "to subpartition 0"));
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct PartitionSink<B> {
    /// `None` once it is closed.
    partition: Option<Partition>,
    waiting: Option<PendingRecord<B>>,
    finish: Option<Finish>,
}

struct PendingRecord<B> {
    subpartition: usize,
    record: B,
    written_bytes: usize,
}

// A waiting record is never pinned.
impl<B> Unpin for PartitionSink<B> {}

impl<B: AsRef<[u8]>> PartitionSink<B> {
    /// The partition, for events and broadcasts, once every record so far is written.
    pub async fn partition_mut(&mut self) -> Result<&mut Partition> {
        poll_fn(|cx| self.poll_written(cx)).await?;
        self.open()
    }

    fn open(&mut self) -> Result<&mut Partition> {
        self.partition.as_mut().ok_or_else(|| Error::invalid("the sink is closed"))
    }

    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (Some(partition), Some(waiting)) = (&mut self.partition, &mut self.waiting) else {
            return Poll::Ready(Ok(()));
        };
        let (target, record) = (Target::Subpartition(waiting.subpartition), Record::from(&waiting.record));
        let written_bytes = &mut waiting.written_bytes;
        let outcome =
            ready!(partition.waiter.poll(cx, |writer| writer.write(target, &record, Some(written_bytes))));
        self.waiting = None;
        Poll::Ready(outcome)
    }
}

impl<B: AsRef<[u8]>> Sink<(usize, B)> for PartitionSink<B> {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_written(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, (subpartition, record): (usize, B)) -> Result<()> {
        if self.waiting.is_some() {
            return Err(Error::invalid("the sink is not ready: call poll_ready first"));
        }
        if self.open()?.waiter.writer.append(Target::Subpartition(subpartition), &Record::from(&record)) {
            return Ok(());
        }
        // Written now if at all possible, so that the flush interval holds for a silent caller.
        self.waiting = Some(PendingRecord { subpartition, record, written_bytes: 0 });
        match self.poll_written(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Ok(()),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let written = self.poll_written(cx);
        // One full subpartition does not keep the others' records back.
        self.partition.iter_mut().for_each(Partition::flush);
        written
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if let Some(partition) = self.partition.take() {
            self.finish = Some(partition.finish());
        }
        Pin::new(self.finish.as_mut().expect("a closed sink has its finish")).poll(cx)
    }
}

impl<B> fmt::Debug for PartitionSink<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartitionSink").field("partition", &self.partition).finish_non_exhaustive()
    }
}
