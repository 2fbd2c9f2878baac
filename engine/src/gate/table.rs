//! What a gate shares with its handles: the status of each channel, and the channels that a handle
//! has opened and the gate has not taken in yet. The gate locks it only when a channel joins or ends.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use tidegate_transport::{
    Address, ChannelHandle, ChannelReader, ChannelSpec, Error, ErrorExt, Position, Result, limits,
};

use super::assembly::AssemblyBudget;
use super::check_channel_count;
use super::opener::Opener;
use super::signals::Interrupt;
use crate::metrics::probe::{ChannelProbe, GateProbe};

/// The numbers of this many added channels that have ended are not used again yet. So a gate's memory is
/// bounded, and a thread that is late with a number does not reach another channel with it.
const RESTING_NUMBERS: usize = 1024;

#[derive(Clone)]
pub(super) enum ChannelStatus {
    /// Weak, so that a `GateHandle` never keeps an ended channel's descriptors open.
    Open(Weak<ChannelHandle>),
    Ended {
        address: Option<Address>,
        /// `None` if it has finished or was cancelled, and so cannot be replaced.
        failure: Option<Failure>,
    },
}

/// Where a failed channel has stopped.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    /// The number of records that it delivered, if that is known.
    pub(super) records: Option<u64>,
    /// Where a stored partition has the record after those.
    pub(super) next: Position,
}

impl ChannelStatus {
    pub(super) fn address(&self) -> Option<Address> {
        match self {
            Self::Open(handle) => handle.upgrade()?.address().cloned(),
            Self::Ended { address, .. } => address.clone(),
        }
    }

    pub(super) fn end(&mut self, failure: Option<Failure>) {
        *self = Self::Ended { address: self.address(), failure };
    }

    pub(super) fn open(&self) -> Option<Arc<ChannelHandle>> {
        let Self::Open(handle) = self else { return None };
        handle.upgrade().filter(|handle| !handle.is_closed())
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        if let Self::Ended { failure, .. } = self { *failure } else { None }
    }
}

/// A channel that a handle has opened, and the gate has not admitted yet.
pub(super) struct Joining {
    pub(super) number: usize,
    /// It goes on from the failed channel of that number.
    pub(super) replaces: bool,
    pub(super) reader: ChannelReader,
    pub(super) probe: Arc<ChannelProbe>,
    pub(super) budget: Arc<AssemblyBudget>,
}

pub(super) struct ChannelTable {
    pub(super) channels: VecDeque<ChannelStatus>,
    pub(super) joining: VecDeque<Joining>,
    /// The numbers of added channels that are gone, oldest first.
    pub(super) free_numbers: VecDeque<usize>,
    pub(super) keep_open: bool,
    /// What a handle needs to add a channel: the opener, and the interrupt that tells the gate. That is raised
    /// and cleared under the table's lock. `None` once the gate is dropped, or has become part of a union.
    pub(super) gate: Option<(Opener, Arc<Interrupt>)>,
}

pub(super) type SharedTable = Arc<Mutex<ChannelTable>>;

impl ChannelTable {
    pub(super) fn new(
        channels: VecDeque<ChannelStatus>,
        keep_open: bool,
        opener: Opener,
        changed: Arc<Interrupt>,
    ) -> Self {
        let (joining, free_numbers) = Default::default();
        Self { channels, joining, free_numbers, keep_open, gate: Some((opener, changed)) }
    }

    pub(super) fn status(&self, channel: usize) -> Result<&ChannelStatus> {
        let count = self.channels.len();
        self.channels.get(channel).ok_or_else(|| no_such_channel(channel, count))
    }

    /// Requests `source` as a new channel, and returns its number.
    pub(super) fn add_channel(&mut self, source: ChannelSpec, probe: &GateProbe) -> Result<usize> {
        let reuses =
            self.free_numbers.len() > RESTING_NUMBERS || self.channels.len() == limits::GATE_CHANNELS;
        let number = self.free_numbers.front().copied().filter(|_| reuses).unwrap_or(self.channels.len());
        check_channel_count(number + 1)?;
        self.open_channel(number, false, source, probe)?;
        self.free_numbers.pop_front_if(|free| *free == number);
        Ok(number)
    }

    /// Requests `source` as channel `number`, which is either the next one or one that has ended.
    pub(super) fn open_channel(
        &mut self,
        number: usize,
        replaces: bool,
        source: ChannelSpec,
        probe: &GateProbe,
    ) -> Result<()> {
        let Some((opener, _)) = &self.gate else {
            return Err(Error::invalid("the gate is dropped, or part of a union, which has its own handle"));
        };
        let (reader, node) = opener.open_later(number, source)?;
        let status = ChannelStatus::Open(Arc::downgrade(reader.handle()));
        match self.channels.get_mut(number) {
            Some(ended) => *ended = status,
            None => self.channels.push_back(status),
        }
        let probe = probe.watch(number, replaces, reader.handle(), node);
        self.joining.push_back(Joining { number, replaces, reader, probe, budget: opener.budget.clone() });
        self.notify_gate();
        Ok(())
    }

    /// Makes the gate look at the table at its next read, and ends its wait.
    pub(super) fn notify_gate(&self) {
        self.gate.iter().for_each(|(_, changed)| changed.raise());
    }
}

pub(super) fn no_such_channel(channel: usize, count: usize) -> Error {
    Error::invalid(format!("the gate has no channel {channel}: it has {count}, counted from 0"))
}
