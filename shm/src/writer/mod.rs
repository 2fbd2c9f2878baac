//! The writer's work per buffer: opening a slice of the pool on a subpartition, and sealing it.
//!
//! A *slice* is the part of a block that one slot names. An event, or a switch between one subpartition and
//! all, seals the slice but not its block: the next slice carries on in the block's *tail*.

mod blocks;
pub(crate) mod claim;
pub(crate) mod events;
pub(crate) mod held_slots;
mod room;
pub(crate) mod shared;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::buffer::budget::Unlimited;
use crate::buffer::pool::{Block, Pool};
use crate::ring::{Cursor, DATA, Slot};
use crate::writer::held_slots::HeldSlots;
use crate::writer::shared::WriteCursor;
use crate::{Claim, FlushMode, PoolBudget, PoolConfig, RingState, SharedWriter, UNIT_BYTES};

/// The slices that a reader's window is cut into.
const WINDOW_STEPS: usize = 4;
/// A caller that flushes after at most this many records is taken to go on doing so.
const EAGER_COMMITS: u8 = 2;
/// The least that a part of a spanning record is worth a slot for.
const MIN_PART_BYTES: usize = 1024;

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
    /// This subpartition's reader holds nothing, but its siblings' hold every block that is large enough.
    /// Wait for them, or send the bytes in parts. [`Writer::largest_holder`] says who is to blame.
    Crowded(usize),
    /// This subpartition has ended or is not [`RingState::Open`]. For [`Target::All`], that goes for all.
    Closed(usize),
    /// No run of that size can be had by waiting. Send the bytes in parts.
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
    in_sweep: bool,
    /// It was given its last event, ahead of its siblings.
    ended: bool,
    /// The cursor that the writer last copied to the ring.
    flushed: Cursor,
    /// The cursor at the last call to [`Writer::flush`].
    caller_flushed: Cursor,
    /// What [`Writer::room`] promised and is not sealed yet. It holds whatever the reader's window.
    promised_bytes: usize,
}

/// The one writer of a pool and its subpartitions.
pub struct Writer {
    pub(crate) cursors: Arc<[WriteCursor]>,
    pub(crate) shared: Arc<SharedWriter>,
    config: PoolConfig,
    pool: Pool,
    states: Box<[WriterSubpartition]>,
    /// The unused end of each subpartition's current block, then that of the broadcasts.
    tails: Box<[Option<Tail>]>,
    /// Subpartitions whose readers hold something.
    sweep: VecDeque<usize>,
    /// The subpartitions that the last claim or event went to. They all have the open broadcast slice.
    pub(crate) recipients: Vec<usize>,
    /// The recipients' slice is a run or the spare, which serves one claim.
    single_use: bool,
    /// That slice, until it is claimed or anything is sealed.
    prepared: Option<(Target, Range<usize>)>,
    /// A floating run that stands in for the overdraft blocks while readers hold both.
    standby: Option<Block>,
    /// Whose tail may lie in an overdraft block.
    overdrawn: Option<usize>,
    broadcast: Range<usize>,
    pub(crate) broadcast_used: usize,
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
            flushed: Cursor::default(),
            caller_flushed: Cursor::default(),
            promised_bytes: 0,
        };
        Ok(Self {
            cursors: shared.cursors.clone(),
            shared,
            pool: Pool::new(&config, budget, Box::new(move |range| regions.commit_payload(range))),
            states: (0..config.subpartitions).map(state).collect(),
            tails: vec![None; config.subpartitions + 1].into(),
            sweep: VecDeque::with_capacity(config.subpartitions),
            recipients: Vec::with_capacity(config.subpartitions),
            single_use: false,
            prepared: None,
            standby: None,
            overdrawn: None,
            broadcast: 0..0,
            broadcast_used: 0,
            config,
        })
    }

    /// The part that other threads share.
    pub fn shared(&self) -> &Arc<SharedWriter> {
        &self.shared
    }

    /// The subpartitions that the last event went to, in order.
    pub fn recipients(&self) -> &[usize] {
        &self.recipients
    }

    /// Makes room for `len` adjacent bytes, in a new slice if the open one is too small.
    pub fn prepare(&mut self, target: Target, len: usize) -> Result<(), Stall> {
        if self.fits(target, len) {
            return Ok(());
        }
        let floating_bytes = self.config.buffers * self.config.buffer_bytes;
        let guaranteed_bytes = self.config.max_claim_bytes.max(self.config.overdraft_bytes);
        if len > guaranteed_bytes.max(floating_bytes.min(Self::MAX_CLAIM_BYTES)) {
            return Err(Stall::NoRun);
        }
        let slice = self.open(target, len, len)?;
        match target {
            _ if self.single_use => self.prepared = Some((target, slice)),
            Target::Subpartition(subpartition) => {
                self.cursors[subpartition].base.store(self.address(slice.start), Relaxed);
                self.cursors[subpartition].limit.store(slice.len(), Relaxed);
            }
            Target::All => (self.broadcast, self.broadcast_used) = (slice, 0),
        }
        Ok(())
    }

    /// Claims the bytes that [`Writer::prepare`] has just made room for.
    #[inline(always)]
    pub fn claim_prepared(&mut self, target: Target, len: usize) -> Claim<'_> {
        match self.prepared.take().filter(|(prepared, slice)| *prepared == target && len <= slice.len()) {
            Some((_, slice)) => self.claim_single(target, self.address(slice.start), len),
            None => self.claim_open(target, len).expect("the room was prepared"),
        }
    }

    /// Prepares and claims `len` adjacent bytes.
    pub fn claim(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        self.prepare(target, len).map(|()| self.claim_prepared(target, len))
    }

    /// Claims as much of `len` bytes as one buffer gives, for a record that spans buffers.
    pub fn claim_part(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        let slice = self.open(target, len.min(MIN_PART_BYTES), len)?;
        Ok(self.claim_single(target, self.address(slice.start), slice.len().min(len)))
    }

    /// Makes everything committed on `subpartition` visible to its reader.
    #[inline]
    pub fn flush(&mut self, subpartition: usize) {
        let cursor = self.publish_cursor(subpartition);
        let before = std::mem::replace(&mut self.states[subpartition].caller_flushed, cursor);
        let commits = if cursor.is_in_slot_of(before) {
            cursor.count().wrapping_sub(before.count())
        } else {
            cursor.count()
        };
        let eager_commits = if commits <= EAGER_COMMITS.into() { EAGER_COMMITS } else { 0 };
        self.cursors[subpartition].eager_commits.store(eager_commits, Relaxed);
    }

    /// Follows a commit to a subpartition that the timer may not know of.
    #[cold]
    #[inline(never)]
    pub(crate) fn arm(&mut self, subpartition: usize) {
        if self.shared.arm(subpartition) {
            self.publish_cursor(subpartition);
        }
    }

    /// Copies the cursor to the ring, unless the writer has done so already.
    #[inline]
    fn publish_cursor(&mut self, subpartition: usize) -> Cursor {
        let cursor = self.open_cursor(subpartition);
        if std::mem::replace(&mut self.states[subpartition].flushed, cursor) != cursor {
            self.shared.flush(subpartition, cursor);
        }
        cursor
    }

    #[inline]
    fn open_cursor(&self, subpartition: usize) -> Cursor {
        // Relaxed: only this thread stores the cursor.
        Cursor(self.cursors[subpartition].cursor.load(Relaxed))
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

    #[inline(always)]
    pub(crate) fn broadcast_slice(&self) -> (*mut u8, u64, usize) {
        (self.address(self.broadcast.start), self.broadcast_used as u64, self.broadcast.len())
    }

    /// Commits `by` to a slice that was opened for one claim, and seals it.
    #[cold]
    pub(crate) fn seal_with(&mut self, target: Target, by: u64, remaining: u32) {
        match target {
            Target::Subpartition(subpartition) => self.seal(subpartition, by, remaining),
            Target::All => {
                (0..self.recipients.len()).for_each(|index| self.seal(self.recipients[index], by, remaining))
            }
        }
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
        if let Target::Subpartition(subpartition) = target { subpartition } else { self.states.len() }
    }

    fn has_slot(&self, subpartition: usize, leave_slots: usize) -> bool {
        self.states[subpartition].held_slots.len() + leave_slots < self.config.slots
    }

    fn is_under_limit(&self, subpartition: usize) -> bool {
        let window = self.shared.rings[subpartition].ring.window();
        let limit_bytes = window.map_or(usize::MAX, |bytes| bytes as usize).min(self.pool.backlog_bytes());
        self.states[subpartition].held_slots.backlog_bytes < limit_bytes
    }

    /// Seals the target's slices and makes its open subpartitions the recipients, if all are `ready`.
    fn gather(&mut self, target: Target, ready: impl Fn(&Self, usize) -> bool) -> Result<(), Stall> {
        let subpartitions = match target {
            Target::Subpartition(subpartition) => subpartition..subpartition + 1,
            Target::All => 0..self.states.len(),
        };
        if std::mem::take(&mut self.single_use) {
            // Its claim may have been dropped, and the next one may need its block.
            (0..self.recipients.len()).for_each(|index| self.seal(self.recipients[index], 0, 0));
        }
        self.broadcast = 0..0;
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

    /// Opens a slice of at least `min_len` bytes.
    fn open(&mut self, target: Target, min_len: usize, wanted_len: usize) -> Result<Range<usize>, Stall> {
        self.pool.follow_budget();
        self.gather(target, |writer, subpartition| {
            writer.has_slot(subpartition, writer.config.reserved_slots)
                && (writer.is_under_limit(subpartition) || writer.states[subpartition].promised_bytes > 0)
        })?;
        let (owner, promised_bytes) = (self.owner(target), self.promised_bytes(min_len));
        // The last slot that data may use must take all the rest of an overdraft.
        let leave_slots = self.config.reserved_slots + 1;
        let is_last = self.recipients.iter().any(|&subpartition| !self.has_slot(subpartition, leave_slots));
        let rest = promised_bytes
            .filter(|_| is_last)
            .map_or(0, |bytes| bytes & self.config.alignment.wrapping_neg());
        let min_len = min_len.max(rest);
        let (block, mut slice) = match self.tails[owner].clone() {
            Some((block, tail)) if tail.len() >= min_len => (self.pool.share(block), tail),
            _ => {
                self.drop_tail(owner);
                let block = self.take_block(owner, min_len, promised_bytes.is_some())?;
                let mut range = self.pool.range(block);
                let is_run = block.is_floating() && range.len() >= self.config.buffer_bytes + UNIT_BYTES;
                if block.is_spare() {
                    range.end = range.start + min_len;
                } else if !is_run || (promised_bytes.is_some() && min_len <= self.config.overdraft_bytes) {
                    self.tails[owner] = Some((self.pool.share(block), range.clone()));
                }
                (block, range)
            }
        };
        // Under a small window, small slices let the reader free its backlog in steps.
        let windows =
            self.recipients.iter().filter_map(|&subpartition| self.shared.rings[subpartition].ring.window());
        if let Some(window) = windows.min() {
            let overdrawn =
                self.recipients.iter().filter(|&&subpartition| !self.is_under_limit(subpartition));
            let step_bytes = overdrawn
                .map(|&subpartition| self.states[subpartition].promised_bytes)
                .fold(window.min(1 << 30) as usize / WINDOW_STEPS, usize::max)
                .max(256)
                .next_multiple_of(64);
            let whole = if min_len < wanted_len { min_len.max(MIN_PART_BYTES) } else { min_len };
            slice.end = slice.end.min(slice.start + step_bytes.max(whole));
        }
        let slot = Slot { value: slice.start as u64, keepable: self.is_keepable(block), ..Slot::default() };
        for &subpartition in &self.recipients {
            let state = &mut self.states[subpartition];
            state.open = Some((self.pool.share(block), slice.start));
            state.is_broadcast = target == Target::All;
            self.shared.rings[subpartition].ring.store_slot(state.held_slots.next_slot(), slot);
        }
        self.pool.release(block);
        self.shared.used_bytes.store(self.pool.used_bytes() as u64, Relaxed);
        self.single_use = self.tails[owner].is_none();
        Ok(slice)
    }

    fn reclaim(&mut self, subpartition: usize) {
        self.states[subpartition].held_slots.reclaim(&self.shared.rings[subpartition], &mut self.pool);
        if self.states[subpartition].held_slots.state != RingState::Open && !self.recipients_has(subpartition)
        {
            self.seal(subpartition, 0, 0);
            self.drop_tail(subpartition);
            self.states[subpartition].held_slots.reclaim(&self.shared.rings[subpartition], &mut self.pool);
        }
    }

    /// Whether `subpartition` is being written to, so that a sweep must leave its slice and tail alone.
    fn recipients_has(&self, subpartition: usize) -> bool {
        self.recipients.binary_search(&subpartition).is_ok()
    }

    fn is_keepable(&self, block: Block) -> bool {
        block.is_floating() && self.pool.allows_pins()
    }

    fn drop_tail(&mut self, owner: usize) {
        if let Some((block, _)) = self.tails[owner].take() {
            self.pool.release(block);
        }
    }

    /// Seals `subpartition`'s open slice, if it has one, after committing `by` more.
    fn seal(&mut self, subpartition: usize, by: u64, remaining: u32) {
        let Some((block, offset)) = self.states[subpartition].open.take() else { return };
        self.prepared = None;
        self.cursors[subpartition].limit.store(0, Relaxed);
        let cursor = Cursor(self.cursors[subpartition].cursor.load(Relaxed) + by);
        let WriterSubpartition { is_broadcast, ref mut promised_bytes, .. } = self.states[subpartition];
        *promised_bytes = promised_bytes.saturating_sub(cursor.len());
        if is_broadcast {
            self.broadcast = 0..0;
        }
        // No later slice of the block may cover what this one committed.
        if let Some((tail_block, tail)) =
            &mut self.tails[if is_broadcast { self.states.len() } else { subpartition }]
            && *tail_block == block
        {
            tail.start = tail.start.max(offset + cursor.len());
        }
        if cursor.len() == 0 {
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

    /// Fills `subpartition`'s next slot for good, and flushes.
    fn publish(&mut self, subpartition: usize, slot: Slot, block: Option<Block>) {
        let (state, shared_ring) = (&mut self.states[subpartition], &self.shared.rings[subpartition]);
        shared_ring.ring.store_slot(state.held_slots.next_slot(), slot);
        state.held_slots.lend(block, if slot.tag == DATA { slot.len } else { 0 });
        let cursor = Cursor::at_slot(state.held_slots.next_slot());
        // Release: the timer's load in `SharedWriter::catch_up`.
        self.cursors[subpartition].cursor.store(cursor.0, Release);
        if slot.tag == DATA {
            for (total, more) in shared_ring.sealed.iter().zip([slot.len, slot.count, 1]) {
                // Release: `SharedWriter::totals`.
                total.store(total.load(Relaxed) + u64::from(more), Release);
            }
            shared_ring.ring.store_sealed_bytes(shared_ring.sealed[0].load(Relaxed));
        }
        state.flushed = cursor;
        if !std::mem::replace(&mut state.in_sweep, true) {
            self.sweep.push_back(subpartition);
        }
        self.shared.flush(subpartition, cursor);
    }
}
