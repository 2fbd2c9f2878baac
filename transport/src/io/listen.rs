//! Binding the sockets that a node listens on.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use socket2::{Domain, SockAddr, Socket, Type};
use tidegate_shm::CloseOnFork;
use tokio::net::{TcpListener, UnixListener};

use super::greeting::tune;
use super::socket_file::SocketFile;
use crate::address::AddressKind;
use crate::{Address, Error, ErrorExt, ErrorKind, NodeState, Result, limits};

/// All the peers that a node admits may wait in the kernel at once. `net.core.somaxconn` caps it.
const BACKLOG: i32 = limits::CONNECTIONS as i32;

pub(super) enum Listener {
    Tcp {
        socket: CloseOnFork<TcpListener>,
        upgrades: bool,
    },
    /// The node's own socket takes channels only with an upgrade token.
    Unix {
        /// It comes before the socket, because it must be dropped first.
        _file: Option<SocketFile>,
        socket: CloseOnFork<UnixListener>,
        needs_token: bool,
    },
}

/// Binds what the node was told to listen on, and its own socket if anything needs that.
pub(super) fn bind(node: &NodeState) -> Result<(Vec<Listener>, Vec<Address>)> {
    let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
    for address in &node.config.listen {
        let AddressKind::Net { host, port, tcp_only } = &address.0 else {
            listeners.push(bind_unix(node, address, false)?);
            addresses.push(address.clone());
            continue;
        };
        let refused = |error| refusal(address, &error);
        let resolved =
            (host.as_str(), *port).to_socket_addrs().map_err(refused)?.min_by_key(SocketAddr::is_ipv6);
        let resolved = resolved.ok_or_else(|| refused(io::Error::other("the name has no address")))?;
        if resolved.ip().to_canonical().is_loopback() {
            if !means_loopback(host) {
                let advice = "give the address of a network interface, or 0.0.0.0";
                let ip = resolved.ip();
                log!(WARN, "{host} stands for {ip} here, so no other host can reach {address}; {advice}");
            }
        } else if node.config.is_private() {
            let advice =
                "beyond loopback it needs a shared `secret` or certificates, or `insecure` to do without";
            return Err(Error::new(ErrorKind::Listen, format!("cannot listen on {address}: {advice}")));
        } else if let Some(why) = node.config.missing_tls() {
            return Err(Error::new(ErrorKind::Listen, format!("cannot listen on {address}: {why}")));
        }
        let socket =
            Socket::new(Domain::for_address(resolved), Type::STREAM.nonblocking(), None).map_err(refused)?;
        // Accepted sockets inherit these.
        tune(&socket, &node.config)?;
        socket
            .set_reuse_address(true)
            .and_then(|()| socket.bind(&resolved.into()))
            .and_then(|()| socket.listen(BACKLOG))
            .map_err(refused)?;
        let socket = TcpListener::from_std(socket.into()).map_err(refused)?;
        addresses.push(Address::bound(socket.local_addr().map_err(refused)?, *tcp_only));
        listeners.push(Listener::Tcp { socket: CloseOnFork::new(socket), upgrades: !tcp_only });
    }
    if node.config.observable
        || listeners.iter().any(|listener| matches!(listener, Listener::Tcp { upgrades: true, .. }))
    {
        listeners.push(bind_unix(node, &Address::of_node(std::process::id(), node.incarnation), true)?);
    }
    Ok((listeners, addresses))
}

/// Whether a user who wrote `host` expects loopback. Debian maps a host's own name to 127.0.1.1.
fn means_loopback(host: &str) -> bool {
    host.parse::<IpAddr>().is_ok() || host.to_ascii_lowercase().contains("localhost")
}

fn refusal(address: &Address, error: &io::Error) -> Error {
    match error.kind() {
        _ if error.raw_os_error() == Some(libc::EMFILE) => {
            Error::os(format_args!("listen on {address}"), error)
        }
        io::ErrorKind::AddrInUse => Error::new(
            ErrorKind::Listen,
            format!(
                "cannot listen on {address}: the address is already in use; stop what holds it, or choose another"
            ),
        ),
        _ => Error::new(ErrorKind::Listen, format!("cannot listen on {address}: {error}")),
    }.caused_by(error)
}

fn bind_unix(node: &NodeState, address: &Address, needs_token: bool) -> Result<Listener> {
    let path = address.socket_path().ok_or_else(|| match address.0 {
        AddressKind::Peer(_) => refusal(address, &io::Error::other("that form of address is only for gates")),
        _ => Error::invalid("a node needs no listener to reach itself"),
    })?;
    let listen = || {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let file = match address.0 {
            AddressKind::Path(_) => {
                Some(SocketFile::listen(&socket, &path, !node.config.allowed_users.is_empty(), BACKLOG)?)
            }
            _ => socket.bind(&SockAddr::unix(&path)?).and_then(|()| socket.listen(BACKLOG)).map(|()| None)?,
        };
        let socket = CloseOnFork::new(UnixListener::from_std(socket.into())?);
        Ok(Listener::Unix { _file: file, socket, needs_token })
    };
    listen().map_err(|error| refusal(address, &error))
}
