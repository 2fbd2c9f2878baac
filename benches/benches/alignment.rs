//! Throughput of an aligning input, with a barrier every 100 ms, against a plain gate without any.
//!
//! `cargo bench -p tidegate-benches --bench alignment [-- thread|shm|tcp]`

use std::hint::black_box;
use std::time::{Duration, Instant};

use tidegate::{
    Barrier, Event, Gate, Input, InputEvent, InputItem, Item, Partition, Records, Result, Transport,
};
use tidegate_benches::{Link, chosen_transports, percentile};
use tidegate_placement::Turns;

const CHANNELS: usize = 4;
const RECORD_BYTES: usize = 64;
const BARRIER_INTERVAL: Duration = Duration::from_millis(100);
const RUN_TIME: Duration = Duration::from_millis(550);
const PAIRS: usize = 9;
/// How much longer each transport may take, to get its pairs in both placements.
const PATIENCE: Duration = Duration::from_secs(40);

fn main() -> Result<()> {
    println!("{CHANNELS} channels, {RECORD_BYTES} B records, medians of interleaved pairs");
    println!("transport  placement  pairs  gate M/s  aligned M/s  ratio");
    for transport in chosen_transports() {
        let mut turns = Turns::new(2, PAIRS, PATIENCE);
        while let Some(side) = turns.begin() {
            turns.end(million_records_per_second(transport, side == 1)?);
        }
        for (placement, rates) in turns.results() {
            let ratios =
                Vec::from_iter(rates[0].iter().zip(&rates[1]).map(|(plain, aligned)| aligned / plain));
            let [plain, aligned, ratio] = [&rates[0], &rates[1], &ratios].map(|all| percentile(all, 0.5));
            print!("{:<9}  {placement:<9}  {:>5}", transport.to_string(), ratios.len());
            println!("  {plain:>8.1}  {aligned:>11.1}  {ratio:>5.2}");
        }
    }
    Ok(())
}

fn million_records_per_second(transport: Transport, aligned: bool) -> Result<f64> {
    let link = Link::new(transport)?;
    let (partitions, gate) = link.fan_in(CHANNELS)?;
    let start = Instant::now();
    let writer = std::thread::spawn(move || write(partitions, aligned));
    let (records, checkpoints) = if aligned { read_input(gate)? } else { (read_gate(gate)?, 0) };
    let elapsed = start.elapsed();
    assert_eq!(writer.join().expect("the writer panicked")?, (records, checkpoints));
    Ok(records as f64 / elapsed.as_secs_f64() / 1e6)
}

/// Returns the number of records and of barriers.
fn write(mut partitions: Vec<Partition>, with_barriers: bool) -> Result<(u64, u64)> {
    const BATCH: u64 = 512;
    let record = [7; RECORD_BYTES];
    let (start, mut records, mut barriers) = (Instant::now(), 0, 0);
    while start.elapsed() < RUN_TIME {
        let barrier_due = with_barriers && start.elapsed() > BARRIER_INTERVAL * (barriers + 1);
        barriers += u32::from(barrier_due);
        for partition in &mut partitions {
            if barrier_due {
                partition.emit(&Event::Barrier(Barrier::new(barriers.into(), 0)))?;
            }
        }
        for partition in &mut partitions {
            (0..BATCH).try_for_each(|_| partition.write(0, black_box(&record[..])))?;
            records += BATCH;
        }
    }
    let endings: Vec<_> = partitions.into_iter().map(Partition::finish).collect();
    endings.into_iter().try_for_each(|ending| ending.wait())?;
    Ok((records, barriers.into()))
}

/// Reads every byte. Both sides of the comparison run this one copy of the loop.
#[inline(never)]
fn count(records: Records) -> u64 {
    let mut sum = 0u64;
    for record in &records {
        let words = record.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        sum = words.fold(sum, u64::wrapping_add);
    }
    black_box(sum);
    records.len() as u64
}

fn read_gate(mut gate: Gate) -> Result<u64> {
    let mut total = 0;
    while let Some(item) = gate.next()? {
        if let Item::Records(records) = item {
            total += count(records);
        }
    }
    Ok(total)
}

fn read_input(gate: Gate) -> Result<(u64, u64)> {
    let mut input = Input::builder(gate).open()?;
    let (mut total, mut checkpoints) = (0, 0);
    while let Some(item) = input.next()? {
        match item {
            InputItem::Records(records) => total += count(records),
            InputItem::Event(InputEvent::Completed(_)) => checkpoints += 1,
            InputItem::Event(_) => {}
        }
    }
    Ok((total, checkpoints))
}
