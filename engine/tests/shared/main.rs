//! Shared partitions: subscribers that come and go while the writer runs.

mod behind;
mod checkpoints;
mod churn;
#[path = "../common/mod.rs"]
mod common;
mod joining;
mod remote;

use common::{Pair, await_open};
use tidegate::{Event, Gate, GateBuilder, Item, Partition, SubscriberMetrics, WhenBehind};

/// Far less than the tests write, so that their writers wrap around many times.
const POOL_BYTES: usize = 256 << 10;

fn open_feed(pair: &Pair) -> Partition {
    pair.producer.partition("feed").shared(true).pool_bytes(POOL_BYTES).open().unwrap()
}

fn subscriber(pair: &Pair, when_behind: WhenBehind) -> GateBuilder {
    pair.consumer.gate().channel(&pair.address, "feed", 0).when_behind(when_behind)
}

/// Opens `gate`, and returns once the writer's node has it.
fn join(gate: GateBuilder) -> Gate {
    let gate = gate.open().unwrap();
    await_open(&gate);
    gate
}

fn subscribers(feed: &Partition) -> Vec<SubscriberMetrics> {
    feed.metrics().subpartitions.into_iter().flat_map(|subpartition| subpartition.subscribers).collect()
}

/// A record of at least 8 bytes, each of which depends on its number.
fn numbered(number: u64, len: usize) -> Vec<u8> {
    let mut record = vec![number as u8; len];
    record[..8].copy_from_slice(&number.to_le_bytes());
    record
}

#[track_caller]
fn number_of(record: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*record.first_chunk().unwrap());
    assert!(record == numbered(number, record.len()), "record {number} has changed");
    number
}

fn write(feed: &mut Partition, numbers: std::ops::Range<u64>, len: usize) {
    numbers.for_each(|number| feed.write(0, &numbered(number, len)).unwrap());
    feed.flush();
}

/// Follows one subscriber's stream of numbered records.
#[derive(Debug, Default)]
struct Tally {
    /// The number of the next record, once it is known.
    next: Option<u64>,
    delivered: u64,
    skipped: u64,
    gaps: u64,
    events: Vec<Event>,
}

impl Tally {
    fn from(number: u64) -> Self {
        Self { next: Some(number), ..Self::default() }
    }

    fn take(&mut self, item: Item<'_>) {
        match item {
            Item::Records(records) => records.map(number_of).for_each(|number| {
                assert_eq!(self.next.replace(number + 1).unwrap_or(number), number, "lost or repeated");
                self.delivered += 1;
            }),
            Item::Event { event: Event::Gap(records), .. } => {
                self.next = self.next.map(|next| next + records);
                (self.skipped, self.gaps) = (self.skipped + records, self.gaps + 1);
            }
            Item::Event { event, .. } => self.events.push(event),
            _ => {}
        }
    }

    fn read_to_end(mut self, gate: &mut Gate) -> Self {
        while let Some(item) = gate.next().unwrap() {
            self.take(item);
        }
        self
    }
}
