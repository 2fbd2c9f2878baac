//! What a channel has read, and how full its queue is. Its position and its metrics both come from these.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{Chunk, DATA};

use crate::record::tag;

/// How much of a channel has been read, with the current chunk. It is the same on every transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadCounts {
    /// Whole records.
    pub records: u64,
    /// Bytes of framed records.
    pub bytes: u64,
    /// Chunks of data.
    pub buffers: u64,
    /// The application's events.
    pub events: u64,
    /// The records that a subscriber has missed.
    pub skipped_records: u64,
}

/// [`ReadCounts`] that the gate writes and any thread reads. Relaxed: they guard no memory.
#[derive(Default)]
pub(super) struct SharedCounts([AtomicU64; 5]);

impl SharedCounts {
    #[inline(always)]
    pub(super) fn pass(&self, chunk: Chunk) {
        let [records, bytes, buffers, events, _] = &self.0;
        let add = |count: &AtomicU64, more| count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
        if chunk.tag == DATA {
            add(records, chunk.records.into());
            add(bytes, chunk.len as u64);
            add(buffers, 1);
        } else {
            add(events, tag::is_applications(chunk.tag).into());
        }
    }

    pub(super) fn take_back(&self, records: u32) {
        self.0[0].fetch_sub(records.into(), Relaxed);
    }

    pub(super) fn skip(&self, records: u64) {
        self.0[4].fetch_add(records, Relaxed);
    }

    pub(super) fn load(&self) -> ReadCounts {
        let [records, bytes, buffers, events, skipped_records] =
            self.0.each_ref().map(|count| count.load(Relaxed));
        ReadCounts { records, bytes, buffers, events, skipped_records }
    }
}

/// The state of one channel's queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelGauges {
    /// The bytes that wait for the gate.
    pub queued_bytes: u64,
    /// The credit that a remote sender has not used.
    pub credit_bytes: u64,
    /// What it holds of the node's floating credit.
    pub borrowed_bytes: u64,
    /// The receive slabs that its unread chunks pin, and those that its kept records pin.
    pub receive_buffers: u64,
    /// The bytes that an I/O thread has copied for it.
    pub copied_bytes: u64,
}
