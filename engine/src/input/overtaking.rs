//! Decides whether a checkpoint may overtake records, so that they become part of its state.
//!
//! It may not if a barrier asks to be aligned, or if it may be the final checkpoint. After that one
//! no other comes, so a sink would never commit the results of the overtaken records.

use std::collections::BTreeMap;

use crate::Barrier;

/// What came before a barrier on its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PrecededBy {
    /// No `EndOfData`, so the channel may have more records.
    Data,
    /// An `EndOfData` that the application has not reached yet.
    UnreadEnd,
    /// An `EndOfData` that it has reached.
    End,
}

#[derive(Debug, Default)]
pub(super) struct Overtaking {
    /// The highest id of a barrier that followed no `EndOfData`. No checkpoint up to it is final.
    not_final_up_to: Option<u64>,
    /// The channels with an unread `EndOfData`, each with the id of the first barrier behind it.
    unread_ends: BTreeMap<usize, u64>,
}

impl Overtaking {
    /// A barrier was announced on `channel`, or has arrived there.
    pub fn observe(&mut self, channel: usize, id: u64, preceded: PrecededBy) {
        match preceded {
            PrecededBy::Data => self.not_final_up_to = self.not_final_up_to.max(Some(id)),
            PrecededBy::UnreadEnd => _ = self.unread_ends.entry(channel).or_insert(id),
            PrecededBy::End => {}
        }
    }

    /// The application has reached the channel's `EndOfData`, or never will.
    pub fn forget(&mut self, channel: usize) {
        self.unread_ends.remove(&channel);
    }

    pub fn allows(&self, barrier: &Barrier) -> bool {
        !barrier.is_aligned()
            && Some(barrier.id()) <= self.not_final_up_to
            && self.unread_ends.values().all(|&first_id| barrier.id() < first_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_overtakes_once_it_is_known_not_to_be_final_and_the_ended_channels_are_read() {
        let mut rule = Overtaking::default();
        let allowed = |rule: &Overtaking| [1, 2].map(|id| rule.allows(&Barrier::new(id, 0)));
        rule.observe(0, 1, PrecededBy::Data);
        rule.observe(0, 2, PrecededBy::UnreadEnd);
        assert_eq!(allowed(&rule), [true, false]);
        rule.observe(1, 2, PrecededBy::Data);
        assert_eq!(allowed(&rule), [true, false]);
        rule.forget(0);
        assert_eq!(allowed(&rule), [true, true]);
        rule.observe(0, 3, PrecededBy::End);
        assert!(!rule.allows(&Barrier::new(3, 0)));
    }
}
