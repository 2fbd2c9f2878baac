//! The producer's API. Each write first tries to append to the open buffer. If that fails, [`writer`]
//! makes one attempt that never waits, and [`waiting`] repeats it as the caller's form of waiting asks.

mod backpressure;
mod builder;
mod claim;
mod finish;
mod queued;
mod record;
mod round_robin;
mod sending;
mod sink;
mod waiting;
mod writer;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tidegate_shm::Target;
use tidegate_transport::record::{DEFAULT_ALIGNMENT, stride};
use tidegate_transport::{Error, ErrorExt, Result};

pub use builder::{Flush, PartitionBuilder};
pub use claim::{Claim, DetachedClaim};
pub use finish::Finish;
pub use record::Record;
pub use sending::{Destination, Element, Sending};
pub use sink::PartitionSink;

use crate::{Event, Key, KeyGroups, PartitionMetrics};
use round_robin::RoundRobin;
use waiting::{Waiter, outlined};

/// One producer's output: a subpartition for each consumer, all in one pool of shared memory.
///
/// Most calls come in three forms, which differ only under backpressure: the plain one blocks,
/// `try_` gives [`ErrorKind::Full`](crate::ErrorKind::Full) and writes nothing, and `_async` waits
/// on any executor. Dropping such a future before it completes writes nothing either.
/// [`send`](Self::send) has these forms and a timed one, for a record or an event to any destination.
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
    round_robin: RoundRobin,
}

impl Partition {
    /// The number of subpartitions.
    #[inline]
    pub fn subpartitions(&self) -> usize {
        self.key_groups.consumers()
    }

    pub(crate) fn store(&self) -> Option<&tidegate_transport::store::RunningStore> {
        self.waiter.writer.store.as_deref()
    }

    /// Where this writer began in a subpartition of its stored partition, which tells one that
    /// [appends](crate::Store::append) where to go on. `None` if it is not stored, or has no such subpartition.
    pub fn append_point(&self, subpartition: usize) -> Option<crate::AppendPoint> {
        self.store()?.append_point(subpartition)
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
    #[inline(always)]
    pub async fn write_async<'r>(
        &mut self,
        subpartition: usize,
        record: impl Into<Record<'r>>,
    ) -> Result<()> {
        if let Some(record) = self.append(Target::Subpartition(subpartition), record.into()) {
            std::hint::cold_path();
            self.send(subpartition, record).await?;
        }
        Ok(())
    }

    /// Writes all `parts` as one record.
    #[inline]
    pub fn write_vectored(&mut self, subpartition: usize, parts: &[&[u8]]) -> Result<()> {
        self.write(subpartition, Record::vectored(parts))
    }

    /// Writes to each subpartition in turn, except those that were finished or failed alone.
    #[inline(always)]
    pub fn write_round_robin<'r>(&mut self, record: impl Into<Record<'r>>) -> Result<()> {
        let record = record.into();
        if self.waiter.writer.append(Target::Subpartition(self.round_robin.next), &record) {
            self.round_robin.advance();
            return Ok(());
        }
        outlined(move || {
            let turn = self.round_robin.next_open(&self.waiter.writer.pool);
            self.round_robin.advance();
            self.write(turn, record)
        })
    }

    /// Writes to the subpartition that owns `key`.
    #[inline(always)]
    pub fn write_keyed<'r>(&mut self, key: impl Key, record: impl Into<Record<'r>>) -> Result<()> {
        self.write(self.key_groups.subpartition(key), record)
    }

    /// The mapping that [`write_keyed`](Self::write_keyed) uses, to choose a subpartition for other calls.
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
        let Some(record) = self.append(Target::All, record.into()) else { return Ok(()) };
        self.send(Destination::All, record).await
    }

    /// Writes a record or an event to any destination. The result chooses how to wait for room:
    /// [`wait`](Sending::wait), [`wait_timeout`](Sending::wait_timeout), [`try_now`](Sending::try_now)
    /// or `.await`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tidegate::{Destination, Event};
    ///
    /// # let node = tidegate::Node::builder().start()?;
    /// let mut clicks = node.partition("clicks").subpartitions(4).open()?;
    /// clicks.send(Destination::RoundRobin, b"to the next").try_now()?;
    /// clicks.send(Destination::All, b"to all").wait_timeout(Duration::from_secs(1))?;
    /// clicks.send(clicks.key_groups().subpartition("user-17"), b"to its owner").wait()?;
    /// # futures_executor::block_on(async {
    /// clicks.send(2, &Event::Watermark(1_000)).await
    /// # })?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    #[inline]
    pub fn send<'a>(
        &'a mut self,
        to: impl Into<Destination>,
        element: impl Into<Element<'a>>,
    ) -> Sending<'a> {
        Sending::new(&mut self.waiter, &mut self.round_robin, to.into(), element.into())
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

    /// [`reserve`](Self::reserve), or [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    #[inline(always)]
    pub fn reserve_timeout(
        &mut self,
        subpartition: usize,
        len: usize,
        timeout: Duration,
    ) -> Result<Claim<'_>> {
        self.claim(subpartition, len, move |waiter| {
            let outcome = waiter.block_for(timeout, |writer| writer.prepare(subpartition, len));
            waiter.or_timed_out(outcome, timeout)
        })
    }

    /// [`reserve`](Self::reserve) for a task.
    pub async fn reserve_async(&mut self, subpartition: usize, len: usize) -> Result<Claim<'_>> {
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.prepare(subpartition, len))).await?;
        self.claim(subpartition, len, |_| Ok(()))
    }

    /// Sends `event` to all subpartitions or to none, after the records so far, and flushes.
    ///
    /// Barriers and cancel markers have room that records and other events cannot take. They wait
    /// only when 14 of them are unread beyond a full channel, or behind unread barriers with payloads.
    pub fn emit(&mut self, event: &Event) -> Result<()> {
        self.send(Destination::All, event).wait()
    }

    /// [`emit`](Self::emit) without waiting.
    pub fn try_emit(&mut self, event: &Event) -> Result<()> {
        self.send(Destination::All, event).try_now()
    }

    /// [`emit`](Self::emit) for a task.
    pub async fn emit_async(&mut self, event: &Event) -> Result<()> {
        self.send(Destination::All, event).await
    }

    /// Sends `event` to one subpartition, after its records so far, and flushes that. A barrier
    /// is refused, as it must enter all subpartitions or none. An event of up to 4 KiB never waits
    /// for the consumer of another subpartition.
    pub fn emit_to(&mut self, subpartition: usize, event: &Event) -> Result<()> {
        self.send(subpartition, event).wait()
    }

    /// Makes every record so far visible to its consumer. It never waits.
    #[inline]
    pub fn flush(&mut self) {
        let writer = &mut self.waiter.writer;
        if !writer.origin().is_inherited() {
            writer.pool.flush();
        }
    }

    /// Whether `subpartition` takes its [overdraft](PartitionBuilder::overdraft_bytes) now, without a
    /// wait. Also true if writing would fail at once. The subpartitions share that reserve, so ask
    /// again after writing to another, or after a user event.
    pub fn has_room(&mut self, subpartition: usize) -> bool {
        self.waiter.try_once(|writer| writer.room(subpartition)).is_ready()
    }

    /// Blocks until [`has_room`](Self::has_room), or gives
    /// [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut) after `timeout`. It fails if writing would.
    pub fn room_timeout(&mut self, subpartition: usize, timeout: Duration) -> Result<()> {
        let outcome = self.waiter.block_for(timeout, |writer| writer.room(subpartition));
        self.waiter.or_timed_out(outcome, timeout)
    }

    /// Waits until [`has_room`](Self::has_room). It fails if writing would.
    pub async fn room_async(&mut self, subpartition: usize) -> Result<()> {
        poll_fn(|cx| self.waiter.poll(cx, |writer| writer.room(subpartition))).await
    }

    /// A descriptor for an event loop. It becomes readable when a call that found no room may find
    /// some. Then call [`clear_readiness`](Self::clear_readiness), and after that try again all that
    /// was refused. Never read from it, and do not mix it with the calls for tasks.
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.waiter.watched = true;
        let doorbell = self.waiter.own_writer()?.pool.shared().doorbell();
        // A call may have been refused before anybody watched.
        doorbell.ring_always();
        doorbell.fd().try_clone_to_owned().map_err(|error| Error::os("make a readiness descriptor", &error))
    }

    /// Makes [`readiness_fd`](Self::readiness_fd) unreadable. The next call that finds no room arms it.
    pub fn clear_readiness(&mut self) {
        if let Ok(writer) = self.waiter.own_writer() {
            writer.pool.shared().doorbell().clear();
        }
    }

    /// Ends one channel after its last record, and never waits. Broadcasts and events skip it from
    /// now on, and the wait on [`finish`](Self::finish) covers it. It fails if writing would.
    pub fn finish_subpartition(&mut self, subpartition: usize) -> Result<()> {
        self.waiter.own_writer()?.end_subpartition(subpartition, None)
    }

    /// Like [`finish_subpartition`](Self::finish_subpartition), but its consumer gets a failure with
    /// the first 4 KiB of `reason`. The reason is left out if the pool has no room at all for it.
    pub fn fail_subpartition(&mut self, subpartition: usize, reason: impl AsRef<str>) -> Result<()> {
        self.waiter.own_writer()?.end_subpartition(subpartition, Some(reason.as_ref()))
    }

    /// Ends every channel after its last record. It never waits, so a thread can end several
    /// partitions before it waits for any.
    pub fn finish(self) -> Finish {
        Finish::new(self.waiter, None)
    }

    /// Fails every channel after its last record. Consumers get the first 4 KiB of `reason`. One
    /// that connects later may get the reason without the records. The wait is for those connected.
    pub fn fail(self, reason: impl AsRef<str>) -> Finish {
        Finish::new(self.waiter, Some(reason.as_ref()))
    }

    /// A snapshot. Other threads get the same from [`Node::metrics`](crate::Node::metrics).
    pub fn metrics(&self) -> PartitionMetrics {
        let writer = &self.waiter.writer;
        if writer.origin().is_inherited() {
            return PartitionMetrics::default();
        }
        writer.backpressure.probe.snapshot(&writer.published)
    }

    /// The hot path of the async calls. It hands back a record that it could not write, so that the
    /// compiler stores the record in the future only on the slow path.
    #[inline(always)]
    fn append<'r>(&mut self, target: Target, record: Record<'r>) -> Option<Record<'r>> {
        (!self.waiter.writer.append(target, &record)).then_some(record)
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

    /// Claims from the open buffer, after `prepare` has opened one if that is too full.
    #[inline(always)]
    fn claim(
        &mut self,
        subpartition: usize,
        len: usize,
        prepare: impl FnOnce(&mut Waiter) -> Result<()>,
    ) -> Result<Claim<'_>> {
        let (target, writer) = (Target::Subpartition(subpartition), &self.waiter.writer);
        if len < writer.hot_reserve_below_bytes && writer.pool.fits(target, stride(len, DEFAULT_ALIGNMENT)) {
            let frame =
                self.waiter.writer.pool.claim_open(target, stride(len, DEFAULT_ALIGNMENT)).expect("it fits");
            return Ok(Claim::new(frame, len));
        }
        std::hint::cold_path();
        let waiter = &mut self.waiter;
        // Inline, this would take registers from the caller's loop. The `?` keeps the hot path's claim out of the
        // memory through which this one is returned.
        let claim = outlined(move || {
            let (writer, alignment) = (&waiter.writer, waiter.writer.alignment);
            let is_ready = writer.clears_claims
                && len <= writer.max_reserve_bytes
                && writer.pool.fits(target, stride(len, alignment));
            if !is_ready {
                prepare(waiter)?;
            }
            let frame = waiter.writer.pool.claim_prepared(target, stride(len, alignment));
            Ok::<_, tidegate_transport::Error>(Claim::aligned(frame, alignment, len))
        })?;
        Ok(claim)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition").field("name", &self.waiter.writer.published.name).finish_non_exhaustive()
    }
}
