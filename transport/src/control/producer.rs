//! The producer's side of a channel's life: parking a request, granting it, and letting it go.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::HashMap;
use tidegate_shm::{ReadLease, ReadySet, Signal};

use super::Control;
use super::link::{Carrier, THIS_NODE};
use super::local::{self, Enclosure};
use crate::io::{ConnectionId, IoCommand};
use crate::proto::message::{ChannelId, Message, Refusal};
use crate::proto::{Fault, Outbound};
use crate::{Error, ErrorExt, PublishedPartition, Transport, limits};

/// What a consumer asks for within a partition, and where it wants its signals.
#[derive(Clone, Copy)]
pub(super) struct OpenRequest {
    pub(super) subpartition: u32,
    pub(super) gate: u64,
    pub(super) entry: u32,
}

struct Served {
    published: Arc<PublishedPartition>,
    subpartition: usize,
    /// Held here for a reader in another process. Any other reader holds its own.
    lease: Option<ReadLease>,
    /// The I/O thread's entry for it, on TCP.
    entry: Option<usize>,
}

enum Channel {
    Parked(String),
    Served(Served),
}

#[derive(Default)]
pub(super) struct State {
    parked: HashMap<String, BTreeMap<(ConnectionId, ChannelId), OpenRequest>>,
    parked_count: usize,
}

#[derive(Default)]
pub(super) struct PerLink {
    channels: HashMap<ChannelId, Channel>,
    gates: HashMap<u64, Result<Arc<ReadySet>, String>>,
    /// The partitions that the peer has mapped, and their channels on this link.
    memories: HashMap<u64, usize>,
}

impl Control {
    pub(super) fn on_gate(
        &mut self,
        link: ConnectionId,
        id: u64,
        descriptors: Option<Vec<OwnedFd>>,
    ) -> Result<(), Fault> {
        let Some(gates) = self.links.get_mut(&link).map(|link| &mut link.served.gates) else { return Ok(()) };
        match descriptors {
            None => _ = gates.remove(&id),
            Some(_) if gates.len() >= limits::CONNECTION_CHANNELS => {
                return Err("it sends more gates than it may have channels");
            }
            Some(descriptors) => {
                let ready = local::expect(descriptors).and_then(ReadySet::attach).map(Arc::new);
                gates.insert(
                    id,
                    ready.map_err(|error| {
                        Error::os("map the gate in the producer's process", &error).to_string()
                    }),
                );
            }
        }
        Ok(())
    }

    pub(super) fn on_open(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        partition: String,
        request: OpenRequest,
    ) -> Result<(), Fault> {
        let Some(link) = self.links.get_mut(&id) else { return Ok(()) };
        if link.served.channels.contains_key(&channel) {
            return Err("it asked for a channel twice");
        }
        let refusal = match self.context.registry.find(&partition) {
            _ if !link.admitted => Refusal::NotListening,
            _ if link.served.channels.len() >= limits::CONNECTION_CHANNELS => Refusal::Limit(format!(
                "a connection carries at most {} channels",
                limits::CONNECTION_CHANNELS
            )),
            Some(Ok(published)) => {
                self.serve(id, channel, &published, request);
                return Ok(());
            }
            Some(Err(refusal)) => refusal,
            None if self.producer.parked_count >= limits::PARKED_REQUESTS => Refusal::Limit(format!(
                "at most {} requests may wait for their partitions",
                limits::PARKED_REQUESTS
            )),
            None => {
                link.served.channels.insert(channel, Channel::Parked(partition.clone()));
                self.producer.parked.entry(partition).or_default().insert((id, channel), request);
                self.producer.parked_count += 1;
                // This node's own requests are granted without a message, which could overtake it.
                if id != THIS_NODE {
                    self.send(id, Message::Parked { channel });
                }
                return Ok(());
            }
        };
        self.send(id, Message::Refused { channel, refusal });
        Ok(())
    }

    pub(super) fn on_published(&mut self, published: &Arc<PublishedPartition>) {
        for ((link, channel), request) in self.producer.parked.remove(&published.name).into_iter().flatten() {
            self.producer.parked_count -= 1;
            self.links.entry(link).and_modify(|link| _ = link.served.channels.remove(&channel));
            self.serve(link, channel, published, request);
        }
    }

    fn serve(
        &mut self,
        link: ConnectionId,
        channel: ChannelId,
        published: &Arc<PublishedPartition>,
        request: OpenRequest,
    ) {
        if let Err(refusal) = self.grant(link, channel, published, request) {
            self.send(link, Message::Refused { channel, refusal });
        }
    }

    fn grant(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        published: &Arc<PublishedPartition>,
        request: OpenRequest,
    ) -> Result<(), Refusal> {
        let subpartition = request.subpartition as usize;
        let status = published
            .subpartitions
            .get(subpartition)
            .ok_or(Refusal::NoSuchSubpartition(published.subpartitions.len() as u32))?;
        if status.consumer.get().is_some() {
            return Err(Refusal::Consumed);
        }
        let Some(signal) = self.signal_for(id, channel, request)? else { return Ok(()) };
        let Some(link) = self.links.get_mut(&id) else { return Ok(()) };
        let entry = signal.entry();
        let lease = published.writer.lend(subpartition, signal).ok_or(Refusal::Consumed)?;
        let _ = status.consumer.set((link.transport(), link.peer.clone()));
        let mut served = Served { published: published.clone(), subpartition, lease: None, entry: None };
        let opened = Message::Opened { channel, memory: published.id };
        match &link.carrier {
            Carrier::Loop => self.attach_own(channel, lease, published.clone()),
            Carrier::Unix(pipe) => {
                let channels = link.served.memories.entry(published.id).or_default();
                if *channels == 0 {
                    pipe.send(
                        &Message::Memory { id: published.id },
                        Enclosure::Memory(published.writer.clone()),
                    );
                }
                *channels += 1;
                served.lease = Some(lease);
                self.send(id, opened);
            }
            Carrier::Tcp { .. } => {
                served.entry = Some(entry);
                let outbound = Box::new(Outbound::new(lease.read(published.clone()), status.clone()));
                self.order(id, IoCommand::Serve { channel, entry, outbound, opened });
            }
        }
        self.links
            .entry(id)
            .and_modify(|link| _ = link.served.channels.insert(channel, Channel::Served(served)));
        Ok(())
    }

    /// Whom a channel's flushes wake. `None` if the consumer is gone.
    fn signal_for(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        request: OpenRequest,
    ) -> Result<Option<Signal>, Refusal> {
        let Some(link) = self.links.get(&id) else { return Ok(None) };
        let (signal, limit) = match link.transport() {
            Transport::Thread => return Ok(self.own_signal(channel)),
            Transport::Shm => {
                let ready =
                    link.served.gates.get(&request.gate).cloned().transpose().map_err(Refusal::Limit)?;
                (
                    ready.and_then(|ready| Signal::new(&ready, request.entry as usize)),
                    "the gate has no such channel",
                )
            }
            Transport::Tcp => (
                self.io_thread(id).and_then(|thread| thread.take_signal()),
                "the producer's I/O thread carries as many channels as it may",
            ),
        };
        signal.map(Some).ok_or_else(|| Refusal::Limit(limit.into()))
    }

    pub(super) fn on_task_event(
        &mut self,
        link: ConnectionId,
        channel: ChannelId,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let Some(Channel::Served(served)) = self.links[&link].served.channels.get(&channel) else {
            return Ok(());
        };
        if let Some(handler) = &served.published.on_task_event
            && catch_unwind(AssertUnwindSafe(|| handler(served.subpartition, payload))).is_err()
        {
            // The writer fails its channels with this, and each consumer is told now.
            let (published, error) =
                (served.published.clone(), Error::panicked("the on_task_event callback"));
            let _ = published.failure.set(error.to_string());
            published.stop(&error);
            self.context.registry.retire(&published);
            self.pass_on_failures(|other| other.id == published.id);
            return Ok(());
        }
        self.send(link, Message::TaskEventHandled { channel });
        Ok(())
    }

    /// Sends the consumers of failed partitions the reason, ahead of the data that precedes it.
    fn pass_on_failures(&mut self, concerned: impl Fn(&PublishedPartition) -> bool) {
        let mut notices = Vec::new();
        for (id, link) in &self.links {
            for (channel, state) in &link.served.channels {
                if let Channel::Served(Served { published, .. }) = state
                    && let Some(reason) = published.failure.get().filter(|_| concerned(published))
                {
                    notices.push((
                        *id,
                        Message::Refused { channel: *channel, refusal: Refusal::Failed(reason.clone()) },
                    ));
                }
            }
        }
        notices.into_iter().for_each(|(link, notice)| self.send(link, notice));
    }

    pub(super) fn on_close(&mut self, id: ConnectionId, channel: ChannelId) -> Result<(), Fault> {
        let Some(link) = self.links.get_mut(&id) else { return Ok(()) };
        let error = Error::cancelled(&link.peer);
        if let Some(state) = link.served.channels.remove(&channel) {
            self.let_go(id, channel, state, &error, true);
        }
        Ok(())
    }

    /// `vacated` says that the consumer is done with the memory, so that it can be reused.
    fn let_go(&mut self, id: ConnectionId, channel: ChannelId, state: Channel, error: &Error, vacated: bool) {
        let Served { published, subpartition, lease, entry } = match state {
            Channel::Served(served) => served,
            Channel::Parked(partition) => {
                if let Entry::Occupied(mut parked) = self.producer.parked.entry(partition) {
                    self.producer.parked_count -=
                        usize::from(parked.get_mut().remove(&(id, channel)).is_some());
                    if parked.get().is_empty() {
                        parked.remove();
                    }
                }
                return;
            }
        };
        // The writer ignores this if the end was released before.
        let _ = published.subpartitions[subpartition].fate.set(error.clone());
        match lease {
            Some(lease) if !vacated => lease.revoke(),
            lease => drop(lease),
        }
        if let (Some(entry), Some(thread)) = (entry, self.io_thread(id)) {
            thread.order(id, IoCommand::Unserve(channel));
            thread.return_entry(entry);
        }
        if let Some(link) = self.links.get_mut(&id)
            && let Entry::Occupied(mut channels) = link.served.memories.entry(published.id)
        {
            *channels.get_mut() -= 1;
            if *channels.get() == 0 {
                channels.remove();
                self.send(id, Message::MemoryGone { id: published.id });
            }
        }
        if published.leave() {
            self.context.registry.retire(&published);
        }
    }

    pub(super) fn stop_serving_link(&mut self, id: ConnectionId, error: &Error, peer_is_gone: bool) {
        let channels = self.links.get_mut(&id).map(|link| std::mem::take(&mut link.served.channels));
        for (channel, state) in channels.into_iter().flatten() {
            self.let_go(id, channel, state, error, peer_is_gone);
        }
    }

    pub(super) fn stop_serving(&mut self, cause: &Error) {
        self.pass_on_failures(|_| true);
        for link in Vec::from_iter(self.links.keys().copied()) {
            self.stop_serving_link(link, cause, false);
        }
    }
}
