//! Private copies of the shared pages that records lie in.

use std::io;
use std::ops::Range;

use memmap2::MmapMut;

/// A copy of some pages of a shared mapping.
pub(crate) struct PageCopy {
    original: usize,
    copy: MmapMut,
}

struct SharedMapping {
    addresses: Range<usize>,
    /// A mapping can be split only between its pages, and a pool may have huge ones.
    page_bytes: usize,
}

/// Copies the pages of each record that lies in a shared mapping. The kernel looks after the others.
///
/// # Safety
/// The records must stay mapped and readable during the call.
pub(crate) unsafe fn copy_shared(records: impl Iterator<Item = Range<usize>>) -> io::Result<Vec<PageCopy>> {
    let mut records = records.filter(|record| !record.is_empty()).peekable();
    if records.peek().is_none() {
        return Ok(Vec::new());
    }
    let mappings = shared_mappings()?;
    let mut runs = Vec::from_iter(records.filter_map(|record| {
        let index = mappings.partition_point(|mapping| mapping.addresses.end <= record.start);
        let mapping = mappings.get(index).filter(|mapping| mapping.addresses.contains(&record.start))?;
        Some(
            record.start - record.start % mapping.page_bytes..record.end.next_multiple_of(mapping.page_bytes),
        )
    }));
    runs.sort_unstable_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let overlaps = next.start < run.end;
        if overlaps {
            run.end = run.end.max(next.end);
        }
        overlaps
    });
    let copy = |run: Range<usize>| {
        let mut copy = MmapMut::map_anon(run.len())?;
        let original = std::ptr::with_exposed_provenance(run.start);
        // SAFETY: each page holds part of a record, so it is readable. A producer may be writing beside the
        // records, so no reference is made, and the copy of those bytes is never read.
        unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(original, run.len()) };
        Ok(PageCopy { original: run.start, copy })
    };
    runs.into_iter().map(copy).collect()
}

impl PageCopy {
    /// Moves the copy to the address of the original, which it unmaps.
    ///
    /// # Safety
    /// The original must still be mapped, and nothing in this process may rely on its being shared.
    pub(crate) unsafe fn replace_original(self) {
        let mut copy = std::mem::ManuallyDrop::new(self.copy);
        let (size_bytes, flags) = (copy.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        let original = std::ptr::with_exposed_provenance_mut::<libc::c_void>(self.original);
        // SAFETY: the copy is a whole mapping that nothing else refers to, and the caller gives up the original.
        // The call fails only at the limit on a process's mappings, which then leaves the original in place.
        unsafe { libc::mremap(copy.as_mut_ptr().cast(), size_bytes, size_bytes, flags, original) };
    }
}

/// This process's shared mappings, by address.
fn shared_mappings() -> io::Result<Vec<SharedMapping>> {
    let listing = std::fs::read("/proc/self/smaps")?;
    let (mut mappings, mut shared) = (Vec::new(), None);
    // A mapping's lines begin with "START-END PERMISSIONS", and one of them is "KernelPageSize: N kB".
    for line in String::from_utf8_lossy(&listing).lines() {
        let mut words = line.split_ascii_whitespace();
        let (Some(first), Some(second)) = (words.next(), words.next()) else { continue };
        if let Some((start, end)) = first.split_once('-') {
            let address = |hex| usize::from_str_radix(hex, 16).map_err(io::Error::other);
            shared = second.ends_with('s').then_some(address(start)?..address(end)?);
        } else if first == "KernelPageSize:"
            && let Some(addresses) = shared.take()
        {
            let page_bytes = second.parse::<usize>().map_err(io::Error::other)? << 10;
            mappings.push(SharedMapping { addresses, page_bytes });
        }
    }
    Ok(mappings)
}
