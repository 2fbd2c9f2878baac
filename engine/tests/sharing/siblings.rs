//! What stalled subpartitions leave to a healthy one.

use tidegate::{Barrier, ErrorKind, Event, Flush, Node, Partition, Record};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, fill, pattern};
use crate::{depth_when_read, local_gate, read};

fn open(subpartitions: usize) -> (Node, Partition) {
    let node = Node::builder().start().unwrap();
    let partition = node.partition("p").subpartitions(subpartitions).open().unwrap();
    (node, partition)
}

#[test]
fn a_healthy_subpartition_keeps_a_deep_queue_beside_stalled_ones() {
    let _deadline = deadline();
    for (subpartitions, stalled, least_bytes) in
        [(4, 2, 512 << 10), (4, 3, 512 << 10), (2000, 1000, 256 << 10), (2000, 1999, 256 << 10)]
    {
        let (node, mut partition) = open(subpartitions);
        (1..=stalled).for_each(|sibling| _ = fill(&mut partition, sibling, 1020));
        let bytes = 1024 * depth_when_read(&mut partition, 0, &mut local_gate(&node, "p", 0), 1020);
        assert!(bytes >= least_bytes, "{bytes} bytes beside {stalled} of {subpartitions}");
    }
}

/// Over TCP a full partition drains as credit comes, so this counts the buffers that carry the records.
#[test]
fn a_healthy_remote_subpartition_gets_large_buffers_beside_stalled_ones() {
    const RECORDS: u64 = 200_000;
    let _deadline = deadline();
    for stalled in [2, 3] {
        let pair = Pair::new(Via::Uring);
        let partition = pair.producer.partition("p").subpartitions(4).flush(Flush::Manual);
        let mut partition = partition.open().unwrap();
        let unread = (1..4).fold(pair.consumer.gate(), |gate, index| gate.channel(&pair.address, "p", index));
        let (_unread, mut gate) = (unread.open().unwrap(), pair.gate("p", 1));
        (1..=stalled).for_each(|sibling| _ = fill(&mut partition, sibling, 64));
        std::thread::scope(|scope| {
            scope.spawn(|| while gate.next().unwrap().is_some() {});
            (0..RECORDS).for_each(|_| partition.write(0, &[0; 64]).unwrap());
            partition.finish_subpartition(0).unwrap();
        });
        let buffers = partition.metrics().subpartitions[0].buffers;
        assert!(RECORDS * 64 / buffers >= 32 << 10, "{buffers} buffers beside {stalled} siblings");
    }
}

#[test]
fn a_healthy_subpartition_keeps_a_queue_when_all_others_stall_together_after_reading() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(64).pool_bytes(1 << 20).open().unwrap();
    let mut gates = Vec::from_iter((0..64).map(|subpartition| local_gate(&node, "p", subpartition)));
    for _ in 0..4 {
        for (subpartition, gate) in gates.iter_mut().enumerate() {
            let count = fill(&mut partition, subpartition, 1020);
            read(gate, count);
        }
    }
    (1..64).for_each(|sibling| _ = fill(&mut partition, sibling, 1020));
    assert!(depth_when_read(&mut partition, 0, &mut gates[0], 1020) >= 16);
}

#[test]
fn a_subpartition_whose_consumer_has_read_everything_has_room() {
    let _deadline = deadline();
    let (node, mut partition) = open(4);
    let mut gate = local_gate(&node, "p", 3);
    (0..3).for_each(|sibling| _ = fill(&mut partition, sibling, 100));
    for _ in 0..200 {
        assert!(partition.has_room(3) && !partition.has_room(0));
        futures_executor::block_on(partition.room_async(3)).unwrap();
        let count =
            (0..50).take_while(|_| partition.has_room(3) && partition.try_write(3, &[0; 100]).is_ok());
        let count = count.count();
        assert!(count == 50 || !partition.has_room(3), "a write was refused though there was room");
        partition.flush();
        read(&mut gate, count);
    }
}

fn fill_with(partition: &mut Partition, subpartition: usize, event: &Event, count: usize) {
    (0..count).for_each(|_| partition.emit_to(subpartition, event).unwrap());
}

#[test]
fn a_small_event_never_waits_for_a_siblings_consumer() {
    let _deadline = deadline();
    for pool_bytes in [0, 4 << 20] {
        let node = Node::builder().start().unwrap();
        let mut partition = node.partition("p").subpartitions(2).pool_bytes(pool_bytes).open().unwrap();
        fill_with(&mut partition, 0, &Event::User("x".into()), 64);
        fill(&mut partition, 0, 100);
        let mut gate = local_gate(&node, "p", 1);
        let events = Vec::from_iter((0..100).map(|seed| Event::User(pattern(seed, 1024).into())));
        std::thread::scope(|scope| {
            let reading = scope.spawn(|| drain(&mut gate).remove(0));
            for event in &events {
                partition.write(1, b"between").unwrap();
                partition.emit_to(1, event).unwrap();
            }
            let _finish = partition.finish();
            let expected =
                events.iter().flat_map(|event| [Got::record("between"), Got::Event(event.clone())]);
            assert!(reading.join().unwrap().into_iter().eq(expected.chain([Got::END])));
        });
    }
}

#[test]
fn scattered_user_events_leave_the_largest_barrier_its_room() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").subpartitions(2).pool_bytes(0).open().unwrap();
    let mut gate = local_gate(&node, "p", 1);
    for _ in 0..32 {
        fill_with(&mut partition, 0, &Event::User("unread".into()), 1);
        fill_with(&mut partition, 1, &Event::User("read".into()), 3);
        (0..3).for_each(|_| _ = gate.next().unwrap());
        assert!(gate.try_next().is_pending());
    }
    partition.try_emit(&Event::Barrier(Barrier::new(1, 0).with_payload(vec![0; 16 << 10]))).unwrap();
}

#[test]
fn a_large_pool_can_be_filled() {
    let node = Node::builder().memory_budget_bytes(1 << 30).start().unwrap();
    let mut partition = node.partition("p").pool_bytes(200 << 20).open().unwrap();
    assert!(fill(&mut partition, 0, 32 << 10) * (32 << 10) >= 180 << 20);
}

#[test]
fn a_watermark_every_ten_records_leaves_half_of_the_queue() {
    let (node, mut partition) = open(1);
    let plain = fill(&mut node.partition("plain").open().unwrap(), 0, 100);
    let accepted = |&number: &usize| {
        partition.try_write(0, &[0; 100]).is_ok()
            && (number % 10 != 9 || partition.try_emit(&Event::Watermark(number as i64)).is_ok())
    };
    let marked = (0..).take_while(accepted).count();
    assert!(marked >= plain / 2, "{marked} of {plain}");
}

/// Whether `subpartition`'s `backpressured` is counting now.
fn is_backpressured(partition: &Partition, subpartition: usize) -> bool {
    let before = partition.metrics().subpartitions[subpartition].backpressured;
    let start = std::time::Instant::now();
    while start.elapsed().is_zero() {}
    partition.metrics().subpartitions[subpartition].backpressured > before
}

#[test]
fn backpressure_lasts_until_that_subpartition_takes_a_record() {
    let _deadline = deadline();
    let (node, mut partition) = open(3);
    let count = fill(&mut partition, 0, 100);
    fill(&mut partition, 1, 100);
    partition.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
    partition.write(2, b"elsewhere").unwrap();
    assert_eq!([0, 1, 2].map(|index| is_backpressured(&partition, index)), [true, true, false]);

    let mut gate = local_gate(&node, "p", 0);
    let mut left = count;
    while let tidegate::Item::Records(records) = gate.next().unwrap().unwrap() {
        left -= records.count();
    }
    assert_eq!(left, 0);
    partition.write(0, b"again").unwrap();
    assert_eq!([0, 1, 2].map(|index| is_backpressured(&partition, index)), [false, true, false]);
}

#[test]
fn a_large_event_that_waits_blames_the_subpartition_that_holds_the_room() {
    let (_node, mut partition) = open(3);
    fill_with(&mut partition, 2, &Event::User("x".into()), 64);
    let error = partition.try_emit(&Event::User(vec![0; 16 << 10].into())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Full);
    assert_eq!([0, 1, 2].map(|index| is_backpressured(&partition, index)), [false, false, true]);
}

#[test]
fn a_record_of_a_million_parts_arrives_whole_through_the_smallest_pool() {
    let _deadline = deadline();
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").pool_bytes(0).open().unwrap();
    let (mut gate, bytes) = (local_gate(&node, "p", 0), pattern(1, 16 << 20));
    let parts = Vec::from_iter(bytes.chunks(15));
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| drain(&mut gate));
        partition.write(0, Record::vectored(&parts).with_timestamp(5)).unwrap();
        partition.finish().wait().unwrap();
        assert!(reading.join().unwrap() == [[Got::record(&bytes), Got::END]]);
    });
}

#[test]
fn among_many_subpartitions_each_keeps_two_buffers() {
    let _deadline = deadline();
    // The second has buffers of the smallest size, and its exclusive ones count among them.
    for (pool_bytes, records_per_buffer) in [(8 << 20, 8), (2 << 20, 4)] {
        let node = Node::builder().start().unwrap();
        let partition = node.partition("p").subpartitions(300).pool_bytes(pool_bytes);
        let mut partition = partition.flush(Flush::Manual).open().unwrap();
        let mut gate = crate::common::gate(&node, &tidegate::Address::this_node(), "p", 300);
        let mut addresses = vec![std::collections::BTreeSet::new(); 300];
        for _ in 0..6 * records_per_buffer {
            (0..300).for_each(|subpartition| partition.try_write(subpartition, &[0; 996]).unwrap());
            partition.flush();
            for _ in 0..300 {
                let Ok(Some(tidegate::Item::Records(records))) = gate.next() else { panic!("no record") };
                addresses[records.channel()].extend(records.map(<[u8]>::as_ptr));
            }
        }
        assert!(addresses.iter().all(|seen| seen.len() == 2 * records_per_buffer), "in {pool_bytes}");
    }
}
