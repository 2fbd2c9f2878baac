//! One TCP connection on an I/O thread: its socket, its protocol, and the stream between the two.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use socket2::SockRef;

use crate::Result;
use crate::proto::{Connection, Pacer, PlainStream, Slices, Stream};

pub(super) struct TcpConnection {
    pub(super) socket: Arc<TcpStream>,
    pub(super) protocol: Box<Connection>,
    stream: Box<dyn Stream>,
    /// The socket is full, and the driver waits for it to drain.
    pub(super) blocked: bool,
    /// The last byte is out, or no more can go. The reading side says when and why it is over.
    write_closed: bool,
    pub(super) next_tick: Instant,
    pacer: Pacer,
}

impl TcpConnection {
    pub(super) fn new(socket: TcpStream, protocol: Box<Connection>, now: Instant) -> Self {
        let mut this = Self {
            socket: Arc::new(socket),
            next_tick: now + protocol.tick_interval(),
            protocol,
            stream: Box::new(PlainStream),
            blocked: false,
            write_closed: false,
            pacer: Pacer::new(now),
        };
        this.queue_at_most(this.pacer.queue_bytes());
        this
    }

    /// Whether it has something to write, and its socket may take it.
    pub(super) fn can_send(&self) -> bool {
        !self.blocked && !self.write_closed && self.stream.wants_to_send(&self.protocol)
    }

    /// Writes one batch, with a `sendmsg` that neither blocks nor raises SIGPIPE.
    pub(super) fn send(&mut self) -> Result<()> {
        self.stream.fill(&mut self.protocol)?;
        let mut slices = Slices::default();
        self.stream.gather(&self.protocol, &mut slices);
        if !slices.is_empty() {
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            let outcome = SockRef::from(&*self.socket).send_vectored_with_flags(&slices, flags);
            self.on_sent(outcome);
        }
        Ok(())
    }

    fn on_sent(&mut self, outcome: io::Result<usize>) {
        match &outcome {
            Ok(len) => self.stream.on_sent(&mut self.protocol, *len),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.blocked = true,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // What the peer sent before it left is still to be read. If the reading side sees
            // nothing wrong, the peer misses the heartbeats and closes.
            Err(_) => self.write_closed = true,
        }
        if let Some(bytes) = self.pacer.wrote(outcome.unwrap_or(0), self.blocked, Instant::now()) {
            self.queue_at_most(bytes);
        }
    }

    /// Closes the sending side if everything is written. The reading side stays open until the peer
    /// closes: closing with bytes unread would reset the connection, and could discard what was sent.
    pub(super) fn finish_writing(&mut self) {
        if !self.write_closed && !self.stream.wants_to_send(&self.protocol) {
            let _ = self.socket.shutdown(Shutdown::Write);
            self.write_closed = true;
        }
    }

    /// Tries once to tell the peer `reason`, which spares it its timeout, and shuts the socket down.
    /// That completes whatever the driver has in flight.
    pub(super) fn abort(&mut self, reason: &str) {
        self.protocol.close(reason);
        if !self.write_closed {
            let _ = self.send();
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
