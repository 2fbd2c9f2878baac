//! What a node knows of the node at the other end of a channel.

use std::fmt;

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

/// How a keyed partition spreads its keys. Equal keys meet only if all their producers agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Routing {
    pub subpartitions: u32,
    pub key_groups: u32,
}

/// The other end of a connection.
#[derive(Debug)]
pub struct Peer {
    /// Its name in errors and metrics.
    pub name: String,
    /// How the channels to it travel.
    pub transport: Transport,
}
