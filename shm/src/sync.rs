//! The primitives that loom's models replace: atomics and locks, the lock-free queue, and the eventfd.
//! The substitute for `membarrier` is in `cpu.rs`.

#[cfg(loom)]
pub(crate) use model::*;
#[cfg(not(loom))]
pub(crate) use real::*;

#[cfg(not(loom))]
mod real {
    use std::io;
    use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
    use std::time::Duration;

    use nix::errno::Errno;
    use nix::fcntl::{FcntlArg, OFlag, fcntl};
    use nix::poll::{PollFd, PollFlags, ppoll};
    use nix::sys::eventfd::{EfdFlags, EventFd};

    pub(crate) use crossbeam_queue::ArrayQueue as Queue;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};
    pub(crate) use std::sync::{Mutex, MutexGuard, OnceLock};

    /// A non-blocking eventfd. It is *raised* while it is readable.
    pub(crate) struct WakeFd(OwnedFd);

    impl WakeFd {
        pub(crate) fn new() -> io::Result<Self> {
            let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
            Ok(Self(EventFd::from_flags(flags)?.into()))
        }

        /// Takes a peer's eventfd. A pipe or a socket in its place could block or raise SIGPIPE.
        pub(crate) fn adopt(fd: OwnedFd) -> io::Result<Self> {
            if nix::sys::stat::fstat(&fd)?.st_mode & libc::S_IFMT != 0 {
                return Err(crate::Corrupt("the doorbell is not an eventfd").into());
            }
            fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            Ok(Self(fd))
        }

        pub(crate) fn fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }

        pub(crate) fn raise(&self) {
            // Fails only when the counter is full, and then it is raised already.
            let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
        }

        pub(crate) fn clear(&self) {
            // Fails only when it is clear already.
            let _ = nix::unistd::read(&self.0, &mut [0; 8]);
        }

        /// True if it was not raised, and `other` is readable.
        pub(crate) fn wait(&self, other: Option<BorrowedFd<'_>>, timeout: Option<Duration>) -> bool {
            // A timespec cannot hold every Duration, and callers accept an early return.
            let timeout = timeout.map(|t| t.min(Duration::from_secs(86_400)).into());
            let mut fds =
                [self.fd(), other.unwrap_or(self.fd())].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match ppoll(&mut fds[..1 + usize::from(other.is_some())], timeout, None) {
                Ok(0) | Err(Errno::EINTR) => {}
                Ok(_) if fds[0].any() == Some(false) => return true,
                _ => self.clear(),
            }
            false
        }
    }
}

#[cfg(loom)]
mod model {
    use std::collections::VecDeque;
    use std::io;
    use std::os::fd::{BorrowedFd, OwnedFd};
    use std::time::Duration;

    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, fence};
    pub(crate) use loom::sync::{Mutex, MutexGuard};

    /// loom lets a store come before another thread's compare-exchange that read an older value,
    /// which no processor does. A swap takes its proper place, and orders no more than the store.
    #[derive(Default)]
    pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64);

    impl AtomicU64 {
        pub(crate) fn new(value: u64) -> Self {
            Self(value.into())
        }

        pub(crate) fn store(&self, value: u64, ordering: std::sync::atomic::Ordering) {
            self.0.swap(value, ordering);
        }
    }

    impl std::ops::Deref for AtomicU64 {
        type Target = loom::sync::atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    /// The standard `OnceLock` behind a flag that loom can see, so that a `get` may miss a `set`.
    pub(crate) struct OnceLock<T>(std::sync::OnceLock<T>, AtomicU64);

    impl<T> OnceLock<T> {
        pub(crate) fn new() -> Self {
            Self(std::sync::OnceLock::new(), AtomicU64::new(0))
        }

        pub(crate) fn set(&self, value: T) -> Result<(), T> {
            self.0.set(value).map(|()| self.1.store(1, std::sync::atomic::Ordering::Release))
        }

        pub(crate) fn get(&self) -> Option<&T> {
            (self.1.load(std::sync::atomic::Ordering::Acquire) == 1).then(|| self.0.get())?
        }
    }

    /// A queue that orders a push before its pop and nothing else. One built on loom's lock would
    /// order more, and so hide a missing fence.
    pub(crate) struct Queue<T> {
        capacity: usize,
        pushed: AtomicU64,
        items: std::sync::Mutex<(u64, VecDeque<T>)>,
    }

    impl<T> Queue<T> {
        pub(crate) fn new(capacity: usize) -> Self {
            Self { capacity, pushed: AtomicU64::new(0), items: Default::default() }
        }

        pub(crate) fn push(&self, item: T) -> Result<(), T> {
            self.pushed.fetch_add(1, std::sync::atomic::Ordering::Release);
            let (_, items) = &mut *self.items.lock().unwrap();
            if items.len() == self.capacity {
                return Err(item);
            }
            items.push_back(item);
            Ok(())
        }

        pub(crate) fn capacity(&self) -> usize {
            self.capacity
        }

        pub(crate) fn is_empty(&self) -> bool {
            self.pushed.load(std::sync::atomic::Ordering::Relaxed) <= self.items.lock().unwrap().0
        }

        pub(crate) fn pop(&self) -> Option<T> {
            let pushed = self.pushed.load(std::sync::atomic::Ordering::Acquire);
            let (popped, items) = &mut *self.items.lock().unwrap();
            (*popped < pushed).then(|| {
                *popped += 1;
                items.pop_front().unwrap()
            })
        }
    }

    pub(crate) struct WakeFd(Mutex<bool>, loom::sync::Condvar);

    impl WakeFd {
        pub(crate) fn new() -> io::Result<Self> {
            Ok(Self(Mutex::new(false), loom::sync::Condvar::new()))
        }

        pub(crate) fn adopt(_: OwnedFd) -> io::Result<Self> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub(crate) fn fd(&self) -> BorrowedFd<'_> {
            unreachable!("a model has no descriptors")
        }

        pub(crate) fn raise(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub(crate) fn clear(&self) {
            *self.0.lock().unwrap() = false;
        }

        pub(crate) fn wait(&self, _: Option<BorrowedFd<'_>>, _: Option<Duration>) -> bool {
            let mut raised = self.0.lock().unwrap();
            while !*raised {
                raised = self.1.wait(raised).unwrap();
            }
            *raised = false;
            false
        }
    }
}
