//! The io_uring driver, and the only user of tokio-uring. It receives into registered slabs.
//!
//! tokio-uring frees an operation's buffer when its runtime is dropped, whether or not the kernel
//! is done with it, and dropping a future cancels nothing. So a connection ends by shutting its
//! socket down and awaiting its operations, and one that cannot be awaited is leaked.
#![allow(unsafe_code)]

mod registration;
mod send_ring;
mod sender;

use std::future::{Future, poll_fn};
use std::io;
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{MsgFlags, recv};
use tokio_uring::{InFlightOneshot, OneshotOutputTransform, UnsubmittedOneshot};

use super::io_loop::{DIRECT_READS, IoLoop};
use super::tcp::ReadBuffers;
use crate::proto::control::ConnectionId;
use crate::{Error, ErrorExt};
use registration::Registration;

pub(super) const IS_BUILT: bool = true;

/// What tokio-uring supports. Older kernels make a ring, but lack operations or block a thread on each.
const OLDEST_KERNEL: (u32, u32) = (5, 10);
const ENTRIES: u32 = 64;

/// What a runtime opens: its ring, and those of tokio with every feature on.
const RUNTIME_DESCRIPTORS: usize = 7;

/// Whether a runtime can be had. tokio-uring's own attempt leaks descriptors when it fails.
pub(super) fn probe() -> io::Result<()> {
    let kernel = nix::sys::utsname::uname()?;
    let release = kernel.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
        let (major, minor) = OLDEST_KERNEL;
        let cause = format!("it needs Linux {major}.{minor}, and this is {release}");
        return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
    }
    // The smallest ring, because the kernel is slow to give a closed ring's locked memory back.
    let ring = io_uring::IoUring::new(1)?;
    // A seccomp profile can allow the call that makes a ring, and forbid the one that enters it.
    ring.submit()?;
    let spare = |_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
    let room: Result<Vec<_>, _> = (1..RUNTIME_DESCRIPTORS).map(spare).collect();
    Ok(room.map(drop)?)
}

struct Outcome;

impl OneshotOutputTransform for Outcome {
    type Output = io::Result<usize>;
    type StoredData = ();

    fn transform_oneshot_output(self, (): (), completion: cqueue::Entry) -> Self::Output {
        usize::try_from(completion.result()).map_err(|_| io::Error::from_raw_os_error(-completion.result()))
    }
}

type Operation = InFlightOneshot<(), Outcome>;

fn submit(entry: squeue::Entry) -> Operation {
    UnsubmittedOneshot::new((), Outcome, entry).submit()
}

fn take_outcome(operation: &mut Option<Operation>, cx: &mut Context<'_>) -> Option<io::Result<usize>> {
    let Poll::Ready(outcome) = Pin::new(operation.as_mut()?).poll(cx) else { return None };
    *operation = None;
    Some(outcome)
}

struct UringSocket {
    id: ConnectionId,
    stream: Arc<TcpStream>,
    /// The kernel writes into it while `read` is in flight, and nothing here touches it then.
    buffers: ManuallyDrop<ReadBuffers>,
    read: Option<Operation>,
    read_is_fixed: bool,
    /// No read is in flight, and the next turn makes a plain one. So the thread must not sleep.
    reads_directly: bool,
    room: Option<Operation>,
}

impl Drop for UringSocket {
    fn drop(&mut self) {
        if self.read.is_none() {
            // SAFETY: this is the buffer's last use, and the kernel is done with it.
            unsafe { ManuallyDrop::drop(&mut self.buffers) };
        }
    }
}

impl UringSocket {
    fn complete(&mut self, io_loop: &mut IoLoop, cx: &mut Context<'_>) {
        if take_outcome(&mut self.room, cx).is_some() {
            io_loop.on_writable(self.id);
        }
        if std::mem::take(&mut self.reads_directly) {
            let space = io_loop.space(self.id, &mut self.buffers).0;
            let outcome = recv(self.stream.as_raw_fd(), space, MsgFlags::MSG_DONTWAIT);
            io_loop.on_read(self.id, &mut self.buffers, outcome.map_err(io::Error::from));
        } else if let Some(outcome) = take_outcome(&mut self.read, cx) {
            if let (Ok(len), true) = (&outcome, self.read_is_fixed) {
                io_loop.node.counters.fixed_read_bytes.fetch_add(*len as u64, Relaxed);
            }
            io_loop.on_read(self.id, &mut self.buffers, outcome);
        }
    }

    /// Starts what is missing. False once the connection is gone and nothing is in flight.
    fn renew(
        &mut self,
        io_loop: &mut IoLoop,
        registration: &mut Registration,
        may_read_directly: bool,
        queued: &mut bool,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(blocked) = io_loop.is_blocked(self.id) else {
            return self.is_in_flight();
        };
        let fd = Fd(self.stream.as_raw_fd());
        // Polling a new operation only leaves the waker: none completes before this task yields.
        if self.read.is_none() && !may_read_directly {
            let (space, index) = io_loop.space(self.id, &mut self.buffers);
            let (start, len, index) =
                (space.as_mut_ptr(), space.len() as u32, index.filter(|&index| registration.admits(index)));
            self.read_is_fixed = index.is_some();
            self.read = Some(submit(match index {
                Some(index) => opcode::ReadFixed::new(fd, start, len, index as u16).build(),
                None => opcode::Recv::new(fd, start, len).build(),
            }));
            *queued = true;
            self.complete(io_loop, cx);
        }
        if blocked && self.room.is_none() {
            self.room = Some(submit(opcode::PollAdd::new(fd, libc::POLLOUT as u32).build()));
            *queued = true;
            self.complete(io_loop, cx);
        }
        self.reads_directly = self.read.is_none();
        true
    }

    fn is_in_flight(&self) -> bool {
        self.read.is_some() || self.room.is_some()
    }
}

/// A ring and its runtime, which stay on the thread that made them.
pub(super) struct UringRuntime(tokio_uring::Runtime);

impl UringRuntime {
    pub(super) fn new() -> io::Result<Self> {
        probe()?;
        // A completion need not interrupt this thread, which enters the kernel all the time.
        // Linux has known that flag since 5.19.
        let mut setup = tokio_uring::uring_builder();
        if setup.clone().setup_coop_taskrun().build(1).is_ok() {
            setup.setup_coop_taskrun();
        }
        tokio_uring::Runtime::new(tokio_uring::builder().entries(ENTRIES).uring_builder(&setup)).map(Self)
    }

    pub(super) fn run(self, mut io_loop: IoLoop) -> io::Result<()> {
        // A local is dropped before `io_loop`, whose slabs the kernel may hold until then.
        let Self(runtime) = self;
        runtime.block_on(drive(&mut io_loop))
    }
}

async fn drive(io_loop: &mut IoLoop) -> io::Result<()> {
    let doorbell = io_loop.doorbell().clone();
    let rung = crate::io::watch::eventfd(doorbell.fd())?;
    let mut timer = pin!(tokio::time::sleep_until(Instant::now().into()));
    let mut sockets = Vec::<UringSocket>::new();
    let (mut registration, mut sender) = (Registration::default(), sender::Sender::new(io_loop));
    loop {
        let mut queued = false;
        let mut busy = poll_fn(|cx| {
            doorbell.cancel();
            io_loop.collect();
            for (id, stream, buffers) in std::mem::take(&mut io_loop.adopted) {
                // io_uring waits for a blocking socket without a thread. Writes pass MSG_DONTWAIT.
                stream
                    .set_nonblocking(false)
                    .unwrap_or_else(|error| io_loop.fail(id, Error::os("set up a connection", &error)));
                let buffers = ManuallyDrop::new(buffers);
                sockets.push(UringSocket {
                    id,
                    stream,
                    buffers,
                    read: None,
                    read_is_fixed: false,
                    reads_directly: false,
                    room: None,
                });
            }
            sockets.iter_mut().for_each(|socket| socket.complete(io_loop, cx));
            io_loop.tick(Instant::now());
            let busy = sender.send(io_loop)?;
            if let (true, Some(slabs)) = (registration.wants_to_grow(), &mut io_loop.slabs)
                && !sockets.iter().any(|socket| socket.read.is_some() && socket.read_is_fixed)
            {
                let registered_bytes = registration.grow(slabs)?;
                io_loop.set_registered_bytes(registered_bytes);
            }
            let directly = sockets.len() <= DIRECT_READS && io_loop.is_in_conversation();
            sockets.retain_mut(|socket| socket.renew(io_loop, &mut registration, directly, &mut queued, cx));
            Poll::Ready(io::Result::Ok(busy))
        })
        .await?;
        if io_loop.is_done() && sockets.is_empty() {
            break;
        }
        if !busy && (io_loop.expects_more() || sockets.iter().any(|socket| socket.reads_directly)) {
            std::thread::yield_now();
            busy = true;
        }
        if !busy {
            doorbell.prepare(None);
            busy = io_loop.collect();
        }
        if busy && queued {
            // The runtime submits only on its way to sleep, and a yield is not that. Left in the
            // queue, a read would hear no data, credit or heartbeat for as long as there is work.
            doorbell.ring_always();
        } else if busy {
            if sockets.iter().any(UringSocket::is_in_flight) {
                // This lets the runtime reap.
                tokio::task::yield_now().await;
            }
            continue;
        }
        let deadline = io_loop.deadline().filter(|_| !io_loop.is_done());
        if let Some(deadline) = deadline.filter(|deadline| *deadline != timer.deadline().into_std()) {
            timer.as_mut().reset(deadline.into());
        }
        let mut woken = false;
        poll_fn(|cx| {
            let mut due = deadline.is_some() && timer.as_mut().poll(cx).is_ready();
            while let Poll::Ready(ready) = rung.poll_read_ready(cx) {
                ready?.clear_ready();
                due = true;
            }
            if std::mem::replace(&mut woken, true) || due {
                Poll::Ready(io::Result::Ok(()))
            } else {
                Poll::Pending
            }
        })
        .await?;
    }
    registration.clear()
}
