//! What an [`Input`](super::Input) hands to the application.

use std::time::Duration;

use bytes::Bytes;

use super::state::InputState;
use super::unsent::SavedOutput;
use crate::{Barrier, Event, Records};

/// One step of an [`Input`](super::Input).
#[derive(Debug)]
pub enum InputItem<'a> {
    /// A run of records from one channel.
    Records(Records<'a>),
    /// A watermark, a step of a checkpoint, or another event.
    Event(InputEvent),
}

/// An event of the input as a whole, which it derives from its channels' events.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputEvent {
    /// The merged watermark has risen. [`i64::MAX`] means that no channel has records left.
    Watermark(i64),
    /// Every channel that may still send records is idle.
    Idle,
    /// The input is no longer idle.
    Active,
    /// Snapshot the application's state now, before reading on, and send the barrier downstream.
    /// The snapshot is valid once the same id is [`Completed`](Self::Completed).
    Snapshot(Barrier),
    /// The checkpoint of the last [`Snapshot`](Self::Snapshot) is complete at this input. Its barriers in
    /// stored channels are durable, and so are those in a stage's stored outputs.
    Completed(Checkpoint),
    /// A checkpoint will never complete here. Discard its snapshot, if it came to one.
    #[non_exhaustive]
    Aborted {
        /// The id of its barriers.
        id: u64,
        /// Why.
        reason: AbortReason,
        /// The time since it began here.
        alignment: Duration,
    },
    /// Every channel has ended its data or finished. Barriers may still come.
    EndOfData,
    /// A producer's [`Event::User`].
    User {
        /// Where it came from.
        channel: usize,
        /// What the producer sent.
        payload: Bytes,
    },
    /// A subscriber that [skips](crate::WhenBehind::Skip) has missed records. No checkpoint completes until
    /// the application [accepts](super::Input::accept_gap) that.
    Gap {
        /// The channel's number.
        channel: usize,
        /// How many. Any events among them are lost too.
        records: u64,
    },
    /// A channel has finished.
    Finished {
        /// The channel's number.
        channel: usize,
    },
    /// The channel has lost its connection and [dials again](crate::GateBuilder::reconnect).
    Reconnecting {
        /// The channel's number.
        channel: usize,
    },
    /// The channel has a producer again, and goes on with no gap and no repeat.
    Reconnected {
        /// The channel's number.
        channel: usize,
    },
}

impl InputEvent {
    /// The event that a stage in the middle of a pipeline passes on for this one, if any.
    pub fn downstream(&self) -> Option<Event> {
        match self {
            Self::Watermark(watermark) => Some(Event::Watermark(*watermark)),
            Self::Idle => Some(Event::Idle),
            Self::Active => Some(Event::Active),
            Self::Snapshot(barrier) => Some(Event::Barrier(barrier.clone())),
            Self::Aborted { id, .. } => Some(Event::CancelCheckpoint(*id)),
            Self::EndOfData => Some(Event::EndOfData),
            Self::Completed(_) | Self::User { .. } | Self::Gap { .. } | Self::Finished { .. } => None,
            Self::Reconnecting { .. } | Self::Reconnected { .. } => None,
        }
    }
}

/// A checkpoint that is complete at one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub(super) alignment: Duration,
    pub(super) unaligned: bool,
    /// Boxed, as every step of an input is as large as its largest event.
    pub(super) state: Box<InputState>,
}

impl Checkpoint {
    /// The id of its barriers.
    pub fn id(&self) -> u64 {
        self.state.checkpoint_id()
    }

    /// The time from its first barrier, or that barrier's announcement, to its last.
    pub fn alignment(&self) -> Duration {
        self.alignment
    }

    /// Whether the snapshot was taken ahead of the barriers, or a [`Stage`](crate::Stage) sent the
    /// barrier ahead of its queued output.
    pub fn is_unaligned(&self) -> bool {
        self.unaligned
    }

    /// What to store beside the application's snapshot.
    pub fn state(&self) -> &InputState {
        &self.state
    }

    /// The state, to move to a thread that stores it.
    pub fn into_state(self) -> InputState {
        *self.state
    }

    /// Adds what the barrier overtook in each output of a stage.
    pub(crate) fn set_outputs(&mut self, outputs: Vec<SavedOutput>) {
        self.state.set_outputs(outputs);
        self.unaligned |= !self.state.outputs.is_empty();
    }
}

/// Why a checkpoint was aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AbortReason {
    /// A newer checkpoint took its place.
    #[error("checkpoint {by} took its place")]
    Subsumed {
        /// The newer checkpoint's id.
        by: u64,
    },
    /// A cancel marker arrived for its id or a newer one.
    #[error("a producer cancelled it")]
    Cancelled,
    /// Its barriers did not all arrive within the alignment timeout.
    #[error("its barriers did not all arrive within `alignment_timeout`")]
    TimedOut,
    /// A channel failed, so records from before the barrier may be missing.
    #[error("channel {channel} failed")]
    ChannelFailed {
        /// The channel's number.
        channel: usize,
    },
    /// A channel has skipped records. That was while the checkpoint waited for it, or the gap is not accepted.
    #[error("channel {channel} has a gap")]
    Gap {
        /// The channel's number.
        channel: usize,
    },
    /// More data was in flight than the state may hold.
    #[error("more than `max_state_bytes` ({limit_bytes}) was in flight")]
    StateTooLarge {
        /// The bound.
        limit_bytes: usize,
    },
    /// The snapshot was taken ahead of the barriers, and then a channel brought one that must not
    /// overtake, as it asks to be aligned.
    #[error("its snapshot was taken ahead of channel {channel}'s barrier, which must not overtake")]
    MustNotOvertake {
        /// The channel's number.
        channel: usize,
    },
    /// It must not overtake a paused channel's records, and had blocked all the channels that could end
    /// the pause.
    #[error("it must not overtake the records of channel {channel}, which is paused")]
    ChannelPaused {
        /// The channel's number.
        channel: usize,
    },
    /// A stored channel's barrier had not reached the disk when its store or its connection failed, or the
    /// channel was cancelled.
    #[error("channel {channel}'s barrier is not known to be on the disk")]
    NotDurable {
        /// The channel's number.
        channel: usize,
    },
    /// A stored output of the stage has failed to make the barrier durable.
    #[error("the barrier of output {output} is not on the disk")]
    OutputNotDurable {
        /// The output's number.
        output: usize,
    },
    /// The application cancelled a channel between the snapshot and that channel's barrier.
    #[error("channel {channel} was cancelled")]
    ChannelCancelled {
        /// The channel's number.
        channel: usize,
    },
}
