//! One attempt to reach an address, and the dialer's side of the handshake.

use std::cell::RefCell;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use super::greeting::{AsyncSocket, Greeting, cannot_set_up, lost, tune};
use super::local_peer::LocalPeer;
use super::mailbox::{Established, PeerSocket};
use super::tasks::TaskContext;
use crate::address::Place;
use crate::proto::control::{ConnectionId, THIS_NODE};
use crate::proto::handshake::{Hello, Purpose, Role, Transcript, WELCOME_BYTES, Welcome, choice};
use crate::{Address, Error, ErrorExt, ErrorKind, NodeState, Result, Transport, limits};

/// How long one of a name's addresses has to itself before the next is tried beside it. It is the
/// connection attempt delay that RFC 8305 recommends.
const HEAD_START: Duration = Duration::from_millis(250);

/// What a host name or a path stood for when it was dialed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Endpoint {
    Net(SocketAddr),
    /// A socket file's device and inode.
    File(u64, u64),
}

/// Makes the connections that the state machine asks for.
pub(super) struct Connector {
    context: Rc<TaskContext>,
    /// A name is looked up for each new gate. If it still stands for the same, its connection is reused.
    known: RefCell<HashMap<(Address, Endpoint), ConnectionId>>,
}

impl Connector {
    pub(super) fn new(context: Rc<TaskContext>) -> Rc<Self> {
        Rc::new(Self { context, known: RefCell::default() })
    }

    /// The connection that leads to `address`. An error of kind `Unreachable` is worth another try.
    pub(super) async fn connect(&self, address: &Address) -> Result<ConnectionId> {
        let node = &self.context.node;
        let (endpoint, id) = match &address.0 {
            Place::ThisNode => return Ok(THIS_NODE),
            Place::Net { host, port, tcp_only } => {
                let targets = match look_up(address, host, *port).await {
                    Ok(targets) => targets,
                    // A failing resolver does not cut off a peer that is connected.
                    Err(error) => return self.known(address, |_| true).ok_or(error),
                };
                let is_current =
                    |endpoint| matches!(endpoint, Endpoint::Net(target) if targets.contains(&target));
                if let Some(id) = self.known(address, is_current) {
                    return Ok(id);
                }
                let purpose = if *tcp_only { Purpose::Channels } else { Purpose::Upgrade };
                let called = call_first(node, address, &targets, purpose).await?;
                let target = called.target;
                (
                    Some(Endpoint::Net(target)),
                    within_deadline(node, address, self.finish_tcp(called, address)).await?,
                )
            }
            Place::Name(_) => {
                (None, within_deadline(node, address, self.connect_unix(address, address, 0)).await?)
            }
            Place::Path(path) => {
                let file = path.metadata().ok().map(|file| Endpoint::File(file.dev(), file.ino()));
                if let Some(id) = self.known(address, |endpoint| file.is_none_or(|file| file == endpoint)) {
                    return Ok(id);
                }
                (file, within_deadline(node, address, self.connect_unix(address, address, 0)).await?)
            }
        };
        let (mut known, up) = (self.known.borrow_mut(), self.context.connections.borrow());
        known.retain(|_, id| up.contains(id));
        known.extend(endpoint.map(|endpoint| ((address.clone(), endpoint), id)));
        Ok(id)
    }

    /// The newest connection that is up, and that `address` led to through an endpoint that is `current`.
    fn known(&self, address: &Address, current: impl Fn(Endpoint) -> bool) -> Option<ConnectionId> {
        let (known, up) = (self.known.borrow(), self.context.connections.borrow());
        let usable = known
            .iter()
            .filter(|((name, endpoint), id)| name == address && current(*endpoint) && up.contains(id));
        usable.map(|(_, id)| *id).max()
    }

    /// Connects to the Unix socket at `socket`, which the user knows as `address`.
    async fn connect_unix(&self, socket: &Address, address: &Address, token: u128) -> Result<ConnectionId> {
        let node = &self.context.node;
        let (mut stream, process) = open_unix(node, socket).await?;
        let (hello, _) = call(node, &mut stream, &address.to_string(), Purpose::Channels, token).await?;
        if hello.incarnation == node.incarnation {
            return Ok(THIS_NODE);
        }
        let name = format!("{address} ({})", process.name(Some(hello.incarnation)));
        let (id, peer) = (node.new_id(), hello.peer(name, Transport::Shm));
        let socket = PeerSocket::Unix(stream.into_std().map_err(cannot_set_up)?);
        self.context.establish(Established { id, socket, peer, accepted: false }).await.map(|()| id)
    }

    /// The last step of a TCP handshake: moves to shared memory, keeps the connection, or settles for
    /// the one that exists.
    async fn finish_tcp(&self, called: Called, address: &Address) -> Result<ConnectionId> {
        let (Called { mut stream, hello, welcome, .. }, name) = (called, address.to_string());
        if welcome.token != 0 {
            match self
                .connect_unix(&Address::of_node(welcome.pid, hello.incarnation), address, welcome.token)
                .await
            {
                Ok(id) => {
                    let _ = stream.write_u8(choice::DROP).await;
                    return Ok(id);
                }
                Err(error) => log!(DEBUG, "{address} stays on TCP: {error}"),
            }
        }
        let reservation = self.context.reserve(hello.incarnation);
        stream.write_u8(choice::of(reservation.is_some())).await.map_err(lost(&name))?;
        let kept = stream.read_u8().await.map_err(lost(&name))? == choice::KEEP;
        if let Some(reservation) = reservation.filter(|_| kept) {
            let (id, peer) = (reservation.id, hello.peer(name, Transport::Tcp));
            let socket = PeerSocket::Tcp(stream.into_std().map_err(cannot_set_up)?, hello.liveness_timeout);
            return self
                .context
                .establish(Established { id, socket, peer, accepted: false })
                .await
                .map(|()| id);
        }
        let existing = self.context.peers.borrow().find(hello.incarnation);
        existing.ok_or_else(|| {
            lost(&name)(io::Error::other("an earlier connection to it is still opening or closing"))
        })
    }
}

/// What the node at `address` says of itself.
pub(super) async fn inspect(node: &NodeState, address: &Address) -> Result<Vec<u8>> {
    async fn fetch(mut stream: impl AsyncSocket, peer: &str) -> Result<Vec<u8>> {
        let len = stream.read_u64_le().await.map_err(lost(peer))?;
        if len > limits::SNAPSHOT_BYTES as u64 {
            return Err(Error::protocol(peer, "its snapshot is over the size limit"));
        }
        let mut body = Vec::new();
        stream.take(len).read_to_end(&mut body).await.map(|_| body).map_err(lost(peer))
    }
    let peer = address.to_string();
    within_deadline(node, address, async {
        match &address.0 {
            Place::ThisNode => Ok((node.describe)(node.report())),
            Place::Net { host, port, .. } => {
                let targets = look_up(address, host, *port).await?;
                fetch(call_first(node, address, &targets, Purpose::Inspect).await?.stream, &peer).await
            }
            Place::Name(_) | Place::Path(_) => {
                let (mut stream, _) = open_unix(node, address).await?;
                call(node, &mut stream, &peer, Purpose::Inspect, 0).await?;
                fetch(stream, &peer).await
            }
        }
    })
    .await
}

async fn within_deadline<T>(
    node: &NodeState,
    address: &Address,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timeout = node.config.handshake_timeout;
    let late = |_| lost(&address.to_string())(io::Error::other(format!("no handshake within {timeout:?}")));
    tokio::time::timeout(timeout, attempt).await.map_err(late)?
}

/// The addresses of `host` in the resolver's order, but with the two families taking turns.
async fn look_up(address: &Address, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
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
struct Called {
    target: SocketAddr,
    stream: TcpStream,
    hello: Hello,
    welcome: Welcome,
}

/// Races `targets`, each with a deadline of its own. The next one starts when one fails, or has had
/// its head start. The first node that answers decides, even if it refuses.
async fn call_first(
    node: &NodeState,
    address: &Address,
    targets: &[SocketAddr],
    purpose: Purpose,
) -> Result<Called> {
    let peer = &address.to_string();
    let attempt = |&target| {
        within_deadline(node, address, async move {
            let mut stream = open_tcp(node, peer, target).await?;
            let (hello, mut welcome) = call(node, &mut stream, peer, purpose, 0).await?;
            if purpose != Purpose::Upgrade {
                welcome.token = 0;
            }
            Ok(Called { target, stream, hello, welcome })
        })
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

/// Connects, checks the listener's user, and also returns its process.
async fn open_unix(node: &NodeState, address: &Address) -> Result<(UnixStream, LocalPeer)> {
    let (peer, path) = (address.to_string(), address.socket_path().unwrap_or_default());
    let denied = |why| Error::new(ErrorKind::Denied, format!("cannot use {peer}: {why}"));
    let stream = UnixStream::connect(path).await.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => denied(format!("{error}; check the socket file's owner and mode")),
        _ => lost(&peer)(error),
    })?;
    let mut process = LocalPeer::of(&stream, &node.config).map_err(lost(&peer))?;
    process.refusal.take().map_or(Ok((stream, process)), |why| Err(denied(why)))
}

/// The handshake up to the welcome.
async fn call(
    node: &NodeState,
    stream: &mut impl AsyncSocket,
    peer: &str,
    purpose: Purpose,
    token: u128,
) -> Result<(Hello, Welcome)> {
    let greeting = Greeting(node);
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
