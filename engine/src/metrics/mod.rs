//! Snapshots of what a node is doing. Taking one costs the data path nothing.
//!
//! Byte counts are of framed records: each payload with its header and padding.
//!
//! This file has the snapshots. They are taken from the live counters in [`probe`] and
//! [`partition_probe`], and `publish` hands them to the `metrics` crate.

pub(crate) mod partition_probe;
pub(crate) mod probe;
#[cfg(feature = "metrics")]
mod publish;
pub(crate) mod stopwatch;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_transport::store::StoreEntry;
use tidegate_transport::{Compression, Driver, Transport, WhenBehind};

/// A node, with its partitions and gates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeMetrics {
    /// The [name](crate::NodeBuilder::name) that it was given.
    pub name: Option<String>,
    /// The file name of its program.
    pub program: String,
    /// Its process.
    pub pid: u32,
    /// Where it listens.
    pub addresses: Vec<String>,
    /// Its memory budget.
    pub budget_bytes: u64,
    /// What is charged against the budget.
    pub used_bytes: u64,
    /// What runs its TCP connections, once it has any.
    pub driver: Option<Driver>,
    /// Why io_uring does not.
    pub driver_note: Option<String>,
    /// The size of the receive buffers that are registered with io_uring.
    pub registered_bytes: u64,
    /// What it has received into those.
    pub fixed_read_bytes: u64,
    /// What it has received over TCP in all.
    pub received_bytes: u64,
    /// Every byte of a record that the library has copied after it was written.
    pub copied_bytes: u64,
    /// Bytes that were handed to the kernel with a zero-copy send.
    pub zero_copy_bytes: u64,
    /// Whether its TCP connections use TLS.
    pub encrypted: bool,
    /// Its open TCP connections.
    pub connections: usize,
    /// The TCP segments that it had to send again.
    pub retransmits: u64,
    /// The congestion control of its TCP connections, while it has any.
    pub congestion_control: Option<String>,
    /// Whether `membarrier` is allowed. If not, each write pays for a fence.
    pub membarrier: bool,
    /// Its open partitions, and those that have ended while consumers still hold their memory.
    pub partitions: Vec<PartitionMetrics>,
    /// Its open gates.
    pub gates: Vec<GateMetrics>,
    /// The stored partitions that it serves. One that is being written is in `partitions` too.
    pub stored: Vec<StoredMetrics>,
    /// `None` in a snapshot that came from another node.
    #[cfg(feature = "metrics")]
    #[serde(skip)]
    pub(crate) ledger: Option<publish::LedgerTicket>,
}

/// A stored partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredMetrics {
    /// Its name.
    pub name: String,
    /// The number of its subpartitions.
    pub subpartitions: usize,
    /// Whether it has a writer whose wait is not over.
    pub writing: bool,
    /// Whether its files hold the end of every subpartition, and no failure.
    pub complete: bool,
    /// The size of its files.
    pub disk_bytes: u64,
    /// The number of those.
    pub files: usize,
    /// The channels that read it now, or wait for their position.
    pub consumers: usize,
    /// What consumers were given from the files.
    pub file_read_bytes: u64,
    /// What they were given from the batch that was not in the files yet. Nothing is copied for a live consumer.
    pub memory_read_bytes: u64,
    /// Tells it from earlier ones of its name on its node.
    pub(crate) id: u64,
}

impl StoredMetrics {
    pub(crate) fn of(entry: &StoreEntry) -> Self {
        let report = entry.report();
        Self {
            name: entry.name.clone(),
            subpartitions: entry.subpartitions,
            writing: report.is_writing,
            complete: report.is_complete,
            disk_bytes: report.disk_bytes,
            files: report.files,
            consumers: report.consumers,
            file_read_bytes: report.file_read_bytes,
            memory_read_bytes: report.memory_read_bytes,
            id: entry.id,
        }
    }
}

/// A partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionMetrics {
    /// Tells it from every other partition that its process has had, whatever their names.
    pub id: u64,
    /// Its name.
    pub name: String,
    /// Whether it has subscribers that come and go.
    pub shared: bool,
    /// Whether it was finished or failed.
    pub finished: bool,
    /// The shared memory that it may use. Pages are committed only as they are needed.
    pub pool_bytes: u64,
    /// The part of that in buffers that were in use when the writer last looked.
    pub pool_used_bytes: u64,
    /// What it holds of the node's budget.
    pub charged_bytes: u64,
    /// How long its writer has waited for room.
    pub backpressured: Duration,
    /// Its subpartitions, in order.
    pub subpartitions: Vec<SubpartitionMetrics>,
    /// The series of its name are no longer its own.
    pub(crate) retired: bool,
}

/// One subpartition, as its producer sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubpartitionMetrics {
    /// Its number.
    pub index: usize,
    /// What carries it, once it has a consumer.
    pub transport: Option<Transport>,
    /// That consumer.
    pub peer: Option<String>,
    /// What it has agreed with that consumer. It is used only while it pays.
    pub compression: Compression,
    /// Records written.
    pub records: u64,
    /// Bytes written.
    pub bytes: u64,
    /// Buffers filled.
    pub buffers: u64,
    /// Bytes in filled buffers that are not read, or not sent, yet. In a shared partition, the largest lag
    /// of a subscriber that is not lapped.
    pub queued_bytes: u64,
    /// Buffers in which a local consumer keeps records. Each holds a finished partition's memory.
    pub kept_buffers: u64,
    /// Its unspent credit, on TCP.
    pub credit_bytes: u64,
    /// How long the writer has waited for this subpartition's consumer. A call that is refused for
    /// lack of room starts a wait too, which lasts until the writer asks for the same again and gets it.
    pub backpressured: Duration,
    /// Those that read it now, if the partition is shared.
    pub subscribers: Vec<SubscriberMetrics>,
}

/// One subscriber of a shared subpartition, as its producer sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubscriberMetrics {
    /// Its node.
    pub peer: String,
    /// What carries it.
    pub transport: Transport,
    /// What it has chosen.
    pub when_behind: WhenBehind,
    /// Bytes in filled buffers that it has not read, or not been sent, yet.
    pub lag_bytes: u64,
    /// The writer has taken its room, and it has not noticed yet.
    pub lapped: bool,
    /// The writer waits for it now: it has the largest lag among those that chose [`WhenBehind::Wait`].
    pub holds_writer_back: bool,
}

/// A gate or a union.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GateMetrics {
    /// Tells it from every other gate that its process has had, whatever their names.
    pub id: u64,
    /// The name that it was given, or else its first channel's partition.
    pub name: String,
    /// How long its reader has waited for data.
    pub idle: Duration,
    /// How long it has spent aligning barriers.
    pub alignment: Duration,
    /// The oldest checkpoint that has begun at its input and has no outcome yet.
    pub pending_checkpoint: Option<u64>,
    /// Bytes read in place from producers' memory.
    pub local_bytes: u64,
    /// Bytes read from TCP.
    pub remote_bytes: u64,
    /// Bytes that were copied on their way.
    pub copied_bytes: u64,
    /// What its channels hold in floating credit: the part of their windows that is borrowed from the budget.
    pub borrowed_bytes: u64,
    /// Its channels, in order.
    pub channels: Vec<ChannelMetrics>,
    /// Its `gate_index` label. Only a snapshot of the whole node sets it.
    pub(crate) index: usize,
}

/// One channel, as its consumer sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChannelMetrics {
    /// Its number in the gate.
    pub index: usize,
    /// The partition that it reads.
    pub partition: String,
    /// The subpartition that it reads.
    pub subpartition: usize,
    /// Where its producer is, once that is known.
    pub address: Option<String>,
    /// What carries it, once it is open.
    pub transport: Option<Transport>,
    /// Whether its partition has turned out to be shared.
    pub shared: bool,
    /// Whether it has ended, in any way.
    pub ended: bool,
    /// The time since the gate's [pending checkpoint](GateMetrics::pending_checkpoint) began, if that waits
    /// for this channel. Otherwise zero.
    pub checkpoint_wait: Duration,
    /// Whether it has lost its connection and [dials again](crate::GateBuilder::reconnect).
    pub reconnecting: bool,
    /// How often it has begun to.
    pub reconnects: u64,
    /// Records read.
    pub records: u64,
    /// Records that it has missed, as a subscriber that skips.
    pub skipped_records: u64,
    /// Bytes read.
    pub bytes: u64,
    /// Buffers, or flushed parts of buffers, read.
    pub buffers: u64,
    /// Bytes that wait for the gate.
    pub queued_bytes: u64,
    /// The credit that its sender has not used, on TCP.
    pub credit_bytes: u64,
    /// What it holds of the node's floating credit, whether or not its sender has used that.
    pub borrowed_bytes: u64,
    /// The node's receive buffers that its unread records hold, plus those that its kept records hold.
    pub receive_buffers: u64,
    /// Bytes that were copied on their way.
    pub copied_bytes: u64,
}
