//! What a channel borrows of the node's budget for credit. Its gate is the taker, and the gate's channels
//! divide its portion among them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{Lender, Loan};

/// What one gate's channels hold beyond their minimums. Relaxed throughout: the counters guard no memory.
pub struct GateCredit {
    lender: Arc<Lender>,
    /// The node's limit on one channel's window.
    pub(super) max_window_bytes: u64,
    lent_bytes: AtomicU64,
    /// The channels that hold any.
    holders: AtomicU64,
}

impl GateCredit {
    /// For a gate that holds nothing yet.
    pub fn new(lender: &Arc<Lender>, max_window_bytes: Option<usize>) -> Arc<Self> {
        let max_window_bytes = max_window_bytes.map_or(u64::MAX, |bytes| bytes as u64);
        Arc::new(Self { lender: lender.clone(), max_window_bytes, lent_bytes: 0.into(), holders: 0.into() })
    }
}

/// The credit that a channel asks for, beyond its minimum.
#[derive(Clone, Copy, Default)]
pub(super) struct WantedCredit {
    /// What its sender has been promised already.
    pub(super) owed_bytes: u64,
    /// What it has shown that it needs.
    pub(super) shown_bytes: u64,
    /// What it would like on trust.
    pub(super) hoped_bytes: u64,
}

/// The credit that one channel holds beyond its minimum, spent or not.
pub(super) struct CreditLoan {
    pub(super) gate: Arc<GateCredit>,
    bytes: u64,
    /// Covers the part of that which is not in slabs, as those are charged on their own.
    loan: Loan,
}

impl CreditLoan {
    pub(super) fn new(gate: Arc<GateCredit>) -> Self {
        Self { loan: gate.lender.loan(), gate, bytes: 0 }
    }

    pub(super) fn lender(&self) -> &Arc<Lender> {
        &self.gate.lender
    }

    /// Moves towards what is wanted, never below what is owed, and returns what it holds then.
    pub(super) fn adjust(&mut self, wanted: WantedCredit, in_slabs_bytes: u64) -> u64 {
        let (gate, old_bytes) = (&*self.gate, self.bytes);
        let gate_bytes = gate.lent_bytes.load(Relaxed);
        let allowed = |wanted_bytes: u64, shown_bytes| {
            if wanted_bytes == 0 {
                return 0;
            }
            let all_bytes = gate.lender.allowance(gate_bytes as usize, shown_bytes, 1) as u64;
            // Siblings that have stopped may hold all of the gate's portion. An even part is due anyway.
            let even_bytes = all_bytes / (gate.holders.load(Relaxed) + u64::from(old_bytes == 0));
            wanted_bytes.min(all_bytes.saturating_sub(gate_bytes - old_bytes).max(even_bytes))
        };
        self.bytes = allowed(wanted.shown_bytes, usize::MAX)
            .max(allowed(wanted.hoped_bytes, 0))
            .max(wanted.owed_bytes);
        if !self.loan.resize(self.bytes.saturating_sub(in_slabs_bytes) as usize) {
            self.bytes = self.loan.bytes() as u64 + in_slabs_bytes;
        }
        replace_term(&gate.lent_bytes, old_bytes, self.bytes);
        replace_term(&gate.holders, old_bytes.min(1), self.bytes.min(1));
        self.bytes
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
        self.adjust(WantedCredit::default(), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: WantedCredit = WantedCredit { owed_bytes: 0, shown_bytes: u64::MAX, hoped_bytes: 0 };

    #[test]
    fn the_channels_of_a_gate_divide_one_portion_even_if_the_first_stopped_with_all_of_it() {
        let lender = Lender::new(256 << 20);
        let (gate, portion) = (GateCredit::new(&lender, None), lender.allowance(0, usize::MAX, 1) as u64);
        let mut channels = Vec::from_iter((0..1000).map(|_| CreditLoan::new(gate.clone())));
        assert_eq!([0, 1].map(|index| channels[index].adjust(ALL, 0)), [portion, portion / 2]);
        for _ in 0..3 {
            channels.iter_mut().for_each(|channel| _ = channel.adjust(ALL, 0));
        }
        assert!(lender.used_bytes() as u64 <= portion);
        assert!(channels.iter().all(|channel| channel.bytes >= portion / 1000));
        drop(channels);
        assert_eq!(lender.used_bytes(), 0);
    }
}
