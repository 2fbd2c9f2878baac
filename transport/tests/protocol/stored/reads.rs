//! How often a store reads its files.

use tidegate_shm::PoolConfig;
use tidegate_transport::store::{BATCH_TIME, DiskLimits, LogHeader};
use tidegate_transport::{Compression, Position};

use super::disk::MemoryFiles;
use super::rig::{NAME, Rig};
use super::slow_store::{RECORD_BYTES, SlowStore};
use crate::parts::SMALL;

#[test]
fn replaying_a_slowly_written_log_takes_reads_in_proportion_to_its_size() {
    const SUBPARTITIONS: usize = 200;
    const BATCHES: usize = 6 * SUBPARTITIONS;
    let (alignment, compression, files) = (SMALL.alignment, Compression::None, MemoryFiles::default());
    let header = LogHeader {
        id: 1,
        name: NAME.into(),
        subpartitions: SUBPARTITIONS,
        alignment,
        compression,
        checks_sums: true,
    };
    let pool = PoolConfig { subpartitions: SUBPARTITIONS, ..SMALL };
    let (rig, writer, partition) = Rig::writing(64 << 20, header, pool, &files, DiskLimits::default());
    let mut store = SlowStore { rig, writer, partition, files };
    for batch in 0..BATCHES {
        assert!(store.write(batch % SUBPARTITIONS, &[7; 200]));
        store.rig.settle();
        store.rig.pass(BATCH_TIME);
        store.rig.settle();
    }
    for subpartition in 0..SUBPARTITIONS {
        let mut reader = store.rig.open(subpartition, Position::START);
        store.rig.settle();
        reader.apply_update();
        let records = std::iter::from_fn(|| reader.advance().unwrap()).map(|chunk| chunk.records);
        assert_eq!(records.sum::<u32>(), 6);
    }
    let reads = store.files.0.lock().unwrap().reads;
    assert!(reads < 4 * BATCHES, "{reads} reads");
}

#[test]
fn a_stopped_reader_costs_no_read_until_it_goes_on() {
    let mut store = SlowStore::packing(Compression::Lz4, DiskLimits::default());
    let write = |store: &mut SlowStore, subpartition, count| {
        for _ in 0..count {
            assert!(store.write(subpartition, &[7; RECORD_BYTES]));
            store.rig.settle();
            store.rig.pass(BATCH_TIME);
            store.rig.settle();
        }
        store.files.0.lock().unwrap().reads
    };
    write(&mut store, 0, 100);
    // They stop in different files, so that neither finds its next chunk cached.
    let mut readers = [0, 50].map(|records| store.rig.open(0, Position::after_records(records)));
    readers.iter_mut().for_each(|reader| reader.set_window(Some(1)));
    while store.rig.step_control() | store.rig.step_store() {
        readers.iter_mut().for_each(|reader| _ = reader.apply_update());
    }
    assert_eq!(write(&mut store, 1, 1), write(&mut store, 1, 20));

    for (mut reader, mut left) in readers.into_iter().zip([100, 50]) {
        while left > 0 {
            match reader.advance().unwrap() {
                Some(chunk) => left -= chunk.records,
                None => assert!(store.rig.settle(), "{left} records are left"),
            }
        }
    }
}
