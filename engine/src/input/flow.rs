//! How an input controls its channels: which are paused, how much may be in flight on each, and what
//! happens when one joins or is cancelled.

use super::aligner::Flow;
use super::by_channel::put;
use super::item::AbortReason;
use super::reader::{ChannelControl, InputReader};
use super::replay::Replayed;
use super::settings::CheckpointMode;
use super::state::InFlight;
use crate::gate::{Admitted, Returned};
use crate::{Event, Gate};

impl InputReader {
    #[inline]
    fn flow(&self, channel: usize) -> Flow {
        self.aligner.flow(channel, self.channels[channel].paused)
    }

    /// Whether what the channel gives goes to its replay queue.
    #[inline]
    pub(super) fn is_captured(&self, channel: usize) -> bool {
        self.flow(channel) == Flow::Captured
    }

    pub(super) fn is_aligning(&self, channel: usize) -> bool {
        self.gate.is_open(channel) && self.flow(channel) == Flow::Blocked
    }

    /// Whether the gate's records must wait: for the application, or behind restored records.
    #[inline]
    pub(super) fn withholds(&self) -> bool {
        self.held || self.replay.is_restoring()
    }

    pub(super) fn withhold(&mut self, channel: usize) {
        self.channels[channel].withheld = true;
        self.withheld.push(channel);
        self.update_flow(channel);
    }

    pub(super) fn release_withheld(&mut self) {
        let mut withheld = std::mem::take(&mut self.withheld);
        for channel in withheld.drain(..) {
            self.channels[channel].withheld = false;
            self.update_flow(channel);
        }
        self.withheld = withheld;
    }

    /// The application pauses or resumes the channel.
    pub(super) fn set_paused(&mut self, channel: usize, paused: bool) {
        self.channels[channel].paused = paused;
        _ = if paused { self.paused.insert(channel) } else { self.paused.remove(&channel) };
        self.replay.set_paused(channel, paused);
        // In any mode, only an announcement can begin a checkpoint when every channel is paused.
        self.gate.set_announces(channel, paused || self.settings.mode == CheckpointMode::Unaligned);
        self.update_flow(channel);
    }

    pub(super) fn update_all_flows(&mut self) {
        (0..self.channels.len()).for_each(|channel| self.update_flow(channel));
    }

    /// Sets the channel's pause and limit in the gate, from everything that affects them.
    pub(super) fn update_flow(&mut self, channel: usize) {
        let control = self.channels[channel];
        let paused = match self.flow(channel) {
            Flow::Free => control.paused || control.withheld || self.replay.holds(channel),
            Flow::Blocked => true,
            Flow::Captured => false,
        };
        self.gate.set_paused(channel, paused);

        let debloated = self.debloater.as_ref().map(|debloater| debloater.limit_bytes(channel));
        let stopped =
            self.replay.holds_producer_back(channel, self.settings.max_state_bytes / 4).then_some(0);
        self.gate.set_limit(channel, [control.limit_bytes, debloated, stopped].into_iter().flatten().min());
    }

    /// Takes in the channels that handles have added or replaced.
    #[inline]
    pub(super) fn admit_channels(&mut self) {
        while self.gate.has_changes()
            && let Some(Admitted { channel, subpartition, replaces }) = self.gate.admit()
        {
            if replaces {
                self.replace_channel(channel, subpartition);
            } else {
                self.add_channel(channel, subpartition);
            }
        }
    }

    /// `channel` is the next number, or one that was freed.
    #[cold]
    fn add_channel(&mut self, channel: usize, subpartition: usize) {
        put(&mut self.channels, channel, ChannelControl::default());
        put(&mut self.layout.subpartitions, channel, subpartition);
        self.replay.add_channel(channel);
        self.aligner.tracker().add_channel(channel);
        self.progress.add_channel(channel, &mut self.events);
        self.debloater.iter_mut().for_each(|debloater| debloater.add_channel(channel));
        self.capture.iter_mut().for_each(|capture| capture.state.add_channel(channel, subpartition));
        self.set_paused(channel, false);
    }

    #[cold]
    fn replace_channel(&mut self, channel: usize, subpartition: usize) {
        self.layout.subpartitions[channel] = subpartition;
        // The gate has checked where the replacement starts.
        self.restart_checks.remove(&channel);
        self.aligner.tracker().recover(channel);
        // A new producer starts active without sending `Active`, and the failed one may have been idle.
        if self.replay.holds(channel) {
            self.enqueue(channel, InFlight::Event(Event::Active));
        } else {
            self.progress.reach(channel, Event::Active, &mut self.events);
        }
        self.progress.recover(channel, &mut self.events);
    }

    /// Ends the channel as if it had finished, and drops what is queued of it.
    pub(super) fn cancel(&mut self, channel: usize) {
        if self.capture.is_some() && self.is_captured(channel) {
            // The snapshot is from before the cancel, and its state would lack this channel's rest.
            self.aligner.tracker().abort_all(AbortReason::ChannelCancelled { channel });
        }
        self.gate.cancel_channel(channel);
        self.replay.take(channel);
        self.set_paused(channel, false);
        self.aligner.tracker().recover(channel);
        self.aligner.tracker().finish(channel);
        self.aligner.overtaking().forget(channel);
        self.progress.reach(channel, Event::EndOfData, &mut self.events);
        self.progress.recover(channel, &mut self.events);
        self.decide();
    }

    /// Hands the replay queues back to the gate, and leaves it with the application's own pauses and
    /// limits.
    pub(super) fn into_gate(mut self) -> Gate {
        for (channel, control) in self.channels.iter().enumerate() {
            let returned = self.replay.take(channel).into_iter().map(|replayed| match replayed {
                Replayed::Records(run) => Returned::Records(run),
                Replayed::Event(event) => Returned::Event(event),
                Replayed::Failure(error) => Returned::EarlierError(error),
            });
            self.gate.give_back(channel, returned);
            self.gate.set_announces(channel, false);
            self.gate.set_paused(channel, control.paused);
            self.gate.set_limit(channel, control.limit_bytes);
        }
        self.gate.set_aligning(false, std::time::Instant::now());
        self.gate.set_layered(false);
        self.gate
    }
}
