//! The consumer's side of a channel's life.
//!
//! ```text
//!              located                 connected          Parked            Opened
//! Unlocated ─────────────► Dialing ───────────────► Asked ───────► Parked ─────────► Open
//!                             ▲   connection lost     │ └───────────── Opened ─────────▲
//!                             └───────────────────────┘
//! ```
//!
//! A refusal, a timeout or any other loss of the connection fails the channel. Closing it removes it
//! from any state. A stored channel whose connection was lost can be reopened, which starts it over at Dialing.
//! One that was lapped, or that its store moves, asks again on its connection, and is Rejoining until it is Open again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use tidegate_shm::{Memory, ReadySet};

use super::connections::{Attachment, ConnectionId, Connections, DialId, Medium, Route, THIS_NODE};
use super::dialer::Dialer;
use super::receiving::Receiving;
use super::request::{Link, Phase, RequestState};
use super::sent_sets::SentSets;
use crate::channel::{ChannelCommand, ChannelHandle, ChannelId, EndReason, Fallback, Receipt};
use crate::node::gate::Request;
use crate::proto::message::{Message, Opening, Refusal};
use crate::proto::{ConnectionCommand, Fault};
use crate::{Address, Error, ErrorExt, ErrorKind, Escaped, NodeState, Result, limits};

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
        self.requests.insert(request.handle.id, RequestState::new(request));
    }

    pub(super) fn on_command(
        &mut self,
        out: &mut Connections,
        now: Instant,
        channel: ChannelId,
        command: ChannelCommand,
    ) {
        let Some(state) = self.requests.get_mut(&channel) else { return };
        let handle = state.handle().clone();
        match command {
            ChannelCommand::Reopen(place) => {
                log!(
                    INFO,
                    "reconnecting to partition \"{}\" after {} records",
                    Escaped(&handle.partition),
                    place.records
                );
                state.reopen(place);
                self.on_command(out, now, channel, ChannelCommand::Locate);
            }
            ChannelCommand::Rejoin(place) => {
                state.go_on_at(place, Fallback::IfGone);
                // Without a connection it has failed already.
                let Some(link) = &mut state.link else { return };
                let (id, earlier_set) = (link.connection, state.wanted.gate);
                (state.phase, link.entry) = (Phase::Rejoining, None);
                self.ask(out, channel, id);
                self.asked.entry(id).or_default().sets.remove(out, id, earlier_set);
            }
            ChannelCommand::Locate => {
                state.deadline = now.checked_add(handle.gate.retry_policy.timeout);
                self.timers.extend(state.set_timer(now).map(|at| (at, channel)));
                self.route(out, now, &handle, None);
            }
            ChannelCommand::Hold(hold) => state.hold(out, hold),
            ChannelCommand::TaskEvent(payload) => state.send_task_event(out, payload),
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
                Err(error) => self.fail(out, channel, error),
            }
        }
    }

    fn least_used(&self, route: &Route) -> ConnectionId {
        let channels = |id: &ConnectionId| self.asked.get(id).map_or(0, |asked| asked.channels.len());
        route.iter().copied().min_by_key(channels).expect("a route has a connection")
    }

    fn ask(&mut self, out: &mut Connections, channel: ChannelId, id: ConnectionId) {
        let (Some(state), Some(connection)) = (self.requests.get_mut(&channel), out.get(id)) else { return };
        let (handle, asked) = (state.handle().clone(), self.asked.entry(id).or_default());
        let (signal, mut link) = (handle.signal.resolved(), Link { connection: id, ..Link::default() });
        match &connection.medium {
            Medium::Tcp(signals) => {
                let Some(entry) = signals.take() else {
                    let most = limits::CONNECTION_CHANNELS;
                    let limit =
                        format!("an I/O thread carries at most {most} channels, and one per 4 KiB of budget");
                    return self.fail(out, channel, &Error::new(ErrorKind::Limit, limit));
                };
                let (inbound, remote) = self.receiving.open(&handle, entry.signal.clone());
                let inbound = Box::new(inbound);
                out.command(id, ConnectionCommand::Receive { channel, entry: entry.signal.entry(), inbound });
                (link.entry, link.remote) = (Some(entry), Some(remote));
            }
            Medium::Unix(_) | Medium::Loopback => asked.sets.add(out, id, signal.set()),
        }
        (state.link, state.wanted.gate, state.wanted.entry) =
            (Some(link), signal.set().id(), signal.entry() as u32);
        asked.channels.insert(channel);
        out.send(id, Message::Open { channel, partition: handle.partition.clone(), request: state.wanted });
    }

    /// This node's own writers share the set itself, and so know already.
    pub(super) fn on_forwarded(&mut self, out: &mut Connections, ready: &ReadySet) {
        self.asked.range_mut(THIS_NODE + 1..).for_each(|(&id, asked)| asked.sets.forward(out, id, ready));
    }

    /// The request, if it was sent on connection `id`. An answer can cross a close, so a miss is no fault.
    pub(super) fn asked_on(&mut self, id: ConnectionId, channel: ChannelId) -> Option<&mut RequestState> {
        self.requests.get_mut(&channel).filter(|state| state.connection() == Some(id))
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
        opening: Opening,
        attachment: Option<Attachment>,
    ) -> Result<(), Fault> {
        let mapped = self.asked.get(&id).and_then(|asked| asked.memories.get(&opening.memory)).cloned();
        let Some(state) = self.asked_on(id, channel) else { return Ok(()) };
        match state.on_opened(out, opening, attachment, mapped)? {
            Ok(()) => _ = state.timer.take().map(|at| self.timers.remove(&(at, channel))),
            Err(error) => self.fail(out, channel, &error),
        }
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
        if let Some(state) = self.asked_on(id, channel) {
            let error = refusal.into_error(peer, &state.handle().partition, state.handle().subpartition);
            self.fail(out, channel, &error);
        }
    }

    /// Fails a channel for its gate. An open one closes later, when the gate is done with its memory.
    fn fail(&mut self, out: &mut Connections, channel: ChannelId, error: &Error) {
        let Some(state) = self.requests.get(&channel) else { return };
        state.fail(error);
        if state.phase != Phase::Open {
            self.close(out, channel, None);
        }
    }

    /// Forgets a channel, and tells its producer.
    fn close(&mut self, out: &mut Connections, channel: ChannelId, receipt: Option<Receipt>) {
        let Some(state) = self.requests.remove(&channel) else { return };
        state.timer.inspect(|&at| _ = self.timers.remove(&(at, channel)));
        state.handle().address().inspect(|address| _ = self.dialer.stop_waiting(out, channel, address));
        let Some(Link { connection: id, ref entry, .. }) = state.link else { return };
        let finished = matches!(state.handle().end_reason(), Some(EndReason::Finished));
        match entry {
            Some(_) => out.command(id, ConnectionCommand::Close { channel, finished, receipt }),
            None => out.send(id, Message::Close { channel, finished }),
        }
        let asked = self.asked.entry(id).or_default();
        asked.channels.remove(&channel);
        asked.sets.remove(out, id, state.wanted.gate);
    }

    /// Fails the channels of a connection that is down. Those that it never answered dial again.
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
            if state.on_disconnected(error) {
                let (handle, count) = (state.handle().clone(), state.failed_attempts);
                self.route(out, now, &handle, Some((count, error)));
            } else {
                self.fail(out, channel, error);
            }
        }
    }

    /// Fails every channel. That also closes those that are not open, which matters on shared memory:
    /// a kept record can hold the socket open, and the producer would go on to grant them.
    pub(super) fn stop(&mut self, out: &mut Connections, cause: &Error) {
        Vec::from_iter(self.requests.keys().copied())
            .into_iter()
            .for_each(|channel| self.fail(out, channel, cause));
        self.requests.clear();
        self.asked.clear();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at).into_iter().chain(self.dialer.deadline()).min()
    }

    pub(super) fn on_time(&mut self, out: &mut Connections, now: Instant) {
        while let Some(&(at, channel)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, channel));
            let Some(state) = self.requests.get_mut(&channel) else { continue };
            let (handle, overdue) =
                (state.handle().clone(), state.deadline.is_some_and(|deadline| deadline <= now));
            let check = || handle.gate.retry_policy.check.as_ref().map_or(Ok(()), |check| check(&handle));
            let error = match catch_unwind(AssertUnwindSafe(check)) {
                Ok(Ok(())) if overdue => state.timeout_error(&self.dialer),
                Ok(Ok(())) => {
                    self.timers.extend(state.set_timer(now).map(|at| (at, channel)));
                    continue;
                }
                Ok(Err(reason)) => Error::producer_failed(&handle.partition, &reason),
                Err(_) => Error::panicked("the producer_state callback"),
            };
            self.fail(out, channel, &error);
        }
        self.dialer.on_time(out, now);
    }
}
