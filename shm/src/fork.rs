//! Keeps the child of a `fork` from harming its parent.
//!
//! The child has copies of the parent's values, but none of its threads, and any lock may have been held
//! at that moment. The shared memory and the descriptors are still the parent's. So an inherited value
//! must neither be used nor dropped: each knows its [`Origin`], and [`ProcessBound`] leaks it.
//!
//! A handler that `fork` runs in the child does the rest. A raw `clone` system call runs none.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

type Actions = BTreeMap<u64, Box<dyn Fn() + Send>>;

/// The forks between the first process and this one. Relaxed: it changes only while there is one thread.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// What to do in the child of the next fork.
static ACTIONS: Mutex<Actions> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The thread that forks holds the lock meanwhile, so that the child finds the actions whole.
    /// `ManuallyDrop` spares the thread a destructor, so this also works while it exits.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Actions>>>> = const { Cell::new(None) };
}

fn actions() -> MutexGuard<'static, Actions> {
    ACTIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(actions())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        // Each runs once, not again in a grandchild. Freeing them is not safe this early in a child.
        ManuallyDrop::new(std::mem::take(&mut *held)).values().for_each(|action| action());
    }
}

/// The process that made a value.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers never unwind, and the child's neither allocates nor waits for a lock.
            // The call fails only without memory, and then a fork goes unnoticed.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the value came to this process through a fork. It costs two loads.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// A value that only the process that made it drops. In a forked child it is leaked.
pub struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> ProcessBound<T> {
    /// Binds `value` to this process.
    #[inline]
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    /// The process that it is bound to.
    #[inline(always)]
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The value, which any process then drops.
    pub fn into_inner(self) -> T {
        // SAFETY: the wrapper is not dropped, so the value is taken only once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).value) }
    }
}

impl<T> Drop for ProcessBound<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: this is the value's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessBound<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Runs an action in the child of any fork that happens while this lives.
pub(crate) struct ChildAction(u64);

impl ChildAction {
    /// `action` must not allocate, lock or panic.
    pub(crate) fn new(action: impl Fn() + Send + 'static) -> Self {
        /// Relaxed: it only tells actions apart.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, _handlers_are_set) = (NEXT_ID.fetch_add(1, Relaxed), Origin::here());
        actions().insert(id, Box::new(action));
        Self(id)
    }
}

impl Drop for ChildAction {
    fn drop(&mut self) {
        actions().remove(&self.0);
    }
}

/// A socket that a forked child does not keep open. Otherwise its address would stay taken, and its peer
/// would not hear of this process's end, for as long as the child lives.
pub struct CloseOnFork<T> {
    /// It comes first, so that it is withdrawn before the descriptor's number is free for reuse.
    _action: ChildAction,
    socket: T,
}

impl<T: AsFd> CloseOnFork<T> {
    /// `socket` must own its descriptor.
    pub fn new(socket: T) -> Self {
        let fd = socket.as_fd().as_raw_fd();
        // The number stays taken, so that its inherited owners can never reach another file through it.
        let replace = move || {
            if let Ok(stand_in) = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK) {
                // SAFETY: `socket` keeps `fd` open while the action is set, and it stays open after this.
                unsafe { libc::dup3(stand_in.as_raw_fd(), fd, libc::O_CLOEXEC) };
            }
        };
        Self { _action: ChildAction::new(replace), socket }
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T: AsFd> AsRawFd for CloseOnFork<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
