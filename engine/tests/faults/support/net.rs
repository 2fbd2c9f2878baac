//! Ports that outlive their listeners, and a client that is not a node.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tidegate::Address;
use tidegate_transport::proto::handshake::{
    HELLO_BYTES, Hello, PROOF_BYTES, Purpose, Role, Status, Transcript, WELCOME_BYTES, Welcome, choice,
};

use crate::common::{Via, unique_shm};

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

pub fn socket_of(address: &Address) -> SocketAddr {
    address.to_string().trim_start_matches("tcp://").parse().unwrap()
}

/// A hello such as a node without a secret sends.
pub fn hello() -> [u8; HELLO_BYTES] {
    let hello = Hello {
        purpose: Purpose::Channels,
        connections: 0,
        has_secret: false,
        liveness_timeout: Duration::from_secs(86_400),
        incarnation: fastrand::u128(..),
        nonce: [0; 32],
        token: 0,
    };
    hello.encode()
}

/// Shakes hands with a node that has no secret, up to its welcome.
pub fn shake_hands(stream: &mut (impl Read + Write)) -> Status {
    let mut transcript = Transcript { dialer: hello(), listener: [0; HELLO_BYTES] };
    let mut welcome = [0; WELCOME_BYTES];
    stream.write_all(&transcript.dialer).unwrap();
    stream.read_exact(&mut transcript.listener).unwrap();
    stream.write_all(&transcript.prove(Role::Dialer, b"")).unwrap();
    stream.read_exact(&mut welcome).unwrap();
    Welcome::decode(&welcome, "the node").unwrap().status
}

/// The whole of a listener's handshake, with a node that has no secret.
pub fn welcome(stream: &mut TcpStream) {
    let mut transcript = Transcript { dialer: [0; HELLO_BYTES], listener: hello() };
    stream.read_exact(&mut transcript.dialer).unwrap();
    let proof = transcript.prove(Role::Listener, b"");
    let welcome = Welcome { status: Status::Accepted, pid: 0, token: 0, proof };
    stream.write_all(&[&transcript.listener[..], &welcome.encode(), &[choice::KEEP]].concat()).unwrap();
    stream.read_exact(&mut [0; PROOF_BYTES + 1]).unwrap();
}

/// What comes until the other end closes or resets.
pub fn read_until_closed(stream: &mut impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    bytes
}
