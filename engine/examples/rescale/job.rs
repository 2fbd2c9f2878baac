//! The coordinator: it starts the processes, sends the barriers, and kills and restarts the job.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate::{Barrier, CheckpointMode, Event, Input, Node, Partition};

use super::rescaling::{KEY_GROUPS, rescale};
use super::source::{self, EVENTS, SOURCES};
use super::store::{Receipt, Store, StoredCheckpoint};
use super::{sink, window};
use crate::worker::{self, Result, Worker};

const PARTITION: &str = "out";
const RESULTS_FILE: &str = "results.txt";
/// Small, so that the sink holds the sources back although there is little data.
const POOL_BYTES: usize = 64 << 10;
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(20);

pub struct Outcome {
    /// The sink's lines, sorted.
    pub results: Vec<String>,
    /// The records in flight in the window workers' part of the checkpoint that was rescaled.
    pub moved_records: u64,
}

/// Runs the job to its end. `launch` gives a command that starts a process which calls [`work`].
pub fn run(launch: &dyn Fn() -> Command) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let start = StoredCheckpoint { folder: folder.path().into(), id: 0, workers: 2 };
    let mut coordinator = Coordinator { launch, latest: start, last_id: 0 };

    coordinator.run_until(|_| true)?;
    let in_flight =
        |receipts: &[Receipt]| receipts[SOURCES..][..2].iter().map(|it| it.records_in_flight).sum::<u64>();
    let moved_records = in_flight(&coordinator.run_until(|receipts| in_flight(receipts) > 0)?);
    coordinator.latest = rescale(&coordinator.latest, 3)?;
    coordinator.run_until(|_| true)?;
    coordinator.run_until(|_| false)?;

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

impl Coordinator<'_> {
    /// Starts the job from the latest checkpoint, and takes more. After one that `is_enough` it kills
    /// the job, and after the final one it lets the job end. Returns that checkpoint's receipts.
    fn run_until(&mut self, is_enough: impl Fn(&[Receipt]) -> bool) -> Result<Vec<Receipt>> {
        let node = Node::builder().listen("127.0.0.1:0").start()?;
        let mut barriers = node.partition(PARTITION).subpartitions(SOURCES).open()?;
        let mut processes = self.start(node.addresses()[0].to_string())?;
        loop {
            self.begin_checkpoint(&mut barriers)?;
            let receipt = |process: &mut Worker| Ok(serde_json::from_str(&next_report(process)?)?);
            let receipts: Vec<Receipt> = processes.iter_mut().map(receipt).collect::<Result<_>>()?;
            if !receipts.iter().all(|receipt| receipt.completed) {
                continue;
            }
            self.latest.id = self.last_id;
            if receipts.last().is_some_and(|sink| sink.is_final) {
                barriers.finish().wait()?;
                processes.iter_mut().try_for_each(|process| next_report(process).map(drop))?;
                return Ok(receipts);
            }
            if is_enough(&receipts) {
                // The processes die in any order, in the middle of the next checkpoint.
                self.begin_checkpoint(&mut barriers)?;
                fastrand::shuffle(&mut processes);
                processes.iter_mut().for_each(Worker::kill);
                return Ok(receipts);
            }
        }
    }

    fn begin_checkpoint(&mut self, barriers: &mut Partition) -> Result<()> {
        std::thread::sleep(CHECKPOINT_INTERVAL);
        self.last_id += 1;
        Ok(barriers.emit(&Event::Barrier(Barrier::new(self.last_id, 0)))?)
    }

    /// Returns the sources, then the window workers, then the sink.
    fn start(&self, own_address: String) -> Result<Vec<Worker>> {
        let (mut processes, mut upstream) = (Vec::new(), vec![own_address]);
        for (stage, count) in [("source", SOURCES), ("window", self.latest.workers), ("sink", 1)] {
            let mut addresses = Vec::new();
            for index in 0..count {
                let role = Role {
                    stage: stage.into(),
                    index,
                    count,
                    upstream: upstream.clone(),
                    from: self.latest.clone(),
                };
                let mut process = Worker::spawn((self.launch)(), &[&serde_json::to_string(&role)?])?;
                addresses.push(next_report(&mut process)?);
                processes.push(process);
            }
            upstream = addresses;
        }
        Ok(processes)
    }
}

fn next_report(process: &mut Worker) -> Result<String> {
    Ok(process.next_report().ok_or("a stage has failed")?)
}

/// What a process is started for.
#[derive(Serialize, Deserialize)]
struct Role {
    stage: String,
    index: usize,
    /// The number of processes in its stage.
    count: usize,
    upstream: Vec<String>,
    from: StoredCheckpoint,
}

/// The whole life of a stage's process.
pub fn work(role: &[String]) -> Result<()> {
    let _exits_with_its_parent = worker::orders();
    let Role { stage, index, count, upstream, from } = serde_json::from_str(&role.concat())?;
    let node = Node::builder().listen("127.0.0.1:0").start()?;
    worker::report(&node.addresses()[0]);

    let gate = upstream.iter().fold(node.gate(), |gate, address| gate.channel(address, PARTITION, index));
    let input = Input::builder(gate.open()?).mode(CheckpointMode::Unaligned).consumers(count);
    let output = node.partition(PARTITION).pool_bytes(POOL_BYTES).max_reserve_bytes(1024);
    let store = Store::new(from.clone(), &stage, index);
    let outcome = match stage.as_str() {
        "source" => source::run(
            index,
            input,
            output.subpartitions(from.workers).key_groups(KEY_GROUPS).open()?,
            store,
        ),
        "window" => window::run(input, output.open()?, store),
        _ => sink::run(input, &from.folder.join(RESULTS_FILE), store),
    };
    outcome.map(|()| worker::report("done"))
}
