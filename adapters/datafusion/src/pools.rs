//! Shares a node's memory budget among the outputs that are running.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tidegate::{ErrorKind, Flush, Node, Partition};
use tidegate_arrow::ALIGNMENT_BYTES;

const MIN_POOL_BYTES: usize = 64 * 1024;
const MAX_POOL_BYTES: usize = 4 * 1024 * 1024;
/// A pool holds this many records: one being written, one in flight and one being read. Most
/// outputs are short, and faulting a page in costs far more than filling it.
const RECORDS_PER_POOL: usize = 3;
/// A new pool takes at most the unused budget divided by this, so that pools shrink as more of
/// them open.
const FREE_BUDGET_DIVISOR: usize = 16;

pub(crate) struct Pools {
    node: Node,
    /// Half the node's budget. The other half is for its gates, and for pools that outlive their
    /// output because a consumer keeps their batches.
    budget_bytes: usize,
    /// Only a guide to sizes, so every access is relaxed. The node enforces the budget.
    used_bytes: AtomicUsize,
}

/// One output's part of the budget, given back when it is dropped.
pub(crate) struct PoolShare {
    pools: Arc<Pools>,
    size_bytes: usize,
}

impl Pools {
    pub(crate) fn new(node: &Node) -> Self {
        Self {
            node: node.clone(),
            budget_bytes: node.metrics().budget_bytes as usize / 2,
            used_bytes: AtomicUsize::new(0),
        }
    }

    /// Opens a partition of one channel, for batches of about `batch_bytes`.
    pub(crate) fn open(
        self: &Arc<Self>,
        name: &str,
        batch_bytes: usize,
    ) -> Result<(Partition, PoolShare), tidegate::Error> {
        let used_bytes = self.used_bytes.load(Ordering::Relaxed);
        // An eighth more, so that later batches are not cut for being a little larger.
        let mut size_bytes = ((batch_bytes + batch_bytes / 8).saturating_mul(RECORDS_PER_POOL))
            .min(self.budget_bytes.saturating_sub(used_bytes) / FREE_BUDGET_DIVISOR)
            .clamp(MIN_POOL_BYTES, MAX_POOL_BYTES);
        let partition = loop {
            let partition = self.node.partition(name).alignment(ALIGNMENT_BYTES);
            let partition = partition.flush(Flush::EveryRecord).max_reserve_bytes(0);
            match partition.pool_bytes(size_bytes).open() {
                Err(error) if matches!(error.kind(), ErrorKind::Budget) && size_bytes > MIN_POOL_BYTES => {
                    size_bytes = (size_bytes / 2).max(MIN_POOL_BYTES);
                }
                opened => break opened?,
            }
        };
        self.used_bytes.fetch_add(size_bytes, Ordering::Relaxed);
        let pools = Arc::clone(self);
        Ok((partition, PoolShare { pools, size_bytes }))
    }
}

impl PoolShare {
    /// The size of record that suits the pool.
    pub(crate) fn record_bytes(&self) -> usize {
        self.size_bytes / RECORDS_PER_POOL
    }
}

impl Drop for PoolShare {
    fn drop(&mut self) {
        let used_bytes = &self.pools.used_bytes;
        used_bytes.fetch_sub(self.size_bytes, Ordering::Relaxed);
    }
}
