//! A peer that is killed or stopped, at any moment.

use std::task::Poll;
use std::thread::scope;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tidegate::{Address, ErrorKind, Item, Node};
use tidegate_testkit::{Process, Usage, listen, role, role_as, say, until};

use crate::common::{Pair, Via, gate};
use crate::support::net::Port;
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, assert_time_if_full, each, scaled, via_named};

const NOTICE: Duration = Duration::from_secs(1);

fn stream() -> Stream {
    Stream::new(1, 30_000)
}

/// Kills `victim` within a few milliseconds, and returns when.
fn kill_soon(victim: &Process) -> Instant {
    std::thread::sleep(Duration::from_micros(fastrand::u64(..5000)));
    let start = Instant::now();
    victim.signal(Signal::SIGKILL);
    start
}

#[test]
fn a_killed_producer_leaves_whole_records_and_then_a_lost_peer() {
    if let Some(role) = role() {
        let node = via_named(&role[0]).listening().start().unwrap();
        let (mut partition, mut stream) = (node.partition("p").open().unwrap(), stream());
        say(&node.addresses()[0]);
        let stop_at = if role[1] == "true" { 50 } else { u64::MAX };
        loop {
            let record = stream.next();
            let mut claim = partition.reserve(0, record.len()).unwrap();
            claim.fill(0xee);
            if stream.count > stop_at {
                say("reserved");
                return drop(listen());
            }
            claim.copy_from_slice(record);
            claim.commit();
        }
    }
    each(APART, |via| {
        let (pair, mut slowest) = (Pair::new(via), Duration::ZERO);
        for round in 0..scaled(4, 50) {
            let in_claim = round % 2 == 0;
            let mut victim = Process::spawn(format!("{via:?} {in_claim}"));
            let address = victim.hear();
            let mut other = pair.producer.partition(round.to_string()).open().unwrap();
            let gate = pair.consumer.gate().channel(&address, "p", 0);
            let mut gate = gate.channel(&pair.address, round.to_string(), 0).open().unwrap();
            let mut got = stream();
            got.read_to(&mut gate, if in_claim { 50 } else { 1 }).unwrap();
            if in_claim {
                victim.hear();
            }
            let (error, took) = scope(|scope| {
                let killer = scope.spawn(|| kill_soon(&victim));
                let (error, noticed) = (got.read(&mut gate).unwrap_err(), Instant::now());
                (error, noticed - killer.join().unwrap())
            });
            assert_error(&error, ErrorKind::PeerLost, &["channel 0", "peer lost", &address]);
            assert!(!in_claim || got.count == 50);
            slowest = slowest.max(took);

            stream().write(&mut other, 0, 20).unwrap();
            let finish = other.finish();
            assert_eq!(stream().read(&mut gate).unwrap(), 20);
            finish.wait().unwrap();
        }
        assert_time_if_full(format_args!("{via:?}, slowest notice"), slowest, NOTICE);
    });
}

/// The child of [`outlive_consumers`].
pub fn be_a_consumer(role: &[String]) {
    let node = via_named(&role[0]).builder().start().unwrap();
    let (mut gate, mut got) = (gate(&node, &role[1].parse().unwrap(), &role[2], 1), stream());
    got.read_to(&mut gate, 1).unwrap();
    say("reading");
    got.read(&mut gate).unwrap();
}

/// Floods consumers that are killed meanwhile. Returns the slowest notice.
pub fn outlive_consumers(via: Via, rounds: usize) -> Duration {
    let pair = Pair::new(via);
    let notices = (0..rounds).map(|round| {
        let mut partition = pair.producer.partition(round.to_string()).subpartitions(2).open().unwrap();
        let mut victim = Process::spawn(format!("consumer {via:?} {} {round}", pair.address));
        let name = if via == Via::Shm { format!("process {}", victim.pid()) } else { "127.0.0.1:".into() };
        let mut other = pair.consumer.gate().channel(&pair.address, round.to_string(), 1).open().unwrap();
        scope(|scope| {
            let killer = scope.spawn(|| {
                victim.hear();
                kill_soon(&victim)
            });
            let (error, noticed) = (stream().flood(&mut partition, 0), Instant::now());
            assert_error(&error, ErrorKind::PeerLost, &["channel 0", "peer lost", &name]);
            scope.spawn(|| assert_eq!(stream().read(&mut other).unwrap(), 500));
            stream().write(&mut partition, 1, 500).unwrap();
            assert_error(&partition.finish().wait().unwrap_err(), ErrorKind::PeerLost, &["channel 0"]);
            noticed - killer.join().unwrap()
        })
    });
    notices.max().unwrap()
}

#[test]
fn a_killed_consumer_fails_its_own_subpartition_alone() {
    if let Some(role) = role_as("consumer") {
        return be_a_consumer(&role);
    }
    each(APART, |via| {
        assert_time_if_full(
            format_args!("{via:?}, slowest notice"),
            outlive_consumers(via, scaled(3, 50)),
            NOTICE,
        );
    });
}

/// Shared memory has no timeout, so the least will do. Over TCP it must outlast a loaded machine.
fn impatient(via: Via) -> Node {
    let timeout = Duration::from_millis(if via == Via::Shm { 50 } else { 2000 });
    via.listening().liveness_timeout(timeout).start().unwrap()
}

const MANY_SHM_TIMEOUTS: Duration = Duration::from_secs(1);

#[test]
fn a_stopped_consumer_keeps_its_memory_and_then_gets_intact_data_or_an_error() {
    if let Some(role) = role() {
        let (via, mut got) = (via_named(&role[0]), stream());
        let node = impatient(via);
        let mut gate = gate(&node, &role[1].parse().unwrap(), "p", 1);
        let Some(Item::Records(records)) = gate.next().unwrap() else { panic!() };
        say("borrowing");
        listen();
        records.for_each(|record| got.check(record));
        return say(format_args!("{:?}", got.read(&mut gate).map_err(|error| error.kind())));
    }
    each(APART, |via| {
        let node = impatient(via);
        let mut partition = node.partition("p").subpartitions(2).pool_bytes(1 << 20).open().unwrap();
        let mut other = node.gate().channel(Address::this_node(), "p", 1).open().unwrap();
        let mut consumer = Process::spawn(format!("{via:?} {}", node.addresses()[0]));
        let mut sent = stream();
        sent.write(&mut partition, 0, 5).unwrap();
        consumer.hear();
        consumer.signal(Signal::SIGSTOP);
        scope(|scope| {
            scope.spawn(|| Stream::new(2, 30_000).read(&mut other));
            if via == Via::Shm {
                std::thread::sleep(MANY_SHM_TIMEOUTS);
            } else {
                assert_error(&sent.flood(&mut partition, 0), ErrorKind::PeerLost, &["liveness timeout"]);
            }
            // Every buffer that is free is overwritten many times.
            Stream::new(2, 30_000).write(&mut partition, 1, 1000).unwrap();
            consumer.signal(Signal::SIGCONT);
            consumer.tell("go on");
            assert_eq!(sent.write(&mut partition, 0, 95).is_ok(), via == Via::Shm);
            assert_eq!(partition.finish().wait().is_ok(), via == Via::Shm);
        });
        assert_eq!(consumer.hear(), if via == Via::Shm { "Ok(100)" } else { "Err(PeerLost)" });
    });
}

#[test]
fn a_stopped_producer_goes_on_intact_or_gets_an_error() {
    if let Some(role) = role() {
        let node = impatient(via_named(&role[0]));
        let mut partition = node.partition("p").open().unwrap();
        say(&node.addresses()[0]);
        let outcome = stream().write(&mut partition, 0, 2000).and_then(|()| partition.finish().wait());
        return say(format_args!("{:?}", outcome.map_err(|error| error.kind())));
    }
    each(APART, |via| {
        let (node, mut producer, mut got) = (impatient(via), Process::spawn(format!("{via:?}")), stream());
        let mut gate = gate(&node, &producer.hear().parse().unwrap(), "p", 1);
        got.read_to(&mut gate, 100).unwrap();
        producer.signal(Signal::SIGSTOP);
        if via == Via::Shm {
            std::thread::sleep(MANY_SHM_TIMEOUTS);
            producer.signal(Signal::SIGCONT);
            assert_eq!((got.read(&mut gate).unwrap(), &*producer.hear()), (2000, "Ok(())"));
        } else {
            assert_error(&got.read(&mut gate).unwrap_err(), ErrorKind::PeerLost, &["liveness timeout"]);
            producer.signal(Signal::SIGCONT);
            assert_eq!(producer.hear(), "Err(PeerLost)");
        }
    });
}

/// Kills producers at `address` as they start. Each has a stream of its own.
fn restart(via: Via, node: &Node, address: &str, rounds: usize) {
    for round in 0..rounds {
        let mut producer = Process::spawn(format!("producer {via:?} {address} {round}"));
        producer.hear();
        let (mut gate, mut got) = (gate(node, &address.parse().unwrap(), "p", 1), Stream::new(round, 100));
        if round % 4 == 3 {
            got.read_to(&mut gate, 10).unwrap();
        } else {
            let longest_micros = 1 << fastrand::u32(7..14);
            std::thread::sleep(Duration::from_micros(fastrand::u64(..longest_micros)));
        }
        if round + 1 == rounds {
            return producer.succeed();
        }
        drop(producer);
        while let Poll::Ready(outcome) = gate.try_next() {
            match outcome {
                Ok(Some(Item::Records(records))) => records.for_each(|record| got.check(record)),
                Err(error) => assert_error(&error, ErrorKind::PeerLost, &[]),
                Ok(None) => break,
                Ok(item) => panic!("unexpected {item:?}"),
            }
        }
    }
}

#[test]
fn a_producer_killed_during_set_up_restarts_at_once_under_the_same_address() {
    if let Some(role) = role_as("producer") {
        say("starting");
        let node =
            via_named(&role[0]).builder().listen(&role[1]).memory_budget_bytes(4 << 20).start().unwrap();
        let mut partition = node.partition("p").open().unwrap();
        Stream::new(role[2].parse().unwrap(), 100).write(&mut partition, 0, 10).unwrap();
        return drop(listen());
    }
    isolated(&[], APART, |via| {
        let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
        let mut addresses = vec![port.address(via)];
        if via == Via::Shm {
            addresses
                .extend([format!("shm://{}/socket", folder.path().display()), port.socket().to_string()]);
        }
        let node = via.builder().start().unwrap();
        restart(via, &node, &addresses[0], 4);
        until(|| node.metrics().connections == 0);
        let (descriptors, used_bytes) = (Usage::own().descriptors(), node.metrics().used_bytes);
        addresses.iter().for_each(|address| restart(via, &node, address, scaled(12, 1000)));
        until(|| Usage::own().descriptors() <= descriptors && node.metrics().used_bytes <= used_bytes);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    });
}
