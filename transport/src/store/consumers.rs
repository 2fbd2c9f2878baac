//! A store's consumers: whose turn it is, and what each of the others waits for.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use tidegate_shm::Doorbell;

use super::pools::ServingPools;
use super::replay::{Pause, Replay, ServedBytes, Sources};
use crate::node::stored::{ReplayRequest, Ticket};
use crate::proto::control::{Input, ReplayRing};
use crate::proto::message::Refusal;
use crate::{NodeState, limits};

/// Carries a store's answer to the node's state machine.
pub type AnswerSender = Box<dyn Fn(Input) + Send>;

/// Each replay is in one of the four lists, by the serial number of its ticket.
pub(super) struct Consumers {
    node: Arc<NodeState>,
    pub(super) answer: AnswerSender,
    replays: HashMap<u64, Replay>,
    runnable: VecDeque<u64>,
    /// For each subpartition, those that wait for the writer.
    caught_up: Box<[Vec<u64>]>,
    /// Those that wait for room in their rings.
    full: Vec<u64>,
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

    pub(super) fn add(&mut self, request: ReplayRequest, sources: &mut Sources<'_>) {
        let most = limits::STORED_CONSUMERS;
        if self.replays.len() >= most {
            let limit = format!("a stored partition has at most {most} consumers at once");
            return self.refuse(request.ticket, Refusal::Limit(limit));
        }
        match Replay::new(request, sources) {
            Ok(replay) => {
                self.replays.insert(request.ticket.serial, replay);
                self.runnable.push_back(request.ticket.serial);
            }
            Err(error) => self.refuse(request.ticket, Refusal::of(&error)),
        }
    }

    pub(super) fn refuse(&self, ticket: Ticket, refusal: Refusal) {
        (self.answer)(Input::Replay(ticket, Err(refusal)));
    }

    /// It stays in `runnable` or `full` until its next turn.
    pub(super) fn remove(&mut self, serial: u64) {
        let Some(replay) = self.replays.remove(&serial) else { return };
        self.caught_up[replay.request.subpartition].retain(|waiting| *waiting != serial);
        self.over.remove(&serial);
        replay.ring.into_iter().for_each(|ring| self.pools.give_back(ring));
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

    /// Gives a turn to those with full rings. True if any of them moved.
    pub(super) fn retry_full(&mut self, sources: &mut Sources<'_>) -> bool {
        let (before, waiting) = (self.served.from_files + self.served.from_memory, self.full.len());
        std::mem::take(&mut self.full).into_iter().for_each(|serial| self.turn(serial, sources));
        self.served.from_files + self.served.from_memory > before || self.full.len() < waiting
    }

    /// Gives a turn to each that is runnable, but to no more than `most`.
    #[inline]
    pub(super) fn run(&mut self, sources: &mut Sources<'_>, most: usize) {
        for _ in 0..self.runnable.len().min(most) {
            self.runnable.pop_front().into_iter().for_each(|serial| self.turn(serial, sources));
        }
    }

    #[inline]
    fn turn(&mut self, serial: u64, sources: &mut Sources<'_>) {
        let count = self.replays.len();
        let Some(replay) = self.replays.get_mut(&serial) else { return };
        let ReplayRequest { ticket, subpartition, .. } = replay.request;
        let pause = replay.turn(sources, &mut self.pools, &mut self.served);
        if (replay.ring.is_some() || matches!(pause, Pause::AtStart(_)))
            && let Some(news) = replay.news(sources)
        {
            (self.answer)(Input::Durable(ticket, news));
        }
        if replay.ring.is_some() && matches!(pause, Pause::Yielded | Pause::Full) {
            replay
                .announcements(sources)
                .into_iter()
                .for_each(|news| (self.answer)(Input::Announce(ticket, news)));
        }
        let error = match pause {
            Pause::Yielded => return self.runnable.push_back(serial),
            Pause::CaughtUp => return self.caught_up[subpartition].push(serial),
            Pause::Full => return self.full.push(serial),
            Pause::Over => return self.over.extend([serial]),
            Pause::Refused(error) => error,
            Pause::AtStart(start) => match self.pools.take(&self.node, &sources.log.header, count) {
                Ok(id) => {
                    replay.ring = Some(id);
                    let ring =
                        ReplayRing { pool: self.pools.get(id.pool).published.clone(), ring: id.ring, start };
                    (self.answer)(Input::Replay(ticket, Ok(ring)));
                    return self.runnable.push_back(serial);
                }
                Err(error) => error,
            },
        };
        self.remove(serial);
        self.refuse(ticket, Refusal::of(&error));
    }

    /// The doorbells that ring when a full ring may have room.
    pub(super) fn doorbells(&mut self) -> Vec<Arc<Doorbell>> {
        let pools = BTreeSet::from_iter(
            self.full.iter().filter_map(|serial| Some(self.replays.get(serial)?.ring?.pool)),
        );
        pools.into_iter().map(|pool| self.pools.get(pool).writer.shared().doorbell().clone()).collect()
    }

    /// Ends every channel with `reason`, without waiting for any consumer.
    pub(super) fn fail_all(&mut self, reason: &str, sources: &mut Sources<'_>) {
        for (serial, mut replay) in std::mem::take(&mut self.replays) {
            match replay.ring {
                None => self.refuse(replay.request.ticket, Refusal::Failed(reason.into())),
                Some(_) if self.over.contains(&serial) => {}
                Some(id) => {
                    replay.fail(reason);
                    replay
                        .news(sources)
                        .inspect(|&news| (self.answer)(Input::Durable(replay.request.ticket, news)));
                    if matches!(replay.turn(sources, &mut self.pools, &mut self.served), Pause::Full) {
                        self.pools.get(id.pool).fail_without_reason(id.ring);
                    }
                }
            }
        }
    }
}
