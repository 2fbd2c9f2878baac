//! Holds a partition, a gate or the like for one caller at a time, and wakes the tasks that wait for it.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::task::{Wake, Waker};

use nix::sys::eventfd::{EfdFlags, EventFd};
use pyo3::prelude::*;

use crate::error::{exception, invalid};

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

enum State<T> {
    Open(T),
    /// A task has it for a write that goes in parts.
    Lent,
    /// It says why.
    Closed(&'static str),
}

pub(crate) struct Slot<T> {
    state: Mutex<State<T>>,
    /// What to call it in messages.
    noun: &'static str,
    process: u32,
    wakeup: OnceLock<Arc<Wakeup>>,
}

impl<T> Slot<T> {
    pub(crate) fn new(noun: &'static str, value: T) -> Self {
        let state = Mutex::new(State::Open(value));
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

    /// The value, for one call. It never waits for another caller.
    #[inline]
    pub(crate) fn lock(&self, py: Python<'_>) -> PyResult<Guard<'_, T>> {
        let state = self.try_state(py)?;
        let why_closed = match *state {
            State::Open(_) => return Ok(Guard { state, slot: self, parks: false }),
            State::Lent => None,
            State::Closed(why) => Some(why),
        };
        // Making an exception runs Python, which may switch to a thread that calls `put_back`.
        drop(state);
        Err(why_closed
            .map_or_else(|| self.in_use(py), |why| invalid(py, format_args!("the {} {why}", self.noun))))
    }

    /// Takes the value for good. Later calls are told that it `why`.
    pub(crate) fn take(&self, py: Python<'_>, why: &'static str) -> PyResult<T> {
        Ok(self.lock(py)?.replace(State::Closed(why)))
    }

    /// Drops the value, unless it is gone already.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        if matches!(*self.try_state(py)?, State::Closed(_)) {
            return Ok(());
        }
        self.take(py, "is closed").map(drop)
    }

    /// Takes the value until [`put_back`](Self::put_back). `None` if another task has it.
    pub(crate) fn lend(&self, py: Python<'_>) -> PyResult<Option<T>> {
        if matches!(*self.try_state(py)?, State::Lent) {
            return Ok(None);
        }
        Ok(Some(self.lock(py)?.replace(State::Lent)))
    }

    /// Undoes [`lend`](Self::lend) or [`take`](Self::take).
    pub(crate) fn put_back(&self, value: T) -> Guard<'_, T> {
        // While the value is away nobody releases the GIL under this lock, so it is free.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *state = State::Open(value);
        Guard { state, slot: self, parks: false }
    }

    fn wakeup(&self, py: Python<'_>) -> PyResult<&Arc<Wakeup>> {
        if let Some(wakeup) = self.wakeup.get() {
            return Ok(wakeup);
        }
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| exception(py, "Os", format_args!("cannot make an eventfd: {errno}"), None))?;
        Ok(self.wakeup.get_or_init(|| Arc::new(Wakeup { event, is_awaited: false.into() })))
    }

    pub(crate) fn waker(&self, py: Python<'_>) -> PyResult<Waker> {
        Ok(self.wakeup(py)?.clone().into())
    }

    /// What [`waker`](Self::waker) makes readable.
    pub(crate) fn wakeup_fd(&self, py: Python<'_>) -> PyResult<RawFd> {
        Ok(self.wakeup(py)?.event.as_raw_fd())
    }

    /// Notes that a task waits.
    pub(crate) fn park(&self) {
        self.wakeup.get().into_iter().for_each(|wakeup| wakeup.is_awaited.store(true, Relaxed));
    }
}

/// One call's access to a slot's value.
///
/// The value remembers only its last waiter, so any call may cancel the wake-up that a task relies on.
/// Dropping the guard therefore wakes the waiting tasks, which ask again.
pub(crate) struct Guard<'s, T> {
    state: MutexGuard<'s, State<T>>,
    slot: &'s Slot<T>,
    parks: bool,
}

impl<T> Guard<'_, T> {
    /// The call leaves the slot's waker with the value, which serves the other tasks too.
    pub(crate) fn park(&mut self) {
        self.parks = true;
    }

    fn replace(mut self, with: State<T>) -> T {
        let State::Open(value) = std::mem::replace(&mut *self.state, with) else {
            unreachable!("a guard is made only for an open slot")
        };
        value
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let State::Open(value) = &*self.state else { unreachable!("a guard is made only for an open slot") };
        value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        let State::Open(value) = &mut *self.state else {
            unreachable!("a guard is made only for an open slot")
        };
        value
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        match self.slot.wakeup.get() {
            // A value that has just been lent wakes the others when it comes back.
            Some(_) if matches!(*self.state, State::Lent) => {}
            Some(_) if self.parks => self.slot.park(),
            Some(wakeup) if wakeup.is_awaited.swap(false, Relaxed) => wakeup.wake_by_ref(),
            _ => {}
        }
    }
}
