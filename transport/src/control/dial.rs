//! One attempt to reach an address, and the dialer's side of the handshake.

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use super::Shared;
use super::greeting::{Greeting, Stream, lost, tune};
use super::link::THIS_NODE;
use crate::address::Place;
use crate::io::ConnectionId;
use crate::node::state::NodeState;
use crate::proto::handshake::{Hello, Purpose, Role, Transcript, WELCOME_BYTES, Welcome, choice};
use crate::{Address, Error, ErrorExt, ErrorKind, Result, limits};

/// The link that leads to `address`. An error of kind `Unreachable` is worth another try.
pub(super) async fn connect(control: &Shared, address: &Address) -> Result<ConnectionId> {
    let context = control.borrow().context.clone();
    within_deadline(&context, address, async {
        match &address.0 {
            Place::ThisNode => Ok(THIS_NODE),
            Place::Net { host, port, tcp_only } => {
                let purpose = if *tcp_only { Purpose::Channels } else { Purpose::Upgrade };
                link_tcp(control, open_tcp(&context, address, host, *port).await?, address, purpose).await
            }
            Place::Name(_) | Place::Path(_) => link_unix(control, address, address, 0).await,
        }
    })
    .await
}

/// What the node at `address` says of itself.
pub(super) async fn inspect(context: &NodeState, address: &Address) -> Result<Vec<u8>> {
    async fn fetch(context: &NodeState, mut stream: impl Stream, peer: &str) -> Result<Vec<u8>> {
        call(context, &mut stream, peer, Purpose::Inspect, 0).await?;
        let len = stream.read_u64_le().await.map_err(lost(peer))?;
        if len > limits::SNAPSHOT_BYTES as u64 {
            return Err(Error::protocol(peer, "its snapshot is over the size limit"));
        }
        let mut body = Vec::new();
        stream.take(len).read_to_end(&mut body).await.map(|_| body).map_err(lost(peer))
    }
    let peer = address.to_string();
    within_deadline(context, address, async {
        match &address.0 {
            Place::ThisNode => Ok((context.describe)(context.report())),
            Place::Net { host, port, .. } => {
                fetch(context, open_tcp(context, address, host, *port).await?, &peer).await
            }
            Place::Name(_) | Place::Path(_) => {
                fetch(context, open_unix(context, address).await?.0, &peer).await
            }
        }
    })
    .await
}

async fn within_deadline<T>(
    context: &NodeState,
    address: &Address,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = context.config.handshake_timeout;
    let late = |_| lost(&address.to_string())(io::Error::other(format!("no handshake within {timeout:?}")));
    tokio::time::timeout(timeout, attempt).await.map_err(late)?
}

async fn open_tcp(context: &NodeState, address: &Address, host: &str, port: u16) -> Result<TcpStream> {
    let peer = address.to_string();
    let mut last_error = io::Error::other("the name has no address");
    for target in tokio::net::lookup_host((host, port)).await.map_err(lost(&peer))? {
        let socket = match target {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        };
        let outcome = match socket {
            Ok(socket) => {
                tune(&socket2::SockRef::from(&socket), &context.config)?;
                // A socket that meets itself, below, must not keep the producer from its port.
                let _ = socket.set_reuseaddr(true);
                socket.connect(target).await
            }
            Err(error) => Err(error),
        };
        match outcome {
            // Dialing a closed port of this host can pick that very port to dial from.
            Ok(stream) if stream.local_addr().is_ok_and(|from| from == target) => {
                last_error = io::ErrorKind::ConnectionRefused.into();
            }
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(lost(&peer)(last_error))
}

/// Connects, checks the listener's user, and also returns its process.
async fn open_unix(context: &NodeState, address: &Address) -> Result<(UnixStream, i32)> {
    let (peer, path) = (address.to_string(), address.socket_path().unwrap_or_default());
    let denied = |why| Error::new(ErrorKind::Denied, format!("cannot use {peer}: {why}"));
    let stream = UnixStream::connect(path).await.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => denied(format!("{error}; check the socket file's owner and mode")),
        _ => lost(&peer)(error),
    })?;
    let credentials = stream.peer_cred().map_err(lost(&peer))?;
    if !context.config.allows_user(credentials.uid()) {
        let uid = credentials.uid();
        return Err(denied(format!(
            "it runs as another user ({uid}); allow that with allow_user on both nodes, or use tcp://"
        )));
    }
    Ok((stream, credentials.pid().unwrap_or(0)))
}

/// The handshake up to the welcome.
async fn call(
    context: &NodeState,
    stream: &mut impl Stream,
    peer: &str,
    purpose: Purpose,
    token: u128,
) -> Result<(Hello, Welcome)> {
    let greeting = Greeting(context);
    let dialer = greeting.send(stream, peer, purpose, token).await?;
    let listener = greeting.receive(stream, peer).await?;
    let hello = greeting.check(&listener, peer)?;
    let transcript = Transcript { dialer, listener };
    stream.write_all(&transcript.prove(Role::Dialer, greeting.secret())).await.map_err(lost(peer))?;
    let mut bytes = [0; WELCOME_BYTES];
    stream.read_exact(&mut bytes).await.map_err(lost(peer))?;
    let welcome = Welcome::decode(&bytes, peer)?;
    welcome.status.check(peer)?;
    if !transcript.verify(Role::Listener, greeting.secret(), &welcome.proof) {
        return Err(Error::new(
            ErrorKind::Denied,
            format!("{peer} could not prove that it knows the shared secret"),
        ));
    }
    Ok((hello, welcome))
}

/// Links to the Unix socket at `socket`, which the user knows as `address`.
async fn link_unix(
    control: &Shared,
    socket: &Address,
    address: &Address,
    token: u128,
) -> Result<ConnectionId> {
    let context = control.borrow().context.clone();
    let (mut stream, pid) = open_unix(&context, socket).await?;
    let (hello, _) = call(&context, &mut stream, &address.to_string(), Purpose::Channels, token).await?;
    if hello.incarnation == context.incarnation {
        return Ok(THIS_NODE);
    }
    control.borrow_mut().add_unix_link(stream, format!("{address} (process {pid})").into(), false)
}

async fn link_tcp(
    control: &Shared,
    mut stream: TcpStream,
    address: &Address,
    purpose: Purpose,
) -> Result<ConnectionId> {
    let context = control.borrow().context.clone();
    let peer: Arc<str> = address.to_string().into();
    let (hello, welcome) = call(&context, &mut stream, &peer, purpose, 0).await?;
    if purpose == Purpose::Upgrade && welcome.token != 0 {
        match link_unix(control, &Address::of_node(welcome.pid, hello.incarnation), address, welcome.token)
            .await
        {
            Ok(link) => {
                let _ = stream.write_u8(choice::DROP).await;
                return Ok(link);
            }
            Err(error) => tracing::debug!("{address} stays on TCP: {error}"),
        }
    }
    let reservation = control.borrow_mut().reserve(&hello);
    let reserved = reservation.as_ref().map(|reservation| reservation.1);
    stream
        .write_u8(if reserved.is_some() { choice::KEEP } else { choice::DROP })
        .await
        .map_err(lost(&peer))?;
    let kept = stream.read_u8().await.map_err(lost(&peer))? == choice::KEEP;
    if let Some(link) = reserved.filter(|_| kept) {
        let outcome = control.borrow_mut().add_tcp_link(link, stream, &hello, peer, false);
        return outcome.map(|()| link);
    }
    drop(reservation);
    let existing = control.borrow().peers.get(&hello.incarnation).copied();
    existing.ok_or_else(|| {
        lost(&peer)(io::Error::other("an earlier connection to it is still opening or closing"))
    })
}
