//! The coordinator: it starts the processes, sends the barriers, and kills and restarts the job.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use tidegate::{Barrier, Event, Node, Partition};

use super::process::{PARTITION, RESULTS_FILE, Role};
use super::rescaling::rescale;
use super::source::{self, EVENTS, SOURCES};
use super::store::{Receipt, StoredCheckpoint};
use super::window;
use crate::worker::{Result, Worker};

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(20);

pub struct Outcome {
    /// The sink's lines, sorted.
    pub results: Vec<String>,
    /// The records in flight in the window workers' part of the checkpoint that was rescaled.
    pub moved_records: u64,
}

/// Runs the job to its end. `launch` gives a command that starts a process which calls
/// [`work`](super::process::work).
pub fn run(launch: &dyn Fn() -> Command) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let start = StoredCheckpoint { folder: folder.path().into(), id: 0, workers: 2 };
    let mut coordinator = Coordinator { launch, latest: start, last_id: 0 };

    coordinator.crash_after(|_| true)?;
    let in_flight =
        |receipts: &[Receipt]| receipts[SOURCES..][..2].iter().map(|it| it.records_in_flight).sum::<u64>();
    let moved_records = in_flight(&coordinator.crash_after(|receipts| in_flight(receipts) > 0)?);
    coordinator.latest = rescale(&coordinator.latest, 3)?;
    coordinator.crash_after(|_| true)?;

    // From here on the sources store their output, and outlive a crash of the stages after them.
    let mut attempt = coordinator.start(true)?;
    coordinator.checkpoint_until(&mut attempt, |_| true)?;
    coordinator.restart_all_but_sources(&mut attempt)?;
    coordinator.checkpoint_until(&mut attempt, |_| false)?;
    attempt.barriers.finish().wait()?;
    attempt.processes.iter_mut().try_for_each(|process| next_report(process).map(drop))?;

    let text = std::fs::read_to_string(folder.path().join(RESULTS_FILE))?;
    let mut results = Vec::from_iter(text.lines().map(String::from));
    results.sort();
    Ok(Outcome { results, moved_records })
}

/// The results, worked out without Tidegate.
pub fn expected_results() -> Vec<String> {
    let mut counts = BTreeMap::<_, u64>::new();
    for source in 0..SOURCES {
        for (time, key) in (0..EVENTS).map(|offset| source::event(source, offset)) {
            *counts.entry((time / window::WINDOW * window::WINDOW, key)).or_default() += 1;
        }
    }
    let mut results =
        Vec::from_iter(counts.iter().map(|((start, key), count)| format!("{start} {key} {count}")));
    results.sort();
    results
}

struct Coordinator<'a> {
    launch: &'a dyn Fn() -> Command,
    /// The newest checkpoint that every stage has stored.
    latest: StoredCheckpoint,
    /// Ids are never reused, so the files of an unfinished checkpoint are never read.
    last_id: u64,
}

/// The job's processes, between two restarts of all of them.
struct Attempt {
    barriers: Partition,
    /// The sources, then the window workers, then the sink.
    processes: Vec<Worker>,
    source_addresses: Vec<String>,
    _node: Node,
}

impl Coordinator<'_> {
    /// Starts the whole job from the latest checkpoint.
    fn start(&self, sources_store: bool) -> Result<Attempt> {
        let node = Node::builder().listen("127.0.0.1:0").start()?;
        let barriers = node.partition(PARTITION).subpartitions(SOURCES).open()?;
        let (mut processes, upstream) = (Vec::new(), vec![node.addresses()[0].to_string()]);
        let role = Role { stores_output: sources_store, ..self.role("source", SOURCES, upstream) };
        let source_addresses = self.start_stage(role, &mut processes)?;
        let mut attempt = Attempt { barriers, processes, source_addresses, _node: node };
        self.start_after_sources(&mut attempt, None).map(|()| attempt)
    }

    fn start_after_sources(&self, attempt: &mut Attempt, first_barrier_id: Option<u64>) -> Result<()> {
        let role = self.role("window", self.latest.workers, attempt.source_addresses.clone());
        let windows = self.start_stage(Role { first_barrier_id, ..role }, &mut attempt.processes)?;
        self.start_stage(self.role("sink", 1, windows), &mut attempt.processes).map(drop)
    }

    fn role(&self, stage: &str, count: usize, upstream: Vec<String>) -> Role {
        let (stage, from) = (stage.into(), self.latest.clone());
        Role { stage, index: 0, count, upstream, from, stores_output: false, first_barrier_id: None }
    }

    /// Returns the addresses of the stage's processes.
    fn start_stage(&self, mut role: Role, processes: &mut Vec<Worker>) -> Result<Vec<String>> {
        let mut addresses = Vec::new();
        for index in 0..role.count {
            role.index = index;
            let mut process = Worker::spawn((self.launch)(), &[&serde_json::to_string(&role)?])?;
            addresses.push(next_report(&mut process)?);
            processes.push(process);
        }
        Ok(addresses)
    }

    fn begin_checkpoint(&mut self, attempt: &mut Attempt) -> Result<()> {
        std::thread::sleep(CHECKPOINT_INTERVAL);
        self.last_id += 1;
        Ok(attempt.barriers.emit(&Event::Barrier(Barrier::new(self.last_id, 0)))?)
    }

    /// Takes checkpoints until one `is_enough` or is the final one, and returns its receipts.
    fn checkpoint_until(
        &mut self,
        attempt: &mut Attempt,
        is_enough: impl Fn(&[Receipt]) -> bool,
    ) -> Result<Vec<Receipt>> {
        loop {
            self.begin_checkpoint(attempt)?;
            let receipt = |process: &mut Worker| Ok(serde_json::from_str(&next_report(process)?)?);
            let receipts: Vec<Receipt> = attempt.processes.iter_mut().map(receipt).collect::<Result<_>>()?;
            if receipts.iter().all(|receipt| receipt.completed) {
                self.latest.id = self.last_id;
                if is_enough(&receipts) || receipts.last().is_some_and(|sink| sink.is_final) {
                    return Ok(receipts);
                }
            }
        }
    }

    /// Runs the job until a checkpoint `is_enough`. The processes then die in any order, in the middle
    /// of the next one.
    fn crash_after(&mut self, is_enough: impl Fn(&[Receipt]) -> bool) -> Result<Vec<Receipt>> {
        let mut attempt = self.start(false)?;
        let receipts = self.checkpoint_until(&mut attempt, is_enough)?;
        self.begin_checkpoint(&mut attempt)?;
        fastrand::shuffle(&mut attempt.processes);
        attempt.processes.iter_mut().for_each(Worker::kill);
        Ok(receipts)
    }

    /// Kills the window workers and the sink in the middle of a checkpoint, and starts them from the
    /// latest one. The sources run on, and their files hold the abandoned barrier.
    fn restart_all_but_sources(&mut self, attempt: &mut Attempt) -> Result<()> {
        self.begin_checkpoint(attempt)?;
        attempt.processes.truncate(SOURCES);
        attempt.processes.iter_mut().try_for_each(|source| next_report(source).map(drop))?;
        self.start_after_sources(attempt, Some(self.last_id + 1))
    }
}

fn next_report(process: &mut Worker) -> Result<String> {
    Ok(process.next_report().ok_or("a stage has failed")?)
}
