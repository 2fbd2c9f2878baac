//! The size of an I/O thread's receive slabs.

use tidegate_shm::SlabPool;

use crate::NodeState;

const SLAB_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=1 << 20;

/// A pool of slabs for one of `node`'s I/O threads, if it can be mapped. Without one, frames are read
/// into the heap.
pub(super) fn open(node: &NodeState) -> Option<SlabPool> {
    // Slabs that have been used stay at hand, up to an eighth of the budget. More are borrowed and returned.
    let lasting_bytes = node.lender.total_bytes() / 8 / node.config.io_threads;
    let slab_bytes = 1 << (lasting_bytes / 8).clamp(*SLAB_BYTES.start(), *SLAB_BYTES.end()).ilog2();
    SlabPool::new(&node.lender, slab_bytes, (lasting_bytes / slab_bytes).min(256), node.config.huge_pages)
        .ok()
}
