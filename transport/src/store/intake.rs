//! A store's side of its writer: it is the reader of every subpartition, and stages what it reads.

use std::collections::VecDeque;
use std::sync::Arc;

use tidegate_shm::{Chunk, DATA, Doorbell, MAX_SLOTS, Reader, ReadySet, Signal};

use super::announcer::Announcer;
use super::format::CHUNK_BYTES;
use super::live::LivePool;
use super::mark::{ChunkRest, Mark, span};
use super::staging::Staging;
use crate::channel::EndReason;
use crate::proto::Fault;
use crate::{Error, ErrorExt, Peer, PublishedPartition, Result, Transport};

/// The most chunks that are taken from one ring before the next has its turn.
const TURN_CHUNKS: usize = 8;
/// After so many rounds, all that the rings held before them is staged. Each slot is one chunk, and the
/// factor leaves room for a round that had begun and for a slot that is read in parts.
pub(super) const DRAINING_ROUNDS: usize = 2 * MAX_SLOTS / TURN_CHUNKS;

struct IntakeRing {
    reader: Reader,
    is_queued: bool,
}

/// Why [`Intake::take`] stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Taken {
    /// Every ring is empty, and has asked for a signal.
    All,
    /// Each ring has had a whole turn, and some have more.
    Some,
    /// The batch is full. The next call goes on with the same turn.
    Full,
}

pub(super) struct Intake {
    partition: Arc<PublishedPartition>,
    pub(super) live: Option<LivePool>,
    alignment: usize,
    ready: Arc<ReadySet>,
    rings: Box<[IntakeRing]>,
    queue: VecDeque<u32>,
    /// The current chunk of the first ring in the queue, and the mark before it, if it is not all staged.
    unfinished: Option<(Chunk, Mark)>,
    /// The chunks that this ring has given in its turn.
    turn_chunks: usize,
    /// The turns that are left of the current round.
    round_turns: usize,
    open_subpartitions: usize,
}

impl Intake {
    pub(super) fn new(partition: Arc<PublishedPartition>, alignment: usize, ends: &[Mark]) -> Result<Self> {
        let count = partition.subpartitions.len();
        let ready =
            Arc::new(ReadySet::new(count).map_err(|error| Error::os("open a stored partition", &error))?);
        let peer = Arc::new(Peer { name: "the store".into(), transport: Transport::Thread });
        let ring = |subpartition| {
            let signal =
                Signal::new(&ready, subpartition).expect("the set has an entry for each subpartition");
            let lease = partition.writer.lend(subpartition, signal).expect("nobody else knows the partition");
            let _ = partition.subpartitions[subpartition].consumer.set(peer.clone());
            IntakeRing { reader: lease.read(()), is_queued: true }
        };
        let (rings, queue) = ((0..count).map(ring).collect(), (0..count as u32).collect());
        Ok(Self {
            live: LivePool::new(&partition, ends),
            partition,
            alignment,
            ready,
            rings,
            queue,
            unfinished: None,
            turn_chunks: 0,
            round_turns: 0,
            open_subpartitions: count,
        })
    }

    /// Rung when a ring that was empty is flushed.
    pub(super) fn doorbell(&self) -> &Arc<Doorbell> {
        self.ready.doorbell()
    }

    /// Whether the last event of every subpartition has been staged.
    pub(super) fn is_complete(&self) -> bool {
        self.open_subpartitions == 0
    }

    /// Gives each ring that has something one turn, and calls `on_staged` for each that gave something.
    #[inline]
    pub(super) fn take(
        &mut self,
        staging: &mut Staging,
        announcer: &mut Announcer,
        mut on_staged: impl FnMut(usize, u64),
    ) -> Result<Taken> {
        self.ready.collect(|subpartition| {
            if !std::mem::replace(&mut self.rings[subpartition].is_queued, true) {
                self.queue.push_back(subpartition as u32);
            }
        });
        if self.round_turns == 0 {
            self.round_turns = self.queue.len();
        }
        while self.round_turns > 0 {
            let subpartition = self.queue[0] as usize;
            let before = staging.end(subpartition).offset;
            let taken = self
                .take_from(subpartition, staging, announcer)
                .map_err(|fault| Error::protocol("its writer", fault))?;
            if staging.end(subpartition).offset > before {
                on_staged(subpartition, staging.end(subpartition).offset - before);
            }
            match taken {
                Taken::Full => return Ok(Taken::Full),
                Taken::Some => self.queue.rotate_left(1),
                Taken::All => {
                    self.rings[subpartition].is_queued = false;
                    self.queue.pop_front();
                }
            }
            (self.round_turns, self.turn_chunks) = (self.round_turns - 1, 0);
        }
        Ok(if self.queue.is_empty() { Taken::All } else { Taken::Some })
    }

    #[inline]
    fn take_from(
        &mut self,
        subpartition: usize,
        staging: &mut Staging,
        announcer: &mut Announcer,
    ) -> Result<Taken, Fault> {
        let reader = &mut self.rings[subpartition].reader;
        for chunks in self.turn_chunks..TURN_CHUNKS {
            // The last event is not released, or the writer would take it for durable.
            if staging.end(subpartition).ending.is_some() {
                return Ok(Taken::All);
            }
            let (head, start) = match self.unfinished.take() {
                Some(unfinished) => unfinished,
                None => match reader.advance().map_err(|corrupt| corrupt.0)? {
                    None if reader.want_signal() => return Ok(Taken::All),
                    None => continue,
                    Some(chunk) => (chunk, *staging.end(subpartition)),
                },
            };
            let chunk = ChunkRest { head, body: reader.bytes(), alignment: self.alignment };
            while staging.end(subpartition).offset < start.offset + span(head) {
                let rest = chunk.after(&start, staging.end(subpartition))?;
                let front = rest.front(staging.end(subpartition), CHUNK_BYTES, u64::MAX)?;
                if !staging.push(subpartition, front, &rest.body[..front.len]) {
                    (self.unfinished, self.turn_chunks) = (Some((head, start)), chunks);
                    return Ok(Taken::Full);
                }
            }
            if head.tag != DATA {
                announcer.observe(subpartition, staging.end(subpartition).offset, head, chunk.body);
            }
            self.open_subpartitions -= usize::from(staging.end(subpartition).ending.is_some());
        }
        Ok(Taken::Some)
    }

    /// Ends the writer's wait: everything is durable, or else `outcome` says why not.
    pub(super) fn conclude(self, outcome: Result<()>) {
        let reason = outcome.map_or_else(EndReason::Broken, |()| EndReason::Finished);
        self.partition.subpartitions.iter().for_each(|status| _ = status.ending.set(reason.clone()));
        if matches!(reason, EndReason::Broken(_)) {
            self.partition.ending.set(reason);
        }
        self.partition.wake_writer();
    }
}
