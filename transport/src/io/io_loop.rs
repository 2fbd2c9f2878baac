//! The TCP connections of one I/O thread, and the steps of a turn: signals, reads, ticks and writes.
//! None of them waits. [`SharedLoop`](super::SharedLoop) decides which thread takes them.

use std::io::{self, Read};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam_queue::SegQueue;
use foldhash::HashMap;
use nix::sys::epoll::{EpollEvent, EpollFlags};
use smallvec::SmallVec;
use tidegate_shm::SPIN;

use super::driver::{IoDriver, PollDriver};
use super::mailbox::IoEvent;
use super::poller::{MOST_SOCKETS, Poller};
use super::tcp::{LentWrites, TcpConnection, WriteId};
use crate::channel::ChannelId;
use crate::proto::control::ConnectionId;
use crate::proto::{Connection, ConnectionCommand, IoSignals};
use crate::{Error, ErrorExt, Escaped, NodeState, Result, SlabPool, limits, lock};

/// A turn that moves this much is part of a stream. Moving it takes about as long as waking a thread does.
const STREAM_BYTES: usize = 16 << 10;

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

/// The parts of a loop that need no lock.
pub(super) struct IoShared {
    pub(super) commands: SegQueue<IoCommand>,
    pub(super) signals: Arc<IoSignals>,
    pub(super) poller: Poller,
    /// It carries a stream, or is stopping. Relaxed: a caller that misses a change does one more turn.
    needs_thread: AtomicBool,
}

impl IoShared {
    pub(super) fn admits_callers(&self) -> bool {
        !self.needs_thread.load(Relaxed)
    }
}

/// What a signal on an entry of the ready set means.
#[derive(Clone, Copy)]
enum EntryUse {
    /// A served channel's writer has flushed.
    Flushed,
    /// A received channel's gate has consumed something.
    Consumed,
}

/// What the reads of one turn have brought.
#[derive(Default)]
pub(super) struct Received {
    pub(super) bytes: usize,
    /// Something went to a gate.
    pub(super) has_chunks: bool,
}

pub(super) struct IoLoop {
    pub(super) node: Arc<NodeState>,
    pub(super) shared: Arc<IoShared>,
    events: EventSender,
    pub(super) connections: HashMap<ConnectionId, TcpConnection>,
    /// Connections that are down while the kernel still reads their rings, which must stay lent until then.
    draining: HashMap<ConnectionId, (Box<Connection>, LentWrites)>,
    entries: Vec<Option<(EntryUse, ConnectionId, ChannelId)>>,
    signalled: Vec<usize>,
    /// The connections that may have something to send. One may be here twice.
    due: Vec<ConnectionId>,
    /// From the first channel that it receives.
    pub(super) slabs: Option<SlabPool>,
    received: Received,
    /// What the current turn has read.
    read_bytes: usize,
    /// The most that a turn has moved, halved by each later turn that moved anything.
    recent_bytes: usize,
    /// When a caller last flushed, unless a gate has got something since.
    flushed_at: Option<Instant>,
    next_tick: Option<Instant>,
    stop_by: Option<Instant>,
}

impl IoLoop {
    pub(super) fn new(node: Arc<NodeState>, events: EventSender) -> io::Result<Self> {
        // The budget allows no more channels than this.
        let signals = IoSignals::new((node.lender.total_bytes() / 4096).min(limits::GATE_CHANNELS))?;
        let poller = Poller::new(signals.ready.doorbell().fd())?;
        Ok(Self {
            node,
            shared: Arc::new(IoShared {
                commands: SegQueue::new(),
                signals,
                poller,
                needs_thread: false.into(),
            }),
            events,
            connections: HashMap::default(),
            draining: HashMap::default(),
            entries: Vec::new(),
            signalled: Vec::new(),
            due: Vec::new(),
            slabs: None,
            received: Received::default(),
            read_bytes: 0,
            recent_bytes: 0,
            flushed_at: None,
            next_tick: None,
            stop_by: None,
        })
    }

    pub(super) fn is_much(bytes: usize) -> bool {
        bytes >= STREAM_BYTES
    }

    pub(super) fn is_streaming(&self) -> bool {
        Self::is_much(self.recent_bytes)
    }

    pub(super) fn is_done(&self) -> bool {
        self.stop_by.is_some() && self.connections.is_empty() && self.draining.is_empty()
    }

    /// Runs `action` on a connection that is up, and ends the connection if that fails.
    pub(super) fn with<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut TcpConnection) -> Result<T>,
    ) -> Option<T> {
        action(self.connections.get_mut(&id)?).map_err(|error| self.fail(id, error)).ok()
    }

    /// Takes commands and signals.
    pub(super) fn take_signals(&mut self) {
        self.shared.signals.ready.collect(|entry| self.signalled.push(entry));
        // Commands first, whether or not their own signal is among these: one may name an entry.
        while let Some(command) = self.shared.commands.pop() {
            self.handle(command);
        }
        self.apply_signals();
    }

    /// True if one of them was a flush.
    fn apply_signals(&mut self) -> bool {
        let (mut now, mut has_flush) = (None, false);
        for entry in self.signalled.drain(..) {
            let Some(&Some((entry_use, id, channel))) = self.entries.get(entry) else { continue };
            let Some(TcpConnection { protocol, .. }) = self.connections.get_mut(&id) else { continue };
            match entry_use {
                EntryUse::Flushed => protocol.on_flushed(channel),
                EntryUse::Consumed => protocol.on_consumed(channel, *now.get_or_insert_with(Instant::now)),
            }
            has_flush |= matches!(entry_use, EntryUse::Flushed);
            if self.due.last() != Some(&id) {
                self.due.push(id);
            }
        }
        has_flush
    }

    /// A caller's turn after it has raised a signal. False if it leaves work to the I/O thread.
    pub(super) fn answer_signals(&mut self) -> bool {
        self.shared.signals.ready.collect(|entry| self.signalled.push(entry));
        if !self.shared.commands.is_empty() {
            return false;
        }
        if !self.apply_signals() {
            return self.send_little();
        }
        // Flushes in quick succession are a stream too. The I/O thread sends many with one system call.
        let is_sent = self.flushed_at.is_none_or(|at| at.elapsed() >= SPIN) && self.send_little();
        self.flushed_at = Some(Instant::now());
        is_sent
    }

    fn handle(&mut self, command: IoCommand) {
        match command {
            IoCommand::Adopt(id, connection) => {
                log!(DEBUG, "connection to {} is up", Escaped(connection.protocol.peer()));
                self.next_tick = self.next_tick.into_iter().chain([connection.next_tick]).min();
                lock(&self.node.tcp_stats).add(id, &connection.socket);
                self.node.counters.connections.fetch_add(1, Relaxed);
                let added = self.shared.poller.add(id, &connection.socket);
                self.connections.insert(id, *connection);
                // The handshake may have read the first frames into the stream.
                let outcome = added.map_err(cannot_watch).and_then(|()| self.on_bytes(id, 0));
                outcome.unwrap_or_else(|error| self.fail(id, error));
                self.due.push(id);
            }
            IoCommand::Connection(id, command) => {
                match command {
                    ConnectionCommand::Receive { channel, entry, .. } => {
                        // If they cannot be mapped, frames are read into the heap.
                        let open = || SlabPool::for_io_thread(&self.node.lender, &self.node.config).ok();
                        self.slabs = self.slabs.take().or_else(open);
                        self.assign(entry, (EntryUse::Consumed, id, channel));
                    }
                    ConnectionCommand::Serve { channel, entry, .. } => {
                        self.assign(entry, (EntryUse::Flushed, id, channel))
                    }
                    _ => {}
                }
                match self.connections.get_mut(&id) {
                    Some(connection) => connection.protocol.apply(command),
                    None => (self.events)(IoEvent::Discard(Box::new(command))),
                }
                self.due.push(id);
            }
            IoCommand::Abort(id, error) => self.fail(id, error),
            IoCommand::Stop => {
                self.stop_by = Some(Instant::now() + limits::LINGER);
                self.connections.values_mut().for_each(|it| it.protocol.close("its node shut down"));
                self.due.extend(self.connections.keys());
            }
        }
    }

    fn assign(&mut self, entry: usize, meaning: (EntryUse, ConnectionId, ChannelId)) {
        self.entries.resize(self.entries.len().max(entry + 1), None);
        self.entries[entry] = Some(meaning);
    }

    /// Sees to the sockets that are `ready`.
    pub(super) fn receive(
        &mut self,
        driver: &mut dyn IoDriver,
        ready: &[EpollEvent],
    ) -> io::Result<Received> {
        let mut readable = SmallVec::<[_; MOST_SOCKETS]>::new();
        for event in ready {
            if event.events() != EpollFlags::EPOLLIN {
                self.connections.get_mut(&event.data()).into_iter().for_each(TcpConnection::on_writable);
                self.due.push(event.data());
            }
            readable.extend((event.events() != EpollFlags::EPOLLOUT).then_some(event.data()));
        }
        driver.read(self, &readable)?;
        let received = take(&mut self.received);
        self.flushed_at.take_if(|_| received.has_chunks);
        Ok(received)
    }

    /// Makes one plain read.
    pub(super) fn read(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let (mut socket, space, _) = connection.space(self.slabs.as_mut());
        let outcome = socket.read(space);
        self.on_read(id, outcome);
    }

    /// Handles the outcome of a read into [`TcpConnection::space`].
    pub(super) fn on_read(&mut self, id: ConnectionId, outcome: io::Result<usize>) {
        let Some(TcpConnection { protocol, .. }) = self.connections.get(&id) else { return };
        let outcome = match outcome {
            Ok(0) => Err(Error::peer_lost(protocol.peer(), "the connection was closed")),
            Ok(len) => self.on_bytes(id, len),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(())
            }
            Err(error) => Err(Error::peer_lost(protocol.peer(), &error).caused_by(&error)),
        };
        outcome.unwrap_or_else(|error| self.fail(id, error));
    }

    fn on_bytes(&mut self, id: ConnectionId, len: usize) -> Result<()> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        let deliver = |message, waiting| (self.events)(IoEvent::Message(id, message, waiting));
        let outcome = connection.receive(len, self.slabs.as_mut(), deliver);
        self.node.counters.received_bytes.fetch_add(len as u64, Relaxed);
        self.node.counters.copied_bytes.fetch_add(take(&mut connection.protocol.copied_bytes), Relaxed);
        self.received.bytes += len;
        self.read_bytes += len;
        self.due.extend(connection.can_send().then_some(id));
        outcome.map(|has_chunks| self.received.has_chunks |= has_chunks)
    }

    /// Writes one batch on each connection. True if any has more that it could write at once.
    pub(super) fn send(&mut self, driver: &mut dyn IoDriver) -> io::Result<bool> {
        let (mut due, mut moved_bytes) = (take(&mut self.due), take(&mut self.read_bytes));
        due.sort_unstable();
        due.dedup();
        driver.send(self, &due)?;
        let (shared, is_stopping) = (self.shared.clone(), self.stop_by.is_some());
        due.retain(|&id| {
            let settle = |connection: &mut TcpConnection| {
                moved_bytes += take(&mut connection.written_bytes);
                is_stopping.then(|| connection.finish_writing());
                if let Some(awaits) = connection.take_change_of_wait() {
                    shared.poller.await_room(id, awaits).map_err(cannot_watch)?;
                }
                Ok(connection.can_send())
            };
            self.with(id, settle) == Some(true)
        });
        if moved_bytes > 0 {
            self.recent_bytes = moved_bytes.max(self.recent_bytes / 2);
        }
        shared.needs_thread.store(is_stopping || self.is_streaming(), Relaxed);
        self.due = due;
        Ok(!self.due.is_empty())
    }

    /// A caller's [`IoLoop::send`], which does nothing if there is much. False if it leaves work to the I/O thread.
    pub(super) fn send_little(&mut self) -> bool {
        let mut bytes = 0;
        for index in 0..self.due.len() {
            bytes += self.with(self.due[index], |it| it.protocol.due_bytes()).unwrap_or(0);
        }
        !Self::is_much(bytes) && matches!(self.send(&mut PollDriver), Ok(false)) && self.stop_by.is_none()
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

    /// When [`IoLoop::tick`] is next due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_tick.into_iter().chain(self.stop_by).min()
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        let overdue = self.stop_by.is_some_and(|stop_by| now >= stop_by);
        let due = self.connections.iter().filter(|(_, it)| overdue || it.next_tick <= now);
        for id in Vec::from_iter(due.map(|(id, _)| *id)) {
            self.with(id, |connection| if overdue { Err(Error::shutdown()) } else { connection.tick(now) });
            self.due.push(id);
        }
        self.next_tick = self.connections.values().map(|connection| connection.next_tick).min();
    }

    /// Ends a connection.
    fn fail(&mut self, id: ConnectionId, error: Error) {
        let Some(mut connection) = self.connections.remove(&id) else { return };
        connection.abort(&format!("it closed the connection, saying: {error}"));
        self.report_down(id, connection, error);
    }

    fn report_down(&mut self, id: ConnectionId, connection: TcpConnection, error: Error) {
        let TcpConnection { socket, protocol, lent, .. } = connection;
        lock(&self.node.tcp_stats).remove(id);
        // Closing would not do that while a child that was just forked has the socket too.
        self.shared.poller.remove(id);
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

fn cannot_watch(error: io::Error) -> Error {
    Error::os("watch a connection", &error)
}

impl Drop for IoLoop {
    fn drop(&mut self) {
        self.shared.needs_thread.store(true, Relaxed);
        // Only a failed driver leaves connections behind.
        for (id, connection) in take(&mut self.connections) {
            connection.shut_down();
            self.report_down(id, connection, Error::panicked("the I/O thread"));
        }
        self.draining.drain().for_each(|(_, (protocol, _))| (self.events)(IoEvent::Discard(protocol)));
    }
}
