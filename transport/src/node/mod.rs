//! What a node is made of, apart from its connections: settings, the memory budget, the registry of
//! partitions and the flush timer.

pub(crate) mod budget;
pub(crate) mod config;
pub(crate) mod flusher;
pub(crate) mod gate;
pub(crate) mod partition;
pub(crate) mod registry;
pub(crate) mod sizing;
pub(crate) mod state;
pub(crate) mod stored;
pub(crate) mod subscribers;
pub(crate) mod tcp_stats;
pub(crate) mod thread;
#[cfg(feature = "tls")]
pub(crate) mod tls;
