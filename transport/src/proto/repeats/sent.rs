//! The sender's account of what its peer retains.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use crate::channel::ChannelId;
use crate::limits::cost;
use crate::node::sizing::DEFAULT_POOL_BYTES;
use crate::proto::Fault;
use crate::proto::frame::Kind;

/// What the peer is asked to retain. Subscribers that keep up are no further apart than a default pool, and as
/// much again is on its way.
const WINDOW_BYTES: u64 = 2 * *DEFAULT_POOL_BYTES.start() as u64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Retention {
    #[default]
    Off,
    Asked,
    /// The peer retains up to this much.
    On(u64),
}

/// Bytes of a retained body.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Repeat {
    /// Which body, counted from the oldest.
    pub(super) body: u32,
    pub(super) offset: u32,
    pub(in crate::proto) len: usize,
}

impl Repeat {
    pub(in crate::proto) const BYTES: usize = 12;

    pub(in crate::proto) fn cut_to(self, len: usize) -> Self {
        Self { len, ..self }
    }

    pub(in crate::proto) fn encode(self) -> [u8; Self::BYTES] {
        let words = [self.body, self.offset, self.len as u32].map(u32::to_le_bytes);
        words.as_flattened().try_into().expect("it has three words")
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let [body, offset, len] = bytes.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
        Some(Self { body, offset, len: len as usize })
    }
}

/// A *log* is one shared subpartition, and a *position* counts its bytes of data.
#[derive(Default)]
pub(in crate::proto) struct SentBodies {
    retention: Retention,
    /// For each log, how far each of its subscribers has come.
    positions: HashMap<u64, HashMap<ChannelId, u64>>,
    /// The subscribers that are not the first of their log.
    followers: usize,
    /// The log and the position of each retained body, oldest first.
    order: VecDeque<(u64, u64)>,
    /// The number and the size of each.
    bodies: BTreeMap<(u64, u64), (u64, usize)>,
    /// How many were forgotten, and how many of those the peer has yet to be told of.
    forgotten: u64,
    untold: u32,
    retained_bytes: u64,
}

impl SentBodies {
    /// `channel`, a subscriber of `log`, has come to `position`.
    pub(in crate::proto) fn set_position(&mut self, log: u64, channel: ChannelId, position: u64) {
        let subscribers = self.positions.entry(log).or_default();
        self.followers +=
            usize::from(subscribers.insert(channel, position).is_none() && subscribers.len() > 1);
    }

    /// It sends no more data.
    pub(in crate::proto) fn remove(&mut self, log: u64, channel: ChannelId) {
        let Some(subscribers) = self.positions.get_mut(&log) else { return };
        self.followers -= usize::from(subscribers.remove(&channel).is_some() && !subscribers.is_empty());
        if subscribers.is_empty() {
            self.positions.remove(&log);
        }
    }

    pub(in crate::proto) fn on_retaining(&mut self, bytes: u64) -> Result<(), Fault> {
        let was_asked = self.retention == Retention::Asked;
        self.retention = Retention::On(bytes.min(WINDOW_BYTES));
        was_asked.then_some(()).ok_or("it retains frames unasked")
    }

    /// What the peer retains of `log` from `position` on, in one body.
    pub(in crate::proto) fn find(&self, log: u64, position: u64) -> Option<Repeat> {
        let (&(_, start), &(number, len)) = self.bodies.range((log, 0)..=(log, position)).next_back()?;
        let offset = Some(position - start).filter(|&offset| offset < len as u64)?;
        Some(Repeat {
            body: (number - self.forgotten) as u32,
            offset: offset as u32,
            len: len - offset as usize,
        })
    }

    /// How many subscribers are still to come to the `len` bytes at `start`, and are near enough to wait for.
    fn takers(&self, log: u64, start: u64, len: usize) -> impl Iterator<Item = ()> {
        let near = start.saturating_sub(WINDOW_BYTES)..start + len as u64;
        let positions = self.positions.get(&log).into_iter().flat_map(|subscribers| subscribers.values());
        positions.filter(move |position| near.contains(position)).map(drop)
    }

    /// A subscriber is about to send the `len` bytes at its position, `start`. If others will want them too,
    /// this counts them as retained. Send [`SentBodies::take_forgotten`] before the body then.
    pub(in crate::proto) fn retain(&mut self, log: u64, start: u64, len: usize) -> Option<Repeat> {
        let Retention::On(window_bytes) = self.retention else { return None };
        let room_bytes = window_bytes.checked_sub(cost(len))?;
        self.takers(log, start, len).nth(1)?;
        while self.retained_bytes > room_bytes {
            self.forget_oldest();
        }
        self.bodies.insert((log, start), (self.forgotten + self.order.len() as u64, len));
        self.order.push_back((log, start));
        self.retained_bytes += cost(len);
        self.find(log, start)
    }

    fn forget_oldest(&mut self) {
        let oldest = self.order.pop_front().and_then(|key| self.bodies.remove(&key));
        self.retained_bytes -= cost(oldest.expect("a body is retained").1);
        (self.forgotten, self.untold) = (self.forgotten + 1, self.untold + 1);
    }

    pub(in crate::proto) fn take_forgotten(&mut self) -> Option<Kind> {
        (self.untold > 0).then(|| Kind::Forget { bodies: std::mem::take(&mut self.untold) })
    }

    /// The next frame that makes the peer retain what is needed now, and no more.
    #[inline]
    pub(in crate::proto) fn settle(&mut self) -> Option<Kind> {
        match (self.retention, self.followers) {
            (Retention::Off, 0) | (Retention::Asked, _) => None,
            (Retention::Off, _) => {
                self.retention = Retention::Asked;
                Some(Kind::Retain { bytes: WINDOW_BYTES })
            }
            (Retention::On(_), 0) => {
                *self = Self { positions: std::mem::take(&mut self.positions), ..Self::default() };
                Some(Kind::Retain { bytes: 0 })
            }
            (Retention::On(_), _) => {
                while let Some(&(log, start)) = self.order.front()
                    && self.takers(log, start, self.bodies[&(log, start)].1).next().is_none()
                {
                    self.forget_oldest();
                }
                self.take_forgotten()
            }
        }
    }
}
