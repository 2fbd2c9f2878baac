//! The forms of a write, the readiness descriptor, and ending one subpartition alone.

mod common;

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{Barrier, Destination, ErrorKind, Event, Item, Node};
use tidegate_testkit::deadline;

use common::{Got, drain, fill, gate, on_every_transport, pattern};

#[test]
fn every_form_reaches_every_destination() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(2).open().unwrap();
        let (event, mut expected) = (Event::User("event".into()), [Vec::new(), Vec::new()]);
        for form in 0..4 {
            for (to, recipients) in [(1.into(), 1..2), (Destination::All, 0..2)] {
                for (element, got) in
                    [("record".into(), Got::record("record")), ((&event).into(), Got::Event(event.clone()))]
                {
                    let element: tidegate::Element<'_> = element;
                    let mut sending = partition.send(to, element);
                    match form {
                        0 => sending.wait(),
                        1 => sending.wait_timeout(Duration::MAX),
                        2 => sending.try_now(),
                        _ => futures_executor::block_on(sending),
                    }
                    .unwrap();
                    recipients.clone().for_each(|index| expected[index].push(got.clone()));
                }
            }
        }
        let barrier = Event::Barrier(Barrier::new(1, 0));
        assert_eq!(partition.send(0, &barrier).try_now().unwrap_err().kind(), ErrorKind::InvalidArgument);
        let _finish = partition.finish();
        expected.iter_mut().for_each(|channel| channel.push(Got::END));
        assert_eq!(drain(&mut pair.gate("p", 2)), expected);
    });
}

#[test]
fn a_write_that_times_out_or_is_refused_leaves_nothing_and_keeps_its_turn() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(2).pool_bytes(0).open().unwrap();
        let (brief, large) = (Duration::from_millis(1), pattern(1, 1 << 20));
        // Its first part goes out before the time is up.
        let late = partition.send(Destination::RoundRobin, &large).wait_timeout(brief).unwrap_err();
        assert_eq!((late.kind(), late.channel()), (ErrorKind::TimedOut, Some(0)));
        let full = partition.send(Destination::RoundRobin, b"refused").try_now().unwrap_err();
        assert_eq!((full.kind(), full.channel()), (ErrorKind::Full, Some(0)));
        assert_eq!(partition.reserve_timeout(0, 8, brief).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(partition.room_timeout(0, brief).unwrap_err().kind(), ErrorKind::TimedOut);
        std::thread::scope(|scope| {
            let reading = scope.spawn(|| drain(&mut pair.gate("p", 2)));
            partition.room_timeout(0, Duration::MAX).unwrap();
            partition.send(Destination::RoundRobin, &large).wait().unwrap();
            partition.send(Destination::RoundRobin, b"second").wait().unwrap();
            partition.finish().wait().unwrap();
            assert!(
                reading.join().unwrap()
                    == [[Got::record(&large), Got::END], [Got::record("second"), Got::END]]
            );
        });
    });
}

#[test]
fn a_write_that_is_waited_for_again_goes_on_where_it_stopped() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").pool_bytes(0).open().unwrap();
        let (large, mut gate) = (pattern(1, 1 << 20), pair.gate("p", 1));
        let mut sending = partition.send(0, &large);
        assert!(!sending.is_partly_written());
        // The pool holds a small part of the record, so starting again each time would never end.
        while sending.wait_timeout(Duration::ZERO).is_err() {
            assert!(sending.is_partly_written() && gate.try_next().is_pending());
        }
        let _finish = partition.finish();
        assert!(drain(&mut gate) == [[Got::record(&large), Got::END]]);
    });
}

fn is_readable(fd: &OwnedFd, timeout: PollTimeout) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], timeout).unwrap() == 1
}

#[test]
fn the_readiness_descriptor_wakes_a_loop_for_the_subpartition_that_is_read() {
    const RECORDS: usize = 3000;
    on_every_transport(|pair| {
        let mut partition =
            pair.producer.partition("p").subpartitions(3).pool_bytes(64 << 10).open().unwrap();
        let (ready, mut written) = (partition.readiness_fd().unwrap(), 0);
        partition.clear_readiness();
        written += fill(&mut partition, 0, 1000);
        fill(&mut partition, 1, 1000);
        assert!(!is_readable(&ready, PollTimeout::ZERO));
        std::thread::scope(|scope| {
            let reading = scope.spawn(|| drain(&mut pair.gate("p", 1)).remove(0).len());
            while written < RECORDS {
                assert!(is_readable(&ready, PollTimeout::NONE));
                partition.clear_readiness();
                written += fill(&mut partition, 0, 1000);
                // Neither another refusal nor a write that succeeds may disarm it.
                fill(&mut partition, 1, 1000);
                let _ = partition.try_write(2, b"");
            }
            let _finish = partition.finish();
            assert_eq!(reading.join().unwrap(), written + 1);
        });
    });
}

#[test]
fn a_subpartition_ends_alone_and_the_others_go_on() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(4).open().unwrap();
        partition.broadcast(b"first").unwrap();
        partition.finish_subpartition(0).unwrap();
        partition.fail_subpartition(1, "one").unwrap();
        let mut early = pair.gate("p", 2);
        let (first, failed) = (Got::record("first"), |reason: &str| Got::Failed(reason.into()));
        assert_eq!(drain(&mut early), [[first.clone(), Got::END], [first.clone(), failed("one")]]);
        partition.fail_subpartition(2, "two").unwrap();

        for error in [
            partition.write(0, b"late"),
            partition.finish_subpartition(1),
            partition.emit_to(2, &Event::Idle),
        ] {
            assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        partition.write_round_robin(b"turn").unwrap();
        partition.broadcast(b"rest").unwrap();
        partition.emit(&Event::Idle).unwrap();
        let finish = partition.finish();
        let late = [2, 3]
            .into_iter()
            .fold(pair.consumer.gate(), |gate, index| gate.channel(&pair.address, "p", index));
        let rest =
            vec![first.clone(), Got::record("turn"), Got::record("rest"), Got::Event(Event::Idle), Got::END];
        assert_eq!(drain(&mut late.open().unwrap()), [vec![first, failed("two")], rest]);
        finish.wait().unwrap();
    });
}

#[test]
fn a_full_subpartition_ends_without_a_wait_and_the_finish_waits_for_it() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(2).open().unwrap();
    let counts = [0, 1].map(|index| fill(&mut partition, index, 1000));
    partition.finish_subpartition(0).unwrap();
    partition.fail_subpartition(1, "x".repeat(5000)).unwrap();
    let mut finish = partition.finish();
    assert_eq!(finish.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    let mut got = drain(&mut gate(&node, &tidegate::Address::this_node(), "p", 2));
    assert_eq!([got[0].pop(), got[1].pop()], [Some(Got::END), Some(Got::Failed("x".repeat(4096)))]);
    assert_eq!([got[0].len(), got[1].len()], counts);
    finish.wait().unwrap();
}

#[test]
fn the_first_turn_is_random_only_if_asked() {
    let node = Node::builder().start().unwrap();
    let first_turns = |random| {
        let turn = |index: usize| {
            let partition =
                node.partition(format!("{random} {index}")).subpartitions(3).random_first_turn(random);
            let mut partition = partition.open().unwrap();
            partition.write_round_robin(b"").unwrap();
            partition
                .metrics()
                .subpartitions
                .iter()
                .position(|subpartition| subpartition.records == 1)
                .unwrap()
        };
        Vec::from_iter(std::collections::BTreeSet::from_iter((0..80).map(turn)))
    };
    assert_eq!((first_turns(false), first_turns(true)), (vec![0], vec![0, 1, 2]));
}

#[test]
fn records_after_a_flush_arrive_without_one() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").open().unwrap();
    let mut gate = gate(&node, &tidegate::Address::this_node(), "p", 1);
    for mut count in 1..6 {
        (0..2).for_each(|_| partition.flush());
        (0..count).for_each(|_| partition.write(0, b"record").unwrap());
        while count > 0 {
            let Ok(Some(Item::Records(records))) = gate.next() else { panic!("the stream ended") };
            count -= records.count();
        }
    }
}

#[test]
fn a_consumer_that_never_comes_ends_the_waits_for_its_subpartition_alone() {
    on_every_transport(|pair| {
        let builder =
            pair.producer.partition("p").subpartitions(2).consumer_timeout(Duration::from_millis(20));
        let mut partition = builder.open().unwrap();
        let mut present = pair.gate("p", 1);
        partition.emit_to(0, &Event::Idle).unwrap();
        assert!(matches!(present.next(), Ok(Some(Item::Event { .. }))));

        let overdue = (0..).find_map(|_| partition.write(1, &[1; 1000]).err()).unwrap();
        assert_eq!((overdue.kind(), overdue.channel()), (ErrorKind::Unreachable, Some(1)));
        partition.write(0, "goes on").unwrap();
        let mut finish = partition.finish();
        assert_eq!(finish.wait_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(drain(&mut present), [[Got::record("goes on"), Got::END]]);
        let overdue = finish.wait().unwrap_err();
        assert_eq!((overdue.kind(), overdue.channel()), (ErrorKind::Unreachable, Some(1)));
    });
}

#[test]
fn the_deadline_for_a_consumer_wakes_an_event_loop() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").consumer_timeout(Duration::from_millis(100)).open().unwrap();
    let descriptor = partition.readiness_fd().unwrap();
    let overdue = loop {
        partition.clear_readiness();
        match (0..).find_map(|_| partition.try_write(0, &[1; 1000]).err()).unwrap() {
            full if full.kind() == ErrorKind::Full => {
                poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
            }
            error => break error,
        }
    };
    assert_eq!(overdue.kind(), ErrorKind::Unreachable);
}
