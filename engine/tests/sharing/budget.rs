//! What idle, stalled and finished partitions leave to a healthy one.

use tidegate::{Item, Node, Partition};
use tidegate_testkit::{deadline, until};

use crate::common::{Pair, Via, drain, fill};
use crate::{depth_when_read, local_gate};

const RECORD_BYTES: usize = 1020;
/// The records that a partition queues on a node of its own, less a margin.
const FULL_DEPTH: usize = 3500;

fn open_many(node: &Node, count: usize) -> Vec<Partition> {
    Vec::from_iter((0..count).map(|index| node.partition(index.to_string()).open().unwrap()))
}

#[test]
fn idle_partitions_leave_a_busy_one_its_whole_pool() {
    let node = Node::builder().start().unwrap();
    let _idle = open_many(&node, 100);
    assert!(fill(&mut node.partition("busy").open().unwrap(), 0, RECORD_BYTES) >= FULL_DEPTH);
}

#[test]
fn a_latecomer_gets_a_share_beside_stalled_partitions_and_all_once_they_are_gone() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut stalled = open_many(&node, 200);
    stalled.iter_mut().for_each(|partition| _ = fill(partition, 0, RECORD_BYTES));
    let (mut late, mut gate) = (node.partition("late").open().unwrap(), local_gate(&node, "late", 0));
    let depth = depth_when_read(&mut late, 0, &mut gate, RECORD_BYTES);
    assert!((FULL_DEPTH / 8..FULL_DEPTH).contains(&depth), "{depth}");
    drop(stalled);
    until(|| node.metrics().used_bytes <= 8 << 20);
    assert!(depth_when_read(&mut late, 0, &mut gate, RECORD_BYTES) >= FULL_DEPTH);
}

#[test]
fn records_kept_from_finished_partitions_leave_the_next_its_whole_pool() {
    let _deadline = deadline();
    for via in [Via::Thread, Via::Shm] {
        let (pair, mut kept) = (Pair::new(via), Vec::new());
        for (index, mut partition) in open_many(&pair.producer, 60).into_iter().enumerate() {
            fill(&mut partition, 0, RECORD_BYTES);
            let (finish, mut gate) = (partition.finish(), pair.gate(&index.to_string(), 1));
            let Ok(Some(Item::Records(records))) = gate.next() else { panic!("no record came") };
            kept.push(records.keep(&records.iter().next().unwrap()[..1]));
            while gate.next().unwrap().is_some() {}
            finish.wait().unwrap();
        }
        let metrics = pair.producer.metrics();
        let holders = &metrics.partitions;
        assert!(
            !holders.is_empty()
                && holders.iter().all(|it| it.finished && it.subpartitions[0].kept_buffers == 1)
        );
        // Those that nobody keeps leave once the control thread has heard that their channels are closed.
        let listed_bytes: u64 = holders.iter().map(|holder| holder.charged_bytes).sum();
        until(|| pair.producer.metrics().used_bytes <= listed_bytes);
        let (mut next, mut gate) = (pair.producer.partition("next").open().unwrap(), pair.gate("next", 1));
        let depth = depth_when_read(&mut next, 0, &mut gate, RECORD_BYTES);
        assert!(depth >= FULL_DEPTH * 3 / 4, "{depth}");
        assert!(kept.iter().all(|byte| **byte == [7]));
        let finish = next.finish();
        drain(&mut gate);
        finish.wait().unwrap();
        drop(kept);
        assert!(pair.producer.metrics().partitions.is_empty());
    }
}
