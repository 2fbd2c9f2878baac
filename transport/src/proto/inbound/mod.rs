//! The I/O thread's end of a channel that it receives: it checks frames and grants credit.

mod storage;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tidegate_shm::{DATA, Signal, Slab, View};

pub(super) use storage::SlabPressure;

use super::compression::{unpack, unpacked_len};
use super::credit::{CreditLoan, EVENT_OVERDRAFT_BYTES, FRAME_COST_BYTES, Wanted, Window, cost};
use super::frame::Kind;
use super::{Announcement, CreditShare, Fault, MIN_CREDIT_BYTES, ReceivedChunk, RemoteQueue, RemoteReader};
use crate::limits;
use crate::record::tag;
use storage::{Standing, Storage};

/// Covers a frame with the largest buffer of a pool. Only a larger record makes a larger one.
const USUAL_FRAME_BYTES: u64 = 130 << 10;
const LARGEST_FRAME_BYTES: u64 = limits::FRAME_BYTES as u64 + FRAME_COST_BYTES;
/// Credit goes back to the sender a quarter of a window at a time, but no later than this.
const LARGEST_STEP_BYTES: u64 = 512 << 10;

/// A frame's body, where it was read.
pub(super) struct FrameBody<'a> {
    pub(super) slab: &'a Slab,
    pub(super) range: Range<usize>,
    /// The part of it that was copied there from another slab.
    pub(super) moved_bytes: usize,
    pub(super) pressure: SlabPressure,
}

/// One channel that a connection receives.
pub struct Inbound {
    queue: Arc<RemoteQueue>,
    pub(super) gate: Signal,
    loan: CreditLoan,
    window: Window,
    storage: Storage,
    sequence: u32,
    received: u64,
    /// The credit that is set aside, and what the sender has been told of it.
    limit: u64,
    told_limit: u64,
    /// What the sender has given back. It counts that as spent, so a limit on the wire includes it.
    refunded_bytes: u64,
    /// The gate's limit on data in flight, as the sender has been told it.
    told_in_flight: u64,
    /// Where the sender's data ends, by its last report.
    demand: u64,
    /// The sender waits for a credit frame.
    asking: bool,
    /// The credit that lets the sender's next frame go whole, as far as is known.
    frame_bytes: u64,
    /// Where the stream stood when a waiting sender was last given that much.
    offered_at: Option<u64>,
    ended: bool,
    pub(super) touched: bool,
}

impl Inbound {
    /// Makes both ends of a channel. `gate` is raised when chunks arrive, `io_thread` when credit is due.
    pub fn new(
        gate: Signal,
        io_thread: Signal,
        share: Arc<CreditShare>,
        node_pins: Arc<AtomicUsize>,
    ) -> (Self, RemoteReader) {
        let queue = Arc::new(RemoteQueue::new());
        let inbound = Self {
            queue: queue.clone(),
            gate,
            loan: CreditLoan::new(share),
            window: Window::default(),
            storage: Storage::default(),
            sequence: 0,
            received: 0,
            limit: MIN_CREDIT_BYTES,
            told_limit: MIN_CREDIT_BYTES,
            refunded_bytes: 0,
            told_in_flight: u64::MAX,
            demand: 0,
            asking: false,
            frame_bytes: USUAL_FRAME_BYTES,
            offered_at: None,
            ended: false,
            touched: false,
        };
        (inbound, RemoteReader::new(queue, io_thread, node_pins))
    }

    /// Checks a frame by its header alone, before anything is set aside for its body.
    pub(super) fn admit(&self, kind: Kind, len: usize) -> Result<(), Fault> {
        let (sequence, overdraft) = match kind {
            Kind::Data { sequence, .. } => (sequence, 0),
            Kind::Event { tag: DATA, .. } => return Err("an event has no tag"),
            // An abandoned record and an ending follow whatever came before them.
            Kind::Event { sequence, tag, .. } if tag == tag::ABANDON || tag::is_last(tag) => {
                (sequence, EVENT_OVERDRAFT_BYTES + limits::REASON_BYTES as u64 + 2 * FRAME_COST_BYTES)
            }
            Kind::Event { sequence, .. } => (sequence, EVENT_OVERDRAFT_BYTES),
            _ => return Ok(()),
        };
        if self.ended {
            Err("a frame follows its channel's end")
        } else if sequence != self.sequence {
            Err("a frame is out of sequence")
        } else if self.received + cost(len) > self.told_limit + overdraft {
            Err("a frame is beyond its channel's credit")
        } else {
            Ok(())
        }
    }

    /// Takes a frame that [`Inbound::admit`] let in. Returns the bytes of data that were copied for it.
    pub(super) fn accept(&mut self, kind: Kind, body: FrameBody<'_>, now: Instant) -> Result<usize, Fault> {
        let FrameBody { slab, range: body, moved_bytes, pressure } = body;
        let len = body.len();
        match kind {
            Kind::Data { alignment, packed: false, .. } if !body.start.is_multiple_of(alignment.into()) => {
                return Err("a data frame is padded wrongly");
            }
            Kind::Data { alignment, records, remaining, backlog, packed, .. } => {
                let standing = self.standing();
                let (view, copied_bytes) = match self.storage.may_stay(slab, len, pressure, &standing) {
                    _ if packed => {
                        let len = unpacked_len(&slab.filled()[body.clone()], alignment.into())?;
                        self.admit(kind, len)?;
                        (unpack(&slab.filled()[body], len)?, len)
                    }
                    true => (slab.view(body), moved_bytes),
                    false => (self.copy(slab, body, alignment.into()), moved_bytes + len),
                };
                let slab_number = view.slab_index().map_or(0, |index| self.pin(index, len));
                let (value, body) = (remaining.into(), Some(view));
                self.push(ReceivedChunk { tag: DATA, alignment, slab_number, records, value, body });
                self.demand = self.received + with_frame_costs(backlog);
                self.window.on_data(self.received, now);
                if copied_bytes > 0 {
                    self.queue.copied_bytes.fetch_add(copied_bytes as u64, Relaxed);
                }
                return Ok(copied_bytes);
            }
            Kind::Event { tag, value, .. } => {
                self.ended = tag::is_last(tag);
                let body = (len > 0).then(|| self.copy(slab, body, 1));
                self.push(ReceivedChunk { tag, alignment: 0, slab_number: 0, records: 0, value, body });
                if self.ended {
                    self.told_limit = self.told_limit.min(self.received);
                }
            }
            Kind::Announce { position, flags } => {
                self.queue.announce(Announcement { body: slab.filled()[body].to_vec(), position, flags });
            }
            Kind::Backlog { backlog } => {
                (self.demand, self.asking) = (self.received + with_frame_costs(backlog), true);
                if self.offered_at == Some(self.received) {
                    self.frame_bytes = LARGEST_FRAME_BYTES;
                }
            }
            Kind::Refund { bytes } => {
                let unspent_bytes = self.told_limit.saturating_sub(self.received);
                let kept_bytes =
                    unspent_bytes.checked_sub(bytes).ok_or("a refund is beyond its channel's credit")?;
                (self.told_limit, self.refunded_bytes) =
                    (self.told_limit - bytes, self.refunded_bytes + bytes);
                (self.demand, self.frame_bytes) = (self.received, USUAL_FRAME_BYTES);
                self.window.on_refund(kept_bytes);
            }
            _ => {}
        }
        Ok(0)
    }

    fn standing(&self) -> Standing {
        let consumed = self.queue.consumed.count();
        Standing {
            has_read: consumed > 0,
            earned_bytes: self.window.bytes().min(self.limit.saturating_sub(consumed)),
            pinned_slabs: self.queue.unread_slabs(),
        }
    }

    fn copy(&mut self, slab: &Slab, body: Range<usize>, alignment: usize) -> View {
        self.storage.copy(&slab.filled()[body], alignment, self.queue.queued_bytes())
    }

    /// Counts the next frame, of `len` bytes, as one that stays in slab `index`.
    fn pin(&mut self, index: usize, len: usize) -> u16 {
        let is_new = self.storage.last_slab.replace(index) != Some(index);
        self.queue.count_in_slab(is_new, self.received + cost(len))
    }

    fn push(&mut self, chunk: ReceivedChunk) {
        self.sequence = self.sequence.wrapping_add(1);
        self.received += cost(chunk.bytes().len());
        self.queue.received.store(self.received, Relaxed);
        self.queue.chunks.push(chunk);
    }

    /// Settles the channel's credit with the pool. Returns a credit frame if one is worth sending.
    pub(super) fn grant(&mut self, now: Instant) -> Option<Kind> {
        let mut frame = None;
        loop {
            let consumed = self.queue.consumed.count();
            if self.window.on_consumed(consumed, now) {
                self.loan.follow_budget();
            }
            if consumed == self.received {
                self.storage.on_drained();
            }
            let borrowed_bytes = self.loan.adjust(self.wanted(consumed));
            self.limit = consumed + MIN_CREDIT_BYTES + borrowed_bytes;
            self.queue.limit.store(self.limit, Relaxed);
            self.queue.borrowed_bytes.store(borrowed_bytes, Relaxed);
            frame = self.credit_frame(consumed, now).or(frame);
            let mut wake_at = consumed + self.step(consumed);
            if (self.asking && !self.ended) || self.storage.has_page() {
                wake_at = wake_at.min(self.received);
            }
            if self.queue.consumed.want(wake_at) {
                return frame;
            }
        }
    }

    fn step(&self, consumed: u64) -> u64 {
        ((self.limit - consumed) / 4).min(LARGEST_STEP_BYTES)
    }

    fn wanted(&self, consumed: u64) -> Wanted {
        // Half of the gate's limit is for this side. At 0 the writer stops, and what it has written flows.
        let in_flight = Some(self.queue.window.load(Relaxed)).filter(|bytes| *bytes > 0);
        let most_bytes = self.loan.max_window_bytes().min(in_flight.unwrap_or(u64::MAX) / 2);
        let floating = |window_bytes: u64| window_bytes.min(most_bytes).saturating_sub(MIN_CREDIT_BYTES);
        let owed_bytes = (self.told_limit.saturating_sub(consumed)).saturating_sub(MIN_CREDIT_BYTES);
        if self.ended {
            return Wanted { owed_bytes, ..Wanted::default() };
        }
        // Cutting a frame can cost a copy. So a backlog is trusted with one whole frame, and once
        // the gate has read, with a second to travel meanwhile.
        let frames = if consumed == 0 { 1 } else { 2 };
        let hoped_bytes = self.demand.saturating_sub(consumed).min(frames * self.frame_bytes);
        // Credit is spent a frame at a time, so up to a frame of it lies unused.
        let earned_bytes = self.window.bytes() + (self.window.bytes() / 2).min(self.frame_bytes);
        Wanted { owed_bytes, earned_bytes: floating(earned_bytes), hoped_bytes: floating(hoped_bytes) }
    }

    fn credit_frame(&mut self, consumed: u64, now: Instant) -> Option<Kind> {
        let in_flight = self.queue.window.load(Relaxed);
        let (gain, drained) = (self.limit - self.told_limit, consumed == self.received);
        let due = if self.asking { gain > 0 || drained } else { gain >= self.step(consumed) };
        if self.ended || !(due || in_flight != self.told_in_flight) {
            return None;
        }
        // A sender that is offered a usual frame and still asks has a larger one, which may yet fit.
        let is_offer = self.asking
            && self.frame_bytes == USUAL_FRAME_BYTES
            && self.limit >= self.received + self.frame_bytes;
        let scarce = self.asking && drained && self.limit < self.demand && !is_offer;
        self.offered_at = is_offer.then_some(self.received).or(self.offered_at);
        if gain > 0 {
            self.window.on_raised(self.told_limit, self.asking && self.demand > self.told_limit, now);
        }
        (self.told_limit, self.told_in_flight, self.asking) = (self.limit, in_flight, false);
        let window =
            (in_flight != u64::MAX).then(|| in_flight.div_ceil(2).min(u64::from(u32::MAX - 1)) as u32);
        Some(Kind::Credit { limit: self.limit + self.refunded_bytes, scarce, window })
    }
}

impl Drop for Inbound {
    /// Unread frames outlive a lost connection, so the credit that covers them stays with their queue.
    fn drop(&mut self) {
        let unread_bytes = self.received.min(self.limit).saturating_sub(self.queue.consumed.count());
        let owed_bytes = unread_bytes.saturating_sub(MIN_CREDIT_BYTES);
        self.queue
            .borrowed_bytes
            .store(self.loan.adjust(Wanted { owed_bytes, ..Wanted::default() }), Relaxed);
        self.queue.limit.store(self.received, Relaxed);
        let _ = self.queue.last_loan.set(Box::new(self.loan.take()));
    }
}

/// The credit that `backlog` bytes will take, if their frames are not tiny.
fn with_frame_costs(backlog: u32) -> u64 {
    let bytes = u64::from(backlog);
    if bytes == 0 { 0 } else { bytes + bytes / 32 + FRAME_COST_BYTES }
}
