//! Who waits for an I/O loop's sockets: its thread, or one caller in its place.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

// From the parent module, so that the loom model can supply its own.
use super::atomic::AtomicU8;

/// The I/O thread listens to its sockets.
const FREE: u8 = 0;
/// A caller does.
const HELD: u8 = 1;
/// A caller does, and a timer will wake the I/O thread.
const TIMED: u8 = 2;
/// Nobody does, until a caller comes back or that timer wakes the I/O thread.
const PARKED: u8 = 3;

/// The I/O thread is deaf to its sockets only while a caller holds this lease, or has *parked* it.
///
/// Each `set_listening` below turns the I/O thread's wake-ups on or off.
#[derive(Default)]
pub struct SocketLease {
    state: AtomicU8,
}

impl SocketLease {
    /// False if another caller has it.
    pub fn take(&self, set_listening: impl FnOnce(bool)) -> bool {
        let taken = |state| match state {
            FREE => Some(HELD),
            PARKED => Some(TIMED),
            _ => None,
        };
        // Acquire: `give_back` and `park`, so that the calls of two holders cannot cross.
        let before = self.state.fetch_update(Acquire, Relaxed, taken);
        if before == Ok(FREE) {
            set_listening(false);
        }
        before.is_ok()
    }

    /// Whether the holder could park it now.
    pub fn is_timed(&self) -> bool {
        self.state.load(Relaxed) == TIMED
    }

    /// The holder starts or stops the timer, with `set_timer`.
    pub fn set_timed(&self, is_timed: bool, set_timer: impl FnOnce()) {
        // First, so that the thread finds it when the timer fires. Relaxed: the kernel orders the two.
        self.state.store(if is_timed { TIMED } else { HELD }, Relaxed);
        set_timer();
    }

    /// The holder leaves without a system call. False if no timer is running, and then it still has the lease.
    pub fn park(&self) -> bool {
        // Release: the updates in `take` and `reclaim`.
        self.state.compare_exchange(TIMED, PARKED, Release, Relaxed).is_ok()
    }

    /// The holder leaves the sockets to the I/O thread.
    pub fn give_back(&self, set_listening: impl FnOnce(bool)) {
        set_listening(true);
        // Release: the update in `take`.
        self.state.store(FREE, Release);
    }

    /// The I/O thread calls this before each sleep, as it may have used up the timer's wake-up.
    pub fn reclaim(&self, set_listening: impl FnOnce(bool)) {
        let untimed = |state| matches!(state, TIMED | PARKED).then_some(HELD);
        // Acquire: the exchange in `park`.
        if self.state.fetch_update(Acquire, Relaxed, untimed) == Ok(PARKED) {
            self.give_back(set_listening);
        }
    }
}
