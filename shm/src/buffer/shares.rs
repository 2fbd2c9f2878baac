//! How much of a pool's floating memory each subpartition may hold.
//!
//! The writer cannot take memory back from a stalled reader, so the pool never lends all of it. Any
//! subpartition may use the first three quarters, until it holds a multiple of what is still free there.
//! The last quarter must be *earned*: it is lent in proportion to what each reader has released recently.
//! So readers that have never read hold none of it, and readers that stall together leave a third of
//! what was free. "Recently" is measured in bytes released, not in time, so no clock is read.

use super::config::UNIT_BYTES;

/// A subpartition may hold this many times what is free outside the last quarter.
const FREE_MULTIPLE: usize = 4;
/// Earned memory is lent in at least this many buffers, so that writer and reader work in parallel.
const EARNED_BUFFERS: usize = 4;

#[derive(Clone, Copy, Default)]
struct Share {
    held_bytes: usize,
    /// What its reader has released, halved for each epoch up to `epoch`.
    recent_bytes: usize,
    epoch: u64,
}

/// The floating memory at one moment.
#[derive(Clone, Copy)]
pub(super) struct Supply {
    pub(super) limit_bytes: usize,
    pub(super) free_bytes: usize,
    pub(super) buffer_bytes: usize,
}

pub(super) struct Shares {
    /// One for each subpartition, and one for broadcasts.
    owners: Box<[Share]>,
    /// The sum of all recent bytes.
    recent_bytes: usize,
    epoch: u64,
    /// All that readers have released.
    pub(super) consumed_bytes: usize,
}

impl Shares {
    pub(super) fn new(subpartitions: usize) -> Self {
        let owners = vec![Share::default(); subpartitions + 1].into();
        Self { owners, recent_bytes: 0, epoch: 0, consumed_bytes: 0 }
    }

    pub(super) fn held_bytes(&mut self, owner: usize) -> &mut usize {
        &mut self.owners[owner].held_bytes
    }

    fn recent_bytes(&self, owner: usize) -> usize {
        let share = &self.owners[owner];
        share.recent_bytes >> (self.epoch - share.epoch).min(u64::from(usize::BITS) - 1)
    }

    /// `owner`'s reader has released `bytes`. An epoch ends when twice `limit_bytes` are recent.
    pub(super) fn consume(&mut self, owner: usize, bytes: usize, limit_bytes: usize) {
        let recent_bytes = self.recent_bytes(owner) + bytes;
        self.owners[owner] = Share { recent_bytes, epoch: self.epoch, ..self.owners[owner] };
        self.consumed_bytes = self.consumed_bytes.saturating_add(bytes);
        self.recent_bytes += bytes;
        if self.recent_bytes / 2 > limit_bytes {
            (self.recent_bytes, self.epoch) = (self.recent_bytes / 2, self.epoch + 1);
        }
    }

    /// Twice `owner`'s part of `free_bytes` by recent consumption, and no more than it has consumed.
    pub(super) fn earned_bytes(&self, owner: usize, free_bytes: usize) -> usize {
        let recent_bytes = self.recent_bytes(owner);
        let fraction = recent_bytes as f64 / self.recent_bytes.max(1) as f64;
        recent_bytes.min((2.0 * fraction * free_bytes as f64) as usize)
    }

    /// The size of the buffer that `owner` may take for a claim of `len` bytes. `no_other_way` says
    /// that the claim is too large for the exclusive buffer, and that the owner has no backlog to wait for.
    pub(super) fn grant(
        &self,
        owner: usize,
        len: usize,
        supply: Supply,
        no_other_way: bool,
    ) -> Option<usize> {
        let Supply { limit_bytes, free_bytes, buffer_bytes } = supply;
        let (held_bytes, reserve_bytes) = (self.owners[owner].held_bytes, limit_bytes / 4);
        let has_siblings = self.owners.len() > 2;
        if !has_siblings || held_bytes < FREE_MULTIPLE * free_bytes.saturating_sub(reserve_bytes) {
            return Some(buffer_bytes);
        }
        let earned_bytes = self.earned_bytes(owner, free_bytes);
        let step_bytes = (earned_bytes / EARNED_BUFFERS).max(UNIT_BYTES).min(buffer_bytes);
        if held_bytes + step_bytes.max(len) <= earned_bytes {
            return Some(step_bytes);
        }
        (no_other_way && free_bytes > reserve_bytes / 2).then_some(len)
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
                let supply = Supply { limit_bytes: LIMIT_BYTES, free_bytes, buffer_bytes: 8192 };
                let bytes = shares.grant(owner, 100, supply, false).unwrap_or(0);
                *shares.held_bytes(owner) += bytes;
                free_bytes -= bytes;
            }
            if free_bytes == before_bytes {
                return free_bytes;
            }
        }
    }

    #[test]
    fn readers_that_never_read_leave_a_quarter() {
        assert_eq!(stall(&mut Shares::new(3000), 0..3000, LIMIT_BYTES), LIMIT_BYTES / 4);
    }

    #[test]
    fn readers_that_stall_together_leave_a_third_of_that() {
        for count in [1, 3, 100] {
            let mut shares = Shares::new(3000);
            let free_bytes = stall(&mut shares, 100..3000, LIMIT_BYTES);
            (0..30_000).for_each(|turn| shares.consume(turn % count, 8192, LIMIT_BYTES));
            let left_bytes = stall(&mut shares, 0..count, free_bytes);
            assert!((free_bytes * 3 / 10..free_bytes * 2 / 3).contains(&left_bytes), "{count}: {left_bytes}");
        }
    }

    #[test]
    fn what_a_reader_has_earned_fades_while_others_read() {
        let mut shares = Shares::new(3000);
        let free_bytes = stall(&mut shares, 2..3000, LIMIT_BYTES);
        (0..60_000).for_each(|turn| shares.consume(turn / 30_000, 8192, LIMIT_BYTES));
        assert_eq!(stall(&mut shares, 0..1, free_bytes), free_bytes);
    }
}
