//! A writer that goes on with the log of an earlier one. `faults/stored.rs` kills writers.

use std::fs;

use tempfile::tempdir;
use tidegate::{ErrorKind, Gate, Item, Node, Position, Store};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, on_every_transport, segments};
use crate::{after_barrier, assert_whole, barrier, open_at, read_from, sample, store, write};

/// Reads up to barrier `id`, and one item more.
fn position_past(gate: &mut Gate, id: u64) -> Position {
    while !matches!(gate.next().unwrap(), Some(Item::Event { event, .. }) if event == barrier(id)) {}
    gate.next().unwrap();
    gate.position(0).unwrap()
}

#[test]
fn a_writer_goes_on_after_one_that_finished_failed_or_never_was() {
    on_every_transport(|pair| {
        let (folder, stream) = (tempdir().unwrap(), sample(0, 300));
        let mut starts = Vec::new();
        for (run, part) in stream.chunks(102).enumerate() {
            pair.producer.stored("p").inspect(|stored| stored.close().unwrap());
            let store = Store::new(folder.path()).segment_bytes(300_000).append(true);
            let mut partition = pair.producer.partition("p").store(store).open().unwrap();
            let point = partition.append_point(0).unwrap();
            assert_eq!((point.records, point.barrier), (100 * run as u64, (run > 0).then_some(run as u64)));
            starts.push(point.position);
            write(&mut partition, 0, part);
            if run == 1 { partition.fail("its source is gone") } else { partition.finish() }.wait().unwrap();
        }
        for _ in 0..2 {
            assert!(pair.producer.stored("p").unwrap().metrics().complete);
            assert_whole(&read_from(pair, 0, Position::START), &stream);
            assert_whole(&read_from(pair, 0, Position::after_barrier(2)), after_barrier(&stream, 2));
            (0..3).for_each(|run| assert_whole(&read_from(pair, 0, starts[run]), &stream[102 * run..]));
            pair.producer.stored("p").unwrap().close().unwrap();
            pair.producer.serve(folder.path()).unwrap();
        }
    });
}

#[test]
fn what_follows_a_named_barrier_is_taken_back_and_its_readers_are_refused() {
    on_every_transport(|pair| {
        let (folder, mut stream) = (tempdir().unwrap(), sample(0, 400));
        store(Store::new(folder.path()).segment_bytes(300_000), &stream);
        let served = pair.producer.serve(folder.path()).unwrap().remove(0);
        let [early, late] = [1, 2].map(|id| position_past(&mut open_at(pair, 0, Position::START), id));
        let unread = read_from(pair, 0, early).len() - 1 - after_barrier(&stream, 2).len();
        served.close().unwrap();

        // The new records are as many as the old ones, and bring the same barriers.
        let other = sample(1, 400);
        stream.splice(204.., after_barrier(&other, 2).iter().cloned());
        store(Store::new(folder.path()).append_after_barrier(2), &stream[204..]);
        store(Store::new(folder.path()).append(true), &[]);
        pair.producer.serve(folder.path()).unwrap();
        assert_whole(&read_from(pair, 0, Position::START), &stream);
        assert_whole(&read_from(pair, 0, Position::after_barrier(3)), after_barrier(&other, 3));
        assert_whole(&read_from(pair, 0, early), &stream[204 - unread..]);
        assert_eq!(read_from(pair, 0, late), [Got::Error(ErrorKind::NoSuchPosition)]);
    });
}

#[test]
fn an_append_that_does_not_fit_is_refused_and_changes_nothing() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let mut partition = node.partition("p").subpartitions(2).store(folder.path()).open().unwrap();
    [1, 3].into_iter().for_each(|id| partition.emit(&barrier(id)).unwrap());
    partition.finish_subpartition(0).unwrap();
    partition.fail("before the next barrier").wait().unwrap();
    node.stored("p").unwrap().close().unwrap();
    let contents = || Vec::from_iter(segments(folder.path()).iter().map(|path| fs::read(path).unwrap()));
    let (before, store) = (contents(), || Store::new(folder.path()));
    let fitting = || node.partition("p").subpartitions(2);
    for (builder, kind, cause) in [
        (
            node.partition("p").store(store().append(true)),
            ErrorKind::InvalidState,
            "subpartitions = 2, not 1",
        ),
        (fitting().alignment(8).store(store().append(true)), ErrorKind::InvalidState, "alignment = 4, not 8"),
        (fitting().store(store().append_after_barrier(2)), ErrorKind::NoSuchPosition, "skips it"),
        (fitting().store(store().append_after_barrier(4)), ErrorKind::NoSuchPosition, "subpartition 1 stops"),
        (
            node.partition("q").store(store().append_after_barrier(1)),
            ErrorKind::NoSuchPosition,
            "nothing is stored",
        ),
    ] {
        let error = builder.open().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
        assert!(contents() == before);
    }
}

#[test]
fn a_file_that_a_writer_left_without_its_header_is_begun_again() {
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
    store(folder.path(), &[]);
    fs::write(&segments(folder.path())[0], "TGST").unwrap();
    let stream = sample(0, 10);
    store(Store::new(folder.path()).append(true), &stream);
    pair.producer.serve(folder.path()).unwrap();
    assert_whole(&read_from(&pair, 0, Position::START), &stream);
}

#[test]
fn a_subpartition_that_finished_before_the_barrier_goes_on_there_at_every_restart() {
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
    let open = |store| pair.producer.partition("p").subpartitions(2).store(store).open().unwrap();
    let mut partition = open(Store::new(folder.path()));
    partition.broadcast(b"before").unwrap();
    partition.finish_subpartition(0).unwrap();
    partition.emit(&barrier(7)).unwrap();
    for run in 0..4 {
        if run == 3 { partition.finish() } else { partition.fail("it has crashed") }.wait().unwrap();
        pair.producer.stored("p").unwrap().close().unwrap();
        partition = open(Store::new(folder.path()).append_after_barrier(7));
        assert_eq!([0, 1].map(|index| partition.append_point(index).unwrap().records), [1, 1]);
        partition.broadcast(b"after").unwrap();
        (run == 1).then(|| partition.emit(&barrier(8)).unwrap());
    }
    partition.finish().wait().unwrap();
    assert_whole(&read_from(&pair, 0, Position::START), &["before", "after"].map(Got::record));
}

/// Each run has the barrier that a writer goes on after, and those that it writes. A record comes before each of these,
/// and before its end. Returns the number of records that each one found.
fn records_found(runs: &[(Option<u64>, &[u64])]) -> Vec<u64> {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let run = |&(after, barriers): &(Option<u64>, &[u64])| {
        let store =
            after.into_iter().fold(Store::new(folder.path()).append(true), Store::append_after_barrier);
        let mut partition = node.partition("p").store(store).open().unwrap();
        let found = partition.append_point(0).unwrap().records;
        for &id in barriers {
            partition.write(0, b"before a barrier").unwrap();
            partition.emit(&barrier(id)).unwrap();
        }
        partition.write(0, b"before the end").unwrap();
        partition.finish().wait().unwrap();
        node.stored("p").unwrap().close().unwrap();
        found
    };
    runs.iter().map(run).collect()
}

#[test]
fn a_later_checkpoint_keeps_what_was_written_after_an_end_that_stood_for_an_earlier_one() {
    assert_eq!(records_found(&[(None, &[]), (Some(2), &[3]), (Some(3), &[])]), [0, 1, 2]);
    assert_eq!(records_found(&[(None, &[]), (Some(2), &[]), (Some(3), &[])]), [0, 1, 2]);
}

#[test]
fn an_earlier_checkpoint_takes_back_what_a_later_one_had_kept() {
    assert_eq!(records_found(&[(None, &[5]), (Some(6), &[]), (Some(5), &[])]), [0, 2, 1]);
    assert_eq!(
        records_found(&[(None, &[]), (Some(2), &[]), (Some(3), &[4]), (None, &[]), (Some(2), &[])]),
        [0, 1, 2, 4, 1]
    );
}

#[test]
fn freeing_succeeds_after_a_restart_that_reopened_a_finished_subpartition() {
    for is_served in [false, true] {
        let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
        let store = Store::new(folder.path()).segment_bytes(10_000);
        let open = |store| pair.producer.partition("p").subpartitions(2).store(store).open().unwrap();
        let (mut partition, mut stored) = (open(store.clone()), pair.producer.stored("p").unwrap());
        partition.finish_subpartition(0).unwrap();
        for _ in 0..4 {
            partition.write(1, &[0; 20_000]).unwrap();
            partition.flush();
            stored.sync().unwrap();
        }
        partition.emit(&barrier(7)).unwrap();
        partition.fail("it has crashed").wait().unwrap();
        stored.close().unwrap();

        partition = open(store.clone().append_after_barrier(7));
        stored = pair.producer.stored("p").unwrap();
        partition.broadcast(b"after").unwrap();
        partition.flush();
        stored.sync().unwrap();
        if is_served {
            stored.close().unwrap();
            stored = pair.producer.serve(folder.path()).unwrap().remove(0);
        }
        assert_eq!(stored.free_before_checkpoint(8).unwrap_err().kind(), ErrorKind::NoSuchPosition);
        stored.free_before_checkpoint(7).unwrap();
        // A new writer does not know what the consumers of an earlier checkpoint need, and keeps it all.
        assert_eq!(stored.metrics().disk_bytes < 40_000, is_served);

        stored.close().unwrap();
        partition = open(store.append_after_barrier(7));
        assert_eq!([0, 1].map(|index| partition.append_point(index).unwrap().records), [0, 4]);
    }
}

#[test]
fn freeing_succeeds_after_retention_has_taken_the_restart_that_reopened_a_subpartition() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let store = Store::new(folder.path()).segment_bytes(10_000).keep_bytes(50_000);
    let open = |store| node.partition("p").subpartitions(2).store(store).open().unwrap();
    let mut partition = open(store.clone());
    partition.finish_subpartition(0).unwrap();
    partition.emit(&barrier(7)).unwrap();
    partition.fail("it has crashed").wait().unwrap();
    node.stored("p").unwrap().close().unwrap();

    let (mut partition, stored) = (open(store.append_after_barrier(7)), node.stored("p").unwrap());
    for _ in 0..10 {
        partition.broadcast(&[0; 10_000]).unwrap();
        partition.flush();
        stored.sync().unwrap();
    }
    assert!(stored.metrics().disk_bytes < 100_000);
    assert_eq!(stored.free_before_checkpoint(8).unwrap_err().kind(), ErrorKind::NoSuchPosition);
    stored.free_before_checkpoint(7).unwrap();
    assert!(stored.metrics().disk_bytes >= 50_000);
}

#[test]
fn a_barrier_that_the_log_has_already_is_refused() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    store(folder.path(), &[Got::Event(barrier(7))]);
    let mut partition = node.partition("p").store(Store::new(folder.path()).append(true)).open().unwrap();
    let error = partition.emit(&barrier(7)).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("above 7"), "{error}");
    partition.emit(&barrier(8)).unwrap();
}
