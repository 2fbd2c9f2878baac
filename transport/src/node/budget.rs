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
        Arc::new(Self { total_bytes, used_bytes: Mutex::default() })
    }

    /// The ceiling.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// What is charged now.
    pub fn used_bytes(&self) -> usize {
        lock(&self.used_bytes).iter().sum()
    }

    /// Charges what `choose` makes of the bytes that are free for `purpose`.
    pub(crate) fn charge(self: &Arc<Self>, purpose: Use, choose: impl FnOnce(usize) -> usize) -> Charge {
        let mut used = lock(&self.used_bytes);
        let sixteenths = |count: usize| self.total_bytes / 16 * count;
        let floating = used[Use::PartitionFloating as usize];
        let for_partitions = sixteenths(10) - used[Use::PartitionMinimum as usize] - floating;
        let share = match purpose {
            Use::PartitionMinimum => for_partitions,
            Use::PartitionFloating => for_partitions.min(sixteenths(4) - floating),
            Use::GateMinimum => usize::MAX,
            Use::Receiving => sixteenths(3) - used[Use::Receiving as usize],
        };
        let free = share.min(self.total_bytes - used.iter().sum::<usize>());
        let bytes = choose(free).min(free);
        used[purpose as usize] += bytes;
        Charge { budget: self.clone(), purpose, bytes }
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

    /// Moves `bytes` of this charge into one of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), purpose: self.purpose, bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.budget.used_bytes)[self.purpose as usize] -= self.bytes;
    }
}
