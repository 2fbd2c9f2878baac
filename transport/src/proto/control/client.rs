//! One peer as a consumer of this node: the channels that it is served, and the memory that each side has
//! mapped of the other for them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{ReadySet, Signal};

use super::connections::{Action, Attachment, ConnectionId, Connections, Enclosure, Medium, UseCounts};
use super::served::{ReplayGuard, ReplayRing, RingReader, ServedChannel, ServedRing};
use crate::channel::{ChannelId, EndReason, ExactPosition, Fallback, Hold, JoinRequest, PositionKind};
use crate::node::stored::{ReplayRequest, StoreCommand, StoreEntry, Ticket};
use crate::node::subscribers::Subscription;
use crate::proto::message::{Message, OpenRequest, Opening, Refusal};
use crate::proto::{ConnectionCommand, Fault, Outbound};
use crate::{Compression, Error, ErrorExt, ErrorKind, NodeState, WhenBehind, limits};

pub(super) struct Client {
    node: Arc<NodeState>,
    id: ConnectionId,
    pub(super) channels: BTreeMap<ChannelId, ServedChannel>,
    /// Its gates' ready sets, or why one could not be mapped.
    gates: BTreeMap<u64, Result<Arc<ReadySet>, String>>,
    /// The partitions that it has mapped.
    memories: UseCounts,
}

impl Client {
    pub(super) fn new(node: Arc<NodeState>, id: ConnectionId) -> Self {
        Self { node, id, channels: BTreeMap::new(), gates: BTreeMap::new(), memories: UseCounts::default() }
    }

    pub(super) fn on_gate(&mut self, gate: u64, mapped: io::Result<Arc<ReadySet>>) -> Result<(), Fault> {
        if self.gates.len() >= limits::CONNECTION_CHANNELS {
            return Err("it sends more gates than it may have channels");
        }
        let explain = |error| Error::os("map the gate in the producer's process", &error).to_string();
        self.gates.insert(gate, mapped.map_err(explain));
        Ok(())
    }

    pub(super) fn on_gate_forwarded(&self, gate: u64, to: u64, entry: u32) -> Result<(), Fault> {
        // No channel is served through a set that could not be mapped.
        let Some(Ok(ready)) = self.gates.get(&gate) else { return Ok(()) };
        let to = self.gates.get(&to).and_then(|to| Signal::new(to.as_ref().ok()?, entry as usize));
        let to = to.ok_or("its gate has joined a union that cannot be mapped here; see ulimit -n")?;
        ready.forward(&to).map_err(|corrupt| corrupt.0)
    }

    pub(super) fn on_gate_gone(&mut self, gate: u64) {
        self.gates.remove(&gate);
    }

    /// The channel's ring, if it is served.
    pub(super) fn ring(&self, channel: ChannelId) -> Option<&ServedRing> {
        if let Some(ServedChannel::Served { ring, .. }) = self.channels.get(&channel) {
            Some(ring)
        } else {
            None
        }
    }

    /// Serves a channel that was lapped or moved from the same partition again, whatever has its name by now.
    pub(super) fn rejoin(
        &mut self,
        out: &mut Connections,
        channel: ChannelId,
        request: OpenRequest,
    ) -> Result<(), Fault> {
        let (ring, _old) = match self.ring(channel) {
            Some(ServedRing { replay: Some((guard, _)), .. }) => {
                let guard = guard.clone();
                self.end(out, channel, EndReason::Cancelled, true);
                self.ask_store(guard, request)
                    .unwrap_or_else(|refusal| out.refuse(self.id, channel, refusal));
                return Ok(());
            }
            // The old subscription and the peer's mapping stay until the new one stands. So the writer's wait
            // does not end in between.
            Some(ServedRing { partition, index, subscription: Some(old), .. })
                if old.status.gauge.is_lapped() =>
            {
                (ServedRing { was_lapped: true, ..ServedRing::new(partition.clone(), *index) }, old.clone())
            }
            _ => return Err("it asked for a channel twice"),
        };
        let memory = Some(ring.partition.id).filter(|&memory| self.memories.contains(memory));
        memory.inspect(|&memory| _ = self.memories.add(memory));
        self.end(out, channel, EndReason::Cancelled, true);
        self.serve(out, channel, ring, request)
            .unwrap_or_else(|refusal| out.refuse(self.id, channel, refusal));
        memory.into_iter().for_each(|memory| self.withdraw_memory(out, memory));
        Ok(())
    }

    /// Asks a store for a ring that starts where the consumer wants.
    pub(super) fn seek(
        &mut self,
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
        let ticket = Ticket { connection: self.id, channel, serial: self.node.new_id() };
        self.ask_store(ReplayGuard { store, ticket, subpartition }.into(), request)
    }

    fn ask_store(&mut self, guard: Arc<ReplayGuard>, request: OpenRequest) -> Result<(), Refusal> {
        let ReplayGuard { ticket, subpartition, .. } = *guard;
        let command = StoreCommand::Replay(ReplayRequest { ticket, subpartition, start: request.start });
        // If the node stops, the consumer learns that from its connection, and so may reconnect.
        if !guard.store.post(command) && self.node.registry.check_running().is_ok() {
            return Err(Refusal::Failed("the stored partition was closed".into()));
        }
        self.channels.insert(ticket.channel, ServedChannel::Seeking(guard, request));
        Ok(())
    }

    pub(super) fn on_replay(
        &mut self,
        out: &mut Connections,
        ticket: Ticket,
        answer: Result<ReplayRing, Refusal>,
    ) {
        let channel = ticket.channel;
        // The consumer may have left meanwhile, and even asked again under the same number.
        let is_awaited = |_: &ChannelId, state: &mut ServedChannel| match state {
            ServedChannel::Seeking(guard, _) => guard.ticket == ticket,
            _ => false,
        };
        let awaited = self.channels.extract_if(channel..=channel, is_awaited).next();
        let Some((_, ServedChannel::Seeking(guard, request))) = awaited else { return };
        let outcome = answer.and_then(|ReplayRing { pool, ring, start, live }| {
            let replay = Some((guard.clone(), start));
            if let Some((partition, at)) = live {
                let join = JoinRequest { when_behind: WhenBehind::Skip, fallback: Fallback::Never };
                let request = OpenRequest { start: PositionKind::Exact(at), join, ..request };
                let ring =
                    ServedRing { replay: replay.clone(), ..ServedRing::new(partition, guard.subpartition) };
                if self.serve(out, channel, ring, request).is_ok() {
                    return Ok(());
                }
                guard.store.post(StoreCommand::Fill(ticket));
            }
            self.serve(out, channel, ServedRing { replay, ..ServedRing::new(pool, ring) }, request)
        });
        outcome.unwrap_or_else(|refusal| out.refuse(self.id, channel, refusal));
    }

    /// Gives the channel a reader of `ring`, and tells the peer.
    pub(super) fn serve(
        &mut self,
        out: &mut Connections,
        channel: ChannelId,
        mut ring: ServedRing,
        request: OpenRequest,
    ) -> Result<(), Refusal> {
        let id = self.id;
        let Some(connection) = out.get(id) else { return Ok(()) };
        let partition = ring.partition.clone();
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
            let ready = self.gates.get(&request.gate).cloned().transpose().map_err(Refusal::Limit)?;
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
                if self.memories.add(partition.id) {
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
        self.channels.insert(channel, ServedChannel::Served { ring, reader });
        Ok(())
    }

    /// Only a store has anything to keep.
    pub(super) fn on_hold(&self, channel: ChannelId, hold: Hold) {
        if let Some(ServedRing { replay: Some((guard, _)), .. }) = self.ring(channel) {
            guard.store.post(StoreCommand::Hold(guard.ticket, guard.subpartition, hold));
        }
    }

    /// Fails if the peer cannot have read the channel's end.
    pub(super) fn check_finished(&self, channel: ChannelId) -> Result<(), Fault> {
        match self.channels.get(&channel) {
            Some(ServedChannel::Served { ring, reader: RingReader::Sender { .. } })
                if !ring.status().end_sent.load(Relaxed) =>
            {
                Err("it acknowledged an end that was not sent")
            }
            _ => Ok(()),
        }
    }

    /// Records how a channel ended, and then lets go of its ring. `vacated` says that the consumer
    /// can no longer be looking at the pool, so what it held may be reused.
    pub(super) fn end(
        &mut self,
        out: &mut Connections,
        channel: ChannelId,
        reason: EndReason,
        vacated: bool,
    ) {
        let Some(ServedChannel::Served { ring, reader }) = self.channels.remove(&channel) else { return };
        // A local consumer that cancels in its ring and then exits has still cancelled.
        let cancelled_first = matches!((&reader, &reason), (RingReader::Process(lease), EndReason::Broken(error))
            if error.kind() == ErrorKind::PeerLost && lease.is_cancelled());
        ring.status().ending.set(if cancelled_first { EndReason::Cancelled } else { reason });
        match reader {
            RingReader::Gate => {}
            RingReader::Process(lease) if vacated => drop(lease),
            RingReader::Process(lease) => lease.revoke(),
            RingReader::Sender { .. } => out.command(self.id, ConnectionCommand::StopServing(channel)),
        }
        self.withdraw_memory(out, ring.partition.id);
        // A subscription counts itself out.
        if ring.subscription.is_none() {
            self.node.end(&ring.partition);
        }
    }

    /// One channel fewer uses the peer's mapping of a partition, if it has one.
    fn withdraw_memory(&mut self, out: &mut Connections, memory: u64) {
        if self.memories.remove(memory) {
            out.send(self.id, Message::MemoryGone { id: memory });
        }
    }
}
