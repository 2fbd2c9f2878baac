//! The consumer's side of a channel's life.
//!
//! ```text
//!              located                 connected          Parked            Opened
//! Unlocated ─────────────► Dialing ───────────────► Asked ───────► Parked ─────────► Open
//!                             ▲   connection lost     │ └───────────── Opened ─────────▲
//!                             └───────────────────────┘
//! ```
//!
//! A refusal, a timeout or any other loss of the connection cuts the channel. Closing it removes it
//! from any state. A stored channel whose connection was lost can be reopened, which starts it over at Dialing.
//! One that was lapped, or that its store moves, asks again on its connection, and is Rejoining until it is Open again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tidegate_shm::{Memory, Reader, ReaderId, ReadySet};

use super::connections::{Attachment, ConnectionId, Connections, DialId, Medium, Route, THIS_NODE};
use super::dialer::Dialer;
use super::receiving::Receiving;
use super::sent_sets::SentSets;
use crate::channel::{
    ChannelCommand, ChannelHandle, ChannelId, Durability, Fallback, Hold, JoinRequest, PositionKind, Receipt,
    Source,
};
use crate::node::gate::Request;
use crate::proto::message::{Message, Opening, Refusal};
use crate::proto::signals::SignalEntry;
use crate::proto::{Announcement, ConnectionCommand, Fault, RemoteReader};
use crate::{Address, Error, ErrorExt, ErrorKind, Escaped, NodeState, Result, Transport, WhenBehind, limits};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Unlocated, dialing or asked. No producer has answered, so it can be asked for again.
    Unanswered,
    Parked,
    Open,
    Rejoining,
}

struct RequestState {
    request: Request,
    start: PositionKind,
    resumes: bool,
    fallback: Fallback,
    phase: Phase,
    /// Its connection has said that the partition is there, and that only the position is awaited.
    is_seeking: bool,
    /// Where it was asked for, while that connection is up.
    connection: Option<ConnectionId>,
    /// The id of the ready set that it was asked for with.
    set: u64,
    /// The dials that failed, and the connections that went down before they answered it.
    failed_attempts: u32,
    /// On TCP: its entry with the I/O thread, and until it opens, its reader.
    entry: Option<SignalEntry>,
    remote: Option<RemoteReader>,
    /// On shared memory: the partition and the ring, once it is open.
    memory: Option<(Arc<Memory>, ReaderId)>,
    /// Task events that were sent on its connection, and are not handled yet.
    sent_events: usize,
    /// Task events that wait for it to open.
    held_events: Vec<Vec<u8>>,
    /// Its newest hold. A store that it opens later has not heard of it.
    hold: Option<Hold>,
    /// When the request times out.
    deadline: Option<Instant>,
    /// Its place in [`Consumer::timers`], and how often that has fired.
    timer: Option<Instant>,
    timer_count: u32,
}

/// What this node has asked of one peer.
#[derive(Default)]
struct Asked {
    channels: BTreeSet<ChannelId>,
    sets: SentSets,
    /// The peer's partitions that are mapped here.
    memories: BTreeMap<u64, Result<Arc<Memory>>>,
}

pub(super) struct Consumer {
    requests: BTreeMap<ChannelId, RequestState>,
    asked: BTreeMap<ConnectionId, Asked>,
    timers: BTreeSet<(Instant, ChannelId)>,
    dialer: Dialer,
    receiving: Receiving,
}

impl Consumer {
    pub(super) fn new(node: &Arc<NodeState>) -> Self {
        Self {
            requests: BTreeMap::new(),
            asked: BTreeMap::new(),
            timers: BTreeSet::new(),
            dialer: Dialer::new(node.incarnation as u64),
            receiving: Receiving::new(node),
        }
    }

    pub(super) fn on_request(&mut self, request: Request) {
        let state = RequestState {
            start: request.handle.start.unwrap_or(PositionKind::Start),
            fallback: if request.handle.start.is_none() { Fallback::Always } else { Fallback::Never },
            resumes: request.handle.resumes,
            request,
            phase: Phase::Unanswered,
            is_seeking: false,
            connection: None,
            set: 0,
            failed_attempts: 0,
            entry: None,
            remote: None,
            memory: None,
            sent_events: 0,
            held_events: Vec::new(),
            hold: None,
            deadline: None,
            timer: None,
            timer_count: 0,
        };
        self.requests.insert(state.request.handle.id, state);
    }

    pub(super) fn on_command(
        &mut self,
        out: &mut Connections,
        now: Instant,
        channel: ChannelId,
        command: ChannelCommand,
    ) {
        let Some(state) = self.requests.get_mut(&channel) else { return };
        let handle = state.request.handle.clone();
        match command {
            ChannelCommand::Reopen(place) => {
                log!(
                    INFO,
                    "reconnecting to partition \"{}\" after {} records",
                    Escaped(&handle.partition),
                    place.records
                );
                handle.unhandled_events.fetch_sub(std::mem::take(&mut state.sent_events), Relaxed);
                (state.start, state.phase, state.memory) =
                    (PositionKind::Exact(place), Phase::Unanswered, None);
                (state.failed_attempts, state.timer_count, state.resumes) = (0, 0, false);
                let skips = handle.gate.retry_policy.when_behind == WhenBehind::Skip;
                state.fallback = if skips { Fallback::IfGone } else { Fallback::Never };
                self.on_command(out, now, channel, ChannelCommand::Locate);
            }
            ChannelCommand::Rejoin(place) => {
                state.memory = None;
                // Without a connection it is cut already.
                let Some(id) = state.connection else { return };
                (state.start, state.phase) = (PositionKind::Exact(place), Phase::Rejoining);
                (state.fallback, state.resumes) = (Fallback::IfGone, false);
                let (earlier_set, _) = (state.set, state.entry.take());
                self.ask(out, channel, id);
                self.asked.entry(id).or_default().sets.remove(out, id, earlier_set);
            }
            ChannelCommand::Locate => {
                state.deadline = now.checked_add(handle.gate.retry_policy.timeout);
                self.set_timer(now, channel);
                self.route(out, now, &handle, None);
            }
            ChannelCommand::Hold(hold) => {
                state.hold = Some(hold);
                if let (Phase::Open, Some(id)) = (state.phase, state.connection) {
                    out.send(id, Message::Hold { channel, hold });
                }
            }
            ChannelCommand::TaskEvent(payload) => match (state.phase, state.connection) {
                (Phase::Open, Some(id)) => {
                    state.sent_events += 1;
                    out.send(id, Message::TaskEvent { channel, payload });
                }
                _ => state.held_events.push(payload),
            },
            ChannelCommand::Acknowledge(receipt) => self.close(out, channel, Some(receipt)),
            ChannelCommand::Close => {
                // If it waits only for a name to be looked up again, the node that had the name is
                // still asked, so that its writer learns of the cancel.
                if let Some(address) = handle.address()
                    && self.dialer.stop_waiting(out, channel, address)
                    && let Some(id) = self.dialer.route(address).map(|route| self.least_used(route))
                {
                    self.ask(out, channel, id);
                }
                self.close(out, channel, None);
            }
        }
    }

    /// Asks for a channel on the connection to its address, or lets it wait for one.
    fn route(
        &mut self,
        out: &mut Connections,
        now: Instant,
        handle: &ChannelHandle,
        lost: Option<(u32, &Error)>,
    ) {
        let Some(address) = handle.address() else { return };
        match self.dialer.route(address).filter(|_| !address.can_move()) {
            _ if *address == Address::this_node() => self.ask(out, handle.id, THIS_NODE),
            Some(route) => self.ask(out, handle.id, self.least_used(route)),
            None => self.dialer.wait_for(out, now, handle, address, lost),
        }
    }

    pub(super) fn on_dialed(
        &mut self,
        out: &mut Connections,
        now: Instant,
        dial: DialId,
        outcome: &Result<Route>,
    ) {
        let (channels, failures) = self.dialer.on_dialed(out, now, dial, outcome);
        for channel in channels {
            self.requests.entry(channel).and_modify(|state| state.failed_attempts = failures);
            match outcome {
                Ok(route) => self.ask(out, channel, self.least_used(route)),
                Err(error) => self.cut(out, channel, error),
            }
        }
    }

    fn least_used(&self, route: &Route) -> ConnectionId {
        let channels = |id: &ConnectionId| self.asked.get(id).map_or(0, |asked| asked.channels.len());
        route.iter().copied().min_by_key(channels).expect("a route has a connection")
    }

    fn ask(&mut self, out: &mut Connections, channel: ChannelId, id: ConnectionId) {
        let (Some(state), Some(connection)) = (self.requests.get_mut(&channel), out.get(id)) else { return };
        let (handle, asked) = (state.request.handle.clone(), self.asked.entry(id).or_default());
        let signal = handle.signal.resolved();
        match &connection.medium {
            Medium::Tcp(signals) => {
                let Some(entry) = signals.take() else {
                    let most = limits::CONNECTION_CHANNELS;
                    let limit =
                        format!("an I/O thread carries at most {most} channels, and one per 4 KiB of budget");
                    return self.cut(out, channel, &Error::new(ErrorKind::Limit, limit));
                };
                let (inbound, remote) = self.receiving.open(&handle, entry.signal.clone());
                let inbound = Box::new(inbound);
                out.command(id, ConnectionCommand::Receive { channel, entry: entry.signal.entry(), inbound });
                (state.entry, state.remote) = (Some(entry), Some(remote));
            }
            Medium::Unix(_) | Medium::Loopback => asked.sets.add(out, id, signal.set()),
        }
        (state.connection, state.set) = (Some(id), signal.set().id());
        asked.channels.insert(channel);
        let (partition, subpartition) = (handle.partition.clone(), handle.subpartition as u32);
        let (gate, entry, resumes) = (state.set, signal.entry() as u32, state.resumes);
        let join =
            JoinRequest { when_behind: handle.gate.retry_policy.when_behind, fallback: state.fallback };
        out.send(
            id,
            Message::Open {
                channel,
                partition,
                subpartition,
                gate,
                entry,
                start: state.start,
                resumes,
                join,
            },
        );
    }

    /// This node's own writers share the set itself, and so know already.
    pub(super) fn on_forwarded(&mut self, out: &mut Connections, ready: &ReadySet) {
        self.asked.range_mut(THIS_NODE + 1..).for_each(|(&id, asked)| asked.sets.forward(out, id, ready));
    }

    /// The request, if it was sent on connection `id`. An answer can cross a close, so a miss is no fault.
    fn asked_on(&mut self, id: ConnectionId, channel: ChannelId) -> Option<&mut RequestState> {
        self.requests.get_mut(&channel).filter(|state| state.connection == Some(id))
    }

    pub(super) fn on_parked(&mut self, id: ConnectionId, channel: ChannelId) -> Result<(), Fault> {
        match self.asked_on(id, channel) {
            Some(state) if state.phase != Phase::Unanswered => return Err("it answered a request twice"),
            Some(state) => state.phase = Phase::Parked,
            None => {}
        }
        Ok(())
    }

    pub(super) fn on_seeking(&mut self, id: ConnectionId, channel: ChannelId) {
        self.asked_on(id, channel).into_iter().for_each(|state| state.is_seeking = true);
    }

    pub(super) fn on_durable(&mut self, id: ConnectionId, channel: ChannelId, durability: Durability) {
        self.asked_on(id, channel).inspect(|state| state.request.handle.set_durability(durability));
    }

    pub(super) fn on_announce(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        announcement: Announcement,
    ) -> Result<(), Fault> {
        if announcement.body.len() > limits::EVENT_BODY_BYTES {
            return Err("an event is over its size limit");
        }
        if let Some(state) =
            self.asked_on(id, channel).filter(|state| matches!(state.phase, Phase::Open | Phase::Rejoining))
        {
            state.request.handle.announce(announcement);
        }
        Ok(())
    }

    pub(super) fn on_held(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        checkpoint: u64,
        durability: Durability,
    ) {
        self.asked_on(id, channel).inspect(|state| state.request.handle.on_held(checkpoint, durability));
    }

    pub(super) fn on_memory(
        &mut self,
        id: ConnectionId,
        peer: &str,
        memory: u64,
        mapped: io::Result<Arc<Memory>>,
    ) -> Result<(), Fault> {
        let memories = &mut self.asked.entry(id).or_default().memories;
        if memories.len() >= limits::CONNECTION_CHANNELS {
            return Err("it sends more partitions than it may have channels");
        }
        let mapped = mapped.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => Error::protocol(peer, error),
            _ => Error::os(format_args!("map a partition of {peer}"), &error),
        });
        memories.insert(memory, mapped);
        Ok(())
    }

    pub(super) fn on_memory_gone(&mut self, id: ConnectionId, memory: u64) {
        self.asked.entry(id).or_default().memories.remove(&memory);
    }

    pub(super) fn on_opened(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        Opening { memory, ring, subscriber, start, joined, routing }: Opening,
        attachment: Option<Attachment>,
    ) -> Result<(), Fault> {
        let mapped = self.asked.get(&id).and_then(|asked| asked.memories.get(&memory)).cloned();
        let (Some(state), Some(connection)) = (self.asked_on(id, channel), out.get(id)) else {
            return Ok(());
        };
        // Without its guard the gate is gone, and its close is on the way.
        let Some(guard) = state.request.close_guard.upgrade() else { return Ok(()) };
        if state.phase == Phase::Open {
            return Err("it opened a channel twice");
        }
        let is_as_asked = match state.start {
            _ if (joined.is_some() || subscriber.is_some()) && start.is_none() => false,
            _ if state.resumes => true,
            PositionKind::Exact(asked) if joined.is_some() && state.fallback == Fallback::IfGone => {
                start.is_some_and(|at| at.log == asked.log && at.records >= asked.records)
            }
            // A log that has had another writer since names the same point differently.
            PositionKind::Exact(at) => {
                start.is_some_and(|start| (start.records, start.events) == (at.records, at.events))
            }
            asked => start.is_some() || asked.is_beginning(),
        };
        if !is_as_asked {
            return Err("it opened a channel at another position");
        }
        let source = match (attachment, connection.medium) {
            (Some(Attachment::Ring(lease, partition)), _) => Source::Ring(lease.read((guard, partition))),
            (_, Medium::Unix(socket)) => match mapped.ok_or("it named a partition that it did not send")? {
                Ok(memory) => {
                    let ring = ReaderId { subpartition: ring, subscriber };
                    let reader = Reader::attach(memory.clone(), ring, (guard, socket));
                    state.memory = Some((memory, ring));
                    Source::Ring(reader.map_err(|fault| fault.0)?)
                }
                Err(error) => {
                    self.cut(out, channel, &error);
                    return Ok(());
                }
            },
            _ => {
                // Once attached, the gate may read the end and stop the node at once. A guard that was
                // still held here would post its close behind that stop.
                drop(guard);
                Source::Remote(state.remote.take().ok_or("it opened a channel twice")?.into())
            }
        };
        state.phase = Phase::Open;
        if connection.peer.transport != Transport::Tcp && !state.request.handle.gate.retry_policy.reconnect {
            state.request.minimum = None;
        }
        let is_live = subscriber.is_some() && joined.is_none();
        state.request.handle.attach(source, (start, joined, is_live), routing, connection.peer);
        state.hold.into_iter().for_each(|hold| out.send(id, Message::Hold { channel, hold }));
        state.sent_events += state.held_events.len();
        for payload in std::mem::take(&mut state.held_events) {
            out.send(id, Message::TaskEvent { channel, payload });
        }
        state.timer.take().inspect(|&at| _ = self.timers.remove(&(at, channel)));
        Ok(())
    }

    pub(super) fn on_refused(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        peer: &str,
        channel: ChannelId,
        refusal: Refusal,
    ) {
        if let Some(RequestState { request: Request { handle, .. }, .. }) = self.asked_on(id, channel) {
            let error = refusal.into_error(peer, &handle.partition, handle.subpartition);
            self.cut(out, channel, &error);
        }
    }

    pub(super) fn on_task_event_handled(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
    ) -> Result<(), Fault> {
        let Some(state) = self.asked_on(id, channel) else { return Ok(()) };
        state.sent_events =
            state.sent_events.checked_sub(1).ok_or("it handled a task event that was not sent")?;
        state.request.handle.unhandled_events.fetch_sub(1, Relaxed);
        Ok(())
    }

    /// Fails a channel for its gate. An open one closes later, when the gate is done with its memory.
    fn cut(&mut self, out: &mut Connections, channel: ChannelId, error: &Error) {
        let Some(state) = self.requests.get(&channel) else { return };
        state.request.handle.cut(error);
        // A local writer is told now, and not only when the gate looks.
        state.memory.iter().for_each(|(memory, ring)| memory.cancel(*ring));
        if state.phase != Phase::Open {
            self.close(out, channel, None);
        }
    }

    /// Forgets a channel, and tells its producer.
    fn close(&mut self, out: &mut Connections, channel: ChannelId, receipt: Option<Receipt>) {
        let Some(state) = self.requests.remove(&channel) else { return };
        let handle = &state.request.handle;
        state.timer.inspect(|&at| _ = self.timers.remove(&(at, channel)));
        handle.address().inspect(|address| _ = self.dialer.stop_waiting(out, channel, address));
        let Some(id) = state.connection else { return };
        let finished = handle.ending.is_finished();
        match state.entry {
            Some(_) => out.command(id, ConnectionCommand::Close { channel, finished, receipt }),
            None => out.send(id, Message::Close { channel, finished }),
        }
        let asked = self.asked.entry(id).or_default();
        asked.channels.remove(&channel);
        asked.sets.remove(out, id, state.set);
    }

    /// Cuts the channels of a connection that is down. Those that it never answered dial again.
    pub(super) fn on_disconnected(
        &mut self,
        out: &mut Connections,
        now: Instant,
        id: ConnectionId,
        error: &Error,
    ) {
        self.dialer.forget_routes(id);
        for channel in self.asked.remove(&id).unwrap_or_default().channels {
            let Some(state) = self.requests.get_mut(&channel) else { continue };
            (state.connection, state.entry, state.remote, state.is_seeking) = (None, None, None, false);
            if state.phase == Phase::Rejoining {
                // Its gate decides whether to reconnect, as for any channel that was open.
                state.phase = Phase::Open;
            }
            if state.phase == Phase::Parked && state.request.handle.gate.retry_policy.reconnect {
                state.phase = Phase::Unanswered;
            }
            if state.phase == Phase::Unanswered && error.kind() == ErrorKind::PeerLost {
                state.failed_attempts = state.failed_attempts.saturating_add(1);
                let (handle, count) = (state.request.handle.clone(), state.failed_attempts);
                self.route(out, now, &handle, Some((count, error)));
            } else {
                self.cut(out, channel, error);
            }
        }
    }

    /// Cuts every channel. That also closes those that are not open, which matters on shared memory:
    /// a kept record can hold the socket open, and the producer would go on to grant them.
    pub(super) fn stop(&mut self, out: &mut Connections, cause: &Error) {
        Vec::from_iter(self.requests.keys().copied())
            .into_iter()
            .for_each(|channel| self.cut(out, channel, cause));
        self.requests.clear();
        self.asked.clear();
    }

    /// Schedules a waiting request's next `producer_state` check, or else its timeout.
    fn set_timer(&mut self, now: Instant, channel: ChannelId) {
        let Some(state) = self.requests.get_mut(&channel) else { return };
        let policy = &state.request.handle.gate.retry_policy;
        let check_at = policy.check.as_ref().and_then(|_| now.checked_add(policy.backoff(state.timer_count)));
        state.timer_count = state.timer_count.saturating_add(1);
        state.timer = check_at.into_iter().chain(state.deadline).min();
        self.timers.extend(state.timer.map(|at| (at, channel)));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at).into_iter().chain(self.dialer.deadline()).min()
    }

    pub(super) fn on_time(&mut self, out: &mut Connections, now: Instant) {
        while let Some(&(at, channel)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, channel));
            let Some(state) = self.requests.get(&channel) else { continue };
            let (handle, overdue) =
                (&state.request.handle, state.deadline.is_some_and(|deadline| deadline <= now));
            let check = || handle.gate.retry_policy.check.as_ref().map_or(Ok(()), |check| check(handle));
            let error = match catch_unwind(AssertUnwindSafe(check)) {
                Ok(Ok(())) if overdue => self.timeout_error(state),
                Ok(Ok(())) => {
                    self.set_timer(now, channel);
                    continue;
                }
                Ok(Err(reason)) => Error::producer_failed(&handle.partition, &reason),
                Err(_) => Error::panicked("the producer_state callback"),
            };
            self.cut(out, channel, &error);
        }
        self.dialer.on_time(out, now);
    }

    fn timeout_error(&self, state: &RequestState) -> Error {
        let handle = &state.request.handle;
        let (partition, timeout) = (&handle.partition, handle.gate.retry_policy.timeout);
        let address = handle.address().cloned().unwrap_or_else(Address::this_node);
        if state.is_seeking {
            let position = state.start.position();
            let message = format!(
                "partition \"{partition}\" at {address} did not come to position {position} within {timeout:?}"
            );
            return Error::new(ErrorKind::NoSuchPosition, message);
        }
        let Some(last_error) = self.dialer.last_error(handle.id, &address) else {
            let message = format!(
                "partition \"{partition}\" was not registered at {address} within {timeout:?}; check its name"
            );
            return Error::new(ErrorKind::PartitionNotFound, message);
        };
        let advice = format!("gave up after {timeout:?}: is the producer running?");
        match last_error {
            Some(error) => error.reworded(ErrorKind::Unreachable, &advice),
            None => Error::new(ErrorKind::Unreachable, format!("{address} does not answer; {advice}")),
        }
    }
}
