//! The subcommands and their help. Each one's options stand beside its code.

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use crate::{doctor, node, perf, recv, send, stat, store, top};

const OVERVIEW: &str = "\
Addresses:
  HOST:PORT        shared memory if that node is on this host, else TCP
  :PORT, PORT      the same, on loopback
  tcp://HOST:PORT  always TCP
  shm://NAME       shared memory, found through an abstract Unix socket
  shm:///PATH      shared memory, found through a socket file

Examples:
  tidegate send --listen shm://logs app.log &
  tidegate recv shm://logs
  tidegate top
  tidegate perf";

const SEND: &str = "\
Examples:
  tidegate send --listen shm://logs app.log
  tail -f app.log | tidegate send --listen 0.0.0.0:7400 --secret-file key
  tidegate send --listen shm://users --subpartitions 4 \\
      --format csv --by key --key-field email users.csv
  tidegate send --listen :7400 --format raw sales.parquet";

const RECV: &str = "\
Examples:
  tidegate recv shm://logs --count 10
  tidegate recv :7400 > sales.parquet
  tidegate recv :7400 --store recording
  tidegate recv shm://users --subpartition 3 > part-3.csv
  tidegate recv web1:7400 web2:7400 --secret-file key --timeout 5m";

const SERVE: &str = "\
Examples:
  tidegate send --store archive app.log
  tidegate serve archive --listen :7400 &
  tidegate recv :7400 --skip 1000";

const PERF: &str = "\
Examples:
  tidegate perf
  tidegate perf throughput --transport shm --size 8 --pin
  tidegate perf latency --transport tcp --rate 100k --hdr tcp.hlog
  tidegate perf --sweep size,channels --report perf.html
  tidegate perf serve --secret-file key
  tidegate perf throughput --connect web1 --reverse --secret-file key";

const TOP: &str = "\
Examples:
  tidegate top
  tidegate top web1:7400 web2:7400 --secret-file key --interval 5s";

const STAT: &str = "\
Examples:
  tidegate stat
  tidegate stat shm://logs
  tidegate stat $(pidof worker) --json
  tidegate stat --serve :9100
  tidegate stat web1:7400 --secret-file key --prometheus";

/// Moves records between processes and hosts, and measures and watches the exchange.
#[derive(Parser)]
#[command(name = "tidegate", version, after_help = OVERVIEW)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub node: node::Args,
    /// The library's diagnostics: off, error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "warn")]
    pub log: LevelFilter,
}

#[derive(Subcommand)]
pub enum Command {
    /// Offer files or standard input as records
    #[command(after_help = SEND)]
    Send(send::SendArgs),
    /// Print the records of one or more senders
    #[command(after_help = RECV)]
    Recv(recv::RecvArgs),
    /// Serve the partitions that are stored in a folder, until a signal
    #[command(after_help = SERVE)]
    Serve(store::ServeArgs),
    /// Measure throughput and latency
    #[command(after_help = PERF)]
    Perf(Box<perf::PerfArgs>),
    /// Watch running nodes, and see which consumer holds them back
    #[command(after_help = TOP)]
    Top(top::TopArgs),
    /// List running nodes, print a snapshot of one, or serve Prometheus
    #[command(after_help = STAT)]
    Stat(stat::StatArgs),
    /// Say what this host allows, and what to change
    #[command(after_help = "Examples:\n  tidegate doctor\n  tidegate doctor --json")]
    Doctor(doctor::DoctorArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(tidegate completions bash)")]
    Completions { shell: clap_complete::Shell },
}
