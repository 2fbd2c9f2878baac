//! Connections between the nodes: real protocol on both ends, and queues for sockets.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_shm::{Memory, ReadySet};
use tidegate_transport::proto::control::{Attachment, ConnectionId, Enclosure, Input, Medium};
use tidegate_transport::proto::message::Message;
use tidegate_transport::proto::{Connection, RecvBuffer};
use tidegate_transport::{Error, ErrorExt, Peer, Transport};

use super::handshake::shake_hands;
use super::node::Node;
use crate::seeds::one_in;
use crate::socket::Socket;

pub const LIVENESS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Up,
    /// It forwards nothing, and tells nobody.
    Silent,
    Reset,
}

/// One node's end of a TCP connection.
pub struct TcpEnd {
    /// `None` once it is closed.
    pub protocol: Option<Connection>,
    /// When it last read something.
    pub heard_at: Instant,
    socket: Socket,
}

/// One node's end of a Unix socket.
pub struct UnixEnd {
    /// The control thread's hold on the socket, until it disconnects.
    held: Option<Arc<()>>,
    /// The socket is open while anyone holds it.
    socket: Weak<()>,
    incoming: VecDeque<(Message, Option<Attachment>)>,
}

#[allow(clippy::large_enum_variant)]
pub enum Ends {
    Tcp([TcpEnd; 2], Path),
    Unix([UnixEnd; 2]),
}

/// A connection. Side 0 dialed.
pub struct Wire {
    pub nodes: [usize; 2],
    pub ids: [ConnectionId; 2],
    pub ends: Ends,
}

impl Wire {
    /// Connects two nodes, and tells both.
    pub fn new(all: &[Node], nodes: [usize; 2], transport: Transport, now: Instant, rng: &mut Rng) -> Self {
        let hellos = shake_hands(nodes.map(|node| &*all[node].state), transport, false, rng).unwrap();
        let ends = match transport {
            Transport::Tcp => {
                Ends::Tcp(hellos.map(|it| TcpEnd::new(it.liveness_timeout, now, rng)), Path::Up)
            }
            _ => Ends::Unix([(); 2].map(|()| {
                let socket = Arc::new(());
                UnixEnd { socket: Arc::downgrade(&socket), held: Some(socket), incoming: VecDeque::new() }
            })),
        };
        let ids = nodes.map(|node| all[node].state.new_id());
        for side in 0..2 {
            let node = &all[nodes[side]];
            let medium = match &ends {
                Ends::Tcp(..) => Medium::Tcp(node.signals.clone()),
                Ends::Unix(ends) => Medium::Unix(ends[side].held.clone().unwrap()),
            };
            let peer = Arc::new(Peer { name: "peer".into(), transport });
            node.post(Input::Connected { id: ids[side], peer, medium, admitted: side == 1 });
        }
        Self { nodes, ids, ends }
    }

    pub fn is_open(&self, side: usize) -> bool {
        match &self.ends {
            Ends::Tcp(ends, _) => ends[side].protocol.is_some(),
            Ends::Unix(ends) => ends[side].held.is_some(),
        }
    }

    pub fn protocol(&mut self, side: usize) -> Option<&mut Connection> {
        let Ends::Tcp(ends, _) = &mut self.ends else { return None };
        ends[side].protocol.as_mut()
    }

    /// Sends a message on a Unix socket. Its descriptors are mapped anew, as by another process.
    pub fn send_message(&mut self, side: usize, message: Message, enclosure: Option<Enclosure>) {
        let Ends::Unix(ends) = &mut self.ends else { panic!("{message:?} was meant for a Unix socket") };
        let pass = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().unwrap();
        let attachment = enclosure.map(|enclosure| match enclosure {
            Enclosure::Gate(ready) => {
                Attachment::Gate(ReadySet::attach(ready.descriptors().unwrap().map(pass)).map(Arc::new))
            }
            Enclosure::Memory(writer) => {
                Attachment::Memory(Memory::attach(writer.descriptors().map(pass)).map(Arc::new))
            }
        });
        if ends[1 - side].held.is_some() {
            ends[1 - side].incoming.push_back((message, attachment));
        }
    }

    /// Writes up to `most_bytes`, or gives some written bytes back. False if there was nothing to do.
    pub fn send(&mut self, side: usize, most_bytes: usize) -> bool {
        let Ends::Tcp(ends, _) = &mut self.ends else { return false };
        let [end, peer] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
        end.protocol.as_mut().is_some_and(|protocol| end.socket.send(protocol, &mut peer.socket, most_bytes))
    }

    /// Reads up to `most_bytes`, or one message, or the end. False if there was nothing to read.
    pub fn receive(&mut self, side: usize, node: &mut Node, now: Instant, most_bytes: usize) -> bool {
        let (id, lost) = (self.ids[side], Error::peer_lost("peer", "the connection was closed"));
        let outcome = match &mut self.ends {
            Ends::Tcp(ends, path) if ends[side].protocol.is_none() || *path == Path::Silent => return false,
            Ends::Tcp(_, Path::Reset) => Err(lost),
            Ends::Tcp(ends, _) if ends[side].socket.unread_bytes() > 0 => {
                ends[side].receive(id, node, now, most_bytes)
            }
            Ends::Tcp(ends, _) if ends[1 - side].protocol.is_none() => Err(lost),
            Ends::Tcp(..) => return false,
            Ends::Unix(ends) => match ends[side].incoming.pop_front() {
                Some((message, attachment)) => {
                    node.post(Input::Message(id, message, attachment));
                    Ok(())
                }
                None if ends[side].held.is_some() && ends[1 - side].socket.strong_count() == 0 => Err(lost),
                None => return false,
            },
        };
        outcome.unwrap_or_else(|error| self.fail(side, node, error));
        true
    }

    /// Closes one end, and tells its node why.
    pub fn fail(&mut self, side: usize, node: &Node, error: Error) {
        assert_eq!(error.kind(), tidegate_transport::ErrorKind::PeerLost, "{error}");
        let peer_is_gone = matches!(self.ends, Ends::Unix(_));
        node.post(Input::Disconnected { id: self.ids[side], error, peer_is_gone });
        self.close(side, node);
    }

    pub fn close(&mut self, side: usize, node: &Node) {
        match &mut self.ends {
            Ends::Tcp(ends, _) => {
                node.discard(ends[side].protocol.take());
                ends[side].socket.buffer = RecvBuffer::default();
            }
            Ends::Unix(ends) => (ends[side].held, ends[side].incoming) = Default::default(),
        }
    }
}

impl TcpEnd {
    fn new(peer_timeout: Duration, now: Instant, rng: &mut Rng) -> Self {
        Self {
            protocol: Some(Connection::new("peer".into(), LIVENESS_TIMEOUT, peer_timeout)),
            heard_at: now,
            socket: Socket::new(512 << rng.u32(..10), one_in(rng, 3)),
        }
    }

    fn receive(
        &mut self,
        id: ConnectionId,
        node: &mut Node,
        now: Instant,
        most_bytes: usize,
    ) -> Result<(), Error> {
        let protocol = self.protocol.as_mut().unwrap();
        let (slabs, mut messages) = (node.slabs.as_mut().filter(|_| protocol.is_receiving()), Vec::new());
        self.heard_at = now;
        let outcome = self.socket.receive(protocol, slabs, now, most_bytes, |message| messages.push(message));
        messages.into_iter().for_each(|message| node.post(Input::Message(id, message, None)));
        outcome.map(drop)
    }
}
