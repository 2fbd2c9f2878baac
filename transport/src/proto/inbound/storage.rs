//! Where a frame waits for its gate: in the slab that it was read into, or in a copy.
//!
//! One unread frame pins a whole slab. So the more slabs are pinned, the more a channel must have
//! shown before its frames stay in place. A copy is covered by the channel's credit.

use tidegate_shm::{Slab, SlabPool, View};

/// Copies up to this size share pages, as an allocation of their own would cost more than their credit.
const PACKED_BYTES: usize = 512;
const LARGEST_PAGE_BYTES: usize = 4096;

/// How many of an I/O thread's slabs are pinned by frames, and how many there are.
#[derive(Clone, Copy, Default)]
pub(crate) struct SlabPressure {
    pinned_slabs: usize,
    slabs: usize,
    slab_bytes: usize,
}

impl SlabPressure {
    pub(crate) fn of(pool: &SlabPool) -> Self {
        Self { pinned_slabs: pool.pinned_slabs(), slabs: pool.slabs(), slab_bytes: pool.slab_bytes() }
    }
}

/// What a channel has shown, and what it holds.
pub(super) struct Standing {
    pub(super) has_read: bool,
    /// The part of its window that it has earned.
    pub(super) earned_bytes: u64,
    pub(super) pinned_slabs: usize,
}

#[derive(Default)]
pub(super) struct Storage {
    /// The slab of the last frame that stayed in one.
    pub(super) last_slab: Option<usize>,
    /// The page that small copies go to.
    page: Option<Slab>,
}

impl Storage {
    /// Whether a data frame of `len` bytes may stay in `slab`.
    pub(super) fn may_stay(
        &self,
        slab: &Slab,
        len: usize,
        pressure: SlabPressure,
        standing: &Standing,
    ) -> bool {
        let Some(index) = slab.index() else { return len >= slab.capacity() / 4 * 3 };
        let pins_it_already = standing.pinned_slabs > 0 && self.last_slab == Some(index);
        let quarters = if standing.has_read { 3 } else { 1 };
        // The last quarter is for large windows, of which the credit pool allows only a few.
        let eighths = standing.earned_bytes as usize / (pressure.slab_bytes / 8).max(1);
        pins_it_already
            || pressure.pinned_slabs * 4 < pressure.slabs * quarters
            || (eighths > 0 && standing.pinned_slabs < eighths / 8 + 2)
    }

    /// Copies `bytes` to a multiple of `alignment`.
    pub(super) fn copy(&mut self, bytes: &[u8], alignment: usize, queued_bytes: u64) -> View {
        if let Some(view) = self.page.as_mut().and_then(|page| append(page, bytes, alignment)) {
            return view;
        }
        // Pages grow with the queue, so that the unused end of the last one is small beside it.
        let page_bytes = (queued_bytes as usize / 8).min(LARGEST_PAGE_BYTES);
        let is_packed = bytes.len() <= PACKED_BYTES.min(page_bytes / 2);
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
