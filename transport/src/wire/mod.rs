//! The TCP protocol as a state machine. It takes bytes and ticks, and does no I/O.
//!
//! A [`Connection`] carries channels both ways. For each channel that it serves, an [`Outbound`]
//! reads the subpartition's ring and cuts it into frames as credit allows. For each channel that
//! it receives, an [`Inbound`] checks the frames, grants credit, and queues views of the
//! [`Intake`]'s slabs for the gate's [`Receiver`].

mod connection;
mod credit;
pub mod frame;
mod inbound;
mod intake;
mod outbound;
mod outbox;
mod pace;
mod receiver;

pub use connection::Connection;
pub use credit::{CreditPool, CreditShare, MIN_CREDIT_BYTES};
pub use inbound::Inbound;
pub use intake::Intake;
pub use outbound::Outbound;
pub use pace::Pace;
pub use receiver::{Announcement, Arrival, Queue, Receiver};

/// What a peer did wrong.
pub type Fault = &'static str;
