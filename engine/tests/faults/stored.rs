//! Stored partitions when the writer is killed, the connection is cut, or the disk is bad.

mod churn;
mod restarting;
mod syncing;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::resource::{Resource, setrlimit};
use tempfile::tempdir;
use tidegate::{Address, Barrier, Compression, ErrorKind, Event, Item, Node, Store};
use tidegate_testkit::{Process, Usage, become_user, can_run, role, say, until};

use crate::common::{Pair, Via, drain, gate};
use crate::support::process::{isolated, run};
use crate::support::proxy::Proxy;
use crate::support::stream::Stream;
use crate::support::{assert_error, deadline, each, scaled};

const LARGEST_BYTES: usize = 200_000;

fn store(node: &Node, folder: &Path, count: u64) {
    let mut partition = node.partition("p").store(folder).open().unwrap();
    Stream::new(1, LARGEST_BYTES).write(&mut partition, 0, count).unwrap();
    partition.finish().wait().unwrap();
}

#[test]
fn after_a_kill_a_reader_gets_whole_records_and_then_an_error() {
    if let Some(role) = role() {
        let node = Node::builder().start().unwrap();
        let store = Store::new(&role[0]).segment_bytes(3 << 20).max_bytes(1 << 30);
        let mut partition = node.partition("p").store(store).open().unwrap();
        let mut stream = Stream::new(1, LARGEST_BYTES);
        loop {
            say(node.stored("p").unwrap().metrics().disk_bytes);
            stream.write(&mut partition, 0, 3).unwrap();
        }
    }
    let _deadline = deadline();
    for round in 0..scaled(12, 300) {
        let (folder, least_bytes) = (tempdir().unwrap(), round % 12 * 1_000_000);
        let mut writer = Process::spawn(folder.path().to_str().unwrap());
        while writer.hear().parse::<u64>().unwrap() < least_bytes {}
        drop(writer);

        let (node, mut stream) = (Node::builder().start().unwrap(), Stream::new(1, LARGEST_BYTES));
        assert!(!node.serve(folder.path()).unwrap()[0].metrics().complete);
        let error = stream.read(&mut gate(&node, &Address::this_node(), "p", 1)).unwrap_err();
        assert_error(&error, ErrorKind::ProducerFailed, &["its writer stopped first"]);
        assert!((stream.count + 1) * LARGEST_BYTES as u64 >= least_bytes);
    }
}

#[test]
fn a_channel_that_asked_for_it_survives_cut_connections_with_no_gap_and_no_repeat() {
    each(Via::TCP, |via| {
        let (pair, folder) = (Pair::new(via), tempdir().unwrap());
        store(&pair.producer, folder.path(), 300);
        for reconnect in [true, false] {
            let (proxy, node) = (Proxy::new(&pair.address), via.builder().start().unwrap());
            let mut gate = node.gate().channel(&proxy.address, "p", 0).reconnect(reconnect).open().unwrap();
            let mut stream = Stream::new(1, LARGEST_BYTES);
            // Each connection stops in the middle of a record, and is cut once its reader has had some.
            proxy.hold_at(Some(2 << 20));
            // A producer that has not yet seen the cut may turn a dial away, so some connections carry no record.
            let mut oldest = 0;
            for _ in 0..if reconnect { 4 } else { 1 } {
                let connection = loop {
                    match (oldest..proxy.connections()).find(|&index| proxy.carried_bytes(index) >= 1 << 20) {
                        Some(connection) => break connection,
                        None => stream.read_to(&mut gate, stream.count + 1).unwrap(),
                    }
                };
                proxy.cut(connection);
                oldest = connection + 1;
            }
            proxy.hold_at(None);
            match stream.read(&mut gate) {
                Ok(count) => assert!(reconnect && count == 300),
                Err(error) => assert!(!reconnect && error.kind() == ErrorKind::PeerLost, "{error}"),
            }
        }
    });
}

#[test]
fn a_channel_goes_on_from_another_node_that_serves_the_folder_at_the_same_address() {
    each([Via::Shm, Via::Uring], |via| {
        let (Pair { producer, consumer, address, .. }, folder) = (Pair::new(via), tempdir().unwrap());
        store(&producer, folder.path(), 600);
        let mut gate = consumer.gate().channel(&address, "p", 0).reconnect(true).open().unwrap();
        let mut stream = Stream::new(1, LARGEST_BYTES);
        stream.read_to(&mut gate, 10).unwrap();
        producer.shutdown();

        let successor = via.builder().listen(&address).start().unwrap();
        successor.serve(folder.path()).unwrap();
        assert_eq!(stream.read(&mut gate).unwrap(), 600);
    });
}

/// Floods a store in `folder` until that fails, and checks that a consumer gets records and then `cause`.
fn fill(folder: &Path, cause: &str) {
    let node = Node::builder().start().unwrap();
    let mut partition = node.partition("p").store(folder).open().unwrap();
    let error = Stream::new(1, 4_000).flood(&mut partition, 0);
    assert!(error.to_string().contains(cause) && std::error::Error::source(&error).is_some(), "{error:?}");
    assert!(partition.finish().wait().unwrap_err().to_string().contains(cause));
    let mut stream = Stream::new(1, 4_000);
    let error = stream.read(&mut gate(&node, &Address::this_node(), "p", 1)).unwrap_err();
    assert_error(&error, ErrorKind::ProducerFailed, &[cause]);
    assert!(stream.count > 1_000);
}

#[test]
fn a_full_disk_and_a_read_only_one_are_named() {
    const OWN_MOUNTS: &[&str] = &["unshare", "-Urm"];
    if role().is_none() && !can_run(OWN_MOUNTS) {
        return;
    }
    isolated(OWN_MOUNTS, [Via::Thread], |_| {
        let root = tempdir().unwrap();
        let folder = root.path().to_str().unwrap();
        run(&format!("mount -t tmpfs -o size=4m tmpfs {folder}"));
        fill(root.path(), "No space left");
        // The room for a new log is that of the one that it replaces.
        let replacing = Node::builder().start().unwrap();
        let partition = replacing.partition("p").store(Store::new(folder).replace(true)).open().unwrap();
        partition.finish().wait().unwrap();
        replacing.stored("p").unwrap().delete().unwrap();
        fill(root.path(), "No space left");
        run(&format!("mount -o remount,ro,bind {folder}"));
        let node = Node::builder().start().unwrap();
        let error = node.partition("q").store(folder).open().unwrap_err().to_string();
        assert!(error.contains("Read-only") && error.contains(folder), "{error}");
        // What was written before can still be served from there.
        node.serve(folder).unwrap();
        let mut stream = Stream::new(1, 4_000);
        assert!(
            stream.read(&mut gate(&node, &Address::this_node(), "p", 1)).is_err() && stream.count > 1_000
        );
        drop(node);
        run(&format!("umount {folder}"));
    });
}

#[test]
fn a_limit_on_the_size_of_files_is_kept_and_a_forbidden_folder_is_named() {
    isolated(&[], [Via::Thread], |_| {
        if nix::unistd::geteuid().is_root() {
            become_user(60_300);
        }
        setrlimit(Resource::RLIMIT_FSIZE, 8 << 20, 8 << 20).unwrap();
        let (node, folder) = (Node::builder().start().unwrap(), tempdir().unwrap());
        store(&node, folder.path(), 300);
        assert_eq!(
            Stream::new(1, LARGEST_BYTES).read(&mut gate(&node, &Address::this_node(), "p", 1)).unwrap(),
            300
        );

        let forbidden = tempdir().unwrap();
        std::fs::set_permissions(&forbidden, std::fs::Permissions::from_mode(0o500)).unwrap();
        let error = node.partition("q").store(forbidden.path()).open().unwrap_err();
        assert!(error.to_string().contains("Permission denied"), "{error}");
    });
}

#[test]
fn ten_thousand_subpartitions_and_ten_times_the_budget_need_few_files_and_no_more_memory() {
    const SUBPARTITIONS: usize = 10_000;
    const BUDGET_BYTES: usize = 160 << 20;
    isolated(&[], [Via::Thread], |_| {
        let (folder, own) = (tempdir().unwrap(), Usage::own());
        let (before_bytes, descriptors) = (own.memory_bytes(), own.descriptors());
        let check = || {
            assert!(own.memory_bytes() - before_bytes < BUDGET_BYTES, "{} bytes", own.memory_bytes());
            assert!(own.descriptors() < descriptors + 64, "{} descriptors", own.descriptors());
        };
        let node = Node::builder().memory_budget_bytes(BUDGET_BYTES).start().unwrap();
        let mut partition =
            node.partition("p").subpartitions(SUBPARTITIONS).store(folder.path()).open().unwrap();
        let (rounds, mut record) = (scaled(2, 10) * BUDGET_BYTES / SUBPARTITIONS / 1_000 + 1, [0; 1_000]);
        for round in 0..rounds {
            for subpartition in 0..SUBPARTITIONS {
                record[..8].copy_from_slice(&(round * SUBPARTITIONS + subpartition).to_le_bytes());
                partition.write(subpartition, &record).unwrap();
            }
            check();
        }
        partition.finish().wait().unwrap();
        let stored = node.stored("p").unwrap();
        assert!(stored.metrics().files as u64 <= stored.metrics().disk_bytes / (64 << 20) + 1);

        for first in (0..SUBPARTITIONS).step_by(1_000) {
            let add = |gate: tidegate::GateBuilder, index| gate.channel(Address::this_node(), "p", index);
            let (mut gate, mut counts) =
                ((first..first + 1_000).fold(node.gate(), add).open().unwrap(), [0; 1_000]);
            while let Some(item) = gate.next().unwrap() {
                let Item::Records(records) = item else { continue };
                let channel = records.channel();
                for record in records {
                    assert_eq!(
                        record[..8],
                        (counts[channel] * SUBPARTITIONS + first + channel).to_le_bytes()
                    );
                    counts[channel] += 1;
                }
                if channel == 0 {
                    check();
                }
            }
            assert_eq!(counts, [rounds; 1_000]);
        }
        until(|| stored.metrics().consumers == 0);
    });
}

#[test]
fn the_bytes_of_one_subpartition_reach_neither_later_files_nor_the_consumer_of_another() {
    const MARKER: [u8; 8] = [b'S'; 8];
    let has_marker = |bytes: &[u8]| bytes.windows(MARKER.len()).any(|window| window == MARKER);
    each([Compression::None, Compression::Lz4], |compression| {
        let (pair, folder) = (Pair::new(Via::Poll), tempdir().unwrap());
        let builder = pair.producer.partition("p").subpartitions(2).alignment(16).compression(compression);
        let mut partition = builder.store(Store::new(folder.path()).segment_bytes(4_000)).open().unwrap();
        // Four consumers at once get a pool with rings to spare, which the later ones take.
        let mut marked = Vec::from_iter((0..4).map(|_| pair.gate("p", 1)));
        (0..4_000).for_each(|_| partition.write(0, &MARKER.repeat(128)).unwrap());
        partition.emit_to(0, &Event::User(MARKER.repeat(512).into())).unwrap();
        partition.flush();
        for gate in &mut marked {
            while !matches!(gate.next().unwrap(), Some(Item::Event { .. })) {}
        }
        for id in 1..=2 {
            (0..50_000u32).for_each(|index| partition.write(1, &[(index.pow(2) % 61) as u8]).unwrap());
            partition.emit(&Event::Barrier(Barrier::new(id, 0))).unwrap();
        }
        partition.finish().wait().unwrap();

        // A node that is connected already would not go through the proxy.
        let (proxy, node) = (Proxy::new(&pair.address), Via::Poll.builder().start().unwrap());
        let channel = node.gate().channel(&proxy.address, "p", 1);
        assert_eq!(drain(&mut channel.open().unwrap())[0].len(), 100_003);
        assert!(proxy.carried_bytes(0) > 10_000);
        assert!(!has_marker(&proxy.seen().concat()));
        pair.producer.stored("p").unwrap().free_before_checkpoint(2).unwrap();
        for entry in folder.path().read_dir().unwrap() {
            assert!(!has_marker(&std::fs::read(entry.unwrap().path()).unwrap()));
        }
    });
}
