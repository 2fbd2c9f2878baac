//! Tidegate beside Arrow Flight.
//!
//! Each transport has a cluster of its own. They take turns at every step, so that a slow period
//! of the machine affects all alike. Every answer is checked, and each placement of the CPUs gets
//! its own tables.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tidegate_placement::{Placement, Turns};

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
    /// How much longer a suite may take, to get its rounds in both placements.
    pub patience: Duration,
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
        let shuffles = [Shuffle::Relay, Shuffle::Hash];
        let measured = self.take_turns(shuffles.len(), async |step, turn| {
            let cluster = &clusters[turn];
            let (totals, usage) = Usage::of(cluster, shuffles[step].run(cluster)).await?;
            ensure!(totals == expected, "{totals:?} arrived, not {expected:?}");
            Ok(usage)
        });
        for (placement, steps) in measured.await? {
            for (shuffle, runs) in shuffles.iter().zip(&steps) {
                self.print_summary(&format!("{shuffle:?} shuffle"), placement, runs);
            }
        }
        Ok(())
    }

    async fn queries(&self, clusters: &[Cluster]) -> Result<()> {
        let scale = self.data.scale();
        let single_process = self.data.single_process().await?;
        let (mut contexts, mut expected) = (Vec::new(), Vec::new());
        for cluster in clusters {
            contexts.push(cluster.context(self.data).await?);
        }
        for &number in self.queries {
            expected.push(queries::run(&single_process, number, scale).await?);
        }
        let measured = self.take_turns(self.queries.len(), async |step, turn| {
            let number = self.queries[step];
            let query = queries::run(&contexts[turn], number, scale);
            let (answer, usage) = Usage::of(&clusters[turn], query).await?;
            queries::compare(&answer, &expected[step]).with_context(|| format!("query {number}"))?;
            Ok(usage)
        });
        measured.await?.iter().for_each(|(placement, steps)| self.print_queries(*placement, steps));
        Ok(())
    }

    /// Calls `run` with each step's and each transport's index, round after round. Returns the runs
    /// of every step, for each placement.
    async fn take_turns(
        &self,
        steps: usize,
        run: impl AsyncFn(usize, usize) -> Result<Usage>,
    ) -> Result<Vec<(Placement, Vec<Runs>)>> {
        let count = self.transports.len();
        let run = async |side: usize| {
            let usage = run(side / count, side % count).await;
            usage.with_context(|| format!("over {}", self.transports[side % count]))
        };
        for side in 0..steps * count {
            run(side).await?;
        }
        let mut turns = Turns::new(steps * count, self.rounds, self.patience).in_groups_of(count);
        while let Some(side) = turns.begin() {
            turns.end(run(side).await?);
        }
        let by_step =
            |(placement, sides): (_, Runs)| (placement, sides.chunks(count).map(Vec::from).collect());
        Ok(turns.results().into_iter().map(by_step).collect())
    }

    fn print_queries(&self, placement: Placement, steps: &[Runs]) {
        let names: Vec<_> = self.transports.iter().map(Transport::to_string).collect();
        println!("| Query, ms ({placement}) | {} |", names.join(" | "));
        println!("| --- |{}", " ---: |".repeat(names.len()));
        let mut totals: Runs = vec![vec![Usage::default(); steps[0][0].len()]; names.len()];
        for (number, runs) in self.queries.iter().zip(steps) {
            let times = runs.iter().map(|runs| Usage::median(runs).time.as_millis());
            let times: Vec<_> = times.map(|time| time.to_string()).collect();
            println!("| {number} | {} |", times.join(" | "));
            for (total, run) in totals.iter_mut().flatten().zip(runs.iter().flatten()) {
                *total = total.then(*run);
            }
        }
        println!();
        self.print_summary(&format!("{} queries", self.queries.len()), placement, &totals);
    }

    fn print_summary(&self, title: &str, placement: Placement, runs: &Runs) {
        let rows = || self.transports.iter().zip(runs);
        let best_flight = rows()
            .filter(|(transport, _)| matches!(transport, Transport::Flight | Transport::FlightLz4))
            .map(|(_, runs)| Usage::median(runs).time)
            .min();
        let title = format!("{title} ({placement}, {} rounds)", runs[0].len());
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
