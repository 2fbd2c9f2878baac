//! The consumer's API. [`reading`] is its core: the [`schedule`] picks a [`channel`], which gives
//! a run of [`records`] or an event. When no channel has any, the gate waits on its [`signals`].
//! A task may yield instead, depending on the stream's [`pace`].
//!
//! Other threads use a [`handle`], which shares a [`table`] of channels with the gate. A channel
//! that a handle adds is requested by the [`opener`], and taken in by [`membership`].

mod assembly;
mod builder;
mod channel;
mod handle;
mod layer;
mod membership;
mod opener;
mod pace;
mod reading;
mod records;
mod saved_run;
mod schedule;
mod signals;
mod stream;
mod table;
mod union;

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::sync::Arc;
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

use crate::probe::{GateProbe, Listed};
use crate::wait::deadline_after;
use crate::{Event, GateMetrics, KeyGroups, Wait};
use channel::Channel;
use pace::Pace;
use schedule::Schedule;
use signals::{Interrupt, Signals};
use table::{TableOwner, no_such_channel};
use union::GateParts;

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
    /// A deque, so that a union can put another gate's channels in front without moving these.
    channels: ProcessBound<VecDeque<Channel>>,
    schedule: Schedule,
    signals: ProcessBound<Signals>,
    table: ProcessBound<TableOwner>,
    /// Lets a stage's outputs end the gate's wait when they have room.
    woken: Option<Arc<Interrupt>>,
    /// The channel of the run that was reported last.
    lent: Option<usize>,
    open_channels: usize,
    /// Those of them that only wait for their acknowledgement to leave.
    acknowledging_channels: usize,
    defers_acknowledgements: bool,
    /// The channels whose ends wait for [`Gate::acknowledge`].
    unacknowledged: Vec<usize>,
    keep_open: bool,
    wait: Wait,
    pace: Pace,
    /// The last run came through an I/O thread.
    remote: bool,
    /// The last run was a full buffer from an I/O thread.
    bulk: bool,
    /// What has come through I/O threads since the last wait.
    burst_bytes: usize,
    /// An `Input` owns the gate.
    layered: bool,
    probe: ProcessBound<Listed<GateProbe>>,
}

fn check_channel_count(count: usize) -> Result<()> {
    if count <= limits::GATE_CHANNELS {
        return Ok(());
    }
    Err(Error::invalid(format!("a gate can have {} channels, not {count}", limits::GATE_CHANNELS)))
}

impl Gate {
    fn new(parts: GateParts) -> Self {
        let GateParts { channels, signals, open_channels, keep_open, wait, .. } = parts;
        let changed = Interrupt::new(signals.doorbell().clone());
        Self {
            table: ProcessBound::new(TableOwner::new(parts.statuses, keep_open, parts.opener, changed)),
            probe: ProcessBound::new(parts.list.add(GateProbe::new(parts.names, parts.probes))),
            schedule: Schedule::default(),
            channels: ProcessBound::new(channels),
            signals: ProcessBound::new(signals),
            woken: None,
            lent: None,
            open_channels,
            acknowledging_channels: parts.acknowledging_channels,
            defers_acknowledgements: parts.defers_acknowledgements,
            unacknowledged: parts.unacknowledged,
            keep_open,
            wait,
            pace: Pace::default(),
            remote: false,
            bulk: false,
            burst_bytes: 0,
            layered: false,
        }
    }

    /// The number of channels, ended ones included.
    pub fn channels(&self) -> usize {
        let may_have_grown = self.has_changes() && self.check_origin().is_ok();
        if may_have_grown { lock(&self.table.shared).channels.len() } else { self.channels.len() }
    }

    /// Blocks until there is something to read. `None` once every channel has ended.
    #[allow(clippy::should_implement_trait, reason = "an item borrows from the gate")]
    #[inline]
    pub fn next(&mut self) -> Result<Option<Item<'_>>> {
        // This does not share `next_timeout`'s code, because moving the item out of a `Poll` makes a
        // round trip measurably slower.
        loop {
            match self.advance() {
                Poll::Ready(Ok(Some(Step::Records { .. }))) => {
                    return Ok(Some(Item::Records(self.records())));
                }
                Poll::Ready(step) => return Ok(step?.map(|step| self.item_of(step))),
                Poll::Pending => _ = self.wait_until(None),
            }
        }
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Result<Option<Item<'_>>>> {
        let deadline = deadline_after(timeout);
        let mut step = self.advance();
        while step.is_pending() && self.wait_until(deadline) {
            step = self.advance();
        }
        self.item(step)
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

    /// A descriptor for an event loop. Whenever it is readable, call [`try_next`](Self::try_next)
    /// until that is `Pending`, which arms it again. Never read from it.
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.check_origin()?;
        self.signals.readiness_fd().map_err(|error| Error::os("make a readiness descriptor", &error))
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
        let defers = std::mem::take(&mut self.defers_acknowledgements);
        for channel in std::mem::take(&mut self.unacknowledged) {
            self.acknowledge_end(channel, false);
        }
        self.defers_acknowledgements = defers;
        Ok(())
    }

    /// Where `channel` stands in its stored partition: after the records and events that were read, and
    /// before those that were put back. A channel that [starts there](GateBuilder::starting_at) gives
    /// exactly the rest. It stays known after the channel's end or error.
    ///
    /// `None` if there is no such channel, or its partition has turned out not to be stored.
    pub fn position(&self, channel: usize) -> Option<Position> {
        self.channels.get(channel)?.position()
    }

    /// How the producer of `channel` spreads its keys. Equal keys meet only if all producers agree on it.
    ///
    /// `None` while the channel is not open, for a stored partition, and unless the producer has set
    /// [`key_groups`](crate::PartitionBuilder::key_groups).
    pub fn key_groups(&self, channel: usize) -> Option<KeyGroups> {
        let routing = self.channels.get(channel)?.reader.as_ref()?.handle().routing()?;
        KeyGroups::with_groups(routing.subpartitions as usize, routing.key_groups as usize).ok()
    }

    /// The gate for other threads: late addresses, new channels, task events and metrics.
    pub fn handle(&self) -> GateHandle {
        GateHandle {
            table: self.table.shared.clone(),
            probe: self.probe.share(),
            origin: self.table.origin(),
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
        if !self.layered && self.has_changes() {
            self.admit_all();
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
