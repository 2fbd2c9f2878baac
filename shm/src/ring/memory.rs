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
//!                32   one ring per subpartition (`ring/mod.rs`)
//! payload   buffers, which only slots name (`buffer/pool.rs`); readers cannot write it
//! ```

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::buffer::pool;
use crate::buffer::region::{HUGE_PAGE_BYTES, PAGE_BYTES, Region, Words};
use crate::header::{check_header, write_header};
use crate::ring::{CANCELLED, Ring};
use crate::{Corrupt, Doorbell, PoolConfig};

const MAGIC: &[u8; 8] = b"TGRINGS\0";
const FIELDS: usize = 2;
const EPOCH: usize = 16;
const RINGS: usize = 32;
const MAX_SLOTS: u64 = 4096;

impl PoolConfig {
    fn control_words(&self) -> usize {
        RINGS + self.subpartitions * Ring::word_count(self.slots)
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

/// A writer's regions, as mapped in this process.
pub struct Memory {
    control: Words,
    pub(crate) payload: Region,
    pub(crate) doorbell: Arc<Doorbell>,
    pub(crate) buffer_bytes: usize,
    pub(crate) pin_buffers: usize,
    subpartitions: usize,
    slots: usize,
    alignment: usize,
}

impl Memory {
    /// `limit_bytes` is the floating memory that the budget allows at the start.
    pub(crate) fn create(config: &PoolConfig, limit_bytes: usize) -> io::Result<(Self, [OwnedFd; 2])> {
        assert!(config.payload_bytes() <= u32::MAX as usize, "offsets have 32 bits");
        let (control, control_fd) = Words::create(config.control_words())?;
        let (payload, payload_fd) = Region::create_payload(config.payload_bytes(), config.huge_pages)?;
        write_header(&control, MAGIC);
        // Half of the floating buffers, shared out evenly.
        let buffers = config.buffers.min(limit_bytes / config.buffer_bytes_within(limit_bytes));
        let pin_buffers = (buffers / 2 / config.subpartitions).max(1);
        let fields = [config.subpartitions, config.slots, config.buffer_bytes, pin_buffers, config.alignment];
        for (word, field) in control[FIELDS..].iter().zip(fields) {
            word.store(field as u64, Relaxed);
        }
        let doorbell = Doorbell::new(control.part(EPOCH, 1))?;
        Ok((Self::checked(control, payload, doorbell)?, [control_fd, payload_fd]))
    }

    /// Maps the regions of a writer in another process.
    pub fn attach([control, payload, doorbell]: [OwnedFd; 3]) -> io::Result<Self> {
        let control = Words::attach(&control)?;
        check_header(&control, MAGIC, RINGS)?;
        let doorbell = Doorbell::attach(control.part(EPOCH, 1), doorbell)?;
        Ok(Self::checked(control, Region::attach(&payload, false)?, doorbell)?)
    }

    fn checked(control: Words, payload: Region, doorbell: Doorbell) -> Result<Self, Corrupt> {
        let [subpartitions, slots, buffer_bytes, pin_buffers, alignment] =
            std::array::from_fn(|field| control[FIELDS + field].load(Relaxed));
        let is_valid = slots.is_power_of_two()
            && slots <= MAX_SLOTS
            && subpartitions <= ((control.len() - RINGS) / Ring::word_count(slots as usize)) as u64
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
        let count = Ring::word_count(self.slots);
        (subpartition < self.subpartitions)
            .then(|| Ring::new(self.control.part(RINGS + subpartition * count, count)))
    }

    /// The alignment that the writer declared.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// Tells the writer that `subpartition`'s reader has cancelled. The buffers that it holds stay valid.
    pub fn cancel(&self, subpartition: usize) {
        if let Some(ring) = self.ring(subpartition) {
            ring.add_state(CANCELLED);
            self.doorbell.ring();
        }
    }
}
