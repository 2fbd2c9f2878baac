//! The polling driver: epoll and plain reads. Callers may run it on their own threads.

use std::cell::Cell;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::io_loop::{DIRECT_READS, IoLoop};
use super::tcp::ReadBuffers;
use crate::node::thread::STAND_BACK_TIME;
use crate::proto::control::ConnectionId;
use crate::{Error, ErrorExt, lock};

const DOORBELL: u64 = u64::MAX;

thread_local! {
    /// This thread runs a driver. It wakes tasks, and a waker may drop a partition, which would drive.
    static DRIVING: Cell<bool> = const { Cell::new(false) };
}

struct PolledSocket {
    stream: Arc<TcpStream>,
    buffers: ReadBuffers,
    awaits_room: bool,
}

struct PollState {
    io_loop: IoLoop,
    sockets: HashMap<ConnectionId, PolledSocket>,
    epoll: Arc<Epoll>,
    /// The I/O thread waits in epoll. A caller that asked it too could take the doorbell's one event.
    thread_waits: bool,
}

struct PollShared {
    /// `None` once the I/O thread has ended.
    state: Mutex<Option<PollState>>,
    /// A caller has driven since the I/O thread last looked. Relaxed: a hint, and an unpark
    /// follows the store that matters.
    caller_active: AtomicBool,
    thread: OnceLock<Thread>,
}

pub(super) struct Poller(Arc<PollShared>);

/// Lets a caller's thread do the I/O thread's work, with no hand-off. Whenever no caller does,
/// the I/O thread takes over, so heartbeats go on.
#[derive(Clone)]
pub struct CallerDriver(Arc<PollShared>);

impl PollState {
    /// Takes commands and writes. True if there may be more to do at once.
    fn write(&mut self) -> bool {
        self.io_loop.collect();
        while let Some((id, stream, buffers)) = self.io_loop.adopted.pop() {
            match self.epoll.add(&*stream, EpollEvent::new(EpollFlags::EPOLLIN, id)) {
                Ok(()) => _ = self.sockets.insert(id, PolledSocket { stream, buffers, awaits_room: false }),
                Err(errno) => self.io_loop.fail(id, Error::os("watch a connection", &errno.into())),
            }
        }
        let more = self.io_loop.send(|_| true);
        self.sockets.retain(|&id, socket| {
            let Some(blocked) = self.io_loop.is_blocked(id) else {
                let _ = self.epoll.delete(&*socket.stream);
                return false;
            };
            if std::mem::replace(&mut socket.awaits_room, blocked) != blocked {
                let flags =
                    if blocked { EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN };
                if let Err(errno) = self.epoll.modify(&*socket.stream, &mut EpollEvent::new(flags, id)) {
                    self.io_loop.fail(id, Error::os("watch a connection", &errno.into()));
                }
            }
            true
        });
        more
    }

    fn read(io_loop: &mut IoLoop, id: ConnectionId, socket: &mut PolledSocket) {
        let outcome = (&*socket.stream).read(io_loop.space(id, &mut socket.buffers).0);
        io_loop.on_read(id, &mut socket.buffers, outcome);
    }

    fn dispatch(&mut self, events: &[EpollEvent]) {
        for event in events {
            // The doorbell is edge-triggered, so it is never read.
            let Some(socket) = self.sockets.get_mut(&event.data()) else { continue };
            if event.events() != EpollFlags::EPOLLIN {
                self.io_loop.on_writable(event.data());
            }
            if event.events() != EpollFlags::EPOLLOUT {
                Self::read(&mut self.io_loop, event.data(), socket);
            }
        }
    }

    fn read_now(&mut self) {
        if self.sockets.len() <= DIRECT_READS && self.sockets.values().all(|socket| !socket.awaits_room) {
            self.sockets.iter_mut().for_each(|(&id, socket)| Self::read(&mut self.io_loop, id, socket));
        } else if !self.thread_waits {
            let mut events = [EpollEvent::empty(); 64];
            let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            self.dispatch(&events[..count]);
        }
    }
}

impl Poller {
    pub(super) fn new(io_loop: IoLoop) -> io::Result<Self> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        epoll.add(
            io_loop.doorbell().fd(),
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, DOORBELL),
        )?;
        let state =
            Mutex::new(Some(PollState { io_loop, sockets: HashMap::default(), epoll, thread_waits: false }));
        Ok(Self(Arc::new(PollShared { state, caller_active: false.into(), thread: OnceLock::new() })))
    }

    pub(super) fn caller_driver(&self) -> CallerDriver {
        CallerDriver(self.0.clone())
    }

    pub(super) fn run(self) -> io::Result<()> {
        let _ = self.0.thread.set(thread::current());
        DRIVING.set(true);
        let (mut events, mut count) = ([EpollEvent::empty(); 64], 0);
        loop {
            let mut guard = self.0.state.lock().expect("a caller panicked while it drove");
            let state = guard.as_mut().expect("only this thread takes the state");
            state.thread_waits = false;
            state.io_loop.doorbell().cancel();
            state.dispatch(&events[..std::mem::take(&mut count)]);
            let now = Instant::now();
            state.io_loop.tick(now);
            let mut busy = state.write();
            if state.io_loop.is_done() {
                return Ok(());
            }
            if self.0.caller_active.swap(false, Relaxed) {
                let epoll = state.epoll.clone();
                drop(guard);
                thread::park_timeout(STAND_BACK_TIME);
                // A caller that only writes reads nothing, and credit and heartbeats must come in.
                count = epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
                continue;
            }
            let lingers = !busy && state.io_loop.expects_more();
            busy |= lingers;
            if !busy {
                state.io_loop.doorbell().prepare(None);
                busy = state.io_loop.collect();
            }
            let wait = if busy {
                Some(Duration::ZERO)
            } else {
                state.io_loop.deadline().map(|due| due.saturating_duration_since(now))
            };
            let millis = wait.map(|wait| wait.as_micros().div_ceil(1000).min(u16::MAX.into()) as u16);
            let epoll = state.epoll.clone();
            state.thread_waits = true;
            drop(guard);
            if lingers {
                thread::yield_now();
            }
            count = match epoll.wait(&mut events, millis) {
                Err(Errno::EINTR) => 0,
                outcome => outcome?,
            };
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        // A `CallerDriver` may live on, but must not keep the sockets open.
        let state = lock(&self.0.state).take();
        drop(state);
    }
}

impl CallerDriver {
    /// Writes what is flushed and, if `read`, takes in what has arrived.
    pub fn drive(&self, read: bool) {
        if !DRIVING.replace(true) {
            self.take_turn(read);
            DRIVING.set(false);
        }
    }

    fn take_turn(&self, read: bool) {
        self.0.caller_active.store(true, Relaxed);
        let Ok(mut guard) = self.0.state.lock() else { return };
        let Some(state) = guard.as_mut() else { return };
        // An I/O thread that waits in epoll must learn that callers drive, or it would go on
        // waiting with the timeout and the doorbell as it left them.
        state.io_loop.doorbell().ring();
        state.write();
        if read {
            state.read_now();
        }
    }

    /// The caller is about to sleep, so the I/O thread takes over at once.
    pub fn hand_over(&self) {
        self.0.caller_active.store(false, Relaxed);
        self.0.thread.get().into_iter().for_each(Thread::unpark);
    }
}
