//! What a channel's gate shares with other threads, and what it asks of the control thread.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tidegate_shm::{Chunk, Gauge, Reader, ReadySet, Signal};

use crate::proto::message::ChannelId;
use crate::proto::{RemoteQueue, RemoteReader};
use crate::{Address, Error, ErrorExt, ErrorKind, Result, Transport, limits, lock};

/// Asks the host application about a channel's producer. An error is the producer's reason.
pub type ProducerCheck = Box<dyn Fn(&ChannelHandle) -> Result<(), String> + Send + Sync>;

/// How a gate waits for producers that are not there yet.
#[allow(missing_docs)]
pub struct RetryPolicy {
    pub timeout: Duration,
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub check: Option<ProducerCheck>,
}

impl RetryPolicy {
    /// The waits between attempts.
    pub(crate) fn backoffs(&self) -> impl Iterator<Item = Duration> + use<> {
        let max = self.max_backoff;
        std::iter::successors(Some(self.initial_backoff), move |wait| Some(wait.saturating_mul(2).min(max)))
    }
}

/// What the channels of one gate share.
pub struct GateShared {
    pub(crate) id: u64,
    pub(crate) retry_policy: RetryPolicy,
    pub(crate) ready: Arc<ReadySet>,
}

impl GateShared {
    /// Where the gate's channels are signalled.
    pub fn ready(&self) -> &Arc<ReadySet> {
        &self.ready
    }
}

pub(crate) enum ChunkSource {
    Local(Reader, Option<Chunk>),
    Remote(RemoteReader),
}

/// What a channel asks of the control thread.
pub(crate) enum ChannelCommand {
    Locate,
    TaskEvent(Vec<u8>),
    Close { finished: bool },
}

pub(crate) type CommandSender = Arc<dyn Fn(ChannelId, ChannelCommand) + Send + Sync>;

/// Tells the control thread when the gate is done with a channel, and with all that it kept.
pub(crate) struct CloseGuard {
    pub(crate) channel: ChannelId,
    pub(crate) commands: CommandSender,
    /// Relaxed: the `Arc` orders it before the drop.
    pub(crate) finished: AtomicBool,
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        (self.commands)(self.channel, ChannelCommand::Close { finished: self.finished.load(Relaxed) });
    }
}

/// The state of one channel's queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelGauges {
    /// The bytes that wait for the gate.
    pub queued_bytes: u64,
    /// The credit that a remote sender has not used.
    pub credit_bytes: u64,
    /// The bytes that an I/O thread has copied for it.
    pub copied_bytes: u64,
}

enum Meter {
    Local(Gauge),
    Remote(Arc<RemoteQueue>),
}

#[derive(Default)]
struct Mail {
    feed: Option<ChunkSource>,
    fate: Option<Error>,
    meter: Option<Meter>,
    copied_bytes: u64,
    closed: bool,
}

/// The part of a channel that any thread may use.
pub struct ChannelHandle {
    /// The partition that it reads.
    pub partition: String,
    /// The subpartition that it reads.
    pub subpartition: usize,
    pub(crate) id: ChannelId,
    pub(crate) gate: Arc<GateShared>,
    pub(crate) signal: Signal,
    /// Task events that the producer has not handled yet. Relaxed: it guards no memory.
    pub(crate) unhandled_events: AtomicUsize,
    address: OnceLock<Address>,
    source: OnceLock<(Transport, Arc<str>)>,
    commands: CommandSender,
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
}

impl ChannelHandle {
    pub(crate) fn new(
        close_guard: &CloseGuard,
        gate: Arc<GateShared>,
        signal: Signal,
        partition: String,
        subpartition: usize,
    ) -> Self {
        Self {
            partition,
            subpartition,
            id: close_guard.channel,
            gate,
            signal,
            unhandled_events: 0.into(),
            address: OnceLock::new(),
            source: OnceLock::new(),
            commands: close_guard.commands.clone(),
            mail: Mutex::default(),
            has_mail: false.into(),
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

    /// What carries it, once it is open.
    pub fn transport(&self) -> Option<Transport> {
        self.source.get().map(|(transport, _)| *transport)
    }

    pub(super) fn peer(&self) -> Option<&str> {
        self.source.get().map(|(_, peer)| &**peer)
    }

    /// Whether the gate is done with it.
    pub fn is_closed(&self) -> bool {
        lock(&self.mail).closed
    }

    /// Its gauges, for the metrics.
    pub fn gauges(&self) -> ChannelGauges {
        let mail = lock(&self.mail);
        match &mail.meter {
            Some(Meter::Local(gauge)) => {
                ChannelGauges { queued_bytes: gauge.queued_bytes(), ..Default::default() }
            }
            Some(Meter::Remote(queue)) => ChannelGauges {
                queued_bytes: queue.queued_bytes(),
                credit_bytes: queue.credit_bytes(),
                copied_bytes: queue.copied_bytes(),
            },
            None => ChannelGauges { copied_bytes: mail.copied_bytes, ..Default::default() },
        }
    }

    /// Supplies the producer's address. Giving the same one again does nothing.
    pub fn locate(&self, address: &Address) -> Result<()> {
        if self.address.set(address.clone()).is_ok() {
            (self.commands)(self.id, ChannelCommand::Locate);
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
            Some(payload) => (self.commands)(self.id, ChannelCommand::TaskEvent(payload.to_vec())),
            None => _ = self.unhandled_events.fetch_sub(1, Relaxed),
        }
    }

    pub(crate) fn attach(&self, feed: ChunkSource, transport: Transport, peer: Arc<str>) {
        let _ = self.source.set((transport, peer));
        let meter = match &feed {
            ChunkSource::Local(reader, _) => Meter::Local(reader.gauge()),
            ChunkSource::Remote(receiver) => Meter::Remote(receiver.queue().clone()),
        };
        self.post(|mail| (mail.feed, mail.meter) = (Some(feed), Some(meter)));
    }

    /// Ends the channel once the gate has read what came before. The first cause stands.
    pub(crate) fn fail(&self, error: &Error) {
        self.post(|mail| _ = mail.fate.get_or_insert_with(|| error.clone()));
    }

    /// What was posted since the last call: the channel's feed, once, and its fate.
    #[inline]
    pub(super) fn take_mail(&self) -> Option<(Option<ChunkSource>, Option<Error>)> {
        // Acquire: the store in `post`.
        self.has_mail.load(Acquire).then(|| {
            let mut mail = lock(&self.mail);
            self.has_mail.store(false, Relaxed);
            (mail.feed.take(), mail.fate.clone())
        })
    }

    #[inline]
    pub(super) fn warm(&self) {
        tidegate_shm::prefetch(self.has_mail.as_ptr().cast());
    }

    /// Refuses all later mail, and drops what is unread outside the lock.
    pub(super) fn close(&self) {
        let copied_bytes = self.gauges().copied_bytes;
        let unread =
            std::mem::replace(&mut *lock(&self.mail), Mail { closed: true, copied_bytes, ..Mail::default() });
        drop(unread);
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = lock(&self.mail);
        if !mail.closed {
            write(&mut mail);
            // Release: the load in `take_mail`.
            self.has_mail.store(true, Release);
            drop(mail);
            self.signal.raise_always();
        }
    }
}
