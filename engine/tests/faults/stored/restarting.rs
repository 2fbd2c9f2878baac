//! A feed that is killed and appends again, under consumers that reconnect.

use tempfile::tempdir;
use tidegate::{ErrorKind, Gate, Input, InputEvent, InputItem, Item, Node, Position, Store};
use tidegate_testkit::{Process, listen, role, say};

use crate::common::{Pair, Via, first_error};
use crate::support::{assert_error, each};

/// A record holds its own number, and the run of the feed that wrote it.
fn record(number: u64, run: u64) -> Vec<u8> {
    [number, run].map(u64::to_le_bytes).concat().repeat(1 + number as usize % 50)
}

/// Reads records up to number `end`. Each must be the next, and of the run that `run_of` gives.
fn read(gate: &mut Gate, mut next: u64, end: u64, run_of: impl Fn(u64) -> u64) {
    while next < end {
        if let Some(Item::Records(mut records)) = gate.next().unwrap() {
            for bytes in records.by_ref().take((end - next) as usize) {
                assert!(bytes == record(next, run_of(next)), "record {next} is wrong");
                next += 1;
            }
            records.put_back();
        }
    }
}

#[test]
fn consumers_of_a_killed_feed_go_on_exactly_or_are_refused() {
    if let Some(role) = role() {
        let node = Node::builder().listen(&role[1]).start().unwrap();
        let store = Store::new(&role[0]).segment_bytes(1 << 20).append(true);
        let (mut partition, run) =
            (node.partition("p").store(store).open().unwrap(), role[2].parse().unwrap());
        let mut next = partition.append_point(0).unwrap().records;
        say(&node.addresses()[0]);
        say(next);
        while let Some(end) = listen() {
            while next < end.parse().unwrap() {
                partition.write(0, &record(next, run)).unwrap();
                next += 1;
            }
            partition.flush();
        }
        return;
    }
    each([Via::Shm, Via::Poll], |via| {
        let (folder, node) = (tempdir().unwrap(), via.builder().start().unwrap());
        let mut address = via.listening().start().unwrap().addresses()[0].to_string();
        // Where each run began, and gates with the number of their next record.
        let (mut starts, mut gates) = (Vec::<u64>::new(), Vec::<(Gate, u64)>::new());
        for run in 0..8 {
            let mut feed = Process::spawn(format!("{} {address} {run}", folder.path().display()));
            address = feed.hear();
            let start: u64 = feed.hear().parse().unwrap();
            starts.push(start);
            let end = start + 3_000 + 500 * run;
            feed.tell(end);
            let run_of = |number| starts.iter().rposition(|&start| start <= number).unwrap() as u64;
            for (mut gate, _) in gates.extract_if(.., |(_, next)| *next > start) {
                assert_error(&first_error(&mut gate), ErrorKind::NoSuchPosition, &["taken back"]);
            }
            let channel =
                node.gate().channel(&address, "p", 0).starting_at(Position::after_records(start / 2));
            gates.push((channel.reconnect(true).open().unwrap(), start / 2));
            for (gate, next) in &mut gates {
                read(gate, std::mem::replace(next, end), end, run_of);
            }
            // In the other runs the last records are only in the feed's memory.
            if run % 2 == 0 {
                std::thread::sleep(2 * tidegate_transport::store::BATCH_TIME);
            }
        }
    });
}

#[test]
fn a_lost_connection_and_a_new_one_are_told_by_events_and_in_the_metrics() {
    each([Via::Shm, Via::Uring], |via| {
        let (Pair { producer, consumer, address, .. }, folder) = (Pair::new(via), tempdir().unwrap());
        let feed = |node: &Node, bytes: &str| {
            let mut partition =
                node.partition("p").store(Store::new(folder.path()).append(true)).open().unwrap();
            partition.write(0, bytes).unwrap();
            partition
        };
        let open = || consumer.gate().channel(&address, "p", 0).reconnect(true).open().unwrap();
        let (_first, mut gate, mut input) =
            (feed(&producer, "first"), open(), Input::builder(open()).open().unwrap());
        let mut expect = |item: &str, event: Option<InputEvent>, metrics: (bool, u64)| {
            match (gate.next().unwrap().unwrap(), input.next().unwrap().unwrap()) {
                (Item::Records(mut records), InputItem::Records(_)) => {
                    assert_eq!(records.next(), Some(item.as_bytes()))
                }
                (got, InputItem::Event(reported)) => {
                    assert_eq!((format!("{got:?}"), Some(reported)), (item.into(), event))
                }
                other => panic!("{other:?}"),
            }
            let channel = &gate.metrics().channels[0];
            assert_eq!((channel.reconnecting, channel.reconnects), metrics);
        };
        expect("first", None, (false, 0));
        producer.shutdown();
        expect("Reconnecting { channel: 0 }", Some(InputEvent::Reconnecting { channel: 0 }), (true, 1));

        let successor = via.builder().listen(&address).start().unwrap();
        let _second = feed(&successor, "second");
        expect("Reconnected { channel: 0 }", Some(InputEvent::Reconnected { channel: 0 }), (false, 1));
        expect("second", None, (false, 1));
    });
}
