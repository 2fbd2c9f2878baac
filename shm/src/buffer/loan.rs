//! A pool as a taker of its node's budget: how large its floating part may be, and what it is charged.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Lender, Loan, PoolConfig};

/// What a pool asks of the budget for its floating buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolTerms {
    /// Its size, if the budget allows that.
    pub wanted_bytes: usize,
    /// The part of that which its minimum covers.
    pub base_bytes: usize,
    /// The part of that which is paid for when it opens. It includes the base.
    pub paid_bytes: usize,
    /// How many takers it counts as.
    pub takers: usize,
    /// It grows past its size for a record of up to this many bytes.
    pub large_record_bytes: usize,
}

/// What a pool has shown that it needs.
#[derive(Clone, Copy, Default)]
pub(crate) struct PoolNeed {
    /// All that its readers have released.
    pub(crate) consumed_bytes: usize,
    /// Room for large records, beyond its size.
    pub(crate) large_bytes: usize,
    /// Replacements for the buffers that closed subpartitions hold, beyond its size.
    pub(crate) stranded_bytes: usize,
}

/// All that is charged for one pool. A pool never shrinks, so it borrows buffers only as it needs them.
pub struct PoolLoan {
    pub(crate) loan: Loan,
    pub(crate) terms: PoolTerms,
    /// The part of the loan that is not for floating buffers.
    fixed_bytes: usize,
    /// What it has added to the lender's count for finished pools. Relaxed: it guards no memory.
    finished_bytes: AtomicUsize,
}

impl PoolLoan {
    /// `loan` covers the pool's minimum, its rings and the `paid_bytes` of `terms`.
    pub fn new(loan: Loan, terms: PoolTerms) -> Self {
        Self { fixed_bytes: loan.bytes() - terms.paid_bytes, loan, terms, finished_bytes: 0.into() }
    }

    /// For a pool that has all of its floating buffers, and a budget of its own.
    pub(crate) fn for_all_of(config: &PoolConfig) -> Self {
        let (unit_bytes, units) = config.floating_units();
        let bytes = unit_bytes * units;
        let loan = Lender::new(bytes).reserve(bytes, 0).expect("the budget is this large");
        Self::new(
            loan,
            PoolTerms { wanted_bytes: bytes, base_bytes: bytes, paid_bytes: bytes, ..Default::default() },
        )
    }

    /// The floating bytes that the pool may have now.
    pub(crate) fn limit_bytes(&self, need: PoolNeed) -> usize {
        let PoolTerms { wanted_bytes, base_bytes, takers, .. } = self.terms;
        let (lender, more_bytes) = (self.loan.lender(), need.large_bytes + need.stranded_bytes);
        let paid_bytes = self.loan.bytes().saturating_sub(self.fixed_bytes);
        let takers = if need.large_bytes > 0 { takers + lender.takers_for(need.large_bytes) } else { takers };
        let shown_bytes = need.consumed_bytes.saturating_add(more_bytes);
        let allowed_bytes = lender.allowance(paid_bytes.saturating_sub(base_bytes), shown_bytes, takers);
        (base_bytes + allowed_bytes).min(wanted_bytes + more_bytes).max(paid_bytes)
    }

    /// The size of a floating buffer while the pool may have `limit_bytes`.
    pub(crate) fn buffer_bytes(&self, config: &PoolConfig, limit_bytes: usize) -> usize {
        if limit_bytes >= self.terms.wanted_bytes {
            return config.buffer_bytes;
        }
        config.buffer_bytes.min(PoolConfig::buffer_bytes_for(limit_bytes, config.subpartitions))
    }

    /// The buffers that one reader may pin: its even share of half of what the pool may have at first.
    pub(crate) fn pin_buffers(&self, config: &PoolConfig) -> usize {
        let limit_bytes = self.limit_bytes(PoolNeed::default());
        limit_bytes / self.buffer_bytes(config, limit_bytes) / 2 / config.subpartitions
    }

    /// Raises the charge to cover `floating_bytes` in all. False if the budget has too little free.
    pub(crate) fn cover(&self, floating_bytes: usize) -> bool {
        self.loan.resize(self.loan.bytes().max(self.fixed_bytes + floating_bytes))
    }

    /// Takes as much of `charge` as it lacks to pay for its size and `stranded_bytes`.
    pub(crate) fn take_over(&self, charge: &Loan, stranded_bytes: usize) {
        let needed_bytes = self.fixed_bytes + self.terms.wanted_bytes + stranded_bytes;
        self.loan.merge(charge.split_off(needed_bytes.saturating_sub(self.loan.bytes()).min(charge.bytes())));
    }

    /// One kept record holds all the pages of its pool, even after the writer has ended. So records are
    /// kept as copies while finished pools hold more than is free.
    pub(crate) fn allows_pins(&self) -> bool {
        let lender = self.loan.lender();
        lender.finished_bytes.load(Relaxed) <= lender.free_bytes()
    }

    /// The writer has ended, having used `floating_bytes`, and all of its minimum but `untouched_bytes`.
    pub(crate) fn finish(&self, floating_bytes: usize, untouched_bytes: usize) {
        self.loan.resize(self.fixed_bytes.saturating_sub(untouched_bytes) + floating_bytes);
        self.finished_bytes.store(self.loan.bytes(), Relaxed);
        self.loan.lender().finished_bytes.fetch_add(self.loan.bytes(), Relaxed);
    }
}

impl Drop for PoolLoan {
    fn drop(&mut self) {
        self.loan.lender().finished_bytes.fetch_sub(*self.finished_bytes.get_mut(), Relaxed);
    }
}
