//! The I/O thread's end of a channel that it receives: it checks frames and grants credit.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tidegate_shm::{DATA, Signal, Slab, View};

use super::credit::{CreditLoan, EVENT_OVERDRAFT_BYTES, FRAME_COST_BYTES, MAX_CREDIT_BYTES, cost};
use super::frame::Kind;
use super::{Announcement, CreditShare, Fault, MIN_CREDIT_BYTES, ReceivedChunk, RemoteQueue, RemoteReader};
use crate::limits;
use crate::record::tag;

/// Slabs that a channel's unread frames may span, once slabs run short, before more are copied.
const SLABS_WHEN_SHORT: usize = 4;

/// One channel that a connection receives.
pub struct Inbound {
    queue: Arc<RemoteQueue>,
    pub(super) gate: Signal,
    loan: CreditLoan,
    sequence: u32,
    received: u64,
    /// The credit that is set aside, and what the sender has been told of it.
    limit: u64,
    told_limit: u64,
    told_window: u64,
    /// Where the sender's data ends, by its last report.
    demand: u64,
    /// The sender waits for a credit frame.
    asking: bool,
    ended: bool,
    /// The last slabs that frames were queued in: each one's index, and where its frames end.
    slabs: [(usize, u64); SLABS_WHEN_SHORT],
    pub(super) touched: bool,
}

impl Inbound {
    /// Makes both ends of a channel. `gate` is raised on chunks, `io_thread` when credit is due.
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
            sequence: 0,
            received: 0,
            limit: MIN_CREDIT_BYTES,
            told_limit: MIN_CREDIT_BYTES,
            told_window: u64::MAX,
            demand: 0,
            asking: false,
            ended: false,
            slabs: [(usize::MAX, 0); SLABS_WHEN_SHORT],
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

    /// Whether a frame in slab `index` may stay there while slabs are short.
    pub(super) fn may_borrow(&self, index: usize) -> bool {
        self.slabs[SLABS_WHEN_SHORT - 1].0 == index || self.slabs[0].1 <= self.queue.consumed.count()
    }

    /// Moves `bytes` out of a shared buffer, into memory that the channel's credit covers.
    pub(super) fn copy(bytes: &[u8]) -> View {
        let mut own = Slab::on_heap(bytes.len());
        own.append(bytes);
        own.view(0..bytes.len())
    }

    pub(super) fn count_copy(&self, len: usize) {
        self.queue.copied_bytes.fetch_add(len as u64, Relaxed);
    }

    /// Takes a frame that [`Inbound::admit`] let in.
    pub(super) fn accept(&mut self, kind: Kind, body: Option<View>) {
        let len = body.as_ref().map_or(0, |body| body.as_ref().len());
        let chunk = match kind {
            Kind::Data { alignment, records, remaining, backlog, .. } => {
                self.demand = self.received + cost(len) + with_frame_costs(backlog);
                ReceivedChunk { tag: DATA, alignment, records, value: remaining.into(), body }
            }
            Kind::Event { tag, value, .. } => {
                self.ended = tag::is_last(tag);
                ReceivedChunk { tag, alignment: 0, records: 0, value, body }
            }
            Kind::Announce { position } => {
                let body = body.map_or_else(Vec::new, |body| body.as_ref().to_vec());
                return self.queue.announce(Announcement { body, position });
            }
            Kind::Backlog { backlog } => {
                (self.demand, self.asking) = (self.received + with_frame_costs(backlog), true);
                return;
            }
            _ => return,
        };
        self.sequence = self.sequence.wrapping_add(1);
        self.received += cost(len);
        if let Some(index) = chunk.body.as_ref().and_then(View::slab_index) {
            if self.slabs[SLABS_WHEN_SHORT - 1].0 != index {
                self.slabs.rotate_left(1);
            }
            self.slabs[SLABS_WHEN_SHORT - 1] = (index, self.received);
        }
        self.queue.received.store(self.received, Relaxed);
        self.queue.chunks.push(chunk);
    }

    /// Settles the channel's credit with the pool. Returns a credit frame if one is worth sending.
    pub(super) fn grant(&mut self) -> Option<Kind> {
        let mut frame = None;
        loop {
            let consumed = self.queue.consumed.count();
            frame = self.settle(consumed).or(frame);
            let step = (self.limit - consumed) / 4;
            let wake_at =
                if self.asking && !self.ended { self.received.min(consumed + step) } else { consumed + step };
            if self.queue.consumed.want(wake_at) {
                return frame;
            }
        }
    }

    fn settle(&mut self, consumed: u64) -> Option<Kind> {
        let window = self.queue.window.load(Relaxed);
        // Half of a window is for this side. At 0 the writer stops, and what it has written flows.
        let most = if window == 0 { MAX_CREDIT_BYTES } else { MAX_CREDIT_BYTES.min(window / 2) };
        let base = consumed + MIN_CREDIT_BYTES;
        // The advance grows with what the channel has carried, so a quiet one holds little.
        let advance = self.loan.advance_bytes().min(self.received * 2);
        let wanted =
            if self.ended { 0 } else { (self.demand.max(self.received) + advance).min(consumed + most) };
        self.limit = base + self.loan.adjust(self.limit.saturating_sub(base), wanted.saturating_sub(base));
        self.queue.limit.store(self.limit, Relaxed);

        let gain = self.limit - self.told_limit;
        let drained = consumed == self.received;
        let due = if self.asking { gain > 0 || drained } else { gain >= (self.limit - consumed) / 4 };
        if self.ended || !(due || window != self.told_window) {
            return None;
        }
        let scarce = self.asking && drained && self.limit < self.demand;
        (self.told_limit, self.told_window, self.asking) = (self.limit, window, false);
        let window = (window != u64::MAX).then(|| window.div_ceil(2).min(u64::from(u32::MAX - 1)) as u32);
        Some(Kind::Credit { limit: self.limit, scarce, window })
    }
}

/// The credit that `backlog` bytes will take, if their frames are not tiny.
fn with_frame_costs(backlog: u32) -> u64 {
    let bytes = u64::from(backlog);
    if bytes == 0 { 0 } else { bytes + bytes / 32 + FRAME_COST_BYTES }
}
