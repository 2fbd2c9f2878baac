//! Measures one writer with several readers of the same records, and prints a JSON object.
//! `benches/compare/run shared` starts it.
//!
//! The writer's node has one CPU. The readers are threads of a second node, and share another. Word `i` of
//! record `s` holds `s + i`, and each reader checks every word. As in the peers' programs, those loops are
//! compiled for the record's size and for AVX2. Files go to `TMPDIR`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use multiversion::multiversion;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::{Value, json};
use tidegate::{Gate, Item, Node, Partition, WhenBehind};
use tidegate_benches::nodes::{Nodes, RunOptions, await_open};
use tidegate_benches::words::{check, fill};

/// The payload that is written between two looks at the clock.
const BURST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Way {
    /// `write` to a shared partition.
    Shared,
    /// The same with `reserve`, which fills a record in place as Aeron and iceoryx2 do.
    InPlace,
    /// `write` to a stored partition.
    Stored,
    /// `broadcast` to an ordinary partition, with a subpartition for each reader.
    Broadcast,
}

#[derive(Parser)]
struct Options {
    way: Way,
    /// Bytes in a record: 64 or 1024.
    #[arg(long = "size", default_value_t = 64)]
    size_bytes: usize,
    #[arg(long, default_value_t = 1)]
    readers: usize,
    /// More subscribers, which skip. One after another, each reads a record and stalls with it.
    #[arg(long, default_value_t = 0)]
    stalled: u32,
    /// Seconds from one burst of 1 MiB to the next. A stored partition needs it for its readers to keep up.
    #[arg(long, default_value = "0", value_parser = tidegate_benches::seconds)]
    pause: Duration,
    #[command(flatten)]
    run: RunOptions,
}

struct Feed<const SIZE: usize> {
    partition: Partition,
    way: Way,
    written: usize,
}

#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
fn write_burst<const SIZE: usize>(feed: &mut Feed<SIZE>) -> Result<()> {
    let (first, mut record) = (feed.written, [0; SIZE]);
    feed.written += BURST_BYTES / SIZE;
    for number in first..feed.written {
        match feed.way {
            Way::Shared | Way::Stored => feed.partition.write(0, fill(&mut record, number))?,
            Way::Broadcast => feed.partition.broadcast(fill(&mut record, number))?,
            Way::InPlace => {
                let mut claim = feed.partition.reserve(0, SIZE)?;
                fill(&mut claim[..SIZE], number);
                claim.commit();
            }
        }
    }
    Ok(())
}

impl<const SIZE: usize> Feed<SIZE> {
    fn write_for(&mut self, length: Duration, pause: Duration) -> Result<()> {
        let start = Instant::now();
        let mut due = start;
        while start.elapsed() < length {
            write_burst(self)?;
            if !pause.is_zero() {
                self.partition.flush();
                due += pause;
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        }
        Ok(())
    }
}

/// Returns how many records it has read.
#[multiversion(targets("x86_64+avx2+bmi1+bmi2"))]
fn read<const SIZE: usize>(mut gate: Gate) -> Result<usize> {
    let mut count = 0;
    while let Some(item) = gate.next()? {
        if let Item::Records(records) = item {
            for record in records {
                check(<&[u8; SIZE]>::try_from(record)?, count)?;
                count += 1;
            }
        }
    }
    Ok(count)
}

/// Returns the gates, each of which still holds its last records.
fn stall_in_turn(mut gates: Vec<Gate>, step: Duration) -> Result<Vec<Gate>> {
    let mut due = Instant::now();
    for gate in &mut gates {
        due += step;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        while let Some(Item::Event { .. }) = gate.next()? {}
    }
    Ok(gates)
}

/// Counts that only grow, of both nodes.
struct Totals {
    at: Instant,
    records: usize,
    cpu_ns: i64,
    received_bytes: u64,
    /// For the readers. A store's copy for its own files is left out.
    copied_bytes: u64,
}

impl Totals {
    fn take(records: usize, far: &Node, near: &Node) -> Result<Self> {
        let (usage, far, near) = (getrusage(UsageWho::RUSAGE_SELF)?, far.metrics(), near.metrics());
        let served = far.stored.iter().map(|stored| stored.file_read_bytes + stored.memory_read_bytes);
        Ok(Self {
            at: Instant::now(),
            records,
            cpu_ns: (usage.user_time() + usage.system_time()).num_nanoseconds(),
            received_bytes: near.received_bytes,
            copied_bytes: near.copied_bytes + served.sum::<u64>(),
        })
    }
}

fn measure<const SIZE: usize>(
    feed: &mut Feed<SIZE>,
    far: &Node,
    near: &Node,
    options: &Options,
) -> Result<Value> {
    feed.write_for(options.run.warmup, options.pause)?;
    let before = Totals::take(feed.written, far, near)?;
    feed.write_for(options.run.length, options.pause)?;
    let (after, memory) = (Totals::take(feed.written, far, near)?, far.metrics());
    let (records, seconds) = (after.records - before.records, (after.at - before.at).as_secs_f64());
    Ok(json!({
        "size": options.size_bytes,
        "records": records,
        "seconds": seconds,
        "records_per_second": records as f64 / seconds,
        "cpu_ns_per_record": (after.cpu_ns - before.cpu_ns) as f64 / records as f64,
        "received_bytes": after.received_bytes - before.received_bytes,
        "copied_bytes": after.copied_bytes - before.copied_bytes,
        "budget_share": memory.used_bytes as f64 / memory.budget_bytes as f64,
    }))
}

fn run<const SIZE: usize>(options: &Options) -> Result<Value> {
    let (folder, nodes) = (tempfile::tempdir()?, Nodes::start(&options.run, true, Node::builder)?);
    let partition = nodes.far(|node| {
        let builder = node.partition("feed");
        let builder = match options.way {
            Way::Shared | Way::InPlace => builder.shared(true),
            Way::Stored => builder.store(folder.path()),
            Way::Broadcast => builder.subpartitions(options.readers),
        };
        Ok(builder.open()?)
    })?;
    let join = |subpartition, when_behind| {
        let gate = nodes.near.gate().channel(&nodes.far_address, "feed", subpartition);
        let gate = gate.when_behind(when_behind).open()?;
        await_open(&gate).map(|()| gate)
    };
    let gates = (0..options.readers).map(|reader| join(reader % partition.subpartitions(), WhenBehind::Wait));
    let gates = gates.collect::<Result<Vec<_>>>()?;
    let skipping = (0..options.stalled).map(|_| join(0, WhenBehind::Skip)).collect::<Result<_>>()?;
    let readers = Vec::from_iter(gates.into_iter().map(|gate| thread::spawn(|| read::<SIZE>(gate))));
    let step = (options.run.warmup + options.run.length) / (options.stalled + 1);
    let stalling = thread::spawn(move || stall_in_turn(skipping, step));

    let mut feed = Feed::<SIZE> { partition, way: options.way, written: 0 };
    let report = nodes.far(|far| measure(&mut feed, far, &nodes.near, options))?;
    let finish = feed.partition.finish();
    for reader in readers {
        let count = reader.join().expect("a reader panicked")?;
        ensure!(count == feed.written, "a reader got {count} of {} records", feed.written);
    }
    drop(stalling.join().expect("the stalling thread panicked")?);
    finish.wait()?;
    Ok(report)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let report = match options.size_bytes {
        64 => run::<64>(&options),
        1024 => run::<1024>(&options),
        other => bail!("--size {other} is not compiled in: use 64 or 1024"),
    }?;
    println!("{report}");
    Ok(())
}
