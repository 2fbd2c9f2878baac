//! Runs one native peer or limit through one test, and prints the result as a JSON object.
//!
//! `harness/` starts this program once per run and chooses each side's settings.

mod far_end;
mod measure;
mod sides;
mod work;

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use serde_json::Value;

use work::{Lines, Record};

/// A run that lasts this much longer than asked has lost its far end, and `SIGALRM` ends it.
const GRACE_SECONDS: u32 = 20;

#[derive(Clone, Copy, ValueEnum)]
enum Side {
    Aeron,
    Iceoryx2,
    Rtrb,
    Ring,
    Rustls,
    Socket,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Test {
    Throughput,
    Latency,
}

#[derive(Clone, Parser)]
#[command(version = sides::aeron::version())]
struct Options {
    side: Side,
    test: Test,
    /// Bytes in a record: 8, 64, 1024 or 32768.
    #[arg(long = "size", default_value_t = 64)]
    size_bytes: usize,
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    #[arg(long = "warmup", default_value_t = 0.2)]
    warmup_seconds: f64,
    /// Seconds between an answer and the next question.
    #[arg(long = "pause", default_value_t = 0.0)]
    pause_seconds: f64,
    /// Processes that each read all records, for the throughput of Aeron and iceoryx2. One of them is timed.
    #[arg(long, default_value_t = 1)]
    subscribers: usize,
    /// The size of the ring, the queue or Aeron's term: a power of two.
    #[arg(long, default_value_t = 4 << 20)]
    buffer_bytes: usize,
    /// The most that is read at once, and for the two limits also written at once.
    #[arg(long, default_value_t = 256 << 10)]
    batch_bytes: usize,
    #[command(flatten)]
    idle: measure::Idle,
    /// Aeron's driver yields when idle, instead of backing off to sleep.
    #[arg(long)]
    driver_yields: bool,
    /// Fill the bare ring with stores that bypass the cache.
    #[arg(long)]
    streaming: bool,
    /// Poll the socket instead of sleeping in `read`.
    #[arg(long)]
    busy_poll: bool,
    /// Spin on `poll`, which takes no lock on the socket, before each `read`.
    #[arg(long, requires = "busy_poll")]
    readiness: bool,
    /// The buffer between the socket and rustls, which by itself reads about one TLS record at a time.
    #[arg(long, default_value_t = 0)]
    read_ahead_bytes: usize,
    /// Where the socket's near end listens.
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST)]
    listen: Ipv4Addr,
    /// The network namespace of the socket's far end, as `/proc/PID/ns/net`.
    #[arg(long)]
    far_namespace: Option<PathBuf>,
}

impl Options {
    fn buffer_records(&self) -> usize {
        (self.buffer_bytes / self.size_bytes).max(1)
    }

    fn batch_records(&self) -> usize {
        (self.batch_bytes / self.size_bytes).clamp(1, self.buffer_records())
    }
}

fn run<R: Record>(options: &Options) -> Result<Value> {
    match (options.side, options.test) {
        (Side::Aeron, _) => sides::aeron::run::<R>(options),
        (Side::Iceoryx2, _) => sides::iceoryx2::run::<R>(options),
        (Side::Rtrb, _) => sides::rtrb::run::<R>(options),
        (Side::Ring, Test::Throughput) => sides::ring::run::<R>(options),
        (Side::Ring, Test::Latency) => sides::mailbox::run::<R>(options),
        (Side::Rustls, _) => sides::rustls::run::<R>(options),
        (Side::Socket, _) => sides::socket::run::<R, _, _>(options, Ok, Ok),
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let planned_seconds = (options.warmup_seconds + options.seconds).ceil() as u32;
    nix::unistd::alarm::set(planned_seconds.saturating_add(GRACE_SECONDS));
    let report = match options.size_bytes {
        8 => run::<[u64; 1]>(&options),
        64 => run::<Lines<8>>(&options),
        1024 => run::<Lines<128>>(&options),
        32768 => run::<Lines<4096>>(&options),
        other => bail!("--size {other} is not compiled in: use 8, 64, 1024 or 32768"),
    }?;
    println!("{report}");
    Ok(())
}
