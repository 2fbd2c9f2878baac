//! What all threads of a node share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crate::node::registry::Registry;
use crate::{Budget, Config, Driver};

pub(crate) struct NodeState {
    pub(crate) config: Config,
    pub(crate) incarnation: u128,
    pub(crate) budget: Arc<Budget>,
    pub(crate) registry: Registry,
    pub(crate) counters: Counters,
    /// The driver that runs, once one does, and why it is not the best one.
    pub(crate) driver: OnceLock<(Driver, Option<String>)>,
    /// Encodes the node's metrics for a peer that inspects it.
    pub(crate) describe: Box<dyn Fn(NodeReport) -> Vec<u8> + Send + Sync>,
    pub(crate) next_id: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) registered_bytes: AtomicU64,
    pub(crate) fixed_read_bytes: AtomicU64,
    pub(crate) received_bytes: AtomicU64,
    pub(crate) copied_bytes: AtomicU64,
    pub(crate) connections: AtomicUsize,
}

/// A snapshot of a node's transport. `tidegate::NodeMetrics` documents each field.
#[allow(missing_docs)]
pub struct NodeReport {
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub driver: Option<Driver>,
    pub driver_note: Option<String>,
    pub registered_bytes: u64,
    pub fixed_read_bytes: u64,
    pub received_bytes: u64,
    pub copied_bytes: u64,
    pub connections: usize,
}

impl NodeState {
    /// A number for a channel, a gate, a partition or a link.
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn report(&self) -> NodeReport {
        let (driver, counters) = (self.driver.get(), &self.counters);
        NodeReport {
            budget_bytes: self.budget.total_bytes() as u64,
            used_bytes: self.budget.used_bytes() as u64,
            driver: driver.map(|(driver, _)| *driver),
            driver_note: driver.and_then(|(_, note)| note.clone()),
            registered_bytes: counters.registered_bytes.load(Relaxed),
            fixed_read_bytes: counters.fixed_read_bytes.load(Relaxed),
            received_bytes: counters.received_bytes.load(Relaxed),
            copied_bytes: counters.copied_bytes.load(Relaxed),
            connections: counters.connections.load(Relaxed),
        }
    }
}
