//! Which barriers of a stored channel are on the disk. A barrier travels at once, and this news follows it.

use std::task::Poll;

use serde::{Deserialize, Serialize};

use super::position::ExactPosition;

/// How far a stored subpartition is durable. Its end needs no news, as that is sent only once it is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Durability {
    /// The barriers with a lower id are durable, with all before them. [`u64::MAX`] stands for everything.
    pub below: u64,
    /// The store cannot make more durable, or tells this consumer no more.
    pub has_stopped: bool,
}

impl Durability {
    pub(crate) fn covers(self, id: u64) -> bool {
        id < self.below || self.covers_all()
    }

    pub(crate) fn covers_all(self) -> bool {
        self.below == u64::MAX
    }

    /// Whether barrier `id` is durable. `Pending` if it may yet become so.
    pub(crate) fn of(self, id: u64) -> Poll<bool> {
        if self.covers(id) || self.has_stopped { Poll::Ready(self.covers(id)) } else { Poll::Pending }
    }
}

/// A consumer's word that a checkpoint needs a stored subpartition from a position before its barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// The checkpoint's id.
    pub checkpoint: u64,
    /// Where a restore goes on.
    pub position: ExactPosition,
}
