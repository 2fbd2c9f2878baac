//! Measures a stored partition, and prints a JSON object. `benches/compare/run stored` starts it.
//!
//! Word `i` of record `s` holds `s + i`, and readers check every word. Files go to `TMPDIR`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use tidegate::{Address, Finish, Flush, Gate, Item, Node};
use tidegate_benches::words::{check, fill};
use tidegate_benches::{percentile, seconds};

/// The payload of one round. `FlinkStoredBench.java` has the same.
const ROUND_BYTES: usize = 512 << 20;
const PLAIN_WRITE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, ValueEnum)]
enum Test {
    /// Writes a round, and then reads it. Like Flink's, it does not wait for the disk in between.
    Shuffle,
    /// Writes a round, until it is durable.
    Write,
    /// The same through plain `write` calls and `fdatasync`.
    PlainWrite,
    /// Round trips over shared memory, out through a stored partition and back through a plain one.
    RoundTrip,
    /// The same with no store.
    PlainRoundTrip,
}

#[derive(Parser)]
struct Options {
    test: Test,
    /// Bytes in a record, a multiple of 8.
    #[arg(long = "size", default_value_t = 64)]
    size_bytes: usize,
    #[arg(long, default_value_t = 1)]
    subpartitions: usize,
    /// For round trips. The other tests run one round to warm up.
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    warmup: Duration,
    /// For round trips. The other tests time one round.
    #[arg(long = "seconds", default_value = "1", value_parser = seconds)]
    length: Duration,
}

impl Options {
    fn records(&self) -> usize {
        ROUND_BYTES / self.size_bytes
    }
}

fn write_round(node: &Node, folder: &Path, options: &Options) -> Result<Finish> {
    let mut partition = node.partition("p").subpartitions(options.subpartitions).store(folder).open()?;
    let mut record = vec![0; options.size_bytes];
    for (number, subpartition) in (0..options.records()).zip((0..options.subpartitions).cycle()) {
        partition.write(subpartition, fill(&mut record, number))?;
    }
    Ok(partition.finish())
}

fn read_round(node: &Node, options: &Options) -> Result<()> {
    let channels = 0..options.subpartitions;
    let mut gate = channels
        .clone()
        .fold(node.gate(), |gate, index| gate.channel(Address::this_node(), "p", index))
        .open()?;
    let (mut next, mut count) = (Vec::from_iter(channels), 0);
    // A channel's end is left unread, as in Flink's round: it comes only once the disk has everything.
    while count < options.records() {
        if let Item::Records(records) = gate.next()?.context("a record was lost")? {
            let number = &mut next[records.channel()];
            count += records.len();
            for record in records {
                check(record, *number)?;
                *number += options.subpartitions;
            }
        }
    }
    Ok(())
}

fn round(options: &Options) -> Result<Value> {
    let (folder, node) = (tempfile::tempdir()?, Node::builder().start()?);
    let start = Instant::now();
    let mut finish = None;
    match options.test {
        Test::Shuffle => {
            finish = Some(write_round(&node, folder.path(), options)?);
            read_round(&node, options)?;
        }
        Test::Write => write_round(&node, folder.path(), options)?.wait()?,
        _ => {
            let mut file =
                BufWriter::with_capacity(PLAIN_WRITE_BYTES, File::create(folder.path().join("plain"))?);
            let mut record = vec![0; options.size_bytes];
            (0..options.records()).try_for_each(|number| file.write_all(fill(&mut record, number)))?;
            file.into_inner()?.sync_data()?;
        }
    }
    let (records, seconds) = (options.records(), start.elapsed().as_secs_f64());
    finish.map(Finish::wait).transpose()?;
    Ok(json!({
        "records": records,
        "seconds": seconds,
        "records_per_second": records as f64 / seconds,
        "bytes_per_second": ROUND_BYTES as f64 / seconds,
    }))
}

/// Passes the next record to `take`. False at the end.
fn with_record(gate: &mut Gate, take: impl FnOnce(&[u8]) -> Result<()>) -> Result<bool> {
    match gate.next()? {
        Some(Item::Records(mut records)) => records.next().map_or(Ok(()), take).map(|()| true),
        _ => Ok(false),
    }
}

fn round_trips(options: &Options) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    let start_node = || Node::builder().listen("127.0.0.1:0").start();
    let (near, far) = (start_node()?, start_node()?);
    let ping = near.partition("ping").flush(Flush::EveryRecord);
    let mut ping =
        if let Test::RoundTrip = options.test { ping.store(folder.path()) } else { ping }.open()?;
    let mut pong = far.partition("pong").flush(Flush::EveryRecord).open()?;
    let mut pings = far.gate().channel(&near.addresses()[0], "ping", 0).open()?;
    let mut pongs = near.gate().channel(&far.addresses()[0], "pong", 0).open()?;
    let echo = std::thread::spawn(move || {
        while with_record(&mut pings, |record| Ok(pong.write(0, record)?))? {}
        anyhow::Ok(())
    });
    let (mut record, mut numbers) = (vec![0; options.size_bytes], 0..);
    let mut run_for = |length| {
        let (mut times, mut last) = (Vec::new(), Instant::now());
        let end = last + length;
        for number in numbers.by_ref() {
            ping.write(0, fill(&mut record, number))?;
            ensure!(with_record(&mut pongs, |record| check(record, number))?, "the echo ended");
            let start = std::mem::replace(&mut last, Instant::now());
            times.push((last - start).as_nanos() as f64);
            if last >= end {
                break;
            }
        }
        Ok(times)
    };
    run_for(options.warmup)?;
    let times = run_for(options.length)?;
    ping.finish().wait()?;
    echo.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(
        json!({ "records": times.len(), "p50_ns": percentile(&times, 0.5), "p99_ns": percentile(&times, 0.99) }),
    )
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.size_bytes > 0 && options.size_bytes % 8 == 0, "--size must be a multiple of 8");
    let report = match options.test {
        Test::RoundTrip | Test::PlainRoundTrip => round_trips(&options),
        _ => round(&options).and_then(|_| round(&options)),
    }?;
    println!("{report}");
    Ok(())
}
