//! What must hold when peers die, hosts are locked down and limits are reached, through the public
//! API. These are quick forms. `.ci/soak` sets `TIDEGATE_FULL`, which brings the full counts and the
//! checks that depend on timing, and it runs the ignored tests, which have no quick form.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod acknowledgements;
mod addresses;
mod callers;
mod compression;
mod connections;
mod crowds;
mod deaths;
mod descriptors;
mod dialed_peers;
mod forks;
mod guest;
mod hosts;
mod leaks;
mod limits;
mod liveness;
mod memory;
mod names;
mod panics;
mod shutdown;
mod soak;
mod socket_files;
mod stored;
mod strangers;
#[cfg(feature = "tls")]
mod tls;
mod uring;
mod users;
mod wakeups;
mod zero_copy;
