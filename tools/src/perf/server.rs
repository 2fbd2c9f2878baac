//! `perf serve`.
//!
//! The server offers one *lobby* at a time, a partition that carries its replies. A client finds
//! the lobby's name in the server's metrics, and sends its requests back as task events.
//!
//! A node's settings are fixed when it starts. So for a client that wants others, the server starts a new
//! node on the same port, with a lobby whose name only that client is told.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tidegate::{Address, Event, Node, Partition};

use super::args::DEFAULT_PORT;
use super::machine;
use super::protocol::{Introduction, Reply, Request, ServerNode, Tuning};
use super::worker::{self, Replies};
use crate::failure::describe;
use crate::progress::complain;
use crate::table::printable;
use crate::{node, progress};

/// The start of the name of a lobby that any client may take.
pub const LOBBY: &str = "perf-lobby";
const RESERVED_LOBBY: &str = "perf-reserved";
/// How long a new node waits for the client that asked for it.
const RESERVATION: Duration = Duration::from_secs(30);

/// A server with nothing to say emits an event this often. That fails if the client has gone.
const PROBE: Duration = Duration::from_millis(500);

/// A client awaits each answer, so it never has this many requests under way.
const MAX_REQUESTS: usize = 16;

struct Lobby {
    partition: Partition,
    requests: Receiver<Request>,
    hang_up: mpsc::SyncSender<Request>,
}

impl Lobby {
    fn open(node: &Node, name: String) -> Result<Self> {
        let (hang_up, requests) = mpsc::sync_channel(MAX_REQUESTS);
        let sender = hang_up.clone();
        let mut partition = node
            .partition(name)
            .on_task_event(move |_, payload: &[u8]| {
                let _ = sender.try_send(serde_json::from_slice(payload).unwrap_or(Request::Close));
            })
            .open()?;
        reply(&mut partition, &Reply::Hello)?;
        Ok(Self { partition, requests, hang_up })
    }

    fn public(node: &Node) -> Result<Self> {
        Self::open(node, node::unique_name(LOBBY))
    }

    fn client(&self) -> Option<String> {
        self.partition.metrics().subpartitions.swap_remove(0).peer
    }

    /// The client's first request. It fails if a client comes and leaves, or if none has come by the deadline.
    fn await_request(&mut self, deadline: Option<Instant>) -> Result<Request> {
        loop {
            match self.requests.recv_timeout(PROBE) {
                Ok(request) => return Ok(request),
                Err(_) if self.client().is_some() => self.partition.emit(&Event::Active)?,
                Err(_) => {
                    ensure!(deadline.is_none_or(|deadline| Instant::now() < deadline), "it did not come back")
                }
            }
        }
    }

    /// Takes part in a test that begins with `first`.
    fn attend(&mut self, node: &Node, first: Request) -> Result<()> {
        let (sender, outbox) = mpsc::channel();
        let last = sender.clone();
        let replies: Replies = Arc::new(move |reply| _ = sender.send(Some(reply)));
        let Self { partition, requests, hang_up } = self;
        thread::scope(|scope| {
            scope.spawn(move || {
                worker::attend(Some(node), std::iter::once(first).chain(requests.iter()), &replies);
                let _ = last.send(None);
            });
            forward(&outbox, partition).inspect_err(|_| _ = hang_up.send(Request::Close))
        })
    }
}

fn reply(lobby: &mut Partition, reply: &Reply) -> Result<()> {
    lobby.write(0, &serde_json::to_vec(reply)?)?;
    lobby.flush();
    Ok(())
}

fn forward(outbox: &Receiver<Option<Reply>>, lobby: &mut Partition) -> Result<()> {
    loop {
        match outbox.recv_timeout(PROBE) {
            Ok(Some(next)) => reply(lobby, &next)?,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => lobby.emit(&Event::Active)?,
        }
    }
}

/// How the server starts its nodes.
struct Launcher<'a> {
    settings: &'a node::Settings,
    /// What its own options say.
    own: ServerNode,
    cpus: Vec<usize>,
}

impl Launcher<'_> {
    fn start(&self, wanted: &ServerNode, listen: Option<&Address>) -> Result<Node> {
        let mut settings = self.settings.clone();
        (settings.driver, settings.congestion_control) = (wanted.driver, wanted.congestion_control.clone());
        let builder = wanted.tuning.builder(&settings)?;
        Ok(listen.into_iter().fold(builder, tidegate::NodeBuilder::listen).start()?)
    }
}

struct Service<'a> {
    launcher: Launcher<'a>,
    node: Node,
    /// The settings of `node`. They stay until a client asks for others.
    current: ServerNode,
    lobby: Lobby,
}

impl Service<'_> {
    /// Gives the client the node that it asks for. The errors are as in [`Self::serve_client`].
    fn configure(&mut self, asked: ServerNode) -> Result<Result<()>> {
        let wanted = asked.or(&self.launcher.own);
        if wanted == self.current {
            return Ok(reply(&mut self.lobby.partition, &Reply::Configured(None)));
        }
        // A node that listens nowhere shows whether the settings work here.
        if let Err(error) = self.launcher.start(&wanted, None) {
            let _ =
                reply(&mut self.lobby.partition, &Reply::Failed(format!("the server: {}", describe(&error))));
            return Ok(Err(error));
        }
        let name = node::unique_name(RESERVED_LOBBY);
        if let Err(error) = reply(&mut self.lobby.partition, &Reply::Configured(Some(name.clone()))) {
            return Ok(Err(error));
        }
        // The client says `Close` once it has the name. Its next connection waits for the new node.
        if let Err(error) = self.lobby.await_request(None) {
            return Ok(Err(error));
        }
        let address = self.node.addresses()[0].clone();
        self.node.shutdown();
        let cpus = &self.launcher.cpus;
        machine::pin(if wanted.pin { &cpus[cpus.len() - 1..] } else { cpus })?;
        self.node = self.launcher.start(&wanted, Some(&address))?;
        (self.current, self.lobby) = (wanted, Lobby::open(&self.node, name)?);
        Ok(Ok(()))
    }

    /// The outer error ends the server, and the inner one only this client's visit.
    fn serve_client(&mut self) -> Result<Result<()>> {
        let greeting = self.lobby.await_request(None);
        let client = printable(&self.lobby.client().unwrap_or_default());
        let Introduction { host_name, test, node } = match greeting {
            Ok(Request::Configure(introduction)) => *introduction,
            Ok(_) => return Ok(Err(anyhow!("client {client} did not say which test it wants"))),
            Err(error) => return Ok(Err(error)),
        };
        progress::message(format_args!("client {client} on {}: {}", printable(&host_name), printable(&test)));
        let first =
            self.configure(node)?.and_then(|()| self.lobby.await_request(Some(Instant::now() + RESERVATION)));
        let began = Instant::now();
        let outcome = first.and_then(|first| self.lobby.attend(&self.node, first));
        Ok(outcome
            .map(|()| progress::message(format_args!("client {client}: done after {:.1?}", began.elapsed()))))
    }
}

fn default_address(settings: &node::Settings) -> Result<Address> {
    if settings.may_leave_loopback() {
        return Ok(format!("0.0.0.0:{DEFAULT_PORT}").parse()?);
    }
    progress::message(format_args!(
        "other hosts can connect only with --secret-file, certificates or --insecure"
    ));
    Ok(DEFAULT_PORT.to_string().parse()?)
}

/// Serves one client after another, until the process is ended.
pub fn serve(listen: Option<&Address>, tuning: &Tuning, settings: &node::Settings) -> Result<()> {
    let listen = listen.cloned().map_or_else(|| default_address(settings), Ok)?;
    let launcher =
        Launcher { settings, own: ServerNode::new(tuning, settings, false), cpus: machine::allowed_cpus()? };
    let node = launcher.start(&launcher.own, Some(&listen))?;
    let mut server = Service { lobby: Lobby::public(&node)?, current: launcher.own.clone(), node, launcher };
    node::announce(&server.node);
    loop {
        let served = server.serve_client()?;
        // Open the next lobby first, so that this client finds one if it starts another test at once.
        let last = std::mem::replace(&mut server.lobby, Lobby::public(&server.node).context("cannot go on")?);
        if let Err(error) = served {
            complain(&error.context("a client left early"));
        }
        let mut finish = last.partition.finish();
        if finish.wait_timeout(PROBE).is_err() {
            finish.abort("the test is over");
        }
    }
}
