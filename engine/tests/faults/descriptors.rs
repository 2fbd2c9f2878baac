//! Descriptors grow with peers, partitions and gates. Running out is an error that names the limit.

use std::fs::File;
use std::time::{Duration, Instant};

use tidegate::{Address, ErrorKind, Node, Result};
use tidegate_testkit::{Process, Usage, listen, role_as, say, until};

use crate::common::{Got, Pair, Via, drain, gate, pattern};
use crate::support::process::{isolated, limit_descriptors};
use crate::support::stream::{Stream, read_all};
use crate::support::{APART, assert_error, await_consumers, each, via_named};

/// Takes every descriptor that is left.
fn exhaust() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Writes one record to each subpartition of each partition, and reads one from each channel.
fn mesh(node: &Node, partitions: usize, subpartitions: usize, gates: &[Vec<(&str, usize, usize)>]) {
    let open = |name: usize| node.partition(name.to_string()).subpartitions(subpartitions).open().unwrap();
    let mut partitions = Vec::from_iter((0..partitions).map(open));
    let mut gates = Vec::from_iter(gates.iter().map(|channels| {
        let gate = channels.iter().fold(node.gate(), |gate, (address, partition, subpartition)| {
            gate.channel(address, partition.to_string(), *subpartition)
        });
        gate.open().unwrap()
    }));
    partitions.iter_mut().for_each(|partition| partition.broadcast(Stream::new(0, 100).next()).unwrap());
    // Nothing closes before everything is open.
    partitions.iter().for_each(await_consumers);
    until(|| node.metrics().gates.iter().flat_map(|gate| &gate.channels).all(|c| c.transport.is_some()));
    let finishes = Vec::from_iter(partitions.into_iter().map(|partition| partition.finish()));
    for gate in &mut gates {
        assert_eq!(read_all(gate, |_| Stream::new(0, 100)), vec![1; gate.channels()]);
    }
    finishes.into_iter().for_each(|finish| finish.wait().unwrap());
}

#[test]
fn four_thousand_channels_each_way_to_four_peers_fit_256_descriptors() {
    if let Some(role) = role_as("peers") {
        let nodes = [(); 4].map(|()| via_named(&role[0]).listening().start().unwrap());
        return std::thread::scope(|scope| {
            for (peer, node) in nodes.iter().enumerate() {
                say(&node.addresses()[0]);
                let channels = (0..1024).map(|index| (&*role[1], index / 64, peer * 64 + index % 64));
                let gates = [channels.collect()];
                scope.spawn(move || mesh(node, 1, 1024, &gates));
            }
        });
    }
    isolated(&[], APART, |via| {
        let node = via.listening().start().unwrap();
        let mut peers = Process::spawn(format!("peers {via:?} {}", node.addresses()[0]));
        let addresses = [(); 4].map(|()| peers.hear());
        limit_descriptors(256);
        let channels = |gate: usize| {
            (0..256).map(|index| (&*addresses[index / 64], 0, gate * 64 + index % 64)).collect()
        };
        mesh(&node, 16, 256, &Vec::from_iter((0..16).map(channels)));
        peers.succeed();
    });
}

/// Everything that takes a descriptor: a node, a partition, a gate and a connection.
fn start_and_read(via: Via, address: &str, name: &str) -> Result<u64> {
    let node = via.listening().start()?;
    let _partition = node.partition("own").open()?;
    Stream::new(0, 100).read(&mut node.gate().channel(address, name, 0).open()?)
}

/// Opens a finished partition of one record under each name that it is told.
fn serve(node: &Node) {
    say(&node.addresses()[0]);
    while let Some(name) = listen() {
        let mut partition = node.partition(name).pool_bytes(0).open().unwrap();
        Stream::new(0, 100).write(&mut partition, 0, 1).unwrap();
        drop(partition.finish());
    }
}

#[test]
fn running_out_at_any_step_names_the_limit_and_leaks_nothing() {
    if let Some(role) = role_as("producer") {
        return serve(&via_named(&role[0]).listening().start().unwrap());
    }
    isolated(&[], APART, |via| {
        let mut producer = Process::spawn(format!("producer {via:?}"));
        let address = producer.hear();
        let mut attempt = |name: String| {
            producer.tell(&name);
            start_and_read(via, &address, &name)
        };
        // Whatever a process sets up once is then in the count.
        assert_eq!(attempt("first".into()).unwrap(), 1);
        limit_descriptors(64);
        let before = Usage::own().descriptors();
        for free in 0.. {
            let mut taken = exhaust();
            taken.truncate(taken.len() - free);
            let outcome = attempt(free.to_string());
            drop(taken);
            assert_eq!(Usage::own().descriptors(), before, "with {free} free: {outcome:?}");
            match outcome {
                Ok(count) => return assert!(count == 1 && free > 10),
                Err(error) => assert_error(&error, ErrorKind::Limit, &["limit of 64", "ulimit -n"]),
            }
        }
    });
}

#[test]
fn a_listener_without_descriptors_neither_spins_nor_dies() {
    if let Some(role) = role_as("producer") {
        let node = via_named(&role[0]).listening().start().unwrap();
        let mut partition = node.partition("p").open().unwrap();
        Stream::new(0, 100).write(&mut partition, 0, 1).unwrap();
        let _finish = partition.finish();
        limit_descriptors(64);
        let mut taken = exhaust();
        say(&node.addresses()[0]);
        while listen().is_some() {
            taken.pop().expect("it has had descriptors enough");
        }
        return;
    }
    each(APART, |via| {
        let mut producer = Process::spawn(format!("producer {via:?}"));
        let (address, usage) = (producer.hear().parse::<Address>().unwrap(), Usage(producer.pid()));
        let node = via.builder().start().unwrap();
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| {
                while let Err(error) = Stream::new(0, 100).read(&mut gate(&node, &address, "p", 1)) {
                    // With room for the connection, but not for the gate's memory.
                    assert_error(&error, ErrorKind::Limit, &["producer's process", "ulimit -n"]);
                    std::thread::sleep(Duration::from_millis(100));
                }
            });
            // One more descriptor at a time, so that each step of taking a connection runs out.
            while !reader.is_finished() {
                let (start, sleeps, cpu) = (Instant::now(), usage.sleeps(), usage.cpu());
                std::thread::sleep(Duration::from_millis(300));
                let (sleeps, cpu) = (usage.sleeps().saturating_sub(sleeps), usage.cpu() - cpu);
                let span = start.elapsed();
                assert!(sleeps < span.as_millis() as usize && cpu < span / 2, "{sleeps} wake-ups, {cpu:?}");
                producer.tell("free one");
            }
        });
    });
}

/// Scarce credit cuts each record into parts, and the gate's heap holds only a third of them.
#[test]
fn three_thousand_unfinished_records_share_one_descriptor() {
    const CHANNELS: usize = 3000;
    isolated(&[], [Via::Poll], |via| {
        limit_descriptors(64);
        let (pair, record) = (Pair::new(via), pattern(1, 60_000));
        let mut partition = pair.producer.partition("p").subpartitions(CHANNELS).open().unwrap();
        let mut gate = pair.gate("p", CHANNELS);
        await_consumers(&partition);
        partition.broadcast(&record).unwrap();
        let finish = partition.finish();
        let expected = [Got::record(&record), Got::END];
        assert!(drain(&mut gate).iter().all(|channel| *channel == expected));
        assert!(gate.metrics().copied_bytes > 128 << 20, "too few records were cut to fill the heap");
        finish.wait().unwrap();
    });
}
