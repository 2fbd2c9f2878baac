//! Clears buffers that pass from one subpartition to another, so that a claim which its caller does not
//! fill holds nothing of another consumer. A writer that fills every claim itself never turns this on.

use std::ops::Range;

use super::{Target, Writer};
use crate::buffer::pool::Block;

/// Whose earlier bytes a claim may not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clear {
    /// Those of other subpartitions.
    Others,
    /// Those of its own subpartition too, once their buffer was released.
    All,
}

pub(super) struct Clearing {
    rule: Clear,
    /// For each floating unit: the one owner whose bytes it holds, plus 1, or 0 if that is not known.
    owners: Box<[u32]>,
}

impl Writer {
    /// From now on, claims hold none of the bytes that `rule` names.
    pub fn clear_claims(&mut self, rule: Clear) {
        if rule == Clear::Others && self.states.len() == 1 {
            return;
        }
        self.clearing = Some(Clearing { rule, owners: vec![0; self.config.floating_units().1].into() });
        for subpartition in 0..self.states.len() {
            let end = self.tails[subpartition].as_ref().map_or(0, |(_, tail)| tail.end);
            self.zero(end - self.tail_bytes(subpartition)..end);
        }
    }

    /// Clears what `owner` may not find in `range`, the usable part of the `block` that it has just taken.
    pub(super) fn clear_block(&mut self, block: Block, range: Range<usize>, owner: usize) {
        let Some(Clearing { rule, owners }) = &mut self.clearing else { return };
        let mut is_own = block.is_exclusive();
        if block.is_floating() {
            // The floating units are the first bytes of the region.
            let unit_bytes = self.config.floating_units().0;
            let owners = &mut owners[range.start / unit_bytes..range.end / unit_bytes];
            is_own = owners.iter().all(|&last| last == owner as u32 + 1);
            owners.fill(owner as u32 + 1);
        }
        if !is_own || *rule == Clear::All {
            self.zero(range);
        }
    }

    fn zero(&mut self, range: Range<usize>) {
        self.claim_single(Target::All, self.address(range.start), range.len()).bytes().fill(0);
    }
}
