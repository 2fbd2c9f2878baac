//! The replay queues: what has left the gate before the application asked for it, because a
//! checkpoint overtook it or because it was restored. The application gets it from here, in order.

use std::collections::VecDeque;

use bytes::Buf;
use tidegate_transport::Error;

use super::by_channel::put;
use super::saved_channel::InFlight;
use crate::gate::{Returned, Run};

/// A queue of up to this size never holds its producer back by itself.
const SMALL_QUEUE_BYTES: usize = 64 << 10;

/// A channel's error keeps its place among the entries, as a replacement's may follow it.
type Queued = Result<InFlight, Error>;

fn replayed(entry: &Queued) -> Returned {
    match entry {
        Ok(InFlight::Records(run)) => {
            Returned::Records(Run::owned(run.framed.clone(), run.records, run.alignment))
        }
        Ok(InFlight::Event(event)) => Returned::Event(event.clone()),
        Err(error) => Returned::EarlierError(error.clone()),
    }
}

#[derive(Default)]
struct ChannelQueue {
    entries: VecDeque<Queued>,
    size_bytes: usize,
    /// How many of the first entries came from a restored state.
    restored: usize,
    paused: bool,
    /// The [`ReplayQueues::round`] of the last entry.
    last_round: u64,
    /// A checkpoint has added to what an earlier one left, and the queue has not been empty since.
    refilled: bool,
}

impl ChannelQueue {
    fn wants_turn(&self) -> bool {
        !self.entries.is_empty() && !self.paused
    }

    fn pop(&mut self) {
        self.size_bytes -=
            self.entries.pop_front().and_then(Result::ok).map_or(0, |entry| entry.size_bytes());
        self.restored = self.restored.saturating_sub(1);
    }
}

/// A queue for each channel. Those that hold something take turns, unless they are paused.
#[derive(Default)]
pub(super) struct ReplayQueues {
    queues: Vec<ChannelQueue>,
    turns: VecDeque<usize>,
    /// Counts checkpoints, to tell their entries apart.
    round: u64,
    totals: QueueTotals,
}

/// What one queue counts for, or the sums over all queues.
#[derive(Clone, Copy, Default)]
struct QueueTotals {
    size_bytes: usize,
    filled_queues: usize,
    /// The queues that have restored entries and are not paused.
    restoring_queues: usize,
}

impl QueueTotals {
    fn of(queue: &ChannelQueue) -> Self {
        Self {
            size_bytes: queue.size_bytes,
            filled_queues: (!queue.entries.is_empty()).into(),
            restoring_queues: (queue.restored > 0 && !queue.paused).into(),
        }
    }

    /// Accounts for one queue's change.
    fn replace(&mut self, before: Self, after: Self) {
        self.size_bytes = self.size_bytes - before.size_bytes + after.size_bytes;
        self.filled_queues = self.filled_queues - before.filled_queues + after.filled_queues;
        self.restoring_queues = self.restoring_queues - before.restoring_queues + after.restoring_queues;
    }
}

impl ReplayQueues {
    pub fn new(in_flight: impl Iterator<Item = Vec<InFlight>>) -> Self {
        let mut replay = Self::default();
        for (channel, entries) in in_flight.enumerate() {
            replay.add_channel(channel);
            replay.change(channel, |queue| {
                queue.size_bytes = entries.iter().map(InFlight::size_bytes).sum();
                queue.restored = entries.len();
                queue.entries = entries.into_iter().map(Ok).collect();
            });
        }
        replay.next_round();
        replay
    }

    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.queues, channel, ChannelQueue::default());
    }

    /// What is queued from now on belongs to another checkpoint.
    pub fn next_round(&mut self) {
        self.round += 1;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.totals.filled_queues == 0
    }

    /// Whether [`ReplayQueues::next`] has something.
    #[inline]
    pub fn has_next(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Whether restored entries wait for the application. They come before any new record.
    #[inline]
    pub fn is_restoring(&self) -> bool {
        self.totals.restoring_queues > 0
    }

    pub fn size_bytes(&self) -> usize {
        self.totals.size_bytes
    }

    pub fn holds(&self, channel: usize) -> bool {
        !self.queues[channel].entries.is_empty()
    }

    /// Whether the channel's producer must wait for the queue to shrink.
    ///
    /// A checkpoint empties the channel's buffers into the queue. A producer that refilled them
    /// every time would make the queue grow without end. One refill is allowed, so that a writer
    /// is not stopped while its pool is empty, unless all queues together pass `crowded_bytes`.
    pub fn holds_producer_back(&self, channel: usize, crowded_bytes: usize) -> bool {
        let queue = &self.queues[channel];
        (queue.refilled && queue.size_bytes > SMALL_QUEUE_BYTES)
            || (self.size_bytes() > crowded_bytes && self.holds(channel))
    }

    pub fn save(&self, channel: usize) -> Vec<InFlight> {
        self.queues[channel].entries.iter().flatten().map(InFlight::saved).collect()
    }

    pub fn push(&mut self, channel: usize, entry: Queued) {
        let round = self.round;
        self.change(channel, |queue| {
            queue.refilled = !queue.entries.is_empty() && (queue.refilled || queue.last_round != round);
            queue.last_round = round;
            queue.size_bytes += entry.as_ref().map_or(0, InFlight::size_bytes);
            queue.entries.push_back(entry);
        });
    }

    pub fn set_paused(&mut self, channel: usize, paused: bool) {
        self.change(channel, |queue| queue.paused = paused);
    }

    /// Empties the channel's queue.
    pub fn take(&mut self, channel: usize) -> Vec<Returned> {
        let taken = self.queues[channel].entries.iter().map(replayed).collect();
        self.change(channel, |queue| *queue = ChannelQueue { paused: queue.paused, ..Default::default() });
        taken
    }

    /// The oldest thing in the queue whose turn it is. Records stay there until [`ReplayQueues::remove_read`].
    pub fn next(&mut self) -> Option<(usize, Returned)> {
        let channel = *self.turns.front()?;
        let next = replayed(&self.queues[channel].entries[0]);
        if !matches!(next, Returned::Records(_)) {
            self.end_turn(ChannelQueue::pop);
        }
        Some((channel, next))
    }

    /// Drops what was read of the run that [`ReplayQueues::next`] gave last.
    pub fn remove_read(&mut self, lent: &Run) {
        self.end_turn(|queue| match queue.entries.front_mut() {
            // The rest of a malformed run cannot be read. Its channel's error is queued behind it.
            Some(Ok(InFlight::Records(run))) if lent.unread_bytes() > 0 && !lent.is_malformed() => {
                let read_bytes = run.framed.len() - lent.unread_bytes();
                run.framed.advance(read_bytes);
                run.records = lent.unread_records();
                queue.size_bytes -= read_bytes;
            }
            _ => queue.pop(),
        });
    }

    fn end_turn(&mut self, consume: impl FnOnce(&mut ChannelQueue)) {
        let channel = self.turns[0];
        self.turns.rotate_left(1);
        self.change(channel, consume);
    }

    /// Changes one queue, and brings the totals and the turns up to date.
    fn change(&mut self, channel: usize, change: impl FnOnce(&mut ChannelQueue)) {
        let queue = &mut self.queues[channel];
        let (before, had_turn) = (QueueTotals::of(queue), queue.wants_turn());
        change(queue);
        self.totals.replace(before, QueueTotals::of(queue));
        if queue.wants_turn() && !had_turn {
            self.turns.push_back(channel);
        } else if had_turn && !queue.wants_turn() {
            // From the back, where the channel is if its turn has just ended.
            self.turns.iter().rposition(|&other| other == channel).map(|place| self.turns.remove(place));
        }
    }
}
