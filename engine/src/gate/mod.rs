//! The consumer's API. [`reading`] is its core: the [`scheduler`] picks a [`channel`], which gives a run
//! of [`records`] or an event. When no channel has any, the [`waiter`] waits for [`signals`].
//!
//! Other threads use a [`handle`], which shares a [`table`] of channels with the gate. A channel
//! that a handle adds is requested by the [`opener`], and taken in by [`membership`].

mod assembly;
mod builder;
mod channel;
mod channels;
mod handle;
mod layer;
mod members;
mod membership;
mod opener;
mod pace;
mod reading;
mod records;
mod saved_run;
mod scheduler;
mod signals;
mod stream;
mod table;
mod union;
mod waiter;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_shm::ProcessBound;
use tidegate_transport::{Error, ErrorExt, Position, Result, check_origin, limits, lock};

pub use builder::GateBuilder;
pub(crate) use channel::Returned;
pub use handle::{GateHandle, Resume};
pub(crate) use membership::Admitted;
pub use opener::{ChannelSource, ProducerState};
pub(crate) use reading::Step;
pub(crate) use records::Run;
pub use records::{RecordIter, Records};
pub(crate) use saved_run::{SavedRun, aligned_copy};
pub use stream::{GateStream, Message};

use crate::metrics::probe::{GateProbe, ListedGate};
use crate::wait::deadline_after;
use crate::{Event, GateMetrics, KeyGroups};
use channels::Channels;
use members::Members;
use reading::Stop;
use scheduler::Scheduler;
use table::{ChannelTable, no_such_channel};
use union::GateParts;
use waiter::GateWaiter;

/// What a gate reads.
#[derive(Debug)]
#[non_exhaustive]
pub enum Item<'a> {
    /// One or more records of one channel.
    Records(Records<'a>),
    /// An event, in its place among that channel's records.
    Event {
        /// The channel that it came on.
        channel: usize,
        /// The event.
        event: Event,
    },
    /// The channel has lost its connection and [dials again](GateBuilder::reconnect). All that had arrived was read.
    Reconnecting {
        /// The channel's number.
        channel: usize,
    },
    /// The channel has a producer again, and goes on with no gap and no repeat.
    Reconnected {
        /// The channel's number.
        channel: usize,
    },
}

/// One consumer's input: any mix of local and remote channels, read fairly as one.
///
/// A channel ends with [`Event::End`], or with an error whose [`channel`](Error::channel) names it,
/// after every record that came before. Either way the others go on, and once all have ended a
/// read gives `None`. Dropping the gate cancels the channels that are still open.
///
/// ```
/// use tidegate::{Address, Item, Node};
///
/// let node = Node::builder().start()?;
/// let mut gate = node.gate().channel(Address::this_node(), "ticks", 0).open()?;
/// let mut ticks = node.partition("ticks").open()?;
/// let writer = std::thread::spawn(move || {
///     (0..1000u32).try_for_each(|tick| ticks.write(0, &tick.to_le_bytes()))?;
///     ticks.finish().wait()
/// });
/// let mut count = 0;
/// while let Some(item) = gate.next()? {
///     if let Item::Records(records) = item {
///         count += records.count();
///     }
/// }
/// assert_eq!(count, 1000);
/// writer.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Gate {
    channels: ProcessBound<Channels>,
    scheduler: Scheduler,
    /// The run that was reported last, and its channel until the gate has taken it back.
    run: ProcessBound<Run>,
    lent: Option<usize>,
    waiter: ProcessBound<GateWaiter>,
    members: ProcessBound<Members>,
    probe: ProcessBound<ListedGate>,
}

fn check_channel_count(count: usize) -> Result<()> {
    if count <= limits::GATE_CHANNELS {
        return Ok(());
    }
    Err(Error::invalid(format!("a gate can have {} channels, not {count}", limits::GATE_CHANNELS)))
}

impl Gate {
    fn new(parts: GateParts) -> Self {
        let waiter = GateWaiter::new(parts.signals, parts.wait);
        let table = ChannelTable::new(parts.statuses, parts.keep_open, parts.opener, waiter.changed.clone());
        Self {
            channels: ProcessBound::new(parts.channels),
            scheduler: Scheduler::new(),
            run: ProcessBound::new(Run::default()),
            lent: None,
            members: ProcessBound::new(Members::new(table, parts.unacknowledged)),
            probe: ProcessBound::new(parts.list.add(GateProbe::new(
                parts.names,
                parts.probes,
                waiter.idle.clone(),
            ))),
            waiter: ProcessBound::new(waiter),
        }
    }

    /// The number of channels, ended ones included.
    pub fn channels(&self) -> usize {
        let may_have_grown = self.has_changes() && self.check_origin().is_ok();
        if may_have_grown { lock(&self.members.table).channels.len() } else { self.channels.len() }
    }

    /// Blocks until there is something to read. `None` once every channel has ended.
    #[allow(clippy::should_implement_trait, reason = "an item borrows from the gate")]
    #[inline]
    pub fn next(&mut self) -> Result<Option<Item<'_>>> {
        // This does not share `next_timeout`'s code, because moving the item out of a `Poll` makes a
        // round trip measurably slower.
        loop {
            let stop = self.begin_read()?;
            if let Stop::Records(_) = stop {
                return Ok(Some(Item::Records(self.records())));
            }
            match self.finish_read(stop) {
                Poll::Ready(step) => return Ok(step?.map(|step| self.item_of(step))),
                Poll::Pending => _ = self.wait_until(None),
            }
        }
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Result<Option<Item<'_>>>> {
        let deadline = deadline_after(timeout);
        loop {
            let step = self.advance();
            if step.is_ready() || !self.wait_until(deadline) {
                return self.item(step);
            }
        }
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing now.
    #[inline]
    pub fn try_next(&mut self) -> Poll<Result<Option<Item<'_>>>> {
        let step = self.advance_now();
        self.item(step)
    }

    /// Like [`try_next`](Self::try_next), and after `Pending` the task is woken when there is more.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Item<'_>>>> {
        let step = self.poll_advance(cx);
        self.item(step)
    }

    /// [`next`](Self::next) for a task, on any executor. Dropping the future loses nothing.
    pub async fn next_async(&mut self) -> Result<Option<Item<'_>>> {
        let step = poll_fn(|cx| self.poll_advance(cx)).await?;
        Ok(step.map(|step| self.item_of(step)))
    }

    /// A descriptor for an event loop. Whenever it is readable, call [`try_next`](Self::try_next) until that is
    /// `Pending`, which arms it again. Never read from it. It may be readable with nothing to read.
    ///
    /// ```
    /// use std::os::fd::AsFd;
    /// use std::task::Poll;
    ///
    /// use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    /// use tidegate::{Address, Item, Node};
    ///
    /// let node = Node::builder().start()?;
    /// let mut gate = node.gate().channel(Address::this_node(), "words", 0).open()?;
    /// let ready = gate.readiness_fd()?;
    ///
    /// let mut words = node.partition("words").open()?;
    /// words.try_write(0, "tide")?; // ErrorKind::Full under backpressure.
    /// let _finish = words.finish();
    ///
    /// let mut count = 0;
    /// 'events: loop {
    ///     poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    ///     while let Poll::Ready(item) = gate.try_next() {
    ///         match item? {
    ///             Some(Item::Records(records)) => count += records.count(),
    ///             Some(_) => {}
    ///             None => break 'events,
    ///         }
    ///     }
    /// }
    /// assert_eq!(count, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.check_origin()?;
        self.waiter.signals.readiness_fd().map_err(|error| Error::os("make a readiness descriptor", &error))
    }

    /// Stops reading `channel`. Its producer is held back once its buffers are full, and no other
    /// channel is, even on the same connection.
    ///
    /// This and the three calls below fail only if there is no such channel.
    pub fn pause(&mut self, channel: usize) -> Result<()> {
        self.check_channel(channel)?;
        self.set_paused(channel, true);
        Ok(())
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, channel: usize) -> Result<()> {
        self.check_channel(channel)?;
        self.set_paused(channel, false);
        self.wake();
        Ok(())
    }

    /// Ends `channel` now, with nothing more reported for it. Its producer is told.
    pub fn cancel(&mut self, channel: usize) -> Result<()> {
        self.check_channel(channel)?;
        self.cancel_channel(channel);
        self.wake();
        Ok(())
    }

    /// Keeps about `bytes` of `channel` in flight at most, or with `None` as much as its buffers
    /// hold. Any limit above 0 lets a record through. At 0 the writer opens no new buffer.
    pub fn limit_in_flight(&mut self, channel: usize, bytes: Option<usize>) -> Result<()> {
        self.check_channel(channel)?;
        self.set_limit(channel, bytes);
        Ok(())
    }

    /// Tells the producers of the ends that were read so far, if the gate
    /// [defers that](GateBuilder::defer_acknowledgements). It does not wait. Before the process exits, read
    /// on until `None` or shut the node down.
    pub fn acknowledge(&mut self) -> Result<()> {
        self.check_origin()?;
        if let Some(ended) = self.members.unacknowledged.take() {
            ended.into_iter().for_each(|channel| _ = self.acknowledge_end(channel, false));
            self.members.unacknowledged = Some(Vec::new());
        }
        Ok(())
    }

    /// Where `channel` stands in its stored or shared partition: after the records and events that were read, and
    /// before those that were put back. A channel that [starts there](GateBuilder::starting_at) gives
    /// exactly the rest. It stays known after the channel's end or error.
    ///
    /// `None` if there is no such channel, or its partition has turned out to be neither.
    ///
    /// A saved position is refused on another subpartition, if the partition has been written anew, and once
    /// the file in which a later writer began has been freed.
    pub fn position(&self, channel: usize) -> Option<Position> {
        self.channels.get(channel)?.position(Some(&*self.run).filter(|_| self.lent == Some(channel)))
    }

    /// How the producer of `channel` spreads its keys. Equal keys meet only if all producers agree on it.
    ///
    /// `None` while the channel is not open, for a stored partition, and unless the producer has set
    /// [`key_groups`](crate::PartitionBuilder::key_groups).
    pub fn key_groups(&self, channel: usize) -> Option<KeyGroups> {
        let routing = self.channels.get(channel)?.reader()?.handle().routing()?;
        KeyGroups::with_groups(routing.subpartitions as usize, routing.key_groups as usize).ok()
    }

    /// The gate for other threads: late addresses, new channels, task events and metrics.
    pub fn handle(&self) -> GateHandle {
        GateHandle {
            table: self.members.table.clone(),
            probe: self.probe.probe.clone(),
            origin: self.members.origin(),
        }
    }

    /// A snapshot of the gate's counters.
    pub fn metrics(&self) -> GateMetrics {
        self.check_origin().map(|()| self.probe.snapshot()).unwrap_or_default()
    }

    /// Fails in a forked child, which must not touch the channels.
    #[inline]
    pub(crate) fn check_origin(&self) -> Result<()> {
        check_origin(self.channels.origin())
    }

    /// Checks a channel number that the application gave. It may be one that a handle has just added.
    pub(crate) fn check_channel(&mut self, channel: usize) -> Result<()> {
        self.check_origin()?;
        if self.has_changes() {
            self.admit_unless_layered();
        }
        let count = self.channels.len();
        if channel < count { Ok(()) } else { Err(no_such_channel(channel, count)) }
    }

    fn poll_advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Step>>> {
        let step = self.advance();
        if step.is_pending() {
            self.register(cx);
        }
        step
    }

    #[inline]
    fn item(&mut self, step: Poll<Result<Option<Step>>>) -> Poll<Result<Option<Item<'_>>>> {
        step.map_ok(|step| step.map(|step| self.item_of(step)))
    }

    #[inline]
    fn item_of(&mut self, step: Step) -> Item<'_> {
        match step {
            Step::Records { .. } => Item::Records(self.records()),
            Step::Event { channel, event } => Item::Event { channel, event },
            Step::Connection { channel, is_up: false } => Item::Reconnecting { channel },
            Step::Connection { channel, is_up: true } => Item::Reconnected { channel },
            Step::Announced { .. } => unreachable!("only a layer that owns the gate asks for announcements"),
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("name", &self.probe.name())
            .field("channels", &self.channels())
            .finish_non_exhaustive()
    }
}
