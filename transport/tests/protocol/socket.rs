//! One end of a simulated TCP connection. Its user decides when bytes move, and how many.

use std::collections::VecDeque;
use std::io::Read;
use std::time::Instant;

use tidegate_transport::proto::message::Message;
use tidegate_transport::proto::{Connection, RecvBuffer, Slices};
use tidegate_transport::{Result, SlabPool};

use crate::parts::gathered;

pub struct Socket {
    pub buffer: RecvBuffer,
    incoming: VecDeque<u8>,
    capacity_bytes: usize,
    /// Written bytes that the "kernel" still reads from the pool, as in a send without a copy.
    lent_bytes: usize,
    delays_reuse: bool,
}

impl Socket {
    pub fn new(capacity_bytes: usize, delays_reuse: bool) -> Self {
        let (buffer, incoming) = Default::default();
        Self { buffer, incoming, capacity_bytes, lent_bytes: 0, delays_reuse }
    }

    pub fn unbounded() -> Self {
        Self::new(usize::MAX, false)
    }

    pub fn unread_bytes(&self) -> usize {
        self.incoming.len()
    }

    /// Writes up to `most_bytes` to `peer`, and gives as many written bytes back. False if there was nothing to do.
    pub fn send(&mut self, connection: &mut Connection, peer: &mut Self, most_bytes: usize) -> bool {
        let reusable_bytes = self.lent_bytes.min(most_bytes);
        connection.on_reusable(reusable_bytes);
        self.lent_bytes -= reusable_bytes;
        if !connection.wants_to_send() {
            return reusable_bytes > 0;
        }
        connection.fill_batch().unwrap();
        let mut slices = Slices::default();
        connection.to_transmit(&mut slices);
        let bytes = gathered(&slices, most_bytes.min(peer.capacity_bytes - peer.incoming.len()));
        let blocked = bytes.is_empty() && !slices.is_empty();
        drop(slices);
        peer.incoming.extend(&bytes);
        connection.on_written(bytes.len());
        if self.delays_reuse {
            self.lent_bytes += bytes.len();
        } else {
            connection.on_reusable(bytes.len());
        }
        !blocked || reusable_bytes > 0
    }

    /// Makes one read of up to `most_bytes`, and returns its length.
    pub fn receive(
        &mut self,
        connection: &mut Connection,
        slabs: Option<&mut SlabPool>,
        now: Instant,
        most_bytes: usize,
        mut on_message: impl FnMut(Message),
    ) -> Result<usize> {
        let (space, _) = self.buffer.space(slabs);
        let len = space.len().min(most_bytes).min(self.incoming.len());
        assert!(len > 0, "the receive buffer has no space");
        self.incoming.read_exact(&mut space[..len]).unwrap();
        self.buffer.filled(len);
        connection.receive(&mut self.buffer, now, |message, _| {
            on_message(message);
            Ok(())
        })?;
        Ok(len)
    }

    /// Gives `connection` bytes that the test has made up, in one read.
    pub fn deliver(&mut self, connection: &mut Connection, bytes: &[u8]) -> Result<()> {
        self.incoming.extend(bytes);
        assert_eq!(self.receive(connection, None, Instant::now(), usize::MAX, drop)?, bytes.len());
        Ok(())
    }
}
