//! A store's thread, and the handle through which the application and the writer reach it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use tidegate_shm::{Doorbell, Origin};

use super::append::{AppendPoint, append_to_log};
use super::disk::DiskFiles;
use super::format::LogHeader;
use super::log::{DiskLimits, Log};
use super::pump::Pump;
use super::replace::replace_log;
use super::segments::SyncJob;
use crate::node::state::random;
use crate::node::stored::{StoreCommand, StoreEntry};
use crate::node::thread::{is_own, spawn};
use crate::{Compression, Error, ErrorExt, ErrorKind, Result, check_origin, lock};

/// While the writer is busy its flushes do not wake the store, for which no live consumer waits. The store looks
/// this often instead, and at once when it is [hurried](StoreEntry::hurry).
const STAND_BACK_TIME: Duration = Duration::from_millis(1);

/// Where and how a partition is stored. `tidegate::Store` documents each field.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct StoreSettings {
    pub folder: std::path::PathBuf,
    pub limits: DiskLimits,
    pub older_log: OlderLog,
}

/// What a writer does with a log that its folder holds already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OlderLog {
    /// It is an error.
    Refuse,
    /// It is removed.
    Replace,
    /// The writer goes on after the barrier with this id, or else after the last whole record or event.
    Append(Option<u64>),
}

impl StoreSettings {
    pub(crate) fn create_log(
        &self,
        name: &str,
        subpartitions: usize,
        alignment: usize,
        compression: Compression,
    ) -> Result<Log> {
        let id = u64::from_le_bytes(random()?);
        let header =
            LogHeader { id, name: name.into(), subpartitions, alignment, compression, checks_sums: true };
        let (files, segments) = DiskFiles::lock(&self.folder, name, self.older_log != OlderLog::Refuse)?;
        match self.older_log {
            OlderLog::Append(barrier) => {
                append_to_log(header, Box::new(files), segments, self.limits, barrier)
            }
            _ if segments.is_empty() => Log::create(header, Box::new(files), self.limits),
            _ => replace_log(header, Box::new(files), &segments, self.limits),
        }
    }
}

/// A stored partition that a node serves.
pub struct RunningStore {
    entry: Arc<StoreEntry>,
    /// Where its writer began in each subpartition.
    starts: Box<[AppendPoint]>,
    /// The highest barrier id before those.
    earlier_barrier: Option<u64>,
    /// Its thread holds it too, so a forked child never drops it.
    origin: Origin,
    /// `None` once it has stopped.
    pump: Mutex<Option<Pump>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl RunningStore {
    pub(crate) fn start(pump: Pump, starts: Box<[AppendPoint]>) -> Result<Arc<Self>> {
        let store = Arc::new(Self {
            entry: pump.entry().clone(),
            earlier_barrier: starts.iter().filter_map(|start| start.barrier).max(),
            starts,
            origin: Origin::here(),
            pump: Mutex::new(Some(pump)),
            thread: Mutex::default(),
        });
        let own = store.clone();
        match spawn("tidegate-store".into(), move || own.run()) {
            Ok(thread) => *lock(&store.thread) = Some(thread),
            Err(error) => {
                let error = Error::os("start a stored partition's thread", &error);
                lock(&store.pump).take().into_iter().for_each(|mut pump| pump.stop(Some(&error)));
                return Err(error);
            }
        }
        Ok(store)
    }

    /// Its name and its report.
    pub fn entry(&self) -> &Arc<StoreEntry> {
        &self.entry
    }

    /// Where its writer began in `subpartition`.
    pub fn append_point(&self, subpartition: usize) -> Option<AppendPoint> {
        self.starts.get(subpartition).copied()
    }

    /// Fails if its writer may not emit barrier `id`. The log would take that for one of an earlier writer.
    pub fn check_barrier(&self, id: u64) -> Result<()> {
        let Some(earlier) = self.earlier_barrier.filter(|earlier| id <= *earlier) else { return Ok(()) };
        Err(Error::invalid(format!(
            "partition \"{}\" needs barrier ids above {earlier}, not {id}; to go back, use append_after_barrier",
            self.entry.name
        )))
    }

    /// Fails in a forked child.
    pub fn check_origin(&self) -> Result<()> {
        check_origin(self.origin)
    }

    /// Makes the barrier of checkpoint `id` durable, and then frees the segments that end before it.
    pub fn free_before(&self, id: u64) -> Result<()> {
        self.ask(|reply| StoreCommand::FreeBefore(id, reply))
    }

    /// Makes all that the writer has flushed durable.
    pub fn sync(&self) -> Result<()> {
        self.ask(StoreCommand::Sync)
    }

    /// [`sync`](Self::sync) without the wait. `waker` is woken when the answer has come, or never will.
    pub fn begin_sync(&self, waker: std::task::Waker) -> Receiver<Result<()>> {
        let (reply, answer) = channel();
        self.entry.post(StoreCommand::SyncAndWake(reply, super::WakeOnDrop(waker)));
        answer
    }

    /// Stops serving it, and with `delete` removes its files.
    pub fn close(&self, delete: bool) -> Result<()> {
        let outcome = self.ask(|reply| StoreCommand::Close { delete, reply });
        self.join();
        outcome
    }

    fn ask(&self, command: impl FnOnce(Sender<Result<()>>) -> StoreCommand) -> Result<()> {
        self.check_origin()?;
        let (reply, answer) = channel();
        self.entry.post(command(reply));
        answer.recv().unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Shutdown,
                format!("partition \"{}\" is no longer served", self.entry.name),
            ))
        })
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.entry.is_closed()
    }

    /// Waits for the thread, which has been told to stop.
    pub(crate) fn join(&self) {
        // A waker may drop the node on the store's own thread.
        if !is_own() && !self.origin.is_inherited() {
            let thread = lock(&self.thread).take();
            let _ = thread.map(JoinHandle::join);
        }
    }

    fn run(&self) {
        let mut syncing = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| while self.work_and_sleep(&mut syncing) {}));
        let mut pump = lock(&self.pump).take();
        if let (Err(_), Some(pump)) = (outcome, &mut pump) {
            pump.stop(Some(&Error::panicked("a stored partition's thread")));
        }
        let _ = syncing.map(JoinHandle::join);
    }

    /// Runs `job` on a thread of its own, or here if the host allows no more threads.
    fn start_sync(&self, job: SyncJob) -> Option<JoinHandle<()>> {
        let (entry, shared) = (self.entry.clone(), job.clone());
        let sync = move || {
            LazyLock::force(&shared);
            entry.post(StoreCommand::SyncEnded);
        };
        spawn("tidegate-sync".into(), sync).inspect_err(|_| _ = LazyLock::force(&job)).ok()
    }

    /// Takes turns until there is no work, and then sleeps. False once the store has stopped.
    fn work_and_sleep(&self, syncing: &mut Option<JoinHandle<()>>) -> bool {
        let mut guard = lock(&self.pump);
        let Some(pump) = guard.as_mut() else { return false };
        if let Some(job) = pump.take_sync_job() {
            // The sync before this one has ended, so its thread is about to.
            let _ = syncing.take().map(JoinHandle::join);
            *syncing = self.start_sync(job);
        }
        if pump.turn(Instant::now()) || pump.is_stopped() {
            return !pump.is_stopped();
        }
        let stands_back = pump.take_has_staged();
        let mut doorbells = pump.other_doorbells();
        doorbells.extend(pump.writer_doorbell().filter(|_| !stands_back));
        doorbells.iter().for_each(|doorbell| doorbell.prepare(None));
        let now = Instant::now();
        if !pump.turn(now) && !pump.is_stopped() {
            let deadline =
                pump.deadline().into_iter().chain(stands_back.then_some(now + STAND_BACK_TIME)).min();
            drop(guard);
            sleep(&doorbells, deadline.map(|deadline| deadline.saturating_duration_since(now)));
        }
        doorbells.iter().for_each(|doorbell| doorbell.cancel());
        true
    }
}

/// Sleeps until one of `doorbells` rings. It may return early.
fn sleep(doorbells: &[Arc<Doorbell>], timeout: Option<Duration>) {
    let mut fds =
        Vec::from_iter(doorbells.iter().map(|doorbell| PollFd::new(doorbell.fd(), PollFlags::POLLIN)));
    let _ = ppoll(&mut fds, timeout.map(Into::into), None);
    let rung = doorbells.iter().zip(&fds).filter(|(_, fd)| fd.any() == Some(true));
    rung.for_each(|(doorbell, _)| doorbell.clear());
}
