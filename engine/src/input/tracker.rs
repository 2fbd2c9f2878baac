//! Follows each checkpoint from its first barrier to its one outcome.
//!
//! By itself this is at-least-once checkpointing. For exactly-once, the aligner lets it follow one
//! checkpoint at a time, and pauses the channels.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::by_channel::put;
use super::item::AbortReason;
use crate::Barrier;

/// The most checkpoints that at-least-once mode follows at a time.
pub(super) const MAX_TRACKED: usize = 50;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Complete { barrier: Barrier, began: Instant },
    Aborted { id: u64, reason: AbortReason, began: Instant },
}

/// A checkpoint that has begun and has no outcome yet.
#[derive(Debug)]
pub(super) struct Pending {
    pub barrier: Barrier,
    pub began: Instant,
    awaited: Vec<bool>,
    awaited_count: usize,
}

impl Pending {
    /// Whether the channel is open and has not delivered the barrier.
    pub fn awaits(&self, channel: usize) -> bool {
        self.awaited[channel]
    }

    fn arrive(&mut self, channel: usize) {
        self.awaited_count -= usize::from(std::mem::take(&mut self.awaited[channel]));
    }
}

#[derive(Debug, Default)]
pub(super) struct Tracker {
    /// Oldest first.
    pending: VecDeque<Pending>,
    capacity: usize,
    /// The highest id that has begun. Only a higher one can begin.
    latest: Option<u64>,
    open: Vec<bool>,
    /// For each channel, the newest aborted checkpoint whose barrier or cancel marker it has not delivered.
    owed: Vec<Option<u64>>,
    /// The channels that have failed and were not replaced, in the order of their failures.
    failed: Vec<usize>,
    /// The channels with gaps that the application has not accepted, each with how many it has yet to be told of.
    gaps: BTreeMap<usize, usize>,
    outcomes: VecDeque<Outcome>,
}

impl Tracker {
    pub fn new(channels: usize, capacity: usize) -> Self {
        Self { capacity, open: vec![true; channels], owed: vec![None; channels], ..Self::default() }
    }

    /// Outcomes leave in the order of their ids.
    pub fn next_outcome(&mut self) -> Option<Outcome> {
        self.outcomes.pop_front()
    }

    pub fn oldest(&self) -> Option<&Pending> {
        self.pending.front()
    }

    /// Oldest first.
    #[inline]
    pub fn pending(&self) -> impl DoubleEndedIterator<Item = &Pending> {
        self.pending.iter()
    }

    /// Whether the channel has yet to deliver the barrier of a checkpoint that has begun, even an aborted one.
    pub fn expects_barrier(&self, channel: usize) -> bool {
        self.owed[channel].is_some() || self.pending.iter().any(|pending| pending.awaits(channel))
    }

    /// Stops expecting the barriers of aborted checkpoints.
    pub fn forget_aborted(&mut self) {
        self.owed.fill(None);
    }

    /// No checkpoint with a lower id begins from now on.
    pub fn ignore_below(&mut self, id: u64) {
        self.latest = self.latest.max(id.checked_sub(1));
    }

    pub fn is_new(&self, id: u64) -> bool {
        Some(id) > self.latest
    }

    /// Begins the barrier's checkpoint if it is new, without any channel having delivered it.
    pub fn begin(&mut self, barrier: &Barrier, now: Instant) {
        let id = barrier.id();
        if !self.is_new(id) {
            // One producer's request for alignment counts for all.
            let same = self.pending.iter_mut().find(|pending| pending.barrier.id() == id);
            return same
                .filter(|_| barrier.is_aligned())
                .map_or((), |pending| pending.barrier = barrier.clone());
        }
        self.latest = Some(id);
        let gap = self.gaps.keys().next().map(|&channel| AbortReason::Gap { channel });
        if let Some(reason) =
            self.first_failed().map(|channel| AbortReason::ChannelFailed { channel }).or(gap)
        {
            self.abort_all(reason);
            return self.outcomes.push_back(Outcome::Aborted { id, reason, began: now });
        }
        // A producer has skipped any aligned checkpoint that is pending, which would block for ever.
        let aligned = self.pending.iter().rposition(|pending| pending.barrier.is_aligned());
        let subsumed = aligned.map_or(usize::from(self.pending.len() == self.capacity), |index| index + 1);
        self.abort_oldest(subsumed, AbortReason::Subsumed { by: id });
        self.pending.push_back(Pending {
            barrier: barrier.clone(),
            began: now,
            awaited: self.open.clone(),
            awaited_count: self.open.iter().filter(|&&open| open).count(),
        });
    }

    pub fn barrier(&mut self, channel: usize, barrier: &Barrier, now: Instant) {
        self.begin(barrier, now);
        self.arrive(channel, barrier.id());
    }

    /// The channel counts as having delivered the barrier of `id`.
    pub fn arrive(&mut self, channel: usize, id: u64) {
        if let Some(pending) = self.pending.iter_mut().find(|pending| pending.barrier.id() == id) {
            pending.arrive(channel);
        }
        self.pass(channel, id);
    }

    /// The channel has delivered the barrier or the cancel marker of `id`.
    pub fn pass(&mut self, channel: usize, id: u64) {
        self.owed[channel].take_if(|owed| *owed <= id);
    }

    /// A cancel marker aborts its id and all older ones. One for a new id begins and ends it.
    pub fn cancel(&mut self, id: u64, now: Instant) {
        let covered = self.pending.partition_point(|pending| pending.barrier.id() <= id);
        let reason = AbortReason::Cancelled;
        self.abort_oldest(covered, reason);
        if self.is_new(id) {
            self.latest = Some(id);
            expect_later(&mut self.owed, &self.open, id);
            self.outcomes.push_back(Outcome::Aborted { id, reason, began: now });
        }
    }

    /// A channel that finishes counts as having delivered every barrier.
    pub fn finish(&mut self, channel: usize) {
        (self.open[channel], self.owed[channel]) = (false, None);
        self.pending.iter_mut().for_each(|pending| pending.arrive(channel));
    }

    /// Every checkpoint that has no outcome yet waits for the new channel too.
    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.open, channel, true);
        put(&mut self.owed, channel, None);
        for pending in &mut self.pending {
            put(&mut pending.awaited, channel, true);
            pending.awaited_count += 1;
        }
    }

    /// The first channel that has failed and was not replaced.
    pub fn first_failed(&self) -> Option<usize> {
        self.failed.first().copied()
    }

    pub fn has_failed(&self, channel: usize) -> bool {
        self.failed.contains(&channel)
    }

    /// The channel's failure no longer aborts checkpoints.
    pub fn recover(&mut self, channel: usize) {
        self.failed.retain(|&failed| failed != channel);
    }

    /// A failed channel has lost records, so no checkpoint completes until it recovers.
    pub fn fail(&mut self, channel: usize) {
        self.failed.push(channel);
        self.abort_all(AbortReason::ChannelFailed { channel });
    }

    /// The channel has skipped records, and perhaps barriers. No checkpoint begins until that is accepted.
    pub fn skip(&mut self, channel: usize) {
        *self.gaps.entry(channel).or_default() += 1;
        let crossed = self.pending.iter().any(|pending| pending.awaits(channel));
        self.abort_oldest(if crossed { self.pending.len() } else { 0 }, AbortReason::Gap { channel });
    }

    /// The application has been told of the channel's next gap.
    pub fn report_gap(&mut self, channel: usize) {
        self.gaps.entry(channel).and_modify(|untold| *untold = untold.saturating_sub(1));
    }

    /// Accepts the channel's gaps, unless the application has yet to be told of one.
    pub fn accept_gaps(&mut self, channel: usize) {
        self.gaps.retain(|&other, untold| other != channel || *untold > 0);
    }

    /// The application gives up the rest of the channel, and with it what it has missed.
    pub fn forget_gaps(&mut self, channel: usize) {
        self.gaps.remove(&channel);
    }

    pub fn abort_all(&mut self, reason: AbortReason) {
        self.abort_oldest(self.pending.len(), reason);
    }

    /// Completes the newest checkpoint that has all its barriers and is `allowed` to.
    pub fn complete(&mut self, allowed: impl Fn(&Barrier) -> bool) {
        let is_done = |pending: &Pending| pending.awaited_count == 0 && allowed(&pending.barrier);
        let Some(index) = self.pending.iter().rposition(is_done) else { return };
        let by = self.pending[index].barrier.id();
        self.abort_oldest(index, AbortReason::Subsumed { by });
        self.owed.iter_mut().for_each(|owed| _ = owed.take_if(|owed| *owed < by));
        self.outcomes.extend(
            self.pending
                .pop_front()
                .map(|pending| Outcome::Complete { barrier: pending.barrier, began: pending.began }),
        );
    }

    pub fn abort_oldest(&mut self, count: usize, reason: AbortReason) {
        for Pending { barrier, began, awaited, .. } in self.pending.drain(..count) {
            expect_later(&mut self.owed, &awaited, barrier.id());
            self.outcomes.push_back(Outcome::Aborted { id: barrier.id(), reason, began });
        }
    }
}

fn expect_later(owed: &mut [Option<u64>], awaited: &[bool], id: u64) {
    owed.iter_mut().zip(awaited).filter(|(_, awaited)| **awaited).for_each(|(owed, _)| *owed = Some(id));
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn barrier(id: u64) -> Barrier {
        Barrier::new(id, 0)
    }

    fn outcomes(tracker: &mut Tracker) -> Vec<Outcome> {
        tracker.complete(|_| true);
        std::iter::from_fn(|| tracker.next_outcome()).collect()
    }

    fn aborted(id: u64, reason: AbortReason, began: Instant) -> Outcome {
        Outcome::Aborted { id, reason, began }
    }

    #[test]
    fn a_finish_completes_only_the_newest() {
        let (mut tracker, start) = (Tracker::new(2, MAX_TRACKED), Instant::now());
        tracker.barrier(0, &barrier(0), start);
        tracker.barrier(0, &barrier(1), start + SECOND);
        tracker.finish(1);
        let complete = Outcome::Complete { barrier: barrier(1), began: start + SECOND };
        assert_eq!(outcomes(&mut tracker), [aborted(0, AbortReason::Subsumed { by: 1 }, start), complete]);
    }

    #[test]
    fn the_fifty_first_checkpoint_pushes_out_the_oldest() {
        let (mut tracker, now) = (Tracker::new(2, MAX_TRACKED), Instant::now());
        (1..=50).for_each(|id| tracker.barrier(0, &barrier(id), now));
        assert_eq!(outcomes(&mut tracker), []);
        tracker.barrier(0, &barrier(51), now);
        tracker.barrier(1, &barrier(1), now);
        assert_eq!(outcomes(&mut tracker), [aborted(1, AbortReason::Subsumed { by: 51 }, now)]);
    }

    #[test]
    fn nothing_completes_once_a_channel_has_failed() {
        let (mut tracker, now) = (Tracker::new(2, MAX_TRACKED), Instant::now());
        tracker.barrier(0, &barrier(1), now);
        tracker.fail(1);
        tracker.barrier(0, &barrier(2), now);
        tracker.finish(0);
        let reason = AbortReason::ChannelFailed { channel: 1 };
        assert_eq!(outcomes(&mut tracker), [aborted(1, reason, now), aborted(2, reason, now)]);
    }
}
