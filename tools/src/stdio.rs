//! Standard input and output, in whatever mode another program has left them.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::failure::Exit;

/// Waits where a non-blocking descriptor would refuse. The mode itself is shared with other
/// processes, so it is left as it is.
pub struct Blocking<T>(pub T);

impl<T: AsFd> Blocking<T> {
    fn retry(
        &mut self,
        ready: PollFlags,
        mut call: impl FnMut(&mut T) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&mut self.0) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    match poll(&mut [PollFd::new(self.0.as_fd(), ready)], PollTimeout::NONE) {
                        Ok(_) | Err(Errno::EINTR) => {}
                        Err(error) => return Err(error.into()),
                    }
                }
                outcome => return outcome,
            }
        }
    }
}

impl<T: AsFd + Read> Read for Blocking<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLIN, |file| file.read(buffer))
    }
}

impl<T: AsFd + Write> Write for Blocking<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLOUT, |file| file.write(bytes))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.retry(PollFlags::POLLOUT, |file| file.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The descriptor without the standard library's buffer, which would split each write at its last newline.
fn unbuffered(fd: BorrowedFd<'_>) -> io::Result<Blocking<File>> {
    Ok(Blocking(fd.try_clone_to_owned()?.into()))
}

pub fn input() -> Result<Blocking<File>> {
    unbuffered(io::stdin().as_fd()).context("cannot read standard input")
}

pub fn output() -> Result<Blocking<File>> {
    unbuffered(io::stdout().as_fd()).map_err(write_failed)
}

/// The error for a failed write to standard output.
#[cold]
pub fn write_failed(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::BrokenPipe => Exit::OutputClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

pub fn print(text: &str) -> Result<()> {
    output()?.write_all(text.as_bytes()).map_err(write_failed)
}
