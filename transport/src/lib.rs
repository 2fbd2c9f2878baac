//! Ordered, credited channels for Tidegate, between threads, processes and hosts.
//!
//! This crate is internal to the `tidegate` crate and makes no promise of a stable API.
//!
//! A [`NodeRuntime`] is one node's share of it. A producer publishes a [`PublishedPartition`] and writes to its
//! rings. A consumer reads each channel through a [`ChannelReader`]. The control thread connects the two,
//! and then stands aside: local data never passes it, and remote data passes an I/O thread, which
//! runs the [`proto`] protocol.

mod address;
mod channel;
mod control;
mod error;
mod io;
pub mod limits;
mod node;
pub mod proto;
pub mod record;
mod runtime;

pub use address::{Address, ToAddress};
pub use channel::{
    ChannelGauges, ChannelHandle, ChannelReader, ChunkInfo, GateShared, ProducerCheck, RetryPolicy,
};
pub use error::{Error, ErrorExt, ErrorKind, Escaped, Result};
pub use io::CallerDriver;
pub use node::budget::{Budget, Charge};
pub use node::config::{Config, Driver, Transport};
pub use node::partition::{PublishedPartition, SubpartitionStatus, TaskEventHandler};
pub use node::sizing::PoolRequest;
pub use node::state::NodeReport;
pub use runtime::{NodeHandle, NodeRuntime};

/// Locks a mutex whose data stays sound when a holder panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
