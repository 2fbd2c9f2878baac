//! The I/O thread's end of a channel that it receives: it checks frames, queues them and grants credit.

mod storage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tidegate_shm::{Chunk, DATA, Lender, Signal};

use super::compression::{unpack, unpacked_len};
use super::credit::{Credit, EVENT_OVERDRAFT_BYTES, FRAME_COST_BYTES, cost};
use super::frame::Kind;
use super::{Announcement, Fault, GateCredit, MIN_CREDIT_BYTES, RemoteQueue, RemoteReader};
use crate::record::tag;
use crate::{View, limits};
use storage::Storage;

/// One channel that a connection receives.
pub struct Inbound {
    queue: Arc<RemoteQueue>,
    pub(super) gate: Signal,
    credit: Credit,
    storage: Storage,
    sequence: u32,
    pub(super) touched: bool,
}

impl Inbound {
    /// Makes both ends of a channel. `gate` is raised when chunks arrive, `io_thread` when credit is due.
    pub fn new(gate: Signal, io_thread: Signal, gate_credit: Arc<GateCredit>) -> (Self, RemoteReader) {
        let (queue, credit) = (Arc::new(RemoteQueue::new()), Credit::new(gate_credit));
        let reader = RemoteReader::new(queue.clone(), io_thread);
        (Self { queue, gate, credit, storage: Storage::default(), sequence: 0, touched: false }, reader)
    }

    pub(super) fn lender(&self) -> &Arc<Lender> {
        self.credit.lender()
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
        if self.credit.ended {
            Err("a frame follows its channel's end")
        } else if sequence != self.sequence {
            Err("a frame is out of sequence")
        } else if !self.credit.covers(len, overdraft) {
            Err("a frame is beyond its channel's credit")
        } else {
            Ok(())
        }
    }

    /// Takes a frame that [`Inbound::admit`] let in. `moved_bytes` of its body were copied to where it lies.
    /// Returns the bytes of data that were copied for it.
    pub(super) fn accept(
        &mut self,
        kind: Kind,
        body: View,
        moved_bytes: usize,
        now: Instant,
    ) -> Result<usize, Fault> {
        let (bytes, len) = (body.as_ref(), body.as_ref().len());
        match kind {
            Kind::Data { alignment, packed: false, .. }
                if !bytes.as_ptr().addr().is_multiple_of(alignment.into()) =>
            {
                return Err("a data frame is padded wrongly");
            }
            Kind::Data { alignment, records, remaining, backlog, packed, .. } => {
                let (view, copied_bytes) = if packed {
                    let len = unpacked_len(bytes, alignment.into())?;
                    self.admit(kind, len)?;
                    (unpack(bytes, len)?, len)
                } else if self.leave_in_place(&body) {
                    (body, moved_bytes)
                } else {
                    (self.copy(bytes, alignment.into()), moved_bytes + len)
                };
                let chunk = Chunk { tag: DATA, len: view.as_ref().len(), records, value: remaining.into() };
                self.push(chunk, Some(view), alignment);
                self.credit.on_data(backlog, now);
                if copied_bytes > 0 {
                    self.queue.copied_bytes.fetch_add(copied_bytes as u64, Relaxed);
                }
                return Ok(copied_bytes);
            }
            Kind::Event { tag, value, .. } => {
                let body = (len > 0).then(|| self.copy(bytes, 1));
                self.push(Chunk { tag, len, records: 0, value }, body, 0);
                if tag::is_last(tag) {
                    self.credit.on_end();
                }
            }
            Kind::Announce { position, flags } => {
                self.queue.announce(Announcement { body: bytes.to_vec(), position, flags });
            }
            Kind::Backlog { backlog } => self.credit.on_backlog(backlog),
            Kind::Refund { bytes } => self.credit.on_refund(bytes)?,
            _ => {}
        }
        Ok(0)
    }

    /// Leaves the next frame's `body` in its slab, if the channel may pin that.
    fn leave_in_place(&mut self, body: &View) -> bool {
        let (consumed, start, len) = (self.queue.consumed.count(), self.credit.received, body.as_ref().len());
        self.storage.on_consumed(consumed);
        let shown_bytes = (consumed > 0).then(|| self.credit.shown_bytes(consumed));
        let stays = self.storage.may_stay(body, shown_bytes, self.credit.lender());
        if let (true, Some(index)) = (stays, body.slab_index()) {
            self.storage.pin(index, len, start..start + cost(len));
        }
        stays
    }

    fn copy(&mut self, bytes: &[u8], alignment: usize) -> View {
        self.storage.copy(bytes, alignment, self.queue.queued_bytes())
    }

    fn push(&mut self, chunk: Chunk, body: Option<View>, alignment: u8) {
        self.sequence = self.sequence.wrapping_add(1);
        self.credit.received += cost(chunk.len);
        self.queue.received.store(self.credit.received, Relaxed);
        self.queue.push(chunk, body, alignment);
    }

    /// Settles the channel's credit with the budget. Returns a credit frame if one is worth sending.
    pub(super) fn grant(&mut self, now: Instant) -> Option<Kind> {
        let Self { queue, credit, storage, .. } = self;
        let mut frame = None;
        loop {
            let consumed = queue.consumed.count();
            if consumed == credit.received {
                storage.on_drained();
            }
            frame = credit
                .grant(consumed, queue.window.load(Relaxed), storage.on_consumed(consumed), now)
                .or(frame);
            queue.limit.store(credit.limit, Relaxed);
            queue.borrowed_bytes.store(credit.limit - consumed - MIN_CREDIT_BYTES, Relaxed);
            queue.pinned_slabs.store(storage.pinned_slabs(), Relaxed);
            let drained_at = if storage.has_page() { credit.received } else { u64::MAX };
            if queue.consumed.want(credit.due_at(consumed).min(drained_at)) {
                return frame;
            }
        }
    }
}

impl Drop for Inbound {
    /// Unread frames outlive a lost connection, so the credit that covers them stays with their queue.
    fn drop(&mut self) {
        let consumed = self.queue.consumed.count();
        let (loan, borrowed_bytes) = self.credit.close(consumed, self.storage.on_consumed(consumed));
        self.queue.borrowed_bytes.store(borrowed_bytes, Relaxed);
        self.queue.limit.store(self.credit.received, Relaxed);
        let _ = self.queue.last_loan.set(loan);
    }
}
