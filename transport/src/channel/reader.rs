//! One channel as its gate reads it, from before it opens until it ends.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use tidegate_shm::{Chunk, Corrupt, DATA, Glance, Reader};

use super::announcement::{Announcement, BarrierScan};
use super::ending::EndReason;
use super::handle::{ChannelCommand, ChannelHandle, CloseGuard};
use super::position::{ExactPosition, Position, PositionKind};
use super::receipt::{Acknowledgement, Receipt};
use super::source::Source;
use super::subscription::{Arrival, WhenBehind};
use crate::record::{barrier_flags, barrier_id, tag};
use crate::{Error, ErrorExt, ErrorKind, Escaped, Result};

/// The reading end of a channel. Dropping it before the end cancels the channel.
pub struct ChannelReader {
    source: Source,
    handle: Arc<ChannelHandle>,
    /// Apart from the fields above, which every read uses.
    life: Box<Lifecycle>,
}

/// What outlasts a channel's connection.
#[derive(Default)]
struct Lifecycle {
    /// The control thread has proposed an ending. The chunks that have arrived are still read, and may hold the end.
    is_ending: bool,
    window: Option<u64>,
    /// In a stored or shared partition: the position at which the channel's counts are zero.
    start: Option<ExactPosition>,
    /// It was lapped or moved, and has asked for its channel again.
    is_rejoining: bool,
    /// It reads a stored partition in the writer's pool.
    is_live: bool,
    /// The ending that it has found there. That is given only once it is durable, as a checkpoint takes it for
    /// every later barrier.
    withheld: Option<Chunk>,
    arrival: Option<Arrival>,
    /// As a subscriber, it has come to a whole record once.
    has_arrived: bool,
    /// The highest checkpoint whose barrier or cancel marker was read.
    checkpoint: Option<u64>,
    scan: BarrierScan,
    /// The id of the last barrier that was announced, and of the last before the channel was reopened.
    announced: Option<u64>,
    announced_earlier: Option<u64>,
    /// What its store has announced. The ring or the connection may announce the same later.
    from_store: [Option<Announcement>; 2],
    _close_guard: Option<Arc<CloseGuard>>,
}

impl ChannelReader {
    pub(crate) fn new(close_guard: Arc<CloseGuard>) -> Self {
        let handle = close_guard.0.clone();
        let life = Lifecycle { _close_guard: Some(close_guard), ..Default::default() };
        Self { source: Source::Closed, handle, life: life.into() }
    }

    /// The part that any thread may use.
    pub fn handle(&self) -> &Arc<ChannelHandle> {
        &self.handle
    }

    /// See [`Reader::glance`]. Only for a channel that [is plain](Self::is_plain).
    #[inline(always)]
    pub fn glance(&mut self) -> Glance {
        let Source::Ring(ring) = &mut self.source else { return Glance::Other };
        let glance = ring.glance();
        if let Glance::Records(chunk, _) = glance {
            self.handle.counts.pass(chunk);
        }
        glance
    }

    #[inline(always)]
    fn read(&mut self) -> Result<Option<Chunk>, Corrupt> {
        let chunk = match &mut self.source {
            Source::Ring(ring) => ring.advance()?,
            Source::Remote(remote) => remote.advance(),
            Source::Closed => None,
        };
        Ok(chunk.inspect(|&chunk| self.handle.counts.pass(chunk)))
    }

    /// What a read means for the channel.
    #[inline(never)]
    fn conclude(&mut self, read: Result<Option<Chunk>, Corrupt>) -> Result<Option<Chunk>> {
        let error = match (read, self.life.is_ending) {
            (Err(_) | Ok(None), _) if self.ring().is_some_and(Reader::is_lapped) => return self.on_lapped(),
            (Ok(Some(Chunk { tag: tag::LAPPED, .. })), _) if self.life.start.is_some() => {
                return self.on_lapped();
            }
            (Ok(Some(ending @ Chunk { tag: tag::END | tag::FAIL, .. })), _) if self.life.is_live => {
                self.life.withheld = Some(ending);
                return self.give_ending(ending);
            }
            // Its store has stopped, and says why.
            (Ok(None), false)
                if self.life.withheld.is_none() && self.ring().is_some_and(Reader::has_outlasted_reader) =>
            {
                return self.on_lapped();
            }
            (Ok(Some(Chunk { tag: tag::GAP, .. })), _) => {
                return Err(self.protocol_error("it has sent a gap"));
            }
            (Err(Corrupt(fault)), _) => return Err(self.protocol_error(fault)),
            (Ok(None), true) => self.handle.failure().unwrap_or_else(Error::shutdown),
            (Ok(Some(chunk @ Chunk { tag: tag::BARRIER | tag::CANCEL, .. })), _) => {
                self.life.checkpoint =
                    self.life.checkpoint.max(barrier_id(self.bytes()).or(Some(chunk.value)));
                return Ok(Some(chunk));
            }
            (Ok(chunk), _) => return Ok(chunk),
        };
        // A stored channel may go on over a new connection. The gate must then drop what it has of a record.
        let may_reopen = self.handle.gate.retry_policy.reconnect && error.kind() == ErrorKind::PeerLost;
        match self.place() {
            Some(place)
                if may_reopen && (self.is_open() || self.life.is_rejoining) && self.handle.reopen(place) =>
            {
                (self.life.is_ending, self.life.is_rejoining) = (false, false);
                Ok(Some(self.leave_source()))
            }
            _ => Err(self.broken(error)),
        }
    }

    /// Gives the withheld `ending` if it is durable. If it never will be, the store has the cause.
    #[cold]
    fn give_ending(&mut self, ending: Chunk) -> Result<Option<Chunk>> {
        match self.handle.is_ending_durable() {
            Poll::Ready(true) => Ok(Some(ending)),
            Poll::Ready(false) => self.on_lapped(),
            Poll::Pending => self.conclude(Ok(None)),
        }
    }

    /// Lets go of the source, before the channel is asked for again. The chunk makes the gate drop what it
    /// has of a record.
    fn leave_source(&mut self) -> Chunk {
        (self.source, self.life.arrival, self.life.withheld) = (Source::Closed, None, None);
        (self.life.announced_earlier, self.life.scan) = (self.life.announced, BarrierScan::default());
        Chunk { tag: tag::ABANDON, ..Chunk::default() }
    }

    /// The writer has taken the room of records that it has not read, or its store moves it.
    #[cold]
    fn on_lapped(&mut self) -> Result<Option<Chunk>> {
        // A stored channel asks again as one that skips does, and misses nothing.
        let is_stored = !self.handle.is_subscriber();
        let when_behind =
            if is_stored { WhenBehind::Skip } else { self.handle.gate.retry_policy.when_behind };
        match (when_behind, self.place()) {
            (WhenBehind::Skip, Some(place)) => {
                let chunk = self.leave_source();
                self.life.is_rejoining = true;
                self.handle.rejoin(place);
                Ok(Some(chunk))
            }
            (WhenBehind::Fail, Some(place)) => {
                let (name, records) = (Escaped(&self.handle.partition), place.records);
                let message = format!(
                    "it fell behind the writer of \"{name}\" after record {records}; read faster, or raise that \
                     partition's pool_bytes"
                );
                Err(self.broken(Error::new(ErrorKind::FellBehind, message)))
            }
            // A writer also laps one whose connection is down.
            _ => {
                let lapped = || Error::peer_lost("the producer", "it has stopped waiting for this consumer");
                Err(self.broken(self.handle.failure().unwrap_or_else(lapped)))
            }
        }
    }

    /// Releases the current chunk and moves to the next. An error comes after every chunk that preceded its
    /// cause, and ends the channel.
    pub fn advance(&mut self) -> Result<Option<Chunk>> {
        if self.life.arrival.is_some()
            && let Some(event) = self.next_on_arrival()
        {
            return Ok(Some(event));
        }
        if let Some(ending) = self.life.withheld {
            return self.give_ending(ending);
        }
        let read = self.read();
        if let (Ok(Some(chunk)), Some(arrival)) = (read, &mut self.life.arrival)
            && arrival.drops(chunk)
        {
            self.discount(chunk);
            self.release();
            return Ok(Some(Chunk { tag: tag::ABANDON, ..Chunk::default() }));
        }
        match read {
            Ok(Some(chunk @ Chunk { tag: DATA, .. })) => Ok(Some(chunk)),
            read => self.conclude(read),
        }
    }

    #[cold]
    fn next_on_arrival(&mut self) -> Option<Chunk> {
        let (before, read) = (self.place()?, self.handle.counts());
        let arrival = self.life.arrival.as_mut()?;
        if let Some(at) = arrival.settle(before, &mut self.life.checkpoint) {
            let (records, events) =
                (at.records.wrapping_sub(read.records), at.events.wrapping_sub(read.events));
            (self.life.start, self.life.has_arrived) = (Some(ExactPosition { records, events, ..at }), true);
        }
        let event = arrival.next_event();
        self.life.arrival.take_if(|arrival| arrival.is_over());
        event.inspect(|event| self.handle.counts.skip(if event.tag == tag::GAP { event.value } else { 0 }))
    }

    /// The bytes of the current chunk, where they lie. Empty once it is released.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match &self.source {
            Source::Ring(ring) => ring.bytes(),
            Source::Remote(remote) => remote.bytes(),
            Source::Closed => &[],
        }
    }

    /// The alignment of the current chunk's records.
    #[inline(always)]
    pub fn alignment(&self) -> usize {
        match &self.source {
            Source::Ring(ring) => ring.alignment(),
            Source::Remote(remote) => remote.alignment(),
            Source::Closed => 0,
        }
    }

    /// The bytes of the current chunk, to keep in place. `None` past the channel's allowance.
    pub fn keep(&self) -> Option<Bytes> {
        match &self.source {
            Source::Ring(ring) => ring.pin().map(Bytes::from_owner),
            Source::Remote(remote) => remote.keep(),
            Source::Closed => None,
        }
    }

    /// Gives the current chunk's buffer back.
    #[inline(always)]
    pub fn release(&mut self) {
        match &mut self.source {
            Source::Ring(ring) => ring.release(),
            Source::Remote(remote) => remote.release(),
            Source::Closed => {}
        }
    }

    /// The ring, if it reads one. A ring signals only on request, and can be polled instead.
    #[inline(always)]
    pub fn ring(&self) -> Option<&Reader> {
        if let Source::Ring(ring) = &self.source { Some(ring) } else { None }
    }

    /// If it comes over TCP: the id of its I/O thread's ready set.
    #[inline]
    pub fn io_thread(&self) -> Option<u64> {
        if let Source::Remote(remote) = &self.source { Some(remote.io_thread()) } else { None }
    }

    /// Asks for a signal when more comes. False if more has come already.
    pub fn want_signal(&self) -> bool {
        self.ring().is_none_or(Reader::want_signal)
    }

    /// Starts to fetch the cache lines that the channel's next turn will touch.
    #[inline]
    pub fn warm(&self, most_bytes: usize) {
        tidegate_shm::prefetch((&raw const self.handle.counts).cast());
        self.ring().into_iter().for_each(|ring| ring.warm(most_bytes));
    }

    /// Learns whether the control thread has opened or failed the channel. It signals the channel when it has.
    /// True if the channel has reconnected.
    pub fn apply_update(&mut self) -> bool {
        let Some((update, is_ending)) = self.handle.take_update() else { return false };
        self.life.is_ending = is_ending;
        for (kept, new) in self.life.from_store.iter_mut().zip(update.announcements) {
            *kept = new.or(kept.take());
        }
        let is_back = update.opened.is_some() && self.life.start.is_some() && !self.life.is_rejoining;
        if let Some(source) = update.opened {
            let is_first = !self.life.has_arrived;
            self.life.arrival =
                update.start.zip(update.joined).map(|(at, joined)| Arrival::new(at, joined, is_first));
            (self.life.is_rejoining, self.life.is_live) = (false, update.is_live);
            // A channel that is reopened goes on where it was, so the counts of its first start stand.
            let first = self.life.start;
            self.life.start = update
                .start
                .map(|start| ExactPosition { log: start.log, ..first.unwrap_or(start) })
                .or(first);
            self.source = source;
            self.life.window.into_iter().for_each(|bytes| self.set_window(Some(bytes)));
        }
        is_back
    }

    /// Whether it has lost its connection, and waits for another.
    pub fn is_reconnecting(&self) -> bool {
        self.life.start.is_some() && !self.is_open() && !self.life.is_rejoining
    }

    /// Whether it reads a stored partition in the writer's pool.
    pub fn is_live(&self) -> bool {
        self.life.is_live && self.is_open()
    }

    fn is_open(&self) -> bool {
        !matches!(self.source, Source::Closed)
    }

    /// False if an error waits behind the chunks that have arrived, or an event before them. Then read with
    /// [`ChannelReader::advance`].
    pub fn is_plain(&self) -> bool {
        let Lifecycle { is_ending, arrival, withheld, is_live, .. } = &*self.life;
        // Each is signalled once, and the turn that this brings may not read.
        let must_leave = self.ring().is_some_and(|ring| ring.is_lapped() || *is_live && ring.is_orphaned());
        !is_ending && arrival.is_none() && withheld.is_none() && !must_leave
    }

    /// Where it was asked to start, if it has turned out to read a shared partition. The latest position of
    /// one that had no record yet is its beginning.
    pub fn subscribed_at(&self) -> Option<Position> {
        self.handle.is_subscriber().then(|| match self.handle.start.unwrap_or(PositionKind::Latest) {
            PositionKind::Latest if self.life.start.is_some_and(|start| start.records == 0) => {
                Position::after_records(0)
            }
            start => start.position(),
        })
    }

    /// The next barrier or cancel marker that waits behind unread data.
    pub fn announcement(&mut self) -> Result<Option<Announcement>> {
        loop {
            let next = match &mut self.source {
                Source::Ring(ring) => self.life.scan.next(ring),
                Source::Remote(remote) => Ok(remote.announcement()),
                Source::Closed => Ok(None),
            };
            let Some(next) = next.map_err(|Corrupt(fault)| self.protocol_error(fault))? else {
                return Ok(self.next_from_store());
            };
            if next.flags & barrier_flags::CANCEL != 0 {
                return Ok(Some(next));
            }
            // A new connection announces the barriers again that were on their way over the old one.
            let id = barrier_id(&next.body);
            if id.is_none() || id > self.life.announced_earlier {
                self.life.announced = id;
                return Ok(Some(next));
            }
        }
    }

    /// A store cannot tell whether a live consumer has been lapped, so it also announces what that has found.
    fn next_from_store(&mut self) -> Option<Announcement> {
        let Lifecycle { from_store, checkpoint, announced, .. } = &mut *self.life;
        let is_new = |it: &Announcement| match it.flags & barrier_flags::CANCEL {
            0 => barrier_id(&it.body) > (*checkpoint).max(*announced),
            _ => barrier_id(&it.body) >= *checkpoint,
        };
        from_store.iter_mut().filter_map(Option::take).find(is_new)
    }

    /// Limits the data in flight.
    pub fn set_window(&mut self, bytes: Option<u64>) {
        self.life.window = bytes;
        match &self.source {
            Source::Ring(ring) => ring.set_window(bytes),
            Source::Remote(remote) => remote.set_window(bytes),
            Source::Closed => {}
        }
    }

    /// The records of the current `chunk` will not reach the application, so they do not count as read.
    pub fn discount(&self, chunk: Chunk) {
        self.handle.counts.take_back(chunk.records);
    }

    /// The position at the end of the current chunk, less so many `records` and `events`. `None` if the
    /// channel has turned out to be neither stored nor shared.
    pub fn position_less(&self, records: u64, events: u64) -> Option<Position> {
        let Some(at) = self.place() else {
            return (!self.is_open())
                .then(|| self.handle.start.map_or(Position::START, PositionKind::position));
        };
        let (records, events) = (at.records.saturating_sub(records), at.events.saturating_sub(events));
        Some(PositionKind::Exact(ExactPosition { records, events, ..at }).position())
    }

    /// Whether its producer has said where it starts, as that of a stored or shared partition does.
    pub fn has_place(&self) -> bool {
        self.life.start.is_some()
    }

    fn place(&self) -> Option<ExactPosition> {
        let (start, read) = (self.life.start?, self.handle.counts());
        let (records, events) =
            (start.records.wrapping_add(read.records), start.events.wrapping_add(read.events));
        Some(ExactPosition { records, events, ..start })
    }

    /// Ends the channel, and blames the producer for `fault`.
    pub fn protocol_error(&self, fault: &str) -> Error {
        let peer = self.handle.peer().map_or("the producer", |peer| &peer.name);
        self.broken(Error::protocol(peer, fault))
    }

    #[cold]
    fn broken(&self, error: Error) -> Error {
        self.handle.end(EndReason::Broken(error.clone()));
        error
    }

    /// Closes the channel at its last event, which the producer's wait is told of. A local producer
    /// knows at once. For a remote one, the result says when the news is out of this process.
    pub fn acknowledge(mut self) -> Option<Acknowledgement> {
        self.handle.end(EndReason::Finished);
        self.release();
        self.ring().is_none().then(|| {
            let (receipt, acknowledgement) = Receipt::new(self.handle.signal.clone());
            self.handle.command(ChannelCommand::Acknowledge(receipt));
            acknowledgement
        })
    }
}

impl Drop for ChannelReader {
    fn drop(&mut self) {
        self.handle.close();
    }
}
