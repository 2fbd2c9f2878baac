//! What a channel's gate shares with other threads, and what it asks of the control thread.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use tidegate_shm::{ReadySet, Signal};

use super::announcement::Announcement;
use super::counts::{ChannelGauges, ReadCounts, SharedCounts};
use super::durability::{Durability, Hold};
use super::ending::EndReason;
use super::position::{ExactPosition, Position, PositionKind};
use super::receipt::Receipt;
use super::source::Source;
use super::subscription::{Joined, WhenBehind};
use crate::record::barrier_flags;
use crate::{Address, Error, ErrorExt, ErrorKind, Peer, Result, Routing, Transport, limits, lock};

/// A consumer's number for a channel. A node never uses one twice.
pub type ChannelId = u64;

/// A channel to open.
#[derive(Clone, Debug)]
pub struct ChannelSpec {
    /// Its producer's address, if that is known.
    pub address: Option<Address>,
    /// The partition that it reads.
    pub partition: String,
    /// The subpartition that it reads.
    pub subpartition: usize,
    /// Where it starts. By default that is the start, or in a shared partition the latest record.
    pub start: Option<Position>,
    /// It goes on from a failed channel. An ordinary partition is then taken to begin at `start`, and a
    /// stored one need not be the log that `start` names.
    pub resumes: bool,
}

impl ChannelSpec {
    /// A channel that starts at the default position.
    pub fn new(address: Option<Address>, partition: impl Into<String>, subpartition: usize) -> Self {
        Self { address, partition: partition.into(), subpartition, start: None, resumes: false }
    }
}

/// Asks the host application about a channel's producer. An error is the producer's reason.
pub type ProducerCheck = Box<dyn Fn(&ChannelHandle) -> Result<(), String> + Send + Sync>;

/// How a gate waits for producers that are not there yet, and goes on after a break. `tidegate::GateBuilder` documents each field.
#[allow(missing_docs)]
pub struct RetryPolicy {
    pub timeout: Duration,
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub check: Option<ProducerCheck>,
    pub reconnect: bool,
    pub when_behind: WhenBehind,
}

impl RetryPolicy {
    /// The wait that follows `earlier_waits` others.
    pub(crate) fn backoff(&self, earlier_waits: u32) -> Duration {
        self.initial_backoff.saturating_mul(2u32.saturating_pow(earlier_waits)).min(self.max_backoff)
    }
}

/// What a channel asks of the control thread.
pub enum ChannelCommand {
    /// Its address is known now, so ask the producer for it.
    Locate,
    /// Its connection was lost and its gate has read up to here, so ask the producer for the rest.
    Reopen(ExactPosition),
    /// It was lapped or moved here, so ask for what is left, on the connection that it has.
    Rejoin(ExactPosition),
    /// Tell its store, now and whenever the channel opens.
    Hold(Hold),
    /// Send this to the producer.
    TaskEvent(Vec<u8>),
    /// The gate is done with it, and with every record that it kept.
    Close,
    /// The same, for a remote channel that the gate has read to its end.
    Acknowledge(Receipt),
}

/// Carries a [`ChannelCommand`] to the control thread.
pub type CommandSender = Box<dyn Fn(ChannelId, ChannelCommand) + Send + Sync>;

/// What the channels of one gate share.
pub struct GateShared {
    pub(crate) id: u64,
    pub(crate) retry_policy: RetryPolicy,
    pub(crate) ready: Arc<ReadySet>,
    pub(crate) commands: CommandSender,
}

impl GateShared {
    /// Where the gate's channels are signalled.
    pub fn ready(&self) -> &Arc<ReadySet> {
        &self.ready
    }
}

/// Sends [`ChannelCommand::Close`] when dropped. The gate holds it, and so does each record that is
/// kept in a local producer's pool.
pub(crate) struct CloseGuard(pub(crate) Arc<ChannelHandle>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.0.command(ChannelCommand::Close);
    }
}

/// What the control thread has left for the gate.
#[derive(Default)]
pub(super) struct ChannelUpdate {
    /// The channel is open, and this reads it.
    pub(super) opened: Option<Source>,
    /// Where that starts, if the partition is stored or shared.
    pub(super) start: Option<ExactPosition>,
    /// Set if it is shared.
    pub(super) joined: Option<Joined>,
    /// It is stored, and that reads the writer's pool.
    pub(super) is_live: bool,
    /// From its store: the newest barrier and the newest cancel marker that are beyond its ring.
    pub(super) announcements: [Option<Announcement>; 2],
}

#[derive(Default)]
struct Exchange {
    update: ChannelUpdate,
    /// The control thread may propose it. The gate has the last word, as only it knows whether the producer's
    /// last event arrived first.
    ending: Option<EndReason>,
    /// Reads the gauges while the channel is open.
    meter: Option<Box<dyn Fn() -> ChannelGauges + Send>>,
    /// The gauges before and after that.
    idle_gauges: ChannelGauges,
    /// The control thread has let go of the channel, so nobody would answer a command.
    is_forgotten: bool,
    /// `None` unless its partition is stored.
    durability: Option<Durability>,
    /// The checkpoint of a hold that its store has not answered.
    unanswered_hold: Option<u64>,
    /// It was reopened, and its producer has not answered yet.
    is_reconnecting: bool,
    /// How often it was reopened.
    reconnects: u64,
}

/// The part of a channel that any thread may use.
pub struct ChannelHandle {
    /// The partition that it reads.
    pub partition: String,
    /// The subpartition that it reads.
    pub subpartition: usize,
    /// Where it was asked to start.
    pub(crate) start: Option<PositionKind>,
    pub(crate) resumes: bool,
    pub(crate) id: ChannelId,
    pub(crate) gate: Arc<GateShared>,
    pub(crate) signal: Signal,
    /// The gate has settled the ending. Relaxed: it is stored under the lock of `exchange`, which has the reason.
    is_closed: AtomicBool,
    /// Task events that the producer has not handled yet. Relaxed: it guards no memory.
    pub(crate) unhandled_events: AtomicUsize,
    pub(super) counts: SharedCounts,
    address: OnceLock<Address>,
    peer: OnceLock<Arc<Peer>>,
    routing: OnceLock<Option<Routing>>,
    /// Relaxed: it is only reported.
    is_subscriber: AtomicBool,
    exchange: Mutex<Exchange>,
    has_update: AtomicBool,
}

impl ChannelHandle {
    pub(crate) fn new(id: ChannelId, gate: Arc<GateShared>, signal: Signal, spec: &ChannelSpec) -> Self {
        Self {
            partition: spec.partition.clone(),
            subpartition: spec.subpartition,
            start: spec.start.map(|start| start.0),
            resumes: spec.resumes,
            id,
            gate,
            signal,
            is_closed: false.into(),
            unhandled_events: 0.into(),
            counts: SharedCounts::default(),
            address: OnceLock::new(),
            peer: OnceLock::new(),
            routing: OnceLock::new(),
            is_subscriber: false.into(),
            exchange: Mutex::default(),
            has_update: false.into(),
        }
    }

    /// Its place in the gate that opened it.
    pub fn index(&self) -> usize {
        self.signal.entry()
    }

    /// Where its producer is, once that is known.
    pub fn address(&self) -> Option<&Address> {
        self.address.get()
    }

    /// Its producer's node, once it is open.
    pub fn peer(&self) -> Option<&Peer> {
        self.peer.get().map(Arc::as_ref)
    }

    /// How its producer spreads keys, once it is open and if the producer has said so.
    pub fn routing(&self) -> Option<Routing> {
        *self.routing.get()?
    }

    /// Whether its partition has turned out to be shared.
    pub fn is_subscriber(&self) -> bool {
        self.is_subscriber.load(Relaxed)
    }

    /// What carries it, once it is open.
    pub fn transport(&self) -> Option<Transport> {
        self.peer().map(|peer| peer.transport)
    }

    /// How it ended, once the gate is done with it.
    pub fn end_reason(&self) -> Option<EndReason> {
        let exchange = lock(&self.exchange);
        exchange.ending.clone().filter(|_| self.is_closed())
    }

    /// Whether the gate is done with it.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// What its gate has read.
    pub fn counts(&self) -> ReadCounts {
        self.counts.load()
    }

    /// Its gauges, for the metrics.
    pub fn gauges(&self) -> ChannelGauges {
        let exchange = lock(&self.exchange);
        exchange.meter.as_ref().map_or(exchange.idle_gauges, |meter| meter())
    }

    /// Whether it has lost its connection and waits for another, and how often it has lost one.
    pub fn reconnects(&self) -> (bool, u64) {
        let exchange = lock(&self.exchange);
        (exchange.is_reconnecting, exchange.reconnects)
    }

    /// Whether barrier `id`, which the gate has read, survives a power cut at the producer. `Pending` if it may
    /// yet, and then the channel is signalled. A channel that is not stored has nothing to lose.
    pub fn is_durable(&self, id: u64) -> Poll<bool> {
        let exchange = lock(&self.exchange);
        let is_lost = exchange.ending.is_some() || exchange.is_reconnecting;
        if exchange.unanswered_hold == Some(id) {
            return if is_lost { Poll::Ready(false) } else { Poll::Pending };
        }
        let Some(mut durability) = exchange.durability else { return Poll::Ready(true) };
        durability.has_stopped |= is_lost;
        durability.of(id)
    }

    /// Asks its store to keep what a checkpoint needs. [`is_durable`](Self::is_durable) then also waits for
    /// that, and answers although the gate has not read the barrier.
    pub fn hold(&self, hold: Hold) {
        lock(&self.exchange).unanswered_hold = Some(hold.checkpoint);
        self.command(ChannelCommand::Hold(hold));
    }

    pub(crate) fn on_held(&self, checkpoint: u64, durability: Durability) {
        self.post(|exchange| {
            exchange.durability = Some(durability);
            exchange.unanswered_hold.take_if(|unanswered| *unanswered == checkpoint);
        });
    }

    pub(crate) fn announce(&self, announcement: Announcement) {
        let index = usize::from(announcement.flags & barrier_flags::CANCEL != 0);
        self.post(|exchange| exchange.update.announcements[index] = Some(announcement));
    }

    /// Whether all of a stored channel, with its ending, survives a power cut. `Pending` if it may yet.
    pub(super) fn is_ending_durable(&self) -> Poll<bool> {
        lock(&self.exchange).durability.map_or(Poll::Ready(true), |durability| durability.of(u64::MAX))
    }

    pub(crate) fn set_durability(&self, durability: Durability) {
        self.post(|exchange| exchange.durability = Some(durability));
    }

    pub(super) fn command(&self, command: ChannelCommand) {
        (self.gate.commands)(self.id, command);
    }

    /// Supplies the producer's address. Giving the same one again does nothing.
    pub fn locate(&self, address: &Address) -> Result<()> {
        if self.address.set(address.clone()).is_ok() {
            self.command(ChannelCommand::Locate);
        }
        match self.address.get() {
            Some(known) if known != address => {
                Err(Error::invalid(format!("its producer is already known to be at {known}")))
            }
            _ => Ok(()),
        }
    }

    /// Takes one of the channel's places for a task event.
    pub fn reserve_task_event(&self) -> Result<()> {
        let more = |count| (count < limits::TASK_EVENTS).then_some(count + 1);
        self.unhandled_events.try_update(Relaxed, Relaxed, more).map(drop).map_err(|count| {
            Error::new(
                ErrorKind::Full,
                format!("{count} task events are waiting for the producer, which is the limit"),
            )
        })
    }

    /// Uses a reserved place, or with `None` gives it back.
    pub fn send_task_event(&self, payload: Option<&[u8]>) {
        match payload {
            Some(payload) => self.command(ChannelCommand::TaskEvent(payload.to_vec())),
            None => _ = self.unhandled_events.fetch_sub(1, Relaxed),
        }
    }

    /// Hands the gate the reader of its opened channel.
    pub(crate) fn attach(
        &self,
        source: Source,
        (start, joined, is_live): (Option<ExactPosition>, Option<Joined>, bool),
        routing: Option<Routing>,
        peer: Arc<Peer>,
    ) {
        let _ = self.routing.set(routing);
        let _ = self.peer.set(peer);
        self.is_subscriber.store(joined.is_some(), Relaxed);
        self.post(|exchange| {
            (exchange.meter, exchange.is_reconnecting) = (Some(source.meter()), false);
            let update = &mut exchange.update;
            (update.opened, update.start, update.joined) = (Some(source), start, joined);
            update.is_live = is_live;
        });
    }

    /// Ends the channel as broken once the gate has read what has arrived. The first cause stands.
    pub(crate) fn fail(&self, error: &Error) {
        self.post(|exchange| _ = exchange.ending.get_or_insert_with(|| EndReason::Broken(error.clone())));
    }

    /// The cause, if its ending is that it broke.
    pub(super) fn failure(&self) -> Option<Error> {
        if let Some(EndReason::Broken(error)) = &lock(&self.exchange).ending {
            Some(error.clone())
        } else {
            None
        }
    }

    /// The gate's word on how the channel ended. Its first stands.
    pub(super) fn end(&self, reason: EndReason) {
        let mut exchange = lock(&self.exchange);
        if !self.is_closed.swap(true, Relaxed) {
            exchange.ending = Some(reason);
        }
    }

    /// The control thread is done with the channel. If nothing else has failed it, its node has stopped.
    pub(crate) fn forget(&self) {
        lock(&self.exchange).is_forgotten = true;
        self.fail(&Error::shutdown());
    }

    /// Takes back the proposed ending, and asks for the channel from `place` on. False if that is too late.
    pub(super) fn reopen(&self, place: ExactPosition) -> bool {
        let mut exchange = lock(&self.exchange);
        if exchange.is_forgotten {
            return false;
        }
        (exchange.ending, exchange.meter) = (None, None);
        (exchange.is_reconnecting, exchange.reconnects) = (true, exchange.reconnects + 1);
        drop(exchange);
        self.command(ChannelCommand::Reopen(place));
        true
    }

    /// Asks for a channel again that was lapped or moved. Its old words may then go to another subscriber.
    pub(super) fn rejoin(&self, place: ExactPosition) {
        lock(&self.exchange).meter = None;
        self.command(ChannelCommand::Rejoin(place));
    }

    /// What was posted since the last call, if anything, and whether the channel has an ending, so that no more
    /// chunks will arrive.
    #[inline]
    pub(super) fn take_update(&self) -> Option<(ChannelUpdate, bool)> {
        // Acquire: the store in `post`.
        self.has_update.load(Acquire).then(|| {
            let Exchange { update, ending, .. } = &mut *lock(&self.exchange);
            self.has_update.store(false, Relaxed);
            let announcements = std::mem::take(&mut update.announcements);
            (ChannelUpdate { opened: update.opened.take(), announcements, ..*update }, ending.is_some())
        })
    }

    /// Cancels the channel unless it has ended, and lets go of what it held.
    pub(super) fn close(&self) {
        self.end(EndReason::Cancelled);
        let idle_gauges = ChannelGauges { copied_bytes: self.gauges().copied_bytes, ..Default::default() };
        let ((_, reconnects), ending) = (self.reconnects(), self.end_reason());
        let unread = std::mem::replace(
            &mut *lock(&self.exchange),
            Exchange { ending, idle_gauges, reconnects, ..Default::default() },
        );
        // Outside the lock: dropping a reader wakes its writer, which may run the application's code.
        drop(unread);
    }

    fn post(&self, write: impl FnOnce(&mut Exchange)) {
        let mut exchange = lock(&self.exchange);
        if !self.is_closed() {
            write(&mut exchange);
            // Release: the load in `take_update`.
            self.has_update.store(true, Release);
            drop(exchange);
            self.signal.raise_always();
        }
    }
}
