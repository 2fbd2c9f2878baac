//! A node's one memory budget.
//!
//! | Use | At most |
//! | --- | --- |
//! | Partitions, in all | 5/8 |
//! | Partitions' floating buffers | 1/4 |
//! | Receive slabs and floating credit | 3/16 |
//!
//! So floating memory leaves over half of the budget to minimums, and whatever producers take,
//! 3/16 remains for the minimums of gates.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::{Error, ErrorExt, ErrorKind, Result, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    PartitionMinimum,
    PartitionFloating,
    GateMinimum,
    Receiving,
}

/// The ceiling on a node's buffers, and what is charged against it.
pub struct Budget {
    total_bytes: usize,
    used_bytes: Mutex<[usize; 4]>,
    /// Follows `used_bytes`, for writers that must not lock. Relaxed: it is a hint.
    free_floating_bytes: AtomicUsize,
}

/// Bytes of the budget, which return when this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    purpose: Use,
    bytes: usize,
}

impl Budget {
    /// A budget of which nothing is used.
    pub fn new(total_bytes: usize) -> Arc<Self> {
        let budget = Self { total_bytes, used_bytes: Mutex::default(), free_floating_bytes: 0.into() };
        budget.update(|_| ());
        Arc::new(budget)
    }

    /// The ceiling.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// What is charged now.
    pub fn used_bytes(&self) -> usize {
        lock(&self.used_bytes).iter().sum()
    }

    /// The most that partitions' floating buffers may take.
    pub(crate) fn floating_ceiling_bytes(&self) -> usize {
        self.total_bytes / 16 * 4
    }

    /// What was free for those a moment ago.
    pub(crate) fn free_floating_bytes(&self) -> usize {
        self.free_floating_bytes.load(Relaxed)
    }

    fn free_bytes(&self, used: &[usize; 4], purpose: Use) -> usize {
        let sixteenths = |count: usize| self.total_bytes / 16 * count;
        let floating = used[Use::PartitionFloating as usize];
        let for_partitions = sixteenths(10) - used[Use::PartitionMinimum as usize] - floating;
        let share = match purpose {
            Use::PartitionMinimum => for_partitions,
            Use::PartitionFloating => for_partitions.min(self.floating_ceiling_bytes() - floating),
            Use::GateMinimum => usize::MAX,
            Use::Receiving => sixteenths(3) - used[Use::Receiving as usize],
        };
        share.min(self.total_bytes - used.iter().sum::<usize>())
    }

    /// Every change to what is used goes through here.
    fn update<T>(&self, change: impl FnOnce(&mut [usize; 4]) -> T) -> T {
        let mut used = lock(&self.used_bytes);
        let outcome = change(&mut used);
        self.free_floating_bytes.store(self.free_bytes(&used, Use::PartitionFloating), Relaxed);
        outcome
    }

    /// Charges what `choose` makes of the bytes that are free for `purpose`.
    pub(crate) fn charge(self: &Arc<Self>, purpose: Use, choose: impl FnOnce(usize) -> usize) -> Charge {
        self.update(|used| {
            let free = self.free_bytes(used, purpose);
            let bytes = choose(free).min(free);
            used[purpose as usize] += bytes;
            Charge { budget: self.clone(), purpose, bytes }
        })
    }

    /// Charges all of `bytes`, or says why `what` cannot open.
    pub(crate) fn reserve(self: &Arc<Self>, purpose: Use, bytes: usize, what: &str) -> Result<Charge> {
        let mut free_bytes = 0;
        let charge = self.charge(purpose, |free| {
            free_bytes = free;
            if bytes <= free { bytes } else { 0 }
        });
        if charge.bytes == bytes {
            return Ok(charge);
        }
        let total = self.total_bytes;
        let message = format!(
            "{what} needs {bytes} bytes, but only {free_bytes} of the budget of {total} are free for it; \
             raise memory_budget_bytes"
        );
        Err(Error::new(ErrorKind::Budget, message))
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Raises this charge to `bytes`, if it is less. False if so much is not free.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let mut added = self.budget.charge(self.purpose, |free| if more <= free { more } else { 0 });
        self.bytes += std::mem::take(&mut added.bytes);
        self.bytes >= bytes
    }

    /// Moves `bytes` of this charge into one of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), purpose: self.purpose, bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.update(|used| used[self.purpose as usize] -= self.bytes);
    }
}
