//! The handshake of a peer that is not a node, with a node that has no secret.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use tidegate::Address;
use tidegate_transport::proto::handshake::{
    HELLO_BYTES, Hello, PROOF_BYTES, Purpose, Role, Status, Transcript, Welcome, choice,
};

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

pub fn read<const N: usize>(stream: &mut impl Read) -> [u8; N] {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Shakes hands up to the welcome, and returns what that says.
pub fn shake_hands(stream: &mut (impl Read + Write), role: Role) -> Status {
    let ours = hello();
    stream.write_all(&ours).unwrap();
    let theirs = read(stream);
    match role {
        Role::Dialer => {
            stream.write_all(&Transcript { dialer: ours, listener: theirs }.prove(role, b"")).unwrap();
            Welcome::decode(&read(stream), "the node").unwrap().status
        }
        Role::Listener => {
            read::<PROOF_BYTES>(stream);
            let proof = Transcript { dialer: theirs, listener: ours }.prove(role, b"");
            let welcome = Welcome { status: Status::Accepted, pid: 1, token: 0, proof };
            stream.write_all(&welcome.encode()).unwrap();
            welcome.status
        }
    }
}

/// The whole handshake over TCP, after which frames follow.
pub fn establish(stream: &mut TcpStream, role: Role) {
    assert_eq!(shake_hands(stream, role), Status::Accepted);
    stream.write_all(&[choice::KEEP]).unwrap();
    assert_eq!(read(stream), [choice::KEEP]);
}
