//! The writer's private account of its payload region. It deals in offsets and touches no memory.
//!
//! ```text
//! | floating buffers | one home buffer per lane, and one for broadcasts | spare | notes | last note |
//! ```
//!
//! Floating buffers are shared by all lanes, and a run of them holds a large claim. A lane's home
//! buffer is its guaranteed minimum. The spare guarantees the largest claim. Only floating
//! buffers can be pinned, so readers that pin all they may still leave every lane a way forward.

use std::ops::Range;

use crate::Shape;

/// The size of a lane's home buffer: an odd number of cache lines, so that those share no cache sets.
pub const HOME_BYTES: usize = 4096 + 64;
const NOTE_UNIT_BYTES: usize = 512;
const NOTE_UNITS: usize = 128;
const LAST_NOTE_BYTES: usize = 4096;

const FLOATING: u8 = 0;
const HOMES: u8 = 1;
const SPARE: u8 = 2;
const NOTES: u8 = 3;
const LAST_NOTE: u8 = 4;

/// How much of the reserve for notes one note may use, in slots and in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteRoom {
    /// No reserved slot, and half of the bytes.
    Ordinary,
    /// Every reserved slot but two, and all of the bytes.
    Reserved,
    /// The last slot but one. Only one such note may follow each slot of data.
    AfterData,
    /// The last slot, and 4 KiB of its own.
    Last,
}

/// Each arena's unit size and number of units, in the order of their constants.
fn arenas(shape: &Shape) -> [(usize, usize); 5] {
    [
        (shape.buffer_bytes, shape.buffers),
        (HOME_BYTES, shape.lanes + 1),
        (shape.max_claim_bytes.next_multiple_of(64), 1),
        (NOTE_UNIT_BYTES, NOTE_UNITS),
        (LAST_NOTE_BYTES, 1),
    ]
}

pub(crate) fn size_bytes(shape: &Shape) -> usize {
    arenas(shape).iter().map(|(unit_bytes, units)| unit_bytes * units).sum()
}

/// A counted reference to one or more adjacent units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block(u32);

impl Block {
    fn new(arena: u8, unit: usize) -> Self {
        Self(u32::from(arena) << 28 | unit as u32)
    }

    fn arena(self) -> usize {
        self.0 as usize >> 28
    }

    fn unit(self) -> usize {
        self.0 as usize & ((1 << 28) - 1)
    }

    pub(crate) fn is_floating(self) -> bool {
        self.arena() == FLOATING.into()
    }

    pub(crate) fn is_spare(self) -> bool {
        self.arena() == SPARE.into()
    }
}

#[derive(Clone, Copy, Default)]
struct Use {
    references: u32,
    units: u32,
}

struct Arena {
    offset: usize,
    unit_bytes: usize,
    /// Indexed by a block's first unit.
    uses: Box<[Use]>,
    taken: Box<[u64]>,
    free: usize,
    /// Where the next search starts, so that the oldest buffer is reused first.
    rotor: usize,
}

impl Arena {
    fn is_taken(&self, unit: usize) -> bool {
        self.taken[unit / 64] >> (unit % 64) & 1 == 1
    }

    fn flip(&mut self, units: Range<usize>) {
        units.for_each(|unit| self.taken[unit / 64] ^= 1 << (unit % 64));
    }

    fn find(&self, from: usize, units: usize) -> Option<usize> {
        let (mut start, mut unit) = (from, from);
        while unit < self.uses.len() {
            if self.is_taken(unit) {
                unit += (self.taken[unit / 64] >> (unit % 64)).trailing_ones() as usize;
                start = unit;
            } else if unit + 1 - start == units {
                return Some(start);
            } else {
                unit += 1;
            }
        }
        None
    }

    fn take_at(&mut self, start: usize, units: usize) -> usize {
        self.flip(start..start + units);
        self.uses[start] = Use { references: 1, units: units as u32 };
        self.free -= units;
        self.rotor = start + units;
        start
    }

    fn take(&mut self, len: usize, leave_units: usize) -> Option<usize> {
        let units = len.div_ceil(self.unit_bytes).max(1);
        if units + leave_units > self.free {
            return None;
        }
        let start = self.find(self.rotor, units).or_else(|| self.find(0, units))?;
        Some(self.take_at(start, units))
    }
}

pub(crate) struct Pool([Arena; 5]);

impl Pool {
    pub(crate) fn new(shape: &Shape) -> Self {
        assert!(shape.buffer_bytes.is_multiple_of(64) && shape.max_claim_bytes > 0);
        let mut end = 0;
        Self(arenas(shape).map(|(unit_bytes, units)| {
            let offset = end;
            end += unit_bytes * units;
            Arena {
                offset,
                unit_bytes,
                uses: vec![Use::default(); units].into(),
                taken: vec![0; units.div_ceil(64)].into(),
                free: units,
                rotor: 0,
            }
        }))
    }

    fn take(&mut self, arena: u8, len: usize, leave_units: usize) -> Option<Block> {
        self.0[usize::from(arena)].take(len, leave_units).map(|unit| Block::new(arena, unit))
    }

    pub(crate) fn take_floating(&mut self, len: usize) -> Option<Block> {
        self.take(FLOATING, len, 0)
    }

    /// `lane`'s home buffer, or the spare for what does not fit that.
    pub(crate) fn take_guaranteed(&mut self, lane: usize, len: usize) -> Option<Block> {
        if len > HOME_BYTES {
            return self.take(SPARE, len, 0);
        }
        let homes = &mut self.0[usize::from(HOMES)];
        (!homes.is_taken(lane)).then(|| Block::new(HOMES, homes.take_at(lane, 1)))
    }

    pub(crate) fn take_note(&mut self, len: usize, room: NoteRoom) -> Option<Block> {
        match room {
            NoteRoom::Ordinary => self.take(NOTES, len, NOTE_UNITS / 2),
            NoteRoom::Reserved | NoteRoom::AfterData => self.take(NOTES, len, 0),
            NoteRoom::Last => self.take(LAST_NOTE, len, 0),
        }
    }

    pub(crate) fn range(&self, block: Block) -> Range<usize> {
        let arena = &self.0[block.arena()];
        let start = arena.offset + block.unit() * arena.unit_bytes;
        start..start + arena.uses[block.unit()].units as usize * arena.unit_bytes
    }

    pub(crate) fn share(&mut self, block: Block) -> Block {
        self.0[block.arena()].uses[block.unit()].references += 1;
        block
    }

    pub(crate) fn release(&mut self, block: Block) {
        let (arena, start) = (&mut self.0[block.arena()], block.unit());
        let used = &mut arena.uses[start];
        used.references = used.references.checked_sub(1).expect("a buffer was freed twice");
        if used.references == 0 {
            let units = used.units as usize;
            arena.flip(start..start + units);
            arena.free += units;
        }
    }

    pub(crate) fn free_floating_bytes(&self) -> usize {
        let floating = &self.0[usize::from(FLOATING)];
        floating.free * floating.unit_bytes
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.0.iter().map(|arena| (arena.uses.len() - arena.free) * arena.unit_bytes).sum()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn pool(buffers: usize) -> Pool {
        Pool::new(&Shape {
            lanes: 2,
            slots: 8,
            reserved_slots: 2,
            buffer_bytes: 64,
            buffers,
            max_claim_bytes: 8192,
            backlog_bytes: 1,
            overdraft_bytes: 0,
            alignment: 4,
            huge_pages: false,
        })
    }

    #[test]
    fn a_run_needs_adjacent_buffers_even_across_bitmap_words() {
        let mut pool = pool(130);
        let blocks: Vec<_> = std::iter::from_fn(|| pool.take_floating(1)).collect();
        assert_eq!(blocks.len(), 130);
        for unit in [3, 63, 129] {
            pool.release(blocks[unit]);
        }
        assert_eq!(pool.take_floating(128), None);
        pool.release(blocks[64]);
        let run = pool.take_floating(128).unwrap();
        assert_eq!(pool.range(run), 63 * 64..65 * 64);
    }

    #[test]
    fn a_shared_block_is_free_after_its_last_release() {
        let mut pool = pool(1);
        let block = pool.take_floating(1).unwrap();
        pool.share(block);
        pool.release(block);
        assert_eq!(pool.take_floating(1), None);
        pool.release(block);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn each_lane_has_its_own_minimum() {
        let mut pool = pool(0);
        assert!(pool.take_guaranteed(0, 100).is_some());
        assert!(pool.take_guaranteed(0, 100).is_none());
        assert!(pool.take_guaranteed(1, 100).is_some());
        assert!(pool.take_guaranteed(1, 8192).unwrap().is_spare());
    }
}
