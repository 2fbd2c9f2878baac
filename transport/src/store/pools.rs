//! The rings through which a store serves the consumers that are not live, and writing chunks to them.
//!
//! A ring has one reader for life. Rings come in pools, each about as large as all the others together. A pool
//! goes when its last consumer has left. A live consumer has a ring set aside, so that a short budget cannot end
//! it when it falls behind. That ring has no buffer until it is written to.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidegate_shm::{
    Chunk, DATA, EXCLUSIVE_BYTES, FlushMode, ReaderStand, ReadySet, Signal, Stall, Target, Writer,
};

use super::format::LogHeader;
use super::mark::{ChunkRest, Mark};
use crate::proto::Fault;
use crate::record::{raw_event, tag};
use crate::{NodeState, PoolRequest, PublishOptions, PublishedPartition, Result};

/// The most rings of a pool.
const POOL_RINGS: usize = 512;

/// One ring of one pool.
#[derive(Clone, Copy)]
pub(super) struct RingId {
    pub(super) pool: u64,
    pub(super) ring: usize,
}

pub(super) struct ServingPool {
    pub(super) writer: Writer,
    pub(super) published: Arc<PublishedPartition>,
    /// The rings before this one have had a consumer.
    used_rings: usize,
    /// Those of them that came back unused.
    unused_rings: Vec<usize>,
    consumers: usize,
    /// The signal of rings whose consumers left before they were attached.
    nobody: Option<Arc<ReadySet>>,
}

#[derive(Default)]
pub(super) struct ServingPools(BTreeMap<u64, ServingPool>);

impl ServingPools {
    #[inline]
    pub(super) fn get(&mut self, id: u64) -> &mut ServingPool {
        self.0.get_mut(&id).expect("a pool stays while it has a consumer")
    }

    pub(super) fn reader_stand(&mut self, id: RingId) -> Option<ReaderStand> {
        self.get(id.pool).writer.shared().reader_stand(id.ring)
    }

    /// A new ring. `consumers` is how many the store has, with the one that it is for. If the log `is_written`
    /// they may move to the writer's pool, which gives a ring up, so they cannot keep records in it.
    pub(super) fn take(
        &mut self,
        node: &NodeState,
        log: &LogHeader,
        consumers: usize,
        is_written: bool,
    ) -> Result<RingId> {
        let has_room = |(&pool, serving): (&u64, &ServingPool)| {
            (serving.used_rings < serving.published.subpartitions.len() || !serving.unused_rings.is_empty())
                .then_some(pool)
        };
        let pool = match self.0.iter().find_map(has_room) {
            Some(pool) => pool,
            None => {
                let mut serving = ServingPool::open(node, log, consumers.min(POOL_RINGS))
                    .or_else(|_| ServingPool::open(node, log, 1))?;
                is_written.then(|| serving.writer.forbid_pins());
                let pool = serving.published.id;
                self.0.insert(pool, serving);
                pool
            }
        };
        let serving = self.get(pool);
        let ring = serving.unused_rings.pop().unwrap_or(serving.used_rings);
        (serving.used_rings, serving.consumers) = (serving.used_rings.max(ring + 1), serving.consumers + 1);
        Ok(RingId { pool, ring })
    }

    /// A ring that `was_used` is ended. Any other goes to the next consumer.
    pub(super) fn give_back(&mut self, id: RingId, was_used: bool) {
        let serving = self.get(id.pool);
        if was_used {
            serving.writer.end(id.ring);
            serving.reclaim_if_unread(id.ring);
        } else {
            serving.unused_rings.push(id.ring);
        }
        serving.consumers -= 1;
        if serving.consumers == 0 {
            self.0.remove(&id.pool);
        }
    }
}

impl ServingPool {
    fn open(node: &NodeState, log: &LogHeader, rings: usize) -> Result<Self> {
        let request = PoolRequest {
            subpartitions: rings,
            shared: false,
            stored: false,
            alignment: log.alignment,
            pool_bytes: None,
            max_claim_bytes: EXCLUSIVE_BYTES,
            overdraft_bytes: 0,
        };
        let writer = request.open(node, &log.name, false, FlushMode::Manual)?;
        writer.shared().drop_signals_with_leases();
        let options = PublishOptions { compression: log.compression, ..Default::default() };
        let published = node.unnamed_partition(&log.name, writer.shared(), options);
        Ok(Self { writer, published, used_rings: 0, unused_rings: Vec::new(), consumers: 0, nobody: None })
    }

    /// A ring that never had a reader would hold what was written to it for the life of the pool. Taking
    /// its lease and dropping that gives it all back.
    fn reclaim_if_unread(&mut self, ring: usize) {
        if self.published.subpartitions[ring].consumer.get().is_none() {
            self.nobody = self.nobody.take().or_else(|| ReadySet::new(1).ok().map(Arc::new));
            let signal = self.nobody.as_ref().and_then(|nobody| Signal::new(nobody, 0));
            drop(signal.and_then(|signal| self.writer.shared().lend(ring, signal)));
        }
    }

    /// Copies as much of `chunk` to `ring` as one claim takes, and describes that much. `at` is the mark
    /// before the chunk.
    #[inline]
    pub(super) fn write(
        &mut self,
        ring: usize,
        at: &Mark,
        chunk: ChunkRest<'_>,
    ) -> Result<Result<Chunk, Stall>, Fault> {
        if chunk.head.tag != DATA {
            return Ok(self
                .write_event(ring, chunk.head.tag, chunk.head.value, chunk.body)
                .map(|()| chunk.head));
        }
        let target = Target::Subpartition(ring);
        let mut front = chunk.front(at, chunk.head.len, u64::MAX)?;
        while at.has_whole_records(front) {
            match self.writer.claim(target, front.len) {
                Ok(mut claim) => {
                    claim.bytes().copy_from_slice(&chunk.body[..front.len]);
                    claim.commit_records(front.records);
                    return Ok(Ok(front));
                }
                // What fits the ring's own buffer never waits for another consumer.
                Err(Stall::NoRun | Stall::Crowded(_)) if front.len > EXCLUSIVE_BYTES => {
                    front = chunk.front(at, EXCLUSIVE_BYTES, u64::MAX)?;
                }
                Err(stall) => return Ok(Err(stall)),
            }
        }
        let mut claim = match self.writer.claim_part(target, front.len) {
            Ok(claim) => claim,
            Err(stall) => return Ok(Err(stall)),
        };
        let part = chunk.front(at, claim.as_slice().len(), u64::MAX)?;
        claim.bytes().copy_from_slice(&chunk.body[..part.len]);
        claim.commit_part(part.value as u32);
        Ok(Ok(part))
    }

    /// This needs no memory, and a slot is always kept for it.
    pub(super) fn fail_without_reason(&mut self, ring: usize) {
        let _ = self.write_event(ring, tag::FAIL, 0, &[]);
    }

    pub(super) fn write_event(&mut self, ring: usize, tag: u8, value: u64, body: &[u8]) -> Result<(), Stall> {
        self.writer.write_event(Target::Subpartition(ring), raw_event(tag, value, body))
    }
}

impl Drop for ServingPool {
    fn drop(&mut self) {
        self.writer.finish();
    }
}
