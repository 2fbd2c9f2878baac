//! How much of a remote channel its gate has consumed, and the mark at which the I/O thread wants
//! to be told, because more credit is due then.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

// From the parent module, so that the loom model can supply its own.
use super::atomic::{AtomicU64, fence};

/// Each side stores its own word, fences, and loads the other's. So when the count meets the mark,
/// at least one of them notices. It guards no other memory.
#[derive(Default)]
pub struct ConsumedCounter {
    count: AtomicU64,
    mark: AtomicU64,
}

impl ConsumedCounter {
    /// The count.
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Raises the count. True if it has reached the mark, which the caller must then signal.
    pub fn raise_to(&self, count: u64) -> bool {
        self.count.store(count, Relaxed);
        // Partner: the fence in `want`.
        fence(SeqCst);
        count >= self.mark.load(Relaxed)
    }

    /// Asks for a signal when the count reaches `mark`. False if it has already.
    pub fn want(&self, mark: u64) -> bool {
        self.mark.store(mark, Relaxed);
        // Partner: the fence in `raise_to`.
        fence(SeqCst);
        self.count() < mark
    }
}
