//! Giving up a claim whose bytes something else can still reach, such as a buffer that was lent to
//! another language and cannot be revoked.

use std::sync::Arc;

use super::{Target, Writer};
use crate::SharedWriter;
use crate::buffer::pool::Block;

/// Keeps a detached claim's block out of use, and its pool mapped and charged.
pub(super) type BlockHold = Arc<Arc<SharedWriter>>;

impl Writer {
    /// The block of `target`'s open slice, if it may be held for any time.
    ///
    /// That takes a floating block, as the others guarantee progress. Only one is held at a time, so
    /// that a caller who keeps every claim does not drain the pool.
    pub(super) fn detachable_block(&self, target: Target) -> Option<(usize, Block)> {
        let Target::Subpartition(subpartition) = target else { return None };
        let (block, _) = self.states[subpartition].open?;
        let none_is_held = self.detached.as_ref().is_none_or(|(_, hold)| Arc::strong_count(hold) == 1);
        (block.is_floating() && none_is_held).then_some((subpartition, block))
    }

    /// Seals the open slice at its last commit, and writes no more to its block until the hold is dropped.
    pub(super) fn detach_block(&mut self, subpartition: usize, block: Block) -> BlockHold {
        self.reclaim_detached();
        let hold = Arc::new(self.shared.clone());
        self.detached = Some((self.pool.share(block), hold.clone()));
        self.seal(subpartition, 0, 0);
        self.drop_tail(subpartition);
        hold
    }

    /// Returns the detached block to the pool, if its hold has been dropped.
    pub(super) fn reclaim_detached(&mut self) {
        // `get_mut` acquires the holder's last writes, which the drop of its `Arc` released.
        if let Some((block, _)) = self.detached.take_if(|(_, hold)| Arc::get_mut(hold).is_some()) {
            self.pool.release(block);
        }
    }
}
