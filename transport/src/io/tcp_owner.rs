//! Which user owns a TCP socket of this network namespace, such as the far end of a loopback connection.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};

use super::sock_diag::{self, Scope};

#[derive(Debug, PartialEq)]
pub(super) struct TcpOwner {
    pub(super) uid: u32,
    pub(super) inode: u64,
}

impl TcpOwner {
    /// The owner of the socket at `at` that is connected to `to`. `None` if no process holds such a socket.
    pub(super) fn of(at: SocketAddr, to: SocketAddr) -> io::Result<Option<Self>> {
        let [at, to] = [at, to].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        // Sandboxes often forbid netlink. The tables say the same, but list every socket to do so.
        Self::from_netlink(at, to).or_else(|_| Self::from_tables(at, to))
    }

    /// A socket that was closed, or is not accepted yet, has no inode, and may show as root's.
    fn if_held(self) -> Option<Self> {
        (self.inode != 0).then_some(self)
    }

    fn from_netlink(at: SocketAddr, to: SocketAddr) -> io::Result<Option<Self>> {
        let socket_id = SocketId {
            source_address: at.ip(),
            source_port: at.port(),
            destination_address: to.ip(),
            destination_port: to.port(),
            interface_id: 0,
            // This value matches any cookie.
            cookie: [0xff; 8],
        };
        let request = SockDiagMessage::InetRequest(InetRequest {
            family: if at.is_ipv4() { AF_INET } else { AF_INET6 },
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id,
        });
        let Some(SockDiagMessage::InetResponse(answer)) = sock_diag::ask(request, Scope::One)?.pop() else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        // Without such a connection, the kernel answers with whatever listens on that port.
        let socket = answer.header;
        Ok(Self { uid: socket.uid, inode: socket.inode.into() }
            .if_held()
            .filter(|_| socket.state != TCP_LISTEN))
    }

    fn from_tables(at: SocketAddr, to: SocketAddr) -> io::Result<Option<Self>> {
        // An IPv6 socket can be one end of an IPv4 connection.
        let as_ipv6 = |end: SocketAddr| match end {
            SocketAddr::V4(end) => (end.ip().to_ipv6_mapped(), end.port()).into(),
            SocketAddr::V6(_) => end,
        };
        if at.is_ipv4()
            && let Some(owner) = Self::from_table("tcp", [at, to])?
        {
            return Ok(Some(owner));
        }
        Self::from_table("tcp6", [at, to].map(as_ipv6))
    }

    fn from_table(name: &str, ends: [SocketAddr; 2]) -> io::Result<Option<Self>> {
        let ends = ends.map(|end| {
            let address = octets(end.ip());
            let words = address.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
            format!("{}:{:04X}", String::from_iter(words), end.port())
        });
        for line in BufReader::new(File::open(format!("/proc/thread-self/net/{name}"))?).lines() {
            if let [_, at, to, _, _, _, _, uid, _, inode, ..] = Vec::from_iter(line?.split_whitespace())[..]
                && [at, to] == ends
                && let (Ok(uid), Ok(inode)) = (uid.parse(), inode.parse())
            {
                return Ok(Self { uid, inode }.if_held());
            }
        }
        Ok(None)
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_connected_socket_that_a_process_holds_has_an_owner() {
        let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
        let hosts = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")];
        for (bound, dialed) in hosts.into_iter().take(if has_ipv6 { 3 } else { 1 }) {
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let near = listener.local_addr().unwrap();
            let client = TcpStream::connect((dialed, near.port())).unwrap();
            let (_server, far) = listener.accept().unwrap();
            let owners =
                |at, to| [TcpOwner::from_netlink(at, to).unwrap(), TcpOwner::from_tables(at, to).unwrap()];

            let inode = nix::sys::stat::fstat(&client).unwrap().st_ino;
            let own = || Some(TcpOwner { uid: nix::unistd::geteuid().as_raw(), inode });
            assert_eq!(owners(far, near), [own(), own()], "{dialed}");
            assert_eq!(
                owners(near, SocketAddr::new(far.ip(), 1)),
                [None, None],
                "the listener, for {dialed}"
            );
            drop(client);
            assert_eq!(owners(far, near), [None, None], "closed, for {dialed}");
        }
    }
}
