//! What building a union costs, and what its ended members give back.

use tidegate::{Address, Event, Gate, Item, Node};
use tidegate_testkit::{Process, Usage, deadline, role, until};

use crate::counting::allocated_bytes;

#[test]
fn building_a_union_two_at_a_time_is_not_quadratic() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    for prepend in [false, true] {
        let cost = |count: usize| {
            let open = |index: usize| node.gate().unknown_channel(index.to_string(), 0).open().unwrap();
            let (gates, mut union) = (Vec::from_iter((0..count).map(open)), None);
            let join =
                |union, gate| Gate::union(if prepend { [gate, union] } else { [union, gate] }).unwrap();
            let bytes = allocated_bytes(|| union = gates.into_iter().reduce(join));
            let last = if prepend { 0 } else { count - 1 };
            assert_eq!(union.unwrap().metrics().channels[last].partition, (count - 1).to_string());
            bytes
        };
        let (few, many) = (cost(32), cost(128));
        assert!(many < 6 * few, "four times the gates took {many} bytes, against {few}");
    }
}

#[test]
fn ended_members_and_added_channels_leave_no_descriptor_open() {
    let _deadline = deadline();
    // In a process of its own, where no other test opens descriptors.
    if role().is_none() {
        return Process::spawn("count").succeed();
    }
    let descriptors = || Usage::own().descriptors();
    let (node, here) = (Node::builder().start().unwrap(), Address::this_node());
    let mut union = node.gate().unknown_channel("stays open", 0).open().unwrap();
    let (_ready, mut handles, before) = (union.readiness_fd().unwrap(), Vec::new(), descriptors());
    for index in 1..=100 {
        let name = index.to_string();
        if index % 2 == 0 {
            let member = node.gate().channel(&here, &name, 0).open().unwrap();
            handles.push(member.handle());
            union = Gate::union([union, member]).unwrap();
        } else {
            union.handle().add_channel(&here, &name, 0).unwrap();
        }
        let finish = node.partition(name).pool_bytes(0).open().unwrap().finish();
        assert!(
            matches!(union.next(), Ok(Some(Item::Event { channel, event: Event::End })) if channel == index)
        );
        finish.wait().unwrap();
    }
    // The node's threads close the last ones, and open a few of their own.
    until(|| descriptors() <= before + 8);
}
