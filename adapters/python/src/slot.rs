//! Holds a partition, a gate or the like for one caller at a time, and wakes the tasks that wait for it.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::{Poll, Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};
use pyo3::prelude::*;

use crate::error::{exception, guarded, invalid};

/// A waker that makes a descriptor readable, which `_asyncio.py` has the event loop watch.
struct Wakeup {
    event: EventFd,
    /// A task waits. Relaxed: it is used only under the GIL.
    is_awaited: AtomicBool,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        // It fails only if the counter is full, and then the descriptor is readable.
        let _ = self.event.write(1);
    }
}

type State<T> = Result<T, &'static str>;

pub(crate) struct Slot<T> {
    /// The value, or why it is gone.
    state: Mutex<State<T>>,
    /// What to call it in messages.
    noun: &'static str,
    process: u32,
    wakeup: OnceLock<Arc<Wakeup>>,
}

impl<T> Slot<T> {
    pub(crate) fn new(noun: &'static str, value: T) -> Self {
        let state = Mutex::new(Ok(value));
        Self { state, noun, process: std::process::id(), wakeup: OnceLock::new() }
    }

    #[inline]
    fn try_state(&self, py: Python<'_>) -> PyResult<MutexGuard<'_, State<T>>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => Err(self.in_use(py)),
        }
    }

    #[cold]
    fn in_use(&self, py: Python<'_>) -> PyErr {
        let noun = self.noun;
        if std::process::id() != self.process {
            return exception(py, "Forked", format_args!("the {noun} stays with the parent of a fork"), None);
        }
        let message = format_args!("the {noun} is in another call, and takes only one at a time");
        exception(py, "ConcurrentUse", message, None)
    }

    /// Lends the value to `call`. It never waits for another caller.
    #[inline(always)]
    pub(crate) fn with<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Guard<'_, T>) -> PyResult<R>,
    ) -> PyResult<R> {
        let state = self.try_state(py)?;
        if let Err(why) = *state {
            drop(state);
            return Err(invalid(py, format_args!("the {} {why}", self.noun)));
        }
        guarded(py, || call(&mut Guard { state, slot: self, parks: false }))
    }

    /// Drops the value, unless it is gone already.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.try_state(py)?.is_err() {
            return Ok(());
        }
        self.with(py, |guard| {
            guard.take("is closed");
            Ok(())
        })
    }

    /// Lets `poll` try for a task. `None` if the task must wait for [`wakeup_fd`](Self::wakeup_fd).
    pub(crate) fn poll<R>(
        &self,
        py: Python<'_>,
        poll: impl FnOnce(&mut T, &Waker) -> PyResult<Poll<R>>,
    ) -> PyResult<Option<R>> {
        let waker = self.wakeup(py)?.clone().into();
        self.with(py, |guard| {
            let polled = poll(guard, &waker)?;
            guard.parks = polled.is_pending();
            Ok(if let Poll::Ready(result) = polled { Some(result) } else { None })
        })
    }

    /// Has the waiting tasks poll again.
    pub(crate) fn wake(&self) {
        self.wakeup.get().into_iter().for_each(Wake::wake_by_ref);
    }

    fn wakeup(&self, py: Python<'_>) -> PyResult<&Arc<Wakeup>> {
        if let Some(wakeup) = self.wakeup.get() {
            return Ok(wakeup);
        }
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| exception(py, "Os", format_args!("cannot make an eventfd: {errno}"), None))?;
        Ok(self.wakeup.get_or_init(|| Arc::new(Wakeup { event, is_awaited: false.into() })))
    }

    /// What becomes readable when a task should poll again.
    pub(crate) fn wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        Ok(self.wakeup(py)?.event.as_raw_fd())
    }
}

/// One call's access to a slot's value.
///
/// The value remembers only its last waiter, so any call may cancel the wake-up that a task relies on.
/// Dropping the guard therefore wakes the waiting tasks, which ask again.
pub(crate) struct Guard<'s, T> {
    state: MutexGuard<'s, State<T>>,
    slot: &'s Slot<T>,
    /// The call leaves the slot's waker with the value, which serves the other tasks too.
    parks: bool,
}

impl<T> Guard<'_, T> {
    /// Takes the value for good, and must be the guard's last use. Later calls are told that it `why`.
    pub(crate) fn take(&mut self, why: &'static str) -> T {
        std::mem::replace(&mut *self.state, Err(why)).expect("a guard is made only for an open slot")
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let Ok(value) = &*self.state else { unreachable!("a guard is made only for an open slot") };
        value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        let Ok(value) = &mut *self.state else { unreachable!("a guard is made only for an open slot") };
        value
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        match self.slot.wakeup.get() {
            Some(wakeup) if self.parks => wakeup.is_awaited.store(true, Relaxed),
            Some(wakeup) if wakeup.is_awaited.swap(false, Relaxed) => wakeup.wake_by_ref(),
            _ => {}
        }
    }
}
