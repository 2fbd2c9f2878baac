//! No write is refused inside an overdraft, whatever the pool looks like by then.

use std::task::Poll;

use tidegate::{Event, Item, Node};
use tidegate_testkit::deadline;

use crate::local_gate;

fn log_uniform(rng: &mut fastrand::Rng, most: usize) -> usize {
    let bits = rng.u32(..=most.ilog2() + 1);
    rng.usize(..=most.min(1 << bits))
}

fn run(seed: u64) {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let subpartitions = [1, 2, 3, 8, 40][rng.usize(..5)];
    let (alignment, overdraft_bytes) = (4 << rng.u32(..5), 256.max(log_uniform(rng, 192 << 10)));
    let node = Node::builder().start().unwrap();
    let partition = node.partition("p").subpartitions(subpartitions).alignment(alignment);
    let partition = partition.pool_bytes(log_uniform(rng, 1 << 20)).overdraft_bytes(overdraft_bytes);
    let mut partition = partition.max_reserve_bytes(log_uniform(rng, 64 << 10)).open().unwrap();
    let mut gates = Vec::from_iter((0..subpartitions).map(|index| local_gate(&node, "p", index)));
    // Of each subpartition: the records written and read, and whether its consumer is paused.
    let mut states = Vec::from_iter((0..subpartitions).map(|_| (0u8, 0u8, rng.bool())));
    let (mut kept, mut bursts, mut record) = (Vec::new(), 0, Vec::new());
    for _ in 0..300 {
        let index = rng.usize(..subpartitions);
        let (written, read, paused) = &mut states[index];
        if partition.has_room(index) {
            bursts += 1;
            let (mut left, largest) = (overdraft_bytes, 1 + log_uniform(rng, overdraft_bytes));
            for _ in 0..rng.usize(1..100) {
                let len = 1 + log_uniform(rng, largest);
                let Some(rest) = left.checked_sub(len.next_multiple_of(alignment) + alignment) else { break };
                record.clear();
                record.resize(len, *written);
                if let Err(error) = partition.try_write(index, &record) {
                    panic!("seed {seed}: {len} bytes with {left} of {overdraft_bytes} left: {error}");
                }
                (left, *written) = (rest, written.wrapping_add(1));
            }
        }
        match rng.u8(..16) {
            0 => *paused = !*paused,
            1 => _ = partition.try_emit(&Event::User(vec![0; log_uniform(rng, 8 << 10)].into())),
            2 => _ = partition.try_emit(&Event::Watermark(0)),
            3 => gates[index].limit_in_flight(0, rng.bool().then(|| 1 + log_uniform(rng, 64 << 10))).unwrap(),
            4 => kept.clear(),
            _ => partition.flush(),
        }
        while !*paused && let Poll::Ready(item) = gates[index].try_next() {
            let Item::Records(records) = item.unwrap().unwrap() else { continue };
            for record in records.iter() {
                assert_eq!([record[0], record[record.len() - 1]], [*read; 2], "seed {seed}");
                *read = read.wrapping_add(1);
            }
            if rng.u8(..4) == 0 {
                kept.extend(records.iter().take(1).map(|record| records.keep(record)));
            }
        }
    }
    assert!(bursts > 0, "seed {seed}: there never was room");
}

#[test]
fn no_write_is_refused_inside_an_overdraft() {
    let _deadline = deadline();
    (0..150).for_each(run);
}

#[test]
#[ignore = "takes a minute"]
fn no_write_is_refused_inside_an_overdraft_on_many_more_seeds() {
    (150..5000).for_each(run);
}

#[test]
fn an_overdraft_takes_records_that_waste_most_of_each_buffer() {
    const OVERDRAFT_BYTES: usize = 64 << 10;
    let node = Node::builder().start().unwrap();
    let partition = node.partition("p").pool_bytes(60_000).overdraft_bytes(OVERDRAFT_BYTES);
    let (mut partition, mut bursts) = (partition.open().unwrap(), 0);
    while partition.has_room(0) {
        for len in [4500, 60].repeat(OVERDRAFT_BYTES / (4504 + 64)) {
            partition.try_write(0, &[0; 4500][..len]).unwrap();
        }
        bursts += 1;
    }
    assert!(bursts > 0);
}

#[test]
fn an_overdraft_takes_records_larger_than_any_gap_between_paused_subpartitions() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let partition = node.partition("p").subpartitions(1000).pool_bytes(0).overdraft_bytes(64 << 10);
    let mut partition = partition.open().unwrap();
    let even = (0..1000).step_by(2);
    let gate = even.fold(node.gate(), |gate, index| gate.channel(tidegate::Address::this_node(), "p", index));
    let mut gate = gate.open().unwrap();
    (0..1000).for_each(|index| partition.write(index, &[0; 4000]).unwrap());
    partition.emit(&Event::Watermark(0)).unwrap();
    let mut watermarks = 0;
    while watermarks < 500 {
        watermarks += usize::from(matches!(gate.next().unwrap(), Some(Item::Event { .. })));
    }
    assert!(gate.try_next().is_pending());
    let mut bursts = 0;
    for index in (0..1000).step_by(2) {
        if partition.has_room(index) {
            (0..3).for_each(|_| partition.try_write(index, &[0; 20_000]).unwrap());
            bursts += 1;
        }
    }
    assert!(bursts > 0);
}
