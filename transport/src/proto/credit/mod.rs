//! Credit: how many bytes a channel's sender may have on their way to the gate.
//!
//! Credit is counted from a channel's start. Every channel has [`MIN_CREDIT_BYTES`] beyond what its gate has
//! consumed. A [`Window`] says how much more the channel can use, and a [`CreditLoan`] how much of that it gets.

mod loan;
mod window;

use std::sync::Arc;
use std::time::Instant;

use tidegate_shm::Lender;

use super::Fault;
use super::frame::Kind;
pub use crate::limits::MIN_CREDIT_BYTES;
pub(super) use crate::limits::{FRAME_COST_BYTES, cost};
pub use loan::GateCredit;
use loan::{CreditLoan, WantedCredit};
use window::Window;

/// How far beyond its credit a sender may go with events, so that a barrier needs none.
pub(super) const EVENT_OVERDRAFT_BYTES: u64 = 20 << 10;
/// Covers a frame with the largest buffer of a pool. Only a larger record makes a larger one.
pub(super) const USUAL_FRAME_BYTES: u64 = tidegate_shm::LARGEST_BUFFER_BYTES.next_multiple_of(1024) as u64;

/// What the receiver knows of a sender's next frames.
struct Demand {
    /// Where its data ends, by its last report.
    end: u64,
    /// It waits for a credit frame.
    asking: bool,
    /// The credit that lets its next frame go whole, as far as is known.
    frame_bytes: u64,
    /// Where the stream stood when it waited, and was last given that much.
    offered_at: Option<u64>,
}

/// The receiver's account of one channel's credit.
pub(super) struct Credit {
    loan: CreditLoan,
    window: Window,
    demand: Demand,
    /// The credit that has been spent, that is set aside, and that the sender has been told of.
    pub(super) received: u64,
    pub(super) limit: u64,
    told_limit: u64,
    /// What the sender has given back. It counts that as spent, so a limit on the wire includes it.
    refunded_bytes: u64,
    /// The gate's limit on data in flight, as the sender has been told it.
    told_in_flight: u64,
    /// The budget lends less than the channel has shown a need for.
    is_short: bool,
    pub(super) ended: bool,
}

impl Credit {
    pub(super) fn new(gate: Arc<GateCredit>) -> Self {
        Self {
            loan: CreditLoan::new(gate),
            window: Window::default(),
            demand: Demand { end: 0, asking: false, frame_bytes: USUAL_FRAME_BYTES, offered_at: None },
            received: 0,
            limit: MIN_CREDIT_BYTES,
            told_limit: MIN_CREDIT_BYTES,
            refunded_bytes: 0,
            told_in_flight: u64::MAX,
            is_short: false,
            ended: false,
        }
    }

    pub(super) fn lender(&self) -> &Arc<Lender> {
        self.loan.lender()
    }

    /// Whether the sender may send a frame with a body of `len` bytes.
    pub(super) fn covers(&self, len: usize, overdraft_bytes: u64) -> bool {
        self.received + cost(len) <= self.told_limit + overdraft_bytes
    }

    /// The part of the window that the channel has shown a need for.
    pub(super) fn shown_bytes(&self, consumed: u64) -> u64 {
        self.window.bytes().min(self.limit.saturating_sub(consumed))
    }

    /// A data frame has been counted as received, and `backlog` bytes wait behind it.
    pub(super) fn on_data(&mut self, backlog: u32, now: Instant) {
        self.demand.end = self.received + with_frame_costs(backlog);
        self.window.on_data(self.received, now);
    }

    /// The channel's last frame has been counted as received.
    pub(super) fn on_end(&mut self) {
        (self.ended, self.told_limit) = (true, self.told_limit.min(self.received));
    }

    /// The sender has too little credit for the next frame of its `backlog`.
    pub(super) fn on_backlog(&mut self, backlog: u32) {
        (self.demand.end, self.demand.asking) = (self.received + with_frame_costs(backlog), true);
        if self.demand.offered_at == Some(self.received) {
            self.demand.frame_bytes = cost(crate::limits::FRAME_BYTES);
        }
    }

    pub(super) fn on_refund(&mut self, bytes: u64) -> Result<(), Fault> {
        let unspent_bytes = self.told_limit.saturating_sub(self.received);
        self.window
            .on_refund(unspent_bytes.checked_sub(bytes).ok_or("a refund is beyond its channel's credit")?);
        (self.told_limit, self.refunded_bytes) = (self.told_limit - bytes, self.refunded_bytes + bytes);
        (self.demand.end, self.demand.frame_bytes) = (self.received, USUAL_FRAME_BYTES);
        Ok(())
    }

    /// Settles with the budget, and returns a credit frame if one is worth sending. `in_flight` is the
    /// gate's limit on data in flight, and `in_slabs_bytes` what lies unread in slabs.
    pub(super) fn grant(
        &mut self,
        consumed: u64,
        in_flight: u64,
        in_slabs_bytes: u64,
        now: Instant,
    ) -> Option<Kind> {
        self.window.on_consumed(consumed, now);
        let wanted = self.wanted(consumed, in_flight);
        let borrowed_bytes = self.loan.adjust(wanted, in_slabs_bytes);
        self.is_short = borrowed_bytes < wanted.shown_bytes;
        self.limit = consumed + MIN_CREDIT_BYTES + borrowed_bytes;
        let (gain, drained) = (self.limit - self.told_limit, consumed == self.received);
        let due = if self.demand.asking { gain > 0 || drained } else { gain >= self.step(consumed) };
        if self.ended || !(due || in_flight != self.told_in_flight) {
            return None;
        }
        let Demand { end, asking, frame_bytes, offered_at } = &mut self.demand;
        // A sender that is offered a usual frame and still asks has a larger one, which may yet fit.
        let is_offer =
            *asking && *frame_bytes == USUAL_FRAME_BYTES && self.limit >= self.received + *frame_bytes;
        let scarce = *asking && drained && self.limit < *end && !is_offer;
        *offered_at = is_offer.then_some(self.received).or(*offered_at);
        if gain > 0 {
            self.window.on_raised(self.told_limit, *asking && *end > self.told_limit, now);
        }
        (self.told_limit, self.told_in_flight, *asking) = (self.limit, in_flight, false);
        let window =
            (in_flight != u64::MAX).then(|| in_flight.div_ceil(2).min(u64::from(u32::MAX - 1)) as u32);
        Some(Kind::Credit { limit: self.limit + self.refunded_bytes, scarce, window })
    }

    /// How far the gate must have consumed for the next grant to be due.
    pub(super) fn due_at(&self, consumed: u64) -> u64 {
        let step_end = consumed + self.step(consumed);
        if self.demand.asking && !self.ended { step_end.min(self.received) } else { step_end }
    }

    /// Credit goes back to the sender a quarter of a window at a time, and at least every four usual frames.
    /// A window that is short has none to spare, so then each frame's goes back.
    fn step(&self, consumed: u64) -> u64 {
        ((self.limit - consumed) / 4).min(if self.is_short { 1 } else { 4 } * USUAL_FRAME_BYTES)
    }

    fn wanted(&self, consumed: u64, in_flight: u64) -> WantedCredit {
        // Half of the gate's limit is for this side. At 0 the writer stops, and what it has written flows.
        let most_bytes =
            self.loan.gate.max_window_bytes.min(if in_flight > 0 { in_flight / 2 } else { u64::MAX });
        let floating = |window_bytes: u64| window_bytes.min(most_bytes).saturating_sub(MIN_CREDIT_BYTES);
        let owed_bytes = self.told_limit.saturating_sub(consumed + MIN_CREDIT_BYTES);
        if self.ended {
            return WantedCredit { owed_bytes, ..WantedCredit::default() };
        }
        // Cutting a frame can cost a copy. So a backlog is trusted with one whole frame, and once
        // the gate has read, with a second to travel meanwhile.
        let frames = if consumed == 0 { 1 } else { 2 };
        let hoped_bytes = self.demand.end.saturating_sub(consumed).min(frames * self.demand.frame_bytes);
        // Credit is spent a frame at a time, so up to a frame of it lies unused.
        let shown_bytes = self.window.bytes() + (self.window.bytes() / 2).min(self.demand.frame_bytes);
        WantedCredit { owed_bytes, shown_bytes: floating(shown_bytes), hoped_bytes: floating(hoped_bytes) }
    }

    /// No more frames will come. Returns the loan for those that are unread, and the credit that it covers.
    pub(super) fn close(&mut self, consumed: u64, in_slabs_bytes: u64) -> (Box<dyn Send + Sync>, u64) {
        let owed_bytes = self.received.min(self.limit).saturating_sub(consumed + MIN_CREDIT_BYTES);
        let bytes = self.loan.adjust(WantedCredit { owed_bytes, ..WantedCredit::default() }, in_slabs_bytes);
        let empty = CreditLoan::new(self.loan.gate.clone());
        (Box::new(std::mem::replace(&mut self.loan, empty)), bytes)
    }
}

/// The credit that `backlog` bytes will take, if their frames are not tiny.
fn with_frame_costs(backlog: u32) -> u64 {
    let bytes = u64::from(backlog);
    if bytes == 0 { 0 } else { bytes + bytes / 32 + FRAME_COST_BYTES }
}
