//! Makes room in a shared partition. Its subpartitions keep what they have carried until a write finds no
//! room, and then drop their oldest slots.
//!
//! A slot stays while a subscriber that holds the writer back has not released it. Any other subscriber is
//! *lapped*: it reads no further. It may still be looking at the slots that it had entered, so their blocks
//! are stranded until it lets go, and the pool grows in their place.
//!
//! A subpartition that has a reader of its own too waits for that one, and does not keep what all have released.

use std::sync::{Arc, PoisonError};

use super::allocator::Allocator;
use super::backlog::Backlog;
use super::slices::Slices;
use super::subscribers::{LogState, Roster, Subscriber};
use super::{SharedWriter, Stall};
use crate::buffer::pool::{Block, Pool};

/// One trim drops this fraction of a subpartition's slots, so that the lock is not taken for each buffer.
const TRIM_STEPS: usize = 8;

/// A block that a lapped subscriber may be reading.
struct Stranded {
    subscriber: Arc<Subscriber>,
    slot: u64,
    block: Block,
}

pub(super) struct Trimmer {
    shared: Arc<SharedWriter>,
    rosters: Box<[Roster]>,
    stranded: Vec<Stranded>,
}

impl Trimmer {
    pub(super) fn new(shared: Arc<SharedWriter>) -> Self {
        Self { rosters: vec![Roster::default(); shared.logs.len()].into(), stranded: Vec::new(), shared }
    }

    /// Frees something that may end `stall`. False if the writer must wait for a subscriber.
    #[inline(never)]
    pub(super) fn make_room(&mut self, slices: &mut Slices, allocator: &mut Allocator, stall: Stall) -> bool {
        let all = 0..self.rosters.len();
        // Whose slots may go if nobody needs them, and whose subscribers may be lapped.
        let (unneeded, lappable) = match stall {
            Stall::Full(subpartition) if allocator.backlogs[subpartition].slots() > 0 => {
                let own = subpartition..subpartition + 1;
                (if allocator.lacks_only_a_block(subpartition) { all } else { 0..0 }, own)
            }
            Stall::Full(_) | Stall::Crowded(_) => (0..0, all),
            Stall::NoRun => (all, 0..0),
            Stall::Closed(_) | Stall::NoMemory(_) => return false,
        };
        if self.shared.keeps_all() {
            return false;
        }
        // Only shared subpartitions keep much that nobody needs.
        let unneeded = unneeded.take(if self.shared.is_shared() { usize::MAX } else { 0 });
        let gentle = lappable.clone().chain(unneeded).map(|subpartition| (subpartition, false));
        let mut steps = gentle.chain(lappable.map(|subpartition| (subpartition, true)));
        self.take_back(allocator)
            | steps.any(|(subpartition, may_lap)| self.trim(slices, allocator, subpartition, may_lap))
    }

    /// Returns the blocks that lapped subscribers have let go of. False if there is none.
    fn take_back(&mut self, allocator: &mut Allocator) -> bool {
        let is_free = |it: &mut Stranded| it.subscriber.is_gone() || it.subscriber.ring.released() > it.slot;
        self.stranded.extract_if(.., is_free).map(|it| allocator.pool.release(it.block)).count() > 0
    }

    /// Drops the oldest slots of `subpartition`. False if a subscriber needs the very oldest.
    fn trim(
        &mut self,
        slices: &mut Slices,
        allocator: &mut Allocator,
        subpartition: usize,
        may_lap: bool,
    ) -> bool {
        let (log, backlog) = (&self.shared.logs[subpartition], &mut allocator.backlogs[subpartition]);
        let oldest = backlog.oldest_slot();
        let mut most = oldest + backlog.slots().div_ceil(TRIM_STEPS) as u64;
        if !self.shared.is_shared() {
            most = most.min(backlog.check_reader(&self.shared.rings[subpartition]));
        }
        let first_needed = |subscribers: &[Arc<Subscriber>]| {
            let in_the_way = subscribers.iter().filter(|it| (!may_lap || it.holds_back()) && !it.is_gone());
            in_the_way.map(|it| it.ring.released()).fold(most, u64::min)
        };
        if first_needed(self.rosters[subpartition].current(log)) <= oldest {
            return false;
        }
        if may_lap {
            // A subscriber may have entered the open slice too, and only a sealed one is in the backlog.
            slices.close(allocator, subpartition);
        }
        let mut state = log.lock();
        let end = first_needed(&state.subscribers);
        let is_behind = |it: &&Arc<Subscriber>| it.ring.released() < end && end > oldest;
        let lapped = Vec::from_iter(state.subscribers.iter().filter(is_behind).cloned());
        if !lapped.is_empty() {
            let before = state.subscribers.clone();
            let stays = |it: &&Arc<Subscriber>| !lapped.iter().any(|lapped| Arc::ptr_eq(it, lapped));
            log.set_subscribers(&mut state, before.iter().filter(stays).cloned());
            lapped.iter().for_each(|it| lap(it, allocator, subpartition, &mut self.stranded));
        }
        let Allocator { backlogs, pool, .. } = allocator;
        drop_before(end, &self.shared, subpartition, &mut state, &mut backlogs[subpartition], pool);
        drop(state);
        lapped.iter().for_each(|subscriber| subscriber.signal.raise());
        end > oldest
    }
}

/// Drops the slots that `subpartition`'s own reader and all its subscribers have released.
#[inline(never)]
pub(super) fn drop_released(
    shared: &SharedWriter,
    subpartition: usize,
    backlog: &mut Backlog,
    pool: &mut Pool,
) {
    let (log, released) = (&shared.logs[subpartition], backlog.check_reader(&shared.rings[subpartition]));
    // The count is read after the release, so it shows a holder that came before it.
    if released > backlog.oldest_slot() && Arc::strong_count(&log.history_holders) == 1 {
        let mut state = log.lock();
        let end = state.subscribers.iter().map(|it| it.ring.released()).fold(released, u64::min);
        drop_before(end, shared, subpartition, &mut state, backlog, pool);
    }
}

fn drop_before(
    end: u64,
    shared: &SharedWriter,
    subpartition: usize,
    state: &mut LogState,
    backlog: &mut Backlog,
    pool: &mut Pool,
) {
    for slot in backlog.oldest_slot()..end {
        state.oldest.pass(shared.rings[subpartition].ring.load_slot(slot), &shared.memory);
        backlog.drop_oldest(pool);
    }
}

/// Stops `subscriber`, and keeps the blocks that it may be reading out of use.
fn lap(
    subscriber: &Arc<Subscriber>,
    allocator: &mut Allocator,
    subpartition: usize,
    all: &mut Vec<Stranded>,
) {
    let (entered, peeked) = subscriber.ring.lap();
    if subscriber.is_gone() {
        return;
    }
    let Allocator { backlogs, pool, .. } = allocator;
    let backlog = &backlogs[subpartition];
    let held = subscriber.ring.released().max(backlog.oldest_slot())..entered.min(backlog.next_slot());
    for slot in held.chain(peeked) {
        if let Some(block) = backlog.block_of(slot) {
            pool.strand_for(block, &subscriber.charge.lock().unwrap_or_else(PoisonError::into_inner));
            all.push(Stranded { subscriber: subscriber.clone(), slot, block: pool.share(block) });
        }
    }
}
