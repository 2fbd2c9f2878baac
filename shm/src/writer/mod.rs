//! The one writer of a pool. Its [`Slices`] are what it is filling, and its [`Allocator`] finds the memory
//! for them. This file decides whether a claim or an event may go ahead, and `claim.rs` is the hot path.

mod allocator;
pub(crate) mod backlog;
pub(crate) mod claim;
pub(crate) mod clearing;
mod cursors;
mod flusher;
pub(crate) mod history;
pub(crate) mod shared;
mod slices;
pub(crate) mod subscribers;
pub(crate) mod timer;
mod trim;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::buffer::config::{BUSY_BUFFERS, MIN_PART_BYTES};
use crate::buffer::pool::Block;
use crate::ring::{Cursor, Slot};
use crate::{Claim, Clear, Corrupt, EventRoom, FlushMode, PoolConfig, PoolLoan, SharedWriter, UNIT_BYTES};
use allocator::Allocator;
use clearing::Clearing;
use cursors::WriteCursor;
use slices::Slices;
use trim::Trimmer;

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
    /// This subpartition has ended, or has lost its reader. For [`Target::All`], none is open.
    Closed(usize),
    /// Waiting will not free that many adjacent bytes. Send the bytes in parts.
    NoRun,
    /// The host refused the pages, with this `errno`, and there is no backlog to wait for.
    NoMemory(i32),
}

/// A slot that is not data. It stays in order with the data, and needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct RawEvent<'a> {
    /// The kind of event, from 1 to 15.
    pub tag: u8,
    /// For an event with a body, only the upper 32 bits of this arrive.
    pub value: u64,
    /// At most 32 KiB, or 4 KiB for [`EventRoom::Last`].
    pub body: &'a [u8],
    /// How much of the reserve it may use.
    pub room: EventRoom,
}

/// The one writer of a pool and its subpartitions.
pub struct Writer {
    slices: Slices,
    /// How far ahead of a claim it prefetches: a small part of a buffer, and so less with many subpartitions,
    /// where more for each would leave the cache before it is written.
    prefetch_bytes: usize,
    /// Takes the commit of a claim that has a slice to itself. It is never dirty, so that commit leaves the hot path.
    single_use_cursor: Arc<WriteCursor>,
    allocator: Allocator,
    /// See [`Writer::clear_claims`].
    clearing: Option<Clearing>,
    /// Only if the subpartitions may have subscribers.
    trimmer: Option<Box<Trimmer>>,
    config: PoolConfig,
}

impl Writer {
    /// The largest claim. A larger record goes in parts.
    pub const MAX_CLAIM_BYTES: usize = Cursor::MAX_LEN;

    /// Creates the regions of `config`, for a pool that may use all of them.
    pub fn create(config: PoolConfig, mode: FlushMode) -> io::Result<Self> {
        Self::with_loan(config, mode, PoolLoan::for_all_of(&config))
    }

    /// Creates the regions of `config`, for a pool that grows into them as far as `loan` does.
    pub fn with_loan(config: PoolConfig, mode: FlushMode, loan: PoolLoan) -> io::Result<Self> {
        assert!(
            config.buffer_bytes / 4 <= Cursor::MAX_COUNT && config.max_claim_bytes <= Self::MAX_CLAIM_BYTES
        );
        assert!(config.reserved_slots >= 2 && config.reserved_slots < config.slots);
        let shared = Arc::new(SharedWriter::create(&config, mode, loan)?);
        Ok(Self {
            slices: Slices::new(shared.clone()),
            prefetch_bytes: (config.buffer_bytes / 64).clamp(128, 1024),
            single_use_cursor: WriteCursor::new(0).into(),
            trimmer: (config.subscribers > 0).then(|| Trimmer::new(shared.clone()).into()),
            allocator: Allocator::new(config, shared),
            clearing: None,
            config,
        })
    }

    /// From now on, readers cannot [pin](crate::Reader::pin) what is written.
    pub fn forbid_pins(&mut self) {
        self.allocator.pool.forbids_pins = true;
    }

    /// From now on, claims hold none of the bytes that `rule` names.
    pub fn clear_claims(&mut self, rule: Clear) {
        if rule == Clear::All || self.config.subpartitions > 1 {
            self.allocator.pool.clears_others = rule == Clear::Others;
            self.clearing = Some(Clearing::new(rule, self.config.floating_units().0));
            (0..self.config.subpartitions)
                .for_each(|subpartition| self.zero(self.slices.unfilled(subpartition)));
        }
    }

    /// The part that other threads share.
    pub fn shared(&self) -> &Arc<SharedWriter> {
        &self.slices.shared
    }

    /// The subpartitions that the last event went to, in order.
    pub fn recipients(&self) -> &[usize] {
        &self.slices.recipients
    }

    /// The subpartition whose reader holds the most data, or with `events` the most bodies of events.
    pub fn largest_holder(&self, events: bool) -> Option<usize> {
        self.allocator.largest_holder(events)
    }

    /// Makes everything committed visible to its readers.
    #[inline]
    pub fn flush(&mut self) {
        self.slices.flusher.flush();
    }

    /// Takes back what `subpartition`'s reader has released. True if that reader is there, or is still to come.
    pub fn has_reader(&mut self, subpartition: usize) -> Result<bool, Corrupt> {
        self.allocator.reclaim(subpartition);
        self.close_abandoned();
        self.report_use();
        let backlog = &self.allocator.backlogs[subpartition];
        if backlog.is_corrupt {
            return Err(Corrupt("its ring shows a release or a state that cannot be"));
        }
        Ok(!backlog.has_left)
    }

    /// Whether `subpartition`'s reader has released every sealed slot. Ask after [`Writer::has_reader`], as a
    /// reader releases before it leaves.
    pub fn is_all_released(&self, subpartition: usize) -> bool {
        self.allocator.backlogs[subpartition].all_released(&self.shared().rings[subpartition])
    }

    /// Seals every slice, and lets go of the blocks that were being filled.
    pub fn seal_all(&mut self) {
        let Self { slices, allocator, config, .. } = self;
        (0..config.subpartitions).for_each(|subpartition| slices.close(allocator, subpartition));
        slices.drop_tail(allocator, config.subpartitions);
        allocator.drop_standby();
    }

    /// Closes `subpartition` to all further claims and events, and lets go of the block that it was filling.
    pub fn end(&mut self, subpartition: usize) {
        self.allocator.backlogs[subpartition].ended = true;
        self.close(subpartition);
    }

    /// Whether [`Writer::end`] was called for `subpartition`.
    pub fn has_ended(&self, subpartition: usize) -> bool {
        self.allocator.backlogs[subpartition].ended
    }

    /// Ends every subpartition, and gives the budget back what was never used.
    pub fn finish(&mut self) {
        self.seal_all();
        self.allocator.backlogs.iter_mut().for_each(|backlog| backlog.ended = true);
        if !self.shared().finished.swap(true, Relaxed) {
            self.allocator.pool.finish();
        }
    }

    /// Makes room for `len` adjacent bytes, in a new slice if the open one is too small.
    pub fn prepare(&mut self, target: Target, len: usize) -> Result<(), Stall> {
        if self.fits(target, len) {
            return Ok(());
        }
        let guaranteed_bytes = self.config.max_claim_bytes.max(self.config.overdraft_bytes);
        if len > guaranteed_bytes.max(self.allocator.pool.largest_block_bytes().min(Self::MAX_CLAIM_BYTES)) {
            return Err(Stall::NoRun);
        }
        let slice = self.attempt(len, |writer| writer.open(target, len, len))?;
        if self.slices.single_use {
            self.slices.prepared = Some((target, slice));
        } else {
            self.slices.cursors.open(target, self.address(slice.start), slice.len());
        }
        Ok(())
    }

    /// Prepares and claims `len` adjacent bytes.
    pub fn claim(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        self.prepare(target, len).map(|()| self.claim_prepared(target, len))
    }

    /// Claims as much of `len` bytes as one buffer gives, for a record that spans buffers.
    pub fn claim_part(&mut self, target: Target, len: usize) -> Result<Claim<'_>, Stall> {
        let slice = self.attempt(0, |writer| writer.open(target, len.min(MIN_PART_BYTES), len))?;
        Ok(self.claim_single(target, self.address(slice.start), slice.len().min(len)))
    }

    /// Sends `event` to the whole target, or to none of it.
    pub fn write_event(&mut self, target: Target, event: RawEvent<'_>) -> Result<(), Stall> {
        assert!((1..16).contains(&event.tag));
        let (owner, len) = (self.slices.cursors.index(target), event.body.len());
        let block = self.attempt(0, |writer| writer.find_room_for_event(owner, len, event.room))?;
        let mut slot = Slot { value: event.value, tag: event.tag, ..Slot::default() };
        if let Some(block) = block {
            let range = self.allocator.pool.range(block);
            if block.is_floating() {
                self.clear(block, range.clone(), owner);
            }
            self.claim_single(target, self.address(range.start), len).bytes().copy_from_slice(event.body);
            (slot.value, slot.len) = (event.value >> 32 << 32 | range.start as u64, len as u32);
        }
        let Self { slices, allocator, .. } = self;
        for index in 0..slices.recipients.len() {
            let block = block.map(|block| allocator.pool.share(block));
            slices.publish(allocator, slices.recipients[index], slot, block);
        }
        block.into_iter().for_each(|block| allocator.pool.release(block));
        Ok(())
    }

    /// Succeeds if `subpartition` is under its backlog limit, and promises that it takes a whole overdraft.
    pub fn room(&mut self, subpartition: usize) -> Result<(), Stall> {
        let PoolConfig { overdraft_bytes, buffer_bytes, reserved_slots, slots, .. } = self.config;
        // Leave slots for the overdraft's buffers, and for an event after each of them.
        let burst_slots = overdraft_bytes.div_ceil(buffer_bytes) * 2 + BUSY_BUFFERS + 2;
        self.attempt(0, |writer| {
            let allocator = &mut writer.allocator;
            allocator.reclaim(subpartition);
            if !allocator.backlogs[subpartition].is_open() {
                Err(Stall::Closed(subpartition))
            } else if !allocator.has_slot(subpartition, (reserved_slots + burst_slots).min(slots - 1))
                || !allocator.is_under_limit(subpartition, subpartition, 0)
                || !writer.has_buffer(subpartition)
            {
                Err(Stall::Full(subpartition))
            } else if writer.slices.unfilled(subpartition).len() < overdraft_bytes {
                writer.allocator.hold_overdraft(subpartition)
            } else {
                Ok(())
            }
        })?;
        self.slices.fillings[subpartition].promised_bytes =
            self.slices.open_cursor(subpartition).len() + overdraft_bytes.max(1);
        Ok(())
    }

    /// Runs `step`, which needs a block of `len` bytes. If it fails and has found readers gone, it runs
    /// again with the blocks that were being filled for those. If they may have subscribers it runs again after a trim.
    fn attempt<T>(&mut self, len: usize, step: impl Fn(&mut Self) -> Result<T, Stall>) -> Result<T, Stall> {
        loop {
            self.close_abandoned();
            self.allocator.pool.expect(len);
            let outcome = step(self);
            let Err(stall) = outcome else { return outcome };
            let Self { trimmer, slices, allocator, .. } = self;
            if allocator.newly_closed.is_empty()
                && !trimmer.as_mut().is_some_and(|trimmer| trimmer.make_room(slices, allocator, stall))
            {
                return outcome;
            }
        }
    }

    fn close_abandoned(&mut self) {
        while let Some(subpartition) = self.allocator.newly_closed.pop() {
            self.close(subpartition);
        }
    }

    fn close(&mut self, subpartition: usize) {
        self.slices.close(&mut self.allocator, subpartition);
        self.allocator.write_off(subpartition);
    }

    /// Opens a slice of at least `min_len` bytes.
    fn open(&mut self, target: Target, min_len: usize, wanted_len: usize) -> Result<Range<usize>, Stall> {
        let Self { slices, allocator, config, .. } = self;
        let owner = slices.cursors.index(target);
        slices.select_recipients(allocator, owner, |allocator, filling, subpartition| {
            allocator.has_slot(subpartition, config.reserved_slots)
                && (allocator.is_under_limit(subpartition, owner, min_len) || filling.promised_bytes > 0)
        })?;
        // Without an overdraft, what `room` promised is one claim of any size.
        let promises = slices.recipients.iter().map(|&it| slices.fillings[it].promised_bytes);
        let promised_bytes =
            promises.min().filter(|&bytes| bytes >= min_len || (bytes > 0 && config.overdraft_bytes == 0));
        // No slice can follow the one in the last slot for data, so it must hold the rest of the overdraft.
        let is_last = |_: &usize| {
            slices.recipients.iter().any(|&it| !allocator.has_slot(it, config.reserved_slots + 1))
        };
        let min_len =
            min_len.max(promised_bytes.filter(is_last).unwrap_or(0) & config.alignment.wrapping_neg());
        let (block, mut slice) = match slices.fillings[owner].tail.clone() {
            Some((block, tail)) if tail.len() >= min_len => (allocator.pool.share(block), tail),
            _ => self.take_block(owner, min_len, promised_bytes.is_some())?,
        };
        if let Some(step_bytes) = self.window_step_bytes(owner) {
            let whole = if min_len < wanted_len { min_len.max(MIN_PART_BYTES) } else { min_len };
            slice.end = slice.end.min(slice.start + step_bytes.max(whole));
        }
        self.slices.open(&mut self.allocator, target, block, slice.start);
        self.allocator.pool.release(block);
        self.report_use();
        Ok(slice)
    }

    /// Gives `owner` a new block. It becomes the tail, unless it is meant for one claim of `len` bytes.
    fn take_block(
        &mut self,
        owner: usize,
        len: usize,
        promised: bool,
    ) -> Result<(Block, Range<usize>), Stall> {
        let Self { slices, allocator, config, .. } = self;
        slices.drop_tail(allocator, owner);
        let block = allocator.take_block(owner, &slices.recipients, len, promised)?;
        let mut range = allocator.pool.range(block);
        let usual_bytes = config.buffer_bytes.max(allocator.pool.buffer_bytes(owner));
        let is_oversized = block.is_floating() && range.len() >= usual_bytes + UNIT_BYTES;
        if block.is_spare() {
            range.end = range.start + len;
        } else if !is_oversized || (promised && len <= config.overdraft_bytes) {
            slices.set_tail(allocator, owner, block, range.clone());
        }
        self.clear(block, range.clone(), owner);
        Ok((block, range))
    }

    /// Under a small window, small slices let the reader free its backlog in steps.
    fn window_step_bytes(&self, owner: usize) -> Option<usize> {
        let Slices { recipients, fillings, shared, .. } = &self.slices;
        let window = recipients.iter().filter_map(|&it| shared.rings[it].ring.window()).min()?;
        let overdrawn = recipients.iter().filter(|&&it| !self.allocator.is_under_limit(it, owner, 0));
        let promises = overdrawn.map(|&it| fillings[it].promised_bytes);
        Some(
            promises
                .fold(window.min(1 << 30) as usize / BUSY_BUFFERS, usize::max)
                .max(256)
                .next_multiple_of(64),
        )
    }

    /// Selects the recipients of an event, and takes a block if it has a body of `len` bytes.
    fn find_room_for_event(
        &mut self,
        owner: usize,
        len: usize,
        room: EventRoom,
    ) -> Result<Option<Block>, Stall> {
        let Self { slices, allocator, config, .. } = self;
        let leave_slots = match room {
            EventRoom::Ordinary => config.reserved_slots,
            EventRoom::Reserved => 2,
            EventRoom::AfterData => 1,
            EventRoom::Last => 0,
        };
        slices.select_recipients(allocator, owner, |allocator, _, it| allocator.has_slot(it, leave_slots))?;
        if len == 0 {
            return Ok(None);
        }
        let mut block = allocator.take_event_block(owner, &slices.recipients, len, room);
        if block.is_err() && slices.fillings[owner].tail.as_ref().is_some_and(|(it, _)| it.is_exclusive()) {
            slices.drop_tail(allocator, owner);
            block = allocator.take_event_block(owner, &slices.recipients, len, room);
        }
        block.map(Some)
    }

    /// Whether a record of `subpartition`'s average size fits within its share. If not, a release
    /// by its own reader will change that.
    fn has_buffer(&mut self, subpartition: usize) -> bool {
        let Self { slices, allocator, .. } = self;
        let (sealed, open) =
            (slices.shared.rings[subpartition].sealed.load(), slices.open_cursor(subpartition));
        let records = (sealed.records + u64::from(open.count())).max(1);
        let len = ((sealed.bytes + open.len() as u64) / records).max(1) as usize;
        slices.unfilled(subpartition).len() >= len || allocator.has_block(subpartition, len) || {
            // A reader can release only what is sealed.
            slices.close(allocator, subpartition);
            allocator.has_block(subpartition, len)
        }
    }

    /// Adds `by`, the bytes and records of a commit, to the cursor of a single-use slice, and seals it.
    #[cold]
    fn seal_with(&mut self, by: u64, remaining: u32) {
        self.slices.seal_recipients(&mut self.allocator, by, remaining);
    }

    /// Clears what `owner` may not find in `range`, the usable part of the `block` that it has just taken.
    fn clear(&mut self, block: Block, range: Range<usize>, owner: usize) {
        if self.clearing.as_mut().is_some_and(|clearing| clearing.on_taken(block, &range, owner)) {
            self.zero(range);
        }
    }

    fn zero(&mut self, range: Range<usize>) {
        self.claim_single(Target::All, self.address(range.start), range.len()).bytes().fill(0);
    }

    fn report_use(&self) {
        self.shared().used_bytes.store(self.allocator.pool.used_bytes() as u64, Relaxed);
    }

    #[inline(always)]
    fn address(&self, offset: usize) -> *mut u8 {
        self.shared().memory.payload.as_ptr().wrapping_add(offset)
    }
}
