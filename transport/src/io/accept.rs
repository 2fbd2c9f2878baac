//! Accepting connections, and the listener's side of the handshake.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::greeting::{AsyncSocket, Greeting, lost};
use super::listen::Listener;
use super::local_peer::{LocalPeer, loopback_stranger};
use super::net_socket::Secured;
use super::tasks::{Task, TaskContext};
use crate::node::state::random;
use crate::proto::control::Input;
use crate::proto::handshake::{Hello, Purpose, Role, Status, choice};
use crate::{Error, ErrorExt, ErrorKind, Result, limits};

const LISTENER: (Role, Purpose, u128) = (Role::Listener, Purpose::Channels, 0);
/// The pause after a failed `accept`. The connection stays queued, so trying at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// The least time for which a client that has sent nothing keeps its place while others wait. A node sends
/// its hello as soon as it is connected.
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
    started_at: Instant,
    hello_at: Cell<Option<Instant>>,
    is_over: Cell<bool>,
}

/// The handshakes in progress on all listeners, oldest first.
#[derive(Default)]
struct Handshakes {
    pending: RefCell<VecDeque<Pending>>,
    one_ended: Notify,
    /// The longest that a hello has taken since there was last no handshake. A busy host or proxy delays them all.
    slowest_hello: Rc<Cell<Duration>>,
}

impl Handshakes {
    /// Waits until there is a place for one more. A client that has had its grace gives way, so silent
    /// ones cannot lock real ones out, and real ones that come in a crowd do not push each other out.
    async fn make_room(&self) {
        loop {
            let (index, evictable_at) = {
                let mut pending = self.pending.borrow_mut();
                pending.retain(|handshake| !handshake.progress.is_over.get());
                if pending.is_empty() {
                    self.slowest_hello.take();
                }
                let silent_grace = (2 * self.slowest_hello.get()).clamp(SILENT_GRACE, HELLO_GRACE);
                let times = pending.iter().map(|Pending { progress, .. }| {
                    progress.hello_at.get().map_or(progress.started_at + silent_grace, |at| at + HELLO_GRACE)
                });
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
        let progress = Rc::new(HandshakeProgress {
            started_at: Instant::now(),
            hello_at: None.into(),
            is_over: false.into(),
        });
        let slowest_hello = self.slowest_hello.clone();
        let handshake =
            handshake(Answer { context: context.clone(), progress: progress.clone(), slowest_hello });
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
    slowest_hello: Rc<Cell<Duration>>,
}

impl Answer {
    fn on_hello(&self) {
        self.progress.hello_at.set(Some(Instant::now()));
        self.slowest_hello.update(|slowest| slowest.max(self.progress.started_at.elapsed()));
    }

    /// The handshake up to the welcome. `admit` has the last word on a peer that knows the secret.
    /// False if the peer only came to inspect.
    async fn greet(
        &self,
        greeting: &mut Greeting<impl AsyncSocket>,
        token: u128,
        admit: impl FnOnce(&Hello) -> Status,
    ) -> Result<bool> {
        let node = &self.context.node;
        greeting.exchange().await?;
        self.on_hello();
        greeting.exchange().await?;
        let welcomed = greeting.handshake.welcome(std::process::id(), token, |hello| match hello.purpose {
            Purpose::Inspect if !node.config.observable => Status::NotObservable,
            _ if self.context.connections.borrow().len() >= limits::CONNECTIONS => Status::TooManyPeers,
            _ => admit(hello),
        });
        if welcomed.is_ok() && greeting.handshake.hello().purpose != Purpose::Inspect {
            return greeting.send().await.map(|()| true);
        }
        if welcomed.is_ok() {
            let body = (node.describe)(node);
            greeting.handshake.output.extend((body.len() as u64).to_le_bytes().iter().chain(&body));
        }
        greeting.part(welcomed.map(|()| false)).await
    }

    async fn tcp(self, socket: TcpStream, from: SocketAddr, upgrades: bool) -> Result<()> {
        let (context, name) = (&*self.context, from.to_string());
        let (config, near) = (&context.node.config, socket.local_addr().map_err(lost(&name))?);
        let Secured { stream, binding, certificate } =
            Secured::accept(&context.node, socket, &name, || self.on_hello()).await?;
        let stranger = config.is_private().then(|| loopback_stranger(near, from, &config.allowed_users));
        let stranger = stranger.transpose().map_err(lost(&name))?.flatten();
        let mut greeting = Greeting::new(&context.node, stream, LISTENER, binding, &name)?;
        let token = Token(context, if upgrades { u128::from_le_bytes(random()?) | 1 } else { 0 });
        let admit = |_: &Hello| {
            if stranger.is_some() {
                return Status::WrongUser;
            }
            context.tokens.borrow_mut().extend((token.1 != 0).then_some(token.1));
            Status::Accepted
        };
        let greeted = self.greet(&mut greeting, token.1, admit).await;
        if !explain(greeted, stranger.map(|why| why.with_loopback_advice()))? {
            return Ok(());
        }
        greeting.exchange().await?;
        let (wanted, incarnation) = (greeting.handshake.choice, greeting.handshake.hello().incarnation);
        // Whichever connection stays, this peer has now passed a listener.
        let admitted = context.peers.borrow_mut().admit(incarnation);
        admitted.into_iter().for_each(|id| context.mailbox.input(Input::Admitted(id)));
        let reservation =
            (wanted == choice::KEEP).then(|| context.reserve(incarnation, certificate)).flatten();
        let extra = (wanted == choice::EXTRA).then(|| context.node.new_id());
        let id = reservation.as_ref().map(|reservation| reservation.id).or(extra);
        greeting.handshake.choose(choice::of(id.is_some()));
        let Some(id) = id else { return greeting.part(Ok(())).await };
        greeting.send().await?;
        context.establish(greeting.established(&context.node, id, true)?).await
    }

    async fn unix(self, stream: UnixStream, needs_token: bool) -> Result<()> {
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
        let mut greeting = Greeting::new(&context.node, stream, LISTENER, None, &process.name(None))?;
        if !explain(self.greet(&mut greeting, 0, admit).await, process.refusal.clone())? {
            return Ok(());
        }
        let name = process.name(Some(greeting.handshake.hello().incarnation));
        context.establish(greeting.established(context.node.new_id(), true, name)?).await
    }
}

/// Adds why the peer's user is not let in, if it is not, to the error of a handshake that was refused.
fn explain<T>(greeted: Result<T>, refusal: Option<String>) -> Result<T> {
    greeted.map_err(|error| match refusal {
        Some(why) if error.kind() == ErrorKind::Denied => error.reworded(error.kind(), &why),
        _ => error,
    })
}
