//! What the coordinator of a test and its workers say to each other, as JSON.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tidegate::{Address, Node};

use super::memory::Memory;
use crate::{node, units};

/// What the coordinator asks of a worker. Each is sent once and in this order, except that samples and
/// counters are asked for repeatedly.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Open the partitions. Answered by [`Reply::Listening`].
    Open(Box<Job>),
    /// Open the gates, given each worker's address. Each task answers [`Reply::Ready`].
    Connect(Vec<Option<String>>),
    Go,
    Sample,
    Counters,
    /// Each task answers [`Reply::Finished`].
    Stop,
    Close,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Hello,
    Listening(Option<String>),
    Ready,
    Sample(Sample),
    Counters(Counters),
    /// How many records a task wrote and read. The coordinator checks that all tasks' sums are equal.
    Finished {
        written: u64,
        read: u64,
    },
    Failed(String),
}

/// One worker's part in a test.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// `None` for `perf serve`, which has its node already.
    pub host: Option<Host>,
    pub tasks: Vec<Task>,
}

/// How a worker process sets itself up.
#[derive(Serialize, Deserialize)]
pub struct Host {
    pub settings: node::Settings,
    pub tuning: Tuning,
    pub listen: Option<String>,
    pub cpu: Option<usize>,
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// Run TCP on the calling threads [default: with --wait spin, unless --driver is given]
    #[arg(long, global = true)]
    pub caller_driven: bool,
    /// I/O threads in each process
    #[arg(long, global = true, value_name = "N", value_parser = units::count_up_to(64))]
    io_threads: Option<usize>,
    /// TCP congestion control, such as cubic
    #[arg(long, global = true, value_name = "NAME")]
    congestion_control: Option<String>,
    /// Send from the pool without a copy, through io_uring
    #[arg(long, global = true)]
    zero_copy_send: bool,
    /// Ask for huge pages
    #[arg(long, global = true)]
    huge_pages: bool,
}

impl Tuning {
    pub fn start(&self, settings: &node::Settings, listen: Option<Address>) -> Result<Node> {
        let mut builder =
            settings.builder()?.caller_driven(self.caller_driven).zero_copy_send(self.zero_copy_send);
        if self.huge_pages {
            builder = builder.huge_pages(true);
        }
        if let Some(threads) = self.io_threads {
            builder = builder.io_threads(threads);
        }
        if let Some(name) = &self.congestion_control {
            builder = builder.congestion_control(name);
        }
        if let Some(address) = listen {
            builder = builder.listen(address);
        }
        Ok(builder.start()?)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Produce,
    Consume,
    Ping,
    /// Pings on a schedule. `yields` gives way to an I/O thread while it waits for the next turn.
    PacedPing {
        per_second: f64,
        yields: bool,
    },
    Echo,
}

/// One thread's part in a test.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub role: Role,
    pub size_bytes: usize,
    /// The number of subpartitions in every partition that this task writes or reads.
    pub subpartitions: usize,
    pub pool_bytes: Option<usize>,
    #[serde(default)]
    pub compress: node::CompressionChoice,
    pub spin: bool,
    pub cpu: Option<usize>,
    /// The partition to write.
    pub output: Option<String>,
    pub inputs: Vec<TaskInput>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TaskInput {
    /// The worker that writes it, or `None` for the reader's own.
    pub worker: Option<usize>,
    pub partition: String,
    pub subpartitions: std::ops::Range<usize>,
}

/// What a worker has measured since its last sample.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub consumed: u64,
    /// Round trips: nanoseconds, and how many took that long.
    pub round_trips: Vec<(u64, u64)>,
}

/// A node's totals since it started.
#[derive(Serialize, Deserialize)]
pub struct Counters {
    pub transport: Option<String>,
    pub driver: Option<String>,
    pub copied_bytes: u64,
    pub received_bytes: u64,
    pub fixed_read_bytes: u64,
    pub memory: Memory,
}
