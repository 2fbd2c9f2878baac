//! The writer's state, and how it seals, flushes and ends what it has written.
//!
//! A *block* is memory taken from the pool, and a *slice* is the part of a block that one slot of a ring
//! names. The writer commits records to a subpartition's open slice, and *seals* the slice when nothing
//! more will be added. An event, or a switch between one subpartition and all, seals the slice but keeps
//! its block: the next slice starts in the unused rest of the block, its *tail*.
//!
//! Each of these files adds one job to [`Writer`], and uses only this file and those above it:
//!
//! | File | Job |
//! | --- | --- |
//! | `detach.rs` | Keeps the block of an abandoned claim out of use. |
//! | `claim.rs` | Claims and commits bytes of an open slice: the hot path. |
//! | `clearing.rs` | Clears a block that held another subpartition's bytes. |
//! | `blocks.rs` | Chooses the block for a new slice. |
//! | `opening.rs` | Opens a slice. |
//! | `events.rs` | Writes events. |
//! | `room.rs` | Says whether a subpartition has room, and holds its overdraft ready. |

mod blocks;
pub(crate) mod claim;
pub(crate) mod clearing;
mod cursors;
mod detach;
pub(crate) mod events;
mod flusher;
pub(crate) mod held_slots;
mod opening;
mod room;
pub(crate) mod shared;
pub(crate) mod timer;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use crate::buffer::budget::Unlimited;
use crate::buffer::pool::{Block, MANY_SUBPARTITIONS, Pool};
use crate::ring::{Cursor, DATA, Slot};
use crate::writer::cursors::Cursors;
use crate::writer::flusher::Flusher;
use crate::writer::held_slots::HeldSlots;
use crate::{FlushMode, PoolBudget, PoolConfig, RingState, SharedWriter};

/// When a reader limits its backlog to a window, slices are this fraction of that window.
const WINDOW_STEPS: usize = 4;
/// The smallest part of a spanning record, other than its last. Each part takes a slot.
const MIN_PART_BYTES: usize = 1024;
/// How far ahead of a claim the writer prefetches.
const PREFETCH_BYTES: usize = 512;
/// The same with many subpartitions. So much for each of them would leave the cache before it is written.
const SHORT_PREFETCH_BYTES: usize = 128;

/// Where a claim or an event goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// One subpartition.
    Subpartition(usize),
    /// Every subpartition that is still open, from one copy of the bytes.
    All,
}

/// Why the writer cannot go on now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// This subpartition's reader must release something first. The doorbell rings then.
    Full(usize),
    /// This subpartition's reader holds nothing, but other readers hold every block that is large enough.
    /// Wait for them, or send the bytes in parts. [`Writer::largest_holder`] says which holds the most.
    Crowded(usize),
    /// This subpartition has ended or is not [`RingState::Open`]. For [`Target::All`], none is open.
    Closed(usize),
    /// Waiting will not free that many adjacent bytes. Send the bytes in parts.
    NoRun,
    /// The host refused the pages, with this `errno`, and there is no backlog to wait for.
    NoMemory(i32),
}

type Tail = (Block, Range<usize>);

struct WriterSubpartition {
    held_slots: HeldSlots,
    /// The open slice's block and offset.
    open: Option<(Block, usize)>,
    /// Whether the open slice is a broadcast.
    is_broadcast: bool,
    /// It is in [`Writer::sweep`].
    in_sweep: bool,
    /// Its last event has been written.
    ended: bool,
    /// The bytes that [`Writer::room`] promised, less those sealed since. They may exceed the backlog limit.
    promised_bytes: usize,
}

/// The one writer of a pool and its subpartitions.
pub struct Writer {
    cursors: Cursors,
    prefetch_bytes: usize,
    flusher: Flusher,
    shared: Arc<SharedWriter>,
    config: PoolConfig,
    pool: Pool,
    states: Box<[WriterSubpartition]>,
    /// The unused end of each subpartition's current block, then that of the broadcasts.
    tails: Box<[Option<Tail>]>,
    /// The subpartitions whose readers hold blocks. A *sweep* visits them in turn for released ones.
    sweep: VecDeque<usize>,
    /// The subpartitions that the last claim or event went to. They all have the open broadcast slice.
    recipients: Vec<usize>,
    /// The recipients' slice is an oversized block or the spare. Those serve one claim, and leave no tail.
    single_use: bool,
    /// The single-use slice that [`Writer::prepare`] opened, until it is claimed or anything is sealed.
    prepared: Option<(Target, Range<usize>)>,
    /// A floating block that is kept for the next overdraft while readers hold both overdraft blocks.
    standby: Option<Block>,
    /// The block of the last claim that was detached, until it returns to the pool.
    detached: Option<(Block, detach::BlockHold)>,
    /// The owner that took an overdraft block last. No other owner's tail lies in such a block.
    overdrawn: Option<usize>,
    /// See [`Writer::clear_claims`].
    clearing: Option<clearing::Clearing>,
}

impl Writer {
    /// The largest claim. A larger record goes in parts.
    pub const MAX_CLAIM_BYTES: usize = Cursor::MAX_LEN;

    /// Creates the regions of `config`, for a pool that may use all of them.
    pub fn create(config: PoolConfig, mode: FlushMode) -> io::Result<Self> {
        Self::with_budget(config, mode, Arc::new(Unlimited))
    }

    /// Creates the regions of `config`, for a pool that grows into them as far as `budget` allows.
    pub fn with_budget(config: PoolConfig, mode: FlushMode, budget: Arc<dyn PoolBudget>) -> io::Result<Self> {
        assert!(
            config.buffer_bytes / 4 <= Cursor::MAX_COUNT && config.max_claim_bytes <= Self::MAX_CLAIM_BYTES
        );
        assert!(config.reserved_slots >= 2 && config.reserved_slots < config.slots);
        let shared = Arc::new(SharedWriter::create(&config, mode, budget.clone())?);
        let regions = shared.clone();
        let state = |_| WriterSubpartition {
            held_slots: HeldSlots::new(config.slots),
            open: None,
            is_broadcast: false,
            in_sweep: false,
            ended: false,
            promised_bytes: 0,
        };
        let has_many = config.subpartitions > MANY_SUBPARTITIONS;
        Ok(Self {
            cursors: shared.cursors.clone(),
            prefetch_bytes: if has_many { SHORT_PREFETCH_BYTES } else { PREFETCH_BYTES },
            flusher: Flusher::new(shared.clone()),
            shared,
            pool: Pool::new(&config, budget, Box::new(move |range| regions.commit_payload(range))),
            states: (0..config.subpartitions).map(state).collect(),
            tails: vec![None; config.subpartitions + 1].into(),
            sweep: VecDeque::with_capacity(config.subpartitions),
            recipients: Vec::with_capacity(config.subpartitions),
            single_use: false,
            prepared: None,
            standby: None,
            detached: None,
            overdrawn: None,
            clearing: None,
            config,
        })
    }

    /// Calls `waker` on this thread after each commit that readers can see at once. With
    /// [`FlushMode::EveryCommit`], that is all of them.
    pub fn wake_after_commits(&mut self, waker: Waker) {
        self.flusher.after_commit = Some(waker);
    }

    /// The part that other threads share.
    pub fn shared(&self) -> &Arc<SharedWriter> {
        &self.shared
    }

    /// The subpartitions that the last event went to, in order.
    pub fn recipients(&self) -> &[usize] {
        &self.recipients
    }

    /// Makes everything committed visible to its readers.
    #[inline]
    pub fn flush(&mut self) {
        self.flusher.flush();
    }

    #[inline]
    fn open_cursor(&self, subpartition: usize) -> Cursor {
        self.cursors.committed(subpartition).unwrap_or_default()
    }

    /// `subpartition`'s state, and whether its reader has released every sealed slot.
    pub fn progress(&mut self, subpartition: usize) -> (RingState, bool) {
        self.reclaim(subpartition);
        self.shared.used_bytes.store(self.pool.used_bytes() as u64, Relaxed);
        let held_slots = &self.states[subpartition].held_slots;
        (held_slots.state, held_slots.all_released(&self.shared.rings[subpartition]))
    }

    /// Seals every slice, and lets go of the blocks that were being filled.
    pub fn seal_all(&mut self) {
        (0..self.states.len()).for_each(|subpartition| self.seal(subpartition, 0, 0));
        (0..self.tails.len()).for_each(|owner| self.drop_tail(owner));
        self.drop_standby();
    }

    /// Closes `subpartition` to all further claims and events, and lets go of the block that it was filling.
    pub fn end(&mut self, subpartition: usize) {
        self.seal(subpartition, 0, 0);
        self.drop_tail(subpartition);
        self.states[subpartition].ended = true;
    }

    /// Whether [`Writer::end`] was called for `subpartition`.
    pub fn has_ended(&self, subpartition: usize) -> bool {
        self.states[subpartition].ended
    }

    /// Ends every subpartition, and gives the budget back what was never used.
    pub fn finish(&mut self) {
        self.seal_all();
        self.states.iter_mut().for_each(|state| state.ended = true);
        if !self.shared.finished.swap(true, Relaxed) {
            self.pool.finish();
        }
    }

    /// Adds `by`, the bytes and records of a commit, to the cursor of a single-use slice, and seals it.
    #[cold]
    fn seal_with(&mut self, target: Target, by: u64, remaining: u32) {
        match target {
            Target::Subpartition(subpartition) => self.seal(subpartition, by, remaining),
            Target::All => {
                (0..self.recipients.len()).for_each(|index| self.seal(self.recipients[index], by, remaining))
            }
        }
        self.flusher.after_commit.iter().for_each(Waker::wake_by_ref);
    }

    #[inline(always)]
    fn address(&self, offset: usize) -> *mut u8 {
        self.shared.memory.payload.as_ptr().wrapping_add(offset)
    }

    fn is_open(&self, subpartition: usize) -> bool {
        let state = &self.states[subpartition];
        state.held_slots.state == RingState::Open && !state.ended
    }

    /// The index of `target` among the tails and the pool's owners.
    fn owner(&self, target: Target) -> usize {
        self.cursors.index(target)
    }

    /// Whether `subpartition` has a free slot, and `leave_slots` more.
    fn has_slot(&self, subpartition: usize, leave_slots: usize) -> bool {
        self.states[subpartition].held_slots.len() + leave_slots < self.config.slots
    }

    /// Whether `subpartition`'s backlog is below both its reader's window and the pool's limit.
    fn is_under_limit(&self, subpartition: usize) -> bool {
        let backlog_bytes = self.states[subpartition].held_slots.backlog_bytes;
        self.shared.rings[subpartition].ring.window().is_none_or(|bytes| (backlog_bytes as u64) < bytes)
            && (backlog_bytes < self.pool.backlog_bytes()
                || backlog_bytes < self.pool.earned_backlog_bytes(subpartition))
    }

    /// Seals the target's slices, and lists its open subpartitions in `recipients`. It fails if one of
    /// them is not `ready`.
    fn select_recipients(
        &mut self,
        target: Target,
        ready: impl Fn(&Self, usize) -> bool,
    ) -> Result<(), Stall> {
        let subpartitions = match target {
            Target::Subpartition(subpartition) => subpartition..subpartition + 1,
            Target::All => 0..self.states.len(),
        };
        if std::mem::take(&mut self.single_use) {
            // Its claim may have been dropped, and the next one may need its block.
            (0..self.recipients.len()).for_each(|index| self.seal(self.recipients[index], 0, 0));
        }
        self.recipients.clear();
        for subpartition in subpartitions.clone() {
            self.seal(subpartition, 0, 0);
            self.reclaim(subpartition);
            if self.is_open(subpartition) {
                if !ready(self, subpartition) {
                    return Err(Stall::Full(subpartition));
                }
                self.recipients.push(subpartition);
            }
        }
        if self.recipients.is_empty() { Err(Stall::Closed(subpartitions.start)) } else { Ok(()) }
    }

    /// Returns what `subpartition`'s reader has released to the pool. If the reader has left, it also
    /// gives up the open slice and the tail.
    fn reclaim(&mut self, subpartition: usize) {
        self.states[subpartition].held_slots.reclaim(&self.shared.rings[subpartition], &mut self.pool);
        if self.states[subpartition].held_slots.state != RingState::Open && !self.is_recipient(subpartition) {
            self.seal(subpartition, 0, 0);
            self.drop_tail(subpartition);
            self.states[subpartition].held_slots.reclaim(&self.shared.rings[subpartition], &mut self.pool);
        }
    }

    /// Whether `subpartition` is being written to, so that a sweep must leave its slice and tail alone.
    fn is_recipient(&self, subpartition: usize) -> bool {
        self.recipients.binary_search(&subpartition).is_ok()
    }

    /// What is left of the block that `subpartition` is filling.
    fn tail_bytes(&self, subpartition: usize) -> usize {
        let state = &self.states[subpartition];
        let is_open = state.open.is_some() && !state.is_broadcast;
        let open_bytes = if is_open { self.open_cursor(subpartition).len() } else { 0 };
        self.tails[subpartition].as_ref().map_or(0, |(_, tail)| tail.len() - open_bytes)
    }

    fn is_keepable(&self, block: Block) -> bool {
        block.is_floating() && self.pool.allows_pins()
    }

    fn drop_standby(&mut self) {
        self.standby.take().into_iter().for_each(|block| self.pool.release(block));
    }

    fn drop_tail(&mut self, owner: usize) {
        if let Some((block, _)) = self.tails[owner].take() {
            self.pool.release(block);
        }
    }

    /// Seals `subpartition`'s open slice, if it has one, after adding `by` to its cursor. `remaining` is the
    /// bytes of a spanning record that will follow in later slices.
    fn seal(&mut self, subpartition: usize, by: u64, remaining: u32) {
        let Some((block, offset)) = self.states[subpartition].open.take() else { return };
        self.prepared = None;
        let cursor = Cursor(self.open_cursor(subpartition).0 + by);
        let WriterSubpartition { is_broadcast, ref mut promised_bytes, .. } = self.states[subpartition];
        *promised_bytes = promised_bytes.saturating_sub(cursor.len());
        let target = if is_broadcast { Target::All } else { Target::Subpartition(subpartition) };
        self.cursors.open(target, std::ptr::null_mut(), 0);
        // No later slice of the block may cover what this one committed.
        if let Some((tail_block, tail)) =
            &mut self.tails[if is_broadcast { self.states.len() } else { subpartition }]
            && *tail_block == block
        {
            tail.start = tail.start.max(offset + cursor.len());
        }
        if cursor.len() == 0 {
            self.cursors.move_to(subpartition, self.states[subpartition].held_slots.next_slot());
            return self.pool.release(block);
        }
        let slot = Slot {
            value: u64::from(remaining) << 32 | offset as u64,
            len: cursor.len() as u32,
            count: cursor.count(),
            tag: DATA,
            keepable: self.is_keepable(block),
        };
        self.publish(subpartition, slot, Some(block));
    }

    /// Writes the final content of `subpartition`'s next slot, and flushes.
    fn publish(&mut self, subpartition: usize, slot: Slot, block: Option<Block>) {
        let (state, shared_ring) = (&mut self.states[subpartition], &self.shared.rings[subpartition]);
        shared_ring.ring.store_slot(state.held_slots.next_slot(), slot);
        state.held_slots.push(block, if slot.tag == DATA { slot.len } else { 0 });
        let cursor = self.cursors.move_to(subpartition, state.held_slots.next_slot());
        if slot.tag == DATA {
            shared_ring.sealed.add(slot);
            shared_ring.ring.store_sealed_bytes(shared_ring.sealed.load().bytes);
        }
        if !std::mem::replace(&mut state.in_sweep, true) {
            self.sweep.push_back(subpartition);
        }
        self.flusher.flush_to(subpartition, cursor);
    }
}
