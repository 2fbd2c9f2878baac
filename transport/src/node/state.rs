//! What all threads of a node share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use tidegate_shm::Lender;

use crate::channel::{EndReason, Ending};
use crate::node::registry::Registry;
use crate::node::stored::StoreEntry;
use crate::node::tcp_stats::TcpStats;
use crate::{Config, Driver, Error, ErrorExt, PublishOptions, PublishedPartition, Result, limits, lock};

/// One node's settings, budget, partitions and counters. It owns no thread and no socket.
pub struct NodeState {
    pub(crate) config: Config,
    pub(crate) incarnation: u128,
    /// Set if the node uses TLS.
    #[cfg(feature = "tls")]
    pub(crate) credentials: Option<super::tls::Credentials>,
    /// Its memory budget.
    pub lender: Arc<Lender>,
    pub(crate) registry: Registry,
    pub(crate) counters: Counters,
    pub(crate) tcp_stats: Mutex<TcpStats>,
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
    pub(crate) zero_copy_bytes: AtomicU64,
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
    pub zero_copy_bytes: u64,
    pub encrypted: bool,
    pub connections: usize,
    pub retransmits: u64,
    pub congestion_control: Option<String>,
    pub stored: Vec<Arc<StoreEntry>>,
}

/// Bytes from the kernel's random source.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::os("get random bytes", &std::io::Error::other(error.to_string())))?;
    Ok(bytes)
}

impl NodeState {
    /// `incarnation` tells this run of the node from any other, and `describe` encodes its metrics.
    pub fn new(
        config: Config,
        incarnation: u128,
        describe: impl Fn(NodeReport) -> Vec<u8> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        config.check()?;
        Ok(Arc::new(Self {
            incarnation,
            #[cfg(feature = "tls")]
            credentials: config
                .wants_tls()
                .then(|| super::tls::Credentials::new(config.certificates.clone()))
                .transpose()?,
            lender: Lender::new(config.budget_bytes),
            registry: Registry::default(),
            counters: Counters::default(),
            tcp_stats: Mutex::default(),
            driver: OnceLock::new(),
            describe: Box::new(describe),
            next_id: 1.into(),
            config,
        }))
    }

    /// Registers `writer`'s rings under `name`.
    pub fn publish(
        &self,
        name: &str,
        writer: &Arc<tidegate_shm::SharedWriter>,
        options: PublishOptions,
    ) -> Result<Arc<PublishedPartition>> {
        let partition = self.unnamed_partition(name, writer, options);
        self.registry.insert(&partition).map(|()| partition)
    }

    /// A partition that consumers cannot ask for, as a store stands between it and them.
    pub fn unnamed_partition(
        &self,
        name: &str,
        writer: &Arc<tidegate_shm::SharedWriter>,
        options: PublishOptions,
    ) -> Arc<PublishedPartition> {
        Arc::new(PublishedPartition {
            name: name.to_owned(),
            writer: writer.clone(),
            subpartitions: (0..writer.subpartitions()).map(|_| Arc::default()).collect(),
            id: self.new_id(),
            ending: Ending::default(),
            node_ending: self.registry.node_ending.clone(),
            options,
            users: AtomicUsize::new(writer.subpartitions() + 1),
        })
    }

    /// The writer of `partition` has written its last. Its name is free once its consumers have left.
    pub fn end(&self, partition: &PublishedPartition) {
        if partition.leave() {
            self.retire(partition);
        }
    }

    /// Frees `partition`'s name now.
    pub fn retire(&self, partition: &PublishedPartition) {
        self.registry.retire(partition);
    }

    /// Frees `partition`'s name, and gives `reason` to consumers that ask for it from now on.
    pub fn withdraw(&self, partition: &PublishedPartition, reason: &str) {
        partition.ending.set(EndReason::Failed(limits::cut_reason(reason).to_owned()));
        self.retire(partition);
    }

    /// A number for a channel, a gate, a partition or a connection.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Its counters.
    pub fn report(&self) -> NodeReport {
        let (driver, counters, tcp) = (self.driver.get(), &self.counters, lock(&self.tcp_stats));
        NodeReport {
            budget_bytes: self.lender.total_bytes() as u64,
            used_bytes: self.lender.used_bytes() as u64,
            driver: driver.map(|(driver, _)| *driver),
            driver_note: driver.and_then(|(_, note)| note.clone()),
            registered_bytes: counters.registered_bytes.load(Relaxed),
            fixed_read_bytes: counters.fixed_read_bytes.load(Relaxed),
            received_bytes: counters.received_bytes.load(Relaxed),
            copied_bytes: counters.copied_bytes.load(Relaxed),
            zero_copy_bytes: counters.zero_copy_bytes.load(Relaxed),
            #[cfg(feature = "tls")]
            encrypted: self.credentials.is_some(),
            #[cfg(not(feature = "tls"))]
            encrypted: false,
            connections: counters.connections.load(Relaxed),
            retransmits: tcp.retransmits(),
            congestion_control: tcp.congestion_control(),
            stored: self.registry.all_stored(),
        }
    }
}
