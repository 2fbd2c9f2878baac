//! Who waits for an I/O loop's sockets: its thread, or one caller in its place.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

// From the parent module, so that the loom model can supply its own.
use super::atomic::AtomicBool;

/// The I/O thread is deaf to its sockets only while a caller holds this lease.
#[derive(Default)]
pub struct SocketLease {
    is_taken: AtomicBool,
}

impl SocketLease {
    /// False if another caller has it. `set_listening` turns the I/O thread's wake-ups on or off.
    pub fn take(&self, set_listening: impl FnOnce(bool)) -> bool {
        // Acquire: the store in `give_back`, so that the calls of two holders cannot cross.
        let is_ours = self.is_taken.compare_exchange(false, true, Acquire, Relaxed).is_ok();
        if is_ours {
            set_listening(false);
        }
        is_ours
    }

    /// Ends a [`SocketLease::take`] that succeeded.
    pub fn give_back(&self, set_listening: impl FnOnce(bool)) {
        set_listening(true);
        // Release: the exchange in `take`.
        self.is_taken.store(false, Release);
    }
}
