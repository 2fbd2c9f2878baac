//! The coordinator: it starts the processes, sends the barriers, and kills and restarts the job.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use tidegate::{Barrier, Event, InputState, KeyGroups, Node, Partition, Place};

use super::process::{PARTITION, RESULTS_FILE, Role, SUBPARTITIONS};
use super::source::{self, EVENTS, SOURCES};
use super::store::{Receipt, StoredCheckpoint};
use super::window::{self, Windows};
use crate::worker::{Result, Worker};

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(20);

/// Runs the job to its end, and returns the sink's lines, sorted. `launch` gives a command that starts a
/// process which calls [`work`](super::process::work).
pub fn run(launch: &dyn Fn() -> Command) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let latest = StoredCheckpoint { folder: folder.path().into(), id: 0 };
    let mut coordinator = Coordinator { launch, latest, last_id: 0 };

    // The processes die in any order, in the middle of the second checkpoint.
    let mut attempt = coordinator.start()?;
    coordinator.checkpoint(&mut attempt)?;
    coordinator.begin_checkpoint(&mut attempt)?;
    fastrand::shuffle(&mut attempt.processes);
    attempt.processes.clear();

    // The workers and the sink die too, and the sources run on. Their logs hold the abandoned barrier.
    let mut attempt = coordinator.start()?;
    coordinator.checkpoint(&mut attempt)?;
    coordinator.begin_checkpoint(&mut attempt)?;
    attempt.processes.truncate(SOURCES);
    attempt.processes.iter_mut().try_for_each(|source| next_report(source).map(drop))?;
    rescale(&coordinator.latest, 2, 3)?;
    coordinator.start_after_sources(&mut attempt, 3)?;

    while !coordinator.checkpoint(&mut attempt)?.is_final {}
    attempt.barriers.finish().wait()?;
    attempt.processes.iter_mut().try_for_each(|process| next_report(process).map(drop))?;
    let text = std::fs::read_to_string(folder.path().join(RESULTS_FILE))?;
    let mut results = Vec::from_iter(text.lines().map(String::from));
    results.sort();
    Ok(results)
}

/// Rewrites a checkpoint of `old` window workers for `new` ones.
fn rescale(checkpoint: &StoredCheckpoint, old: usize, new: usize) -> Result<()> {
    let (snapshots, states): (Vec<Windows>, Vec<_>) =
        (0..old).map(|index| checkpoint.load::<Windows>("window", index)).collect::<Result<_>>()?;
    let (keys, owners) = (KeyGroups::new(SUBPARTITIONS)?, KeyGroups::with_groups(new, SUBPARTITIONS)?);
    for (index, state) in InputState::rescale(&states, new)?.iter().enumerate() {
        let mut own = Vec::from_iter(snapshots.iter().flatten());
        own.retain(|((_, key), _)| owners.owner(keys.subpartition(key)) == Some(index));
        checkpoint.save("window", index, &own, state)?;
    }

    // The sink has a channel for each worker. Channel 0 exists at every scale.
    let (size_bytes, state): (u64, _) = checkpoint.load("sink", 0)?;
    let states = InputState::redistribute(&[state], 1, |_| [(0, Place::Channel(0))])?;
    checkpoint.save("sink", 0, &size_bytes, &states[0])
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
    fn start(&self) -> Result<Attempt> {
        let node = Node::builder().listen("127.0.0.1:0").start()?;
        let barriers = node.partition(PARTITION).subpartitions(SOURCES).open()?;
        let (mut processes, upstream) = (Vec::new(), [node.addresses()[0].to_string()]);
        let source_addresses = self.start_stage("source", SOURCES, &upstream, &mut processes)?;
        let mut attempt = Attempt { barriers, processes, source_addresses, _node: node };
        self.start_after_sources(&mut attempt, 2).map(|()| attempt)
    }

    fn start_after_sources(&self, attempt: &mut Attempt, workers: usize) -> Result<()> {
        let windows =
            self.start_stage("window", workers, &attempt.source_addresses, &mut attempt.processes)?;
        self.start_stage("sink", 1, &windows, &mut attempt.processes).map(drop)
    }

    /// Returns the addresses of the stage's processes.
    fn start_stage(
        &self,
        stage: &str,
        count: usize,
        upstream: &[String],
        processes: &mut Vec<Worker>,
    ) -> Result<Vec<String>> {
        let mut addresses = Vec::new();
        for index in 0..count {
            let (stage, upstream, from) = (stage.into(), upstream.into(), self.latest.clone());
            let role = Role { stage, index, count, upstream, from, first_barrier_id: self.last_id + 1 };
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

    /// Takes checkpoints until one completes, and returns the sink's receipt.
    fn checkpoint(&mut self, attempt: &mut Attempt) -> Result<Receipt> {
        loop {
            self.begin_checkpoint(attempt)?;
            let receipt = |process: &mut Worker| Ok(serde_json::from_str(&next_report(process)?)?);
            let mut receipts: Vec<Receipt> =
                attempt.processes.iter_mut().map(receipt).collect::<Result<_>>()?;
            if receipts.iter().all(|receipt| receipt.completed) {
                self.latest.id = self.last_id;
                return Ok(receipts.pop().ok_or("the job has no sink")?);
            }
        }
    }
}

fn next_report(process: &mut Worker) -> Result<String> {
    Ok(process.next_report().ok_or("a stage has failed")?)
}
