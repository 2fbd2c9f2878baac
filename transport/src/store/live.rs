//! The newest part of a log, which is its writer's pool. A *live* consumer reads it in place, as a subscriber
//! that the writer laps and never waits for.
//!
//! ```text
//!              its start is in the pool                  it was lapped, and asks again
//! seeking ──┬──────────────────────────────► live ───────────────────────────────────────┐
//!    ▲      └─► reads a ring ─► has caught up: the ring ends, and it asks again ─────────┤
//!    └───────────────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! A consumer always asks for the exact position that it has read to. So no move leaves a gap or a repeat.
//!
//! Durability, announcements and holds travel as control messages, so they are the same in both places. A live
//! reader keeps the channel's end back until it hears that the end is durable.

use std::sync::Arc;

use super::mark::Mark;
use crate::channel::ExactPosition;
use crate::node::subscribers::{self, Subscription};
use crate::{NodeState, PublishedPartition};

/// How long a consumer that was behind must keep up before it is moved to the pool. The pool keeps the place of
/// one that moves for as long.
const MOVE_TIME_MS: u64 = 100;

/// The pool of a writer that has not failed.
pub(super) struct LivePool {
    partition: Arc<PublishedPartition>,
    /// For each subpartition, the records and the events of earlier writers.
    earlier: Box<[(u64, u64)]>,
}

impl LivePool {
    /// The writer of `partition` goes on after `ends`. `None` if it takes no subscribers.
    pub(super) fn new(partition: &Arc<PublishedPartition>, ends: &[Mark]) -> Option<Self> {
        let earlier = ends.iter().map(|end| (end.records, end.events)).collect();
        (partition.writer.subscriber_places() > 0).then(|| Self { partition: partition.clone(), earlier })
    }

    /// Flushes all that the writer has committed.
    pub(super) fn flush(&self) {
        self.partition.writer.flush_all();
    }

    /// The records and the events that were flushed to `subpartition`, with those of earlier writers.
    pub(super) fn latest(&self, subpartition: usize) -> Option<(u64, u64)> {
        let (at, (records, events)) =
            (subscribers::latest(&self.partition, subpartition)?, self.earlier[subpartition]);
        Some((records + at.records, events + at.events))
    }

    /// Where a subscriber would start that goes on at `at`. `None` if no subscriber can, or if the budget is so
    /// short that it is better kept for consumers that have yet to open.
    pub(super) fn offer(
        &self,
        node: &NodeState,
        subpartition: usize,
        at: &Mark,
    ) -> Option<(Arc<PublishedPartition>, ExactPosition)> {
        let (bytes, (records, events)) =
            (Subscription::charge_bytes(&self.partition, true), self.earlier[subpartition]);
        let position = ExactPosition {
            log: ExactPosition::log_of(self.partition.log, subpartition),
            records: at.records.checked_sub(records)?,
            events: at.events.checked_sub(events)?,
        };
        let is_lent = node.lender.allowance(0, 0, node.lender.takers_for(bytes)) >= bytes;
        (is_lent && at.remaining == 0 && at.ending.is_none()).then(|| (self.partition.clone(), position))
    }
}

/// Spaces one consumer's moves, so that one that barely keeps up does not spend its time on them.
#[derive(Default)]
pub(super) struct MoveTimer {
    /// When it was last behind, or last moved.
    behind_ms: Option<u64>,
    /// Keeps what the store has yet to read in the pool, and since when.
    place: Option<(Arc<()>, u64)>,
}

impl MoveTimer {
    /// The consumer is behind, or has moved, so it needs no place in the pool.
    pub(super) fn restart(&mut self, now_ms: u64) {
        (self.behind_ms, self.place) = (Some(now_ms), None);
    }

    /// The consumer is on its way to `pool`.
    pub(super) fn keep_place(&mut self, pool: &LivePool, subpartition: usize, now_ms: u64) {
        self.place = pool.partition.writer.keep_history(subpartition).map(|hold| (hold, now_ms));
    }

    /// Gives up a place that was kept for long enough. True if the consumer may move now.
    pub(super) fn advance(&mut self, now_ms: u64) -> bool {
        // The wall clock may be set back.
        let is_over = |since_ms: u64| now_ms.abs_diff(since_ms) >= MOVE_TIME_MS;
        self.place.take_if(|(_, since_ms)| is_over(*since_ms));
        self.behind_ms.is_none_or(is_over)
    }
}
