//! Stored partitions, through the public API and on every transport. `faults/stored.rs` has kills, cut
//! connections and bad disks.

#[path = "../common/mod.rs"]
mod common;

mod appending;
mod feed;
mod files;
mod fixture;
mod freeing;
mod live;
mod reading;
mod times;
mod vanishing;

use tidegate::{Barrier, Event, Gate, Node, Partition, Position};

use common::{Got, Pair, drain, pattern};

fn barrier(id: u64) -> Event {
    Event::Barrier(Barrier::new(id, 1_000 * id as i64))
}

/// Records of many sizes, one larger than any buffer, and a barrier after every hundred.
fn sample(seed: usize, count: usize) -> Vec<Got> {
    let mut stream = Vec::new();
    for index in 0..count {
        let len = if index == 150 { 700_000 } else { [0, 1, 64, 999, 20_000][index % 5] };
        stream.push(Got::Record(pattern(seed << 20 | index, len)));
        if index % 100 == 99 {
            stream.extend([Event::Watermark(index as i64), barrier(index as u64 / 100 + 1)].map(Got::Event));
        }
    }
    stream
}

/// An event goes to all subpartitions, when it is written to the last.
fn write(partition: &mut Partition, subpartition: usize, stream: &[Got]) {
    for element in stream {
        match element {
            Got::Record(bytes) => partition.write(subpartition, bytes).unwrap(),
            Got::Event(event) => {
                if subpartition + 1 == partition.subpartitions() {
                    partition.emit(event).unwrap()
                }
            }
            other => panic!("{other:?} cannot be written"),
        }
    }
}

/// Stores `stream` as partition "p", on a node that is gone afterwards.
fn store(store: impl Into<tidegate::Store>, stream: &[Got]) {
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").store(store).open().unwrap();
    write(&mut partition, 0, stream);
    partition.finish().wait().unwrap();
}

fn open_at(pair: &Pair, subpartition: usize, position: Position) -> Gate {
    pair.consumer.gate().channel(&pair.address, "p", subpartition).starting_at(position).open().unwrap()
}

/// Waits until the gate's channel, which has nothing to give yet, has come to `position`.
fn opened_at(pair: &Pair, position: Position) -> Gate {
    let mut gate = open_at(pair, 0, position);
    while gate.position(0) == Some(position) {
        assert!(gate.next_timeout(std::time::Duration::from_millis(1)).is_pending());
    }
    gate
}

fn read_from(pair: &Pair, subpartition: usize, position: Position) -> Vec<Got> {
    drain(&mut open_at(pair, subpartition, position)).remove(0)
}

/// Compares without printing megabytes.
#[track_caller]
fn assert_whole(got: &[Got], expected: &[Got]) {
    let differs = got.iter().zip(expected).position(|(got, expected)| got != expected);
    assert_eq!(
        (differs, got.len()),
        (None, expected.len() + 1),
        "the last is {:.200}",
        format!("{:?}", got.last())
    );
    assert_eq!(got.last(), Some(&Got::END));
}

/// What follows the first `count` records.
fn after_records(stream: &[Got], count: usize) -> &[Got] {
    let mut ends = (1..).zip(stream).filter(|(_, element)| matches!(element, Got::Record(_)));
    &stream[count.checked_sub(1).map_or(0, |last| ends.nth(last).unwrap().0)..]
}

fn after_barrier(stream: &[Got], id: u64) -> &[Got] {
    &stream[stream.iter().position(|element| *element == Got::Event(barrier(id))).unwrap() + 1..]
}
