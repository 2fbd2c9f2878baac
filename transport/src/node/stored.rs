//! A stored partition as the rest of its node sees it: a name, a queue of commands for its store, and a report.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use tidegate_shm::{Doorbell, ReadySet};

use super::partition::{PublishedPartition, TaskEventHandler};
use crate::channel::{ChannelId, Hold, PositionKind};
use crate::{Error, ErrorExt, Result, lock};

/// Names one consumer's request to a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    /// The connection that it came on.
    pub connection: u64,
    /// The consumer's number for the channel.
    pub channel: ChannelId,
    /// Unique on this node, whatever numbers a peer uses again.
    pub serial: u64,
}

/// A consumer wants to read a stored subpartition.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ReplayRequest {
    pub ticket: Ticket,
    pub subpartition: usize,
    pub start: PositionKind,
}

/// Travels behind a reply's sender, so it wakes whether the reply was sent or dropped.
#[derive(Debug)]
pub struct WakeOnDrop(pub(crate) std::task::Waker);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

/// What a store is asked to do.
pub enum StoreCommand {
    /// Find the start, and answer with a ring. A consumer that moves asks again with the same ticket.
    Replay(ReplayRequest),
    /// That consumer could not join the writer's pool, and reads its ring.
    Fill(Ticket),
    /// That consumer has left.
    Leave(Ticket),
    /// Free what comes before the barrier with this id.
    FreeBefore(u64, Sender<Result<()>>),
    /// Make all that the writer has flushed durable.
    Sync(Sender<Result<()>>),
    /// The same, for a caller that does not block.
    SyncAndWake(Sender<Result<()>>, WakeOnDrop),
    /// Keep what the checkpoint of a consumer of this subpartition needs, and answer when its barrier is durable.
    Hold(Ticket, usize, Hold),
    /// Fail the writer, if it is still writing.
    Fail(Error),
    /// The writer has queued its last events. From now on the quota fails it for good.
    WriterEnded,
    /// The sync that the store handed out has ended.
    SyncEnded,
    /// Tell the consumers, and stop. With `delete`, remove the files too.
    Close {
        /// Whether to remove the files.
        delete: bool,
        /// Gets the outcome.
        reply: Sender<Result<()>>,
    },
    /// The node stops.
    Stop,
}

/// A snapshot of a store. `tidegate::StoredMetrics` documents each field.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct StoreReport {
    pub disk_bytes: u64,
    pub files: usize,
    pub consumers: usize,
    pub is_writing: bool,
    pub is_complete: bool,
    pub file_read_bytes: u64,
    pub memory_read_bytes: u64,
}

/// A stored partition in the registry.
pub struct StoreEntry {
    /// Unique on its node.
    pub id: u64,
    /// The name that consumers ask for.
    pub name: String,
    /// How many subpartitions it has.
    pub subpartitions: usize,
    /// The id of its log.
    pub(crate) log: u64,
    pub(crate) on_task_event: Option<TaskEventHandler>,
    /// `None` once the store has stopped.
    commands: Mutex<Option<VecDeque<StoreCommand>>>,
    doorbell: Arc<Doorbell>,
    pub(crate) report: Mutex<StoreReport>,
    /// The writer's rings, if it has a writer.
    pub(crate) partition: OnceLock<Weak<PublishedPartition>>,
    is_at_quota: AtomicBool,
    quota_error: OnceLock<Error>,
}

impl StoreEntry {
    pub(crate) fn new(
        id: u64,
        name: &str,
        subpartitions: usize,
        log: u64,
        on_task_event: Option<TaskEventHandler>,
    ) -> Result<Arc<Self>> {
        let ready = ReadySet::new(0).map_err(|error| Error::os("open a stored partition", &error))?;
        Ok(Arc::new(Self {
            id,
            name: name.to_owned(),
            subpartitions,
            log,
            on_task_event,
            commands: Mutex::new(Some(VecDeque::new())),
            doorbell: ready.doorbell().clone(),
            report: Mutex::default(),
            partition: OnceLock::new(),
            is_at_quota: false.into(),
            quota_error: OnceLock::new(),
        }))
    }

    /// False if the store has stopped.
    pub fn post(&self, command: StoreCommand) -> bool {
        let is_taken = lock(&self.commands).as_mut().map(|commands| commands.push_back(command)).is_some();
        self.doorbell.ring();
        is_taken
    }

    /// Its store's last report.
    pub fn report(&self) -> StoreReport {
        *lock(&self.report)
    }

    /// Whether a consumer reads it, or waits for its position. The writer is woken when the last has left.
    pub fn has_consumers(&self) -> bool {
        !self.is_closed() && self.report().consumers > 0
    }

    /// Fails from when the files have reached their quota until some are freed.
    #[inline]
    pub fn check_quota(&self) -> Result<()> {
        // Acquire: pairs with the Release in `set_quota`, which has set the error first.
        let error = self.is_at_quota.load(Acquire).then(|| self.quota_error.get()).flatten();
        error.map_or(Ok(()), |error| Err(error.clone()))
    }

    /// For the store's thread. True if that is a change.
    pub(crate) fn set_quota(&self, outcome: Result<()>) -> bool {
        let is_at_quota = outcome.map_err(|error| self.quota_error.set(error)).is_err();
        let has_changed = self.is_at_quota.load(Relaxed) != is_at_quota;
        if has_changed {
            self.is_at_quota.store(is_at_quota, Release);
            self.wake_writer();
        }
        has_changed
    }

    pub(crate) fn wake_writer(&self) {
        self.partition.get().and_then(Weak::upgrade).inspect(|partition| partition.wake_writer());
    }

    /// Ends its thread's rest, as somebody waits for what the writer has flushed to be stored.
    pub fn hurry(&self) {
        self.doorbell.ring();
    }

    /// Rung for each command.
    pub(crate) fn doorbell(&self) -> &Arc<Doorbell> {
        &self.doorbell
    }

    pub(crate) fn next_command(&self) -> Option<StoreCommand> {
        lock(&self.commands).as_mut()?.pop_front()
    }

    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.commands).is_none()
    }

    /// Refuses further commands, and returns those that wait.
    pub(crate) fn close(&self) -> VecDeque<StoreCommand> {
        let commands = lock(&self.commands).take();
        self.wake_writer();
        commands.unwrap_or_default()
    }
}
