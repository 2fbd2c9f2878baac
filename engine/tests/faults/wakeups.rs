//! No wake-up is lost, and none is needless.

use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::thread::scope;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_executor::block_on;
use tidegate::{Address, ErrorKind, Flush, Gate, Item, Partition};
use tidegate_testkit::{Process, Usage, listen, report, role, say, until};

use crate::common::{Pair, Via, gate};
use crate::support::stream::Stream;
use crate::support::{
    assert_error, assert_time, await_backpressure, await_consumers, each, exchange, is_full, scaled,
    via_named,
};

/// No heartbeat comes to the rescue.
fn without_timers(via: Via) -> Pair {
    Pair::with(via, |node| node.liveness_timeout(Duration::from_secs(86_400)))
}

const INTERVAL: Duration = Duration::from_millis(20);

/// Writes `count` records, each followed by silence, and returns how long each took to arrive, sorted.
fn delays_of_a_silent_writer(via: Via, count: usize) -> Vec<Duration> {
    let pair = without_timers(via);
    let mut partition = pair.producer.partition("p").flush(Flush::Interval(INTERVAL)).open().unwrap();
    let (mut gate, mut sent, mut got) = (pair.gate("p", 1), Stream::new(0, 20), Stream::new(0, 20));
    let mut delays = Vec::from_iter((0..count).map(|_| {
        // Before and after the timer has let go of the channel.
        std::thread::sleep(INTERVAL.mul_f64(fastrand::f64() * 4.0));
        let start = Instant::now();
        sent.write(&mut partition, 0, 1).unwrap();
        got.read_to(&mut gate, sent.count).unwrap();
        start.elapsed()
    }));
    delays.sort_unstable();
    delays
}

/// An I/O thread polls during a quick conversation, and must go back to a wait that the next record ends.
#[test]
fn a_conversation_goes_on_after_each_pause() {
    each(Via::TCP, |via| {
        let (near, far) = (0, 1);
        let start = |_| via.listening().liveness_timeout(Duration::from_secs(86_400)).start().unwrap();
        let nodes = [near, far].map(start);
        let talk = |own: usize, other: usize| {
            let mut partition = nodes[own].partition("p").flush(Flush::EveryRecord).open().unwrap();
            let mut gate = gate(&nodes[own], &nodes[other].addresses()[0].clone().tcp_only(), "p", 1);
            let (mut sent, mut got) = (Stream::new(0, 20), Stream::new(0, 20));
            for round in 0..scaled(1000, 100_000) {
                got.read_to(&mut gate, sent.count + own as u64).unwrap();
                if round % 20 == 0 {
                    std::thread::sleep(Duration::from_micros(fastrand::u64(..500)));
                }
                sent.write(&mut partition, 0, 1).unwrap();
            }
            got.read_to(&mut gate, sent.count).unwrap();
            (partition, gate)
        };
        scope(|threads| {
            let answering = threads.spawn(|| talk(far, near));
            let _ends = (talk(near, far), answering.join().unwrap());
        });
    });
}

#[test]
fn a_record_arrives_though_its_writer_is_silent() {
    each(Via::ALL, |via| assert_eq!(delays_of_a_silent_writer(via, 20).len(), 20));
}

#[test]
#[ignore = "it needs an idle machine; `.ci/soak` runs it"]
fn a_silent_writers_record_arrives_within_the_flush_interval() {
    each(Via::ALL, |via| {
        let ninetieth = delays_of_a_silent_writer(via, 200)[180];
        assert_time(format_args!("{via:?}, 90th percentile"), ninetieth, INTERVAL);
    });
}

#[test]
fn a_writer_on_an_empty_pool_wakes_for_each_freed_buffer() {
    each(Via::ALL, |via| {
        let (pair, count) = (without_timers(via), scaled(1000, 100_000u32));
        // The one buffer holds one record.
        let mut partition = pair.producer.partition("p").pool_bytes(0).flush(Flush::Manual).open().unwrap();
        let mut gate = pair.gate("p", 1);
        scope(|scope| {
            scope.spawn(move || {
                for number in 0..count {
                    let record = [number as u8; 4000];
                    match number % 2 {
                        0 => partition.write(0, &record).unwrap(),
                        _ => block_on(partition.write_async(0, &record)).unwrap(),
                    }
                }
                partition.finish().wait().unwrap();
            });
            let mut number = 0u32;
            while let Some(item) = gate.next().unwrap() {
                let Item::Records(records) = item else { continue };
                for record in records {
                    assert!(record == [number as u8; 4000]);
                    number += 1;
                }
                // Around the moment at which the writer stops spinning and goes to sleep.
                let due = Instant::now() + Duration::from_micros(fastrand::u64(..150));
                while Instant::now() < due {}
            }
            assert_eq!(number, count);
        });
    });
}

#[test]
fn a_caller_that_drives_many_connections_leaves_the_io_thread_its_wake_up() {
    each([Via::CallerDriven], |via| {
        let pair = without_timers(via);
        // With more than two connections, a caller asks epoll, which also has the thread's doorbell.
        let _others = [(); 2].map(|()| {
            let other = via.builder().liveness_timeout(Duration::from_secs(86_400)).start().unwrap();
            exchange(&pair.producer, &other, &pair.address);
            other
        });
        let mut idle = pair.producer.gate().unknown_channel("never", 0).open().unwrap();
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        let (mut sent, mut got) = (Stream::new(0, 20), Stream::new(0, 20));
        for _ in 0..scaled(100, 2000) {
            // The I/O thread has gone to sleep by then.
            std::thread::sleep(Duration::from_millis(3));
            assert!(idle.try_next().is_pending());
            sent.write(&mut partition, 0, 1).unwrap();
            got.read_to(&mut gate, sent.count).unwrap();
        }
    });
}

/// Reads about `count` records, keeping some, and drops the gate before or after those.
fn read_and_leave(mut gate: Gate, mut stream: Stream, count: u64) {
    let mut kept = Vec::new();
    while stream.count < count {
        match gate.next() {
            Ok(Some(Item::Records(records))) => {
                kept.push((records.keep(records.iter().next().unwrap()), stream.peek()));
                records.for_each(|record| stream.check(record));
            }
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(error) => assert_eq!(error.kind(), ErrorKind::ProducerFailed, "{error}"),
        }
    }
    let _held_longer = fastrand::bool().then_some(gate);
    assert!(kept.iter().all(|(kept, expected)| kept == expected));
}

#[test]
fn gates_and_writers_dropped_at_random_leave_the_pool_full() {
    each(Via::ALL, |via| {
        let pair = without_timers(via);
        exchange(&pair.producer, &pair.consumer, &pair.address);
        for round in 0..scaled(25, 500) {
            let (mut rng, name) = (Rng::with_seed(round), round.to_string());
            let mut partition =
                pair.producer.partition(&name).subpartitions(4).pool_bytes(128 << 10).open().unwrap();
            let mut streams = [0, 1, 2, 3].map(|index| Stream::new(index, 20_000));
            let gates = [0, 1, 2, 3].map(|index| pair.consumer.gate().channel(&pair.address, &name, index));
            let finishes = rng.bool();
            let finish = scope(|scope| {
                let gates = gates.map(|gate| gate.open().unwrap());
                // A gate that leaves before it has asked is one that is still to come.
                await_consumers(&partition);
                for (gate, stream) in gates.into_iter().zip(streams) {
                    let count = rng.u64(..60);
                    scope.spawn(move || read_and_leave(gate, stream, count));
                }
                for _ in 0..rng.usize(..300) {
                    let index = rng.usize(..4);
                    if let Err(error) = streams[index].write(&mut partition, index, 1) {
                        assert_error(&error, ErrorKind::Cancelled, &[]);
                    }
                }
                finishes.then(move || partition.finish())
            });
            if let Some(mut finish) = finish {
                if let Err(error) = finish.wait_timeout(Duration::MAX) {
                    assert_error(&error, ErrorKind::Cancelled, &[]);
                }
                assert_eq!(pair.producer.metrics().partitions[0].pool_used_bytes, 0, "in round {round}");
            }
        }
        // A node that has received over TCP keeps the slabs that it has used, which are of 1 MiB.
        let is_slabs = |bytes: u64| bytes <= 32 << 20 && bytes.is_multiple_of(1 << 20);
        until(|| pair.producer.metrics().used_bytes == 0 && is_slabs(pair.consumer.metrics().used_bytes));
    });
}

/// A producer and a consumer that have been busy, and are now blocked.
fn stand_still(via: Via, backpressured: bool) {
    let pair = Pair::new(via);
    let mut partition = pair.producer.partition("p").open().unwrap();
    let mut gate = pair.gate("p", 1);
    let (mut sent, mut got) = (Stream::new(0, 4000), Stream::new(0, 4000));
    sent.write(&mut partition, 0, 100).unwrap();
    got.read_to(&mut gate, 100).unwrap();
    scope(|scope| {
        if backpressured {
            scope.spawn(|| sent.flood(&mut partition, 0));
            await_backpressure(&pair.producer);
        } else {
            scope.spawn(|| got.read(&mut gate));
        }
        say("still");
        listen();
        pair.producer.shutdown();
    });
}

#[test]
fn idle_and_backpressured_nodes_sleep() {
    if let Some(role) = role() {
        return stand_still(via_named(&role[0]), role[1] == "backpressured");
    }
    each(Via::ALL.into_iter().flat_map(|via| [(via, "idle"), (via, "backpressured")]), |(via, state)| {
        let mut process = Process::spawn(format!("{via:?} {state}"));
        process.hear();
        let watch = |span| {
            let usage = Usage(process.pid());
            let (sleeps, cpu) = (usage.sleeps(), usage.cpu());
            std::thread::sleep(span);
            (usage.sleeps() - sleeps, usage.cpu() - cpu)
        };
        // Heartbeats alone wake it, once what was in flight has settled.
        let is_quiet = |(sleeps, cpu)| sleeps <= 20 && cpu <= Duration::from_millis(20);
        assert!((0..10).map(|_| watch(Duration::from_secs(1))).any(is_quiet));
        if is_full() {
            let (sleeps, cpu) = watch(Duration::from_secs(10));
            report(format_args!("{via:?}, {state} for 10 s: {sleeps} wake-ups, {cpu:?} of CPU"));
            assert!(cpu < Duration::from_millis(100));
        }
        process.succeed();
    });
}

#[test]
fn a_waker_may_write_to_the_node_whose_driver_has_called_it() {
    struct Answer(Mutex<Partition>);
    impl Wake for Answer {
        fn wake(self: Arc<Self>) {
            let mut partition = self.0.lock().unwrap();
            partition.write(0, b"woken").unwrap();
            partition.flush();
        }
    }

    each(Via::TCP, |via| {
        let pair = without_timers(via);
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        partition.write(0, b"opens the channel").unwrap();
        partition.flush();
        gate.next().unwrap();
        let waker = Arc::new(Answer(pair.consumer.partition("answer").open().unwrap().into())).into();
        let mut answers = pair.consumer.gate().channel(Address::this_node(), "answer", 0).open().unwrap();
        assert!(gate.poll_next(&mut Context::from_waker(&waker)).is_pending());
        partition.write(0, b"wakes").unwrap();
        partition.flush();
        assert!(matches!(answers.next(), Ok(Some(Item::Records(_)))));
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}
