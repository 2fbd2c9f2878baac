//! A partition as the node serves it: its rings, and what became of each.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use tidegate_shm::SharedWriter;

use crate::{Charge, Error, Transport};

/// Called with a subpartition and a task event's payload.
pub type TaskEventHandler = Box<dyn Fn(usize, &[u8]) + Send + Sync>;

/// What is known of one subpartition's consumer.
#[derive(Default)]
pub struct SubpartitionStatus {
    /// How it is connected, and its name. Set once: a subpartition has one consumer for life.
    pub consumer: OnceLock<(Transport, Arc<str>)>,
    /// Why the channel ended early. Set before the ring is cancelled or its lease ends.
    pub fate: OnceLock<Error>,
    /// The unspent credit of a remote channel.
    pub credit_bytes: AtomicU64,
}

/// A published partition.
pub struct PublishedPartition {
    /// The name that consumers ask for.
    pub name: String,
    /// Its rings.
    pub writer: Arc<SharedWriter>,
    /// One for each subpartition.
    pub subpartitions: Box<[Arc<SubpartitionStatus>]>,
    /// The size of its shared memory.
    pub size_bytes: usize,
    /// Set when the node has stopped, to the error that the writer gets from then on.
    pub stopped: OnceLock<Error>,
    pub(crate) id: u64,
    pub(crate) failure: OnceLock<String>,
    pub(crate) on_task_event: Option<TaskEventHandler>,
    /// Subpartitions whose consumer has not left yet, and one more while the writer writes.
    pub(crate) users: AtomicUsize,
    pub(crate) _charges: [Charge; 2],
}

impl PublishedPartition {
    /// Counts out one consumer, or the writer. True for the last.
    pub(crate) fn leave(&self) -> bool {
        self.users.fetch_sub(1, Relaxed) == 1
    }

    pub(crate) fn stop(&self, error: &Error) {
        let _ = self.stopped.set(error.clone());
        self.writer.doorbell().ring_always();
    }
}
