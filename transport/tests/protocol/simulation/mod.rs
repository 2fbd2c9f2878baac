//! Two hosts whose nodes are made of the real parts, with no socket and no clock. A seed chooses the
//! [`setup`] and every step. Nobody acts unless signalled, so a lost wake-up is a stream that does not
//! drain. [`checks`] has what must hold.
//!
//! The gate and the sockets are not part of it. The tests in `engine/tests` cover them.

mod checks;
mod consumer;
mod handshake;
mod neighbours;
mod network;
mod node;
mod producer;
mod setup;
mod subscribers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_shm::ReadySet;
use tidegate_transport::proto::control::Input;
use tidegate_transport::{ChannelReader, Compression, Error, ErrorExt, ErrorKind, PublishOptions, Transport};

use crate::seeds::{self, one_in, size};
use consumer::Consumer;
use network::{Ends, LIVENESS_TIMEOUT, Path, Wire};
use node::{Life, Node};
use producer::{Owed, Producer};
use setup::{addresses_of, partition_name};

/// How often the seeds came upon each situation.
#[derive(Debug, Default)]
struct Seen {
    records: usize,
    spanning: usize,
    abandoned: usize,
    kept: usize,
    /// Channels whose barrier overtook data that had too little credit.
    overtaken: usize,
    /// Healthy channels that needed more than their due beside others that held credit.
    crowded: usize,
    /// Connections that were given up for their silence.
    timed_out: usize,
    /// Attempts to connect that found no node.
    failed_dials: usize,
    /// Channels that finished, by transport, and the others, by how they ended.
    endings: BTreeMap<String, usize>,
}

#[test]
fn every_seed_delivers_in_order_and_drains() {
    let mut seen = Seen::default();
    let all = seeds::for_each(400, |rng| World::new(rng, &mut seen).run());
    println!("{seen:?}");
    let endings = [
        "thread",
        "shm",
        "tcp",
        "Cancelled",
        "PeerLost",
        "Shutdown",
        "Denied",
        "Unreachable",
        "PartitionNotFound",
    ];
    let counts = [
        seen.records,
        seen.spanning,
        seen.abandoned,
        seen.kept,
        seen.overtaken,
        seen.crowded,
        seen.timed_out,
        seen.failed_dials,
    ];
    let arose = counts.iter().all(|&count| count > 0)
        && endings.iter().all(|ending| seen.endings.contains_key(*ending));
    assert!(!all || arose, "a situation never arose");
}

/// A kind of thread, or the network.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Actor {
    Writer,
    FlushTimer,
    Control,
    Dial,
    Send,
    Receive,
    Gate,
}

const ACTORS: [Actor; 7] =
    [Actor::Writer, Actor::FlushTimer, Actor::Control, Actor::Dial, Actor::Send, Actor::Receive, Actor::Gate];

struct World<'a> {
    rng: Rng,
    seen: &'a mut Seen,
    steps: usize,
    /// At which step which node starts or stops.
    schedule: Vec<(usize, usize, Life)>,
    nodes: Vec<Node>,
    producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    /// Each gate's first consumer, and its ready set.
    gates: Vec<(usize, Arc<ReadySet>)>,
    ballast: Vec<ChannelReader>,
    wires: Vec<Wire>,
    /// Cut connections, refused handshakes and stopped nodes so far.
    faults: usize,
    now: Instant,
}

impl World<'_> {
    fn run(mut self) {
        let io_bits = self.rng.u32(3..=20);
        let cut_at = one_in(&mut self.rng, 4).then(|| self.rng.usize(..=self.steps));
        let mut weights = [1; ACTORS.len()];
        for step in 0..=self.steps {
            for (_, node, life) in Vec::from_iter(self.schedule.extract_if(.., |(at, ..)| *at == step)) {
                self.change_life(node, life);
            }
            // Each kind of actor is stalled now and then, for many steps on end.
            if step % 100 == 0 {
                weights = weights.map(|_| [0, 1, 4, 16][self.rng.usize(..4)]);
            }
            if cut_at == Some(step) {
                self.cut_connections();
            }
            let mut lot = self.rng.usize(..weights.iter().sum::<usize>() + 2);
            let actor = weights.iter().position(|&weight| {
                let chosen = lot < weight;
                lot = lot.wrapping_sub(weight);
                chosen
            });
            match actor {
                Some(actor) => {
                    let (index, most_bytes) = (self.rng.usize(..1 << 16), 1 + size(&mut self.rng, io_bits));
                    self.act(ACTORS[actor], index, most_bytes);
                }
                None => self.disturb(),
            }
        }
        if one_in(&mut self.rng, 3) {
            self.check_share_beside_neighbours();
        }
        self.drain();
    }

    fn count(&self, actor: Actor) -> usize {
        match actor {
            Actor::Writer | Actor::FlushTimer => self.producers.len(),
            Actor::Control | Actor::Dial => self.nodes.len(),
            Actor::Send | Actor::Receive => 2 * self.wires.len(),
            Actor::Gate => self.consumers.len(),
        }
    }

    /// One step of one actor of a kind. False if it had nothing to do.
    fn act(&mut self, actor: Actor, index: usize, most_bytes: usize) -> bool {
        let Some(index) = index.checked_rem(self.count(actor)) else { return false };
        let acted = match actor {
            Actor::Writer | Actor::FlushTimer if !self.is_writing(index) => false,
            Actor::Writer => self.write(index),
            Actor::FlushTimer => self.producers[index].run_timer(),
            Actor::Control => self.nodes[index].run_control(index, &mut self.wires, self.now),
            Actor::Dial => self.dial(index),
            Actor::Send => {
                let node = self.wires[index / 2].nodes[index % 2];
                self.nodes[node].collect(node, &mut self.wires, self.now)
                    | self.wires[index / 2].send(index % 2, most_bytes)
            }
            Actor::Receive => {
                let wire = &mut self.wires[index / 2];
                wire.receive(index % 2, &mut self.nodes[wire.nodes[index % 2]], self.now, most_bytes)
            }
            Actor::Gate => self.consume(index),
        };
        if acted {
            self.check_conservation();
        }
        acted
    }

    /// Runs the actors, with or without the writers, until none has anything to do.
    fn settle(&mut self, with_writers: bool) {
        for _ in 0..1_000_000 {
            let mut acted = false;
            for actor in ACTORS.into_iter().filter(|&actor| with_writers || actor != Actor::Writer) {
                for index in 0..self.count(actor) {
                    let most_bytes = 1 + size(&mut self.rng, 10) * 1024 + self.rng.usize(..1024);
                    acted |= self.act(actor, index, most_bytes);
                }
            }
            if !acted {
                return;
            }
        }
        panic!("the actors keep each other busy for ever");
    }

    fn disturb(&mut self) {
        let (channel, producer) =
            (self.rng.usize(..self.consumers.len()), self.rng.usize(..self.producers.len()));
        let (rng, consumer) = (&mut self.rng, &mut self.consumers[channel]);
        match rng.u8(..80) {
            0..8 => consumer.set_paused(one_in(rng, 3)),
            8..12 => consumer.set_window((!one_in(rng, 3)).then(|| size(rng, 20) as u64)),
            12..20 if !consumer.kept.is_empty() => consumer.drop_kept(rng.usize(..consumer.kept.len())),
            20..28 => self.producers[producer].give_up(),
            28..32 => self.tick(),
            32 if consumer.located.is_some() && one_in(rng, 3) => self.cancel(channel),
            33 if one_in(rng, 3) => self.check_barriers_overtake(),
            34 => self.check_silent_writers(),
            35..50 => self.publish(producer),
            _ => self.locate(channel),
        }
    }

    fn change_life(&mut self, index: usize, life: Life) {
        if life == Life::Running {
            self.nodes[index].life = life;
            return;
        }
        self.faults += 1;
        self.nodes[index].stop(index, &mut self.wires, self.now, life);
        for channel in 0..self.consumers.len() {
            if life == Life::Crashed && self.consumers[channel].node == index {
                self.consumers[channel].kept.clear();
                self.consumers[channel].reader = None;
            }
        }
    }

    fn cut_connections(&mut self) {
        self.faults += 1;
        for wire in &mut self.wires {
            if let Ends::Tcp(_, path) = &mut wire.ends {
                *path = if self.rng.bool() { Path::Silent } else { Path::Reset };
            }
        }
    }

    fn is_running(&self, node: usize) -> bool {
        self.nodes[node].life == Life::Running
    }

    fn is_writing(&self, producer: usize) -> bool {
        self.producers[producer].partition.is_some() && self.is_running(self.producers[producer].node)
    }

    fn publish(&mut self, index: usize) {
        let producer = &mut self.producers[index];
        let node = &self.nodes[producer.node];
        if producer.partition.is_none() && node.life == Life::Running {
            let (name, writer) = (partition_name(index), producer.writer.shared());
            let compression = if one_in(&mut self.rng, 8) { Compression::Lz4 } else { Compression::None };
            let options = PublishOptions { compression, ..Default::default() };
            let partition = node.state.publish(&name, writer, options).unwrap();
            node.post(Input::Published(producer.partition.insert(partition).name.clone()));
        }
    }

    fn write(&mut self, index: usize) -> bool {
        let producer = &mut self.producers[index];
        let (had_ended, acted) = (producer.ended.is_some(), producer.run(&mut self.rng));
        if let Some(partition) =
            producer.partition.as_ref().filter(|_| producer.ended.is_some() && !had_ended)
        {
            self.nodes[producer.node].state.end(partition);
        }
        acted
    }

    fn locate(&mut self, channel: usize) {
        let consumer = &mut self.consumers[channel];
        if consumer.located.is_none() && self.nodes[consumer.node].life == Life::Running {
            consumer.located = Some((self.now, self.faults));
            consumer.handle.locate(&consumer.address).unwrap();
        }
    }

    fn cancel(&mut self, channel: usize) {
        if self.consumers[channel].reader.take().is_some() {
            self.check_ending(channel);
        }
    }

    fn consume(&mut self, channel: usize) -> bool {
        for (first, ready) in &self.gates {
            let mut found = |entry: usize| self.consumers[first + entry].due = true;
            ready.collect(&mut found);
        }
        let consumer = &mut self.consumers[channel];
        if !consumer.due || consumer.reader.is_none() {
            return false;
        }
        let owed = match consumer.source {
            Some((producer, subpartition)) => &mut self.producers[producer].owed[subpartition],
            None => &mut Owed::default(),
        };
        if consumer.turn(owed, &mut self.rng, self.seen).is_some() {
            self.check_ending(channel);
        }
        true
    }

    /// Ends one of a node's attempts to connect.
    fn dial(&mut self, index: usize) -> bool {
        let Some((dial, address)) = self.nodes[index].dials.pop_first() else { return false };
        let leads_to = |node: &Node| node.life == Life::Running && addresses_of(node.host).contains(&address);
        let transport = if address.to_string().starts_with("tcp") { Transport::Tcp } else { Transport::Shm };
        let outcome = match self.nodes.iter().position(leads_to).filter(|_| !one_in(&mut self.rng, 8)) {
            None => {
                self.seen.failed_dials += 1;
                Err(Error::new(ErrorKind::Unreachable, "the connection was refused"))
            }
            Some(target) if one_in(&mut self.rng, 100) => {
                self.faults += 1;
                let nodes = [index, target].map(|node| &*self.nodes[node].state);
                Err(handshake::shake_hands(nodes, transport, true, &mut self.rng).unwrap_err())
            }
            Some(target) => Ok(self.route(index, target, transport)),
        };
        self.nodes[index].post(Input::Dialed(dial, outcome));
        true
    }

    /// Some TCP routes have extra connections.
    fn route(&mut self, dialer: usize, target: usize, transport: Transport) -> Vec<u64> {
        let mut route = vec![self.connect(dialer, target, transport)];
        while transport == Transport::Tcp && one_in(&mut self.rng, 6) {
            self.wires.push(Wire::new(&self.nodes, [dialer, target], transport, self.now, &mut self.rng));
            route.push(self.wires[self.wires.len() - 1].ids[0]);
        }
        route
    }

    /// Two nodes share one TCP connection, whichever of them dialed it.
    fn connect(&mut self, dialer: usize, target: usize, transport: Transport) -> u64 {
        for wire in self.wires.iter().filter(|wire| wire.is_open(0) && wire.is_open(1)) {
            let is_tcp = matches!(wire.ends, Ends::Tcp(..));
            if is_tcp == (transport == Transport::Tcp) && wire.nodes == [dialer, target] {
                return wire.ids[0];
            }
            if is_tcp && transport == Transport::Tcp && wire.nodes == [target, dialer] {
                self.nodes[target].post(Input::Admitted(wire.ids[0]));
                return wire.ids[1];
            }
        }
        self.wires.push(Wire::new(&self.nodes, [dialer, target], transport, self.now, &mut self.rng));
        self.wires[self.wires.len() - 1].ids[0]
    }

    /// A few heartbeat intervals pass, in each of which the network moves as little as one byte.
    fn tick(&mut self) {
        for _ in 0..self.rng.usize(1..12) {
            self.now += LIVENESS_TIMEOUT / 8;
            for wire in &mut self.wires {
                for side in 0..2 {
                    let peer_is_open = wire.is_open(1 - side);
                    let Ends::Tcp(ends, path) = &mut wire.ends else { continue };
                    match ends[side].protocol.as_mut().map(|protocol| protocol.tick(self.now)) {
                        Some(Ok(())) => {
                            let silence: Duration = self.now - ends[side].heard_at;
                            assert!(silence < LIVENESS_TIMEOUT, "a silent peer is taken for alive");
                        }
                        Some(Err(error)) => {
                            assert!(*path != Path::Up || !peer_is_open, "a live peer is taken for dead");
                            self.seen.timed_out += 1;
                            wire.fail(side, &self.nodes[wire.nodes[side]], error);
                        }
                        None => {}
                    }
                }
            }
            for actor in [Actor::Send, Actor::Receive] {
                (0..self.count(actor)).for_each(|index| _ = self.act(actor, index, 1));
            }
        }
    }
}
