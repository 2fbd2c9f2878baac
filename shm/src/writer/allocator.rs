//! Chooses the block for a new slice or an event, or else the reader that the writer must wait for. It
//! knows what each reader holds, and takes back what they have released.

use std::collections::VecDeque;
use std::sync::Arc;

use super::backlog::Backlog;
use super::{SharedWriter, Stall};
use crate::buffer::pool::{Block, EXCLUSIVE_BYTES, EventRoom, Pool};
use crate::{MIN_PART_BYTES, PoolConfig, UNIT_BYTES};

/// How many subpartitions a sweep visits before the pool grows or the exclusive buffer is used. The
/// limit keeps thousands of stalled subpartitions from adding to the cost of each buffer.
const QUICK_SWEEP: usize = 16;

/// Keeps a detached claim's block out of use, and its pool mapped and charged.
pub(super) type BlockHold = Arc<Arc<SharedWriter>>;

pub(super) struct Allocator {
    shared: Arc<SharedWriter>,
    config: PoolConfig,
    pub(super) pool: Pool,
    pub(super) backlogs: Box<[Backlog]>,
    /// The subpartitions whose readers hold blocks. A *sweep* visits them in turn for released ones.
    sweep: VecDeque<usize>,
    /// The subpartitions that were found to have lost their readers, and whose slices may still be open.
    pub(super) newly_closed: Vec<usize>,
    /// A floating block that is kept for the next overdraft while readers hold both overdraft blocks.
    standby: Option<Block>,
    /// The block of the last claim that was detached, until it returns to the pool.
    detached: Option<(Block, BlockHold)>,
}

impl Allocator {
    pub(super) fn new(config: PoolConfig, shared: Arc<SharedWriter>) -> Self {
        let regions = shared.clone();
        Self {
            pool: Pool::new(
                &config,
                shared.loan.clone(),
                Box::new(move |range| regions.commit_payload(range)),
            ),
            backlogs: (0..config.subpartitions).map(|_| Backlog::new(config.slots)).collect(),
            sweep: VecDeque::with_capacity(config.subpartitions),
            newly_closed: Vec::new(),
            standby: None,
            detached: None,
            shared,
            config,
        }
    }

    /// `subpartition`'s reader holds one more slot.
    pub(super) fn push(&mut self, subpartition: usize, block: Option<Block>, data_bytes: u32) {
        let backlog = &mut self.backlogs[subpartition];
        backlog.push(block, data_bytes);
        if !std::mem::replace(&mut backlog.in_sweep, true) {
            self.sweep.push_back(subpartition);
        }
    }

    /// Returns what `subpartition`'s reader has released to the pool.
    pub(super) fn reclaim(&mut self, subpartition: usize) {
        if self.config.is_shared {
            // A shared one keeps its slots until they are trimmed.
            return;
        }
        let backlog = &mut self.backlogs[subpartition];
        let was_open = backlog.is_open();
        if self.config.subscribers > 0 {
            super::trim::drop_released(&self.shared, subpartition, backlog, &mut self.pool);
        } else {
            backlog.reclaim(&self.shared.rings[subpartition], &mut self.pool);
        }
        if was_open && !backlog.is_open() {
            self.newly_closed.push(subpartition);
        }
    }

    /// Nothing more is written to `subpartition`, so no write may wait for what its reader still holds.
    pub(super) fn write_off(&mut self, subpartition: usize) {
        self.reclaim(subpartition);
        self.backlogs[subpartition].blocks().for_each(|block| self.pool.strand(block));
    }

    /// Whether `subpartition` has a free slot, and `leave_slots` more.
    pub(super) fn has_slot(&self, subpartition: usize, leave_slots: usize) -> bool {
        self.backlogs[subpartition].slots() + leave_slots < self.config.slots
    }

    /// Whether `subpartition`'s backlog is below both its reader's window and the pool's limit, for
    /// `owner`'s claim of `len` bytes.
    pub(super) fn is_under_limit(&self, subpartition: usize, owner: usize, len: usize) -> bool {
        let backlog_bytes = self.backlogs[subpartition].data_bytes;
        self.shared.rings[subpartition].ring.window().is_none_or(|bytes| (backlog_bytes as u64) < bytes)
            && self.pool.admits(backlog_bytes, owner, len)
    }

    /// Whether `subpartition`'s own backlog would let it open another slice.
    pub(super) fn lacks_only_a_block(&self, subpartition: usize) -> bool {
        self.has_slot(subpartition, self.config.reserved_slots)
            && self.is_under_limit(subpartition, subpartition, 0)
    }

    /// The subpartition whose reader holds the most data, or with `events` the most bodies of events.
    pub(super) fn largest_holder(&self, events: bool) -> Option<usize> {
        let held = |&subpartition: &usize| {
            let backlog = &self.backlogs[subpartition];
            if events { backlog.event_bodies } else { backlog.data_bytes }
        };
        self.sweep.iter().copied().max_by_key(held).filter(|subpartition| held(subpartition) > 0)
    }

    /// A block of at least `len` bytes for `owner`, whose claim goes to `recipients`. `promised` says that
    /// the claim lies within an overdraft.
    ///
    /// In order, it tries a floating buffer that has been used, one for which the pool grows, the exclusive
    /// buffer, a block that was promised, the spare, and a replacement for one of those that is stranded.
    pub(super) fn take_block(
        &mut self,
        owner: usize,
        recipients: &[usize],
        len: usize,
        promised: bool,
    ) -> Result<Block, Stall> {
        self.reclaim_detached();
        let backlogged = recipients.iter().copied().find(|&it| self.backlogs[it].data_bytes > 0);
        let guaranteed = len <= self.config.max_claim_bytes.max(MIN_PART_BYTES);
        let no_other_way = len > EXCLUSIVE_BYTES && backlogged.is_none();
        let reuse = |this: &mut Self| {
            this.pool.reuse_floating(owner, this.pool.grant(owner, len, no_other_way)?.max(len))
        };
        let grow =
            |this: &mut Self| this.pool.take_floating(owner, len, this.pool.grant(owner, len, no_other_way)?);
        let any = |this: &mut Self| {
            grow(this)
                .or_else(|| this.pool.take_exclusive(owner, len))
                .or_else(|| promised.then(|| this.take_promised(owner, len))?)
                .or_else(|| {
                    (guaranteed && len > EXCLUSIVE_BYTES).then(|| this.pool.take_spare(owner, len))?
                })
        };
        // A subpartition that keeps its buffers takes turns with two. Among many, if those are of the smallest
        // size, its exclusive buffer is one of them.
        let keep = |this: &mut Self| {
            let is_second = this.config.has_many_subpartitions()
                && this.config.buffer_bytes <= UNIT_BYTES
                && owner < this.backlogs.len()
                && this.pool.holds_floating(owner);
            let exclusive = is_second.then(|| this.pool.take_exclusive(owner, len)).flatten();
            exclusive.or_else(|| reuse(this)).or_else(|| grow(this))
        };
        // A target with a backlog is woken by its own reader, so it need not look at every sibling.
        let sweep = if backlogged.is_some() { 0 } else { usize::MAX };
        let block = (self.pool.keeps_owner(len).then(|| keep(self)).flatten())
            .or_else(|| self.take_or_sweep(QUICK_SWEEP, reuse))
            .or_else(|| self.take_or_sweep(sweep, any))
            .or_else(|| (guaranteed && backlogged.is_none()).then(|| self.take_replacement(owner, len))?);
        // A claim above the guaranteed size waits only for the target's own readers: the other blocks
        // may be open or pinned, and so never come back.
        match (block, backlogged, self.pool.commit_error) {
            (Some(block), ..) => Ok(block),
            // A sweep has emptied the backlog, so no release is left to ring the doorbell.
            (_, Some(subpartition), _) if self.backlogs[subpartition].data_bytes == 0 => {
                self.take_block(owner, recipients, len, promised)
            }
            (_, Some(subpartition), _) => Err(Stall::Full(subpartition)),
            (.., Some(errno)) => Err(Stall::NoMemory(errno as i32)),
            _ if len <= EXCLUSIVE_BYTES => Err(Stall::Full(recipients[0])),
            _ if guaranteed => Err(Stall::Crowded(recipients[0])),
            _ => Err(Stall::NoRun),
        }
    }

    /// Only a subscriber strands a subpartition's own exclusive buffer. Else what fits there needs no replacement.
    fn take_replacement(&mut self, owner: usize, len: usize) -> Option<Block> {
        (len > EXCLUSIVE_BYTES || owner == self.backlogs.len() || self.config.subscribers > 0)
            .then(|| self.pool.take_replacement(owner, len))?
    }

    /// A block for a promised claim that its owner's share does not allow.
    fn take_promised(&mut self, owner: usize, len: usize) -> Option<Block> {
        self.pool.take_floating(owner, len, len).or_else(|| {
            (len <= self.config.overdraft_bytes).then_some(())?;
            let standby = self.standby.take().inspect(|&block| self.pool.transfer(block, owner));
            standby.or_else(|| self.pool.take_overdraft(owner))
        })
    }

    /// A block for the body of an event. All subpartitions share the room for events. When that is taken, a
    /// body that fits the exclusive buffer goes where `owner`'s data would, and waits for no sibling's reader.
    pub(super) fn take_event_block(
        &mut self,
        owner: usize,
        recipients: &[usize],
        len: usize,
        room: EventRoom,
    ) -> Result<Block, Stall> {
        let is_one_of_many = owner < self.backlogs.len() && self.backlogs.len() > 1;
        let shared_room = if room == EventRoom::Last && is_one_of_many { EventRoom::Ordinary } else { room };
        let shared = |this: &mut Self| this.pool.take_event(len, shared_room);
        let own = |this: &mut Self| {
            let granted = len <= EXCLUSIVE_BYTES
                && (room != EventRoom::Ordinary || this.pool.grant(owner, len, false).is_some());
            let floating = granted.then(|| this.pool.take_floating(owner, len, len)).flatten();
            floating.or_else(|| this.pool.take_exclusive(owner, len))
        };
        self.take_or_sweep(QUICK_SWEEP, shared)
            .or_else(|| self.take_or_sweep(usize::MAX, |this| shared(this).or_else(|| own(this))))
            .or_else(|| {
                let has_none = recipients.iter().all(|&it| self.backlogs[it].event_bodies == 0);
                has_none.then(|| self.take_replacement(owner, len))?
            })
            .ok_or_else(|| match self.pool.commit_error {
                Some(errno) => Stall::NoMemory(errno as i32),
                None if owner < self.backlogs.len() && len <= EXCLUSIVE_BYTES => Stall::Full(owner),
                None => Stall::Crowded(recipients[0]),
            })
    }

    /// Whether `subpartition` could take a block for a record of `len` bytes within its share.
    pub(super) fn has_block(&mut self, subpartition: usize, len: usize) -> bool {
        let has = |this: &mut Self| {
            let is_empty = this.backlogs[subpartition].slots() == 0;
            let has_own = this.pool.grant(subpartition, len, false).is_some()
                || ((len <= EXCLUSIVE_BYTES || is_empty) && this.pool.is_exclusive_free(subpartition));
            // A lapped subscriber may hold the exclusive buffer for any time.
            has_own.then_some(()).or_else(|| {
                let block = (is_empty && this.config.subscribers > 0)
                    .then(|| this.take_replacement(subpartition, len))?;
                block.map(|block| this.pool.release(block))
            })
        };
        self.take_or_sweep(QUICK_SWEEP, has).is_some()
    }

    /// Makes sure that one block is free for the whole of `subpartition`'s overdraft. It does not count free
    /// bytes, which may be scattered. The writer takes that block only if it gets no other.
    pub(super) fn hold_overdraft(&mut self, subpartition: usize) -> Result<(), Stall> {
        let (len, owner) = (self.config.overdraft_bytes, self.backlogs.len());
        let hold = |this: &mut Self| {
            if this.pool.has_overdraft() {
                this.drop_standby();
                return Some(());
            }
            this.standby = this.standby.or_else(|| this.pool.take_floating(owner, len, len));
            (this.standby.is_some() || (len <= EXCLUSIVE_BYTES && this.pool.is_exclusive_free(subpartition)))
                .then_some(())
        };
        if self.take_or_sweep(usize::MAX, hold).is_some() {
            return Ok(());
        }
        if self.backlogs[subpartition].data_bytes > 0 {
            return Err(Stall::Full(subpartition));
        }
        self.standby = self.pool.take_replacement(owner, len);
        self.standby.map(drop).ok_or(match self.pool.commit_error {
            Some(errno) => Stall::NoMemory(errno as i32),
            None => Stall::Crowded(subpartition),
        })
    }

    pub(super) fn drop_standby(&mut self) {
        self.standby.take().into_iter().for_each(|block| self.pool.release(block));
    }

    /// Whether `block` may be held for any time. That takes a floating block, as the others guarantee
    /// progress. Only one is held at a time, so that a caller who keeps every claim does not drain the pool.
    pub(super) fn can_detach(&self, block: Block) -> bool {
        block.is_floating() && self.detached.as_ref().is_none_or(|(_, hold)| Arc::strong_count(hold) == 1)
    }

    /// Keeps `block` out of use until the hold is dropped.
    pub(super) fn detach(&mut self, block: Block) -> BlockHold {
        self.reclaim_detached();
        let hold = Arc::new(self.shared.clone());
        self.detached = Some((self.pool.share(block), hold.clone()));
        hold
    }

    fn reclaim_detached(&mut self) {
        // `get_mut` acquires the holder's last writes, which the drop of its `Arc` released.
        if let Some((block, _)) = self.detached.take_if(|(_, hold)| Arc::get_mut(hold).is_some()) {
            self.pool.release(block);
        }
    }

    /// Tries `take`, and then again after reclaiming from up to `subpartitions` subpartitions.
    fn take_or_sweep<T>(&mut self, subpartitions: usize, take: impl Fn(&mut Self) -> Option<T>) -> Option<T> {
        take(self).or_else(|| {
            let count = Some(subpartitions.min(self.sweep.len())).filter(|&count| count > 0)?;
            for _ in 0..count {
                let subpartition = self.sweep.pop_front()?;
                self.reclaim(subpartition);
                let backlog = &mut self.backlogs[subpartition];
                backlog.in_sweep = !backlog.holds_nothing();
                self.sweep.extend(backlog.in_sweep.then_some(subpartition));
            }
            take(self)
        })
    }
}
