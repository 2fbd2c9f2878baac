//! The bodies of shared frames, which the receiver retains until its peer says that no subscriber needs them.

use std::collections::VecDeque;
use std::sync::Arc;

use tidegate_shm::{Lender, Loan};

use super::Repeat;
use crate::limits::cost;
use crate::proto::Fault;
use crate::proto::compression::{unpack, unpacked_len};
use crate::{Slab, View};

#[derive(Default)]
pub(in crate::proto) struct RetainedBodies {
    /// Its size is the most that may be retained.
    loan: Option<Loan>,
    /// Oldest first, each with the size of the slab that it alone is the last to pin, or 0.
    bodies: VecDeque<(View, usize)>,
    retained_bytes: u64,
    pinned_bytes: usize,
}

impl RetainedBodies {
    /// Forgets all, and borrows up to `bytes` for what follows. Returns how much it got.
    pub(in crate::proto) fn resize(&mut self, bytes: u64, lender: Option<&Arc<Lender>>) -> u64 {
        *self = Self::default();
        self.loan = lender.map(Lender::loan).inspect(|loan| {
            loan.grow(loan.lender().allowance(0, usize::MAX, 1).min(bytes as usize));
        });
        self.window_bytes() as u64
    }

    fn window_bytes(&self) -> usize {
        self.loan.as_ref().map_or(0, Loan::bytes)
    }

    /// Takes the body of a shared frame. Returns the bytes that it had to copy.
    pub(in crate::proto) fn add(&mut self, body: View, alignment: u8, packed: bool) -> Result<usize, Fault> {
        let len = if packed { unpacked_len(body.as_ref(), alignment.into())? } else { body.as_ref().len() };
        if self.retained_bytes + cost(len) > self.window_bytes() as u64 {
            return Err("a shared frame is beyond what is retained");
        }
        self.retained_bytes += cost(len);
        let body = if packed { unpack(body.as_ref(), len)? } else { body };
        let slab_bytes = body.memory_bytes();
        if let Some((last, pinned_bytes)) = self.bodies.back_mut()
            && body.slab_index().is_some()
            && last.slab_index() == body.slab_index()
        {
            let pinned_bytes = std::mem::take(pinned_bytes);
            self.bodies.push_back((body, pinned_bytes));
        } else if body.slab_index().is_some() && self.pinned_bytes < self.window_bytes() + slab_bytes {
            self.pinned_bytes += slab_bytes;
            self.bodies.push_back((body, slab_bytes));
        } else if packed || len >= slab_bytes / 4 * 3 {
            self.bodies.push_back((body, 0));
        } else {
            // It would pin far more than its size.
            let mut copy = Slab::on_heap(len);
            copy.append(body.as_ref());
            self.bodies.push_back((copy.view(0..len), 0));
            return Ok(len);
        }
        Ok(if packed { len } else { 0 })
    }

    /// The bytes that the body of a repeat frame points to.
    pub(in crate::proto) fn repeat(&self, body: &[u8], alignment: u8) -> Result<View, Fault> {
        let repeat = Repeat::decode(body).filter(|it| it.len > 0 && it.len.is_multiple_of(alignment.into()));
        let view = repeat.and_then(|Repeat { body, offset, len }| {
            self.bodies.get(body as usize)?.0.part(offset as usize..offset as usize + len)
        });
        view.ok_or("a repeat names nothing that is retained")
    }

    /// Drops the oldest `count` bodies.
    pub(in crate::proto) fn forget(&mut self, count: u32) -> Result<(), Fault> {
        for _ in 0..count {
            let (body, pinned_bytes) = self.bodies.pop_front().ok_or("it forgets more than is retained")?;
            self.retained_bytes -= cost(body.as_ref().len());
            self.pinned_bytes -= pinned_bytes;
        }
        Ok(())
    }
}
