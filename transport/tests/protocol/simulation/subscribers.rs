//! A shared partition whose subscribers join, stall, leave and lose their connections, on every transport.
//! Each must account for every record after its start, and those that yield must never stop the writer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_shm::{
    Chunk, DATA, EventRoom, FlushMode, PoolConfig, PoolLoan, PoolTerms, RawEvent, ReadySet, Stall, Target,
    Writer,
};
use tidegate_transport::proto::control::Input;
use tidegate_transport::record::{self, tag};
use tidegate_transport::{
    Address, ChannelReader, ChannelSpec, Compression, ErrorKind, Position, PublishOptions, RetryPolicy,
    Transport, WhenBehind,
};

use super::network::{Ends, Path, Wire};
use super::node::{Life, Node};
use crate::parts::{SMALL, framed};
use crate::seeds::{self, one_in, size};

const POOL_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
struct Seen {
    records: u64,
    gaps: u64,
    failures: u64,
    ends: u64,
    stalls: u64,
}

fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut payload = vec![number as u8; len.max(8)];
    payload[..8].copy_from_slice(&number.to_le_bytes());
    payload
}

struct Feed {
    writer: Writer,
    records: u64,
    /// For each watermark, which is its own index: the records before it.
    watermarks: Vec<u64>,
    barriers: u64,
    /// What is left of a record that goes in parts.
    rest: Vec<u8>,
}

impl Feed {
    fn new(node: &Node, rng: &mut Rng) -> Self {
        let config = PoolConfig {
            subpartitions: 1,
            subscribers: 128,
            is_shared: true,
            slots: 8 << rng.u32(..4),
            buffers: 1000,
            backlog_bytes: 1 + size(rng, 14),
            ..SMALL
        };
        let (wanted_bytes, base_bytes, paid_bytes) = (POOL_BYTES, POOL_BYTES, POOL_BYTES);
        let terms = PoolTerms { wanted_bytes, base_bytes, paid_bytes, takers: 1, large_record_bytes: 0 };
        let loan = PoolLoan::new(node.state.lender.reserve(POOL_BYTES, 0).unwrap(), terms);
        let writer = Writer::with_loan(config, FlushMode::Manual, loan).unwrap();
        Self { writer, records: 0, watermarks: Vec::new(), barriers: 0, rest: Vec::new() }
    }

    fn event(&mut self, tag: u8, value: u64, body: &[u8], room: EventRoom) -> Result<(), Stall> {
        self.writer.write_event(Target::All, RawEvent { tag, value, body, room })
    }

    fn abandon(&mut self) {
        if !std::mem::take(&mut self.rest).is_empty() {
            self.event(tag::ABANDON, 0, &[], EventRoom::AfterData).unwrap();
        }
    }

    fn write_part(&mut self, rest: &[u8]) -> Result<(), Stall> {
        let mut claim = self.writer.claim_part(Target::Subpartition(0), rest.len())?;
        let (part, rest) = rest.split_at(claim.as_slice().len());
        claim.bytes().copy_from_slice(part);
        claim.commit_part(rest.len() as u32);
        (self.records, self.rest) = (self.records + u64::from(rest.is_empty()), rest.to_vec());
        Ok(())
    }

    fn step(&mut self, rng: &mut Rng) -> Result<(), Stall> {
        match rng.u32(..40) {
            0 => self.abandon(),
            _ if !self.rest.is_empty() => self.write_part(&self.rest.clone())?,
            1 => self.write_part(&framed(&payload(self.records, size(rng, 16)), None, SMALL.alignment))?,
            2..4 => {
                self.event(tag::WATERMARK, self.watermarks.len() as u64, &[], EventRoom::Ordinary)?;
                self.watermarks.push(self.records);
            }
            4 => {
                self.event(
                    tag::BARRIER,
                    0,
                    &payload(self.barriers, 16 + size(rng, 10)),
                    EventRoom::Reserved,
                )?;
                self.barriers += 1;
            }
            5..15 => self.writer.flush(),
            _ => {
                let record = framed(&payload(self.records, size(rng, 10)), None, SMALL.alignment);
                let mut claim = self.writer.claim(Target::Subpartition(0), record.len())?;
                claim.bytes().copy_from_slice(&record);
                claim.commit();
                self.records += 1;
            }
        }
        Ok(())
    }
}

struct Subscriber {
    reader: ChannelReader,
    ready: Arc<ReadySet>,
    when_behind: WhenBehind,
    due: bool,
    is_stalled: bool,
    /// It is checked only at the next turn, so that a buffer reused too early shows.
    current: Option<Chunk>,
    parts: Vec<u8>,
    next: Option<u64>,
    watermark: Option<u64>,
}

impl Subscriber {
    /// False once it has ended.
    fn turn(&mut self, feed: &Feed, seen: &mut Seen) -> bool {
        if let Some(chunk) = self.current.take() {
            self.check(chunk, feed, seen);
            if chunk.tag == tag::END {
                return false;
            }
        }
        self.reader.apply_update();
        while let Some(barrier) = self.reader.announcement().unwrap() {
            let id = u64::from_le_bytes(*barrier.body.first_chunk().unwrap());
            assert!(
                id < feed.barriers && barrier.body == payload(id, barrier.body.len()),
                "a barrier changed"
            );
        }
        match self.reader.advance() {
            Ok(chunk) => self.current = chunk,
            Err(error) => {
                // One that reconnects may find its place gone, unless it skips.
                let is_due = match self.when_behind {
                    WhenBehind::Skip => false,
                    WhenBehind::Fail if error.kind() == ErrorKind::FellBehind => true,
                    _ => error.kind() == ErrorKind::NoSuchPosition && self.reader.handle().peer().is_some(),
                };
                assert!(is_due, "{error}");
                seen.failures += 1;
                return false;
            }
        }
        self.due = self.current.is_some() || !self.reader.want_signal();
        true
    }

    fn check(&mut self, chunk: Chunk, feed: &Feed, seen: &mut Seen) {
        let mut bytes = std::mem::take(&mut self.parts);
        bytes.extend_from_slice(self.reader.bytes());
        match chunk.tag {
            DATA if chunk.value > 0 => self.parts = bytes,
            DATA => {
                let mut rest = &bytes[..];
                for _ in 0..chunk.records {
                    let record = record::split(rest, SMALL.alignment).unwrap();
                    let number = u64::from_le_bytes(*record.payload.first_chunk().unwrap());
                    assert!(record.payload == payload(number, record.payload.len()), "a record changed");
                    assert_eq!(self.next.replace(number + 1).unwrap_or(number), number, "lost or repeated");
                    let watermark = feed.watermarks.partition_point(|&before| before <= number) as u64;
                    assert_eq!(self.watermark, watermark.checked_sub(1), "it has another watermark");
                    (rest, seen.records) = (record.rest, seen.records + 1);
                }
                assert!(rest.is_empty());
                assert_eq!(self.reader.position_less(0, 0).unwrap().records(), self.next);
            }
            tag::GAP => {
                assert_eq!(self.when_behind, WhenBehind::Skip);
                (self.next, seen.gaps) = (self.next.map(|next| next + chunk.value), seen.gaps + 1);
            }
            tag::WATERMARK => self.watermark = Some(chunk.value),
            tag::END => {
                assert!(self.next.is_none_or(|next| next == feed.records), "records are missing at the end");
                seen.ends += 1;
            }
            _ => {}
        }
    }
}

struct World<'a> {
    rng: Rng,
    seen: &'a mut Seen,
    /// The writer's node, one on its host, and one on another.
    nodes: Vec<Node>,
    wires: Vec<Wire>,
    subscribers: Vec<Subscriber>,
    feed: Feed,
    now: Instant,
}

impl World<'_> {
    fn join(&mut self, choices: &[WhenBehind]) {
        let (node, when_behind) = (self.rng.usize(..4).min(2), *self.rng.choice(choices).unwrap());
        let address = ["", "shm://feed", "tcp://127.0.0.1:1"][node].parse().unwrap_or(Address::this_node());
        let start = self.rng.choice([None, Some(Position::OLDEST)]).unwrap();
        let (timeout, backoff) = (Duration::from_secs(1 << 20), Duration::from_millis(1));
        let (initial_backoff, max_backoff) = (backoff, backoff);
        let policy =
            RetryPolicy { timeout, initial_backoff, max_backoff, check: None, reconnect: true, when_behind };
        let channel = ChannelSpec { start, ..ChannelSpec::new(Some(address), "feed", 0) };
        let (ready, mut readers) = self.nodes[node].open_gate_with(vec![channel], policy);
        let (current, parts, next, watermark) = Default::default();
        let (reader, due, is_stalled) = (readers.remove(0), true, false);
        self.subscribers.push(Subscriber {
            reader,
            ready,
            when_behind,
            due,
            is_stalled,
            current,
            parts,
            next,
            watermark,
        });
    }

    /// Everything but the writer has a turn, each at these odds. False if none had anything to do.
    fn round(&mut self, odds: usize, most_bytes: usize) -> bool {
        let Self { rng, seen, nodes, wires, subscribers, feed, now } = self;
        let mut acted = false;
        *now += Duration::from_millis(2);
        for index in 0..nodes.len() {
            acted |= one_in(rng, odds) && nodes[index].run_control(index, wires, *now);
            acted |= one_in(rng, odds) && nodes[index].collect(index, wires, *now);
            if let Some((dial, _)) = nodes[index].dials.pop_first() {
                let transport = if index == 1 { Transport::Shm } else { Transport::Tcp };
                wires.push(Wire::new(nodes, [index, 0], transport, *now, rng));
                nodes[index].post(Input::Dialed(dial, Ok(vec![wires[wires.len() - 1].ids[0]])));
                acted = true;
            }
        }
        for wire in wires.iter_mut() {
            for side in 0..2 {
                acted |= one_in(rng, odds) && wire.send(side, most_bytes);
                acted |=
                    one_in(rng, odds) && wire.receive(side, &mut nodes[wire.nodes[side]], *now, most_bytes);
            }
        }
        for mut subscriber in std::mem::take(subscribers) {
            subscriber.ready.collect(|_| subscriber.due = true);
            let has_turn = subscriber.due && !subscriber.is_stalled && one_in(rng, odds);
            acted |= has_turn;
            if !has_turn || subscriber.turn(feed, seen) {
                subscribers.push(subscriber);
            }
        }
        acted
    }

    fn settle(&mut self) {
        while self.round(1, 1 << 20) || self.round(1, 1 << 20) {}
    }

    fn run(mut self) {
        let may_wait = self.rng.bool();
        let choices = &[WhenBehind::Wait, WhenBehind::Fail, WhenBehind::Skip, WhenBehind::Skip]
            [usize::from(!may_wait)..];
        let compression = if one_in(&mut self.rng, 4) { Compression::Lz4 } else { Compression::None };
        let options = PublishOptions { compression, ..Default::default() };
        let partition = self.nodes[0].state.publish("feed", self.feed.writer.shared(), options).unwrap();
        self.nodes[0].post(Input::Published("feed".into()));
        self.settle();

        let (odds, most_bytes) = (self.rng.usize(1..4), 64 << self.rng.u32(..10));
        for _ in 0..self.rng.usize(..1500) {
            let chosen = self.rng.usize(..self.subscribers.len().max(1));
            match self.rng.u32(..200) {
                0..8 if self.subscribers.len() < 8 => self.join(choices),
                8..10 if !self.subscribers.is_empty() => drop(self.subscribers.swap_remove(chosen)),
                10..20 if !self.subscribers.is_empty() => {
                    self.subscribers[chosen].is_stalled = one_in(&mut self.rng, 3)
                }
                20 if one_in(&mut self.rng, 4) => self.wires.iter_mut().for_each(|wire| {
                    if let Ends::Tcp(_, path) = &mut wire.ends {
                        *path = Path::Reset;
                    }
                }),
                21 => self.settle(),
                _ => {}
            }
            for _ in 0..size(&mut self.rng, 3) {
                if let Err(stall) = self.feed.step(&mut self.rng) {
                    assert!(may_wait && matches!(stall, Stall::Full(_) | Stall::Crowded(_)), "{stall:?}");
                    self.seen.stalls += 1;
                }
            }
            self.round(odds, most_bytes);
        }

        // Once nobody is stalled, nobody stops the writer.
        self.subscribers.iter_mut().for_each(|subscriber| subscriber.is_stalled = false);
        self.feed.writer.seal_all();
        self.settle();
        self.feed.step(&mut self.rng).unwrap();
        self.feed.abandon();
        self.feed.event(tag::END, 0, &[], EventRoom::Last).unwrap();
        self.feed.writer.finish();
        self.settle();
        assert!(self.subscribers.is_empty(), "a subscriber never came to its end");
        assert_eq!(partition.awaited_subscriber(), None);

        let Self { mut nodes, mut wires, now, feed, .. } = self;
        nodes[0].state.end(&partition);
        drop((feed, partition));
        for (index, node) in nodes.iter_mut().enumerate() {
            node.stop(index, &mut wires, now, Life::Stopped);
            while node.run_control(index, &mut wires, now) {}
        }
        nodes.into_iter().for_each(Node::check_all_returned);
    }
}

#[test]
fn every_subscriber_accounts_for_every_record() {
    let mut seen = Seen::default();
    let all = seeds::for_each(80, |mut rng| {
        let mut nodes = Vec::from_iter([0, 0, 1].map(|host| Node::new(host, &mut rng)));
        nodes.iter_mut().for_each(|node| node.life = Life::Running);
        let (feed, wires, subscribers) = (Feed::new(&nodes[0], &mut rng), Vec::new(), Vec::new());
        World { rng, seen: &mut seen, nodes, wires, subscribers, feed, now: Instant::now() }.run();
    });
    println!("{seen:?}");
    let Seen { records, gaps, failures, ends, stalls } = seen;
    assert!(!all || ![records, gaps, failures, ends, stalls].contains(&0), "a situation never arose");
}
