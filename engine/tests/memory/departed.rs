//! What a store keeps of consumers that have left.

use tidegate::{Address, Item, Node};
use tidegate_testkit::{Process, Usage, deadline, role, until};

use crate::common::gate;

#[test]
fn stored_consumers_that_leave_while_others_stay_leave_no_descriptor_open() {
    let _deadline = deadline();
    // In a process of its own, where no other test opens descriptors.
    if role().is_none() {
        return Process::spawn("count").succeed();
    }
    let descriptors = || Usage::own().descriptors();
    let (folder, node) = (tempfile::tempdir().unwrap(), Node::builder().start().unwrap());
    let mut partition = node.partition("p").store(folder.path()).open().unwrap();
    partition.write(0, b"record").unwrap();
    partition.flush();
    let join = |_| {
        let mut gate = gate(&node, &Address::this_node(), "p", 1);
        assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
        gate
    };
    let churn = || {
        // The last of them opens a pool, which then has rings for all that follow.
        let (_staying, before) = (Vec::from_iter((0..32).map(join)), descriptors());
        (0..30).map(join).for_each(drop);
        until(|| descriptors() <= before + 5);
    };
    // First they are live, and then they read the files.
    churn();
    partition.finish().wait().unwrap();
    until(|| node.stored("p").unwrap().metrics().consumers == 0);
    churn();
}
