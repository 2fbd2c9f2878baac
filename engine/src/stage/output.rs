//! A stage's partition, whose writes never wait.

use std::collections::BTreeSet;
use std::fmt;
use std::task::{Context, Poll, Waker, ready};

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use crate::input::{OutputQueue, Recipient, SavedOutput, Unsent, UnsentRecord};
use crate::{Destination, Element, Event, Key, KeyGroups, Partition, PartitionMetrics, Record};

/// How far the events that the stage passes on may take a queue past its bound.
const EVENT_RESERVE_BYTES: usize = 1 << 20;

/// A [`Partition`] of a [`Stage`](crate::Stage). What finds no room waits in a queue on the heap,
/// and the stage sends it, in order, before it gives more records, watermarks or timers. So the queue
/// holds what the application wrote for one item.
///
/// The queue holds at most the input's [`max_state_bytes`](crate::InputBuilder::max_state_bytes).
/// A write past that is refused with [`Full`](ErrorKind::Full).
pub struct Output {
    partition: Partition,
    queue: OutputQueue,
    max_queued_bytes: usize,
    /// How much of the queue's first record has been written, if it goes in parts.
    written_bytes: usize,
    /// The payload that was queued and is not in the node's `copied_bytes` yet.
    uncounted_bytes: usize,
    flush_when_sent: bool,
    /// Who has been sent `EndOfData`, and so takes no more records.
    ended: BTreeSet<Recipient>,
    /// The last barrier that the partition has taken.
    pub(super) sent_barrier: Option<u64>,
    /// The failure of a queued write, for the stage's next read.
    error: Option<Error>,
}

impl Output {
    pub(super) fn new(partition: Partition, restored: Vec<Unsent>, max_queued_bytes: usize) -> Self {
        let mut queue = OutputQueue::default();
        if partition.append_point(0).is_some_and(|point| point.barrier.is_some()) {
            // A stage starts active, and its log may end idle.
            queue.push(Unsent::Event(None, Event::Active));
        }
        restored.into_iter().for_each(|entry| queue.push(entry));
        let flush_when_sent = !queue.is_empty();
        Self {
            partition,
            queue,
            max_queued_bytes,
            written_bytes: 0,
            uncounted_bytes: 0,
            flush_when_sent,
            ended: BTreeSet::new(),
            sent_barrier: None,
            error: None,
        }
    }

    /// Writes a record or an event to a subpartition, to the next in turn, or to all. It never waits.
    /// A barrier is refused, as the stage passes those on itself. So is a record after [`Event::EndOfData`],
    /// as the final checkpoint would not cover it.
    /// Records are taken again once a channel has been added to the input.
    #[inline]
    pub fn send<'a>(&mut self, to: impl Into<Destination>, element: impl Into<Element<'a>>) -> Result<()> {
        let (to, element) = (self.partition.resolve(to.into()), element.into());
        match element {
            Element::Event(Event::Barrier(_)) => {
                Err(Error::invalid("a stage passes on the barriers of its input, and takes no other"))
            }
            Element::Event(Event::EndOfData) => {
                self.write_or_queue(to, element, self.max_queued_bytes).map(|()| _ = self.ended.insert(to))
            }
            Element::Record(_) if !self.ended.is_empty() && self.has_ended_for(to) => Err(Error::invalid(
                "a record cannot follow `EndOfData`, as the final checkpoint would not cover it; write it \
                 at the input's `EndOfData` at the latest",
            )),
            _ => self.write_or_queue(to, element, self.max_queued_bytes),
        }
    }

    /// Writes to the subpartition that owns `key`.
    #[inline]
    pub fn write_keyed<'r>(&mut self, key: impl Key, record: impl Into<Record<'r>>) -> Result<()> {
        self.send(self.key_groups().subpartition(key), record.into())
    }

    /// As [`Partition::key_groups`].
    #[inline]
    pub fn key_groups(&self) -> KeyGroups {
        self.partition.key_groups()
    }

    /// Makes every record so far visible to its consumer: now, or when it has left the queue.
    pub fn flush(&mut self) {
        self.partition.flush();
        self.flush_when_sent = !self.queue.is_empty();
    }

    /// The memory that its queue takes. It is 0 while the consumers keep up.
    pub fn queued_bytes(&self) -> usize {
        self.queue.size_bytes()
    }

    /// A snapshot of its partition.
    pub fn metrics(&self) -> PartitionMetrics {
        self.partition.metrics()
    }

    #[cold]
    fn has_ended_for(&self, to: Recipient) -> bool {
        to.is_none() || self.ended.contains(&None) || self.ended.contains(&to)
    }

    /// The data of the stage's input has ended, or a new channel has brought more.
    pub(super) fn set_data_ended(&mut self, has_ended: bool) {
        _ = if has_ended { self.ended.insert(None) } else { self.ended.remove(&None) };
    }

    #[inline]
    fn write_or_queue(&mut self, to: Recipient, element: Element<'_>, max_bytes: usize) -> Result<()> {
        if self.queue.is_empty() {
            match self.partition.send(to.map_or(Destination::All, Destination::from), element).try_now() {
                // A record that is too large for one step goes in parts, from the queue.
                Err(error) if matches!(error.kind(), ErrorKind::Full | ErrorKind::RecordTooLarge) => {}
                outcome => return outcome,
            }
        }
        self.enqueue(to, element, max_bytes)
    }

    #[inline(never)]
    fn enqueue(&mut self, to: Recipient, element: Element<'_>, max_bytes: usize) -> Result<()> {
        self.partition.check_element(to, element)?;
        let len = if let Element::Record(record) = element { record.len() } else { 0 };
        self.check_bound(len, max_bytes)?;
        self.uncounted_bytes += len;
        match element {
            Element::Event(event) => self.queue.push(Unsent::Event(to, event.clone())),
            // During a long burst, send what the consumers have made room for meanwhile.
            Element::Record(record) if self.queue.push_record(to, &record) => self.send_queued(Waker::noop()),
            Element::Record(_) => {}
        }
        Ok(())
    }

    /// An empty queue takes a record of any size.
    fn check_bound(&self, more_bytes: usize, max_bytes: usize) -> Result<()> {
        if self.queue.is_empty() || self.queue.size_bytes() + more_bytes <= max_bytes {
            return Ok(());
        }
        let limit = self.max_queued_bytes;
        Err(Error::new(ErrorKind::Full, format!("more than `max_state_bytes` ({limit}) would wait for room")))
    }

    /// Sends an event of the stage's input to every subpartition. If it is a barrier that
    /// `may_overtake`, this returns what it overtook.
    pub(super) fn pass_on(&mut self, event: &Event, may_overtake: bool) -> Result<SavedOutput> {
        let max_bytes = self.max_queued_bytes.saturating_add(EVENT_RESERVE_BYTES);
        let mut saved = SavedOutput { subpartitions: self.partition.subpartitions(), entries: Vec::new() };
        let is_barrier = matches!(event, Event::Barrier(_));
        if is_barrier && !may_overtake {
            // Every barrier leaves from the queue, where `sent_barrier` is set.
            self.enqueue(None, event.into(), max_bytes)?;
            self.send_queued(Waker::noop());
            return Ok(saved);
        } else if !is_barrier && !matches!(event, Event::CancelCheckpoint(_)) {
            return self.write_or_queue(None, event.into(), max_bytes).map(|()| saved);
        }
        self.check_bound(0, max_bytes)?;
        if self.queue.push_ahead(event.clone()) {
            // The event makes the consumers discard a record that is half sent.
            self.written_bytes = 0;
            if is_barrier {
                saved.entries = self.queue.overtaken();
            }
        }
        Ok(saved)
    }

    #[inline]
    pub(super) fn is_backed_up(&self) -> bool {
        !self.queue.is_empty() || self.error.is_some()
    }

    /// Sends what has room. After `Pending`, `waker` is woken when more may have. An error costs
    /// only the record or the event that it came from.
    pub(super) fn poll_sent(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.send_queued(waker);
        match self.error.take() {
            Some(error) => Poll::Ready(Err(error)),
            None if self.queue.is_empty() => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    }

    fn send_queued(&mut self, waker: &Waker) {
        self.partition.count_copy(std::mem::take(&mut self.uncounted_bytes));
        while self.error.is_none() && !self.queue.is_empty() {
            let Poll::Ready(outcome) = self.send_front(&mut Context::from_waker(waker)) else { break };
            self.error = outcome.err();
        }
        if self.flush_when_sent {
            self.flush();
        }
    }

    /// Sends the queue's first entry, or as many of its records as have room.
    fn send_front(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { partition, queue, written_bytes, sent_barrier, .. } = self;
        let block = match queue.front() {
            None => return Poll::Ready(Ok(())),
            Some(Unsent::Records(block)) => &block[..],
            Some(Unsent::Event(to, event)) => {
                let outcome = ready!(partition.poll_element(cx, *to, event.into(), &mut 0));
                if let (Event::Barrier(barrier), Ok(())) = (event, &outcome) {
                    *sent_barrier = Some(barrier.id());
                }
                queue.pop();
                return Poll::Ready(outcome);
            }
        };
        let (mut rest, mut sent_bytes, mut outcome) = (block, 0, Poll::Ready(Ok(())));
        while matches!(outcome, Poll::Ready(Ok(())))
            && let Some(next) = UnsentRecord::split_off(&mut rest)
        {
            outcome = partition.poll_element(cx, next.to, next.record().into(), written_bytes);
            if outcome.is_ready() {
                (sent_bytes, *written_bytes) = (block.len() - rest.len(), 0);
            }
        }
        queue.consume(sent_bytes);
        outcome
    }

    pub(super) fn store(&self) -> Option<&tidegate_transport::store::RunningStore> {
        self.partition.store()
    }

    pub(super) fn into_partition(self) -> Partition {
        self.partition
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output")
            .field("partition", &self.partition)
            .field("queued_bytes", &self.queued_bytes())
            .finish_non_exhaustive()
    }
}
