//! Where the stored channels go on after each pending checkpoint.
//!
//! What a checkpoint overtakes on a stored channel is not copied. The state gets the position at the snapshot,
//! and the channel's barrier counts as delivered once the store says that it has it, and keeps all in between.

use std::collections::BTreeMap;
use std::task::Poll;

use tidegate_transport::Position;

use super::aligner::Aligner;
use super::item::AbortReason;
use super::saved_channel::{LogPosition, SavedChannel};
use crate::Gate;

#[derive(Default)]
pub(super) struct LogPositions {
    /// By the checkpoint's id and the channel. The first that is noted stands.
    noted: BTreeMap<(u64, usize), LogPosition>,
    /// The channels that wait for their stores, each with the id of its checkpoint.
    asked: BTreeMap<usize, u64>,
}

impl LogPositions {
    pub fn note(&mut self, id: u64, channel: usize, position: Position, is_behind: bool) {
        self.noted.entry((id, channel)).or_insert(LogPosition { position, is_behind });
    }

    pub fn has(&self, id: u64, channel: usize) -> bool {
        self.noted.contains_key(&(id, channel))
    }

    /// Lets the newest checkpoint that may overtake the stored `channel` do so. The channel is at `position`.
    pub fn overtake(&mut self, channel: usize, position: Position, aligner: &Aligner, gate: &Gate) {
        let Some(id) = aligner.overtaker(channel) else { return };
        if self.asked.insert(channel, id) != Some(id) {
            gate.hold(channel, id, position);
        }
        if aligner.is_capturing() {
            self.note(id, channel, position, true);
        }
    }

    /// Whether a store has answered.
    #[inline]
    pub fn has_news(&self, gate: &Gate) -> bool {
        !self.asked.is_empty()
            && self.asked.iter().any(|(&channel, &id)| gate.is_durable(channel, id).is_ready())
    }

    /// Takes the stores' answers, and says if that changed a checkpoint.
    pub fn take_news(
        &mut self,
        aligner: &mut Aligner,
        gate: &Gate,
        is_paused: impl Fn(usize) -> bool,
    ) -> bool {
        let mut has_changed = false;
        for (channel, id) in std::mem::take(&mut self.asked) {
            // Before the snapshot, a channel that was resumed is read up to its barrier after all.
            let counts =
                aligner.overtaker(channel) == Some(id) && (aligner.is_capturing() || is_paused(channel));
            match (gate.is_durable(channel, id), gate.log_position(channel).filter(|_| counts)) {
                (_, None) => continue,
                (Poll::Pending, _) => {
                    self.asked.insert(channel, id);
                    continue;
                }
                (Poll::Ready(true), Some(position)) => {
                    self.note(id, channel, position, true);
                    aligner.tracker().arrive(channel, id);
                }
                (Poll::Ready(false), _) => aligner.tracker().abort_all(AbortReason::NotDurable { channel }),
            }
            has_changed = true;
        }
        has_changed
    }

    /// Gives the channels of checkpoint `id` their positions, except those that had finished.
    pub fn save(&self, id: u64, channels: &mut [SavedChannel]) {
        for (&(_, channel), &position) in self.noted.range((id, 0)..=(id, usize::MAX)) {
            channels[channel].feed.log.get_or_insert(position);
        }
    }

    /// Forgets the checkpoints that have their outcome.
    pub fn forget_concluded(&mut self, aligner: &Aligner) {
        let is_over = |id| aligner.oldest().is_none_or(|oldest| id < oldest.barrier.id());
        while let Some(entry) = self.noted.first_entry().filter(|entry| is_over(entry.key().0)) {
            entry.remove();
        }
    }
}
