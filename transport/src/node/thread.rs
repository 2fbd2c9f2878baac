//! Starting the node's own threads.

use std::cell::Cell;
use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Signals that a thread brings on itself, and a profiler's. Each must reach the thread that it is for.
const PER_THREAD_SIGNALS: [Signal; 7] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGSYS,
    Signal::SIGPROF,
];

thread_local! {
    static IS_OWN: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread that takes none of the host program's signals, and neither do those that it starts.
pub(crate) fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    PER_THREAD_SIGNALS.into_iter().for_each(|signal| blocked.remove(signal));
    // A thread inherits its mask. Setting it from inside would leave a moment without.
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name(name).spawn(move || {
        IS_OWN.set(true);
        body();
    });
    before.thread_set_mask()?;
    thread
}

/// Runs `work` of one of the node's threads on the current one.
pub(crate) fn as_own<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OWN.set(self.0);
        }
    }
    let _restore = Restore(IS_OWN.replace(true));
    work()
}

/// Whether [`spawn`] started the current thread, or it is inside [`as_own`].
pub(crate) fn is_own() -> bool {
    IS_OWN.get()
}
