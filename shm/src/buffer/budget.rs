//! The interface through which a pool is charged to its node's memory budget.

/// Charges a pool's floating buffers to a budget as the pool grows.
pub trait PoolBudget: Send + Sync {
    /// The floating bytes that the pool may have now that its readers have released `consumed_bytes`
    /// in all. It is asked for each buffer, so it must not lock.
    fn limit_bytes(&self, consumed_bytes: usize) -> usize;

    /// Raises the charge to cover `floating_bytes` in all. False if the budget has too little free.
    fn grow(&self, floating_bytes: usize) -> bool;

    /// Whether readers may pin the next buffer. It is asked for each buffer, so it must not lock.
    fn allows_pins(&self) -> bool;

    /// Lowers the charge once the writer has ended. `untouched_bytes` are the pages outside the floating
    /// buffers that were never committed.
    fn finish(&self, untouched_bytes: usize);

    /// What is charged for the pool now.
    fn charged_bytes(&self) -> usize;
}

/// Lets a pool grow to the full size of its config, and charges nothing.
pub(crate) struct Unlimited;

impl PoolBudget for Unlimited {
    fn limit_bytes(&self, _: usize) -> usize {
        usize::MAX
    }

    fn grow(&self, _: usize) -> bool {
        true
    }

    fn allows_pins(&self) -> bool {
        true
    }

    fn finish(&self, _: usize) {}

    fn charged_bytes(&self) -> usize {
        0
    }
}
