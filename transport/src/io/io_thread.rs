//! Starting an I/O thread, and choosing its driver.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use nix::sched::{CpuSet, sched_setaffinity};
use socket2::{Domain, Socket, Type};
use tidegate_shm::Signal;

use super::driver::{IoDriver, PollDriver};
use super::greeting::tune;
use super::io_loop::{EventSender, IoCommand, IoLoop};
use super::mailbox::IoEvent;
use super::{SharedLoop, uring};
use crate::proto::IoSignals;
use crate::{Driver, Error, ErrorExt, NodeState, Result, lock};

/// The loops of a node's I/O threads, for the gates that wait for them.
pub(crate) type IoLoops = Arc<Mutex<Vec<Weak<SharedLoop>>>>;

/// The control thread's handle on an I/O thread.
pub(super) struct IoThread {
    io_loop: Arc<SharedLoop>,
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

/// The only way to know whether io_uring works is to make a ring: some kernels count it against the
/// locked-memory limit, which all of a user's processes share. The first thread's outcome is the
/// driver that the node reports.
fn choose_driver(io_loop: &IoLoop) -> Result<Box<dyn IoDriver>> {
    let (node, mut note) = (&io_loop.node, None);
    let settled = node.driver.get().map_or(node.config.driver, |(driver, _)| *driver);
    if settled != Driver::Poll && !node.config.caller_driven {
        match uring::open(io_loop) {
            Ok(driver) => {
                node.driver.get_or_init(|| (Driver::Uring, None));
                return Ok(driver);
            }
            // Running out of descriptors is temporary, so it is no reason to settle for polling.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(cannot_start(error)),
            Err(error) if node.config.driver == Driver::Uring => return Err(no_uring(&error)),
            Err(error) => {
                note = Some(format!("io_uring is not available ({error}), so the polling driver runs"))
            }
        }
    }
    // Polling is all that a build without io_uring promises, so that is no cause for a warning.
    note.iter().filter(|_| cfg!(target_env = "gnu")).for_each(|note| log!(WARN, "{note}"));
    node.driver.get_or_init(|| (Driver::Poll, note));
    Ok(Box::new(PollDriver))
}

impl IoThread {
    /// Returns once the thread has its driver.
    pub(super) fn start(
        node: &Arc<NodeState>,
        index: usize,
        events: EventSender,
        all: &IoLoops,
    ) -> Result<Self> {
        let io_loop = IoLoop::new(node.clone(), events.clone()).map_err(cannot_start)?;
        let cpus = &node.config.io_cpus;
        let cpu = cpus.get(index % cpus.len().max(1)).copied();
        let (started, outcome) = std::sync::mpsc::channel();
        let body = move || {
            if let Some(Err(error)) = cpu.map(pin_to) {
                log!(WARN, "cannot pin an I/O thread to CPU {cpu:?}: {error}");
            }
            let mut driver = match choose_driver(&io_loop) {
                Ok(driver) => driver,
                Err(error) => return drop(started.send(Err(error))),
            };
            let io_loop = SharedLoop::new(io_loop);
            let _ = started.send(Ok(io_loop.clone()));
            let outcome = catch_unwind(AssertUnwindSafe(|| io_loop.run(&mut *driver)));
            drop(driver);
            io_loop.close();
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(error)) => events(IoEvent::Died(Error::os("run the I/O thread", &error))),
                Err(_) => events(IoEvent::Died(Error::panicked("the I/O thread"))),
            }
        };
        let thread =
            crate::node::thread::spawn(format!("tidegate-io-{index}"), body).map_err(cannot_start)?;
        match outcome.recv().unwrap_or_else(|_| Err(Error::panicked("the I/O thread"))) {
            Ok(io_loop) => {
                lock(all).retain(|other| other.strong_count() > 0);
                lock(all).push(Arc::downgrade(&io_loop));
                Ok(Self { io_loop, thread: Some(thread) })
            }
            Err(error) => {
                let _ = thread.join();
                Err(error)
            }
        }
    }

    pub(super) fn command(&self, command: IoCommand) {
        self.io_loop.shared.commands.push(command);
        Signal::new(&self.signals().ready, IoSignals::COMMANDS).expect("every set has that entry").raise();
    }

    pub(super) fn signals(&self) -> &Arc<IoSignals> {
        &self.io_loop.shared.signals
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
