//! What a gate shares with its handles: the status of each channel, and the channels that a handle
//! has opened and the gate has not taken in yet. The gate locks it only when a channel joins or ends.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use tidegate_transport::{Address, ChannelHandle, ChannelSpec, Error, ErrorExt, Position, Result, lock};

use super::opener::{NewChannel, Opener};
use super::signals::Interrupt;
use crate::probe::{ChannelProbe, GateProbe};

#[derive(Clone)]
pub(super) enum ChannelStatus {
    /// Weak, so that a `GateHandle` never keeps an ended channel's descriptors open.
    Open(Weak<ChannelHandle>),
    Ended {
        how: Ending,
        address: Option<Address>,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// Finished or cancelled, so it cannot be replaced.
    Closed,
    /// A failed channel can be replaced. `position` is the number of records that it delivered, if that is known.
    /// `next` is where a stored partition has the record after those.
    Failed { position: Option<u64>, next: Position },
}

impl ChannelStatus {
    pub(super) fn end(&mut self, how: Ending) {
        let address = match self {
            Self::Open(handle) => handle.upgrade().and_then(|handle| handle.address().cloned()),
            Self::Ended { address, .. } => address.take(),
        };
        *self = Self::Ended { how, address };
    }

    pub(super) fn open(&self) -> Option<Arc<ChannelHandle>> {
        let Self::Open(handle) = self else { return None };
        handle.upgrade().filter(|handle| !handle.is_closed())
    }
}

/// A channel that a handle has opened, and the gate has not admitted yet.
pub(super) struct Joining {
    pub(super) number: usize,
    pub(super) channel: NewChannel,
    pub(super) probe: Arc<ChannelProbe>,
}

pub(super) struct ChannelTable {
    pub(super) channels: VecDeque<ChannelStatus>,
    pub(super) joining: VecDeque<Joining>,
    pub(super) keep_open: bool,
    /// `None` once the gate is dropped, or has become part of a union.
    gate: Option<GateAccess>,
}

/// What a handle needs to add a channel to the gate.
struct GateAccess {
    opener: Opener,
    changed: Arc<Interrupt>,
}

pub(super) type SharedTable = Arc<Mutex<ChannelTable>>;

impl ChannelTable {
    pub(super) fn status(&self, channel: usize) -> Result<&ChannelStatus> {
        let count = self.channels.len();
        self.channels.get(channel).ok_or_else(|| no_such_channel(channel, count))
    }

    /// Requests `source` as channel `number`, which is either the next one or a failed one.
    pub(super) fn open_channel(
        &mut self,
        number: usize,
        source: ChannelSpec,
        probe: &GateProbe,
    ) -> Result<()> {
        let Some(GateAccess { opener, .. }) = &mut self.gate else {
            return Err(Error::invalid("the gate is dropped, or part of a union, which has its own handle"));
        };
        let channel = opener.open_later(number, source)?;
        let status = ChannelStatus::Open(Arc::downgrade(channel.reader.handle()));
        match self.channels.get_mut(number) {
            Some(failed) => *failed = status,
            None => self.channels.push_back(status),
        }
        let probe = probe.watch(number, channel.reader.handle(), &channel.node);
        self.joining.push_back(Joining { number, channel, probe });
        self.notify_gate();
        Ok(())
    }

    /// Makes the gate look at the table at its next read, and ends its wait.
    pub(super) fn notify_gate(&self) {
        self.gate.iter().for_each(|gate| gate.changed.raise());
    }
}

pub(super) fn no_such_channel(channel: usize, count: usize) -> Error {
    Error::invalid(format!("the gate has no channel {channel}: it has {count}, counted from 0"))
}

/// The gate's own reference to its table. After it is dropped no channel can join.
pub(super) struct TableOwner {
    pub(super) shared: SharedTable,
    /// Raised when a handle has changed the table. It is raised and cleared under the table's lock.
    pub(super) changed: Arc<Interrupt>,
}

impl TableOwner {
    pub(super) fn new(
        channels: VecDeque<ChannelStatus>,
        keep_open: bool,
        opener: Opener,
        changed: Arc<Interrupt>,
    ) -> Self {
        let gate = Some(GateAccess { opener, changed: changed.clone() });
        let table = ChannelTable { channels, joining: VecDeque::new(), keep_open, gate };
        Self { shared: Arc::new(Mutex::new(table)), changed }
    }

    /// Refuses further channels. Those that a handle has already opened still join the gate.
    pub(super) fn take_opener(&self) -> Opener {
        lock(&self.shared).gate.take().expect("a gate joins one union").opener
    }

    /// The channels, for a union. They are copied only if a handle still needs them.
    pub(super) fn into_channels(self) -> VecDeque<ChannelStatus> {
        let has_handles = Arc::strong_count(&self.shared) > 1;
        let channels = &mut lock(&self.shared).channels;
        if has_handles { channels.clone() } else { std::mem::take(channels) }
    }
}

impl Drop for TableOwner {
    fn drop(&mut self) {
        let mut table = lock(&self.shared);
        table.gate = None;
        table.joining.drain(..).for_each(|joining| joining.probe.end());
    }
}
