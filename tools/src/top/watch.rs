//! Fetches snapshots, with a thread for each node, so that a silent one holds up no other.

use std::collections::HashMap;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tidegate::{Address, Node, NodeMetrics};

pub struct Report {
    pub address: String,
    pub outcome: FetchOutcome,
}

pub enum FetchOutcome {
    Snapshot(Instant, Box<NodeMetrics>),
    Failed(String),
    /// A node that was discovered has ended.
    Gone,
}

fn fetch(node: &Node, address: &Address) -> FetchOutcome {
    match node.inspect(address) {
        Ok(snapshot) => FetchOutcome::Snapshot(Instant::now(), Box::new(snapshot)),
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
