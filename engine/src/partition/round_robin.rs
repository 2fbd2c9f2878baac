//! Which subpartition gets the next round-robin write.

use tidegate_shm::Writer;

pub(super) struct RoundRobin {
    /// The subpartition whose turn it is, unless it has ended.
    pub(super) next: usize,
    pub(super) subpartitions: usize,
}

impl RoundRobin {
    /// Skips the subpartitions that were finished or failed alone, and returns the next.
    pub(super) fn next_open(&mut self, pool: &Writer) -> usize {
        for _ in 0..self.subpartitions {
            if !pool.has_ended(self.next) {
                break;
            }
            self.advance();
        }
        self.next
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.next = if self.next + 1 == self.subpartitions { 0 } else { self.next + 1 };
    }
}
