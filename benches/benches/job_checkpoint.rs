//! How long an unaligned checkpoint takes through a whole job whose sink is ten times too slow.
//!
//! `cargo bench -p tidegate-benches --bench job_checkpoint [-- thread|shm|tcp frequent|rare|stored]`
//!
//! Two sources offer a million records a second to two keyed window stages. Those send each
//! window's records on when it closes, to a sink that takes a tenth of that rate. Every stage is a
//! thread with default pools, and has its own node unless the transport is `thread`.
//!
//! In `stored` every edge is stored, in the temporary folder, and the sources slow down to the sink's rate once
//! it is 100 MB behind. The times then include the syncs, so set `TMPDIR=/dev/shm` to leave the disk out.
//!
//! The clock starts before the coordinator emits the barrier. It stops when the coordinator has
//! every stage's completed state, and once more when it has turned them all into bytes. The
//! placement is probed between checkpoints.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tidegate::{
    Address, Barrier, CheckpointMode, Destination, Event, Input, InputEvent, InputState, Node, Output,
    Partition, Record, Stage, StageItem, Transport,
};
use tidegate_benches::{chosen, chosen_transports, percentile};
use tidegate_placement::Placement;

const SOURCES: usize = 2;
const WORKERS: usize = 2;
const RECORD_BYTES: usize = 64;
/// What each source offers in each [`BATCH_INTERVAL`].
const BATCH_RECORDS: i64 = 500;
const BATCH_INTERVAL: Duration = Duration::from_millis(1);
const SINK_TIME_PER_RECORD: Duration = Duration::from_micros(10);
const CHECKPOINTS: u64 = 100;
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough for every buffer to fill.
const WARM_UP: Duration = Duration::from_secs(2);

/// A source's records from one watermark to the next, which is also the length of a window. With
/// rare ones, each worker sends 10 MB at once.
const SCENARIOS: [(&str, i64); 3] = [("frequent", 100), ("rare", 160_000), ("stored", 100)];

/// The records that the sources have written and the sink has not read.
static BACKLOG: AtomicI64 = AtomicI64::new(0);
/// With stored edges nothing else holds the sources back.
const MOST_BACKLOG: i64 = 100_000_000 / RECORD_BYTES as i64;

/// What a stage does with everything but its checkpoints.
enum Operator {
    Source { key_prefix: u64, offset: i64 },
    Window { keys: BTreeMap<i64, Vec<u64>>, snapshot: BTreeMap<i64, Vec<u64>> },
    Sink { busy_until: Instant },
}

fn record(key: u64) -> [u8; RECORD_BYTES] {
    let mut record = [7; RECORD_BYTES];
    record[..8].copy_from_slice(&key.to_le_bytes());
    record
}

impl Operator {
    fn handle(&mut self, item: StageItem<'_>, outputs: &mut [Output], window: i64) -> Result<()> {
        match (self, item) {
            (Self::Source { .. }, StageItem::Timer) if BACKLOG.load(Relaxed) >= MOST_BACKLOG => {}
            (Self::Source { key_prefix, offset }, StageItem::Timer) => {
                BACKLOG.fetch_add(BATCH_RECORDS, Relaxed);
                for _ in 0..BATCH_RECORDS {
                    let key = *key_prefix | *offset as u64;
                    outputs[0].write_keyed(key, Record::new(&record(key)).with_timestamp(*offset))?;
                    *offset += 1;
                    if *offset % window == 0 {
                        outputs[0].send(Destination::All, &Event::Watermark(*offset))?;
                    }
                }
            }
            (Self::Window { keys, .. }, StageItem::Records(records)) => {
                for (time, bytes) in records.timestamped() {
                    let key = u64::from_le_bytes(bytes[..8].try_into()?);
                    keys.entry(time.context("no timestamp")? / window).or_default().push(key);
                }
            }
            (Self::Window { keys, .. }, StageItem::Event(InputEvent::Watermark(time))) => {
                for (_, closed) in keys.extract_if(..time / window, |_, _| true) {
                    closed.into_iter().try_for_each(|key| outputs[0].send(0, &record(key)))?;
                }
            }
            (Self::Window { keys, snapshot }, StageItem::Event(InputEvent::Snapshot(_))) => {
                snapshot.clone_from(keys)
            }
            (Self::Sink { busy_until }, StageItem::Records(records)) => {
                BACKLOG.fetch_sub(records.len() as i64, Relaxed);
                // Oversleeping is made up for, but no more than a millisecond of it.
                let earliest = Instant::now() - Duration::from_millis(1);
                *busy_until = earliest.max(*busy_until) + SINK_TIME_PER_RECORD * records.count() as u32;
                thread::sleep(busy_until.saturating_duration_since(Instant::now()));
            }
            (_, StageItem::Event(InputEvent::Aborted { id, reason, .. })) => {
                bail!("checkpoint {id}: {reason}")
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs until the last checkpoint, and returns the stage so that its channels stay open.
    fn run(mut self, mut stage: Stage, window: i64, states: &Sender<Result<InputState>>) -> Result<Stage> {
        stage.set_timer(matches!(self, Self::Source { .. }).then(Instant::now));
        while let Some((item, outputs)) = stage.next()? {
            let next_batch = matches!(item, StageItem::Timer).then(|| Instant::now() + BATCH_INTERVAL);
            match item {
                StageItem::Event(InputEvent::Completed(checkpoint)) => {
                    let is_last = checkpoint.id() > CHECKPOINTS;
                    states.send(Ok(checkpoint.into_state()))?;
                    if is_last {
                        break;
                    }
                }
                item => self.handle(item, outputs, window)?,
            }
            next_batch.into_iter().for_each(|time| stage.set_timer(time));
        }
        Ok(stage)
    }
}

struct Job {
    barriers: Partition,
    states: Receiver<Result<InputState>>,
    stages: Vec<JoinHandle<Option<Stage>>>,
    nodes: Vec<Node>,
    folder: Option<tempfile::TempDir>,
}

impl Job {
    fn start(transport: Transport, window: i64, is_stored: bool) -> Result<Self> {
        let folder = is_stored.then(tempfile::tempdir).transpose()?;
        BACKLOG.store(0, Relaxed);
        let mut nodes = vec![Node::builder().listen("127.0.0.1:0").start()?];
        let address_of = |node: &Node| match transport {
            Transport::Thread => Address::this_node(),
            Transport::Tcp => node.addresses()[0].clone().tcp_only(),
            _ => node.addresses()[0].clone(),
        };
        let barriers = nodes[0].partition("barriers").subpartitions(SOURCES).open()?;
        let mut upstream = vec![(address_of(&nodes[0]), "barriers".to_owned())];
        let ((sender, states), mut stages) = (mpsc::channel(), Vec::new());
        for (name, count, consumers) in [("source", SOURCES, WORKERS), ("window", WORKERS, 1), ("sink", 1, 0)]
        {
            let inputs = std::mem::take(&mut upstream);
            for index in 0..count {
                let node = match transport {
                    Transport::Thread => nodes[0].clone(),
                    _ => Node::builder().listen("127.0.0.1:0").start()?,
                };
                let gate = inputs.iter().fold(node.gate(), |gate, (at, from)| gate.channel(at, from, index));
                let input = Input::builder(gate.open()?).mode(CheckpointMode::Unaligned).consumers(count);
                let partition = format!("{name}-{index}");
                let output = node.partition(&partition).subpartitions(consumers);
                let output = folder.iter().fold(output, |output, folder| output.store(folder.path()));
                let output = (consumers > 0).then(|| output.open());
                let (stage, sender) = (Stage::open(input, output.transpose()?)?, sender.clone());
                let operator = match name {
                    "source" => Operator::Source { key_prefix: (index as u64) << 48, offset: 0 },
                    "window" => Operator::Window { keys: BTreeMap::new(), snapshot: BTreeMap::new() },
                    _ => Operator::Sink { busy_until: Instant::now() },
                };
                stages.push(thread::spawn(move || {
                    operator.run(stage, window, &sender).map_err(|error| _ = sender.send(Err(error))).ok()
                }));
                upstream.push((address_of(&node), partition));
                nodes.push(node);
            }
        }
        Ok(Self { barriers, states, stages, nodes, folder })
    }

    fn checkpoint(&mut self, id: u64) -> Result<Vec<InputState>> {
        self.barriers.emit(&Event::Barrier(Barrier::new(id, 0)))?;
        self.stages.iter().map(|_| self.states.recv_timeout(Duration::from_secs(30))?).collect()
    }

    /// Waits for every stage to stop before any is dropped, which would fail its neighbours.
    fn stop(mut self) -> Result<()> {
        self.checkpoint(CHECKPOINTS + 1)?;
        drop(Vec::from_iter(self.stages.into_iter().map(JoinHandle::join)));
        drop(self.nodes);
        Ok(())
    }
}

#[derive(Default)]
struct Samples {
    complete_ms: Vec<f64>,
    stored_ms: Vec<f64>,
    largest_bytes: usize,
}

fn measure(mut job: Job) -> Result<BTreeMap<Placement, Samples>> {
    thread::sleep(WARM_UP);
    while job.folder.is_some() && BACKLOG.load(Relaxed) < MOST_BACKLOG - 10 * BATCH_RECORDS {
        thread::sleep(CHECKPOINT_INTERVAL);
    }
    let (mut placed, mut placement) = (BTreeMap::<_, Samples>::new(), Placement::probe());
    for id in 1..=CHECKPOINTS {
        let start = Instant::now();
        let states = job.checkpoint(id)?;
        let complete = start.elapsed();
        let size_bytes = states.iter().map(|state| state.to_bytes().len()).sum();
        let stored = start.elapsed();
        drop(states);
        let samples = placed.entry(placement.lap()).or_default();
        samples.complete_ms.push(complete.as_secs_f64() * 1e3);
        samples.stored_ms.push(stored.as_secs_f64() * 1e3);
        samples.largest_bytes = samples.largest_bytes.max(size_bytes);
        thread::sleep(CHECKPOINT_INTERVAL.saturating_sub(start.elapsed()));
    }
    job.stop().map(|()| placed)
}

fn main() -> Result<()> {
    let names = chosen(&SCENARIOS.map(|(name, _)| name));
    println!("                                                 complete, ms  as bytes, ms  largest state,");
    println!("transport  scenario    placement  checkpoints     p50    max     p50    max  MB in all");
    for transport in chosen_transports() {
        for (name, window) in SCENARIOS.into_iter().filter(|(name, _)| names.contains(name)) {
            for (placement, samples) in measure(Job::start(transport, window, name == "stored")?)? {
                let count = samples.complete_ms.len();
                print!("{:<9}  {name:<10}  {placement:<9}  {count:>11}", transport.to_string());
                for times in [&samples.complete_ms, &samples.stored_ms] {
                    print!("  {:>6.1} {:>6.1}", percentile(times, 0.5), percentile(times, 1.0));
                }
                println!("  {:>9.1}", samples.largest_bytes as f64 / 1e6);
            }
        }
    }
    Ok(())
}
