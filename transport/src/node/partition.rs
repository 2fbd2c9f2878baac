//! A partition as its node serves it: its rings, who reads each, and how each ended.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use tidegate_shm::{SharedWriter, Writer};

use crate::channel::{EndReason, Ending};
use crate::{Compression, Error, ErrorExt, Peer, Result, Routing, SubscriberStatus, lock};

/// Called with a subpartition and a task event's payload.
pub type TaskEventHandler = Box<dyn Fn(usize, &[u8]) + Send + Sync>;

/// How a partition is served.
#[derive(Default)]
pub struct PublishOptions {
    /// Gets its consumers' task events.
    pub on_task_event: Option<TaskEventHandler>,
    /// What its TCP channels ask for.
    pub compression: Compression,
    /// What its consumers are told of its keys.
    pub routing: Option<Routing>,
}

/// One channel, as its producer's node sees it.
#[derive(Default)]
pub struct SubpartitionStatus {
    /// Set once: a subpartition has one consumer for life.
    pub consumer: OnceLock<Arc<Peer>>,
    /// The control thread sets it before it closes the ring. If a local reader closes the ring first,
    /// [`PublishedPartition::why_closed`] does.
    pub ending: Ending,
    /// The unspent credit of a remote channel.
    pub credit_bytes: AtomicU64,
    /// Both ends of a remote channel have agreed on LZ4. Relaxed: it is only reported.
    pub may_pack: AtomicBool,
    /// A remote channel's last event is on its way, so its consumer may acknowledge it. Relaxed: the
    /// I/O thread stores it before it passes that acknowledgement to the control thread.
    pub(crate) end_sent: AtomicBool,
}

/// A published partition.
pub struct PublishedPartition {
    /// The name that consumers ask for.
    pub name: String,
    /// Its rings.
    pub writer: Arc<SharedWriter>,
    /// One for each subpartition.
    pub subpartitions: Box<[Arc<SubpartitionStatus>]>,
    pub(crate) id: u64,
    /// Set if the partition fails as a whole.
    pub(crate) ending: Ending,
    pub(crate) node_ending: Arc<Ending>,
    pub(crate) options: PublishOptions,
    /// Subpartitions whose consumer has not left yet, and one more while the writer writes. In a shared
    /// partition: its subscribers, its writer, and one until the requests that waited for it are served.
    pub(crate) users: AtomicUsize,
    /// If it is shared: the id of its log in positions, and who is there, in the order that they came.
    pub(crate) log: u64,
    pub(crate) subscribers: Mutex<BTreeMap<u64, Arc<SubscriberStatus>>>,
}

impl PublishedPartition {
    /// Fails once the node has stopped, or has given the partition up.
    pub fn check_running(&self) -> Result<()> {
        self.ending.check().and_then(|()| self.node_ending.check())
    }

    /// The error of its `writer` for a subpartition that has lost its reader.
    pub fn why_closed(&self, writer: &mut Writer, subpartition: usize) -> Error {
        // A consumer that is told of the partition's failure closes its ring, which is not the cause.
        if let Err(error) = self.check_running() {
            return error;
        }
        let status = &self.subpartitions[subpartition];
        let peer = status.consumer.get().map_or("the consumer", |peer| &peer.name);
        let shown_by_ring = match writer.has_reader(subpartition) {
            Ok(_) => EndReason::Cancelled,
            Err(fault) => EndReason::Broken(Error::protocol(peer, fault)),
        };
        let error = match status.ending.set(shown_by_ring) {
            EndReason::Finished => Error::protocol(peer, "it acknowledged an end that was not sent"),
            EndReason::Cancelled => Error::cancelled(peer),
            EndReason::Failed(reason) => Error::producer_failed(&self.name, reason),
            EndReason::Broken(error) => error.clone(),
        };
        error.on_channel(subpartition)
    }

    /// Whether it has failed as a whole, so that nothing is kept for consumers that have not come.
    pub fn has_failed(&self) -> bool {
        self.ending.get().is_some()
    }

    /// What its consumers are told, if it has failed.
    pub(crate) fn failure_reason(&self) -> Option<String> {
        match self.ending.get()? {
            EndReason::Failed(reason) => Some(reason.clone()),
            EndReason::Broken(error) => Some(error.to_string()),
            EndReason::Finished | EndReason::Cancelled => None,
        }
    }

    /// Those that read it now, if it is shared.
    pub fn subscribers(&self) -> Vec<Arc<SubscriberStatus>> {
        lock(&self.subscribers).values().cloned().collect()
    }

    /// The subpartition of a subscriber that the end of a shared partition has yet to reach.
    pub fn awaited_subscriber(&self) -> Option<usize> {
        // In this order, as those that waited for the partition are listed before it stops keeping all.
        let is_admitting = self.writer.keeps_all() && !self.has_failed();
        lock(&self.subscribers).values().next().map(|first| first.subpartition).or(is_admitting.then_some(0))
    }

    /// Whether it owes nothing to anybody, though a subscriber could still come.
    pub(crate) fn is_spent(&self) -> bool {
        self.writer.is_shared() && self.writer.is_finished() && self.awaited_subscriber().is_none()
    }

    /// Counts out one consumer, or the writer. True for the last.
    pub(crate) fn leave(&self) -> bool {
        self.users.fetch_sub(1, Relaxed) == 1
    }

    /// Wakes the writer, so that it sees an ending that was just set.
    pub(crate) fn wake_writer(&self) {
        self.writer.doorbell().ring_always();
    }
}
