//! A store's work, as turns that wait for nobody: from the writer's rings into the log, and from the log into
//! the rings of consumers that are behind. It reads no clock and starts no thread, so the simulation runs it too.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use tidegate_shm::{Doorbell, Loan};

use super::WakeOnDrop;
use super::announcer::Announcer;
use super::consumers::{AnswerSender, Consumers};
use super::holds::Holds;
use super::intake::{DRAINING_ROUNDS, Intake, Taken};
use super::log::Log;
use super::replay::Sources;
use super::segments::{Goal, SyncJob};
use super::sparse::SparseIndex;
use super::staging::Staging;
use super::{charges, freeing};
use crate::node::stored::{StoreCommand, StoreEntry, StoreReport};
use crate::proto::control::Input;
use crate::proto::message::{Message, Refusal};
use crate::{Error, ErrorExt, ErrorKind, NodeState, PublishedPartition, Result, lock};
use crate::{Escaped, TaskEventHandler};

/// The longest that a flushed record waits in memory before it is written to its file.
pub const BATCH_TIME: Duration = Duration::from_millis(100);
/// How many consumers have a turn between two turns of the writer.
const CONSUMERS_PER_TURN: usize = 16;

/// What exists only while a log is written.
struct Writing {
    staging: Staging,
    /// When the staged batch is due, if it holds anything.
    due: Option<Instant>,
    /// The batch cannot be written until a sync has ended, or something is freed.
    awaits_sync: bool,
    /// The writer has queued its last events, so it will not wait for room under the quota.
    has_ended: bool,
    _charge: Loan,
}

/// What a new pump gets from its node.
struct Admission {
    entry: Arc<StoreEntry>,
    charge: Loan,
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
    /// The callers that wait for the disk.
    waiting: Vec<(Goal, Sender<Result<()>>, Option<WakeOnDrop>)>,
    consumers: Consumers,
    announcer: Announcer,
    holds: Holds,
    is_complete: bool,
    is_stopped: bool,
    has_staged: bool,
    _charge: Loan,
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
        let is_written = writer.is_some();
        let Admission { entry, charge, writing } = Self::register(node, &log, writer).inspect_err(|_| {
            is_written.then(|| log.discard_if_new());
        })?;
        log.sparse = SparseIndex::new(node.lender.loan());
        let (intake, writing) = writing.unzip();
        let mut pump = Self {
            node: node.clone(),
            consumers: Consumers::new(node.clone(), entry.subpartitions, answer),
            announcer: Announcer::default(),
            holds: Holds::new(&log, is_written),
            is_complete: log.is_complete(),
            entry,
            log,
            intake,
            writing,
            failure: None,
            waiting: Vec::new(),
            is_stopped: false,
            has_staged: false,
            _charge: charge,
        };
        pump.report();
        Ok(pump)
    }

    fn register(node: &NodeState, log: &Log, writer: Option<WriterSide>) -> Result<Admission> {
        let (header, count) = (&log.header, log.header.subpartitions);
        let charge = charges::reserve(node, &header.name, count, header.compression, writer.is_some())?;
        let (partition, on_task_event) =
            writer.map(|writer| (writer.partition, writer.on_task_event)).unzip();
        let entry = StoreEntry::new(node.new_id(), &header.name, count, header.id, on_task_event.flatten())?;
        let write = |partition| {
            let (_charge, batch_bytes) = charges::for_writing(&charge, log);
            let staging = Staging::new(&log.ends, batch_bytes);
            let writing = Writing { staging, due: None, awaits_sync: false, has_ended: false, _charge };
            Intake::new(partition, header.alignment, &log.ends).map(|intake| (intake, writing))
        };
        let writing = partition.map(write).transpose()?;
        node.registry.insert_stored(&entry)?;
        Ok(Admission { entry, charge, writing })
    }

    /// How the rest of the node reaches it.
    pub fn entry(&self) -> &Arc<StoreEntry> {
        &self.entry
    }

    /// Whether it was closed, or its node has stopped.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// When a turn is due even if no doorbell rings.
    pub fn deadline(&self) -> Option<Instant> {
        let due =
            self.writing.as_ref().filter(|writing| !writing.awaits_sync).and_then(|writing| writing.due);
        due.into_iter().chain(self.log.deadline()).min()
    }

    /// A sync for another thread to force. That then posts [`StoreCommand::SyncEnded`].
    pub fn take_sync_job(&mut self) -> Option<SyncJob> {
        self.log.segments.take_sync_job()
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
        worked |= self.advance_disk(now);
        self.holds.answer(&self.log, self.failure.is_some(), |ticket, checkpoint, durability| {
            let held = Message::Held { channel: ticket.channel, checkpoint, durability };
            (self.consumers.answer)(Input::Tell(ticket.connection, held))
        });
        let (consumers, mut sources) = self.split(true);
        worked |= consumers.retry_full(&mut sources) | consumers.has_runnable();
        consumers.run(&mut sources, CONSUMERS_PER_TURN);
        self.report();
        worked
    }

    /// Whether it has staged anything since the last call.
    pub fn take_has_staged(&mut self) -> bool {
        std::mem::take(&mut self.has_staged)
    }

    fn split(&mut self, may_read_files: bool) -> (&mut Consumers, Sources<'_>) {
        let (staging, failure) =
            (self.writing.as_ref().map(|writing| &writing.staging), self.failure.as_ref());
        let live = self.intake.as_ref().and_then(|intake| intake.live.as_ref());
        (
            &mut self.consumers,
            Sources {
                log: &mut self.log,
                staging,
                failure,
                announcer: &self.announcer,
                live,
                may_read_files,
            },
        )
    }

    fn stage(&mut self) -> Taken {
        let (Some(intake), Some(writing)) = (&mut self.intake, &mut self.writing) else { return Taken::All };
        let taken = intake.take(&mut writing.staging, &mut self.announcer, |subpartition, bytes| {
            self.has_staged = true;
            self.consumers.served.copied += bytes;
            self.consumers.wake(subpartition);
        });
        taken.unwrap_or_else(|error| {
            self.fail(error);
            Taken::Some
        })
    }

    /// Stages what the writer has flushed, and writes the batch if it is full or due. Without a time it is due,
    /// and the call blocks while the disk is behind.
    fn take_in(&mut self, now: Option<Instant>) -> Taken {
        let taken = self.stage();
        let (Some(intake), Some(writing)) = (&self.intake, &mut self.writing) else { return taken };
        let is_last = intake.is_complete();
        if !writing.staging.is_empty() {
            let is_due = now.is_none_or(|now| *writing.due.get_or_insert(now + BATCH_TIME) <= now);
            // Barriers that come during a sync share the next batch, and so the next sync.
            let is_urgent = writing.staging.is_urgent() && !self.log.segments.is_syncing();
            writing.staging.note_time(&self.log);
            writing.has_ended |= is_last;
            if is_due || is_urgent || is_last || writing.awaits_sync || taken == Taken::Full {
                // Those that have nearly caught up get the end of the batch from memory too.
                self.pass_on_staged();
                match self.write_batch(now.is_none()) {
                    Ok(true) => {}
                    // What the rings still hold is no work until the sync has ended.
                    Ok(false) => return if taken == Taken::Full { Taken::All } else { taken },
                    Err(error) => {
                        self.fail(error);
                        return Taken::Some;
                    }
                }
            }
        }
        if !is_last {
            return taken;
        }
        (self.writing, self.is_complete) = (None, self.log.is_complete());
        self.log.finish();
        Taken::Some
    }

    /// Moves the syncing and the freeing on, and answers those who wait for either. False if nothing changed.
    fn advance_disk(&mut self, now: Instant) -> bool {
        let (has_changed, has_news) = self.log.advance(now);
        if self.entry.set_quota(self.log.check_quota()) || has_news {
            self.consumers.wake_all();
        }
        let outcome = self.log.segments.check();
        let mut finished = None;
        match &outcome {
            Err(error) if self.intake.is_some() => self.fail(error.clone()),
            Ok(()) if self.log.segments.is_settled() => finished = self.intake.take(),
            _ => {}
        }
        if finished.is_some() || !self.waiting.is_empty() {
            // Whoever is answered may look at the report next.
            self.report();
        }
        if let Some(intake) = finished {
            self.log.stop_writing();
            // The writer may stop its node next, so live consumers hear first that their ends are durable.
            self.pass_on_staged();
            intake.conclude(Ok(()));
        }
        let is_over =
            |(goal, ..): &mut (Goal, _, _)| outcome.is_err() || self.log.segments.has_reached(*goal);
        for (_, reply, _wake) in self.waiting.extract_if(.., is_over) {
            let _ = reply.send(outcome.clone());
        }
        has_changed
    }

    fn pass_on_staged(&mut self) {
        let (consumers, mut sources) = self.split(false);
        consumers.run(&mut sources, usize::MAX);
    }

    /// False if the batch must wait for room under the quota, or for a sync if the call may not block.
    fn write_batch(&mut self, may_block: bool) -> Result<bool> {
        let Some(writing) = &mut self.writing else { return Ok(true) };
        writing.awaits_sync = true;
        loop {
            match writing.staging.write_to(&mut self.log) {
                Ok(true) => break,
                Ok(false) if may_block => self.log.segments.await_sync(),
                Err(error) if writing.has_ended || self.log.check_quota().is_ok() => return Err(error),
                Ok(false) | Err(_) => return Ok(false),
            }
        }
        (writing.due, writing.awaits_sync) = (None, false);
        Ok(true)
    }

    /// Fails the writer. Consumers get what is staged, and then `error`.
    #[cold]
    fn fail(&mut self, error: Error) {
        log!(WARN, "partition \"{}\" is stored no further: {error}", Escaped(&self.entry.name));
        self.log.stop_writing();
        self.intake.take().into_iter().for_each(|intake| intake.conclude(Err(error.clone())));
        self.writing.iter_mut().for_each(|writing| writing.due = None);
        self.failure.get_or_insert(error);
        self.consumers.wake_all();
    }

    /// Writes out what the writer has flushed. A writer that goes on meanwhile cannot hold this up for long.
    fn write_out(&mut self) {
        let mut rounds = 0;
        while rounds < DRAINING_ROUNDS {
            match self.take_in(None) {
                Taken::All => break,
                Taken::Some => rounds += 1,
                Taken::Full => {}
            }
        }
    }

    /// Also writes out what is not flushed, as live consumers get that once the writer is dropped.
    fn write_last(&mut self) {
        self.intake.iter().flat_map(|intake| &intake.live).for_each(|pool| pool.flush());
        self.write_out();
    }

    fn obey(&mut self, command: StoreCommand) {
        match command {
            StoreCommand::Fill(ticket) => {
                self.consumers.fill(ticket.serial, self.log.segments.files.now_ms())
            }
            StoreCommand::Replay(request) => {
                let (consumers, mut sources) = self.split(true);
                consumers.add(request, &mut sources);
            }
            StoreCommand::Leave(ticket) => {
                self.consumers.remove(ticket.serial);
                self.holds.leave(ticket);
            }
            StoreCommand::Hold(ticket, subpartition, hold) => {
                self.holds.add(&mut self.log, ticket, subpartition, hold)
            }
            StoreCommand::FreeBefore(id, reply) => {
                let goal = self.free_before(id);
                self.answer_at(goal, reply, None);
            }
            StoreCommand::Sync(reply) => {
                let goal = self.store_flushed().map(|()| self.log.segments.sync());
                self.answer_at(goal, reply, None);
            }
            // A stage asks at every checkpoint, which is too often to check every file.
            StoreCommand::SyncAndWake(reply, wake) => {
                let goal = self.store_flushed().map(|()| Goal::DurableTo(self.log.segments.sync_end()));
                self.answer_at(goal, reply, Some(wake));
            }
            StoreCommand::Fail(error) => {
                self.write_out();
                if self.writing.is_some() {
                    self.fail(error);
                }
            }
            StoreCommand::WriterEnded => self.writing.iter_mut().for_each(|writing| writing.has_ended = true),
            StoreCommand::SyncEnded => {}
            StoreCommand::Close { delete, reply } => {
                if !delete {
                    self.write_last();
                }
                self.stop(Some(&Error::new(ErrorKind::Cancelled, "the stored partition was closed")));
                let _ = reply.send(if delete { self.log.delete() } else { Ok(()) });
            }
            StoreCommand::Stop => {
                self.write_last();
                self.stop(None);
            }
        }
    }

    /// Fails unless the files now have all that the writer has flushed.
    fn store_flushed(&mut self) -> Result<()> {
        self.write_out();
        self.failure.clone().map_or_else(|| self.log.check_quota(), Err)
    }

    fn answer_at(&mut self, goal: Result<Goal>, reply: Sender<Result<()>>, wake: Option<WakeOnDrop>) {
        match goal {
            Ok(goal) => self.waiting.push((goal, reply, wake)),
            Err(error) => {
                self.report();
                let _ = reply.send(Err(error));
            }
        }
    }

    fn free_before(&mut self, id: u64) -> Result<Goal> {
        if !freeing::has_barrier(&self.log, id, &Default::default()) {
            self.write_out();
        }
        self.log.segments.check()?;
        let oldest_needed = freeing::oldest_needed(&mut self.log, id)?;
        let oldest_needed = oldest_needed.min(self.holds.oldest_needed(id).unwrap_or(u64::MAX));
        let is_durable =
            (0..self.entry.subpartitions).all(|subpartition| self.log.durability(subpartition).covers(id));
        // Freeing a file syncs first.
        let frees = oldest_needed > self.log.segments.oldest().number;
        Ok(if frees || is_durable {
            self.log.segments.free_below(oldest_needed)
        } else {
            self.log.segments.sync()
        })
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
            disk_bytes: self.log.segments.disk_bytes(),
            files: self.log.segments.list().len(),
            consumers: self.consumers.len(),
            is_writing: self.intake.is_some(),
            is_complete: self.is_complete,
        };
        let is_busy = |report: &StoreReport| report.is_writing || report.consumers > 0;
        let before = std::mem::replace(&mut *lock(&self.entry.report), report);
        if is_busy(&before) != is_busy(&report) {
            self.node.registry.set_busy(&self.entry, is_busy(&report));
            self.entry.wake_writer();
        }
    }
}
