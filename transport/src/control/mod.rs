//! The control thread. It listens, dials, and opens and closes channels, but carries no data.
//!
//! All of its state is one [`Control`], which its tasks borrow in turn and never across an await.
//! `consumer.rs` and `producer.rs` hold the two sides of a channel's life, and `link.rs` the
//! connections that their messages travel on.

mod consumer;
mod dial;
mod greeting;
mod link;
mod listen;
mod local;
mod producer;
mod relay;

use std::cell::RefCell;
use std::future::Future;
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use tidegate_shm::Doorbell;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

pub(crate) use consumer::Request;

use crate::channel::ChannelCommand;
use crate::io::{ConnectionId, IoCommand, IoEvent, IoThread};
use crate::node::state::NodeState;
use crate::proto::message::{ChannelId, Message};
use crate::{Address, CallerDriver, Error, ErrorExt, PublishedPartition, Result, limits};
use link::{Link, THIS_NODE};

/// What other threads, and this one, ask of the control thread.
pub(crate) enum Command {
    Published(Arc<PublishedPartition>),
    Request(Box<Request>),
    ChannelCommand(ChannelId, ChannelCommand),
    /// A message from this node to itself.
    Loop(Message),
    IoEvent(usize, IoEvent),
    Relay(Arc<Doorbell>, oneshot::Receiver<()>),
    Alarm(Arc<Doorbell>, Instant, oneshot::Receiver<()>),
    Inspect(Address, std::sync::mpsc::Sender<Result<Vec<u8>>>),
    Stop(Error),
}

#[derive(Clone)]
pub(crate) struct Mailbox(mpsc::UnboundedSender<Command>);

impl Mailbox {
    /// Once the thread has stopped, a command is dropped, which fails whatever waits for it.
    pub(crate) fn post(&self, command: Command) {
        let _ = self.0.send(command);
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::os("get random bytes", &std::io::Error::other(error.to_string())))?;
    Ok(bytes)
}

/// A task that ends when this is dropped.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

type Shared = Rc<RefCell<Control>>;

struct Control {
    this: Weak<RefCell<Control>>,
    context: Arc<NodeState>,
    mailbox: Mailbox,
    caller_driver: Arc<OnceLock<CallerDriver>>,
    /// Started as connections come.
    io_threads: Vec<Option<IoThread>>,
    /// The size of each TCP link's messages that wait in the mailbox, if any do.
    unread_bytes: Arc<Mutex<HashMap<ConnectionId, usize>>>,
    links: HashMap<ConnectionId, Link>,
    /// The TCP connection to each peer, by incarnation.
    peers: HashMap<u128, ConnectionId>,
    /// Connections whose handshake is in its last step, with the peer's incarnation, and whether
    /// that peer has passed a listener meanwhile.
    reserved: HashMap<ConnectionId, (u128, bool)>,
    /// Upgrade tokens of the TCP handshakes in progress.
    tokens: HashSet<u128>,
    consumer: consumer::State,
    producer: producer::State,
}

/// Binds the listeners, and starts the thread.
pub(crate) fn start(
    context: &Arc<NodeState>,
    caller_driver: &Arc<OnceLock<CallerDriver>>,
) -> Result<(Vec<Address>, Mailbox, JoinHandle<()>)> {
    let failed = |error| Error::os("start the node's control thread", &error);
    let runtime =
        Runtime(Some(tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?));
    let (listeners, addresses) = {
        let _inside = runtime.get().enter();
        listen::bind(context)?
    };
    let (sender, commands) = mpsc::unbounded_channel();
    let (context, mailbox, caller_driver) = (context.clone(), Mailbox(sender.clone()), caller_driver.clone());
    let body = move || {
        let control =
            Rc::new_cyclic(|this| RefCell::new(Control::new(this.clone(), context, mailbox, caller_driver)));
        tokio::task::LocalSet::new().block_on(runtime.get(), run(control, listeners, commands));
    };
    let thread = std::thread::Builder::new().name("tidegate-node".into()).spawn(body).map_err(failed)?;
    Ok((addresses, Mailbox(sender), thread))
}

/// A runtime that can be dropped inside the caller's own, and does not wait for a name lookup.
struct Runtime(Option<tokio::runtime::Runtime>);

impl Runtime {
    fn get(&self) -> &tokio::runtime::Runtime {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

async fn run(
    control: Shared,
    listeners: Vec<listen::Listener>,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let listening = listen::spawn(&control, listeners);
    let cause = loop {
        match commands.recv().await {
            Some(Command::Stop(cause)) => break cause,
            None => break Error::shutdown(),
            Some(command) => {
                let handle = std::panic::AssertUnwindSafe(|| control.borrow_mut().handle(command));
                if std::panic::catch_unwind(handle).is_err() {
                    break Error::panicked("the node's control thread");
                }
            }
        }
    };
    drop(listening);
    let writers = control.borrow_mut().stop(&cause);
    commands.close();
    while commands.recv().await.is_some() {}
    let deadline = tokio::time::Instant::now() + limits::LINGER;
    for writer in writers {
        let _ = tokio::time::timeout_at(deadline, writer).await;
    }
    control.borrow_mut().io_threads.iter_mut().flatten().for_each(IoThread::join);
}

impl Control {
    fn new(
        this: Weak<RefCell<Self>>,
        context: Arc<NodeState>,
        mailbox: Mailbox,
        caller_driver: Arc<OnceLock<CallerDriver>>,
    ) -> Self {
        Self {
            this,
            mailbox,
            caller_driver,
            io_threads: (0..context.config.io_threads).map(|_| None).collect(),
            unread_bytes: Arc::default(),
            links: [(THIS_NODE, Link::this_node())].into_iter().collect(),
            peers: HashMap::default(),
            reserved: HashMap::default(),
            tokens: HashSet::default(),
            consumer: Default::default(),
            producer: Default::default(),
            context,
        }
    }

    fn shared(&self) -> Shared {
        self.this.upgrade().expect("a method is running on it")
    }

    /// Runs `task`. If it panics the node stops, so that nothing waits for it in vain.
    fn spawn(&self, task: impl Future<Output = ()> + 'static) -> tokio::task::JoinHandle<()> {
        struct Watch(Mailbox);
        impl Drop for Watch {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.post(Command::Stop(Error::panicked("the node's control thread")));
                }
            }
        }
        let watch = Watch(self.mailbox.clone());
        tokio::task::spawn_local(async move {
            let _watch = watch;
            task.await;
        })
    }

    fn spawn_owned(&self, task: impl Future<Output = ()> + 'static) -> Task {
        Task(self.spawn(task).abort_handle())
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Published(published) => self.on_published(&published),
            Command::Request(request) => self.on_request(*request),
            Command::ChannelCommand(channel, ChannelCommand::Locate) => self.on_located(channel),
            Command::ChannelCommand(channel, ChannelCommand::TaskEvent(payload)) => {
                self.send_task_event(channel, payload)
            }
            Command::ChannelCommand(channel, ChannelCommand::Close { finished }) => {
                self.close_request(channel, finished)
            }
            Command::Loop(message) => self.on_message(THIS_NODE, message, Vec::new()),
            Command::IoEvent(_, IoEvent::Message(link, message, len)) => {
                if self.count_read(link, len) > limits::MESSAGE_BACKLOG_BYTES {
                    self.abort(link, "it sends control messages faster than they can be handled");
                }
                self.on_message(link, message, Vec::new());
            }
            Command::IoEvent(_, IoEvent::Down(link, error)) => self.on_link_down(link, &error, false),
            Command::IoEvent(thread, IoEvent::Died(error)) => self.on_io_thread_died(thread, &error),
            Command::Relay(doorbell, dropped) => {
                _ = self.spawn(relay::relay(doorbell, dropped, self.mailbox.clone()))
            }
            Command::Alarm(doorbell, deadline, dropped) => {
                _ = self.spawn(relay::alarm(doorbell, deadline, dropped))
            }
            Command::Inspect(address, reply) => {
                let context = self.context.clone();
                self.spawn(async move { _ = reply.send(dial::inspect(&context, &address).await) });
            }
            Command::Stop(_) => unreachable!("the loop takes it"),
        }
    }

    /// `descriptors` came with the message, on a Unix socket.
    fn on_message(&mut self, link: ConnectionId, message: Message, descriptors: Vec<std::os::fd::OwnedFd>) {
        if !self.links.contains_key(&link) {
            return;
        }
        let outcome = match message {
            Message::Open { channel, partition, subpartition, gate, entry } => {
                self.on_open(link, channel, partition, producer::OpenRequest { subpartition, gate, entry })
            }
            Message::Close { channel, .. } => self.on_close(link, channel),
            Message::TaskEvent { channel, payload } => self.on_task_event(link, channel, &payload),
            Message::Gate { id } => self.on_gate(link, id, Some(descriptors)),
            Message::GateGone { id } => self.on_gate(link, id, None),
            Message::Parked { channel } => self.on_parked(link, channel),
            Message::Opened { channel, memory } => self.on_opened(link, channel, memory),
            Message::Refused { channel, refusal } => self.on_refused(link, channel, refusal),
            Message::TaskEventHandled { channel } => self.on_task_event_handled(link, channel),
            Message::Memory { id } => self.on_memory(link, id, Some(descriptors)),
            Message::MemoryGone { id } => self.on_memory(link, id, None),
        };
        outcome.unwrap_or_else(|fault| self.abort(link, fault));
    }

    /// Fails everything. Returns the tasks that still have last messages to write.
    fn stop(&mut self, cause: &Error) -> Vec<tokio::task::JoinHandle<()>> {
        self.context.registry.stop(cause);
        self.stop_requests(cause);
        self.stop_serving(cause);
        self.io_threads.iter().flatten().for_each(|thread| thread.order(THIS_NODE, IoCommand::Stop));
        self.links.drain().filter_map(|(_, link)| link.into_writer()).collect()
    }
}
