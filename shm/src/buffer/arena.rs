//! One part of a pool. It is cut into equal units, and hands out adjacent ones as reference-counted blocks.

use std::ops::Range;

use super::bitmap::Bitmap;

/// The state of one block that is handed out.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockUse {
    pub(super) references: u32,
    pub(super) units: u32,
    /// The subpartition that the block was taken for, or one of the owners that follow those.
    pub(super) owner: u32,
}

pub(super) struct Arena {
    offset: usize,
    pub(super) unit_bytes: usize,
    pub(super) units: usize,
    /// Indexed by a block's first unit. It grows as units are used, since most never are.
    pub(super) uses: Vec<BlockUse>,
    taken: Bitmap,
    pub(super) taken_units: usize,
}

impl Arena {
    pub(super) fn new(offset: usize, unit_bytes: usize, units: usize) -> Self {
        let uses = Vec::with_capacity(units);
        Self { offset, unit_bytes, units, uses, taken: Bitmap::new(units), taken_units: 0 }
    }

    pub(super) fn units_for(&self, len: usize) -> usize {
        len.div_ceil(self.unit_bytes).max(1)
    }

    /// Where `units` lie in the region.
    pub(super) fn bytes(&self, units: Range<usize>) -> Range<usize> {
        self.offset + units.start * self.unit_bytes..self.offset + units.end * self.unit_bytes
    }

    /// The first run of at least `least` free units in `among`, cut to `most`.
    pub(super) fn find(&self, among: Range<usize>, least: usize, most: usize) -> Option<Range<usize>> {
        self.taken.clear_run(among.start..among.end.min(self.units), least, most)
    }

    pub(super) fn take(&mut self, units: Range<usize>, owner: usize) {
        self.uses.resize(self.uses.len().max(units.end), BlockUse::default());
        self.uses[units.start] = BlockUse { references: 1, units: units.len() as u32, owner: owner as u32 };
        self.taken_units += units.len();
        self.taken.fill(units, true);
    }

    /// Drops a reference to the block at `start`. Returns its use if that has freed it.
    pub(super) fn release(&mut self, start: usize) -> Option<BlockUse> {
        let used = &mut self.uses[start];
        used.references = used.references.checked_sub(1).expect("a buffer was freed twice");
        (used.references == 0).then(|| {
            self.taken.fill(start..start + used.units as usize, false);
            self.taken_units -= used.units as usize;
            *used
        })
    }
}
