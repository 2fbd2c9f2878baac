//! A channel of a shared partition, as its consumer sees it: what it asks for, and what it learns on joining.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tidegate_shm::{Chunk, DATA};

use super::position::ExactPosition;
use crate::record::tag;
use crate::{Error, ErrorExt, Result};

/// What happens when a subscriber of a shared partition is so far behind that the writer needs its room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum WhenBehind {
    /// The writer waits for it, and it loses nothing.
    #[default]
    Wait,
    /// Its channel fails with [`ErrorKind::FellBehind`](crate::ErrorKind::FellBehind).
    Fail,
    /// It goes on at the latest record, and is told how many it has missed.
    Skip,
}

impl fmt::Display for WhenBehind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wait => "wait",
            Self::Fail => "fail",
            Self::Skip => "skip",
        })
    }
}

impl FromStr for WhenBehind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Wait, Self::Fail, Self::Skip].into_iter().find(|it| it.to_string() == text);
        found.ok_or_else(|| Error::invalid("when a subscriber is behind, it can `wait`, `fail` or `skip`"))
    }
}

/// What a consumer asks for, should the partition be shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// What it has chosen.
    pub when_behind: WhenBehind,
    /// When it starts at the latest record.
    pub fallback: Fallback,
}

/// When a subscriber starts at the latest record, and not at the position that it asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fallback {
    /// Never.
    #[default]
    Never,
    /// If that position is no longer kept.
    IfGone,
    /// Always, as the position is only the default of other partitions.
    Always,
}

/// What a subscriber learns of the stream before its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    /// It starts inside a record whose first part is gone.
    pub in_record: bool,
    /// The last watermark.
    pub watermark: Option<i64>,
    /// Whether the producer is idle, if it has ever said so.
    pub is_idle: Option<bool>,
    /// The highest checkpoint whose barrier or cancel marker has passed.
    pub checkpoint: Option<u64>,
    /// The end of data has passed.
    pub has_data_ended: bool,
}

/// A subscriber that has just joined, or joined again. What it must be told comes before its next record.
pub(super) struct Arrival {
    /// Where its stream goes on, until its reader has moved there.
    start: Option<ExactPosition>,
    joined: Joined,
    is_first: bool,
    events: VecDeque<Chunk>,
}

impl Arrival {
    pub(super) fn new(start: ExactPosition, joined: Joined, is_first: bool) -> Self {
        Self { start: Some(start), joined, is_first, events: VecDeque::new() }
    }

    /// True if `chunk` is the rest of the record that it has started in. That record counts as missed.
    pub(super) fn drops(&mut self, chunk: Chunk) -> bool {
        let is_dropped = self.joined.in_record && (chunk.tag == DATA || chunk.tag == tag::ABANDON);
        self.joined.in_record = is_dropped && chunk.tag == DATA && chunk.value > 0;
        if let Some(start) = self.start.as_mut().filter(|_| is_dropped) {
            start.records = start.records.wrapping_add(chunk.records.into());
        }
        is_dropped
    }

    /// Once it stands at a whole record: queues the events for a reader that stood at `before` and had come
    /// to `checkpoint`, and returns where it stands now.
    pub(super) fn settle(
        &mut self,
        before: ExactPosition,
        checkpoint: &mut Option<u64>,
    ) -> Option<ExactPosition> {
        let start = self.start.take_if(|_| !self.joined.in_record)?;
        let Joined { watermark, is_idle, has_data_ended, .. } = self.joined;
        let mut tell = |tag, value| self.events.push_back(Chunk { tag, value, ..Chunk::default() });
        if !self.is_first && start != before {
            tell(tag::GAP, start.records.wrapping_sub(before.records));
            // Other channels must not wait for a barrier that this one has missed.
            let missed = self.joined.checkpoint.filter(|&id| Some(id) > *checkpoint);
            missed.into_iter().for_each(|id| tell(tag::CANCEL, id));
        }
        *checkpoint = self.joined.checkpoint;
        if self.is_first || start.events != before.events {
            watermark.into_iter().for_each(|watermark| tell(tag::WATERMARK, watermark.cast_unsigned()));
            match is_idle {
                Some(true) => tell(tag::IDLE, 0),
                Some(false) if !self.is_first => tell(tag::ACTIVE, 0),
                _ => {}
            }
            if has_data_ended {
                tell(tag::END_OF_DATA, 0);
            }
        }
        Some(start)
    }

    pub(super) fn next_event(&mut self) -> Option<Chunk> {
        self.events.pop_front()
    }

    pub(super) fn is_over(&self) -> bool {
        self.start.is_none() && self.events.is_empty()
    }
}
