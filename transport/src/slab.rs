//! Receive buffers. A slab is filled from the front by one owner, while any thread reads views of
//! the part that is filled. Dropping the last view only queues the slab's index for its pool.
//! A slab can also be handed out in parts, each of which has an owner of its own.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crossbeam_queue::{ArrayQueue, SegQueue};
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use tidegate_shm::{Lender, Loan};

use crate::Config;

/// Bounds the mapping under a very large budget.
const MOST_SLABS: usize = 4096;
const SLAB_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=1 << 20;

/// What a pool and its slabs share. The counters are relaxed: they guard no memory.
struct SlabMapping {
    map: MmapRaw,
    slab_bytes: usize,
    /// The slabs with a lower index keep their pages, which the kernel may have registered.
    lasting_slabs: usize,
    /// Covers every slab that is in use or free.
    loan: Loan,
    freed: ArrayQueue<usize>,
    /// Slabs that have given back their pages and their part of the loan.
    returned: SegQueue<usize>,
    free_slabs: AtomicUsize,
    /// The whole slabs that are being filled.
    filling: AtomicUsize,
}

impl SlabMapping {
    /// What only views and parts keep in use.
    fn pinned_bytes(&self) -> usize {
        let unpinned = self.free_slabs.load(Relaxed) + self.filling.load(Relaxed);
        self.loan.bytes().saturating_sub(unpinned * self.slab_bytes)
    }

    fn free(&self, index: usize) {
        self.free_slabs.fetch_add(1, Relaxed);
        self.freed.push(index).expect("a slab was freed twice");
    }
}

/// Equal slabs in one mapping. Each is borrowed from the budget when it is first needed.
pub struct SlabPool {
    mapping: Arc<SlabMapping>,
    free: BinaryHeap<Reverse<usize>>,
    /// The slabs from this index on have never been used.
    unused: usize,
    most_whole_slabs: usize,
    /// The slab that parts are cut from, and how much of it is handed out.
    divided: (Weak<SlabMemory>, usize),
}

impl SlabPool {
    /// The pool of one I/O thread. Together, the threads' lasting slabs are at most an eighth of the budget.
    pub(crate) fn for_io_thread(lender: &Arc<Lender>, config: &Config) -> io::Result<Self> {
        let lasting_bytes = lender.total_bytes() / 8 / config.io_threads;
        let slab_bytes = 1 << (lasting_bytes / 8).clamp(*SLAB_BYTES.start(), *SLAB_BYTES.end()).ilog2();
        Self::new(lender, slab_bytes, (lasting_bytes / slab_bytes).min(256), config.huge_pages)
    }

    /// A pool of slabs of `slab_bytes`, a multiple of 64. The first `lasting_slabs` stay once
    /// they have been used. The others go back to `lender` when a quarter as many are free.
    pub fn new(
        lender: &Arc<Lender>,
        slab_bytes: usize,
        lasting_slabs: usize,
        huge_pages: bool,
    ) -> io::Result<Self> {
        assert!(slab_bytes.is_multiple_of(64));
        // SAFETY: it only reads a setting of the system.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let slabs = (lender.total_bytes() / slab_bytes).min(MOST_SLABS).max(lasting_slabs);
        let map = MmapRaw::from(MmapOptions::new().len(slabs * slab_bytes).no_reserve_swap().map_anon()?);
        // A hint: the host may have transparent huge pages off.
        let _ = map.advise(if huge_pages { Advice::HugePage } else { Advice::NoHugePage });
        let mapping = Arc::new(SlabMapping {
            map,
            slab_bytes,
            // A slab that shares a page with another cannot give it back.
            lasting_slabs: if slab_bytes.is_multiple_of(page_bytes) { lasting_slabs } else { slabs },
            loan: lender.loan(),
            freed: ArrayQueue::new(slabs),
            returned: SegQueue::new(),
            free_slabs: 0.into(),
            filling: 0.into(),
        });
        let (free, most_whole_slabs) = (BinaryHeap::with_capacity(slabs), lasting_slabs.div_ceil(2));
        Ok(Self { mapping, free, unused: 0, most_whole_slabs, divided: Default::default() })
    }

    /// Borrows one more slab, if the budget has it.
    fn grow(&mut self) -> bool {
        let SlabMapping { loan, returned, freed, slab_bytes, .. } = &*self.mapping;
        let grown = (self.unused < freed.capacity() || !returned.is_empty()) && loan.grow(*slab_bytes);
        if grown {
            let index = returned.pop().unwrap_or(self.unused);
            self.unused = self.unused.max(index + 1);
            self.mapping.free(index);
        }
        grown
    }

    /// Borrows the first `count` slabs for good, and returns how many of them last.
    pub fn make_lasting(&mut self, count: usize) -> usize {
        let count = count.min(self.mapping.lasting_slabs);
        while self.unused < count && self.grow() {}
        count.min(self.unused)
    }

    /// The size of one slab.
    pub fn slab_bytes(&self) -> usize {
        self.mapping.slab_bytes
    }

    /// Sets how many owners may each have a whole slab: half as many as there are lasting ones, by default.
    pub fn set_most_whole_slabs(&mut self, count: usize) {
        self.most_whole_slabs = count;
    }

    /// Whether the owner of `held` may have a whole slab next. If not, it should take parts.
    pub fn has_whole_slab_for(&self, held: &Slab) -> bool {
        held.is_whole || self.mapping.filling.load(Relaxed) < self.most_whole_slabs
    }

    /// The slabs that are neither free nor being filled whole: views or parts keep them in use.
    pub fn pinned_bytes(&self) -> usize {
        self.mapping.pinned_bytes()
    }

    /// Whether a slab is free, or else could be borrowed.
    pub fn has_free_slab(&mut self) -> bool {
        !self.free.is_empty() || !self.mapping.freed.is_empty() || self.grow()
    }

    /// The address of a slab, for registering it with the kernel.
    pub fn address(&self, index: usize) -> *mut u8 {
        self.mapping.map.as_mut_ptr().wrapping_add(index * self.slab_bytes())
    }

    /// Takes the free slab with the lowest index. Those are registered with the kernel, and likely cached.
    pub fn take(&mut self) -> Option<Slab> {
        let memory = self.take_memory()?;
        self.mapping.filling.fetch_add(1, Relaxed);
        Some(Slab::over(memory))
    }

    /// Takes at least `len` bytes, which must fit a slab. Successive parts share a slab while it has room.
    pub fn take_part(&mut self, len: usize) -> Option<Slab> {
        let len = len.next_multiple_of(64);
        assert!(len <= self.slab_bytes());
        let (memory, start) = match self.divided.0.upgrade() {
            Some(memory) if self.divided.1 + len <= self.slab_bytes() => (memory, self.divided.1),
            _ => (Arc::new(self.take_memory()?), 0),
        };
        self.divided = (Arc::downgrade(&memory), start + len);
        Some(Slab { memory, own: start..start + len, filled: 0, is_whole: false })
    }

    fn take_memory(&mut self) -> Option<SlabMemory> {
        self.has_free_slab().then_some(())?;
        self.free.extend(std::iter::from_fn(|| self.mapping.freed.pop()).map(Reverse));
        let Reverse(index) = self.free.pop()?;
        self.mapping.free_slabs.fetch_sub(1, Relaxed);
        let start = NonNull::new(self.address(index)).expect("a mapping is not at address 0");
        Some(SlabMemory {
            start,
            len: self.slab_bytes(),
            backing: Backing::Pool(self.mapping.clone(), index),
        })
    }
}

/// Initialised memory at a multiple of 64, from a pool or else from the heap.
struct SlabMemory {
    start: NonNull<u8>,
    len: usize,
    backing: Backing,
}

enum Backing {
    Pool(Arc<SlabMapping>, usize),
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

    fn mapping(&self) -> Option<&SlabMapping> {
        if let Backing::Pool(mapping, _) = &self.backing { Some(mapping) } else { None }
    }
}

impl Drop for SlabMemory {
    fn drop(&mut self) {
        let Backing::Pool(ref mapping, index) = self.backing else { return };
        if index < mapping.lasting_slabs || mapping.free_slabs.load(Relaxed) < mapping.lasting_slabs / 4 {
            return mapping.free(index);
        }
        // SAFETY: this was the last reference to these whole pages, which read as zeros from now on.
        let _ = unsafe {
            mapping.map.unchecked_advise_range(UncheckedAdvice::DontNeed, index * self.len, self.len)
        };
        mapping.loan.shrink(self.len);
        mapping.returned.push(index);
    }
}

/// The right to fill a slab, or a part of one. It starts at a multiple of 64.
pub struct Slab {
    memory: Arc<SlabMemory>,
    /// The bytes of `memory` that are this owner's. No other owner's overlap them.
    own: Range<usize>,
    filled: usize,
    /// It is all of a pool's slab.
    is_whole: bool,
}

impl Slab {
    fn over(memory: SlabMemory) -> Self {
        Self { own: 0..memory.len, is_whole: memory.index().is_some(), memory: Arc::new(memory), filled: 0 }
    }

    fn start(&self) -> *mut u8 {
        self.memory.start.as_ptr().wrapping_add(self.own.start)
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

    /// Whether it came from [`SlabPool::take_part`].
    pub fn is_part(&self) -> bool {
        !self.is_whole && self.index().is_some()
    }

    /// Its size.
    pub fn capacity(&self) -> usize {
        self.own.len()
    }

    /// The part that is filled.
    pub fn filled(&self) -> &[u8] {
        // SAFETY: the range is inside the memory, and nothing writes below `filled`.
        unsafe { std::slice::from_raw_parts(self.start(), self.filled) }
    }

    /// The part that is not filled yet.
    pub fn unfilled(&mut self) -> &mut [u8] {
        // SAFETY: the range is this owner's alone, initialised, and no view reaches past `filled`.
        unsafe {
            std::slice::from_raw_parts_mut(self.start().add(self.filled), self.capacity() - self.filled)
        }
    }

    /// Counts `len` more bytes as filled.
    pub fn advance(&mut self, len: usize) {
        assert!(len <= self.capacity() - self.filled);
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
        View { memory: self.memory.clone(), range: self.own.start + range.start..self.own.start + range.end }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let (true, Some(mapping)) = (self.is_whole, self.memory.mapping()) {
            mapping.filling.fetch_sub(1, Relaxed);
        }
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

    /// If it lies in a pool: the size of a slab, and [`SlabPool::pinned_bytes`].
    pub fn pool_bytes(&self) -> Option<(usize, usize)> {
        self.memory.mapping().map(|mapping| (mapping.slab_bytes, mapping.pinned_bytes()))
    }

    /// The size of all that it keeps in use.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory.len
    }

    /// `None` unless it has `range`.
    pub(crate) fn part(&self, range: Range<usize>) -> Option<Self> {
        self.as_ref().get(range.clone())?;
        Some(Self {
            memory: self.memory.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// Whether a channel whose kept records pin `slabs` others may pin this one too. Keeping shows no need,
    /// so the slabs are lent on trust, to a channel that counts as two takers: it keeps while it reads on.
    pub fn may_pin(&self, slabs: usize) -> bool {
        self.memory.mapping().is_none_or(|SlabMapping { loan, slab_bytes, .. }| {
            (slabs + 1) * slab_bytes <= loan.lender().allowance(slabs * slab_bytes, 0, 2)
        })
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
