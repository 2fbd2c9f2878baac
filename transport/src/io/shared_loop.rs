//! Who runs an [`IoLoop`]: its thread, or a caller that would otherwise have to wake that thread.
//!
//! A thread that flushes a little while the I/O thread sleeps makes the send itself. A gate that waits takes
//! the [`Sockets`], and receives. A caller holds the loop's lock only inside the library, and never waits for it.
//! It wakes the I/O thread for whatever it leaves undone.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Instant;

use nix::sys::epoll::EpollEvent;
use tidegate_shm::{Awaited, Doorbell, SPIN, Spin, Spun};

use super::driver::{IoDriver, PollDriver};
use super::io_loop::{IoLoop, IoShared};
use super::lease::SocketLease;
use super::poller::MOST_SOCKETS;
use super::sockets::{Sockets, Visits};
use crate::lock;
use crate::node::thread::{as_own, is_own};

/// One I/O thread's loop.
pub struct SharedLoop {
    /// `None` once the thread has ended.
    io_loop: Mutex<Option<IoLoop>>,
    pub(super) shared: Arc<IoShared>,
    pub(super) lease: SocketLease,
    /// Only the holder of the lease locks it.
    pub(super) visits: Mutex<Visits>,
}

impl SharedLoop {
    pub(super) fn new(io_loop: IoLoop) -> Arc<Self> {
        let shared = io_loop.shared.clone();
        let (lease, visits) = Default::default();
        Arc::new(Self { io_loop: Mutex::new(Some(io_loop)), shared, lease, visits })
    }

    /// The id of its ready set.
    pub(crate) fn id(&self) -> u64 {
        self.shared.signals.ready.id()
    }

    fn doorbell(&self) -> &Doorbell {
        self.shared.signals.ready.doorbell()
    }

    /// The I/O thread's work, until it is told to stop.
    pub(super) fn run(self: &Arc<Self>, driver: &mut dyn IoDriver) -> io::Result<()> {
        let IoShared { poller, signals, .. } = &*self.shared;
        let (mut events, mut spin_until) = ([EpollEvent::empty(); MOST_SOCKETS], None);
        loop {
            let mut guard = self.io_loop.lock().expect("a caller panicked while it ran the loop");
            let io_loop = guard.as_mut().expect("only this thread takes the loop");
            self.doorbell().cancel();
            io_loop.take_signals();
            // Asked under the lock, so each of these sockets still has something to read.
            let received_bytes = io_loop.receive(driver, poller.ready(&mut events))?.bytes;
            let now = Instant::now();
            io_loop.tick(now);
            let has_more = io_loop.send(driver)?;
            if io_loop.is_done() {
                return Ok(());
            }
            // Waking this thread would cost the sender of a stream more than its next bytes take to come.
            if IoLoop::is_much(received_bytes) {
                spin_until = Some(now + SPIN);
            }
            if has_more {
                continue;
            }
            if spin_until.is_some() {
                drop(guard);
                let is_due = || signals.ready.has_signals() || !poller.ready(&mut events[..1]).is_empty();
                let spin = Spin { awaited: Awaited::Thread, never_sleeps: false, deadline: spin_until };
                spin_until.take_if(|until| *until <= now || spin.until(is_due, drop) != Spun::Ready);
            } else if self.prepare_to_sleep() {
                let deadline = io_loop.deadline();
                drop(guard);
                self.lease.reclaim(|listens| poller.set_listening(listens));
                poller.sleep(deadline)?;
            }
        }
    }

    /// Makes the next signal call [`SharedLoop::wake`]. False if one has come. The loop must be locked.
    fn prepare_to_sleep(self: &Arc<Self>) -> bool {
        self.doorbell().prepare(Some(&Waker::from(self.clone())));
        !self.shared.signals.ready.has_signals()
    }

    /// Closes what is left. The I/O thread calls it last.
    pub(super) fn close(&self) {
        let io_loop = lock(&self.io_loop).take();
        // The waker would keep this alive.
        self.doorbell().prepare(None);
        drop(io_loop);
    }

    /// Runs `turn` on a caller's thread, unless the loop is in use or has work that is for its own thread.
    fn stand_in<T>(&self, turn: impl FnOnce(&mut IoLoop) -> T) -> Option<T> {
        if is_own() || !self.shared.admits_callers() {
            return None;
        }
        // It may run wakers, and one of those may drop the node, which must not wait for this loop then.
        as_own(|| self.io_loop.try_lock().ok()?.as_mut().map(turn))
    }

    /// Takes in what has arrived, without a wait. False if that is all that this caller should do for now:
    /// a gate has got something, or the loop is busy.
    pub fn receive(&self) -> bool {
        // A caller's turn is short. Further sockets stay ready for the next.
        let mut events = [EpollEvent::empty(); 8];
        // Asked without the lock, so that a caller that spins here keeps no sender out.
        let ready = self.shared.poller.ready(&mut events);
        let turn = |io_loop: &mut IoLoop| {
            let received = io_loop.receive(&mut PollDriver, ready);
            if !io_loop.send_little() {
                self.doorbell().wake_thread();
            }
            received.is_ok_and(|received| !received.has_chunks)
        };
        (ready.is_empty() || self.stand_in(turn) == Some(true)) && self.shared.admits_callers()
    }

    /// Takes the sockets over from the I/O thread, unless another caller has them or they carry a stream.
    pub fn lease(self: Arc<Self>) -> Option<Sockets> {
        let is_taken = !is_own()
            && self.shared.admits_callers()
            && self.lease.take(|listens| self.shared.poller.set_listening(listens));
        is_taken.then(|| Sockets::new(self))
    }
}

impl Wake for SharedLoop {
    /// Runs on the thread that has signalled the sleeping I/O thread.
    fn wake(self: Arc<Self>) {
        if self.stand_in(|io_loop| io_loop.answer_signals() && self.prepare_to_sleep()) != Some(true) {
            self.doorbell().wake_thread();
        }
    }
}
