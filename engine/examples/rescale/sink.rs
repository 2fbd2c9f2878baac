//! Appends the results to a file, slowly. A restart cuts the file back to the snapshot's length.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use tidegate::{InputBuilder, Stage, StageItem};

use super::store::Store;
use crate::worker::Result;

const TIME_PER_RECORD: Duration = Duration::from_micros(30);

pub fn run(input: InputBuilder, results: &Path, mut store: Store) -> Result<()> {
    let (mut size_bytes, input): (u64, _) = store.restore(input)?;
    let mut file = File::options().create(true).append(true).open(results)?;
    file.set_len(size_bytes)?;
    let mut stage = Stage::open(input, [])?;
    while let Some((item, _)) = stage.next()? {
        match item {
            StageItem::Records(records) => {
                std::thread::sleep(TIME_PER_RECORD * records.len() as u32);
                let lines = Vec::from_iter(records).concat();
                file.write_all(&lines)?;
                size_bytes += lines.len() as u64;
            }
            StageItem::Event(event) => store.on_event(&event, &size_bytes)?,
            _ => {}
        }
    }
    Ok(())
}
