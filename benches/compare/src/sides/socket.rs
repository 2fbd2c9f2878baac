//! The limit of TCP: plain system calls on one socket, a batch to a write, and no framing.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::Options;
use crate::far_end::Child;
use crate::measure::{self, Endpoint};
use crate::work::{Checker, Record, Writer};

struct Socket<R, S> {
    stream: S,
    /// The socket beneath `stream`, if reads first spin on its readiness.
    polled: Option<TcpStream>,
    outgoing: Vec<R>,
    incoming: Vec<R>,
    /// The start of a record whose rest is still to come.
    incoming_bytes: usize,
}

impl<R: Record, S> Socket<R, S> {
    fn new(socket: TcpStream, wrap: impl FnOnce(TcpStream) -> Result<S>, options: &Options) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(options.busy_poll)?;
        Ok(Self {
            polled: options.readiness.then(|| socket.try_clone()).transpose()?,
            stream: wrap(socket)?,
            outgoing: vec![R::zeroed(); options.batch_records()],
            incoming: vec![R::zeroed(); options.batch_records()],
            incoming_bytes: 0,
        })
    }
}

/// The bytes that a read or a write moved: none, if a polled socket was not ready.
fn moved(result: std::io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the other end closed the connection"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}

impl<R: Record, S: Read + Write> Endpoint for Socket<R, S> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        writer.fill_all(&mut self.outgoing[..count]);
        let mut rest: &[u8] = cast_slice(&self.outgoing[..count]);
        while !rest.is_empty() {
            rest = &rest[moved(self.stream.write(rest))?..];
        }
        Ok(self.stream.flush()?)
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        while self.incoming_bytes < size_of::<R>() {
            while let Some(socket) = &self.polled
                && poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? == 0
            {
            }
            let room = &mut cast_slice_mut(&mut self.incoming)[self.incoming_bytes..];
            self.incoming_bytes += moved(self.stream.read(room))?;
        }
        let whole = self.incoming_bytes / size_of::<R>();
        checker.check_all(&self.incoming[..whole]);
        let partial = whole * size_of::<R>()..self.incoming_bytes;
        self.incoming_bytes = partial.len();
        cast_slice_mut::<R, u8>(&mut self.incoming).copy_within(partial, 0);
        Ok(())
    }
}

/// `near` and `far` make each end's stream of its socket.
pub fn run<R: Record, Near: Read + Write, Far: Read + Write>(
    options: &Options,
    near: impl FnOnce(TcpStream) -> Result<Near>,
    far: impl FnOnce(TcpStream) -> Result<Far>,
) -> Result<Value> {
    let listener = TcpListener::bind((options.listen, 0))?;
    let address = listener.local_addr()?;
    let far = Child::fork(|| {
        if let Some(path) = &options.far_namespace {
            setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?;
        }
        measure::far(options, Socket::<R, _>::new(TcpStream::connect(address)?, far, options)?)
    })?;
    let mut end = Socket::<R, _>::new(listener.accept()?.0, near, options)?;
    let report = measure::near(options, &mut end);
    // First, or it would complain of the closed connection.
    drop(far);
    report
}
