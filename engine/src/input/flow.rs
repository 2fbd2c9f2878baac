//! How an input throttles its channels: which are paused, and how much may be in flight on each.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::aligner::{Aligner, Flow};
use super::by_channel::put;
use super::debloat::Debloater;
use super::replay::ReplayQueues;
use super::settings::{CheckpointMode, Settings};
use crate::Gate;

/// A producer is held back in front of an awaited barrier only while the application reads its queue at
/// least this often. An application that does not may be waiting, through other stages, for that very barrier.
const STALL: Duration = Duration::from_millis(100);

/// Why a channel may not be read, or only slowly.
#[derive(Clone, Copy, Default)]
struct ChannelControl {
    /// The application has paused it.
    paused: bool,
    /// Its next run must wait, so it is paused until the application takes records again.
    withheld: bool,
    /// It is known to be stored, so a checkpoint need not read it.
    is_stored: bool,
    /// The limit that the application set on the gate.
    limit_bytes: Option<usize>,
    /// The application has read from its replay queue since the last [`FlowControl::find_stalls`].
    was_read: bool,
    /// It has not, so the producer may go on to its barrier.
    is_stalled: bool,
    /// The checkpoint past whose barrier it is read, because its data has ended and its end may end a pause.
    /// With the paused channel.
    reads_past: Option<(u64, usize)>,
}

/// Collects the reasons to pause or limit each channel. They reach the gate in [`FlowControl::apply`].
pub(super) struct FlowControl {
    channels: Vec<ChannelControl>,
    /// The channels that the application has paused.
    paused: BTreeSet<usize>,
    /// The channels whose next run must wait, in the order in which their turns came.
    withheld: VecDeque<usize>,
    debloater: Option<Debloater>,
    is_unaligned: bool,
    /// Replay queues that hold more than this together stop their producers.
    crowded_bytes: usize,
    /// When to look for stalls. It is set while a producer is held back in front of an awaited barrier.
    stall_check: Option<Instant>,
}

impl FlowControl {
    pub fn new(gate: &Gate, settings: &Settings) -> Self {
        let count = gate.admitted_channels();
        let control = |channel| ChannelControl { limit_bytes: gate.limit(channel), ..Default::default() };
        Self {
            channels: (0..count).map(control).collect(),
            paused: BTreeSet::new(),
            withheld: VecDeque::new(),
            debloater: settings.debloat_target.map(|target| Debloater::new(count, target, Instant::now())),
            is_unaligned: settings.mode == CheckpointMode::Unaligned,
            crowded_bytes: settings.max_state_bytes / 4,
            stall_check: None,
        }
    }

    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.channels, channel, ChannelControl::default());
        self.debloater.iter_mut().for_each(|debloater| debloater.add_channel(channel));
    }

    /// How the current checkpoint wants the channel to be read.
    #[inline]
    pub fn of(&self, channel: usize, aligner: &Aligner) -> Flow {
        let ChannelControl { paused, is_stored, .. } = self.channels[channel];
        match aligner.flow(channel, paused) {
            Flow::Captured if is_stored => Flow::Free,
            flow => flow,
        }
    }

    /// Whether a checkpoint would overtake the channel's records, or read past them.
    pub fn is_overtaken(&self, channel: usize, aligner: &Aligner) -> bool {
        aligner.flow(channel, self.channels[channel].paused) == Flow::Captured
    }

    pub fn is_stored(&self, channel: usize) -> bool {
        self.channels[channel].is_stored
    }

    pub fn set_stored(&mut self, channel: usize, is_stored: bool) {
        self.channels[channel].is_stored = is_stored;
    }

    /// The application pauses or resumes the channel.
    pub fn set_paused(&mut self, channel: usize, paused: bool) {
        self.channels[channel].paused = paused;
        _ = if paused { self.paused.insert(channel) } else { self.paused.remove(&channel) };
    }

    /// The channels that the application has paused.
    #[inline]
    pub fn paused(&self) -> &BTreeSet<usize> {
        &self.paused
    }

    /// The application has read from the channel's replay queue.
    pub fn on_replayed(&mut self, channel: usize) {
        (self.channels[channel].was_read, self.channels[channel].is_stalled) = (true, false);
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.stall_check
    }

    /// Lets the producers go on whose queues were not read since the last call.
    pub fn find_stalls(&mut self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        self.stall_check = None;
        self.channels
            .iter_mut()
            .for_each(|control| control.is_stalled = !std::mem::take(&mut control.was_read));
        self.apply_to_all(aligner, replay, gate);
    }

    pub fn read_past(&mut self, channel: usize, id: u64, paused: usize) {
        self.channels[channel].reads_past = Some((id, paused));
    }

    /// If the channel is read although the pending checkpoint would block it: the pause that is the reason.
    #[inline]
    pub fn reads_past(&self, channel: usize, aligner: &Aligner) -> Option<usize> {
        let (id, paused) = self.channels[channel].reads_past?;
        (aligner.blocking()?.barrier.id() == id).then_some(paused)
    }

    pub fn is_blocked(&self, channel: usize, aligner: &Aligner) -> bool {
        self.of(channel, aligner) == Flow::Blocked && self.reads_past(channel, aligner).is_none()
    }

    pub fn withhold(&mut self, channel: usize) {
        self.channels[channel].withheld = true;
        self.withheld.push_back(channel);
    }

    #[inline]
    pub fn has_withheld(&self) -> bool {
        !self.withheld.is_empty()
    }

    pub fn release_withheld(&mut self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        while let Some(channel) = self.withheld.pop_front() {
            self.channels[channel].withheld = false;
            self.apply(channel, aligner, replay, gate);
        }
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
    pub fn apply(&mut self, channel: usize, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        let flow = self.of(channel, aligner);
        let is_blocked = self.is_blocked(channel, aligner);
        let control = &mut self.channels[channel];
        let waits = control.paused || control.withheld || replay.holds(channel);
        gate.set_paused(channel, is_blocked || (waits && flow != Flow::Captured));
        // A paused channel's barrier and a blocked one's cancel marker may never be read in their turn.
        gate.set_announces(
            channel,
            self.is_unaligned || control.paused || is_blocked || aligner.is_capturing(),
        );

        control.is_stalled &= flow == Flow::Captured;
        let stops = !control.is_stalled && replay.holds_producer_back(channel, self.crowded_bytes);
        if stops && flow == Flow::Captured {
            self.stall_check.get_or_insert_with(|| Instant::now() + STALL);
        }
        let debloated = self.debloater.as_ref().map(|debloater| debloater.limit_bytes(channel));
        gate.set_limit(
            channel,
            [control.limit_bytes, debloated, stops.then_some(0)].into_iter().flatten().min(),
        );
    }

    pub fn apply_to_all(&mut self, aligner: &Aligner, replay: &ReplayQueues, gate: &mut Gate) {
        (0..self.channels.len()).for_each(|channel| self.apply(channel, aligner, replay, gate));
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
