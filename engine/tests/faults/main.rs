//! What must hold when peers die, hosts are locked down and limits are reached, through the public
//! API. These are quick forms. `.ci/soak` sets `TIDEGATE_FULL`, which brings the full counts and the
//! checks that depend on timing.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod addresses;
mod deaths;
mod descriptors;
mod hosts;
mod limits;
mod liveness;
mod memory;
mod panics;
mod shutdown;
mod soak;
mod strangers;
mod uring;
mod wakeups;
