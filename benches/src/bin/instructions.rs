//! Counts the instructions of one hop of a round trip with callgrind, and prints a JSON object.
//!
//! A hop reads a 64 B record from a shared-memory channel, writes it to another, flushes, and finds
//! the gate empty. One thread plays both ends, so nothing ever waits, and a busy machine hardly
//! moves the figure. Run it with `cargo run --release --bin instructions`. It needs Valgrind.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tidegate::{Gate, Item, Node, Partition};

const RECORD: [u8; 64] = [7; _];
const WARMUP_HOPS: usize = 10_000;
/// Enough to fill several buffers, so that the mean has its share of changing them.
const COUNTED_HOPS: usize = 30_000;
/// The argument with which the program starts itself under callgrind.
const HOPS_ARGUMENT: &str = "--hops";

/// One end of the round trip.
struct End {
    gate: Gate,
    partition: Partition,
}

/// The part of a hop that the other end waits for. Callgrind finds it, and `hop`, by name.
#[inline(never)]
fn answer(end: &mut End) -> Result<()> {
    let Some(Item::Records(mut records)) = end.gate.next()? else { bail!("the stream has ended") };
    let record = records.next().context("a run has no record")?;
    ensure!(record.len() == RECORD.len(), "a record has {} bytes", record.len());
    Ok(end.partition.write(0, record)?)
}

#[inline(never)]
fn hop(end: &mut End) -> Result<()> {
    answer(end)?;
    end.partition.flush();
    ensure!(end.gate.try_next().is_pending(), "the gate is not empty");
    Ok(())
}

#[inline(never)]
fn bounce(ends: &mut [End; 2], hops: usize) -> Result<()> {
    (0..hops).try_for_each(|index| hop(&mut ends[index % 2]))
}

/// Callgrind zeroes its counts when this is entered.
#[inline(never)]
fn steady_state(ends: &mut [End; 2]) -> Result<()> {
    bounce(ends, COUNTED_HOPS).context("after the warm-up")
}

fn make_hops() -> Result<()> {
    let start = || Node::builder().listen("127.0.0.1:0").start();
    let nodes = [start()?, start()?];
    let open = |own: &Node, other: &Node| -> Result<End> {
        let gate = own.gate().channel(&other.addresses()[0], "hops", 0).open()?;
        Ok(End { gate, partition: own.partition("hops").open()? })
    };
    let mut ends = [open(&nodes[0], &nodes[1])?, open(&nodes[1], &nodes[0])?];
    ends[1].partition.write(0, &RECORD)?;
    ends[1].partition.flush();
    bounce(&mut ends, WARMUP_HOPS)?;
    steady_state(&mut ends)
}

/// The mean instructions of a call of `function`, with all that it calls. Callgrind toggles its
/// collection for each thread, so the nodes' own threads do not count.
fn count(function: &str) -> Result<u64> {
    let profile = tempfile::NamedTempFile::new()?;
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--zero-before=instructions::steady_state"])
        .arg(format!("--toggle-collect=instructions::{function}"))
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(std::env::current_exe()?)
        .arg(HOPS_ARGUMENT)
        .status()
        .context("cannot run valgrind")?;
    ensure!(status.success(), "the run under callgrind failed: {status}");
    let profile = std::fs::read_to_string(profile.path())?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    let total: f64 = total.context("callgrind wrote no total")?.parse()?;
    ensure!(total > 0.0, "callgrind did not find `{function}`: the program needs its symbols");
    Ok((total / COUNTED_HOPS as f64).round() as u64)
}

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == HOPS_ARGUMENT) {
        return make_hops();
    }
    let (hop, answer) = (count("hop")?, count("answer")?);
    println!("{}", json!({ "records": COUNTED_HOPS, "instructions": hop, "before_answer": answer }));
    Ok(())
}
