//! Whole jobs with a random graph and a random mix of features, against a model of their results.
//!
//! A seed decides a job's [`plan`], but not its timing. By default only the seeds run that add a pair of
//! features. `TIDEGATE_SEEDS=0..2000` runs a whole range.
//!
//! A job has up to seven stages. A script takes checkpoints and savepoints, adds channels, and kills, restarts and
//! rescales stages. Workers are threads, and a kill drops a worker and shuts its node down. Each stage must get the
//! records of the graph's paths, and none behind the watermark. Each checkpoint must have one outcome at each worker,
//! nothing may abort without a cause, and the job may never stop. Every pair of features must meet at some stage.

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod coordinator;
mod plan;
mod worker;

use std::panic::{catch_unwind, resume_unwind};

use tidegate_testkit::{Deadline, HANG, chosen_seeds};

use coordinator::Coordinator;
use plan::{Feature, Plan};

/// So many seeds reach every pair.
const ENOUGH_SEEDS: u64 = 1000;

#[test]
fn every_job_gives_exact_results_and_one_outcome_for_each_checkpoint() {
    let (chosen, mut missing, mut jobs) = (chosen_seeds(), Feature::all_pairs(), 0);
    missing.retain(|pair| cfg!(feature = "tls") || (pair.0 != Feature::Tls && pair.1 != Feature::Tls));
    let (seeds, pairs) = (chosen.clone().unwrap_or(0..ENOUGH_SEEDS), missing.len());
    for seed in seeds.clone() {
        let plan = Plan::draw(seed);
        if chosen.is_none() && plan.promised_pairs().is_disjoint(&missing) {
            continue;
        }
        let _deadline = Deadline::new(format_args!("TIDEGATE_SEEDS={seed}"), HANG);
        let reached = catch_unwind(|| Coordinator::run(plan.clone(), seed)).unwrap_or_else(|panic| {
            println!("TIDEGATE_SEEDS={seed} failed:");
            plan.stages.iter().enumerate().for_each(|stage| println!("{stage:?}"));
            plan.edges.iter().enumerate().for_each(|edge| println!("{edge:?}"));
            println!("late: {:?}, script: {:?}", plan.late, plan.script);
            resume_unwind(panic)
        });
        missing.retain(|pair| !reached.contains(pair));
        jobs += 1;
        (jobs % 100 == 0).then(|| println!("{jobs} jobs are exact"));
    }
    println!("{jobs} jobs reached {} of {pairs} pairs of features", pairs - missing.len());
    assert!(missing.is_empty() || seeds.end - seeds.start < ENOUGH_SEEDS, "never reached: {missing:?}");
}
