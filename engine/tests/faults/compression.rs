//! Compressed partitions. How much is packed, and what a faulty sender gets, is tested in the transport.

use std::thread::scope;

use tidegate::{Compression, Transport};

use crate::common::{Got, Pair, Via, drain, pattern};
use crate::support::each;

/// Text, noise, and sizes from nothing to several buffers.
fn record(index: usize) -> Vec<u8> {
    let len = if index % 50 == 49 { 300_000 } else { index * 37 % 3000 };
    match index / 100 % 2 {
        0 => format!("line {index} of a log, ").bytes().cycle().take(len).collect(),
        _ => pattern(index, len),
    }
}

#[test]
fn a_compressed_partition_delivers_what_was_written_beside_a_stalled_sibling() {
    each(Via::ALL, |via| {
        let pair = Pair::new(via);
        let partition = pair.producer.partition("p").subpartitions(2).alignment(16);
        let mut partition = partition.compression(Compression::Lz4).open().unwrap();
        let _stalled = pair.consumer.gate().channel(&pair.address, "p", 1).open().unwrap();
        let filler = record(99);
        while partition.try_write(1, &filler[..2000]).is_ok() {}
        let mut gate = pair.gate("p", 1);
        let got = scope(|scope| {
            scope.spawn(move || {
                (0..300).for_each(|index| partition.write(0, &record(index)).unwrap());
                drop(partition.finish());
            });
            drain(&mut gate)
        });
        assert!(
            got[0].iter().cloned().eq((0..300).map(|index| Got::Record(record(index))).chain([Got::END]))
        );
        if via.transport() == Transport::Tcp {
            assert!(gate.metrics().copied_bytes > 0, "nothing was unpacked");
        }
    });
}

#[test]
fn fewer_bytes_travel_only_if_the_partition_asks() {
    each(Via::TCP, |via| {
        for (compression, range) in [(Compression::None, 4000..5000), (Compression::Lz4, 0..1000)] {
            let pair = Pair::new(via);
            let mut partition = pair.producer.partition("p").compression(compression).open().unwrap();
            partition.write(0, &[7; 4000]).unwrap();
            let _finish = partition.finish();
            assert_eq!(drain(&mut pair.gate("p", 1)), [[Got::record([7; 4000]), Got::END]]);
            assert!(range.contains(&pair.consumer.metrics().received_bytes), "{compression:?}");
        }
    });
}
