//! Decides when the application takes its snapshot, and how each channel is read until then.
//!
//! ```text
//!            first barrier,                every barrier in
//!  waiting ──or announcement──► aligning ───────────────────► snapshot, complete
//!                                  │ unaligned: time is up
//!                                  ▼            every barrier in
//!                              snapshot, capturing ─────────► complete
//! ```
//!
//! A checkpoint that must not overtake stays in "aligning" until every barrier is in and the replay
//! queues are empty. That is one whose barrier asks to be aligned, or one that may be the final checkpoint.
//! After that one no other comes, so a sink would never commit the results of the overtaken records.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::item::AbortReason;
use super::settings::{CheckpointMode, Settings};
use super::tracker::{MAX_TRACKED, Outcome, Pending, Tracker};
use crate::Barrier;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How the current checkpoint wants a channel to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    /// At the application's pace.
    Free,
    /// Not at all: its barrier is in, and the snapshot is still to come.
    Blocked,
    /// At full speed into its replay queue, up to its barrier: the snapshot is taken, or the
    /// application has paused the channel.
    Captured,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Snapshot(Barrier),
    Complete { id: u64, alignment: Duration, unaligned: bool },
    Aborted { id: u64, reason: AbortReason, alignment: Duration },
}

/// Feed it what the channels deliver, and after each call take every [`Aligner::next_decision`].
#[derive(Debug, Default)]
pub(super) struct Aligner {
    tracker: Tracker,
    /// Whether every checkpoint pauses a channel at its barrier. Otherwise only aligned ones do.
    blocks: bool,
    /// How long a checkpoint stays aligned. `None` is for ever.
    unaligned_after: Option<Duration>,
    timeout: Option<Duration>,
    has_queued_data: bool,
    has_paused_channels: bool,
    /// The highest id of a barrier that followed no `EndOfData`. No checkpoint up to it is final.
    not_final_up_to: Option<u64>,
    /// Announcements wait their turn here. They run ahead of the stream, so one that subsumed the
    /// current checkpoint could keep every checkpoint from completing.
    announced: BTreeMap<u64, Barrier>,
    /// Announced cancel markers. For the same reason, each waits until its own checkpoint is pending.
    cancelled: BTreeSet<u64>,
    /// The pending checkpoint's snapshot has been taken ahead of its barriers.
    capturing: bool,
    /// The checkpoint that takes its snapshot now, in any mode.
    hurried: Option<u64>,
    /// The completion that follows the aligned snapshot just decided.
    completion: Option<Decision>,
}

impl Aligner {
    pub fn new(channels: usize, settings: &Settings) -> Self {
        let blocks = settings.mode != CheckpointMode::AtLeastOnce;
        Self {
            tracker: Tracker::new(channels, if blocks { 1 } else { MAX_TRACKED }),
            blocks,
            unaligned_after: (settings.mode == CheckpointMode::Unaligned).then_some(settings.aligned_first),
            timeout: settings.alignment_timeout,
            ..Self::default()
        }
    }

    /// Takes the barriers, cancel markers and ends that arrive in order.
    pub fn tracker(&mut self) -> &mut Tracker {
        &mut self.tracker
    }

    /// Whether the replay queues hold anything, which a snapshot would put in the state.
    pub fn set_has_queued_data(&mut self, has_queued_data: bool) {
        self.has_queued_data = has_queued_data;
    }

    /// While a channel is paused, an announcement begins a checkpoint in every mode, as the barrier itself
    /// may never be read.
    pub fn set_has_paused_channels(&mut self, has_paused_channels: bool) {
        self.has_paused_channels = has_paused_channels;
    }

    /// A channel whose data has not ended has the barrier of checkpoint `id`.
    pub fn set_not_final(&mut self, id: u64) {
        self.not_final_up_to = self.not_final_up_to.max(Some(id));
    }

    /// Whether the checkpoint may make unread records part of its state.
    pub fn may_overtake(&self, barrier: &Barrier) -> bool {
        may_overtake(barrier, self.not_final_up_to)
    }

    /// A barrier is on its way. If too many wait it is dropped, and begins when it arrives in order.
    pub fn announce(&mut self, barrier: Barrier, now: Instant) {
        self.announced.retain(|&id, _| self.tracker.is_new(id));
        if !self.tracker.is_new(barrier.id()) {
            // It begins nothing, but may ask the pending checkpoint to align.
            self.tracker.begin(&barrier, now);
        } else if self
            .announced
            .get(&barrier.id())
            .map_or(self.announced.len() < MAX_TRACKED, |_| barrier.is_aligned())
        {
            self.announced.insert(barrier.id(), barrier);
        }
    }

    /// A cancel marker is on its way.
    pub fn announce_cancel(&mut self, id: u64) {
        self.cancelled.insert(id);
        if self.cancelled.len() > MAX_TRACKED {
            self.cancelled.pop_first();
        }
    }

    /// Lets the pending checkpoint, which may overtake, take its snapshot without waiting for more barriers.
    pub fn hurry(&mut self) {
        self.hurried = self.tracker.oldest().map(|pending| pending.barrier.id());
    }

    #[inline]
    pub fn oldest(&self) -> Option<&Pending> {
        self.tracker.oldest()
    }

    /// Whether the oldest checkpoint's snapshot was taken ahead of its barriers.
    pub fn is_capturing(&self) -> bool {
        self.capturing
    }

    /// The id of the newest checkpoint that waits for the channel's barrier and may overtake its records.
    pub fn overtaker(&self, channel: usize) -> Option<u64> {
        let mut awaiting = self.tracker.pending().filter(|pending| pending.awaits(channel));
        awaiting.rfind(|pending| self.may_overtake(&pending.barrier)).map(|pending| pending.barrier.id())
    }

    /// The checkpoint that blocks the channels which have delivered its barrier, if one does.
    pub fn blocking(&self) -> Option<&Pending> {
        // An aligned checkpoint is the newest, as any newer one aborts it.
        let newest = self.tracker.pending().next_back().filter(|_| !self.capturing);
        newest.filter(|pending| self.blocks || pending.barrier.is_aligned())
    }

    /// Whether the oldest checkpoint waits for the channel's barrier, or for its queue to be read.
    pub fn waits_for(&self, channel: usize, has_queue: bool) -> bool {
        self.oldest().is_some_and(|oldest| {
            oldest.awaits(channel) || (has_queue && !self.capturing && !self.may_overtake(&oldest.barrier))
        })
    }

    /// A paused channel is read up to its barrier even if that checkpoint was aborted here. Its producer
    /// could not get that far otherwise, and the producer's other consumers may be waiting for the barrier.
    #[inline]
    pub fn flow(&self, channel: usize, is_paused: bool) -> Flow {
        match self.tracker.oldest() {
            None if !is_paused => Flow::Free,
            Some(oldest) if self.capturing && oldest.awaits(channel) => Flow::Captured,
            _ if self.capturing => Flow::Free,
            _ if self.blocking().is_some_and(|pending| !pending.awaits(channel)) => Flow::Blocked,
            _ if is_paused && self.tracker.expects_barrier(channel) => Flow::Captured,
            _ => Flow::Free,
        }
    }

    /// When time alone will bring the next decision.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.oldest()?;
        self.times_out_at().into_iter().chain(self.turns_unaligned_at()).min()
    }

    pub fn next_decision(&mut self, now: Instant) -> Option<Decision> {
        if let Some(completion) = self.completion.take() {
            return Some(completion);
        }
        loop {
            let Self { tracker, not_final_up_to, capturing, has_queued_data, cancelled, .. } = self;
            let mut ids = tracker.pending().map(|pending| pending.barrier.id());
            let cancelled = ids.rfind(|id| cancelled.contains(id));
            drop(ids);
            cancelled.into_iter().for_each(|id| tracker.cancel(id, now));
            tracker.complete(|barrier| {
                *capturing || !*has_queued_data || may_overtake(barrier, *not_final_up_to)
            });
            while self.times_out_at().is_some_and(|deadline| deadline <= now) {
                self.tracker.abort_oldest(1, AbortReason::TimedOut);
            }
            if let Some(outcome) = self.tracker.next_outcome() {
                return Some(self.conclude(outcome, now));
            }
            if let Some(pending) = self.tracker.oldest() {
                let due = self.turns_unaligned_at().is_some_and(|at| at <= now);
                self.capturing |= due;
                return due.then(|| Decision::Snapshot(pending.barrier.clone()));
            }
            if self.unaligned_after.is_none() && !self.has_paused_channels {
                return None;
            }
            let (_, barrier) = self.announced.pop_first()?;
            self.tracker.begin(&barrier, now);
        }
    }

    /// The default spares a checkpoint that may be the final one. No other would follow it, and the channels
    /// that it blocks have no records left. But nothing says that a pause will ever end.
    fn times_out_at(&self) -> Option<Instant> {
        let Pending { barrier, began, .. } = self.tracker.oldest()?;
        let is_spared = Some(barrier.id()) > self.not_final_up_to && !self.has_paused_channels;
        began.checked_add(self.timeout.or((!is_spared).then_some(DEFAULT_TIMEOUT))?)
    }

    fn turns_unaligned_at(&self) -> Option<Instant> {
        let Pending { barrier, began, .. } = self.tracker.oldest().filter(|_| !self.capturing)?;
        let delay = if self.hurried == Some(barrier.id()) { Duration::ZERO } else { self.unaligned_after? };
        began.checked_add(delay).filter(|_| self.may_overtake(barrier))
    }

    fn conclude(&mut self, outcome: Outcome, now: Instant) -> Decision {
        let unaligned = std::mem::take(&mut self.capturing);
        let (Outcome::Complete { began, .. } | Outcome::Aborted { began, .. }) = outcome;
        let alignment = now.saturating_duration_since(began);
        match outcome {
            Outcome::Aborted { id, reason, .. } => Decision::Aborted { id, reason, alignment },
            Outcome::Complete { barrier, .. } => {
                let completion = Decision::Complete { id: barrier.id(), alignment, unaligned };
                if unaligned {
                    return completion;
                }
                self.completion = Some(completion);
                Decision::Snapshot(barrier)
            }
        }
    }
}

fn may_overtake(barrier: &Barrier, not_final_up_to: Option<u64>) -> bool {
    !barrier.is_aligned() && Some(barrier.id()) <= not_final_up_to
}

#[cfg(test)]
mod tests {
    use super::Flow::{Blocked, Captured, Free};
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn barrier(id: u64) -> Barrier {
        Barrier::new(id, 0)
    }

    fn snapshot(id: u64) -> Decision {
        Decision::Snapshot(barrier(id))
    }

    fn complete(id: u64, alignment: Duration, unaligned: bool) -> Decision {
        Decision::Complete { id, alignment, unaligned }
    }

    fn decisions(aligner: &mut Aligner, now: Instant) -> Vec<Decision> {
        std::iter::from_fn(|| aligner.next_decision(now)).collect()
    }

    fn flows(aligner: &Aligner) -> [Flow; 2] {
        [aligner.flow(0, false), aligner.flow(1, false)]
    }

    fn two_channels(mode: CheckpointMode, aligned_first: Duration) -> (Aligner, Instant) {
        let mut aligner = Aligner::new(2, &Settings { mode, aligned_first, ..Settings::default() });
        aligner.set_not_final(100);
        (aligner, Instant::now())
    }

    #[test]
    fn exactly_once_blocks_and_at_least_once_does_not() {
        for (mode, flow) in [(CheckpointMode::ExactlyOnce, Blocked), (CheckpointMode::AtLeastOnce, Free)] {
            let (mut aligner, start) = two_channels(mode, Duration::ZERO);
            aligner.tracker().barrier(0, &barrier(1), start);
            assert_eq!(decisions(&mut aligner, start), []);
            assert_eq!(flows(&aligner), [flow, Free]);
            aligner.tracker().barrier(1, &barrier(1), start + SECOND);
            assert_eq!(decisions(&mut aligner, start + SECOND), [snapshot(1), complete(1, SECOND, false)]);
            assert_eq!(flows(&aligner), [Free, Free]);
        }
    }

    #[test]
    fn aligned_first_turns_unaligned_when_its_time_is_up() {
        let (mut aligner, start) = two_channels(CheckpointMode::Unaligned, SECOND);
        aligner.announce(barrier(1), Instant::now());
        assert_eq!(decisions(&mut aligner, start), []);
        aligner.tracker().barrier(0, &barrier(1), start);
        assert_eq!(flows(&aligner), [Blocked, Free]);
        assert_eq!(aligner.deadline(), Some(start + SECOND));

        assert_eq!(decisions(&mut aligner, start + SECOND), [snapshot(1)]);
        assert_eq!((flows(&aligner), aligner.deadline()), ([Free, Captured], Some(start + DEFAULT_TIMEOUT)));
        aligner.tracker().finish(1);
        assert_eq!(decisions(&mut aligner, start + 2 * SECOND), [complete(1, 2 * SECOND, true)]);
    }

    #[test]
    fn each_checkpoint_times_out_ten_minutes_after_its_own_first_barrier() {
        let (mut aligner, start) = two_channels(CheckpointMode::AtLeastOnce, Duration::ZERO);
        aligner.tracker().barrier(0, &barrier(1), start);
        aligner.tracker().barrier(0, &barrier(2), start + SECOND);
        assert_eq!(decisions(&mut aligner, start + 599 * SECOND), []);
        let aborted = Decision::Aborted { id: 1, reason: AbortReason::TimedOut, alignment: 600 * SECOND };
        assert_eq!(decisions(&mut aligner, start + 600 * SECOND), [aborted]);
        assert_eq!(aligner.deadline(), Some(start + 601 * SECOND));
    }

    #[test]
    fn the_default_timeout_spares_a_final_checkpoint_unless_a_channel_is_paused() {
        let (mut aligner, start) = two_channels(CheckpointMode::ExactlyOnce, Duration::ZERO);
        aligner.tracker().barrier(0, &barrier(101), start);
        assert_eq!(aligner.deadline(), None);
        aligner.set_has_paused_channels(true);
        assert_eq!(aligner.deadline(), Some(start + DEFAULT_TIMEOUT));
        aligner.timeout = Some(Duration::MAX);
        assert_eq!(aligner.deadline(), None);
    }

    #[test]
    fn an_announced_cancel_marker_spares_older_checkpoints() {
        let (mut aligner, now) = two_channels(CheckpointMode::ExactlyOnce, Duration::ZERO);
        aligner.tracker().barrier(0, &barrier(1), now);
        aligner.announce_cancel(2);
        assert_eq!(decisions(&mut aligner, now), []);
        aligner.tracker().barrier(1, &barrier(1), now);
        assert_eq!(decisions(&mut aligner, now).len(), 2);
        aligner.tracker().barrier(0, &barrier(2), now);
        let aborted = Decision::Aborted { id: 2, reason: AbortReason::Cancelled, alignment: Duration::ZERO };
        assert_eq!(decisions(&mut aligner, now), [aborted]);
    }

    #[test]
    fn a_barrier_after_a_gap_aborts_the_checkpoint_before_it_first() {
        let (mut aligner, now) = two_channels(CheckpointMode::Unaligned, Duration::ZERO);
        aligner.tracker().barrier(0, &barrier(1), now);
        assert_eq!(decisions(&mut aligner, now), [snapshot(1)]);
        aligner.tracker().skip(0);
        aligner.tracker().barrier(0, &barrier(2), now);
        let (reason, alignment) = (AbortReason::Gap { channel: 0 }, Duration::ZERO);
        assert_eq!(
            decisions(&mut aligner, now),
            [1, 2].map(|id| Decision::Aborted { id, reason, alignment })
        );
    }

    #[test]
    fn an_announcement_waits_for_the_current_checkpoint() {
        let (mut aligner, now) = two_channels(CheckpointMode::Unaligned, Duration::ZERO);
        aligner.announce(barrier(1), Instant::now());
        aligner.announce(barrier(2), Instant::now());
        assert_eq!(decisions(&mut aligner, now), [snapshot(1)]);
        aligner.tracker().barrier(0, &barrier(1), now);
        aligner.tracker().barrier(1, &barrier(1), now);
        assert_eq!(decisions(&mut aligner, now), [complete(1, Duration::ZERO, true), snapshot(2)]);
    }

    #[test]
    fn a_newer_barrier_in_order_replaces_a_capture() {
        let (mut aligner, now) = two_channels(CheckpointMode::Unaligned, Duration::ZERO);
        aligner.announce(barrier(1), Instant::now());
        assert_eq!(decisions(&mut aligner, now), [snapshot(1)]);
        aligner.tracker().barrier(1, &barrier(2), now);
        let aborted =
            Decision::Aborted { id: 1, reason: AbortReason::Subsumed { by: 2 }, alignment: Duration::ZERO };
        assert_eq!(decisions(&mut aligner, now), [aborted, snapshot(2)]);
        assert_eq!(flows(&aligner), [Captured, Free]);
    }
}
