//! A source that can be rewound, like a log: an event depends only on its offset. Its input is the
//! coordinator's barriers, and it writes at its timer.

use std::time::{Duration, Instant};

use tidegate::{Destination, Event, InputBuilder, PartitionBuilder, Record, Stage, StageItem};

use super::store::Store;
use crate::worker::Result;

pub const SOURCES: usize = 2;
pub const EVENTS: u64 = 60_000;
const EVENTS_PER_BATCH: u64 = 100;
/// Nothing else holds back a source that stores its output.
const TIME_PER_BATCH: Duration = Duration::from_micros(500);
const KEYS: u64 = 1000;

/// The time and key of an event. Time rises with the offset.
pub fn event(source: usize, offset: u64) -> (i64, u64) {
    (offset as i64, fastrand::Rng::with_seed((source as u64) << 32 | offset).u64(..KEYS))
}

pub fn run(source: usize, input: InputBuilder, output: PartitionBuilder, mut store: Store) -> Result<()> {
    let (mut offset, input): (u64, _) = store.restore(input)?;
    let mut stage = Stage::build(input, [output])?;
    stage.set_timer(Instant::now());
    while let Some((item, outputs)) = stage.next()? {
        match item {
            StageItem::Timer if offset == EVENTS => outputs[0].send(Destination::All, &Event::EndOfData)?,
            StageItem::Timer => {
                let end = EVENTS.min(offset + EVENTS_PER_BATCH);
                for (time, key) in (offset..end).map(|offset| event(source, offset)) {
                    outputs[0].write_keyed(key, Record::new(&key.to_le_bytes()).with_timestamp(time))?;
                }
                offset = end;
                outputs[0].send(Destination::All, &Event::Watermark(offset as i64))?;
                stage.set_timer(Instant::now() + TIME_PER_BATCH);
            }
            StageItem::Event(event) => store.on_event(&event, &offset)?,
            _ => {}
        }
    }
    Ok(())
}
