//! Freeing the start of a long stream, and the quota.

use tempfile::tempdir;
use tidegate::{Error, ErrorKind, Event, Node, Position, Store};
use tidegate_testkit::deadline;

use crate::barrier;
use crate::common::{Got, Pair, Via, drain, first_error, on_every_transport, segments};
use crate::{after_barrier, after_records, assert_whole, open_at, read_from, sample, write};

/// The position that the error names as the oldest one kept.
#[track_caller]
fn oldest_in(error: &Error) -> Position {
    let text = error.to_string();
    let (_, rest) = text.split_once("the oldest one kept is ").unwrap_or_else(|| panic!("{text}"));
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn what_is_before_a_checkpoint_is_freed_and_the_error_names_the_oldest_position() {
    on_every_transport(|pair| {
        let (folder, stream) = (tempdir().unwrap(), sample(0, 1_000));
        let store = Store::new(folder.path()).segment_bytes(100_000);
        let mut partition = pair.producer.partition("p").store(store).open().unwrap();
        let stored = pair.producer.stored("p").unwrap();
        write(&mut partition, 0, &stream);
        assert_eq!(stored.free_before_checkpoint(11).unwrap_err().kind(), ErrorKind::NoSuchPosition);
        let before = stored.metrics().disk_bytes;
        stored.free_before_checkpoint(8).unwrap();
        assert!(stored.metrics().disk_bytes < before / 2);
        assert_eq!(stored.metrics().files, segments(folder.path()).len());
        partition.finish().wait().unwrap();

        assert_whole(&read_from(pair, 0, Position::after_barrier(8)), after_barrier(&stream, 8));
        for gone in [Position::START, Position::after_barrier(2)] {
            let error = first_error(&mut open_at(pair, 0, gone));
            assert_eq!(error.kind(), ErrorKind::NoSuchPosition);
            let oldest = oldest_in(&error);
            let kept = read_from(pair, 0, oldest);
            let rest = &stream[stream.len() + 1 - kept.len()..];
            assert!(after_records(&stream, oldest.records().unwrap() as usize).ends_with(rest));
            assert_whole(&kept, rest);
            assert_whole(&read_from(pair, 0, Position::OLDEST), rest);
        }
    });
}

#[test]
fn a_stream_beyond_its_size_stays_within_it_and_a_consumer_that_is_overtaken_is_told() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let store = Store::new(folder.path()).keep_bytes(2 << 20).max_bytes(4 << 20);
        let mut partition = pair.producer.partition("p").store(store).open().unwrap();
        let mut stalled = pair.gate("p", 1);
        let record = |index: u32| index.to_le_bytes().repeat(8_000);
        partition.write(0, &record(0)).unwrap();
        partition.flush();
        stalled.next().unwrap();
        (1..2_000).for_each(|index| partition.write(0, &record(index)).unwrap());
        partition.finish().wait().unwrap();
        assert!((2 << 20..=4 << 20).contains(&pair.producer.stored("p").unwrap().metrics().disk_bytes));

        let mut got = drain(&mut stalled).remove(0);
        let last = got.pop();
        assert_eq!(last, Some(Got::Error(ErrorKind::NoSuchPosition)));
        assert!(got.iter().zip(1..).all(|(got, index)| *got == Got::Record(record(index))));
    });
}

#[test]
fn past_the_quota_the_writer_and_then_its_consumers_get_the_cause() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let mut partition =
            pair.producer.partition("p").store(Store::new(folder.path()).max_bytes(3 << 20)).open().unwrap();
        let error = std::iter::repeat_with(|| partition.write(0, &[7; 1_000])).find_map(Result::err).unwrap();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("disk quota"), "{error}");
        assert!(partition.finish().wait().is_err());
        let sizes = segments(folder.path()).into_iter().map(|path| path.metadata().unwrap().len());
        assert!(sizes.sum::<u64>() <= 3 << 20);

        let mut got = read_from(pair, 0, Position::START);
        assert!(matches!(got.pop(), Some(Got::Failed(reason)) if reason.contains("disk quota")));
        assert!(got.len() > 2_500 && got.iter().all(|got| *got == Got::record([7; 1_000])));
    });
}

#[test]
fn a_count_of_records_is_gone_once_an_event_after_it_is() {
    for records in [0, 1] {
        let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
        let store = Store::new(folder.path()).segment_bytes(20_000);
        let mut partition = pair.producer.partition("p").store(store).open().unwrap();
        let mut stream = vec![Got::record("only"); records];
        stream.extend((0..200).map(|index| Got::Event(Event::User(vec![index; 4_000].into()))));
        stream.push(Got::Event(barrier(1)));
        write(&mut partition, 0, &stream);
        partition.finish().wait().unwrap();
        let start = Position::after_records(records as u64);
        assert_whole(&read_from(&pair, 0, start), &stream[records..]);

        pair.producer.stored("p").unwrap().free_before_checkpoint(1).unwrap();
        let error = first_error(&mut open_at(&pair, 0, start));
        assert_eq!(error.kind(), ErrorKind::NoSuchPosition);
        let kept = read_from(&pair, 0, oldest_in(&error));
        assert!(kept.len() < 200 && kept == read_from(&pair, 0, Position::OLDEST));
    }
}

#[test]
fn nothing_is_freed_for_a_barrier_that_cannot_be_read() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    crate::store(Store::new(folder.path()).segment_bytes(100_000), &sample(0, 300));
    let paths = segments(folder.path());
    // The id and the timestamp of barrier 3.
    let body = [3u64, 3_000].map(u64::to_le_bytes).concat();
    for path in &paths {
        let mut bytes = std::fs::read(path).unwrap();
        let Some(at) = bytes.windows(body.len()).position(|window| window == body) else { continue };
        bytes[at..][..body.len()].fill(0);
        std::fs::write(path, bytes).unwrap();
    }
    let stored = node.serve(folder.path()).unwrap().remove(0);
    assert_eq!(stored.free_before_checkpoint(3).unwrap_err().kind(), ErrorKind::InvalidState);
    assert_eq!(segments(folder.path()), paths);
    stored.free_before_checkpoint(2).unwrap();
    assert!(!paths[0].exists());
}

#[test]
fn a_writer_at_its_quota_goes_on_once_files_are_freed() {
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
    let mut partition =
        pair.producer.partition("p").store(Store::new(folder.path()).max_bytes(24 << 20)).open().unwrap();
    let (stored, record) =
        (pair.producer.stored("p").unwrap(), |index: u32| index.to_le_bytes().repeat(2_500));
    (0..1_800).for_each(|index| partition.write(0, &record(index)).unwrap());
    partition.emit(&barrier(1)).unwrap();
    let (refused, error) =
        (1_800..).find_map(|index| Some((index, partition.write(0, &record(index)).err()?))).unwrap();
    assert_eq!([error.kind(), stored.sync().unwrap_err().kind()], [ErrorKind::Limit; 2]);

    stored.free_before_checkpoint(1).unwrap();
    (refused..refused + 300).for_each(|index| partition.write(0, &record(index)).unwrap());
    partition.finish().wait().unwrap();
    let expected = Vec::from_iter((1_800..refused + 300).map(|index| Got::Record(record(index))));
    assert_whole(&read_from(&pair, 0, Position::after_barrier(1)), &expected);
}

#[test]
fn a_quota_a_little_above_what_is_kept_is_never_reached() {
    let (_deadline, folder, node) = (deadline(), tempdir().unwrap(), Node::builder().start().unwrap());
    let flood = |name, keep_bytes| {
        let store = Store::new(folder.path()).keep_bytes(keep_bytes).max_bytes(10 << 20);
        let mut partition = node.partition(name).store(store).open()?;
        (0..4_000).try_for_each(|_| partition.write(0, &[7; 10_000]))?;
        partition.finish().wait()
    };
    flood("eight", 8 << 20).unwrap();
    flood("nine", 9 << 20).unwrap();
    assert!(flood("eleven", 11 << 20).unwrap_err().to_string().contains("lower keep_bytes"));
}

#[test]
fn the_count_of_the_freed_records_opens_if_no_event_followed_them() {
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
    let mut partition =
        pair.producer.partition("p").store(Store::new(folder.path()).segment_bytes(2_000)).open().unwrap();
    let stored = pair.producer.stored("p").unwrap();
    write(&mut partition, 0, &[Got::Event(Event::Watermark(1)), Got::record([7; 3_000])]);
    partition.flush();
    stored.sync().unwrap();
    let rest = [Got::record("kept"), Got::Event(barrier(1))];
    write(&mut partition, 0, &rest);
    partition.finish().wait().unwrap();
    stored.free_before_checkpoint(1).unwrap();
    assert_eq!(oldest_in(&first_error(&mut open_at(&pair, 0, Position::START))), Position::after_records(1));
    assert_whole(&read_from(&pair, 0, Position::after_records(1)), &rest);
}
