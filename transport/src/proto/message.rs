//! The control messages that open and close channels, the same on every transport.
//!
//! They are encoded with postcard, which numbers variants and fields by position.

use serde::{Deserialize, Serialize};

use crate::channel::announcement::Announcement;
use crate::channel::{ChannelId, Durability, ExactPosition, Hold, JoinRequest, Joined, PositionKind};
use crate::{Error, ErrorExt, ErrorKind, Routing, limits};

/// What two nodes tell each other about their channels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Message {
    /// Asks for a subpartition. One that was lapped or moved asks again under the same number.
    Open { channel: ChannelId, partition: String, request: OpenRequest },
    /// The partition is not there yet. The request waits for it.
    Parked { channel: ChannelId },
    /// The subpartition is the consumer's.
    Opened { channel: ChannelId, opening: Opening },
    /// The channel will carry nothing more.
    Refused { channel: ChannelId, refusal: Refusal },
    /// The consumer is done with the channel, and with all that it kept.
    Close { channel: ChannelId, finished: bool },
    /// A task event for the producer.
    TaskEvent {
        channel: ChannelId,
        #[serde(serialize_with = "put_bytes", deserialize_with = "get_bytes")]
        payload: Vec<u8>,
    },
    /// One task event was handled, or dropped because its channel has ended.
    TaskEventHandled { channel: ChannelId },
    /// Comes with the two descriptors of a gate's ready set.
    Gate { id: u64 },
    /// That ready set is forwarded to `entry` of the set `to`.
    GateForwarded { id: u64, to: u64, entry: u32 },
    /// No channel uses that ready set any more.
    GateGone { id: u64 },
    /// Comes with the three descriptors of a partition.
    Memory { id: u64 },
    /// No channel uses that partition any more.
    MemoryGone { id: u64 },
    /// The partition is stored, and the request waits for its position.
    Seeking { channel: ChannelId },
    /// How far a stored channel is on the disk. The first comes before `Opened`.
    Durable { channel: ChannelId, durability: Durability },
    /// A barrier or a cancel marker of a stored channel may be further ahead than its ring.
    Announce { channel: ChannelId, announcement: Announcement },
    /// The consumer's checkpoint needs a part of the log before its barrier.
    Hold { channel: ChannelId, hold: Hold },
    /// The store keeps that part, and the barrier is durable or never will be.
    Held { channel: ChannelId, checkpoint: u64, durability: Durability },
}

/// These two copy a payload at once, where serde would visit each byte. The encoding is the same.
fn put_bytes<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn get_bytes<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    <&[u8]>::deserialize(deserializer).map(<[u8]>::to_vec)
}

/// What a consumer asks for within a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenRequest {
    /// The subpartition.
    pub subpartition: u32,
    /// On shared memory: the ready set in which data is signalled.
    pub gate: u64,
    /// The channel's entry in that set.
    pub entry: u32,
    /// Where it starts.
    pub start: PositionKind,
    /// As in a [`ChannelSpec`](crate::ChannelSpec).
    pub resumes: bool,
    /// Its choices, should the partition be shared.
    pub join: JoinRequest,
}

/// What a consumer learns of a channel that is opened for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    /// On shared memory: the partition that has the channel's ring.
    pub memory: u64,
    /// The number of that ring.
    pub ring: u32,
    /// If it reads that ring as a subscriber: the place of its own words. Without `joined`, it is a live
    /// consumer of a stored partition.
    pub subscriber: Option<u32>,
    /// Where the channel starts, if its partition is stored or shared.
    pub start: Option<ExactPosition>,
    /// Set if it is shared.
    pub joined: Option<Joined>,
    /// How the producer spreads keys, if it has said so.
    pub routing: Option<Routing>,
}

/// Why a producer's node will not serve a channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// The partition has only this many subpartitions.
    NoSuchSubpartition(u32),
    /// It has, or had, another consumer.
    Consumed,
    /// The producer failed, for this reason.
    Failed(String),
    /// This limit was reached.
    Limit(String),
    /// The node takes no requests on this connection.
    NotListening,
    /// The channel does not have that position, as this says.
    Position(String),
}

impl Message {
    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a message has no part that can fail to encode")
    }

    /// The message in `bytes`, or what is wrong with it.
    pub fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        match postcard::from_bytes(bytes) {
            Ok(Self::Open { partition, .. }) if partition.len() > limits::NAME_BYTES => {
                Err("a name is over its limit")
            }
            Ok(message) => Ok(message),
            Err(_) => Err("a control message is malformed"),
        }
    }
}

impl Refusal {
    /// The refusal that passes `error` on.
    pub(crate) fn of(error: &Error) -> Self {
        let text = limits::cut_reason(&error.to_string()).to_owned();
        match error.kind() {
            ErrorKind::NoSuchPosition => Self::Position(text),
            ErrorKind::Budget | ErrorKind::Limit => Self::Limit(text),
            _ => Self::Failed(text),
        }
    }

    pub(crate) fn into_error(self, peer: &str, partition: &str, subpartition: usize) -> Error {
        let what = format!("subpartition {subpartition} of \"{partition}\" at {peer}");
        match self {
            Self::NoSuchSubpartition(count) => {
                let message = format!("there is no {what}: the partition has {count}, counted from 0");
                Error::new(ErrorKind::PartitionNotFound, message)
            }
            Self::Consumed => Error::new(
                ErrorKind::AlreadyConsumed,
                format!("{what} is already consumed: each has one consumer"),
            ),
            Self::Failed(reason) => Error::producer_failed(partition, &reason),
            Self::Limit(limit) => Error::new(ErrorKind::Limit, format!("{what} was refused: {limit}")),
            Self::Position(cause) => Error::new(ErrorKind::NoSuchPosition, format!("{what}: {cause}")),
            Self::NotListening => {
                Error::new(ErrorKind::Denied, format!("{what} was refused: that node does not listen"))
            }
        }
    }
}
