//! Starting an I/O thread, and choosing its driver.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crossbeam_queue::SegQueue;
use nix::sched::{CpuSet, sched_setaffinity};
use socket2::{Domain, Socket, Type};
use tidegate_shm::{ReadySet, Signal};

use super::greeting::tune;
use super::io_loop::{EventSender, IoCommand, IoInbox, IoLoop};
use super::mailbox::IoEvent;
use super::{CallerDriver, poll, uring};
use crate::proto::IoSignals;
use crate::{Driver, Error, ErrorExt, NodeState, Result};

/// The control thread's handle on an I/O thread.
pub(super) struct IoThread {
    inbox: Arc<IoInbox>,
    thread: Option<JoinHandle<()>>,
}

/// Fails at once if the node insists on io_uring or on a congestion control, and cannot have it.
pub(crate) fn check(node: &NodeState) -> Result<()> {
    if node.config.congestion_control.is_some() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None);
        tune(&socket.map_err(|error| Error::os("try the congestion control", &error))?, &node.config)?;
    }
    if node.config.driver == Driver::Uring {
        uring::probe().map_err(|error| no_uring(&error))?;
        node.driver.get_or_init(|| (Driver::Uring, None));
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
    /// The only way to know whether io_uring works is to make a ring: some kernels count it against the
    /// locked-memory limit, which all of a user's processes share. The first thread's outcome is the
    /// driver that the node reports.
    fn new(io_loop: IoLoop, caller_driver: &OnceLock<CallerDriver>) -> Result<Self> {
        let node = io_loop.node.clone();
        let (config, mut note) = (&node.config, None);
        let settled = node.driver.get().map_or(config.driver, |(driver, _)| *driver);
        if settled != Driver::Poll && !config.caller_driven {
            match uring::UringRuntime::new() {
                Ok(ring) => {
                    node.driver.get_or_init(|| (Driver::Uring, None));
                    return Ok(Self::Uring(ring, Box::new(io_loop)));
                }
                // Running out of descriptors is temporary, so it is no reason to settle for polling.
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
        // Polling is all that a build without io_uring promises, so that is no cause for a warning.
        note.iter().filter(|_| uring::IS_BUILT).for_each(|note| log!(WARN, "{note}"));
        node.driver.get_or_init(|| (Driver::Poll, note));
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
    pub(super) fn start(
        node: &Arc<NodeState>,
        index: usize,
        events: EventSender,
        caller_driver: Arc<OnceLock<CallerDriver>>,
    ) -> Result<Self> {
        // The budget allows no more channels than this.
        let capacity = (node.lender.total_bytes() / 4096).min(ReadySet::ENTRIES);
        let signals = IoSignals::new(capacity).map_err(cannot_start)?;
        let inbox = Arc::new(IoInbox { commands: SegQueue::new(), signals });
        let io_loop = IoLoop::new(node.clone(), inbox.clone(), events.clone());
        let cpus = &node.config.io_cpus;
        let cpu = cpus.get(index % cpus.len().max(1)).copied();
        let (started, outcome) = std::sync::mpsc::channel();
        let body = move || {
            if let Some(Err(error)) = cpu.map(pin_to) {
                log!(WARN, "cannot pin an I/O thread to CPU {cpu:?}: {error}");
            }
            let prepared = Prepared::new(io_loop, &caller_driver);
            let _ = started.send(prepared.as_ref().map(drop).map_err(Error::clone));
            let Ok(prepared) = prepared else { return };
            match catch_unwind(AssertUnwindSafe(|| prepared.run())) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => events(IoEvent::Died(Error::os("run the I/O thread", &error))),
                Err(_) => events(IoEvent::Died(Error::panicked("the I/O thread"))),
            }
        };
        let thread =
            crate::node::thread::spawn(format!("tidegate-io-{index}"), body).map_err(cannot_start)?;
        let mut this = Self { inbox, thread: Some(thread) };
        let outcome = outcome.recv().unwrap_or_else(|_| Err(Error::panicked("the I/O thread")));
        outcome.inspect_err(|_| this.join()).map(|()| this)
    }

    pub(super) fn command(&self, command: IoCommand) {
        self.inbox.commands.push(command);
        Signal::new(&self.signals().ready, IoSignals::COMMANDS).expect("every set has that entry").raise();
    }

    pub(super) fn signals(&self) -> &Arc<IoSignals> {
        &self.inbox.signals
    }

    pub(super) fn join(&mut self) {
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
