//! How an input acts on barriers: it feeds them to the aligner, turns the aligner's decisions into
//! events, and captures the data that a checkpoint overtakes.

use std::time::Instant;

use super::aligner::{Aligner, Decision};
use super::by_channel::put;
use super::item::{AbortReason, Checkpoint, InputEvent};
use super::progress::Progress;
use super::replay::ReplayQueues;
use super::settings::Settings;
use super::state::{InFlight, InputState, Layout};
use super::tracker::Tracker;
use crate::{Barrier, Event, Gate};

/// The state of a checkpoint between its snapshot and its outcome.
struct Capture {
    state: InputState,
    size_bytes: usize,
}

/// An input's checkpoints. Tell it what the channels deliver, and then call [`Checkpoints::decide`].
pub(super) struct Checkpoints {
    aligner: Aligner,
    capture: Option<Capture>,
    layout: Layout,
    /// For each channel, whether its `EndOfData` has left the gate. It may still be in the replay queue.
    end_of_data_taken: Vec<bool>,
    max_state_bytes: usize,
    /// The id and the beginning of the oldest pending checkpoint, as the metrics have them.
    shown: Option<(u64, Instant)>,
}

impl Checkpoints {
    pub fn new(channels: usize, settings: &Settings, state: &InputState) -> Self {
        let mut aligner = Aligner::new(channels, settings);
        if let Some(first_id) = settings.first_barrier_id {
            aligner.tracker().ignore_below(first_id);
        }
        Self {
            aligner,
            capture: None,
            layout: state.layout.clone(),
            end_of_data_taken: (0..channels).map(|channel| state.has_end_of_data(channel)).collect(),
            max_state_bytes: settings.max_state_bytes,
            shown: None,
        }
    }

    #[inline]
    pub fn aligner(&self) -> &Aligner {
        &self.aligner
    }

    pub fn aligner_mut(&mut self) -> &mut Aligner {
        &mut self.aligner
    }

    /// Takes the channels' ends and failures.
    pub fn tracker(&mut self) -> &mut Tracker {
        self.aligner.tracker()
    }

    /// Whether a checkpoint is between its snapshot and its outcome.
    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn add_channel(&mut self, channel: usize, subpartition: usize) {
        put(&mut self.end_of_data_taken, channel, false);
        put(&mut self.layout.subpartitions, channel, subpartition);
        self.aligner.tracker().add_channel(channel);
        self.capture.iter_mut().for_each(|capture| capture.state.add_channel(channel, subpartition));
    }

    pub fn replace_channel(&mut self, channel: usize, subpartition: usize) {
        self.layout.subpartitions[channel] = subpartition;
        self.aligner.tracker().recover(channel);
    }

    pub fn on_end_of_data(&mut self, channel: usize) {
        self.end_of_data_taken[channel] = true;
    }

    pub fn has_end_of_data(&self, channel: usize) -> bool {
        self.end_of_data_taken[channel]
    }

    pub fn on_announcement(&mut self, channel: usize, event: Event, follows_end_of_data: bool) {
        match event {
            Event::Barrier(barrier) => {
                self.observe(channel, &barrier, follows_end_of_data);
                self.aligner.announce(barrier, Instant::now());
            }
            Event::CancelCheckpoint(id) => self.aligner.announce_cancel(id),
            other => unreachable!("{other:?} is not announced"),
        }
    }

    pub fn on_barrier(&mut self, channel: usize, barrier: &Barrier) {
        self.observe(channel, barrier, false);
        self.aligner.tracker().barrier(channel, barrier, Instant::now());
    }

    pub fn on_cancel(&mut self, channel: usize, id: u64) {
        self.aligner.tracker().cancel(id, Instant::now());
        self.aligner.tracker().pass(channel, id);
    }

    /// Notes whether `barrier` may overtake. If it asks to be aligned, and another channel's barrier has
    /// already brought the snapshot forward, the checkpoint cannot be saved.
    fn observe(&mut self, channel: usize, barrier: &Barrier, follows_end_of_data: bool) {
        if !follows_end_of_data && !self.end_of_data_taken[channel] {
            self.aligner.set_not_final(barrier.id());
        }
        let is_captured = |capture: &Capture| capture.state.checkpoint_id == barrier.id();
        if barrier.is_aligned() && self.capture.as_ref().is_some_and(is_captured) {
            self.aligner.tracker().abort_all(AbortReason::MustNotOvertake { channel });
        }
    }

    /// Adds `entry` to the state that is being captured, if there is one.
    pub fn capture(&mut self, channel: usize, entry: &InFlight) {
        if let Some(capture) = &mut self.capture {
            capture.size_bytes += entry.size_bytes();
            capture.state.in_flight[channel].push(entry.saved());
        }
    }

    /// Aborts the pending checkpoints unless the state has room for `more_bytes`, and says if it has.
    pub fn abort_unless_it_fits(&mut self, more_bytes: usize, replay: &ReplayQueues) -> bool {
        // Before the snapshot, all that is queued will be part of the state.
        let size_bytes = self.capture.as_ref().map_or(replay.size_bytes(), |capture| capture.size_bytes);
        let limit_bytes = self.max_state_bytes;
        let fits = size_bytes + more_bytes <= limit_bytes;
        if !fits {
            self.aligner.tracker().abort_all(AbortReason::StateTooLarge { limit_bytes });
            self.aligner.tracker().forget_aborted();
        }
        fits
    }

    /// Takes all of the aligner's decisions, and queues their events for the application. False if there
    /// was none, and no checkpoint has become the oldest.
    pub fn decide(&mut self, replay: &mut ReplayQueues, progress: &mut Progress, gate: &mut Gate) -> bool {
        let (now, mut has_decided) = (Instant::now(), false);
        self.aligner.set_has_queued_data(!replay.is_empty());
        while let Some(decision) = self.aligner.next_decision(now) {
            let capture = self.capture.take();
            if !matches!(decision, Decision::Snapshot(_)) {
                replay.next_round();
            }
            let event = match decision {
                Decision::Snapshot(barrier) => {
                    let state =
                        InputState::new(barrier.id(), self.layout.clone(), progress.save(), replay.save());
                    self.capture = Some(Capture { size_bytes: state.size_bytes(), state });
                    InputEvent::Snapshot(barrier)
                }
                Decision::Complete { alignment, unaligned, .. } => {
                    let mut state = capture.expect("a snapshot comes before a completion").state;
                    let known =
                        (0..self.end_of_data_taken.len()).filter_map(|channel| gate.key_groups(channel));
                    state.key_groups = known.map(|groups| groups.groups()).min();
                    InputEvent::Completed(Checkpoint { alignment, unaligned, state: state.into() })
                }
                Decision::Aborted { id, reason, alignment } => InputEvent::Aborted { id, reason, alignment },
            };
            progress.report(event);
            has_decided = true;
        }
        if self.capture.is_none() {
            // A state that is being captured may hold records of a channel that has ended since.
            gate.free_numbers();
        }
        let oldest = self.aligner.oldest().map(|oldest| (oldest.barrier.id(), oldest.began));
        if std::mem::replace(&mut self.shown, oldest) != oldest {
            gate.set_checkpoint(oldest);
            return true;
        }
        has_decided
    }
}
