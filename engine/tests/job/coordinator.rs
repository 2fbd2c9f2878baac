//! Plays a plan's script, and checks the outcomes and the results.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use tidegate::{AbortReason, Barrier, Event, InputState, Place};

use super::cluster::{Checkpoint, Cluster, Saved, subpartitions_of};
use super::plan::{
    Action, Ending, Feature, Pairs, Pause, Plan, RECORDS_PER_SOURCE, RECORDS_PER_STEP, SUBPARTITIONS,
};
use super::worker::{Counts, Report, WorkerId};

/// A job that reports nothing for this long has stopped.
const SILENCE: Duration = Duration::from_secs(30);

pub struct Coordinator {
    cluster: Cluster,
    reports: Receiver<(WorkerId, Report)>,
    /// The newest checkpoint that every worker has completed.
    latest: Checkpoint,
    last_id: u64,
    /// The late source, until it is added.
    absent: Option<usize>,
    outcomes: BTreeMap<(u64, WorkerId), Result<Saved, AbortReason>>,
    drained: BTreeSet<usize>,
    ended: BTreeMap<WorkerId, Counts>,
    /// For each stage.
    features: Vec<BTreeSet<Feature>>,
    rng: fastrand::Rng,
}

impl Coordinator {
    /// Runs the job to its end, and returns the pairs of features that it has reached.
    pub fn run(plan: Plan, seed: u64) -> Pairs {
        let (sender, reports) = mpsc::channel();
        let (latest, last_id, outcomes, drained, ended) = Default::default();
        let features = (0..plan.stages.len()).map(|stage| plan.features(stage)).collect();
        let (absent, rng) = (plan.late.map(|(source, _)| source), fastrand::Rng::with_seed(seed));
        let cluster = Cluster::new(plan.clone(), sender);
        let mut this =
            Self { cluster, reports, latest, last_id, absent, outcomes, drained, ended, features, rng };
        this.start(&this.all_stages());
        for (step, &action) in plan.script.iter().enumerate() {
            if plan.late.is_some_and(|(_, at)| at == step) {
                this.cluster.add(this.absent.take().expect("it is added once"));
            }
            this.cluster.allowance.fetch_add(RECORDS_PER_STEP, SeqCst);
            this.let_run();
            this.act(action);
        }
        this.finish();
        plan.pairs(&this.features)
    }

    fn all_stages(&self) -> BTreeSet<usize> {
        (0..self.cluster.plan.stages.len()).collect()
    }

    fn workers(&self) -> Vec<WorkerId> {
        let present = self.all_stages().into_iter().filter(|&stage| Some(stage) != self.absent);
        present.flat_map(|stage| self.cluster.workers(stage)).collect()
    }

    /// So that what comes next meets the records at another point of their way each time.
    fn let_run(&mut self) {
        std::thread::sleep(Duration::from_micros(self.rng.u64(..3000)));
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Checkpoint => _ = self.checkpoint(false),
            Action::Savepoint => _ = self.checkpoint(true),
            Action::Overlap => {
                let is_savepoint = self.rng.bool();
                self.begin(is_savepoint);
                self.checkpoint(false);
            }
            Action::Kill(stage) => self.restart([stage].into(), |_| {}),
            Action::KillAll => self.restart(self.all_stages(), |_| {}),
            Action::Rescale { stage, workers } => {
                // New workers start new logs, so their consumers must have read the old ones.
                let needs_savepoint = !self.cluster.stored(stage).is_empty();
                let plan = self.cluster.plan.clone();
                let affected = Vec::from_iter(
                    [stage].into_iter().chain(plan.outputs(stage).map(|edge| plan.edges[edge].to)),
                );
                let has_states = |this: &Self| {
                    this.latest
                        .workers
                        .iter()
                        .all(|((stage, _), saved)| saved.state.is_some() || !affected.contains(stage))
                };
                if self.checkpoint(needs_savepoint) && has_states(self) {
                    self.features[stage].insert(Feature::Rescale);
                    self.restart([stage].into(), |this| this.rescale(stage, workers, &affected[1..]));
                }
            }
        }
    }

    fn begin(&mut self, is_savepoint: bool) {
        self.last_id += 1;
        let barrier = Barrier::new(self.last_id, 0);
        self.cluster.emit(&Event::Barrier(if is_savepoint { barrier.aligned() } else { barrier }));
        self.features
            .iter_mut()
            .for_each(|features| features.extend(is_savepoint.then_some(Feature::Savepoint)));
    }

    fn checkpoint(&mut self, is_savepoint: bool) -> bool {
        self.begin(is_savepoint);
        self.conclude(is_savepoint)
    }

    /// Waits for an outcome of the last checkpoint from every worker that has not ended. True if it is complete.
    fn conclude(&mut self, is_savepoint: bool) -> bool {
        let (id, workers) = (self.last_id, self.workers());
        self.wait_until(&format!("checkpoint {id}"), |this| {
            workers
                .iter()
                .all(|worker| this.outcomes.contains_key(&(id, *worker)) || this.ended.contains_key(worker))
        });
        let outcome = |worker| {
            let ended = || Ok(Saved { counts: self.ended[&worker].clone(), state: None });
            self.outcomes.get(&(id, worker)).cloned().unwrap_or_else(ended).map(|saved| (worker, saved))
        };
        self.check_aborts(is_savepoint);
        let Ok(workers) = workers.into_iter().map(outcome).collect() else { return false };
        self.latest = Checkpoint { id, workers };
        for (&worker, Saved { state, .. }) in &self.latest.workers {
            let Some(state) = state else { continue };
            assert!(!is_savepoint || state.records() == 0, "{worker:?} has records in savepoint {id}");
            self.cluster
                .stored_by(worker)
                .iter()
                .for_each(|stored| stored.free_before_checkpoint(id).unwrap());
        }
        true
    }

    /// Each abort of the last checkpoint must have its cause at that stage, or in an abort before it.
    fn check_aborts(&self, is_savepoint: bool) {
        let (id, plan) = (self.last_id, &self.cluster.plan);
        let outcomes = self.outcomes.range((id, (0, 0))..);
        let aborts =
            outcomes.filter_map(|((_, (stage, _)), outcome)| Some((*stage, outcome.as_ref().err()?)));
        for (stage, reason) in aborts.clone() {
            let has_cause = match reason {
                AbortReason::TimedOut => plan.stages[stage].timeout.is_some(),
                AbortReason::ChannelPaused { .. } => is_savepoint && plan.stages[stage].pause != Pause::Never,
                // A source finishes early by cancelling the channel of its barriers.
                AbortReason::ChannelCancelled { .. } => {
                    matches!(plan.stages[stage].source, Some((_, Ending::Finish)))
                }
                AbortReason::Cancelled => {
                    aborts.clone().any(|(from, _)| from < stage && plan.paths(from, stage) > 0)
                }
                _ => false,
            };
            assert!(has_cause, "checkpoint {id} was aborted at stage {stage}: {reason}");
        }
    }

    fn wait_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            let silence = |_| panic!("the job has stopped before {what}:\n{}", self.cluster.waits());
            let (worker, report) = self.reports.recv_timeout(SILENCE).unwrap_or_else(silence);
            self.note(worker, report);
        }
    }

    fn note(&mut self, worker: WorkerId, report: Report) {
        let (id, outcome) = match report {
            Report::Completed(counts, state) => {
                (state.checkpoint_id(), Ok(Saved { counts, state: Some(state) }))
            }
            Report::Aborted(id, reason) => {
                self.feed_joins_after(worker.0, reason);
                (id, Err(reason))
            }
            Report::Drained => {
                self.drained.insert(worker.0);
                return;
            }
            Report::Ended(counts) => {
                self.ended.insert(worker, counts);
                return;
            }
            Report::Failed(error) => panic!("{worker:?} failed after checkpoint {}: {error}", self.latest.id),
        };
        assert!(self.outcomes.insert((id, worker), outcome).is_none(), "{worker:?} has two outcomes of {id}");
    }

    /// A join that gets a cancel marker no longer reads its probe side up to the barrier. Aligning stages before it
    /// then wait for its build side to end, so the script must not go on rationing the sources.
    fn feed_joins_after(&self, stage: usize, reason: AbortReason) {
        let plan = &self.cluster.plan;
        let is_join = |to: usize| matches!(plan.stages[to].pause, Pause::Join { .. });
        let is_first = !matches!(reason, AbortReason::Cancelled | AbortReason::Subsumed { .. });
        if is_first && (stage + 1..plan.stages.len()).any(|to| is_join(to) && plan.paths(stage, to) > 0) {
            self.cluster.allowance.fetch_max(RECORDS_PER_SOURCE, SeqCst);
        }
    }

    /// Kills `victims` in the middle of a checkpoint, and starts them from the latest one after `change`.
    fn restart(&mut self, mut victims: BTreeSet<usize>, change: impl FnOnce(&mut Self)) {
        // A late source that the checkpoint lacks is added once more.
        let late = self.cluster.plan.late.map(|(source, _)| source);
        let unsaved =
            late.filter(|&late| self.absent.is_none() && !self.latest.workers.contains_key(&(late, 0)));
        victims.extend(unsaved);
        let restarted = self.cluster.plan.restarted_with(victims);
        self.begin(false);
        self.let_run();
        self.cluster.kill(&restarted);
        Vec::from_iter(self.reports.try_iter())
            .into_iter()
            .for_each(|(worker, report)| self.note(worker, report));
        self.drained.retain(|stage| !restarted.contains(stage));
        self.ended.retain(|(stage, _), _| !restarted.contains(stage));
        for &stage in &restarted {
            self.features[stage].extend(self.cluster.plan.restart_features(stage, &restarted));
        }
        change(self);
        (self.cluster.has_restarted, self.absent) = (true, self.absent.or(unsaved));
        self.start(&restarted);
        unsaved.into_iter().for_each(|source| self.cluster.add(source));
        self.absent.take_if(|_| unsaved.is_some());
    }

    fn start(&mut self, stages: &BTreeSet<usize>) {
        for &stage in stages.iter().filter(|&&stage| Some(stage) != self.absent) {
            let is_partial =
                self.cluster.plan.restart_features(stage, stages).any(|it| it == Feature::PartialRestart);
            self.cluster.start(stage, &self.latest, self.absent, is_partial.then_some(self.last_id + 1));
        }
        self.cluster.release();
        let ended = self
            .latest
            .workers
            .iter()
            .filter(|((stage, _), saved)| stages.contains(stage) && saved.state.is_none());
        self.ended.extend(ended.map(|(&worker, saved)| (worker, saved.counts.clone())));
    }

    /// Takes a stage's part out of the latest checkpoint.
    fn take_saved(&mut self, stage: usize) -> (Vec<Counts>, Vec<InputState>) {
        let saved = self.latest.workers.extract_if(.., |(own, _), _| *own == stage);
        saved.map(|(_, saved)| (saved.counts, saved.state.expect("it has not ended"))).unzip()
    }

    fn put_saved(&mut self, stage: usize, counts: Vec<Counts>, states: Vec<InputState>) {
        let states = states.iter().map(|state| InputState::from_bytes(&state.to_bytes()).ok());
        let saved = counts.into_iter().zip(states).map(|(counts, state)| Saved { counts, state });
        self.latest.workers.extend(saved.enumerate().map(|(index, saved)| ((stage, index), saved)));
    }

    fn rescale(&mut self, stage: usize, workers: usize, consumers: &[usize]) {
        let (counts, states) = self.take_saved(stage);
        let share = |worker| {
            let is_own = |number| subpartitions_of(worker, workers).contains(&(number % SUBPARTITIONS));
            Vec::from_iter(
                (0..).zip(sum(&counts)).map(|(number, count)| if is_own(number) { count } else { 0 }),
            )
        };
        self.put_saved(
            stage,
            (0..workers).map(share).collect(),
            InputState::rescale(&states, workers).unwrap(),
        );
        self.cluster.plan.stages[stage].workers = workers;
        self.cluster.generations[stage] += 1;
        for &consumer in consumers {
            let (counts, states) = self.take_saved(consumer);
            let moved = InputState::redistribute(&states, states.len(), |record| match record.place {
                Place::Channel(channel) => {
                    let old = &states[record.state].channels()[channel];
                    [(record.state, Place::Channel(self.cluster.successor(old, (consumer, record.state))))]
                }
                output => [(record.state, output)],
            });
            self.put_saved(consumer, counts, moved.unwrap());
        }
    }

    fn finish(&mut self) {
        self.cluster.allowance.store(usize::MAX, SeqCst);
        let (plan, workers) = (self.cluster.plan.clone(), self.workers());
        let sources = Vec::from_iter(plan.stages.iter().map_while(|stage| Some(stage.source?.0)));
        self.wait_until("its last records", |this| {
            (0..sources.len())
                .all(|source| this.drained.contains(&source) || this.ended.contains_key(&(source, 0)))
        });
        self.cluster.emit(&Event::EndOfData);
        self.begin(false);
        self.cluster.finish_sources();
        let has_final_checkpoint = self.conclude(false);
        self.wait_until("its end", |this| workers.iter().all(|worker| this.ended.contains_key(worker)));

        for stage in self.all_stages() {
            let counts = sum(self.cluster.workers(stage).map(|worker| &self.ended[&worker]));
            for (number, &count) in counts.iter().enumerate() {
                let (source, offset) = (number / RECORDS_PER_SOURCE, number % RECORDS_PER_SOURCE);
                let is_written = sources.get(source).is_some_and(|&records| offset < records);
                let expected = if is_written { plan.paths(source, stage) } else { 0 };
                let may_repeat = expected > 0 && self.cluster.may_repeat(stage);
                assert!(
                    count == expected || (may_repeat && count > expected),
                    "stage {stage} has record {offset} of source {source} {count} times, and not {expected}"
                );
            }
        }
        for (worker, saved) in self.latest.workers.iter().filter(|_| has_final_checkpoint) {
            assert!(saved.counts == self.ended[worker], "the final checkpoint lacks records of {worker:?}");
        }
    }
}

fn sum<'a>(counts: impl IntoIterator<Item = &'a Counts>) -> Counts {
    let add = |sum: Counts, counts: Counts| sum.iter().zip(counts).map(|(sum, count)| sum + count).collect();
    counts.into_iter().cloned().reduce(add).expect("a stage has a worker")
}
