//! What the coordinator of a test and its workers say to each other, as JSON.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tidegate::NodeBuilder;

use super::machine::Machine;
use super::memory::Memory;
use crate::{node, units};

/// What the coordinator asks of a worker. Each is sent once and in this order, except that samples and
/// counters are asked for repeatedly.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Only to `perf serve`. Answered by [`Reply::Configured`].
    Configure(Box<Introduction>),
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
    /// If the server must restart its node for the client's settings, this names the new node's lobby.
    Configured(Option<String>),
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

/// What a client tells `perf serve` first.
#[derive(Serialize, Deserialize)]
pub struct Introduction {
    pub host_name: String,
    /// The test in words, for the server's log.
    pub test: String,
    pub node: ServerNode,
}

/// The settings that a client chooses for the server's node.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerNode {
    pub tuning: Tuning,
    pub driver: Option<node::DriverChoice>,
    pub congestion_control: Option<String>,
    pub pin: bool,
}

impl ServerNode {
    pub fn new(tuning: &Tuning, settings: &node::Settings, pin: bool) -> Self {
        Self {
            tuning: tuning.clone(),
            driver: settings.driver,
            congestion_control: settings.congestion_control.clone(),
            pin,
        }
    }

    /// These settings, with the server's `own` where the client has chosen nothing.
    pub fn or(self, own: &Self) -> Self {
        let (asked, own_tuning) = (self.tuning, &own.tuning);
        // Only the polling driver can be run by its callers, so the two settings go together.
        let chooses_driver = asked.caller_driven || self.driver.is_some();
        Self {
            tuning: Tuning {
                caller_driven: if chooses_driver { asked.caller_driven } else { own_tuning.caller_driven },
                io_threads: asked.io_threads.or(own_tuning.io_threads),
                zero_copy_send: asked.zero_copy_send || own_tuning.zero_copy_send,
                huge_pages: asked.huge_pages || own_tuning.huge_pages,
            },
            driver: if chooses_driver { self.driver } else { own.driver },
            congestion_control: self.congestion_control.or_else(|| own.congestion_control.clone()),
            pin: self.pin,
        }
    }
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
    /// A server that reads this worker's partitions over a connection that the worker opens.
    pub dial: Option<String>,
    pub cpu: Option<usize>,
}

#[derive(Clone, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// Let reads that do not wait look at the sockets too, on the polling driver
    #[arg(long, global = true)]
    pub caller_driven: bool,
    /// I/O threads in each process
    #[arg(long, global = true, value_name = "N", value_parser = units::count_up_to(64))]
    io_threads: Option<usize>,
    /// Send from the pool without a copy, through io_uring
    #[arg(long, global = true)]
    zero_copy_send: bool,
    /// Ask for huge pages
    #[arg(long, global = true)]
    pub huge_pages: bool,
}

impl Tuning {
    pub fn builder(&self, settings: &node::Settings) -> Result<NodeBuilder> {
        let builder =
            settings.builder()?.caller_driven(self.caller_driven).zero_copy_send(self.zero_copy_send);
        Ok(self.io_threads.into_iter().fold(builder.huge_pages(self.huge_pages), NodeBuilder::io_threads))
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
    pub shared: bool,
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
    pub retransmits: u64,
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
    pub host: Machine,
    pub congestion_control: Option<String>,
}
