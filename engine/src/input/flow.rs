//! How an input throttles its channels: which are paused, and how much may be in flight on each.

use std::collections::BTreeSet;
use std::time::Instant;

use super::aligner::{Aligner, Flow};
use super::by_channel::put;
use super::debloat::Debloater;
use super::replay::ReplayQueues;
use super::settings::{CheckpointMode, Settings};
use crate::Gate;

/// Why a channel may not be read, or only slowly.
#[derive(Clone, Copy, Default)]
struct ChannelControl {
    /// The application has paused it.
    paused: bool,
    /// Its next run must wait, so it is paused until the application takes records again.
    withheld: bool,
    /// The limit that the application set on the gate.
    limit_bytes: Option<usize>,
}

/// Collects the reasons to pause or limit each channel. They reach the gate in [`FlowControl::apply`].
pub(super) struct FlowControl {
    channels: Vec<ChannelControl>,
    /// The channels that the application has paused.
    paused: BTreeSet<usize>,
    /// The channels whose next run must wait, in the order in which their turns came.
    withheld: Vec<usize>,
    debloater: Option<Debloater>,
    is_unaligned: bool,
    /// ReplayQueues queues that hold more than this together stop their producers.
    crowded_bytes: usize,
}

impl FlowControl {
    pub fn new(gate: &Gate, settings: &Settings) -> Self {
        let count = gate.admitted_channels();
        let control = |channel| ChannelControl { limit_bytes: gate.limit(channel), ..Default::default() };
        Self {
            channels: (0..count).map(control).collect(),
            paused: BTreeSet::new(),
            withheld: Vec::new(),
            debloater: settings.debloat_target.map(|target| Debloater::new(count, target, Instant::now())),
            is_unaligned: settings.mode == CheckpointMode::Unaligned,
            crowded_bytes: settings.max_state_bytes / 4,
        }
    }

    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.channels, channel, ChannelControl::default());
        self.debloater.iter_mut().for_each(|debloater| debloater.add_channel(channel));
    }

    /// How the current checkpoint wants the channel to be read.
    #[inline]
    pub fn of(&self, channel: usize, aligner: &Aligner) -> Flow {
        aligner.flow(channel, self.channels[channel].paused)
    }

    /// The application pauses or resumes the channel.
    pub fn set_paused(&mut self, channel: usize, paused: bool, gate: &mut Gate) {
        self.channels[channel].paused = paused;
        _ = if paused { self.paused.insert(channel) } else { self.paused.remove(&channel) };
        // In any mode, only an announcement can begin a checkpoint when every channel is paused.
        gate.set_announces(channel, paused || self.is_unaligned);
    }

    pub fn withhold(&mut self, channel: usize) {
        self.channels[channel].withheld = true;
        self.withheld.push(channel);
    }

    #[inline]
    pub fn has_withheld(&self) -> bool {
        !self.withheld.is_empty()
    }

    pub fn release_withheld(&mut self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        for &channel in &self.withheld {
            self.channels[channel].withheld = false;
            self.apply(channel, aligner, replay, gate);
        }
        self.withheld.clear();
    }

    /// Tells the debloater, if there is one, what the application has read. True if that moved a limit.
    #[inline]
    pub fn consumed(&mut self, channel: usize, bytes: impl FnOnce() -> usize) -> bool {
        self.debloater.as_mut().is_some_and(|debloater| {
            debloater.consumed(channel, bytes());
            debloater.sample(Instant::now())
        })
    }

    /// Sets the channel's pause and limit in the gate, from everything that affects them.
    pub fn apply(&self, channel: usize, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        let control = self.channels[channel];
        let paused = match self.of(channel, aligner) {
            Flow::Free => control.paused || control.withheld || replay.holds(channel),
            Flow::Blocked => true,
            Flow::Captured => false,
        };
        gate.set_paused(channel, paused);

        let debloated = self.debloater.as_ref().map(|debloater| debloater.limit_bytes(channel));
        let stopped = replay.holds_producer_back(channel, self.crowded_bytes).then_some(0);
        gate.set_limit(channel, [control.limit_bytes, debloated, stopped].into_iter().flatten().min());
    }

    pub fn apply_to_all(&self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        (0..self.channels.len()).for_each(|channel| self.apply(channel, aligner, replay, gate));
    }

    pub fn apply_to_paused(&self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        self.paused.iter().for_each(|&channel| self.apply(channel, aligner, replay, gate));
    }

    /// Hands the replay queues back to the gate, and leaves it with the application's own pauses and
    /// limits.
    pub fn hand_back(self, mut replay: ReplayQueues, gate: &mut Gate) {
        for (channel, control) in self.channels.iter().enumerate() {
            gate.give_back(channel, replay.take(channel));
            gate.set_announces(channel, false);
            gate.set_paused(channel, control.paused);
            gate.set_limit(channel, control.limit_bytes);
        }
    }
}
