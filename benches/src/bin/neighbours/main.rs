//! Measures one healthy channel beside stalled, idle or busy ones, and prints a JSON object.
//!
//! `benches/compare/run neighbours costs` starts this program once per run. The neighbours are there
//! before the run starts, on the same two nodes, and every setting that has no option here is the default.

mod costs;
mod round_trip;
mod stream;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde_json::{Value, json};
use tidegate::{ErrorKind, Event, Node, NodeBuilder, Partition};
use tidegate_benches::nodes::{self, Nodes, RunOptions};
use tidegate_benches::seconds;

use stream::{Reader, produce};

const BULK_RECORD_BYTES: usize = 32 << 10;
const SMALL_RECORD_BYTES: usize = 64;
const WATERMARKED_RECORD_BYTES: usize = 100;

#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    case: Case,
    #[command(flatten)]
    run: RunOptions,
    /// Each node's memory budget.
    #[arg(long, global = true)]
    budget_mib: Option<usize>,
    /// Seconds in which a neighbour fills up, or reaches its full speed.
    #[arg(long, global = true, default_value = "0.05", value_parser = seconds)]
    settle: Duration,
}

#[derive(Clone, Copy, Subcommand)]
enum Case {
    /// The rate of 32 KiB records beside other gates, each with a partition of its own.
    Gates {
        /// Gates whose producer writes nothing.
        #[arg(long, default_value_t = 0)]
        idle: usize,
        /// Gates that never read.
        #[arg(long, default_value_t = 0)]
        stalled: usize,
        /// Gates that, one after another, read at full speed and then stop.
        #[arg(long, default_value_t = 0)]
        stopped: usize,
    },
    /// The rate of 64 B records on one subpartition. Its siblings are stalled, or else idle.
    Siblings {
        #[arg(long)]
        siblings: usize,
        #[arg(long, default_value_t = 0)]
        stalled: usize,
    },
    /// The records of 100 B that a channel takes while its consumer does not read.
    Capacity {
        /// Records between two watermarks.
        #[arg(long)]
        watermark_every: Option<u64>,
    },
    /// A 64 B round trip beside a saturating channel.
    RoundTrip {
        /// Make it on a plain socket of its own, instead of on two more channels.
        #[arg(long)]
        socket: bool,
    },
    /// A 64 B round trip, on a connection that is otherwise quiet.
    Conversation {
        /// Seconds between an answer and the next question.
        #[arg(long, default_value = "0", value_parser = seconds)]
        pause: Duration,
        /// Another gate of the connection sleeps for 10 ms in its own code after each read.
        #[arg(long)]
        beside_sleeper: bool,
    },
    /// The CPU time that both nodes use after a conversation, while each has a reader that waits.
    Idle,
    /// The rate at which a writer that never waits broadcasts 64 B records.
    Broadcast {
        #[arg(long)]
        consumers: usize,
    },
    /// The rate at which one thread writes, flushes and reads single 64 B records.
    Added {
        /// Channels that were added to the running gate, and whose producer writes nothing.
        #[arg(long)]
        idle: usize,
    },
}

fn gates(nodes: &Nodes, options: &Options, [idle, stalled, stopped]: [usize; 3]) -> Result<Value> {
    let open = |kind, count| -> Result<Vec<_>> {
        (0..count).map(|index| nodes.channel(&format!("{kind}-{index}"))).collect()
    };
    let (idle, stalled, stopped) =
        (open("idle", idle)?, open("stalled", stalled)?, open("stopped", stopped)?);
    idle.iter().chain(&stalled).chain(&stopped).try_for_each(|(_, gate)| nodes::await_open(gate))?;
    let mut unread = Vec::new();
    for (partition, gate) in stalled {
        produce(nodes, partition, BULK_RECORD_BYTES);
        unread.push(gate);
    }
    for (partition, mut gate) in stopped {
        produce(nodes, partition, BULK_RECORD_BYTES);
        Reader::new(BULK_RECORD_BYTES).read_for(&mut gate, options.settle)?;
        unread.push(gate);
    }
    if !unread.is_empty() {
        std::thread::sleep(options.settle);
    }
    let (partition, mut gate) = nodes.channel("healthy")?;
    produce(nodes, partition, BULK_RECORD_BYTES);
    let report = Reader::new(BULK_RECORD_BYTES).measure(&mut gate, &options.run);
    // Closing a gate would fail its writer's thread.
    std::mem::forget((gate, unread));
    report
}

/// Calls `write` until it has been refused for as long as `settle`.
fn fill(settle: Duration, mut write: impl FnMut() -> Result<bool>) -> Result<()> {
    loop {
        while write()? {}
        std::thread::sleep(settle);
        if !write()? {
            return Ok(());
        }
    }
}

/// False if the call was refused for lack of room.
fn was_taken(outcome: tidegate::Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Full => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

fn siblings(nodes: &Nodes, options: &Options, siblings: usize, stalled: usize) -> Result<Value> {
    let mut partition = nodes.far(|node| Ok(node.partition("p").subpartitions(siblings + 1).open()?))?;
    let (mut gate, unread) = (nodes.gate("p", 0..1)?, nodes.gate("p", 1..siblings + 1)?);
    nodes::await_open(&unread)?;
    let offer =
        |partition: &mut Partition, index| was_taken(partition.try_write(index, &[0; SMALL_RECORD_BYTES]));
    fill(options.settle, || {
        (1..=stalled).try_fold(false, |any, index| Ok(offer(&mut partition, index)? | any))
    })?;
    produce(nodes, partition, SMALL_RECORD_BYTES);
    let report = Reader::new(SMALL_RECORD_BYTES).measure(&mut gate, &options.run);
    std::mem::forget((gate, unread));
    report
}

fn capacity(nodes: &Nodes, options: &Options, watermark_every: Option<u64>) -> Result<Value> {
    let (mut partition, gate) = nodes.channel("p")?;
    nodes::await_open(&gate)?;
    let (mut records, mut watermarks) = (0, 0);
    fill(options.settle, || {
        let (count, outcome) = match watermark_every.is_some_and(|every| records / every > watermarks) {
            true => (&mut watermarks, partition.try_emit(&Event::Watermark(records.cast_signed()))),
            false => (&mut records, partition.try_write(0, &[0; WATERMARKED_RECORD_BYTES])),
        };
        was_taken(outcome).inspect(|taken| *count += u64::from(*taken))
    })?;
    Ok(json!({ "records": records }))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let budget_bytes = options.budget_mib.map(|mib| mib << 20);
    let builder = || budget_bytes.into_iter().fold(Node::builder(), NodeBuilder::memory_budget_bytes);
    let nodes = Nodes::start(&options.run, !matches!(options.case, Case::RoundTrip { .. }), builder)?;
    let report = match options.case {
        Case::Gates { idle, stalled, stopped } => gates(&nodes, &options, [idle, stalled, stopped]),
        Case::Siblings { siblings: count, stalled } => siblings(&nodes, &options, count, stalled),
        Case::Capacity { watermark_every } => capacity(&nodes, &options, watermark_every),
        Case::RoundTrip { socket } => round_trip::measure(&nodes, &options.run, socket),
        Case::Conversation { pause, beside_sleeper } => {
            round_trip::converse(&nodes, &options.run, pause, beside_sleeper)
        }
        Case::Idle => round_trip::fall_silent(&nodes, &options.run),
        Case::Broadcast { consumers } => costs::broadcast(&nodes, &options.run, consumers),
        Case::Added { idle } => costs::beside_added(&nodes, &options.run, idle),
    }?;
    println!("{report}");
    // The writers never end, and shutting the nodes down would fail them.
    std::process::exit(0)
}
