//! The throughput limit of shared memory: a ring with no framing, whose cursors move once a batch.
//!
//! ```text
//! 0          128        4096
//! | written  | read     | records ...
//! ```

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use memmap2::MmapRaw;
use serde_json::Value;

use crate::Options;
use crate::far_end::Child;
use crate::measure::{self, Endpoint, Idle};
use crate::work::{Checker, Record, Writer};

const WRITTEN_OFFSET: usize = 0;
const READ_OFFSET: usize = 128;
const RECORDS_OFFSET: usize = 4096;

/// One process's view of the ring. The far end only sends, and the near end only receives.
struct Ring<'a, R> {
    memory: &'a MmapRaw,
    batches: usize,
    batch_records: usize,
    /// The batches that this end has written or read.
    position: usize,
    idle: Idle,
    streaming: bool,
    record: PhantomData<R>,
}

impl<R: Record> Ring<'_, R> {
    fn cursor(&self, offset: usize) -> &AtomicUsize {
        // SAFETY: both offsets are aligned, lie in the mapping, and are only ever used atomically.
        unsafe { AtomicUsize::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    /// The batch at this end's position, which the cursors must show to be this end's.
    fn batch(&mut self) -> &mut [R] {
        let first = self.position % self.batches * self.batch_records;
        // SAFETY: the mapping holds `batches` whole batches behind an aligned offset, any bytes are
        // a valid record, and the cursors keep the other process out of this batch.
        unsafe {
            let records = self.memory.as_mut_ptr().add(RECORDS_OFFSET).cast::<R>();
            std::slice::from_raw_parts_mut(records.add(first), self.batch_records)
        }
    }
}

impl<R: Record> Endpoint for Ring<'_, R> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        ensure!(count == self.batch_records, "the ring takes whole batches");
        // Acquire pairs with the release in `receive`.
        while self.position - self.cursor(READ_OFFSET).load(Ordering::Acquire) == self.batches {
            self.idle.once();
        }
        if self.streaming {
            writer.stream_all(self.batch());
        } else {
            writer.fill_all(self.batch());
        }
        self.position += 1;
        // Release pairs with the acquire in `receive`.
        self.cursor(WRITTEN_OFFSET).store(self.position, Ordering::Release);
        Ok(())
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        // Acquire pairs with the release in `send`.
        while self.cursor(WRITTEN_OFFSET).load(Ordering::Acquire) == self.position {
            self.idle.once();
        }
        checker.check_all(self.batch());
        self.position += 1;
        // Release pairs with the acquire in `send`.
        self.cursor(READ_OFFSET).store(self.position, Ordering::Release);
        Ok(())
    }
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    let memory = super::shared_memory(RECORDS_OFFSET + options.buffer_records() * size_of::<R>())?;
    let end = || Ring::<R> {
        memory: &memory,
        batches: options.buffer_records() / options.batch_records(),
        batch_records: options.batch_records(),
        position: 0,
        idle: options.idle,
        streaming: options.streaming,
        record: PhantomData,
    };
    let _far = Child::fork(|| measure::far(options, end()))?;
    measure::near(options, &mut end())
}
