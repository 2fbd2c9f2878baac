//! Counts each key's events in windows of event time, and sends a line for each count.

use std::collections::BTreeMap;

use tidegate::{InputBuilder, InputEvent, Partition, Stage, StageItem};

use super::store::Store;
use crate::worker::Result;

pub const WINDOW: i64 = 1000;

/// Counts by key, for each open window's start.
pub type Windows = BTreeMap<i64, BTreeMap<u64, u64>>;

pub fn run(input: InputBuilder, output: Partition, mut store: Store) -> Result<()> {
    let (mut windows, input): (Windows, _) = store.restore(input)?;
    let mut stage = Stage::open(input, [output])?;
    while let Some((item, outputs)) = stage.next()? {
        match item {
            StageItem::Records(records) => {
                for (time, key) in records.timestamped() {
                    let (time, key) = (time.ok_or("no timestamp")?, u64::from_le_bytes(key.try_into()?));
                    *windows.entry(time - time % WINDOW).or_default().entry(key).or_default() += 1;
                }
            }
            StageItem::Event(InputEvent::Watermark(time)) => {
                for (start, counts) in windows.extract_if(.., |start, _| start + WINDOW <= time) {
                    for (key, count) in counts {
                        outputs[0].send(0, &format!("{start} {key} {count}\n"))?;
                    }
                }
            }
            StageItem::Event(event) => store.on_event(&event, &windows)?,
            _ => {}
        }
    }
    Ok(())
}
