//! The options of `perf`, and the cases that they ask for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use tidegate::Address;

use super::protocol::Tuning;
use crate::{Exit, units};

const SWEPT_SIZES: [usize; 6] = [8, 64, 256, 1024, 4096, 32 * 1024];
const SWEPT_CHANNELS: [usize; 4] = [1, 10, 100, 1000];
const MAX_PROCESSES: u64 = 256;

#[derive(clap::Args)]
pub struct PerfArgs {
    #[command(subcommand)]
    pub mode: Option<Mode>,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub tuning: Tuning,
}

#[derive(clap::Subcommand)]
pub enum Mode {
    /// Records a second, one way
    Throughput(Load),
    /// The time of a round trip
    Latency(Pace),
    /// Be the far end for tests that another host runs with --connect
    Serve {
        /// Where clients find this server
        #[arg(long, value_name = "ADDRESS")]
        listen: Address,
    },
    #[command(hide = true)]
    Worker,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Load {
    /// Producer processes, each with channels to every consumer [default: 1]
    #[arg(long, value_name = "P", value_parser = units::count_up_to(MAX_PROCESSES))]
    producers: Option<usize>,
    /// Consumer processes [default: 1]
    #[arg(long, value_name = "C", value_parser = units::count_up_to(MAX_PROCESSES))]
    consumers: Option<usize>,
    /// This many producer processes into one gate
    #[arg(long, value_name = "N", value_parser = units::count_up_to(MAX_PROCESSES), conflicts_with_all = ["producers", "consumers"])]
    peers: Option<usize>,
}

#[derive(Clone, Default, clap::Args)]
pub struct Pace {
    /// Send on a schedule, and time from the scheduled instant
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    rate: Option<f64>,
    /// Saturate another channel between the same two processes meanwhile
    #[arg(long)]
    beside_bulk: bool,
    /// Write each second's histogram in HdrHistogram's log format
    #[arg(long, value_name = "FILE")]
    pub hdr: Option<PathBuf>,
    /// Where the server connects back [default: a free port]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<Address>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Test options")]
pub struct Options {
    /// One, or a list with commas [default: shm; all if no test is named]
    #[arg(long, global = true, value_delimiter = ',')]
    transport: Vec<Transport>,
    /// The record size, or a list [default: 64]
    #[arg(long, global = true, value_name = "BYTES", value_delimiter = ',', value_parser = units::parse_size)]
    size: Vec<usize>,
    /// Channels from a producer to a consumer, or a list
    #[arg(long, global = true, value_name = "N", value_delimiter = ',', default_value = "1", value_parser = units::count_up_to(units::MAX_SUBPARTITIONS))]
    channels: Vec<usize>,
    /// Go through sizes from 8 B to 32 KiB, through 1 to 1000 channels, or both
    #[arg(long, global = true, value_name = "AXIS", value_delimiter = ',')]
    sweep: Vec<SweepAxis>,
    /// How long to measure [default: 3; 1 each for several cases]
    #[arg(long, global = true, value_name = "S", value_parser = units::parse_positive_duration)]
    seconds: Option<Duration>,
    /// How long to run before measuring
    #[arg(long, global = true, value_name = "S", default_value = "0.25", value_parser = units::parse_duration)]
    pub warmup: Duration,
    /// How a reader waits
    #[arg(long, global = true, default_value = "default")]
    pub wait: Wait,
    /// Pin each process, with all its threads, to a core
    #[arg(long, global = true)]
    pub pin: bool,
    /// Each partition's pool [default: the library's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = units::parse_size)]
    pub pool: Option<usize>,
    /// Compress on TCP, where it pays
    #[arg(long, global = true, value_name = "METHOD", default_value = "none")]
    pub compress: crate::node::CompressionChoice,
    /// Test against `tidegate perf serve` at this address
    #[arg(long, global = true, value_name = "ADDRESS")]
    pub connect: Option<Address>,
    /// Print a JSON object for each case
    #[arg(long, global = true)]
    pub json: bool,
    /// Write a self-contained page of charts
    #[arg(long, global = true, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    Thread,
    Shm,
    Tcp,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    Default,
    Spin,
}

#[derive(Clone, Copy, ValueEnum)]
enum SweepAxis {
    Size,
    Channels,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (1.0..=1e10).contains(rate));
    rate.ok_or("expected a number from 1 to 1e10")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    Throughput { producers: usize, consumers: usize },
    Latency { rate: Option<f64>, beside_bulk: bool },
}

/// One measurement.
#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    pub test: Test,
    /// `None` leaves it to the address given with `--connect`.
    pub transport: Option<Transport>,
    pub size_bytes: usize,
    /// The number of channels between each producer and each consumer.
    pub channels: usize,
}

impl Load {
    fn test(self) -> Test {
        Test::Throughput {
            producers: self.peers.or(self.producers).unwrap_or(1),
            consumers: self.consumers.unwrap_or(1),
        }
    }
}

impl Pace {
    fn test(&self) -> Test {
        Test::Latency { rate: self.rate, beside_bulk: self.beside_bulk }
    }
}

impl PerfArgs {
    pub fn pace(&self) -> Option<&Pace> {
        match &self.mode {
            Some(Mode::Latency(pace)) => Some(pace),
            _ => None,
        }
    }

    pub fn seconds(&self, cases: usize) -> Duration {
        let default = Duration::from_secs(if cases == 1 { 3 } else { 1 });
        self.options.seconds.unwrap_or(default)
    }

    pub fn cases(&self) -> Result<Vec<Case>> {
        let options = &self.options;
        let tests = match &self.mode {
            Some(Mode::Throughput(load)) => vec![(load.test(), options.shapes(&[64], true))],
            Some(Mode::Latency(pace)) => vec![(pace.test(), options.shapes(&[64], true))],
            _ => vec![
                (Load::default().test(), options.shapes(&[64, 32 * 1024], true)),
                (Pace::default().test(), options.shapes(&[64], false)),
            ],
        };
        let transports = match &options.transport[..] {
            [] if options.connect.is_some() => vec![None],
            [] if self.mode.is_some() => vec![Some(Transport::Shm)],
            [] => Transport::value_variants().iter().copied().map(Some).collect(),
            named => named.iter().copied().map(Some).collect(),
        };
        let mut cases = Vec::new();
        for (test, shapes) in tests {
            for &transport in &transports {
                for &(size_bytes, channels) in &shapes {
                    let case = Case { test, transport, size_bytes, channels };
                    case.check(options.connect.is_some())?;
                    if !cases.contains(&case) {
                        cases.push(case);
                    }
                }
            }
        }
        Ok(cases)
    }
}

impl Options {
    /// The pairs of record size and channel count to test. A sweep varies one and keeps the other fixed.
    fn shapes(&self, default_sizes: &[usize], sweeps: bool) -> Vec<(usize, usize)> {
        let grid = |sizes: &[usize], channels: &[usize]| -> Vec<_> {
            let row = |size| channels.iter().map(move |&channels| (size, channels));
            sizes.iter().copied().flat_map(row).collect()
        };
        let sizes = |default| {
            if self.size.is_empty() { default } else { &self.size[..] }
        };
        if self.sweep.is_empty() || !sweeps {
            return grid(sizes(default_sizes), &self.channels);
        }
        let along = |axis: &SweepAxis| match axis {
            SweepAxis::Size => grid(&SWEPT_SIZES, &self.channels),
            SweepAxis::Channels => grid(sizes(&default_sizes[..1]), &SWEPT_CHANNELS),
        };
        self.sweep.iter().flat_map(along).collect()
    }
}

impl Case {
    fn check(&self, connects: bool) -> Result<()> {
        let in_threads = self.transport == Some(Transport::Thread);
        ensure!(!(in_threads && connects), Exit::Usage("--transport thread cannot go with --connect"));
        match self.test {
            Test::Throughput { producers, consumers } => ensure!(
                producers * consumers == 1 || !(in_threads || connects),
                Exit::Usage("several producers or consumers need shm or tcp, without --connect")
            ),
            Test::Latency { rate, .. } => ensure!(
                rate.is_none() || self.size_bytes >= 8,
                Exit::Usage("--rate needs a --size of at least 8, to number the records")
            ),
        }
        Ok(())
    }
}
