//! Tells a gate that the acknowledgement of a channel's end has left the process, so that it may exit.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::Signal;

/// Travels with an acknowledgement. It is dropped once that is written to the socket, or cannot be.
pub struct Receipt {
    has_left: Arc<AtomicBool>,
    gate: Signal,
}

/// The gate's side of a `Receipt`.
pub struct Acknowledgement(Arc<AtomicBool>);

impl Receipt {
    pub(super) fn new(gate: Signal) -> (Self, Acknowledgement) {
        let has_left = Arc::<AtomicBool>::default();
        (Self { has_left: has_left.clone(), gate }, Acknowledgement(has_left))
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // Relaxed: the signal publishes it.
        self.has_left.store(true, Relaxed);
        self.gate.raise_always();
    }
}

impl Acknowledgement {
    /// Whether it has left. The channel is signalled when it does.
    pub fn has_left(&self) -> bool {
        self.0.load(Relaxed)
    }
}
