//! The two regions of a partition, and the header of its control region.
//!
//! ```text
//! control   word 0    magic "TGRINGS\0"
//!                1    format version
//!                2    subpartitions
//!                3    slots per ring, a power of two
//!                4    size of a floating buffer
//!                5    floating buffers that one reader may pin
//!                6    record alignment
//!                16   the writer's doorbell epoch
//!                32   each ring's flushed word, then each one's wanted word, then the rest of each (`ring/mod.rs`)
//!                     then, if it is shared, 32 words for each subscriber, up to the region's end
//! payload   buffers, which only slots name (`buffer/pool.rs`); readers cannot write it
//! ```

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::buffer::pool;
use crate::buffer::region::{HUGE_PAGE_BYTES, PAGE_BYTES, Region, Words};
use crate::header::{check_header, write_header};
use crate::ring::{CANCELLED, Ring, SUBSCRIBER_WANTED, SUBSCRIBER_WORDS, Slot};
use crate::word::Word;
use crate::{Corrupt, DATA, Doorbell, PoolConfig};

const MAGIC: &[u8; 8] = b"TGRINGS\0";
const FIELDS: usize = 2;
const EPOCH: usize = 16;
const RINGS: usize = 32;
/// The most slots of a ring that readers accept.
pub const MAX_SLOTS: usize = 4096;
/// Processors fetch cache lines in pairs, which are this many words.
const LINE_PAIR: usize = 16;

/// The distance between the flushed words of two rings, and the size of all of them. A few rings have a
/// pair of cache lines each, so that their readers do not disturb each other. Many lie side by side, as the
/// timer and their reader go through all of them.
fn flushed_layout(subpartitions: usize) -> (usize, usize) {
    let stride = if subpartitions <= 64 { LINE_PAIR } else { 1 };
    (stride, (subpartitions * stride).next_multiple_of(LINE_PAIR))
}

fn control_words(subpartitions: usize, slots: usize) -> usize {
    RINGS + 2 * flushed_layout(subpartitions).1 + subpartitions * Ring::word_count(slots)
}

impl PoolConfig {
    fn control_words(&self) -> usize {
        control_words(self.subpartitions, self.slots)
    }

    /// The size of the payload region, in whole pages.
    pub fn payload_bytes(&self) -> usize {
        let page_bytes = if self.huge_pages { HUGE_PAGE_BYTES } else { PAGE_BYTES };
        pool::size_bytes(self).next_multiple_of(page_bytes)
    }

    /// The shared memory that a writer of this config can come to use.
    pub fn size_bytes(&self) -> usize {
        self.payload_bytes() + (self.control_words() * 8).next_multiple_of(PAGE_BYTES)
    }
}

/// Names one reader of a partition to another process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReaderId {
    /// The subpartition that it reads.
    pub subpartition: u32,
    /// If that is shared: the place of its own words.
    pub subscriber: Option<u32>,
}

/// A writer's regions, as mapped in this process.
pub struct Memory {
    control: Arc<Words>,
    pub(crate) payload: Region,
    pub(crate) doorbell: Arc<Doorbell>,
    pub(crate) buffer_bytes: usize,
    pub(crate) pin_buffers: usize,
    subpartitions: usize,
    slots: usize,
    alignment: usize,
}

impl Memory {
    /// A reader may pin `pin_buffers` of the floating buffers.
    pub(crate) fn create(config: &PoolConfig, pin_buffers: usize) -> io::Result<(Self, [OwnedFd; 2])> {
        assert!(config.payload_bytes() <= u32::MAX as usize, "offsets have 32 bits");
        let (control, control_fd) =
            Words::create(config.control_words(), config.subscribers * SUBSCRIBER_WORDS)?;
        let (payload, payload_fd) = Region::create_payload(config.payload_bytes(), config.huge_pages)?;
        write_header(&control, MAGIC);
        let fields = [config.subpartitions, config.slots, config.buffer_bytes, pin_buffers, config.alignment];
        for (word, field) in control[FIELDS..].iter().zip(fields) {
            word.store(field as u64, Relaxed);
        }
        let control = Arc::new(control);
        let doorbell = Doorbell::new(Word::new(&control, EPOCH))?;
        Ok((Self::checked(control, payload, doorbell)?, [control_fd, payload_fd]))
    }

    /// Maps the regions of a writer in another process.
    pub fn attach([control, payload, doorbell]: [OwnedFd; 3]) -> io::Result<Self> {
        let control = Arc::new(Words::attach(&control)?);
        check_header(&control, MAGIC, RINGS)?;
        let doorbell = Doorbell::attach(Word::new(&control, EPOCH), doorbell)?;
        Ok(Self::checked(control, Region::attach(&payload, false)?, doorbell)?)
    }

    fn checked(control: Arc<Words>, payload: Region, doorbell: Doorbell) -> Result<Self, Corrupt> {
        let [subpartitions, slots, buffer_bytes, pin_buffers, alignment] =
            std::array::from_fn(|field| control[FIELDS + field].load(Relaxed));
        let is_valid = slots.is_power_of_two()
            && slots <= MAX_SLOTS as u64
            && subpartitions <= u32::MAX.into()
            && control_words(subpartitions as usize, slots as usize) <= control.len()
            && (1..=u64::from(u32::MAX)).contains(&buffer_bytes)
            && alignment.is_power_of_two()
            && (4..=64).contains(&alignment);
        if !is_valid {
            return Err(Corrupt("a partition's header does not fit its region"));
        }
        Ok(Self {
            control,
            payload,
            doorbell: Arc::new(doorbell),
            buffer_bytes: buffer_bytes as usize,
            pin_buffers: pin_buffers as usize,
            subpartitions: subpartitions as usize,
            slots: slots as usize,
            alignment: alignment as usize,
        })
    }

    pub(crate) fn ring(&self, subpartition: usize) -> Option<Ring> {
        let (count, (stride, flushed_words)) =
            (Ring::word_count(self.slots), flushed_layout(self.subpartitions));
        let word = |start| Word::new(&self.control, start + subpartition * stride);
        let rest = || self.control.part(RINGS + 2 * flushed_words + subpartition * count, count);
        (subpartition < self.subpartitions)
            .then(|| Ring::new(word(RINGS), word(RINGS + flushed_words), rest()))
    }

    /// Where in the control region the words of the subscriber at `place` lie.
    pub(crate) fn subscriber_words(&self, place: usize) -> Range<usize> {
        let start = control_words(self.subpartitions, self.slots) + place * SUBSCRIBER_WORDS;
        start..start + SUBSCRIBER_WORDS
    }

    /// `subpartition`'s ring, as the subscriber at `place` has it.
    pub(crate) fn subscriber_ring(&self, subpartition: usize, place: usize) -> Option<Ring> {
        let words = Some(self.subscriber_words(place)).filter(|words| words.end <= self.control.len())?;
        let wanted = Word::new(&self.control, words.start + SUBSCRIBER_WANTED);
        Some(self.ring(subpartition)?.of_subscriber(wanted, self.control.part(words.start, words.len())))
    }

    pub(crate) fn ring_of(&self, ReaderId { subpartition, subscriber }: ReaderId) -> Option<Ring> {
        match subscriber {
            Some(place) => self.subscriber_ring(subpartition as usize, place as usize),
            None => self.ring(subpartition as usize),
        }
    }

    /// The bytes of the pool that `slot` names.
    #[inline]
    pub(crate) fn range_of(&self, slot: Slot) -> Result<Range<usize>, Corrupt> {
        // An event without a body has a value in place of an offset.
        let offset = if slot.tag != DATA && slot.len == 0 { 0 } else { slot.value as u32 as usize };
        if offset + slot.len as usize > self.payload.len() {
            return Err(Corrupt("a slot points outside the pool"));
        }
        if slot.tag == DATA && !offset.is_multiple_of(self.alignment) {
            return Err(Corrupt("a slot is empty or misaligned"));
        }
        Ok(offset..offset + slot.len as usize)
    }

    /// The alignment that the writer declared.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// Tells the writer that `reader` has cancelled. The buffers that it holds stay valid.
    pub fn cancel(&self, reader: ReaderId) {
        if let Some(ring) = self.ring_of(reader) {
            ring.add_state(CANCELLED);
            self.doorbell.ring();
        }
    }
}
