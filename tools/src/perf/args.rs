//! The options of `perf`, and the cases that they ask for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, ValueEnum};
use serde::Serialize;
use tidegate::Address;

use super::protocol::Tuning;
use crate::failure::usage;
use crate::units;

const SWEPT_SIZES: [usize; 6] = [8, 64, 256, 1024, 4096, 32 * 1024];
const SWEPT_CHANNELS: [usize; 4] = [1, 10, 100, 1000];
pub const DEFAULT_PORT: u16 = 7400;
const MIN_INTERVAL: Duration = Duration::from_millis(10);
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
        /// Where clients find this server [default: port 7400; beyond loopback only with a secret, certificates or --insecure]
        #[arg(long, value_name = "ADDRESS", value_parser = parse_server)]
        listen: Option<Address>,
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
    /// Send on a schedule, and time from the scheduled instant. Needs a size of 8 or more
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    rate: Option<f64>,
    /// Saturate another channel between the same two processes meanwhile, with records of 32 KiB
    #[arg(long)]
    beside_bulk: bool,
    /// Write each second's histogram in HdrHistogram's log format, in nanoseconds and with a tag for each case
    #[arg(long, value_name = "FILE")]
    pub hdr: Option<PathBuf>,
    /// Have the server connect back to this address [default: it uses the client's connection]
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
    /// Use shared partitions, so that every consumer subscribes to all records. The rate is their sum
    #[arg(long, global = true)]
    pub shared: bool,
    /// Compress on TCP, where it pays
    #[arg(long, global = true, value_name = "METHOD", default_value = "none")]
    pub compress: crate::node::CompressionChoice,
    /// Test against `tidegate perf serve` at this address [default port: 7400]
    #[arg(long, global = true, value_name = "ADDRESS", value_parser = parse_server)]
    pub connect: Option<Address>,
    /// With --connect: this host writes the records, and the server reads them
    #[arg(long, short = 'R', global = true)]
    pub reverse: bool,
    /// The time between two lines of progress, or 0 for none [default: 1s; with --json, only on a terminal]
    #[arg(long, global = true, value_name = "DURATION", value_parser = units::parse_duration)]
    interval: Option<Duration>,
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
    let rate = units::parse_number(text).filter(|rate| (1.0..=1e10).contains(rate));
    rate.ok_or("expected a number from 1 to 1e10, such as 100k")
}

/// An address whose port may be left out.
fn parse_server(text: &str) -> tidegate::Result<Address> {
    let with_port = |host: &str| format!("{host}:{DEFAULT_PORT}").parse();
    text.parse()
        .or_else(|error| with_port(text).or_else(|_| with_port(&format!("[{text}]"))).map_err(|_| error))
}

/// `perf serve` takes each test from its client.
pub fn refuse_test_options(matches: &ArgMatches) -> Result<()> {
    let options = <Options as clap::Args>::augment_args(clap::Command::new("perf"));
    let is_given = |option: &&clap::Arg| {
        matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    match options.get_arguments().find(is_given).and_then(clap::Arg::get_long) {
        Some(name) => {
            bail!(usage(format!("--{name} belongs to the client, which passes it on to `perf serve`")))
        }
        None => Ok(()),
    }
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

    /// The time between two lines of progress, if there are any.
    pub fn interval(&self) -> Option<Duration> {
        let default =
            (!self.options.json || crate::progress::on_terminal()).then_some(Duration::from_secs(1));
        self.options
            .interval
            .or(default)
            .filter(|interval| !interval.is_zero())
            .map(|it| it.max(MIN_INTERVAL))
    }

    pub fn cases(&self) -> Result<Vec<Case>> {
        let options = &self.options;
        ensure!(!options.reverse || options.connect.is_some(), usage("--reverse needs --connect"));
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
    /// What a server logs of it.
    pub fn describe(&self, reverse: bool) -> String {
        let test = match self.test {
            Test::Throughput { .. } if reverse => "throughput to the server",
            Test::Throughput { .. } => "throughput from the server",
            Test::Latency { .. } => "latency",
        };
        format!("{test}, records of {}, channels: {}", units::bytes(self.size_bytes as f64), self.channels)
    }

    fn check(&self, connects: bool) -> Result<()> {
        let in_threads = self.transport == Some(Transport::Thread);
        ensure!(!(in_threads && connects), usage("--transport thread cannot go with --connect"));
        match self.test {
            Test::Throughput { producers, consumers } => ensure!(
                producers * consumers == 1 || !(in_threads || connects),
                usage("several producers or consumers need shm or tcp, without --connect")
            ),
            Test::Latency { rate, .. } => ensure!(
                rate.is_none() || self.size_bytes >= 8,
                usage("--rate needs a --size of at least 8, to number the records")
            ),
        }
        Ok(())
    }
}
