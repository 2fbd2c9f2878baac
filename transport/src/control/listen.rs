//! Listening, and the listener's side of the handshake.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::Future;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::greeting::{Greeting, Stream, lost, tune};
use super::{Shared, Task, random};
use crate::address::Place;
use crate::node::state::NodeState;
use crate::proto::handshake::{Hello, PROOF_BYTES, Purpose, Role, Status, Transcript, Welcome, choice};
use crate::{Address, Error, ErrorExt, ErrorKind, Result, limits};

/// The pause after a failed `accept`. The connection stays queued, so trying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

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
pub(super) fn bind(context: &NodeState) -> Result<(Vec<Listener>, Vec<Address>)> {
    let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
    for address in &context.config.listen {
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
            && context.config.secret.is_none()
            && !context.config.insecure
        {
            let advice = "beyond loopback it needs a shared `secret`, or `insecure` to do without";
            return Err(Error::new(ErrorKind::Listen, format!("cannot listen on {address}: {advice}")));
        }
        let socket =
            Socket::new(Domain::for_address(resolved), Type::STREAM.nonblocking(), None).map_err(refused)?;
        // Accepted sockets inherit these.
        tune(&socket, &context.config)?;
        socket
            .set_reuse_address(true)
            .and_then(|()| socket.bind(&resolved.into()))
            .and_then(|()| socket.listen(1024))
            .map_err(refused)?;
        let socket = TcpListener::from_std(socket.into()).map_err(refused)?;
        addresses.push(Address::bound(socket.local_addr().map_err(refused)?, *tcp_only));
        listeners.push(Listener::Tcp { socket, upgrades: !tcp_only });
    }
    if context.config.observable
        || listeners.iter().any(|listener| matches!(listener, Listener::Tcp { upgrades: true, .. }))
    {
        listeners.push(bind_unix(&Address::of_node(std::process::id(), context.incarnation), true)?);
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

/// Accepts on each listener until the tasks are dropped.
pub(super) fn spawn(control: &Shared, listeners: Vec<Listener>) -> Vec<Task> {
    let handshakes = Rc::default();
    let accept_all =
        |listener| control.borrow().spawn_owned(accept(control.clone(), listener, Rc::clone(&handshakes)));
    listeners.into_iter().map(accept_all).collect()
}

async fn accept(control: Shared, listener: Listener, handshakes: Rc<RefCell<VecDeque<Task>>>) {
    loop {
        let accepted = match &listener {
            Listener::Tcp { socket, upgrades } => socket.accept().await.map(|(stream, from)| {
                start(&control, answer_tcp(control.clone(), stream, from.to_string().into(), *upgrades))
            }),
            Listener::Unix { socket, needs_token, .. } => socket
                .accept()
                .await
                .map(|(stream, _)| start(&control, answer_unix(control.clone(), stream, *needs_token))),
        };
        match accepted {
            Ok(handshake) => {
                let mut handshakes = handshakes.borrow_mut();
                handshakes.retain(|task| !task.0.is_finished());
                // The oldest gives way, so silent clients cannot lock real ones out.
                if handshakes.len() == limits::HANDSHAKES {
                    handshakes.pop_front();
                }
                handshakes.push_back(handshake);
            }
            Err(error) => {
                tracing::debug!("{}", Error::os("accept a connection", &error));
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        tokio::task::yield_now().await;
    }
}

fn start(control: &Shared, handshake: impl Future<Output = Result<()>> + 'static) -> Task {
    let control = control.borrow();
    let timeout = control.context.config.handshake_timeout;
    control.spawn_owned(async move {
        match tokio::time::timeout(timeout, handshake).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.kind() == ErrorKind::Unreachable => tracing::debug!("{error}"),
            Ok(Err(error)) => tracing::warn!("refused a connection: {error}"),
            Err(_) => tracing::warn!("refused a connection: no handshake within {timeout:?}"),
        }
    })
}

/// The handshake up to the welcome. `admit` has the last word on a peer that knows the secret.
/// Returns `None` if the peer only came to inspect.
async fn answer(
    control: &Shared,
    stream: &mut impl Stream,
    peer: &str,
    offer: u128,
    admit: impl FnOnce(&Hello) -> Status,
) -> Result<Option<Hello>> {
    let context = control.borrow().context.clone();
    let greeting = Greeting(&context);
    let dialer = greeting.receive(stream, peer).await?;
    // Even a peer of another version gets a hello, from which it can tell what is wrong.
    let listener = greeting.send(stream, peer, Purpose::Channels, 0).await?;
    let hello = greeting.check(&dialer, peer)?;
    let mut proof = [0; PROOF_BYTES];
    stream.read_exact(&mut proof).await.map_err(lost(peer))?;
    let transcript = Transcript { dialer, listener };
    let status = match hello.purpose {
        _ if !transcript.verify(Role::Dialer, greeting.secret(), &proof) => Status::WrongSecret,
        Purpose::Inspect if !context.config.observable => Status::NotObservable,
        _ if control.borrow().links.len() > limits::CONNECTIONS => Status::TooManyPeers,
        _ => admit(&hello),
    };
    let mut welcome = Welcome { status, pid: 0, token: 0, proof: [0; PROOF_BYTES] };
    if status == Status::Accepted {
        let token = if hello.purpose == Purpose::Upgrade { offer } else { 0 };
        welcome = Welcome {
            status,
            pid: std::process::id(),
            token,
            proof: transcript.prove(Role::Listener, greeting.secret()),
        };
    }
    stream.write_all(&welcome.encode()).await.map_err(lost(peer))?;
    if status != Status::Accepted {
        return Err(Error::new(ErrorKind::Denied, format!("{peer}: {status:?}")));
    }
    if hello.purpose == Purpose::Inspect {
        return stream.write_all(&snapshot(&context)).await.map(|()| None).map_err(lost(peer));
    }
    Ok(Some(hello))
}

fn snapshot(context: &NodeState) -> Vec<u8> {
    let body = (context.describe)(context.report());
    [&(body.len() as u64).to_le_bytes()[..], &body].concat()
}

/// An upgrade token, good for one use while its TCP handshake lasts.
struct Token(Shared, u128);

impl Drop for Token {
    fn drop(&mut self) {
        if let Ok(mut control) = self.0.try_borrow_mut() {
            control.tokens.remove(&self.1);
        }
    }
}

async fn answer_tcp(control: Shared, mut stream: TcpStream, peer: Arc<str>, upgrades: bool) -> Result<()> {
    let token = Token(control.clone(), if upgrades { u128::from_le_bytes(random()?) | 1 } else { 0 });
    let offer = |_: &Hello| {
        control.borrow_mut().tokens.extend((token.1 != 0).then_some(token.1));
        Status::Accepted
    };
    let Some(hello) = answer(&control, &mut stream, &peer, token.1, offer).await? else { return Ok(()) };
    let wanted = stream.read_u8().await.map_err(lost(&peer))? == choice::KEEP;
    // Whichever connection stays, this peer has now passed a listener.
    control.borrow_mut().admit(hello.incarnation);
    let reservation = wanted.then(|| control.borrow_mut().reserve(&hello)).flatten();
    stream
        .write_u8(if reservation.is_some() { choice::KEEP } else { choice::DROP })
        .await
        .map_err(lost(&peer))?;
    let Some(reservation) = reservation else { return Ok(()) };
    let outcome = control.borrow_mut().add_tcp_link(reservation.1, stream, &hello, peer, true);
    drop(reservation);
    outcome
}

async fn answer_unix(control: Shared, mut stream: UnixStream, needs_token: bool) -> Result<()> {
    let credentials = stream.peer_cred().map_err(lost("a local process"))?;
    let peer: Arc<str> = format!("process {}", credentials.pid().unwrap_or(0)).into();
    let admit = |hello: &Hello| {
        let mut control = control.borrow_mut();
        if !control.context.config.allows_user(credentials.uid()) {
            Status::WrongUser
        } else if needs_token && hello.purpose != Purpose::Inspect && !control.tokens.remove(&hello.token) {
            Status::WrongToken
        } else {
            Status::Accepted
        }
    };
    match answer(&control, &mut stream, &peer, 0, admit).await? {
        Some(_) => control.borrow_mut().add_unix_link(stream, peer, true).map(drop),
        None => Ok(()),
    }
}
