//! How an I/O loop's reads and writes reach the kernel.

use std::io;

use super::io_loop::IoLoop;
use crate::proto::control::ConnectionId;

/// No call waits for a socket, and none leaves a read in flight. So between two calls any thread may use the
/// sockets, with any driver. An error ends the I/O thread.
pub(super) trait IoDriver {
    /// Makes one read on each connection.
    fn read(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()>;

    /// Writes one batch on each connection that can send.
    fn send(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()>;
}

/// One system call for each read and each write. Callers always use this one.
pub(super) struct PollDriver;

impl IoDriver for PollDriver {
    fn read(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()> {
        for &id in ids {
            io_loop.read(id);
        }
        Ok(())
    }

    fn send(&mut self, io_loop: &mut IoLoop, ids: &[ConnectionId]) -> io::Result<()> {
        for &id in ids {
            io_loop.with(id, |connection| connection.send());
        }
        Ok(())
    }
}
