//! The allocator of a writer's payload region. It hands out offsets, and touches no payload itself.
//!
//! ```text
//! | floating | an exclusive buffer per subpartition, and one for broadcasts | spare | overdrafts | events | last event |
//! ```
//!
//! | Arena | Purpose |
//! | --- | --- |
//! | Floating | Shared by all subpartitions, within their shares (`shares.rs`). Any run of its units can be a buffer. |
//! | Exclusive | Each subpartition's guaranteed minimum. |
//! | Spare | One block of the largest guaranteed claim, for when no floating run is that long. |
//! | Overdrafts | Two blocks, each of which holds a whole overdraft. |
//! | Events, last event | The bodies of events, and the reason of a failure. |
//!
//! A reader can *pin* a buffer, to keep records past their release. Only floating buffers can be pinned,
//! so every subpartition can go on whatever readers pin. A block's *owner* is the subpartition that it
//! was taken for, and broadcasts count as one more owner.
//!
//! A block's pages are committed before it is first handed out. The floating part grows from its
//! start when it runs short of free buffers, and as far as the budget allows. It never shrinks: the seal
//! that keeps readers from writing to the region also forbids punching holes in it.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use nix::errno::Errno;

use super::arena::Arena;
use super::bitmap::Bitmap;
use super::region::PAGE_BYTES;
use super::shares::{Shares, Supply};
use crate::{PoolBudget, PoolConfig};

/// The size of a subpartition's exclusive buffer: an odd number of cache lines, so that
/// neighbouring ones fall into different cache sets.
pub const EXCLUSIVE_BYTES: usize = 4096 + 64;
const EVENT_UNIT_BYTES: usize = 512;
const EVENT_UNITS: usize = 128;
/// The event units before this one are for barriers and cancel markers, so other events cannot fragment them.
const FIRST_ORDINARY_UNIT: usize = EVENT_UNITS / 2;
/// The search for a barrier of several units starts here. Barriers of one unit fill the units before it.
const FIRST_LARGE_UNIT: usize = 16;
const LAST_EVENT_BYTES: usize = 4096;
const LARGEST_EARNED_BACKLOG_BYTES: usize = 512 << 10;

/// With more subpartitions than this, the floating part grows to [`SLACK_FACTOR`] times what is taken before
/// it reuses buffers. A writer that goes round them all is a third slower on buffers that were just read.
pub(crate) const MANY_SUBPARTITIONS: usize = 256;
const SLACK_FACTOR: usize = 3;

const FLOATING: usize = 0;
const EXCLUSIVE: usize = 1;
const SPARE: usize = 2;
const OVERDRAFTS: usize = 3;
const EVENTS: usize = 4;
const LAST_EVENT: usize = 5;

/// How much of the reserve for events one event may use, in slots and in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventRoom {
    /// No reserved slot, and half of the bytes.
    Ordinary,
    /// Every reserved slot but two, and all of the bytes.
    Reserved,
    /// Every slot but the last. At most one such event may follow each slot of data, so it always has a slot.
    AfterData,
    /// Every slot. If it ends all subpartitions, its body goes into 4 KiB that are set aside for it.
    Last,
}

/// Each arena's unit size and number of units, in the order of their constants.
fn arenas(config: &PoolConfig) -> [(usize, usize); 6] {
    [
        config.floating_units(),
        (EXCLUSIVE_BYTES, config.subpartitions + 1),
        (config.max_claim_bytes.next_multiple_of(64), 1),
        (config.overdraft_bytes.next_multiple_of(64), if config.overdraft_bytes > 0 { 2 } else { 0 }),
        (EVENT_UNIT_BYTES, EVENT_UNITS),
        (LAST_EVENT_BYTES, 1),
    ]
}

pub(crate) fn size_bytes(config: &PoolConfig) -> usize {
    arenas(config).iter().map(|(unit_bytes, units)| unit_bytes * units).sum()
}

/// A counted reference to one or more adjacent units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block(NonZeroU32);

impl Block {
    fn new(arena: usize, unit: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add((arena << 28 | unit) as u32))
    }

    fn arena(self) -> usize {
        (self.0.get() as usize - 1) >> 28
    }

    fn unit(self) -> usize {
        (self.0.get() as usize - 1) & ((1 << 28) - 1)
    }

    pub(crate) fn is_floating(self) -> bool {
        self.arena() == FLOATING
    }

    pub(crate) fn is_exclusive(self) -> bool {
        self.arena() == EXCLUSIVE
    }

    pub(crate) fn is_spare(self) -> bool {
        self.arena() == SPARE
    }

    pub(crate) fn is_overdraft(self) -> bool {
        self.arena() == OVERDRAFTS
    }
}

/// Backs a range of the region with memory.
pub(crate) type Commit = Box<dyn Fn(Range<usize>) -> Result<(), Errno> + Send + Sync>;

pub(crate) struct Pool {
    config: PoolConfig,
    arenas: [Arena; 6],
    shares: Shares,
    budget: Arc<dyn PoolBudget>,
    /// The floating units that the budget is charged for. They are the first ones of the arena.
    grown_units: usize,
    /// The floating units that the budget allowed when it was last asked. At least `grown_units`.
    limit_units: usize,
    /// The size of a floating buffer under that limit.
    buffer_bytes: usize,
    /// Where the next search for a floating buffer starts, so that the oldest is reused first.
    next_unit: usize,
    /// A bit for each page of the region.
    committed: Bitmap,
    commit: Commit,
    /// Why pages could not be committed, until the writer takes it.
    pub(crate) commit_error: Option<Errno>,
}

impl Pool {
    pub(crate) fn new(config: &PoolConfig, budget: Arc<dyn PoolBudget>, commit: Commit) -> Self {
        assert!(config.buffer_bytes.is_multiple_of(64) && config.max_claim_bytes > 0);
        let mut end = 0;
        let arenas = arenas(config).map(|(unit_bytes, units)| {
            end += unit_bytes * units;
            Arena::new(end - unit_bytes * units, unit_bytes, units)
        });
        let mut pool = Self {
            config: *config,
            arenas,
            shares: Shares::new(config.subpartitions),
            budget,
            grown_units: 0,
            limit_units: 0,
            buffer_bytes: config.buffer_bytes_within(0),
            next_unit: 0,
            committed: Bitmap::new(end.div_ceil(PAGE_BYTES)),
            commit,
            commit_error: None,
        };
        pool.follow_budget();
        pool
    }

    /// Asks the budget how large the floating part may be now.
    pub(crate) fn follow_budget(&mut self) {
        let floating = &self.arenas[FLOATING];
        let allowed_units = self.budget.limit_bytes(self.shares.consumed_bytes) / floating.unit_bytes;
        let limit_units = allowed_units.clamp(self.grown_units, floating.uses.len());
        if std::mem::replace(&mut self.limit_units, limit_units) != limit_units {
            self.buffer_bytes = self.config.buffer_bytes_within(self.limit_bytes());
        }
    }

    fn limit_bytes(&self) -> usize {
        self.limit_units * self.arenas[FLOATING].unit_bytes
    }

    /// The sealed bytes at which a subpartition has no more room, under the present limit.
    pub(crate) fn backlog_bytes(&self) -> usize {
        if self.limit_units == self.arenas[FLOATING].uses.len() {
            return self.config.backlog_bytes;
        }
        let all_but_one_buffer = self.limit_bytes().saturating_sub(2 * self.buffer_bytes);
        self.config.backlog_bytes.min(all_but_one_buffer.max(4 * self.buffer_bytes))
    }

    /// A higher backlog limit for an `owner` whose reader consumes more than its siblings' do. An even
    /// share among thousands of subpartitions is too little to keep one channel busy.
    pub(crate) fn earned_backlog_bytes(&self, owner: usize) -> usize {
        let earned_bytes = self.shares.earned_bytes(owner, self.free_bytes());
        (earned_bytes / 2).min(self.limit_bytes() / 4).min(LARGEST_EARNED_BACKLOG_BYTES)
    }

    fn free_bytes(&self) -> usize {
        let floating = &self.arenas[FLOATING];
        (self.limit_units - floating.taken_units) * floating.unit_bytes
    }

    pub(crate) fn allows_pins(&self) -> bool {
        self.budget.allows_pins()
    }

    /// The size of the floating buffer that `owner`'s share allows for a claim of `len` bytes, if so
    /// much is free. See [`Shares::grant`].
    pub(crate) fn grant(&self, owner: usize, len: usize, no_other_way: bool) -> Option<usize> {
        let free_bytes = self.free_bytes();
        let supply = Supply { limit_bytes: self.limit_bytes(), free_bytes, buffer_bytes: self.buffer_bytes };
        self.shares.grant(owner, len, supply, no_other_way).filter(|_| len.max(1) <= free_bytes)
    }

    /// Whether `units` should be new ones, even if others are free.
    fn wants_slack(&self, units: usize) -> bool {
        self.config.subpartitions > MANY_SUBPARTITIONS
            && self.grown_units + units
                <= self.limit_units.min(SLACK_FACTOR * self.arenas[FLOATING].taken_units)
    }

    /// Takes `len` floating bytes without growing the pool.
    pub(crate) fn reuse_floating(&mut self, owner: usize, len: usize) -> Option<Block> {
        let floating = &self.arenas[FLOATING];
        let units = floating.units_for(len);
        if floating.taken_units + units > self.grown_units || self.wants_slack(units) {
            return None;
        }
        let from = |start| floating.find(start..self.grown_units, units, units);
        self.take(FLOATING, from(self.next_unit).or_else(|| from(0))?, owner)
    }

    /// Takes `wanted_len` floating bytes, or else as few as `len`, growing the pool if need be.
    pub(crate) fn take_floating(&mut self, owner: usize, len: usize, wanted_len: usize) -> Option<Block> {
        let floating = &self.arenas[FLOATING];
        let (least, most) = (floating.units_for(len), floating.units_for(len.max(wanted_len)));
        let first = if self.wants_slack(most) { self.grown_units } else { 0 };
        let find = |least| floating.find(first..self.limit_units, least, most);
        let mut units = find(most).or_else(|| find(least))?;
        if units.end > self.grown_units {
            if self.budget.grow(units.end * floating.unit_bytes) {
                self.grown_units = units.end;
            } else {
                units = floating.find(0..self.grown_units, least, most)?;
            }
        }
        self.take(FLOATING, units, owner)
    }

    pub(crate) fn is_exclusive_free(&self, owner: usize) -> bool {
        self.arenas[EXCLUSIVE].uses[owner].references == 0
    }

    pub(crate) fn take_exclusive(&mut self, owner: usize) -> Option<Block> {
        self.is_exclusive_free(owner).then(|| self.take(EXCLUSIVE, owner..owner + 1, owner))?
    }

    /// Takes the spare. Only its first `len` bytes are committed, and may be touched.
    pub(crate) fn take_spare(&mut self, owner: usize, len: usize) -> Option<Block> {
        let start = self.arenas[SPARE].bytes(self.arenas[SPARE].find(0..1, 1, 1)?).start;
        self.commit(start..start + len)?;
        self.arenas[SPARE].take(0..1, owner);
        Some(Block::new(SPARE, 0))
    }

    /// Whether [`Pool::take_overdraft`] will succeed.
    pub(crate) fn has_overdraft(&mut self) -> bool {
        let overdrafts = &self.arenas[OVERDRAFTS];
        overdrafts
            .find(0..2, 1, 1)
            .map(|units| overdrafts.bytes(units))
            .and_then(|bytes| self.commit(bytes))
            .is_some()
    }

    pub(crate) fn take_overdraft(&mut self, owner: usize) -> Option<Block> {
        self.take(OVERDRAFTS, self.arenas[OVERDRAFTS].find(0..2, 1, 1)?, owner)
    }

    pub(crate) fn take_event(&mut self, len: usize, room: EventRoom) -> Option<Block> {
        let arena = if room == EventRoom::Last { LAST_EVENT } else { EVENTS };
        let count = self.arenas[arena].units_for(len);
        let find = |among| self.arenas[arena].find(among, count, count);
        let units = match room {
            EventRoom::Ordinary => find(FIRST_ORDINARY_UNIT..EVENT_UNITS),
            EventRoom::Reserved | EventRoom::AfterData if count > 1 => {
                find(FIRST_LARGE_UNIT..EVENT_UNITS).or_else(|| find(0..EVENT_UNITS))
            }
            _ => find(0..EVENT_UNITS),
        };
        self.take(arena, units?, 0)
    }

    fn take(&mut self, arena: usize, units: Range<usize>, owner: usize) -> Option<Block> {
        let bytes = self.arenas[arena].bytes(units.clone());
        self.commit(bytes.clone())?;
        if arena == FLOATING {
            *self.shares.held_bytes(owner) += bytes.len();
            self.next_unit = units.end;
        }
        self.arenas[arena].take(units.clone(), owner);
        Some(Block::new(arena, units.start))
    }

    fn commit(&mut self, bytes: Range<usize>) -> Option<()> {
        let end = bytes.end.div_ceil(PAGE_BYTES);
        let start = self.committed.first(bytes.start / PAGE_BYTES..end, false);
        if start < end {
            let committed = (self.commit)(start * PAGE_BYTES..end * PAGE_BYTES);
            committed.map_err(|errno| self.commit_error = Some(errno)).ok()?;
            self.committed.fill(start..end, true);
        }
        Some(())
    }

    /// Counts a floating block against another owner's share.
    pub(crate) fn transfer(&mut self, block: Block, owner: usize) {
        let len = self.range(block).len();
        let before = std::mem::replace(&mut self.arenas[FLOATING].uses[block.unit()].owner, owner as u32);
        *self.shares.held_bytes(before as usize) -= len;
        *self.shares.held_bytes(owner) += len;
    }

    pub(crate) fn range(&self, block: Block) -> Range<usize> {
        let arena = &self.arenas[block.arena()];
        arena.bytes(block.unit()..block.unit() + arena.uses[block.unit()].units as usize)
    }

    pub(crate) fn share(&mut self, block: Block) -> Block {
        self.arenas[block.arena()].uses[block.unit()].references += 1;
        block
    }

    pub(crate) fn release(&mut self, block: Block) {
        let arena = &mut self.arenas[block.arena()];
        let Some(used) = arena.release(block.unit()) else { return };
        let (owner, bytes) = (used.owner as usize, used.units as usize * arena.unit_bytes);
        if block.is_floating() {
            *self.shares.held_bytes(owner) -= bytes;
        }
        if block.arena() < EVENTS {
            // The spare can be far larger than its record, so it counts as one small buffer.
            let bytes = if block.is_spare() { EXCLUSIVE_BYTES } else { bytes };
            self.shares.consume(owner, bytes, self.limit_bytes());
        }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.arenas.iter().map(|arena| arena.taken_units * arena.unit_bytes).sum()
    }

    /// Tells the budget that nothing more will be taken.
    pub(crate) fn finish(&self) {
        let first = self.arenas[EXCLUSIVE].bytes(0..0).start.div_ceil(PAGE_BYTES);
        let (mut pages, mut untouched) = (first..size_bytes(&self.config) / PAGE_BYTES, 0);
        while let Some(run) = self.committed.clear_run(pages.clone(), 1, pages.len()) {
            (untouched, pages.start) = (untouched + run.len(), run.end);
        }
        self.budget.finish(untouched * PAGE_BYTES);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::buffer::budget::Unlimited;

    fn pool(buffers: usize, commit: Commit) -> Pool {
        Pool::new(&PoolConfig { buffers, ..PoolConfig::SMALL }, Arc::new(Unlimited), commit)
    }

    #[test]
    fn a_shared_block_is_free_after_its_last_release() {
        let mut pool = pool(1, Box::new(|_| Ok(())));
        let block = pool.take_floating(0, 1, 1).unwrap();
        pool.share(block);
        pool.release(block);
        assert_eq!(pool.take_floating(0, 1, 1), None);
        pool.release(block);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn only_a_pool_of_many_subpartitions_grows_beyond_what_is_taken_and_only_threefold() {
        for (subpartitions, expected_units) in [(MANY_SUBPARTITIONS, 11), (MANY_SUBPARTITIONS + 1, 30)] {
            let config = PoolConfig { subpartitions, buffers: 100, ..PoolConfig::SMALL };
            let mut pool = Pool::new(&config, Arc::new(Unlimited), Box::new(|_| Ok(())));
            for taken in 0..200 {
                let block = pool.reuse_floating(0, 1).or_else(|| pool.take_floating(0, 1, 1)).unwrap();
                if taken >= 10 {
                    pool.release(block);
                }
            }
            assert_eq!(pool.grown_units, expected_units);
        }
    }

    #[test]
    fn each_subpartition_has_its_own_minimum() {
        let mut pool = pool(0, Box::new(|_| Ok(())));
        assert!(pool.take_exclusive(0).is_some());
        assert!(pool.take_exclusive(0).is_none());
        assert!(pool.take_exclusive(1).is_some());
        assert!(pool.take_spare(1, 8192).is_some());
    }

    #[test]
    fn no_block_is_handed_out_whose_pages_could_not_be_committed() {
        let mut pool = pool(9, Box::new(|bytes| if bytes.end <= 8192 { Ok(()) } else { Err(Errno::ENOSPC) }));
        let block = pool.take_floating(0, 8192, 0).unwrap();
        let refused = [
            pool.take_floating(0, 1, 1),
            pool.take_exclusive(0),
            pool.take_spare(0, 1),
            pool.take_event(1, EventRoom::Last),
        ];
        assert_eq!((refused, pool.commit_error), ([None; 4], Some(Errno::ENOSPC)));
        pool.release(block);
        assert!(pool.reuse_floating(1, 8192).is_some());
    }
}
