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
//! that moves between the writer's pool and a ring of the store.
//!
//! This file finds the partition for a request, and a [`Client`] serves it. A `Close`, the loss of the connection and
//! the node's stop all lead to [`Producer::end`].

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::client::Client;
use super::connections::{ConnectionId, Connections};
use super::parking::Parking;
use super::served::{ServedChannel, ServedRing};
use crate::channel::{ChannelId, EndReason, Fallback, PositionKind};
use crate::node::registry::Lookup;
use crate::node::stored::StoreCommand;
use crate::proto::Fault;
use crate::proto::message::{Message, OpenRequest, Refusal};
use crate::{Error, ErrorExt, NodeState, PublishedPartition, limits};

pub(super) struct Producer {
    node: Arc<NodeState>,
    clients: BTreeMap<ConnectionId, Client>,
    parking: Parking,
}

impl Producer {
    pub(super) fn new(node: Arc<NodeState>) -> Self {
        Self { node, clients: BTreeMap::new(), parking: Parking::default() }
    }

    /// The peer of connection `id`, which must be up.
    pub(super) fn client(&mut self, id: ConnectionId) -> &mut Client {
        self.clients.entry(id).or_insert_with(|| Client::new(self.node.clone(), id))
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
            _ if channels.contains_key(&channel) => return self.client(id).rejoin(out, channel, request),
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
        out.refuse(id, channel, refusal);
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
            Lookup::Stored(store) => self.client(id).seek(channel, store, request).inspect(|()| {
                if !request.start.is_beginning() {
                    out.send(id, Message::Seeking { channel });
                }
            }),
            Lookup::Live(partition)
                if partition.writer.is_shared() || request.start.is_beginning() || request.resumes =>
            {
                let ring = ServedRing::new(partition, request.subpartition as usize);
                self.client(id).serve(out, channel, ring, request)
            }
            Lookup::Live(_) => Err(Refusal::Position(
                "it is not stored or shared, so it can be read only from its start".into(),
            )),
            Lookup::Consumed => Err(Refusal::Consumed),
            Lookup::Failed(reason) => Err(Refusal::Failed(reason)),
            Lookup::Unknown => self.parking.add(&name, (id, channel), request).map(|()| {
                self.client(id).channels.insert(channel, ServedChannel::Parked(name));
            }),
        };
        outcome.unwrap_or_else(|refusal| out.refuse(id, channel, refusal));
        matches!(self.client(id).channels.get(&channel), Some(ServedChannel::Parked(_)))
    }

    pub(super) fn on_published(&mut self, out: &mut Connections, name: &str) {
        let shared = match self.node.registry.find(name) {
            Lookup::Live(partition) if partition.writer.keeps_all() => Some(partition),
            _ => None,
        };
        for ((id, channel), mut request) in self.parking.take(name) {
            if shared.is_some()
                && (request.start == PositionKind::Latest || request.join.fallback == Fallback::Always)
            {
                // All that the partition has was written after the request.
                (request.start, request.join.fallback) = (PositionKind::Start, Fallback::Never);
            }
            self.client(id).channels.remove(&channel);
            self.look_up(out, id, channel, name.into(), request);
        }
        if let Some(partition) = shared {
            partition.writer.keep_all(false);
            self.node.end(&partition);
        }
    }

    pub(super) fn on_task_event(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        payload: &[u8],
    ) {
        let Some(ring) = self.client(id).ring(channel) else { return };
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

    /// Sends the consumers of failed partitions the reason, ahead of the data that precedes it.
    fn report_failures(&self, out: &mut Connections, concerned: impl Fn(&PublishedPartition) -> bool) {
        for (&id, client) in &self.clients {
            for (&channel, state) in &client.channels {
                if let ServedChannel::Served { ring: ServedRing { partition, replay: None, .. }, .. } = state
                    && concerned(partition)
                    && let Some(reason) = partition.failure_reason()
                {
                    out.refuse(id, channel, Refusal::Failed(reason));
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
        if finished {
            self.client(id).check_finished(channel)?;
        }
        self.end(out, id, channel, if finished { EndReason::Finished } else { EndReason::Cancelled }, true);
        Ok(())
    }

    /// Ends every channel of a connection. `vacated` is as for [`Client::end`].
    pub(super) fn end_all(&mut self, out: &mut Connections, id: ConnectionId, error: &Error, vacated: bool) {
        while let Some(&channel) = self.client(id).channels.keys().next() {
            self.end(out, id, channel, EndReason::Broken(error.clone()), vacated);
        }
        self.clients.remove(&id);
    }

    fn end(
        &mut self,
        out: &mut Connections,
        id: ConnectionId,
        channel: ChannelId,
        reason: EndReason,
        vacated: bool,
    ) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if let Some(ServedChannel::Parked(name)) = client.channels.get(&channel) {
            self.parking.remove(name, (id, channel));
        }
        client.end(out, channel, reason, vacated);
    }

    pub(super) fn stop(&mut self, out: &mut Connections, cause: &Error) {
        self.report_failures(out, |_| true);
        while let Some(&id) = self.clients.keys().next() {
            self.end_all(out, id, cause, false);
        }
    }
}
