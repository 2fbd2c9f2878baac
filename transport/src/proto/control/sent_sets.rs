//! The ready sets that a local producer has been sent, so that it can signal this node's gates.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidegate_shm::ReadySet;

use super::connections::{Action, Attachment, ConnectionId, Connections, Enclosure, Medium, UseCounts};
use crate::proto::message::Message;

/// Those of one connection. A set is used by the channels that were asked for with it, and by the sets
/// that are forwarded to it.
#[derive(Default)]
pub(super) struct SentSets {
    uses: UseCounts,
    forwarded_to: BTreeMap<u64, u64>,
}

impl SentSets {
    /// Adds a use of `ready`, and sends it for the first.
    pub(super) fn add(&mut self, out: &mut Connections, id: ConnectionId, ready: &Arc<ReadySet>) {
        let message = Message::Gate { id: ready.id() };
        match out.up.get(&id).map(|connection| &connection.medium) {
            Some(Medium::Unix(_)) if self.uses.add(ready.id()) => {
                out.actions.push_back(Action::Unix(id, message, Some(Enclosure::Gate(ready.clone()))));
            }
            Some(Medium::Loopback) if self.uses.add(ready.id()) => {
                out.loopback.push_back((message, Some(Attachment::Gate(Ok(ready.clone())))));
            }
            _ => {}
        }
    }

    /// Takes a use away from `set`, and withdraws it after the last.
    pub(super) fn remove(&mut self, out: &mut Connections, id: ConnectionId, set: u64) {
        if self.uses.remove(set) {
            out.send(id, Message::GateGone { id: set });
            self.forwarded_to.remove(&set).into_iter().for_each(|to| self.remove(out, id, to));
        }
    }

    /// Tells the producer that `ready` is forwarded, if it has the set.
    pub(super) fn forward(&mut self, out: &mut Connections, id: ConnectionId, ready: &ReadySet) {
        if let Some(to) = ready.forwarded().filter(|_| self.uses.contains(ready.id())) {
            self.add(out, id, to.set());
            self.forwarded_to.insert(ready.id(), to.set().id());
            out.send(
                id,
                Message::GateForwarded { id: ready.id(), to: to.set().id(), entry: to.entry() as u32 },
            );
        }
    }
}
