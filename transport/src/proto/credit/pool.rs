//! The node's floating credit, and how much of it one channel may hold.
//!
//! Credit that a sender has used cannot be called back from a gate that has stopped reading. So
//! the pool never lends it all: a channel gets a part of what the others have left, and that part
//! shrinks as the pool empties ([`portion`]). Whatever `n` other channels do, a gate of one
//! channel can have `1 / (n + 2)²` of the pool. The same rule holds for a gate's channels together.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::node::budget::Use;
use crate::{Budget, Charge, lock};

/// The pool is this fraction of the budget.
const BUDGET_DIVISOR: usize = 16;
/// This fraction of the pool may be lent on trust, to channels that have not shown a need for it.
const TRUST_DIVISOR: u64 = 4;

/// What one taker may hold, if the others leave `left_bytes` of `total_bytes`: half of an unused
/// pool, and a quarter of what is left of a half-used one. With a fixed fraction, each taker that
/// stops would cut the next one's portion by the same factor, and ten would leave nothing.
fn portion(left_bytes: u64, total_bytes: u64) -> u64 {
    (left_bytes as f64 * left_bytes as f64 / (2 * total_bytes.max(1)) as f64) as u64
}

/// A node's floating credit. Relaxed throughout: the counters guard no memory.
#[derive(Default)]
pub struct CreditPool {
    total_bytes: AtomicU64,
    lent_bytes: AtomicU64,
    /// The part of `lent_bytes` that is lent on trust.
    trusted_bytes: AtomicU64,
    /// The node's limit on one channel's window.
    max_window_bytes: Option<u64>,
    /// Where `total_bytes` comes from, unless it is fixed.
    budget: Option<(Arc<Budget>, Mutex<Vec<Charge>>)>,
}

impl CreditPool {
    /// A pool of a fixed size.
    pub fn new(total_bytes: usize) -> Arc<Self> {
        Arc::new(Self { total_bytes: (total_bytes as u64).into(), ..Self::default() })
    }

    /// A pool that takes its share of `budget` from its first gate on, as far as that is free.
    pub fn of_budget(budget: Arc<Budget>, max_window_bytes: Option<usize>) -> Arc<Self> {
        let max_window_bytes = max_window_bytes.map(|bytes| bytes as u64);
        Arc::new(Self { budget: Some((budget, Mutex::default())), max_window_bytes, ..Self::default() })
    }

    /// Its size now.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes.load(Relaxed) as usize
    }

    /// What channels hold now.
    pub fn lent_bytes(&self) -> usize {
        self.lent_bytes.load(Relaxed) as usize
    }

    /// Admits one more gate, which holds nothing until its channels do.
    pub fn share(self: &Arc<Self>) -> Arc<CreditShare> {
        self.follow_budget();
        Arc::new(CreditShare { pool: self.clone(), lent_bytes: 0.into(), holders: 0.into() })
    }

    /// Grows to its share of the budget, if that was not free before and is now.
    fn follow_budget(&self) {
        let Some((budget, charges)) = &self.budget else { return };
        let missing_bytes = || budget.total_bytes() / BUDGET_DIVISOR - self.total_bytes();
        if missing_bytes() > 0 {
            let mut charges = lock(charges);
            let charge = budget.charge(Use::Receiving, |_| missing_bytes());
            if charge.bytes() > 0 {
                self.total_bytes.fetch_add(charge.bytes() as u64, Relaxed);
                charges.push(charge);
            }
        }
    }
}

/// What one gate's channels hold of a [`CreditPool`].
pub struct CreditShare {
    pool: Arc<CreditPool>,
    lent_bytes: AtomicU64,
    /// The channels that hold any.
    holders: AtomicU64,
}

/// The floating credit that a channel asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wanted {
    /// What its sender has been promised already.
    pub(crate) owed_bytes: u64,
    /// What it has shown that it needs.
    pub(crate) earned_bytes: u64,
    /// What it would like, if that is more. The difference is lent on trust.
    pub(crate) hoped_bytes: u64,
}

/// The floating credit that one channel holds.
pub(crate) struct CreditLoan {
    share: Arc<CreditShare>,
    bytes: u64,
    trusted_bytes: u64,
}

impl CreditLoan {
    pub(crate) fn new(share: Arc<CreditShare>) -> Self {
        Self { share, bytes: 0, trusted_bytes: 0 }
    }

    /// Moves all that it holds to a new loan.
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.share.clone()))
    }

    pub(crate) fn max_window_bytes(&self) -> u64 {
        self.share.pool.max_window_bytes.unwrap_or(u64::MAX)
    }

    /// Lets the pool grow. That takes a lock while the budget is short, so do not call it often.
    pub(crate) fn follow_budget(&self) {
        self.share.pool.follow_budget();
    }

    /// The most that it may hold, while the pool has lent `lent_bytes` of `total_bytes`.
    fn ceiling(&self, lent_bytes: u64, total_bytes: u64) -> u64 {
        let left_bytes = total_bytes.saturating_sub(lent_bytes - self.bytes);
        let siblings_bytes = self.share.lent_bytes.load(Relaxed) - self.bytes;
        let gate_bytes = portion((left_bytes + siblings_bytes).min(total_bytes), total_bytes);
        // Siblings that have stopped may hold all of the gate's portion. An even part is due anyway.
        let holders = self.share.holders.load(Relaxed) + u64::from(self.bytes == 0);
        let within_gate_bytes = gate_bytes.saturating_sub(siblings_bytes).max(gate_bytes / holders);
        within_gate_bytes.min(portion(left_bytes, total_bytes))
    }

    /// Moves towards what is wanted, never below what is owed, and returns what it holds then.
    pub(crate) fn adjust(&mut self, Wanted { owed_bytes, earned_bytes, hoped_bytes }: Wanted) -> u64 {
        if self.bytes == 0 && earned_bytes.max(hoped_bytes) == 0 {
            return 0;
        }
        let (share, pool) = (&*self.share, &*self.share.pool);
        let total_bytes = pool.total_bytes.load(Relaxed);
        let for_trust_bytes = total_bytes / TRUST_DIVISOR;
        let others_bytes = pool.trusted_bytes.load(Relaxed) - self.trusted_bytes;
        let on_trust_bytes = portion(for_trust_bytes.saturating_sub(others_bytes), for_trust_bytes);
        let wanted_bytes = hoped_bytes.clamp(earned_bytes, earned_bytes.saturating_add(on_trust_bytes));

        let mut bytes = self.bytes;
        let _ = pool.lent_bytes.try_update(Relaxed, Relaxed, |lent_bytes| {
            bytes = wanted_bytes.min(self.ceiling(lent_bytes, total_bytes)).max(owed_bytes);
            (bytes != self.bytes).then(|| lent_bytes - self.bytes + bytes)
        });
        // What is still owed of a window that has shrunk was earned when it was lent.
        let trusted_bytes = bytes.saturating_sub(earned_bytes).min(self.trusted_bytes.max(on_trust_bytes));
        replace_term(&pool.trusted_bytes, self.trusted_bytes, trusted_bytes);
        replace_term(&share.lent_bytes, self.bytes, bytes);
        replace_term(&share.holders, self.bytes.min(1), bytes.min(1));
        (self.bytes, self.trusted_bytes) = (bytes, trusted_bytes);
        bytes
    }
}

/// Changes one channel's part of a sum.
fn replace_term(sum: &AtomicU64, old: u64, new: u64) {
    if old != new {
        sum.fetch_add(new.wrapping_sub(old), Relaxed);
    }
}

impl Drop for CreditLoan {
    fn drop(&mut self) {
        self.adjust(Wanted::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL_BYTES: u64 = 16 << 20;
    const ALL: Wanted = Wanted { owed_bytes: 0, earned_bytes: u64::MAX, hoped_bytes: 0 };

    fn pool() -> Arc<CreditPool> {
        CreditPool::new(POOL_BYTES as usize)
    }

    #[test]
    fn gates_that_take_all_that_they_can_leave_a_latecomer_the_stated_part() {
        let (pool, mut stopped) = (pool(), Vec::new());
        for count in 0..1000_u64 {
            let mut loan = CreditLoan::new(pool.share());
            assert!(loan.adjust(ALL) >= POOL_BYTES / (count + 2).pow(2), "after {count}");
            stopped.push(loan);
        }
        drop(stopped);
        assert_eq!((pool.lent_bytes(), pool.trusted_bytes.load(Relaxed)), (0, 0));
    }

    #[test]
    fn busy_gates_come_to_equal_parts_but_what_is_owed_stays() {
        let pool = pool();
        let mut gates = [(); 4].map(|()| CreditLoan::new(pool.share()));
        assert_eq!(gates.each_mut().map(|gate| gate.adjust(ALL))[..2], [8 << 20, 2 << 20]);
        assert_eq!(gates[0].adjust(Wanted { owed_bytes: 7 << 20, ..ALL }), 7 << 20);
        let mut round = || gates.each_mut().map(|gate| gate.adjust(ALL) >> 17);
        assert_eq!([(); 20].map(|()| round())[19], [19; 4]);
    }

    #[test]
    fn a_gate_of_many_busy_channels_holds_about_as_much_as_a_gate_of_one() {
        let pool = pool();
        let share = pool.share();
        let mut channels = Vec::from_iter((0..1000).map(|_| CreditLoan::new(share.clone())));
        for _ in 0..3 {
            channels.iter_mut().for_each(|channel| _ = channel.adjust(ALL));
        }
        assert!(pool.lent_bytes() as u64 <= POOL_BYTES / 2);
        assert!(channels.iter().all(|channel| channel.bytes >= POOL_BYTES / 2 / 1000));
    }

    #[test]
    fn a_channel_gets_credit_beside_a_sibling_that_stopped_with_all_of_the_gates() {
        let share = pool().share();
        let mut channels = [(); 1000].map(|()| CreditLoan::new(share.clone()));
        assert_eq!([0, 1].map(|index| channels[index].adjust(ALL)), [8 << 20, 2 << 20]);
    }

    #[test]
    fn only_a_quarter_is_lent_on_trust() {
        let pool = pool();
        let mut gates = Vec::from_iter((0..1000).map(|_| CreditLoan::new(pool.share())));
        for gate in &mut gates {
            gate.adjust(Wanted { hoped_bytes: u64::MAX, ..Wanted::default() });
        }
        assert!((POOL_BYTES / 5..=POOL_BYTES / 4).contains(&(pool.lent_bytes() as u64)));
    }
}
