//! What the benchmarks share.

pub mod nodes;
pub mod words;

use tidegate::{Address, Gate, Node, Partition, Result, Transport};

/// The transports named on the command line, or all three if it names none.
pub fn chosen_transports() -> Vec<Transport> {
    chosen(&[Transport::Thread, Transport::Shm, Transport::Tcp])
}

/// The choices that the command line names, or all of them if it names none.
pub fn chosen<T: Clone + ToString>(choices: &[T]) -> Vec<T> {
    let is_named = |choice: &&T| std::env::args().any(|argument| argument == choice.to_string());
    let named: Vec<T> = choices.iter().filter(is_named).cloned().collect();
    if named.is_empty() { choices.to_vec() } else { named }
}

/// Parses an option that is a number of seconds.
pub fn seconds(text: &str) -> anyhow::Result<std::time::Duration> {
    Ok(std::time::Duration::try_from_secs_f64(text.parse()?)?)
}

/// The value at `fraction` of the way through the sorted samples, by nearest rank.
pub fn percentile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * fraction).ceil() as usize).saturating_sub(1)]
}

/// A producing and a consuming node in this process, with one transport between them.
pub struct Link {
    producer: Node,
    consumer: Node,
    address: Address,
}

impl Link {
    /// Starts the nodes. Between threads they are the same one.
    pub fn new(transport: Transport) -> Result<Self> {
        let producer = Node::builder().listen("127.0.0.1:0").start()?;
        let address = producer.addresses()[0].clone();
        let (consumer, address) = match transport {
            Transport::Thread => (producer.clone(), Address::this_node()),
            Transport::Tcp => (Node::builder().start()?, address.tcp_only()),
            _ => (Node::builder().start()?, address),
        };
        Ok(Self { producer, consumer, address })
    }

    /// Opens `count` partitions with default settings, and one gate that reads them all.
    pub fn fan_in(&self, count: usize) -> Result<(Vec<Partition>, Gate)> {
        let mut gate = self.consumer.gate();
        let mut partitions = Vec::new();
        for name in (0..count).map(|index| format!("part-{index}")) {
            partitions.push(self.producer.partition(&name).open()?);
            gate = gate.channel(&self.address, &name, 0);
        }
        Ok((partitions, gate.open()?))
    }
}
