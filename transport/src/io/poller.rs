//! Waiting for an I/O loop's sockets, under both drivers.
//!
//! The sockets are in one epoll set, which any thread may ask. The I/O thread sleeps on a second set, of its
//! doorbell, a timer and the first set. So one system call passes all sockets to a caller, and one passes them back.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::proto::control::ConnectionId;

/// The most sockets that one turn reads, and that one system call writes.
pub(super) const MOST_SOCKETS: usize = 64;

const UNPOISONED: &str = "nothing panics under this lock";

pub(super) struct Poller {
    sockets: Epoll,
    /// What is in that set, and the events that each is watched for. The set cannot name the one that is left.
    watched: RwLock<BTreeMap<ConnectionId, (Arc<TcpStream>, EpollFlags)>>,
    thread: Epoll,
    timer: TimerFd,
}

impl Poller {
    pub(super) fn new(doorbell: BorrowedFd<'_>) -> io::Result<Self> {
        let new = || Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let (sockets, thread) = (new()?, new()?);
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        for waker in [doorbell, timer.as_fd()] {
            // Edge-triggered, so it is never read.
            thread.add(waker, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        }
        thread.add(&sockets.0, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { sockets, watched: RwLock::default(), thread, timer })
    }

    pub(super) fn add(&self, id: ConnectionId, socket: &Arc<TcpStream>) -> io::Result<()> {
        self.watched.write().expect(UNPOISONED).insert(id, (socket.clone(), EpollFlags::EPOLLIN));
        Ok(self.sockets.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, id))?)
    }

    /// Sets whether a connection's socket is also ready when it has room for a write.
    pub(super) fn await_room(&self, id: ConnectionId, awaits: bool) -> io::Result<()> {
        let mut watched = self.watched.write().expect(UNPOISONED);
        let Some((socket, flags)) = watched.get_mut(&id) else { return Ok(()) };
        flags.set(EpollFlags::EPOLLOUT, awaits);
        Ok(self.sockets.modify(socket, &mut EpollEvent::new(*flags, id))?)
    }

    pub(super) fn remove(&self, id: ConnectionId) {
        let removed = self.watched.write().expect(UNPOISONED).remove(&id);
        removed.into_iter().for_each(|(socket, _)| _ = self.sockets.delete(socket));
    }

    /// The sockets that are ready now. The data of an event is the number of its connection.
    pub(super) fn ready<'a>(&self, events: &'a mut [EpollEvent]) -> &'a [EpollEvent] {
        let count = self.ask_lone_socket(&mut events[0]);
        let count = count.unwrap_or_else(|| self.sockets.wait(events, EpollTimeout::ZERO).unwrap_or(0));
        &events[..count]
    }

    /// A socket knows of its bytes about half a microsecond before the set can say so. Returns how many are ready, or
    /// `None` unless there is exactly one socket.
    fn ask_lone_socket(&self, event: &mut EpollEvent) -> Option<usize> {
        let watched = self.watched.read().expect(UNPOISONED);
        let (&id, (socket, flags)) = watched.first_key_value().filter(|_| watched.len() == 1)?;
        // On Linux, `poll` and `epoll` give an event the same bit.
        let mut asked = [PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(flags.bits() as i16))];
        let count = poll(&mut asked, PollTimeout::ZERO).unwrap_or(0);
        let found = asked[0].revents().unwrap_or(PollFlags::POLLERR);
        *event = EpollEvent::new(EpollFlags::from_bits_truncate(found.bits().into()), id);
        Some(count as usize)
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

    /// Has [`Poller::sleep`] end after `time`, in place of any earlier such wish. Zero only withdraws that.
    pub(super) fn set_timer(&self, time: Duration) {
        // It cannot fail: the descriptor is open, and the time is valid.
        let _ = self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
    }

    /// The I/O thread's sleep. It may end early.
    pub(super) fn sleep(&self, deadline: Option<Instant>) -> io::Result<()> {
        let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let millis = wait.map(|wait| wait.as_micros().div_ceil(1000).min(u16::MAX.into()) as u16);
        match self.thread.wait(&mut [EpollEvent::empty(); 3], millis) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}
