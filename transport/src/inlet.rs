//! One channel as its gate reads it, whatever carries it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use tidegate_shm::{Corrupt, Gauge, Piece, Reader, ReadySet, Signal};

use crate::control::{Command, Mailbox};
use crate::message::ChannelId;
use crate::record::tag;
use crate::wire::{Announcement, Queue, Receiver};
use crate::{Address, Error, ErrorKind, Result, Transport, limits, lock};

/// Asks the host application about a channel's producer. An error is the producer's reason.
pub type ProducerCheck = Box<dyn Fn(&InletHandle) -> Result<(), String> + Send + Sync>;

/// How a gate waits for producers that are not there yet.
#[allow(missing_docs)]
pub struct Patience {
    pub timeout: Duration,
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub check: Option<ProducerCheck>,
}

impl Patience {
    /// The waits between attempts.
    pub(crate) fn backoffs(&self) -> impl Iterator<Item = Duration> + use<> {
        let max = self.max_backoff;
        std::iter::successors(Some(self.initial_backoff), move |wait| Some(wait.saturating_mul(2).min(max)))
    }
}

/// What the channels of one gate share.
pub struct GateContext {
    pub(crate) id: u64,
    pub(crate) patience: Patience,
    pub(crate) ready: Arc<ReadySet>,
}

impl GateContext {
    /// Where the gate's channels are signalled.
    pub fn ready(&self) -> &Arc<ReadySet> {
        &self.ready
    }
}

pub(crate) enum Feed {
    Local(Reader, Option<Piece>),
    Remote(Receiver),
}

/// Tells the control thread when the gate is done with a channel, and with all that it kept.
pub(crate) struct Ticket {
    pub(crate) channel: ChannelId,
    pub(crate) mailbox: Mailbox,
    /// Relaxed: the `Arc` orders it before the drop.
    pub(crate) finished: AtomicBool,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.mailbox.post(Command::Close { channel: self.channel, finished: self.finished.load(Relaxed) });
    }
}

enum Meter {
    Local(Gauge),
    Remote(Arc<Queue>),
}

#[derive(Default)]
struct Mail {
    feed: Option<Feed>,
    fate: Option<Error>,
    meter: Option<Meter>,
    copied_bytes: u64,
    closed: bool,
}

/// The part of a channel that any thread may use.
pub struct InletHandle {
    /// The partition that it reads.
    pub partition: String,
    /// The subpartition that it reads.
    pub subpartition: usize,
    pub(crate) id: ChannelId,
    pub(crate) gate: Arc<GateContext>,
    pub(crate) signal: Signal,
    /// Task events that the producer has not handled yet. Relaxed: it guards no memory.
    pub(crate) unhandled_events: AtomicUsize,
    address: OnceLock<Address>,
    source: OnceLock<(Transport, Arc<str>)>,
    mailbox: Mailbox,
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
}

impl InletHandle {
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

    /// Whether the gate is done with it.
    pub fn is_closed(&self) -> bool {
        lock(&self.mail).closed
    }

    /// The bytes that wait for the gate, the sender's credit, and the bytes that an I/O thread copied.
    pub fn gauges(&self) -> [u64; 3] {
        let mail = lock(&self.mail);
        match &mail.meter {
            Some(Meter::Local(gauge)) => [gauge.queued_bytes(), 0, 0],
            Some(Meter::Remote(queue)) => [queue.queued_bytes(), queue.credit_bytes(), queue.copied_bytes()],
            None => [0, 0, mail.copied_bytes],
        }
    }

    /// Supplies the producer's address. Giving the same one again does nothing.
    pub fn locate(&self, address: &Address) -> Result<()> {
        if self.address.set(address.clone()).is_ok() {
            self.mailbox.post(Command::Locate(self.id));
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
            Some(payload) => self.mailbox.post(Command::TaskEvent(self.id, payload.to_vec())),
            None => _ = self.unhandled_events.fetch_sub(1, Relaxed),
        }
    }

    pub(crate) fn attach(&self, feed: Feed, transport: Transport, peer: Arc<str>) {
        let _ = self.source.set((transport, peer));
        let meter = match &feed {
            Feed::Local(reader, _) => Meter::Local(reader.gauge()),
            Feed::Remote(receiver) => Meter::Remote(receiver.queue().clone()),
        };
        self.post(|mail| (mail.feed, mail.meter) = (Some(feed), Some(meter)));
    }

    /// Ends the channel once the gate has read what came before. The first cause stands.
    pub(crate) fn fail(&self, error: &Error) {
        self.post(|mail| _ = mail.fate.get_or_insert_with(|| error.clone()));
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = lock(&self.mail);
        if !mail.closed {
            write(&mut mail);
            // Release: the load in `Inlet::open_mail`.
            self.has_mail.store(true, Release);
            drop(mail);
            self.signal.raise_always();
        }
    }
}

/// What an [`Inlet`] has moved to. [`Inlet::bytes`] has its bytes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Delivery {
    /// `DATA`, or a note's tag.
    pub tag: u8,
    pub alignment: usize,
    pub records: u32,
    /// A note's value, or the bytes of a spanning record that are still to come.
    pub value: u64,
}

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct Inlet {
    feed: Option<Feed>,
    fate: Option<Error>,
    window: Option<u64>,
    handle: Arc<InletHandle>,
    ticket: Arc<Ticket>,
}

impl Inlet {
    pub(crate) fn new(
        ticket: Arc<Ticket>,
        gate: Arc<GateContext>,
        signal: Signal,
        partition: String,
        subpartition: usize,
    ) -> Self {
        let handle = InletHandle {
            partition,
            subpartition,
            id: ticket.channel,
            gate,
            signal,
            unhandled_events: 0.into(),
            address: OnceLock::new(),
            source: OnceLock::new(),
            mailbox: ticket.mailbox.clone(),
            mail: Mutex::default(),
            has_mail: false.into(),
        };
        Self { feed: None, fate: None, window: None, handle: Arc::new(handle), ticket }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<InletHandle> {
        &self.handle
    }

    /// Blames the producer for `fault`.
    pub fn protocol_error(&self, fault: &str) -> Error {
        Error::protocol(self.handle.source.get().map_or("the producer", |(_, peer)| peer), fault)
    }

    fn corrupt(&self, Corrupt(fault): Corrupt) -> Error {
        self.protocol_error(fault)
    }

    /// Takes what the control thread has left: the channel's feed, or its fate.
    #[inline]
    pub fn open_mail(&mut self) {
        // Acquire: the store in `InletHandle::post`.
        if self.handle.has_mail.load(Acquire) {
            let mut mail = lock(&self.handle.mail);
            self.handle.has_mail.store(false, Relaxed);
            self.fate = mail.fate.clone();
            let feed = mail.feed.take();
            drop(mail);
            if feed.is_some() {
                self.feed = feed;
                self.window.into_iter().for_each(|bytes| self.set_window(Some(bytes)));
            }
        }
    }

    /// Releases the last delivery and moves to the next. A fate comes after all that preceded it.
    #[inline]
    pub fn advance(&mut self) -> Result<Option<Delivery>> {
        let delivery = match &mut self.feed {
            None => None,
            Some(Feed::Remote(receiver)) => receiver.advance().map(|arrival| Delivery {
                tag: arrival.tag,
                alignment: arrival.alignment.into(),
                records: arrival.records,
                value: arrival.value,
            }),
            Some(Feed::Local(reader, current)) => match advance_local(reader, current) {
                Ok(delivery) => delivery,
                Err(fault) => return Err(self.corrupt(fault)),
            },
        };
        match (delivery, &self.fate) {
            (None, Some(fate)) => Err(fate.clone()),
            _ => Ok(delivery),
        }
    }

    /// The bytes of the last delivery, where they lie. Empty once it is released.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.feed {
            Some(Feed::Local(reader, Some(piece))) => reader.bytes(piece),
            Some(Feed::Remote(receiver)) => receiver.current().map_or(&[], |arrival| arrival.bytes()),
            _ => &[],
        }
    }

    /// The bytes of the last delivery, to keep in place. `None` past the channel's allowance.
    pub fn keep(&self) -> Option<Bytes> {
        match self.feed.as_ref()? {
            Feed::Local(reader, piece) => reader.pin(piece.as_ref()?).map(Bytes::from_owner),
            Feed::Remote(receiver) => receiver.keep(),
        }
    }

    /// Gives the last delivery's buffer back.
    #[inline]
    pub fn release(&mut self) {
        match &mut self.feed {
            Some(Feed::Local(reader, current)) => {
                *current = None;
                reader.release_read();
            }
            Some(Feed::Remote(receiver)) => receiver.release(),
            None => {}
        }
    }

    /// The next barrier that waits behind unread data.
    pub fn announcement(&mut self) -> Result<Option<Announcement>> {
        match &mut self.feed {
            Some(Feed::Local(reader, _)) => scan_local(reader).map_err(|fault| self.corrupt(fault)),
            Some(Feed::Remote(receiver)) => Ok(receiver.announcement()),
            None => Ok(None),
        }
    }

    /// Whether the channel is a ring, which signals only on request and can be polled instead.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self.feed, Some(Feed::Local(..)))
    }

    /// Whether a ring has been flushed since it was last read.
    #[inline]
    pub fn has_news(&self) -> bool {
        matches!(&self.feed, Some(Feed::Local(reader, _)) if reader.has_news())
    }

    /// Starts to fetch what the channel's next turn will touch.
    #[inline]
    pub fn warm(&self) {
        tidegate_shm::prefetch(self.handle.has_mail.as_ptr().cast());
        if let Some(Feed::Local(reader, _)) = &self.feed {
            reader.warm();
        }
    }

    /// Asks for a signal at the next news. False if there is news already.
    pub fn want_signal(&self) -> bool {
        match &self.feed {
            Some(Feed::Local(reader, _)) => reader.want_signal(),
            _ => true,
        }
    }

    /// Limits the data in flight.
    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.window = bytes;
        match &self.feed {
            Some(Feed::Local(reader, _)) => reader.set_window(bytes),
            Some(Feed::Remote(receiver)) => receiver.set_window(bytes),
            None => {}
        }
    }

    /// Closes the channel at its ending, which the producer's wait is told of.
    pub fn acknowledge(mut self) {
        self.ticket.finished.store(true, Relaxed);
        self.release();
    }
}

#[inline]
fn advance_local(reader: &mut Reader, current: &mut Option<Piece>) -> Result<Option<Delivery>, Corrupt> {
    loop {
        let caught_up = !reader.has_more();
        if caught_up {
            reader.refresh()?;
        }
        *current = reader.next_piece()?;
        if caught_up || current.is_some() {
            break;
        }
    }
    let Some(piece) = current else {
        reader.release_read();
        return Ok(None);
    };
    reader.release_before(piece);
    let value = if piece.tag() == tidegate_shm::DATA { piece.remaining().into() } else { piece.value() };
    Ok(Some(Delivery { tag: piece.tag(), alignment: reader.alignment(), records: piece.count(), value }))
}

fn scan_local(reader: &mut Reader) -> Result<Option<Announcement>, Corrupt> {
    reader.refresh()?;
    while let Some(note) = reader.scan_note()? {
        if note.tag() == tag::BARRIER {
            let body = reader.bytes(&note);
            if body.len() > limits::NOTE_BYTES {
                return Err(Corrupt("an event is over its size limit"));
            }
            return Ok(Some(Announcement { body: body.to_vec(), position: note.position() }));
        }
    }
    Ok(None)
}

impl Drop for Inlet {
    fn drop(&mut self) {
        let copied_bytes = self.handle.gauges()[2];
        let unread = std::mem::replace(
            &mut *lock(&self.handle.mail),
            Mail { closed: true, copied_bytes, ..Mail::default() },
        );
        drop(unread);
    }
}
