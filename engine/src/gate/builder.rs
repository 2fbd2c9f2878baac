//! A gate's channels and settings.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tidegate_transport::{
    ChannelSpec, Error, ErrorExt, Position, Result, RetryPolicy, ToAddress, WhenBehind,
};

use super::channel::Channel;
use super::channels::Channels;
use super::opener::{ChannelSource, Opener, ProducerState, producer_check};
use super::signals::Signals;
use super::table::ChannelStatus;
use super::union::GateParts;
use crate::metrics::probe::ChannelProbe;
use crate::node_inner::{NodeInner, check_name};
use crate::{Gate, Wait};

/// The channels and settings of a [`Gate`]. They are checked by [`open`](GateBuilder::open).
///
/// ```
/// use tidegate::{Address, ErrorKind, Node};
///
/// let node = Node::builder().start()?;
/// let mut gate = node
///     .gate()
///     .channel(Address::this_node(), "misspelt", 0)
///     .request_timeout(std::time::Duration::from_millis(10))
///     .open()?;
/// let error = gate.next().unwrap_err();
/// assert_eq!((error.kind(), error.channel()), (ErrorKind::PartitionNotFound, Some(0)));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use]
pub struct GateBuilder {
    node: Arc<NodeInner>,
    name: Option<String>,
    sources: Vec<ChannelSpec>,
    wait: Wait,
    defers_acknowledgements: bool,
    retry: RetryPolicy,
    error: Option<Error>,
}

impl GateBuilder {
    pub(crate) fn new(node: Arc<NodeInner>) -> Self {
        let retry = RetryPolicy {
            timeout: Duration::from_secs(60),
            initial_backoff: Duration::from_millis(1),
            max_backoff: Duration::from_millis(100),
            check: None,
            reconnect: false,
            when_behind: WhenBehind::Wait,
        };
        Self {
            node,
            name: None,
            sources: Vec::new(),
            wait: Wait::Default,
            defers_acknowledgements: false,
            retry,
            error: None,
        }
    }

    /// Its name in the metrics.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Adds a channel. Channels are numbered from 0, in the order that they are added.
    pub fn channel(
        mut self,
        address: impl ToAddress,
        partition: impl Into<String>,
        subpartition: usize,
    ) -> Self {
        match address.to_address() {
            Ok(address) => self.sources.push(ChannelSpec::new(Some(address), partition, subpartition)),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Adds a channel whose address [`GateHandle::locate`](crate::GateHandle::locate) supplies
    /// later. The gate reads the others meanwhile.
    pub fn unknown_channel(mut self, partition: impl Into<String>, subpartition: usize) -> Self {
        self.sources.push(ChannelSpec::new(None, partition, subpartition));
        self
    }

    /// Starts the channel that was added last at `position` of its [stored](crate::PartitionBuilder::store)
    /// partition. If the writer has not come that far, the channel waits for it, within the
    /// [`request_timeout`](Self::request_timeout). A position that is gone or never comes gives
    /// [`ErrorKind::NoSuchPosition`](crate::ErrorKind::NoSuchPosition).
    ///
    /// A [shared](crate::PartitionBuilder::shared) partition has the positions that are in its memory now. Its
    /// default is [`Position::LATEST`].
    pub fn starting_at(mut self, position: Position) -> Self {
        match self.sources.last_mut() {
            Some(source) => source.start = Some(position),
            None => {
                _ = self
                    .error
                    .get_or_insert(Error::invalid("starting_at must follow the channel that it is for"))
            }
        }
        self
    }

    /// Lets channels of stored or shared partitions survive a lost connection. Once it has read what had arrived,
    /// such a channel dials again for up to the [`request_timeout`](Self::request_timeout), and goes on with
    /// no gap and no repeat. Reads give [`Item::Reconnecting`](crate::Item::Reconnecting) and
    /// [`Item::Reconnected`](crate::Item::Reconnected). Task events that were on their way may be lost. Off by default.
    pub fn reconnect(mut self, reconnect: bool) -> Self {
        self.retry.reconnect = reconnect;
        self
    }

    /// What its channels of [shared](crate::PartitionBuilder::shared) partitions do when they are so far behind
    /// that the writer needs their room. By default they hold the writer back, as other channels always do.
    ///
    /// ```
    /// use tidegate::{Address, Event, Item, Node, Position, WhenBehind};
    ///
    /// let node = Node::builder().start()?;
    /// let mut ticks = node.partition("ticks").shared(true).open()?;
    /// ticks.write(0, "nobody was listening")?;
    /// ticks.flush();
    ///
    /// let channel = node.gate().channel(Address::this_node(), "ticks", 0);
    /// let mut gate = channel.starting_at(Position::OLDEST).when_behind(WhenBehind::Skip).open()?;
    /// let finish = ticks.finish();
    /// while let Some(item) = gate.next()? {
    ///     match item {
    ///         Item::Records(records) => println!("read {} records", records.len()),
    ///         Item::Event { event: Event::Gap(records), .. } => println!("missed {records} records"),
    ///         _ => {}
    ///     }
    /// }
    /// finish.wait()?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn when_behind(mut self, when_behind: WhenBehind) -> Self {
        self.retry.when_behind = when_behind;
        self
    }

    /// Tells a producer that its channel was read to the end only at [`Gate::acknowledge`], and not when
    /// the end is read. So its wait on `finish` succeeds only once the records are safe, as in a file that
    /// is synced. Dropping the gate before that cancels the channel. A union defers if a member does.
    pub fn defer_acknowledgements(mut self, defer: bool) -> Self {
        self.defers_acknowledgements = defer;
        self
    }

    /// How its blocking reads wait.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// How long a channel waits for its producer's node and partition: 60 s by default.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.retry.timeout = timeout;
        self
    }

    /// The wait between attempts to reach a node, which doubles from `initial` up to `max`: 1 ms
    /// to 100 ms by default. A node that is reached answers as soon as the partition appears.
    pub fn backoff(mut self, initial: Duration, max: Duration) -> Self {
        (self.retry.initial_backoff, self.retry.max_backoff) = (initial, max);
        self
    }

    /// Asks `callback`, after each [`backoff`](Self::backoff), whether a channel that is not open
    /// yet should keep waiting. It runs on the node's control thread, so it must not block.
    pub fn producer_state(
        mut self,
        callback: impl Fn(ChannelSource<'_>) -> ProducerState + Send + Sync + 'static,
    ) -> Self {
        self.retry.check = Some(producer_check(callback));
        self
    }

    /// Reserves the channels' memory and requests them. It does not wait: a channel that cannot
    /// be opened is reported by a read.
    pub fn open(self) -> Result<Gate> {
        let Self { node, name, sources, wait, defers_acknowledgements, retry, error } = self;
        error.map_or(Ok(()), Err)?;
        super::check_channel_count(sources.len())?;
        name.as_deref().map_or(Ok(()), check_name)?;
        let name =
            name.or_else(|| sources.first().map(|source| source.partition.clone())).unwrap_or_default();

        let (opener, readers) = Opener::open(&node, sources, retry)?;
        let (mut channels, mut statuses, mut probes) =
            (Channels::default(), VecDeque::new(), VecDeque::new());
        for (index, reader) in readers.into_iter().enumerate() {
            let probe = Arc::new(ChannelProbe::new(reader.handle().clone(), node.runtime.handle().clone()));
            statuses.push_back(ChannelStatus::Open(Arc::downgrade(reader.handle())));
            channels.put(index, Channel::new(reader, probe.clone(), opener.budget.clone()));
            probes.push_back(probe);
        }
        Ok(Gate::new(GateParts {
            signals: Signals::new(opener.gate.ready(), node.runtime.handle().clone()),
            unacknowledged: defers_acknowledgements.then(Vec::new),
            channels,
            statuses,
            names: [name].into(),
            probes,
            list: node.probe.gates.clone(),
            opener,
            keep_open: false,
            wait,
        }))
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder").field("channels", &self.sources).finish_non_exhaustive()
    }
}
