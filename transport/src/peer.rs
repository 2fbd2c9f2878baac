//! What a node knows of the node at the other end of a channel.

use std::fmt;
use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};

/// How a channel's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Within one node, read in place.
    Thread,
    /// Between nodes on one host, read in place.
    Shm,
    /// Over a TCP connection.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Thread => "thread",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        })
    }
}

/// A set of optional parts of the protocol. Each hello offers one, and a connection uses the parts
/// that both offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u32);

impl Features {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// A sender may give back credit that it does not need.
    pub const REFUNDS: Self = Self(1 << 0);
    /// Barriers and their announcements carry [flags](crate::record::barrier_flags).
    pub const BARRIER_FLAGS: Self = Self(1 << 1);
    /// Data frames may be packed with LZ4.
    pub const LZ4: Self = Self(1 << 2);
    /// Channels of stored partitions open at a position, on any ring.
    pub const POSITIONS: Self = Self(1 << 3);
    /// What this build offers.
    pub const SUPPORTED: Self =
        Self(Self::REFUNDS.0 | Self::BARRIER_FLAGS.0 | Self::LZ4.0 | Self::POSITIONS.0);

    /// Whether every part of `other` is in this set.
    pub fn contains(self, other: Self) -> bool {
        self & other == other
    }
}

impl BitAnd for Features {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The other end of a connection.
#[derive(Debug)]
pub struct Peer {
    /// Its name in errors and metrics.
    pub name: String,
    /// How the channels to it travel.
    pub transport: Transport,
    /// What both ends offered.
    pub features: Features,
}
