//! The layer between a connection's frames and its socket.

use super::{Connection, Slices};
use crate::Result;

/// Turns a [`Connection`]'s frames into the bytes that go to the socket. It does no I/O, so a driver
/// is free to write many streams with one system call.
pub trait Stream: Send {
    /// Whether [`Stream::gather`] may have something after a [`Stream::fill`].
    fn wants_to_send(&self, connection: &Connection) -> bool;

    /// Prepares the next write.
    fn fill(&mut self, connection: &mut Connection) -> Result<()>;

    /// Adds the bytes of the next write to `slices`.
    fn gather<'a>(&'a self, connection: &'a Connection, slices: &mut Slices<'a>);

    /// The socket has copied the first `len` bytes of those.
    fn on_sent(&mut self, connection: &mut Connection, len: usize);
}

/// Sends frames as they are, straight from the pool.
pub struct PlainStream;

impl Stream for PlainStream {
    fn wants_to_send(&self, connection: &Connection) -> bool {
        connection.wants_to_send()
    }

    fn fill(&mut self, connection: &mut Connection) -> Result<()> {
        connection.fill_batch()
    }

    fn gather<'a>(&'a self, connection: &'a Connection, slices: &mut Slices<'a>) {
        connection.to_transmit(slices);
    }

    fn on_sent(&mut self, connection: &mut Connection, len: usize) {
        connection.on_written(len);
        connection.on_reusable(len);
    }
}
