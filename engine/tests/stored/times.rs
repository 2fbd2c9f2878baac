//! Positions by time, and freeing by age.

use std::time::{Duration, Instant, SystemTime};

use tempfile::tempdir;
use tidegate::{ErrorKind, Partition, Position, Store};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, on_every_transport, segments};
use crate::{assert_whole, open_at, read_from, sample, write};

/// Writes `stream`, and returns a time after it and before whatever is written next.
fn write_timed(pair: &Pair, partition: &mut Partition, stream: &[Got]) -> Position {
    write(partition, 0, stream);
    partition.flush();
    pair.producer.stored("p").unwrap().sync().unwrap();
    // Times are whole milliseconds.
    std::thread::sleep(Duration::from_millis(2));
    Position::at_time(SystemTime::now())
}

#[test]
fn a_time_gives_what_was_written_since_from_memory_and_from_the_files() {
    on_every_transport(|pair| {
        let (folder, stream) = (tempdir().unwrap(), sample(0, 400));
        let store = Store::new(folder.path()).segment_bytes(300_000);
        let mut partition = pair.producer.partition("p").store(store).open().unwrap();
        let (mut starts, mut gates) = (vec![(Position::at_time(SystemTime::UNIX_EPOCH), 0)], Vec::new());
        for (index, part) in stream.chunks(90).enumerate() {
            let time = write_timed(pair, &mut partition, part);
            starts.push((time, stream.len().min(90 * (index + 1))));
        }
        gates.extend(starts.iter().map(|&(time, _)| open_at(pair, 0, time)));
        let mut future = open_at(pair, 0, Position::at_time(SystemTime::now() + Duration::from_secs(3_600)));
        partition.finish().wait().unwrap();
        assert_whole(&drain(&mut future)[0], &[]);
        for (gate, &(_, first)) in gates.iter_mut().zip(&starts) {
            assert_whole(&drain(gate)[0], &stream[first..]);
        }

        pair.producer.stored("p").unwrap().close().unwrap();
        let stored = pair.producer.serve(folder.path()).unwrap().remove(0);
        starts.iter().for_each(|&(time, first)| assert_whole(&read_from(pair, 0, time), &stream[first..]));
        stored.free_before_checkpoint(3).unwrap();
        assert_eq!(read_from(pair, 0, starts[1].0), [Got::Error(ErrorKind::NoSuchPosition)]);
        assert_whole(&read_from(pair, 0, starts[4].0), &stream[starts[4].1..]);
    });
}

#[test]
fn a_quiet_log_frees_its_records_at_their_age_and_goes_on() {
    const AGE: Duration = Duration::from_millis(300);
    let (_deadline, folder, pair) = (deadline(), tempdir().unwrap(), Pair::new(Via::Thread));
    let mut partition =
        pair.producer.partition("p").store(Store::new(folder.path()).keep_for(AGE)).open().unwrap();
    let (first_file, began) = (segments(folder.path()).remove(0), Instant::now());
    partition.write(0, "old").unwrap();
    while first_file.exists() {
        std::thread::sleep(AGE / 50);
    }
    assert!(began.elapsed() >= AGE - Duration::from_millis(1));
    let mut gate = crate::opened_at(&pair, Position::after_records(1));
    assert_eq!(read_from(&pair, 0, Position::START), [Got::Error(ErrorKind::NoSuchPosition)]);
    partition.write(0, "new").unwrap();
    partition.finish().wait().unwrap();
    assert_whole(&drain(&mut gate)[0], &[Got::record("new")]);
}
