//! Waiting for an I/O loop's sockets, under both drivers.
//!
//! The sockets are in one epoll set, which any thread may ask. The I/O thread sleeps on a second set, of its
//! doorbell and the first set. So one system call passes all sockets to a caller, and one passes them back.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::proto::control::ConnectionId;

/// The most sockets that one turn reads, and that one system call writes.
pub(super) const MOST_SOCKETS: usize = 64;

pub(super) struct Poller {
    sockets: Epoll,
    thread: Epoll,
}

impl Poller {
    pub(super) fn new(doorbell: BorrowedFd<'_>) -> io::Result<Self> {
        let new = || Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let (sockets, thread) = (new()?, new()?);
        // Edge-triggered, so it is never read.
        thread.add(doorbell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        thread.add(&sockets.0, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { sockets, thread })
    }

    pub(super) fn add(&self, id: ConnectionId, socket: impl AsFd) -> io::Result<()> {
        Ok(self.sockets.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, id))?)
    }

    /// Sets whether `socket` is also ready when it has room for a write.
    pub(super) fn await_room(&self, id: ConnectionId, socket: impl AsFd, awaits: bool) -> io::Result<()> {
        let room = if awaits { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        Ok(self.sockets.modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, id))?)
    }

    pub(super) fn remove(&self, socket: impl AsFd) {
        let _ = self.sockets.delete(socket);
    }

    /// The sockets that are ready now. The data of an event is the number of its connection.
    pub(super) fn ready<'a>(&self, events: &'a mut [EpollEvent]) -> &'a [EpollEvent] {
        let count = self.sockets.wait(events, EpollTimeout::ZERO).unwrap_or(0);
        &events[..count]
    }

    /// Readable while a socket is ready.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.sockets.0.as_fd()
    }

    /// Sets whether a socket that is ready, or becomes so, ends [`Poller::sleep`].
    pub(super) fn set_listening(&self, listens: bool) {
        let flags = if listens { EpollFlags::EPOLLIN } else { EpollFlags::empty() };
        // It cannot fail: both descriptors are open, and changing an entry allocates nothing.
        let _ = self.thread.modify(self.fd(), &mut EpollEvent::new(flags, 0));
    }

    /// The I/O thread's sleep. It may end early.
    pub(super) fn sleep(&self, deadline: Option<Instant>) -> io::Result<()> {
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let millis = wait.map(|wait| wait.as_micros().div_ceil(1000).min(u16::MAX.into()) as u16);
        match self.thread.wait(&mut [EpollEvent::empty(); 2], millis) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
