//! What a broadcast gets of a pool, and what subpartitions that have ended leave to the others.

use tidegate::{Barrier, Event, Gate, Node, Partition};
use tidegate_testkit::deadline;

use crate::common::fill;
use crate::local_gate;

const RECORD: [u8; 1020] = [7; 1020];

fn read_all(gate: &mut Gate) {
    while gate.try_next().map(Result::unwrap).is_ready() {}
}

/// Broadcasts until there is no room, and returns how many records that took.
fn fill_all(partition: &mut Partition) -> usize {
    let count = (0..).take_while(|_| partition.try_broadcast(&RECORD).is_ok()).count();
    partition.flush();
    count
}

#[test]
fn a_broadcast_to_a_thousand_gets_a_few_large_buffers() {
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(1000).open().unwrap();
    assert!((500..700).contains(&fill_all(&mut partition)));
    assert!(partition.metrics().subpartitions.iter().all(|subpartition| subpartition.buffers <= 5));
}

#[test]
fn a_broadcast_goes_on_while_consumers_stall_in_turn_and_their_subpartitions_are_ended() {
    let _deadline = deadline();
    for (count, pool_bytes, least_records) in [(13, None, 256), (60, None, 1), (13, Some(0), 1)] {
        let node = Node::builder().start().unwrap();
        let builder = node.partition("p").subpartitions(count);
        let mut partition =
            pool_bytes.into_iter().fold(builder, |it, bytes| it.pool_bytes(bytes)).open().unwrap();
        let mut gates = Vec::from_iter((0..count).map(|index| local_gate(&node, "p", index)));
        partition.emit(&Event::Idle).unwrap();
        gates.iter_mut().for_each(|gate| _ = gate.next().unwrap());
        for stalled in 0..count - 1 {
            while fill_all(&mut partition) > 0 {
                gates[stalled + 1..].iter_mut().for_each(read_all);
            }
            match stalled % 2 {
                0 => partition.fail_subpartition(stalled, "it has stalled").unwrap(),
                _ => partition.finish_subpartition(stalled).unwrap(),
            }
            let records = fill_all(&mut partition);
            assert!(
                records >= least_records,
                "{records} records after {stalled} of {count} in {pool_bytes:?}"
            );
            gates[stalled + 1..].iter_mut().for_each(read_all);
        }
    }
}

#[test]
fn no_promise_waits_for_the_consumer_of_a_subpartition_that_has_failed() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let partition = node.partition("p").subpartitions(4).pool_bytes(0).overdraft_bytes(64 << 10);
    let (mut partition, mut gate) = (partition.open().unwrap(), local_gate(&node, "p", 3));
    let barrier = |id| Event::Barrier(Barrier::new(id, 0).with_payload(vec![0; 16 << 10]));
    for id in 1..=3 {
        partition.try_emit(&barrier(id)).unwrap();
        gate.next().unwrap();
    }
    read_all(&mut gate);
    // These take the spare, and both blocks for overdrafts.
    fill(&mut partition, 0, 60_000);
    for stalled in 1..3 {
        assert!(partition.has_room(stalled));
        fill(&mut partition, stalled, 60_000);
    }
    (0..3).for_each(|stalled| partition.fail_subpartition(stalled, "it has stalled").unwrap());
    partition.try_emit(&barrier(4)).unwrap();
    drop(partition.try_reserve(3, 60_000).unwrap());
    assert!(partition.has_room(3));
}
