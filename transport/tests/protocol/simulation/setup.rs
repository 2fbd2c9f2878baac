//! What a seed chooses before the first step: nodes, partitions, gates, and when nodes come and go.

use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_transport::{Address, ChannelSpec};

use super::consumer::Consumer;
use super::node::{Life, Node};
use super::producer::Producer;
use super::{Seen, World};
use crate::seeds::one_in;

/// Longer than any run's steps take, so that such a request times out only if nothing else can end it.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(1 << 20);

pub fn partition_name(producer: usize) -> String {
    format!("partition-{producer}")
}

/// A host name is looked up again for each request, and the other forms are not.
pub fn addresses_of(host: usize) -> [Address; 3] {
    [format!("tcp://127.0.0.{}:1", host + 1), format!("tcp://host-{host}:1"), format!("shm://host-{host}")]
        .map(|address| address.parse().unwrap())
}

impl<'a> World<'a> {
    pub(super) fn new(mut rng: Rng, seen: &'a mut Seen) -> Self {
        let steps = rng.usize(..2500);
        let (mut nodes, mut schedule) = (Vec::new(), Vec::new());
        for host in 0..2 {
            let start = if one_in(&mut rng, 4) { rng.usize(..=steps) } else { 0 };
            schedule.push((start, nodes.len(), Life::Running));
            nodes.push(Node::new(host, &mut rng));
            if one_in(&mut rng, 6) {
                let stop = rng.usize(start..=steps);
                schedule.push((
                    stop,
                    nodes.len() - 1,
                    if rng.bool() { Life::Stopped } else { Life::Crashed },
                ));
                schedule.push((rng.usize(stop..=steps), nodes.len(), Life::Running));
                nodes.push(Node::new(host, &mut rng));
            }
        }
        let producers =
            (0..rng.usize(1..=3)).map(|_| Producer::new(rng.usize(..nodes.len()), &mut rng)).collect();
        let mut world = Self {
            rng,
            seen,
            steps,
            schedule,
            nodes,
            producers,
            consumers: Vec::new(),
            gates: Vec::new(),
            ballast: Vec::new(),
            wires: Vec::new(),
            faults: 0,
            now: Instant::now(),
        };
        world.open_gates();
        world
    }

    /// Each subpartition gets one consumer, and a few more ask for what there is not.
    fn open_gates(&mut self) {
        let (rng, nodes) = (&mut self.rng, &self.nodes);
        let mut gates = vec![Vec::new(); 2 * nodes.len()];
        for (index, producer) in self.producers.iter().enumerate() {
            let (count, host) = (producer.config.subpartitions, nodes[producer.node].host);
            let strays = [(partition_name(index), count), ("missing".into(), 0)].map(|asked| (None, asked));
            let real = (0..count)
                .map(|subpartition| (Some((index, subpartition)), (partition_name(index), subpartition)));
            for (source, asked) in real.chain(strays) {
                if source.is_none() && !one_in(rng, 6) {
                    continue;
                }
                let others = (0..nodes.len()).filter(|&node| nodes[node].host != host);
                let (node, address) = match rng.usize(..8) {
                    0 => (producer.node, Address::this_node()),
                    form => {
                        (rng.choice(Vec::from_iter(others)).unwrap(), addresses_of(host)[form % 3].clone())
                    }
                };
                gates[2 * node + rng.usize(..2)].push((source, address, asked));
            }
        }
        for (gate, channels) in gates.into_iter().enumerate() {
            let timeout =
                if one_in(rng, 5) { Duration::from_millis(rng.u64(..20_000)) } else { LONG_TIMEOUT };
            let specs = channels
                .iter()
                .map(|(_, _, (name, subpartition))| ChannelSpec::new(None, name, *subpartition));
            let (ready, readers) = nodes[gate / 2].open_gate(specs.collect(), timeout);
            self.gates.push((self.consumers.len(), ready));
            for ((source, address, _), reader) in channels.into_iter().zip(readers) {
                self.consumers.push(Consumer::new(gate / 2, source, address, timeout, reader));
            }
        }
        // With its budget full of channels that are never located, a node has no floating credit.
        for node in nodes {
            let lender = &node.state.lender;
            let count = (lender.total_bytes() - lender.used_bytes()) / (8 << 10);
            if count <= 64 && rng.bool() {
                self.ballast.extend(
                    node.open_gate(vec![ChannelSpec::new(None, "ballast", 0); count], LONG_TIMEOUT).1,
                );
            }
        }
    }
}
