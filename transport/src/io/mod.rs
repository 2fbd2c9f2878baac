//! The I/O threads. Each runs a [`IoLoop`] of connections under one of two thin drivers.

mod io_loop;
mod poll;
mod uring;
pub(crate) mod watch;

use std::io;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crossbeam_queue::SegQueue;
use nix::sched::{CpuSet, sched_setaffinity};
use tidegate_shm::{ReadySet, Signal};

pub use poll::CallerDriver;

use crate::node::state::NodeState;
use crate::proto::message::{ChannelId, Message};
use crate::proto::{Connection, Inbound, Outbound};
use crate::{Driver, Error, ErrorExt, Result};
use io_loop::IoLoop;

/// The number of a connection to a peer.
pub(crate) type ConnectionId = u64;

/// The entry of an I/O thread's ready set that stands for its orders. The rest are channels'.
const ORDERS: usize = 0;

/// What the control thread asks of an I/O thread.
pub(crate) enum IoCommand {
    Adopt(TcpStream, Box<Connection>),
    Receive {
        channel: ChannelId,
        entry: usize,
        inbound: Box<Inbound>,
    },
    /// One order with its answer, so that the credit which that brings finds the channel.
    Serve {
        channel: ChannelId,
        entry: usize,
        outbound: Box<Outbound>,
        opened: Message,
    },
    Unserve(ChannelId),
    Send(Message),
    Abort(Error),
    /// Closes every connection in order, and ends the thread.
    Stop,
}

/// What an I/O thread tells the control thread.
pub(crate) enum IoEvent {
    /// A message, and its size.
    Message(ConnectionId, Message, usize),
    Down(ConnectionId, Error),
    /// The thread has ended, and its connections with it.
    Died(Error),
}

pub(crate) type EventSender = Arc<dyn Fn(IoEvent) + Send + Sync>;

struct Inbox {
    orders: SegQueue<(ConnectionId, IoCommand)>,
    ready: Arc<ReadySet>,
    /// The slabs that kept records may still pin.
    pins: Arc<AtomicUsize>,
}

/// The control thread's handle on an I/O thread.
pub(crate) struct IoThread {
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
    free_entries: Vec<usize>,
    unused_entry: usize,
}

/// Fails at once if the node insists on io_uring and cannot have it.
pub(crate) fn check(context: &NodeState) -> Result<()> {
    if context.config.driver == Driver::Uring {
        uring::probe().map_err(|error| no_uring(&error))?;
        context.driver.get_or_init(|| (Driver::Uring, None));
    }
    Ok(())
}

fn no_uring(error: &io::Error) -> Error {
    let action = "use io_uring (allow it in the seccomp profile, in kernel.io_uring_disabled and with \
                  `ulimit -l`, or choose the driver `auto` or `poll`)";
    Error::os(action, error)
}

fn cannot_start(error: io::Error) -> Error {
    Error::os("start an I/O thread", &error)
}

/// A driver that has all that it needs to run.
enum Prepared {
    Uring(uring::UringRuntime, Box<IoLoop>),
    Poll(poll::Poller),
}

impl Prepared {
    /// Only making the ring tells whether there is one: some kernels count it against the locked-memory
    /// limit, which all of a user's processes share. The first thread names the node's driver.
    fn new(io_loop: IoLoop, caller_driver: &OnceLock<CallerDriver>) -> Result<Self> {
        let context = io_loop.context.clone();
        let (config, mut note) = (&context.config, None);
        let settled = context.driver.get().map_or(config.driver, |(driver, _)| *driver);
        if settled != Driver::Poll && !config.caller_driven {
            match uring::UringRuntime::new() {
                Ok(ring) => {
                    context.driver.get_or_init(|| (Driver::Uring, None));
                    return Ok(Self::Uring(ring, Box::new(io_loop)));
                }
                // That passes, and says nothing of io_uring.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(cannot_start(error)),
                Err(error) if config.driver == Driver::Uring => return Err(no_uring(&error)),
                Err(error) => {
                    note = Some(format!("io_uring is not available ({error}), so the polling driver runs"));
                }
            }
        }
        let poller = poll::Poller::new(io_loop).map_err(cannot_start)?;
        if config.caller_driven {
            let _ = caller_driver.set(poller.caller_driver());
        }
        note.iter().for_each(|note| tracing::warn!("{note}"));
        context.driver.get_or_init(|| (Driver::Poll, note));
        Ok(Self::Poll(poller))
    }

    fn run(self) -> io::Result<()> {
        match self {
            Self::Uring(ring, io_loop) => ring.run(*io_loop),
            Self::Poll(poller) => poller.run(),
        }
    }
}

impl IoThread {
    /// Returns once the thread has its driver.
    pub(crate) fn start(
        context: &Arc<NodeState>,
        index: usize,
        news: EventSender,
        caller_driver: Arc<OnceLock<CallerDriver>>,
    ) -> Result<Self> {
        // The budget allows no more channels than this.
        let capacity = (context.budget.total_bytes() / 4096).min(ReadySet::MAX_CAPACITY);
        let ready = Arc::new(ReadySet::new(capacity).map_err(cannot_start)?);
        let inbox = Arc::new(Inbox { orders: SegQueue::new(), ready, pins: Arc::default() });
        let io_loop = IoLoop::new(context.clone(), inbox.clone(), news.clone());
        let cpus = &context.config.io_cpus;
        let cpu = cpus.get(index % cpus.len().max(1)).copied();
        let (started, outcome) = std::sync::mpsc::channel();
        let body = move || {
            if let Some(Err(error)) = cpu.map(pin_to) {
                tracing::warn!("cannot pin an I/O thread to CPU {cpu:?}: {error}");
            }
            let prepared = Prepared::new(io_loop, &caller_driver);
            let _ = started.send(prepared.as_ref().map(drop).map_err(Error::clone));
            let Ok(prepared) = prepared else { return };
            match catch_unwind(AssertUnwindSafe(|| prepared.run())) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => news(IoEvent::Died(Error::os("run the I/O thread", &error))),
                Err(_) => news(IoEvent::Died(Error::panicked("the I/O thread"))),
            }
        };
        let thread = std::thread::Builder::new().name(format!("tidegate-io-{index}"));
        let thread = Some(thread.spawn(body).map_err(cannot_start)?);
        let mut this = Self { inbox, thread, free_entries: Vec::new(), unused_entry: ORDERS + 1 };
        let outcome = outcome.recv().unwrap_or_else(|_| Err(Error::panicked("the I/O thread")));
        outcome.inspect_err(|_| this.join()).map(|()| this)
    }

    pub(crate) fn order(&self, link: ConnectionId, order: IoCommand) {
        self.inbox.orders.push((link, order));
        Signal::new(&self.inbox.ready, ORDERS).expect("every set has that entry").raise();
    }

    pub(crate) fn pins(&self) -> Arc<AtomicUsize> {
        self.inbox.pins.clone()
    }

    /// A signal for one channel. `None` past the thread's limit.
    pub(crate) fn take_signal(&mut self) -> Option<Signal> {
        let signal = Signal::new(&self.inbox.ready, self.free_entries.pop().unwrap_or(self.unused_entry))?;
        self.unused_entry = self.unused_entry.max(signal.entry() + 1);
        Some(signal)
    }

    /// A late signal on a reused entry only makes the thread look at a channel for nothing.
    pub(crate) fn return_entry(&mut self, entry: usize) {
        self.free_entries.push(entry);
    }

    pub(crate) fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(nix::unistd::Pid::from_raw(0), &cpus)
}
