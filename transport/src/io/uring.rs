//! The io_uring driver, and the only user of tokio-uring. It receives streams into registered slabs, and
//! reads or writes many sockets with one system call.
//!
//! It reads only sockets that are ready, and awaits each read at once. A read that waited in the ring would
//! keep its socket from callers, and would keep it open in a forked child, which inherits the ring.

mod registration;
mod send_ring;

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

use super::driver::{IoDriver, PollDriver};
use super::io_loop::IoLoop;
use super::poller::MOST_SOCKETS;
use crate::proto::control::ConnectionId;
use registration::Registration;
use send_ring::SendRing;

/// What tokio-uring supports. Older kernels make a ring, but lack operations or block a thread on each.
const OLDEST_KERNEL: (u32, u32) = (5, 10);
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

/// The driver for `io_loop`. It stays on this thread, and must be dropped before the loop's slabs are.
pub(super) fn open(io_loop: &IoLoop) -> io::Result<Box<dyn IoDriver>> {
    probe()?;
    let runtime = tokio_uring::Runtime::new(tokio_uring::builder().entries(MOST_SOCKETS as u32))?;
    let make = || SendRing::new(Some(io_loop.shared.signals.ready.doorbell().fd()));
    let ring = io_loop.node.config.zero_copy_send.then(make).and_then(|ring| {
        ring.inspect_err(|error| log!(WARN, "sends are copied, as zero-copy send failed: {error}")).ok()
    });
    let registration = Registration::new(io_loop.node.clone());
    let (zero_copy, send_ring) = (ring.is_some(), ring.map(Some));
    Ok(Box::new(UringDriver { runtime, registration, send_ring, zero_copy, batched: Vec::new() }))
}

struct UringDriver {
    runtime: tokio_uring::Runtime,
    registration: Registration,
    /// Made when it is first of use. If it cannot be had, each connection makes its own system call.
    send_ring: Option<Option<SendRing>>,
    zero_copy: bool,
    /// The connections whose writes go through that ring in this turn.
    batched: Vec<ConnectionId>,
}

struct Outcome;

impl OneshotOutputTransform for Outcome {
    type Output = io::Result<usize>;
    type StoredData = ();

    fn transform_oneshot_output(self, (): (), completion: cqueue::Entry) -> Self::Output {
        usize::try_from(completion.result()).map_err(|_| io::Error::from_raw_os_error(-completion.result()))
    }
}

impl IoDriver for UringDriver {
    fn read(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()> {
        if ids.is_empty() || !io_loop.is_streaming() {
            return PollDriver.read(io_loop, ids);
        }
        let mut spaces = Vec::with_capacity(ids.len());
        for &id in ids {
            match io_loop.connections.get_mut(&id).filter(|connection| connection.protocol.is_receiving()) {
                Some(connection) => {
                    let (socket, space, slab) = connection.space(io_loop.slabs.as_mut());
                    spaces.push((id, Fd(socket.as_raw_fd()), space.as_mut_ptr(), space.len() as u32, slab));
                }
                None => io_loop.read(id),
            }
        }
        if spaces.is_empty() {
            return Ok(());
        }
        let outcomes = self.runtime.block_on(async {
            if let (Some(index), Some(slabs)) =
                (spaces.iter().filter_map(|it| it.4).max(), &mut io_loop.slabs)
            {
                self.registration.extend_to(index, slabs)?;
            }
            // The kernel writes to each space until its read has been awaited. The spaces belong to different
            // connections, and nothing touches those until then.
            let reads = Vec::from_iter(spaces.iter().map(|&(id, socket, start, len, slab)| {
                let slab = slab.filter(|&index| self.registration.covers(index));
                let entry = match slab {
                    Some(index) => opcode::ReadFixed::new(socket, start, len, index as u16).build(),
                    None => opcode::Recv::new(socket, start, len).flags(libc::MSG_DONTWAIT).build(),
                };
                (id, slab.is_some(), UnsubmittedOneshot::new((), Outcome, entry).submit())
            }));
            let mut outcomes = Vec::with_capacity(reads.len());
            for (id, is_fixed, read) in reads {
                outcomes.push((id, is_fixed, read.await));
            }
            io::Result::Ok(outcomes)
        })?;
        for (id, is_fixed, outcome) in outcomes {
            let len = *outcome.as_ref().unwrap_or(&0);
            self.registration.streamed_bytes += len;
            io_loop.node.counters.fixed_read_bytes.fetch_add(if is_fixed { len as u64 } else { 0 }, Relaxed);
            io_loop.on_read(id, outcome);
        }
        Ok(())
    }

    fn send(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()> {
        if let (true, Some(Some(ring))) = (self.zero_copy, &mut self.send_ring) {
            ring.take_notices()?.for_each(|(id, write)| io_loop.on_notice(id, write));
        }
        let is_plain = |id: &&_| io_loop.connections.get(id).is_some_and(|it| it.is_plain() && it.can_send());
        self.batched.clear();
        self.batched.extend(ids.iter().filter(is_plain));
        // For one connection a plain `sendmsg` is the cheaper call.
        let ring = (self.batched.len() > usize::from(!self.zero_copy))
            .then(|| self.send_ring.get_or_insert_with(|| SendRing::new(None).ok()).as_mut());
        let Some(ring) = ring.flatten() else { return PollDriver.send(io_loop, ids) };
        self.batched.retain(|&id| io_loop.with(id, |connection| connection.fill_batch()).is_some());
        for ids in self.batched.chunks(MOST_SOCKETS) {
            for sent in ring.send(ids.iter().map(|id| (*id, &io_loop.connections[id])))? {
                if let (Ok(len), Some(_)) = (&sent.outcome, sent.lent) {
                    io_loop.node.counters.zero_copy_bytes.fetch_add(*len as u64, Relaxed);
                }
                let connection = io_loop.connections.get_mut(&sent.connection);
                connection.expect("nothing has removed it").on_sent(sent.outcome, sent.lent);
            }
        }
        // A notice that came with those completions has raised the doorbell's eventfd, so a turn follows.
        for &id in ids {
            io_loop.with(id, |connection| if connection.is_plain() { Ok(()) } else { connection.send() });
        }
        Ok(())
    }
}

impl Drop for UringDriver {
    fn drop(&mut self) {
        // The kernel would give the locked memory back only some time after the ring has closed.
        let _ = self.runtime.block_on(async { self.registration.clear() });
    }
}
