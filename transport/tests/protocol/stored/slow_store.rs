//! A store that a test moves step by step.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use tidegate_shm::{EventRoom, PoolConfig, RawEvent, Target, Writer};
use tidegate_transport::store::{BATCH_TIME, DiskLimits, LogHeader, StoreCommand};
use tidegate_transport::{Compression, PublishedPartition, Result};

use super::disk::MemoryFiles;
use super::rig::{NAME, Rig};
use super::script::Item;
use crate::parts::{SMALL, framed};

/// One record fills a segment.
pub const RECORD_BYTES: usize = 4_000;

/// A store of two subpartitions, whose disk moves only when it is told to.
pub struct SlowStore {
    pub rig: Rig,
    pub writer: Writer,
    pub partition: Arc<PublishedPartition>,
    pub files: MemoryFiles,
}

impl SlowStore {
    pub fn new(limits: DiskLimits) -> Self {
        Self::packing(Compression::None, limits)
    }

    pub fn packing(compression: Compression, limits: DiskLimits) -> Self {
        let (subpartitions, alignment) = (SMALL.subpartitions, SMALL.alignment);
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
    pub fn run(&mut self) {
        while self.rig.step_store() {
            self.rig.pass(BATCH_TIME);
        }
    }

    /// False if there is no room.
    pub fn write(&mut self, subpartition: usize, payload: &[u8]) -> bool {
        let record = framed(payload, None, SMALL.alignment);
        let Ok(mut claim) = self.writer.claim(Target::Subpartition(subpartition), record.len()) else {
            return false;
        };
        claim.bytes().copy_from_slice(&record);
        claim.commit();
        self.writer.flush();
        true
    }

    pub fn write_records(&mut self, count: usize) {
        for _ in 0..count {
            assert!(self.write(1, &[7; RECORD_BYTES]));
            self.run();
        }
    }

    pub fn write_barrier(&mut self, subpartition: usize, id: u64) {
        let Item::Event { tag, value, body } = Item::barrier(id) else { unreachable!() };
        let event = RawEvent { tag, value, body: &body, room: EventRoom::Reserved };
        self.writer.write_event(Target::Subpartition(subpartition), event).unwrap();
        self.run();
    }

    pub fn free_before(&mut self, id: u64) -> Receiver<Result<()>> {
        let (reply, answer) = mpsc::channel();
        self.rig.pump.entry().post(StoreCommand::FreeBefore(id, reply));
        self.run();
        answer
    }

    pub fn segments(&self) -> Vec<u64> {
        self.files.0.lock().unwrap().segments.keys().copied().collect()
    }
}
