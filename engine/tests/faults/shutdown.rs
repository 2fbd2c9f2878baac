//! Ends that are in order: late and missing partners, finishing, leaving and shutting down.

use std::thread::scope;
use std::time::Duration;

use futures_executor::block_on;
use tidegate::{Address, ErrorKind, Item};
use tidegate_testkit::{Process, role, say};

use crate::common::{Pair, Via, first_error, gate};
use crate::support::net::Port;
use crate::support::stream::{Stream, read_all};
use crate::support::{
    APART, assert_error, await_backpressure, await_consumers, each, exchange, scaled, via_named,
};

fn stream() -> Stream {
    Stream::new(4, 10_000)
}

#[test]
fn the_consumer_may_come_before_the_partition_and_before_its_node() {
    each(APART, |via| {
        let (port, consumer) = (Port::reserve(), via.builder().start().unwrap());
        let (address, moment) = (port.address(via).parse().unwrap(), Duration::from_millis(50));
        let mut gate = gate(&consumer, &address, "p", 1);
        assert!(gate.next_timeout(moment).is_pending());
        let producer = via.builder().listen(&address).start().unwrap();
        exchange(&producer, &consumer, &address);
        assert!(gate.next_timeout(moment).is_pending());
        let mut partition = producer.partition("p").open().unwrap();
        stream().write(&mut partition, 0, 10).unwrap();
        let finish = partition.finish();
        assert_eq!(stream().read(&mut gate).unwrap(), 10);
        finish.wait().unwrap();
    });
}

#[test]
fn a_partition_may_open_in_the_midst_of_its_requests() {
    each([Via::Thread, Via::Shm, Via::Poll], |via| {
        let pair = Pair::new(via);
        for round in 0..scaled(30, 300) {
            let mut gate = pair.gate(&round.to_string(), 100);
            let partition = pair.producer.partition(round.to_string()).subpartitions(100).pool_bytes(0);
            let finish = partition.open().unwrap().finish();
            assert_eq!(read_all(&mut gate, |_| stream()), [0; 100]);
            finish.wait().unwrap();
        }
    });
}

#[test]
fn never_registered_already_consumed_and_failed_are_three_errors() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let finish = pair.producer.partition("read").open().unwrap().finish();
        assert_eq!(stream().read(&mut pair.gate("read", 1)).unwrap(), 0);
        finish.wait().unwrap();
        drop(pair.producer.partition("failed").open().unwrap().fail("no input"));

        let missing = pair.consumer.gate().channel(&pair.address, "missing", 0);
        let error = first_error(&mut missing.request_timeout(Duration::from_millis(50)).open().unwrap());
        assert_error(&error, ErrorKind::PartitionNotFound, &["\"missing\" was not registered"]);
        assert_error(&first_error(&mut pair.gate("read", 1)), ErrorKind::AlreadyConsumed, &["\"read\""]);
        let error = first_error(&mut pair.gate("failed", 1));
        assert_eq!(error.reason(), Some("no input"));
    });
}

#[test]
fn a_slow_reader_gets_everything_from_a_producer_that_waits_and_exits() {
    if let Some(role) = role() {
        let node = via_named(&role[0]).listening().start().unwrap();
        let mut partition = node.partition("p").open().unwrap();
        stream().write(&mut partition, 0, 600).unwrap();
        let mut finish = partition.finish();
        let early = finish.wait_timeout(Duration::from_millis(20)).unwrap_err();
        assert_error(&early, ErrorKind::TimedOut, &[]);
        say(&node.addresses()[0]);
        match &*role[1] {
            "finish" => finish.wait().unwrap(),
            _ => node.shutdown_timeout(Duration::MAX).unwrap(),
        }
        std::process::exit(0);
    }
    each(APART.into_iter().flat_map(|via| [(via, "finish"), (via, "shutdown")]), |(via, wait)| {
        let (node, mut producer) =
            (via.builder().start().unwrap(), Process::spawn(format!("{via:?} {wait}")));
        let (mut gate, mut got) = (gate(&node, &producer.hear().parse().unwrap(), "p", 1), stream());
        for count in (0..600).step_by(30) {
            got.read_to(&mut gate, count).unwrap();
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(got.read(&mut gate).unwrap(), 600);
        producer.succeed();
    });
}

#[test]
fn a_shutdown_that_runs_out_of_time_names_the_partition_and_never_looks_finished() {
    each(APART, |via| {
        let pair = Pair::new(via);
        let (mut partition, mut gate) =
            (pair.producer.partition("slow").open().unwrap(), pair.gate("slow", 1));
        let mut got = stream();
        stream().write(&mut partition, 0, 500).unwrap();
        got.read_to(&mut gate, 1).unwrap();
        let error = pair.producer.shutdown_timeout(Duration::from_millis(20)).unwrap_err();
        assert_error(&error, ErrorKind::TimedOut, &["\"slow\""]);
        let again = pair.producer.shutdown_timeout(Duration::MAX).unwrap_err();
        assert_error(&again, ErrorKind::TimedOut, &["\"slow\""]);
        assert_error(&partition.finish().wait().unwrap_err(), ErrorKind::Shutdown, &[]);
        assert_error(&got.read(&mut gate).unwrap_err(), ErrorKind::PeerLost, &["shut down"]);
        assert_error(&pair.producer.partition("late").open().unwrap_err(), ErrorKind::Shutdown, &[]);
    });
}

#[test]
fn a_kept_record_outlives_its_gate_and_its_node_while_the_producer_writes_on() {
    each(Via::ALL, |via| {
        let Pair { producer, consumer, address, .. } = Pair::new(via);
        let mut partition = producer.partition("p").subpartitions(2).pool_bytes(512 << 10).open().unwrap();
        stream().write(&mut partition, 0, 1).unwrap();
        let mut gate = gate(&consumer, &address, "p", 1);
        let Some(Item::Records(mut records)) = gate.next().unwrap() else { panic!() };
        let record = records.next().unwrap();
        let kept = records.keep(record);
        assert_eq!(kept.as_ptr(), record.as_ptr(), "a copy would prove nothing");
        drop((gate, consumer));

        let mut other = producer.gate().channel(Address::this_node(), "p", 1).open().unwrap();
        scope(|scope| {
            scope.spawn(|| Stream::new(5, 10_000).read(&mut other).unwrap());
            Stream::new(6, 10_000).flood(&mut partition, 0);
            Stream::new(5, 10_000).write(&mut partition, 1, 2000).unwrap();
            partition.finish().wait().unwrap_err();
        });
        drop((other, producer));
        stream().check(&kept);
    });
}

#[derive(Clone, Copy, Debug)]
enum Exit {
    Gate,
    ConsumerNode,
    ProducerNode,
}

#[test]
fn a_blocked_writer_returns_when_its_reader_leaves_or_a_node_shuts_down() {
    each(Via::ALL, |via| {
        let exits = [Exit::Gate, Exit::ConsumerNode, Exit::ProducerNode];
        for (exit, is_async) in exits.into_iter().flat_map(|exit| [(exit, false), (exit, true)]) {
            let pair = Pair::with(via, |node| node.memory_budget_bytes(4 << 20));
            let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
            let error = scope(|scope| {
                let writer = scope.spawn(|| {
                    let mut sent = stream();
                    let write = || match is_async {
                        true => block_on(partition.write_async(0, sent.next())),
                        false => partition.write(0, sent.next()),
                    };
                    std::iter::repeat_with(write).find_map(Result::err).unwrap()
                });
                stream().read_to(&mut gate, 1).unwrap();
                await_backpressure(&pair.producer);
                match exit {
                    Exit::Gate => gate.cancel(0).unwrap(),
                    Exit::ConsumerNode => pair.consumer.shutdown(),
                    Exit::ProducerNode => pair.producer.shutdown(),
                }
                writer.join().unwrap()
            });
            let kind = match (exit, via) {
                (Exit::ProducerNode, _) | (Exit::ConsumerNode, Via::Thread) => ErrorKind::Shutdown,
                (Exit::Gate, _) | (Exit::ConsumerNode, Via::Shm) => ErrorKind::Cancelled,
                (Exit::ConsumerNode, _) => ErrorKind::PeerLost,
            };
            assert_error(&error, kind, &[]);
        }
    });
}

#[test]
fn a_node_that_shuts_down_withdraws_the_requests_that_still_wait() {
    each(APART, |via| {
        let pair = Pair::new(via);
        let _waiting = pair.gate("late", 1);
        // A local gate that is open holds the connection, even once its node is gone.
        let (mut first, mut open) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        stream().write(&mut first, 0, 1).unwrap();
        stream().read_to(&mut open, 1).unwrap();
        pair.consumer.shutdown();

        let successor = via.builder().start().unwrap();
        exchange(&pair.producer, &successor, &pair.address);
        let late = pair.producer.partition("late").open().unwrap();
        let mut gate = gate(&successor, &pair.address, "late", 1);
        await_consumers(&late);
        let finish = late.finish();
        assert_eq!(stream().read(&mut gate).unwrap(), 0);
        finish.wait().unwrap();
    });
}
