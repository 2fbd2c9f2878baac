//! All that an I/O thread does apart from waiting and reading: orders, signals, writes and ticks.
//!
//! Both drivers write with a plain `sendmsg` that neither blocks nor raises SIGPIPE.

use std::io::{self, IoSlice};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use socket2::SockRef;
use tidegate_shm::{Doorbell, SlabPool};

use super::{ConnectionId, EventSender, Inbox, IoCommand, IoEvent, ORDERS};
use crate::node::budget::Use;
use crate::node::state::NodeState;
use crate::proto::message::ChannelId;
use crate::proto::{Connection, Pacer, RecvBuffer};
use crate::{Charge, Error, ErrorExt, Escaped, limits};

const LARGEST_SLAB_BYTES: usize = 1 << 20;
const SMALLEST_SLAB_BYTES: usize = 32 << 10;
const MOST_SLABS: usize = 256;
/// A read this large is part of a stream, whose next bytes are probably on their way.
const STREAM_READ_BYTES: usize = 32 << 10;
/// How long the thread polls for those. A sleep would cost whoever delivers them a wake-up.
const STREAM_POLL: Duration = Duration::from_micros(50);

struct TcpConnection {
    socket: Arc<TcpStream>,
    connection: Box<Connection>,
    /// The socket is full, and the driver waits for it to drain.
    blocked: bool,
    /// The last byte is out, or none can go. The reading side says when and why it is over.
    mute: bool,
    next_tick: Instant,
    pacer: Pacer,
}

#[derive(Clone, Copy)]
enum EntryUse {
    None,
    Flushed(ConnectionId, ChannelId),
    Consumed(ConnectionId, ChannelId),
}

pub(super) struct IoLoop {
    pub(super) context: Arc<NodeState>,
    inbox: Arc<Inbox>,
    news: EventSender,
    peers: HashMap<ConnectionId, TcpConnection>,
    /// What each entry of the ready set stands for.
    entries: Vec<EntryUse>,
    signalled: Vec<usize>,
    /// Connections that the driver has yet to take up.
    pub(super) adopted: Vec<(ConnectionId, Arc<TcpStream>)>,
    pub(super) slabs: Option<SlabPool>,
    slab_charge: Option<Charge>,
    registered_bytes: u64,
    next_tick: Option<Instant>,
    stop_by: Option<Instant>,
    poll_until: Option<Instant>,
}

impl IoLoop {
    pub(super) fn new(context: Arc<NodeState>, inbox: Arc<Inbox>, news: EventSender) -> Self {
        Self {
            context,
            inbox,
            news,
            peers: HashMap::default(),
            entries: Vec::new(),
            signalled: Vec::new(),
            adopted: Vec::new(),
            slabs: None,
            slab_charge: None,
            registered_bytes: 0,
            next_tick: None,
            stop_by: None,
            poll_until: None,
        }
    }

    pub(super) fn doorbell(&self) -> &Arc<Doorbell> {
        self.inbox.ready.doorbell()
    }

    pub(super) fn is_done(&self) -> bool {
        self.stop_by.is_some() && self.peers.is_empty()
    }

    /// `None` if the connection is gone, else whether it waits for its socket to drain.
    pub(super) fn is_blocked(&self, link: ConnectionId) -> Option<bool> {
        self.peers.get(&link).map(|peer| peer.blocked)
    }

    pub(super) fn on_writable(&mut self, link: ConnectionId) {
        self.peers.get_mut(&link).into_iter().for_each(|peer| peer.blocked = false);
    }

    /// Takes orders and signals. False if there were none.
    pub(super) fn collect(&mut self) -> bool {
        self.inbox.ready.collect(|entry| self.signalled.push(entry));
        if self.signalled.is_empty() {
            return false;
        }
        // Orders first, whether or not their own signal is among these: one may name an entry.
        while let Some((link, order)) = self.inbox.orders.pop() {
            self.obey(link, order);
        }
        for entry in self.signalled.drain(..).filter(|&entry| entry != ORDERS) {
            let (link, channel, act): (_, _, fn(&mut Connection, ChannelId)) = match self.entries.get(entry) {
                Some(&EntryUse::Flushed(link, channel)) => (link, channel, Connection::on_flushed),
                Some(&EntryUse::Consumed(link, channel)) => (link, channel, Connection::on_consumed),
                Some(EntryUse::None) | None => continue,
            };
            self.peers.get_mut(&link).into_iter().for_each(|peer| act(&mut peer.connection, channel));
        }
        true
    }

    fn obey(&mut self, link: ConnectionId, order: IoCommand) {
        match &order {
            IoCommand::Receive { channel, entry, .. } => {
                self.open_slabs();
                self.route(*entry, EntryUse::Consumed(link, *channel));
            }
            IoCommand::Serve { channel, entry, .. } => self.route(*entry, EntryUse::Flushed(link, *channel)),
            _ => {}
        }
        match (order, self.peers.get_mut(&link).map(|peer| &mut peer.connection)) {
            (IoCommand::Adopt(socket, mut connection), _) => {
                tracing::debug!("link to {} is up", Escaped(connection.peer()));
                let (socket, next_tick) = (Arc::new(socket), Instant::now() + connection.tick_interval());
                self.next_tick = Some(self.next_tick.map_or(next_tick, |due| due.min(next_tick)));
                let pacer = Pacer::new(Instant::now());
                queue_at_most(&socket, &mut connection, pacer.queue_bytes());
                self.adopted.push((link, socket.clone()));
                self.peers.insert(
                    link,
                    TcpConnection { socket, connection, blocked: false, mute: false, next_tick, pacer },
                );
                self.context.counters.connections.fetch_add(1, Relaxed);
            }
            (IoCommand::Stop, _) => {
                self.stop_by = Some(Instant::now() + limits::LINGER);
                self.peers.values_mut().for_each(|peer| peer.connection.close("its node shut down"));
            }
            (IoCommand::Abort(error), _) => self.fail(link, error),
            (IoCommand::Receive { channel, inbound, .. }, Some(connection)) => {
                connection.add_inbound(channel, *inbound)
            }
            (IoCommand::Serve { channel, outbound, opened, .. }, Some(connection)) => {
                connection.send_message(&opened);
                connection.add_outbound(channel, *outbound)
            }
            (IoCommand::Unserve(channel), Some(connection)) => connection.remove_outbound(channel),
            (IoCommand::Send(message), Some(connection)) => connection.send_message(&message),
            (_, None) => {}
        }
    }

    fn route(&mut self, entry: usize, route: EntryUse) {
        if self.entries.len() <= entry {
            self.entries.resize(entry + 1, EntryUse::None);
        }
        self.entries[entry] = route;
    }

    /// Maps the receive slabs, if the budget has room. Without them every frame is copied.
    fn open_slabs(&mut self) {
        if self.slabs.is_some() {
            return;
        }
        let (config, budget) = (&self.context.config, &self.context.budget);
        let wanted_bytes = budget.total_bytes() / 8 / config.io_threads;
        let slab_bytes = 1 << (wanted_bytes / 8).clamp(SMALLEST_SLAB_BYTES, LARGEST_SLAB_BYTES).ilog2();
        let charge = budget.charge(Use::Receiving, |free| {
            (free.min(wanted_bytes) / slab_bytes).min(MOST_SLABS) * slab_bytes
        });
        let count = charge.bytes() / slab_bytes;
        if count >= 2
            && let Ok(slabs) = SlabPool::new(count, slab_bytes, config.huge_pages)
        {
            self.inbox.pins.store(count / 2, Relaxed);
            (self.slabs, self.slab_charge) = (Some(slabs), Some(charge));
        }
    }

    /// Counts slabs that the driver has registered, for as long as this lives.
    pub(super) fn count_registered(&mut self, bytes: usize) {
        self.registered_bytes += bytes as u64;
        self.context.counters.registered_bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// Writes one batch on each connection. True if any has more that it could write at once.
    pub(super) fn send(&mut self) -> bool {
        let (mut more, mut failed) = (false, Vec::new());
        for (link, peer) in self.peers.iter_mut().filter(|(_, peer)| !peer.blocked && !peer.mute) {
            if peer.connection.wants_to_send() {
                failed.extend(peer.send().err().map(|error| (*link, error)));
                more |= !peer.blocked && !peer.mute && peer.connection.wants_to_send();
            }
            if self.stop_by.is_some() && !peer.connection.wants_to_send() {
                // Then wait for the peer to close: closing with bytes unread would reset the
                // connection, and could discard what was just written.
                let _ = peer.socket.shutdown(Shutdown::Write);
                peer.mute = true;
            }
        }
        failed.into_iter().for_each(|(link, error)| self.fail(link, error));
        more
    }

    /// Where the next read of `link` goes.
    pub(super) fn space<'i>(
        &mut self,
        link: ConnectionId,
        recv_buffer: &'i mut RecvBuffer,
    ) -> (&'i mut [u8], Option<usize>) {
        let receiving = self.peers.get(&link).is_some_and(|peer| peer.connection.is_receiving());
        recv_buffer.space(self.slabs.as_mut().filter(|_| receiving))
    }

    /// Handles the outcome of a read into [`IoLoop::space`].
    pub(super) fn on_read(
        &mut self,
        link: ConnectionId,
        recv_buffer: &mut RecvBuffer,
        outcome: io::Result<usize>,
    ) {
        let Some(TcpConnection { connection, .. }) = self.peers.get_mut(&link) else { return };
        let outcome = match outcome {
            Ok(0) => Err(Error::peer_lost(connection.peer(), "the connection was closed")),
            Ok(len) => {
                recv_buffer.filled(len);
                if len >= STREAM_READ_BYTES {
                    self.poll_until = Some(Instant::now() + STREAM_POLL);
                }
                let deliver = |message, len| (self.news)(IoEvent::Message(link, message, len));
                let outcome = connection.receive(recv_buffer, self.slabs.as_ref(), deliver);
                self.context.counters.received_bytes.fetch_add(len as u64, Relaxed);
                self.context.counters.copied_bytes.fetch_add(connection.take_copied_bytes(), Relaxed);
                outcome
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(())
            }
            Err(error) => Err(Error::peer_lost(connection.peer(), &error).caused_by(&error)),
        };
        outcome.unwrap_or_else(|error| self.fail(link, error));
    }

    /// Whether the driver should give way to other threads and look again, and not sleep yet.
    pub(super) fn expects_more(&mut self) -> bool {
        self.poll_until = self.poll_until.filter(|until| Instant::now() < *until);
        self.poll_until.is_some()
    }

    /// When [`IoLoop::tick`] is next due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_tick.into_iter().chain(self.stop_by).min()
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        let overdue = self.stop_by.is_some_and(|stop_by| now >= stop_by);
        let mut failed = Vec::new();
        for (link, peer) in self.peers.iter_mut().filter(|(_, peer)| overdue || peer.next_tick <= now) {
            peer.next_tick = now + peer.connection.tick_interval();
            let outcome = if overdue { Err(Error::shutdown()) } else { peer.connection.tick() };
            failed.extend(outcome.err().map(|error| (*link, error)));
        }
        failed.into_iter().for_each(|(link, error)| self.fail(link, error));
        self.next_tick = self.peers.values().map(|peer| peer.next_tick).min();
    }

    /// Ends a connection. Shutting its socket down completes whatever the driver has in flight.
    pub(super) fn fail(&mut self, link: ConnectionId, error: Error) {
        let Some(mut peer) = self.peers.remove(&link) else { return };
        peer.connection.fail(&error);
        // A peer that cannot be heard may still hear this, and need not wait out its own timeout.
        peer.connection.close(&format!("it closed the connection, saying: {error}"));
        if !peer.mute {
            let _ = peer.send();
        }
        let _ = peer.socket.shutdown(Shutdown::Both);
        self.context.counters.connections.fetch_sub(1, Relaxed);
        (self.news)(IoEvent::Down(link, error));
    }
}

impl TcpConnection {
    fn send(&mut self) -> Result<(), Error> {
        let socket = SockRef::from(&*self.socket);
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        let mut sent_bytes = 0;
        let write = |slices: &[IoSlice<'_>]| {
            socket.send_vectored_with_flags(slices, flags).inspect(|len| sent_bytes = *len)
        };
        match self.connection.send(write)? {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.blocked = true,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // What the peer sent before it left is still to be read. If the reading side sees
            // nothing wrong, the peer misses the heartbeats and closes.
            Err(_) => self.mute = true,
        }
        if let Some(bytes) = self.pacer.wrote(sent_bytes, self.blocked, Instant::now()) {
            queue_at_most(&self.socket, &mut self.connection, bytes);
        }
        Ok(())
    }
}

/// Limits what waits in the socket, and the batch behind that.
fn queue_at_most(socket: &TcpStream, connection: &mut Connection, bytes: usize) {
    // Where the option is refused, only latency suffers.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(bytes as u32);
    connection.set_batch_bytes(bytes / 2);
}

impl Drop for IoLoop {
    fn drop(&mut self) {
        self.context.counters.registered_bytes.fetch_sub(self.registered_bytes, Relaxed);
        // Only a failed driver leaves connections behind.
        self.context.counters.connections.fetch_sub(self.peers.len(), Relaxed);
        for peer in self.peers.values_mut() {
            peer.connection.fail(&Error::panicked("the I/O thread"));
            let _ = peer.socket.shutdown(Shutdown::Both);
        }
    }
}
