//! The layer between a connection's frames and its socket.

use std::io::{self, IoSlice, Write};

use crate::Result;

/// Wraps a connection's frames on their way to the socket, and unwraps what comes from it. A connection
/// without a stream sends straight from the pool, and receives straight into slabs.
pub trait Stream: Send {
    /// Copies the front of `frames` in, and says how many bytes it took.
    fn wrap(&mut self, frames: &[IoSlice<'_>]) -> Result<usize>;

    /// Ends the sending side. That may leave last bytes to write.
    fn close(&mut self);

    /// Whether wrapped bytes wait for [`Stream::write_to`].
    fn has_unsent(&self) -> bool;

    /// Makes one write to `socket`.
    fn write_to(&mut self, socket: &mut dyn Write) -> io::Result<usize>;

    /// Takes bytes off the front of `received`, and writes the frames in them to the front of `frames`.
    /// Returns their length, which is 0 only when all that was received has been handed over.
    fn unwrap(&mut self, received: &mut &[u8], frames: &mut [u8]) -> Result<usize>;
}
