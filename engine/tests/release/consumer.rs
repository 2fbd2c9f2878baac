//! The consumer's half, which also checks refusals and the producer's metrics.

use std::time::Duration;

use tidegate::{
    CheckpointMode, Error, ErrorKind, Event, Gate, Input, InputEvent, InputItem, Item, Node, Transport,
};

use crate::stream::{self, ALIGNMENT, Element, FAILURE, OVERTAKEN_RECORDS, SUBPARTITIONS};

pub fn run(node: &Node, address: &str, transport: Transport, producer_pid: u32) {
    let gate = |partition: &str| node.gate().channel(address, partition, 0).open().unwrap();
    let mut inspected = gate("inspected");
    assert!(matches!(inspected.next().unwrap(), Some(Item::Records(_))));

    metrics(node, address, transport, producer_pid);
    assert_eq!(refusal(node, address, "inspected", 0).kind(), ErrorKind::AlreadyConsumed);
    assert_eq!(refusal(node, address, "inspected", 1).kind(), ErrorKind::PartitionNotFound);
    records_and_events(node, address, transport);
    task_events(gate("task events"));
    overtaking_barrier(gate("unaligned"));
    failure(gate("failing"));
    cancellation(gate("cancelled"));
    assert_eq!(refusal(node, address, "failing", 0).kind(), ErrorKind::ProducerFailed);
    expect_end(inspected);
}

/// Reads the numbers below `count`, which were dealt to two subpartitions. Two channels read the second.
pub fn dealt_numbers(node: &Node, address: &str, count: usize) {
    let mut next = [0, 1, 1];
    let mut gate =
        next.iter().fold(node.gate(), |gate, &index| gate.channel(address, "lines", index)).open().unwrap();
    while let Some(item) = gate.next().unwrap() {
        let Item::Records(records) = item else { continue };
        let next = &mut next[records.channel()];
        for record in records {
            assert_eq!(record, next.to_string().as_bytes());
            *next += 2;
        }
    }
    assert_eq!(next, [count, count + 1, count + 1]);
}

pub fn is_denied(node: &Node, address: &str) {
    assert_eq!(refusal(node, address, "inspected", 0).kind(), ErrorKind::Denied);
    assert_eq!(node.inspect(address).unwrap_err().kind(), ErrorKind::Denied);
}

fn refusal(node: &Node, address: &str, partition: &str, subpartition: usize) -> Error {
    node.gate().channel(address, partition, subpartition).open().unwrap().next().unwrap_err()
}

fn expect_end(mut gate: Gate) {
    assert!(matches!(gate.next().unwrap(), Some(Item::Event { event: Event::End, .. })));
    assert!(gate.next().unwrap().is_none());
}

fn metrics(node: &Node, address: &str, transport: Transport, producer_pid: u32) {
    let snapshot = node.inspect(address).unwrap();
    assert_eq!((snapshot.pid, &snapshot.addresses[..]), (producer_pid, &[address.to_owned()][..]));
    let partition = snapshot.partitions.iter().find(|partition| partition.name == "inspected").unwrap();
    assert!(0 < partition.pool_bytes && partition.pool_bytes <= snapshot.used_bytes, "{snapshot:?}");
    assert!(snapshot.used_bytes <= snapshot.budget_bytes, "{snapshot:?}");
    let [only] = &partition.subpartitions[..] else { panic!("{snapshot:?}") };
    assert_eq!((only.records, only.bytes, only.transport), (1, 8, Some(transport)));
    assert_eq!(only.backpressured, Duration::ZERO);
}

fn records_and_events(node: &Node, address: &str, transport: Transport) {
    let builder = (0..SUBPARTITIONS).fold(node.gate(), |gate, index| gate.channel(address, "stream", index));
    let mut gate = builder.open().unwrap();
    let mut expected = stream::elements();
    expected.push(Element::Event(Event::End));
    let mut positions = [0; SUBPARTITIONS];
    let mut expect = |channel: usize, element| {
        let position = &mut positions[channel];
        assert!(expected[*position] == element, "element {position} of channel {channel} differs");
        *position += 1;
    };
    while let Some(item) = gate.next().unwrap() {
        match item {
            Item::Event { channel, event } => expect(channel, Element::Event(event)),
            Item::Records(records) => {
                for (timestamp, bytes) in records.timestamped() {
                    assert!(bytes.as_ptr().addr().is_multiple_of(ALIGNMENT));
                    expect(records.channel(), Element::Record { timestamp, bytes: bytes.to_vec() });
                }
            }
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(positions, [expected.len(); SUBPARTITIONS]);
    assert!(gate.metrics().channels.iter().all(|channel| channel.transport == Some(transport)));
}

fn task_events(gate: Gate) {
    stream::task_events().iter().for_each(|payload| gate.handle().send_task_event(0, payload).unwrap());
    expect_end(gate);
}

/// With records held, only the barrier's announcement can start the checkpoint.
fn overtaking_barrier(gate: Gate) {
    let mut input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1).open().unwrap();
    input.hold_records(true);
    let mut next_event = || match input.next().unwrap() {
        Some(InputItem::Event(event)) => event,
        other => panic!("{other:?}"),
    };
    assert_eq!(next_event(), InputEvent::Snapshot(stream::barrier()));
    let InputEvent::Completed(checkpoint) = next_event() else { panic!("the checkpoint did not complete") };
    assert_eq!(checkpoint.state().records(), OVERTAKEN_RECORDS);
    input.hold_records(false);
    while input.next().unwrap().is_some() {}
}

fn failure(mut gate: Gate) {
    gate.handle().send_task_event(0, b"the channel is open").unwrap();
    let Some(Item::Records(records)) = gate.next().unwrap() else { panic!("the last record is missing") };
    assert_eq!(Vec::from_iter(records), [b"last words"]);
    let error = gate.next().unwrap_err();
    assert_eq!((error.kind(), error.reason()), (ErrorKind::ProducerFailed, Some(FAILURE)));
}

fn cancellation(mut gate: Gate) {
    assert!(matches!(gate.next().unwrap(), Some(Item::Records(_))));
    gate.cancel(0).unwrap();
}
