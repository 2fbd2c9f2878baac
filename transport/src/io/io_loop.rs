//! All that an I/O thread does apart from waiting and reading: commands, signals, writes and ticks.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam_queue::SegQueue;
use foldhash::HashMap;
use tidegate_shm::Doorbell;

use super::busy_poll::BusyPoll;
use super::mailbox::{ControlCommand, IoEvent};
use super::tcp::{LentWrites, ReadBuffers, TcpConnection, WriteId};
use crate::channel::ChannelId;
use crate::proto::control::ConnectionId;
use crate::proto::{Connection, ConnectionCommand, IoSignals};
use crate::{Error, ErrorExt, Escaped, NodeState, SlabPool, limits, lock};

/// With this few connections, a driver that expects an answer reads each one with a plain call. Asking
/// epoll first would take one more system call for each message, and going through the ring three.
pub(super) const DIRECT_READS: usize = 2;

/// What the control thread asks of an I/O thread.
pub(super) enum IoCommand {
    /// Take a connection whose handshake is over.
    Adopt(ConnectionId, Box<TcpConnection>),
    Connection(ConnectionId, ConnectionCommand),
    /// Close a connection at once.
    Abort(ConnectionId, Error),
    /// Close every connection in order, and end the thread.
    Stop,
}

pub(super) type EventSender = Arc<dyn Fn(IoEvent) + Send + Sync>;

/// How other threads reach an I/O thread.
pub(super) struct IoInbox {
    pub(super) commands: SegQueue<IoCommand>,
    pub(super) signals: Arc<IoSignals>,
}

/// What a signal on an entry of the ready set means.
#[derive(Clone, Copy)]
enum EntryUse {
    None,
    /// A served channel's writer has flushed.
    Flushed(ConnectionId, ChannelId),
    /// A received channel's gate has consumed something.
    Consumed(ConnectionId, ChannelId),
}

pub(super) struct IoLoop {
    pub(super) node: Arc<NodeState>,
    inbox: Arc<IoInbox>,
    events: EventSender,
    pub(super) connections: HashMap<ConnectionId, TcpConnection>,
    /// Connections that are down while the kernel still reads their rings, which must stay lent until then.
    draining: HashMap<ConnectionId, (Box<Connection>, LentWrites)>,
    entries: Vec<EntryUse>,
    signalled: Vec<usize>,
    /// Connections that the driver has yet to take up.
    pub(super) adopted: Vec<(ConnectionId, Arc<TcpStream>, ReadBuffers)>,
    /// From the first channel that it receives.
    pub(super) slabs: Option<SlabPool>,
    registered_bytes: u64,
    next_tick: Option<Instant>,
    stop_by: Option<Instant>,
    busy_poll: BusyPoll,
}

impl IoLoop {
    pub(super) fn new(node: Arc<NodeState>, inbox: Arc<IoInbox>, events: EventSender) -> Self {
        Self {
            node,
            inbox,
            events,
            connections: HashMap::default(),
            draining: HashMap::default(),
            entries: Vec::new(),
            signalled: Vec::new(),
            adopted: Vec::new(),
            slabs: None,
            registered_bytes: 0,
            next_tick: None,
            stop_by: None,
            busy_poll: BusyPoll::default(),
        }
    }

    pub(super) fn doorbell(&self) -> &Arc<Doorbell> {
        self.inbox.signals.ready.doorbell()
    }

    pub(super) fn is_done(&self) -> bool {
        self.stop_by.is_some() && self.connections.is_empty() && self.draining.is_empty()
    }

    /// `None` if the connection is gone, else whether it waits for its socket to drain.
    pub(super) fn is_blocked(&self, id: ConnectionId) -> Option<bool> {
        self.connections.get(&id).map(TcpConnection::awaits_room)
    }

    pub(super) fn on_writable(&mut self, id: ConnectionId) {
        self.connections.get_mut(&id).into_iter().for_each(TcpConnection::on_writable);
    }

    /// Takes commands and signals. False if there were none.
    pub(super) fn collect(&mut self) -> bool {
        self.inbox.signals.ready.collect(|entry| self.signalled.push(entry));
        if self.signalled.is_empty() {
            return false;
        }
        // Commands first, whether or not their own signal is among these: one may name an entry.
        while let Some(command) = self.inbox.commands.pop() {
            self.handle(command);
        }
        let mut now = None;
        for entry in self.signalled.drain(..) {
            match self.entries.get(entry) {
                Some(EntryUse::Flushed(id, channel))
                    if let Some(connection) = self.connections.get_mut(id) =>
                {
                    connection.protocol.on_flushed(*channel);
                    self.busy_poll.on_flushed();
                }
                Some(EntryUse::Consumed(id, channel))
                    if let Some(connection) = self.connections.get_mut(id) =>
                {
                    connection.protocol.on_consumed(*channel, *now.get_or_insert_with(Instant::now));
                }
                _ => {}
            }
        }
        true
    }

    fn handle(&mut self, command: IoCommand) {
        match command {
            IoCommand::Adopt(id, connection) => {
                log!(DEBUG, "connection to {} is up", Escaped(connection.protocol.peer()));
                self.next_tick = self.next_tick.into_iter().chain([connection.next_tick]).min();
                let (socket, mut buffers) = (connection.socket.clone(), connection.read_buffers());
                self.connections.insert(id, *connection);
                lock(&self.node.tcp_stats).add(id, &socket);
                self.node.counters.connections.fetch_add(1, Relaxed);
                if !buffers.wrapped.is_empty() {
                    // The handshake may have read the first frames into the stream.
                    self.receive(id, &mut buffers, 0).unwrap_or_else(|error| self.fail(id, error));
                }
                self.adopted.push((id, socket, buffers));
            }
            IoCommand::Connection(id, command) => {
                match command {
                    ConnectionCommand::Receive { channel, entry, .. } => {
                        // If they cannot be mapped, frames are read into the heap.
                        let open = || SlabPool::for_io_thread(&self.node.lender, &self.node.config).ok();
                        self.slabs = self.slabs.take().or_else(open);
                        self.assign(entry, EntryUse::Consumed(id, channel));
                    }
                    ConnectionCommand::Serve { channel, entry, .. } => {
                        self.assign(entry, EntryUse::Flushed(id, channel))
                    }
                    _ => {}
                }
                match self.connections.get_mut(&id) {
                    Some(connection) => connection.protocol.apply(command),
                    None => (self.events)(IoEvent::Discard(Box::new(command))),
                }
            }
            IoCommand::Abort(id, error) => self.fail(id, error),
            IoCommand::Stop => {
                self.stop_by = Some(Instant::now() + limits::LINGER);
                self.connections
                    .values_mut()
                    .for_each(|connection| connection.protocol.close("its node shut down"));
            }
        }
    }

    fn assign(&mut self, entry: usize, meaning: EntryUse) {
        if self.entries.len() <= entry {
            self.entries.resize(entry + 1, EntryUse::None);
        }
        self.entries[entry] = meaning;
    }

    /// Reports the slabs that the driver has registered, for as long as this lives.
    #[cfg_attr(not(target_env = "gnu"), expect(dead_code, reason = "only the io_uring driver registers"))]
    pub(super) fn set_registered_bytes(&mut self, bytes: usize) {
        let old_bytes = std::mem::replace(&mut self.registered_bytes, bytes as u64);
        self.node.counters.registered_bytes.fetch_add(self.registered_bytes.wrapping_sub(old_bytes), Relaxed);
    }

    /// Writes one batch on each connection that is `due`. True if any has more that it could write at once.
    pub(super) fn send(&mut self, due: impl Fn(&TcpConnection) -> bool) -> bool {
        let (mut more, mut failed) = (false, Vec::new());
        for (id, connection) in &mut self.connections {
            if connection.can_send() && due(connection) {
                failed.extend(connection.send().err().map(|error| (*id, error)));
            }
            more |= connection.can_send();
            if self.stop_by.is_some() {
                connection.finish_writing();
            }
        }
        failed.into_iter().for_each(|(id, error)| self.fail(id, error));
        more
    }

    /// The kernel has stopped reading the bytes of a write that was not copied.
    #[cfg_attr(not(target_env = "gnu"), expect(dead_code, reason = "only the io_uring driver lends"))]
    pub(super) fn on_notice(&mut self, id: ConnectionId, write: WriteId) {
        if let Some(TcpConnection { protocol, lent, .. }) = self.connections.get_mut(&id) {
            protocol.on_reusable(lent.on_notice(write));
        } else if let Some((_, lent)) = self.draining.get_mut(&id) {
            lent.on_notice(write);
            if lent.is_empty() {
                (self.events)(IoEvent::Discard(Box::new(self.draining.remove(&id))));
            }
        }
    }

    /// Where the next read of `id` goes, and the index of that slab if it is one of the pool.
    pub(super) fn space<'b>(
        &mut self,
        id: ConnectionId,
        buffers: &'b mut ReadBuffers,
    ) -> (&'b mut [u8], Option<usize>) {
        if !buffers.wrapped.is_empty() {
            return (&mut buffers.wrapped, None);
        }
        let receiving =
            self.connections.get(&id).is_some_and(|connection| connection.protocol.is_receiving());
        buffers.frames.space(self.slabs.as_mut().filter(|_| receiving))
    }

    /// Handles the outcome of a read into [`IoLoop::space`].
    pub(super) fn on_read(
        &mut self,
        id: ConnectionId,
        buffers: &mut ReadBuffers,
        outcome: io::Result<usize>,
    ) {
        let Some(TcpConnection { protocol, .. }) = self.connections.get(&id) else { return };
        let outcome = match outcome {
            Ok(0) => Err(Error::peer_lost(protocol.peer(), "the connection was closed")),
            Ok(len) => self.receive(id, buffers, len),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(())
            }
            Err(error) => Err(Error::peer_lost(protocol.peer(), &error).caused_by(&error)),
        };
        outcome.unwrap_or_else(|error| self.fail(id, error));
    }

    /// Hands the `len` bytes of one read to the protocol.
    fn receive(&mut self, id: ConnectionId, buffers: &mut ReadBuffers, len: usize) -> crate::Result<()> {
        let Some(TcpConnection { protocol, stream, unhandled, .. }) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let (now, counters) = (Instant::now(), &self.node.counters);
        if protocol.is_receiving() {
            self.busy_poll.on_read(len, now);
        }
        counters.received_bytes.fetch_add(len as u64, Relaxed);
        let mut wrapped = buffers.wrapped.get(..len).unwrap_or_default();
        loop {
            let (filled_bytes, unwrapped_bytes) = match stream {
                None => (len, 0),
                Some(stream) => {
                    let pool = self.slabs.as_mut().filter(|_| protocol.is_receiving());
                    match stream.unwrap(&mut wrapped, buffers.frames.space(pool).0)? {
                        0 => return Ok(()),
                        len => (len, len as u64),
                    }
                }
            };
            buffers.frames.filled(filled_bytes);
            let deliver = |message, len: usize| {
                let waiting = unhandled.reserve(len + size_of::<ControlCommand>(), 0);
                let waiting = waiting.or(Err("it sends control messages faster than they can be handled"))?;
                (self.events)(IoEvent::Message(id, message, waiting));
                Ok(())
            };
            let outcome = protocol.receive(&mut buffers.frames, now, deliver);
            counters.copied_bytes.fetch_add(protocol.take_copied_bytes() + unwrapped_bytes, Relaxed);
            if outcome.is_err() || stream.is_none() {
                return outcome;
            }
        }
    }

    /// Whether the driver should give way to other threads and look again, and not sleep yet.
    pub(super) fn expects_more(&mut self) -> bool {
        self.busy_poll.is_on(Instant::now)
    }

    /// Whether what it expects is the next small request or answer.
    #[cfg_attr(not(target_env = "gnu"), expect(dead_code, reason = "only the io_uring driver asks"))]
    pub(super) fn is_in_conversation(&mut self) -> bool {
        self.busy_poll.is_in_conversation(Instant::now)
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
        for (id, connection) in self.connections.iter_mut().filter(|(_, it)| overdue || it.next_tick <= now) {
            let outcome = if overdue { Err(Error::shutdown()) } else { connection.protocol.tick(now) };
            connection.next_tick = now + connection.protocol.tick_interval();
            failed.extend(outcome.err().map(|error| (*id, error)));
        }
        failed.into_iter().for_each(|(id, error)| self.fail(id, error));
        self.next_tick = self.connections.values().map(|connection| connection.next_tick).min();
    }

    /// Ends a connection.
    pub(super) fn fail(&mut self, id: ConnectionId, error: Error) {
        let Some(mut connection) = self.connections.remove(&id) else { return };
        connection.abort(&format!("it closed the connection, saying: {error}"));
        self.report_down(id, connection, error);
    }

    fn report_down(&mut self, id: ConnectionId, connection: TcpConnection, error: Error) {
        let TcpConnection { socket, protocol, lent, .. } = connection;
        lock(&self.node.tcp_stats).remove(id);
        drop(socket);
        self.node.counters.connections.fetch_sub(1, Relaxed);
        (self.events)(IoEvent::Down(id, error));
        if lent.is_empty() {
            (self.events)(IoEvent::Discard(protocol));
        } else {
            self.draining.insert(id, (protocol, lent));
        }
    }
}

impl Drop for IoLoop {
    fn drop(&mut self) {
        self.node.counters.registered_bytes.fetch_sub(self.registered_bytes, Relaxed);
        // Only a failed driver leaves connections behind.
        for (id, connection) in std::mem::take(&mut self.connections) {
            connection.shut_down();
            self.report_down(id, connection, Error::panicked("the I/O thread"));
        }
        self.draining.drain().for_each(|(_, (protocol, _))| (self.events)(IoEvent::Discard(protocol)));
    }
}
