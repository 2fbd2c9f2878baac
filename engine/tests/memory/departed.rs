//! What a store keeps of consumers that have left.

use tidegate::{Address, Item, Node};

use crate::common::{Child, child_role, deadline, gate};

#[test]
fn stored_consumers_that_leave_while_others_stay_leave_no_descriptor_open() {
    let _deadline = deadline();
    // In a process of its own, where no other test opens descriptors.
    if child_role().is_none() {
        return assert!(Child::spawn("count").wait().success());
    }
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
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
        while descriptors() > before + 5 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    };
    // First they are live, and then they read the files.
    churn();
    partition.finish().wait().unwrap();
    while node.stored("p").unwrap().metrics().consumers > 0 {
        std::thread::yield_now();
    }
    churn();
}
