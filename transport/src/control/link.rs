//! Connections to peers, as the control thread sees them: adding one, sending on it, losing it.

use std::sync::Arc;

use super::{Command, Control, Shared, consumer, local, producer};
use crate::io::{ConnectionId, IoCommand, IoEvent, IoThread};
use crate::proto::handshake::Hello;
use crate::proto::message::Message;
use crate::proto::{Connection, Fault};
use crate::{Error, ErrorExt, Result, Transport, lock};

/// The link from a node to itself.
pub(super) const THIS_NODE: ConnectionId = 0;

pub(super) enum Carrier {
    Loop,
    Unix(local::Pipe),
    Tcp { thread: usize },
}

pub(super) struct Link {
    pub(super) peer: Arc<str>,
    pub(super) carrier: Carrier,
    /// The peer has passed one of this node's listeners, so it may ask for partitions.
    pub(super) admitted: bool,
    pub(super) requested: consumer::PerLink,
    pub(super) served: producer::PerLink,
}

impl Link {
    fn new(peer: Arc<str>, carrier: Carrier, admitted: bool) -> Self {
        Self { peer, carrier, admitted, requested: Default::default(), served: Default::default() }
    }

    pub(super) fn this_node() -> Self {
        Self::new("this node".into(), Carrier::Loop, true)
    }

    pub(super) fn transport(&self) -> Transport {
        match self.carrier {
            Carrier::Loop => Transport::Thread,
            Carrier::Unix(_) => Transport::Shm,
            Carrier::Tcp { .. } => Transport::Tcp,
        }
    }

    pub(super) fn into_writer(self) -> Option<tokio::task::JoinHandle<()>> {
        match self.carrier {
            Carrier::Unix(pipe) => Some(pipe.into_writer()),
            _ => None,
        }
    }
}

impl Control {
    pub(super) fn add_unix_link(
        &mut self,
        stream: tokio::net::UnixStream,
        peer: Arc<str>,
        admitted: bool,
    ) -> Result<ConnectionId> {
        let id = self.context.new_id();
        let pipe = local::Pipe::open(self, id, stream, &peer)
            .map_err(|error| Error::os("set up a connection", &error))?;
        self.links.insert(id, Link::new(peer, Carrier::Unix(pipe), admitted));
        Ok(id)
    }

    /// Claims a number for a new connection to `hello`'s sender, until its [`Reservation`] is
    /// dropped. `None` if this node is the one of the two that decides, and has a connection.
    pub(super) fn reserve(&mut self, hello: &Hello) -> Option<Reservation> {
        let peer = hello.incarnation;
        let known = self.peers.contains_key(&peer) || self.reserved.values().any(|(other, _)| *other == peer);
        if known && self.context.incarnation < peer {
            return None;
        }
        let link = self.context.new_id();
        self.reserved.insert(link, (peer, false));
        Some(Reservation(self.shared(), link))
    }

    /// Lets a peer that has passed a listener ask for partitions on the connection that stays.
    pub(super) fn admit(&mut self, incarnation: u128) {
        if let Some(link) = self.peers.get(&incarnation).and_then(|link| self.links.get_mut(link)) {
            link.admitted = true;
        }
        self.reserved.values_mut().for_each(|(peer, admitted)| *admitted |= *peer == incarnation);
    }

    /// Hands a TCP connection to the I/O thread that has the fewest.
    pub(super) fn add_tcp_link(
        &mut self,
        id: ConnectionId,
        stream: tokio::net::TcpStream,
        hello: &Hello,
        peer: Arc<str>,
        admitted: bool,
    ) -> Result<()> {
        let stream = stream.into_std().map_err(|error| Error::os("set up a connection", &error))?;
        let load = |index: &usize| {
            self.links
                .values()
                .filter(|link| matches!(link.carrier, Carrier::Tcp { thread } if thread == *index))
                .count()
        };
        let thread = (0..self.io_threads.len()).min_by_key(load).expect("there is at least one");
        if self.io_threads[thread].is_none() {
            let (mailbox, unread_bytes) = (self.mailbox.clone(), self.unread_bytes.clone());
            let news = Arc::new(move |mut news| {
                if let IoEvent::Message(link, _, len) = &mut news {
                    *len += size_of::<Command>();
                    *lock(&unread_bytes).entry(*link).or_default() += *len;
                }
                mailbox.post(Command::IoEvent(thread, news));
            });
            self.io_threads[thread] =
                Some(IoThread::start(&self.context, thread, news, self.caller_driver.clone())?);
        }
        let connection =
            Connection::new(peer.clone(), self.context.config.liveness_timeout, hello.liveness_timeout);
        let admitted = admitted || self.reserved.get(&id).is_some_and(|(_, admitted)| *admitted);
        self.links.insert(id, Link::new(peer, Carrier::Tcp { thread }, admitted));
        self.peers.insert(hello.incarnation, id);
        self.order(id, IoCommand::Adopt(stream, Box::new(connection)));
        Ok(())
    }

    /// A message of `len` has left the mailbox. Returns the bytes of `link`'s that still wait there.
    pub(super) fn count_read(&self, link: ConnectionId, len: usize) -> usize {
        let mut unread = lock(&self.unread_bytes);
        let left_bytes = unread.remove(&link).unwrap_or_default() - len;
        unread.extend((left_bytes > 0).then_some((link, left_bytes)));
        left_bytes
    }

    pub(super) fn io_thread(&mut self, link: ConnectionId) -> Option<&mut IoThread> {
        match self.links.get(&link)?.carrier {
            Carrier::Tcp { thread } => self.io_threads[thread].as_mut(),
            _ => None,
        }
    }

    pub(super) fn order(&mut self, link: ConnectionId, order: IoCommand) {
        if let Some(thread) = self.io_thread(link) {
            thread.order(link, order);
        }
    }

    pub(super) fn send(&mut self, link: ConnectionId, message: Message) {
        match self.links.get(&link).map(|link| &link.carrier) {
            Some(Carrier::Loop) => self.mailbox.post(Command::Loop(message)),
            Some(Carrier::Unix(pipe)) => pipe.send(&message, local::Enclosure::None),
            Some(Carrier::Tcp { .. }) => self.order(link, IoCommand::Send(message)),
            None => {}
        }
    }

    /// Ends a link whose peer broke the protocol.
    pub(super) fn abort(&mut self, id: ConnectionId, fault: Fault) {
        let Some(link) = self.links.get(&id) else { return };
        let error = Error::protocol(&link.peer, fault);
        self.order(id, IoCommand::Abort(error.clone()));
        self.on_link_down(id, &error, false);
    }

    /// `peer_is_gone` says that a local peer has closed its socket, and so reads nothing any more.
    pub(super) fn on_link_down(&mut self, id: ConnectionId, error: &Error, peer_is_gone: bool) {
        let Some(link) = self.links.get(&id) else { return };
        tracing::debug!("link to {} is down: {error}", crate::Escaped(&link.peer));
        self.peers.retain(|_, link| *link != id);
        self.stop_serving_link(id, error, peer_is_gone);
        let orphans = self.detach_requests(id, error);
        if let Some(writer) = self.links.remove(&id).and_then(Link::into_writer) {
            writer.abort();
        }
        orphans.into_iter().for_each(|channel| self.route(channel, Some(error)));
    }

    pub(super) fn on_io_thread_died(&mut self, index: usize, error: &Error) {
        let its = |link: &Link| matches!(link.carrier, Carrier::Tcp { thread } if thread == index);
        let links: Vec<_> = self.links.iter().filter(|(_, link)| its(link)).map(|(id, _)| *id).collect();
        links.into_iter().for_each(|link| self.on_link_down(link, error, false));
        // The next connection starts a new one.
        self.io_threads[index].take().into_iter().for_each(|mut thread| thread.join());
    }
}

/// Holds a peer's place during the last step of a handshake.
pub(super) struct Reservation(Shared, pub(super) ConnectionId);

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Ok(mut control) = self.0.try_borrow_mut() {
            control.reserved.remove(&self.1);
        }
    }
}
