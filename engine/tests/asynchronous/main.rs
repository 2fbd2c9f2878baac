//! Tidegate inside somebody else's scheduler: tasks, streams, sinks, event loops and kept records.

#[path = "../common/mod.rs"]
mod common;
mod event_loops;
mod keeping;
mod tasks;

use common::{Got, Pair, pattern};
use tidegate::{Item, Partition};

/// Small enough that every test meets backpressure, and that some records span buffers.
const POOL_BYTES: usize = 128 << 10;
const RECORDS: usize = 600;

fn small_partition(pair: &Pair, name: &str, subpartitions: usize) -> Partition {
    pair.producer.partition(name).subpartitions(subpartitions).pool_bytes(POOL_BYTES).open().unwrap()
}

fn record(number: usize) -> Vec<u8> {
    pattern(number, if number % 100 == 50 { 3 * POOL_BYTES } else { number * 37 % 5000 })
}

fn finished(numbers: impl IntoIterator<Item = usize>) -> Vec<Got> {
    numbers.into_iter().map(|number| Got::Record(record(number))).chain([Got::END]).collect()
}

fn note(got: &mut [Vec<Got>], item: Item<'_>) {
    match item {
        Item::Records(records) => got[records.channel()].extend(records.map(Got::record)),
        Item::Event { channel, event } => got[channel].push(Got::Event(event)),
        item => panic!("unexpected {item:?}"),
    }
}
