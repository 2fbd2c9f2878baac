//! Writing to many sockets with one system call, and writing without a copy.
//!
//! Sends have a ring of their own, apart from the one that receives. None of them waits for room, so each
//! is over when the call that submitted it returns, and can borrow its bytes as `sendmsg` would.
//!
//! They also bypass tokio-uring because its writes can raise SIGPIPE.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use foldhash::HashMap;
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode};

use crate::io::io_loop::IoLoop;
use crate::io::poller::MOST_SOCKETS;
use crate::io::tcp::{SEND_FLAGS, TcpConnection, WriteId};
use crate::proto::Slices;
use crate::proto::control::ConnectionId;

/// Marks the completion that says that the kernel is done with a write's bytes.
const IORING_CQE_F_NOTIF: u32 = 1 << 3;

/// How one connection's write came out.
pub(super) struct Sent {
    pub(super) connection: ConnectionId,
    pub(super) outcome: io::Result<usize>,
    /// A notice with this number will follow.
    pub(super) lent: Option<WriteId>,
}

pub(super) struct SendRing {
    ring: IoUring,
    zero_copy: bool,
    /// The kernel has refused to pin pages, so sends are copied until a notice has freed some.
    is_over_lock_limit: bool,
    next_id: WriteId,
    /// The parts of the writes of one call, and each write's socket, count of parts, and way.
    parts: Vec<libc::iovec>,
    writes: Vec<(Fd, usize, bool)>,
    messages: Vec<libc::msghdr>,
    sent: Vec<Sent>,
    /// The writes whose notice is still to come. Each has a copy of its frames' headers, because the
    /// send queue moves its own.
    lent: HashMap<WriteId, (ConnectionId, Vec<u8>)>,
    notices: Vec<(ConnectionId, WriteId)>,
}

impl SendRing {
    /// With `notices`, large writes are not copied, and that eventfd is raised when a notice comes.
    pub(super) fn new(notices: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let ring = IoUring::new(MOST_SOCKETS as u32)?;
        if let Some(eventfd) = notices {
            let mut probe = io_uring::Probe::new();
            ring.submitter().register_probe(&mut probe)?;
            if !probe.is_supported(opcode::SendMsgZc::CODE) {
                return Err(io::Error::new(io::ErrorKind::Unsupported, "it needs Linux 6.1"));
            }
            ring.submitter().register_eventfd(eventfd.as_raw_fd())?;
        }
        let ((parts, writes, messages, sent), zero_copy) = (Default::default(), notices.is_some());
        let (next_id, is_over_lock_limit, lent, notices) = Default::default();
        Ok(Self {
            ring,
            zero_copy,
            is_over_lock_limit,
            next_id,
            parts,
            writes,
            messages,
            sent,
            lent,
            notices,
        })
    }

    /// Writes the batches of up to [`MOST_SOCKETS`] connections. After an error the ring must be dropped.
    pub(super) fn send<'a>(
        &mut self,
        connections: impl Iterator<Item = (ConnectionId, &'a TcpConnection)>,
    ) -> io::Result<std::vec::Drain<'_, Sent>> {
        let first_id = self.next_id;
        self.parts.clear();
        self.writes.clear();
        connections.for_each(|(id, connection)| self.gather(id, connection));
        assert!(self.writes.len() <= MOST_SOCKETS);
        self.messages.clear();
        let mut parts = self.parts.as_mut_ptr();
        for &(_, count, _) in &self.writes {
            // SAFETY: all zeros is a message with no name, no parts and no control data.
            let empty: libc::msghdr = unsafe { std::mem::zeroed() };
            self.messages.push(libc::msghdr { msg_iov: parts, msg_iovlen: count, ..empty });
            parts = parts.wrapping_add(count);
        }
        for ((message, &(socket, _, zero_copy)), id) in self.messages.iter().zip(&self.writes).zip(first_id..)
        {
            let entry = match zero_copy {
                true => opcode::SendMsgZc::new(socket, message).flags(SEND_FLAGS as u32).build(),
                false => opcode::SendMsg::new(socket, message).flags(SEND_FLAGS as u32).build(),
            };
            // SAFETY: the sockets, the messages and their parts live until this function returns, and it
            // returns once every entry has completed, or with an error after which none is submitted. A
            // send without a copy then reads only pages that the kernel has pinned.
            unsafe { self.ring.submission().push(&entry.user_data(id)) }
                .expect("the last call emptied the queue");
        }
        let mut unfinished = self.writes.len();
        while unfinished > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error)
                    if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)) =>
                {
                    return Err(error);
                }
                _ => unfinished -= self.reap(first_id),
            }
        }
        Ok(self.sent.drain(..))
    }

    fn gather(&mut self, id: ConnectionId, connection: &TcpConnection) {
        let mut slices = Slices::default();
        connection.protocol.to_transmit(&mut slices);
        if slices.is_empty() {
            return;
        }
        let in_pool = || slices.iter().enumerate().map(|(index, slice)| (slices.is_in_pool(index), slice));
        let pool_bytes =
            || in_pool().filter(|(in_pool, _)| *in_pool).map(|(_, slice)| slice.len()).sum::<usize>();
        // For a little, pinning pages and taking a notice cost more than the copy.
        let zero_copy = self.zero_copy && !self.is_over_lock_limit && IoLoop::is_much(pool_bytes());
        let mut headers = Vec::new();
        if zero_copy {
            in_pool().filter(|(in_pool, _)| !in_pool).for_each(|(_, slice)| headers.extend_from_slice(slice));
        }
        let mut uncovered = &headers[..];
        for (in_pool, slice) in in_pool() {
            let copy = if zero_copy && !in_pool { uncovered.split_off(..slice.len()) } else { None };
            let bytes = copy.unwrap_or(slice);
            self.parts.push(libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() });
        }
        if zero_copy {
            self.lent.insert(self.next_id, (id, headers));
        }
        self.writes.push((Fd(connection.socket.as_raw_fd()), slices.len(), zero_copy));
        self.sent.push(Sent { connection: id, outcome: Ok(0), lent: None });
        self.next_id += 1;
    }

    /// Takes every completion, and says how many were of writes, which are numbered from `first_id`.
    fn reap(&mut self, first_id: WriteId) -> usize {
        let mut finished = 0;
        for completion in self.ring.completion() {
            let id = completion.user_data();
            if completion.flags() & IORING_CQE_F_NOTIF != 0 {
                if let Some((connection, _)) = self.lent.remove(&id) {
                    self.notices.push((connection, id));
                    self.is_over_lock_limit = false;
                }
                continue;
            }
            let index = (id - first_id) as usize;
            let (sent, (_, _, zero_copy)) = (&mut self.sent[index], self.writes[index]);
            sent.outcome = match -completion.result() {
                ..=0 => Ok(completion.result() as usize),
                libc::ENOBUFS | libc::ENOMEM if zero_copy => {
                    self.is_over_lock_limit = true;
                    // The notice of this very write frees nothing, so it is not waited for.
                    self.lent.remove(&id);
                    Err(io::ErrorKind::Interrupted.into())
                }
                errno => Err(io::Error::from_raw_os_error(errno)),
            };
            match cqueue::more(completion.flags()) {
                true => sent.lent = Some(id),
                false => _ = self.lent.remove(&id),
            }
            finished += 1;
        }
        finished
    }

    /// The writes whose bytes the kernel has stopped reading since the last call.
    pub(super) fn take_notices(&mut self) -> io::Result<std::vec::Drain<'_, (ConnectionId, WriteId)>> {
        self.reap(self.next_id);
        while self.ring.submission().cq_overflow() {
            self.ring.submit()?;
            self.reap(self.next_id);
        }
        Ok(self.notices.drain(..))
    }
}

impl Drop for SendRing {
    fn drop(&mut self) {
        // Only a failed driver leaves writes behind. The kernel must not send what the heap puts there next.
        self.lent.drain().for_each(|(_, (_, headers))| std::mem::forget(headers));
    }
}
