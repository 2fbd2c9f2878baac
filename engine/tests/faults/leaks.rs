//! A pool's buffers pass from one subpartition to another. Their bytes must not.

use std::path::Path;

use tidegate::{Address, Item, Node, Partition, Record};

use crate::common::{Pair, Via, drain, segments};
use crate::support::proxy::Proxy;
use crate::support::{deadline, each};

const MARKER: u8 = b'S';
const POOL_BYTES: usize = 256 << 10;

/// Headers and checksums may hold the marker by chance, but hardly three times in a row.
fn marked_places(bytes: &[u8]) -> usize {
    bytes.windows(3).filter(|window| *window == [MARKER; 3]).count()
}

/// Passes the marker through every kind of buffer that subpartition 0 can get.
fn write_markers(partition: &mut Partition) {
    for len in [1024, 60_000, 3 * POOL_BYTES] {
        let record = vec![MARKER; len];
        (0..=4 * POOL_BYTES / len).for_each(|_| partition.write(0, &record).unwrap());
    }
    partition.flush();
}

/// Writes in every way that leaves bytes of a frame untouched.
fn write_sparsely(partition: &mut Partition, subpartition: usize) {
    for round in 0..2000 {
        partition.write(subpartition, b"x").unwrap();
        partition.write(subpartition, Record::new(b"x").with_timestamp(0)).unwrap();
        partition.broadcast(b"x").unwrap();
        if round % 500 == 0 {
            partition.write(subpartition, &vec![b'x'; 2 * POOL_BYTES + 1]).unwrap();
        }
    }
    for len in [1, 61, 5001, 60_001].into_iter().cycle().take(60) {
        partition.reserve(subpartition, len).unwrap().commit();
        let mut claim = partition.reserve(subpartition, len + 100).unwrap();
        claim.truncate(len);
        claim.commit();
    }
}

#[test]
fn no_consumer_is_sent_the_bytes_of_another_subpartition() {
    each([(4, false), (64, false), (4, true)], |(alignment, reserves_first)| {
        let pair = Pair::new(Via::Poll);
        let (proxy, other) = (Proxy::new(&pair.address), Node::builder().start().unwrap());
        let partition = pair.producer.partition("p").subpartitions(2).pool_bytes(POOL_BYTES);
        let mut partition = partition.alignment(alignment).open().unwrap();
        let mut first = pair.producer.gate().channel(Address::this_node(), "p", 0).open().unwrap();
        let mut second = other.gate().channel(&proxy.address, "p", 1).open().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drain(&mut first));
            scope.spawn(|| drain(&mut second));
            if reserves_first {
                partition.reserve(1, 1).unwrap().commit();
            }
            for _ in 0..2 {
                write_markers(&mut partition);
                write_sparsely(&mut partition, 1);
            }
            partition.finish().wait().unwrap();
        });
        let sent = proxy.seen().concat();
        assert!(sent.len() > 4 * POOL_BYTES);
        assert_eq!(marked_places(&sent), 0);
    });
}

fn stored_bytes(folder: &Path) -> Vec<Vec<u8>> {
    segments(folder).iter().map(|path| std::fs::read(path).unwrap()).collect()
}

#[test]
fn no_file_gets_the_bytes_of_earlier_records() {
    let _deadline = deadline();
    const LINE: &[u8] = b"no marker follows this record";
    for (subpartitions, alignment) in [(1, 4), (2, 4), (1, 64)] {
        let (folder, node) = (tempfile::tempdir().unwrap(), Node::builder().start().unwrap());
        let partition = node.partition("p").subpartitions(subpartitions).pool_bytes(POOL_BYTES);
        let mut partition = partition.alignment(alignment).store(folder.path()).open().unwrap();
        let mut gate = node.gate().channel(Address::this_node(), "p", 0).open().unwrap();
        write_markers(&mut partition);
        partition.write(0, LINE).unwrap();
        // The store has taken every marker once a consumer has seen what follows them.
        while !matches!(gate.next(), Ok(Some(Item::Records(records))) if records.iter().any(|it| it == LINE))
        {
        }
        write_sparsely(&mut partition, subpartitions - 1);
        partition.finish().wait().unwrap();

        let stored = stored_bytes(folder.path()).concat();
        let line = stored.windows(LINE.len()).position(|window| window == LINE).unwrap();
        assert!(marked_places(&stored[..line]) > POOL_BYTES);
        assert_eq!(marked_places(&stored[line..]), 0);
    }
}
