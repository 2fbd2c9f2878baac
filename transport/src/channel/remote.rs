//! The gate's end of a remote channel, and the queue that the I/O thread fills for it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use crossbeam_queue::SegQueue;
use tidegate_shm::{Chunk, Signal};

use super::announcement::Announcement;
use super::consumed::ConsumedCounter;
use super::counts::ChannelGauges;
use crate::View;
use crate::limits::{self, cost};
use crate::lock;

/// Announcements that wait for a gate. A newer barrier makes older ones moot.
const ANNOUNCEMENTS: usize = 16;

/// A chunk with its bytes, packed for a channel's queue.
struct QueueEntry {
    tag: u8,
    alignment: u8,
    records: u32,
    value: u64,
    body: Option<View>,
}

// With the queue's own word for it, an entry must take less memory than a frame's cost in credit.
const _: () = assert!(size_of::<QueueEntry>() + 8 < limits::FRAME_COST_BYTES as usize);

/// What the I/O thread and the gate share of one channel.
#[derive(Default)]
pub struct RemoteQueue {
    chunks: SegQueue<QueueEntry>,
    announcements: Mutex<VecDeque<Announcement>>,
    announced: AtomicBool,
    /// The cost of what the gate is done with. The I/O thread marks where credit will be due.
    pub(crate) consumed: ConsumedCounter,
    /// The gate's limit on data in flight, or `u64::MAX`. Relaxed: a signal follows each store.
    pub(crate) window: AtomicU64,
    pub(crate) received: AtomicU64,
    pub(crate) limit: AtomicU64,
    pub(crate) borrowed_bytes: AtomicU64,
    pub(crate) copied_bytes: AtomicU64,
    /// Covers the unread chunks, once the I/O thread has let go of the channel.
    pub(crate) last_loan: OnceLock<Box<dyn Send + Sync>>,
    /// The slabs that unread chunks pinned when the I/O thread last looked.
    pub(crate) pinned_slabs: AtomicUsize,
    /// Each slab that kept records pin holds a reference.
    kept_slabs: Arc<()>,
}

impl RemoteQueue {
    pub(crate) fn new() -> Self {
        Self { window: u64::MAX.into(), limit: limits::MIN_CREDIT_BYTES.into(), ..Self::default() }
    }

    /// The slabs that kept records pin.
    fn kept_slabs(&self) -> usize {
        Arc::strong_count(&self.kept_slabs) - 1
    }

    pub(crate) fn push(&self, Chunk { tag, records, value, .. }: Chunk, body: Option<View>, alignment: u8) {
        self.chunks.push(QueueEntry { tag, alignment, records, value, body });
    }

    pub(crate) fn announce(&self, announcement: Announcement) {
        let mut waiting = lock(&self.announcements);
        if waiting.len() == ANNOUNCEMENTS {
            waiting.pop_front();
        }
        waiting.push_back(announcement);
        // Release: the load in `RemoteReader::announcement`.
        self.announced.store(true, Release);
    }

    /// What was received and not consumed yet.
    pub fn queued_bytes(&self) -> u64 {
        self.received.load(Relaxed).saturating_sub(self.consumed.count())
    }

    /// The state of the queue.
    pub fn gauges(&self) -> ChannelGauges {
        let queued_bytes = self.queued_bytes();
        let unread_slabs = if queued_bytes == 0 { 0 } else { self.pinned_slabs.load(Relaxed) };
        ChannelGauges {
            queued_bytes,
            credit_bytes: self.limit.load(Relaxed).saturating_sub(self.received.load(Relaxed)),
            borrowed_bytes: self.borrowed_bytes.load(Relaxed),
            receive_buffers: (unread_slabs + self.kept_slabs()) as u64,
            copied_bytes: self.copied_bytes.load(Relaxed),
        }
    }
}

/// One slab that a channel's kept records hold.
struct SlabPin {
    index: usize,
    _counted: Arc<()>,
}

struct Kept(View, #[allow(dead_code)] Option<Arc<SlabPin>>);

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

/// Reads one remote channel.
pub struct RemoteReader {
    queue: Arc<RemoteQueue>,
    io_thread: Signal,
    current: Option<QueueEntry>,
    consumed: u64,
    last_pin: Mutex<std::sync::Weak<SlabPin>>,
}

impl RemoteReader {
    pub(crate) fn new(queue: Arc<RemoteQueue>, io_thread: Signal) -> Self {
        Self { queue, io_thread, current: None, consumed: 0, last_pin: Mutex::default() }
    }

    /// The channel's gauges.
    pub fn queue(&self) -> &Arc<RemoteQueue> {
        &self.queue
    }

    /// The id of the ready set of the I/O thread that receives it.
    pub fn io_thread(&self) -> u64 {
        self.io_thread.set().id()
    }

    /// Releases the current chunk, and moves to the next if there is one.
    pub fn advance(&mut self) -> Option<Chunk> {
        self.release();
        self.current = self.queue.chunks.pop();
        let &QueueEntry { tag, records, value, .. } = self.current.as_ref()?;
        Some(Chunk { tag, len: self.bytes().len(), records, value })
    }

    /// The bytes of the current chunk. Empty once it is released.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.current.as_ref().and_then(|entry| entry.body.as_ref()).map_or(&[], View::as_ref)
    }

    /// The alignment of the current chunk's records.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.current.as_ref().map_or(0, |entry| entry.alignment.into())
    }

    /// Gives the current chunk's buffer and credit back.
    pub fn release(&mut self) {
        let len = self.bytes().len();
        let Some(entry) = self.current.take() else { return };
        self.consumed += cost(len);
        drop(entry);
        if self.queue.consumed.raise_to(self.consumed) {
            self.io_thread.raise();
        }
    }

    /// The oldest announcement that waits.
    pub fn announcement(&mut self) -> Option<Announcement> {
        // Acquire: the store in `RemoteQueue::announce`.
        if !self.queue.announced.load(Acquire) {
            return None;
        }
        let mut waiting = lock(&self.queue.announcements);
        self.queue.announced.store(waiting.len() > 1, Relaxed);
        waiting.pop_front()
    }

    /// Limits what is in flight, at the writer and in this node together.
    pub fn set_window(&self, bytes: Option<u64>) {
        self.queue.window.store(bytes.unwrap_or(u64::MAX), Relaxed);
        self.io_thread.raise();
    }

    /// The current chunk's bytes, in place, if the budget lends its slab.
    pub fn keep(&self) -> Option<Bytes> {
        let view = self.current.as_ref()?.body.clone()?;
        let Some(index) = view.slab_index() else { return Some(Bytes::from_owner(Kept(view, None))) };
        let mut last_pin = lock(&self.last_pin);
        let pin = last_pin.upgrade().filter(|pin| pin.index == index).or_else(|| {
            let new = || Arc::new(SlabPin { index, _counted: self.queue.kept_slabs.clone() });
            view.may_pin(self.queue.kept_slabs()).then(new)
        })?;
        *last_pin = Arc::downgrade(&pin);
        Some(Bytes::from_owner(Kept(view, Some(pin))))
    }
}
