//! A store's consumers: whose turn it is, and what each of the others waits for.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use tidegate_shm::{Doorbell, ReaderStand};

use super::pools::ServingPools;
use super::replay::{Pause, Replay, ReplayStage, ServedBytes, Sources};
use crate::channel::ExactPosition;
use crate::node::stored::{ReplayRequest, Ticket};
use crate::proto::control::{Input, ReplayRing};
use crate::proto::message::{Message, Refusal};
use crate::record::tag;
use crate::{Error, ErrorExt, ErrorKind, NodeState, Result, limits};

/// Carries a store's answer to the node's state machine.
pub type AnswerSender = Box<dyn Fn(Input) + Send>;

/// Each replay is in one of the four lists, by the serial number of its ticket.
pub(super) struct Consumers {
    node: Arc<NodeState>,
    pub(super) answer: AnswerSender,
    replays: HashMap<u64, Replay>,
    runnable: VecDeque<u64>,
    /// For each subpartition, those that wait for the writer, and those that are live.
    caught_up: Box<[Vec<u64>]>,
    /// Those that wait for room in their rings, and where each one's reader stood before the last try.
    full: Vec<(u64, Option<ReaderStand>)>,
    /// Those that have had their last event.
    over: BTreeSet<u64>,
    pools: ServingPools,
    pub(super) served: ServedBytes,
}

impl Consumers {
    pub(super) fn new(node: Arc<NodeState>, subpartitions: usize, answer: AnswerSender) -> Self {
        Self {
            node,
            answer,
            replays: HashMap::default(),
            runnable: VecDeque::new(),
            caught_up: vec![Vec::new(); subpartitions].into(),
            full: Vec::new(),
            over: BTreeSet::new(),
            pools: ServingPools::default(),
            served: ServedBytes::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.replays.len()
    }

    pub(super) fn has_runnable(&self) -> bool {
        !self.runnable.is_empty()
    }

    /// Takes a new consumer, or one that moves.
    pub(super) fn add(&mut self, request: ReplayRequest, sources: &mut Sources<'_>) {
        let (most, serial, now_ms) =
            (limits::STORED_CONSUMERS, request.ticket.serial, sources.log.segments.files.now_ms());
        if self.replays.len() >= most && !self.replays.contains_key(&serial) {
            let limit = format!("a stored partition has at most {most} consumers at once");
            return self.refuse(request.ticket, Refusal::Limit(limit));
        }
        let mut replay = match Replay::new(request, sources) {
            Ok(replay) => replay,
            Err(error) => {
                self.remove(serial);
                return self.refuse(request.ticket, Refusal::of(&error));
            }
        };
        sources.live.inspect(|pool| replay.moves.keep_place(pool, request.subpartition, now_ms));
        if let Some(earlier) = self.replays.get_mut(&serial) {
            // One that had no ring was live, and has fallen behind.
            earlier.ring.is_none().then(|| replay.moves.restart(now_ms));
            (replay.spare, replay.has_moved) = (earlier.spare.take(), true);
            self.remove(serial);
            self.runnable.retain(|other| *other != serial);
            self.full.retain(|(other, _)| *other != serial);
        }
        self.replays.insert(serial, replay);
        self.runnable.push_back(serial);
    }

    /// A consumer that was offered the writer's pool reads its ring.
    pub(super) fn fill(&mut self, serial: u64, now_ms: u64) {
        let Some(replay) = self.replays.get_mut(&serial) else { return };
        replay.fill();
        replay.has_moved.then(|| replay.moves.restart(now_ms));
        let subpartition = replay.request.subpartition;
        self.wake(subpartition);
    }

    pub(super) fn refuse(&self, ticket: Ticket, refusal: Refusal) {
        (self.answer)(Input::Replay(ticket, Err(refusal)));
    }

    /// It stays in `runnable` or `full` until its next turn.
    pub(super) fn remove(&mut self, serial: u64) {
        let Some(replay) = self.replays.remove(&serial) else { return };
        self.caught_up[replay.request.subpartition].retain(|waiting| *waiting != serial);
        self.over.remove(&serial);
        replay.ring.into_iter().for_each(|ring| self.pools.give_back(ring, true));
        replay.spare.into_iter().for_each(|ring| self.pools.give_back(ring, false));
    }

    /// More of `subpartition` has been staged, or none ever will be.
    #[inline]
    pub(super) fn wake(&mut self, subpartition: usize) {
        self.runnable.extend(self.caught_up[subpartition].drain(..));
    }

    /// More is durable, or no more will be.
    pub(super) fn wake_all(&mut self) {
        (0..self.caught_up.len()).for_each(|subpartition| self.wake(subpartition));
    }

    /// Gives a turn to those with full rings whose readers have moved, as a turn may read and unpack a chunk
    /// before it finds no room. True if any of them went on.
    pub(super) fn retry_full(&mut self, sources: &mut Sources<'_>) -> bool {
        let (before, waiting) = (self.served.from_files + self.served.from_memory, self.full.len());
        for (serial, stood) in std::mem::take(&mut self.full) {
            let Some(replay) = self.replays.get_mut(&serial) else { continue };
            let stands = replay.ring.and_then(|ring| self.pools.reader_stand(ring));
            if stands.is_none() || stands != stood {
                self.turn(serial, stands, sources);
            } else {
                tell(&self.answer, replay, sources, true);
                self.full.push((serial, stood));
            }
        }
        self.served.from_files + self.served.from_memory > before || self.full.len() < waiting
    }

    /// Gives a turn to each that is runnable, but to no more than `most`.
    #[inline]
    pub(super) fn run(&mut self, sources: &mut Sources<'_>, most: usize) {
        for _ in 0..self.runnable.len().min(most) {
            self.runnable.pop_front().into_iter().for_each(|serial| self.turn(serial, None, sources));
        }
    }

    fn turn(&mut self, serial: u64, stands: Option<ReaderStand>, sources: &mut Sources<'_>) {
        let Some(replay) = self.replays.get_mut(&serial) else { return };
        let (ReplayRequest { ticket, subpartition, .. }, now_ms) =
            (replay.request, sources.log.segments.files.now_ms());
        let pause = replay.turn(sources, &mut self.pools, &mut self.served);
        if matches!(pause, Pause::Full | Pause::Over) {
            replay.moves.restart(now_ms);
        }
        let may_move = replay.moves.advance(now_ms);
        if replay.stage != ReplayStage::Seeking || replay.has_moved || matches!(pause, Pause::AtStart(_)) {
            // What lies ahead of a search may lie before the consumer's start.
            let is_behind =
                replay.stage == ReplayStage::Filling && matches!(pause, Pause::Yielded | Pause::Full);
            tell(&self.answer, replay, sources, is_behind || replay.stage == ReplayStage::Live);
        }
        let error = match pause {
            Pause::Yielded => return self.runnable.push_back(serial),
            Pause::CaughtUp => {
                if may_move && replay.stage == ReplayStage::Filling {
                    self.invite(serial, sources, now_ms);
                }
                return self.caught_up[subpartition].push(serial);
            }
            Pause::Full => return self.full.push((serial, stands)),
            Pause::Over => return self.over.extend([serial]),
            // It has read past what was stored, and gets the cause as any open channel does.
            Pause::Refused(error) if replay.has_moved && error.kind() != ErrorKind::NoSuchPosition => {
                Error::new(ErrorKind::ProducerFailed, error.to_string())
            }
            Pause::Refused(error) => error,
            Pause::AtStart(start) => match self.start(serial, start, may_move, sources) {
                Ok(()) => return self.runnable.push_back(serial),
                Err(error) => error,
            },
        };
        self.remove(serial);
        self.refuse(ticket, Refusal::of(&error));
    }

    /// Answers a consumer that has come to its `start` with a ring, and if it `may_move` with the writer's pool.
    fn start(
        &mut self,
        serial: u64,
        start: ExactPosition,
        may_move: bool,
        sources: &Sources<'_>,
    ) -> Result<()> {
        let count = self.replays.len();
        let replay = self.replays.get_mut(&serial).expect("it has just had a turn");
        let ReplayRequest { ticket, subpartition, .. } = replay.request;
        let take = || self.pools.take(&self.node, &sources.log.header, count, sources.live.is_some());
        let id = replay.spare.map_or_else(take, Ok)?;
        let live = sources
            .live
            .filter(|_| may_move)
            .and_then(|pool| pool.offer(&self.node, subpartition, &replay.at));
        (replay.stage, replay.spare) = (ReplayStage::Live, Some(id));
        live.is_none().then(|| replay.fill());
        let pool = self.pools.get(id.pool).published.clone();
        (self.answer)(Input::Replay(ticket, Ok(ReplayRing { pool, ring: id.ring, start, live })));
        Ok(())
    }

    /// Ends the ring of a consumer that has caught up, if it can go on in the writer's pool.
    fn invite(&mut self, serial: u64, sources: &Sources<'_>, now_ms: u64) {
        let count = self.replays.len();
        let replay = self.replays.get_mut(&serial).expect("it has just had a turn");
        let (Some(pool), Some(staging), Some(id)) = (sources.live, sources.staging, replay.ring) else {
            return;
        };
        let subpartition = replay.request.subpartition;
        // It has all that is staged, unless that is an ending.
        if pool.offer(&self.node, subpartition, staging.end(subpartition)).is_none() {
            return;
        }
        replay.moves.restart(now_ms);
        replay.spare =
            replay.spare.or_else(|| self.pools.take(&self.node, &sources.log.header, count, true).ok());
        if replay.spare.is_some() && self.pools.get(id.pool).write_event(id.ring, tag::LAPPED, 0, &[]).is_ok()
        {
            replay.moves.keep_place(pool, subpartition, now_ms);
            replay.stage = ReplayStage::Live;
        }
    }

    /// The doorbells that ring when a full ring may have room.
    pub(super) fn doorbells(&mut self) -> Vec<Arc<Doorbell>> {
        let pools = BTreeSet::from_iter(
            self.full.iter().filter_map(|(serial, _)| Some(self.replays.get(serial)?.ring?.pool)),
        );
        pools.into_iter().map(|pool| self.pools.get(pool).writer.shared().doorbell().clone()).collect()
    }

    /// Ends every channel with `reason`, without waiting for any consumer.
    pub(super) fn fail_all(&mut self, reason: &str, sources: &mut Sources<'_>) {
        for (serial, mut replay) in std::mem::take(&mut self.replays) {
            if replay.stage == ReplayStage::Seeking {
                self.refuse(replay.request.ticket, Refusal::Failed(reason.into()));
            } else if !self.over.contains(&serial) {
                // One that was offered the writer's pool may have taken its ring. A live one will ask again.
                replay.fill();
                replay.fail(reason);
                tell(&self.answer, &mut replay, sources, false);
                if let (Pause::Full, Some(id)) =
                    (replay.turn(sources, &mut self.pools, &mut self.served), replay.ring)
                {
                    self.pools.get(id.pool).fail_without_reason(id.ring);
                }
            }
        }
    }
}

/// Sends a consumer what is new of the disk, and if it `may_be_behind` the barriers that lie ahead of it.
fn tell(answer: &AnswerSender, replay: &mut Replay, sources: &Sources<'_>, may_be_behind: bool) {
    let Ticket { connection, channel, .. } = replay.request.ticket;
    let send = |message| answer(Input::Tell(connection, message));
    replay.news(sources).into_iter().for_each(|durability| send(Message::Durable { channel, durability }));
    if may_be_behind {
        replay
            .announcements(sources)
            .into_iter()
            .for_each(|announcement| send(Message::Announce { channel, announcement }));
    }
}
