//! What a call costs beside many channels. Writing and reading take turns, so that neither waits.

use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tidegate::{Gate, Partition};
use tidegate_benches::nodes::{self, Nodes, RunOptions};

use crate::stream::Reader;
use crate::{SMALL_RECORD_BYTES, was_taken};

/// The most that a broadcast writes before its consumers read. It fills several buffers.
const BURST_RECORDS: u64 = 16_384;
const RECORDS_PER_CLOCK_READING: u64 = 1024;

/// Word `i` of record `sequence` holds `sequence + i`.
fn record(sequence: u64) -> [u8; SMALL_RECORD_BYTES] {
    let mut record = [0; _];
    for (word, value) in record.as_chunks_mut().0.iter_mut().zip(sequence..) {
        *word = value.to_le_bytes();
    }
    record
}

/// Thousands of gates may need more descriptors than the usual soft limit of 1,024.
fn allow_all_descriptors() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// Repeats `round` through the warm-up and the run. A round returns its records and the time that counts.
fn rate(options: &RunOptions, mut round: impl FnMut() -> Result<(u64, Duration)>) -> Result<Value> {
    let mut run_for = |length| -> Result<_> {
        let (start, mut records, mut counted) = (Instant::now(), 0, Duration::ZERO);
        while records == 0 || start.elapsed() < length {
            let (more, time) = round()?;
            (records, counted) = (records + more, counted + time);
        }
        Ok((records, counted.as_secs_f64()))
    };
    run_for(options.warmup)?;
    let (records, seconds) = run_for(options.length)?;
    Ok(json!({ "records": records, "seconds": seconds, "records_per_second": records as f64 / seconds }))
}

/// Broadcasts from record `first` on, until the burst is complete or there is no room, and flushes.
fn burst(partition: &mut Partition, first: u64) -> Result<(u64, Duration)> {
    let (start, mut records) = (Instant::now(), 0);
    while records < BURST_RECORDS && was_taken(partition.try_broadcast(&record(first + records)))? {
        records += 1;
    }
    partition.flush();
    ensure!(records > 0, "a broadcast was refused, although every consumer has read everything");
    Ok((records, start.elapsed()))
}

/// Only the writer's time counts. The consumers, a gate each, check every burst on the other CPU.
pub fn broadcast(nodes: &Nodes, options: &RunOptions, consumers: usize) -> Result<Value> {
    allow_all_descriptors()?;
    let mut partition = nodes.far(|node| Ok(node.partition("p").subpartitions(consumers).open()?))?;
    let open = |index| Ok((nodes.gate("p", index..index + 1)?, Reader::new(SMALL_RECORD_BYTES)));
    let mut consumers: Vec<(Gate, Reader)> = (0..consumers).map(open).collect::<Result<_>>()?;
    consumers.iter().try_for_each(|(gate, _)| nodes::await_open(gate))?;
    let mut written = 0;
    rate(options, || {
        let (records, time) = nodes.far(|_| burst(&mut partition, written))?;
        written += records;
        for (gate, reader) in &mut consumers {
            while reader.read(gate)? < written {}
            expect_empty(gate)?;
        }
        Ok((records, time))
    })
}

/// One thread writes a record, flushes, reads it and finds the gate empty, over and over.
pub fn beside_added(nodes: &Nodes, options: &RunOptions, idle: usize) -> Result<Value> {
    allow_all_descriptors()?;
    let (mut partition, mut gate) = nodes.channel("healthy")?;
    let _silent = nodes.far(|node| Ok(node.partition("idle").subpartitions(idle.max(1)).open()?))?;
    for subpartition in 0..idle {
        gate.handle().add_channel(&nodes.far_address, "idle", subpartition)?;
    }
    // A read takes the new channels in.
    expect_empty(&mut gate)?;
    nodes::await_open(&gate)?;
    ensure!(gate.channels() == idle + 1, "the gate has {} channels", gate.channels());
    let (mut reader, mut sequence) = (Reader::new(SMALL_RECORD_BYTES), 0);
    rate(options, || {
        let start = Instant::now();
        for _ in 0..RECORDS_PER_CLOCK_READING {
            partition.write(0, &record(sequence))?;
            partition.flush();
            sequence = reader.read(&mut gate)?;
            expect_empty(&mut gate)?;
        }
        Ok((RECORDS_PER_CLOCK_READING, start.elapsed()))
    })
}

fn expect_empty(gate: &mut Gate) -> Result<()> {
    match gate.try_next() {
        Poll::Pending => Ok(()),
        Poll::Ready(item) => anyhow::bail!("the gate should be empty, but has {:?}", item?),
    }
}
