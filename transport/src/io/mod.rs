//! Sockets, threads and time. Everything here carries out what [`proto`](crate::proto) decides.
//!
//! The [`control_thread`] runs the state machine of channels. Its tasks [`dial`], [`accept`] and serve
//! [`unix`] sockets, and report to it through the [`mailbox`]. It hands each TCP connection to an
//! [`io_thread`], which runs an [`io_loop`] with a [`driver`]. Callers take turns on it through the [`shared_loop`].

mod accept;
mod call;
pub(crate) mod control_thread;
mod dial;
pub(crate) mod discover;
mod driver;
mod greeting;
mod io_loop;
pub(crate) mod io_thread;
mod lease;
mod listen;
mod local_peer;
pub(crate) mod mailbox;
mod net_socket;
mod poller;
mod relay;
mod shared_loop;
mod sock_diag;
mod socket_file;
mod sockets;
mod tasks;
mod tcp;
mod tcp_owner;
#[cfg(feature = "tls")]
mod tls;
mod unix;
#[cfg(target_env = "gnu")]
mod uring;
mod watch;

use std::sync::atomic;

pub use local_peer::{Stranger, loopback_stranger};
pub use shared_loop::SharedLoop;
pub use sockets::Sockets;

/// tokio-uring compiles only with glibc.
#[cfg(not(target_env = "gnu"))]
mod uring {
    use std::io;

    pub(super) fn probe() -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "only builds for glibc include it"))
    }

    pub(super) fn open(_: &super::io_loop::IoLoop) -> io::Result<Box<dyn super::driver::IoDriver>> {
        Err(probe().expect_err("it always fails"))
    }
}
