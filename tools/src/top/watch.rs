//! Fetches snapshots, with a thread for each node, so that a silent one holds up no other.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidegate::{Address, Node, NodeMetrics};

use crate::process;

pub struct Report {
    pub address: String,
    pub outcome: FetchOutcome,
}

pub enum FetchOutcome {
    Snapshot(Box<Snapshot>),
    Failed(String),
    /// A node that was discovered has ended.
    Gone,
}

pub struct Snapshot {
    pub taken: Instant,
    pub metrics: NodeMetrics,
    pub name: String,
    /// Its process, if that is in this host's `/proc`.
    pub local_pid: Option<u32>,
    /// The processes that its standard output leads to, the nearest first, and that one's command line.
    pub downstream: Vec<u32>,
    pub piped_into: Option<String>,
}

impl Snapshot {
    pub fn new(address: &str, taken: Instant, metrics: NodeMetrics) -> Self {
        let local_pid = process::local_pid(address, &metrics);
        // Only a node that reads can hold a writer back.
        let downstream =
            local_pid.filter(|_| !metrics.gates.is_empty()).map(process::downstream).unwrap_or_default();
        let piped_into = downstream.first().copied().and_then(process::command_line);
        Self {
            taken,
            name: process::node_name(address, &metrics),
            metrics,
            local_pid,
            downstream,
            piped_into,
        }
    }
}

fn fetch(node: &Node, address: &Address) -> FetchOutcome {
    match node.inspect(address) {
        Ok(metrics) => {
            FetchOutcome::Snapshot(Snapshot::new(&address.to_string(), Instant::now(), metrics).into())
        }
        Err(error) => FetchOutcome::Failed(error.to_string()),
    }
}

/// Watches `addresses`, or else whatever nodes appear, until the process ends.
pub fn start(
    node: Node,
    addresses: Vec<Address>,
    interval: Duration,
    report: impl Fn(Report) + Clone + Send + 'static,
) {
    let discovers = addresses.is_empty();
    let complain = report.clone();
    let follow = move |address: Address| {
        let (node, report) = (node.clone(), report.clone());
        thread::spawn(move || {
            loop {
                let outcome = match fetch(&node, &address) {
                    FetchOutcome::Failed(_) if discovers && !is_listed(&address) => FetchOutcome::Gone,
                    outcome => outcome,
                };
                let is_gone = matches!(outcome, FetchOutcome::Gone);
                let address = address.to_string();
                report(Report { address, outcome });
                if is_gone {
                    return;
                }
                thread::sleep(interval);
            }
        })
    };
    if !discovers {
        return addresses.into_iter().for_each(|named| drop(follow(named)));
    }
    thread::spawn(move || {
        let mut followed: HashMap<String, JoinHandle<()>> = HashMap::new();
        loop {
            followed.retain(|_, thread| !thread.is_finished());
            let found = match Node::discover() {
                Ok(found) => found,
                Err(error) => {
                    let (address, outcome) = ("this host".into(), FetchOutcome::Failed(error.to_string()));
                    return complain(Report { address, outcome });
                }
            };
            for address in found {
                let entry = followed.entry(address.to_string());
                entry.or_insert_with(|| follow(address));
            }
            thread::sleep(interval);
        }
    });
}

fn is_listed(address: &Address) -> bool {
    Node::discover().is_ok_and(|found| found.contains(address))
}
