//! One producer that flushes after every record, and four consuming nodes with 64 connections each.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tidegate::{Driver, Flush, Gate, GateBuilder, Item, Node, Partition};
use tidegate_benches::nodes::{Nodes, RunOptions, SECRET, await_open};

const CONSUMERS: usize = 4;
const CONNECTIONS_EACH: usize = 64;
const CHANNELS: usize = CONSUMERS * CONNECTIONS_EACH;
const RECORD_BYTES: usize = 64;

/// What all gates have read. Relaxed: it guards no memory.
static READ_RECORDS: AtomicU64 = AtomicU64::new(0);

/// The record that every channel gets in `round`.
fn record(round: u64) -> [u8; RECORD_BYTES] {
    let mut record = [0; _];
    record.as_chunks_mut().0.iter_mut().zip(round..).for_each(|(word, value)| *word = value.to_le_bytes());
    record
}

fn write_forever(mut partition: Partition) -> Result<()> {
    (0..)
        .map(record)
        .try_for_each(|record| Ok((0..CHANNELS).try_for_each(|to| partition.write(to, &record))?))
}

fn read_forever(mut gate: Gate) -> Result<()> {
    let mut rounds = [0; CONNECTIONS_EACH];
    loop {
        let Some(Item::Records(records)) = gate.next()? else { bail!("the stream has ended") };
        let round = &mut rounds[records.channel()];
        let first = *round;
        for got in records {
            ensure!(got == record(*round), "a record was lost, repeated or damaged");
            *round += 1;
        }
        READ_RECORDS.fetch_add(*round - first, Relaxed);
    }
}

pub fn measure(options: &RunOptions, driver: Driver, perf_control: Option<PathBuf>) -> Result<Value> {
    let builder =
        || Node::builder().secret(SECRET).encrypt(false).driver(driver).connections(CONNECTIONS_EACH);
    let nodes = Nodes::start(options, true, builder)?;
    let partition = nodes
        .far(|node| Ok(node.partition("p").subpartitions(CHANNELS).flush(Flush::EveryRecord).open()?))?;
    let mut readers = Vec::new();
    for first in (0..CHANNELS).step_by(CONNECTIONS_EACH) {
        let node = builder().start()?;
        let add = |gate: GateBuilder, index| gate.channel(&nodes.far_address, "p", index);
        let gate = (first..first + CONNECTIONS_EACH).fold(node.gate(), add).open()?;
        await_open(&gate)?;
        readers.push((node, std::thread::spawn(move || read_forever(gate))));
    }
    let connections = nodes.far(|node| Ok(node.metrics().connections))?;
    ensure!(connections == CHANNELS, "the producer has {connections} connections");
    nodes.spawn_far(move || write_forever(partition));

    let mut control = perf_control.map(|path| File::options().write(true).open(path)).transpose()?;
    let mut tell_perf = |command: &[u8]| control.iter_mut().try_for_each(|pipe| pipe.write_all(command));
    std::thread::sleep(options.warmup);
    tell_perf(b"enable\n")?;
    let (start, first) = (Instant::now(), READ_RECORDS.load(Relaxed));
    std::thread::sleep(options.length);
    let (seconds, records) = (start.elapsed().as_secs_f64(), READ_RECORDS.load(Relaxed) - first);
    tell_perf(b"disable\n")?;
    if let Some(index) = readers.iter().position(|(_, reader)| reader.is_finished()) {
        bail!("a consumer failed: {:?}", readers.swap_remove(index).1.join());
    }
    // Closing a node would fail the writer's thread.
    std::mem::forget((readers, nodes));
    Ok(json!({
        "size": RECORD_BYTES,
        "seconds": seconds,
        "records": records,
        "records_per_second": records as f64 / seconds,
        "bytes_per_second": records as f64 * RECORD_BYTES as f64 / seconds,
    }))
}
