//! Starts and kills the workers of a job, with their nodes and their partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tidegate::{
    Address, CheckpointMode, Compression, Event, Finish, GateHandle, Input, InputState, KeyGroups, Node,
    NodeBuilder, Partition, PartitionBuilder, SavedChannel, Stage, Store, Transport,
};
use tidegate_testkit::unique_shm;

use super::plan::{Edge, Plan, RECORDS_PER_SOURCE, SUBPARTITIONS};
use super::worker::{Counts, Report, Worker, WorkerId};

/// Small, so that little data holds a producer back.
const POOL_BYTES: usize = 32 << 10;

/// A worker's part of a checkpoint. It has no state if its input had ended.
#[derive(Clone)]
pub struct Saved {
    pub counts: Counts,
    pub state: Option<InputState>,
}

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub id: u64,
    pub workers: BTreeMap<WorkerId, Saved>,
}

struct Running {
    thread: JoinHandle<()>,
    is_killed: Arc<AtomicBool>,
    gate: GateHandle,
}

pub struct Cluster {
    pub plan: Plan,
    pub allowance: Arc<AtomicUsize>,
    /// For each stage, how often it was rescaled. Its partitions then get new names.
    pub generations: Vec<usize>,
    pub has_restarted: bool,
    running: BTreeMap<WorkerId, Running>,
    /// The partitions on which the sources get their barriers.
    barriers: BTreeMap<usize, Partition>,
    finishes: Vec<(usize, Finish)>,
    /// Until [`Cluster::release`]: the workers that were opened, and the outputs of those that had ended.
    opened: Vec<(Worker, Stage)>,
    ending: Vec<(usize, Partition)>,
    /// The node of each stage's gates, which also has the partitions that reach it without leaving a node.
    gate_nodes: BTreeMap<usize, Node>,
    /// The node of each other edge. It dies with the edge's producers.
    edge_nodes: BTreeMap<usize, Node>,
    reports: Sender<(WorkerId, Report)>,
    folder: tempfile::TempDir,
}

pub fn subpartitions_of(worker: usize, workers: usize) -> Range<usize> {
    KeyGroups::with_groups(workers, SUBPARTITIONS).unwrap().owned_by(worker)
}

impl Cluster {
    pub fn new(plan: Plan, reports: Sender<(WorkerId, Report)>) -> Self {
        // A sync in memory is quick. What a disk keeps is not the subject here.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (running, barriers, finishes, opened, ending, gate_nodes, edge_nodes, allowance) =
            Default::default();
        let (generations, has_restarted) = (vec![0; plan.stages.len()], false);
        Self {
            plan,
            allowance,
            generations,
            has_restarted,
            running,
            barriers,
            finishes,
            opened,
            ending,
            gate_nodes,
            edge_nodes,
            reports,
            folder,
        }
    }

    pub fn workers(&self, stage: usize) -> impl Iterator<Item = WorkerId> + use<> {
        (0..self.plan.stages[stage].workers).map(move |index| (stage, index))
    }

    fn builder(&self, stage: usize) -> NodeBuilder {
        let node = Node::builder().max_window_bytes(2 * POOL_BYTES);
        if self.plan.stages[stage].has_secret { node.secret("the secret of a job under test") } else { node }
    }

    fn gate_node(&mut self, stage: usize) -> Node {
        let node = self.builder(stage);
        self.gate_nodes.entry(stage).or_insert_with(|| node.start().unwrap()).clone()
    }

    fn edge_node(&mut self, edge: usize) -> (Node, Address) {
        let edge = self.plan.owner(edge);
        let Edge { to, transport, .. } = self.plan.edges[edge];
        let node = match transport {
            Transport::Thread => return (self.gate_node(to), Address::this_node()),
            Transport::Shm => self.builder(to).listen(unique_shm()),
            _ => self.builder(to).listen("tcp://127.0.0.1:0"),
        };
        let node = self.edge_nodes.entry(edge).or_insert_with(|| node.start().unwrap());
        (node.clone(), node.addresses()[0].clone())
    }

    fn name(&self, edge: usize, worker: usize) -> String {
        format!("edge-{}-{}-{worker}", self.plan.owner(edge), self.generations[self.plan.edges[edge].from])
    }

    /// A worker's outputs. Unless it goes on from a checkpoint, it replaces what it has stored.
    fn outputs(
        &mut self,
        (stage, worker): WorkerId,
        store: impl Fn(Store) -> Store,
    ) -> Vec<PartitionBuilder> {
        let edges = Vec::from_iter(self.plan.partitions(stage));
        let output = |edge| {
            let Edge { is_compressed, is_stored, is_shared, .. } = self.plan.edges[edge];
            let partition =
                self.edge_node(edge).0.partition(self.name(edge, worker)).subpartitions(SUBPARTITIONS);
            let partition = partition.pool_bytes(POOL_BYTES).max_reserve_bytes(1024);
            let partition =
                partition.compression(if is_compressed { Compression::Lz4 } else { Compression::None });
            let folder = Store::new(self.folder.path()).segment_bytes(64 << 10).replace(true);
            if is_stored { partition.store(store(folder)) } else { partition.shared(is_shared) }
        };
        edges.into_iter().map(output).collect()
    }

    /// The partitions and subpartitions of `edge` that a worker reads.
    fn channels(&self, edge: usize, (stage, worker): WorkerId) -> Vec<(String, usize)> {
        let own = subpartitions_of(worker, self.plan.stages[stage].workers);
        let names = self.workers(self.plan.edges[edge].from).map(|(_, producer)| self.name(edge, producer));
        names.flat_map(|name| own.clone().map(move |subpartition| (name.clone(), subpartition))).collect()
    }

    /// A worker's first channel that has the edge and the subpartition of `old`, whose producers may be gone.
    pub fn successor(&self, old: &SavedChannel, worker: WorkerId) -> usize {
        let edge_of = |name: &str| name.split('-').nth(1).map(String::from);
        let mut channels = self.plan.inputs(worker.0).flat_map(|edge| self.channels(edge, worker));
        let suits = |(name, subpartition): (String, usize)| {
            edge_of(&name) == edge_of(old.partition()) && subpartition == old.subpartition()
        };
        channels.position(suits).expect("the worker still reads that edge")
    }

    /// Opens a stage from `checkpoint`. It reads no stage in `absent`. With `first_barrier_id`, some of its
    /// producers have run on.
    pub fn start(
        &mut self,
        stage: usize,
        checkpoint: &Checkpoint,
        absent: Option<usize>,
        first_barrier_id: Option<u64>,
    ) {
        for id in self.workers(stage) {
            let saved = checkpoint.workers.get(&id);
            if let Some(Saved { state: None, .. }) = saved {
                let outputs = self.outputs(id, |store| store.append_after_barrier(checkpoint.id));
                self.ending.extend(outputs.into_iter().map(|output| (stage, output.open().unwrap())));
                continue;
            }
            let (node, plan) = (self.gate_node(stage), self.plan.stages[stage].clone());
            let (mut gate, mut edges) = (node.gate().name(format!("{id:?}")), Vec::new());
            if plan.source.is_some() {
                self.barriers.insert(stage, node.partition("barriers").open().unwrap());
                gate = gate.channel(Address::this_node(), "barriers", 0);
            }
            for edge in Vec::from_iter(
                self.plan.inputs(stage).filter(|&edge| Some(self.plan.edges[edge].from) != absent),
            ) {
                for (name, subpartition) in self.channels(edge, id) {
                    gate = gate.channel(self.edge_node(edge).1, name, subpartition);
                    edges.push(edge);
                }
            }
            let mut input = Input::builder(gate.open().unwrap()).mode(plan.mode).consumers(plan.workers);
            input = input.aligned_first(plan.aligned_first);
            input = plan.timeout.into_iter().fold(input, |input, timeout| input.alignment_timeout(timeout));
            input = saved
                .and_then(|saved| saved.state.clone())
                .into_iter()
                .fold(input, |input, state| input.restore(state));
            input = first_barrier_id.into_iter().fold(input, |input, id| input.partial_restart(id));
            let opened = Stage::build(input, self.outputs(id, |store| store)).unwrap();

            let is_late = self.plan.late.is_some_and(|(late, _)| self.plan.paths(late, stage) > 0);
            let worker = Worker {
                id,
                counts: saved.map_or_else(|| vec![0; 3 * RECORDS_PER_SOURCE], |saved| saved.counts.clone()),
                subpartitions: subpartitions_of(id.1, plan.workers),
                edges,
                is_punctual: !is_late && !self.may_repeat(stage),
                allowance: self.allowance.clone(),
                lasts: stage == 0 && self.plan.late.is_some(),
                is_killed: Arc::default(),
                reports: self.reports.clone(),
                rng: fastrand::Rng::with_seed(checkpoint.id),
                plan,
            };
            self.opened.push((worker, opened));
        }
    }

    /// Runs what was opened, once the subscribers have joined. A shared partition would not wait for them.
    pub fn release(&mut self) {
        let gates = self.opened.iter().map(|(_, stage)| stage.input().handle());
        let is_shared = |name: &str| {
            let mut edges = self.plan.edges.iter().enumerate();
            edges.any(|(index, edge)| edge.is_shared && name.starts_with(&format!("edge-{index}-")))
        };
        for gate in gates.chain(self.running.values().map(|worker| worker.gate.clone())) {
            while gate.metrics().channels.iter().any(|it| is_shared(&it.partition) && it.transport.is_none())
            {
                thread::sleep(Duration::from_micros(200));
            }
        }
        self.finishes.extend(self.ending.drain(..).map(|(stage, output)| (stage, output.finish())));
        for (worker, stage) in self.opened.drain(..) {
            let (id, is_killed, gate) = (worker.id, worker.is_killed.clone(), stage.input().handle());
            self.running
                .insert(id, Running { thread: thread::spawn(move || worker.run(stage)), is_killed, gate });
        }
    }

    /// Whether a restart may have brought records to `stage` twice.
    pub fn may_repeat(&self, stage: usize) -> bool {
        let repeats = |from: usize| self.plan.stages[from].mode == CheckpointMode::AtLeastOnce;
        let mut readers = (0..=stage).filter(|&from| self.plan.stages[from].source.is_none());
        self.has_restarted && readers.any(|from| repeats(from) && self.plan.paths(from, stage) > 0)
    }

    /// Starts `source`, and adds its channels to the running inputs.
    pub fn add(&mut self, source: usize) {
        self.start(source, &Checkpoint::default(), None, None);
        for edge in Vec::from_iter(self.plan.outputs(source)) {
            let address = self.edge_node(edge).1;
            for id in self.workers(self.plan.edges[edge].to) {
                for (name, subpartition) in self.channels(edge, id) {
                    self.running[&id].gate.add_channel(&address, name, subpartition).unwrap();
                }
            }
        }
        self.release();
    }

    pub fn kill(&mut self, stages: &BTreeSet<usize>) {
        let killed = Vec::from_iter(self.running.extract_if(.., |(stage, _), _| stages.contains(stage)));
        killed.iter().for_each(|(_, worker)| worker.is_killed.store(true, SeqCst));
        killed.iter().for_each(|(_, worker)| worker.thread.thread().unpark());
        killed.into_iter().for_each(|(_, worker)| worker.thread.join().unwrap());
        self.barriers.retain(|stage, _| !stages.contains(stage));
        self.finishes.retain(|(stage, _)| !stages.contains(stage));
        for &stage in stages {
            self.stored(stage).iter().for_each(|stored| stored.close().unwrap());
            self.plan
                .outputs(stage)
                .for_each(|edge| self.edge_nodes.remove(&edge).iter().for_each(Node::shutdown));
        }
        let hosts_survivor =
            |edge: &Edge| edge.transport == Transport::Thread && !stages.contains(&edge.from);
        for &stage in stages
            .iter()
            .filter(|&&stage| !self.plan.inputs(stage).any(|edge| hosts_survivor(&self.plan.edges[edge])))
        {
            self.gate_nodes.remove(&stage).iter().for_each(Node::shutdown);
        }
    }

    /// The stored outputs of a stage's workers.
    pub fn stored(&self, stage: usize) -> Vec<tidegate::StoredPartition> {
        self.workers(stage).flat_map(|id| self.stored_by(id)).collect()
    }

    pub fn stored_by(&self, (stage, worker): WorkerId) -> Vec<tidegate::StoredPartition> {
        let node = |edge| self.edge_nodes.get(&edge).or(self.gate_nodes.get(&self.plan.edges[edge].to));
        self.plan.partitions(stage).filter_map(|edge| node(edge)?.stored(&self.name(edge, worker))).collect()
    }

    /// Sends `event` to every source. One that has finished early no longer listens.
    pub fn emit(&mut self, event: &Event) {
        self.barriers.values_mut().for_each(|barriers| _ = barriers.emit(event));
    }

    pub fn finish_sources(&mut self) {
        let barriers = std::mem::take(&mut self.barriers);
        self.finishes.extend(barriers.into_iter().map(|(stage, barriers)| (stage, barriers.finish())));
    }

    /// Which checkpoints wait for which channels.
    pub fn waits(&self) -> String {
        let describe = |worker: &Running| {
            let gate = worker.gate.metrics();
            let open = gate.channels.iter().filter(|channel| !channel.ended).map(|channel| {
                let mark = if channel.checkpoint_wait.is_zero() { "" } else { " AWAITED" };
                format!(
                    "{}[{}] read {} queued {}{mark}",
                    channel.partition, channel.subpartition, channel.records, channel.queued_bytes
                )
            });
            format!("{} at {:?}: {:?}\n", gate.name, gate.pending_checkpoint, Vec::from_iter(open))
        };
        self.running.values().map(describe).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill(&(0..self.plan.stages.len()).collect());
    }
}
