//! What a pool asks of whoever pays for its memory.

/// Pays for a pool's floating buffers as the pool comes to need them.
pub trait PoolBudget: Send + Sync {
    /// The floating bytes that the pool may have now that its readers have released `consumed_bytes`
    /// in all. It is asked for each buffer, so it must not lock.
    fn limit_bytes(&self, consumed_bytes: usize) -> usize;

    /// Pays for `floating_bytes` in all, which is more than at the last call. False if it cannot.
    fn grow(&self, floating_bytes: usize) -> bool;

    /// Whether readers may pin the next buffer. It must not lock either.
    fn allows_pins(&self) -> bool;

    /// The writer has ended, and will never touch `untouched_bytes` of the parts that do not float.
    fn finish(&self, untouched_bytes: usize);

    /// What it pays now.
    fn charged_bytes(&self) -> usize;
}

/// Allows a pool all that its config describes.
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
