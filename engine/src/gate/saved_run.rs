//! Records that were copied out of their channel's buffer, with their alignment kept.

use bytes::Bytes;
use tidegate_transport::Slab;
use tidegate_transport::record;

/// Records as a channel frames them, starting at a multiple of their alignment.
#[derive(Clone, Debug, Eq)]
pub(crate) struct SavedRun {
    pub framed: Bytes,
    pub records: u32,
    pub alignment: usize,
}

impl SavedRun {
    pub fn iter(&self) -> impl Iterator<Item = (Option<i64>, &[u8])> {
        let split = |bytes| record::split(bytes, self.alignment);
        std::iter::successors(split(&self.framed), move |record| split(record.rest))
            .map(|record| (record.timestamp, record.payload))
    }
}

impl PartialEq for SavedRun {
    /// It compares the records, because the padding between them is not always zero in a stored state.
    fn eq(&self, other: &Self) -> bool {
        self.alignment == other.alignment && self.iter().eq(other.iter())
    }
}

/// Copies `bytes` to the heap, at a multiple of `alignment`.
pub(crate) fn aligned_copy(bytes: &[u8], alignment: usize) -> Bytes {
    // The allocator aligns well enough in most cases, but does not promise to.
    if alignment <= 16 {
        let copy = Bytes::copy_from_slice(bytes);
        if copy.as_ptr().addr().is_multiple_of(alignment) {
            return copy;
        }
    }
    let mut slab = Slab::on_heap(bytes.len());
    slab.append(bytes);
    Bytes::from_owner(slab.view(0..bytes.len()))
}
