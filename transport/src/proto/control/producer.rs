//! The producer's side of a channel's life.
//!
//! ```text
//!        Open               the partition is published
//! ───┬──────────► Parked ──────────────┬──────────────────────────────────► Served
//!    └─── Open, for a published one ───┤                                       ▲
//!                                      └─ it is stored ─► Seeking ─ a ring ────┘
//! ```
//!
//! A subscriber that was lapped sends `Open` again, and is served anew. So does the consumer of a stored partition
//! that moves between the writer's pool and a ring of the store. A `Close`, the loss of the connection and the node's stop all lead to [`Producer::end`].

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{ReadySet, Signal};

use super::connections::{Action, Attachment, ConnectionId, Connections, Enclosure, Medium, UseCounts};
use super::served::{OpenRequest, ReplayGuard, ReplayRing, RingReader, ServedChannel, ServedRing};
use crate::channel::{ChannelId, EndReason, ExactPosition, Fallback, Hold, JoinRequest, PositionKind};
use crate::node::registry::Lookup;
use crate::node::stored::{ReplayRequest, StoreCommand, StoreEntry, Ticket};
use crate::node::subscribers::Subscription;
use crate::proto::message::{Message, Opening, Refusal};
use crate::proto::{ConnectionCommand, Fault, Outbound};
use crate::{Compression, Error, ErrorExt, ErrorKind, NodeState, PublishedPartition, WhenBehind, limits};

/// What one peer has asked of this node.
#[derive(Default)]
struct Client {
    channels: BTreeMap<ChannelId, ServedChannel>,
    /// Its gates' ready sets, or why one could not be mapped.
    gates: BTreeMap<u64, Result<Arc<ReadySet>, String>>,
    /// The partitions that it has mapped.
    memories: UseCounts,
}

pub(super) struct Producer {
    node: Arc<NodeState>,
    clients: BTreeMap<ConnectionId, Client>,
    /// By the name of the partition that they wait for.
    parked: BTreeMap<String, BTreeMap<(ConnectionId, ChannelId), OpenRequest>>,
    parked_count: usize,
}

impl Producer {
    pub(super) fn new(node: Arc<NodeState>) -> Self {
        Self { node, clients: BTreeMap::new(), parked: BTreeMap::new(), parked_count: 0 }
    }

    fn client(&mut self, id: ConnectionId) -> &mut Client {
        self.clients.entry(id).or_default()
    }

    pub(super) fn on_gate(
        &mut self,
        id: ConnectionId,
        gate: u64,
        mapped: io::Result<Arc<ReadySet>>,
    ) -> Result<(), Fault> {
        let gates = &mut self.client(id).gates;
        if gates.len() >= limits::CONNECTION_CHANNELS {
            return Err("it sends more gates than it may have channels");
        }
        let explain = |error| Error::os("map the gate in the producer's process", &error).to_string();
        gates.insert(gate, mapped.map_err(explain));
        Ok(())
    }

    pub(super) fn on_gate_forwarded(
        &mut self,
        id: ConnectionId,
        gate: u64,
        to: u64,
        entry: u32,
    ) -> Result<(), Fault> {
        let gates = &self.client(id).gates;
        // No channel is served through a set that could not be mapped.
        let Some(Ok(ready)) = gates.get(&gate) else { return Ok(()) };
        let to = gates.get(&to).and_then(|to| Signal::new(to.as_ref().ok()?, entry as usize));
        let to = to.ok_or("its gate has joined a union that cannot be mapped here; see ulimit -n")?;
        ready.forward(&to).map_err(|corrupt| corrupt.0)
    }

    pub(super) fn on_gate_gone(&mut self, id: ConnectionId, gate: u64) {
        self.client(id).gates.remove(&gate);
    }

    pub(super) fn on_open(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        name: String,
        request: OpenRequest,
    ) -> Result<(), Fault> {
        let channels = &self.client(id).channels;
        let refusal = match channels.len() {
            _ if channels.contains_key(&channel) => return self.rejoin(out, id, channel, request),
            _ if !out.up.get(&id).is_some_and(|connection| connection.admitted) => Refusal::NotListening,
            limits::CONNECTION_CHANNELS.. => Refusal::Limit(format!(
                "a connection carries at most {} channels",
                limits::CONNECTION_CHANNELS
            )),
            _ => {
                if self.look_up(out, id, channel, name, request) {
                    out.send(id, Message::Parked { channel });
                }
                return Ok(());
            }
        };
        refuse(out, id, channel, refusal);
        Ok(())
    }

    /// Serves a channel that was lapped or moved from the same partition again, whatever has its name by now.
    fn rejoin(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        request: OpenRequest,
    ) -> Result<(), Fault> {
        let client = self.client(id);
        if let Some(ServedChannel::Served { ring: ServedRing { replay: Some((guard, _)), .. }, .. }) =
            client.channels.get(&channel)
        {
            let guard = guard.clone();
            self.end(out, id, channel, EndReason::Cancelled, true);
            self.ask_store(guard, request).unwrap_or_else(|refusal| refuse(out, id, channel, refusal));
            return Ok(());
        }
        // The old subscription and the peer's mapping stay until the new one stands. So the writer's wait
        // does not end in between.
        let (ring, _old) = match client.channels.get(&channel) {
            Some(ServedChannel::Served {
                ring: ServedRing { partition, index, subscription: Some(old), .. },
                ..
            }) if old.status.gauge.is_lapped() => {
                (ServedRing { was_lapped: true, ..ServedRing::new(partition.clone(), *index) }, old.clone())
            }
            _ => return Err("it asked for a channel twice"),
        };
        let memory = Some(ring.partition.id).filter(|&memory| client.memories.contains(memory));
        memory.inspect(|&memory| _ = client.memories.add(memory));
        self.end(out, id, channel, EndReason::Cancelled, true);
        self.serve(out, id, channel, ring, request)
            .unwrap_or_else(|refusal| refuse(out, id, channel, refusal));
        memory.into_iter().for_each(|memory| self.withdraw_memory(out, id, memory));
        Ok(())
    }

    /// Serves, refuses or parks a request, by what has its name now. True if it is parked.
    fn look_up(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        name: String,
        request: OpenRequest,
    ) -> bool {
        let outcome = match self.node.registry.find(&name) {
            Lookup::Stored(store) => self.seek(id, channel, store, request).inspect(|()| {
                if !request.start.is_beginning() {
                    out.send(id, Message::Seeking { channel });
                }
            }),
            Lookup::Live(partition)
                if !partition.writer.is_shared() && !request.start.is_beginning() && !request.resumes =>
            {
                Err(Refusal::Position(
                    "it is not stored or shared, so it can be read only from its start".into(),
                ))
            }
            Lookup::Live(partition) => self.serve(
                out,
                id,
                channel,
                ServedRing::new(partition, request.subpartition as usize),
                request,
            ),
            Lookup::Consumed => Err(Refusal::Consumed),
            Lookup::Failed(reason) => Err(Refusal::Failed(reason)),
            Lookup::Unknown if self.parked_count >= limits::PARKED_REQUESTS => {
                let most = limits::PARKED_REQUESTS;
                Err(Refusal::Limit(format!("at most {most} requests may wait for their partitions")))
            }
            Lookup::Unknown => {
                self.client(id).channels.insert(channel, ServedChannel::Parked(name.clone()));
                self.parked.entry(name).or_default().insert((id, channel), request);
                self.parked_count += 1;
                return true;
            }
        };
        outcome.unwrap_or_else(|refusal| refuse(out, id, channel, refusal));
        false
    }

    pub(super) fn on_published(&mut self, out: &mut Connections, name: &str) {
        let shared = match self.node.registry.find(name) {
            Lookup::Live(partition) if partition.writer.keeps_all() => Some(partition),
            _ => None,
        };
        for ((id, channel), mut request) in self.parked.remove(name).into_iter().flatten() {
            if shared.is_some()
                && (request.start == PositionKind::Latest || request.join.fallback == Fallback::Always)
            {
                // All that the partition has was written after the request.
                (request.start, request.join.fallback) = (PositionKind::Start, Fallback::Never);
            }
            self.parked_count -= 1;
            self.client(id).channels.remove(&channel);
            self.look_up(out, id, channel, name.into(), request);
        }
        if let Some(partition) = shared {
            partition.writer.keep_all(false);
            self.node.end(&partition);
        }
    }

    /// Asks a store for a ring that starts where the consumer wants.
    fn seek(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        store: Arc<StoreEntry>,
        mut request: OpenRequest,
    ) -> Result<(), Refusal> {
        let subpartition = request.subpartition as usize;
        if let PositionKind::Exact(at) = request.start
            && request.resumes
            && !at.is_in(store.log, subpartition)
        {
            request.start = PositionKind::AfterRecords(at.records);
        }
        if subpartition >= store.subpartitions {
            return Err(Refusal::NoSuchSubpartition(store.subpartitions as u32));
        }
        let ticket = Ticket { connection: id, channel, serial: self.node.new_id() };
        self.ask_store(ReplayGuard { store, ticket, subpartition }.into(), request)
    }

    fn ask_store(&mut self, guard: Arc<ReplayGuard>, request: OpenRequest) -> Result<(), Refusal> {
        let ReplayGuard { ticket, subpartition, .. } = *guard;
        let command = StoreCommand::Replay(ReplayRequest { ticket, subpartition, start: request.start });
        // If the node stops, the consumer learns that from its connection, and so may reconnect.
        if !guard.store.post(command) && self.node.registry.check_running().is_ok() {
            return Err(Refusal::Failed("the stored partition was closed".into()));
        }
        self.client(ticket.connection)
            .channels
            .insert(ticket.channel, ServedChannel::Seeking(guard, request));
        Ok(())
    }

    pub(super) fn on_replay(
        &mut self,
        out: &mut Connections,
        ticket: Ticket,
        answer: Result<ReplayRing, Refusal>,
    ) {
        let Ticket { connection: id, channel, .. } = ticket;
        // The consumer may have left meanwhile, and even asked again under the same number.
        let is_awaited = |_: &ChannelId, state: &mut ServedChannel| matches!(state, ServedChannel::Seeking(guard, _) if guard.ticket == ticket);
        let awaited = self
            .clients
            .get_mut(&id)
            .and_then(|client| client.channels.extract_if(channel..=channel, is_awaited).next());
        let Some((_, ServedChannel::Seeking(guard, request))) = awaited else { return };
        let outcome = answer.and_then(|ReplayRing { pool, ring, start, live }| {
            let replay = Some((guard.clone(), start));
            if let Some((partition, at)) = live {
                let join = JoinRequest { when_behind: WhenBehind::Skip, fallback: Fallback::Never };
                let request = OpenRequest { start: PositionKind::Exact(at), join, ..request };
                let ring =
                    ServedRing { replay: replay.clone(), ..ServedRing::new(partition, guard.subpartition) };
                if self.serve(out, id, channel, ring, request).is_ok() {
                    return Ok(());
                }
                guard.store.post(StoreCommand::Fill(ticket));
            }
            self.serve(out, id, channel, ServedRing { replay, ..ServedRing::new(pool, ring) }, request)
        });
        outcome.unwrap_or_else(|refusal| refuse(out, id, channel, refusal));
    }

    fn serve(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        mut ring: ServedRing,
        request: OpenRequest,
    ) -> Result<(), Refusal> {
        let Some(connection) = out.get(id) else { return Ok(()) };
        let (client, partition) = (self.clients.entry(id).or_default(), ring.partition.clone());
        let count = partition.subpartitions.len() as u32;
        let status = partition.subpartitions.get(ring.index).ok_or(Refusal::NoSuchSubpartition(count))?;
        let subscribes = partition.writer.subscriber_places() > 0;
        if status.consumer.get().is_some() && !subscribes {
            return Err(Refusal::Consumed);
        }
        let limit = |limit: &str| Refusal::Limit(limit.into());
        let (signal, entry) = if let Medium::Tcp(signals) = &connection.medium {
            let entry = signals.take();
            let entry =
                entry.ok_or_else(|| limit("the producer's I/O thread carries as many channels as it may"))?;
            (entry.signal.clone(), Some(entry))
        } else {
            let ready = client.gates.get(&request.gate).cloned().transpose().map_err(Refusal::Limit)?;
            let signal = ready.and_then(|ready| Signal::new(&ready, request.entry as usize));
            (signal.ok_or_else(|| limit("the gate has no such channel"))?, None)
        };
        let lease = if subscribes {
            let log = ExactPosition::log_of(partition.log, ring.index);
            let start = match request.start {
                PositionKind::Exact(at) if request.resumes && at.log != log => {
                    PositionKind::AfterRecords(at.records)
                }
                start => start,
            };
            let asked = (start, request.join);
            let opened = Subscription::open(
                &self.node,
                &partition,
                ring.index,
                &connection.peer,
                signal,
                asked,
                ring.was_lapped,
            );
            let (subscription, lease) = opened.map_err(|error| Refusal::of(&error))?;
            ring.subscription = Some(subscription.into());
            lease
        } else {
            partition.writer.lend(ring.index, signal).ok_or(Refusal::Consumed)?
        };
        let _ = ring.status().consumer.set(connection.peer.clone());

        // The consumer of a stored partition misses nothing, and so need not be told what came before.
        let joined = ring.subscription.as_ref().filter(|_| ring.replay.is_none()).map(|it| it.joined);
        let opening = Opening {
            memory: partition.id,
            ring: ring.index as u32,
            subscriber: lease.id().subscriber,
            start: ring.start(),
            joined,
            routing: partition.options.routing,
        };
        let opened = Message::Opened { channel, opening };
        let reader = match (entry, &connection.medium) {
            (Some(entry), _) => {
                let packing = partition.options.compression == Compression::Lz4;
                let mut outbound =
                    Outbound::new(lease.read(partition), ring.status().clone()).with_packing(packing);
                if let Some(subscription) = &ring.subscription {
                    outbound.subscribe(subscription.start.log, subscription.joined.in_record);
                }
                let outbound = Box::new(outbound);
                out.command(
                    id,
                    ConnectionCommand::Serve { channel, entry: entry.signal.entry(), outbound, opened },
                );
                RingReader::Sender { _entry: entry }
            }
            (None, Medium::Loopback) => {
                out.loopback.push_back((opened, Some(Attachment::Ring(lease, partition))));
                RingReader::Gate
            }
            (None, _) => {
                if client.memories.add(partition.id) {
                    let enclosure = Enclosure::Memory(partition.writer.clone());
                    out.actions.push_back(Action::Unix(
                        id,
                        Message::Memory { id: partition.id },
                        Some(enclosure),
                    ));
                }
                out.send(id, opened);
                RingReader::Process(lease)
            }
        };
        client.channels.insert(channel, ServedChannel::Served { ring, reader });
        Ok(())
    }

    pub(super) fn on_task_event(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        payload: &[u8],
    ) {
        let Some(ServedChannel::Served { ring, .. }) = self.client(id).channels.get(&channel) else { return };
        if catch_unwind(AssertUnwindSafe(|| ring.on_task_event(payload))).is_ok() {
            return;
        }
        let error = Error::panicked("the on_task_event callback");
        if let Some((guard, _)) = &ring.replay {
            guard.store.post(StoreCommand::Fail(error));
            return;
        }
        let failed = ring.partition.clone();
        failed.ending.set(EndReason::Broken(error));
        failed.wake_writer();
        self.node.registry.retire(&failed);
        self.report_failures(out, |partition| partition.id == failed.id);
    }

    /// Only a store has anything to keep.
    pub(super) fn on_hold(&mut self, id: ConnectionId, channel: ChannelId, hold: Hold) {
        if let Some(ServedChannel::Served { ring, .. }) = self.client(id).channels.get(&channel)
            && let Some((guard, _)) = &ring.replay
        {
            guard.store.post(StoreCommand::Hold(guard.ticket, guard.subpartition, hold));
        }
    }

    /// Sends the consumers of failed partitions the reason, ahead of the data that precedes it.
    fn report_failures(&self, out: &mut Connections, concerned: impl Fn(&PublishedPartition) -> bool) {
        for (&id, client) in &self.clients {
            for (&channel, state) in &client.channels {
                if let ServedChannel::Served { ring: ServedRing { partition, replay: None, .. }, .. } = state
                    && concerned(partition)
                    && let Some(reason) = partition.failure_reason()
                {
                    out.send(id, Message::Refused { channel, refusal: Refusal::Failed(reason) });
                }
            }
        }
    }

    pub(super) fn on_close(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        finished: bool,
    ) -> Result<(), Fault> {
        if let Some(ServedChannel::Served { ring, reader: RingReader::Sender { .. } }) =
            self.client(id).channels.get(&channel)
            && finished
            && !ring.status().end_sent.load(Relaxed)
        {
            return Err("it acknowledged an end that was not sent");
        }
        self.end(out, id, channel, if finished { EndReason::Finished } else { EndReason::Cancelled }, true);
        Ok(())
    }

    /// Ends every channel of a connection. `vacated` is as for [`Producer::end`].
    pub(super) fn end_all(&mut self, out: &mut Connections, id: ConnectionId, error: &Error, vacated: bool) {
        while let Some(&channel) = self.client(id).channels.keys().next() {
            self.end(out, id, channel, EndReason::Broken(error.clone()), vacated);
        }
        self.clients.remove(&id);
    }

    /// Records how a channel ended, and then lets go of its ring. `vacated` says that the consumer
    /// can no longer be looking at the pool, so what it held may be reused.
    fn end(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        reason: EndReason,
        vacated: bool,
    ) {
        let (ring, reader) = match self.client(id).channels.remove(&channel) {
            Some(ServedChannel::Served { ring, reader }) => (ring, reader),
            Some(ServedChannel::Parked(name)) => return self.unpark(&name, id, channel),
            Some(ServedChannel::Seeking(..)) | None => return,
        };
        // A local consumer that cancels in its ring and then exits has still cancelled.
        let cancelled_first = matches!((&reader, &reason), (RingReader::Process(lease), EndReason::Broken(error))
            if error.kind() == ErrorKind::PeerLost && lease.is_cancelled());
        ring.status().ending.set(if cancelled_first { EndReason::Cancelled } else { reason });
        match reader {
            RingReader::Gate => {}
            RingReader::Process(lease) if vacated => drop(lease),
            RingReader::Process(lease) => lease.revoke(),
            RingReader::Sender { .. } => out.command(id, ConnectionCommand::StopServing(channel)),
        }
        self.withdraw_memory(out, id, ring.partition.id);
        // A subscription counts itself out.
        if ring.subscription.is_none() {
            self.node.end(&ring.partition);
        }
    }

    /// One channel fewer uses the peer's mapping of a partition, if it has one.
    fn withdraw_memory(&mut self, out: &mut Connections, id: ConnectionId, memory: u64) {
        if self.client(id).memories.remove(memory) {
            out.send(id, Message::MemoryGone { id: memory });
        }
    }

    fn unpark(&mut self, name: &str, id: ConnectionId, channel: ChannelId) {
        let Some(parked) = self.parked.get_mut(name) else { return };
        self.parked_count -= usize::from(parked.remove(&(id, channel)).is_some());
        if parked.is_empty() {
            self.parked.remove(name);
        }
    }

    pub(super) fn stop(&mut self, out: &mut Connections, cause: &Error) {
        self.report_failures(out, |_| true);
        while let Some(&id) = self.clients.keys().next() {
            self.end_all(out, id, cause, false);
        }
    }
}

fn refuse(out: &mut Connections, id: ConnectionId, channel: ChannelId, refusal: Refusal) {
    out.send(id, Message::Refused { channel, refusal });
}
