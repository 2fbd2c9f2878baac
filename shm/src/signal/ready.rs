//! The set of channels that have something for their reader.
//!
//! Threads of the owner's process push to a lock-free queue. Other processes set bits in a
//! shared two-level bitmap, which a process that dies half-way cannot wedge.
//!
//! ```text
//! word 0    magic "TGREADY\0"
//!      1    format version
//!      2    capacity
//!      16   doorbell epoch
//!      32   summary: bit w says that bitmap word w may be set   (capacity / 4096 words)
//!      48   bitmap: bit i says that entry i is ready            (capacity / 64 words)
//! ```

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::buffer::region::Words;
use crate::header::{check_header, write_header};
use crate::sync::{AtomicBool, OnceLock, Queue};
use crate::{Corrupt, Doorbell};

const MAGIC: &[u8; 8] = b"TGREADY\0";
const CAPACITY: usize = 2;
const EPOCH: usize = 16;
const SUMMARY: usize = 32;
const BITMAP: usize = 48;
const _: () = assert!((BITMAP - SUMMARY) * 64 * 64 == ReadySet::MAX_CAPACITY);

/// The entries that are ready. Any thread or process adds them, and one thread collects them. An entry
/// is in the set at most once.
pub struct ReadySet {
    words: Words,
    capacity: usize,
    doorbell: Arc<Doorbell>,
    /// `None` in a process that has attached the set, and so only signals it.
    owner: Option<Collector>,
}

struct Collector {
    fd: OwnedFd,
    queue: Queue<u32>,
    queued: Box<[AtomicBool]>,
    parent: OnceLock<Signal>,
}

impl ReadySet {
    /// The most entries that a set can have.
    pub const MAX_CAPACITY: usize = 65_536;

    /// Creates a set of the entries `0..capacity`.
    pub fn new(capacity: usize) -> io::Result<Self> {
        assert!(capacity <= Self::MAX_CAPACITY);
        let (words, fd) = Words::create(BITMAP + capacity.div_ceil(64))?;
        write_header(&words, MAGIC);
        words[CAPACITY].store(capacity as u64, Relaxed);
        let owner = Collector {
            fd,
            queue: Queue::new(capacity.max(1)),
            queued: (0..capacity).map(|_| AtomicBool::new(false)).collect(),
            parent: OnceLock::new(),
        };
        let doorbell = Arc::new(Doorbell::new(words.part(EPOCH, 1))?);
        Ok(Self { words, capacity, doorbell, owner: Some(owner) })
    }

    /// The descriptors that [`ReadySet::attach`] needs. `None` for an attached set.
    pub fn descriptors(&self) -> Option<[BorrowedFd<'_>; 2]> {
        Some([self.owner.as_ref()?.fd.as_fd(), self.doorbell.fd()])
    }

    /// Maps another process's set, to signal it.
    pub fn attach([region, doorbell]: [OwnedFd; 2]) -> io::Result<Self> {
        let words = Words::attach(&region)?;
        check_header(&words, MAGIC, BITMAP)?;
        let capacity = words[CAPACITY].load(Relaxed);
        if capacity > Self::MAX_CAPACITY.min((words.len() - BITMAP) * 64) as u64 {
            return Err(Corrupt("a ready set is larger than its region").into());
        }
        let doorbell = Arc::new(Doorbell::attach(words.part(EPOCH, 1), doorbell)?);
        Ok(Self { words, capacity: capacity as usize, doorbell, owner: None })
    }

    /// The set as another process sees it, for models, which cannot pass descriptors.
    #[cfg(loom)]
    pub fn as_attached(&self) -> Self {
        Self {
            words: self.words.clone(),
            capacity: self.capacity,
            doorbell: self.doorbell.clone(),
            owner: None,
        }
    }

    /// The collector's doorbell.
    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.doorbell
    }

    /// Passes on every later signal from this process to `parent`. A set has one parent for life.
    pub fn nest(&self, parent: Signal) {
        let nested = self.owner.as_ref().is_some_and(|owner| owner.parent.set(parent).is_ok());
        assert!(nested, "only an owned set without a parent can be nested");
    }

    fn insert(&self, entry: u32) {
        let Some(owner) = &self.owner else {
            let word = entry as usize / 64;
            // Release, both: the swaps in `collect_shared`.
            self.words[BITMAP + word].fetch_or(1 << (entry % 64), Release);
            self.words[SUMMARY + word / 64].fetch_or(1 << (word % 64), Release);
            return;
        };
        // AcqRel: the swap in `collect`. If the entry is queued already, that swap comes after this one.
        if !owner.queued[entry as usize].swap(true, AcqRel) {
            let pushed = owner.queue.push(entry).is_ok();
            assert!(pushed, "the queue has room for every entry");
        }
        // Partner: the fence that the collector runs between `nest` and its next `collect`.
        crate::sync::fence(std::sync::atomic::Ordering::SeqCst);
        if let Some(parent) = owner.parent.get() {
            parent.set.insert(parent.entry);
        }
    }

    /// Takes the entries that threads of this process signalled, each at most once.
    #[inline]
    pub fn collect(&self, mut found: impl FnMut(usize)) {
        // Popping from an empty queue runs a fence, which a spinning reader must not pay for.
        let Some(owner) = self.owner.as_ref().filter(|owner| !owner.queue.is_empty()) else { return };
        for entry in std::iter::from_fn(|| owner.queue.pop()).take(self.capacity) {
            // AcqRel: the swap in `insert`.
            owner.queued[entry as usize].swap(false, AcqRel);
            found(entry as usize);
        }
    }

    /// Takes the entries that other processes signalled.
    #[inline]
    pub fn collect_shared(&self, mut found: impl FnMut(usize)) {
        for group in 0..self.capacity.div_ceil(64 * 64) {
            let summary = &self.words[SUMMARY + group];
            if summary.load(Relaxed) == 0 {
                continue;
            }
            // Acquire, both: the `fetch_or`s in `insert`.
            for word in bits(summary.swap(0, Acquire)).map(|bit| group * 64 + bit) {
                let Some(bitmap) = self.words.get(BITMAP + word) else { break };
                let entries = bits(bitmap.swap(0, Acquire)).map(|bit| word * 64 + bit);
                entries.filter(|&entry| entry < self.capacity).for_each(&mut found);
            }
        }
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

/// One entry of a [`ReadySet`].
#[derive(Clone)]
pub struct Signal {
    set: Arc<ReadySet>,
    entry: u32,
}

impl Signal {
    /// `None` if the set has no such entry.
    pub fn new(set: &Arc<ReadySet>, entry: usize) -> Option<Self> {
        (entry < set.capacity).then(|| Self { set: set.clone(), entry: entry as u32 })
    }

    /// The set that this signal is part of.
    pub fn set(&self) -> &Arc<ReadySet> {
        &self.set
    }

    /// Its place in the set.
    pub fn entry(&self) -> usize {
        self.entry as usize
    }

    /// Marks the entry ready, and wakes the collector if it sleeps.
    pub fn raise(&self) {
        self.set.insert(self.entry);
        self.set.doorbell.ring();
    }

    /// Like [`Signal::raise`], but it wakes the collector even if a faulty peer has overwritten the doorbell.
    pub fn raise_always(&self) {
        self.set.insert(self.entry);
        self.set.doorbell.ring_always();
    }
}
