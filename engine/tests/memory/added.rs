//! What channels that are added to a running gate cost, while they are open and after they have ended.

use tidegate::{Address, Barrier, Event, Input, InputEvent, InputItem, Node};
use tidegate_testkit::{Process, Usage, deadline, role};

#[test]
fn added_channels_take_no_descriptors() {
    let _deadline = deadline();
    // In a process of its own, where no other test opens descriptors.
    if role().is_none() {
        return Process::spawn("count").succeed();
    }
    let descriptors = || Usage::own().descriptors();
    let node = Node::builder().start().unwrap();
    let mut gate = node.gate().open().unwrap();
    let before = descriptors();
    for subpartition in 0..2000 {
        gate.handle().add_channel(Address::this_node(), "idle", subpartition).unwrap();
    }
    assert!(gate.try_next().is_pending());
    assert_eq!(descriptors(), before);
}

#[test]
fn a_gate_and_its_states_stay_small_while_channels_come_and_go() {
    const BATCHES: usize = 30;
    const BATCH: usize = 100;
    let _deadline = deadline();
    let (node, here) = (Node::builder().start().unwrap(), Address::this_node());
    let mut steady = node.partition("steady").open().unwrap();
    let mut input = Input::builder(node.gate().channel(&here, "steady", 0).open().unwrap()).open().unwrap();
    let mut state_sizes = Vec::new();
    for batch in 0..BATCHES {
        let name = format!("{batch:02}");
        let mut partition = node.partition(&name).subpartitions(BATCH).open().unwrap();
        for subpartition in 0..BATCH {
            let channel = input.handle().add_channel(&here, &name, subpartition).unwrap();
            partition.write(subpartition, &channel.to_le_bytes()).unwrap();
        }
        let (finish, mut records) = (partition.finish(), 0);
        steady.emit(&Event::Barrier(Barrier::new(batch as u64, 0))).unwrap();
        let state = loop {
            match input.next().unwrap().unwrap() {
                InputItem::Records(run) => {
                    assert_eq!(Vec::from_iter(run.iter()), [run.channel().to_le_bytes()]);
                    records += 1;
                }
                InputItem::Event(InputEvent::Completed(checkpoint)) => break checkpoint.state().to_bytes(),
                InputItem::Event(_) => {}
            }
        };
        assert_eq!(records, BATCH, "the checkpoint did not wait for a channel");
        finish.wait().unwrap();
        state_sizes.push(state.len());
    }
    assert!(input.channels() <= 1025 + 2 * BATCH, "{} channels", input.channels());
    assert_eq!(state_sizes[BATCHES / 2], state_sizes[BATCHES - 1]);
    assert_eq!(input.handle().metrics().local_bytes, (BATCHES * BATCH * 12) as u64);
}
