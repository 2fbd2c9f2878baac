//! The I/O thread's end of a channel that it serves: one more reader of the subpartition's ring.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{Chunk, Corrupt, DATA, Reader};

use super::MIN_CREDIT_BYTES;
use super::credit::{EVENT_OVERDRAFT_BYTES, FRAME_COST_BYTES, cost};
use super::frame::Kind;
use super::send_queue::{Body, SendQueue};
use crate::proto::message::ChannelId;
use crate::record::{self, tag};
use crate::{Error, ErrorExt, ErrorKind, SubpartitionStatus, limits};

/// A chunk that is not all framed yet.
struct Held {
    chunk: Chunk,
    framed: usize,
    records: u32,
    /// What is left, in this chunk, of a record that goes in parts.
    part_bytes: usize,
}

/// One channel that a connection serves.
pub struct Outbound {
    reader: Reader,
    status: Arc<SubpartitionStatus>,
    held: Option<Held>,
    sequence: u32,
    sent: u64,
    limit: u64,
    window: Option<u32>,
    /// A backlog frame went out, and no credit frame has come since.
    asked: bool,
    /// The receiver said that waiting brings no more credit.
    scarce: bool,
    /// The last chunk was part of a spanning record, and not its end.
    spanning: bool,
    ended: bool,
    /// Bodies in the send_queue, which borrow from the reader.
    pub(super) staged: usize,
    /// In the connection's queue of channels to visit.
    pub(super) queued: bool,
    pub(super) closed: bool,
}

impl Outbound {
    /// Serves what `reader` reads, and reports to `status`.
    pub fn new(reader: Reader, status: Arc<SubpartitionStatus>) -> Self {
        Self {
            reader,
            status,
            held: None,
            sequence: 0,
            sent: 0,
            limit: MIN_CREDIT_BYTES,
            window: None,
            asked: false,
            scarce: false,
            spanning: false,
            ended: false,
            staged: 0,
            queued: false,
            closed: false,
        }
    }

    pub(super) fn on_credit(&mut self, limit: u64, scarce: bool, window: Option<u32>) {
        // The cap keeps sums from overflowing, whatever a peer says.
        self.limit = self.limit.max(limit.min(u64::MAX / 2));
        (self.asked, self.scarce) = (false, scarce);
        if std::mem::replace(&mut self.window, window) != window {
            self.reader.set_window(window.map(u64::from));
        }
        self.status.credit_bytes.store(self.limit.saturating_sub(self.sent), Relaxed);
    }

    /// The gate has read the end. Releasing it tells the writer so. False if no end was sent.
    pub(super) fn acknowledge(&mut self) -> bool {
        let delivered = self.ended && self.staged == 0;
        if delivered {
            self.reader.release_read();
        }
        delivered
    }

    pub(super) fn fail(&self, error: &Error) {
        let _ = self.status.fate.set(error.clone());
    }

    pub(super) fn bytes(&self, body: &Body) -> &[u8] {
        &self.reader.bytes(&body.chunk)[body.range.clone()]
    }

    pub(super) fn on_sent(&mut self, body: &Body) {
        self.staged -= 1;
        if body.range.end == body.chunk.size_bytes() {
            self.reader.release_through(&body.chunk);
        }
        self.release_idle();
    }

    /// Events are copied into the send_queue, so with no body staged only the held chunk is in use.
    fn release_idle(&mut self) {
        match &self.held {
            _ if self.staged > 0 => {}
            Some(held) => self.reader.release_before(&held.chunk),
            None => self.reader.release_read(),
        }
    }

    /// Stages at most one frame of the stream. False if the channel now waits for a signal.
    pub(super) fn visit(&mut self, channel: ChannelId, send_queue: &mut SendQueue) -> Result<bool, Corrupt> {
        if self.ended {
            return Ok(false);
        }
        self.reader.refresh()?;
        while let Some(event) = self.reader.scan_event()? {
            if event.tag() == tag::BARRIER {
                send_queue.push(
                    Kind::Announce { position: event.position() },
                    channel,
                    self.reader.bytes(&event),
                );
            }
        }
        if self.held.is_none() {
            self.held = self.reader.next_chunk()?.map(|chunk| {
                let in_parts = chunk.tag() == DATA && (self.spanning || chunk.remaining() > 0);
                self.spanning = in_parts && chunk.remaining() > 0;
                Held {
                    chunk,
                    framed: 0,
                    records: chunk.count(),
                    part_bytes: if in_parts { chunk.size_bytes() } else { 0 },
                }
            });
        }
        let staged = match self.held.as_ref().map(|held| held.chunk) {
            None => false,
            Some(chunk) if chunk.tag() == DATA => self.stage_data(channel, send_queue)?,
            Some(chunk) => self.stage_event(chunk, channel, send_queue),
        };
        if staged {
            self.sequence = self.sequence.wrapping_add(1);
            self.status.credit_bytes.store(self.limit.saturating_sub(self.sent), Relaxed);
        } else if self.held.is_some() && !std::mem::replace(&mut self.asked, true) {
            send_queue.push(Kind::Backlog { backlog: self.backlog() }, channel, &[]);
        }
        self.release_idle();
        // Even without credit it listens, as a barrier must be announced at once.
        Ok(staged || !self.reader.want_signal())
    }

    fn backlog(&self) -> u32 {
        let held_bytes = self.held.as_ref().map_or(0, |held| held.chunk.size_bytes() - held.framed);
        (self.reader.unread_bytes() + held_bytes as u64).min(u32::MAX.into()) as u32
    }

    fn stage_event(&mut self, chunk: Chunk, channel: ChannelId, send_queue: &mut SendQueue) -> bool {
        let (tag, cost) = (chunk.tag(), cost(chunk.size_bytes()));
        self.ended = tag::is_last(tag);
        if !self.ended && tag != tag::ABANDON && self.sent + cost > self.limit + EVENT_OVERDRAFT_BYTES {
            return false;
        }
        let value = if chunk.size_bytes() == 0 { chunk.value() } else { 0 };
        send_queue.push(
            Kind::Event { tag, sequence: self.sequence, value },
            channel,
            self.reader.bytes(&chunk),
        );
        self.sent += cost;
        // An ending stays held until it is acknowledged.
        if !self.ended {
            self.held = None;
        }
        true
    }

    fn stage_data(&mut self, channel: ChannelId, send_queue: &mut SendQueue) -> Result<bool, Corrupt> {
        let Some(held) = &mut self.held else { return Ok(false) };
        let rest = &self.reader.bytes(&held.chunk)[held.framed..];
        let credit = self.limit.saturating_sub(self.sent + FRAME_COST_BYTES);
        let wanted = if held.part_bytes > 0 { held.part_bytes } else { rest.len() }.min(limits::FRAME_BYTES);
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
        let (mut len, mut records) = (rest.len(), held.records);
        if held.part_bytes == 0 && room < rest.len() {
            (len, records) = (0, 0);
            loop {
                let record =
                    record::split(&rest[len..], alignment).ok_or(Corrupt("a record overruns its buffer"))?;
                let end = rest.len() - record.rest.len();
                if end > room {
                    held.part_bytes = if len == 0 { end } else { 0 };
                    break;
                }
                (len, records) = (end, records + 1);
            }
        }
        let mut remaining = 0;
        if held.part_bytes > 0 {
            len = held.part_bytes.min(room);
            held.part_bytes -= len;
            remaining = held.part_bytes as u32 + held.chunk.remaining();
            records = u32::from(remaining == 0);
        }
        let body = Body { channel, chunk: held.chunk, range: held.framed..held.framed + len };
        (held.framed, held.records) = (body.range.end, held.records.saturating_sub(records));
        if len == rest.len() {
            self.held = None;
        }
        let (sequence, backlog) = (self.sequence, self.backlog());
        send_queue.push_data(
            Kind::Data { alignment: alignment as u8, sequence, records, remaining, backlog },
            alignment,
            body,
        );
        (self.sent, self.staged, self.scarce) = (self.sent + cost(len), self.staged + 1, false);
        Ok(true)
    }
}

impl Drop for Outbound {
    /// Dropping the reader looks like a cancel, so any other cause must be on record first.
    fn drop(&mut self) {
        self.fail(&Error::new(ErrorKind::PeerLost, "peer lost: the connection is gone"));
    }
}
