//! What an input does when a checkpoint waits only for paused channels, and has blocked the others. The
//! application may need those others to end the pause, as a join needs its build side.

use super::Input;
use super::item::AbortReason;

impl Input {
    /// Call it when there is nothing to give to the application. False if nothing had to change.
    #[cold]
    pub(super) fn end_deadlock(&mut self) -> bool {
        let aligner = self.checkpoints.aligner();
        let may_go_on = self.held || self.checkpoints.awaits_disk();
        let Some((pending, paused)) = aligner.blocking().zip(self.awaited_pause()).filter(|_| !may_go_on)
        else {
            return false;
        };
        let unpaused = (0..self.gate.admitted_channels())
            .filter(|channel| self.gate.is_open(*channel) && !self.flow.paused().contains(channel));
        if unpaused.clone().any(|channel| pending.awaits(channel)) {
            return false;
        }
        let blocked =
            Vec::from_iter(unpaused.filter(|&channel| self.flow.reads_past(channel, aligner).is_none()));
        if blocked.is_empty() {
            return false;
        }
        if aligner.may_overtake(&pending.barrier) {
            self.checkpoints.aligner_mut().hurry();
            self.decide();
        } else if blocked.iter().all(|&channel| self.checkpoints.has_no_more_records(channel)) {
            // They have no records left, so the snapshot stays exact if their ends are read now.
            let id = pending.barrier.id();
            for channel in blocked {
                self.flow.read_past(channel, id, paused);
                self.update_flow(channel);
            }
        } else {
            self.abort_for_pause(paused);
        }
        true
    }

    /// Aborts the checkpoint that blocks channels.
    #[cold]
    pub(super) fn abort_for_pause(&mut self, channel: usize) {
        self.checkpoints.tracker().abort_all(AbortReason::ChannelPaused { channel });
        self.decide();
    }

    /// A paused channel whose unread data stands in the way of the checkpoint that blocks channels.
    fn awaited_pause(&self) -> Option<usize> {
        let aligner = self.checkpoints.aligner();
        let pending = aligner.blocking()?;
        let needs_queues_read = !aligner.may_overtake(&pending.barrier);
        let mut paused = self.flow.paused().iter().copied();
        paused.find(|&channel| match self.replay.holds(channel) {
            true => needs_queues_read || pending.awaits(channel),
            false => self.flow.is_stored(channel) && pending.awaits(channel),
        })
    }
}
