//! A source that can be rewound, like a log: an event depends only on its offset.

use tidegate::{Barrier, Event, Node, Record, Result};

use super::worker;

pub const PARTITION: &str = "events";
pub const EVENTS: u64 = 100_000;
/// Checkpoint `n` lies before offset `n` times this, so its id is all a producer needs to restart.
const EVENTS_PER_CHECKPOINT: u64 = 1000;
const EVENTS_PER_WATERMARK: u64 = 300;
const KEYS: u32 = 16;

/// The time and key of an event. Time rises with the offset.
pub fn event(producer: u64, offset: u64) -> (i64, u32) {
    let key = fastrand::Rng::with_seed(producer << 32 | offset).u32(..KEYS);
    ((offset * 10 + producer) as i64, key)
}

pub fn run(producer: u64, checkpoint: u64) -> Result<()> {
    let node = Node::builder().listen("127.0.0.1:0").start()?;
    let mut partition = node.partition(PARTITION).open()?;
    worker::report(&node.addresses()[0]);

    for offset in checkpoint * EVENTS_PER_CHECKPOINT..EVENTS {
        let (time, key) = event(producer, offset);
        partition.write(0, Record::new(&key.to_le_bytes()).with_timestamp(time))?;
        let written = offset + 1;
        if written.is_multiple_of(EVENTS_PER_WATERMARK) {
            partition.emit(&Event::Watermark(time))?;
        }
        if written.is_multiple_of(EVENTS_PER_CHECKPOINT) {
            partition.emit(&Event::Barrier(Barrier::new(written / EVENTS_PER_CHECKPOINT, time)))?;
        }
    }
    partition.finish().wait()
}
