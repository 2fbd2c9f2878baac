//! What a store does while its writer is faster than its disk.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use tidegate_shm::{EventRoom, PoolConfig, RawEvent, Target, Writer};
use tidegate_transport::store::{BATCH_TIME, DiskLimits, LogHeader, StoreCommand, UNSYNCED_SEGMENTS};
use tidegate_transport::{Compression, ErrorKind, PublishedPartition, Result};

use super::disk::MemoryFiles;
use super::rig::{NAME, Rig};
use super::script::Item;
use crate::parts::{SMALL, framed};

/// One record fills a segment.
const RECORD_BYTES: usize = 4_000;

/// A store of two subpartitions, whose disk moves only when it is told to.
struct SlowStore {
    rig: Rig,
    writer: Writer,
    partition: Arc<PublishedPartition>,
    files: MemoryFiles,
}

impl SlowStore {
    fn new(limits: DiskLimits) -> Self {
        let (subpartitions, alignment, compression) =
            (SMALL.subpartitions, SMALL.alignment, Compression::None);
        let header =
            LogHeader { id: 1, name: NAME.into(), subpartitions, alignment, compression, checks_sums: true };
        let (files, limits) = (MemoryFiles::default(), DiskLimits { segment_bytes: Some(0), ..limits });
        let pool = PoolConfig {
            slots: 32,
            buffer_bytes: 64 << 10,
            buffers: 16,
            max_claim_bytes: 64 << 10,
            backlog_bytes: 1 << 20,
            ..SMALL
        };
        let (rig, writer, partition) = Rig::writing(64 << 20, header, pool, &files, limits);
        Self { rig, writer, partition, files }
    }

    /// Runs the store until it sleeps, past the time at which its batch is due.
    fn run(&mut self) {
        while self.rig.step_store() {
            self.rig.now += BATCH_TIME;
        }
    }

    /// False if there is no room.
    fn write(&mut self, subpartition: usize, payload: &[u8]) -> bool {
        let record = framed(payload, None, SMALL.alignment);
        let Ok(mut claim) = self.writer.claim(Target::Subpartition(subpartition), record.len()) else {
            return false;
        };
        claim.bytes().copy_from_slice(&record);
        claim.commit();
        self.writer.flush();
        true
    }

    fn write_records(&mut self, count: usize) {
        for _ in 0..count {
            assert!(self.write(1, &[7; RECORD_BYTES]));
            self.run();
        }
    }

    fn write_barrier(&mut self, subpartition: usize, id: u64) {
        let Item::Event { tag, value, body } = Item::barrier(id) else { unreachable!() };
        let event = RawEvent { tag, value, body: &body, room: EventRoom::Reserved };
        self.writer.write_event(Target::Subpartition(subpartition), event).unwrap();
        self.run();
    }

    fn free_before(&mut self, id: u64) -> Receiver<Result<()>> {
        let (reply, answer) = mpsc::channel();
        self.rig.pump.entry().post(StoreCommand::FreeBefore(id, reply));
        self.run();
        answer
    }

    fn segments(&self) -> Vec<u64> {
        self.files.0.lock().unwrap().segments.keys().copied().collect()
    }
}

#[test]
fn segments_are_freed_one_sync_apart_once_every_subpartition_has_its_barrier_on_the_disk() {
    let mut store = SlowStore::new(DiskLimits::default());
    store.write_records(3);
    store.write_barrier(0, 1);
    store.rig.settle();
    assert_eq!(store.free_before(1).try_recv().unwrap().unwrap_err().kind(), ErrorKind::NoSuchPosition);

    store.write_barrier(1, 1);
    let answer = store.free_before(1);
    for oldest in 0..3 {
        assert!(store.segments() == Vec::from_iter(oldest..=3) && answer.try_recv().is_err());
        store.rig.step_disk();
        store.run();
    }
    assert!(store.segments() == [3] && answer.try_recv().unwrap().is_ok());
}

#[test]
fn a_store_that_is_far_ahead_of_its_disk_sleeps_until_a_sync_ends() {
    let mut store = SlowStore::new(DiskLimits::default());
    store.write_records(UNSYNCED_SEGMENTS as usize + 5);
    assert_eq!(store.segments().len() as u64, UNSYNCED_SEGMENTS);
    store.rig.settle();
    assert!(store.segments().len() as u64 > UNSYNCED_SEGMENTS);
}

#[test]
fn a_writer_at_its_quota_waits_for_the_segments_that_are_about_to_be_freed() {
    let [keep_bytes, max_bytes] = [2, 4].map(|records| Some((records * RECORD_BYTES) as u64));
    let mut store = SlowStore::new(DiskLimits { keep_bytes, max_bytes, segment_bytes: None });
    store.write_records(4);
    assert_eq!(store.segments()[0], 0);
    store.rig.settle();
    store.partition.check_running().unwrap();
    assert_eq!(store.segments(), [2, 3]);
}

#[test]
fn a_subpartition_that_fills_every_batch_does_not_keep_another_out_of_the_files() {
    let mut store = SlowStore::new(DiskLimits::default());
    assert!(store.write(1, b"the other one"));
    for _ in 0..10 {
        while store.write(0, &[7; 60_000]) {}
        store.rig.step_store();
    }
    let bytes = Vec::from_iter(store.files.0.lock().unwrap().segments.values().flatten().copied());
    assert!(bytes.windows(13).any(|window| window == b"the other one"));
}
