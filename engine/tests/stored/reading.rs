//! Reading again, from positions, and while the writer goes on.

use std::sync::mpsc;
use std::task::Poll;
use std::time::Duration;

use tempfile::tempdir;
use tidegate::{Compression, ErrorKind, Event, Input, InputItem, Item, Position, Record, Resume, Stage};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, first_error, on_every_transport};
use crate::{after_barrier, after_records, assert_whole, barrier, open_at, read_from, sample, store, write};

#[test]
fn a_writer_finishes_with_no_consumer_and_several_read_it_later_at_once_and_again() {
    on_every_transport(|pair| {
        let (folder, streams) = (tempdir().unwrap(), [0, 1, 2].map(|seed| sample(seed, 400)));
        let builder = pair.producer.partition("p").subpartitions(3).pool_bytes(256 << 10);
        let mut partition = builder.store(folder.path()).open().unwrap();
        for index in 0..streams[0].len() {
            (0..3).for_each(|to| write(&mut partition, to, &streams[to][index..=index]));
        }
        partition.finish().wait().unwrap();

        for _ in 0..2 {
            let order = [2, 0, 0, 1, 0];
            let add = |gate: tidegate::GateBuilder, index| gate.channel(&pair.address, "p", index);
            let got = drain(&mut order.into_iter().fold(pair.consumer.gate(), add).open().unwrap());
            got.iter().zip(order).for_each(|(got, index)| assert_whole(got, &streams[index]));
        }
        let metrics = pair.producer.stored("p").unwrap().metrics();
        assert!(metrics.complete && !metrics.writing && metrics.files == 1, "{metrics:?}");
    });
}

#[test]
fn another_node_serves_the_folder_from_any_position() {
    let (folder, stream) = (tempdir().unwrap(), sample(0, 400));
    store(tidegate::Store::new(folder.path()).segment_bytes(300_000), &stream);
    on_every_transport(|pair| {
        pair.producer.serve(folder.path()).unwrap();
        for count in [0, 1, 100, 150, 151, 333, 400] {
            let got = read_from(pair, 0, Position::after_records(count as u64));
            assert_whole(&got, after_records(&stream, count));
        }
        for id in [1, 2, 4] {
            assert_whole(&read_from(pair, 0, Position::after_barrier(id)), after_barrier(&stream, id));
        }
        for (position, cause) in [
            (Position::after_records(401), "after 400 records"),
            (Position::after_barrier(0), "the next is 1"),
        ] {
            let error = first_error(&mut open_at(pair, 0, position));
            assert!(
                error.kind() == ErrorKind::NoSuchPosition && error.to_string().contains(cause),
                "{error}"
            );
        }
    });
}

#[test]
fn a_saved_position_gives_exactly_the_rest() {
    let (folder, stream) = (tempdir().unwrap(), sample(0, 300));
    store(folder.path(), &stream);
    on_every_transport(|pair| {
        pair.producer.serve(folder.path()).unwrap();
        // Each gate reads one item, and the next starts from the text of its position.
        let (mut got, mut saved) = (Vec::new(), Position::START.to_string());
        while got.last() != Some(&Got::END) {
            let mut gate = open_at(pair, 0, saved.parse().unwrap());
            match gate.next().unwrap().unwrap() {
                Item::Records(records) => got.extend(records.map(Got::record)),
                Item::Event { event, .. } => got.push(Got::Event(event)),
                other => panic!("{other:?}"),
            }
            saved = gate.position(0).unwrap().to_string();
        }
        assert_whole(&got, &stream);
    });
}

#[test]
fn a_position_of_an_earlier_run_or_a_partition_with_no_store_is_refused() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Poll), tempdir().unwrap());
    store(folder.path(), &sample(0, 10));
    let served = pair.producer.serve(folder.path()).unwrap();
    let mut gate = open_at(&pair, 0, Position::START);
    gate.next().unwrap();
    let saved = gate.position(0).unwrap();
    served[0].close().unwrap();

    store(tidegate::Store::new(folder.path()).replace(true), &sample(1, 10));
    let served = pair.producer.serve(folder.path()).unwrap();
    let error = first_error(&mut open_at(&pair, 0, saved));
    assert!(error.kind() == ErrorKind::NoSuchPosition && error.to_string().contains("earlier"), "{error}");
    served[0].delete().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);

    let _plain = pair.producer.partition("p").open().unwrap();
    let error = first_error(&mut open_at(&pair, 0, Position::after_records(1)));
    assert!(error.kind() == ErrorKind::NoSuchPosition && error.to_string().contains("stored"), "{error}");
}

#[test]
fn a_consumer_waits_for_a_position_that_is_not_written_yet() {
    on_every_transport(|pair| {
        let (folder, stream) = (tempdir().unwrap(), sample(0, 300));
        let mut early = open_at(pair, 0, Position::after_barrier(2));
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        write(&mut partition, 0, &stream);
        partition.finish().wait().unwrap();
        assert_whole(&drain(&mut early)[0], after_barrier(&stream, 2));
    });
}

#[test]
fn a_failure_and_a_dropped_writer_are_stored_with_the_records_before_them() {
    on_every_transport(|pair| {
        for reason in [Some("the source is gone"), None] {
            let folder = tempdir().unwrap();
            let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
            partition.write(0, b"last words").unwrap();
            partition.flush();
            match reason {
                Some(reason) => partition.fail(reason).wait().unwrap(),
                None => drop(partition),
            }
            let live = read_from(pair, 0, Position::START);
            assert!(
                matches!(&live[..], [Got::Record(_), Got::Failed(why)] if why.contains(reason.unwrap_or("dropped"))),
                "{live:?}"
            );
            pair.producer.stored("p").unwrap().close().unwrap();

            let served = pair.producer.serve(folder.path()).unwrap().remove(0);
            assert_eq!((read_from(pair, 0, Position::START), served.metrics().complete), (live, false));
            served.close().unwrap();
        }
    });
}

#[test]
fn timestamps_alignment_broadcasts_and_task_events_pass_through_a_compressed_store() {
    on_every_transport(|pair| {
        let (folder, (heard, task_events)) = (tempdir().unwrap(), mpsc::channel());
        let builder =
            pair.producer.partition("p").subpartitions(2).alignment(64).compression(Compression::Lz4);
        let builder = builder.on_task_event(move |from, bytes| heard.send((from, bytes.to_vec())).unwrap());
        let mut partition = builder.store(folder.path()).open().unwrap();
        let line = b"GET /index.html 200 ".repeat(10);
        (0..10_000).for_each(|time| partition.broadcast(Record::new(&line).with_timestamp(time)).unwrap());
        partition.finish().wait().unwrap();
        assert!(pair.producer.stored("p").unwrap().metrics().disk_bytes < 500_000);

        let (mut gate, mut times) = (open_at(pair, 1, Position::after_records(7)), 7..10_000);
        gate.handle().send_task_event(0, b"hello").unwrap();
        assert_eq!(task_events.recv().unwrap(), (1, b"hello".to_vec()));
        while let Some(Item::Records(records)) = gate.next().unwrap() {
            for (time, bytes) in records.timestamped() {
                assert!(time == times.next() && bytes == line && bytes.as_ptr().addr().is_multiple_of(64));
            }
        }
        assert!(times.is_empty());
    });
}

#[test]
fn an_input_checkpoints_a_replay() {
    let (folder, stream) =
        (tempdir().unwrap(), [Got::record("a"), Got::Event(barrier(1)), Got::Event(Event::EndOfData)]);
    store(folder.path(), &stream);
    on_every_transport(|pair| {
        pair.producer.serve(folder.path()).unwrap();
        let (mut input, mut seen) = (Input::builder(pair.gate("p", 1)).open().unwrap(), String::new());
        while let Some(item) = input.next().unwrap() {
            seen += &match item {
                InputItem::Records(records) => format!("{} record, ", records.count()),
                other => format!("{other:?}"),
            };
        }
        assert!(seen.starts_with("1 record, Event(Snapshot") && seen.contains("Completed"), "{seen}");
    });
}

#[test]
fn a_position_of_another_subpartition_is_refused() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Thread), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").subpartitions(2).store(folder.path()).open().unwrap();
    (0..10).for_each(|index| partition.write(index % 2, b"record").unwrap());
    partition.finish().wait().unwrap();
    for (own, other) in [(0, 1), (1, 0)] {
        let mut gate = open_at(&pair, own, Position::START);
        gate.next().unwrap();
        let saved = gate.position(0).unwrap();
        assert_eq!(read_from(&pair, own, saved).last(), Some(&Got::END));
        let error = first_error(&mut open_at(&pair, other, saved));
        assert!(
            error.kind() == ErrorKind::NoSuchPosition && error.to_string().contains("subpartition"),
            "{error}"
        );
    }
}

#[test]
fn the_latest_position_gives_only_what_is_written_after_the_channel_has_opened() {
    on_every_transport(|pair| {
        let (folder, stream) = (tempdir().unwrap(), sample(0, 300));
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        write(&mut partition, 0, &stream[..200]);
        partition.flush();
        pair.producer.stored("p").unwrap().sync().unwrap();
        let mut gate = crate::opened_at(pair, Position::LATEST);
        write(&mut partition, 0, &stream[200..]);
        partition.finish().wait().unwrap();
        assert_whole(&drain(&mut gate)[0], &stream[200..]);
        assert_whole(&read_from(pair, 0, Position::LATEST), &[]);
    });
}

#[test]
fn a_position_that_never_comes_is_told_from_a_partition_that_never_does() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let _partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        // The timeout must not pass while the nodes are still connecting.
        let _connected = crate::opened_at(pair, Position::LATEST);
        let gate = pair.consumer.gate().request_timeout(Duration::from_millis(500));
        let add = |gate: tidegate::GateBuilder, name| {
            gate.channel(&pair.address, name, 0).starting_at(Position::after_barrier(1))
        };
        let got = drain(&mut ["p", "absent"].into_iter().fold(gate, add).open().unwrap());
        assert_eq!(
            got,
            [[Got::Error(ErrorKind::NoSuchPosition)], [Got::Error(ErrorKind::PartitionNotFound)]]
        );
    });
}

#[test]
fn a_channel_is_added_and_replaced_at_a_position() {
    let (folder, stream) = (tempdir().unwrap(), sample(0, 300));
    store(folder.path(), &stream);
    on_every_transport(|pair| {
        pair.producer.serve(folder.path()).unwrap();
        let mut gate = open_at(pair, 0, Position::after_records(301));
        assert_eq!(first_error(&mut gate).kind(), ErrorKind::NoSuchPosition);
        let handle = gate.handle();
        handle.replace_channel(0, &pair.address, "p", 0, Resume::From(Position::after_barrier(2))).unwrap();
        assert_eq!(handle.add_channel_at(&pair.address, "p", 0, Position::after_records(7)).unwrap(), 1);
        let got = drain(&mut gate);
        assert_whole(&got[0], after_barrier(&stream, 2));
        assert_whole(&got[1], after_records(&stream, 7));
    });
}

#[test]
fn a_stage_with_a_stored_output_ends_only_when_its_connected_consumers_have_read_it() {
    on_every_transport(|pair| {
        let (folder, source) = (tempdir().unwrap(), pair.producer.partition("source").open().unwrap());
        let output = pair.producer.partition("p").store(folder.path()).open().unwrap();
        let input = pair.producer.gate().channel(tidegate::Address::this_node(), "source", 0).open().unwrap();
        let mut stage = Stage::open(Input::builder(input), [output]).unwrap();
        let (mut sink, _finish) = (crate::opened_at(pair, Position::START), source.finish());
        (0..1_000).for_each(|_| stage.outputs()[0].send(0, &[7; 10_000][..]).unwrap());
        let mut is_done = || matches!(stage.next_timeout(Duration::from_millis(5)), Poll::Ready(Ok(None)));
        while pair.producer.stored("p").unwrap().metrics().writing {
            assert!(!is_done());
        }
        assert!(!is_done());
        std::thread::scope(|scope| {
            scope.spawn(move || assert_eq!(drain(&mut sink)[0].len(), 1_002));
            while stage.next().unwrap().is_some() {}
            pair.producer.shutdown();
        });
    });
}

#[test]
fn checkpoints_of_a_live_stored_channel_complete_one_at_a_time_in_every_mode() {
    use tidegate::{AbortReason, CheckpointMode, InputEvent};
    for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::Unaligned] {
        on_every_transport(|pair| {
            let folder = tempdir().unwrap();
            let mut partition =
                pair.producer.partition("p").subpartitions(2).store(folder.path()).open().unwrap();
            let mut input = Input::builder(pair.gate("p", 2)).mode(mode).consumers(1).open().unwrap();
            for ids in [1..2, 2..12, 12..13] {
                for id in ids.clone() {
                    partition.broadcast(b"between").unwrap();
                    partition.emit(&barrier(id)).unwrap();
                }
                let mut steps = Vec::new();
                while steps.last() != Some(&("completed", ids.end - 1)) {
                    match input.next().unwrap().unwrap() {
                        InputItem::Event(InputEvent::Snapshot(barrier)) => {
                            steps.push(("snapshot", barrier.id()))
                        }
                        InputItem::Event(InputEvent::Completed(done)) => steps.push(("completed", done.id())),
                        // Unaligned, no channel is blocked. So its next barrier may pass the other channel's.
                        InputItem::Event(InputEvent::Aborted {
                            id,
                            reason: AbortReason::Subsumed { .. },
                            ..
                        }) if mode == CheckpointMode::Unaligned => steps.push(("subsumed", id)),
                        InputItem::Event(other) => panic!("{other:?}"),
                        InputItem::Records(_) => {}
                    }
                }
                if mode == CheckpointMode::ExactlyOnce {
                    assert_eq!(
                        steps,
                        Vec::from_iter(ids.flat_map(|id| [("snapshot", id), ("completed", id)]))
                    );
                }
                // Each snapshot has its outcome before the next is taken.
                let is_concluded = |pair: &[(&str, u64)]| {
                    pair[0].0 != "snapshot" || pair[1].0 != "snapshot" && pair[1].1 == pair[0].1
                };
                assert!(steps.windows(2).all(is_concluded), "{steps:?}");
            }
        });
    }
}
