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
  shm:///PATH      shared memory, found through a socket file, as on a
                   volume that containers share

Sizes look like 512 or 64KiB, and durations like 250ms, 2m or 1.5 (seconds).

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
Records go round robin over the channels. A test runs on until a record has
arrived. Lines of progress and --hdr sample the workers, which can show from
p99.9 up on a small machine. With --rate, the far end answers the last record
of each run that it reads. The sender stops sleeping 250 us before each turn,
so above 4000 a second only the far end uses the default wait.

Keys of --json (counts cover the measured time, summed over all processes):
  test, size, producers, consumers, shared, wait, pinned, caller_driven, reverse
                     the case
  channels           all channels together
  transport, driver  what was used; the driver is uring, poll, or null without TCP
  seconds, records, records_per_second, bytes_per_second
                     bytes are payload only; for latency, records are round trips
  copied_bytes       payload that the library copied after the write
  received_bytes, fixed_read_bytes
                     bytes read from TCP, and those read into registered buffers
  retransmits        TCP segments that were sent again
  client, server     each one's host, machine, driver and congestion_control;
                     the server is null without --connect
  setup_ns           from running processes to a first record on every channel
  memory_bytes       each process's peak private resident set, plus the program's
                     pages and each shared page once; null with --connect
  p50_ns, p90_ns, p99_ns, p999_ns, p9999_ns, max_ns
                     round trips, to three digits; with --rate up to 1% high
  rate, bulk_bytes_per_second
                     the scheduled rate and the bulk channel's payload, or null

Examples:
  tidegate perf
  tidegate perf throughput --transport shm --size 8 --pin
  tidegate perf latency --transport tcp --rate 100k --hdr tcp.hlog
  tidegate perf --sweep size,channels --report perf.html
  tidegate perf serve --secret-file key
  tidegate perf throughput --connect web1 --reverse --secret-file key";

const TOP: &str = "\
Columns:
  VIA             the transport, with TLS and compression, or - until it connects
  REC/S, BYTES/S  the rates; bytes include headers
  HISTORY         the recent byte rate, against its own peak
  QUEUED          bytes that wait for the consumer, or a subscriber's lag
  CREDIT          on TCP, the bytes that the consumer still has room for
  POOL            the share of a partition's pool that is in use
  WAIT            the share of time that a writer had no room, or a gate no input

A node's line names the gate that holds the most of its floating credit. A
finished partition stays listed while its consumers read or keep its records.
A wide partition or gate folds to its six most pressed channels. Enter unfolds
it, s changes the order, the arrow and page keys move, and q quits.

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

const DOCTOR: &str = "\
With --json, each check has a name, a status (ok, note, warn or fail), what was
found, its meaning, and what to change.

Examples:
  tidegate doctor
  tidegate doctor --json";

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
    #[command(after_help = DOCTOR)]
    Doctor(doctor::DoctorArgs),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(tidegate completions bash)")]
    Completions { shell: clap_complete::Shell },
}
