//! A gate's channels and settings.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tidegate_transport::{Address, ChannelHandle, Error, ErrorExt, Result, RetryPolicy, ToAddress, limits};

use super::assembly::AssemblyBudget;
use super::channel::Channel;
use super::signals::Signals;
use crate::node_inner::{NodeInner, check_name};
use crate::probe::{ChannelProbe, GateProbe};
use crate::{Gate, Wait};

/// What the host application knows of a producer whose partition has not appeared yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProducerState {
    /// It may still come.
    Pending,
    /// It will not, for this reason.
    Failed(String),
}

/// The channel that a [`producer_state`](GateBuilder::producer_state) callback is asked about.
#[derive(Clone, Copy)]
pub struct ChannelSource<'a>(&'a ChannelHandle);

impl<'a> ChannelSource<'a> {
    /// Its number in the gate that opened it.
    pub fn channel(&self) -> usize {
        self.0.index()
    }

    /// Where its producer should be.
    pub fn address(&self) -> &'a Address {
        self.0.address().expect("only a located channel is asked about")
    }

    /// The partition that it waits for.
    pub fn partition(&self) -> &'a str {
        &self.0.partition
    }

    /// The subpartition that it waits for.
    pub fn subpartition(&self) -> usize {
        self.0.subpartition
    }
}

impl fmt::Debug for ChannelSource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelSource").field("partition", &self.partition()).finish_non_exhaustive()
    }
}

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
    sources: Vec<(Option<Address>, String, usize)>,
    wait: Wait,
    retry_policy: RetryPolicy,
    error: Option<Error>,
}

impl GateBuilder {
    pub(crate) fn new(node: Arc<NodeInner>) -> Self {
        let retry_policy = RetryPolicy {
            timeout: Duration::from_secs(60),
            initial_backoff: Duration::from_millis(1),
            max_backoff: Duration::from_millis(100),
            check: None,
        };
        Self { node, name: None, sources: Vec::new(), wait: Wait::Default, retry_policy, error: None }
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
            Ok(address) => self.sources.push((Some(address), partition.into(), subpartition)),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Adds a channel whose address [`GateHandle::locate`](crate::GateHandle::locate) supplies
    /// later. The gate reads the others meanwhile.
    pub fn unknown_channel(mut self, partition: impl Into<String>, subpartition: usize) -> Self {
        self.sources.push((None, partition.into(), subpartition));
        self
    }

    /// How its blocking reads wait.
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// How long a channel waits for its producer's node and partition: 60 s by default.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.retry_policy.timeout = timeout;
        self
    }

    /// The wait between attempts to reach a node, which doubles from `initial` up to `max`: 1 ms
    /// to 100 ms by default. A node that is reached answers as soon as the partition appears.
    pub fn backoff(mut self, initial: Duration, max: Duration) -> Self {
        (self.retry_policy.initial_backoff, self.retry_policy.max_backoff) = (initial, max);
        self
    }

    /// Asks `callback`, after each [`backoff`](Self::backoff), whether a channel that is not open
    /// yet should keep waiting. It runs on the node's control thread, so it must not block.
    pub fn producer_state(
        mut self,
        callback: impl Fn(ChannelSource<'_>) -> ProducerState + Send + Sync + 'static,
    ) -> Self {
        self.retry_policy.check = Some(Box::new(move |reader| match callback(ChannelSource(reader)) {
            ProducerState::Pending => Ok(()),
            ProducerState::Failed(reason) => Err(reason),
        }));
        self
    }

    /// Reserves the channels' memory and requests them. It does not wait: a channel that cannot
    /// be opened is reported by a read.
    pub fn open(self) -> Result<Gate> {
        let Self { node, name, sources, wait, retry_policy, error } = self;
        error.map_or(Ok(()), Err)?;
        super::check_channel_count(sources.len())?;
        if retry_policy.initial_backoff.is_zero() || retry_policy.initial_backoff > retry_policy.max_backoff {
            return Err(Error::invalid("the initial backoff must be above zero, and not above the maximum"));
        }
        for (_, partition, subpartition) in &sources {
            check_name(partition)?;
            if *subpartition >= limits::SUBPARTITIONS {
                return Err(Error::invalid(format!(
                    "there is no subpartition {subpartition}: the limit is {}",
                    limits::SUBPARTITIONS
                )));
            }
        }
        name.as_deref().map_or(Ok(()), check_name)?;
        let name =
            name.or_else(|| sources.first().map(|(_, partition, _)| partition.clone())).unwrap_or_default();

        let (context, readers) = node.runtime.request(sources, retry_policy)?;
        let (handle, budget) = (node.runtime.handle(), AssemblyBudget::new(node.rules.clone()));
        let probes: Vec<_> = readers
            .iter()
            .map(|reader| Arc::new(ChannelProbe::new(reader.handle().clone(), handle.clone())))
            .collect();
        let channels = readers
            .into_iter()
            .zip(&probes)
            .map(|(reader, probe)| Channel::new(reader, probe.clone(), budget.clone()))
            .collect();
        let signals = Signals::new(context.ready().clone(), handle.clone());
        Ok(Gate::new(channels, signals, wait, node.probe.gates.add(GateProbe::new(name, probes))))
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder").field("channels", &self.sources).finish_non_exhaustive()
    }
}
