//! Ordered, credited channels for Tidegate, between threads, processes and hosts.
//!
//! This crate is internal to the `tidegate` crate and makes no promise of a stable API.
//!
//! A [`NodeRuntime`] is a running node. A producer publishes a [`PublishedPartition`] on it and writes
//! to its rings. A consumer reads each channel through a [`ChannelReader`]. The control thread connects
//! the two, and then stands aside: local data never passes it, and remote data passes an I/O thread.
//!
//! Dependencies run one way: `runtime` ► `io`, [`store`] ► [`proto`] ► `node` ► `channel`.

// First, so that its macro is in scope in the others.
#[macro_use]
mod log;

mod address;
mod channel;
mod error;
mod io;
pub mod limits;
mod node;
mod peer;
pub mod proto;
pub mod record;
mod runtime;
mod slab;
pub mod store;

pub use address::{Address, ToAddress};
pub use channel::{Acknowledgement, Durability, ExactPosition, Hold, Position, PositionKind, ReadCounts};
pub use channel::{ChannelCommand, ChannelGauges, ChannelHandle, ChannelId, ChannelReader};
pub use channel::{ChannelSpec, CommandSender, EndReason, Ending, GateShared, ProducerCheck, RetryPolicy};
pub use channel::{Fallback, JoinRequest, Joined, WhenBehind};
pub use error::{Error, ErrorExt, ErrorKind, Escaped, Result, check_origin};
pub use io::{SharedLoop, Sockets, Stranger, loopback_stranger};
pub use node::config::{Compression, Config, Driver};
pub use node::gate::Request;
pub use node::partition::{PublishOptions, PublishedPartition, SubpartitionStatus, TaskEventHandler};
pub use node::sizing::PoolRequest;
pub use node::state::NodeState;
pub use node::subscribers::SubscriberStatus;
#[cfg(feature = "tls")]
pub use node::tls::Certificates;
pub use peer::{Peer, Routing, Transport};
pub use runtime::{NodeHandle, NodeRuntime, Publication};
pub use slab::{Slab, SlabPool, View};

/// Locks a mutex whose data stays sound when a holder panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
