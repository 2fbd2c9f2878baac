//! Aligned and at-least-once checkpoints, with records among the barriers.

use std::os::fd::AsFd;
use std::task::Poll;
use std::time::Duration;

use futures_executor::block_on;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{AbortReason, Barrier, CheckpointMode, ErrorKind, Event, Gate, Input, InputEvent, InputItem};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, on_every_transport};
use crate::rig::{Rig, barrier};

#[test]
fn a_late_barrier_gets_past_two_paused_and_flooded_channels_at_minimum_credit() {
    for via in Via::ALL {
        let _deadline = deadline();
        let mut pair = Pair::new(via);
        if via != Via::Thread {
            pair.consumer = via.builder().memory_budget_bytes(512 << 10).start().unwrap();
        }
        let mut rig = Rig::with(&pair, 3, |partition| partition.pool_bytes(1 << 20), |input| input);
        for channel in [0, 1] {
            rig.write(channel, 10);
            rig.emit(channel, barrier(1));
        }
        rig.read_until(|rig| rig.input.is_aligning(0) && rig.input.is_aligning(1));
        // Many times the consumer's whole budget goes by on the third channel.
        while rig.written[2] < 30_000 {
            (0..3).for_each(|channel| _ = rig.flood(channel));
            assert_eq!(rig.step(usize::MAX).unwrap(), None);
        }
        rig.emit(2, barrier(1));
        rig.expect_snapshot(1);
        assert_eq!(rig.read, [10, 10, rig.written[2]]);
        assert!(rig.written[0] > 5000 && rig.written[1] > 5000);
        let checkpoint = rig.expect_completed(1);
        assert!(!checkpoint.is_unaligned() && checkpoint.state().records() == 0);
        assert!(checkpoint.alignment() > Duration::ZERO);
        assert!(rig.input.handle().metrics().alignment > Duration::ZERO);
        rig.read_all();
    }
}

#[test]
fn at_least_once_reads_past_a_barrier() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input.mode(CheckpointMode::AtLeastOnce));
        let sent = Barrier::new(1, 77).with_payload("s3://bucket/1");
        rig.emit(0, Event::Barrier(sent.clone()));
        rig.write(0, 5);
        rig.read_all();
        rig.emit(1, barrier(1));
        assert_eq!(rig.event(), InputEvent::Snapshot(sent));
        rig.expect_completed(1);
    });
}

#[test]
fn a_union_aligns_across_transports() {
    let _deadline = deadline();
    let pairs = Via::ALL.map(Pair::new);
    let mut endings = Vec::new();
    for pair in &pairs {
        let mut partition = pair.producer.partition("p").open().unwrap();
        partition.write(0, b"before").unwrap();
        partition.emit(&barrier(1)).unwrap();
        partition.write(0, b"after").unwrap();
        endings.push(partition.finish());
    }
    let union = Gate::union(pairs.iter().map(|pair| pair.gate("p", 1))).unwrap();
    let (mut input, mut seen) = (Input::builder(union).open().unwrap(), Vec::new());
    while let Some(item) = input.next().unwrap() {
        match item {
            InputItem::Records(records) => seen.extend(records.map(|bytes| bytes[0])),
            InputItem::Event(InputEvent::Snapshot(_)) => seen.push(b'|'),
            InputItem::Event(_) => {}
        }
    }
    assert_eq!(seen, b"bbbbb|aaaaa");
    endings.into_iter().for_each(|ending| ending.wait().unwrap());
}

#[test]
fn one_thread_ends_two_partitions_while_their_consumer_aligns() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        rig.emit(0, barrier(1));
        rig.read_until(|rig| rig.input.is_aligning(0));
        rig.flood(0);
        let endings = [0, 1].map(|channel| rig.take_partition(channel).finish());
        assert_eq!(rig.event(), InputEvent::Finished { channel: 1 });
        rig.expect_checkpoint(1);
        assert_eq!([rig.event(), rig.event()], [InputEvent::EndOfData, InputEvent::Finished { channel: 0 }]);
        assert_eq!(rig.read, rig.written);
        assert!(rig.input.next().unwrap().is_none());
        endings.into_iter().for_each(|ending| ending.wait().unwrap());
    });
}

fn event_of(item: tidegate::Result<Option<InputItem>>) -> InputEvent {
    let Some(InputItem::Event(event)) = item.unwrap() else { panic!("no event") };
    event
}

fn next_by_descriptor(input: &mut Input) -> InputEvent {
    let descriptor = input.readiness_fd().unwrap();
    loop {
        poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
        if let Poll::Ready(item) = input.try_next() {
            return event_of(item);
        }
    }
}

#[test]
fn the_timeout_wakes_every_kind_of_read_and_resumes_the_channel() {
    const TIMEOUT: Duration = Duration::from_millis(20);
    let reads: [fn(&mut Input) -> InputEvent; 4] = [
        |input| event_of(input.next()),
        |input| {
            let Poll::Ready(item) = input.next_timeout(Duration::MAX) else { panic!("it gave up") };
            event_of(item)
        },
        |input| event_of(block_on(input.next_async())),
        next_by_descriptor,
    ];
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input.alignment_timeout(TIMEOUT));
        for (checkpoint, read) in (1..).zip(reads) {
            rig.emit(0, barrier(checkpoint));
            rig.write(0, 3);
            let InputEvent::Aborted { id, reason, alignment, .. } = read(&mut rig.input) else {
                panic!("no abort")
            };
            assert_eq!((id, reason), (checkpoint, AbortReason::TimedOut));
            assert!(alignment >= TIMEOUT);
            // The late barrier is ignored, and does not pause its channel.
            rig.emit(1, barrier(checkpoint));
            rig.write(1, 3);
            rig.read_all();
        }
    });
}

#[test]
fn a_final_checkpoint_follows_the_end_of_data() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        for channel in [0, 1] {
            rig.write(channel, 4);
            rig.emit(channel, Event::Watermark(5));
            rig.emit(channel, Event::EndOfData);
            rig.emit(channel, barrier(9));
        }
        assert_eq!([rig.event(), rig.event()], [5, i64::MAX].map(InputEvent::Watermark));
        assert_eq!(rig.event(), InputEvent::EndOfData);
        assert_eq!(rig.read, [4, 4]);
        rig.expect_checkpoint(9);
    });
}

#[test]
fn a_failed_channel_neither_aligns_nor_lets_time_advance() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        rig.emit(1, Event::Watermark(5));
        rig.emit(0, Event::Watermark(9));
        assert_eq!(rig.event(), InputEvent::Watermark(5));
        rig.emit(0, barrier(1));
        rig.read_until(|rig| rig.input.is_aligning(0));

        drop(rig.take_partition(1).fail("disk full"));
        let error = rig.error();
        assert!(matches!(error.kind(), ErrorKind::ProducerFailed) && error.channel() == Some(1));
        rig.expect_aborted(1, AbortReason::ChannelFailed { channel: 1 });
        rig.emit(0, barrier(2));
        rig.expect_aborted(2, AbortReason::ChannelFailed { channel: 1 });

        rig.write(0, 3);
        drop(rig.take_partition(0).finish());
        assert_eq!(rig.event(), InputEvent::Finished { channel: 0 });
        assert!(rig.input.next().unwrap().is_none());
        assert_eq!((rig.input.watermark(), rig.read[0]), (Some(5), 3));
    });
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let builder = || Input::builder(pair.gate("absent", 1));
    let mut cancelled = pair.gate("absent", 1);
    cancelled.cancel(0).unwrap();
    for (builder, cause) in [
        (builder().mode(CheckpointMode::Unaligned), "need `consumers`"),
        (builder().consumers(0), "from 1"),
        (builder().aligned_first(Duration::from_secs(1)), "Unaligned"),
        (builder().debloat(Duration::ZERO), "above zero"),
        (Input::builder(cancelled), "channel 0: it has ended"),
    ] {
        let error = builder.open().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_input_and_its_future_can_move_between_threads() {
    fn sendable<T: Send>(value: T) -> T {
        value
    }
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = Rig::new(&pair, 1, |input| input);
    rig.emit(0, Event::User("hello".into()));
    let mut input = sendable(rig.input);
    let event = event_of(block_on(sendable(input.next_async())));
    assert_eq!(event, InputEvent::User { channel: 0, payload: "hello".into() });
}
