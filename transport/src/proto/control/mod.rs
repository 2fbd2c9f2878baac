//! The life of a node's channels, as one state machine: opening, parking, retrying, closing and
//! losing them. It touches no socket and reads no clock.
//!
//! The caller feeds [`Control::handle`] each [`Input`] with the time, calls [`Control::on_time`] when
//! [`Control::deadline`] has come, and after either carries out every [`Action`]. The control thread
//! does so with sockets, and the simulation with queues.

mod client;
mod connections;
mod consumer;
mod dialer;
mod event_window;
mod parking;
mod producer;
mod receiving;
mod request;
mod sent_sets;
mod served;

use std::sync::Arc;
use std::time::Instant;

use tidegate_shm::ReadySet;

pub use connections::{Action, Attachment, ConnectionId, DialId, Enclosure, Medium, Route, THIS_NODE};
pub use served::ReplayRing;

use super::Fault;
use super::message::{Message, Refusal};
use crate::channel::{ChannelCommand, ChannelId};
use crate::node::stored::Ticket;
use crate::{Error, ErrorExt, Escaped, NodeState, Peer, Request, Result};
use connections::{ConnectionInfo, Connections};
use consumer::Consumer;
use producer::Producer;
use request::RequestState;

/// Something that has happened to a node.
pub enum Input {
    /// The application has opened a partition of this name, or begun to serve a stored one.
    Published(String),
    /// A store's answer to a consumer's request.
    Replay(Ticket, Result<ReplayRing, Refusal>),
    /// A store has news for a consumer on this connection.
    Tell(ConnectionId, Message),
    /// The application has opened a gate with this channel.
    Request(Request),
    /// A gate has joined a union, and its ready set is forwarded.
    Forwarded(Arc<ReadySet>),
    /// A gate wants something for one of its channels.
    Command(ChannelId, ChannelCommand),
    /// A handshake has ended well, whichever side dialed.
    Connected {
        /// The new connection.
        id: ConnectionId,
        /// Who is at its other end.
        peer: Arc<Peer>,
        /// What it is made of.
        medium: Medium,
        /// The peer has passed one of this node's listeners, so it may ask for partitions.
        admitted: bool,
    },
    /// The peer of a connection that this node dialed has since passed one of its listeners.
    Admitted(ConnectionId),
    /// The outcome of an [`Action::Dial`]. An error of kind `Unreachable` is worth another try.
    Dialed(DialId, Result<Route>),
    /// A peer has sent a message.
    Message(ConnectionId, Message, Option<Attachment>),
    /// A connection has ended, or must end.
    Disconnected {
        /// The connection.
        id: ConnectionId,
        /// What its channels fail with.
        error: Error,
        /// A local peer has closed its socket, and so reads this node's memory no more.
        peer_is_gone: bool,
    },
    /// The node stops, and everything on it fails with this. It is the last input.
    Stop(Error),
}

/// The state of one node's channels, on both sides.
pub struct Control {
    node: Arc<NodeState>,
    connections: Connections,
    windows: event_window::EventWindows,
    consumer: Consumer,
    producer: Producer,
}

impl Control {
    /// A node with no channels, and no connection but the one to itself.
    pub fn new(node: Arc<NodeState>) -> Self {
        let (consumer, producer) = (Consumer::new(&node), Producer::new(node.clone()));
        Self { node, connections: Connections::new(), windows: Default::default(), consumer, producer }
    }

    /// Takes one input, which happened at `now`.
    pub fn handle(&mut self, now: Instant, input: Input) {
        let out = &mut self.connections;
        match input {
            Input::Published(name) => self.producer.on_published(out, &name),
            Input::Replay(ticket, answer) if out.up.contains_key(&ticket.connection) => {
                self.producer.client(ticket.connection).on_replay(out, ticket, answer)
            }
            Input::Replay(..) => {}
            Input::Tell(id, message) => out.send(id, message),
            Input::Request(request) => self.consumer.on_request(request),
            Input::Forwarded(ready) => self.consumer.on_forwarded(out, &ready),
            Input::Command(channel, command) => self.consumer.on_command(out, now, channel, command),
            Input::Connected { id, peer, medium, admitted } => {
                let admitted = admitted || self.node.config.serve_dialed_peers;
                out.up.insert(id, ConnectionInfo { peer, medium, admitted });
            }
            Input::Admitted(id) => _ = out.up.entry(id).and_modify(|connection| connection.admitted = true),
            Input::Dialed(dial, outcome) => self.consumer.on_dialed(out, now, dial, &outcome),
            Input::Message(id, message, attachment) => self.on_message(now, id, message, attachment),
            Input::Disconnected { id, error, peer_is_gone } => self.disconnect(now, id, error, peer_is_gone),
            Input::Stop(cause) => {
                self.node.registry.stop(&cause);
                self.consumer.stop(out, &cause);
                self.producer.stop(out, &cause);
                self.windows.stop();
                out.loopback.clear();
                out.up.clear();
            }
        }
        self.deliver_loopback(now);
    }

    /// When [`Control::on_time`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.consumer.deadline()
    }

    /// Times requests out, and retries dials, as far as they are due at `now`.
    pub fn on_time(&mut self, now: Instant) {
        self.consumer.on_time(&mut self.connections, now);
        self.deliver_loopback(now);
    }

    /// The next thing to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.windows.next(&mut self.connections.actions)
    }

    fn deliver_loopback(&mut self, now: Instant) {
        while let Some((message, attachment)) = self.connections.loopback.pop_front() {
            self.on_message(now, THIS_NODE, message, attachment);
        }
    }

    fn on_message(
        &mut self,
        now: Instant,
        id: ConnectionId,
        message: Message,
        attachment: Option<Attachment>,
    ) {
        let Some(ConnectionInfo { peer, .. }) = self.connections.get(id) else { return };
        if let Err(fault) = self.dispatch(id, &peer.name, message, attachment) {
            self.disconnect(now, id, Error::protocol(&peer.name, fault), false);
        }
    }

    fn dispatch(
        &mut self,
        id: ConnectionId,
        peer: &str,
        message: Message,
        attachment: Option<Attachment>,
    ) -> Result<(), Fault> {
        let Self { connections: out, windows, consumer, producer, .. } = self;
        match (message, attachment) {
            (Message::Gate { id: gate }, Some(Attachment::Gate(mapped))) => {
                producer.client(id).on_gate(gate, mapped)?
            }
            (Message::GateForwarded { id: gate, to, entry }, _) => {
                producer.client(id).on_gate_forwarded(gate, to, entry)?
            }
            (Message::GateGone { id: gate }, _) => producer.client(id).on_gate_gone(gate),
            (Message::Open { channel, partition, request }, _) => {
                producer.on_open(out, id, channel, partition, request)?
            }
            (Message::TaskEvent { channel, payload }, _) => {
                producer.on_task_event(out, id, channel, &payload);
                out.send(id, Message::TaskEventHandled { channel });
            }
            (Message::Hold { channel, hold }, _) => producer.client(id).on_hold(channel, hold),
            (Message::Close { channel, finished }, _) => producer.on_close(out, id, channel, finished)?,

            (Message::Memory { id: memory }, Some(Attachment::Memory(mapped))) => {
                consumer.on_memory(id, peer, memory, mapped)?;
            }
            (Message::MemoryGone { id: memory }, _) => consumer.on_memory_gone(id, memory),
            (Message::Parked { channel }, _) => {
                consumer.asked_on(id, channel).map_or(Ok(()), RequestState::on_parked)?
            }
            (Message::Seeking { channel }, _) => {
                _ = consumer.asked_on(id, channel).map(RequestState::on_seeking)
            }
            (Message::Durable { channel, durability }, _) => {
                consumer.asked_on(id, channel).inspect(|state| state.handle().set_durability(durability));
            }
            (Message::Announce { channel, announcement }, _) => {
                consumer.asked_on(id, channel).map_or(Ok(()), |state| state.on_announce(announcement))?
            }
            (Message::Held { channel, checkpoint, durability }, _) => {
                consumer
                    .asked_on(id, channel)
                    .inspect(|state| state.handle().on_held(checkpoint, durability));
            }
            (Message::Opened { channel, opening }, attachment) => {
                consumer.on_opened(out, id, channel, opening, attachment)?
            }
            (Message::Refused { channel, refusal }, _) => {
                consumer.on_refused(out, id, peer, channel, refusal)
            }
            (Message::TaskEventHandled { channel }, _) => {
                consumer.asked_on(id, channel).map_or(Ok(()), RequestState::on_task_event_handled)?;
                windows.on_handled(id);
            }

            (Message::Gate { .. } | Message::Memory { .. }, _) => return Err("descriptors are missing"),
        }
        Ok(())
    }

    fn disconnect(&mut self, now: Instant, id: ConnectionId, error: Error, peer_is_gone: bool) {
        let out = &mut self.connections;
        let Some(ConnectionInfo { peer, .. }) = out.up.remove(&id) else { return };
        log!(DEBUG, "connection to {} is down: {error}", Escaped(&peer.name));
        self.producer.end_all(out, id, &error, peer_is_gone);
        out.actions.push_back(Action::Disconnect(id, error.clone()));
        self.consumer.on_disconnected(out, now, id, &error);
    }
}
