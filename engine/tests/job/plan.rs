//! Draws a job from a seed: its graph, the features of each stage and edge, and what happens to it.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use tidegate::{CheckpointMode, Transport};

/// Of every partition. A worker reads several.
pub const SUBPARTITIONS: usize = 3;
/// What a source may write for each step of the script.
pub const RECORDS_PER_STEP: usize = 120;
pub const STEPS: usize = 7;
pub const RECORDS_PER_SOURCE: usize = RECORDS_PER_STEP * (STEPS + 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    ExactlyOnce,
    AtLeastOnce,
    Unaligned,
    Timeout,
    Thread,
    Shm,
    Tcp,
    Tls,
    Compression,
    Stored,
    Shared,
    /// Another stage reads the same stored or shared partition.
    OtherReader,
    Pause,
    Savepoint,
    Added,
    Kill,
    PartialRestart,
    Rescale,
    EarlyEnd,
    Diamond,
}

pub type Pairs = BTreeSet<(Feature, Feature)>;

impl Feature {
    /// Every two features that one stage can have.
    pub fn all_pairs() -> Pairs {
        use Feature::*;
        #[rustfmt::skip]
        let all = [
            ExactlyOnce, AtLeastOnce, Unaligned, Timeout, Thread, Shm, Tcp, Tls, Compression, Stored, Shared,
            OtherReader, Pause, Savepoint, Added, Kill, PartialRestart, Rescale, EarlyEnd, Diamond,
        ];
        pairs_of(&all.into()).filter(|&(_, second)| second > Unaligned).collect()
    }
}

pub fn pairs_of(features: &BTreeSet<Feature>) -> impl Iterator<Item = (Feature, Feature)> {
    features.iter().flat_map(|&first| features.range(first..).skip(1).map(move |&second| (first, second)))
}

/// What a source does after its last record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Idle,
    EndOfData,
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Never,
    /// One channel at a time, for a moment.
    Briefly,
    /// The `probe` edge, until the data of the `build` edge has ended, or until that has finished.
    Join {
        build: usize,
        probe: usize,
        until_finished: bool,
    },
}

#[derive(Clone, Debug)]
pub struct StagePlan {
    /// For a source: its number of records, and its ending.
    pub source: Option<(usize, Ending)>,
    pub workers: usize,
    pub mode: CheckpointMode,
    pub aligned_first: Duration,
    pub timeout: Option<Duration>,
    pub pause: Pause,
    pub is_slow: bool,
    /// Its node has a secret, and so have those of its producers.
    pub has_secret: bool,
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub transport: Transport,
    pub is_compressed: bool,
    pub is_stored: bool,
    pub is_shared: bool,
    /// The earlier edge whose partitions it reads too, if it has none of its own.
    pub joins: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Checkpoint,
    /// Two checkpoints, of which only the second is waited for.
    Overlap,
    Savepoint,
    /// Kills this stage in the middle of a checkpoint. Those that cannot run on restart with it.
    Kill(usize),
    KillAll,
    Rescale {
        stage: usize,
        workers: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// Sources first, and each stage after those that it reads. The last is the sink.
    pub stages: Vec<StagePlan>,
    /// Those of the late source come last.
    pub edges: Vec<Edge>,
    /// A source whose channels are added to running inputs, and the step at which they are.
    pub late: Option<(usize, usize)>,
    pub script: Vec<Action>,
}

impl Plan {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let sources = rng.usize(2..=3);
        let count = sources + rng.usize(2..=4);
        let stages = Vec::from_iter((0..count).map(|index| draw_stage(rng, index, sources)));
        let mut plan = Self { stages, edges: Vec::new(), late: None, script: Vec::new() };
        for to in sources..count {
            let mut from = BTreeSet::from_iter((0..rng.usize(1..=3)).map(|_| rng.usize(..to)));
            from.extend((0..to).filter(|&stage| to == count - 1 && plan.outputs(stage).next().is_none()));
            plan.edges.extend(from.into_iter().map(|from| draw_edge(rng, from, to)));
        }
        // An input's data must not end before a channel is added, and that of source 0 lasts.
        let late = sources - 1;
        if rng.bool() && plan.outputs(late).all(|edge| plan.paths(0, plan.edges[edge].to) > 0) {
            plan.late = Some((late, rng.usize(..STEPS)));
            plan.edges.sort_by_key(|edge| edge.from == late);
        }
        plan.draw_other_readers(rng);
        plan.draw_join(rng);
        plan.script = (0..STEPS).map(|_| draw_action(rng, sources..count)).collect();
        plan
    }

    /// Lets edges read the partitions of earlier ones, where those can have several readers on several nodes.
    fn draw_other_readers(&mut self, rng: &mut Rng) {
        for index in 0..self.edges.len() {
            let Edge { from, to, .. } = self.edges[index];
            let suits = |edge: &Edge| {
                let is_reachable = edge.transport != Transport::Thread
                    && self.stages[edge.to].has_secret == self.stages[to].has_secret;
                edge.from == from && (edge.is_stored || edge.is_shared) && is_reachable
            };
            if let Some(first) = self.edges[..index].iter().position(suits).filter(|_| rng.u8(..4) > 0) {
                self.edges[index] = Edge { to, joins: Some(first), ..self.edges[first] };
            }
        }
    }

    /// The edge whose partitions `edge` reads.
    pub fn owner(&self, edge: usize) -> usize {
        self.edges[edge].joins.unwrap_or(edge)
    }

    /// The outputs of a stage that have partitions of their own.
    pub fn partitions(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.outputs(stage).filter(|&edge| self.owner(edge) == edge)
    }

    /// A join must not stall its own build side, which would stop the job without any checkpoint too.
    fn draw_join(&mut self, rng: &mut Rng) {
        let (build, probe) = (rng.usize(..self.edges.len()), rng.usize(..self.edges.len()));
        let candidates = self.inputs(self.edges[probe].to).filter(|&edge| edge != probe);
        let Some(build) = candidates.cycle().nth(build) else { return };
        let Edge { from, to, is_stored, .. } = self.edges[probe];
        let builders = Vec::from_iter((0..to).filter(|&stage| self.paths(stage, self.edges[build].from) > 0));
        let endings = Vec::from_iter(builders.iter().filter_map(|&stage| Some(self.stages[stage].source?.1)));
        let is_late = |edge: usize| self.late.is_some_and(|(late, _)| late == self.edges[edge].from);
        let is_apart = is_stored || builders.iter().all(|&stage| self.paths(stage, from) == 0);
        // Source 0 must not end before a late source is added, so no join may wait for that.
        let may_end = self.late.is_none() || !builders.contains(&0);
        if is_apart && may_end && !endings.contains(&Ending::Idle) && !is_late(build) && !is_late(probe) {
            let until_finished = endings.iter().all(|&ending| ending == Ending::Finish);
            self.stages[to].pause = Pause::Join { build, probe, until_finished };
        }
    }

    pub fn inputs(&self, stage: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.edges.len()).filter(move |&edge| self.edges[edge].to == stage)
    }

    pub fn outputs(&self, stage: usize) -> impl Iterator<Item = usize> {
        (0..self.edges.len()).filter(move |&edge| self.edges[edge].from == stage)
    }

    /// How often each record of `from` comes to `to`.
    pub fn paths(&self, from: usize, to: usize) -> u32 {
        if from == to { 1 } else { self.inputs(to).map(|edge| self.paths(from, self.edges[edge].from)).sum() }
    }

    /// `stages`, those after them, and those before them that do not store their output.
    pub fn restarted_with(&self, mut stages: BTreeSet<usize>) -> BTreeSet<usize> {
        for Edge { from, to, is_stored, .. } in self.edges.iter().cycle().take(self.edges.len().pow(2)) {
            if stages.contains(from) || (stages.contains(to) && !is_stored) {
                stages.extend([from, to]);
            }
        }
        stages
    }

    /// What a stage and its inputs have, whatever happens to the job.
    pub fn features(&self, stage: usize) -> BTreeSet<Feature> {
        let StagePlan { mode, timeout, pause, has_secret, .. } = self.stages[stage];
        let any = |test: &dyn Fn(&Edge) -> bool| self.inputs(stage).any(|edge| test(&self.edges[edge]));
        let ends_early =
            |from: usize| self.stages[from].source.is_some_and(|(count, _)| count < RECORDS_PER_SOURCE);
        let has_other_reader = |edge| self.edges.iter().any(|other| other.joins == Some(self.owner(edge)));
        let features = [
            (Feature::ExactlyOnce, mode == CheckpointMode::ExactlyOnce),
            (Feature::AtLeastOnce, mode == CheckpointMode::AtLeastOnce),
            (Feature::Unaligned, mode == CheckpointMode::Unaligned),
            (Feature::Timeout, timeout.is_some()),
            (Feature::Thread, any(&|edge| edge.transport == Transport::Thread)),
            (Feature::Shm, any(&|edge| edge.transport == Transport::Shm)),
            (Feature::Tcp, any(&|edge| edge.transport == Transport::Tcp)),
            (Feature::Tls, has_secret && any(&|edge| edge.transport == Transport::Tcp)),
            (
                Feature::Compression,
                any(&|edge| edge.is_compressed && (edge.is_stored || edge.transport == Transport::Tcp)),
            ),
            (Feature::Stored, any(&|edge| edge.is_stored)),
            (Feature::Shared, any(&|edge| edge.is_shared)),
            (Feature::OtherReader, self.inputs(stage).any(has_other_reader)),
            (Feature::Pause, pause != Pause::Never),
            (Feature::Added, any(&|edge| self.late.is_some_and(|(late, _)| late == edge.from))),
            (Feature::EarlyEnd, any(&|edge| ends_early(edge.from))),
            (Feature::Diamond, (0..stage).any(|from| self.paths(from, stage) > 1)),
        ];
        features.into_iter().filter_map(|(feature, has)| has.then_some(feature)).collect()
    }

    /// What a restart of `restarted` is to one of them.
    pub fn restart_features(
        &self,
        stage: usize,
        restarted: &BTreeSet<usize>,
    ) -> impl Iterator<Item = Feature> + use<> {
        let is_partial = self.inputs(stage).any(|edge| !restarted.contains(&self.edges[edge].from));
        [Feature::Kill].into_iter().chain(is_partial.then_some(Feature::PartialRestart))
    }

    /// The pairs that the job reaches if no step has to be left out.
    pub fn promised_pairs(&self) -> Pairs {
        let mut features = Vec::from_iter((0..self.stages.len()).map(|stage| self.features(stage)));
        for &action in &self.script {
            let victims = match action {
                Action::Checkpoint | Action::Overlap => continue,
                Action::Savepoint => {
                    features.iter_mut().for_each(|features| features.extend([Feature::Savepoint]));
                    continue;
                }
                Action::Kill(stage) => [stage].into(),
                Action::KillAll => (0..self.stages.len()).collect(),
                Action::Rescale { stage, .. } => {
                    features[stage].insert(Feature::Rescale);
                    [stage].into()
                }
            };
            let restarted = self.restarted_with(victims);
            restarted
                .iter()
                .for_each(|&stage| features[stage].extend(self.restart_features(stage, &restarted)));
        }
        self.pairs(&features)
    }

    /// The pairs of the `features` of each stage that is no source.
    pub fn pairs(&self, features: &[BTreeSet<Feature>]) -> Pairs {
        let readers = features.iter().zip(&self.stages).filter(|(_, stage)| stage.source.is_none());
        readers.flat_map(|(features, _)| pairs_of(features)).collect()
    }
}

fn draw_stage(rng: &mut Rng, index: usize, sources: usize) -> StagePlan {
    let records = if index == 0 || rng.bool() { RECORDS_PER_SOURCE } else { rng.usize(..RECORDS_PER_SOURCE) };
    let ending = [Ending::Idle, Ending::EndOfData, Ending::Finish][rng.usize(..3)];
    let is_source = index < sources;
    let mode = match rng.u8(..5) {
        0 => CheckpointMode::AtLeastOnce,
        1 | 2 => CheckpointMode::ExactlyOnce,
        _ => CheckpointMode::Unaligned,
    };
    let aligns_first = mode == CheckpointMode::Unaligned && rng.u8(..4) == 0;
    StagePlan {
        source: is_source.then_some((records, ending)),
        workers: if is_source { 1 } else { rng.usize(1..=2) },
        mode,
        aligned_first: Duration::from_micros(if aligns_first { rng.u64(..2000) } else { 0 }),
        timeout: (!is_source && rng.u8(..8) == 0).then(|| Duration::from_micros(rng.u64(..20_000))),
        pause: if !is_source && rng.u8(..5) == 0 { Pause::Briefly } else { Pause::Never },
        is_slow: rng.u8(..3) == 0,
        has_secret: cfg!(feature = "tls") && rng.u8(..3) == 0,
    }
}

fn draw_edge(rng: &mut Rng, from: usize, to: usize) -> Edge {
    let transport = [Transport::Thread, Transport::Shm, Transport::Tcp][rng.usize(..3)];
    let is_stored = rng.bool();
    Edge {
        from,
        to,
        transport,
        is_compressed: rng.u8(..3) == 0,
        is_stored,
        is_shared: !is_stored && rng.bool(),
        joins: None,
    }
}

fn draw_action(rng: &mut Rng, readers: std::ops::Range<usize>) -> Action {
    match rng.u8(..12) {
        0 => Action::Overlap,
        1 | 2 => Action::Savepoint,
        3 | 4 => Action::Kill(rng.usize(..readers.end)),
        5 => Action::KillAll,
        6 | 7 => Action::Rescale { stage: rng.usize(readers), workers: rng.usize(1..=SUBPARTITIONS) },
        _ => Action::Checkpoint,
    }
}
