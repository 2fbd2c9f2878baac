//! Accepting connections, and the listener's side of the handshake.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::greeting::{AsyncSocket, Greeting, cannot_set_up, lost, send};
use super::listen::Listener;
use super::local_peer::{LocalPeer, loopback_stranger};
use super::mailbox::{Established, PeerSocket};
use super::net_socket::Secured;
use super::tasks::{Task, TaskContext};
use crate::node::state::random;
use crate::proto::control::Input;
use crate::proto::handshake::{
    BINDING_BYTES, Hello, PROOF_BYTES, Purpose, Role, Status, Transcript, Welcome, choice,
};
use crate::{Error, ErrorExt, ErrorKind, Peer, Result, Transport, limits};

/// The pause after a failed `accept`. The connection stays queued, so trying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// How long a client that has sent nothing keeps its place while others wait. A node sends its hello
/// as soon as it is connected.
const SILENT_GRACE: Duration = Duration::from_millis(100);
/// Likewise for one that has sent its hello, or that of TLS, and needs a few more round trips.
const HELLO_GRACE: Duration = Duration::from_secs(2);
/// The oldest handshakes never give way. On an overloaded host every client overstays its grace, and a
/// crowd would otherwise push each other out for ever.
const SAFE_HANDSHAKES: usize = limits::HANDSHAKES / 2;

/// A handshake in progress.
struct Pending {
    _task: Task,
    progress: Rc<HandshakeProgress>,
}

struct HandshakeProgress {
    /// From this time on it must give way to a client that waits.
    evictable_at: Cell<Instant>,
    is_over: Cell<bool>,
}

/// The handshakes in progress on all listeners, oldest first.
#[derive(Default)]
struct Handshakes {
    pending: RefCell<VecDeque<Pending>>,
    one_ended: Notify,
}

impl Handshakes {
    /// Waits until there is a place for one more. A client that has had its grace gives way, so silent
    /// ones cannot lock real ones out, and real ones that come in a crowd do not push each other out.
    async fn make_room(&self) {
        loop {
            let (index, evictable_at) = {
                let mut pending = self.pending.borrow_mut();
                pending.retain(|handshake| !handshake.progress.is_over.get());
                let times = pending.iter().map(|handshake| handshake.progress.evictable_at.get());
                match times.enumerate().skip(SAFE_HANDSHAKES).min_by_key(|(_, at)| *at) {
                    Some(first) if pending.len() >= limits::HANDSHAKES => first,
                    _ => return,
                }
            };
            if evictable_at <= Instant::now() {
                self.pending.borrow_mut().remove(index);
                return log!(WARN, "refused a connection: its handshake is slow, and other clients wait");
            }
            let _ = tokio::time::timeout_at(evictable_at, self.one_ended.notified()).await;
        }
    }

    /// Runs a handshake under the node's deadline, and logs how it failed.
    fn start<F: Future<Output = Result<()>> + 'static>(
        self: &Rc<Self>,
        context: &Rc<TaskContext>,
        handshake: impl FnOnce(Answer) -> F,
    ) {
        let evictable_at = Cell::new(Instant::now() + SILENT_GRACE);
        let progress = Rc::new(HandshakeProgress { evictable_at, is_over: Cell::new(false) });
        let handshake = handshake(Answer { context: context.clone(), progress: progress.clone() });
        let (timeout, all, own) =
            (context.node.config.handshake_timeout, Rc::downgrade(self), progress.clone());
        let task = context.spawn(async move {
            match tokio::time::timeout(timeout, handshake).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.kind() == ErrorKind::Unreachable => log!(DEBUG, "{error}"),
                Ok(Err(error)) => log!(WARN, "refused a connection: {error}"),
                Err(_) => log!(WARN, "refused a connection: no handshake within {timeout:?}"),
            }
            own.is_over.set(true);
            all.upgrade().inspect(|all| all.one_ended.notify_waiters());
        });
        self.pending.borrow_mut().push_back(Pending { _task: task, progress });
    }
}

/// Accepts on each listener until the tasks are dropped.
pub(super) fn spawn(context: &Rc<TaskContext>, listeners: Vec<Listener>) -> Vec<Task> {
    let handshakes = Rc::default();
    let accept_all = |listener| context.spawn(accept(context.clone(), listener, Rc::clone(&handshakes)));
    listeners.into_iter().map(accept_all).collect()
}

async fn accept(context: Rc<TaskContext>, listener: Listener, handshakes: Rc<Handshakes>) {
    loop {
        if let Err(error) = accept_one(&context, &listener, &handshakes).await {
            log!(DEBUG, "{}", Error::os("accept a connection", &error));
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
        tokio::task::yield_now().await;
    }
}

async fn accept_one(
    context: &Rc<TaskContext>,
    listener: &Listener,
    handshakes: &Rc<Handshakes>,
) -> io::Result<()> {
    match *listener {
        Listener::Tcp { ref socket, upgrades } => {
            let (stream, from) = socket.accept().await?;
            handshakes.make_room().await;
            handshakes.start(context, |answer| answer.tcp(stream, from, upgrades));
        }
        Listener::Unix { ref socket, needs_token, .. } => {
            let (stream, _) = socket.accept().await?;
            handshakes.make_room().await;
            handshakes.start(context, |answer| answer.unix(stream, needs_token));
        }
    }
    Ok(())
}

/// An upgrade token, good for one use while its TCP handshake lasts.
struct Token<'a>(&'a TaskContext, u128);

impl Drop for Token<'_> {
    fn drop(&mut self) {
        self.0.tokens.borrow_mut().remove(&self.1);
    }
}

/// The listener's side of one handshake.
struct Answer {
    context: Rc<TaskContext>,
    progress: Rc<HandshakeProgress>,
}

impl Answer {
    fn on_hello(&self) {
        self.progress.evictable_at.set(Instant::now() + HELLO_GRACE);
    }

    /// The handshake up to the welcome. `admit` has the last word on a peer that knows the secret.
    /// Returns `None` if the peer only came to inspect.
    async fn greet(
        &self,
        stream: &mut impl AsyncSocket,
        binding: Option<[u8; BINDING_BYTES]>,
        peer: &str,
        offer: u128,
        admit: impl FnOnce(&Hello) -> Status,
    ) -> Result<Option<Hello>> {
        let node = &self.context.node;
        let greeting = Greeting { node, binding };
        let dialer = greeting.receive(stream, peer).await?;
        self.on_hello();
        // Even a peer of another version gets a hello, from which it can tell what is wrong.
        let listener = greeting.send(stream, peer, Purpose::Channels, 0).await?;
        let hello = greeting.check(&dialer, peer)?;
        let mut proof = [0; PROOF_BYTES];
        stream.read_exact(&mut proof).await.map_err(lost(peer))?;
        let transcript = Transcript { dialer, listener };
        let status = match hello.purpose {
            _ if !transcript.verify(Role::Dialer, &greeting.secret(), &proof) => Status::WrongSecret,
            Purpose::Inspect if !node.config.observable => Status::NotObservable,
            _ if self.context.connections.borrow().len() >= limits::CONNECTIONS => Status::TooManyPeers,
            _ => admit(&hello),
        };
        let mut welcome = Welcome { status, pid: 0, token: 0, proof: [0; PROOF_BYTES] };
        if status == Status::Accepted {
            let token = if hello.purpose == Purpose::Upgrade { offer } else { 0 };
            let proof = transcript.prove(Role::Listener, &greeting.secret());
            welcome = Welcome { status, pid: std::process::id(), token, proof };
        }
        send(stream, &welcome.encode(), peer).await?;
        if status != Status::Accepted {
            return Err(Error::new(ErrorKind::Denied, format!("{peer}: {status:?}")));
        }
        if hello.purpose == Purpose::Inspect {
            let body = (node.describe)(node);
            let snapshot = [&(body.len() as u64).to_le_bytes()[..], &body].concat();
            return send(stream, &snapshot, peer).await.map(|()| None);
        }
        Ok(Some(hello))
    }

    async fn tcp(self, socket: TcpStream, from: SocketAddr, upgrades: bool) -> Result<()> {
        let (context, name) = (&*self.context, from.to_string());
        let (config, near) = (&context.node.config, socket.local_addr().map_err(lost(&name))?);
        let mut secured = Secured::accept(&context.node, socket, &name, || self.on_hello()).await?;
        let stranger = config.is_private().then(|| loopback_stranger(near, from, &config.allowed_users));
        let stranger = stranger.transpose().map_err(lost(&name))?.flatten();
        let stream = &mut secured.stream;
        let token = Token(context, if upgrades { u128::from_le_bytes(random()?) | 1 } else { 0 });
        let admit = |_: &Hello| {
            if stranger.is_some() {
                return Status::WrongUser;
            }
            context.tokens.borrow_mut().extend((token.1 != 0).then_some(token.1));
            Status::Accepted
        };
        let greeted = self.greet(stream, secured.binding, &name, token.1, admit).await;
        let Some(hello) = explain(greeted, stranger.map(|why| why.with_loopback_advice()))? else {
            return Ok(());
        };
        let wanted = stream.read_u8().await.map_err(lost(&name))?;
        // Whichever connection stays, this peer has now passed a listener.
        let admitted = context.peers.borrow_mut().admit(hello.incarnation);
        admitted.into_iter().for_each(|id| context.mailbox.input(Input::Admitted(id)));
        let reserve = || context.reserve(hello.incarnation, secured.certificate.take());
        let reservation = (wanted == choice::KEEP).then(reserve).flatten();
        let extra = (wanted == choice::EXTRA).then(|| context.node.new_id());
        let id = reservation.as_ref().map(|reservation| reservation.id).or(extra);
        send(stream, &[choice::of(id.is_some())], &name).await?;
        let Some(id) = id else { return Ok(()) };
        let (socket, peer) =
            (secured.into_peer_socket(&hello, &name)?, Peer { name, transport: Transport::Tcp });
        context
            .establish(Established { id, socket, peer, incarnation: hello.incarnation, accepted: true })
            .await
    }

    async fn unix(self, mut stream: UnixStream, needs_token: bool) -> Result<()> {
        let context = &*self.context;
        let process = LocalPeer::of(&stream, &context.node.config).map_err(lost("a local process"))?;
        let admit = |hello: &Hello| {
            if process.refusal.is_some() {
                Status::WrongUser
            } else if needs_token
                && hello.purpose != Purpose::Inspect
                && !context.tokens.borrow_mut().remove(&hello.token)
            {
                Status::WrongToken
            } else {
                Status::Accepted
            }
        };
        let greeted = self.greet(&mut stream, None, &process.name(None), 0, admit).await;
        let Some(hello) = explain(greeted, process.refusal.clone())? else { return Ok(()) };
        let socket = PeerSocket::Unix(stream.into_std().map_err(cannot_set_up)?);
        let peer = Peer { name: process.name(Some(hello.incarnation)), transport: Transport::Shm };
        context
            .establish(Established {
                id: context.node.new_id(),
                socket,
                peer,
                incarnation: hello.incarnation,
                accepted: true,
            })
            .await
    }
}

/// Adds why the peer's user is not let in, if it is not, to the error of a handshake that was refused.
fn explain<T>(greeted: Result<T>, refusal: Option<String>) -> Result<T> {
    greeted.map_err(|error| match refusal {
        Some(why) if error.kind() == ErrorKind::Denied => error.reworded(error.kind(), &why),
        _ => error,
    })
}
