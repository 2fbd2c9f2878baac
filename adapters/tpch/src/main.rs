//! The `tidegate-tpch` command.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use datafusion::arrow::util::pretty::print_batches;
use tidegate_tpch::bench::{Bench, Suite};
use tidegate_tpch::cluster::Cluster;
use tidegate_tpch::data::Data;
use tidegate_tpch::transport::Transport;
use tidegate_tpch::{queries, worker};

/// The allocator that DataFusion recommends, for every transport alike.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs SQL over TPC-H data on three DataFusion worker processes.
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the 22 queries, and compare their rows with those of one process
    Check {
        #[command(flatten)]
        tables: Tables,
        /// What carries the batches
        #[arg(long, value_delimiter = ',', default_value = "shm,tcp")]
        transport: Vec<Transport>,
    },
    /// Run one statement and print its rows
    Sql {
        #[command(flatten)]
        tables: Tables,
        /// What carries the batches
        #[arg(long, default_value = "shm")]
        transport: Transport,
        /// The statement
        statement: String,
    },
    /// Compare the transports' time, CPU and memory
    Bench {
        #[command(flatten)]
        tables: Tables,
        /// What to compare
        #[arg(long, value_delimiter = ',', default_value = "shm,tcp,flight,flight-lz4")]
        transport: Vec<Transport>,
        /// What to measure
        #[arg(long, value_delimiter = ',', default_value = "shuffle,queries")]
        suite: Vec<Suite>,
        /// How often to measure each step, after one round to warm up
        #[arg(long, default_value = "5")]
        rounds: NonZeroUsize,
        /// How much longer each suite may take, to get its rounds in both placements of the CPUs
        #[arg(long, value_name = "SECONDS", default_value_t = 0)]
        patience: u16,
        /// Only these queries
        #[arg(long, value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::new().range(1..=22))]
        query: Vec<usize>,
    },
    #[command(hide = true)]
    Worker {
        #[arg(long)]
        transport: Transport,
        resident: Vec<PathBuf>,
    },
}

#[derive(Args)]
struct Tables {
    /// The TPC-H scale factor
    #[arg(long, default_value_t = 0.1)]
    scale: f64,
    /// Where generated tables are kept for the next run [default: beside this program]
    #[arg(long, value_name = "DIRECTORY")]
    data: Option<PathBuf>,
}

impl Tables {
    fn open(&self, program: &Path) -> Result<Data> {
        let default = program.with_file_name("data");
        Data::open(self.data.as_ref().unwrap_or(&default), self.scale)
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Options::parse().command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tidegate-tpch: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<()> {
    let program = &std::env::current_exe()?;
    match command {
        Command::Check { tables, transport } => check(program, &tables.open(program)?, &transport).await,
        Command::Sql { tables, transport, statement } => {
            let data = tables.open(program)?;
            let cluster = Cluster::start(program, transport, None)?;
            let query = cluster.context(&data).await?.sql(&statement).await?;
            Ok(print_batches(&query.collect().await?)?)
        }
        Command::Bench { tables, transport, suite, rounds, patience, query } => {
            let queries = if query.is_empty() { queries::NUMBERS.collect() } else { query };
            let bench = Bench {
                program,
                data: &tables.open(program)?,
                transports: &transport,
                rounds: rounds.get(),
                patience: Duration::from_secs(patience.into()),
                queries: &queries,
            };
            for suite in suite {
                bench.run(suite).await?;
            }
            Ok(())
        }
        Command::Worker { transport, resident } => worker::serve(transport, &resident).await,
    }
}

async fn check(program: &Path, data: &Data, transports: &[Transport]) -> Result<()> {
    let single_process = data.single_process().await?;
    let mut expected = Vec::new();
    for number in queries::NUMBERS {
        expected.push(queries::run(&single_process, number, data.scale()).await?);
    }
    for &transport in transports {
        let cluster = Cluster::start(program, transport, None)?;
        let context = cluster.context(data).await?;
        for (number, expected) in queries::NUMBERS.zip(&expected) {
            let answer = queries::run(&context, number, data.scale()).await?;
            let rows = queries::compare(&answer, expected)
                .with_context(|| format!("query {number} over {transport}"))?;
            println!("{transport}: query {number} gives the same rows as one process ({rows})");
        }
    }
    Ok(())
}
