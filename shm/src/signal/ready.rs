//! The set of channels that have something for their reader.
//!
//! Threads of the owner's process push to a lock-free queue. Other processes set bits in a shared
//! two-level bitmap, which a process that dies half-way cannot wedge. So do threads that find the queue full.
//!
//! ```text
//! word 0    magic "TGREADY\0"
//!      1    format version
//!      16   doorbell epoch
//!      32   summary: bit g says that bitmap words 16 g to 16 g + 15 may be set
//!      48   bitmap: bit i says that entry i is ready                              (1,024 words)
//! ```
//!
//! When two readers become one, one's set is *forwarded* to the other's. Entries are numbered in a circle,
//! so that forwarding adds one offset to all of them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::buffer::region::Words;
use crate::header::{check_header, write_header};
use crate::sync::{OnceLock, Queue, fence};
use crate::word::Word;
use crate::{Corrupt, Doorbell};

const MAGIC: &[u8; 8] = b"TGREADY\0";
const EPOCH: usize = 16;
const SUMMARY: usize = 32;
const BITMAP: usize = 48;
const GROUP_WORDS: usize = if cfg!(loom) { 1 } else { 16 };
const WORDS: usize = BITMAP + 64 * GROUP_WORDS;

/// The entries that are ready. Any thread or process adds them, and one thread collects them.
pub struct ReadySet {
    summary: Word,
    /// Only the owner's process uses it.
    queue: Queue<u16>,
    /// `None` in a process that has attached the set, and so only signals it.
    region: Option<OwnedFd>,
    words: Arc<Words>,
    doorbell: Arc<Doorbell>,
    /// What entry 0 has become, once the set is forwarded.
    forwarded: OnceLock<Signal>,
    /// The longest chain of sets that is forwarded to this one. Relaxed: one thread forwards at a time.
    height: std::sync::atomic::AtomicU32,
    id: u64,
}

impl ReadySet {
    /// The number of entries.
    pub const ENTRIES: usize = 64 * 64 * GROUP_WORDS;

    /// Creates a set whose queue has room for a signal from each of `channels`.
    pub fn new(channels: usize) -> io::Result<Self> {
        let (words, fd) = Words::create(WORDS, 0)?;
        write_header(&words, MAGIC);
        let words = Arc::new(words);
        let doorbell = Doorbell::new(Word::new(&words, EPOCH))?;
        Ok(Self::over(words, doorbell.into(), channels, Some(fd)))
    }

    /// Maps another process's set, to signal it.
    pub fn attach([region, doorbell]: [OwnedFd; 2]) -> io::Result<Self> {
        let words = Arc::new(Words::attach(&region)?);
        check_header(&words, MAGIC, WORDS)?;
        let doorbell = Doorbell::attach(Word::new(&words, EPOCH), doorbell)?;
        Ok(Self::over(words, doorbell.into(), 0, None))
    }

    /// The set as another process sees it, for models, which cannot pass descriptors.
    #[cfg(loom)]
    pub fn as_attached(&self) -> Self {
        Self::over(self.words.clone(), self.doorbell.clone(), 0, None)
    }

    fn over(words: Arc<Words>, doorbell: Arc<Doorbell>, channels: usize, region: Option<OwnedFd>) -> Self {
        static IDS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let (summary, id) = (Word::new(&words, SUMMARY), IDS.fetch_add(1, Relaxed));
        let queue = Queue::new(channels + 1);
        Self { summary, queue, region, words, doorbell, forwarded: OnceLock::new(), height: 0.into(), id }
    }

    /// A number that no other set of this process has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The descriptors that [`ReadySet::attach`] needs. `None` for an attached set.
    pub fn descriptors(&self) -> Option<[BorrowedFd<'_>; 2]> {
        Some([self.region.as_ref()?.as_fd(), self.doorbell.fd()])
    }

    /// The collector's doorbell.
    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.doorbell
    }

    /// Forward the lower of two sets, so that a signal passes few of them.
    pub fn height(&self) -> u32 {
        self.height.load(Relaxed)
    }

    /// What entry 0 has become, if the set is forwarded.
    pub fn forwarded(&self) -> Option<&Signal> {
        self.forwarded.get()
    }

    /// Makes entry 0 stand for `to`, and the others for those after it. That covers the signals that wait
    /// here, and all that this process raises later. Each process that has attached the set must do the same.
    pub fn forward(&self, to: &Signal) -> Result<(), Corrupt> {
        let is_sound =
            !std::ptr::eq(self, &*to.set) && to.set.forwarded().is_none() && self.height() < u64::BITS;
        if !is_sound || self.forwarded.set(to.clone()).is_err() {
            return Err(Corrupt("a ready set is forwarded twice, or in a circle"));
        }
        to.set.height.fetch_max(self.height() + 1, Relaxed);
        // Partner: the fence in `Signal::insert`, and the one before `Signal::wake`. Whoever misses the
        // forwarding has left a signal or a flush that is seen from here on.
        fence(SeqCst);
        let pass_on = |entry| to.plus(entry).raise();
        self.collect_queue(pass_on);
        // The bits stay, as other processes may have to pass on theirs. Acquire: the `fetch_or` in `insert`.
        for (word, bitmap) in self.words[BITMAP..WORDS].iter().enumerate() {
            bits(bitmap.load(Acquire)).for_each(|bit| pass_on(word * 64 + bit));
        }
        to.set.doorbell.ring();
        Ok(())
    }

    fn insert(&self, entry: u16) {
        if self.region.is_none() || self.queue.push(entry).is_err() {
            let word = usize::from(entry) / 64;
            // Release, both: the swaps in `collect`.
            self.words[BITMAP + word].fetch_or(1 << (entry % 64), Release);
            self.summary.fetch_or(1 << (word / GROUP_WORDS), Release);
        }
    }

    /// Whether [`ReadySet::collect`] may find something. It is cheap enough to spin on.
    #[inline(always)]
    pub fn has_signals(&self) -> bool {
        self.summary.load(Relaxed) != 0 || !self.queue.is_empty()
    }

    /// Takes the entries that were signalled. One may come twice, and a faulty peer can signal any.
    pub fn collect(&self, mut found: impl FnMut(usize)) {
        self.collect_queue(&mut found);
        if self.summary.load(Relaxed) == 0 {
            return;
        }
        // Acquire, both: the `fetch_or`s in `insert`.
        for first in bits(self.summary.swap(0, Acquire)).map(|group| group * GROUP_WORDS) {
            for (word, bitmap) in (first..).zip(&self.words[BITMAP + first..][..GROUP_WORDS]) {
                if bitmap.load(Relaxed) != 0 {
                    bits(bitmap.swap(0, Acquire)).for_each(|bit| found(word * 64 + bit));
                }
            }
        }
    }

    fn collect_queue(&self, found: impl FnMut(usize)) {
        // Popping from an empty queue runs a fence, which a spinning reader must not pay for.
        if !self.queue.is_empty() {
            std::iter::from_fn(|| self.queue.pop())
                .take(self.queue.capacity())
                .map(usize::from)
                .for_each(found);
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
    entry: u16,
}

impl Signal {
    /// `None` if there is no such entry.
    pub fn new(set: &Arc<ReadySet>, entry: usize) -> Option<Self> {
        (entry < ReadySet::ENTRIES).then(|| Self { set: set.clone(), entry: entry as u16 })
    }

    /// The set that this signal is part of.
    pub fn set(&self) -> &Arc<ReadySet> {
        &self.set
    }

    /// Its place in the set.
    pub fn entry(&self) -> usize {
        self.entry.into()
    }

    /// The entry that is `entries` further round the circle.
    #[must_use]
    pub fn plus(&self, entries: usize) -> Self {
        Self { set: self.set.clone(), entry: (self.entry().wrapping_add(entries) % ReadySet::ENTRIES) as u16 }
    }

    /// The same signal, in the set that is collected now.
    #[must_use]
    pub fn resolved(&self) -> Self {
        self.set.forwarded().map_or_else(|| self.clone(), |to| to.plus(self.entry()).resolved())
    }

    /// Marks the entry ready, and wakes the collector if it sleeps.
    pub fn raise(&self) {
        self.insert().ring_after_fence();
    }

    /// Like [`Signal::raise`], but it wakes the collector even if a faulty peer has overwritten the doorbell.
    pub fn raise_always(&self) {
        self.insert().ring_always();
    }

    /// Only wakes the collector, which then looks for itself. The caller has run a fence.
    #[inline]
    pub(crate) fn wake(&self) {
        let mut set = &self.set;
        while let Some(to) = set.forwarded() {
            set = &to.set;
        }
        set.doorbell.ring_after_fence();
    }

    /// Returns the doorbell of the set that is collected.
    fn insert(&self) -> &Doorbell {
        let (mut set, mut entry) = (&self.set, self.entry());
        loop {
            set.insert(entry as u16);
            // Partners: the fences in `ReadySet::forward` and `Doorbell::prepare`.
            fence(SeqCst);
            let Some(to) = set.forwarded() else { return &set.doorbell };
            (set, entry) = (&to.set, (entry + to.entry()) % ReadySet::ENTRIES);
        }
    }
}
