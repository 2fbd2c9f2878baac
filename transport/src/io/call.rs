//! Opening a socket to a node, and the dialer's side of the handshake up to the welcome.

use std::fmt::Display;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use super::greeting::{Greeting, lost, tune};
use super::local_peer::{LocalPeer, loopback_stranger};
use super::net_socket::{NetSocket, Secured};
use crate::proto::handshake::{Purpose, Role};
use crate::{Address, Error, ErrorExt, ErrorKind, NodeState, Result};

/// How long one of a name's addresses has to itself before the next is tried beside it. It is the
/// connection attempt delay that RFC 8305 recommends.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) async fn within_deadline<T>(
    node: &NodeState,
    address: &Address,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = node.config.handshake_timeout;
    let late = |_| lost(&address.to_string())(io::Error::other(format!("no handshake within {timeout:?}")));
    tokio::time::timeout(timeout, attempt).await.map_err(late)?
}

/// The addresses of `host` in the resolver's order, but with the two families taking turns.
pub(super) async fn look_up(address: &Address, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((host, port)).await.map_err(lost(&address.to_string()))?;
    let mut counts = [0, 0];
    let mut ranked = Vec::from_iter(found.map(|target| {
        let count = &mut counts[usize::from(target.is_ipv6())];
        *count += 1;
        (*count, target)
    }));
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, target)| target).collect())
}

/// A TCP connection whose handshake has got as far as the welcome.
pub(super) struct Called {
    pub(super) target: SocketAddr,
    pub(super) greeting: Greeting<Box<dyn NetSocket>>,
    pub(super) certificate: Option<Vec<u8>>,
}

/// Races `targets`, each with a deadline of its own. The next one starts when one fails, or has had
/// its head start. The first node that answers decides, even if it refuses.
pub(super) async fn call_first(
    node: &NodeState,
    address: &Address,
    host: &str,
    targets: &[SocketAddr],
    purpose: Purpose,
) -> Result<Called> {
    let peer = &address.to_string();
    let attempt = |&target| async move {
        let opening = async {
            let socket = open_tcp(node, peer, target).await?;
            let ends = (socket.local_addr().map_err(lost(peer))?, socket.peer_addr().map_err(lost(peer))?);
            let Secured { stream, binding, certificate } = Secured::connect(node, socket, host, peer).await?;
            let mut greeting = Greeting::new(node, stream, (Role::Dialer, purpose, 0), binding, peer)?;
            greeting.exchange().await.map(|()| (Called { target, greeting, certificate }, ends))
        };
        let (mut called, (near, far)) = within_deadline(node, address, opening).await?;
        // The listener's socket has an owner only once it is accepted, which its hello shows.
        let stranger = (node.config.is_private() && leads_to_loopback(target))
            .then(|| loopback_stranger(near, far, &node.config.allowed_users));
        let stranger = stranger.transpose().map_err(lost(peer))?.flatten();
        // The deadline starts anew. Behind a crowd, a dialer has used most of it in the listener's queue.
        match (within_deadline(node, address, called.greeting.exchange()).await, stranger) {
            // A listener that has just died has no owner either, and is worth another try. That is why even
            // a stranger is sent the proof, which without a secret tells it nothing.
            (Err(error), _) if error.kind() == ErrorKind::Unreachable => Err(error),
            (_, Some(stranger)) => Err(denied(peer, stranger.with_loopback_advice())),
            (welcomed, None) => welcomed.map(|()| called),
        }
    };
    let (mut waiting, mut running) = (targets.iter(), FuturesUnordered::new());
    let mut last_error = lost(peer)(io::Error::other("the name has no address"));
    loop {
        running.extend(waiting.next().map(attempt));
        let outcome = match waiting.len() {
            0 => running.next().await,
            _ => match select(running.next(), pin!(tokio::time::sleep(HEAD_START))).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => continue,
            },
        };
        match outcome {
            Some(Err(error)) if error.kind() == ErrorKind::Unreachable => last_error = error,
            Some(outcome) => return outcome,
            None => return Err(last_error),
        }
    }
}

async fn open_tcp(node: &NodeState, peer: &str, target: SocketAddr) -> Result<TcpStream> {
    if let Some(why) = node.config.missing_tls().filter(|_| !leads_to_loopback(target)) {
        return Err(denied(peer, why));
    }
    let socket =
        if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.map_err(lost(peer))?;
    tune(&socket2::SockRef::from(&socket), &node.config)?;
    // Dialing a closed port of this host can pick that very port to dial from, and connect the socket
    // to itself. That is refused below, and this option lets the producer bind the port meanwhile.
    let _ = socket.set_reuseaddr(true);
    let stream = socket.connect(target).await.map_err(lost(peer))?;
    if stream.local_addr().is_ok_and(|from| from == target) {
        return Err(lost(peer)(io::ErrorKind::ConnectionRefused.into()));
    }
    Ok(stream)
}

/// Whether a connection to `target` stays on loopback, as one to the wildcard address does too.
fn leads_to_loopback(target: SocketAddr) -> bool {
    let ip = target.ip().to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}

fn denied(peer: &str, why: impl Display) -> Error {
    Error::new(ErrorKind::Denied, format!("cannot use {peer}: {why}"))
}

/// Connects to the Unix socket at `address`, checks the listener's user, and goes as far as the welcome.
/// The user knows the listener as `known_as`.
pub(super) async fn call_unix(
    node: &NodeState,
    [address, known_as]: [&Address; 2],
    purpose: Purpose,
    token: u128,
) -> Result<(Greeting<UnixStream>, LocalPeer)> {
    let (peer, path) = (address.to_string(), address.socket_path().unwrap_or_default());
    let stream = UnixStream::connect(path).await.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            denied(&peer, format!("{error}; check the socket file's owner and mode"))
        }
        _ => lost(&peer)(error),
    })?;
    let process = LocalPeer::of(&stream, &node.config).map_err(lost(&peer))?;
    if let Some(why) = &process.refusal {
        return Err(denied(&peer, why));
    }
    let mut greeting =
        Greeting::new(node, stream, (Role::Dialer, purpose, token), None, &known_as.to_string())?;
    greeting.exchange().await?;
    greeting.exchange().await.map(|()| (greeting, process))
}
