//! One TCP connection on an I/O thread: its socket, its protocol, and the stream between the two.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::SockRef;
use tidegate_shm::{CloseOnFork, Lender};

use crate::Result;
use crate::node::tcp_stats;
use crate::proto::{Connection, Pacer, PackingGovernor, RecvBuffer, Slices, Stream};

/// A write with these neither blocks nor raises SIGPIPE.
pub(super) const SEND_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
/// The most that one read takes from a connection with a [`Stream`].
const WRAPPED_READ_BYTES: usize = 128 << 10;

/// Where a connection's reads go. They stay with the driver, which may lend them to the kernel.
#[derive(Default)]
pub(super) struct ReadBuffers {
    pub(super) frames: RecvBuffer,
    /// Empty unless the connection has a [`Stream`]. Then reads go here, and are unwrapped into `frames`.
    pub(super) wrapped: Vec<u8>,
}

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

pub(super) struct TcpConnection {
    pub(super) socket: CloseOnFork<Arc<TcpStream>>,
    pub(super) protocol: Box<Connection>,
    pub(super) stream: Option<Box<dyn Stream>>,
    pub(super) lent: LentWrites,
    /// Bounds its messages that wait for the control thread.
    pub(super) unhandled: Arc<Lender>,
    /// The socket is full, and the driver waits for it to drain.
    blocked: bool,
    /// The last byte is out, or no more can go. The reading side says when and why it is over.
    write_closed: bool,
    pub(super) next_tick: Instant,
    pacer: Pacer,
    governor: PackingGovernor,
}

impl TcpConnection {
    pub(super) fn new(
        socket: TcpStream,
        stream: Option<Box<dyn Stream>>,
        protocol: Connection,
        now: Instant,
    ) -> Self {
        let mut this = Self {
            socket: CloseOnFork::new(Arc::new(socket)),
            next_tick: now + protocol.tick_interval(),
            protocol: Box::new(protocol),
            stream,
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

    pub(super) fn read_buffers(&self) -> ReadBuffers {
        let wrapped = vec![0; if self.stream.is_some() { WRAPPED_READ_BYTES } else { 0 }];
        ReadBuffers { frames: RecvBuffer::default(), wrapped }
    }

    fn wants_to_send(&self) -> bool {
        self.protocol.wants_to_send() || self.stream.as_ref().is_some_and(|stream| stream.has_unsent())
    }

    /// Whether it has something to write, and its socket may take it.
    pub(super) fn can_send(&self) -> bool {
        !self.blocked && !self.write_closed && self.wants_to_send()
    }

    /// Whether the driver should call [`TcpConnection::on_writable`] once the socket has room.
    pub(super) fn awaits_room(&self) -> bool {
        self.blocked || self.protocol.is_held_back()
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

    /// Writes one batch, with one system call.
    pub(super) fn send(&mut self) -> Result<()> {
        if self.stream.as_ref().is_none_or(|stream| !stream.has_unsent()) {
            self.fill_batch()?;
            let mut frames = Slices::default();
            self.protocol.to_transmit(&mut frames);
            match &mut self.stream {
                _ if frames.is_empty() => return Ok(()),
                None => {
                    let outcome = Socket(&self.socket).write_vectored(&frames);
                    self.on_sent(outcome, None);
                    return Ok(());
                }
                Some(stream) => {
                    let len = stream.wrap(&frames)?;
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
        if let Some(bytes) =
            self.pacer.wrote(len, full, Instant::now(), || tcp_stats::round_trip(&self.socket))
        {
            self.queue_at_most(bytes);
        }
    }

    /// Closes the sending side if everything is written. The reading side stays open until the peer
    /// closes: closing with bytes unread would reset the connection, and could discard what was sent.
    pub(super) fn finish_writing(&mut self) {
        if !self.write_closed && !self.wants_to_send() {
            let _ = self.socket.shutdown(Shutdown::Write);
            self.write_closed = true;
        }
    }

    /// Tries once to tell the peer `reason`, which spares it its timeout, and then shuts the socket down.
    pub(super) fn abort(&mut self, reason: &str) {
        self.protocol.close(reason);
        if !self.write_closed {
            let _ = self.send();
        }
        self.shut_down();
    }

    /// Completes whatever the driver has in flight.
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
