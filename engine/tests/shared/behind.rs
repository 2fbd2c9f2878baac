//! What a subscriber that falls behind costs the writer and the others.

use std::time::Duration;

use tidegate::{Barrier, ErrorKind, Event, Flush, Item, Node, Transport, WhenBehind};
use tidegate_testkit::{Process, deadline, role, until};

use crate::common::{Pair, Via, on_every_transport};
use crate::{POOL_BYTES, Tally, join, number_of, numbered, open_feed, subscriber, subscribers, write};

/// More than a pool, and than all the credit that a gate gets before it reads.
const MANY: u64 = 30_000;

/// Writes until the writer has had no room for a while, and returns how many records that took.
fn fill(feed: &mut tidegate::Partition) -> u64 {
    let patience = Duration::from_millis(100);
    (0..MANY).find(|&number| feed.send(0, &numbered(number, 1000)).wait_timeout(patience).is_err()).unwrap()
}

#[test]
fn by_default_it_holds_the_writer_back_and_loses_nothing() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let mut gate = join(subscriber(pair, WhenBehind::default()));
        let written = fill(&mut feed);
        assert!(subscribers(&feed)[0].lag_bytes > POOL_BYTES as u64 / 2);
        let reading = std::thread::spawn(move || Tally::from(0).read_to_end(&mut gate));
        write(&mut feed, written..MANY, 1000);
        feed.finish().wait().unwrap();
        let tally = reading.join().unwrap();
        assert_eq!((tally.delivered, tally.gaps), (MANY, 0));
    });
}

#[test]
fn one_that_fails_gets_an_error_after_what_it_had() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let mut gate = join(subscriber(pair, WhenBehind::Fail));
        write(&mut feed, 0..MANY, 1000);
        let mut tally = Tally::from(0);
        let error = loop {
            match gate.next() {
                Ok(item) => tally.take(item.unwrap()),
                Err(error) => break error,
            }
        };
        assert_eq!((error.kind(), tally.gaps), (ErrorKind::FellBehind, 0));
        assert_eq!(gate.position(0).unwrap().records(), tally.next);
        until(|| subscribers(&feed).is_empty());
    });
}

#[test]
fn one_that_skips_keeps_what_it_holds_and_is_told_exactly_what_it_missed() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let mut gate = join(subscriber(pair, WhenBehind::Skip));
        write(&mut feed, 0..1, 1000);
        let Ok(Some(Item::Records(mut held))) = gate.next() else { panic!("a record was written") };
        write(&mut feed, 1..MANY, 1000);
        feed.emit(&Event::Barrier(Barrier::new(4, 0))).unwrap();
        feed.emit(&Event::Watermark(9)).unwrap();
        write(&mut feed, MANY..MANY + 1000, 1000);
        assert!(subscribers(&feed)[0].lapped);
        assert_eq!(held.next().map(number_of), Some(0));

        let mut tally = Tally::from(1);
        while tally.gaps == 0 {
            tally.take(gate.next().unwrap().unwrap());
        }
        assert_eq!([tally.next, gate.position(0).unwrap().records()], [Some(MANY + 1000); 2]);
        write(&mut feed, MANY + 1000..MANY + 1005, 1000);
        let finish = feed.finish();
        let tally = tally.read_to_end(&mut gate);
        assert_eq!(1 + tally.delivered + tally.skipped, MANY + 1005);
        assert_eq!(tally.events, [Event::CancelCheckpoint(4), Event::Watermark(9), Event::End]);
        assert_eq!(gate.metrics().channels[0].skipped_records, tally.skipped);
        finish.wait().unwrap();
    });
}

/// A cursor names its slot in 20 bits.
#[test]
fn one_that_is_lapped_by_a_whole_turn_of_the_slot_numbers_notices() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Thread));
    let mut feed = pair.producer.partition("feed").shared(true).flush(Flush::Manual).open().unwrap();
    let mut gate = join(subscriber(&pair, WhenBehind::Skip));
    let mut tally = Tally::from(0);
    write(&mut feed, 0..1, 8);
    tally.take(gate.next().unwrap().unwrap());
    (1..1 << 20).for_each(|time| feed.emit(&Event::Watermark(time)).unwrap());
    write(&mut feed, 1..3, 8);
    tally.take(gate.next().unwrap().unwrap());
    assert_eq!((tally.delivered, tally.skipped), (1, 2));
}

#[test]
fn a_hundred_that_stall_in_turn_stop_neither_the_writer_nor_a_healthy_one() {
    for via in [Via::Shm, Via::Poll] {
        let (_deadline, budget_bytes) = (deadline(), 32 << 20);
        let pair = Pair::with(via, |node| node.memory_budget_bytes(budget_bytes));
        let mut feed = open_feed(&pair);
        let mut healthy = join(subscriber(&pair, WhenBehind::Wait));
        let reading = std::thread::spawn(move || Tally::from(0).read_to_end(&mut healthy));
        let mut stalled = Vec::new();
        for first in (0..100).map(|turn| turn * 500) {
            let mut gate = join(subscriber(&pair, WhenBehind::Skip));
            write(&mut feed, first..first + 1, 1000);
            let Ok(Some(Item::Records(records))) = gate.next() else { panic!("a record was written") };
            records.put_back();
            write(&mut feed, first + 1..first + 500, 1000);
            stalled.push((first, gate));
        }
        // The pool has grown around them, so it still writes in full buffers.
        let metrics = feed.metrics();
        assert!(metrics.subpartitions[0].bytes / metrics.subpartitions[0].buffers > 16 << 10, "{metrics:?}");
        let finish = feed.finish();
        for (first, mut gate) in stalled {
            assert_eq!(Tally::from(first).read_to_end(&mut gate).next, Some(50_000));
        }
        assert_eq!(reading.join().unwrap().delivered, 50_000);
        finish.wait().unwrap();
    }
}

#[test]
fn a_subscriber_that_the_budget_cannot_cover_is_refused() {
    let (_deadline, pair) = (deadline(), Pair::with(Via::Shm, |node| node.memory_budget_bytes(2 << 20)));
    let mut feed = open_feed(&pair);
    let mut gates = Vec::new();
    let error = loop {
        let mut gate = subscriber(&pair, WhenBehind::Skip).open().unwrap();
        let mut first = std::task::Poll::Pending;
        while first.is_pending() && gate.metrics().channels[0].transport.is_none() {
            first = gate.try_next().map_ok(drop);
        }
        if let std::task::Poll::Ready(outcome) = first {
            break outcome.unwrap_err();
        }
        write(&mut feed, 0..1, 8);
        assert!(matches!(gate.next(), Ok(Some(Item::Records(_)))));
        write(&mut feed, 0..500, 1000);
        gates.push(gate);
    };
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("memory_budget_bytes"), "{error}");
    assert!(gates.len() > 10);
    write(&mut feed, 0..MANY, 1000);
    // Those that have joined are not refused when they skip.
    for gate in &mut gates {
        while !matches!(gate.next().unwrap(), Some(Item::Event { event: Event::Gap(_), .. })) {}
    }
}

#[test]
fn one_that_dies_frees_the_writer() {
    if let Some(role) = role() {
        let node = Node::builder().start().unwrap();
        let _gate = node.gate().channel(&role[0], "feed", 0).open().unwrap();
        loop {
            std::thread::park();
        }
    }
    for (via, transport) in [(Via::Shm, Transport::Shm), (Via::Poll, Transport::Tcp)] {
        let (_deadline, pair) = (deadline(), Pair::new(via));
        let mut feed = open_feed(&pair);
        let child = Process::spawn(pair.address.to_string());
        until(|| subscribers(&feed).iter().any(|it| it.transport == transport));
        let written = fill(&mut feed);
        drop(child);
        write(&mut feed, written..MANY, 1000);
        feed.finish().wait().unwrap();
    }
}

#[test]
fn what_siblings_keep_for_nobody_goes_before_a_subscriber_is_lapped() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Thread));
    let mut feed = pair.producer.partition("feed").shared(true).subpartitions(8).open().unwrap();
    for sibling in 1..8 {
        (0..4000).for_each(|number| feed.write(sibling, &numbered(number, 1000)).unwrap());
    }
    let mut gate = join(subscriber(&pair, WhenBehind::Fail));
    write(&mut feed, 0..300, 1000);
    let _finish = feed.finish();
    assert_eq!(Tally::from(0).read_to_end(&mut gate).delivered, 300);
}

#[test]
fn one_that_is_lapped_for_a_sibling_learns_it_after_the_records_that_it_had_put_back() {
    let (_deadline, pair) = (deadline(), Pair::new(Via::Thread));
    let mut feed =
        pair.producer.partition("feed").shared(true).subpartitions(2).pool_bytes(0).open().unwrap();
    let mut gate = join(subscriber(&pair, WhenBehind::Fail));
    // Only one buffer is so large.
    write(&mut feed, 0..1, 60_000);
    let Ok(Some(Item::Records(records))) = gate.next() else { panic!("a record was written") };
    records.put_back();
    feed.write(1, &numbered(0, 60_000)).unwrap();
    assert!(subscribers(&feed)[0].lapped);
    Tally::from(0).take(gate.next().unwrap().unwrap());
    // No later flush would wake it.
    assert!(
        matches!(gate.try_next(), std::task::Poll::Ready(Err(error)) if error.kind() == ErrorKind::FellBehind)
    );
}
