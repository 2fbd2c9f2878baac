//! One channel that this node asks for: how far its request has come, and what goes to its producer once it
//! is open. The diagram is in [`consumer`](super::consumer).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tidegate_shm::{Memory, Reader, ReaderId};

use super::connections::{Attachment, ConnectionId, Connections, Medium};
use super::dialer::Dialer;
use crate::channel::{ChannelHandle, ExactPosition, Fallback, Hold, JoinRequest, PositionKind, Source};
use crate::node::gate::Request;
use crate::proto::message::{Message, OpenRequest, Opening};
use crate::proto::signals::SignalEntry;
use crate::proto::{Announcement, Fault, RemoteReader};
use crate::{Address, Error, ErrorExt, ErrorKind, Result, Transport, WhenBehind, limits};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Unlocated, dialing or asked. No producer has answered, so it can be asked for again.
    Unanswered,
    Parked,
    Open,
    Rejoining,
}

/// What a request has on the connection that it was sent on. It goes when that does.
#[derive(Default)]
pub(super) struct Link {
    pub(super) connection: ConnectionId,
    /// On TCP: its entry with the I/O thread, and until it opens, its reader.
    pub(super) entry: Option<SignalEntry>,
    pub(super) remote: Option<RemoteReader>,
    /// The partition is there, and only the position is awaited.
    pub(super) is_seeking: bool,
}

pub(super) struct RequestState {
    request: Request,
    /// What it asks for next, or has asked for.
    pub(super) wanted: OpenRequest,
    pub(super) phase: Phase,
    pub(super) link: Option<Link>,
    /// The dials that failed, and the connections that went down before they answered it.
    pub(super) failed_attempts: u32,
    /// On shared memory: the partition and the ring, once it is open.
    memory: Option<(Arc<Memory>, ReaderId)>,
    /// Task events that were sent on its connection, and are not handled yet.
    sent_events: usize,
    /// Task events that wait for it to open.
    held_events: Vec<Vec<u8>>,
    /// Its newest hold. A store that it opens later has not heard of it.
    hold: Option<Hold>,
    /// When the request times out.
    pub(super) deadline: Option<Instant>,
    /// When it is next looked at, and how often it has been.
    pub(super) timer: Option<Instant>,
    timer_count: u32,
}

impl RequestState {
    pub(super) fn new(request: Request) -> Self {
        let ChannelHandle { subpartition, start, resumes, ref gate, .. } = *request.handle;
        let fallback = if start.is_none() { Fallback::Always } else { Fallback::Never };
        let join = JoinRequest { when_behind: gate.retry_policy.when_behind, fallback };
        let (subpartition, start) = (subpartition as u32, start.unwrap_or_default());
        Self {
            request,
            wanted: OpenRequest { subpartition, start, resumes, join, ..Default::default() },
            phase: Phase::Unanswered,
            link: None,
            failed_attempts: 0,
            memory: None,
            sent_events: 0,
            held_events: Vec::new(),
            hold: None,
            deadline: None,
            timer: None,
            timer_count: 0,
        }
    }

    pub(super) fn handle(&self) -> &Arc<ChannelHandle> {
        &self.request.handle
    }

    pub(super) fn connection(&self) -> Option<ConnectionId> {
        self.link.as_ref().map(|link| link.connection)
    }

    /// Starts over at `place`, after its connection was lost.
    pub(super) fn reopen(&mut self, place: ExactPosition) {
        let skips = self.wanted.join.when_behind == WhenBehind::Skip;
        self.go_on_at(place, if skips { Fallback::IfGone } else { Fallback::Never });
        self.request.handle.unhandled_events.fetch_sub(std::mem::take(&mut self.sent_events), Relaxed);
        (self.phase, self.failed_attempts, self.timer_count) = (Phase::Unanswered, 0, 0);
    }

    /// Its gate has let go of what it read, and wants the rest.
    pub(super) fn go_on_at(&mut self, place: ExactPosition, fallback: Fallback) {
        (self.wanted.start, self.wanted.join.fallback) = (PositionKind::Exact(place), fallback);
        (self.wanted.resumes, self.memory) = (false, None);
    }

    pub(super) fn hold(&mut self, out: &mut Connections, hold: Hold) {
        self.hold = Some(hold);
        if let (Phase::Open, Some(id)) = (self.phase, self.connection()) {
            out.send(id, Message::Hold { channel: self.handle().id, hold });
        }
    }

    pub(super) fn send_task_event(&mut self, out: &mut Connections, payload: Vec<u8>) {
        let (Phase::Open, Some(id)) = (self.phase, self.connection()) else {
            return self.held_events.push(payload);
        };
        self.sent_events += 1;
        out.send(id, Message::TaskEvent { channel: self.handle().id, payload });
    }

    pub(super) fn on_task_event_handled(&mut self) -> Result<(), Fault> {
        self.sent_events =
            self.sent_events.checked_sub(1).ok_or("it handled a task event that was not sent")?;
        self.handle().unhandled_events.fetch_sub(1, Relaxed);
        Ok(())
    }

    pub(super) fn on_parked(&mut self) -> Result<(), Fault> {
        if self.phase != Phase::Unanswered {
            return Err("it answered a request twice");
        }
        self.phase = Phase::Parked;
        Ok(())
    }

    pub(super) fn on_seeking(&mut self) {
        self.link.iter_mut().for_each(|link| link.is_seeking = true);
    }

    pub(super) fn on_announce(&self, announcement: Announcement) -> Result<(), Fault> {
        if announcement.body.len() > limits::EVENT_BODY_BYTES {
            return Err("an event is over its size limit");
        }
        if matches!(self.phase, Phase::Open | Phase::Rejoining) {
            self.handle().announce(announcement);
        }
        Ok(())
    }

    fn is_as_asked(&self, Opening { subscriber, start, joined, .. }: Opening) -> bool {
        match self.wanted.start {
            _ if (joined.is_some() || subscriber.is_some()) && start.is_none() => false,
            _ if self.wanted.resumes => true,
            PositionKind::Exact(asked)
                if joined.is_some() && self.wanted.join.fallback == Fallback::IfGone =>
            {
                start.is_some_and(|at| at.log == asked.log && at.records >= asked.records)
            }
            // A log that has had another writer since names the same point differently.
            PositionKind::Exact(at) => {
                start.is_some_and(|start| (start.records, start.events) == (at.records, at.events))
            }
            asked => start.is_some() || asked.is_beginning(),
        }
    }

    /// Hands the gate its reader. `mapped` is the partition that `opening` names, if the peer has sent it. The
    /// inner error is why that cannot be read here.
    pub(super) fn on_opened(
        &mut self,
        out: &mut Connections,
        opening: Opening,
        attachment: Option<Attachment>,
        mapped: Option<Result<Arc<Memory>>>,
    ) -> Result<Result<()>, Fault> {
        let Some(connection) = self.connection().and_then(|id| out.get(id)) else { return Ok(Ok(())) };
        // Without its guard the gate is gone, and its close is on the way.
        let Some(guard) = self.request.close_guard.upgrade() else { return Ok(Ok(())) };
        if self.phase == Phase::Open {
            return Err("it opened a channel twice");
        }
        if !self.is_as_asked(opening) {
            return Err("it opened a channel at another position");
        }
        let source = match (attachment, connection.medium) {
            (Some(Attachment::Ring(lease, partition)), _) => Source::Ring(lease.read((guard, partition))),
            (_, Medium::Unix(socket)) => match mapped.ok_or("it named a partition that it did not send")? {
                Ok(memory) => {
                    let ring = ReaderId { subpartition: opening.ring, subscriber: opening.subscriber };
                    let reader = Reader::attach(memory.clone(), ring, (guard, socket));
                    self.memory = Some((memory, ring));
                    Source::Ring(reader.map_err(|fault| fault.0)?)
                }
                Err(error) => return Ok(Err(error)),
            },
            _ => {
                // Once attached, the gate may read the end and stop the node at once. A guard that was
                // still held here would post its close behind that stop.
                drop(guard);
                let remote = self.link.as_mut().and_then(|link| link.remote.take());
                Source::Remote(remote.ok_or("it opened a channel twice")?.into())
            }
        };
        self.phase = Phase::Open;
        if connection.peer.transport != Transport::Tcp && !self.handle().gate.retry_policy.reconnect {
            self.request.minimum = None;
        }
        let Opening { subscriber, start, joined, routing, .. } = opening;
        let is_live = subscriber.is_some() && joined.is_none();
        self.handle().attach(source, (start, joined, is_live), routing, connection.peer);
        self.hold.into_iter().for_each(|hold| self.hold(out, hold));
        std::mem::take(&mut self.held_events)
            .into_iter()
            .for_each(|payload| self.send_task_event(out, payload));
        Ok(Ok(()))
    }

    /// Fails the channel for its gate. A local writer is told now, and not only when the gate looks.
    pub(super) fn fail(&self, error: &Error) {
        self.handle().fail(error);
        self.memory.iter().for_each(|(memory, ring)| memory.cancel(*ring));
    }

    /// Its connection is down. False if the channel ends with that, or its gate must decide whether it does.
    pub(super) fn on_disconnected(&mut self, error: &Error) -> bool {
        self.link = None;
        self.phase = match self.phase {
            Phase::Rejoining => Phase::Open,
            Phase::Parked if self.handle().gate.retry_policy.reconnect => Phase::Unanswered,
            phase => phase,
        };
        self.failed_attempts = self.failed_attempts.saturating_add(1);
        self.phase == Phase::Unanswered && error.kind() == ErrorKind::PeerLost
    }

    /// Sets its timer to the next `producer_state` check, or else to its timeout.
    pub(super) fn set_timer(&mut self, now: Instant) -> Option<Instant> {
        let policy = &self.request.handle.gate.retry_policy;
        let check_at = policy.check.as_ref().and_then(|_| now.checked_add(policy.backoff(self.timer_count)));
        self.timer_count = self.timer_count.saturating_add(1);
        self.timer = check_at.into_iter().chain(self.deadline).min();
        self.timer
    }

    pub(super) fn timeout_error(&self, dialer: &Dialer) -> Error {
        let handle = self.handle();
        let (partition, timeout) = (&handle.partition, handle.gate.retry_policy.timeout);
        let address = handle.address().cloned().unwrap_or_else(Address::this_node);
        if self.link.as_ref().is_some_and(|link| link.is_seeking) {
            let position = self.wanted.start.position();
            let message = format!(
                "partition \"{partition}\" at {address} did not come to position {position} within {timeout:?}"
            );
            return Error::new(ErrorKind::NoSuchPosition, message);
        }
        let Some(last_error) = dialer.last_error(handle.id, &address) else {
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
