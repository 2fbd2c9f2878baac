//! Keeping a chunk's bytes in place after its slot is released.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use crate::ring::Ring;
use crate::sync::AtomicU64;
use crate::{Memory, Origin, ProcessBound};

/// Any value that must live as long as a reader or one of its pins.
pub(crate) type Guard = Box<dyn Send + Sync>;

/// What a reader and its pins keep alive.
struct ReaderShared {
    memory: Arc<Memory>,
    ring: Ring,
    /// A private copy of the ring's word of pins, which other processes could overwrite.
    pins: AtomicU64,
    pinned_buffers: AtomicUsize,
    _guard: Guard,
}

/// The pins of one reader.
pub(super) struct Pins {
    shared: Arc<ReaderShared>,
    /// The pin on the oldest unreleased slot.
    current: Mutex<Option<Arc<Pinned>>>,
    origin: Origin,
}

impl Pins {
    pub(super) fn new(memory: Arc<Memory>, ring: Ring, guard: Guard) -> Self {
        let shared =
            ReaderShared { memory, ring, pins: AtomicU64::new(0), pinned_buffers: 0.into(), _guard: guard };
        Self { shared: shared.into(), current: Mutex::new(None), origin: Origin::here() }
    }

    /// Keeps `range` of the pool, which lies in the oldest unreleased slot. `None` past the allowance.
    pub(super) fn pin(&self, range: Range<usize>) -> Option<Pin> {
        if self.origin.is_inherited() {
            return None;
        }
        let mut pin = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if pin.is_none() {
            let shared = &self.shared;
            let buffers = range.len().div_ceil(shared.memory.buffer_bytes);
            // Acquire: the drop of a `Pinned`, whose bit in the ring is then clear.
            let pins = shared.pins.load(Acquire);
            let number = pins.trailing_ones() as u8 + 1;
            let is_allowed = shared.pinned_buffers.load(Relaxed) + buffers <= shared.memory.pin_buffers;
            // Two pins may exceed the allowance, so that a large record is kept in place beside the one before.
            if number > 64 || (pins.count_ones() >= 2 && !is_allowed) {
                return None;
            }
            shared.pins.fetch_or(1 << (number - 1), Relaxed);
            shared.pinned_buffers.fetch_add(buffers, Relaxed);
            shared.ring.pin(number);
            *pin = Some(Arc::new(Pinned { shared: shared.clone(), number, buffers }));
        }
        Some(Pin { pinned: ProcessBound::new(pin.clone()?), range })
    }

    /// The oldest unreleased slot is about to go.
    pub(super) fn take_current(&mut self) -> Option<Arc<Pinned>> {
        self.current.get_mut().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// One pinned buffer. Dropping it lets the writer reuse the buffer.
pub(super) struct Pinned {
    shared: Arc<ReaderShared>,
    pub(super) number: u8,
    buffers: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.shared.ring.unpin(self.number);
        self.shared.pinned_buffers.fetch_sub(self.buffers, Relaxed);
        // Release: the load in `Pins::pin`.
        self.shared.pins.fetch_and(!(1 << (self.number - 1)), Release);
        self.shared.memory.doorbell.ring();
    }
}

/// The bytes of a chunk, kept in place. It may outlive the reader and the writer.
pub struct Pin {
    /// A forked child must not unpin what its parent still reads.
    pinned: ProcessBound<Arc<Pinned>>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Pin {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are committed, and the writer does not reuse their block while this
        // pin's bit is set. A writer in another process is trusted to do likewise.
        unsafe { self.pinned.shared.memory.payload.bytes(self.range.clone()) }
    }
}
