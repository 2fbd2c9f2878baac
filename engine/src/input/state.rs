//! An input's part of a checkpoint.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::SystemTime;

use super::saved_channel::{InFlight, SavedChannel};
use super::time::NO_TIME;
use super::unsent::{SavedOutput, Unsent};
use crate::{Event, KeyGroups};

/// An input's part of a checkpoint: its watermarks, the positions of its stored channels and, if the
/// checkpoint was unaligned, what its barriers overtook on the other channels. That includes the queued output of a
/// [`Stage`](crate::Stage).
///
/// Store [`to_bytes`](Self::to_bytes) beside the application's snapshot, and after a restart give
/// [`from_bytes`](Self::from_bytes) to [`restore`](super::InputBuilder::restore). A clone shares
/// the records.
#[derive(Clone, PartialEq, Eq)]
pub struct InputState {
    pub(super) checkpoint_id: u64,
    /// The merged one.
    pub(super) watermark: i64,
    pub(super) consumers: Option<usize>,
    pub(super) channels: Vec<SavedChannel>,
    /// For each output of a stage. Empty unless one of them holds something.
    pub(super) outputs: Vec<SavedOutput>,
    pub(super) dealt: Dealt,
    /// Random, and new for each state that is taken or dealt out. Versions 1 and 2 have none.
    pub(super) id: Option<NonZeroU64>,
    /// The number of key groups, if its producers have set one.
    pub(super) key_groups: Option<usize>,
}

/// How a state came to its input, which decides how its channels are matched with the gate's.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Dealt {
    /// It was taken there. Its channels are the gate's, in order.
    Not,
    /// From [`InputState::redistribute`]. Its channels are numbers that hold records. `logs` has the stored
    /// channels of all the old consumers, of which the gate may read any.
    ByRecord { logs: Arc<[SavedChannel]> },
    /// From [`InputState::rescale`]. Its channels are the gate's, in any order.
    ByChannel,
}

impl InputState {
    /// The id of its checkpoint.
    pub fn checkpoint_id(&self) -> u64 {
        self.checkpoint_id
    }

    /// The merged watermark at the snapshot, if there was one.
    pub fn watermark(&self) -> Option<i64> {
        Some(self.watermark).filter(|&watermark| watermark != NO_TIME)
    }

    /// Whether the application had processed all data of every channel, as at a final checkpoint.
    pub fn has_data_ended(&self) -> bool {
        !self.channels.is_empty() && self.channels.iter().all(|channel| channel.data_ended)
    }

    /// Its channels, with those that were added while the input ran.
    pub fn channels(&self) -> &[SavedChannel] {
        &self.channels
    }

    /// The number of records in flight that it holds. Those of a stored channel stay in the log.
    pub fn records(&self) -> u64 {
        let records = |entry: &InFlight| if let InFlight::Records(run) = entry { run.records } else { 0 };
        let unread: u64 = self.unread().map(|entry| u64::from(records(entry))).sum();
        unread + self.unsent().flat_map(Unsent::records).count() as u64
    }

    /// The memory that its data in flight takes, as
    /// [`max_state_bytes`](super::InputBuilder::max_state_bytes) counts it.
    pub fn size_bytes(&self) -> usize {
        let unread = self.unread().map(InFlight::size_bytes);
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

    pub(super) fn unread(&self) -> impl Iterator<Item = &InFlight> {
        self.channels.iter().flat_map(|channel| &channel.in_flight)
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
        watermark: i64,
        consumers: Option<usize>,
        channels: Vec<SavedChannel>,
    ) -> Self {
        // Forked processes draw the same keys for `RandomState`, so the process and the time go in too.
        let random = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        let (id, key_groups, outputs) = (Some(NonZeroU64::MIN | random), None, Vec::new());
        Self { checkpoint_id, watermark, consumers, channels, outputs, dealt: Dealt::Not, id, key_groups }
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

impl fmt::Debug for InputState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InputState")
            .field("checkpoint_id", &self.checkpoint_id)
            .field("records", &self.records())
            .finish_non_exhaustive()
    }
}
