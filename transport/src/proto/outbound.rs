//! The I/O thread's end of a channel that it serves. It reads the channel as a gate would, and cuts
//! its chunks into frames as credit allows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{Chunk, Corrupt, DATA, Reader};

use super::MIN_CREDIT_BYTES;
use super::compression::Packer;
use super::credit::{EVENT_OVERDRAFT_BYTES, FRAME_COST_BYTES, cost};
use super::frame::Kind;
use super::send_queue::{Body, SendQueue};
use crate::channel::ChannelId;
use crate::channel::announcement::BarrierScan;
use crate::record::{self, tag};
use crate::{SubpartitionStatus, limits};

/// A chunk that is not all framed yet.
struct Unframed {
    /// Its `records` count only those that are not framed.
    chunk: Chunk,
    framed_bytes: usize,
    /// What is left, in this chunk, of a record that goes in parts.
    part_bytes: usize,
}

/// What a channel has besides if it reads its ring as a subscriber.
struct Subscriber {
    /// The id of its subpartition's log, and that log's bytes of data before the next frame.
    log: u64,
    position: u64,
}

/// One channel that a connection serves.
pub struct Outbound {
    reader: Reader,
    barriers: BarrierScan,
    status: Arc<SubpartitionStatus>,
    current: Option<Unframed>,
    subscriber: Option<Subscriber>,
    /// Only if the partition asks for compression.
    pub(super) packer: Option<Packer>,
    sequence: u32,
    /// The credit that is spent, and that is granted, from the channel's start.
    sent: u64,
    limit: u64,
    /// What was spent at the last call of [`Outbound::refund`].
    sent_at_tick: u64,
    window: Option<u32>,
    /// A backlog frame went out, and no credit frame has come since.
    asked: bool,
    /// The receiver said that waiting brings no more credit.
    scarce: bool,
    /// The last chunk was part of a spanning record, and not its end.
    spanning: bool,
    ended: bool,
    /// Bodies in the send queue that are not reusable yet. They borrow from the reader.
    pub(super) lent_bodies: usize,
    /// In the connection's queue of channels to visit.
    pub(super) queued: bool,
    /// It sends no more, and is dropped once it has no lent bodies.
    pub(super) stopped: bool,
}

impl Outbound {
    /// Serves what `reader` reads, and reports to `status`.
    pub fn new(reader: Reader, status: Arc<SubpartitionStatus>) -> Self {
        Self {
            reader,
            barriers: BarrierScan::default(),
            status,
            current: None,
            subscriber: None,
            packer: None,
            sequence: 0,
            sent: 0,
            limit: MIN_CREDIT_BYTES,
            sent_at_tick: 0,
            window: None,
            asked: false,
            scarce: false,
            spanning: false,
            ended: false,
            lent_bodies: 0,
            queued: false,
            stopped: false,
        }
    }

    /// Packs its data frames where that pays.
    #[must_use]
    pub fn with_packing(self, packing: bool) -> Self {
        self.status.may_pack.store(packing, Relaxed);
        Self { packer: packing.then(Packer::default), ..self }
    }

    /// Its reader is a subscriber of `log`, and may start `in_record`.
    pub fn subscribe(&mut self, log: u64, in_record: bool) {
        self.subscriber = Some(Subscriber { log, position: self.reader.position() });
        self.spanning = in_record;
    }

    /// Tells the connection which bytes it has yet to send, if it is a subscriber.
    pub(super) fn report_position(&self, channel: ChannelId, queue: &mut SendQueue) {
        match self.subscriber {
            Some(Subscriber { log, .. }) if self.ended || self.stopped => queue.sent.remove(log, channel),
            Some(Subscriber { log, position, .. }) => queue.sent.set_position(log, channel, position),
            None => {}
        }
    }

    /// True if a chunk waits for the credit. Otherwise the writer's next flush brings a signal.
    pub(super) fn on_credit(&mut self, limit: u64, scarce: bool, window: Option<u32>) -> bool {
        // The cap keeps sums from overflowing, whatever a peer says.
        self.limit = self.limit.max(limit.min(u64::MAX / 2));
        (self.asked, self.scarce) = (false, scarce);
        if std::mem::replace(&mut self.window, window) != window {
            self.reader.set_window(window.map(u64::from));
        }
        self.report_credit();
        self.current.is_some()
    }

    /// The credit that it may still spend. The receiver takes it back at the channel's end.
    fn credit_bytes(&self) -> u64 {
        if self.ended { 0 } else { self.limit.saturating_sub(self.sent) }
    }

    fn report_credit(&self) {
        self.status.credit_bytes.store(self.credit_bytes(), Relaxed);
    }

    /// Called at each heartbeat. A channel with nothing to send keeps its minimum, and twice what it
    /// has spent since the last one. Returns a frame that gives the rest back.
    pub(super) fn refund(&mut self) -> Option<Kind> {
        let kept_bytes = (self.sent - self.sent_at_tick).saturating_mul(2).saturating_add(MIN_CREDIT_BYTES);
        let is_waiting = self.current.is_some() || self.queued || self.stopped;
        let bytes = if is_waiting { 0 } else { self.credit_bytes().saturating_sub(kept_bytes) };
        self.sent += bytes;
        self.sent_at_tick = self.sent;
        self.report_credit();
        (bytes > 0).then_some(Kind::Refund { bytes })
    }

    pub(super) fn bytes<'a>(&'a self, body: &'a Body) -> &'a [u8] {
        &self.reader.bytes_at(&body.extent)[body.range.clone()]
    }

    pub(super) fn on_reusable(&mut self, body: &Body) {
        self.lent_bodies -= 1;
        if body.ends_chunk {
            self.reader.release_through(&body.extent);
        }
        self.release_unused();
    }

    /// Events and packed frames are copied into the send queue, so without lent bodies only the current chunk is in use.
    fn release_unused(&mut self) {
        match &self.current {
            _ if self.lent_bodies > 0 => {}
            Some(_) => self.reader.release_earlier(),
            None => self.reader.release(),
        }
    }

    /// Queues at most one frame of the stream. A chunk of several times `turn_bytes` is cut between its
    /// records. False if the channel now waits for a signal.
    pub(super) fn visit(
        &mut self,
        channel: ChannelId,
        queue: &mut SendQueue,
        turn_bytes: usize,
    ) -> Result<bool, Corrupt> {
        if self.ended {
            return Ok(false);
        }
        let outcome = self.queue_next(channel, queue, turn_bytes);
        let is_stranded = self.current.is_none() && self.reader.has_outlasted_reader();
        if !(self.reader.is_lapped() || is_stranded) || self.ended {
            return outcome;
        }
        self.current = None;
        self.release_unused();
        self.queue_event(Chunk { tag: tag::LAPPED, ..Chunk::default() }, channel, queue);
        Ok(false)
    }

    fn queue_next(
        &mut self,
        channel: ChannelId,
        queue: &mut SendQueue,
        turn_bytes: usize,
    ) -> Result<bool, Corrupt> {
        self.look_ahead(channel, queue)?;
        if self.current.is_none() {
            self.current = self.next_chunk()?;
        }
        let queued = match self.current.as_ref().map(|current| current.chunk) {
            None => false,
            Some(chunk) if chunk.tag == DATA => self.queue_data(channel, queue, turn_bytes)?,
            Some(chunk) => self.queue_event(chunk, channel, queue),
        };
        if queued {
            self.sequence = self.sequence.wrapping_add(1);
            self.report_credit();
        } else if self.current.is_some() && !std::mem::replace(&mut self.asked, true) {
            queue.push(Kind::Backlog { backlog: self.backlog() }, channel, &[]);
        }
        self.release_unused();
        // Even without credit it asks for a signal, as a barrier must be announced at once.
        Ok(queued || !self.reader.want_signal())
    }

    /// Learns what has been flushed, and announces the barriers in it.
    pub(super) fn look_ahead(&mut self, channel: ChannelId, queue: &mut SendQueue) -> Result<(), Corrupt> {
        while let Some(barrier) = self.barriers.next(&mut self.reader)? {
            let kind = Kind::Announce { position: barrier.position, flags: barrier.flags };
            queue.push(kind, channel, &barrier.body);
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> Result<Option<Unframed>, Corrupt> {
        let Some(chunk) = self.reader.advance_holding()? else { return Ok(None) };
        let in_parts = chunk.tag == DATA && (self.spanning || chunk.value > 0);
        self.spanning = in_parts && chunk.value > 0;
        Ok(Some(Unframed { chunk, framed_bytes: 0, part_bytes: if in_parts { chunk.len } else { 0 } }))
    }

    pub(super) fn backlog(&self) -> u32 {
        let unframed_bytes =
            self.current.as_ref().map_or(0, |current| current.chunk.len - current.framed_bytes);
        (self.reader.unread_bytes() + unframed_bytes as u64).min(u32::MAX.into()) as u32
    }

    fn queue_event(
        &mut self,
        Chunk { tag, value, .. }: Chunk,
        channel: ChannelId,
        queue: &mut SendQueue,
    ) -> bool {
        let body = if tag == tag::LAPPED { &[] } else { self.reader.bytes() };
        self.ended = tag::is_last(tag);
        if !self.ended
            && tag != tag::ABANDON
            && self.sent + cost(body.len()) > self.limit + EVENT_OVERDRAFT_BYTES
        {
            return false;
        }
        queue.push(Kind::Event { tag, sequence: self.sequence, value }, channel, body);
        self.sent += cost(body.len());
        if self.ended {
            // It is never released, or the writer would take it for read. The consumer's `Close` says that.
            self.status.end_sent.store(tag != tag::LAPPED, Relaxed);
            self.report_position(channel, queue);
        } else {
            self.current = None;
        }
        true
    }

    fn queue_data(
        &mut self,
        channel: ChannelId,
        queue: &mut SendQueue,
        turn_bytes: usize,
    ) -> Result<bool, Corrupt> {
        let Some(current) = &mut self.current else { return Ok(false) };
        let rest = &self.reader.bytes()[current.framed_bytes..];
        let credit = self.limit.saturating_sub(self.sent + FRAME_COST_BYTES);
        // A frame that the peer retains is repeated as far as it goes. That takes nobody's turn.
        let retained = self.subscriber.as_ref().and_then(|it| queue.sent.find(it.log, it.position));
        let (most_bytes, turn_bytes) =
            retained.map_or((limits::FRAME_BYTES, turn_bytes), |it| (it.len, it.len));
        let wanted = if current.part_bytes > 0 { current.part_bytes } else { rest.len() }.min(most_bytes);
        // Cutting costs a walk over the records, or the receiver a copy, so it is the last resort.
        let room = if credit >= wanted as u64 {
            wanted
        } else if self.scarce {
            credit as usize & !63
        } else {
            0
        };
        if room == 0 {
            return Ok(false);
        }
        let alignment = self.reader.alignment();
        let (mut len, mut records) = (rest.len(), current.chunk.records);
        if current.part_bytes == 0 && room.min(2 * turn_bytes) < rest.len() {
            (len, records) = (0, 0);
            while len < rest.len().min(turn_bytes) {
                let record =
                    record::split(&rest[len..], alignment).ok_or(Corrupt("a record overruns its buffer"))?;
                let end = rest.len() - record.rest.len();
                if end > room {
                    current.part_bytes = if len == 0 { end } else { 0 };
                    break;
                }
                (len, records) = (end, records + 1);
            }
        }
        let mut remaining = 0;
        if current.part_bytes > 0 {
            len = current.part_bytes.min(room);
            current.part_bytes -= len;
            remaining = current.part_bytes as u32 + current.chunk.value as u32;
            records = u32::from(remaining == 0);
        }
        let range = current.framed_bytes..current.framed_bytes + len;
        (current.framed_bytes, current.chunk.records) =
            (range.end, current.chunk.records.saturating_sub(records));
        let extent = self.reader.extent().expect("data has bytes");
        let body = Body { channel, extent, range, ends_chunk: len == rest.len() };
        if body.ends_chunk {
            self.current = None;
        }
        let (alignment, sequence, backlog) = (alignment as u8, self.sequence, self.backlog());
        let repeat = retained.or_else(|| {
            let Subscriber { log, position, .. } = *self.subscriber.as_ref()?;
            queue.sent.retain(log, position, len)
        });
        match repeat {
            None => self.queue_body(body, queue, |packed| Kind::Data {
                alignment,
                sequence,
                records,
                remaining,
                backlog,
                packed,
            }),
            Some(repeat) => {
                if retained.is_none() {
                    queue.sent.take_forgotten().into_iter().for_each(|forget| queue.push(forget, 0, &[]));
                    self.queue_body(body, queue, |packed| Kind::Shared { alignment, packed });
                }
                let kind = Kind::Repeat { alignment, sequence, records, remaining, backlog };
                queue.push(kind, channel, &repeat.cut_to(len).encode());
            }
        }
        self.subscriber.iter_mut().for_each(|subscriber| subscriber.position += len as u64);
        self.report_position(channel, queue);
        (self.sent, self.scarce) = (self.sent + cost(len), false);
        Ok(true)
    }

    /// Queues a frame with bytes of the current chunk. Its `kind` depends on whether they are packed.
    #[inline]
    fn queue_body(&mut self, body: Body, queue: &mut SendQueue, kind: impl Fn(bool) -> Kind) {
        let bytes = &self.reader.bytes()[body.range.clone()];
        if !self
            .packer
            .as_mut()
            .is_some_and(|packer| queue.push_packed(kind(true), body.channel, bytes, packer))
        {
            queue.push_data(kind(false), self.reader.alignment(), body);
            self.lent_bodies += 1;
        }
    }
}
