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
//! queues are empty.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::item::AbortReason;
use super::overtaking::Overtaking;
use super::settings::CheckpointMode;
use super::tracker::{MAX_TRACKED, Outcome, Pending, Tracker};
use crate::Barrier;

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
#[derive(Debug)]
pub(super) struct Aligner {
    tracker: Tracker,
    overtaking: Overtaking,
    /// Whether every checkpoint pauses a channel at its barrier. Otherwise only aligned ones do.
    blocks: bool,
    has_queued_data: bool,
    /// How long a checkpoint stays aligned. `None` is for ever.
    unaligned_after: Option<Duration>,
    /// Announcements wait their turn here. They run ahead of the stream, so one that subsumed the
    /// current checkpoint could keep every checkpoint from completing.
    announced: BTreeMap<u64, Barrier>,
    /// The pending checkpoint's snapshot has been taken ahead of its barriers.
    capturing: bool,
    /// The completion that follows the aligned snapshot just decided.
    completion: Option<Decision>,
}

impl Aligner {
    pub fn new(
        channels: usize,
        mode: CheckpointMode,
        aligned_first: Duration,
        timeout: Option<Duration>,
    ) -> Self {
        let blocks = mode != CheckpointMode::AtLeastOnce;
        Self {
            tracker: Tracker::new(channels, if blocks { 1 } else { MAX_TRACKED }, timeout),
            overtaking: Overtaking::default(),
            blocks,
            has_queued_data: false,
            unaligned_after: (mode == CheckpointMode::Unaligned).then_some(aligned_first),
            announced: BTreeMap::new(),
            capturing: false,
            completion: None,
        }
    }

    /// Takes the barriers, cancel markers and ends that arrive in order.
    pub fn tracker(&mut self) -> &mut Tracker {
        &mut self.tracker
    }

    /// Takes what precedes each barrier.
    pub fn overtaking(&mut self) -> &mut Overtaking {
        &mut self.overtaking
    }

    /// Whether the replay queues hold anything, which a snapshot would put in the state.
    pub fn set_has_queued_data(&mut self, has_queued_data: bool) {
        self.has_queued_data = has_queued_data;
    }

    /// A barrier is on its way. If too many wait it is dropped, and begins when it arrives in order.
    pub fn announce(&mut self, barrier: Barrier, now: Instant) {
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

    pub fn is_pending(&self) -> bool {
        self.tracker.oldest().is_some()
    }

    #[inline]
    pub fn flow(&self, channel: usize, is_paused: bool) -> Flow {
        let Some(oldest) = self.tracker.oldest() else { return Flow::Free };
        let blocks =
            |pending: &Pending| !pending.awaits(channel) && (self.blocks || pending.barrier.is_aligned());
        let overtakes =
            |pending: &Pending| pending.awaits(channel) && self.overtaking.allows(&pending.barrier);
        if self.capturing {
            if oldest.awaits(channel) { Flow::Captured } else { Flow::Free }
        } else if self.tracker.pending().any(blocks) {
            Flow::Blocked
        } else if is_paused && self.tracker.pending().any(overtakes) {
            Flow::Captured
        } else {
            Flow::Free
        }
    }

    /// When time alone will bring the next decision.
    pub fn deadline(&self) -> Option<Instant> {
        self.tracker.deadline().into_iter().chain(self.turns_unaligned_at()).min()
    }

    pub fn next_decision(&mut self, now: Instant) -> Option<Decision> {
        if let Some(completion) = self.completion.take() {
            return Some(completion);
        }
        loop {
            let Self { tracker, overtaking, capturing, has_queued_data, .. } = self;
            tracker.complete(|barrier| *capturing || !*has_queued_data || overtaking.allows(barrier));
            self.tracker.expire(now);
            if let Some(outcome) = self.tracker.next_outcome() {
                return Some(self.conclude(outcome, now));
            }
            if let Some(pending) = self.tracker.oldest() {
                let due = self.turns_unaligned_at().is_some_and(|at| at <= now);
                self.capturing |= due;
                return due.then(|| Decision::Snapshot(pending.barrier.clone()));
            }
            let (_, barrier) = self.announced.pop_first()?;
            self.tracker.begin(&barrier, now);
        }
    }

    fn turns_unaligned_at(&self) -> Option<Instant> {
        let pending = self.tracker.oldest().filter(|_| !self.capturing)?;
        pending.began.checked_add(self.unaligned_after?).filter(|_| self.overtaking.allows(&pending.barrier))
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

#[cfg(test)]
mod tests {
    use super::Flow::{Blocked, Captured, Free};
    use super::*;
    use crate::input::overtaking::PrecededBy;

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
        let mut aligner = Aligner::new(2, mode, aligned_first, None);
        aligner.overtaking().observe(0, u64::MAX, PrecededBy::Data);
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
        assert_eq!((flows(&aligner), aligner.deadline()), ([Free, Captured], None));
        aligner.tracker().finish(1);
        assert_eq!(decisions(&mut aligner, start + 2 * SECOND), [complete(1, 2 * SECOND, true)]);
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
