//! The sleep and wake handshake.
//!
//! One shared word holds an epoch, odd while the owner sleeps. The sleeper calls
//! [`Doorbell::prepare`], looks for work once more, and only then waits. A ringer publishes its work
//! and then calls [`Doorbell::ring`]. Both fence in between, so one of them sees the other.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::task::Waker;
use std::time::Duration;

use crate::sync::{Mutex, WakeFd, fence};
use crate::word::Word;

/// Wakes one sleeper, in any process, with a syscall only when it really sleeps.
pub struct Doorbell {
    epoch: Word,
    wake_fd: WakeFd,
    task: Mutex<Option<Waker>>,
}

impl Doorbell {
    pub(crate) fn new(epoch: Word) -> io::Result<Self> {
        Ok(Self { epoch, wake_fd: WakeFd::new()?, task: Mutex::new(None) })
    }

    pub(crate) fn attach(epoch: Word, fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { epoch, wake_fd: WakeFd::adopt(fd)?, task: Mutex::new(None) })
    }

    /// The eventfd, which becomes readable when the doorbell rings for a sleeper without a task.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.wake_fd.fd()
    }

    /// Announces a sleep. With a `task`, a ring from this process wakes that instead of the
    /// eventfd, and somebody must pass rings from other processes on with [`Doorbell::wake_task`].
    pub fn prepare(&self, task: Option<&Waker>) {
        let stale = self.swap_task(task.cloned());
        drop(stale);
        let epoch = self.epoch.load(Relaxed);
        // Release: `ring` acquires it, and so finds the task.
        self.epoch.store((epoch | 1).wrapping_add(2), Release);
        // Partner: the fence in `ring`.
        fence(SeqCst);
    }

    /// Withdraws a [`Doorbell::prepare`], which spares ringers their syscall.
    pub fn cancel(&self) {
        let epoch = self.epoch.load(Relaxed);
        if epoch & 1 == 1 {
            self.epoch.store(epoch.wrapping_add(1), Relaxed);
        }
    }

    /// Sleeps after a [`Doorbell::prepare`]. It may return early.
    pub fn wait(&self, timeout: Option<Duration>) {
        self.wait_or(None, timeout);
    }

    /// [`Doorbell::wait`] that also ends when `other` is readable. True if only that ended it.
    pub fn wait_or(&self, other: Option<BorrowedFd<'_>>, timeout: Option<Duration>) -> bool {
        let is_other = self.wake_fd.wait(other, timeout);
        self.cancel();
        is_other
    }

    /// Makes the eventfd unreadable. For a sleeper that polls it: call it before `prepare`.
    pub fn clear(&self) {
        self.wake_fd.clear();
    }

    /// Wakes the owner if it sleeps.
    pub fn ring(&self) {
        // Partner: the fence in `prepare`.
        fence(SeqCst);
        self.ring_after_fence();
    }

    /// [`Doorbell::ring`] for a caller that has run the fence.
    #[inline(always)]
    pub(crate) fn ring_after_fence(&self) {
        // Acquire: the store in `prepare`.
        let epoch = self.epoch.load(Acquire);
        if epoch & 1 == 1 {
            self.wake(epoch);
        }
    }

    #[cold]
    fn wake(&self, epoch: u64) {
        if !self.wake_task() {
            self.wake_fd.raise();
        }
        // Only after the wake-up: a ringer that is stopped or killed half-way must not make
        // the others believe that the owner is awake. A newer sleep makes this fail.
        let _ = self.epoch.compare_exchange(epoch, epoch.wrapping_add(1), Relaxed, Relaxed);
    }

    /// Wakes the owner without looking at the shared word, which a faulty peer may have overwritten.
    pub fn ring_always(&self) {
        self.wake_fd.raise();
        self.wake_task();
    }

    /// Wakes a sleeper that waits for the eventfd, whether or not it has left a task.
    pub fn wake_thread(&self) {
        self.wake_fd.raise();
    }

    /// Wakes the task that the last [`Doorbell::prepare`] left, if it is still there.
    pub fn wake_task(&self) -> bool {
        // A waker is the application's code, run by threads that serve every channel. The panic
        // hook has reported it by the time that it is caught here.
        self.swap_task(None).is_some_and(|task| std::panic::catch_unwind(|| task.wake()).is_ok())
    }

    fn swap_task(&self, task: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.task.lock().unwrap_or_else(|poison| poison.into_inner()), task)
    }
}
