//! A node's memory budget, and the one rule by which it is lent.
//!
//! Minimums are reserved when something opens, so opening can be refused but running cannot starve. All
//! else is lent: floating buffers, credit, receive buffers and the buffers that kept records pin. What a
//! consumer holds when it stops cannot be called back. So a *taker* gets the lesser of what it has shown
//! that it consumes and a portion of what is free, and a latecomer always finds some.
//!
//! The atomics of this file are relaxed: they count bytes, and guard no memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A portion is what a taker would get if it shared the free memory with this many more. A smaller number
/// leaves too little beside thirty gates that have stopped, and a larger one gives a lone gate too little.
const LATECOMERS: usize = 23;

/// The rule. A taker may hold its `portion` of `free_bytes`, as far as `shown_bytes` reach. Until then it
/// borrows *on trust*, and gets its portion of only what is free beyond `untrusted_bytes`.
#[inline]
pub(crate) fn allowance(
    shown_bytes: usize,
    free_bytes: usize,
    untrusted_bytes: usize,
    portion: impl Fn(usize) -> usize,
) -> usize {
    portion(free_bytes).min(shown_bytes.max(portion(free_bytes.saturating_sub(untrusted_bytes))))
}

/// The ceiling on a node's buffers, and what is charged against it.
pub struct Lender {
    total_bytes: usize,
    used_bytes: AtomicUsize,
    /// The part of that which is charged for pools whose writers have ended.
    pub(crate) finished_bytes: AtomicUsize,
}

impl Lender {
    /// A budget of which nothing is used.
    pub fn new(total_bytes: usize) -> Arc<Self> {
        Arc::new(Self { total_bytes, used_bytes: 0.into(), finished_bytes: 0.into() })
    }

    /// The ceiling.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// What is charged now.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.total_bytes - self.used_bytes()
    }

    /// The end of the budget that is never lent, so that the minimums of latecomers fit.
    fn unlent_bytes(&self) -> usize {
        self.total_bytes / 8
    }

    /// What a taker may hold beyond its minimum, if it holds `held_bytes` and has shown a need for
    /// `shown_bytes`. It counts as `takers` of them, and so gets at most half of what is free.
    ///
    /// Half of the budget is lent on trust. After that, a taker starts with a sixteenth of its portion.
    pub fn allowance(&self, held_bytes: usize, shown_bytes: usize, takers: usize) -> usize {
        let free_bytes = self.free_bytes().saturating_add(held_bytes).saturating_sub(self.unlent_bytes());
        let takers = takers.clamp(1, LATECOMERS);
        let portion = |bytes| bytes / (takers + LATECOMERS) * takers;
        let untrusted_bytes = self.total_bytes / 2 - self.unlent_bytes();
        allowance(shown_bytes.max(portion(free_bytes) / 16), free_bytes, untrusted_bytes, portion)
    }

    /// How many takers one counts as that must have `bytes`. An empty node gives it those, up to a quarter
    /// of its budget on trust.
    pub fn takers_for(&self, bytes: usize) -> usize {
        bytes.div_ceil((self.total_bytes / 4 / LATECOMERS).max(1))
    }

    /// Charges a minimum, if that leaves `leave_bytes` free. The error is what is free for it.
    pub fn reserve(self: &Arc<Self>, bytes: usize, leave_bytes: usize) -> Result<Loan, usize> {
        self.charge(bytes, leave_bytes).map(|()| Loan { lender: self.clone(), bytes: bytes.into() })
    }

    /// A loan of nothing yet.
    pub fn loan(self: &Arc<Self>) -> Loan {
        Loan { lender: self.clone(), bytes: 0.into() }
    }

    fn charge(&self, bytes: usize, leave_bytes: usize) -> Result<(), usize> {
        let free_bytes = |used_bytes| (self.total_bytes - leave_bytes).saturating_sub(used_bytes);
        let add = |used_bytes| (bytes <= free_bytes(used_bytes)).then(|| used_bytes + bytes);
        self.used_bytes.try_update(Relaxed, Relaxed, add).map(drop).map_err(free_bytes)
    }
}

/// Bytes of the budget, which return when this is dropped.
pub struct Loan {
    lender: Arc<Lender>,
    bytes: AtomicUsize,
}

impl Loan {
    /// Whom it is from.
    pub fn lender(&self) -> &Arc<Lender> {
        &self.lender
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Borrows `bytes` more, or nothing if so much is not free. The caller keeps to its allowance.
    pub fn grow(&self, bytes: usize) -> bool {
        let charged = self.lender.charge(bytes, self.lender.unlent_bytes());
        charged.inspect(|()| _ = self.bytes.fetch_add(bytes, Relaxed)).is_ok()
    }

    /// Gives `bytes` back.
    pub fn shrink(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.lender.used_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Grows or shrinks to `bytes`. False if it stays as it was, because so much is not free.
    pub fn resize(&self, bytes: usize) -> bool {
        let old_bytes = self.bytes();
        if bytes < old_bytes {
            self.shrink(old_bytes - bytes);
        }
        bytes <= old_bytes || self.grow(bytes - old_bytes)
    }

    /// Moves `bytes` of it into a loan of their own.
    pub fn split_off(&self, bytes: usize) -> Self {
        self.bytes.fetch_sub(bytes, Relaxed);
        Self { lender: self.lender.clone(), bytes: bytes.into() }
    }

    /// Undoes [`Loan::split_off`].
    pub(crate) fn merge(&self, other: Self) {
        self.bytes.fetch_add(other.bytes.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.shrink(self.bytes());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const TOTAL_BYTES: usize = 256 << 20;

    /// Each of `count` takers, one after another, takes all that it may and keeps it.
    fn take_in_turn(lender: &Arc<Lender>, count: usize, shown_bytes: usize) -> Vec<Loan> {
        let loans = Vec::from_iter((0..count).map(|_| lender.loan()));
        loans.iter().for_each(|loan| assert!(loan.resize(lender.allowance(0, shown_bytes, 1))));
        loans
    }

    #[test]
    fn takers_that_stop_leave_a_latecomer_a_portion_and_minimums_an_eighth() {
        for (count, least_bytes) in [(0, 9 << 20), (10, 6 << 20), (30, 5 << 19), (100, 128 << 10), (1000, 0)]
        {
            let lender = Lender::new(TOTAL_BYTES);
            let loans = take_in_turn(&lender, count, usize::MAX);
            assert!(lender.allowance(0, usize::MAX, 1) >= least_bytes, "after {count}");
            assert!(lender.reserve(TOTAL_BYTES / 8, 0).is_ok());
            drop(loans);
            assert_eq!(lender.used_bytes(), 0);
        }
    }

    #[test]
    fn takers_that_show_nothing_leave_most_of_a_portion() {
        let lender = Lender::new(TOTAL_BYTES);
        let _loans = take_in_turn(&lender, 200, 0);
        assert!(lender.allowance(0, usize::MAX, 1) >= 5 << 19);
        assert_eq!(lender.allowance(0, 1 << 20, 1), 1 << 20);
    }

    #[test]
    fn busy_takers_come_to_equal_parts() {
        let lender = Lender::new(TOTAL_BYTES);
        let loans = take_in_turn(&lender, 33, usize::MAX);
        for loan in loans.iter().cycle().take(33 * 20) {
            assert!(loan.resize(lender.allowance(loan.bytes(), usize::MAX, 1)));
        }
        assert!(loans.iter().all(|loan| loan.bytes().abs_diff(4 << 20) < 4096));
    }
}
