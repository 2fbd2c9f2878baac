//! The producer's API. Each call tries the hot path, and otherwise hands a step of the
//! [`writer`] to one of the three ways of [`waiting`].

mod builder;
mod claim;
mod finish;
mod record;
mod sink;
mod waiting;
mod writer;

use std::fmt;
use std::future::poll_fn;

use tidegate_shm::Target;
use tidegate_transport::record::stride;
use tidegate_transport::{Error, ErrorExt, Result};

pub use builder::{Flush, PartitionBuilder};
pub use claim::Claim;
pub use finish::Finish;
pub use record::Record;
pub use sink::PartitionSink;

use crate::{Event, Key, KeyGroups, PartitionMetrics};
use waiting::Waiter;
use writer::PLAIN;

/// One producer's output: a subpartition for each consumer, all in one pool of shared memory.
///
/// Most calls come in three forms, which differ only under backpressure: the plain one blocks,
/// `try_` gives [`ErrorKind::Full`](crate::ErrorKind::Full) and writes nothing, and `_async` waits
/// on any executor. Dropping such a future before it completes writes nothing either.
///
/// If a consumer has cancelled or is lost, writing to its subpartition fails, at the latest when
/// its buffer is full, and the others go on. Broadcasts and events skip it, and fail only when no
/// consumer is left. Dropping the partition without [`finish`](Self::finish) fails its channels.
///
/// ```
/// use tidegate::{Event, Node, Record};
///
/// let node = Node::builder().start()?;
/// let mut clicks = node.partition("clicks").subpartitions(4).open()?;
/// clicks.write(2, b"to one consumer")?;
/// clicks.write_keyed("user-17", Record::new(b"to its owner").with_timestamp(1_000))?;
/// clicks.broadcast(b"to all")?;
/// clicks.emit(&Event::Watermark(1_000))?;
/// let finish = clicks.finish();
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Partition {
    waiter: Waiter,
    key_groups: KeyGroups,
    next_in_turn: usize,
}

impl Partition {
    /// The number of subpartitions.
    #[inline]
    pub fn subpartitions(&self) -> usize {
        self.key_groups.consumers()
    }

    /// Writes one record, of any size up to the node's limit.
    #[inline(always)]
    pub fn write<'r>(&mut self, subpartition: usize, record: impl Into<Record<'r>>) -> Result<()> {
        self.put(Target::Subpartition(subpartition), record.into())
    }

    /// Writes one record whole, or not at all. One over
    /// [`max_reserve_bytes`](PartitionBuilder::max_reserve_bytes) is refused if it would have to span buffers.
    #[inline(always)]
    pub fn try_write<'r>(&mut self, subpartition: usize, record: impl Into<Record<'r>>) -> Result<()> {
        self.try_put(Target::Subpartition(subpartition), record.into())
    }

    /// [`write`](Self::write) for a task.
    pub async fn write_async<'r>(
        &mut self,
        subpartition: usize,
        record: impl Into<Record<'r>>,
    ) -> Result<()> {
        self.put_async(Target::Subpartition(subpartition), record.into()).await
    }

    /// Writes all `parts` as one record.
    #[inline]
    pub fn write_vectored(&mut self, subpartition: usize, parts: &[&[u8]]) -> Result<()> {
        self.write(subpartition, Record::vectored(parts))
    }

    /// Writes to each subpartition in turn.
    #[inline(always)]
    pub fn write_round_robin<'r>(&mut self, record: impl Into<Record<'r>>) -> Result<()> {
        let turn = self.next_in_turn;
        self.next_in_turn = if turn + 1 == self.subpartitions() { 0 } else { turn + 1 };
        self.write(turn, record)
    }

    /// Writes to the subpartition that owns `key`.
    #[inline]
    pub fn write_keyed<'r>(&mut self, key: impl Key, record: impl Into<Record<'r>>) -> Result<()> {
        self.write(self.key_groups.subpartition(key), record)
    }

    /// What [`write_keyed`](Self::write_keyed) goes by, to choose a subpartition for other calls.
    pub fn key_groups(&self) -> KeyGroups {
        self.key_groups
    }

    /// Writes one record for every consumer. They all read the same copy.
    #[inline]
    pub fn broadcast<'r>(&mut self, record: impl Into<Record<'r>>) -> Result<()> {
        self.put(Target::All, record.into())
    }

    /// [`broadcast`](Self::broadcast) to all, or to none.
    #[inline]
    pub fn try_broadcast<'r>(&mut self, record: impl Into<Record<'r>>) -> Result<()> {
        self.try_put(Target::All, record.into())
    }

    /// [`broadcast`](Self::broadcast) for a task.
    pub async fn broadcast_async<'r>(&mut self, record: impl Into<Record<'r>>) -> Result<()> {
        self.put_async(Target::All, record.into()).await
    }

    /// Takes room for a record of `len` bytes, up to
    /// [`max_reserve_bytes`](PartitionBuilder::max_reserve_bytes), to fill in place.
    #[inline(always)]
    pub fn reserve(&mut self, subpartition: usize, len: usize) -> Result<Claim<'_>> {
        self.claim(subpartition, len, move |waiter| waiter.block(|writer| writer.prepare(subpartition, len)))
    }

    /// [`reserve`](Self::reserve) without waiting.
    #[inline(always)]
    pub fn try_reserve(&mut self, subpartition: usize, len: usize) -> Result<Claim<'_>> {
        self.claim(subpartition, len, move |waiter| waiter.once(|writer| writer.prepare(subpartition, len)))
    }

    /// [`reserve`](Self::reserve) for a task.
    pub async fn reserve_async(&mut self, subpartition: usize, len: usize) -> Result<Claim<'_>> {
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.prepare(subpartition, len))).await?;
        self.claim(subpartition, len, |_| Ok(()))
    }

    /// Sends `event` to all subpartitions or to none, after the records so far, and flushes.
    ///
    /// Barriers and cancel markers wait only when 14 of them are unread beyond a full channel, or
    /// when the unread payloads come to 64 KiB.
    pub fn emit(&mut self, event: &Event) -> Result<()> {
        let event = event.encode()?;
        self.waiter
            .block(|writer| writer.write_event(Target::All, event.raw()))
            .map(|()| self.waiter.writer.drive())
    }

    /// [`emit`](Self::emit) without waiting.
    pub fn try_emit(&mut self, event: &Event) -> Result<()> {
        let event = event.encode()?;
        self.waiter.once(|writer| writer.write_event(Target::All, event.raw()))
    }

    /// [`emit`](Self::emit) for a task.
    pub async fn emit_async(&mut self, event: &Event) -> Result<()> {
        let event = event.encode()?;
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.write_event(Target::All, event.raw()))).await
    }

    /// Sends `event` to one subpartition, after its records so far, and flushes that. A barrier
    /// is refused, as it must enter all subpartitions or none.
    pub fn emit_to(&mut self, subpartition: usize, event: &Event) -> Result<()> {
        if matches!(event, Event::Barrier(_)) {
            return Err(Error::invalid("a barrier goes to every subpartition: use `emit`"));
        }
        let event = event.encode()?;
        self.waiter.block(|writer| writer.write_event(Target::Subpartition(subpartition), event.raw()))
    }

    /// Makes every record so far visible to its consumer. It never waits.
    #[inline]
    pub fn flush(&mut self) {
        (0..self.subpartitions()).for_each(|subpartition| self.waiter.writer.pool.flush(subpartition));
        self.waiter.writer.drive();
    }

    /// Whether `subpartition` takes its [overdraft](PartitionBuilder::overdraft_bytes) now, without a
    /// wait. Also true if writing would fail at once. The subpartitions share that reserve, so ask
    /// again after writing to another.
    pub fn has_room(&mut self, subpartition: usize) -> bool {
        !self
            .waiter
            .once(|writer| writer.room(subpartition))
            .is_err_and(|error| error.kind() == crate::ErrorKind::Full)
    }

    /// Waits until [`has_room`](Self::has_room). It fails if writing would.
    pub async fn room_async(&mut self, subpartition: usize) -> Result<()> {
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.room(subpartition))).await
    }

    /// Ends every channel after its last record. It never waits, so a thread can end several
    /// partitions before it waits for any.
    pub fn finish(self) -> Finish {
        Finish::new(self.waiter, None)
    }

    /// Fails every channel after its last record. Consumers get the first 4 KiB of `reason`, also
    /// those that come later. The wait is for the consumers that are connected.
    pub fn fail(self, reason: impl AsRef<str>) -> Finish {
        Finish::new(self.waiter, Some(reason.as_ref()))
    }

    /// A snapshot. Other threads get the same from [`Node::metrics`](crate::Node::metrics).
    pub fn metrics(&self) -> PartitionMetrics {
        self.waiter.probe.snapshot()
    }

    #[inline(always)]
    fn put(&mut self, target: Target, record: Record<'_>) -> Result<()> {
        if self.waiter.writer.append(target, &record) {
            return Ok(());
        }
        outlined(move || {
            let mut written = 0;
            self.waiter.block(|writer| writer.write(target, &record, Some(&mut written)))
        })
    }

    #[inline(always)]
    fn try_put(&mut self, target: Target, record: Record<'_>) -> Result<()> {
        if self.waiter.writer.append(target, &record) {
            return Ok(());
        }
        outlined(move || self.waiter.once(|writer| writer.write(target, &record, None)))
    }

    async fn put_async(&mut self, target: Target, record: Record<'_>) -> Result<()> {
        if self.waiter.writer.append(target, &record) {
            return Ok(());
        }
        let mut written = 0;
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.write(target, &record, Some(&mut written)))).await
    }

    /// Claims from the open buffer, after `prepare` has opened one if that is too full.
    #[inline(always)]
    fn claim(
        &mut self,
        subpartition: usize,
        len: usize,
        prepare: impl FnOnce(&mut Waiter) -> Result<()>,
    ) -> Result<Claim<'_>> {
        let (target, writer) = (Target::Subpartition(subpartition), &self.waiter.writer);
        if len < writer.plain_below_bytes && writer.pool.fits(target, stride(len, PLAIN)) {
            let frame = self.waiter.writer.pool.claim_open(target, stride(len, PLAIN)).expect("it fits");
            return Ok(Claim::new(frame, PLAIN, len));
        }
        std::hint::cold_path();
        let alignment = writer.alignment;
        if len > writer.max_reserve_bytes || !writer.pool.fits(target, stride(len, alignment)) {
            let waiter = &mut self.waiter;
            outlined(move || prepare(waiter))?;
        }
        Ok(Claim::new(self.waiter.writer.pool.claim_prepared(target, stride(len, alignment)), alignment, len))
    }
}

/// Keeps a slow path out of the caller's loop.
#[cold]
#[inline(never)]
fn outlined<T>(slow_path: impl FnOnce() -> T) -> T {
    slow_path()
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition").field("name", &self.waiter.writer.published.name).finish_non_exhaustive()
    }
}
