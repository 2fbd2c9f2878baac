//! A store's work, as turns that never wait: from the writer's rings into the log, and from the log into
//! the consumers' rings. It reads no clock and starts no thread, so the simulation runs it too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate_shm::Doorbell;

use super::consumers::{AnswerSender, Consumers};
use super::files::SyncJob;
use super::format::CHUNK_BYTES;
use super::intake::{Intake, Taken};
use super::log::Log;
use super::replay::Sources;
use super::staging::{MIN_STAGING_BYTES, Staging};
use crate::node::budget::{Charge, Use};
use crate::node::stored::{StoreCommand, StoreEntry, StoreReport};
use crate::proto::message::Refusal;
use crate::record::tag;
use crate::{Compression, Error, ErrorExt, ErrorKind, NodeState, PublishedPartition, Result, lock};
use crate::{Escaped, TaskEventHandler};

/// The longest that a flushed record waits in memory before it is written to its file.
pub const BATCH_TIME: Duration = Duration::from_millis(100);
/// A batch has this much for each subpartition, so that a consumer reads its runs in useful sizes.
const BATCH_BYTES_PER_SUBPARTITION: usize = 16 << 10;
const BATCH_BYTES: std::ops::RangeInclusive<usize> = 1 << 20..=16 << 20;
/// The marks, index entry and reader of one subpartition, while it is written and after that.
const WRITING_ACCOUNT_BYTES: usize = 640;
const SERVING_ACCOUNT_BYTES: usize = 80;
/// How many consumers have a turn between two turns of the writer.
const CONSUMERS_PER_TURN: usize = 16;

/// What exists only while a log is written.
struct Writing {
    staging: Staging,
    /// When the staged batch is due, if it holds anything.
    due: Option<Instant>,
    _charges: [Charge; 2],
}

/// What a new pump gets from its node.
struct Admission {
    entry: Arc<StoreEntry>,
    charge: Charge,
    writing: Option<(Intake, Writing)>,
}

/// One stored partition.
pub struct Pump {
    node: Arc<NodeState>,
    entry: Arc<StoreEntry>,
    log: Log,
    /// Until the writer's wait is over.
    intake: Option<Intake>,
    /// Until all is in the files. After a failure it stays, for the consumers.
    writing: Option<Writing>,
    failure: Option<Error>,
    sync_job: Option<SyncJob>,
    consumers: Consumers,
    is_complete: bool,
    is_stopped: bool,
    _charge: Charge,
}

/// A log's writer.
pub struct WriterSide {
    /// Its rings.
    pub partition: Arc<PublishedPartition>,
    /// Gets the task events of the log's consumers.
    pub on_task_event: Option<TaskEventHandler>,
}

impl Pump {
    /// Registers `log` with `node`. Without a `writer` it is only served. A new log is deleted if this fails.
    pub fn new(
        node: &Arc<NodeState>,
        mut log: Log,
        writer: Option<WriterSide>,
        answer: AnswerSender,
    ) -> Result<Self> {
        let is_new = writer.is_some();
        let Admission { entry, charge, writing } = Self::register(node, &log, writer).inspect_err(|_| {
            is_new.then(|| log.delete());
        })?;
        let (intake, writing) = writing.unzip();
        let mut pump = Self {
            node: node.clone(),
            consumers: Consumers::new(node.clone(), entry.subpartitions, answer),
            is_complete: is_complete(&log),
            entry,
            log,
            intake,
            writing,
            failure: None,
            sync_job: None,
            is_stopped: false,
            _charge: charge,
        };
        pump.report();
        Ok(pump)
    }

    /// The least that a store needs of the budget, which is more while it `is_written`.
    pub(crate) fn reserve(
        node: &NodeState,
        name: &str,
        subpartitions: usize,
        compression: Compression,
        is_written: bool,
    ) -> Result<Charge> {
        let serving_bytes = copies(compression) * CHUNK_BYTES + subpartitions * SERVING_ACCOUNT_BYTES;
        let bytes = serving_bytes + if is_written { writing_bytes(subpartitions, compression) } else { 0 };
        node.budget.reserve(Use::PartitionMinimum, bytes, &format!("the store of partition \"{name}\""))
    }

    fn register(node: &NodeState, log: &Log, writer: Option<WriterSide>) -> Result<Admission> {
        let (header, count) = (&log.header, log.header.subpartitions);
        let copies = copies(header.compression);
        let mut charge = Self::reserve(node, &header.name, count, header.compression, writer.is_some())?;
        let (partition, on_task_event) =
            writer.map(|writer| (writer.partition, writer.on_task_event)).unzip();
        let entry = StoreEntry::new(&header.name, count, header.id, on_task_event.flatten())?;
        let write = |partition| {
            let minimum = charge.split_off(writing_bytes(count, header.compression));
            let wanted_bytes =
                (count * BATCH_BYTES_PER_SUBPARTITION).clamp(*BATCH_BYTES.start(), *BATCH_BYTES.end());
            let more_bytes = wanted_bytes.min(log.segment_bytes() as usize).saturating_sub(MIN_STAGING_BYTES);
            let floating =
                node.budget.charge(Use::PartitionFloating, |free| (copies * more_bytes).min(free / 2));
            let staging = Staging::new(count, MIN_STAGING_BYTES + floating.bytes() / copies);
            let writing = Writing { staging, due: None, _charges: [minimum, floating] };
            Intake::new(partition, header.alignment).map(|intake| (intake, writing))
        };
        let writing = partition.map(write).transpose()?;
        node.registry.insert_stored(&entry)?;
        Ok(Admission { entry, charge, writing })
    }

    /// Its place in the registry.
    pub fn entry(&self) -> &Arc<StoreEntry> {
        &self.entry
    }

    /// Whether it was closed, or its node has stopped.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// When a turn is due even if no doorbell rings.
    pub fn deadline(&self) -> Option<Instant> {
        self.writing.as_ref()?.due
    }

    /// Work for another thread, whose outcome is wanted as a [`StoreCommand::Synced`].
    pub fn take_sync_job(&mut self) -> Option<SyncJob> {
        self.sync_job.take()
    }

    /// The doorbell that the writer's flushes ring.
    pub fn writer_doorbell(&self) -> Option<Arc<Doorbell>> {
        Some(self.intake.as_ref()?.doorbell().clone())
    }

    /// The doorbells of its commands, and of the consumers that it waits for.
    pub fn other_doorbells(&mut self) -> Vec<Arc<Doorbell>> {
        let mut doorbells = self.consumers.doorbells();
        doorbells.push(self.entry.doorbell().clone());
        doorbells
    }

    /// Does a bounded amount of work. False if there was none, and there is none until a doorbell rings.
    pub fn turn(&mut self, now: Instant) -> bool {
        let mut worked = false;
        while let Some(command) = self.entry.next_command() {
            self.obey(command);
            worked = true;
        }
        if self.is_stopped {
            return false;
        }
        worked |= self.take_in(Some(now)) != Taken::All;
        let (consumers, mut sources) = self.split(true);
        worked |= consumers.retry_full(&mut sources) | consumers.has_runnable();
        consumers.run(&mut sources, CONSUMERS_PER_TURN);
        self.report();
        worked
    }

    /// Passes what the writer has flushed on to the consumers that keep up. It touches no file, so the
    /// writer's thread may call it. False if more is left to do than that.
    #[inline]
    pub fn pass_on(&mut self) -> bool {
        let taken = self.stage();
        self.pass_on_staged();
        taken == Taken::All && !self.consumers.has_runnable()
    }

    #[inline]
    fn split(&mut self, may_read_files: bool) -> (&mut Consumers, Sources<'_>) {
        let (staging, failure) =
            (self.writing.as_ref().map(|writing| &writing.staging), self.failure.as_ref());
        (&mut self.consumers, Sources { log: &mut self.log, staging, failure, may_read_files })
    }

    #[inline]
    fn stage(&mut self) -> Taken {
        let (Some(intake), Some(writing)) = (&mut self.intake, &mut self.writing) else { return Taken::All };
        let taken = intake.take(&mut writing.staging, |subpartition, bytes| {
            self.consumers.served.copied += bytes;
            self.consumers.wake(subpartition);
        });
        taken.unwrap_or_else(|error| {
            self.fail(error);
            Taken::Some
        })
    }

    /// Stages what the writer has flushed, and writes the batch if it is full or due. Without a time it is due.
    fn take_in(&mut self, now: Option<Instant>) -> Taken {
        let taken = self.stage();
        let (Some(intake), Some(writing)) = (&self.intake, &mut self.writing) else { return taken };
        let is_last = intake.is_complete();
        if !writing.staging.is_empty() {
            let is_due = now.is_none_or(|now| *writing.due.get_or_insert(now + BATCH_TIME) <= now);
            if is_due || is_last || taken == Taken::Full {
                // Those that keep up get the end of the batch from memory too.
                self.pass_on_staged();
                if let Err(error) = self.write_batch() {
                    self.fail(error);
                    return Taken::Some;
                }
            }
        }
        if !is_last {
            return taken;
        }
        (self.writing, self.is_complete) = (None, is_complete(&self.log));
        self.sync_job = Some(self.log.finish());
        Taken::Some
    }

    #[inline]
    fn pass_on_staged(&mut self) {
        let (consumers, mut sources) = self.split(false);
        consumers.run(&mut sources, usize::MAX);
    }

    fn write_batch(&mut self) -> Result<()> {
        let Some(writing) = &mut self.writing else { return Ok(()) };
        writing.due = None;
        writing.staging.write_to(&mut self.log)
    }

    /// Fails the writer. Consumers get what is staged, and then `error`.
    #[cold]
    fn fail(&mut self, error: Error) {
        log!(WARN, "partition \"{}\" is stored no further: {error}", Escaped(&self.entry.name));
        self.intake.take().into_iter().for_each(|intake| intake.conclude(Err(error.clone())));
        self.writing.iter_mut().for_each(|writing| writing.due = None);
        self.failure.get_or_insert(error);
        (0..self.entry.subpartitions).for_each(|subpartition| self.consumers.wake(subpartition));
    }

    /// Writes out what the writer has flushed. A writer that goes on meanwhile cannot hold this up for long.
    fn write_out(&mut self) {
        for _ in 0..crate::limits::STORE_CLOSING_TURNS {
            if self.take_in(None) == Taken::All {
                break;
            }
        }
    }

    fn obey(&mut self, command: StoreCommand) {
        match command {
            StoreCommand::Replay(request) => {
                let (consumers, mut sources) = self.split(true);
                consumers.add(request, &mut sources);
            }
            StoreCommand::Leave(ticket) => self.consumers.remove(ticket.serial),
            StoreCommand::FreeBefore(id, reply) => {
                let outcome = self.free_before(id);
                self.report();
                let _ = reply.send(outcome);
            }
            StoreCommand::Fail(error) => {
                self.write_out();
                if self.writing.is_some() {
                    self.fail(error);
                }
            }
            StoreCommand::Synced(outcome) => {
                let explain =
                    |error| Error::os(format_args!("make partition \"{}\" durable", self.entry.name), &error);
                let outcome = outcome.map_err(explain);
                // A writer that hears of the end may look at the report next.
                let intake = self.intake.take();
                self.report();
                if let Some(intake) = intake {
                    intake.conclude(outcome);
                }
            }
            StoreCommand::Close { delete, reply } => {
                if !delete {
                    self.write_out();
                }
                self.stop(Some(&Error::new(ErrorKind::Cancelled, "the stored partition was closed")));
                let _ = reply.send(if delete { self.log.delete() } else { Ok(()) });
            }
            StoreCommand::Stop => {
                self.write_out();
                self.stop(None);
            }
        }
    }

    fn free_before(&mut self, id: u64) -> Result<()> {
        let has_barrier = |log: &Log| log.ends.iter().any(|end| end.barrier >= Some(id));
        if !has_barrier(&self.log) {
            self.write_out();
        }
        if !has_barrier(&self.log) {
            let message =
                format!("partition \"{}\" has not come to the barrier of checkpoint {id}", self.entry.name);
            return Err(Error::new(ErrorKind::NoSuchPosition, message));
        }
        self.log.free_before(id)
    }

    /// Leaves the registry, and fails the writer and the consumers with `cause`. Without one the node is
    /// stopping, and the consumers learn that from their connections.
    pub fn stop(&mut self, cause: Option<&Error>) {
        self.is_stopped = true;
        self.node.registry.remove_stored(&self.entry);
        let reason = cause.map(Error::to_string);
        for command in self.entry.close() {
            if let (StoreCommand::Replay(request), Some(reason)) = (command, &reason) {
                self.consumers.refuse(request.ticket, Refusal::Failed(reason.clone()));
            }
        }
        let error = cause.cloned().unwrap_or_else(Error::shutdown);
        self.intake.take().into_iter().for_each(|intake| intake.conclude(Err(error.clone())));
        let (consumers, mut sources) = self.split(false);
        reason.inspect(|reason| consumers.fail_all(reason, &mut sources));
    }

    fn report(&mut self) {
        let served = &mut self.consumers.served;
        self.node
            .counters
            .copied_bytes
            .fetch_add(std::mem::take(&mut served.copied), std::sync::atomic::Ordering::Relaxed);
        let report = StoreReport {
            file_read_bytes: served.from_files,
            memory_read_bytes: served.from_memory,
            disk_bytes: self.log.disk_bytes(),
            files: self.log.segments().len(),
            consumers: self.consumers.len(),
            is_writing: self.intake.is_some(),
            is_complete: self.is_complete,
        };
        let is_busy = |report: &StoreReport| report.is_writing || report.consumers > 0;
        let before = std::mem::replace(&mut *lock(&self.entry.report), report);
        if is_busy(&before) != is_busy(&report) {
            self.node.registry.set_busy(&self.entry, is_busy(&report));
        }
    }
}

/// A packed chunk or batch lies beside the one that it stands for.
fn copies(compression: Compression) -> usize {
    if compression == Compression::None { 1 } else { 2 }
}

fn writing_bytes(subpartitions: usize, compression: Compression) -> usize {
    copies(compression) * MIN_STAGING_BYTES + subpartitions * WRITING_ACCOUNT_BYTES
}

fn is_complete(log: &Log) -> bool {
    log.ends.iter().all(|end| end.ending == Some(tag::END))
}
