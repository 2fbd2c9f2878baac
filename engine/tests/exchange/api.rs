//! What callers may rely on in the public types.

use tidegate_testkit::deadline;

use tidegate::*;

const fn shared<T: Send + Sync + std::fmt::Debug>() {}
const fn sent<T: Send + std::fmt::Debug>() {}

// Losing one of these would break callers, so it must not compile.
const _: () = {
    shared::<(Node, NodeBuilder, PartitionBuilder, GateBuilder, GateHandle, Address, Error)>();
    shared::<(Partition, Finish, PartitionSink<Bytes>, Gate, GateStream, Message, Item<'_>)>();
    shared::<(Input, InputBuilder, InputItem<'_>, InputState, Checkpoint, NodeMetrics)>();
    sent::<Claim<'_>>();
};

// The futures and iterators have no names, so their values are checked.
const _: fn(&mut Partition, &mut Gate, Records<'_>) = |partition, gate, records| {
    fn send(_: impl Send) {}
    send(partition.write_async(0, b""));
    send(partition.broadcast_async(b""));
    send(partition.reserve_async(0, 0));
    send(partition.emit_async(&Event::Idle));
    send(partition.room_async(0));
    send(gate.next_async());
    send(records.timestamped());
};

#[test]
fn a_barrier_is_refused_for_one_subpartition() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(2).open().unwrap();
    let error = partition.emit_to(0, &Event::Barrier(Barrier::new(1, 0))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_channel_that_is_not_there_is_an_error() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut gate = node.gate().unknown_channel("p", 0).open().unwrap();
    let located = gate.handle().locate(1, Address::this_node());
    for outcome in [gate.pause(1), gate.resume(1), gate.cancel(1), gate.limit_in_flight(1, None), located] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("no channel 1"), "{error}");
    }
    assert!(!Input::builder(gate).open().unwrap().is_aligning(1));
}

#[test]
fn an_error_keeps_its_operating_system_cause() {
    use std::error::Error as _;

    let error = tidegate::Node::builder().listen("shm:///no/such/folder/socket").start().unwrap_err();
    let cause = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
    assert!("no port".parse::<tidegate::Address>().unwrap_err().source().is_none());
}
