//! Receive buffers. A slab is filled from the front by one owner, while any thread reads views of
//! the part that is filled. Dropping the last view only queues the slab's index for its pool.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use memmap2::{Advice, MmapOptions, MmapRaw};

struct Mapping {
    map: MmapRaw,
    freed: ArrayQueue<usize>,
}

/// Equal slabs in one mapping, whose pages are taken only when first used.
pub struct SlabPool {
    mapping: Arc<Mapping>,
    free: BinaryHeap<Reverse<usize>>,
    slab_bytes: usize,
}

impl SlabPool {
    /// Maps `slabs` slabs of `slab_bytes`, a multiple of 64.
    pub fn new(slabs: usize, slab_bytes: usize, huge_pages: bool) -> io::Result<Self> {
        assert!(slab_bytes.is_multiple_of(64));
        let map = MmapRaw::from(MmapOptions::new().len(slabs * slab_bytes).map_anon()?);
        // A hint: the host may have transparent huge pages off.
        let _ = map.advise(if huge_pages { Advice::HugePage } else { Advice::NoHugePage });
        let mapping = Arc::new(Mapping { map, freed: ArrayQueue::new(slabs) });
        Ok(Self { mapping, free: (0..slabs).map(Reverse).collect(), slab_bytes })
    }

    /// The size of one slab.
    pub fn slab_bytes(&self) -> usize {
        self.slab_bytes
    }

    /// The number of slabs.
    pub fn slabs(&self) -> usize {
        self.mapping.freed.capacity()
    }

    /// The number of slabs that nothing holds.
    pub fn free_slabs(&self) -> usize {
        self.free.len() + self.mapping.freed.len()
    }

    /// The address of a slab, for registering it with the kernel.
    pub fn address(&self, index: usize) -> *mut u8 {
        self.mapping.map.as_mut_ptr().wrapping_add(index * self.slab_bytes)
    }

    /// The free slab with the lowest index, as those are the registered and the warm ones.
    pub fn take(&mut self) -> Option<Slab> {
        self.free.extend(std::iter::from_fn(|| self.mapping.freed.pop()).map(Reverse));
        let Reverse(index) = self.free.pop()?;
        let start = NonNull::new(self.address(index)).expect("a mapping is not at address 0");
        Some(Slab::over(SlabMemory {
            start,
            len: self.slab_bytes,
            backing: Backing::Pool(self.mapping.clone(), index),
        }))
    }
}

/// Initialised memory at a multiple of 64, from a pool or else from the heap.
struct SlabMemory {
    start: NonNull<u8>,
    len: usize,
    backing: Backing,
}

enum Backing {
    Pool(Arc<Mapping>, usize),
    /// The vector only keeps the allocation alive. All access goes through `start`.
    Heap(#[allow(dead_code)] Vec<u8>),
}

// SAFETY: it owns the bytes behind its pointer, and `Slab` keeps writing and reading apart.
unsafe impl Send for SlabMemory {}
// SAFETY: as above.
unsafe impl Sync for SlabMemory {}

impl SlabMemory {
    fn index(&self) -> Option<usize> {
        if let Backing::Pool(_, index) = self.backing { Some(index) } else { None }
    }
}

impl Drop for SlabMemory {
    fn drop(&mut self) {
        if let Backing::Pool(mapping, index) = &self.backing {
            mapping.freed.push(*index).expect("a slab was freed twice");
        }
    }
}

/// The right to fill a slab. It starts at a multiple of 64.
pub struct Slab {
    memory: Arc<SlabMemory>,
    filled: usize,
}

impl Slab {
    fn over(memory: SlabMemory) -> Self {
        Self { memory: Arc::new(memory), filled: 0 }
    }

    /// A slab outside any pool.
    pub fn on_heap(len: usize) -> Self {
        // Aligned by hand: glibc's aligned allocations leave small gaps that fragment its heap.
        let mut bytes = vec![0; len.checked_add(63).expect("a slab is smaller than the address space")];
        let first = bytes.as_mut_ptr();
        let start = NonNull::new(first.wrapping_add(first.addr().wrapping_neg() % 64));
        Self::over(SlabMemory {
            start: start.expect("a vector is not at address 0"),
            len,
            backing: Backing::Heap(bytes),
        })
    }

    /// Its index in its pool.
    pub fn index(&self) -> Option<usize> {
        self.memory.index()
    }

    /// Its size.
    pub fn capacity(&self) -> usize {
        self.memory.len
    }

    /// The part that is filled.
    pub fn filled(&self) -> &[u8] {
        // SAFETY: the range is inside the memory, and nothing writes below `filled`.
        unsafe { std::slice::from_raw_parts(self.memory.start.as_ptr(), self.filled) }
    }

    /// The part that is not.
    pub fn unfilled(&mut self) -> &mut [u8] {
        // SAFETY: the range is inside the memory, initialised, and no view reaches past `filled`.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.memory.start.as_ptr().add(self.filled),
                self.memory.len - self.filled,
            )
        }
    }

    /// Counts `len` more bytes as filled.
    pub fn advance(&mut self, len: usize) {
        assert!(len <= self.memory.len - self.filled);
        self.filled += len;
    }

    /// Fills in `bytes`, which must fit.
    pub fn append(&mut self, bytes: &[u8]) {
        self.unfilled()[..bytes.len()].copy_from_slice(bytes);
        self.filled += bytes.len();
    }

    /// Empties the slab, unless a view of it is alive.
    pub fn rewind(&mut self) -> bool {
        let unshared = Arc::get_mut(&mut self.memory).is_some();
        if unshared {
            self.filled = 0;
        }
        unshared
    }

    /// Shares a range of the filled part.
    pub fn view(&self, range: Range<usize>) -> View {
        assert!(range.start <= range.end && range.end <= self.filled);
        View { memory: self.memory.clone(), range }
    }
}

/// Received bytes, which keep their slab from being reused.
#[derive(Clone)]
pub struct View {
    memory: Arc<SlabMemory>,
    range: Range<usize>,
}

impl View {
    /// The index of the slab in its pool, if it has one.
    pub fn slab_index(&self) -> Option<usize> {
        self.memory.index()
    }
}

impl AsRef<[u8]> for View {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range was filled when the view was made, and a slab rewinds only unshared.
        unsafe {
            std::slice::from_raw_parts(self.memory.start.as_ptr().add(self.range.start), self.range.len())
        }
    }
}
