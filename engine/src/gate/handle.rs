//! What other threads can do with a gate while one reads it.

use std::fmt;
use std::sync::{Arc, MutexGuard};

use tidegate_shm::Origin;
use tidegate_transport::{
    ChannelHandle, ChannelSpec, Error, ErrorExt, ErrorKind, Position, Result, ToAddress, check_origin, lock,
};

use super::table::{ChannelStatus, ChannelTable, Failure, SharedTable};
use crate::GateMetrics;
use crate::event::check_payload;
use crate::metrics::probe::GateProbe;

/// Where the [replacement](GateHandle::replace_channel) of a failed channel starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// After this many records of the channel. It must be the failed channel's
    /// [`resume_position`](GateHandle::resume_position). An ordinary partition must begin with the next
    /// record. A stored one holds the whole stream, and is read from the next record on.
    At(u64),
    /// Anywhere. The caller accepts that records may be missing or repeated.
    AcceptGap,
    /// At this position, as with [`starting_at`](crate::GateBuilder::starting_at). The caller accepts that
    /// records may be missing or repeated.
    From(Position),
}

/// A gate, for any thread. Once the gate is gone, adding a channel fails and other calls do nothing.
///
/// ```
/// # use tidegate::{Address, Event, Item, Node};
/// # let node = Node::builder().start()?;
/// # let _finish = node.partition("late").open()?.finish();
/// let mut gate = node.gate().unknown_channel("late", 0).open()?;
/// let handle = gate.handle();
/// let scheduler = std::thread::spawn(move || handle.locate(0, Address::this_node()));
/// assert!(matches!(gate.next()?, Some(Item::Event { event: Event::End, .. })));
/// # scheduler.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct GateHandle {
    pub(super) table: SharedTable,
    pub(super) probe: Arc<GateProbe>,
    pub(super) origin: Origin,
}

impl GateHandle {
    /// Says where an [unknown channel](crate::GateBuilder::unknown_channel)'s producer is. Its
    /// request timeout starts now.
    pub fn locate(&self, channel: usize, address: impl ToAddress) -> Result<()> {
        let (status, address) = (self.table()?.status(channel)?.clone(), address.to_address()?);
        let outcome = match status {
            ChannelStatus::Ended { address: Some(known), .. } if known != address => {
                Err(Error::invalid(format!("it has ended, and its producer was at {known}")))
            }
            _ => status.open().map_or(Ok(()), |open| open.locate(&address)),
        };
        outcome.map_err(|error| error.on_channel(channel))
    }

    /// Adds a channel to the running gate, and returns its number. It has the settings that the gate
    /// was opened with, or in a union those of the first member.
    ///
    /// Numbers count up. Once more than 1,024 added channels have finished or were cancelled, the number of
    /// the one that ended first is used again.
    ///
    /// ```
    /// # use tidegate::{Address, Event, Item, Node};
    /// # let node = Node::builder().start()?;
    /// # let _finish = node.partition("late").open()?.finish();
    /// let mut gate = node.gate().open()?;
    /// let handle = gate.handle();
    /// handle.keep_open(true);
    /// let scheduler = std::thread::spawn(move || handle.add_channel(Address::this_node(), "late", 0));
    /// assert!(matches!(gate.next()?, Some(Item::Event { channel: 0, event: Event::End })));
    /// # scheduler.join().unwrap()?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn add_channel(
        &self,
        address: impl ToAddress,
        partition: impl Into<String>,
        subpartition: usize,
    ) -> Result<usize> {
        let source = ChannelSpec::new(Some(address.to_address()?), partition, subpartition);
        self.table()?.add_channel(source, &self.probe)
    }

    /// [`add_channel`](Self::add_channel) for a channel that [starts at](crate::GateBuilder::starting_at) `position`.
    pub fn add_channel_at(
        &self,
        address: impl ToAddress,
        partition: impl Into<String>,
        subpartition: usize,
        position: Position,
    ) -> Result<usize> {
        let source = ChannelSpec::new(Some(address.to_address()?), partition, subpartition);
        self.table()?.add_channel(ChannelSpec { start: Some(position), ..source }, &self.probe)
    }

    /// Gives a failed channel a new producer. The channel keeps its number, its pause and its limit,
    /// and an [`Input`](crate::Input)'s checkpoints complete again.
    ///
    /// A channel has failed once a read has come to its error. A replacement that does not start
    /// where the channel stopped is refused with [`InvalidState`](ErrorKind::InvalidState), unless
    /// the caller accepts the gap.
    pub fn replace_channel(
        &self,
        channel: usize,
        address: impl ToAddress,
        partition: impl Into<String>,
        subpartition: usize,
        resume: Resume,
    ) -> Result<()> {
        let mut source = ChannelSpec::new(Some(address.to_address()?), partition, subpartition);
        let mut table = self.table()?;
        let Some(Failure { records: position, next }) = table.status(channel)?.failure() else {
            return Err(Error::invalid("only a channel that has failed can be replaced").on_channel(channel));
        };
        if let Resume::At(start) = resume
            && position != Some(start)
        {
            let stop = position.map_or("an unknown number of".into(), |position| position.to_string());
            let message = format!(
                "it stopped after {stop} records, and its replacement starts after {start}; start it \
                 where the channel stopped, or pass `Resume::AcceptGap`"
            );
            return Err(Error::new(ErrorKind::InvalidState, message).on_channel(channel));
        }
        match resume {
            Resume::At(_) => (source.start, source.resumes) = (Some(next), true),
            Resume::From(position) => source.start = Some(position),
            Resume::AcceptGap => {}
        }
        table.open_channel(channel, true, source, &self.probe).map_err(|error| error.on_channel(channel))
    }

    /// How many records a failed channel has delivered, under all its producers. `None` if it has
    /// not failed, or if its producer broke the protocol, so that the count cannot be trusted.
    pub fn resume_position(&self, channel: usize) -> Option<u64> {
        self.table().ok()?.channels.get(channel)?.failure()?.records
    }

    /// While set, a gate whose channels have all ended waits for more, and does not give `None`.
    pub fn keep_open(&self, keep_open: bool) {
        let Ok(mut table) = self.table() else { return };
        table.keep_open = keep_open;
        table.notify_gate();
    }

    /// Sends up to 16 KiB back to one channel's producer, without waiting and without credit.
    ///
    /// Events arrive in order. They are held until the channel is open, and dropped if it has
    /// ended. With 64 of them not handled yet, the error is [`Full`](crate::ErrorKind::Full).
    pub fn send_task_event(&self, channel: usize, payload: impl AsRef<[u8]>) -> Result<()> {
        let open = self.table()?.status(channel)?.open();
        send_to_all(open.map(|open| (channel, open)).as_slice(), payload.as_ref())
    }

    /// [`send_task_event`](Self::send_task_event) on every channel, or on none.
    pub fn broadcast_task_event(&self, payload: impl AsRef<[u8]>) -> Result<()> {
        let open = |(channel, status): (usize, &ChannelStatus)| Some((channel, status.open()?));
        let channels: Vec<_> = self.table()?.channels.iter().enumerate().filter_map(open).collect();
        send_to_all(&channels, payload.as_ref())
    }

    /// A snapshot of the gate's counters.
    pub fn metrics(&self) -> GateMetrics {
        check_origin(self.origin).map(|()| self.probe.snapshot()).unwrap_or_default()
    }

    /// It fails in a forked child, where nothing may ever release the lock.
    fn table(&self) -> Result<MutexGuard<'_, ChannelTable>> {
        check_origin(self.origin).map(|()| lock(&self.table))
    }
}

/// Reserves a place on each channel first, so that either all get the event or none does.
fn send_to_all(channels: &[(usize, Arc<ChannelHandle>)], payload: &[u8]) -> Result<()> {
    check_payload(payload)?;
    let mut reserved = Vec::new();
    let outcome = channels.iter().try_for_each(|(channel, open)| {
        open.reserve_task_event().map(|()| reserved.push(open)).map_err(|error| error.on_channel(*channel))
    });
    reserved.into_iter().for_each(|open| open.send_task_event(outcome.is_ok().then_some(payload)));
    outcome
}

impl fmt::Debug for GateHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateHandle").field("name", &self.probe.name()).finish_non_exhaustive()
    }
}
