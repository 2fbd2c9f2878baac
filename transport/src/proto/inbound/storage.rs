//! Where a frame waits for its gate: in the slab that it was read into, or in a copy that its credit covers.

use std::collections::VecDeque;
use std::ops::Range;

use tidegate_shm::Lender;

use crate::{Slab, View};

/// Copies up to an eighth of this share pages, as an allocation of their own would cost more than their credit.
const LARGEST_PAGE_BYTES: usize = 4096;

/// A channel's frames in one slab.
struct SlabFrames {
    index: usize,
    /// Where they start and end in the channel's credit.
    span: Range<u64>,
    /// The size of their bodies.
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Storage {
    /// The slabs that unread frames pin, oldest first.
    slabs: VecDeque<SlabFrames>,
    /// The sum of their bytes.
    bytes: u64,
    /// The page that small copies go to.
    page: Option<Slab>,
}

impl Storage {
    /// Whether a data frame's `body` may stay in its slab. One unread frame pins a whole slab, so slabs
    /// are lent. `shown_bytes` is the window that the channel has shown a need for, if its gate has read.
    pub(super) fn may_stay(&self, body: &View, shown_bytes: Option<u64>, lender: &Lender) -> bool {
        if self.slabs.back().is_some_and(|last| body.slab_index() == Some(last.index)) {
            return true;
        }
        let Some((slab_bytes, pinned_bytes)) = body.pool_bytes() else {
            return body.as_ref().len() >= body.memory_bytes() / 4 * 3;
        };
        // A channel whose window fills a fair part of a slab is a taker of its own. Its frames start and end
        // anywhere in a slab. The others share slabs, and together count as three takers.
        let (held_bytes, window_bytes) = (self.slabs.len() * slab_bytes, shown_bytes.unwrap_or(0) as usize);
        let own_bytes = || lender.allowance(held_bytes, usize::MAX, 1).min(window_bytes + 2 * slab_bytes);
        pinned_bytes < lender.allowance(pinned_bytes, shown_bytes.map_or(0, |_| usize::MAX), 3)
            || (window_bytes >= slab_bytes / 8 && held_bytes + slab_bytes <= own_bytes())
    }

    /// Counts a body of `len` bytes that stays in slab `index`, and takes `span` of the credit.
    pub(super) fn pin(&mut self, index: usize, len: usize, span: Range<u64>) {
        self.bytes += len as u64;
        match self.slabs.back_mut().filter(|last| last.index == index) {
            Some(last) => (last.span.end, last.bytes) = (span.end, last.bytes + len as u64),
            None => self.slabs.push_back(SlabFrames { index, span, bytes: len as u64 }),
        }
    }

    /// The gate has consumed up to `consumed`. Returns the bytes that are sure to lie unread in slabs.
    pub(super) fn on_consumed(&mut self, consumed: u64) -> u64 {
        while let Some(read) = self.slabs.pop_front_if(|first| first.span.end <= consumed) {
            self.bytes -= read.bytes;
        }
        let read_bytes = |first: &SlabFrames| consumed.saturating_sub(first.span.start).min(first.bytes);
        self.bytes - self.slabs.front().map_or(0, read_bytes)
    }

    pub(super) fn pinned_slabs(&self) -> usize {
        self.slabs.len()
    }

    /// Copies `bytes` to a multiple of `alignment`.
    pub(super) fn copy(&mut self, bytes: &[u8], alignment: usize, queued_bytes: u64) -> View {
        if let Some(view) = self.page.as_mut().and_then(|page| append(page, bytes, alignment)) {
            return view;
        }
        // Pages grow with the queue, so that the unused end of the last one is small beside it.
        let page_bytes = (queued_bytes as usize / 8).min(LARGEST_PAGE_BYTES);
        let is_packed = bytes.len() <= (LARGEST_PAGE_BYTES / 8).min(page_bytes / 2);
        let mut page = Slab::on_heap(if is_packed { page_bytes } else { bytes.len() });
        let view = append(&mut page, bytes, alignment).expect("a new page has room");
        if is_packed {
            self.page = Some(page);
        }
        view
    }

    /// Whether it holds memory that [`Storage::on_drained`] would free.
    pub(super) fn has_page(&self) -> bool {
        self.page.is_some()
    }

    /// The gate has consumed every frame.
    pub(super) fn on_drained(&mut self) {
        self.page = None;
    }
}

fn append(page: &mut Slab, bytes: &[u8], alignment: usize) -> Option<View> {
    let start = page.filled().len().next_multiple_of(alignment);
    (start + bytes.len() <= page.capacity()).then(|| {
        page.advance(start - page.filled().len());
        page.append(bytes);
        page.view(start..start + bytes.len())
    })
}
