//! What the kernel knows of a node's TCP connections.
#![allow(unsafe_code)]

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;

#[derive(Default)]
pub struct TcpStats {
    /// By connection.
    open: HashMap<u64, Weak<TcpStream>>,
    closed_retransmits: u64,
}

impl TcpStats {
    pub(crate) fn add(&mut self, connection: u64, socket: &Arc<TcpStream>) {
        self.open.insert(connection, Arc::downgrade(socket));
    }

    /// Keeps the count of a connection that is about to close.
    pub(crate) fn remove(&mut self, connection: u64) {
        let socket = self.open.remove(&connection).and_then(|socket| socket.upgrade());
        self.closed_retransmits += socket.as_deref().map_or(0, retransmits);
    }

    /// The segments that were sent again, on all connections so far.
    pub fn retransmits(&self) -> u64 {
        self.closed_retransmits + self.sockets().map(|socket| retransmits(&socket)).sum::<u64>()
    }

    /// That of any open connection.
    pub fn congestion_control(&self) -> Option<String> {
        let name = socket2::SockRef::from(&self.sockets().next()?).tcp_congestion().ok()?;
        Some(String::from_utf8_lossy(name.split(|&byte| byte == 0).next()?).into_owned())
    }

    fn sockets(&self) -> impl Iterator<Item = Arc<TcpStream>> {
        self.open.values().filter_map(Weak::upgrade)
    }
}

fn retransmits(socket: &TcpStream) -> u64 {
    info(socket).tcpi_total_retrans.into()
}

/// The smoothed round trip, with the time that packets queue on their way.
pub(crate) fn round_trip(socket: &TcpStream) -> Duration {
    Duration::from_micros(info(socket).tcpi_rtt.into())
}

/// Zero where the kernel does not say.
fn info(socket: &TcpStream) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` holds only integers, so zero is a value of it. The kernel writes at most `len` bytes.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}
