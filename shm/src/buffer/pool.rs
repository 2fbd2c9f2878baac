//! The writer's private account of its payload region. It deals in offsets and touches no memory.
//!
//! ```text
//! | floating buffers | one exclusive buffer per subpartition, and one for broadcasts | spare | events | last event |
//! ```
//!
//! Floating buffers are shared by all subpartitions, and a run of them holds a large claim. A subpartition's home
//! buffer is its guaranteed minimum. The spare guarantees the largest claim. Only floating
//! buffers can be pinned, so readers that pin all they may still leave every subpartition a way forward.

use std::ops::Range;

use crate::PoolConfig;

/// The size of a subpartition's exclusive buffer: an odd number of cache lines, so that those share no cache sets.
pub const EXCLUSIVE_BYTES: usize = 4096 + 64;
const EVENT_UNIT_BYTES: usize = 512;
const EVENT_UNITS: usize = 128;
const LAST_EVENT_BYTES: usize = 4096;

const FLOATING: u8 = 0;
const EXCLUSIVE: u8 = 1;
const SPARE: u8 = 2;
const EVENTS: u8 = 3;
const LAST_EVENT: u8 = 4;

/// How much of the reserve for events one event may use, in slots and in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventRoom {
    /// No reserved slot, and half of the bytes.
    Ordinary,
    /// Every reserved slot but two, and all of the bytes.
    Reserved,
    /// The last slot but one. Only one such event may follow each slot of data.
    AfterData,
    /// The last slot, and 4 KiB of its own.
    Last,
}

/// Each arena's unit size and number of units, in the order of their constants.
fn arenas(config: &PoolConfig) -> [(usize, usize); 5] {
    [
        (config.buffer_bytes, config.buffers),
        (EXCLUSIVE_BYTES, config.subpartitions + 1),
        (config.max_claim_bytes.next_multiple_of(64), 1),
        (EVENT_UNIT_BYTES, EVENT_UNITS),
        (LAST_EVENT_BYTES, 1),
    ]
}

pub(crate) fn size_bytes(config: &PoolConfig) -> usize {
    arenas(config).iter().map(|(unit_bytes, units)| unit_bytes * units).sum()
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
    pub(crate) fn new(config: &PoolConfig) -> Self {
        assert!(config.buffer_bytes.is_multiple_of(64) && config.max_claim_bytes > 0);
        let mut end = 0;
        Self(arenas(config).map(|(unit_bytes, units)| {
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

    /// `subpartition`'s exclusive buffer, or the spare for what does not fit that.
    pub(crate) fn take_guaranteed(&mut self, subpartition: usize, len: usize) -> Option<Block> {
        if len > EXCLUSIVE_BYTES {
            return self.take(SPARE, len, 0);
        }
        let exclusive = &mut self.0[usize::from(EXCLUSIVE)];
        (!exclusive.is_taken(subpartition)).then(|| Block::new(EXCLUSIVE, exclusive.take_at(subpartition, 1)))
    }

    pub(crate) fn take_event(&mut self, len: usize, room: EventRoom) -> Option<Block> {
        match room {
            EventRoom::Ordinary => self.take(EVENTS, len, EVENT_UNITS / 2),
            EventRoom::Reserved | EventRoom::AfterData => self.take(EVENTS, len, 0),
            EventRoom::Last => self.take(LAST_EVENT, len, 0),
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
        Pool::new(&PoolConfig {
            subpartitions: 2,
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
    fn each_subpartition_has_its_own_minimum() {
        let mut pool = pool(0);
        assert!(pool.take_guaranteed(0, 100).is_some());
        assert!(pool.take_guaranteed(0, 100).is_none());
        assert!(pool.take_guaranteed(1, 100).is_some());
        assert!(pool.take_guaranteed(1, 8192).unwrap().is_spare());
    }
}
