//! Records that both ends can work out, so that any loss, repeat, swap or damage shows.

use std::sync::LazyLock;

use tidegate::{Error, Event, Gate, Item, Partition, Result};

use crate::common::pattern;

const NOISE_BYTES: usize = 512 << 10;

/// An endless sequence of records, and a place in it.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    seed: u64,
    max_bytes: usize,
    /// The records so far.
    pub count: u64,
}

impl Stream {
    /// Records of 8 to `max_bytes` bytes, which may be up to 256 KiB.
    pub fn new(seed: usize, max_bytes: usize) -> Self {
        Self { seed: seed as u64, max_bytes, count: 0 }
    }

    pub fn peek(&self) -> &'static [u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, NOISE_BYTES));
        let random = fastrand::Rng::with_seed(self.seed << 32 ^ self.count).u64(..) as usize;
        &NOISE[random % (NOISE_BYTES / 2)..][..8 + (random >> 32) % (self.max_bytes - 7)]
    }

    pub fn next(&mut self) -> &'static [u8] {
        let record = self.peek();
        self.count += 1;
        record
    }

    #[track_caller]
    pub fn check(&mut self, record: &[u8]) {
        assert!(record == self.next(), "a record of {} bytes is wrong, in {self:?}", record.len());
    }

    pub fn write(&mut self, partition: &mut Partition, subpartition: usize, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| partition.write(subpartition, self.next()))
    }

    /// Writes until that fails.
    pub fn flood(&mut self, partition: &mut Partition, subpartition: usize) -> Error {
        self.write(partition, subpartition, u64::MAX).unwrap_err()
    }

    /// Checks a gate of one channel, until `count` records have come in all or the channel ends.
    pub fn read_to(&mut self, gate: &mut Gate, count: u64) -> Result<()> {
        while self.count < count {
            match gate.next()? {
                Some(Item::Records(records)) => records.for_each(|record| self.check(record)),
                Some(Item::Event { event: Event::End, .. }) => break,
                Some(Item::Reconnecting { .. } | Item::Reconnected { .. }) => {}
                other => panic!("unexpected {other:?}"),
            }
        }
        Ok(())
    }

    /// Checks a gate of one channel to its end, and returns the number of its records.
    pub fn read(&mut self, gate: &mut Gate) -> Result<u64> {
        self.read_to(gate, u64::MAX).map(|()| self.count)
    }
}

/// Checks every channel against its stream, and returns the number of records of each.
pub fn read_all(gate: &mut Gate, stream: impl Fn(usize) -> Stream) -> Vec<u64> {
    let mut streams = Vec::from_iter((0..gate.channels()).map(stream));
    while let Some(item) = gate.next().unwrap() {
        if let Item::Records(records) = item {
            let stream = &mut streams[records.channel()];
            records.for_each(|record| stream.check(record));
        }
    }
    streams.iter().map(|stream| stream.count).collect()
}
