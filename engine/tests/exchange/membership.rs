//! Channels that join a running gate.

use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{Address, ErrorKind, Event, Gate, Item, Node, ProducerState, Resume};
use tidegate_testkit::{deadline, until};

use crate::common::{Got, drain, first_error, on_every_transport};

/// Reads as an event loop does, up to the next run, and returns its channel.
fn next_run_by_descriptor(gate: &mut Gate, ready: &OwnedFd) -> usize {
    loop {
        poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
        if let Poll::Ready(Ok(Some(Item::Records(records)))) = gate.try_next() {
            return records.channel();
        }
    }
}

#[test]
fn a_readiness_descriptor_serves_the_members_and_channels_that_come_after_it() {
    on_every_transport(|pair| {
        let mut watched = pair.gate("1", 1);
        let ready = watched.readiness_fd().unwrap();
        let larger = Gate::union([pair.gate("2", 1), pair.gate("3", 1)]).unwrap();
        let mut union = Gate::union([pair.gate("0", 1), Gate::union([watched, larger]).unwrap()]).unwrap();
        assert_eq!(union.handle().add_channel(&pair.address, "4", 0).unwrap(), 4);
        let mut partitions = Vec::new();
        for channel in 0..5 {
            assert!(union.try_next().is_pending());
            partitions.push(pair.producer.partition(channel.to_string()).open().unwrap());
            partitions[channel].write(0, "x").unwrap();
            assert_eq!(next_run_by_descriptor(&mut union, &ready), channel);
        }
    });
}

#[test]
fn another_thread_adds_channels_while_the_gate_reads_or_sleeps() {
    const CHANNELS: u8 = 40;
    on_every_transport(|pair| {
        for asynchronous in [false, true] {
            let mut gate = pair.consumer.gate().open().unwrap();
            let (handle, mut got) = (gate.handle(), Vec::new());
            handle.keep_open(true);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for channel in 0..CHANNELS {
                        let name = format!("{asynchronous}-{channel}");
                        let mut partition = pair.producer.partition(&name).pool_bytes(0).open().unwrap();
                        assert_eq!(handle.add_channel(&pair.address, name, 0).unwrap(), usize::from(channel));
                        partition.write(0, &[channel]).unwrap();
                        partition.finish().wait().unwrap();
                    }
                    handle.keep_open(false);
                });
                while let Some(item) =
                    if asynchronous { futures_executor::block_on(gate.next_async()) } else { gate.next() }
                        .unwrap()
                {
                    if let Item::Records(records) = item {
                        got.extend(records.iter().map(|record| (records.channel(), record[0])));
                    }
                }
            });
            assert_eq!(got, Vec::from_iter((0..CHANNELS).map(|channel| (channel.into(), channel))));
        }
    });
}

#[test]
fn a_failed_channel_is_replaced_only_where_it_stopped_or_with_the_gap_accepted() {
    on_every_transport(|pair| {
        let mut gate = pair.gate("first", 1);
        let handle = gate.handle();
        let replace = |name, resume| handle.replace_channel(0, &pair.address, name, 0, resume);
        let fail_after_two = |gate: &mut Gate, name| {
            let mut partition = pair.producer.partition(name).open().unwrap();
            partition.write(0, "one").unwrap();
            assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
            partition.write(0, &[2; 300_000]).unwrap();
            assert_eq!(replace("early", Resume::AcceptGap).unwrap_err().kind(), ErrorKind::InvalidArgument);
            drop(partition.fail("gone"));
            assert_eq!(first_error(gate).reason(), Some("gone"));
        };
        fail_after_two(&mut gate, "first");
        assert_eq!(handle.resume_position(0), Some(2));
        for start in [1, 3] {
            assert_eq!(replace("second", Resume::At(start)).unwrap_err().kind(), ErrorKind::InvalidState);
        }
        replace("second", Resume::At(2)).unwrap();
        fail_after_two(&mut gate, "second");
        assert_eq!(handle.resume_position(0), Some(4));

        replace("third", Resume::AcceptGap).unwrap();
        let _finish = pair.producer.partition("third").open().unwrap().finish();
        assert_eq!(drain(&mut gate), [[Got::END]]);
        let channel = &gate.metrics().channels[0];
        assert_eq!((channel.partition.as_str(), channel.records, channel.ended), ("third", 4, true));
        assert_eq!(replace("fourth", Resume::AcceptGap).unwrap_err().kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn an_added_channel_has_its_gates_settings_and_can_be_controlled_at_once() {
    let _deadline = deadline();
    let (node, here) = (Node::builder().start().unwrap(), Address::this_node());
    let state = |source: tidegate::ChannelSource<'_>| ProducerState::Failed(source.channel().to_string());
    let mut gate = node.gate().unknown_channel("p", 0).producer_state(state).open().unwrap();
    for channel in 1..=2 {
        assert_eq!(gate.handle().add_channel(&here, "absent", 0).unwrap(), channel);
    }
    assert_eq!((gate.channels(), gate.metrics().channels.len()), (3, 3));
    gate.cancel(1).unwrap();
    let error = first_error(&mut gate);
    assert_eq!((error.channel(), error.reason()), (Some(2), Some("2")));
    assert_eq!(gate.handle().add_channel(&here, "", 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_members_handle_keeps_its_own_channels_and_adds_none() {
    let _deadline = deadline();
    let (node, here) = (Node::builder().start().unwrap(), Address::this_node());
    let [left, right] = ["left", "right"].map(|name| node.gate().unknown_channel(name, 0).open().unwrap());
    let handle = right.handle();
    let mut union = Gate::union([left, right]).unwrap();
    let _finish = node.partition("right").open().unwrap().finish();
    handle.locate(0, &here).unwrap();
    assert!(matches!(union.next(), Ok(Some(Item::Event { channel: 1, event: Event::End }))));
    assert!(handle.add_channel(&here, "more", 0).unwrap_err().to_string().contains("union"));
}

#[test]
fn channels_that_end_in_a_running_gate_give_their_memory_back() {
    on_every_transport(|pair| {
        let mut gate = pair.consumer.gate().open().unwrap();
        let mut come_and_go = |index: usize| {
            let name = index.to_string();
            let mut partition = pair.producer.partition(&name).open().unwrap();
            let channel = gate.handle().add_channel(&pair.address, name, 0).unwrap();
            partition.write(0, &[0; 10_000]).unwrap();
            assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
            match index % 3 {
                0 => drop(partition.finish()),
                1 => drop(partition.fail("gone")),
                _ => gate.cancel(channel).unwrap(),
            }
            drain(&mut gate);
        };
        let used_bytes = || pair.consumer.metrics().used_bytes + pair.producer.metrics().used_bytes;
        come_and_go(0);
        let after_the_first = used_bytes();
        (1..30).for_each(come_and_go);
        // The nodes' threads free the last ones.
        until(|| used_bytes() <= after_the_first);
    });
}

/// Writes the numbers as records, with a user event after each.
fn store_numbers(node: &tidegate::Node, name: &str, folder: &std::path::Path) {
    let mut partition = node.partition(name).store(folder).open().unwrap();
    for number in 0..6 {
        partition.write(0, &[number]).unwrap();
        partition.emit(&Event::User(vec![number].into())).unwrap();
    }
    partition.finish().wait().unwrap();
}

fn numbers_from(first: u8) -> Vec<Got> {
    let numbered = |number| [Got::record([number]), Got::Event(Event::User(vec![number].into()))];
    (first..6).flat_map(numbered).chain([Got::END]).collect()
}

#[test]
fn a_stored_replacement_goes_on_at_the_record_where_the_channel_stopped() {
    on_every_transport(|pair| {
        let folder = tempfile::tempdir().unwrap();
        store_numbers(&pair.producer, "all", folder.path());
        for (name, is_stored, first) in [("ordinary", false, 0), ("stored", true, 2)] {
            let partition = pair.producer.partition(name);
            let mut partition =
                if is_stored { partition.store(folder.path()) } else { partition }.open().unwrap();
            let gate = pair.consumer.gate().channel(&pair.address, name, 0);
            let mut gate = gate.starting_at(tidegate::Position::after_records(first)).open().unwrap();
            (0..3).for_each(|number| partition.write(0, &[number]).unwrap());
            while gate.metrics().channels[0].records < 3 - first {
                gate.next().unwrap();
            }
            drop(partition.fail("gone"));
            assert_eq!(first_error(&mut gate).reason(), Some("gone"));
            gate.handle().replace_channel(0, &pair.address, "all", 0, Resume::At(3 - first)).unwrap();
            assert_eq!(drain(&mut gate)[0], numbers_from(2)[1..], "{name}");
        }
    });
}

#[test]
fn a_replacement_on_the_same_stored_partition_repeats_no_event() {
    on_every_transport(|pair| {
        let folder = tempfile::tempdir().unwrap();
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        let mut gate = pair.gate("p", 1);
        partition.write(0, "record").unwrap();
        partition.emit(&Event::Watermark(1)).unwrap();
        while !matches!(gate.next().unwrap(), Some(Item::Event { .. })) {}
        drop(partition.fail("gone"));
        assert_eq!(first_error(&mut gate).reason(), Some("gone"));
        gate.handle().replace_channel(0, &pair.address, "p", 0, Resume::At(1)).unwrap();
        assert_eq!(drain(&mut gate), [[Got::Failed("gone".into())]]);
    });
}
