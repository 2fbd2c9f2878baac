//! A thousand joins, leaves, stalls, kills and appends on one stored partition. `TIDEGATE_SEED` chooses them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;
use tidegate::{Barrier, ErrorKind, Event, Item, Node, Position, Store};
use tidegate_testkit::{Process, deadline, listen, role_as, say, unique_shm};

use crate::support::assert_error;

const STEPS: usize = 1000;
const MOST_AT_ONCE: usize = 8;
/// A long burst laps a consumer that stalls.
const POOL_BYTES: usize = 128 << 10;

/// The same in every run of the feed. A few are larger than its pool.
fn record(number: u64) -> Vec<u8> {
    let len = if number % 3001 == 3000 { 2 * POOL_BYTES } else { 8 + (number * 37 % 700) as usize };
    let mut bytes = vec![number as u8; len];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

/// Writes up to each number that it is told, and answers with the bytes that it has copied for consumers.
fn feed(role: &[String]) {
    let node = Node::builder().listen(&role[1]).listen(&role[2]).start().unwrap();
    let store = Store::new(&role[0]).segment_bytes(4 << 20).append(true);
    let mut partition = node.partition("p").pool_bytes(POOL_BYTES).store(store).open().unwrap();
    let (stored, mut next) = (node.stored("p").unwrap(), partition.append_point(0).unwrap().records);
    say(&node.addresses()[1]);
    while let Ok(end) = listen().unwrap().parse() {
        while next < end {
            partition.write(0, &record(next)).unwrap();
            next += 1;
            match next % 1000 {
                0 => partition.emit(&Event::Barrier(Barrier::new(next, 0))).unwrap(),
                1 | 300 | 600 => partition.emit(&Event::Watermark(next as i64)).unwrap(),
                _ => {}
            }
        }
        partition.flush();
        let metrics = stored.metrics();
        say(metrics.file_read_bytes + metrics.memory_read_bytes);
    }
    partition.finish().wait().unwrap();
    listen();
}

/// Checks each item from record `next` on, until the end or until nobody can order a stall any more.
fn follow(node: &Node, address: &str, next: &AtomicU64, stalls: &Receiver<Duration>) {
    let open = || {
        let start = Position::after_records(next.load(Relaxed));
        node.gate().channel(address, "p", 0).starting_at(start).reconnect(true).open().unwrap()
    };
    let mut gate = open();
    loop {
        let read = gate.next_timeout(Duration::from_millis(5));
        // It stalls with the records in its hands, and checks them afterwards.
        match stalls.try_recv() {
            Ok(time) => thread::sleep(time),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        match read {
            Poll::Ready(Ok(None)) => return,
            Poll::Ready(Ok(Some(Item::Records(records)))) => records.for_each(|bytes| {
                let number = next.fetch_add(1, Relaxed);
                assert!(bytes == record(number), "record {number} is lost, repeated or changed");
            }),
            Poll::Ready(Ok(Some(Item::Event { event, .. }))) => {
                let next = next.load(Relaxed);
                let expected =
                    [Event::Barrier(Barrier::new(next, 0)), Event::Watermark(next as i64), Event::End];
                assert!(expected.contains(&event), "{event:?} comes before record {next}");
            }
            Poll::Ready(Err(error)) => {
                assert_error(&error, ErrorKind::NoSuchPosition, &["taken back"]);
                gate = open();
            }
            _ => {}
        }
    }
}

struct Follower {
    next: Arc<AtomicU64>,
    stalls: Sender<Duration>,
    thread: JoinHandle<()>,
}

impl Follower {
    fn start(node: &Arc<Node>, address: &str, first: u64) -> Self {
        let (next, (stalls, orders)) = (Arc::new(AtomicU64::new(first)), mpsc::channel());
        let (node, address, own) = (node.clone(), address.to_owned(), next.clone());
        Self { next, stalls, thread: thread::spawn(move || follow(&node, &address, &own, &orders)) }
    }
}

#[test]
fn every_consumer_gets_every_record_and_returns_to_the_pool() {
    if let Some(role) = role_as("feed") {
        return feed(&role);
    }
    if let Some(role) = role_as("follower") {
        let (_stalls, none) = mpsc::channel();
        let next = AtomicU64::new(role[1].parse().unwrap());
        return follow(&Node::builder().start().unwrap(), &role[0], &next, &none);
    }
    let _deadline = deadline();
    let mut rng = Rng::with_seed(std::env::var("TIDEGATE_SEED").map_or(1, |seed| seed.parse().unwrap()));
    let (folder, node) = (tempfile::tempdir().unwrap(), Arc::new(Node::builder().start().unwrap()));
    let start_feed = |addresses: &mut [String; 2]| {
        let mut feed = Process::spawn(format!("feed {} {}", folder.path().display(), addresses.join(" ")));
        addresses[1] = feed.hear();
        feed
    };
    let mut addresses = [unique_shm(), "tcp://127.0.0.1:0".into()];
    let mut feed = start_feed(&mut addresses);
    let (mut followers, mut processes, mut written) = (Vec::<Follower>::new(), Vec::<Process>::new(), 0u64);
    for _ in 0..STEPS {
        written += if rng.u32(..20) == 0 { rng.u64(..1500) } else { rng.u64(..30) };
        feed.tell(written);
        let (address, first) =
            (&addresses[rng.usize(..2)], written.saturating_sub(rng.u64(..100).pow(2) / 4));
        match rng.u32(..100) {
            0..2 => {
                drop(feed);
                feed = start_feed(&mut addresses);
                continue;
            }
            2..6 if processes.len() < 2 => {
                processes.push(Process::spawn(format!("follower {address} {first}")))
            }
            // It is stopped wherever it is, and killed at a later step.
            2..4 => processes[0].signal(Signal::SIGSTOP),
            4..6 => drop(processes.remove(0)),
            6..40 if followers.len() < MOST_AT_ONCE => followers.push(Follower::start(&node, address, first)),
            _ if followers.is_empty() => {}
            6..20 => {
                let Follower { stalls, thread, .. } = followers.swap_remove(rng.usize(..followers.len()));
                drop(stalls);
                thread.join().unwrap();
            }
            _ => {
                let time = Duration::from_micros(rng.u64(..20_000));
                followers[rng.usize(..followers.len())].stalls.send(time).unwrap();
            }
        }
        feed.hear();
    }
    processes.clear();

    // Once all keep up, all return to the pool, and nothing more is copied for them.
    let (mut copied, mut rounds) = (String::new(), 0);
    while rounds < 20 {
        written += 1;
        feed.tell(written);
        let before = std::mem::replace(&mut copied, feed.hear());
        rounds = if before == copied { rounds + 1 } else { 0 };
        while let Some(behind) = followers.iter().find(|follower| follower.next.load(Relaxed) < written) {
            assert!(!behind.thread.is_finished());
            thread::yield_now();
        }
    }
    feed.tell("end");
    assert!(!followers.is_empty());
    for Follower { next, stalls: _stalls, thread } in followers {
        thread.join().unwrap();
        assert_eq!(next.load(Relaxed), written);
    }
}
