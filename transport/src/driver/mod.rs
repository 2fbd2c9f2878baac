//! The I/O threads. Each runs a [`Hub`] of connections under one of two thin drivers.

mod hub;
mod poll;
mod uring;

use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crossbeam_queue::SegQueue;
use nix::sched::{CpuSet, sched_setaffinity};
use tidegate_shm::{ReadySet, Signal};

pub use poll::Assist;

use crate::context::Context;
use crate::message::{ChannelId, Message};
use crate::wire::{Connection, Inbound, Outbound};
use crate::{Driver, Error, Result};
use hub::Hub;

/// The number of a connection to a peer.
pub(crate) type LinkId = u64;

/// The entry of an I/O thread's ready set that stands for its orders. The rest are channels'.
const ORDERS: usize = 0;

/// What the control thread asks of an I/O thread.
pub(crate) enum Order {
    Adopt(TcpStream, Box<Connection>),
    Receive {
        channel: ChannelId,
        entry: usize,
        inbound: Box<Inbound>,
    },
    Serve {
        channel: ChannelId,
        entry: usize,
        outbound: Box<Outbound>,
    },
    Unserve(ChannelId),
    Send(Message),
    Abort(Error),
    /// Closes every connection in order, and ends the thread.
    Stop,
}

/// What an I/O thread tells the control thread.
pub(crate) enum News {
    /// A message, and its size.
    Message(LinkId, Message, usize),
    Down(LinkId, Error),
    /// The thread has ended, and its connections with it.
    Died(Error),
}

pub(crate) type NewsFeed = Arc<dyn Fn(News) + Send + Sync>;

struct Inbox {
    orders: SegQueue<(LinkId, Order)>,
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

/// Settles which driver runs, and says once why if it is not io_uring.
pub(crate) fn choose(context: &Context) -> Result<Driver> {
    let config = &context.config;
    if let Some((driver, _)) = context.driver.get() {
        return Ok(*driver);
    }
    let choice = if config.driver == Driver::Poll || config.caller_driven {
        (Driver::Poll, None)
    } else {
        match uring::probe() {
            Ok(()) => (Driver::Uring, None),
            Err(error) if config.driver == Driver::Uring => {
                let action = "use io_uring (allow it in the seccomp profile and in kernel.io_uring_disabled, \
                              or choose the driver `auto` or `poll`)";
                return Err(Error::os(action, &error));
            }
            Err(error) => {
                let note = format!("io_uring is not available ({error}), so the polling driver runs");
                tracing::warn!("{note}");
                (Driver::Poll, Some(note))
            }
        }
    };
    Ok(context.driver.get_or_init(|| choice).0)
}

impl IoThread {
    pub(crate) fn start(
        context: &Arc<Context>,
        index: usize,
        news: NewsFeed,
        assist: &OnceLock<Assist>,
    ) -> Result<Self> {
        let driver = choose(context)?;
        let failed = |error| Error::os("start an I/O thread", &error);
        // The budget allows no more channels than this.
        let capacity = (context.budget.total_bytes() / 4096).min(ReadySet::MAX_CAPACITY);
        let ready = Arc::new(ReadySet::new(capacity).map_err(failed)?);
        let inbox = Arc::new(Inbox { orders: SegQueue::new(), ready, pins: Arc::default() });
        let hub = Hub::new(context.clone(), inbox.clone(), news.clone());
        let run: Box<dyn FnOnce() -> std::io::Result<()> + Send> = if driver == Driver::Uring {
            Box::new(move || uring::run(hub))
        } else {
            let poller = poll::Poller::new(hub).map_err(failed)?;
            if context.config.caller_driven {
                let _ = assist.set(poller.assist());
            }
            Box::new(move || poller.run())
        };
        let cpus = &context.config.io_cpus;
        let cpu = cpus.get(index % cpus.len().max(1)).copied();
        let body = move || {
            if let Some(Err(error)) = cpu.map(pin_to) {
                tracing::warn!("cannot pin an I/O thread to CPU {cpu:?}: {error}");
            }
            match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => news(News::Died(Error::os("run the I/O thread", &error))),
                Err(_) => news(News::Died(Error::panicked("the I/O thread"))),
            }
        };
        let thread =
            std::thread::Builder::new().name(format!("tidegate-io-{index}")).spawn(body).map_err(failed)?;
        Ok(Self { inbox, thread: Some(thread), free_entries: Vec::new(), unused_entry: ORDERS + 1 })
    }

    pub(crate) fn order(&self, link: LinkId, order: Order) {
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
