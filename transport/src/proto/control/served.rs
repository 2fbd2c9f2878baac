//! What a producer's node holds for each channel that it is asked for.

use std::sync::Arc;

use tidegate_shm::ReadLease;

use crate::channel::ExactPosition;
use crate::node::stored::{StoreCommand, StoreEntry, Ticket};
use crate::node::subscribers::Subscription;
use crate::proto::message::OpenRequest;
use crate::proto::signals::SignalEntry;
use crate::{PublishedPartition, SubpartitionStatus};

pub(super) enum ServedChannel {
    /// It waits for the partition of this name.
    Parked(String),
    /// It waits for a store to find its start.
    Seeking(Arc<ReplayGuard>, OpenRequest),
    Served {
        ring: ServedRing,
        reader: RingReader,
    },
}

/// Who reads a served ring.
pub(super) enum RingReader {
    /// A gate of this node, which holds the lease itself.
    Gate,
    /// A gate in another process. The lease is held here on its behalf.
    Process(ReadLease),
    /// An I/O thread.
    Sender { _entry: SignalEntry },
}

/// The ring that carries a channel.
pub(super) struct ServedRing {
    /// The writer's partition, or one of a store's pools.
    pub(super) partition: Arc<PublishedPartition>,
    pub(super) index: usize,
    /// If it is stored: the request to its store, and where it starts.
    pub(super) replay: Option<(Arc<ReplayGuard>, ExactPosition)>,
    /// Set once it is served, if it is a subscriber.
    pub(super) subscription: Option<Arc<Subscription>>,
    /// It takes the place of a subscription that the writer has lapped.
    pub(super) was_lapped: bool,
}

impl ServedRing {
    pub(super) fn new(partition: Arc<PublishedPartition>, index: usize) -> Self {
        Self { partition, index, replay: None, subscription: None, was_lapped: false }
    }

    pub(super) fn status(&self) -> &Arc<SubpartitionStatus> {
        self.subscription.as_ref().map_or(&self.partition.subpartitions[self.index], |it| &it.status.channel)
    }

    /// Where it starts, if it is stored or shared.
    pub(super) fn start(&self) -> Option<ExactPosition> {
        self.replay.as_ref().map(|(_, start)| *start).or(self.subscription.as_ref().map(|it| it.start))
    }

    /// Runs the application's handler, which may panic.
    pub(super) fn on_task_event(&self, payload: &[u8]) {
        let (handler, subpartition) = match &self.replay {
            Some((guard, _)) => (&guard.store.on_task_event, guard.subpartition),
            None => (&self.partition.options.on_task_event, self.index),
        };
        handler.iter().for_each(|handler| handler(subpartition, payload));
    }
}

/// A ring that a store fills for one consumer.
pub struct ReplayRing {
    /// The pool that has it.
    pub pool: Arc<PublishedPartition>,
    /// Its number there.
    pub ring: usize,
    /// Where in the subpartition it starts.
    pub start: ExactPosition,
    /// The writer's partition, and the start as that counts, if the consumer may read there instead. The ring
    /// then stays empty until the store gets [`StoreCommand::Fill`].
    pub live: Option<(Arc<PublishedPartition>, ExactPosition)>,
}

/// A consumer's request to a store. Dropping it tells the store that the consumer has left.
pub(super) struct ReplayGuard {
    pub(super) store: Arc<StoreEntry>,
    pub(super) ticket: Ticket,
    pub(super) subpartition: usize,
}

impl Drop for ReplayGuard {
    fn drop(&mut self) {
        self.store.post(StoreCommand::Leave(self.ticket));
    }
}
