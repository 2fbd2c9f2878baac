//! What gates hold of their node's floating credit, on real connections. The protocol's own tests
//! cover speed, on a virtual clock.

use std::time::Duration;

use tidegate::{ChannelMetrics, ErrorKind, Gate, Item, Node, Partition};
use tidegate_testkit::{deadline, until};

use crate::common::{Pair, Via, fill};

const MIN_WINDOW_BYTES: u64 = 6 << 10;

/// Waits until the gate's first channel is in the state that `reached` describes.
fn await_channel(gate: &Gate, reached: impl Fn(&ChannelMetrics) -> bool) -> ChannelMetrics {
    loop {
        let channel = gate.metrics().channels.swap_remove(0);
        if reached(&channel) {
            return channel;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A full partition, and a gate that has not read from it.
fn stalled(pair: &Pair, name: &str) -> (Partition, Gate) {
    let mut partition = pair.producer.partition(name).open().unwrap();
    fill(&mut partition, 0, 1020);
    partition.flush();
    (partition, pair.gate(name, 1))
}

#[test]
fn the_metrics_name_the_gates_that_hold_credit_and_receive_buffers() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Uring));
    let _idle = (pair.producer.partition("idle").open().unwrap(), pair.gate("idle", 1));
    let (_partition, gate) = stalled(&pair, "stalled");
    let channel =
        await_channel(&gate, |channel| channel.queued_bytes > 100_000 && channel.receive_buffers > 0);
    assert!(channel.borrowed_bytes + MIN_WINDOW_BYTES >= channel.queued_bytes);
    let gates = pair.consumer.metrics().gates;
    let holders = Vec::from_iter(gates.iter().map(|gate| (gate.name.as_str(), gate.borrowed_bytes > 0)));
    assert_eq!(holders, [("idle", false), ("stalled", true)]);
}

#[test]
fn a_latecomer_gets_whole_buffers_beside_ten_stalled_gates() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Uring));
    let gates = Vec::from_iter((0..=10).map(|index| {
        let (partition, gate) = stalled(&pair, &index.to_string());
        await_channel(&gate, |channel| channel.queued_bytes > 100_000);
        (partition, gate)
    }));
    assert!(gates.iter().map(|(_, gate)| gate.metrics().borrowed_bytes).sum::<u64>() <= 4 << 20);
}

#[test]
fn credit_and_receive_buffers_follow_the_budget_as_it_frees_up() {
    for via in [Via::Uring, Via::Poll] {
        let (_deadline, pair) = (deadline(), Pair::with(via, |node| node.memory_budget_bytes(16 << 20)));
        let _first = pair.producer.partition("first").open().unwrap();
        let unknown = (1..2048)
            .fold(pair.consumer.gate().channel(&pair.address, "first", 0), |gate, index| {
                gate.unknown_channel("later", index)
            });
        let unknown = unknown.open().unwrap();
        await_channel(&unknown, |channel| channel.transport.is_some());
        drop(unknown);
        until(|| pair.consumer.metrics().used_bytes <= 4 << 20);
        let (_partition, gate) = stalled(&pair, "next");
        await_channel(&gate, |channel| channel.borrowed_bytes > 100_000 && channel.receive_buffers > 0);
    }
}

#[test]
fn a_channel_that_falls_idle_goes_back_to_its_minimum() {
    let _deadline = deadline();
    let pair = Pair::new(Via::Uring);
    let (partition, mut gate) = stalled(&pair, "p");
    let mut unread = partition.metrics().subpartitions[0].records as usize;
    while unread > 0 {
        let Some(Item::Records(records)) = gate.next().unwrap() else { panic!("the stream ended") };
        unread -= records.count();
    }
    assert!(gate.try_next().is_pending());
    await_channel(&gate, |channel| channel.borrowed_bytes < MIN_WINDOW_BYTES);
}

#[test]
fn the_setting_caps_a_window() {
    const MOST_BYTES: u64 = 20_000;
    let _deadline = deadline();
    let too_small = Node::builder().max_window_bytes(MIN_WINDOW_BYTES as usize - 1).start();
    assert_eq!(too_small.unwrap_err().kind(), ErrorKind::InvalidArgument);

    let pair = Pair::with(Via::Uring, |node| node.max_window_bytes(MOST_BYTES as usize));
    let (partition, mut gate) = stalled(&pair, "p");
    let _finish = partition.finish();
    while gate.next().unwrap().is_some() {
        let channel = gate.metrics().channels.swap_remove(0);
        assert!(channel.borrowed_bytes + MIN_WINDOW_BYTES <= MOST_BYTES, "{channel:?}");
    }
}
