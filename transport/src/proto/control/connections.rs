//! The connections that are up, and the queue of what the state machine wants done.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use tidegate_shm::{Memory, ReadLease, ReadySet, SharedWriter};

use crate::channel::ChannelId;
use crate::proto::message::{Message, Refusal};
use crate::proto::{ConnectionCommand, IoSignals};
use crate::{Address, Error, Peer, PublishedPartition, Transport};

/// A node's number for a connection. It never uses one twice.
pub type ConnectionId = u64;

/// The connections that lead to one node: one, or with the `connections` setting several.
pub type Route = Vec<ConnectionId>;

/// A node's number for its efforts to reach one address.
pub type DialId = u64;

/// The connection from a node to itself.
pub const THIS_NODE: ConnectionId = 0;

/// What a connection is made of.
#[derive(Clone)]
pub enum Medium {
    /// A queue inside the state machine.
    Loopback,
    /// A Unix socket, which stays open while this value lives. Whoever reads the peer's memory holds
    /// it, because the peer reuses that memory once the socket closes.
    Unix(Arc<dyn Send + Sync>),
    /// A TCP connection, on the I/O thread that has these signals.
    Tcp(Arc<IoSignals>),
}

/// Memory whose descriptors go out with a message.
pub enum Enclosure {
    /// With [`Message::Gate`].
    Gate(Arc<ReadySet>),
    /// With [`Message::Memory`].
    Memory(Arc<SharedWriter>),
}

/// Memory that came in with a message, or why it could not be mapped.
pub enum Attachment {
    /// With [`Message::Gate`].
    Gate(io::Result<Arc<ReadySet>>),
    /// With [`Message::Memory`].
    Memory(io::Result<Arc<Memory>>),
    /// With a node's [`Message::Opened`] to itself.
    Ring(ReadLease, Arc<PublishedPartition>),
}

/// What the state machine wants done. Actions are carried out in order.
pub enum Action {
    /// Make one attempt to reach an address, and report it as `Input::Dialed`.
    Dial(DialId, Address),
    /// Nobody waits for that attempt any more.
    CancelDial(DialId),
    /// Write a message to a Unix socket.
    Unix(ConnectionId, Message, Option<Enclosure>),
    /// Pass a command to a TCP connection.
    Tcp(ConnectionId, ConnectionCommand),
    /// Close a connection, for this reason, if it is not closed already.
    Disconnect(ConnectionId, Error),
}

#[derive(Clone)]
pub(super) struct ConnectionInfo {
    pub(super) peer: Arc<Peer>,
    pub(super) medium: Medium,
    /// The peer may ask for partitions: it has passed a listener, or this node serves peers that it dialed.
    pub(super) admitted: bool,
}

pub(super) struct Connections {
    pub(super) up: BTreeMap<ConnectionId, ConnectionInfo>,
    pub(super) actions: VecDeque<Action>,
    /// This node's messages to itself.
    pub(super) loopback: VecDeque<(Message, Option<Attachment>)>,
}

impl Connections {
    pub(super) fn new() -> Self {
        let peer = Peer { name: "this node".into(), transport: Transport::Thread };
        let this_node = ConnectionInfo { peer: Arc::new(peer), medium: Medium::Loopback, admitted: true };
        Self { up: [(THIS_NODE, this_node)].into(), actions: VecDeque::new(), loopback: VecDeque::new() }
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<ConnectionInfo> {
        self.up.get(&id).cloned()
    }

    /// Does nothing if the connection is down.
    pub(super) fn send(&mut self, id: ConnectionId, message: Message) {
        match self.up.get(&id).map(|connection| &connection.medium) {
            Some(Medium::Loopback) => self.loopback.push_back((message, None)),
            Some(Medium::Unix(_)) => self.actions.push_back(Action::Unix(id, message, None)),
            Some(Medium::Tcp(_)) => self.command(id, ConnectionCommand::Send(message)),
            None => {}
        }
    }

    pub(super) fn refuse(&mut self, id: ConnectionId, channel: ChannelId, refusal: Refusal) {
        self.send(id, Message::Refused { channel, refusal });
    }

    /// Does nothing if the connection is down.
    pub(super) fn command(&mut self, id: ConnectionId, command: ConnectionCommand) {
        if self.up.contains_key(&id) {
            self.actions.push_back(Action::Tcp(id, command));
        }
    }
}

/// Counts the channels that use each gate or partition, so that its memory is sent to a local peer
/// for the first of them, and withdrawn after the last.
#[derive(Default)]
pub(super) struct UseCounts(BTreeMap<u64, usize>);

impl UseCounts {
    /// True for the first use of `id`.
    pub(super) fn add(&mut self, id: u64) -> bool {
        let count = self.0.entry(id).or_default();
        *count += 1;
        *count == 1
    }

    pub(super) fn contains(&self, id: u64) -> bool {
        self.0.contains_key(&id)
    }

    /// True if that was the last use of `id`.
    pub(super) fn remove(&mut self, id: u64) -> bool {
        let Some(count) = self.0.get_mut(&id) else { return false };
        *count -= 1;
        *count == 0 && self.0.remove(&id).is_some()
    }
}
