//! The recorded files of each version must open for ever. Never record them again.

use std::path::Path;

use tidegate::{Address, Compression, ErrorKind, Event, Item, Node, Position, Record, Store};
use tidegate_testkit::deadline;

use crate::barrier;
use crate::common::{Got, drain};

const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/data/version-1");

/// Those files, after [`append`].
const APPENDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/data/version-2");

/// The records of `subpartition` after each barrier but the last. The long one spans chunks.
fn round(subpartition: usize, id: u64) -> [Vec<u8>; 3] {
    let long = if (subpartition, id) == (1, 2) { 150_000 } else { 40 };
    [Vec::new(), format!("{subpartition}/{id}").into(), b"tide".repeat(long / 4)]
}

fn events(id: u64) -> [Event; 3] {
    [Event::Watermark(id as i64), Event::User(vec![id as u8; 3].into()), barrier(id)]
}

/// Writes the rounds from `first` on.
fn record(store: Store, first: u64) {
    let node = Node::builder().start().unwrap();
    let builder = node.partition("fixture").subpartitions(2).alignment(8).compression(Compression::Lz4);
    let mut partition = builder.store(store.segment_bytes(1)).open().unwrap();
    for id in first..=8 {
        for to in 0..2 {
            for bytes in round(to, id) {
                partition.write(to, Record::new(&bytes).with_timestamp(-(id as i64))).unwrap();
            }
        }
        events(id).iter().for_each(|event| partition.emit(event).unwrap());
        // This writes a batch, and frees nothing.
        node.stored("fixture").unwrap().free_before_checkpoint(u64::MAX).unwrap_err();
    }
    partition.finish().wait().unwrap();
}

/// Copies the files of version 1 to `folder`, and writes all after barrier 5 again.
fn append(folder: &Path) {
    for entry in Path::new(RECORDED).read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(folder.join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    record(Store::new(folder).append_after_barrier(5), 6);
}

fn check(folder: &Path) {
    let node = Node::builder().start().unwrap();
    let metrics = node.serve(folder).unwrap()[0].metrics();
    assert!(metrics.complete && metrics.files > 1, "{metrics:?}");
    let open = |subpartition, position| {
        node.gate()
            .channel(Address::this_node(), "fixture", subpartition)
            .starting_at(position)
            .open()
            .unwrap()
    };
    for (subpartition, first, position) in
        [(0, 1, Position::START), (1, 1, Position::START), (1, 8, Position::after_barrier(7))]
    {
        let expected = (first..=8).flat_map(|id| {
            round(subpartition, id).map(Got::Record).into_iter().chain(events(id).map(Got::Event))
        });
        assert!(drain(&mut open(subpartition, position))[0] == Vec::from_iter(expected.chain([Got::END])));
    }
    let mut gate = open(0, Position::after_records(4));
    let Some(Item::Records(records)) = gate.next().unwrap() else { panic!("records are left") };
    assert_eq!(records.timestamped().next(), Some((Some(-2), &b"0/2"[..])));
}

#[test]
fn the_recorded_files_of_version_1_open_whole() {
    let _deadline = deadline();
    check(Path::new(RECORDED));
}

#[test]
fn a_position_that_names_only_its_log_opens_on_each_subpartition() {
    let (_deadline, node) = (deadline(), Node::builder().start().unwrap());
    node.serve(RECORDED).unwrap();
    for subpartition in 0..2 {
        let read_from = |position: &str| {
            let channel = node.gate().channel(Address::this_node(), "fixture", subpartition);
            drain(&mut channel.starting_at(position.parse().unwrap()).open().unwrap())
        };
        assert_eq!(read_from("21+21@fc29c9a6fe77549e"), read_from("barrier:7"));
    }
}

#[test]
fn the_same_stream_stored_now_reads_alike() {
    let (_deadline, folder) = (deadline(), tempfile::tempdir().unwrap());
    record(Store::new(folder.path()), 1);
    check(folder.path());
}

#[test]
fn the_files_of_version_1_are_appended_to_and_those_of_version_2_open_whole() {
    let (_deadline, folder) = (deadline(), tempfile::tempdir().unwrap());
    append(folder.path());
    record(Store::new(folder.path()).append(true), 9);
    for folder in [folder.path(), Path::new(APPENDED)] {
        check(folder);
        let node = Node::builder().start().unwrap();
        node.serve(folder).unwrap();
        let read_from = |position: &str| {
            let channel = node.gate().channel(Address::this_node(), "fixture", 1);
            drain(&mut channel.starting_at(position.parse().unwrap()).open().unwrap()).remove(0)
        };
        assert_eq!(read_from("15+15@fc29c9a6fe77549e"), read_from("barrier:5"));
        assert_eq!(read_from("16+15@fc29c9a6fe77549e"), [Got::Error(ErrorKind::NoSuchPosition)]);
        assert_eq!(read_from("time:2000-01-01T00:00:00Z"), read_from("start"));
    }
}
