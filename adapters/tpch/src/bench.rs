//! Tidegate beside Arrow Flight.
//!
//! Each transport has a cluster of its own. They take turns at every step, starting with a
//! different one each round, so that a slow period of the machine affects all alike. Every
//! answer is checked.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::cluster::Cluster;
use crate::data::Data;
use crate::queries;
use crate::shuffle::{Shuffle, Totals};
use crate::transport::Transport;
use crate::usage::Usage;

/// What can be measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// Moving lineitem between the workers
    Shuffle,
    /// The 22 queries
    Queries,
}

/// The runs of one workload, for each transport.
type Runs = Vec<Vec<Usage>>;

/// A comparison.
pub struct Bench<'a> {
    /// The `tidegate-tpch` command.
    pub program: &'a Path,
    /// The tables.
    pub data: &'a Data,
    /// What to compare.
    pub transports: &'a [Transport],
    /// How often each step is measured, after one round to warm up. At least 1.
    pub rounds: usize,
    /// The numbers of the queries to run.
    pub queries: &'a [usize],
}

impl Bench<'_> {
    /// Measures `suite` and prints Markdown tables.
    pub async fn run(&self, suite: Suite) -> Result<()> {
        let resident = (suite == Suite::Shuffle).then_some(self.data);
        let start = |&transport| Cluster::start(self.program, transport, resident);
        let clusters: Vec<_> = self.transports.iter().map(start).collect::<Result<_>>()?;
        match suite {
            Suite::Shuffle => self.shuffles(&clusters).await,
            Suite::Queries => self.queries(&clusters).await,
        }
    }

    async fn shuffles(&self, clusters: &[Cluster]) -> Result<()> {
        let expected = Totals::expected(&self.data.single_process().await?).await?;
        for shuffle in [Shuffle::Relay, Shuffle::Hash] {
            let runs = self.take_turns(async |turn| {
                let cluster = &clusters[turn];
                let (totals, usage) = Usage::of(cluster, shuffle.run(cluster)).await?;
                ensure!(totals == expected, "{totals:?} arrived, not {expected:?}");
                Ok(usage)
            });
            self.print_summary(&format!("{shuffle:?} shuffle"), &runs.await?);
        }
        Ok(())
    }

    async fn queries(&self, clusters: &[Cluster]) -> Result<()> {
        let scale = self.data.scale();
        let single_process = self.data.single_process().await?;
        let mut contexts = Vec::new();
        for cluster in clusters {
            contexts.push(cluster.context(self.data).await?);
        }
        let names: Vec<_> = self.transports.iter().map(Transport::to_string).collect();
        println!("| Query, ms | {} |", names.join(" | "));
        println!("| --- |{}", " ---: |".repeat(names.len()));
        let mut totals: Runs = vec![vec![Usage::default(); self.rounds]; clusters.len()];
        for &number in self.queries {
            let expected = queries::run(&single_process, number, scale).await?;
            let runs = self.take_turns(async |turn| {
                let query = queries::run(&contexts[turn], number, scale);
                let (answer, usage) = Usage::of(&clusters[turn], query).await?;
                queries::compare(&answer, &expected).with_context(|| format!("query {number}"))?;
                Ok(usage)
            });
            let runs = runs.await?;
            let times = runs.iter().map(|runs| Usage::median(runs).time.as_millis());
            let times: Vec<_> = times.map(|time| time.to_string()).collect();
            println!("| {number} | {} |", times.join(" | "));
            for (total, run) in totals.iter_mut().flatten().zip(runs.iter().flatten()) {
                *total = total.then(*run);
            }
        }
        println!();
        self.print_summary(&format!("{} queries", self.queries.len()), &totals);
        Ok(())
    }

    /// Calls `step` with each transport's index, round after round.
    async fn take_turns(&self, step: impl AsyncFn(usize) -> Result<Usage>) -> Result<Runs> {
        let count = self.transports.len();
        let mut runs = vec![Vec::new(); count];
        for round in 0..=self.rounds {
            for turn in (0..count).map(|turn| (turn + round) % count) {
                let usage = step(turn).await;
                let usage = usage.with_context(|| format!("over {}", self.transports[turn]))?;
                if round > 0 {
                    runs[turn].push(usage);
                }
            }
        }
        Ok(runs)
    }

    fn print_summary(&self, title: &str, runs: &Runs) {
        let rows = || self.transports.iter().zip(runs);
        let best_flight = rows()
            .filter(|(transport, _)| matches!(transport, Transport::Flight | Transport::FlightLz4))
            .map(|(_, runs)| Usage::median(runs).time)
            .min();
        println!("| {title} | Time, s | Range, s | CPU, s | Peak memory, MiB | Speed-up |");
        println!("| --- | ---: | ---: | ---: | ---: | ---: |");
        for (transport, runs) in rows() {
            let median = Usage::median(runs);
            let times = || runs.iter().map(|run| run.time);
            let speed_up = best_flight.map(|flight| flight.div_duration_f64(median.time));
            println!(
                "| {transport} | {:.2} | {:.2}-{:.2} | {:.2} | {} | {} |",
                median.time.as_secs_f64(),
                times().min().unwrap_or_default().as_secs_f64(),
                times().max().unwrap_or_default().as_secs_f64(),
                median.cpu.as_secs_f64(),
                median.peak_bytes >> 20,
                speed_up.map_or_else(String::new, |ratio| format!("{ratio:.2}x")),
            );
        }
        println!();
    }
}
