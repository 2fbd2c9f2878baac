//! Ordered, credited channels for Tidegate, between threads, processes and hosts.
//!
//! This crate is internal to the `tidegate` crate and makes no promise of a stable API.
//!
//! A [`Host`] is one node's share of it. A producer publishes an [`Export`] and writes to its
//! rings. A consumer reads each channel through an [`Inlet`]. The control thread connects the two,
//! and then stands aside: local data never passes it, and remote data passes an I/O thread, which
//! runs the [`wire`] protocol.

mod address;
mod budget;
mod config;
mod context;
mod control;
mod driver;
mod error;
mod export;
mod flusher;
pub mod handshake;
mod host;
mod inlet;
pub mod limits;
pub mod message;
pub mod record;
mod registry;
mod sizing;
mod watch;
pub mod wire;

pub use address::{Address, ToAddress};
pub use budget::{Budget, Charge};
pub use config::{Config, Driver, Transport};
pub use context::Report;
pub use driver::Assist;
pub use error::{Error, ErrorKind, Escaped, Result};
pub use export::{Export, LaneStatus, TaskEventHandler};
pub use host::{Host, Port};
pub use inlet::{Delivery, GateContext, Inlet, InletHandle, Patience, ProducerCheck};
pub use sizing::PoolRequest;

/// Locks a mutex whose data stays sound when a holder panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
