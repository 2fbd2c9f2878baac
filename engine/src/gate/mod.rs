//! The consumer's API. [`reading`] is its core: the [`schedule`] picks a [`channel`], which gives
//! a run of [`records`] or an event. When none has any, the gate waits on its [`signals`].

mod assembly;
mod builder;
mod channel;
mod handle;
mod layer;
mod reading;
mod records;
mod schedule;
mod signals;
mod spill;
mod stream;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate_transport::{Error, ErrorExt, Result, limits};

pub use builder::{ChannelSource, GateBuilder, ProducerState};
pub use handle::GateHandle;
pub(crate) use reading::Step;
pub use records::{RecordIter, Records};
pub(crate) use records::{Run, aligned_copy};
pub use stream::{GateStream, Message};

use crate::probe::{GateProbe, Listed};
use crate::wait::deadline_after;
use crate::{Event, GateMetrics, Wait};
use channel::Channel;
use schedule::Schedule;
use signals::Signals;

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
    channels: Vec<Channel>,
    schedule: Schedule,
    signals: Signals,
    /// The channel of the run that was reported last.
    lent: Option<usize>,
    open_channels: usize,
    wait: Wait,
    /// The last data came through an I/O thread.
    remote: bool,
    /// And it was a full buffer.
    bulk: bool,
    announce: bool,
    /// Somebody polls the readiness descriptor.
    watched: bool,
    probe: Listed<GateProbe>,
}

fn check_channel_count(count: usize) -> Result<()> {
    if count <= limits::GATE_CHANNELS {
        return Ok(());
    }
    Err(Error::invalid(format!("a gate can have {} channels, not {count}", limits::GATE_CHANNELS)))
}

impl Gate {
    fn new(channels: Vec<Channel>, signals: Signals, wait: Wait, probe: Listed<GateProbe>) -> Self {
        Self {
            schedule: Schedule::new(channels.len()),
            open_channels: channels.iter().filter(|channel| channel.reader.is_some()).count(),
            channels,
            signals,
            lent: None,
            wait,
            remote: false,
            bulk: false,
            announce: false,
            watched: false,
            probe,
        }
    }

    /// Reads several gates, or unions, as one. Each one's channels are numbered after those of the
    /// gates before it. It spins if any of them does. A union of one is that gate itself.
    ///
    /// ```
    /// # use tidegate::{Address, Gate, Node};
    /// # let (node, here) = (Node::builder().start()?, Address::this_node());
    /// let left = node.gate().channel(&here, "a", 0).channel(&here, "b", 0).open()?;
    /// let right = node.gate().channel(&here, "c", 0).open()?;
    /// let union = Gate::union([left, right])?;
    /// assert_eq!(union.metrics().channels[2].partition, "c");
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn union(gates: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut gates = Vec::from_iter(gates);
        if gates.len() <= 1 {
            return gates.pop().ok_or_else(|| Error::invalid("a union needs at least one gate"));
        }
        check_channel_count(gates.iter().map(Self::channels).sum::<usize>().max(gates.len()))?;
        let name = gates.iter().map(|gate| gate.probe.name.as_str()).collect::<Vec<_>>().join(" + ");
        let probes = gates.iter().flat_map(|gate| gate.probe.channels.clone()).collect();
        let probe = gates[0].probe.beside(GateProbe::new(name, probes));
        let wait = if gates.iter().any(|gate| gate.wait == Wait::Spin) { Wait::Spin } else { Wait::Default };
        let (mut channels, mut members) = (Vec::new(), Vec::new());
        for gate in gates {
            members.push((channels.len(), gate.signals));
            channels.extend(gate.channels);
        }
        let signals = Signals::union(members).map_err(|error| Error::os("open a union", &error))?;
        Ok(Self::new(channels, signals, wait, probe))
    }

    /// The number of channels, ended ones included.
    pub fn channels(&self) -> usize {
        self.channels.len()
    }

    /// Blocks until there is something to read. `None` once every channel has ended.
    #[allow(clippy::should_implement_trait, reason = "an item borrows from the gate")]
    #[inline]
    pub fn next(&mut self) -> Result<Option<Item<'_>>> {
        // Not as in `next_timeout`: moving the item out of its `Poll` shows in a round trip.
        loop {
            match self.advance() {
                Poll::Ready(Ok(Some(Step::Records { .. }))) => {
                    return Ok(Some(Item::Records(self.records())));
                }
                Poll::Ready(step) => return Ok(step?.map(|step| self.item_of(step))),
                Poll::Pending => _ = self.idle(None),
            }
        }
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Result<Option<Item<'_>>>> {
        let deadline = deadline_after(timeout);
        let mut step = self.advance();
        while step.is_pending() && self.idle(deadline) {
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
        self.watched = true;
        self.signals.ring();
        self.signals.fd().map_err(|error| Error::os("make a readiness descriptor", &error))
    }

    /// Stops reading `channel`. Its producer is held back once its buffers are full, and no other
    /// channel is, even on the same connection.
    ///
    /// This and the three calls below fail only if there is no such channel.
    pub fn pause(&mut self, channel: usize) -> Result<()> {
        self.probe.channel(channel)?;
        self.set_paused(channel, true);
        Ok(())
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, channel: usize) -> Result<()> {
        self.probe.channel(channel)?;
        self.set_paused(channel, false);
        self.signals.wake();
        Ok(())
    }

    /// Ends `channel` now, with nothing more reported for it. Its producer is told.
    pub fn cancel(&mut self, channel: usize) -> Result<()> {
        self.probe.channel(channel)?;
        self.close(channel);
        self.signals.wake();
        Ok(())
    }

    /// Keeps about `bytes` of `channel` in flight at most, or with `None` as much as its buffers
    /// hold. Any limit above 0 lets a record through. At 0 the writer opens no new buffer.
    pub fn limit_in_flight(&mut self, channel: usize, bytes: Option<usize>) -> Result<()> {
        self.probe.channel(channel)?;
        self.set_limit(channel, bytes);
        Ok(())
    }

    /// The gate for other threads: late addresses, task events and metrics.
    pub fn handle(&self) -> GateHandle {
        GateHandle(self.probe.share())
    }

    /// A snapshot.
    pub fn metrics(&self) -> GateMetrics {
        self.probe.snapshot()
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
            Step::Announced(_) => unreachable!("only a layer that owns the gate asks for announcements"),
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("name", &self.probe.name)
            .field("channels", &self.channels())
            .finish_non_exhaustive()
    }
}
