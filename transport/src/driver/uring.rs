//! The io_uring driver, and the only user of tokio-uring. It receives into registered slabs.
//!
//! tokio-uring frees an operation's buffer when its runtime is dropped, whether or not the kernel
//! is done with it, and dropping a future cancels nothing. So a connection ends by shutting its
//! socket down and awaiting its operations, and one that cannot be awaited is leaked.
#![allow(unsafe_code)]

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
use nix::sys::eventfd::EventFd;
use tidegate_shm::SlabPool;
use tokio_uring::buf::fixed::FixedBufRegistry;
use tokio_uring::buf::{IoBuf, IoBufMut};
use tokio_uring::{InFlightOneshot, OneshotOutputTransform, UnsubmittedOneshot};

use super::LinkId;
use super::hub::Hub;
use crate::Error;
use crate::wire::Intake;

/// Leaves room for the rings under the common locked-memory limit of 8 MiB.
const REGISTERED_BYTES: usize = 6 << 20;
const ENTRIES: u32 = 64;

/// What a runtime opens: its ring, and those of tokio with every feature on.
const RUNTIME_DESCRIPTORS: usize = 7;

/// Whether a runtime can be had. tokio-uring's own attempt leaks descriptors when it fails.
pub(super) fn probe() -> io::Result<()> {
    // The least of rings, as the kernel takes a while to give its locked memory back.
    let _ring = io_uring::IoUring::new(1)?;
    let room: Result<Vec<_>, _> = (1..RUNTIME_DESCRIPTORS).map(|_| EventFd::new()).collect();
    Ok(room.map(drop)?)
}

/// A slab's address, for the registry alone, which never reads or writes it.
struct Registered(*mut u8, usize);

// SAFETY: the slab does not move, and the hub, which maps it, outlives the registry.
unsafe impl IoBuf for Registered {
    fn stable_ptr(&self) -> *const u8 {
        self.0
    }

    fn bytes_init(&self) -> usize {
        0
    }

    fn bytes_total(&self) -> usize {
        self.1
    }
}

// SAFETY: as above.
unsafe impl IoBufMut for Registered {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.0
    }

    unsafe fn set_init(&mut self, _: usize) {}
}

/// Registers as many slabs as the locked-memory limit allows, and says how many.
fn register(slabs: &SlabPool) -> (Option<FixedBufRegistry<Registered>>, usize) {
    let most = slabs.slabs().min(REGISTERED_BYTES / slabs.slab_bytes());
    for count in (1..=most).rev() {
        let registry = FixedBufRegistry::new(
            (0..count).map(|index| Registered(slabs.address(index), slabs.slab_bytes())),
        );
        if registry.register().is_ok() {
            if count < most {
                tracing::info!("the locked-memory limit allows {count} of {most} registered buffers");
            }
            return (Some(registry), count);
        }
    }
    tracing::info!("the locked-memory limit allows no registered buffers; reads use plain ones");
    (None, 0)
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

struct Socket {
    link: LinkId,
    stream: Arc<TcpStream>,
    /// The kernel writes into it while `read` is in flight, and nothing here touches it then.
    intake: ManuallyDrop<Intake>,
    read: Option<Operation>,
    read_is_fixed: bool,
    room: Option<Operation>,
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.read.is_none() {
            // SAFETY: this is the intake's last use, and the kernel is done with it.
            unsafe { ManuallyDrop::drop(&mut self.intake) };
        }
    }
}

impl Socket {
    fn complete(&mut self, hub: &mut Hub, cx: &mut Context<'_>) {
        if take_outcome(&mut self.room, cx).is_some() {
            hub.on_writable(self.link);
        }
        if let Some(outcome) = take_outcome(&mut self.read, cx) {
            if let (Ok(len), true) = (&outcome, self.read_is_fixed) {
                hub.context.counters.fixed_read_bytes.fetch_add(*len as u64, Relaxed);
            }
            hub.on_read(self.link, &mut self.intake, outcome);
        }
    }

    /// Starts what is missing. False once the connection is gone and nothing is in flight.
    fn renew(&mut self, hub: &mut Hub, registered: usize, queued: &mut bool, cx: &mut Context<'_>) -> bool {
        let Some(blocked) = hub.is_blocked(self.link) else {
            return self.read.is_some() || self.room.is_some();
        };
        let fd = Fd(self.stream.as_raw_fd());
        // Polling a new operation only leaves the waker: none completes before this task yields.
        if self.read.is_none() {
            let (space, index) = hub.space(self.link, &mut self.intake);
            let (start, len, index) =
                (space.as_mut_ptr(), space.len() as u32, index.filter(|&index| index < registered));
            self.read_is_fixed = index.is_some();
            self.read = Some(submit(match index {
                Some(index) => opcode::ReadFixed::new(fd, start, len, index as u16).build(),
                None => opcode::Recv::new(fd, start, len).build(),
            }));
            *queued = true;
            self.complete(hub, cx);
        }
        if blocked && self.room.is_none() {
            self.room = Some(submit(opcode::PollAdd::new(fd, libc::POLLOUT as u32).build()));
            *queued = true;
            self.complete(hub, cx);
        }
        true
    }
}

/// A ring and its runtime, which stay on the thread that made them.
pub(super) struct Ring(tokio_uring::Runtime);

impl Ring {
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

    pub(super) fn run(self, mut hub: Hub) -> io::Result<()> {
        // A local is dropped before `hub`, whose slabs the kernel may hold until then.
        let Self(runtime) = self;
        runtime.block_on(drive(&mut hub))
    }
}

async fn drive(hub: &mut Hub) -> io::Result<()> {
    let bell = hub.bell().clone();
    let rung = crate::watch::eventfd(bell.fd())?;
    let mut timer = pin!(tokio::time::sleep_until(Instant::now().into()));
    let mut sockets = Vec::<Socket>::new();
    let mut registration = None;
    loop {
        let mut queued = false;
        let mut busy = poll_fn(|cx| {
            bell.cancel();
            hub.collect();
            for (link, stream) in std::mem::take(&mut hub.adopted) {
                // io_uring waits for a blocking socket without a thread. Writes pass MSG_DONTWAIT.
                stream
                    .set_nonblocking(false)
                    .unwrap_or_else(|error| hub.fail(link, Error::os("set up a connection", &error)));
                let intake = ManuallyDrop::new(Intake::default());
                sockets.push(Socket { link, stream, intake, read: None, read_is_fixed: false, room: None });
            }
            if let (None, Some(slabs)) = (&registration, &hub.slabs) {
                let count = registration.insert(register(slabs)).1;
                hub.count_registered(count * slabs.slab_bytes());
            }
            sockets.iter_mut().for_each(|socket| socket.complete(hub, cx));
            hub.tick(Instant::now());
            let busy = hub.send();
            let registered = registration.as_ref().map_or(0, |(_, count)| *count);
            sockets.retain_mut(|socket| socket.renew(hub, registered, &mut queued, cx));
            Poll::Ready(busy)
        })
        .await;
        if hub.is_done() && sockets.is_empty() {
            break;
        }
        if !busy && hub.expects_more() {
            std::thread::yield_now();
            busy = true;
        }
        if !busy {
            bell.prepare(None);
            busy = hub.collect();
        }
        if busy && queued {
            // The runtime submits only on its way to sleep, and a yield is not that. Left in the
            // queue, a read would hear no data, credit or heartbeat for as long as there is work.
            bell.ring_always();
        } else if busy {
            // This lets the runtime reap.
            tokio::task::yield_now().await;
            continue;
        }
        let deadline = hub.deadline().filter(|_| !hub.is_done());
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
    // The kernel would give the locked memory back only some time after the ring has closed.
    registration.and_then(|(registry, _)| registry).map_or(Ok(()), |registry| registry.unregister())
}
