//! Credit: how many bytes a channel's sender may have on their way to the gate.
//!
//! Credit is counted from a channel's start. Every channel has [`MIN_CREDIT_BYTES`] beyond what
//! its gate has consumed. A [`Window`] says how much more the channel can use, and the node's
//! [`CreditPool`] how much of that it gets.

mod pool;
mod window;

pub(super) use pool::{CreditLoan, Wanted};
pub use pool::{CreditPool, CreditShare};
pub(super) use window::Window;

pub use crate::limits::MIN_CREDIT_BYTES;
pub(super) use crate::limits::{FRAME_COST_BYTES, cost};

/// How far beyond its credit a sender may go with events, so that a barrier needs none.
pub(super) const EVENT_OVERDRAFT_BYTES: u64 = 20 << 10;
