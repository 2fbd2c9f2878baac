//! Futures, streams and sinks, on any executor and dropped at any time.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, SinkExt, StreamExt};
use tidegate::{Bytes, ErrorKind, Event, Item, Message, Record};
use tidegate_testkit::Flag;
use tokio::runtime::Builder;

use crate::common::{self, Got, Pair, drain, on_every_transport, pattern};
use crate::{POOL_BYTES, RECORDS, finished, note, record, small_partition};

type Task = BoxFuture<'static, ()>;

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
