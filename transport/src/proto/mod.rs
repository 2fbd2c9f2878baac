//! The TCP protocol as a state machine. It takes bytes and ticks, and does no I/O.
//!
//! A [`Connection`] carries channels both ways. For each channel that it serves, an [`Outbound`]
//! reads the subpartition's ring and cuts it into frames as credit allows. For each channel that
//! it receives, an [`Inbound`] checks the frames, grants credit, and queues views of the
//! [`RecvBuffer`]'s slabs for the gate's [`RemoteReader`].

mod connection;
pub(crate) mod credit;
pub mod frame;
pub mod handshake;
mod inbound;
pub mod message;
mod outbound;
mod pacer;
mod recv_buffer;
mod send_queue;

pub use crate::channel::remote::{Announcement, ReceivedChunk, RemoteQueue, RemoteReader};
pub use connection::Connection;
pub use credit::{CreditPool, CreditShare, MIN_CREDIT_BYTES};
pub use inbound::Inbound;
pub use outbound::Outbound;
pub use pacer::Pacer;
pub use recv_buffer::RecvBuffer;

/// What a peer did wrong.
pub type Fault = &'static str;
