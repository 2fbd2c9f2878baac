//! Sockets, threads and time. Everything here carries out what [`proto`](crate::proto) decides.
//!
//! The [`control_thread`] runs the state machine of channels. Its tasks [`dial`], [`accept`] and serve
//! [`unix`] sockets, and report to it through the [`mailbox`]. It hands each TCP connection to an
//! [`io_thread`], which runs an [`io_loop`] under one of two drivers, [`uring`] or [`poll`].

mod accept;
mod busy_poll;
mod call;
pub(crate) mod control_thread;
mod dial;
pub(crate) mod discover;
mod greeting;
mod io_loop;
pub(crate) mod io_thread;
mod listen;
mod local_peer;
pub(crate) mod mailbox;
mod net_socket;
mod poll;
mod relay;
mod sock_diag;
mod socket_file;
mod tasks;
mod tcp;
mod tcp_owner;
#[cfg(feature = "tls")]
mod tls;
mod unix;
#[cfg_attr(not(target_env = "gnu"), path = "no_uring.rs")]
mod uring;
mod watch;

pub use local_peer::{Stranger, loopback_stranger};
pub use poll::CallerDriver;
