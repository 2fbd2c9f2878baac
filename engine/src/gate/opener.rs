//! Requests a gate's channels from its node: the first ones, and those that are added later.

use std::fmt;
use std::sync::{Arc, Weak};

use tidegate_transport::{
    Address, ChannelHandle, ChannelReader, ChannelSpec, Error, ErrorExt, GateShared, NodeHandle,
    ProducerCheck, Result, RetryPolicy, limits,
};

use super::assembly::AssemblyBudget;
use crate::node_inner::{NodeInner, check_name};

/// What the host application knows of a producer whose partition has not appeared yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProducerState {
    /// It may still come.
    Pending,
    /// It will not, for this reason.
    Failed(String),
}

/// The channel that a [`producer_state`](crate::GateBuilder::producer_state) callback is asked about.
#[derive(Clone, Copy)]
pub struct ChannelSource<'a> {
    handle: &'a ChannelHandle,
}

impl<'a> ChannelSource<'a> {
    /// Its number in the gate that opened it.
    pub fn channel(&self) -> usize {
        self.handle.index()
    }

    /// Where its producer should be.
    pub fn address(&self) -> &'a Address {
        self.handle.address().expect("only a located channel is asked about")
    }

    /// The partition that it waits for.
    pub fn partition(&self) -> &'a str {
        &self.handle.partition
    }

    /// The subpartition that it waits for.
    pub fn subpartition(&self) -> usize {
        self.handle.subpartition
    }
}

impl fmt::Debug for ChannelSource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelSource").field("partition", &self.partition()).finish_non_exhaustive()
    }
}

/// `callback`, as the node asks it.
pub(super) fn producer_check(
    callback: impl Fn(ChannelSource<'_>) -> ProducerState + Send + Sync + 'static,
) -> ProducerCheck {
    Box::new(move |handle| match callback(ChannelSource { handle }) {
        ProducerState::Pending => Ok(()),
        ProducerState::Failed(reason) => Err(reason),
    })
}

pub(super) struct Opener {
    /// Weak, as a gate does not keep its node running.
    node: Weak<NodeInner>,
    pub(super) gate: Arc<GateShared>,
    pub(super) budget: Arc<AssemblyBudget>,
}

impl Opener {
    /// Requests a new gate's channels.
    pub(super) fn open(
        node: &Arc<NodeInner>,
        sources: Vec<ChannelSpec>,
        retry: RetryPolicy,
    ) -> Result<(Self, Vec<ChannelReader>)> {
        if retry.initial_backoff.is_zero() || retry.initial_backoff > retry.max_backoff {
            return Err(Error::invalid("the initial backoff must be above zero, and not above the maximum"));
        }
        sources.iter().try_for_each(check_source)?;
        let (gate, readers) = node.runtime.request(sources, retry)?;
        let budget = AssemblyBudget::new(node.rules.clone());
        Ok((Self { node: Arc::downgrade(node), gate, budget }, readers))
    }

    /// Requests channel `number` of the running gate.
    pub(super) fn open_later(
        &self,
        number: usize,
        source: ChannelSpec,
    ) -> Result<(ChannelReader, NodeHandle)> {
        check_source(&source)?;
        let node = self.node.upgrade().ok_or_else(Error::shutdown)?;
        Ok((node.runtime.request_later(&self.gate, number, source)?, node.runtime.handle().clone()))
    }
}

fn check_source(ChannelSpec { partition, subpartition, .. }: &ChannelSpec) -> Result<()> {
    check_name(partition)?;
    if *subpartition < limits::SUBPARTITIONS {
        return Ok(());
    }
    let limit = limits::SUBPARTITIONS;
    Err(Error::invalid(format!("there is no subpartition {subpartition}: the limit is {limit}")))
}
