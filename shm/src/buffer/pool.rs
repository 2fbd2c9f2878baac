//! The layout of a writer's payload region. The pool hands out offsets, and touches no payload itself.
//!
//! ```text
//! | floating | an exclusive buffer per subpartition, and one for broadcasts | spare | overdrafts | events |
//! ```
//!
//! | Arena | Purpose |
//! | --- | --- |
//! | Floating | Shared by all subpartitions, within their shares (`shares.rs`). Any run of its units can be a buffer. |
//! | Exclusive | Each subpartition's guaranteed minimum. |
//! | Spare | One block of the largest guaranteed claim, for when no floating run is that long. |
//! | Overdrafts | Two blocks, each of which holds a whole overdraft. |
//! | Events | The bodies of events. A page after them is for the reason of a failure. |
//!
//! A reader can *pin* a buffer, to keep records past their release. Only floating buffers can be pinned,
//! so every subpartition can go on whatever readers pin. A block's *owner* is the subpartition that it
//! was taken for, and broadcasts count as one more owner. A block that all subpartitions depend on is
//! *stranded* once a closed one holds it: the writer no longer waits for that reader, so the pool grows instead.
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
use super::config::{BUSY_BUFFERS, LARGEST_BUFFER_BYTES, UNIT_BYTES};
use super::loan::PoolNeed;
use super::region::PAGE_BYTES;
use super::shares::Shares;
use crate::{Loan, PoolConfig, PoolLoan};

/// The size of a subpartition's exclusive buffer: an odd number of cache lines, so that
/// neighbouring ones fall into different cache sets.
pub const EXCLUSIVE_BYTES: usize = 4096 + 64;
const EVENT_UNIT_BYTES: usize = 512;
const EVENT_UNITS: usize = 128;

const FLOATING: usize = 0;
const EXCLUSIVE: usize = 1;
const SPARE: usize = 2;
const OVERDRAFTS: usize = 3;
const EVENTS: usize = 4;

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
fn arenas(config: &PoolConfig) -> [(usize, usize); 5] {
    [
        config.floating_units(),
        (EXCLUSIVE_BYTES, config.subpartitions + 1),
        (config.max_claim_bytes.next_multiple_of(64), 1),
        (config.overdraft_bytes.next_multiple_of(64), if config.overdraft_bytes > 0 { 2 } else { 0 }),
        (EVENT_UNIT_BYTES, EVENT_UNITS + PAGE_BYTES / EVENT_UNIT_BYTES),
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
    arenas: [Arena; 5],
    /// For each subpartition, then for broadcasts, then for stranded blocks.
    shares: Shares,
    loan: Arc<PoolLoan>,
    need: PoolNeed,
    /// The floating units that have been used. They are the first ones of the arena.
    grown_units: usize,
    /// The floating units that the budget allowed when it was last asked. At least `grown_units`.
    limit_units: usize,
    /// The size of a floating buffer under that limit.
    buffer_bytes: usize,
    /// Whether the budget allowed pins then.
    allows_pins: bool,
    /// It allows none, whatever the budget says.
    pub(crate) forbids_pins: bool,
    /// A buffer that changes its owner must be cleared.
    pub(crate) clears_others: bool,
    /// Where the next search for a floating buffer starts.
    next_unit: usize,
    /// The stranded blocks that are not floating.
    stranded_reserves: usize,
    /// A bit for each page of the region.
    committed: Bitmap,
    commit: Commit,
    /// Why pages could not be committed, since [`Pool::expect`].
    pub(crate) commit_error: Option<Errno>,
}

impl Pool {
    pub(crate) fn new(config: &PoolConfig, loan: Arc<PoolLoan>, commit: Commit) -> Self {
        assert!(config.buffer_bytes.is_multiple_of(64) && config.max_claim_bytes > 0);
        let mut end = 0;
        let arenas = arenas(config).map(|(unit_bytes, units)| {
            end += unit_bytes * units;
            Arena::new(end - unit_bytes * units, unit_bytes, units)
        });
        let mut pool = Self {
            config: *config,
            arenas,
            shares: Shares::new(config.subpartitions + 2),
            loan,
            need: PoolNeed::default(),
            grown_units: 0,
            limit_units: 0,
            buffer_bytes: 0,
            allows_pins: true,
            // A slot has room for the pin of one reader.
            forbids_pins: config.subscribers > 0,
            clears_others: false,
            next_unit: 0,
            stranded_reserves: 0,
            committed: Bitmap::new(end.div_ceil(PAGE_BYTES)),
            commit,
            commit_error: None,
        };
        pool.follow_budget();
        pool
    }

    /// Asks the budget how large the floating part may be now.
    fn follow_budget(&mut self) {
        self.need.stranded_bytes = self.shares.held_bytes(self.stranded());
        let (floating, limit_bytes) = (&self.arenas[FLOATING], self.loan.limit_bytes(self.need));
        self.limit_units = (limit_bytes / floating.unit_bytes).clamp(self.grown_units, floating.units);
        self.buffer_bytes = self.loan.buffer_bytes(&self.config, limit_bytes);
        self.allows_pins = self.loan.allows_pins();
    }

    /// Gets ready for a claim of `len` bytes. A pool that has all that it wants leaves the budget alone.
    pub(crate) fn expect(&mut self, len: usize) {
        self.commit_error = None;
        if self.grows_for(len) {
            // For each subpartition: one record that is written, one that is read, and one that is kept.
            self.need.large_bytes = self.need.large_bytes.max(3 * len * self.config.subpartitions);
        }
        let more_bytes = self.need.large_bytes + self.shares.held_bytes(self.stranded());
        if self.limit_bytes() < self.loan.terms.wanted_bytes + more_bytes || !self.allows_pins {
            self.follow_budget();
        }
    }

    fn grows_for(&self, len: usize) -> bool {
        len > LARGEST_BUFFER_BYTES && len <= self.loan.terms.large_record_bytes
    }

    /// Whether a block of `len` bytes should go to the same subpartition again. Among many, a look at a sibling
    /// costs cache misses. Among few it only saves clearing, which is not worth a large block for each.
    pub(crate) fn keeps_owner(&self, len: usize) -> bool {
        self.config.has_many_subpartitions() || (self.clears_others && len <= LARGEST_BUFFER_BYTES)
    }

    /// No floating block is larger.
    pub(crate) fn largest_block_bytes(&self) -> usize {
        self.loan.terms.wanted_bytes.max(self.loan.terms.large_record_bytes)
    }

    /// The owner of stranded blocks.
    fn stranded(&self) -> usize {
        self.config.subpartitions + 1
    }

    fn limit_bytes(&self) -> usize {
        self.limit_units * self.arenas[FLOATING].unit_bytes
    }

    fn free_bytes(&self) -> usize {
        let floating = &self.arenas[FLOATING];
        (self.limit_units - floating.taken_units) * floating.unit_bytes
    }

    /// The size of `owner`'s buffers. Sealing a broadcast takes a step for each subpartition, so its
    /// buffers are as large as those of a pool with one.
    pub(crate) fn buffer_bytes(&self, owner: usize) -> usize {
        if owner < self.config.subpartitions || self.buffer_bytes < UNIT_BYTES {
            return self.buffer_bytes;
        }
        self.buffer_bytes.max(PoolConfig::buffer_bytes_for(self.limit_bytes(), 1))
    }

    /// Whether a subpartition with `backlog_bytes` may take `owner`'s claim of `len` bytes. An even share
    /// among thousands is too little for a broadcast, or for a reader that consumes more than its siblings.
    pub(crate) fn admits(&self, backlog_bytes: usize, owner: usize, len: usize) -> bool {
        let shown_bytes =
            || self.shares.shown_bytes(owner, self.free_bytes()).min(self.limit_bytes() / 2) / 2;
        backlog_bytes < self.config.backlog_bytes
            || (backlog_bytes <= len && self.grows_for(len))
            || (backlog_bytes < BUSY_BUFFERS * LARGEST_BUFFER_BYTES
                && (backlog_bytes < shown_bytes()
                    || (self.buffer_bytes(owner) > self.buffer_bytes
                        && backlog_bytes < BUSY_BUFFERS * self.buffer_bytes(owner))))
    }

    pub(crate) fn is_keepable(&self, block: Block) -> bool {
        block.is_floating() && self.allows_pins && !self.forbids_pins
    }

    /// The size of the floating buffer that `owner`'s share allows for a claim of `len` bytes, if so much is
    /// free. `no_other_way` says that the claim is too large for the exclusive buffer, and that the owner
    /// has no backlog to wait for.
    pub(crate) fn grant(&self, owner: usize, len: usize, no_other_way: bool) -> Option<usize> {
        let (free_bytes, buffer_bytes) = (self.free_bytes(), self.buffer_bytes(owner));
        if self.config.subpartitions == 1 || len.max(1) > free_bytes {
            return (len.max(1) <= free_bytes).then_some(buffer_bytes);
        }
        let limit_bytes = self.limit_bytes() - self.shares.held_bytes(self.stranded());
        let needed_bytes = self.shares.held_bytes(owner) + len.max(1);
        if needed_bytes <= self.shares.allowance(owner, 0, free_bytes, limit_bytes) {
            return Some(buffer_bytes);
        }
        let shown_bytes = self.shares.shown_bytes(owner, free_bytes);
        if needed_bytes <= self.shares.allowance(owner, shown_bytes, free_bytes, limit_bytes) {
            return Some(buffer_bytes.min(shown_bytes / BUSY_BUFFERS));
        }
        (no_other_way && free_bytes > limit_bytes / 8).then_some(len)
    }

    /// Takes `len` floating bytes without growing the pool.
    pub(crate) fn reuse_floating(&mut self, owner: usize, len: usize) -> Option<Block> {
        let floating = &self.arenas[FLOATING];
        let units = floating.units_for(len);
        if floating.taken_units + units > self.grown_units {
            return None;
        }
        let from = |start| floating.find(start..self.grown_units, units, units);
        self.take(FLOATING, from(self.next_unit).or_else(|| from(0))?, owner)
    }

    /// Takes `wanted_len` floating bytes, or else as few as `len`, growing the pool if need be.
    pub(crate) fn take_floating(&mut self, owner: usize, len: usize, wanted_len: usize) -> Option<Block> {
        if self.grown_units < self.limit_units {
            self.follow_budget();
        }
        self.take_within(self.limit_units, owner, len, wanted_len)
    }

    /// Takes `len` floating bytes past the pool's limit, if a block that guarantees progress is stranded.
    pub(crate) fn take_replacement(&mut self, owner: usize, len: usize) -> Option<Block> {
        (self.stranded_reserves > 0)
            .then(|| self.take_within(self.arenas[FLOATING].units, owner, len, len))?
    }

    fn take_within(&mut self, end: usize, owner: usize, len: usize, wanted_len: usize) -> Option<Block> {
        let floating = &self.arenas[FLOATING];
        let (least, most) = (floating.units_for(len), floating.units_for(len.max(wanted_len)));
        let mut units = floating.find(0..end, most, most).or_else(|| floating.find(0..end, least, most))?;
        if units.end > self.grown_units {
            if self.loan.cover(units.end * floating.unit_bytes) {
                (self.grown_units, self.limit_units) = (units.end, self.limit_units.max(units.end));
            } else {
                units = floating.find(0..self.grown_units, least, most)?;
            }
        }
        self.take(FLOATING, units, owner)
    }

    pub(crate) fn holds_floating(&self, owner: usize) -> bool {
        self.shares.held_bytes(owner) > 0
    }

    pub(crate) fn is_exclusive_free(&self, owner: usize) -> bool {
        self.arenas[EXCLUSIVE].find(owner..owner + 1, 1, 1).is_some()
    }

    /// Takes `owner`'s exclusive buffer, if `len` bytes fit.
    pub(crate) fn take_exclusive(&mut self, owner: usize, len: usize) -> Option<Block> {
        (len <= EXCLUSIVE_BYTES && self.is_exclusive_free(owner))
            .then(|| self.take(EXCLUSIVE, owner..owner + 1, owner))?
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
        let free = self.arenas[OVERDRAFTS].find(0..2, 1, 1);
        free.and_then(|units| self.commit(self.arenas[OVERDRAFTS].bytes(units))).is_some()
    }

    pub(crate) fn take_overdraft(&mut self, owner: usize) -> Option<Block> {
        self.take(OVERDRAFTS, self.arenas[OVERDRAFTS].find(0..2, 1, 1)?, owner)
    }

    /// The first half of the events' units is for barriers and cancel markers, so that other events cannot
    /// fragment it. Barriers of one unit fill it from the start, and larger ones leave them an eighth.
    pub(crate) fn take_event(&mut self, len: usize, room: EventRoom) -> Option<Block> {
        let events = &self.arenas[EVENTS];
        let count = events.units_for(len);
        let from = |start| events.find(start..EVENT_UNITS, count, count);
        let units = match room {
            EventRoom::Last => events.find(EVENT_UNITS..events.units, count, count),
            EventRoom::Ordinary => from(EVENT_UNITS / 2),
            EventRoom::Reserved | EventRoom::AfterData if count > 1 => {
                from(EVENT_UNITS / 8).or_else(|| from(0))
            }
            _ => from(0),
        };
        self.take(EVENTS, units?, 0)
    }

    fn take(&mut self, arena: usize, units: Range<usize>, owner: usize) -> Option<Block> {
        let bytes = self.arenas[arena].bytes(units.clone());
        self.commit(bytes.clone())?;
        if arena == FLOATING {
            self.shares.add(owner, bytes.len());
            // Unless one is kept, the oldest buffer is reused first, but not those for which the pool grew past its size.
            self.next_unit = if bytes.end < self.loan.terms.wanted_bytes { units.end } else { 0 };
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

    /// Counts a block against another owner's share.
    pub(crate) fn transfer(&mut self, block: Block, owner: usize) {
        let before =
            std::mem::replace(&mut self.arenas[block.arena()].uses[block.unit()].owner, owner as u32);
        if block.is_floating() {
            self.shares.remove(before as usize, self.range(block).len());
            self.shares.add(owner, self.range(block).len());
        }
    }

    /// A closed subpartition holds `block`. That strands it, unless it is part of that one's own share.
    pub(crate) fn strand(&mut self, block: Block) {
        let owner = self.arenas[block.arena()].uses[block.unit()].owner as usize;
        if owner == self.config.subpartitions || (block.arena() > EXCLUSIVE && owner != self.stranded()) {
            self.stranded_reserves += usize::from(!block.is_floating());
            self.transfer(block, self.stranded());
        }
    }

    /// A lapped subscriber holds `block`. Its `charge` pays for a replacement.
    pub(crate) fn strand_for(&mut self, block: Block, charge: &Loan) {
        if self.arenas[block.arena()].uses[block.unit()].owner as usize != self.stranded() {
            self.stranded_reserves += usize::from(!block.is_floating());
            self.transfer(block, self.stranded());
            self.loan.take_over(charge, self.shares.held_bytes(self.stranded()) + self.range(block).len());
        }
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
        if !block.is_floating() {
            self.stranded_reserves -= usize::from(owner == self.stranded());
        } else {
            self.shares.remove(owner, bytes);
            if self.keeps_owner(bytes) {
                // A subpartition takes back its blocks just before it needs one, so it gets its own again.
                self.next_unit = block.unit();
            }
        }
        if block.arena() < EVENTS {
            // The spare can be far larger than its record, so it counts as one small buffer.
            let bytes = if block.is_spare() { EXCLUSIVE_BYTES } else { bytes };
            self.shares.consume(owner, bytes, self.limit_bytes());
            self.need.consumed_bytes = self.need.consumed_bytes.saturating_add(bytes);
        }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.arenas.iter().map(|arena| arena.taken_units * arena.unit_bytes).sum()
    }

    /// Gives the budget back the pages that were never committed, as nothing more will be taken.
    pub(crate) fn finish(&self) {
        if self.config.huge_pages {
            return self.loan.finish(self.loan.terms.paid_bytes, 0);
        }
        let floating_end = self.arenas[EXCLUSIVE].bytes(0..0).start;
        let mut pages = floating_end.div_ceil(PAGE_BYTES)..size_bytes(&self.config) / PAGE_BYTES;
        let mut untouched = 0;
        while let Some(run) = self.committed.clear_run(pages.clone(), 1, pages.len()) {
            (untouched, pages.start) = (untouched + run.len(), run.end);
        }
        let grown_bytes = self.arenas[FLOATING].bytes(0..self.grown_units).len();
        self.loan.finish(grown_bytes, untouched * PAGE_BYTES);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn pool(buffers: usize, commit: Commit) -> Pool {
        let config = PoolConfig { buffers, ..PoolConfig::SMALL };
        Pool::new(&config, Arc::new(PoolLoan::for_all_of(&config)), commit)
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
    fn a_pool_that_clears_hands_out_the_block_that_was_released_last() {
        let mut pool = pool(4, Box::new(|_| Ok(())));
        pool.clears_others = true;
        let blocks = [0, 0, 1, 1].map(|owner| pool.take_floating(owner, 1, 1).unwrap());
        [0, 2].into_iter().for_each(|index| pool.release(blocks[index]));
        assert_eq!(pool.reuse_floating(1, 1), Some(blocks[2]));
    }

    #[test]
    fn no_block_is_handed_out_whose_pages_could_not_be_committed() {
        let mut pool = pool(9, Box::new(|bytes| if bytes.end <= 8192 { Ok(()) } else { Err(Errno::ENOSPC) }));
        let block = pool.take_floating(0, 8192, 0).unwrap();
        let refused = [
            pool.take_floating(0, 1, 1),
            pool.take_exclusive(0, 1),
            pool.take_spare(0, 1),
            pool.take_event(1, EventRoom::Last),
        ];
        assert_eq!((refused, pool.commit_error), ([None; 4], Some(Errno::ENOSPC)));
        pool.release(block);
        assert!(pool.reuse_floating(1, 8192).is_some());
    }
}
