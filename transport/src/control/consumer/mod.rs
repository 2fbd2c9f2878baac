//! The consumer's side of a channel's life: asking, attaching, closing. [`routes`] finds the producer.

mod routes;

use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use tidegate_shm::{Memory, ReadLease, Reader, Signal};

use super::link::{Carrier, THIS_NODE};
use super::local::{self, Enclosure};
use super::{Control, Task};
use crate::channel::{ChunkSource, CloseGuard};
use crate::io::{ConnectionId, IoCommand};
use crate::node::budget::Use;
use crate::proto::message::{ChannelId, Message, Refusal};
use crate::proto::{CreditPool, CreditShare, Fault, Inbound, RemoteReader};
use crate::{
    Address, ChannelHandle, Charge, Error, ErrorExt, ErrorKind, PublishedPartition, Transport, limits,
};
use routes::Route;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No producer has seen the request, so it can be sent again on a new link.
    Unanswered,
    Parked,
    Open,
}

/// One channel of a gate.
pub(crate) struct Request {
    handle: Arc<ChannelHandle>,
    close_guard: Weak<CloseGuard>,
    minimum: Option<Charge>,
    stage: Stage,
    link: Option<ConnectionId>,
    /// The links that went down before it was answered.
    lost_links: usize,
    /// The I/O thread's entry for it, on TCP.
    entry: Option<usize>,
    receiver: Option<RemoteReader>,
    memory: Option<Arc<Memory>>,
    held_events: Vec<Vec<u8>>,
    watch: Option<Task>,
}

impl Request {
    pub(crate) fn new(handle: Arc<ChannelHandle>, close_guard: &Arc<CloseGuard>, minimum: Charge) -> Self {
        Self {
            handle,
            close_guard: Arc::downgrade(close_guard),
            minimum: Some(minimum),
            stage: Stage::Unanswered,
            link: None,
            lost_links: 0,
            entry: None,
            receiver: None,
            memory: None,
            held_events: Vec::new(),
            watch: None,
        }
    }

    /// Fails the channel for its gate, and tells a local writer at once, not when the gate looks.
    fn fail(&self, error: &Error) {
        self.handle.fail(error);
        self.memory.iter().for_each(|memory| memory.cancel(self.handle.subpartition));
    }
}

impl Drop for Request {
    /// No gate may wait for a request that is gone. A more exact cause, given before, stands.
    fn drop(&mut self) {
        self.handle.fail(&Error::shutdown());
    }
}

#[derive(Default)]
pub(super) struct State {
    requests: HashMap<ChannelId, Request>,
    routes: HashMap<Address, Route>,
    credit: Option<(Arc<CreditPool>, Charge)>,
    shares: HashMap<u64, Weak<CreditShare>>,
}

#[derive(Default)]
pub(super) struct PerLink {
    channels: HashSet<ChannelId>,
    /// The gates whose ready set the peer has, and their channels on this link.
    gates: HashMap<u64, usize>,
    memories: HashMap<u64, Result<Arc<Memory>, Error>>,
}

impl Control {
    pub(super) fn on_request(&mut self, request: Request) {
        self.consumer.requests.insert(request.handle.id, request);
    }

    fn ask(&mut self, channel: ChannelId, id: ConnectionId) {
        let (Some(request), Some(link)) = (self.consumer.requests.get_mut(&channel), self.links.get_mut(&id))
        else {
            return;
        };
        let handle = request.handle.clone();
        request.link = Some(id);
        link.requested.channels.insert(channel);
        match &link.carrier {
            Carrier::Loop => {}
            Carrier::Unix(pipe) => {
                let channels = link.requested.gates.entry(handle.gate.id).or_default();
                if *channels == 0 {
                    pipe.send(
                        &Message::Gate { id: handle.gate.id },
                        Enclosure::Gate(handle.gate.ready.clone()),
                    );
                }
                *channels += 1;
            }
            Carrier::Tcp { .. } => {
                if !self.prepare_to_receive(&handle, id) {
                    let limit = format!(
                        "an I/O thread carries at most {} channels, and one per 4 KiB of budget",
                        limits::CONNECTION_CHANNELS
                    );
                    return self.fail_request(channel, &Error::new(ErrorKind::Limit, limit));
                }
            }
        }
        let (partition, subpartition) = (handle.partition.clone(), handle.subpartition as u32);
        self.send(
            id,
            Message::Open {
                channel,
                partition,
                subpartition,
                gate: handle.gate.id,
                entry: handle.index() as u32,
            },
        );
    }

    fn prepare_to_receive(&mut self, handle: &ChannelHandle, link: ConnectionId) -> bool {
        let share = self.credit_share(handle.gate.id);
        let Some(thread) = self.io_thread(link) else { return false };
        let Some(signal) = thread.take_signal() else { return false };
        let entry = signal.entry();
        let (inbound, receiver) = Inbound::new(handle.signal.clone(), signal, share, thread.pins());
        thread.order(link, IoCommand::Receive { channel: handle.id, entry, inbound: Box::new(inbound) });
        let request = self.consumer.requests.entry(handle.id);
        request.and_modify(|request| (request.entry, request.receiver) = (Some(entry), Some(receiver)));
        true
    }

    fn credit_share(&mut self, gate: u64) -> Arc<CreditShare> {
        let (State { credit, shares, .. }, budget) = (&mut self.consumer, &self.context.budget);
        shares.get(&gate).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (pool, _) = credit.get_or_insert_with(|| {
                let charge = budget.charge(Use::Receiving, |_| budget.total_bytes() / 16);
                (CreditPool::new(charge.bytes()), charge)
            });
            let share = pool.share();
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(gate, Arc::downgrade(&share));
            share
        })
    }

    /// The request, if it was sent on `link`. Answers can cross a close, so a miss is no fault.
    fn request_on(&mut self, link: ConnectionId, channel: ChannelId) -> Option<&mut Request> {
        self.consumer.requests.get_mut(&channel).filter(|request| request.link == Some(link))
    }

    pub(super) fn on_parked(&mut self, link: ConnectionId, channel: ChannelId) -> Result<(), Fault> {
        match self.request_on(link, channel) {
            Some(request) if request.stage != Stage::Unanswered => return Err("it answered a request twice"),
            Some(request) => request.stage = Stage::Parked,
            None => {}
        }
        Ok(())
    }

    pub(super) fn on_memory(
        &mut self,
        link: ConnectionId,
        id: u64,
        descriptors: Option<Vec<OwnedFd>>,
    ) -> Result<(), Fault> {
        let Some(link) = self.links.get_mut(&link) else { return Ok(()) };
        let memories = &mut link.requested.memories;
        match descriptors {
            None => _ = memories.remove(&id),
            Some(_) if memories.len() >= limits::CONNECTION_CHANNELS => {
                return Err("it sends more partitions than it may have channels");
            }
            Some(descriptors) => {
                let memory = local::expect(descriptors).and_then(Memory::attach).map(Arc::new);
                let memory = memory.map_err(|error| match error.kind() {
                    std::io::ErrorKind::InvalidData => Error::protocol(&link.peer, error),
                    _ => Error::os(format_args!("map a partition of {}", link.peer), &error),
                });
                memories.insert(id, memory);
            }
        }
        Ok(())
    }

    pub(super) fn on_opened(
        &mut self,
        id: ConnectionId,
        channel: ChannelId,
        memory: u64,
    ) -> Result<(), Fault> {
        let (Some(request), Some(link)) = (self.consumer.requests.get_mut(&channel), self.links.get(&id))
        else {
            return Ok(());
        };
        // Without a close_guard the gate is gone, and its close is on the way.
        let Some(close_guard) = request.close_guard.upgrade().filter(|_| request.link == Some(id)) else {
            return Ok(());
        };
        if request.stage == Stage::Open {
            return Err("it opened a channel twice");
        }
        let feed = match &link.carrier {
            Carrier::Unix(pipe) => {
                let memory = link
                    .requested
                    .memories
                    .get(&memory)
                    .ok_or("it named a partition that it did not send")?;
                match memory.clone() {
                    Ok(memory) => {
                        let reader = Reader::attach(
                            memory.clone(),
                            request.handle.subpartition,
                            (close_guard, pipe.socket.clone()),
                        );
                        request.memory = Some(memory);
                        ChunkSource::Local(reader.map_err(|fault| fault.0)?, None)
                    }
                    Err(error) => {
                        self.fail_request(channel, &error);
                        return Ok(());
                    }
                }
            }
            _ => {
                // Once attached, the gate may read the end and stop the node at once. A close_guard
                // that was still held here would post its close behind that stop.
                drop(close_guard);
                ChunkSource::Remote(request.receiver.take().ok_or("it opened a channel twice")?)
            }
        };
        self.attach(id, channel, feed);
        Ok(())
    }

    /// The signal of a request of this node's own.
    pub(super) fn own_signal(&self, channel: ChannelId) -> Option<Signal> {
        self.consumer.requests.get(&channel).map(|request| request.handle.signal.clone())
    }

    /// Attaches a request of this node's own to `published`.
    pub(super) fn attach_own(
        &mut self,
        channel: ChannelId,
        lease: ReadLease,
        published: Arc<PublishedPartition>,
    ) {
        let close_guard =
            self.consumer.requests.get(&channel).and_then(|request| request.close_guard.upgrade());
        self.attach(THIS_NODE, channel, ChunkSource::Local(lease.read((close_guard, published)), None));
    }

    fn attach(&mut self, id: ConnectionId, channel: ChannelId, feed: ChunkSource) {
        let (Some(request), Some(link)) = (self.consumer.requests.get_mut(&channel), self.links.get(&id))
        else {
            return;
        };
        (request.stage, request.watch) = (Stage::Open, None);
        if link.transport() != Transport::Tcp {
            request.minimum = None;
        }
        request.handle.attach(feed, link.transport(), link.peer.clone());
        for payload in std::mem::take(&mut request.held_events) {
            self.send(id, Message::TaskEvent { channel, payload });
        }
    }

    pub(super) fn on_refused(
        &mut self,
        link: ConnectionId,
        channel: ChannelId,
        refusal: Refusal,
    ) -> Result<(), Fault> {
        let peer = self.links[&link].peer.clone();
        if let Some(request) = self.request_on(link, channel) {
            let error = refusal.into_error(&peer, &request.handle.partition, request.handle.subpartition);
            self.fail_request(channel, &error);
        }
        Ok(())
    }

    pub(super) fn send_task_event(&mut self, channel: ChannelId, payload: Vec<u8>) {
        match self.consumer.requests.get_mut(&channel) {
            Some(&mut Request { stage: Stage::Open, link: Some(link), .. }) => {
                self.send(link, Message::TaskEvent { channel, payload })
            }
            Some(request) => request.held_events.push(payload),
            None => {}
        }
    }

    pub(super) fn on_task_event_handled(
        &mut self,
        link: ConnectionId,
        channel: ChannelId,
    ) -> Result<(), Fault> {
        let Some(request) = self.request_on(link, channel) else { return Ok(()) };
        let counted =
            request.handle.unhandled_events.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        counted.map(drop).map_err(|_| "it handled a task event that was not sent")
    }

    fn fail_request(&mut self, channel: ChannelId, error: &Error) {
        let Some(request) = self.consumer.requests.get(&channel) else { return };
        request.fail(error);
        // An open channel closes when its gate is done with the memory.
        if request.stage != Stage::Open {
            self.close_request(channel, false);
        }
    }

    pub(super) fn close_request(&mut self, channel: ChannelId, finished: bool) {
        let Some(request) = self.consumer.requests.remove(&channel) else { return };
        if let Some(address) = request.handle.address()
            && let Some(Route::Dialing { waiting, .. }) = self.consumer.routes.get_mut(address)
            && waiting.remove(&channel)
            && waiting.is_empty()
        {
            self.consumer.routes.remove(address);
        }
        let Some(id) = request.link else { return };
        self.send(id, Message::Close { channel, finished });
        if let (Some(entry), Some(thread)) = (request.entry, self.io_thread(id)) {
            thread.return_entry(entry);
        }
        let Some(link) = self.links.get_mut(&id) else { return };
        link.requested.channels.remove(&channel);
        if let Entry::Occupied(mut channels) = link.requested.gates.entry(request.handle.gate.id) {
            *channels.get_mut() -= 1;
            if *channels.get() == 0 {
                channels.remove();
                self.send(id, Message::GateGone { id: request.handle.gate.id });
            }
        }
    }

    /// Fails the channels of a link that is down. Returns those that can try a new one.
    pub(super) fn detach_requests(&mut self, id: ConnectionId, error: &Error) -> Vec<ChannelId> {
        self.consumer.routes.retain(|_, route| !matches!(route, Route::Linked(link) if *link == id));
        let channels = self.links.get_mut(&id).map(|link| std::mem::take(&mut link.requested.channels));
        let mut orphans = Vec::new();
        for channel in channels.into_iter().flatten() {
            let Some(request) = self.consumer.requests.get_mut(&channel) else { continue };
            let (entry, stage) = (request.entry.take(), request.stage);
            (request.link, request.receiver) = (None, None);
            if let (Some(entry), Some(thread)) = (entry, self.io_thread(id)) {
                thread.return_entry(entry);
            }
            if stage == Stage::Unanswered && error.kind() == ErrorKind::PeerLost {
                orphans.push(channel);
            } else {
                self.fail_request(channel, error);
            }
        }
        orphans
    }

    pub(super) fn stop_requests(&mut self, cause: &Error) {
        self.consumer.routes.clear();
        for (channel, request) in std::mem::take(&mut self.consumer.requests) {
            request.fail(cause);
            // An open gate or a kept record holds a local socket open, so the producer would
            // otherwise go on to grant this request, and wait for a reader that never comes.
            if let Some(link) = request.link.filter(|_| request.stage != Stage::Open) {
                self.send(link, Message::Close { channel, finished: false });
            }
        }
    }
}
