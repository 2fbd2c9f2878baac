//! Registering a descriptor with the thread's tokio reactor.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tidegate_shm::CloseOnFork;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Watches an eventfd. The watch is edge-triggered, so the eventfd need never be read.
pub(crate) fn eventfd(fd: BorrowedFd<'_>) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: a borrowed descriptor stays open and the same for as long as the borrow lasts.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Watches a socket that others may hold open for longer.
pub(crate) fn socket(
    socket: Arc<CloseOnFork<UnixStream>>,
) -> io::Result<AsyncFd<Arc<CloseOnFork<UnixStream>>>> {
    // SAFETY: the watch shares ownership of the socket, which nobody can close or replace meanwhile.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
