//! How much of a pool's floating memory each owner may hold. A pool lends by the rule of its node's budget
//! (`lender.rs`): all but the last quarter on trust, and that by what each reader has released recently.
//! "Recently" is measured in bytes released, so no clock is read.

use crate::lender::allowance;

#[derive(Clone, Copy, Default)]
struct Share {
    held_bytes: usize,
    /// What its reader has released, halved for each epoch up to `epoch`.
    recent_bytes: usize,
    epoch: u64,
}

pub(super) struct Shares {
    owners: Box<[Share]>,
    /// The sum of all recent bytes.
    recent_bytes: usize,
    epoch: u64,
}

impl Shares {
    pub(super) fn new(owners: usize) -> Self {
        Self { owners: vec![Share::default(); owners].into(), recent_bytes: 0, epoch: 0 }
    }

    pub(super) fn held_bytes(&self, owner: usize) -> usize {
        self.owners[owner].held_bytes
    }

    pub(super) fn add(&mut self, owner: usize, bytes: usize) {
        self.owners[owner].held_bytes += bytes;
    }

    pub(super) fn remove(&mut self, owner: usize, bytes: usize) {
        self.owners[owner].held_bytes -= bytes;
    }

    fn recent_bytes(&self, owner: usize) -> usize {
        let share = &self.owners[owner];
        share.recent_bytes >> (self.epoch - share.epoch).min(u64::from(usize::BITS) - 1)
    }

    /// `owner`'s reader has released `bytes`. An epoch ends when twice `limit_bytes` are recent.
    pub(super) fn consume(&mut self, owner: usize, bytes: usize, limit_bytes: usize) {
        let recent_bytes = self.recent_bytes(owner) + bytes;
        self.owners[owner] = Share { recent_bytes, epoch: self.epoch, ..self.owners[owner] };
        self.recent_bytes += bytes;
        if self.recent_bytes / 2 > limit_bytes {
            (self.recent_bytes, self.epoch) = (self.recent_bytes / 2, self.epoch + 1);
        }
    }

    /// Twice `owner`'s part of `free_bytes` by recent consumption, and no more than it has consumed. So
    /// readers that stall together leave a third of what was free.
    pub(super) fn shown_bytes(&self, owner: usize, free_bytes: usize) -> usize {
        let recent_bytes = self.recent_bytes(owner);
        let fraction = recent_bytes as f64 / self.recent_bytes.max(1) as f64;
        recent_bytes.min((2.0 * fraction * free_bytes as f64) as usize)
    }

    /// What `owner` may hold if it has shown `shown_bytes`. Its portion is large, since the backlog limit
    /// keeps it from taking all that it may.
    pub(super) fn allowance(
        &self,
        owner: usize,
        shown_bytes: usize,
        free_bytes: usize,
        limit_bytes: usize,
    ) -> usize {
        allowance(shown_bytes, free_bytes + self.held_bytes(owner), limit_bytes / 4, |bytes| bytes / 5 * 4)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const LIMIT_BYTES: usize = 16 << 20;

    /// Lends to `owners` in turn until none gets more. Returns what is left of `free_bytes`.
    fn stall(shares: &mut Shares, owners: std::ops::Range<usize>, mut free_bytes: usize) -> usize {
        loop {
            let before_bytes = free_bytes;
            for owner in owners.clone() {
                let shown_bytes = shares.shown_bytes(owner, free_bytes);
                if shares.held_bytes(owner) < shares.allowance(owner, shown_bytes, free_bytes, LIMIT_BYTES) {
                    shares.add(owner, 8192);
                    free_bytes -= 8192;
                }
            }
            if free_bytes == before_bytes {
                return free_bytes;
            }
        }
    }

    #[test]
    fn readers_that_never_read_leave_a_quarter_and_those_that_stall_together_a_third_of_that() {
        for count in [1, 3, 100] {
            let mut shares = Shares::new(3000);
            let free_bytes = stall(&mut shares, 100..3000, LIMIT_BYTES);
            assert_eq!(free_bytes, LIMIT_BYTES / 4);
            (0..30_000).for_each(|turn| shares.consume(turn % count, 8192, LIMIT_BYTES));
            let left_bytes = stall(&mut shares, 0..count, free_bytes);
            assert!((free_bytes / 4..free_bytes * 2 / 3).contains(&left_bytes), "{count}: {left_bytes}");
        }
    }

    #[test]
    fn what_a_reader_has_shown_fades_while_others_read() {
        let mut shares = Shares::new(2);
        (0..60_000).for_each(|turn| shares.consume(turn / 30_000, 8192, LIMIT_BYTES));
        assert!(shares.shown_bytes(0, LIMIT_BYTES) < 8192);
    }
}
