//! An input's part of a checkpoint, and whether it fits the input that restores it.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::time::SystemTime;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use super::by_channel::put;
use super::time::{ChannelTime, NO_TIME};
use super::unsent::{SavedOutput, Unsent};
use crate::gate::SavedRun;
use crate::{Event, KeyGroups};

/// An input's part of a checkpoint: its watermarks and, if the checkpoint was unaligned, the
/// records and events that its barriers overtook. That includes the queued output of a
/// [`Stage`](crate::Stage).
///
/// Store [`to_bytes`](Self::to_bytes) beside the application's snapshot, and after a restart give
/// [`from_bytes`](Self::from_bytes) to [`restore`](super::InputBuilder::restore). A clone shares
/// the records.
#[derive(Clone, PartialEq, Eq)]
pub struct InputState {
    pub(super) checkpoint_id: u64,
    pub(super) layout: Layout,
    pub(super) progress: SavedProgress,
    /// For each channel, oldest first.
    pub(super) in_flight: Vec<Vec<InFlight>>,
    /// For each output of a stage. Empty unless one of them holds something.
    pub(super) outputs: Vec<SavedOutput>,
    /// It came from [`InputState::redistribute`], so it does not know its gate's channels.
    pub(super) redistributed: bool,
    /// Random, and new for each state that is taken or dealt out. Versions 1 and 2 have none.
    pub(super) id: Option<NonZeroU64>,
    /// The number of key groups, if its producers have set one.
    pub(super) key_groups: Option<usize>,
}

/// Which share of its producers' output an input reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub consumers: Option<usize>,
    /// For each channel.
    pub subpartitions: Vec<usize>,
    /// The CRC-32 of each partition's name, for the channels that the input was opened with. It is empty
    /// if they are unknown.
    pub partitions: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SavedProgress {
    pub watermark: i64,
    pub channels: Vec<ChannelProgress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChannelProgress {
    pub time: ChannelTime,
    pub data_ended: bool,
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

    /// As a state holds it. A restored channel has a new producer, which sends its own end.
    pub fn saved(&self) -> Self {
        match self {
            Self::Event(Event::End) => Self::Event(Event::EndOfData),
            other => other.clone(),
        }
    }
}

impl InputState {
    /// The id of its checkpoint.
    pub fn checkpoint_id(&self) -> u64 {
        self.checkpoint_id
    }

    /// The merged watermark at the snapshot, if there was one.
    pub fn watermark(&self) -> Option<i64> {
        Some(self.progress.watermark).filter(|&watermark| watermark != NO_TIME)
    }

    /// Whether the application had processed all data of every channel, as at a final checkpoint.
    pub fn has_data_ended(&self) -> bool {
        let channels = &self.progress.channels;
        !channels.is_empty() && channels.iter().all(|channel| channel.data_ended)
    }

    /// The number of records in flight.
    pub fn records(&self) -> u64 {
        let records = |entry: &InFlight| if let InFlight::Records(run) = entry { run.records } else { 0 };
        let unread: u64 = self.in_flight.iter().flatten().map(|entry| u64::from(records(entry))).sum();
        unread + self.unsent().flat_map(Unsent::records).count() as u64
    }

    /// The memory that its data in flight takes, as
    /// [`max_state_bytes`](super::InputBuilder::max_state_bytes) counts it.
    pub fn size_bytes(&self) -> usize {
        let unread = self.in_flight.iter().flatten().map(InFlight::size_bytes);
        unread.chain(self.unsent().map(Unsent::size_bytes)).sum()
    }

    /// Says that the job goes on with this fixed number of key groups, so that a restore or a
    /// [`redistribute`](Self::redistribute) may go to any number of consumers up to that.
    ///
    /// A state knows the number by itself if its producers have set
    /// [`key_groups`](crate::PartitionBuilder::key_groups) and are not stored. Otherwise it counts on the
    /// default, and refuses a scale at which that changes.
    #[must_use]
    pub fn with_key_groups(self, groups: usize) -> Self {
        Self { key_groups: Some(groups.clamp(1, u32::MAX as usize)), ..self }
    }

    /// Why keys cannot keep their groups from `then` consumers to `now`, if they cannot. State that the
    /// application moves by group would then part from its keys.
    pub(super) fn key_group_change(&self, then: usize, now: usize) -> Option<String> {
        let default = |consumers| KeyGroups::new(consumers).ok().map(|groups| groups.groups());
        match self.key_groups {
            _ if then == now => None,
            Some(groups) => (now > groups).then(|| {
                format!(
                    "its {groups} key groups are too few for {now} consumers; move the application's state \
                     by key, and name the new number with `InputState::with_key_groups`"
                )
            }),
            None => default(then).zip(default(now)).filter(|(old, new)| old != new).map(|(old, new)| {
                format!(
                    "the default number of key groups changes from {old} to {new} between {then} and {now} \
                     consumers; give the producers a fixed `key_groups`, and name it with \
                     `InputState::with_key_groups`"
                )
            }),
        }
    }

    fn unsent(&self) -> impl Iterator<Item = &Unsent> {
        self.outputs.iter().flat_map(|output| &output.entries)
    }

    pub(super) fn set_outputs(&mut self, outputs: Vec<SavedOutput>) {
        let holds_something = outputs.iter().any(|output| !output.entries.is_empty());
        self.outputs = if holds_something { outputs } else { Vec::new() };
    }

    pub(crate) fn take_outputs(&mut self) -> Vec<SavedOutput> {
        std::mem::take(&mut self.outputs)
    }

    pub(super) fn new(
        checkpoint_id: u64,
        layout: Layout,
        progress: SavedProgress,
        in_flight: Vec<Vec<InFlight>>,
    ) -> Self {
        // Forked processes draw the same keys for `RandomState`, so the process and the time go in too.
        let random = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        let (id, key_groups) = (Some(NonZeroU64::MIN | random), None);
        Self {
            checkpoint_id,
            layout,
            progress,
            in_flight,
            outputs: Vec::new(),
            redistributed: false,
            id,
            key_groups,
        }
    }

    /// Whether the channel's data had ended, or its end is in flight.
    pub(super) fn has_end_of_data(&self, channel: usize) -> bool {
        self.progress.channels[channel].data_ended
            || self.in_flight[channel].contains(&InFlight::Event(Event::EndOfData))
    }

    /// Adds a channel that stands at the merged watermark, with nothing in flight.
    pub(super) fn add_channel(&mut self, channel: usize, subpartition: usize) {
        let time = ChannelTime { watermark: self.progress.watermark, idle: false };
        put(&mut self.layout.subpartitions, channel, subpartition);
        put(&mut self.progress.channels, channel, ChannelProgress { time, data_ended: false });
        put(&mut self.in_flight, channel, Vec::new());
    }

    pub(super) fn fresh(layout: Layout) -> Self {
        Self::at(NO_TIME, layout)
    }

    /// A state with nothing in flight, whose channels all stand at `watermark`.
    pub(super) fn at(watermark: i64, layout: Layout) -> Self {
        let count = layout.subpartitions.len();
        let channel = ChannelProgress { time: ChannelTime { watermark, idle: false }, data_ended: false };
        let progress = SavedProgress { watermark, channels: vec![channel; count] };
        Self::new(0, layout, progress, vec![Vec::new(); count])
    }

    /// The state for an input of this layout, in a stage whose outputs have these numbers of
    /// subpartitions. With nothing in flight any layout will do, but only the merged watermark
    /// carries over to another one.
    pub(super) fn fit(&self, layout: Layout, outputs: &[usize]) -> Result<Self> {
        let mut state = self.clone();
        if std::mem::take(&mut state.redistributed) {
            (self.in_flight.len()..layout.subpartitions.len())
                .for_each(|channel| state.add_channel(channel, 0));
            state
                .layout
                .subpartitions
                .iter_mut()
                .zip(&layout.subpartitions)
                .for_each(|(own, now)| *own = *now);
            state.layout.consumers = layout.consumers.and(self.layout.consumers);
        }
        let Some(difference) = state.layout.difference(&layout).or_else(|| self.output_difference(outputs))
        else {
            state.layout = layout;
            return Ok(state);
        };
        if self.in_flight.iter().all(Vec::is_empty) && self.outputs.is_empty() {
            let scales = self.layout.consumers.zip(layout.consumers);
            let Some(change) = scales.and_then(|(then, now)| self.key_group_change(then, now)) else {
                return Ok(Self::at(self.progress.watermark, layout));
            };
            let message = format!("cannot restore checkpoint {}: {change}", self.checkpoint_id);
            return Err(Error::new(ErrorKind::InvalidState, message));
        }
        let message = format!(
            "cannot restore checkpoint {}: it {difference}, so its data in flight would reach the wrong \
             place; restore it as it was taken, or deal it out with `InputState::redistribute`",
            self.checkpoint_id
        );
        Err(Error::new(ErrorKind::InvalidState, message))
    }

    fn output_difference(&self, outputs: &[usize]) -> Option<String> {
        let mut filled = self.outputs.iter().enumerate().filter(|(_, saved)| !saved.entries.is_empty());
        filled.find_map(|(index, saved)| {
            let misfit = match outputs.get(index) {
                Some(&subpartitions) => saved.misfit(subpartitions)?,
                None => "is missing".into(),
            };
            Some(format!("holds data for a stage's output {index}, which {misfit}"))
        })
    }

    /// A restarted producer starts active without sending `Active`. So each channel that the old
    /// producer left idle turns active where its data in flight ends.
    pub(super) fn activate_channels(&mut self) {
        for (channel, queue) in self.progress.channels.iter_mut().zip(&mut self.in_flight) {
            if queue.is_empty() {
                channel.time.idle = false;
            } else if channel.time.idle || queue.contains(&InFlight::Event(Event::Idle)) {
                queue.push(InFlight::Event(Event::Active));
            }
        }
    }

    /// A restored stage starts active too, so `Active` follows any idleness in its queued output.
    pub(super) fn activate_outputs(&mut self) {
        for SavedOutput { entries, .. } in &mut self.outputs {
            if entries.iter().any(|entry| matches!(entry, Unsent::Event(_, Event::Idle))) {
                entries.push(Unsent::Event(None, Event::Active));
            }
        }
    }
}

impl Layout {
    /// Restarted producers may take new names, so only the same names in another order are a difference.
    fn first_moved_partition(&self, now: &Self) -> Option<usize> {
        let (mut then, mut now) =
            (self.partitions.clone(), now.partitions.get(..self.partitions.len())?.to_vec());
        let channel = then.iter().zip(&now).position(|(then, now)| then != now)?;
        then.sort_unstable();
        now.sort_unstable();
        (then == now).then_some(channel)
    }

    fn difference(&self, now: &Self) -> Option<String> {
        if self.consumers != now.consumers {
            let [then, now] =
                [self, now].map(|layout| layout.consumers.map_or("unset".into(), |n| n.to_string()));
            return Some(format!("was taken with `consumers` {then}, which is now {now}"));
        }
        let moved = self.first_moved_partition(now);
        let (then, now) = (&self.subpartitions, &now.subpartitions);
        if then.len() != now.len() {
            return Some(format!("was taken with {} channels, and this gate has {}", then.len(), now.len()));
        }
        if let Some(channel) = moved {
            return Some(format!("read the same partitions in another order, from channel {channel} on"));
        }
        let channel = then.iter().zip(now).position(|(then, now)| then != now)?;
        Some(format!(
            "read subpartition {} on channel {channel}, which now reads {}",
            then[channel], now[channel]
        ))
    }
}

impl fmt::Debug for InputState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InputState")
            .field("checkpoint_id", &self.checkpoint_id)
            .field("records", &self.records())
            .finish_non_exhaustive()
    }
}
