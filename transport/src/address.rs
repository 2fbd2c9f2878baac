//! Where a node is.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::{Error, ErrorExt, ErrorKind, Result};

/// What a `sockaddr_un` holds, less its terminator.
const SOCKET_NAME_BYTES: usize = 107;
const HOST_NAME_BYTES: usize = 253;
const INTERFACE_NAME_BYTES: usize = 15;
const NAME_PREFIX: &str = "tidegate/";
/// Every observable node listens on `shm://node/PID/ID`.
pub(crate) const NODE_PREFIX: &str = "node/";

/// The address of a node.
///
/// | Form | Meaning |
/// | --- | --- |
/// | `HOST:PORT` | Shared memory if that node is on this host and can be mapped, else TCP |
/// | `:PORT`, `PORT` | The same, with the host 127.0.0.1 |
/// | `tcp://HOST:PORT` | Always TCP. Host names, `[::1]` and `[fe80::1%eth0]` work |
/// | `shm://NAME` | Shared memory, found through an abstract Unix socket |
/// | `shm:///PATH` | Shared memory, found through a socket file |
/// | `peer://ID` | A node that has connected to this one. `Node::connect` gives this address |
///
/// ```
/// # use tidegate_transport::Address;
/// let address: Address = "worker-3:7400".parse()?;
/// assert_eq!(address.tcp_only().to_string(), "tcp://worker-3:7400");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) AddressKind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AddressKind {
    ThisNode,
    Net {
        host: String,
        port: u16,
        tcp_only: bool,
    },
    Name(String),
    Path(PathBuf),
    /// The node of this incarnation, on the connections that it has to this one.
    Peer(u128),
}

impl Address {
    /// The node that opens the gate, for channels between its threads. It needs no listener.
    pub fn this_node() -> Self {
        Self(AddressKind::ThisNode)
    }

    /// The `tcp://` form of a `HOST:PORT` address. Any other address stays as it is.
    #[must_use]
    pub fn tcp_only(&self) -> Self {
        match self.0.clone() {
            AddressKind::Net { host, port, .. } => Self(AddressKind::Net { host, port, tcp_only: true }),
            place => Self(place),
        }
    }

    pub(crate) fn bound(socket: SocketAddr, tcp_only: bool) -> Self {
        let host = match socket {
            SocketAddr::V6(socket) if socket.scope_id() != 0 => {
                format!("{}%{}", socket.ip(), socket.scope_id())
            }
            _ => socket.ip().to_string(),
        };
        Self(AddressKind::Net { host, port: socket.port(), tcp_only })
    }

    pub(crate) fn of_node(pid: u32, id: u128) -> Self {
        Self(AddressKind::Name(format!("{NODE_PREFIX}{pid}/{id:032x}")))
    }

    /// Whether it can come to stand for another node while the old one still runs, as a host name or
    /// a path can.
    pub(crate) fn can_move(&self) -> bool {
        match &self.0 {
            AddressKind::Net { host, .. } => host.parse::<std::net::IpAddr>().is_err(),
            AddressKind::Path(_) => true,
            AddressKind::ThisNode | AddressKind::Name(_) | AddressKind::Peer(_) => false,
        }
    }

    /// The path of its Unix socket, where a leading NUL stands for the abstract namespace.
    pub(crate) fn socket_path(&self) -> Option<PathBuf> {
        match &self.0 {
            AddressKind::Name(name) => Some(format!("\0{NAME_PREFIX}{name}").into()),
            AddressKind::Path(path) => Some(path.clone()),
            AddressKind::ThisNode | AddressKind::Net { .. } | AddressKind::Peer(_) => None,
        }
    }

    /// The address and the process of the node whose own abstract socket is called `name`.
    pub(crate) fn from_abstract_name(name: &str) -> Option<(Self, u32)> {
        let name = name.strip_prefix(NAME_PREFIX)?;
        let pid = name.strip_prefix(NODE_PREFIX)?.split_once('/')?.0.parse().ok()?;
        Some((Self(AddressKind::Name(name.to_owned())), pid))
    }
}

fn parse(text: &str) -> Result<AddressKind, &'static str> {
    if let Some(name) = text.strip_prefix("shm://") {
        let is_path = name.starts_with('/');
        return match name.len() + if is_path { 0 } else { NAME_PREFIX.len() } {
            _ if name.is_empty() || name.contains('\0') => Err("it needs a name"),
            len if len > SOCKET_NAME_BYTES => Err("a name has at most 98 bytes, and a path 107"),
            _ if is_path => Ok(AddressKind::Path(name.into())),
            _ => Ok(AddressKind::Name(name.into())),
        };
    }
    if let Some(id) = text.strip_prefix("peer://") {
        return u128::from_str_radix(id, 16)
            .map(AddressKind::Peer)
            .map_err(|_| "its id is not a hexadecimal number");
    }
    let (rest, tcp_only) = text.strip_prefix("tcp://").map_or((text, false), |rest| (rest, true));
    if rest.contains("://") {
        return Err("its scheme is unknown");
    }
    let is_port = !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_digit());
    let (host, port) = rest.rsplit_once(':').or(is_port.then_some(("", rest))).ok_or("it has no port")?;
    let port = port.parse().map_err(|_| "its port is not a number from 0 to 65535")?;
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => parse_ipv6(inner)?,
        None if host.contains(':') => return Err("an IPv6 address goes in brackets"),
        None if host.is_empty() => Ipv4Addr::LOCALHOST.to_string(),
        None if !is_name(host, HOST_NAME_BYTES) => {
            return Err("its host is not a name or an IP address");
        }
        None => host.to_owned(),
    };
    Ok(AddressKind::Net { host, port, tcp_only })
}

/// An IPv6 address, and after a `%` its zone: the name or the number of a network interface.
fn parse_ipv6(text: &str) -> Result<String, &'static str> {
    let (ip, zone) = text.split_once('%').map_or((text, None), |(ip, zone)| (ip, Some(zone)));
    let ip = ip.parse::<Ipv6Addr>().map_err(|_| "its IPv6 address is malformed")?;
    match zone {
        None => Ok(ip.to_string()),
        Some(zone) if is_name(zone, INTERFACE_NAME_BYTES) => Ok(format!("{ip}%{zone}")),
        Some(_) => Err("its zone is not the name or the number of an interface"),
    }
}

fn is_name(text: &str, max_bytes: usize) -> bool {
    (1..=max_bytes).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map(Self).map_err(|fault| {
            let forms = "HOST:PORT, tcp://HOST:PORT, shm://NAME or shm:///PATH";
            Error::new(
                ErrorKind::InvalidAddress,
                format!("malformed address \"{text}\": {fault}; use {forms}"),
            )
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            AddressKind::ThisNode => f.write_str("this node"),
            AddressKind::Net { host, port, tcp_only } => {
                let scheme = if *tcp_only { "tcp://" } else { "" };
                if host.contains(':') {
                    write!(f, "{scheme}[{host}]:{port}")
                } else {
                    write!(f, "{scheme}{host}:{port}")
                }
            }
            AddressKind::Name(name) => write!(f, "shm://{name}"),
            AddressKind::Path(path) => write!(f, "shm://{}", path.display()),
            AddressKind::Peer(incarnation) => write!(f, "peer://{incarnation:032x}"),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.to_string()).finish()
    }
}

/// An [`Address`], or its text.
pub trait ToAddress {
    /// The address, or why the text is not one.
    fn to_address(&self) -> Result<Address>;
}

impl ToAddress for Address {
    fn to_address(&self) -> Result<Address> {
        Ok(self.clone())
    }
}

impl ToAddress for str {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for String {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for SocketAddr {
    fn to_address(&self) -> Result<Address> {
        Ok(Address::bound(*self, false))
    }
}

impl<T: ToAddress + ?Sized> ToAddress for &T {
    fn to_address(&self) -> Result<Address> {
        (**self).to_address()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        for text in [
            "localhost:80",
            "tcp://127.0.0.1:0",
            "tcp://[::1]:7400",
            "[fe80::1%eth0]:1",
            "shm://a b",
            "shm:///run/x",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_port_alone_means_loopback() {
        for (text, meant) in
            [("7400", "127.0.0.1:7400"), (":0", "127.0.0.1:0"), ("tcp://:80", "tcp://127.0.0.1:80")]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_malformed_address_names_its_fault() {
        let long = format!("shm://{}", "n".repeat(99));
        let cases = [
            ("", "no port"),
            ("host", "no port"),
            ("65536", "port is not"),
            ("peer://node", "hexadecimal"),
            ("host:65536", "port is not"),
            ("::1:80", "brackets"),
            ("[zz]:80", "IPv6"),
            ("[fe80::1%]:80", "zone"),
            ("a b:80", "host is not"),
            ("udp://host:80", "scheme"),
            ("shm://", "needs a name"),
            (&long, "at most 98"),
        ];
        for (text, fault) in cases {
            let error = text.parse::<Address>().unwrap_err();
            assert!(error.to_string().contains(fault), "{text}: {error}");
        }
    }
}
