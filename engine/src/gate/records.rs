//! A run of records from one channel, which the application reads in place.

use std::fmt;
use std::mem::take;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use bytes::Bytes;
use tidegate_shm::{Chunk, prefetch};
use tidegate_transport::ChannelReader;
use tidegate_transport::record::{self, Framed, Splitter};

use super::channel::Channel;
use super::saved_run::aligned_copy;

/// How far ahead of the record being read its channel's bytes are fetched.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// Framed records, and how many of them are unread. The fields are atomic only so that
/// [`Records`] can be `Send`: one thread uses them at a time, so Relaxed is enough.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) alignment: usize,
    /// The bytes of a run that was reassembled or copied. `None` if they are the reader's current chunk.
    owned: Option<Bytes>,
    /// A pin on the reader's chunk, taken when the first record is kept. `None` if it was refused.
    kept: OnceLock<Option<Bytes>>,
    unread_bytes: AtomicUsize,
    unread_records: AtomicU32,
    malformed: AtomicBool,
}

impl Run {
    /// `bytes` must start at a multiple of `alignment`.
    pub(crate) fn owned(bytes: Bytes, records: u32, alignment: usize) -> Self {
        let (unread_bytes, unread_records) = (bytes.len().into(), records.into());
        Self { alignment, owned: Some(bytes), unread_bytes, unread_records, ..Self::default() }
    }

    /// Makes a spent run stand for a reader's current `chunk`.
    #[inline(always)]
    pub(super) fn start(&mut self, chunk: Chunk, alignment: usize) {
        (self.unread_bytes, self.unread_records, self.alignment) =
            (chunk.len.into(), chunk.records.into(), alignment);
    }

    /// Whether it was read to its end in place, and holds nothing.
    #[inline(always)]
    pub(super) fn is_spent(&mut self) -> bool {
        *self.unread_bytes.get_mut() == 0
            && !*self.malformed.get_mut()
            && self.is_in_place()
            && self.kept.get_mut().is_none()
    }

    /// Whether its bytes are those of the reader's current chunk.
    #[inline]
    pub(super) fn is_in_place(&self) -> bool {
        self.owned.is_none()
    }

    /// All its bytes, to keep past the next read. `None` if the channel may keep no more in place.
    #[inline]
    fn kept(&self, source: &Channel) -> Option<&Bytes> {
        self.owned.as_ref().or_else(|| self.kept.get_or_init(|| source.keep()).as_ref())
    }

    /// Takes the next record, kept in place, and its timestamp. `None` if it is not possible.
    #[inline]
    pub(super) fn take_kept(&mut self, source: &Channel) -> Option<(Option<i64>, Bytes)> {
        let unread_bytes = Some(self.unread_bytes()).filter(|&bytes| bytes > 0)?;
        let whole = self.kept(source)?;
        let start = whole.len() - unread_bytes;
        let rest = &whole[start..];
        if let Some(ahead) = rest.get(PREFETCH_BYTES) {
            prefetch(ahead);
        }
        let record = record::split(rest, self.alignment)?;
        let payload = start + self.alignment;
        self.unread_bytes.store(record.rest.len(), Relaxed);
        self.unread_records.store(self.unread_records().saturating_sub(1), Relaxed);
        Some((record.timestamp, whole.slice(payload..payload + record.payload.len())))
    }

    #[inline]
    pub(crate) fn unread_bytes(&self) -> usize {
        self.unread_bytes.load(Relaxed)
    }

    /// The number of records in [`Run::unread_bytes`], if there are any.
    #[inline]
    pub(crate) fn unread_records(&self) -> u32 {
        self.unread_records.load(Relaxed)
    }

    /// Whether a reader came upon a record that overruns the run.
    #[inline]
    pub(crate) fn is_malformed(&self) -> bool {
        self.malformed.load(Relaxed)
    }

    /// Lends the unread records, which count as read unless they are put back.
    #[inline(always)]
    pub(super) fn lend<'a>(&'a mut self, channel: usize, source: &'a Channel) -> Records<'a> {
        let (unread_bytes, len) = (take(self.unread_bytes.get_mut()), take(self.unread_records.get_mut()));
        let bytes = match &self.owned {
            None => source.reader().map_or(&[][..], ChannelReader::bytes),
            Some(owned) => {
                std::hint::cold_path();
                owned
            }
        };
        let rest = &bytes[bytes.len() - unread_bytes..];
        // The caller is about to load the first two lines anyway.
        if let Some(later) = rest.get(128..rest.len().min(PREFETCH_BYTES)) {
            later.iter().step_by(64).for_each(|line| prefetch(line));
        }
        let iter = RecordIter { rest, splitter: Splitter::new(self.alignment), malformed: &self.malformed };
        Records { iter, len, channel, bytes, run: self, source }
    }
}

/// Records of one channel, in order, borrowed from where they were written or received.
///
/// Iterate over it, or over a reference to it. The records count as read once it is dropped,
/// whether or not they were looked at, unless [`put_back`](Records::put_back) says otherwise.
///
/// ```
/// # use tidegate::{Address, Item, Node};
/// # let node = Node::builder().start()?;
/// # let mut words = node.partition("words").open()?;
/// # words.write(0, "tide")?;
/// # words.write(0, "gate")?;
/// # words.flush();
/// let mut gate = node.gate().channel(Address::this_node(), "words", 0).open()?;
/// let mut kept = Vec::new();
/// while kept.len() < 2 {
///     if let Some(Item::Records(records)) = gate.next()? {
///         kept.extend(records.iter().map(|record| records.keep(record)));
///     }
/// }
/// drop(gate);
/// assert_eq!(kept, ["tide", "gate"]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Records<'a> {
    iter: RecordIter<'a>,
    len: u32,
    channel: usize,
    bytes: &'a [u8],
    run: &'a Run,
    source: &'a Channel,
}

impl<'a> Records<'a> {
    /// The channel that they came from.
    #[inline]
    pub fn channel(&self) -> usize {
        self.channel
    }

    /// The number of records that are left.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether no record is left.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.iter.rest.is_empty()
    }

    /// The records that are left, without using them up.
    #[inline]
    pub fn iter(&self) -> RecordIter<'a> {
        self.iter.clone()
    }

    /// The records that are left, each with its timestamp if it has one, without using them up.
    #[inline]
    pub fn timestamped(&self) -> impl Iterator<Item = (Option<i64>, &'a [u8])> + use<'a> {
        let mut iter = self.iter();
        std::iter::from_fn(move || iter.next_framed().map(|record| (record.timestamp, record.payload)))
    }

    /// Like `next`, with the record's timestamp if it has one.
    #[inline]
    pub fn next_timestamped(&mut self) -> Option<(Option<i64>, &'a [u8])> {
        let record = self.iter.next_framed()?;
        self.len = self.len.saturating_sub(1);
        Some((record.timestamp, record.payload))
    }

    /// Keeps `record`, or any part of one of these records, for as long as the caller likes.
    ///
    /// The result points into the pool and holds that buffer. It may be dropped on any thread, and
    /// outlives the gate and the producer. Once the channel's kept records hold their allowance of
    /// buffers it is a copy instead, as aligned as the records, so keeping never stalls a channel.
    ///
    /// A local channel's allowance is its even share of half of the pool, and at least two buffers or large
    /// records. It has none while finished partitions hold more of the budget than is free. Nor has a local
    /// channel of a shared partition, or of a stored one that was being written when the channel opened.
    pub fn keep(&self, record: &[u8]) -> Bytes {
        let (all, part) = (self.bytes.as_ptr_range(), record.as_ptr_range());
        if record.is_empty() {
            return Bytes::new();
        }
        if all.start <= part.start
            && part.end <= all.end
            && let Some(whole) = self.run.kept(self.source)
        {
            return whole.slice_ref(record);
        }
        self.source.probe().count_copy(record.len());
        aligned_copy(record, self.run.alignment)
    }

    /// The records that are left, in their frames, and their alignment.
    pub(super) fn framed(&self) -> (&'a [u8], usize) {
        (self.iter.rest, self.run.alignment)
    }

    /// Keeps the first `count` records, and puts the others back.
    #[inline]
    pub(crate) fn truncate(&mut self, count: usize) {
        if count < self.len() {
            let mut others = self.iter();
            others.by_ref().take(count).for_each(drop);
            self.run.unread_bytes.store(others.rest.len(), Relaxed);
            self.run.unread_records.store(self.len - count as u32, Relaxed);
            self.iter.rest = &self.iter.rest[..self.iter.rest.len() - others.rest.len()];
            self.len = count as u32;
        }
    }

    /// Stops here. The records that are left come again, before anything newer on their channel.
    #[inline]
    pub fn put_back(self) {
        self.run.unread_bytes.store(self.run.unread_bytes() + self.iter.rest.len(), Relaxed);
        self.run.unread_records.store(self.run.unread_records() + self.len, Relaxed);
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let record = self.iter.next()?;
        self.len = self.len.saturating_sub(1);
        Some(record)
    }
}

impl<'a> IntoIterator for &Records<'a> {
    type Item = &'a [u8];
    type IntoIter = RecordIter<'a>;

    #[inline]
    fn into_iter(self) -> RecordIter<'a> {
        self.iter()
    }
}

impl fmt::Debug for Records<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records")
            .field("channel", &self.channel)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

/// The iterator of [`Records::iter`].
#[derive(Clone)]
pub struct RecordIter<'a> {
    rest: &'a [u8],
    splitter: Splitter,
    malformed: &'a AtomicBool,
}

impl<'a> RecordIter<'a> {
    #[inline(always)]
    fn next_framed(&mut self) -> Option<Framed<'a>> {
        // Do not prefetch past the run: the writer may be filling those cache lines.
        if let Some(ahead) = self.rest.get(PREFETCH_BYTES) {
            prefetch(ahead);
        }
        let Some(record) = self.splitter.split(self.rest) else {
            if !self.rest.is_empty() {
                // The gate's next call reports it.
                self.malformed.store(true, Relaxed);
            }
            return None;
        };
        self.rest = record.rest;
        Some(record)
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.next_framed().map(|record| record.payload)
    }
}

impl fmt::Debug for RecordIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordIter").finish_non_exhaustive()
    }
}
