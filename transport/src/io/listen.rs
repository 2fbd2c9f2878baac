//! Binding the sockets that a node listens on.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

use super::greeting::tune;
use crate::address::Place;
use crate::{Address, Error, ErrorExt, ErrorKind, NodeState, Result};

/// Connections that may wait in the kernel for their turn. `net.core.somaxconn` caps it.
const BACKLOG: i32 = 4096;

pub(super) enum Listener {
    Tcp {
        socket: TcpListener,
        upgrades: bool,
    },
    /// The node's own socket takes channels only with an upgrade token.
    Unix {
        socket: UnixListener,
        needs_token: bool,
        _file: Option<SocketFile>,
    },
}

pub(super) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Binds what the node was told to listen on, and its own socket if anything needs that.
pub(super) fn bind(node: &NodeState) -> Result<(Vec<Listener>, Vec<Address>)> {
    let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
    for address in &node.config.listen {
        let Place::Net { host, port, tcp_only } = &address.0 else {
            listeners.push(bind_unix(address, false)?);
            addresses.push(address.clone());
            continue;
        };
        let refused = |error| refusal(address, &error);
        let resolved =
            (host.as_str(), *port).to_socket_addrs().map_err(refused)?.min_by_key(SocketAddr::is_ipv6);
        let resolved = resolved.ok_or_else(|| refused(io::Error::other("the name has no address")))?;
        if !resolved.ip().to_canonical().is_loopback()
            && node.config.secret.is_none()
            && !node.config.insecure
        {
            let advice = "beyond loopback it needs a shared `secret`, or `insecure` to do without";
            return Err(Error::new(ErrorKind::Listen, format!("cannot listen on {address}: {advice}")));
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
        listeners.push(Listener::Tcp { socket, upgrades: !tcp_only });
    }
    if node.config.observable
        || listeners.iter().any(|listener| matches!(listener, Listener::Tcp { upgrades: true, .. }))
    {
        listeners.push(bind_unix(&Address::of_node(std::process::id(), node.incarnation), true)?);
    }
    Ok((listeners, addresses))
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

fn bind_unix(address: &Address, needs_token: bool) -> Result<Listener> {
    let path =
        address.socket_path().ok_or_else(|| Error::invalid("a node needs no listener to reach itself"))?;
    let is_file = matches!(address.0, Place::Path(_));
    if is_file && is_stale(&path) {
        let _ = std::fs::remove_file(&path);
    }
    let socket = UnixListener::bind(&path).map_err(|error| refusal(address, &error))?;
    Ok(Listener::Unix { socket, needs_token, _file: is_file.then(|| SocketFile(path)) })
}

/// Whether `path` is a socket file that a dead process left.
fn is_stale(path: &Path) -> bool {
    let connect = || {
        Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&socket2::SockAddr::unix(path)?)
    };
    path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
        && connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
