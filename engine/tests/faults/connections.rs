//! Several connections to one peer.

use std::thread::scope;

use tidegate::{ErrorKind, Node, Transport};
use tidegate_testkit::until;

use crate::common::{Got, Via, await_open, drain, gate};
use crate::support::proxy::Proxy;
use crate::support::stream::{Stream, read_all};
use crate::support::{await_consumers, deadline, each, exchange};

#[test]
fn channels_are_spread_over_as_many_connections_as_either_node_asks_for() {
    each(
        [(Via::Uring, 4, 1), (Via::Uring, 1, 4), (Via::Poll, 4, 2), (Via::CallerDriven, 2, 4)],
        |(via, its, own)| {
            let threads = if via == Via::CallerDriven { 1 } else { 2 };
            let producer = via.listening().connections(its).io_threads(threads).start().unwrap();
            let consumer = via.builder().connections(own).io_threads(threads).start().unwrap();
            let proxy = Proxy::new(&producer.addresses()[0]);
            let mut partition = producer.partition("p").subpartitions(8).open().unwrap();
            let mut gate = gate(&consumer, &proxy.address, "p", 8);
            scope(|scope| {
                scope.spawn(move || {
                    let mut streams = Vec::from_iter((0..8).map(|channel| Stream::new(channel, 4000)));
                    (0..800).for_each(|turn| streams[turn % 8].write(&mut partition, turn % 8, 1).unwrap());
                    partition.finish().wait().unwrap();
                });
                assert_eq!(read_all(&mut gate, |channel| Stream::new(channel, 4000)), [100; 8]);
            });
            let carried = Vec::from_iter(proxy.seen().iter().map(Vec::len));
            assert!(carried.len() == 4 && carried.iter().all(|&bytes| bytes > 300_000), "{carried:?}");
        },
    );
}

#[test]
fn a_lost_connection_fails_its_own_channels_and_is_replaced_for_the_next_gate() {
    each([0, 2], |lost| {
        let producer = Via::Uring.listening().start().unwrap();
        let consumer = Node::builder().connections(3).start().unwrap();
        let proxy = Proxy::new(&producer.addresses()[0]);
        let mut partition = producer.partition("p").subpartitions(3).open().unwrap();
        let mut gate = gate(&consumer, &proxy.address, "p", 3);
        await_consumers(&partition);
        await_open(&gate);
        proxy.cut(lost);
        until(|| [&producer, &consumer].iter().all(|node| node.metrics().connections == 2));
        partition.broadcast(b"after").unwrap();
        let _finish = partition.finish();
        let got = drain(&mut gate);
        let count = |expected: &[Got]| got.iter().filter(|got| *got == expected).count();
        assert_eq!(count(&[Got::Error(ErrorKind::PeerLost)]), 1, "{got:?}");
        assert_eq!(count(&[Got::record("after"), Got::END]), 2, "{got:?}");

        exchange(&producer, &consumer, &proxy.address);
        until(|| consumer.metrics().connections == 3);
    });
}

#[test]
fn shared_memory_needs_no_more_than_one() {
    let _deadline = deadline();
    let [producer, consumer] =
        [(); 2].map(|()| Node::builder().listen("127.0.0.1:0").connections(4).start().unwrap());
    assert_eq!(exchange(&producer, &consumer, &producer.addresses()[0]), Transport::Shm);
    assert_eq!(consumer.metrics().connections, 0);
    assert_eq!(Node::builder().connections(65).start().unwrap_err().kind(), ErrorKind::InvalidArgument);
}
