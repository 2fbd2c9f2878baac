//! The budget holds, and never starves a channel that it has admitted.

use std::thread::scope;

use tidegate::{ErrorKind, Event, Item, Node, Partition};
use tidegate_testkit::{Usage, report, until};

use crate::common::{Got, Pair, Via, drain, first_error, gate, pattern};
use crate::support::process::{isolated, limit_descriptors};
use crate::support::stream::{Stream, read_all};
use crate::support::{APART, assert_error, await_consumers, each, exchange, is_full, scaled};

#[test]
fn sixty_four_producers_reach_sixty_four_consumers_on_the_defaults() {
    isolated(&[], Via::ALL, |via| {
        limit_descriptors(1024);
        let (pair, count) = (&Pair::new(via), scaled(3, 50));
        let stream = |producer: usize, consumer: usize| Stream::new(producer * 64 + consumer, 4000);
        scope(|scope| {
            for task in 0..64 {
                scope.spawn(move || {
                    let mut partition =
                        pair.producer.partition(task.to_string()).subpartitions(64).open().unwrap();
                    let mut streams = Vec::from_iter((0..64).map(|consumer| stream(task, consumer)));
                    for turn in 0..64 * count as usize {
                        partition.write_round_robin(streams[turn % 64].next()).unwrap();
                    }
                    partition.finish().wait().unwrap();
                });
                scope.spawn(move || {
                    let channels = (0..64).fold(pair.consumer.gate(), |gate, producer| {
                        gate.channel(&pair.address, producer.to_string(), task)
                    });
                    let counts = read_all(&mut channels.open().unwrap(), |producer| stream(producer, task));
                    assert_eq!(counts, [count; 64]);
                });
            }
        });
    });
}

#[test]
fn too_small_a_budget_refuses_to_open_and_says_what_is_missing() {
    each(Via::ALL, |via| {
        let pair = Pair::with(via, |node| node.memory_budget_bytes(512 << 10));
        let error = pair.producer.partition("p").subpartitions(64).open().unwrap_err();
        assert_error(&error, ErrorKind::Budget, &["\"p\"", "needs ", "only 491520 ", "memory_budget_bytes"]);
        let gate = (0..65).fold(pair.consumer.gate(), |gate, index| gate.unknown_channel("p", index));
        let words = ["needs 532480 bytes", "only 524288 ", "memory_budget_bytes"];
        assert_error(&gate.open().unwrap_err(), ErrorKind::Budget, &words);
        assert_eq!(pair.producer.metrics().used_bytes + pair.consumer.metrics().used_bytes, 0);
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

/// Opens greedy partitions until one is refused.
fn take_all_memory(node: &Node, prefix: &str) -> Vec<Partition> {
    let open = |index| node.partition(format!("{prefix}{index}")).pool_bytes(1 << 30).open();
    let refused = |error: &_| assert_error(error, ErrorKind::Budget, &[]);
    (0..).map_while(|index: usize| open(index).inspect_err(refused).ok()).collect()
}

#[test]
fn consumers_still_open_after_producers_have_taken_all_that_they_can() {
    each(Via::ALL, |via| {
        let pair = Pair::with(via, |node| node.memory_budget_bytes(4 << 20));
        let partitions = take_all_memory(&pair.producer, "p");
        let _beside_the_gate = take_all_memory(&pair.consumer, "idle");
        let (mut channels, mut counts, mut finishes) = (pair.consumer.gate(), Vec::new(), Vec::new());
        for (index, mut partition) in partitions.into_iter().enumerate() {
            let mut stream = Stream::new(index, 3000);
            while partition.try_write(0, stream.peek()).is_ok() {
                stream.next();
            }
            channels = channels.channel(&pair.address, format!("p{index}"), 0);
            counts.push(stream.count);
            finishes.push(partition.finish());
        }
        assert!(counts.len() > 5 && !counts.contains(&0), "{counts:?}");
        assert_eq!(read_all(&mut channels.open().unwrap(), |index| Stream::new(index, 3000)), counts);
        finishes.into_iter().for_each(|finish| finish.wait().unwrap());
    });
}

#[test]
fn a_stopped_consumer_holds_back_only_its_own_producer_within_the_budget() {
    /// Thread stacks, and the heap of the test itself.
    const SLACK_BYTES: usize = 3 << 20;
    isolated(&[], Via::ALL, |via| {
        let budget_bytes = scaled(3 << 20, 8 << 20);
        let pair = Pair::with(via, |node| node.memory_budget_bytes(budget_bytes));
        let stream = |index| Stream::new(index, 32 << 10);
        let count = 100 * budget_bytes as u64 / 8 / (16 << 10);
        stream(0).peek();
        let before_bytes = Usage::own().memory_bytes();
        scope(|scope| {
            let mut gates = Vec::new();
            for index in 0..8 {
                let mut partition = pair.producer.partition(index.to_string()).open().unwrap();
                gates.push(pair.gate(&index.to_string(), 1));
                scope.spawn(move || {
                    stream(index).write(&mut partition, 0, count).unwrap();
                    partition.finish().wait().unwrap();
                });
            }
            let (mut stopped, mut its_stream) = (gates.pop().unwrap(), stream(7));
            its_stream.read_to(&mut stopped, 200).unwrap();
            let read = |(index, mut gate)| scope.spawn(move || stream(index).read(&mut gate).unwrap());
            let (readers, mut peak_bytes) = (Vec::from_iter(gates.into_iter().enumerate().map(read)), 0);
            until(|| {
                let done = readers.iter().all(|reader| reader.is_finished());
                peak_bytes = peak_bytes.max(Usage::own().memory_bytes().saturating_sub(before_bytes));
                done
            });
            readers.into_iter().for_each(|reader| assert_eq!(reader.join().unwrap(), count));
            if is_full() {
                report(format_args!("{via:?}: {} KiB at the peak", peak_bytes >> 10));
            }
            let nodes = if via == Via::Thread { 1 } else { 2 };
            assert!(peak_bytes <= nodes * budget_bytes + SLACK_BYTES, "{peak_bytes} bytes");
            assert_eq!(its_stream.read(&mut stopped).unwrap(), count);
        });
    });
}

#[test]
fn records_around_every_edge_arrive_whole_and_one_over_the_limit_is_refused() {
    const POOL_BYTES: usize = 256 << 10;
    const LIMIT_BYTES: usize = 4 * POOL_BYTES;
    each(Via::ALL, |via| {
        let pair = Pair::with(via, |node| node.max_record_bytes(LIMIT_BYTES));
        // A channel's own buffer and this pool's floating ones, with and without the header.
        let edges = [4160, 33_088].into_iter().flat_map(|buffer| buffer - 5..=buffer + 1);
        let noise = pattern(1, LIMIT_BYTES + 1);
        let records = Vec::from_iter(edges.chain([0, 1, LIMIT_BYTES]).map(|len| &noise[noise.len() - len..]));
        let mut partition = pair.producer.partition("p").pool_bytes(POOL_BYTES).open().unwrap();
        scope(|scope| {
            scope.spawn(|| {
                for record in &records {
                    let error = partition.write(0, &noise).unwrap_err();
                    assert_error(&error, ErrorKind::RecordTooLarge, &["1048577", "max_record_bytes"]);
                    partition.write(0, record).unwrap();
                }
                partition.finish().wait().unwrap();
            });
            let expected = Vec::from_iter(records.iter().map(Got::record).chain([Got::END]));
            assert!(drain(&mut pair.gate("p", 1)) == [expected]);
        });
    });
}

#[test]
fn a_consumer_refuses_to_put_together_a_record_over_its_own_limit() {
    each(APART, |via| {
        let producer = via.listening().start().unwrap();
        let consumer = via.builder().max_record_bytes(100_000).start().unwrap();
        let mut partition = producer.partition("p").pool_bytes(0).open().unwrap();
        let mut gate = gate(&consumer, &producer.addresses()[0], "p", 1);
        scope(|scope| {
            scope.spawn(move || {
                let error = partition.write(0, &vec![0; 8 << 20]).unwrap_err();
                assert_error(&error, ErrorKind::Cancelled, &[]);
            });
            assert_error(&first_error(&mut gate), ErrorKind::RecordTooLarge, &["max_record_bytes"]);
        });
    });
}

#[test]
fn ten_thousand_idle_channels_open_on_a_few_descriptors() {
    isolated(&[], Via::ALL, |via| {
        limit_descriptors(64);
        let pair = Pair::new(via);
        let mut partition = pair.producer.partition("p").subpartitions(10_000).open().unwrap();
        let mut gate = pair.gate("p", 10_000);
        await_consumers(&partition);
        partition.emit_to(9_999, &Event::Idle).unwrap();
        assert!(matches!(gate.next(), Ok(Some(Item::Event { channel: 9_999, event: Event::Idle }))));
        let finish = partition.finish();
        assert!(drain(&mut gate).iter().all(|channel| *channel == [Got::END]));
        finish.wait().unwrap();
    });
}
