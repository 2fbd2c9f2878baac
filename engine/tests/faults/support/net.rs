//! Ports that outlive their listeners, and the end of a connection.

use std::io::Read;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};
use tidegate_testkit::unique_shm;

use crate::common::Via;

/// A loopback port that the kernel gives to nobody else, and that refuses connections until a node
/// listens on it.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Self(socket)
    }

    pub fn socket(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    /// An address for `via`, which is this port if it needs one.
    pub fn address(&self, via: Via) -> String {
        if Via::TCP.contains(&via) { format!("tcp://{}", self.socket()) } else { unique_shm() }
    }
}

/// What comes until the other end closes or resets.
pub fn read_until_closed(stream: &mut impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    bytes
}
