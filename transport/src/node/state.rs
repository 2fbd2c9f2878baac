//! What all threads of a node share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tidegate_shm::Lender;

use crate::channel::{EndReason, Ending};
use crate::node::registry::Registry;
use crate::node::stored::StoreEntry;
use crate::node::tcp_stats::TcpStats;
use crate::{Config, Driver, Error, ErrorExt, PublishOptions, PublishedPartition, Result, limits, lock};

/// Encodes a node's metrics for a peer that inspects it.
type Describe = Box<dyn Fn(&NodeState) -> Vec<u8> + Send + Sync>;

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
    /// What its connections have done.
    pub counters: Counters,
    pub(crate) tcp_stats: Mutex<TcpStats>,
    /// The driver that runs, once one does, and why it is not the best one.
    pub driver: OnceLock<(Driver, Option<String>)>,
    pub(crate) describe: Describe,
    pub(crate) next_id: AtomicU64,
}

/// `tidegate::NodeMetrics` documents each field. Relaxed throughout: they guard no memory.
#[allow(missing_docs)]
#[derive(Default)]
pub struct Counters {
    pub registered_bytes: AtomicU64,
    pub fixed_read_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
    pub copied_bytes: AtomicU64,
    pub zero_copy_bytes: AtomicU64,
    pub connections: AtomicUsize,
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
        describe: impl Fn(&Self) -> Vec<u8> + Send + Sync + 'static,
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
        // Those that wait for a shared partition get it from its first record, however fast its writer is.
        writer.keep_all(writer.is_shared());
        self.registry.insert(&partition).map(|()| partition)
    }

    /// A partition that consumers cannot ask for, as a store hands it out.
    pub fn unnamed_partition(
        &self,
        name: &str,
        writer: &Arc<tidegate_shm::SharedWriter>,
        options: PublishOptions,
    ) -> Arc<PublishedPartition> {
        let id = self.new_id();
        Arc::new(PublishedPartition {
            name: name.to_owned(),
            writer: writer.clone(),
            subpartitions: (0..writer.subpartitions()).map(|_| Arc::default()).collect(),
            id,
            ending: Ending::default(),
            node_ending: self.registry.node_ending.clone(),
            options,
            users: AtomicUsize::new(if writer.is_shared() { 2 } else { writer.subpartitions() + 1 }),
            // The ids of its subpartitions' logs follow it.
            log: (self.incarnation as u64).wrapping_add(id.wrapping_mul(limits::SUBPARTITIONS as u64 + 1)),
            subscribers: Mutex::default(),
        })
    }

    /// One user of `partition` is done with it, such as its writer. Its name is free after the last.
    pub fn end(&self, partition: &PublishedPartition) {
        if partition.leave() {
            self.retire(partition);
        } else {
            self.report_if_spent(partition);
        }
    }

    /// Tells a graceful shutdown that it need not wait for a shared `partition`, if that is so.
    pub fn report_if_spent(&self, partition: &PublishedPartition) {
        if partition.is_spent() {
            self.registry.wake_waiters();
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

    /// Whether its TCP connections use TLS.
    pub fn is_encrypted(&self) -> bool {
        cfg!(feature = "tls") && self.config.wants_tls()
    }

    /// What the kernel knows of its TCP connections.
    pub fn tcp_stats(&self) -> MutexGuard<'_, TcpStats> {
        lock(&self.tcp_stats)
    }

    /// The stored partitions that it serves, by name.
    pub fn stored(&self) -> Vec<Arc<StoreEntry>> {
        self.registry.all_stored()
    }
}
