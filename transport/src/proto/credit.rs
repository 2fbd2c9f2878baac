//! Credit: its units, and the node's pool of the part that floats.
//!
//! Credit is counted in bytes from a channel's start. Every channel has [`MIN_CREDIT_BYTES`]
//! beyond what its gate has consumed. More comes from the pool, against the backlog that the
//! sender reports. Credit cannot be called back, so what is granted without a backlog, to spare a
//! busy channel the round trip, comes only from the pool's first half.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What a channel may always have in flight, and starts with.
pub const MIN_CREDIT_BYTES: u64 = 6 << 10;
/// The most that a channel may have in flight.
pub(super) const MAX_CREDIT_BYTES: u64 = 2 << 20;
/// How far beyond its credit a sender may go with events, so that a barrier needs none.
pub(super) const EVENT_OVERDRAFT_BYTES: u64 = 20 << 10;
/// What a frame costs besides its body, so that many small ones are bounded too.
pub(super) const FRAME_COST_BYTES: u64 = 64;

pub(crate) fn cost(len: usize) -> u64 {
    len as u64 + FRAME_COST_BYTES
}

/// A node's floating credit. Relaxed throughout: the counters guard no memory.
pub struct CreditPool {
    total_bytes: usize,
    lent_bytes: AtomicUsize,
    gates: AtomicUsize,
    channels: AtomicUsize,
}

impl CreditPool {
    /// A pool of `total_bytes`.
    pub fn new(total_bytes: usize) -> Arc<Self> {
        Arc::new(Self { total_bytes, lent_bytes: 0.into(), gates: 0.into(), channels: 0.into() })
    }

    /// What channels hold now.
    pub fn lent_bytes(&self) -> usize {
        self.lent_bytes.load(Relaxed)
    }

    /// Admits one more gate. All gates have equal shares, for as long as they live.
    pub fn share(self: &Arc<Self>) -> Arc<CreditShare> {
        self.gates.fetch_add(1, Relaxed);
        Arc::new(CreditShare { pool: self.clone(), lent_bytes: 0.into(), channels: 0.into() })
    }
}

/// One gate's part of a [`CreditPool`].
pub struct CreditShare {
    pool: Arc<CreditPool>,
    lent_bytes: AtomicUsize,
    channels: AtomicUsize,
}

impl Drop for CreditShare {
    fn drop(&mut self) {
        self.pool.gates.fetch_sub(1, Relaxed);
    }
}

/// The floating credit that one channel holds.
pub(super) struct CreditLoan {
    share: Arc<CreditShare>,
    bytes: usize,
}

impl CreditLoan {
    pub(super) fn new(share: Arc<CreditShare>) -> Self {
        share.channels.fetch_add(1, Relaxed);
        share.pool.channels.fetch_add(1, Relaxed);
        Self { share, bytes: 0 }
    }

    /// What the channel may hold without a backlog to show for it.
    pub(super) fn advance_bytes(&self) -> u64 {
        let pool = &self.share.pool;
        let plentiful = pool.lent_bytes() - self.bytes <= pool.total_bytes / 2;
        if plentiful { (pool.total_bytes / 2 / pool.channels.load(Relaxed)) as u64 } else { 0 }
    }

    /// Moves towards `wanted_bytes`, never below `owed_bytes`, and returns what it holds then.
    pub(super) fn adjust(&mut self, owed_bytes: u64, wanted_bytes: u64) -> u64 {
        let (share, pool) = (&*self.share, &*self.share.pool);
        let gate_bytes = pool.total_bytes / pool.gates.load(Relaxed);
        // A stalled channel must not take all that its siblings could use.
        let channel_bytes = gate_bytes / share.channels.load(Relaxed).min(4);
        let left_bytes = gate_bytes.saturating_sub(share.lent_bytes.load(Relaxed) - self.bytes);
        let target = (wanted_bytes as usize).min(channel_bytes).min(left_bytes).max(owed_bytes as usize);
        if target < self.bytes {
            pool.lent_bytes.fetch_sub(self.bytes - target, Relaxed);
            share.lent_bytes.fetch_sub(self.bytes - target, Relaxed);
            self.bytes = target;
        } else if target > self.bytes {
            let more = |lent: usize| (target - self.bytes).min(pool.total_bytes - lent);
            let got = more(pool.lent_bytes.update(Relaxed, Relaxed, |lent| lent + more(lent)));
            share.lent_bytes.fetch_add(got, Relaxed);
            self.bytes += got;
        }
        self.bytes as u64
    }
}

impl Drop for CreditLoan {
    fn drop(&mut self) {
        self.adjust(0, 0);
        self.share.channels.fetch_sub(1, Relaxed);
        self.share.pool.channels.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_is_shared_out_again_as_gates_open_and_close() {
        let pool = CreditPool::new(1200);
        let mut first = CreditLoan::new(pool.share());
        assert_eq!(first.adjust(0, u64::MAX), 1200);

        let mut second = CreditLoan::new(pool.share());
        assert_eq!(second.adjust(0, u64::MAX), 0);
        // What the sender was promised stays with it until it is used.
        assert_eq!(first.adjust(900, u64::MAX), 900);
        assert_eq!((first.adjust(0, u64::MAX), second.adjust(0, u64::MAX)), (600, 600));

        drop(first);
        assert_eq!(second.adjust(0, u64::MAX), 1200);
        drop(second);
        assert_eq!(pool.lent_bytes(), 0);
    }

    #[test]
    fn credit_floats_to_a_backlog_but_one_channel_cannot_take_it_all() {
        let pool = CreditPool::new(1200);
        let share = pool.share();
        let mut channels = [(); 6].map(|()| CreditLoan::new(share.clone()));
        let wanted = [u64::MAX, 0, 50, 0, u64::MAX, 0];
        assert_eq!(
            Vec::from_iter(channels.iter_mut().zip(wanted).map(|(channel, bytes)| channel.adjust(0, bytes))),
            [300, 0, 50, 0, 300, 0]
        );
        assert_eq!((channels[0].adjust(0, 0), pool.lent_bytes()), (0, 350));
    }
}
