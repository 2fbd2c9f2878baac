//! The fixed bounds that several parts share. `docs/reliability.md` lists these and the others for users.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

/// Subpartitions in a partition.
pub const SUBPARTITIONS: usize = 10_000;
/// Channels in a gate or a union.
pub const GATE_CHANNELS: usize = tidegate_shm::ReadySet::ENTRIES;
/// Channels that one peer may have open or parked.
pub const CONNECTION_CHANNELS: usize = 65_535;
/// Requests of all peers that wait for a partition to appear.
pub const PARKED_REQUESTS: usize = 262_144;
/// Peers connected at once.
pub const CONNECTIONS: usize = 4096;
/// TCP connections that the channels to one peer are spread over.
pub const PEER_CONNECTIONS: usize = 64;
/// Connections that have not finished their handshake.
pub const HANDSHAKES: usize = 256;
/// The name of a partition or a gate.
pub const NAME_BYTES: usize = 1024;
/// The highest setting of the record limit. A record's length has 31 bits.
pub const RECORD_BYTES: usize = (1 << 31) - 1024;
/// The payload of a barrier, a user event or a task event.
pub const EVENT_BYTES: usize = 16 << 10;
/// The body of an event: an event's payload, and a barrier's id and timestamp.
pub const EVENT_BODY_BYTES: usize = EVENT_BYTES + 16;
/// A failure reason. A longer one is cut.
pub const REASON_BYTES: usize = 4096;
/// Task events of one channel that its producer has not handled yet.
pub const TASK_EVENTS: usize = 64;
/// The body of a data frame.
pub const FRAME_BYTES: usize = (1 << 20) - 256;
/// One control message.
pub const MESSAGE_BYTES: usize = EVENT_BYTES + 64;
/// Control messages that wait for a peer that does not read, or for the control thread.
pub const MESSAGE_BACKLOG_BYTES: usize = 128 << 20;
/// A node's metrics, as another node fetches them.
pub const SNAPSHOT_BYTES: usize = 256 << 20;
/// Ended partitions whose outcome is remembered for late consumers.
pub const REMEMBERED_PARTITIONS: usize = 4096;
/// Consumers of one stored partition at once.
pub const STORED_CONSUMERS: usize = 65_536;
/// Subscribers of one shared partition at once.
pub const SUBSCRIBERS: usize = 16_384;
/// A file of certificates or of a key.
pub const PEM_BYTES: u64 = 4 << 20;
/// The smallest memory budget.
pub const MIN_BUDGET_BYTES: usize = 512 << 10;
/// What a TCP channel may always have on its way to its gate, and starts with.
pub const MIN_CREDIT_BYTES: u64 = 6 << 10;
/// What a frame costs in credit besides its body, so that many small ones are bounded too.
pub(crate) const FRAME_COST_BYTES: u64 = 64;
/// How long a node that shuts down waits for its last messages to leave.
pub const LINGER: Duration = Duration::from_secs(1);

/// The credit that a frame with a body of `len` bytes takes.
pub(crate) fn cost(len: usize) -> u64 {
    len as u64 + FRAME_COST_BYTES
}

/// As much of `reason` as [`REASON_BYTES`] allows.
pub fn cut_reason(reason: &str) -> &str {
    &reason[..reason.floor_char_boundary(REASON_BYTES)]
}

/// All of `file`, which may be a pipe, unless it has more than `most_bytes`.
pub fn read_up_to(file: File, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(most_bytes + 1).read_to_end(&mut bytes)? as u64 > most_bytes {
        return Err(io::Error::other(format!("it is larger than {most_bytes} bytes")));
    }
    Ok(bytes)
}
