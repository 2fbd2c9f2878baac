//! The writer's work per buffer: opening a slice of the pool on a subpartition, and sealing it.
//!
//! A *slice* is the part of a block that one slot names. An event, or a switch between one subpartition and
//! all, seals the slice but not its block: the next slice carries on in the block's *tail*.

pub(crate) mod claim;
pub(crate) mod held_slots;
pub(crate) mod shared;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::buffer::pool::{Block, EXCLUSIVE_BYTES, Pool};
use crate::ring::{Cursor, DATA, Slot};
use crate::writer::held_slots::HeldSlots;
use crate::writer::shared::WriteCursor;
use crate::{Claim, EventRoom, FlushMode, Memory, PoolConfig, RingState, SharedWriter};

/// Subpartitions looked at for free buffers before a subpartition settles for its exclusive buffer.
const QUICK_SWEEP_SUBPARTITIONS: usize = 16;
/// The slices that a reader's window is cut into.
const WINDOW_STEPS: usize = 4;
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
    /// This subpartition's reader, or a sibling's, must release something first. The doorbell rings then.
    Full(usize),
    /// This subpartition's reader holds nothing, but its siblings' hold every block that is large enough.
    /// Wait for them, or send the bytes in parts.
    Crowded(usize),
    /// This subpartition is not [`RingState::Open`]. For [`Target::All`], no subpartition is.
    Closed(usize),
    /// No run of that size can be had by waiting. Send the bytes in parts.
    NoRun,
}

/// A slot that is not data. It stays in order with the data, and needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct RawEvent<'a> {
    /// From 1 to 15.
    pub tag: u8,
    /// Carried only by an event without a body.
    pub value: u64,
    /// At most 32 KiB, or 4 KiB for [`EventRoom::Last`].
    pub body: &'a [u8],
    /// How much of the reserve it may use.
    pub room: EventRoom,
}

type Tail = (Block, Range<usize>);

struct WriterSubpartition {
    held_slots: HeldSlots,
    /// The open slice's block and offset.
    open: Option<(Block, usize)>,
    /// Whether the open slice is a broadcast.
    is_broadcast: bool,
    in_sweep: bool,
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
    /// The recipients's slice is a run or the spare, which serves one claim.
    single_use: bool,
    /// That slice, until it is claimed or anything is sealed.
    prepared: Option<(Target, Range<usize>)>,
    broadcast: Range<usize>,
    pub(crate) broadcast_used: usize,
}

impl Writer {
    /// The largest claim. A larger record goes in parts.
    pub const MAX_CLAIM_BYTES: usize = Cursor::MAX_LEN;

    /// Allocates the regions of `config`.
    pub fn create(config: PoolConfig, mode: FlushMode) -> io::Result<Self> {
        assert!(
            config.buffer_bytes / 4 <= Cursor::MAX_COUNT && config.max_claim_bytes <= Self::MAX_CLAIM_BYTES
        );
        assert!(config.reserved_slots >= 2 && config.reserved_slots < config.slots);
        let (memory, regions) = Memory::create(&config)?;
        let shared = Arc::new(SharedWriter::new(memory, regions, mode));
        let state = |_| WriterSubpartition {
            held_slots: HeldSlots::new(config.slots),
            open: None,
            is_broadcast: false,
            in_sweep: false,
            promised_bytes: 0,
        };
        Ok(Self {
            cursors: shared.cursors.clone(),
            shared,
            pool: Pool::new(&config),
            states: (0..config.subpartitions).map(state).collect(),
            tails: vec![None; config.subpartitions + 1].into(),
            sweep: VecDeque::with_capacity(config.subpartitions),
            recipients: Vec::with_capacity(config.subpartitions),
            single_use: false,
            prepared: None,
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
        if len > self.config.max_claim_bytes.max(floating_bytes.min(Self::MAX_CLAIM_BYTES)) {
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

    /// Sends `event` to the whole target, or to none of it.
    pub fn write_event(&mut self, target: Target, event: RawEvent<'_>) -> Result<(), Stall> {
        assert!((1..16).contains(&event.tag));
        let leave_slots = match event.room {
            EventRoom::Ordinary => self.config.reserved_slots,
            EventRoom::Reserved => 2,
            EventRoom::AfterData => 1,
            EventRoom::Last => 0,
        };
        self.gather(target, |writer, subpartition| writer.has_slot(subpartition, leave_slots))?;
        let mut slot = Slot { value: event.value, tag: event.tag, ..Slot::default() };
        let mut block = None;
        if !event.body.is_empty() {
            let take = |pool: &mut Pool| pool.take_event(event.body.len(), event.room);
            let taken = self.take_or_sweep(usize::MAX, take).ok_or(Stall::Full(self.recipients[0]))?;
            let (offset, len) = (self.pool.range(taken).start, event.body.len());
            self.claim_single(target, self.address(offset), len).bytes().copy_from_slice(event.body);
            (slot.value, slot.len, block) = (offset as u64, len as u32, Some(taken));
        }
        for index in 0..self.recipients.len() {
            let block = block.map(|block| self.pool.share(block));
            self.publish(self.recipients[index], slot, block);
        }
        block.into_iter().for_each(|block| self.pool.release(block));
        Ok(())
    }

    /// Makes everything committed on `subpartition` visible to its reader.
    #[inline]
    pub fn flush(&mut self, subpartition: usize) {
        // Relaxed: only this thread stores the cursor.
        let cursor = Cursor(self.cursors[subpartition].cursor.load(Relaxed));
        if cursor.len() > 0 {
            self.shared.flush(subpartition, cursor);
        }
    }

    /// Whether `subpartition` is under its backlog limit, with the overdraft still at hand.
    pub fn room(&mut self, subpartition: usize) -> Result<(), Stall> {
        self.reclaim(subpartition);
        if self.states[subpartition].held_slots.state != RingState::Open {
            return Err(Stall::Closed(subpartition));
        }
        // An overdraft also needs a slot for each of its buffers, and for each step of a window.
        let burst_slots =
            self.config.overdraft_bytes.div_ceil(self.config.buffer_bytes) * 2 + WINDOW_STEPS + 2;
        let leave_slots = (self.config.reserved_slots + burst_slots).min(self.config.slots - 1);
        if !self.has_slot(subpartition, leave_slots) || !self.is_under_limit(subpartition) {
            return Err(Stall::Full(subpartition));
        }
        let needed_bytes = self.config.overdraft_bytes * 2 + self.config.buffer_bytes;
        let enough =
            self.take_or_sweep(usize::MAX, |pool| (pool.free_floating_bytes() >= needed_bytes).then_some(()));
        // Buffers that are open or pinned do not come back by waiting.
        if enough.is_none()
            && self.sweep.iter().any(|&subpartition| self.states[subpartition].held_slots.backlog_bytes > 0)
        {
            return Err(Stall::Full(subpartition));
        }
        // Relaxed: only this thread stores the cursor.
        let open_bytes = Cursor(self.cursors[subpartition].cursor.load(Relaxed)).len();
        self.states[subpartition].promised_bytes = open_bytes + self.config.overdraft_bytes.max(1);
        Ok(())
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

    fn has_slot(&self, subpartition: usize, leave_slots: usize) -> bool {
        self.states[subpartition].held_slots.len() + leave_slots < self.config.slots
    }

    fn is_under_limit(&self, subpartition: usize) -> bool {
        let window = self.shared.rings[subpartition].ring.window();
        let limit_bytes = window.map_or(usize::MAX, |bytes| bytes as usize).min(self.config.backlog_bytes);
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
            if self.states[subpartition].held_slots.state == RingState::Open {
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
        self.gather(target, |writer, subpartition| {
            writer.has_slot(subpartition, writer.config.reserved_slots)
                && (writer.is_under_limit(subpartition) || writer.states[subpartition].promised_bytes > 0)
        })?;
        let owner =
            if let Target::Subpartition(subpartition) = target { subpartition } else { self.states.len() };
        let (block, mut slice) = match self.tails[owner].clone() {
            Some((block, tail)) if tail.len() >= min_len => (self.pool.share(block), tail),
            _ => {
                self.drop_tail(owner);
                let block = self.take_block(owner, min_len)?;
                let range = self.pool.range(block);
                if !block.is_spare() && (!block.is_floating() || range.len() == self.config.buffer_bytes) {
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
            let whole = if min_len == wanted_len { min_len } else { MIN_PART_BYTES };
            slice.end = slice.end.min(slice.start + step_bytes.max(whole));
        }
        let slot = Slot { value: slice.start as u64, keepable: block.is_floating(), ..Slot::default() };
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

    fn take_block(&mut self, owner: usize, len: usize) -> Result<Block, Stall> {
        let guaranteed = len <= self.config.max_claim_bytes.max(MIN_PART_BYTES);
        let any = |pool: &mut Pool| {
            pool.take_floating(len).or_else(|| guaranteed.then(|| pool.take_guaranteed(owner, len)).flatten())
        };
        let floating = self.take_or_sweep(QUICK_SWEEP_SUBPARTITIONS, |pool| pool.take_floating(len));
        if let Some(block) = floating.or_else(|| self.take_or_sweep(usize::MAX, any)) {
            return Ok(block);
        }
        // For a run, wait only on the target's own readers. The rest may be open or pinned.
        match self
            .recipients
            .iter()
            .find(|&&subpartition| self.states[subpartition].held_slots.backlog_bytes > 0)
        {
            Some(&subpartition) => Err(Stall::Full(subpartition)),
            None if guaranteed && len > EXCLUSIVE_BYTES => Err(Stall::Crowded(self.recipients[0])),
            None if guaranteed => Err(Stall::Full(self.recipients[0])),
            None => Err(Stall::NoRun),
        }
    }

    /// Tries `take`, and then again after reclaiming from up to `subpartitions` subpartitions.
    fn take_or_sweep<T>(&mut self, subpartitions: usize, take: impl Fn(&mut Pool) -> Option<T>) -> Option<T> {
        take(&mut self.pool).or_else(|| {
            for _ in 0..subpartitions.min(self.sweep.len()) {
                let subpartition = self.sweep.pop_front()?;
                self.reclaim(subpartition);
                let state = &mut self.states[subpartition];
                state.in_sweep = !state.held_slots.holds_nothing();
                if state.in_sweep {
                    self.sweep.push_back(subpartition);
                }
            }
            take(&mut self.pool)
        })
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
            keepable: block.is_floating(),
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
        if !std::mem::replace(&mut state.in_sweep, true) {
            self.sweep.push_back(subpartition);
        }
        self.shared.flush(subpartition, cursor);
    }
}
