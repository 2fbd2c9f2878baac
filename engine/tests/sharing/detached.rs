//! A detached claim holds one buffer, and costs its partition nothing else.

use tidegate::Node;
use tidegate_testkit::deadline;

use crate::common::{Got, drain};
use crate::{depth_when_read, local_gate};

#[test]
fn a_detached_claim_never_arrives_and_never_changes() {
    let _deadline = deadline();
    for len in [8, 1 << 20] {
        let node = Node::builder().start().unwrap();
        let mut partition = node.partition("p").max_reserve_bytes(1 << 20).open().unwrap();
        let mut gate = local_gate(&node, "p", 0);
        partition.write(0, "before").unwrap();
        let mut claim = partition.reserve(0, len).unwrap();
        claim.fill(0xee);
        let address = claim.as_ptr();
        let detached = claim.detach().unwrap();
        crate::read(&mut gate, 1);
        depth_when_read(&mut partition, 0, &mut gate, 1020);
        partition.write(0, "after").unwrap();
        let finish = partition.finish();
        assert_eq!(drain(&mut gate)[0].iter().filter(|got| matches!(got, Got::Record(..))).count(), 1);
        finish.wait().unwrap();
        drop((gate, node));
        assert_eq!((detached.as_ptr(), &detached[..]), (address, &vec![0xee; len][..]));
    }
}

#[test]
fn one_claim_is_detached_at_a_time_and_its_buffer_comes_back() {
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").open().unwrap();
    for _ in 0..1000 {
        let _detached = partition.try_reserve(0, 60_000).unwrap().detach().unwrap();
        assert!(!partition.try_reserve(0, 8).unwrap().can_detach());
    }
}

#[test]
fn the_memory_that_guarantees_progress_is_never_detached() {
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").pool_bytes(0).open().unwrap();
    for len in [8, 60_000] {
        assert!(partition.try_reserve(0, len).unwrap().detach().is_none());
    }
}
