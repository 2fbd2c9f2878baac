//! One channel as its reader sees it.
//!
//! A [`ChunkReader`] reads chunks from a ring or from a [`remote`] queue, and counts what it has read. A
//! gate wraps it in a [`ChannelReader`], which waits for the channel to open and records its
//! [`Ending`]. Other threads reach the channel through its [`ChannelHandle`].

pub(crate) mod chunks;
mod consumed;
mod ending;
mod handle;
mod position;
mod reader;
mod receipt;
pub(crate) mod remote;

use std::sync::atomic;

pub use chunks::{ChannelGauges, ChunkInfo, ChunkReader, ReadCounts};
pub use ending::{EndReason, Ending};
pub(crate) use handle::CloseGuard;
pub use handle::{
    ChannelCommand, ChannelHandle, ChannelId, ChannelSpec, CommandSender, GateShared, ProducerCheck,
    RetryPolicy,
};
pub use position::{ExactPosition, Position, PositionKind};
pub use reader::ChannelReader;
pub use receipt::{Acknowledgement, Receipt};
