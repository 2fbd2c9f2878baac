//! How subpartitions share a pool, and partitions a budget. No test here needs a clock: each counts
//! what a writer may queue.

mod broadcast;
mod budget;
#[path = "../common/mod.rs"]
mod common;
mod credit;
mod detached;
mod overdraft;
mod siblings;

use tidegate::{Address, Gate, Item, Node, Partition};

use common::fill;

fn local_gate(node: &Node, partition: &str, subpartition: usize) -> Gate {
    node.gate().channel(Address::this_node(), partition, subpartition).open().unwrap()
}

/// Reads `count` records, and releases their buffers.
fn read(gate: &mut Gate, mut count: usize) {
    while count > 0 {
        if let Item::Records(records) = gate.next().unwrap().unwrap() {
            count -= records.count();
        }
    }
    assert!(gate.try_next().is_pending());
}

/// The records that `subpartition` queues once `gate` has drained it a few times.
fn depth_when_read(partition: &mut Partition, subpartition: usize, gate: &mut Gate, len: usize) -> usize {
    let mut round = |_| {
        let count = fill(partition, subpartition, len);
        partition.flush();
        read(gate, count);
        count
    };
    (0..40).map(&mut round).fold(0, |_, count| count)
}
