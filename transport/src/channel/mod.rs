//! One channel as its reader sees it.
//!
//! A [`ChannelReader`] waits for the channel to open, reads chunks from a ring or from a [`remote`] queue,
//! and settles its [`EndReason`]. Other threads reach the channel through its [`ChannelHandle`].

pub(crate) mod announcement;
mod consumed;
mod counts;
mod durability;
mod ending;
mod handle;
mod position;
mod reader;
mod receipt;
pub(crate) mod remote;
mod source;
mod subscription;

use std::sync::atomic;

pub use counts::{ChannelGauges, ReadCounts};
pub use durability::{Durability, Hold};
pub use ending::{EndReason, Ending};
pub(crate) use handle::CloseGuard;
pub use handle::{
    ChannelCommand, ChannelHandle, ChannelId, ChannelSpec, CommandSender, GateShared, ProducerCheck,
    RetryPolicy,
};
pub(crate) use position::unix_ms;
pub use position::{ExactPosition, Position, PositionKind};
pub use reader::ChannelReader;
pub use receipt::{Acknowledgement, Receipt};
pub(crate) use source::Source;
pub use subscription::{Fallback, JoinRequest, Joined, WhenBehind};
