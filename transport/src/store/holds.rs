//! What checkpoints need of the log before their barriers. A consumer that is behind keeps only its position
//! in its state, and tells the store. It is answered once the barrier is durable.

use std::collections::BTreeMap;

use super::log::Log;
use super::seek;
use super::segments::Goal;
use crate::Durability;
use crate::channel::{Hold, PositionKind};
use crate::node::stored::Ticket;
use crate::record::tag;

pub(super) struct Holds {
    /// For a segment, the newest checkpoint that needs the log from there on.
    segments: BTreeMap<u64, u64>,
    /// By the serial number of its ticket: a consumer that waits for its answer, its subpartition and its checkpoint.
    unanswered: BTreeMap<u64, (Ticket, usize, u64)>,
    /// The sync that makes the log's note of a hold durable. No hold is confirmed before it.
    note_synced: Option<Goal>,
}

impl Holds {
    /// What earlier checkpoints need is not known, so they keep everything, unless the log is only served and
    /// none of them had a hold.
    pub(super) fn new(log: &Log, is_written: bool) -> Self {
        let earlier = log
            .ends
            .iter()
            .filter_map(|end| end.barrier)
            .max()
            .filter(|_| is_written || log.segments.files.is_held());
        Self {
            segments: earlier.map(|id| (0, id)).into_iter().collect(),
            unanswered: BTreeMap::new(),
            note_synced: None,
        }
    }

    pub(super) fn add(&mut self, log: &mut Log, ticket: Ticket, subpartition: usize, hold: Hold) {
        if log.segments.files.mark_held() {
            self.note_synced = Some(log.segments.sync());
        }
        // If retention has freed the position already, there is nothing to keep.
        if let Ok(cursor) = seek::start_for(log, subpartition, PositionKind::Exact(hold.position)) {
            let newest = self.segments.entry(cursor.segment()).or_default();
            *newest = hold.checkpoint.max(*newest);
        }
        self.unanswered.insert(ticket.serial, (ticket, subpartition, hold.checkpoint));
    }

    /// Its holds stay, as the consumer may come back with its state.
    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.unanswered.remove(&ticket.serial);
    }

    /// The oldest segment that a consumer needs for checkpoint `id` or a later one. Older ones are forgotten.
    pub(super) fn oldest_needed(&mut self, id: u64) -> Option<u64> {
        self.segments.retain(|_, newest| *newest >= id);
        self.segments.keys().next().copied()
    }

    /// Answers those whose barriers are durable now, or never will be.
    pub(super) fn answer(&mut self, log: &Log, has_failed: bool, answer: impl Fn(Ticket, u64, Durability)) {
        if !has_failed && self.note_synced.is_some_and(|goal| !log.segments.has_reached(goal)) {
            return;
        }
        self.unanswered.retain(|_, &mut (ticket, subpartition, checkpoint)| {
            let (mut durability, end) = (log.durability(subpartition), &log.ends[subpartition]);
            durability.has_stopped |= has_failed;
            // An end stands for every later barrier, but a failure does not.
            if end.ending == Some(tag::FAIL) && end.barrier < Some(checkpoint) {
                durability = Durability { below: durability.below.min(checkpoint), has_stopped: true };
            }
            let is_known = durability.of(checkpoint).is_ready();
            if is_known {
                answer(ticket, checkpoint, durability);
            }
            !is_known
        });
    }
}
