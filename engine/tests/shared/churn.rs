//! A thousand joins, leaves, stalls and kills beside a writer that never stops. `TIDEGATE_SEED` chooses them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;
use tidegate::{Address, Barrier, ErrorKind, Event, Gate, Node, Partition, Position, WhenBehind};
use tidegate_testkit::{Process, deadline, role, unique_shm};

use crate::common::await_open;
use crate::{POOL_BYTES, Tally, numbered};

const STEPS: usize = 1000;
const MOST_AT_ONCE: usize = 10;
const CHOICES: [WhenBehind; 3] = [WhenBehind::Wait, WhenBehind::Fail, WhenBehind::Skip];

enum Order {
    Stall(Duration),
    Leave,
}

/// Reads and checks until the end or an order to leave. True if it came to the end.
fn follow(mut gate: Gate, when_behind: WhenBehind, orders: &Receiver<Order>) -> (Tally, bool) {
    let mut tally = Tally::default();
    loop {
        let order = match gate.next_timeout(Duration::from_millis(5)) {
            Poll::Ready(Ok(None)) => return (tally, true),
            Poll::Ready(Err(error)) => {
                assert_eq!((error.kind(), when_behind), (ErrorKind::FellBehind, WhenBehind::Fail), "{error}");
                return (tally, false);
            }
            Poll::Ready(Ok(Some(item))) => {
                // It stalls with the records in its hands, and checks them afterwards.
                let order = orders.try_recv();
                if let Ok(Order::Stall(time)) = order {
                    thread::sleep(time);
                }
                tally.take(item);
                order
            }
            Poll::Pending => orders.try_recv(),
        };
        assert!(tally.gaps == 0 || when_behind == WhenBehind::Skip);
        assert!(tally.next.is_none() || tally.next == gate.position(0).unwrap().records());
        if matches!(order, Ok(Order::Leave) | Err(TryRecvError::Disconnected)) {
            return (tally, false);
        }
    }
}

fn subscribe(node: &Node, address: &Address, when_behind: WhenBehind, start: Position) -> Gate {
    node.gate().channel(address, "feed", 0).starting_at(start).when_behind(when_behind).open().unwrap()
}

fn write_until(feed: &mut Partition, stop: &AtomicBool, mut rng: Rng) -> u64 {
    let mut written = 0;
    while !stop.load(Relaxed) {
        let choice = rng.u32(..2000);
        match choice {
            0 => feed.write(0, &numbered(written, rng.usize(8..2 * POOL_BYTES))).unwrap(),
            1..10 => feed.emit(&Event::Watermark(written as i64)).unwrap(),
            10..13 => feed.emit(&Event::Barrier(Barrier::new(written, 0))).unwrap(),
            13..30 => thread::yield_now(),
            _ => feed.write(0, &numbered(written, rng.usize(8..2000))).unwrap(),
        }
        written += u64::from(!(1..30).contains(&choice));
    }
    written
}

#[test]
fn every_subscriber_accounts_for_every_record() {
    if let Some(role) = role() {
        let (address, when_behind) = (&role[0], &role[1]);
        let (node, when_behind) = (Node::builder().start().unwrap(), when_behind.parse().unwrap());
        let gate = subscribe(&node, &address.parse().unwrap(), when_behind, Position::LATEST);
        let (_orders, none) = mpsc::channel();
        follow(gate, when_behind, &none);
        return;
    }
    let _deadline = deadline();
    let seed = std::env::var("TIDEGATE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let producer = Node::builder().listen(unique_shm()).listen("tcp://127.0.0.1:0").start().unwrap();
    let consumer = Node::builder().start().unwrap();
    let [shm, tcp] = [0, 1].map(|index| producer.addresses()[index].clone());
    let ways = [(&producer, Address::this_node()), (&consumer, shm), (&consumer, tcp)];
    let mut feed = producer.partition("feed").shared(true).pool_bytes(POOL_BYTES).open().unwrap();
    let listed = || producer.metrics().partitions[0].subpartitions[0].subscribers.len();

    let mut readers = Vec::new();
    let (mut children, mut gaps, stop) = (Vec::<Process>::new(), 0, AtomicBool::new(false));
    let written = thread::scope(|scope| {
        let (feed, stop, writer_rng) = (&mut feed, &stop, rng.fork());
        let writing = scope.spawn(move || write_until(feed, stop, writer_rng));
        let churning = scope.spawn(|| {
            for _ in 0..STEPS {
                let when_behind = rng.choice(CHOICES).unwrap();
                match rng.u32(..20) {
                    0..7 if readers.len() < MOST_AT_ONCE => {
                        let ((node, address), (order, orders)) =
                            (rng.choice(&ways).unwrap(), mpsc::channel());
                        let start = if rng.bool() { Position::LATEST } else { Position::OLDEST };
                        let gate = subscribe(node, address, when_behind, start);
                        await_open(&gate);
                        readers.push((order, thread::spawn(move || follow(gate, when_behind, &orders))));
                    }
                    0..12 if !readers.is_empty() => {
                        let (order, reading) = readers.swap_remove(rng.usize(..readers.len()));
                        _ = order.send(Order::Leave);
                        gaps += reading.join().unwrap().0.gaps;
                    }
                    12..18 if !readers.is_empty() => {
                        let time = Duration::from_micros(rng.u64(..20_000));
                        _ = readers[rng.usize(..readers.len())].0.send(Order::Stall(time));
                    }
                    _ if children.len() < 3 => {
                        children.push(Process::spawn(format!("{} {when_behind}", ways[rng.usize(1..3)].1)));
                    }
                    _ => {
                        // It is stopped wherever it is, and killed a little later.
                        let mut child = children.remove(0);
                        match child.status() {
                            Some(status) => assert!(status.success(), "a subscriber's check has failed"),
                            None => child.signal(Signal::SIGSTOP),
                        }
                        thread::sleep(Duration::from_micros(rng.u64(..5000)));
                    }
                }
                thread::sleep(Duration::from_micros(rng.u64(..2000)));
            }
            children.clear();
        });
        let churned = churning.join();
        stop.store(true, Relaxed);
        churned.unwrap();
        writing.join().unwrap()
    });
    assert!(listed() <= MOST_AT_ONCE + 3);
    feed.finish().wait().unwrap();
    for (_order, reading) in readers {
        let (tally, has_ended) = reading.join().unwrap();
        assert!(!has_ended || tally.next.is_none_or(|next| next == written), "{written} written: {tally:?}");
        gaps += tally.gaps;
    }
    assert!(gaps > 0, "nobody ever fell behind");
}
