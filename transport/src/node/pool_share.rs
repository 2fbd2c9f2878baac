//! A partition's share of the node's floating memory, which follows the budget as that fills and frees.
//!
//! A pool is charged for a buffer when it first needs one, so idle partitions hold little beyond their
//! minimums. Each may hold a fraction of what is free. The last quarter of the floating memory goes to
//! partitions whose consumers have shown that they read, so stalled ones leave most of it to a latecomer.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use tidegate_shm::{PoolBudget, PoolConfig, SharedWriter};

use super::budget::{Budget, Charge};
use crate::lock;

/// Before its consumers have read anything, a partition may hold this fraction of the last quarter.
const UNPROVEN_DIVISOR: usize = 256;

/// A node's pools. The atomics of this file are relaxed: they steer sizes, and guard no memory.
#[derive(Default)]
pub(crate) struct Pools {
    all: Mutex<Vec<Weak<SharedWriter>>>,
    /// What is charged for those whose writers have ended.
    finished_bytes: AtomicUsize,
}

impl Pools {
    pub(super) fn add(&self, pool: &Arc<SharedWriter>) {
        let mut all = lock(&self.all);
        if all.len() == all.capacity() {
            all.retain(|pool| pool.strong_count() > 0);
        }
        all.push(Arc::downgrade(pool));
    }

    /// What is charged for finished pools of which a consumer keeps a record.
    fn kept_bytes(&self) -> usize {
        let all = Vec::from_iter(lock(&self.all).iter().filter_map(Weak::upgrade));
        all.iter()
            .filter(|pool| pool.is_finished() && pool.is_pinned())
            .map(|pool| pool.charged_bytes())
            .sum()
    }
}

/// How much floating memory a partition may hold.
#[derive(Clone, Copy)]
pub(super) struct ShareRule {
    /// Its fraction of what it holds and what is free together.
    pub(super) eighths: usize,
    /// All the floating memory of the node.
    pub(super) ceiling_bytes: usize,
}

impl ShareRule {
    /// `available_bytes` is what the partition holds plus what is free, and `consumed_bytes` what its
    /// consumers have released so far.
    pub(super) fn allowed_bytes(self, available_bytes: usize, consumed_bytes: usize) -> usize {
        let earned_bytes = available_bytes.saturating_sub(self.ceiling_bytes / 4).max(consumed_bytes);
        (available_bytes / 8 * self.eighths).min(earned_bytes.max(available_bytes / UNPROVEN_DIVISOR))
    }
}

/// A pool's layout, and how it is split between its two charges.
#[derive(Clone, Copy)]
pub(super) struct PoolPlan {
    pub(super) config: PoolConfig,
    /// The floating buffers that are charged to the minimum.
    pub(super) base_bytes: usize,
    /// The slots above the minimum, which are charged as floating memory.
    pub(super) ring_bytes: usize,
    /// The floating buffers that are charged from the start.
    pub(super) reserved_bytes: usize,
}

pub(super) struct PoolCharges {
    pub(super) minimum: Charge,
    pub(super) floating: Charge,
}

/// Charges one pool to the node's budget.
pub(super) struct PoolShare {
    budget: Arc<Budget>,
    pools: Arc<Pools>,
    rule: ShareRule,
    plan: PoolPlan,
    charges: Mutex<PoolCharges>,
    /// The size of the floating charge, to read without the lock.
    floating_bytes: AtomicUsize,
    /// The floating memory that the pool has touched.
    grown_bytes: AtomicUsize,
    /// What it has added to [`Pools::finished_bytes`].
    finished_bytes: AtomicUsize,
    /// Kept records held too much of the budget when the pool last grew.
    found_hoarding: AtomicBool,
}

impl PoolShare {
    pub(super) fn new(
        budget: &Arc<Budget>,
        pools: &Arc<Pools>,
        rule: ShareRule,
        plan: PoolPlan,
        charges: PoolCharges,
    ) -> Self {
        Self {
            budget: budget.clone(),
            pools: pools.clone(),
            rule,
            plan,
            floating_bytes: charges.floating.bytes().into(),
            charges: charges.into(),
            grown_bytes: 0.into(),
            finished_bytes: 0.into(),
            found_hoarding: false.into(),
        }
    }

    /// The floating charge for a pool of `floating_bytes`.
    fn charge_for(&self, floating_bytes: usize) -> usize {
        floating_bytes.saturating_sub(self.plan.base_bytes) + self.plan.ring_bytes
    }

    fn is_too_much(&self, finished_bytes: usize) -> bool {
        finished_bytes > self.rule.ceiling_bytes / 2
    }

    fn may_be_hoarding(&self) -> bool {
        self.is_too_much(self.pools.finished_bytes.load(Relaxed))
    }
}

impl PoolBudget for PoolShare {
    fn limit_bytes(&self, consumed_bytes: usize) -> usize {
        let held_bytes = self.floating_bytes.load(Relaxed);
        let allowed_bytes =
            self.rule.allowed_bytes(held_bytes + self.budget.free_floating_bytes(), consumed_bytes);
        allowed_bytes.max(held_bytes) - self.plan.ring_bytes + self.plan.base_bytes
    }

    fn grow(&self, floating_bytes: usize) -> bool {
        self.found_hoarding
            .store(self.may_be_hoarding() && self.is_too_much(self.pools.kept_bytes()), Relaxed);
        let floating = &mut lock(&self.charges).floating;
        let paid = floating.grow_to(self.charge_for(floating_bytes));
        if paid {
            self.floating_bytes.store(floating.bytes(), Relaxed);
            self.grown_bytes.store(floating_bytes, Relaxed);
        }
        paid
    }

    /// One kept record holds all the pages of its pool. So once finished pools hold half of the
    /// floating memory in that way, further records are kept as copies.
    fn allows_pins(&self) -> bool {
        !(self.found_hoarding.load(Relaxed) && self.may_be_hoarding())
    }

    fn finish(&self, untouched_bytes: usize) {
        let PoolCharges { minimum, floating } = &mut *lock(&self.charges);
        // Huge pages were all committed when the pool opened.
        if !self.plan.config.huge_pages {
            drop(minimum.split_off(untouched_bytes));
            drop(floating.split_off(floating.bytes() - self.charge_for(self.grown_bytes.load(Relaxed))));
        }
        self.finished_bytes.store(minimum.bytes() + floating.bytes(), Relaxed);
        self.pools.finished_bytes.fetch_add(minimum.bytes() + floating.bytes(), Relaxed);
    }

    fn charged_bytes(&self) -> usize {
        let charges = lock(&self.charges);
        charges.minimum.bytes() + charges.floating.bytes()
    }
}

impl Drop for PoolShare {
    fn drop(&mut self) {
        self.pools.finished_bytes.fetch_sub(*self.finished_bytes.get_mut(), Relaxed);
    }
}
