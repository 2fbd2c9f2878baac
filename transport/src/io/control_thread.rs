//! The control thread. It feeds the state machine of channels from its mailbox and the clock, and
//! carries out the actions. It carries no records.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use foldhash::HashMap;
use tidegate_shm::CloseOnFork;
use tokio::sync::mpsc::UnboundedReceiver;

use super::dial::Connector;
use super::io_loop::IoCommand;
use super::io_thread::{IoLoops, IoThread};
use super::listen::Listener;
use super::mailbox::{ControlCommand, Established, IoEvent, Mailbox, PeerSocket};
use super::tasks::{Task, TaskContext};
use super::unix::UnixConnection;
use super::{accept, dial, listen, relay};
use crate::proto::control::{Action, ConnectionId, Control, DialId, Input, Medium};
use crate::{Address, Error, ErrorExt, NodeState, Result, limits, node};

/// Where a connection is served.
enum Served {
    Unix(UnixConnection),
    Tcp { thread: usize },
}

struct ControlThread {
    control: Control,
    context: Rc<TaskContext>,
    connector: Rc<Connector>,
    dials: HashMap<DialId, Task>,
    connections: HashMap<ConnectionId, Served>,
    /// Started as connections come.
    io_threads: Vec<Option<IoThread>>,
    io_loops: IoLoops,
}

/// Binds the listeners, and starts the thread.
pub(crate) fn start(
    node: &Arc<NodeState>,
    io_loops: &IoLoops,
) -> Result<(Vec<Address>, Mailbox, JoinHandle<()>)> {
    let failed = |error| Error::os("start the node's control thread", &error);
    let runtime =
        Reactor(Some(tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?));
    let (listeners, addresses) = {
        let _inside = runtime.get().enter();
        listen::bind(node)?
    };
    let (mailbox, commands) = Mailbox::new();
    let (node, own_mailbox, io_loops) = (node.clone(), mailbox.clone(), io_loops.clone());
    let body = move || {
        let thread = ControlThread::new(node, own_mailbox, io_loops);
        tokio::task::LocalSet::new().block_on(runtime.get(), thread.run(listeners, commands));
    };
    let thread = node::thread::spawn("tidegate-node".into(), body).map_err(failed)?;
    Ok((addresses, mailbox, thread))
}

/// A tokio runtime that can be dropped inside the caller's own, and does not wait for a name lookup.
struct Reactor(Option<tokio::runtime::Runtime>);

impl Reactor {
    fn get(&self) -> &tokio::runtime::Runtime {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

impl ControlThread {
    fn new(node: Arc<NodeState>, mailbox: Mailbox, io_loops: IoLoops) -> Self {
        let context = TaskContext::new(node.clone(), mailbox);
        Self {
            io_threads: (0..node.config.io_threads).map(|_| None).collect(),
            control: Control::new(node),
            connector: Connector::new(context.clone()),
            context,
            dials: HashMap::default(),
            connections: HashMap::default(),
            io_loops,
        }
    }

    async fn run(mut self, listeners: Vec<Listener>, mut commands: UnboundedReceiver<ControlCommand>) {
        let listening = accept::spawn(&self.context, listeners);
        let cause = loop {
            let command = match self.control.deadline() {
                Some(deadline) => {
                    tokio::time::timeout_at(deadline.into(), commands.recv()).await.ok().flatten()
                }
                None => commands.recv().await,
            };
            if let Some(ControlCommand::Input(Input::Stop(cause))) = command {
                break cause;
            }
            if catch_unwind(AssertUnwindSafe(|| self.step(command))).is_err() {
                break Error::panicked("the node's control thread");
            }
        };
        drop(listening);
        self.feed(Input::Stop(cause));
        self.dials.clear();
        self.io_threads.iter().flatten().for_each(|thread| thread.command(IoCommand::Stop));
        let writers = Vec::from_iter(self.connections.drain().filter_map(|(_, served)| match served {
            Served::Unix(connection) => Some(connection.into_writer()),
            Served::Tcp { .. } => None,
        }));
        commands.close();
        while commands.recv().await.is_some() {}
        let deadline = tokio::time::Instant::now() + limits::LINGER;
        for mut writer in writers {
            let _ = tokio::time::timeout_at(deadline, &mut writer.0).await;
        }
        self.io_threads.iter_mut().flatten().for_each(IoThread::join);
    }

    /// Handles a command, if there is one, and whatever is due by now.
    fn step(&mut self, command: Option<ControlCommand>) {
        let context = self.context.clone();
        match command {
            Some(ControlCommand::Input(input)) => self.feed(input),
            // Its handshake was given up meanwhile, and has lost its place among the peers. Kept all the
            // same, the connection could never be found, and the peer would refuse every other.
            Some(ControlCommand::Establish(_, reply)) if reply.is_closed() => {}
            Some(ControlCommand::Establish(connection, reply)) => _ = reply.send(self.establish(connection)),
            Some(ControlCommand::Io(thread, event)) => self.on_io_event(thread, event),
            Some(ControlCommand::Sync(reply)) => _ = reply.send(()),
            Some(ControlCommand::Relay(doorbell, dropped)) => {
                context.spawn_detached(relay::relay(doorbell, dropped, context.mailbox.clone()));
            }
            Some(ControlCommand::Alarm(doorbell, deadline, dropped)) => {
                context.spawn_detached(relay::alarm(doorbell, deadline, dropped));
            }
            Some(ControlCommand::Inspect(address, reply)) => {
                let node = context.node.clone();
                context.spawn_detached(async move { _ = reply.send(dial::inspect(&node, &address).await) });
            }
            Some(ControlCommand::Connect(address, reply)) => {
                let connector = self.connector.clone();
                context.spawn_detached(
                    async move { _ = reply.send(connector.connect(&address).await.map(drop)) },
                );
            }
            None => {}
        }
        self.control.on_time(Instant::now());
        self.act();
    }

    fn feed(&mut self, input: Input) {
        if let Input::Dialed(dial, _) = &input {
            self.dials.remove(dial);
        }
        self.control.handle(Instant::now(), input);
        self.act();
    }

    fn act(&mut self) {
        while let Some(action) = self.control.next_action() {
            match action {
                Action::Dial(dial, address) => {
                    let (connector, mailbox) = (self.connector.clone(), self.context.mailbox.clone());
                    let attempt =
                        async move { mailbox.input(Input::Dialed(dial, connector.connect(&address).await)) };
                    self.dials.insert(dial, self.context.spawn(attempt));
                }
                Action::CancelDial(dial) => _ = self.dials.remove(&dial),
                Action::Unix(id, message, enclosure) => {
                    if let Some(Served::Unix(connection)) = self.connections.get(&id) {
                        connection.send(&message, enclosure);
                    }
                }
                Action::Tcp(id, command) => self.tell_io_thread(id, IoCommand::Connection(id, command)),
                Action::Disconnect(id, error) => {
                    self.tell_io_thread(id, IoCommand::Abort(id, error));
                    self.connections.remove(&id);
                    self.context.connections.borrow_mut().remove(&id);
                    self.context.peers.borrow_mut().remove(id);
                }
            }
        }
    }

    fn tell_io_thread(&self, id: ConnectionId, command: IoCommand) {
        if let Some(&Served::Tcp { thread }) = self.connections.get(&id)
            && let Some(thread) = &self.io_threads[thread]
        {
            thread.command(command);
        }
    }

    fn establish(&mut self, connection: Established) -> Result<()> {
        let Established { id, socket, peer, incarnation, accepted } = connection;
        let peer = Arc::new(peer);
        let (served, medium) = match socket {
            PeerSocket::Unix(socket) => {
                let socket = Arc::new(CloseOnFork::new(socket));
                let connection = UnixConnection::open(&self.context, id, socket.clone(), &peer)
                    .map_err(|error| Error::os("set up a connection", &error))?;
                (Served::Unix(connection), Medium::Unix(socket))
            }
            PeerSocket::Tcp(connection) => {
                let (index, thread) = self.least_loaded_io_thread()?;
                thread.command(IoCommand::Adopt(id, connection));
                (Served::Tcp { thread: index }, Medium::Tcp(thread.signals().clone()))
            }
        };
        self.connections.insert(id, served);
        self.context.connections.borrow_mut().insert(id, incarnation);
        let admitted = self.context.peers.borrow_mut().confirm(id) || accepted;
        self.feed(Input::Connected { id, peer, medium, admitted });
        Ok(())
    }

    fn connections_on(&self, index: usize) -> impl Iterator<Item = ConnectionId> {
        let is_on = move |served: &Served| matches!(served, Served::Tcp { thread } if *thread == index);
        self.connections.iter().filter(move |(_, served)| is_on(served)).map(|(id, _)| *id)
    }

    /// Starts the thread if it does not run yet.
    fn least_loaded_io_thread(&mut self) -> Result<(usize, &IoThread)> {
        let index =
            (0..self.io_threads.len()).min_by_key(|&index| self.connections_on(index).count()).unwrap_or(0);
        let thread = match self.io_threads[index].take() {
            Some(thread) => thread,
            None => {
                let mailbox = self.context.mailbox.clone();
                let events = Arc::new(move |event| mailbox.post(ControlCommand::Io(index, event)));
                IoThread::start(&self.context.node, index, events, &self.io_loops)?
            }
        };
        Ok((index, self.io_threads[index].insert(thread)))
    }

    fn on_io_event(&mut self, thread: usize, event: IoEvent) {
        match event {
            IoEvent::Message(id, message, _waiting) => self.feed(Input::Message(id, message, None)),
            IoEvent::Down(id, error) => self.lose(id, error),
            IoEvent::Discard(_) => {}
            IoEvent::Died(error) => {
                Vec::from_iter(self.connections_on(thread))
                    .into_iter()
                    .for_each(|id| self.lose(id, error.clone()));
                // The next connection starts a new one.
                self.io_threads[thread].take().into_iter().for_each(|mut thread| thread.join());
            }
        }
    }

    fn lose(&mut self, id: ConnectionId, error: Error) {
        self.feed(Input::Disconnected { id, error, peer_is_gone: false });
    }
}
