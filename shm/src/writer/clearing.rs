//! Finds the buffers that pass from one subpartition to another. Those are cleared, so that a claim which
//! its caller does not fill holds nothing of another consumer. A writer that fills every claim itself never
//! turns this on.

use std::ops::Range;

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
    unit_bytes: usize,
    /// For each floating unit: the one owner whose bytes it holds, plus 1, or 0 if that is not known.
    owners: Vec<u32>,
}

impl Clearing {
    pub(super) fn new(rule: Clear, unit_bytes: usize) -> Self {
        Self { rule, unit_bytes, owners: Vec::new() }
    }

    /// `owner` has taken `range` of `block`. True if that must be cleared.
    pub(super) fn on_taken(&mut self, block: Block, range: &Range<usize>, owner: usize) -> bool {
        let mut is_own = block.is_exclusive();
        if block.is_floating() {
            // The floating units are the first bytes of the region.
            let units = range.start / self.unit_bytes..range.end / self.unit_bytes;
            self.owners.resize(self.owners.len().max(units.end), 0);
            is_own = self.owners[units.clone()].iter().all(|&last| last == owner as u32 + 1);
            self.owners[units].fill(owner as u32 + 1);
        }
        !is_own || self.rule == Clear::All
    }
}
