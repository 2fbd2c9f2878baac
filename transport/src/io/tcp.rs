//! One TCP connection on an I/O thread: its socket, its protocol, and the stream between the two.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::SockRef;
use tidegate_shm::{CloseOnFork, LARGEST_BUFFER_BYTES, Lender, Loan};

use crate::node::tcp_stats;
use crate::proto::message::Message;
use crate::proto::{Connection, Pacer, PackingGovernor, RecvBuffer, Slices, Stream};
use crate::{Result, SlabPool};

/// A write with these neither blocks nor raises SIGPIPE.
pub(super) const SEND_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// A number for a write whose bytes the kernel goes on reading until it sends a notice.
pub(super) type WriteId = u64;

/// A connection's writes, from the oldest that waits for its notice. Bytes become reusable in order.
#[derive(Default)]
pub(super) struct LentWrites(VecDeque<(Option<WriteId>, usize)>);

impl LentWrites {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the notice for `write`, and returns how many more bytes are reusable.
    pub(super) fn on_notice(&mut self, write: WriteId) -> usize {
        self.0.iter_mut().find(|(awaited, _)| *awaited == Some(write)).into_iter().for_each(|it| it.0 = None);
        std::iter::from_fn(|| self.0.pop_front_if(|(awaited, _)| awaited.is_none())).map(|(_, len)| len).sum()
    }
}

pub(crate) struct TcpConnection {
    pub(super) socket: CloseOnFork<Arc<TcpStream>>,
    pub(super) protocol: Box<Connection>,
    stream: Option<Box<dyn Stream>>,
    frames: RecvBuffer,
    /// Empty unless there is a `stream`. Then reads of up to a full buffer go here, and are unwrapped into `frames`.
    wrapped: Vec<u8>,
    /// What it has written since the loop last took the count.
    pub(super) written_bytes: usize,
    pub(super) lent: LentWrites,
    /// Bounds its messages that wait for the control thread.
    unhandled: Arc<Lender>,
    /// The socket is full, and must drain first.
    blocked: bool,
    /// The poller reports when the socket has room.
    is_room_watched: bool,
    /// The last byte is out, or no more can go. The reading side says when and why it is over.
    write_closed: bool,
    pub(super) next_tick: Instant,
    pacer: Pacer,
    governor: PackingGovernor,
}

impl TcpConnection {
    pub(super) fn new(socket: TcpStream, stream: Option<Box<dyn Stream>>, protocol: Connection) -> Self {
        let now = Instant::now();
        // Without it, a byte of urgent data could make a socket ready that has nothing to read.
        let _ = SockRef::from(&socket).set_out_of_band_inline(true);
        let mut this = Self {
            socket: CloseOnFork::new(Arc::new(socket)),
            next_tick: now + protocol.tick_interval(),
            protocol: Box::new(protocol),
            frames: RecvBuffer::default(),
            wrapped: vec![0; if stream.is_some() { LARGEST_BUFFER_BYTES } else { 0 }],
            stream,
            written_bytes: 0,
            is_room_watched: false,
            lent: LentWrites::default(),
            unhandled: Lender::new(crate::limits::MESSAGE_BACKLOG_BYTES),
            blocked: false,
            write_closed: false,
            pacer: Pacer::new(now),
            governor: PackingGovernor::new(now),
        };
        this.queue_at_most(this.pacer.queue_bytes());
        this
    }

    /// The socket, where its next read goes, and the index of that slab if it is one of the pool.
    pub(super) fn space(&mut self, slabs: Option<&mut SlabPool>) -> (&TcpStream, &mut [u8], Option<usize>) {
        let (space, index) = match self.stream {
            Some(_) => (&mut self.wrapped[..], None),
            None => self.frames.space(slabs.filter(|_| self.protocol.is_receiving())),
        };
        (&self.socket, space, index)
    }

    /// Hands the `len` bytes of one read to the protocol. True if something went to a gate.
    pub(super) fn receive(
        &mut self,
        len: usize,
        slabs: Option<&mut SlabPool>,
        deliver: impl Fn(Message, Loan),
    ) -> Result<bool> {
        let Self { protocol, frames, unhandled, .. } = self;
        let deliver = |message, len: usize| {
            let waiting = unhandled.reserve(len + size_of::<super::mailbox::ControlCommand>(), 0);
            let waiting = waiting.or(Err("it sends control messages faster than they can be handled"));
            waiting.map(|waiting| deliver(message, waiting))
        };
        let (now, mut slabs) = (Instant::now(), slabs.filter(|_| protocol.is_receiving()));
        let Some(stream) = &mut self.stream else {
            frames.filled(len);
            return protocol.receive(frames, now, deliver);
        };
        let (mut wrapped, mut has_chunks) = (&self.wrapped[..len], false);
        while let len @ 1.. = stream.unwrap(&mut wrapped, frames.space(slabs.as_deref_mut()).0)? {
            frames.filled(len);
            protocol.copied_bytes += len as u64;
            has_chunks |= protocol.receive(frames, now, deliver)?;
        }
        Ok(has_chunks)
    }

    pub(super) fn tick(&mut self, now: Instant) -> Result<()> {
        self.protocol.tick(now).map(|()| self.next_tick = now + self.protocol.tick_interval())
    }

    /// Whether its frames go to the socket as they are.
    #[cfg_attr(not(target_env = "gnu"), expect(dead_code, reason = "only the io_uring driver asks"))]
    pub(super) fn is_plain(&self) -> bool {
        self.stream.is_none()
    }

    fn wants_to_send(&self) -> bool {
        self.protocol.wants_to_send() || self.stream.as_ref().is_some_and(|stream| stream.has_unsent())
    }

    /// Whether it has something to write, and its socket may take it.
    pub(super) fn can_send(&self) -> bool {
        !self.blocked && !self.write_closed && self.wants_to_send()
    }

    fn awaits_room(&self) -> bool {
        self.blocked || self.protocol.is_held_back()
    }

    /// Whether it waits for [`TcpConnection::on_writable`], if that has changed since the last call.
    pub(super) fn take_change_of_wait(&mut self) -> Option<bool> {
        let awaits = self.awaits_room();
        (std::mem::replace(&mut self.is_room_watched, awaits) != awaits).then_some(awaits)
    }

    pub(super) fn on_writable(&mut self) {
        self.blocked = false;
        self.protocol.resume();
    }

    /// Makes the next batch of frames.
    pub(super) fn fill_batch(&mut self) -> Result<()> {
        if !self.protocol.may_pack() {
            return self.protocol.fill_batch().map(drop);
        }
        let start = Instant::now();
        let payload_bytes = self.protocol.fill_batch()?;
        self.governor.on_batch(payload_bytes, start, Instant::now());
        self.protocol.set_packing(self.governor.packs());
        Ok(())
    }

    /// Writes one batch, with one system call, if it can.
    pub(super) fn send(&mut self) -> Result<()> {
        if !self.can_send() {
            return Ok(());
        }
        if self.stream.as_ref().is_none_or(|stream| !stream.has_unsent()) {
            self.fill_batch()?;
            let mut frames = Slices::default();
            self.protocol.to_transmit(&mut frames);
            match &mut self.stream {
                _ if frames.is_empty() => return Ok(()),
                None => {
                    let outcome = Socket(&self.socket).write_vectored(&frames);
                    drop(frames);
                    self.on_sent(outcome, None);
                    return Ok(());
                }
                Some(stream) => {
                    let len = stream.wrap(&frames)?;
                    drop(frames);
                    self.protocol.on_written(len);
                    self.protocol.on_reusable(len);
                }
            }
        }
        if let Some(stream) = &mut self.stream {
            let outcome = stream.write_to(&mut Socket(&self.socket));
            self.on_write(outcome);
        }
        Ok(())
    }

    /// Takes the outcome of a write of frames. With `lent`, the kernel reads them until its notice.
    pub(super) fn on_sent(&mut self, outcome: io::Result<usize>, lent: Option<WriteId>) {
        if let Ok(len) = outcome {
            self.protocol.on_written(len);
            match lent {
                None if self.lent.is_empty() => self.protocol.on_reusable(len),
                _ => self.lent.0.push_back((lent, len)),
            }
        }
        self.on_write(outcome);
    }

    fn on_write(&mut self, outcome: io::Result<usize>) {
        match outcome.as_ref().map_err(io::Error::kind) {
            Ok(_) | Err(io::ErrorKind::Interrupted) => {}
            Err(io::ErrorKind::WouldBlock) => {
                self.blocked = true;
                self.governor.on_full();
            }
            // What the peer sent before it left is still to be read. If the reading side sees
            // nothing wrong, the peer misses the heartbeats and closes.
            Err(_) => self.write_closed = true,
        }
        if self.stream.as_ref().is_none_or(|stream| !stream.has_unsent()) {
            self.protocol.on_socket_has_all();
        }
        if self.pacer.is_below_socket_limit() {
            self.protocol.hold_back();
        }
        let (len, full) = (outcome.unwrap_or(0), self.awaits_room());
        self.written_bytes += len;
        if let Some(bytes) =
            self.pacer.wrote(len, full, Instant::now(), || tcp_stats::round_trip(&self.socket))
        {
            self.queue_at_most(bytes);
        }
    }

    /// Closes the sending side if everything is written. The reading side stays open until the peer
    /// closes: closing with bytes unread would reset the connection, and could discard what was sent.
    pub(super) fn finish_writing(&mut self) {
        if !self.wants_to_send() {
            self.stream.iter_mut().for_each(|stream| stream.close());
        }
        if !self.write_closed && !self.wants_to_send() {
            let _ = self.socket.shutdown(Shutdown::Write);
            self.write_closed = true;
        }
    }

    /// Tells the peer `reason` if the socket has room, which spares it its timeout, and then shuts the socket down.
    pub(super) fn abort(&mut self, reason: &str) {
        self.protocol.close(reason);
        self.blocked = false;
        // A closing connection takes no new frames, so this ends.
        while self.can_send() && self.send().is_ok() {}
        self.finish_writing();
        // That may have ended the stream, which then has its last bytes to write.
        let _ = self.send();
        self.shut_down();
    }

    pub(super) fn shut_down(&self) {
        if !self.lent.is_empty() {
            // Closing then drops what is unsent, so the notices do not wait for a peer that is gone.
            let _ = SockRef::from(&*self.socket).set_linger(Some(Duration::ZERO));
        }
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Limits what waits in the socket, and the batch behind that.
    fn queue_at_most(&mut self, bytes: usize) {
        // Where the option is refused, only latency suffers.
        let _ = SockRef::from(&*self.socket).set_tcp_notsent_lowat(bytes as u32);
        self.protocol.set_batch_bytes(bytes / 2);
    }
}

/// Writes with [`SEND_FLAGS`].
struct Socket<'a>(&'a TcpStream);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        SockRef::from(self.0).send_vectored_with_flags(slices, SEND_FLAGS)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
