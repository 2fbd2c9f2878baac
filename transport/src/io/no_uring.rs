//! Stands in for the io_uring driver where tokio-uring does not compile, which is without glibc.

use std::io;

use super::io_loop::IoLoop;

pub(super) const IS_BUILT: bool = false;

fn unsupported() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "only builds for glibc include it")
}

pub(super) fn probe() -> io::Result<()> {
    Err(unsupported())
}

pub(super) enum UringRuntime {}

impl UringRuntime {
    pub(super) fn new() -> io::Result<Self> {
        Err(unsupported())
    }

    pub(super) fn run(self, _: IoLoop) -> io::Result<()> {
        match self {}
    }
}
