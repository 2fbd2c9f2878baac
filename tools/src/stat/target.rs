//! Finds the nodes that `stat` is asked about.

use std::str::FromStr;
use std::thread;

use anyhow::{Context, Result, bail};
use tidegate::{Address, Node, NodeMetrics};

/// How many nodes are asked at once. A stopped process holds its turn for the handshake timeout.
const AT_ONCE: usize = 32;

#[derive(Clone)]
pub enum Target {
    Address(Address),
    /// A process, or else a port on loopback.
    Number(u32),
}

impl FromStr for Target {
    type Err = tidegate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self::Number).or_else(|_| text.parse().map(Self::Address))
    }
}

/// A node's snapshot, and where it was taken.
pub struct Seen {
    pub address: String,
    pub metrics: NodeMetrics,
}

impl Seen {
    pub fn name(&self) -> String {
        crate::process::node_name(&self.address, &self.metrics)
    }
}

fn inspect(observer: &Node, address: &Address) -> Result<Seen> {
    Ok(Seen { address: address.to_string(), metrics: observer.inspect(address)? })
}

/// This user's nodes on this host. One that ends meanwhile is left out, and one that is silent is reported.
pub fn all(observer: &Node) -> Result<Vec<Seen>> {
    let mut nodes = Vec::new();
    for addresses in Node::discover()?.chunks(AT_ONCE) {
        let outcomes: Vec<_> = thread::scope(|scope| {
            let asked =
                Vec::from_iter(addresses.iter().map(|address| scope.spawn(|| inspect(observer, address))));
            asked.into_iter().map(|thread| thread.join().expect("inspecting does not panic")).collect()
        });
        for (address, outcome) in addresses.iter().zip(outcomes) {
            match outcome {
                Ok(seen) => nodes.push(seen),
                Err(error) if Node::discover()?.contains(address) => crate::progress::complain(&error),
                Err(_) => {}
            }
        }
    }
    nodes.sort_by_key(|seen| seen.metrics.pid);
    Ok(nodes)
}

impl Target {
    /// A process may have several nodes.
    pub fn find(&self, observer: &Node) -> Result<Vec<Seen>> {
        let number = match self {
            Self::Address(address) => return Ok(vec![inspect(observer, address)?]),
            Self::Number(number) => number,
        };
        let (prefix, mut own) = (format!("shm://node/{number}/"), Node::discover()?);
        own.retain(|address| address.to_string().starts_with(&prefix));
        if !own.is_empty() {
            return own.iter().map(|address| inspect(observer, address)).collect();
        }
        let no_process = format!("no node of this user runs in process {number}");
        let Ok(port) = number.to_string().parse() else { bail!(no_process) };
        Ok(vec![inspect(observer, &port).with_context(|| format!("{no_process}, and as a port"))?])
    }
}
