//! Reserving minimums of a node's budget. `tidegate_shm::Lender` has the rule for all that is lent beyond them.

use tidegate_shm::Loan;

use crate::{Error, ErrorExt, ErrorKind, NodeState, Result};

impl NodeState {
    /// Reserves `bytes` for a partition or its store. It leaves a little for gates, without which a node
    /// that is full of partitions could not even read them.
    pub(crate) fn reserve_for_partition(&self, bytes: usize, what: &str) -> Result<Loan> {
        self.reserve(bytes, self.lender.total_bytes() / 16, what)
    }

    /// Reserves `bytes` if that leaves `leave_bytes` free, or says why `what` cannot open.
    pub(crate) fn reserve(&self, bytes: usize, leave_bytes: usize, what: &str) -> Result<Loan> {
        self.lender.reserve(bytes, leave_bytes).map_err(|free_bytes| {
            let total_bytes = self.lender.total_bytes();
            let message = format!(
                "{what} needs {bytes} bytes, but only {free_bytes} of the budget of {total_bytes} are free for it; \
                 raise memory_budget_bytes"
            );
            Error::new(ErrorKind::Budget, message)
        })
    }
}
