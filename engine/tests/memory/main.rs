//! What the data path does not do: allocate, copy, or hold large records in anonymous memory.

mod added;
#[path = "../common/mod.rs"]
mod common;
mod counting;
mod departed;
mod large;
mod union;
mod unread;

use tidegate::{Item, Node, Transport};
use tidegate_testkit::{Process, Usage, deadline, role, unique_shm};

use common::{Pair, Via, gate, on_every_transport};

#[test]
fn in_steady_state_neither_thread_allocates_and_a_local_channel_copies_nothing() {
    const RECORDS: usize = 30_000;
    let size =
        |number: usize| [8, 64, 1000, 32 << 10][if number.is_multiple_of(50) { 3 } else { number % 3 }];
    on_every_transport(|pair| {
        // A caller that receives for itself queues frames, which takes a block now and then.
        let most = if pair.via.transport() == Transport::Tcp { RECORDS / 100 } else { 0 };
        let mut partition = pair.producer.partition("p").subpartitions(12).open().unwrap();
        let mut gate = pair.gate("p", 12);
        let payload = vec![1; 32 << 10];
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let mut write = || {
                    (0..RECORDS)
                        .for_each(|number| partition.write_round_robin(&payload[..size(number)]).unwrap())
                };
                write();
                counting::allocations(write)
            });
            let mut count = 0;
            let mut read_to = |total| {
                while count < total {
                    let Ok(Some(Item::Records(records))) = gate.next() else { panic!("the stream ended") };
                    count += records.count();
                }
            };
            read_to(RECORDS);
            let counts = [counting::allocations(|| read_to(2 * RECORDS)), writer.join().unwrap()];
            assert!(counts.iter().all(|&count| count <= most), "{counts:?}");
        });
        assert!(pair.via.transport() == Transport::Tcp || pair.consumer.metrics().copied_bytes == 0);
    });
}

#[test]
fn a_broadcast_to_eight_consumers_uses_the_memory_of_one() {
    let _deadline = deadline();
    let pair = Pair::new(Via::Shm);
    let open = |name, count| {
        let mut partition = pair.producer.partition(name).subpartitions(count).open().unwrap();
        (0..500).for_each(|_| partition.broadcast(&[7; 1000]).unwrap());
        partition.flush();
        partition
    };
    let (one, eight) = (open("one", 1), open("eight", 8));
    assert_eq!(eight.metrics().pool_used_bytes, one.metrics().pool_used_bytes);

    let (mut gate, mut addresses) = (pair.gate("eight", 8), vec![Vec::new(); 8]);
    while addresses.iter().any(|channel| channel.len() < 500) {
        let Ok(Some(Item::Records(records))) = gate.next() else { panic!("the stream ended") };
        addresses[records.channel()].extend(records.map(<[u8]>::as_ptr));
    }
    assert!(addresses.iter().all(|channel| *channel == addresses[0]));
}

/// Sixteen channels, half of them over TCP, each send one record at the same time. The consumer
/// keeps them all, in a process of its own so that its memory can be read.
fn sixteen_large_records(record_bytes: usize) {
    const BUDGET_BYTES: usize = 64 << 20;
    let _deadline = deadline();
    if let Some(addresses) = role() {
        let node = Node::builder().memory_budget_bytes(BUDGET_BYTES).start().unwrap();
        let gates =
            (0..16).map(|index| gate(&node, &addresses[index % 2].parse().unwrap(), &index.to_string(), 1));
        let (mut union, mut kept, mut peak_bytes) = (tidegate::Gate::union(gates).unwrap(), Vec::new(), 0);
        loop {
            peak_bytes = Usage::own().anonymous_bytes().max(peak_bytes);
            match union.next_timeout(std::time::Duration::from_millis(10)).map(Result::unwrap) {
                std::task::Poll::Ready(None) => break,
                std::task::Poll::Ready(Some(Item::Records(records))) => {
                    kept.extend(records.iter().map(|record| records.keep(record)))
                }
                _ => {}
            }
        }
        let block = common::pattern(1, 1 << 20);
        assert!(
            kept.len() == 16
                && kept.iter().all(|record| record.len() == record_bytes
                    && record.chunks(1 << 20).all(|chunk| chunk == block))
        );
        eprintln!("peak anonymous memory: {} MiB", peak_bytes >> 20);
        return assert!(peak_bytes < BUDGET_BYTES + (100 << 20));
    }
    let node = Node::builder().listen(unique_shm()).listen("tcp://127.0.0.1:0").start().unwrap();
    let consumer = Process::spawn(format!("{} {}", node.addresses()[0], node.addresses()[1]));
    let block = common::pattern(1, 1 << 20);
    let parts = vec![&block[..]; record_bytes >> 20];
    std::thread::scope(|scope| {
        for index in 0..16 {
            let (mut partition, parts) = (node.partition(index.to_string()).open().unwrap(), &parts);
            scope.spawn(move || {
                partition.write_vectored(0, parts).unwrap();
                partition.finish().wait().unwrap();
            });
        }
    });
    consumer.succeed();
}

#[test]
fn large_records_are_put_together_outside_anonymous_memory() {
    sixteen_large_records(16 << 20);
}

#[test]
#[ignore = "writes 4 GiB to the temporary directory"]
fn sixteen_records_of_256_mib() {
    sixteen_large_records(256 << 20);
}
