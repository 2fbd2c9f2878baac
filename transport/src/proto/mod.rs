//! The protocol. Nothing here touches a socket or reads a clock, so all of it runs in the simulation.
//!
//! After the [`handshake`], the state machine in [`control`] opens and closes channels by exchanging
//! [`message`]s. On TCP, those and the records travel in [`frame`]s.
//!
//! A [`Connection`] carries channels both ways. For each channel that it serves, an [`Outbound`]
//! reads the subpartition's ring and cuts it into frames as credit allows. For each channel that
//! it receives, an [`Inbound`] checks the frames, grants credit, and queues views of the
//! [`RecvBuffer`]'s slabs for the gate's [`RemoteReader`].

pub(crate) mod compression;
mod connection;
pub mod control;
mod credit;
pub mod frame;
pub mod handshake;
mod inbound;
mod liveness;
pub mod message;
mod outbound;
mod pacer;
pub(crate) mod peers;
mod recv_buffer;
mod repeats;
mod send_queue;
mod signals;
mod stream;
#[cfg(feature = "tls")]
pub(crate) mod tls;

pub use crate::channel::announcement::Announcement;
pub use crate::channel::remote::{RemoteQueue, RemoteReader};
pub use compression::PackingGovernor;
pub use connection::{Connection, ConnectionCommand};
pub use credit::{GateCredit, MIN_CREDIT_BYTES};
pub use inbound::Inbound;
pub use outbound::Outbound;
pub use pacer::Pacer;
pub use recv_buffer::RecvBuffer;
pub use send_queue::Slices;
pub use signals::IoSignals;
pub use stream::Stream;

/// What a peer did wrong.
pub type Fault = &'static str;
