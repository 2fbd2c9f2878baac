//! Two nodes and one connection, made of the real parts, with no socket and no clock. A seed
//! chooses the set-up and every step. Nobody acts unless signalled, so a lost wake-up is a stream
//! that does not drain.

mod consumer;
mod producer;
mod side;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tidegate_shm::ReadySet;
use tidegate_transport::proto::message::Message;
use tidegate_transport::proto::{Inbound, MIN_CREDIT_BYTES, Outbound};

use crate::parts::{EVENT_OVERDRAFT_BYTES, ready_set, signal};
use crate::seeds::{self, one_in, size};
use consumer::{ChunkSource, Consumer, Ending};
use producer::Producer;
use side::{LIVENESS_TIMEOUT, MOST_CHANNELS, Side};

/// How often the seeds came upon each situation.
#[derive(Debug, Default)]
struct Seen {
    records: usize,
    spanning: usize,
    abandoned: usize,
    kept: usize,
    /// Channels whose barrier overtook data that had too little credit.
    overtaken: usize,
    timed_out: usize,
    /// By [`Ending`].
    endings: [usize; 3],
}

#[test]
fn every_seed_delivers_in_order_and_drains() {
    let mut seen = Seen::default();
    let all = seeds::for_each(300, |rng| World::new(rng, &mut seen).run());
    println!("{seen:?}");
    let counts = [seen.records, seen.spanning, seen.abandoned, seen.kept, seen.overtaken, seen.timed_out];
    assert!(!all || counts.iter().chain(&seen.endings).all(|&count| count > 0), "a situation never arose");
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Network {
    Up,
    /// It forwards nothing, and tells nobody.
    Silent,
    Reset,
}

struct World<'a> {
    rng: Rng,
    seen: &'a mut Seen,
    producers: Vec<Producer>,
    /// A channel's number is its place here.
    consumers: Vec<Consumer>,
    gates: Arc<ReadySet>,
    sides: [Side; 2],
    network: Network,
    now: Duration,
}

impl<'a> World<'a> {
    fn new(mut rng: Rng, seen: &'a mut Seen) -> Self {
        let producers: Vec<_> = (0..rng.usize(1..=3)).map(|_| Producer::new(&mut rng)).collect();
        let mut consumers = Vec::new();
        for (index, producer) in producers.iter().enumerate() {
            consumers.extend(
                (0..producer.config.subpartitions)
                    .map(|subpartition| Consumer::new(index, subpartition, !one_in(&mut rng, 4))),
            );
        }
        let sides = [Side::new(&mut rng), Side::new(&mut rng)];
        let gates = ready_set(MOST_CHANNELS);
        Self { rng, seen, producers, consumers, gates, sides, network: Network::Up, now: Duration::ZERO }
    }

    fn run(mut self) {
        let (steps, io_bits) = (self.rng.usize(..1500), self.rng.u32(3..=20));
        let disconnect_at = one_in(&mut self.rng, 5).then(|| self.rng.usize(..=steps));
        // Each kind of actor is stalled now and then, for many steps on end.
        let mut weights = [1; 5];
        for step in 0..steps {
            if step % 100 == 0 {
                weights = weights.map(|_| [0, 1, 4, 16][self.rng.usize(..4)]);
            }
            if disconnect_at == Some(step) {
                self.network = if self.rng.bool() { Network::Silent } else { Network::Reset };
            }
            let mut lot = self.rng.usize(..=weights.iter().sum::<usize>());
            let actor = weights.iter().position(|&weight| {
                let chosen = lot < weight;
                lot = lot.wrapping_sub(weight);
                chosen
            });
            match actor {
                Some(actor) => {
                    let (index, most_bytes) = (self.rng.usize(..1 << 16), 1 + size(&mut self.rng, io_bits));
                    self.act(actor, index, most_bytes);
                }
                None => self.disturb(),
            }
        }
        self.drain();
    }

    /// One step of one actor of a kind. False if it had nothing to do.
    fn act(&mut self, kind: usize, index: usize, most_bytes: usize) -> bool {
        let producer = index % self.producers.len();
        let acted = match kind {
            0 => self.producers[producer].run(&mut self.rng),
            1 => self.producers[producer].run_timer(),
            2 => self.send(index % 2, most_bytes),
            3 => self.receive(index % 2, most_bytes),
            _ => self.consume(index % self.consumers.len()),
        };
        if acted {
            self.check_conservation();
        }
        acted
    }

    fn disturb(&mut self) {
        let channel = self.rng.usize(..self.consumers.len());
        let (rng, consumer) = (&mut self.rng, &mut self.consumers[channel]);
        match rng.u8(..64) {
            0..8 => consumer.set_paused(one_in(rng, 3)),
            8..12 => consumer.set_window((!one_in(rng, 3)).then(|| size(rng, 20) as u64)),
            12..20 if !consumer.kept.is_empty() => consumer.drop_kept(rng.usize(..consumer.kept.len())),
            20..28 => self.producers[consumer.producer].give_up(),
            28..32 => self.tick(),
            32 if consumer.is_open() && one_in(rng, 3) => self.close(channel, Ending::Cancelled),
            33 if one_in(rng, 3) => self.check_barriers_overtake(),
            34 => self.check_silent_writers(),
            _ => self.open(channel),
        }
    }

    fn open(&mut self, channel: usize) {
        let consumer = &mut self.consumers[channel];
        let (producer, gate) = (&self.producers[consumer.producer], signal(&self.gates, channel));
        let side = &mut self.sides[1 - producer.side];
        consumer.feed = match (&consumer.feed, &mut side.connection) {
            (ChunkSource::Unopened, _) if !consumer.is_remote => ChunkSource::Local(
                producer.writer.shared().lend(consumer.subpartition, gate).unwrap().read(()),
                None,
            ),
            (ChunkSource::Unopened, None) => ChunkSource::Over(Ending::PeerLost),
            (ChunkSource::Unopened, Some(connection)) => {
                let share = side.gates[channel % side.gates.len()].clone();
                let (inbound, receiver) =
                    Inbound::new(gate, signal(&side.ready, channel), share, side.pins.clone());
                let (channel, partition) = (channel as u64, String::new());
                connection.add_inbound(channel, inbound);
                connection.send_message(&Message::Open {
                    channel,
                    partition,
                    subpartition: 0,
                    gate: 0,
                    entry: 0,
                });
                ChunkSource::Remote(receiver)
            }
            _ => return,
        };
        consumer.due = true;
        consumer.window.inspect(|&bytes| consumer.set_window(Some(bytes)));
    }

    fn close(&mut self, channel: usize, ending: Ending) {
        let consumer = &mut self.consumers[channel];
        consumer.feed = ChunkSource::Over(ending);
        self.seen.endings[ending as usize] += 1;
        if consumer.is_remote {
            let close = Message::Close { channel: channel as u64, finished: ending == Ending::Finished };
            self.sides[1 - self.producers[consumer.producer].side].tell(&close);
        }
    }

    fn consume(&mut self, channel: usize) -> bool {
        self.gates.collect(|channel| self.consumers[channel].due = true);
        let consumer = &mut self.consumers[channel];
        if !consumer.due || !consumer.is_open() {
            return false;
        }
        let owed = &mut self.producers[consumer.producer].owed[consumer.subpartition];
        if let Some(ending) = consumer.turn(owed, &mut self.rng, self.seen) {
            self.close(channel, ending);
        }
        true
    }

    fn send(&mut self, side: usize, most_bytes: usize) -> bool {
        let [side, peer] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        side.send(peer, most_bytes)
    }

    fn receive(&mut self, index: usize, most_bytes: usize) -> bool {
        let side = &mut self.sides[index];
        match self.network {
            Network::Up => {}
            Network::Silent => return false,
            Network::Reset => return self.disconnect(index),
        }
        let Some(messages) = side.receive(most_bytes) else { return false };
        side.heard_at = self.now;
        for message in messages {
            let connection = side.connection.as_mut().unwrap();
            let Message::Open { channel, .. } = message else {
                let Message::Close { channel, .. } = message else { panic!("{message:?} was never sent") };
                connection.remove_outbound(channel);
                continue;
            };
            let consumer = &self.consumers[channel as usize];
            let source = self.producers[consumer.producer].writer.shared();
            let reader =
                source.lend(consumer.subpartition, signal(&side.ready, channel as usize)).unwrap().read(());
            connection.add_outbound(channel, Outbound::new(reader, consumer.status.clone()));
        }
        true
    }

    fn disconnect(&mut self, side: usize) -> bool {
        let Some(connection) = self.sides[side].connection.take() else { return false };
        drop(connection);
        for consumer in self.consumers.iter_mut().filter(|consumer| consumer.is_remote) {
            let producer = &self.producers[consumer.producer];
            if producer.side == side {
                // A request that never came must not hold the writer up for ever.
                drop(
                    producer.writer.shared().lend(consumer.subpartition, signal(&self.sides[side].ready, 0)),
                );
            } else {
                (consumer.peer_lost, consumer.due) = (true, true);
            }
        }
        true
    }

    /// A few heartbeat intervals pass, in each of which the network moves as little as one byte.
    fn tick(&mut self) {
        for _ in 0..self.rng.usize(1..12) {
            let mut connections = self.sides.iter().filter_map(|side| side.connection.as_ref());
            let Some(connection) = connections.next() else { return };
            self.now += connection.tick_interval();
            for index in 0..2 {
                let side = &mut self.sides[index];
                let Some(connection) = &mut side.connection else { continue };
                if connection.tick().is_ok() {
                    assert!(self.now - side.heard_at < LIVENESS_TIMEOUT, "a silent peer is taken for alive");
                } else {
                    assert!(self.network != Network::Up, "a live peer is taken for dead");
                    self.seen.timed_out += 1;
                    self.disconnect(index);
                }
            }
            (0..2).for_each(|side| _ = self.send(side, 1));
            (0..2).for_each(|side| _ = self.receive(side, 1));
        }
    }

    /// Runs the actors, with or without the writers, until none has anything to do.
    fn settle(&mut self, with_writers: bool) {
        let counts = [
            self.producers.len() * usize::from(with_writers),
            self.producers.len(),
            2,
            2,
            self.consumers.len(),
        ];
        for _ in 0..1_000_000 {
            let mut acted = false;
            for (kind, count) in counts.into_iter().enumerate() {
                for index in 0..count {
                    let most_bytes = 1 + size(&mut self.rng, 10) * 1024 + self.rng.usize(..1024);
                    acted |= self.act(kind, index, most_bytes);
                }
            }
            if !acted {
                return;
            }
        }
        panic!("the actors keep each other busy for ever");
    }

    /// The channels that can still be expected to deliver.
    fn healthy(&self) -> impl Iterator<Item = (&Consumer, &Producer)> {
        let connected = |consumer: &Consumer| !consumer.is_remote || self.network == Network::Up;
        let healthy = self.consumers.iter().filter(move |consumer| consumer.is_open() && connected(consumer));
        healthy.map(|consumer| (consumer, &self.producers[consumer.producer]))
    }

    /// Nobody reads until credit and pools are used up. Barriers must still be announced.
    fn check_barriers_overtake(&mut self) {
        self.consumers.iter_mut().for_each(|consumer| consumer.set_paused(true));
        self.settle(true);
        let starved = self.healthy().filter(|(consumer, producer)| {
            consumer.is_remote
                && producer.ended.is_none()
                && producer.writer.shared().gauge(consumer.subpartition).queued_bytes() > 0
        });
        self.seen.overtaken += starved.count();
        self.producers.iter_mut().for_each(|producer| producer.checkpoint(&mut self.rng));
        self.settle(false);
        for (consumer, producer) in self.healthy() {
            assert!(
                producer.owed[consumer.subpartition].announcements.is_empty(),
                "a barrier was not announced"
            );
        }
        self.consumers.iter_mut().for_each(|consumer| consumer.set_paused(false));
    }

    /// The writers make no more calls. What they wrote must arrive, whatever a sibling does.
    fn check_silent_writers(&mut self) {
        self.settle(false);
        for (consumer, producer) in self.healthy().filter(|(consumer, _)| !consumer.paused) {
            assert!(
                !producer.flushes_itself || producer.owed[consumer.subpartition].items.is_empty(),
                "a record is stuck"
            );
        }
    }

    fn check_conservation(&self) {
        let mut floating_bytes = [0; 2];
        for (consumer, producer) in self.healthy() {
            let (source, side) = (producer.writer.shared(), 1 - producer.side);
            assert!(
                source.gauge(consumer.subpartition).queued_bytes() <= source.used_bytes(),
                "a lent buffer is free"
            );
            let ChunkSource::Remote(receiver) = &consumer.feed else { continue };
            let (credit_bytes, queued_bytes) =
                (receiver.queue().credit_bytes(), receiver.queue().queued_bytes());
            assert!(
                consumer.status.credit_bytes.load(Relaxed) <= credit_bytes,
                "the sender has more than was granted"
            );
            let own_bytes = MIN_CREDIT_BYTES + if credit_bytes == 0 { EVENT_OVERDRAFT_BYTES } else { 0 };
            floating_bytes[side] += (credit_bytes + queued_bytes).saturating_sub(own_bytes) as usize;
        }
        for (side, floating_bytes) in self.sides.iter().zip(floating_bytes) {
            assert!(
                (floating_bytes..=side.credit_bytes).contains(&side.credit.lent_bytes()),
                "credit was made up"
            );
        }
    }

    /// Everything must end, with kept records still kept and small windows still set.
    fn drain(mut self) {
        for channel in 0..self.consumers.len() {
            self.open(channel);
            let consumer = &mut self.consumers[channel];
            consumer.set_paused(false);
            if consumer.window == Some(0) {
                consumer.set_window(None);
            }
        }
        while self.network != Network::Up && self.sides.iter().any(|side| side.connection.is_some()) {
            self.tick();
        }
        self.settle(true);
        for consumer in &mut self.consumers {
            let ChunkSource::Over(ending) = consumer.feed else { panic!("a channel did not drain") };
            let producer = &mut self.producers[consumer.producer];
            assert!(producer.done, "a writer still waits");
            let got_ending = producer
                .ended
                .as_ref()
                .is_some_and(|subpartitions| subpartitions.contains(&consumer.subpartition));
            let acknowledged = got_ending && producer.writer.progress(consumer.subpartition).1;
            assert!(!acknowledged || ending == Ending::Finished, "a cut stream looks finished to its writer");
            let cut = consumer.is_remote && self.network != Network::Up;
            assert!(acknowledged || cut || ending == Ending::Cancelled, "an ending was not acknowledged");
            (0..consumer.kept.len()).for_each(|_| consumer.drop_kept(0));
        }
        for producer in &mut self.producers {
            (0..producer.config.subpartitions)
                .for_each(|subpartition| _ = producer.writer.progress(subpartition));
            assert_eq!(producer.writer.shared().used_bytes(), 0, "a buffer leaked");
        }
        self.sides.into_iter().for_each(Side::check_all_returned);
    }
}
