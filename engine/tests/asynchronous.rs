//! Tidegate inside somebody else's scheduler: tasks, streams, sinks, event loops and kept records.

mod common;

use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use common::{Got, Pair, Via, drain, on_every_transport, pattern};
use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, SinkExt, StreamExt};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{Bytes, ErrorKind, Event, Gate, Item, Message, Partition, Record};
use tidegate_testkit::{Flag, deadline};
use tokio::runtime::Builder;

/// Small enough that every test meets backpressure, and that some records span buffers.
const POOL_BYTES: usize = 128 << 10;
const RECORDS: usize = 600;

type Task = BoxFuture<'static, ()>;

fn small_partition(pair: &Pair, name: &str, subpartitions: usize) -> Partition {
    pair.producer.partition(name).subpartitions(subpartitions).pool_bytes(POOL_BYTES).open().unwrap()
}

fn record(number: usize) -> Vec<u8> {
    pattern(number, if number % 100 == 50 { 3 * POOL_BYTES } else { number * 37 % 5000 })
}

fn finished(numbers: impl IntoIterator<Item = usize>) -> Vec<Got> {
    numbers.into_iter().map(|number| Got::Record(record(number))).chain([Got::END]).collect()
}

fn note(got: &mut [Vec<Got>], item: Item<'_>) {
    match item {
        Item::Records(records) => got[records.channel()].extend(records.map(Got::record)),
        Item::Event { channel, event } => got[channel].push(Got::Event(event)),
        item => panic!("unexpected {item:?}"),
    }
}

/// Polls `future` once with a waker that wakes nothing, and drops it, as `select!` may.
fn once<F: Future>(future: F) -> Poll<F::Output> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// A producer, a relay and a consumer. On one thread they finish only if none of them blocks.
fn pipeline(pair: &Pair) -> Vec<Task> {
    let [producer, relay, consumer] = [(); 3].map(|()| (pair.producer.clone(), pair.consumer.clone()));
    let (first, second) = (pair.address.clone(), pair.address.clone());
    let consume = async move {
        let mut gate = common::gate(&consumer.1, &second, "relayed", 1);
        let mut got = [Vec::new()];
        while let Some(item) = gate.next_async().await.unwrap() {
            note(&mut got, item);
        }
        assert!(got == [finished(0..RECORDS)]);
    };
    let relay = async move {
        let messages = common::gate(&relay.1, &first, "source", 1).into_stream();
        let records = messages.filter_map(async |message| match message {
            Ok(Message::Record { channel, bytes, .. }) => Some(Ok((channel, bytes))),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        });
        let relayed = relay.0.partition("relayed").pool_bytes(POOL_BYTES).open().unwrap();
        records.forward(relayed.into_sink()).await.unwrap();
    };
    let produce = async move {
        let mut source = producer.0.partition("source").pool_bytes(POOL_BYTES).open().unwrap();
        for (number, record) in (0..RECORDS).map(record).enumerate() {
            match number % 4 {
                0 => source.broadcast_async(&record).await.unwrap(),
                1 => {
                    let mut claim = source.reserve_async(0, record.len()).await.unwrap();
                    claim.copy_from_slice(&record);
                    claim.commit();
                }
                _ => source.write_async(0, &record).await.unwrap(),
            }
            source.emit_async(&Event::Watermark(number as i64)).await.unwrap();
        }
        source.finish().await.unwrap();
    };
    vec![consume.boxed(), relay.boxed(), produce.boxed()]
}

fn run_on_tokio(runtime: &mut Builder) {
    // Neither tokio's reactor nor its timer is enabled: Tidegate needs only wakers.
    let runtime = runtime.build().unwrap();
    on_every_transport(|pair| {
        let tasks = pipeline(pair).into_iter().map(|task| runtime.spawn(task));
        runtime.block_on(futures_util::future::try_join_all(tasks)).unwrap();
    });
}

#[test]
fn a_pipeline_runs_on_tokios_current_thread_runtime() {
    run_on_tokio(&mut Builder::new_current_thread());
}

#[test]
fn a_pipeline_runs_on_tokios_multi_thread_runtime() {
    run_on_tokio(Builder::new_multi_thread().worker_threads(3));
}

#[test]
fn a_pipeline_runs_on_the_futures_executor() {
    on_every_transport(|pair| drop(futures_executor::block_on(join_all(pipeline(pair)))));
}

#[test]
fn dropped_reads_and_writes_lose_and_repeat_nothing() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let (mut got, mut written, mut dropped) = ([Vec::new()], Vec::new(), 0);
        assert!(once(gate.next_async()).is_pending());
        let mut read = |got: &mut [Vec<Got>]| {
            if let Poll::Ready(item) = once(gate.next_async()) {
                item.unwrap().into_iter().for_each(|item| note(got, item));
            }
            thread::yield_now();
        };
        // A write that has to wait is given up, and for the largest records that is half-way.
        for number in 0..RECORDS {
            match once(partition.write_async(0, &record(number))) {
                Poll::Ready(outcome) => written.push(outcome.map(|()| number).unwrap()),
                Poll::Pending => {
                    dropped += 1;
                    while once(partition.room_async(0)).is_pending() {
                        read(&mut got);
                    }
                    read(&mut got);
                }
            }
        }
        let finish = partition.finish();
        while got[0].last() != Some(&Got::END) {
            read(&mut got);
        }
        finish.wait().unwrap();
        assert!(dropped > 0 && !written.is_empty());
        assert!(got == [finished(written)]);
    });
}

#[test]
fn a_dropped_claim_or_event_writes_nothing() {
    on_every_transport(|pair| {
        let (mut partition, mut expected) = (small_partition(pair, "p", 1), Vec::new());
        while once(partition.write_async(0, &record(99))).map(Result::unwrap).is_ready() {
            expected.push(Got::Record(record(99)));
        }
        assert!(once(partition.reserve_async(0, 60_000)).is_pending());
        let event = Event::User(Bytes::from_static(b"user"));
        while once(partition.emit_async(&event)).map(Result::unwrap).is_ready() {
            expected.push(Got::Event(event.clone()));
        }
        let _finish = partition.finish();
        expected.push(Got::END);
        assert!(drain(&mut pair.gate("p", 1)) == [expected]);
    });
}

#[test]
fn a_read_that_moves_to_another_task_wakes_that_task() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        assert!(once(gate.next_async()).is_pending());
        let read = async { assert!(matches!(gate.next_async().await, Ok(Some(Item::Records(_))))) };
        let write = async { partition.write(0, b"late").unwrap() };
        futures_executor::block_on(futures_util::future::join(read, write));
    });
}

#[test]
fn a_task_that_has_read_a_burst_falls_asleep_and_is_woken_by_the_next_record() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let woken = Arc::<Flag>::default();
        let waker = Waker::from(woken.clone());
        let mut poll_gate = || gate.poll_next(&mut Context::from_waker(&waker)).is_ready();
        for _ in 0..10 {
            for _ in 0..20 {
                partition.write(0, b"burst").unwrap();
                partition.flush();
                while !poll_gate() {}
                assert!(!poll_gate());
            }
            while woken.take() {
                assert!(!poll_gate());
            }
            partition.write(0, b"late").unwrap();
            partition.flush();
            while !(woken.take() && poll_gate()) {
                thread::yield_now();
            }
        }
    });
}

#[test]
fn a_record_that_a_sink_has_taken_is_written_once_though_its_send_is_dropped() {
    on_every_transport(|pair| {
        let mut sink = small_partition(pair, "p", 1).into_sink();
        // Larger than the pool, and nobody reads yet.
        assert!(once(sink.send((0, record(50)))).is_pending());
        assert!(once(sink.send((0, record(1)))).is_pending());
        assert_eq!(sink.start_send_unpin((0, record(2))).unwrap_err().kind(), ErrorKind::InvalidArgument);

        let mut gate = pair.gate("p", 1);
        let reader = thread::spawn(move || drain(&mut gate));
        futures_executor::block_on(async {
            sink.partition_mut().await.unwrap().write(0, &record(3)).unwrap();
            sink.close().await.unwrap();
            sink.close().await.unwrap();
            assert_eq!(sink.send((0, record(4))).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
        });
        assert!(reader.join().unwrap() == [finished([50, 3])]);
    });
}

#[test]
fn a_fed_record_arrives_without_another_call_and_a_sink_outlives_an_error() {
    on_every_transport(|pair| {
        let (mut sink, mut gate) = (small_partition(pair, "p", 1).into_sink(), pair.gate("p", 1));
        let error = futures_executor::block_on(sink.feed((1, "nowhere"))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        futures_executor::block_on(sink.feed((0, "tide"))).unwrap();
        assert!(matches!(gate.next_message(), Ok(Some(Message::Record { bytes, .. })) if bytes == "tide"));
        drop(sink);
        assert_eq!(gate.next_message().unwrap_err().kind(), ErrorKind::ProducerFailed);
    });
}

#[test]
fn a_stream_goes_on_after_an_error_and_gives_its_gate_back_where_it_stopped() {
    on_every_transport(|pair| {
        let _failed = small_partition(pair, "failed", 1).fail("no luck");
        let gate = pair.consumer.gate().channel(&pair.address, "failed", 0).channel(&pair.address, "p", 0);
        let mut stream = gate.open().unwrap().into_stream();
        let error = futures_executor::block_on(stream.next()).unwrap().unwrap_err();
        assert_eq!(error.channel(), Some(0));
        assert!(once(stream.next()).is_pending());

        let mut partition = small_partition(pair, "p", 1);
        partition.write(0, Record::new(b"first").with_timestamp(-7)).unwrap();
        (1..4).for_each(|number| partition.write(0, &record(number)).unwrap());
        let _finish = partition.finish();
        let first = futures_executor::block_on(stream.next()).unwrap().unwrap();
        assert!(
            matches!(first, Message::Record { channel: 1, bytes, timestamp: Some(-7), .. } if bytes == "first")
        );
        assert_eq!(drain(&mut stream.into_gate()), [vec![], finished(1..4)]);
    });
}

#[test]
fn every_form_of_read_gives_messages() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        assert!(gate.try_next().is_pending() && gate.next_timeout(Duration::from_millis(1)).is_pending());
        ["blocking", "at once", "timed", "async"].iter().for_each(|word| partition.write(0, word).unwrap());
        partition.flush();
        let word = |item: tidegate::Result<Option<Item<'_>>>| match item.unwrap().unwrap().into_message() {
            Some(Message::Record { bytes, .. }) => bytes,
            other => panic!("{other:?}"),
        };
        assert_eq!(word(gate.next()), "blocking");
        let at_once = std::iter::repeat_with(|| gate.try_next().map(word)).find(Poll::is_ready);
        assert_eq!(at_once, Some(Poll::Ready("at once".into())));
        assert_eq!(gate.next_timeout(Duration::MAX).map(word), Poll::Ready("timed".into()));
        assert_eq!(word(futures_executor::block_on(gate.next_async())), "async");
    });
}

#[test]
fn an_event_loop_reads_a_gate_or_a_union_by_its_descriptor_alone() {
    on_every_transport(|pair| {
        for names in [&["gate"][..], &["left", "right"]] {
            let mut gate = Gate::union(names.iter().map(|name| pair.gate(name, 1))).unwrap();
            let fd = gate.readiness_fd().unwrap();
            let mut got = vec![Vec::new(); names.len()];
            thread::scope(|scope| {
                for name in names {
                    scope.spawn(move || {
                        let mut partition = small_partition(pair, name, 1);
                        (0..RECORDS).for_each(|number| partition.write(0, &record(number)).unwrap());
                        partition.finish().wait().unwrap();
                    });
                }
                'events: loop {
                    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
                    while let Poll::Ready(item) = gate.try_next() {
                        let Some(item) = item.unwrap() else { break 'events };
                        note(&mut got, item);
                    }
                }
            });
            assert!(got.iter().all(|got| *got == finished(0..RECORDS)));
        }
    });
}

#[test]
fn the_descriptor_of_an_idle_gate_is_not_readable() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let fd = gate.readiness_fd().unwrap();
        let readable =
            |timeout| poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], timeout).unwrap() == 1;
        for _ in 0..3 {
            partition.write(0, b"tide").unwrap();
            while readable(PollTimeout::NONE) && gate.try_next().is_pending() {}
            // A late signal may ring it once more, but not for ever.
            assert!((0..1000).any(|_| gate.try_next().is_pending() && !readable(PollTimeout::ZERO)));
        }
    });
}

#[test]
fn resuming_or_cancelling_a_channel_makes_the_descriptor_readable() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        let fd = gate.readiness_fd().unwrap();
        let readable = || poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
        partition.write(0, b"tide").unwrap();
        let Ok(Some(Item::Records(records))) = gate.next() else { panic!("no record") };
        records.put_back();
        for change in [Gate::resume, Gate::cancel] {
            gate.pause(0).unwrap();
            assert!((0..1000).any(|_| gate.try_next().is_pending() && !readable()));
            change(&mut gate, 0).unwrap();
            assert!(readable() && gate.try_next().is_ready());
        }
    });
}

#[test]
fn a_stalled_sibling_that_holds_the_shared_buffers_does_not_stop_a_write() {
    on_every_transport(|pair| {
        for (name, blocking) in [("blocking", true), ("async", false)] {
            let mut partition = pair.producer.partition(name).subpartitions(2).pool_bytes(0).open().unwrap();
            let mut gate = pair.consumer.gate().channel(&pair.address, name, 1).open().unwrap();
            let record = pattern(0, 8 << 10);
            partition.write(0, &record).unwrap();
            assert_eq!(partition.try_write(1, &record).unwrap_err().kind(), ErrorKind::Full);
            thread::scope(|scope| {
                let reader = scope.spawn(|| drain(&mut gate));
                match blocking {
                    true => partition.write(1, &record).unwrap(),
                    false => futures_executor::block_on(partition.write_async(1, &record)).unwrap(),
                }
                let _finish = partition.finish();
                assert_eq!(reader.join().unwrap(), [[Got::record(&record), Got::END]]);
            });
        }
    });
}

/// Reads `gate` to its end, and keeps the records whose number `keeps` says yes to.
fn keep(gate: &mut Gate, keeps: impl Fn(usize) -> bool) -> Vec<(usize, Bytes)> {
    let (mut kept, mut numbers) = (Vec::new(), 0..);
    while let Some(item) = gate.next().unwrap() {
        if let Item::Records(records) = item {
            let numbered = records.iter().zip(&mut numbers).filter(|(_, number)| keeps(*number));
            kept.extend(numbered.map(|(record, number)| (number, records.keep(record))));
        }
    }
    kept
}

#[test]
fn a_kept_record_stays_in_place_after_its_gate_and_both_nodes_are_gone() {
    for via in Via::ALL {
        let (_deadline, pair) = (deadline(), Pair::new(via));
        let mut partition = pair.producer.partition("p").alignment(64).open().unwrap();
        partition.write(0, &record(99)).unwrap();
        partition.flush();
        let mut gate = pair.gate("p", 1);
        let Ok(Some(Item::Records(mut records))) = gate.next() else { panic!("no record via {via:?}") };
        let lent = records.next().unwrap();
        let kept = records.keep(lent);
        assert_eq!(kept.as_ptr(), lent.as_ptr(), "{via:?}");
        assert!(kept.as_ptr().addr().is_multiple_of(64));
        drop((gate, partition, pair));
        thread::spawn(move || assert_eq!(kept, record(99))).join().unwrap();
    }
}

#[test]
fn a_consumer_makes_progress_whatever_it_keeps_and_drops_it_anywhere_in_any_order() {
    on_every_transport(|pair| {
        for every in [1, 7] {
            let name = format!("every-{every}");
            let mut partition =
                pair.producer.partition(&name).alignment(32).pool_bytes(POOL_BYTES).open().unwrap();
            let writer = thread::spawn(move || {
                (0..5 * RECORDS).for_each(|number| partition.write(0, &record(number)).unwrap());
                partition.finish().wait().unwrap();
            });
            let mut kept = keep(&mut pair.gate(&name, 1), |number| number % every == 0);
            // The wait is over although every record is still held.
            writer.join().unwrap();
            assert_eq!(kept.len(), (5 * RECORDS).div_ceil(every));

            fastrand::Rng::with_seed(1).shuffle(&mut kept);
            let halves = [kept.split_off(kept.len() / 2), kept];
            let check = |(number, bytes): (usize, Bytes)| {
                assert!(bytes == record(number), "record {number} changed");
                assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(32));
            };
            for checker in halves.map(|half| thread::spawn(move || half.into_iter().for_each(check))) {
                checker.join().unwrap();
            }
        }
    });
}

#[test]
fn a_dropped_record_gives_its_allowance_back() {
    on_every_transport(|pair| {
        let (mut partition, mut gate) = (small_partition(pair, "p", 1), pair.gate("p", 1));
        for _ in 0..RECORDS {
            partition.write(0, &record(99)).unwrap();
            partition.flush();
            let Ok(Some(Item::Records(mut records))) = gate.next() else { panic!("no record") };
            let lent = records.next().unwrap();
            assert_eq!(records.keep(lent).as_ptr(), lent.as_ptr());
        }
    });
}
