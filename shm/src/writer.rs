//! The writer's work per buffer: opening a slice of the pool on a lane, and sealing it.
//!
//! A *slice* is the part of a block that one slot names. A note, or a switch between one lane and
//! all, seals the slice but not its block: the next slice carries on in the block's *tail*.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::ledger::Ledger;
use crate::pool::{Block, HOME_BYTES, Pool};
use crate::ring::{Cursor, DATA, Slot};
use crate::source::Lane;
use crate::{Claim, FlushMode, LaneState, Memory, NoteRoom, Shape, Source};

/// Lanes looked at for free buffers before a lane settles for its home buffer.
const QUICK_SWEEP_LANES: usize = 16;
/// The slices that a reader's window is cut into.
const WINDOW_STEPS: usize = 4;
/// The least that a part of a spanning record is worth a slot for.
const MIN_PART_BYTES: usize = 1024;

/// Where a claim or a note goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// One lane.
    Lane(usize),
    /// Every lane that is still open, from one copy of the bytes.
    All,
}

/// Why the writer cannot go on now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// This lane's reader, or a sibling's, must release something first. The doorbell rings then.
    Full(usize),
    /// This lane's reader holds nothing, but its siblings' hold every block that is large enough.
    /// Wait for them, or send the bytes in parts.
    Crowded(usize),
    /// This lane is not [`LaneState::Open`]. For [`Target::All`], no lane is.
    Closed(usize),
    /// No run of that size can be had by waiting. Send the bytes in parts.
    NoRun,
}

/// A slot that is not data. It stays in order with the data, and needs no buffer.
#[derive(Clone, Copy, Debug)]
pub struct Note<'a> {
    /// From 1 to 15.
    pub tag: u8,
    /// Carried only by a note without a body.
    pub value: u64,
    /// At most 32 KiB, or 4 KiB for [`NoteRoom::Last`].
    pub body: &'a [u8],
    /// How much of the reserve it may use.
    pub room: NoteRoom,
}

type Tail = (Block, Range<usize>);

struct Track {
    ledger: Ledger,
    /// The open slice's block and offset.
    open: Option<(Block, usize)>,
    /// Whether the open slice is a broadcast.
    shared: bool,
    in_sweep: bool,
    /// What [`Writer::room`] promised and is not sealed yet. It holds whatever the reader's window.
    promised_bytes: usize,
}

/// The one writer of a pool and its lanes.
pub struct Writer {
    pub(crate) lanes: Arc<[Lane]>,
    pub(crate) source: Arc<Source>,
    shape: Shape,
    pool: Pool,
    tracks: Box<[Track]>,
    /// The unused end of each lane's current block, then that of the broadcasts.
    tails: Box<[Option<Tail>]>,
    /// Lanes whose readers hold something.
    sweep: VecDeque<usize>,
    /// The lanes that the last claim or note went to. They all have the open broadcast slice.
    pub(crate) audience: Vec<usize>,
    /// The audience's slice is a run or the spare, which serves one claim.
    single_use: bool,
    /// That slice, until it is claimed or anything is sealed.
    prepared: Option<(Target, Range<usize>)>,
    broadcast: Range<usize>,
    pub(crate) broadcast_used: usize,
}

impl Writer {
    /// The largest claim. A larger record goes in parts.
    pub const MAX_CLAIM_BYTES: usize = Cursor::MAX_LEN;

    /// Allocates the regions of `shape`.
    pub fn create(shape: Shape, mode: FlushMode) -> io::Result<Self> {
        assert!(
            shape.buffer_bytes / 4 <= Cursor::MAX_COUNT && shape.max_claim_bytes <= Self::MAX_CLAIM_BYTES
        );
        assert!(shape.reserved_slots >= 2 && shape.reserved_slots < shape.slots);
        let (memory, regions) = Memory::create(&shape)?;
        let source = Arc::new(Source::new(memory, regions, mode));
        let track = |_| Track {
            ledger: Ledger::new(shape.slots),
            open: None,
            shared: false,
            in_sweep: false,
            promised_bytes: 0,
        };
        Ok(Self {
            lanes: source.lanes.clone(),
            source,
            pool: Pool::new(&shape),
            tracks: (0..shape.lanes).map(track).collect(),
            tails: vec![None; shape.lanes + 1].into(),
            sweep: VecDeque::with_capacity(shape.lanes),
            audience: Vec::with_capacity(shape.lanes),
            single_use: false,
            prepared: None,
            broadcast: 0..0,
            broadcast_used: 0,
            shape,
        })
    }

    /// The part that other threads share.
    pub fn source(&self) -> &Arc<Source> {
        &self.source
    }

    /// The lanes that the last note went to, in order.
    pub fn audience(&self) -> &[usize] {
        &self.audience
    }

    /// Makes room for `len` adjacent bytes, in a new slice if the open one is too small.
    pub fn prepare(&mut self, target: Target, len: usize) -> Result<(), Stall> {
        if self.fits(target, len) {
            return Ok(());
        }
        let floating_bytes = self.shape.buffers * self.shape.buffer_bytes;
        if len > self.shape.max_claim_bytes.max(floating_bytes.min(Self::MAX_CLAIM_BYTES)) {
            return Err(Stall::NoRun);
        }
        let slice = self.open(target, len, len)?;
        match target {
            _ if self.single_use => self.prepared = Some((target, slice)),
            Target::Lane(lane) => {
                self.lanes[lane].base.store(self.address(slice.start), Relaxed);
                self.lanes[lane].limit.store(slice.len(), Relaxed);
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

    /// Sends `note` to the whole target, or to none of it.
    pub fn note(&mut self, target: Target, note: Note<'_>) -> Result<(), Stall> {
        assert!((1..16).contains(&note.tag));
        let leave_slots = match note.room {
            NoteRoom::Ordinary => self.shape.reserved_slots,
            NoteRoom::Reserved => 2,
            NoteRoom::AfterData => 1,
            NoteRoom::Last => 0,
        };
        self.gather(target, |writer, lane| writer.has_slot(lane, leave_slots))?;
        let mut slot = Slot { value: note.value, tag: note.tag, ..Slot::default() };
        let mut block = None;
        if !note.body.is_empty() {
            let take = |pool: &mut Pool| pool.take_note(note.body.len(), note.room);
            let taken = self.take_or_sweep(usize::MAX, take).ok_or(Stall::Full(self.audience[0]))?;
            let (offset, len) = (self.pool.range(taken).start, note.body.len());
            self.claim_single(target, self.address(offset), len).bytes().copy_from_slice(note.body);
            (slot.value, slot.len, block) = (offset as u64, len as u32, Some(taken));
        }
        for index in 0..self.audience.len() {
            let block = block.map(|block| self.pool.share(block));
            self.publish(self.audience[index], slot, block);
        }
        block.into_iter().for_each(|block| self.pool.release(block));
        Ok(())
    }

    /// Makes everything committed on `lane` visible to its reader.
    #[inline]
    pub fn flush(&mut self, lane: usize) {
        // Relaxed: only this thread stores the cursor.
        let cursor = Cursor(self.lanes[lane].cursor.load(Relaxed));
        if cursor.len() > 0 {
            self.source.flush(lane, cursor);
        }
    }

    /// Whether `lane` is under its backlog limit, with the overdraft still at hand.
    pub fn room(&mut self, lane: usize) -> Result<(), Stall> {
        self.reclaim(lane);
        if self.tracks[lane].ledger.state != LaneState::Open {
            return Err(Stall::Closed(lane));
        }
        // An overdraft also needs a slot for each of its buffers, and for each step of a window.
        let burst_slots = self.shape.overdraft_bytes.div_ceil(self.shape.buffer_bytes) * 2 + WINDOW_STEPS + 2;
        let leave_slots = (self.shape.reserved_slots + burst_slots).min(self.shape.slots - 1);
        if !self.has_slot(lane, leave_slots) || !self.is_under_limit(lane) {
            return Err(Stall::Full(lane));
        }
        let needed_bytes = self.shape.overdraft_bytes * 2 + self.shape.buffer_bytes;
        let enough =
            self.take_or_sweep(usize::MAX, |pool| (pool.free_floating_bytes() >= needed_bytes).then_some(()));
        // Buffers that are open or pinned do not come back by waiting.
        if enough.is_none() && self.sweep.iter().any(|&lane| self.tracks[lane].ledger.backlog_bytes > 0) {
            return Err(Stall::Full(lane));
        }
        // Relaxed: only this thread stores the cursor.
        let open_bytes = Cursor(self.lanes[lane].cursor.load(Relaxed)).len();
        self.tracks[lane].promised_bytes = open_bytes + self.shape.overdraft_bytes.max(1);
        Ok(())
    }

    /// `lane`'s state, and whether its reader has released every sealed slot.
    pub fn progress(&mut self, lane: usize) -> (LaneState, bool) {
        self.reclaim(lane);
        self.source.used_bytes.store(self.pool.used_bytes() as u64, Relaxed);
        let ledger = &self.tracks[lane].ledger;
        (ledger.state, ledger.all_released(&self.source.outlets[lane]))
    }

    /// Seals every slice, and lets go of the blocks that were being filled.
    pub fn seal_all(&mut self) {
        (0..self.tracks.len()).for_each(|lane| self.seal(lane, 0, 0));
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
            Target::Lane(lane) => self.seal(lane, by, remaining),
            Target::All => {
                (0..self.audience.len()).for_each(|index| self.seal(self.audience[index], by, remaining))
            }
        }
    }

    #[inline(always)]
    fn address(&self, offset: usize) -> *mut u8 {
        self.source.memory.payload.as_ptr().wrapping_add(offset)
    }

    fn has_slot(&self, lane: usize, leave_slots: usize) -> bool {
        self.tracks[lane].ledger.held_slots() + leave_slots < self.shape.slots
    }

    fn is_under_limit(&self, lane: usize) -> bool {
        let window = self.source.outlets[lane].ring.window();
        let limit_bytes = window.map_or(usize::MAX, |bytes| bytes as usize).min(self.shape.backlog_bytes);
        self.tracks[lane].ledger.backlog_bytes < limit_bytes
    }

    /// Seals the target's slices and makes its open lanes the audience, if all are `ready`.
    fn gather(&mut self, target: Target, ready: impl Fn(&Self, usize) -> bool) -> Result<(), Stall> {
        let lanes = match target {
            Target::Lane(lane) => lane..lane + 1,
            Target::All => 0..self.tracks.len(),
        };
        if std::mem::take(&mut self.single_use) {
            // Its claim may have been dropped, and the next one may need its block.
            (0..self.audience.len()).for_each(|index| self.seal(self.audience[index], 0, 0));
        }
        self.broadcast = 0..0;
        self.audience.clear();
        for lane in lanes.clone() {
            self.seal(lane, 0, 0);
            self.reclaim(lane);
            if self.tracks[lane].ledger.state == LaneState::Open {
                if !ready(self, lane) {
                    return Err(Stall::Full(lane));
                }
                self.audience.push(lane);
            }
        }
        if self.audience.is_empty() { Err(Stall::Closed(lanes.start)) } else { Ok(()) }
    }

    /// Opens a slice of at least `min_len` bytes.
    fn open(&mut self, target: Target, min_len: usize, wanted_len: usize) -> Result<Range<usize>, Stall> {
        self.gather(target, |writer, lane| {
            writer.has_slot(lane, writer.shape.reserved_slots)
                && (writer.is_under_limit(lane) || writer.tracks[lane].promised_bytes > 0)
        })?;
        let owner = if let Target::Lane(lane) = target { lane } else { self.tracks.len() };
        let (block, mut slice) = match self.tails[owner].clone() {
            Some((block, tail)) if tail.len() >= min_len => (self.pool.share(block), tail),
            _ => {
                self.drop_tail(owner);
                let block = self.take_block(owner, min_len)?;
                let range = self.pool.range(block);
                if !block.is_spare() && (!block.is_floating() || range.len() == self.shape.buffer_bytes) {
                    self.tails[owner] = Some((self.pool.share(block), range.clone()));
                }
                (block, range)
            }
        };
        // Under a small window, small slices let the reader free its backlog in steps.
        let windows = self.audience.iter().filter_map(|&lane| self.source.outlets[lane].ring.window());
        if let Some(window) = windows.min() {
            let overdrawn = self.audience.iter().filter(|&&lane| !self.is_under_limit(lane));
            let step_bytes = overdrawn
                .map(|&lane| self.tracks[lane].promised_bytes)
                .fold(window.min(1 << 30) as usize / WINDOW_STEPS, usize::max)
                .max(256)
                .next_multiple_of(64);
            let whole = if min_len == wanted_len { min_len } else { MIN_PART_BYTES };
            slice.end = slice.end.min(slice.start + step_bytes.max(whole));
        }
        let slot = Slot { value: slice.start as u64, keepable: block.is_floating(), ..Slot::default() };
        for &lane in &self.audience {
            let track = &mut self.tracks[lane];
            track.open = Some((self.pool.share(block), slice.start));
            track.shared = target == Target::All;
            self.source.outlets[lane].ring.store_slot(track.ledger.next_slot(), slot);
        }
        self.pool.release(block);
        self.source.used_bytes.store(self.pool.used_bytes() as u64, Relaxed);
        self.single_use = self.tails[owner].is_none();
        Ok(slice)
    }

    fn take_block(&mut self, owner: usize, len: usize) -> Result<Block, Stall> {
        let guaranteed = len <= self.shape.max_claim_bytes.max(MIN_PART_BYTES);
        let any = |pool: &mut Pool| {
            pool.take_floating(len).or_else(|| guaranteed.then(|| pool.take_guaranteed(owner, len)).flatten())
        };
        let floating = self.take_or_sweep(QUICK_SWEEP_LANES, |pool| pool.take_floating(len));
        if let Some(block) = floating.or_else(|| self.take_or_sweep(usize::MAX, any)) {
            return Ok(block);
        }
        // For a run, wait only on the target's own readers. The rest may be open or pinned.
        match self.audience.iter().find(|&&lane| self.tracks[lane].ledger.backlog_bytes > 0) {
            Some(&lane) => Err(Stall::Full(lane)),
            None if guaranteed && len > HOME_BYTES => Err(Stall::Crowded(self.audience[0])),
            None if guaranteed => Err(Stall::Full(self.audience[0])),
            None => Err(Stall::NoRun),
        }
    }

    /// Tries `take`, and then again after reclaiming from up to `lanes` lanes.
    fn take_or_sweep<T>(&mut self, lanes: usize, take: impl Fn(&mut Pool) -> Option<T>) -> Option<T> {
        take(&mut self.pool).or_else(|| {
            for _ in 0..lanes.min(self.sweep.len()) {
                let lane = self.sweep.pop_front()?;
                self.reclaim(lane);
                let track = &mut self.tracks[lane];
                track.in_sweep = !track.ledger.holds_nothing();
                if track.in_sweep {
                    self.sweep.push_back(lane);
                }
            }
            take(&mut self.pool)
        })
    }

    fn reclaim(&mut self, lane: usize) {
        self.tracks[lane].ledger.reclaim(&self.source.outlets[lane], &mut self.pool);
        if self.tracks[lane].ledger.state != LaneState::Open && !self.audience_has(lane) {
            self.seal(lane, 0, 0);
            self.drop_tail(lane);
            self.tracks[lane].ledger.reclaim(&self.source.outlets[lane], &mut self.pool);
        }
    }

    /// Whether `lane` is being written to, so that a sweep must leave its slice and tail alone.
    fn audience_has(&self, lane: usize) -> bool {
        self.audience.binary_search(&lane).is_ok()
    }

    fn drop_tail(&mut self, owner: usize) {
        if let Some((block, _)) = self.tails[owner].take() {
            self.pool.release(block);
        }
    }

    /// Seals `lane`'s open slice, if it has one, after committing `by` more.
    fn seal(&mut self, lane: usize, by: u64, remaining: u32) {
        let Some((block, offset)) = self.tracks[lane].open.take() else { return };
        self.prepared = None;
        self.lanes[lane].limit.store(0, Relaxed);
        let cursor = Cursor(self.lanes[lane].cursor.load(Relaxed) + by);
        let Track { shared, ref mut promised_bytes, .. } = self.tracks[lane];
        *promised_bytes = promised_bytes.saturating_sub(cursor.len());
        if shared {
            self.broadcast = 0..0;
        }
        // No later slice of the block may cover what this one committed.
        if let Some((tail_block, tail)) = &mut self.tails[if shared { self.tracks.len() } else { lane }]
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
        self.publish(lane, slot, Some(block));
    }

    /// Fills `lane`'s next slot for good, and flushes.
    fn publish(&mut self, lane: usize, slot: Slot, block: Option<Block>) {
        let (track, outlet) = (&mut self.tracks[lane], &self.source.outlets[lane]);
        outlet.ring.store_slot(track.ledger.next_slot(), slot);
        track.ledger.lend(block, if slot.tag == DATA { slot.len } else { 0 });
        let cursor = Cursor::at_slot(track.ledger.next_slot());
        // Release: the timer's load in `Source::catch_up`.
        self.lanes[lane].cursor.store(cursor.0, Release);
        if slot.tag == DATA {
            for (total, more) in outlet.sealed.iter().zip([slot.len, slot.count, 1]) {
                // Release: `Source::totals`.
                total.store(total.load(Relaxed) + u64::from(more), Release);
            }
            outlet.ring.store_sealed_bytes(outlet.sealed[0].load(Relaxed));
        }
        if !std::mem::replace(&mut track.in_sweep, true) {
            self.sweep.push_back(lane);
        }
        self.source.flush(lane, cursor);
    }
}
