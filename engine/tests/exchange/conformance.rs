//! One suite for every distance. Each case is a producer and a consumer that share nothing but an
//! address, and runs between threads, between processes, and over each TCP driver.

use std::time::Duration;

use tidegate::{Address, Barrier, ErrorKind, Event, Flush, Item, KeyGroups, Node, Record, Transport};
use tidegate_testkit::{Process, deadline, role, unique_shm};

use crate::common::{Got, Pair, Via, drain, first_error, gate, pattern};

type Produce = fn(&Node);
type Consume = fn(&Node, &Address, Transport);

fn in_one_process(via: Via, produce: Produce, consume: Consume) {
    let _deadline = deadline();
    let pair = Pair::new(via);
    std::thread::scope(|scope| {
        scope.spawn(|| produce(&pair.producer));
        consume(&pair.consumer, &pair.address, via.transport());
    });
}

fn in_two_processes(produce: Produce, consume: Consume) {
    let _deadline = deadline();
    if let Some(role) = role() {
        return produce(&Node::builder().listen(&role[0]).start().unwrap());
    }
    let (address, node) = (unique_shm(), Node::builder().start().unwrap());
    let producer = Process::spawn(&address);
    consume(&node, &address.parse().unwrap(), Transport::Shm);
    producer.succeed();
}

macro_rules! case {
    ($name:ident, $produce:expr, $consume:expr $(,)?) => {
        mod $name {
            use super::*;

            const PRODUCE: Produce = $produce;
            const CONSUME: Consume = $consume;

            #[test]
            fn threads() {
                in_one_process(Via::Thread, PRODUCE, CONSUME);
            }

            #[test]
            fn processes() {
                in_two_processes(PRODUCE, CONSUME);
            }

            #[test]
            fn uring() {
                in_one_process(Via::Uring, PRODUCE, CONSUME);
            }

            #[test]
            fn poll() {
                in_one_process(Via::Poll, PRODUCE, CONSUME);
            }

            #[test]
            fn caller_driven() {
                in_one_process(Via::CallerDriven, PRODUCE, CONSUME);
            }
        }
    };
}

fn finished(records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Got> {
    records.into_iter().map(Got::record).chain([Got::END]).collect()
}

/// Around the home buffer, the floating buffer and the spare, a run, and four times the pool.
fn awkward_sizes() -> impl Iterator<Item = Vec<u8>> {
    let edges = [4160, 65_536, 131_072 + 320].into_iter().flat_map(|edge| edge - 5..=edge + 1);
    [0, 1, 0]
        .into_iter()
        .chain(edges)
        .chain([1 << 20, 3 << 20, 17 << 20, 2])
        .enumerate()
        .map(|(seed, len)| pattern(seed, len))
}

case!(
    records_of_every_size_arrive_whole,
    |node| {
        let mut partition = node.partition("p").open().unwrap();
        awkward_sizes().for_each(|record| partition.write(0, &record).unwrap());
        partition.finish().wait().unwrap();
    },
    |node, address, transport| {
        let mut gate = gate(node, address, "p", 1);
        assert!(drain(&mut gate) == [finished(awkward_sizes())]);
        assert_eq!(gate.metrics().channels[0].transport, Some(transport));
    },
);

case!(
    many_channels_keep_their_order_under_backpressure,
    |node| {
        let mut partition = node.partition("p").subpartitions(100).pool_bytes(256 << 10).open().unwrap();
        for number in 0..200_000usize {
            partition
                .write_round_robin(Record::vectored(&[&number.to_le_bytes(), &[7; 90][..number % 91]]))
                .unwrap();
        }
        partition.finish().wait().unwrap();
    },
    |node, address, transport| {
        let mut gate = gate(node, address, "p", 100);
        let mut expected = Vec::from_iter(0..100usize);
        while let Some(item) = gate.next().unwrap() {
            let Item::Records(records) = item else { continue };
            let number = &mut expected[records.channel()];
            assert_eq!(records.len(), records.iter().count());
            for record in &records {
                assert_eq!((&record[..8], record.len()), (&number.to_le_bytes()[..], 8 + *number % 91));
                *number += 100;
            }
        }
        assert_eq!(expected, Vec::from_iter(200_000..200_100));
        let metrics = gate.metrics();
        assert!(metrics.channels.iter().all(|channel| channel.records == 2000 && channel.ended));
        assert!(transport == Transport::Tcp || metrics.copied_bytes == 0);
    },
);

case!(
    a_claim_is_committed_shortened_or_aborted,
    |node| {
        let mut partition = node.partition("p").pool_bytes(0).open().unwrap();
        for len in [10, 60_000] {
            partition.reserve(0, len).unwrap().fill(b'x');
            let mut claim = partition.reserve(0, len).unwrap();
            claim.copy_from_slice(&pattern(len, len));
            claim.truncate(len - 3);
            claim.commit();
        }
        assert_eq!(partition.reserve(0, 65_537).unwrap_err().kind(), ErrorKind::RecordTooLarge);
        assert_eq!(partition.write(1, b"").unwrap_err().kind(), ErrorKind::InvalidArgument);
        partition.write_vectored(0, &[b"a", b"", b"bc"]).unwrap();
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let expected = [&pattern(10, 10)[..7], &pattern(60_000, 60_000)[..59_997], b"abc"];
        assert!(drain(&mut gate(node, address, "p", 1)) == [finished(expected)]);
    },
);

fn events() -> [Event; 8] {
    [
        Event::Watermark(-5),
        Event::Idle,
        Event::Active,
        Event::User(pattern(1, 16 << 10).into()),
        Event::Barrier(Barrier::new(7, -1).with_payload(pattern(2, 16 << 10))),
        Event::CancelCheckpoint(u64::MAX),
        Event::User(Default::default()),
        Event::EndOfData,
    ]
}

fn mixed_size(round: usize) -> usize {
    if round == 33 { 5 << 20 } else { round * round * 7 % 9000 }
}

case!(
    broadcasts_and_events_stay_in_order_with_records,
    |node| {
        let mut partition = node.partition("p").subpartitions(3).open().unwrap();
        for (round, event) in events().iter().cycle().take(400).enumerate() {
            partition.write(round % 3, &pattern(round, round)).unwrap();
            partition.broadcast(&pattern(round, mixed_size(round))).unwrap();
            partition.broadcast(b"again").unwrap();
            partition.emit(event).unwrap();
        }
        partition.emit_to(1, &Event::Watermark(9)).unwrap();
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let mut expected = vec![Vec::new(); 3];
        for (round, event) in events().into_iter().cycle().take(400).enumerate() {
            expected[round % 3].push(Got::Record(pattern(round, round)));
            let shared =
                [Got::Record(pattern(round, mixed_size(round))), Got::record("again"), Got::Event(event)];
            expected.iter_mut().for_each(|channel| channel.extend(shared.clone()));
        }
        expected[1].push(Got::Event(Event::Watermark(9)));
        expected.iter_mut().for_each(|channel| channel.push(Got::END));
        assert!(drain(&mut gate(node, address, "p", 3)) == expected);
    },
);

case!(
    keys_go_to_their_owners,
    |node| {
        let mut partition = node.partition("p").subpartitions(7).open().unwrap();
        (0..500).map(|n| format!("key-{n}")).for_each(|key| partition.write_keyed(&key, &key).unwrap());
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let groups = KeyGroups::new(7).unwrap();
        let owned = |owner| {
            finished((0..500).map(|n| format!("key-{n}")).filter(|key| groups.subpartition(key) == owner))
        };
        assert_eq!(drain(&mut gate(node, address, "p", 7)), Vec::from_iter((0..7).map(owned)));
    },
);

const STAMPED_SIZES: [usize; 7] = [0, 1, 63, 64, 5000, 200_000, 6 << 20];

case!(
    alignment_and_timestamps_survive_and_kept_records_stay,
    |node| {
        let mut partition = node.partition("p").alignment(64).open().unwrap();
        for (index, len) in STAMPED_SIZES.into_iter().cycle().take(21).enumerate() {
            let bytes = pattern(index, len);
            let record = Record::new(&bytes);
            partition
                .write(0, if index % 2 == 0 { record.with_timestamp(-(index as i64)) } else { record })
                .unwrap();
        }
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let (mut gate, mut kept) = (gate(node, address, "p", 1), Vec::new());
        while let Some(item) = gate.next().unwrap() {
            let Item::Records(records) = item else { continue };
            for (timestamp, record) in records.timestamped() {
                assert_eq!(record.as_ptr().addr() % 64, 0);
                assert_eq!(timestamp, (kept.len() % 2 == 0).then_some(-(kept.len() as i64)));
                kept.push(records.keep(record));
            }
        }
        drop(gate);
        assert_eq!(kept.len(), 21);
        for (index, record) in kept.iter().enumerate() {
            assert!(*record == pattern(index, STAMPED_SIZES[index % 7]), "record {index}");
            assert!(record.is_empty() || record.as_ptr().addr() % 64 == 0);
        }
    },
);

case!(
    records_that_are_put_back_come_again,
    |node| {
        let mut partition = node.partition("p").flush(Flush::Manual).open().unwrap();
        (0..50_000u32).for_each(|number| partition.write(0, &number.to_le_bytes()).unwrap());
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let (mut gate, mut numbers) = (gate(node, address, "p", 1), Vec::new());
        while let Some(item) = gate.next().unwrap() {
            let Item::Records(mut records) = item else { continue };
            numbers.extend(
                records.by_ref().take(97).map(|record| u32::from_le_bytes(record.try_into().unwrap())),
            );
            records.put_back();
        }
        assert!(numbers.into_iter().eq(0..50_000));
    },
);

case!(
    a_silent_writer_is_flushed_and_hears_task_events,
    |node| {
        let (heard, answers) = std::sync::mpsc::channel();
        let handler =
            move |subpartition, payload: &[u8]| heard.send((subpartition, payload.to_vec())).unwrap();
        let mut partition = node.partition("p").subpartitions(2).on_task_event(handler).open().unwrap();
        for round in 0..60u8 {
            partition.write(1, &[round]).unwrap();
            assert_eq!(answers.recv().unwrap(), (1, vec![round]));
            // Long enough, at times, for the timer to let go of the channel and the gate to sleep.
            std::thread::sleep(Duration::from_micros(u64::from(round % 6) * 900));
        }
        partition.finish().wait().unwrap();
    },
    |node, address, _| {
        let mut gate = gate(node, address, "p", 2);
        let (handle, mut count) = (gate.handle(), 0);
        while let Some(item) = gate.next().unwrap() {
            let Item::Records(records) = item else { continue };
            count += records.len();
            records.for_each(|record| handle.send_task_event(1, record).unwrap());
        }
        assert_eq!(count, 60);
    },
);

/// Returns once both subpartitions have a consumer.
fn attached(node: &Node) -> tidegate::Partition {
    let (heard, greetings) = std::sync::mpsc::channel();
    let partition = node
        .partition("p")
        .subpartitions(2)
        .on_task_event(move |_, _| heard.send(()).unwrap())
        .open()
        .unwrap();
    assert_eq!(greetings.iter().take(2).count(), 2);
    partition
}

fn greeting_gate(node: &Node, address: &Address) -> tidegate::Gate {
    let gate = gate(node, address, "p", 2);
    gate.handle().broadcast_task_event(b"here").unwrap();
    gate
}

case!(
    a_failure_follows_the_records_with_its_reason,
    |node| {
        let mut partition = attached(node);
        partition.broadcast(b"last").unwrap();
        partition.fail("disk\nfull").wait().unwrap();
    },
    |node, address, _| {
        for channel in drain(&mut greeting_gate(node, address)) {
            assert_eq!(channel, [Got::record("last"), Got::Failed("disk\nfull".into())]);
        }
    },
);

case!(a_dropped_writer_fails_its_channels, |node| drop(attached(node)), |node, address, _| {
    let error = first_error(&mut greeting_gate(node, address));
    assert!(error.to_string().contains("dropped without finish"), "{error}");
});

case!(
    a_cancel_frees_a_blocked_writer_and_leaves_the_other_channel_alone,
    |node| {
        let mut partition = attached(node);
        let error = std::iter::repeat_with(|| partition.write(0, &[0; 1000])).find_map(Result::err).unwrap();
        assert_eq!((error.kind(), error.channel()), (ErrorKind::Cancelled, Some(0)));
        (0..10_000).for_each(|_| partition.broadcast(&[1; 1000]).unwrap());
        let error = partition.finish().wait().unwrap_err();
        assert_eq!((error.kind(), error.channel()), (ErrorKind::Cancelled, Some(0)));
    },
    |node, address, _| {
        let mut gate = greeting_gate(node, address);
        assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
        gate.cancel(0).unwrap();
        assert!(drain(&mut gate) == [Vec::new(), finished([[1; 1000]].repeat(10_000))]);
    },
);

case!(
    a_node_that_shuts_down_is_a_lost_peer,
    |node| {
        let mut partition = attached(node);
        node.shutdown();
        let error = std::iter::repeat_with(|| partition.write(0, &[0; 1000])).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Shutdown);
    },
    |node, address, transport| {
        let cause = if transport == Transport::Thread { ErrorKind::Shutdown } else { ErrorKind::PeerLost };
        assert_eq!(first_error(&mut greeting_gate(node, address)).kind(), cause);
    },
);
