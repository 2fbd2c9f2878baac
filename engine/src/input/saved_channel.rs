//! One channel's part of an input's state.

use std::fmt;
use std::sync::Arc;

use tidegate_transport::Position;

use super::time::{ChannelTime, NO_TIME};
use crate::Event;
use crate::gate::SavedRun;

/// What an [`InputState`](super::InputState) knows of one channel.
#[derive(Clone, PartialEq, Eq)]
pub struct SavedChannel {
    pub(super) feed: Feed,
    pub(super) time: ChannelTime,
    pub(super) data_ended: bool,
    /// Oldest first.
    pub(super) in_flight: Vec<InFlight>,
}

/// What a channel reads, and where it goes on after what is in flight.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Feed {
    /// Empty if it is unknown.
    pub partition: Arc<str>,
    pub subpartition: usize,
    /// It had finished, or was cancelled.
    pub finished: bool,
    /// Its data ended after the checkpoint's barrier and before the snapshot, so all that it has left was read.
    pub repeats: bool,
    /// `None` unless the partition is known to be stored.
    pub log: Option<LogPosition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LogPosition {
    pub position: Position,
    /// It is before the checkpoint's barrier, so the checkpoint needs the part of the log between the two.
    pub is_behind: bool,
}

/// Something that has left the gate, and that the application has not processed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum InFlight {
    Records(SavedRun),
    /// Never a barrier or a cancel marker.
    Event(Event),
}

impl InFlight {
    /// The memory that it takes.
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Records(SavedRun { framed: bytes, .. }) | Self::Event(Event::User(bytes)) => {
                    bytes.len()
                }
                Self::Event(_) => 0,
            }
    }

    /// As a state holds it. A restored channel reports its own end.
    pub fn saved(&self) -> Self {
        match self {
            Self::Event(Event::End) => Self::Event(Event::EndOfData),
            other => other.clone(),
        }
    }
}

impl Feed {
    pub fn new(partition: &str, subpartition: usize) -> Self {
        Self { partition: partition.into(), subpartition, ..Self::default() }
    }

    /// What tells it from other channels. Addresses change with a restart, so they do not count.
    pub fn key(&self) -> (Arc<str>, usize) {
        (self.partition.clone(), self.subpartition)
    }

    pub fn is_behind(&self) -> bool {
        self.log.is_some_and(|log| log.is_behind)
    }
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "subpartition {} of {:?}", self.subpartition, self.partition)
    }
}

impl SavedChannel {
    /// The name of the partition that it reads. It is empty in a state of version 1 or 2.
    pub fn partition(&self) -> &str {
        &self.feed.partition
    }

    /// The subpartition that it reads.
    pub fn subpartition(&self) -> usize {
        self.feed.subpartition
    }

    /// Where it goes on, if its partition is stored.
    pub fn position(&self) -> Option<Position> {
        self.feed.log.map(|log| log.position)
    }

    /// Whether it had finished before the checkpoint's barrier, or was cancelled.
    pub fn has_finished(&self) -> bool {
        self.feed.finished
    }

    /// Whether it is idle once what is in flight has been read.
    pub fn is_idle(&self) -> bool {
        let status = |entry: &InFlight| match entry {
            InFlight::Event(Event::Idle) => Some(true),
            InFlight::Event(Event::Active | Event::EndOfData) => Some(false),
            _ => None,
        };
        self.in_flight.iter().rev().find_map(status).unwrap_or(self.time.idle)
    }

    /// An active channel at `watermark`, with nothing in flight.
    pub(super) fn at(watermark: i64, feed: Feed) -> Self {
        Self { feed, time: ChannelTime { watermark, idle: false }, data_ended: false, in_flight: Vec::new() }
    }

    /// Whether its data had ended, or its end is in flight.
    pub(super) fn has_end_of_data(&self) -> bool {
        self.data_ended || self.in_flight.contains(&InFlight::Event(Event::EndOfData))
    }

    /// The same channel for an input whose time starts at `watermark`. Its own time, its idleness and the end
    /// of its data become events in flight, so that input merges and reports them as any others.
    pub(super) fn moved_to(&self, watermark: i64) -> Self {
        let ChannelTime { watermark: own, idle } = self.time;
        let events = [
            (!self.data_ended && own != NO_TIME).then_some(Event::Watermark(own)),
            idle.then_some(Event::Idle),
            self.data_ended.then_some(Event::EndOfData),
        ];
        let in_flight =
            events.into_iter().flatten().map(InFlight::Event).chain(self.in_flight.iter().cloned());
        Self { in_flight: in_flight.collect(), ..Self::at(watermark, self.feed.clone()) }
    }

    /// A restarted producer starts active without sending `Active`. So a channel that the old producer left
    /// idle turns active where its data in flight ends.
    pub(super) fn activate(&mut self) {
        if self.in_flight.is_empty() {
            self.time.idle = false;
        } else if self.is_idle() {
            self.in_flight.push(InFlight::Event(Event::Active));
        }
    }
}

impl fmt::Debug for SavedChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedChannel")
            .field("partition", &self.partition())
            .field("subpartition", &self.subpartition())
            .field("position", &self.position())
            .finish_non_exhaustive()
    }
}
