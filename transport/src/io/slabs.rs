//! An I/O thread's receive slabs, and their charge to the node's budget.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::SlabPool;

use crate::node::budget::Use;
use crate::{Charge, NodeState};

/// The slabs of all I/O threads are this fraction of the budget.
const BUDGET_DIVISOR: usize = 8;
const LARGEST_SLAB_BYTES: usize = 1 << 20;
const SMALLEST_SLAB_BYTES: usize = 32 << 10;
const MOST_SLABS: usize = 256;

#[derive(Default)]
pub(super) struct RecvSlabs {
    /// Without one, frames are read into the heap.
    pub(super) pool: Option<SlabPool>,
    charges: Vec<Charge>,
    is_needed: bool,
}

impl RecvSlabs {
    /// The thread has a channel to receive. `pins` counts the slabs that kept records may still pin.
    pub(super) fn open(&mut self, node: &NodeState, pins: &AtomicUsize) {
        self.is_needed = true;
        self.follow_budget(node, pins);
    }

    /// Grows to the thread's share of the budget, as far as that is free.
    pub(super) fn follow_budget(&mut self, node: &NodeState, pins: &AtomicUsize) {
        let share_bytes = node.budget.total_bytes() / BUDGET_DIVISOR / node.config.io_threads;
        let slab_bytes = 1 << (share_bytes / 8).clamp(SMALLEST_SLAB_BYTES, LARGEST_SLAB_BYTES).ilog2();
        let (most, old) =
            ((share_bytes / slab_bytes).min(MOST_SLABS), self.pool.as_ref().map_or(0, SlabPool::slabs));
        if !self.is_needed || old == most {
            return;
        }
        let charge =
            node.budget.charge(Use::Receiving, |free| (free / slab_bytes).min(most - old) * slab_bytes);
        let more = charge.bytes() / slab_bytes;
        if more == 0 || old + more < 2 {
            return;
        }
        self.pool = self
            .pool
            .take()
            .or_else(|| SlabPool::with_room_for(most, slab_bytes, node.config.huge_pages).ok());
        let Some(pool) = &mut self.pool else { return };
        pool.grow(more);
        pins.fetch_add((old + more) / 2 - old / 2, Relaxed);
        self.charges.push(charge);
    }
}
