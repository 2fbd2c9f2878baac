//! How an input acts on barriers: it feeds them to the aligner, turns the aligner's decisions into
//! events, and captures the data that a checkpoint overtakes.

use std::time::Instant;

use super::aligner::Decision;
use super::item::{AbortReason, Checkpoint, InputEvent};
use super::overtaking::PrecededBy;
use super::reader::{Capture, InputReader};
use super::state::{InFlight, InputState};
use crate::{Barrier, Event};

impl InputReader {
    pub(super) fn on_announcement(&mut self, channel: usize, barrier: Barrier, follows_end_of_data: bool) {
        self.observe(channel, &barrier, follows_end_of_data);
        self.aligner.announce(barrier, Instant::now());
        self.decide();
    }

    pub(super) fn on_barrier(&mut self, channel: usize, barrier: &Barrier) {
        self.observe(channel, barrier, false);
        self.aligner.tracker().barrier(channel, barrier, Instant::now());
    }

    /// Notes whether `barrier` may overtake. If it may not, and another channel's barrier has already
    /// brought the snapshot forward, the checkpoint cannot be saved.
    fn observe(&mut self, channel: usize, barrier: &Barrier, follows_end_of_data: bool) {
        let preceded = match follows_end_of_data || self.channels[channel].end_of_data_taken {
            false => PrecededBy::Data,
            true if self.progress.has_data_ended(channel) => PrecededBy::End,
            true => PrecededBy::UnreadEnd,
        };
        self.aligner.overtaking().observe(channel, barrier.id(), preceded);
        if let Some(Capture { state, .. }) = &self.capture
            && state.checkpoint_id == barrier.id()
            && (barrier.is_aligned()
                || (preceded != PrecededBy::Data && !state.progress.channels[channel].data_ended))
        {
            self.aligner.tracker().abort_all(AbortReason::MustNotOvertake { channel });
        }
    }

    /// Copies the gate's run, so that its buffer goes back and the barrier behind it comes closer.
    pub(super) fn capture_run(&mut self, channel: usize) {
        if self.abort_unless_it_fits(size_of::<InFlight>() + self.gate.unread_bytes()) {
            let run = self.gate.copy_run();
            self.enqueue(channel, InFlight::Records(run));
        }
    }

    /// An event cannot be put back into the gate, so it is queued even if it aborts the checkpoint.
    pub(super) fn capture_event(&mut self, channel: usize, event: Event) {
        self.enqueue(channel, InFlight::Event(event));
        self.abort_unless_it_fits(0);
    }

    fn abort_unless_it_fits(&mut self, more_bytes: usize) -> bool {
        // Before the snapshot, all that is queued will be part of the state.
        let size_bytes = self.capture.as_ref().map_or(self.replay.size_bytes(), |capture| capture.size_bytes);
        let limit_bytes = self.settings.max_state_bytes;
        let fits = size_bytes + more_bytes <= limit_bytes;
        if !fits {
            self.aligner.tracker().abort_all(AbortReason::StateTooLarge { limit_bytes });
            self.decide();
        }
        fits
    }

    /// Takes all of the aligner's decisions, and queues their events for the application.
    pub(super) fn decide(&mut self) {
        let (now, events_before) = (Instant::now(), self.events.len());
        self.aligner.set_has_queued_data(!self.replay.is_empty());
        while let Some(decision) = self.aligner.next_decision(now) {
            let capture = self.capture.take();
            if !matches!(decision, Decision::Snapshot(_)) {
                self.replay.next_round();
            }
            let event = match decision {
                Decision::Snapshot(barrier) => {
                    self.capture = Some(self.snapshot(barrier.id()));
                    InputEvent::Snapshot(barrier)
                }
                Decision::Complete { alignment, unaligned, .. } => {
                    let mut state = capture.expect("a snapshot comes before a completion").state;
                    let known = (0..self.channels.len()).filter_map(|channel| self.gate.key_groups(channel));
                    state.key_groups = known.map(|groups| groups.groups()).min();
                    InputEvent::Completed(Checkpoint { alignment, unaligned, state: state.into() })
                }
                Decision::Aborted { id, reason, alignment } => InputEvent::Aborted { id, reason, alignment },
            };
            self.events.push_back(event);
        }
        if self.capture.is_none() {
            // A state that is being captured may hold records of a channel that has ended since.
            self.gate.free_numbers();
        }
        self.gate.set_aligning(self.aligner.is_pending(), now);
        if self.events.len() > events_before {
            self.update_all_flows();
        } else {
            // A checkpoint that has just begun must read past the paused channels' data.
            self.paused.clone().into_iter().for_each(|channel| self.update_flow(channel));
        }
    }

    fn snapshot(&self, checkpoint_id: u64) -> Capture {
        let state =
            InputState::new(checkpoint_id, self.layout.clone(), self.progress.save(), self.replay.save());
        Capture { size_bytes: state.size_bytes(), state }
    }
}
