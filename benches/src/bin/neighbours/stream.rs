//! The work of every side of the comparison: word `i` of record `s` holds `s + i`, and the reader
//! checks the first word and the sum of all words.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tidegate::{Gate, Item, Partition};
use tidegate_benches::nodes::{Nodes, RunOptions};

/// The records that one filling of the ramp serves.
const RAMP_RECORDS: usize = 1024;

/// Writes to subpartition 0 without end, on a thread at the far end.
pub fn produce(nodes: &Nodes, partition: Partition, size_bytes: usize) {
    nodes.spawn_far(move || write_forever(partition, size_bytes));
}

/// Writes records of `size_bytes`, a multiple of 8, to subpartition 0 until that fails. As in
/// `tidegate perf`, each is cut from a ramp of consecutive words, and `write` stores every word.
fn write_forever(mut partition: Partition, size_bytes: usize) -> Result<()> {
    let (mut ramp, mut first) = (vec![0; size_bytes + RAMP_RECORDS * 8], 0);
    loop {
        for (word, value) in ramp.as_chunks_mut().0.iter_mut().zip(first..) {
            *word = u64::to_le_bytes(value);
        }
        for index in 0..RAMP_RECORDS {
            partition.write(0, &ramp[index * 8..][..size_bytes])?;
        }
        first += RAMP_RECORDS as u64;
    }
}

/// Checks the records of one channel.
pub struct Reader {
    size_bytes: usize,
    sequence: u64,
}

impl Reader {
    pub fn new(size_bytes: usize) -> Self {
        Self { size_bytes, sequence: 0 }
    }

    /// Reads one run of records, and returns how many there have been in all.
    pub fn read(&mut self, gate: &mut Gate) -> Result<u64> {
        let Some(Item::Records(records)) = gate.next()? else { bail!("the stream has ended") };
        let count = self.size_bytes as u64 / 8;
        for record in records {
            let words = || record.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            let intact = words().next() == Some(self.sequence)
                && words().fold(0, u64::wrapping_add) == count * self.sequence + count * (count - 1) / 2;
            ensure!(intact, "record {} was lost, repeated or damaged", self.sequence);
            self.sequence += 1;
        }
        Ok(self.sequence)
    }

    /// Returns the records that it read, and the seconds that it took.
    pub fn read_for(&mut self, gate: &mut Gate, length: Duration) -> Result<(u64, f64)> {
        let (start, first) = (Instant::now(), self.sequence);
        while start.elapsed() < length {
            self.read(gate)?;
        }
        Ok((self.sequence - first, start.elapsed().as_secs_f64()))
    }

    /// Reads through the warm-up, and then through the part that counts.
    pub fn measure(&mut self, gate: &mut Gate, options: &RunOptions) -> Result<Value> {
        self.read(gate)?;
        self.read_for(gate, options.warmup)?;
        let copied_before = gate.metrics().copied_bytes;
        let (records, seconds) = self.read_for(gate, options.length)?;
        Ok(json!({
            "size": self.size_bytes,
            "seconds": seconds,
            "records": records,
            "records_per_second": records as f64 / seconds,
            "bytes_per_second": records as f64 * self.size_bytes as f64 / seconds,
            "copied_bytes": gate.metrics().copied_bytes - copied_before,
        }))
    }
}
