//! The sleep and wake handshake.
//!
//! One shared word holds an epoch, odd while the owner sleeps. The sleeper calls
//! [`Bell::prepare`], looks for work once more, and only then waits. A ringer publishes its work
//! and then calls [`Bell::ring`]. Both fence in between, so one of them sees the other.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::task::Waker;
use std::time::Duration;

use crate::region::Words;
use crate::sync::{Event, Mutex, fence};

/// Wakes one sleeper, in any process, with a syscall only when it really sleeps.
pub struct Bell {
    epoch: Words,
    event: Event,
    task: Mutex<Option<Waker>>,
}

impl Bell {
    pub(crate) fn new(epoch: Words) -> io::Result<Self> {
        Ok(Self { epoch, event: Event::new()?, task: Mutex::new(None) })
    }

    pub(crate) fn attach(epoch: Words, fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { epoch, event: Event::adopt(fd)?, task: Mutex::new(None) })
    }

    /// The eventfd, which becomes readable when the bell rings for a sleeper without a task.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.event.fd()
    }

    /// Announces a sleep. With a `task`, a ring from this process wakes that instead of the
    /// eventfd, and somebody must pass rings from other processes on with [`Bell::wake_task`].
    pub fn prepare(&self, task: Option<&Waker>) {
        let stale = self.swap_task(task.cloned());
        drop(stale);
        let epoch = self.epoch[0].load(Relaxed);
        // Release: `ring` acquires it, and so finds the task.
        self.epoch[0].store((epoch | 1).wrapping_add(2), Release);
        // Partner: the fence in `ring`.
        fence(SeqCst);
    }

    /// Withdraws a [`Bell::prepare`], which spares ringers their syscall.
    pub fn cancel(&self) {
        let epoch = self.epoch[0].load(Relaxed);
        if epoch & 1 == 1 {
            self.epoch[0].store(epoch.wrapping_add(1), Relaxed);
        }
    }

    /// Sleeps after a [`Bell::prepare`]. It may return early.
    pub fn wait(&self, timeout: Option<Duration>) {
        self.event.wait(timeout);
        self.cancel();
    }

    /// Makes the eventfd unreadable. For a sleeper that polls it: call it before `prepare`.
    pub fn clear(&self) {
        self.event.clear();
    }

    /// Wakes the owner if it sleeps.
    pub fn ring(&self) {
        // Partner: the fence in `prepare`.
        fence(SeqCst);
        // Acquire: the store in `prepare`.
        let epoch = self.epoch[0].load(Acquire);
        if epoch & 1 == 1 {
            if !self.wake_task() {
                self.event.raise();
            }
            // Only after the wake-up: a ringer that is stopped or killed half-way must not make
            // the others believe that the owner is awake. A newer sleep makes this fail.
            let _ = self.epoch[0].compare_exchange(epoch, epoch.wrapping_add(1), Relaxed, Relaxed);
        }
    }

    /// Wakes the owner whatever the shared word says, which a faulty peer may have overwritten.
    pub fn ring_always(&self) {
        self.event.raise();
        self.wake_task();
    }

    /// Wakes the task that the last [`Bell::prepare`] left, if it is still there.
    pub fn wake_task(&self) -> bool {
        // A waker is the application's code, run by threads that serve every channel. The panic
        // hook has reported it by the time that it is caught here.
        self.swap_task(None).is_some_and(|task| std::panic::catch_unwind(|| task.wake()).is_ok())
    }

    fn swap_task(&self, task: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.task.lock().unwrap_or_else(|poison| poison.into_inner()), task)
    }
}
