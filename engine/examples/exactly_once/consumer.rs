//! Counts events by window and key. A restart rolls the output back to the last snapshot.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tidegate::{Input, InputEvent, InputItem, InputState, Node};

use super::producer::PARTITION;
use super::worker::{self, Result};

pub const COUNTS_FILE: &str = "counts.txt";
pub const WINDOW: i64 = 25_000;
const SNAPSHOT_FILE: &str = "snapshot.json";

#[derive(Clone, Default, Serialize, Deserialize)]
struct Counter {
    /// Counts by key, for each open window's start.
    windows: BTreeMap<i64, BTreeMap<u32, u64>>,
    output_bytes: u64,
}

impl Counter {
    fn count(&mut self, time: i64, key: u32) {
        *self.windows.entry(time - time % WINDOW).or_default().entry(key).or_default() += 1;
    }

    fn close_windows(&mut self, watermark: i64, output: &mut File) -> Result<()> {
        for (start, counts) in self.windows.extract_if(.., |start, _| start + WINDOW <= watermark) {
            for (key, count) in counts {
                let line = format!("{start} {key} {count}\n");
                output.write_all(line.as_bytes())?;
                self.output_bytes += line.len() as u64;
            }
        }
        Ok(())
    }
}

fn load(folder: &Path) -> Result<Option<(Counter, InputState)>> {
    let json = match fs::read(folder.join(SNAPSHOT_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        json => json?,
    };
    let (counter, state): (Counter, Vec<u8>) = serde_json::from_slice(&json)?;
    Ok(Some((counter, InputState::from_bytes(&state)?)))
}

/// The rename makes it all or nothing if the process dies. Outliving the host takes a sync too.
fn store(folder: &Path, counter: &Counter, state: &InputState) -> Result<()> {
    let draft = folder.join("snapshot.draft");
    fs::write(&draft, serde_json::to_vec(&(counter, state.to_bytes()))?)?;
    Ok(fs::rename(draft, folder.join(SNAPSHOT_FILE))?)
}

/// The id of the last stored checkpoint, or 0 before the first.
pub fn last_checkpoint(folder: &Path) -> Result<u64> {
    Ok(load(folder)?.map_or(0, |(_, state)| state.checkpoint_id()))
}

pub fn run(folder: &Path, producers: impl Iterator<Item = String>) -> Result<()> {
    let node = Node::builder().start()?;
    let gate = producers.fold(node.gate(), |gate, address| gate.channel(address, PARTITION, 0));
    let builder = Input::builder(gate.open()?);
    let (mut counter, mut input) = match load(folder)? {
        Some((counter, state)) => (counter, builder.restore(state).open()?),
        None => (Counter::default(), builder.open()?),
    };
    let mut output = File::options().create(true).append(true).open(folder.join(COUNTS_FILE))?;
    output.set_len(counter.output_bytes)?;

    let mut snapshot = Counter::default();
    while let Some(item) = input.next()? {
        match item {
            InputItem::Records(records) => {
                for (time, key) in records.timestamped() {
                    let time = time.ok_or("an event without a timestamp")?;
                    counter.count(time, u32::from_le_bytes(key.try_into()?));
                }
            }
            InputItem::Event(InputEvent::Watermark(time)) => {
                counter.close_windows(time, &mut output)?;
            }
            InputItem::Event(InputEvent::Snapshot(_)) => snapshot = counter.clone(),
            InputItem::Event(InputEvent::Completed(checkpoint)) => {
                store(folder, &snapshot, checkpoint.state())?;
                worker::report(format_args!("checkpoint {}", checkpoint.id()));
            }
            InputItem::Event(_) => {}
        }
    }
    worker::report("done");
    Ok(())
}
