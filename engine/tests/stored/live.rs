//! Consumers that keep up read the writer's pool. Those that do not read the files, and come back.

use std::ops::Range;
use std::time::Duration;

use tempfile::tempdir;
use tidegate::{
    CheckpointMode, ErrorKind, Event, Flush, Gate, Input, InputItem, Item, Partition, Position, Store,
    Transport,
};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, first_error, on_every_transport, pattern};
use crate::{barrier, opened_at};

const RECORD_BYTES: usize = 1000;

fn record(number: usize) -> Vec<u8> {
    pattern(number, RECORD_BYTES)
}

fn write(partition: &mut Partition, numbers: Range<usize>) {
    numbers.for_each(|number| partition.write(0, &record(number)).unwrap());
    partition.flush();
}

/// Returns the address of the last record.
fn read(gate: &mut Gate, mut numbers: Range<usize>) -> usize {
    let mut address = 0;
    while !numbers.is_empty() {
        let Some(Item::Records(records)) = gate.next().unwrap() else { panic!("records are missing") };
        for bytes in records {
            assert!(bytes == record(numbers.next().unwrap()), "the record before {} is wrong", numbers.start);
            address = bytes.as_ptr().addr();
        }
    }
    address
}

/// What the store has copied for consumers.
fn served_bytes(pair: &Pair) -> u64 {
    let stored = pair.producer.stored("p").unwrap();
    // A reply comes only after the store's thread has published its figures.
    stored.free_before_checkpoint(0).unwrap_err();
    stored.metrics().file_read_bytes + stored.metrics().memory_read_bytes
}

/// Exchanges records from `next` on, until one is not copied for the gate. Returns the number after it.
fn rejoin(pair: &Pair, partition: &mut Partition, gate: &mut Gate, mut next: usize) -> usize {
    loop {
        let before = served_bytes(pair);
        write(partition, next..next + 1);
        read(gate, next..next + 1);
        next += 1;
        if served_bytes(pair) == before {
            return next;
        }
    }
}

#[test]
fn eight_live_consumers_read_the_same_bytes_which_cross_a_connection_once() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        let mut gates = [(); 8].map(|()| opened_at(pair, Position::START));
        let is_remote = gates[0].metrics().channels[0].transport == Some(Transport::Tcp);
        for first in (0..10_000).step_by(100) {
            write(&mut partition, first..first + 100);
            let addresses = gates.each_mut().map(|gate| read(gate, first..first + 100));
            assert!(is_remote || addresses == [addresses[0]; 8]);
        }
        partition.finish().wait().unwrap();
        gates.iter_mut().for_each(|gate| assert_eq!(drain(gate), [[Got::END]]));
        assert_eq!(served_bytes(pair), 0);
        let payload_bytes = 10_000 * RECORD_BYTES as u64;
        assert!(pair.consumer.metrics().received_bytes < 2 * payload_bytes);
        // The one copy is on the way to the files.
        assert!(pair.producer.metrics().copied_bytes < payload_bytes * 11 / 10);
    });
}

#[test]
fn a_consumer_that_is_lapped_reads_the_files_and_rejoins_again_and_again() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let builder = pair.producer.partition("p").pool_bytes(256 << 10);
        let mut partition = builder.store(folder.path()).open().unwrap();
        let (mut gate, mut stalled) = (opened_at(pair, Position::START), opened_at(pair, Position::START));
        let mut next = 0;
        for _ in 0..3 {
            write(&mut partition, next..next + 1);
            let before = served_bytes(pair);
            let Some(Item::Records(mut held)) = gate.next().unwrap() else { panic!("a record is missing") };
            write(&mut partition, next + 1..next + 20_000);
            assert!(held.next().unwrap() == record(next), "a record has changed in the consumer's hands");
            read(&mut gate, next + 1..next + 20_000);
            assert!(served_bytes(pair) > before);
            next = rejoin(pair, &mut partition, &mut gate, next + 20_000);
            assert_eq!(gate.position(0).unwrap().records(), Some(next as u64));
        }
        partition.finish().wait().unwrap();
        read(&mut stalled, 0..next);
        [gate, stalled].iter_mut().for_each(|gate| assert_eq!(drain(gate), [[Got::END]]));
    });
}

#[test]
fn records_that_were_kept_from_the_files_outlast_a_move_to_the_pool_of_an_appending_writer() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let open =
            || pair.producer.partition("p").store(Store::new(folder.path()).append(true)).open().unwrap();
        let mut partition = open();
        write(&mut partition, 0..10);
        partition.finish().wait().unwrap();
        pair.producer.stored("p").unwrap().close().unwrap();

        let mut partition = open();
        // The second consumer gets a pool of two rings. So its next ring reuses the buffers of its first.
        let _first = opened_at(pair, Position::LATEST);
        let mut gate = pair.gate("p", 1);
        let Some(Item::Records(mut records)) = gate.next().unwrap() else { panic!("a record is missing") };
        let first = records.next().unwrap();
        let kept = records.keep(first);
        records.put_back();
        read(&mut gate, 1..10);
        let next = rejoin(pair, &mut partition, &mut gate, 10);
        write(&mut partition, next..next + 10_000);
        read(&mut gate, next..next + 10_000);
        assert!(kept == record(0));
    });
}

#[test]
fn a_live_consumer_gets_what_was_written_and_then_why_its_store_has_stopped() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
        let mut gate = opened_at(pair, Position::START);
        write(&mut partition, 0..1000);
        pair.producer.stored("p").unwrap().close().unwrap();
        read(&mut gate, 0..1000);
        let error = first_error(&mut gate);
        assert!(error.kind() == ErrorKind::ProducerFailed && error.to_string().contains("closed"), "{error}");
    });
}

#[test]
fn a_live_consumer_gets_no_end_that_was_not_stored() {
    on_every_transport(|pair| {
        let folder = tempdir().unwrap();
        let store = Store::new(folder.path()).max_bytes(64 << 10);
        let mut partition = pair.producer.partition("p").store(store).open().unwrap();
        let mut gate = opened_at(pair, Position::START);
        partition.write(0, &[7; 100_000]).unwrap();
        assert_eq!(partition.finish().wait().unwrap_err().kind(), ErrorKind::Limit);
        let got = drain(&mut gate).remove(0);
        assert!(
            matches!(&got[..], [Got::Record(_), Got::Failed(why)] if why.contains("quota")),
            "{:?}",
            got.last()
        );
    });
}

#[test]
fn a_local_consumer_gets_the_end_from_a_node_that_stopped_once_it_was_durable() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Shm), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
    let mut gate = opened_at(&pair, Position::START);
    write(&mut partition, 0..100);
    partition.finish().wait().unwrap();
    pair.producer.shutdown();
    read(&mut gate, 0..100);
    assert_eq!(drain(&mut gate), [[Got::END]]);
}

#[test]
fn a_move_announces_no_barrier_from_before_the_start() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Thread), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
    write(&mut partition, 0..10_000);
    partition.emit(&barrier(7)).unwrap();
    let gate = opened_at(&pair, Position::after_barrier(7));
    let mut input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1).open().unwrap();
    write(&mut partition, 0..10_000);
    let mut left = 10_000;
    while left > 0 {
        match input.next().unwrap().unwrap() {
            InputItem::Records(records) => left -= records.len(),
            InputItem::Event(event) => panic!("{event:?}"),
        }
    }
}

#[test]
fn a_planned_restart_keeps_a_consumer_whose_last_records_were_not_flushed() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Shm), tempdir().unwrap());
    let open = |node: &tidegate::Node| {
        node.partition("p").flush(Flush::Manual).store(Store::new(folder.path()).append(true)).open().unwrap()
    };
    let mut partition = open(&pair.producer);
    let mut gate = pair.consumer.gate().channel(&pair.address, "p", 0).reconnect(true).open().unwrap();
    write(&mut partition, 0..1);
    read(&mut gate, 0..1);
    (1..10).for_each(|number| partition.write(0, &record(number)).unwrap());
    pair.producer.shutdown();
    drop(partition);

    let successor = Via::Shm.builder().listen(&pair.address).start().unwrap();
    let mut partition = open(&successor);
    let next = partition.append_point(0).unwrap().records as usize;
    write(&mut partition, next..20);
    partition.finish().wait().unwrap();
    let mut got = Vec::new();
    while let Some(item) = gate.next().unwrap() {
        if let Item::Records(records) = item {
            got.extend(records.map(<[u8]>::to_vec));
        }
    }
    assert!(got == Vec::from_iter((1..20).map(record)));
}

#[test]
fn a_writer_that_asks_for_room_does_not_wait_for_a_consumer_that_holds_its_only_buffer() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Thread), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").pool_bytes(0).store(folder.path()).open().unwrap();
    let mut gate = opened_at(&pair, Position::START);
    write(&mut partition, 0..1);
    let _held = gate.next().unwrap();
    for number in 1..100 {
        partition.room_timeout(0, Duration::from_secs(30)).unwrap();
        partition.write(0, &record(number)).unwrap();
    }
}

#[test]
fn the_latest_position_follows_what_the_store_has_yet_to_read() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Thread), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
    for round in 1..=50 {
        for number in 0..40 {
            partition.write(0, b"old").unwrap();
            partition.emit(&Event::Watermark(round * 40 + number)).unwrap();
        }
        let gate = opened_at(&pair, Position::LATEST);
        assert_eq!(gate.position(0).unwrap().records(), Some(40 * round as u64));
    }
}

#[test]
fn the_pool_keeps_nothing_for_a_consumer_that_has_stalled_in_the_files() {
    let (_deadline, pair, folder) = (deadline(), Pair::new(Via::Thread), tempdir().unwrap());
    let mut partition = pair.producer.partition("p").store(folder.path()).open().unwrap();
    let stored = pair.producer.stored("p").unwrap();
    write(&mut partition, 0..10_000);
    let _stalled = pair.gate("p", 1);
    while served_bytes(&pair) < 1 << 20 {}
    for _ in 0..10 {
        write(&mut partition, 0..200);
        stored.sync().unwrap();
    }
    assert!(partition.metrics().pool_used_bytes < 1 << 20);
}
