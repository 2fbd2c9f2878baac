//! What the producer sends and the consumer expects.

use tidegate::{Barrier, Event};

pub const SUBPARTITIONS: usize = 2;
pub const ALIGNMENT: usize = 16;
pub const FAILURE: &str = "the disk is \"full\"";
pub const OVERTAKEN_RECORDS: u64 = 100;

#[derive(PartialEq)]
pub enum Element {
    Record { timestamp: Option<i64>, bytes: Vec<u8> },
    Event(Event),
}

/// Bytes that differ by seed and by position. The period is a prime, so no buffer size is a multiple.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|offset| (seed * 7 + offset) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn barrier() -> Barrier {
    Barrier::new(7, -1_000).with_payload(pattern(1, 300))
}

/// About 14 MB, several times a channel's credit and pool, with every kind of event in between.
/// The largest record is put together in a file.
pub fn elements() -> Vec<Element> {
    let events = [
        Event::Watermark(-5),
        Event::Idle,
        Event::Active,
        Event::Barrier(barrier()),
        Event::CancelCheckpoint(u64::MAX - 1),
        Event::User(pattern(2, 16 << 10).into()),
        Event::User(Vec::new().into()),
        Event::EndOfData,
    ];
    let mut lengths = Vec::from_iter((0..300).chain([4_096, 32_767, 32_768, 70_000, 900_000]));
    lengths.push(6 << 20);
    let mut elements = Vec::new();
    for event in events {
        for &len in &lengths {
            let seed = elements.len();
            let timestamp = (seed % 3 == 0).then_some((seed as i64 - 100) << 30);
            elements.push(Element::Record { timestamp, bytes: pattern(seed, len) });
        }
        elements.push(Element::Event(event));
        lengths.retain(|&len| len < 1 << 20);
    }
    elements
}

pub fn task_events() -> [Vec<u8>; 3] {
    [Vec::new(), b"rewind".to_vec(), pattern(3, 16 << 10)]
}
