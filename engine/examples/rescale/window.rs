//! Counts each key's events in windows of event time, and sends a line for each count.

use std::collections::BTreeMap;

use tidegate::{InputBuilder, InputEvent, PartitionBuilder, Stage, StageItem};

use super::store::Store;
use crate::worker::Result;

pub const WINDOW: i64 = 1000;

/// The count of each open window's start and key. JSON has no such keys, so it is stored as a list.
pub type Windows = Vec<((i64, u64), u64)>;

pub fn run(input: InputBuilder, output: PartitionBuilder, mut store: Store) -> Result<()> {
    let (counts, input): (Windows, _) = store.restore(input)?;
    let mut counts = BTreeMap::from_iter(counts);
    let mut stage = Stage::build(input, [output])?;
    while let Some((item, outputs)) = stage.next()? {
        match item {
            StageItem::Records(records) => {
                for (time, key) in records.timestamped() {
                    let (time, key) = (time.ok_or("no timestamp")?, u64::from_le_bytes(key.try_into()?));
                    *counts.entry((time - time % WINDOW, key)).or_default() += 1;
                }
            }
            StageItem::Event(InputEvent::Watermark(time)) => {
                for ((start, key), count) in counts.extract_if(.., |(start, _), _| start + WINDOW <= time) {
                    outputs[0].send(0, &format!("{start} {key} {count}\n"))?;
                }
            }
            StageItem::Event(event) => store.on_event(&event, &Vec::from_iter(&counts))?,
            _ => {}
        }
    }
    Ok(())
}
