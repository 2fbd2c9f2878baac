//! The sizes and counts from which a partition's pool and rings are laid out.

/// The smallest floating buffer. It holds 4 KiB of payload with its headers, and as an odd number of
/// cache lines it keeps the buffers of many subpartitions out of each other's cache sets.
pub const UNIT_BYTES: usize = 4096 + 5 * 64;
/// The largest, unless a record needs more or a pool is too large for its rings.
pub const LARGEST_BUFFER_BYTES: usize = 30 * UNIT_BYTES;
/// A backlog or a window holds at least this many buffers, so that its writer and its reader work in parallel.
pub const BUSY_BUFFERS: usize = 4;
/// The smallest part of a spanning record, other than its last. Each part takes a slot, so a ring has a slot for
/// this much of its backlog.
pub const MIN_PART_BYTES: usize = 1024;

/// The dimensions of a writer's memory.
#[derive(Clone, Copy, Debug)]
pub struct PoolConfig {
    /// The number of subpartitions.
    pub subpartitions: usize,
    /// How many subscribers all of them may have together.
    pub subscribers: usize,
    /// They have only subscribers, and keep what they have carried until the room is needed. Otherwise each
    /// has one reader of its own, and keeps only what that reader or a subscriber has not released.
    pub is_shared: bool,
    /// Slots in each ring, a power of two.
    pub slots: usize,
    /// Slots that data leaves free for events.
    pub reserved_slots: usize,
    /// The size of a floating buffer, a multiple of 64. Buffers are smaller while the budget is short.
    pub buffer_bytes: usize,
    /// The floating buffers that the region has room for.
    pub buffers: usize,
    /// The largest claim that is sure to succeed once readers catch up.
    pub max_claim_bytes: usize,
    /// The backlog limit: a subpartition has no more room once this many sealed bytes wait for its reader.
    pub backlog_bytes: usize,
    /// What a subpartition may write past that limit, once it was told that it has room.
    pub overdraft_bytes: usize,
    /// The alignment of records. Buffers start at multiples of 64, so any power of two up to that works.
    pub alignment: usize,
    /// Whether to try for huge pages.
    pub huge_pages: bool,
}

impl PoolConfig {
    #[cfg(all(test, not(loom)))]
    pub(crate) const SMALL: Self = Self {
        subpartitions: 2,
        subscribers: 0,
        is_shared: false,
        slots: 8,
        reserved_slots: 2,
        buffer_bytes: 4096,
        buffers: 1,
        max_claim_bytes: 8192,
        backlog_bytes: 1,
        overdraft_bytes: 0,
        alignment: 4,
        huge_pages: false,
    };

    /// The size of buffer that suits `floating_bytes`, from 4 KiB to 128 KiB: each subpartition
    /// should be able to fill one while its reader has another.
    pub fn buffer_bytes_for(floating_bytes: usize, subpartitions: usize) -> usize {
        let doublings = (floating_bytes / (2 * subpartitions).max(8) / 4096).clamp(1, 32).ilog2();
        // A multiple of four units would put the starts of all buffers into a few cache sets.
        [1, 2, 3, 7, 15, 30][doublings as usize] * UNIT_BYTES
    }

    /// The size of the units that floating memory is cut into, and their number.
    pub(crate) fn floating_units(&self) -> (usize, usize) {
        let unit_bytes = self.buffer_bytes.min(UNIT_BYTES);
        (unit_bytes, self.buffers * self.buffer_bytes.div_ceil(unit_bytes))
    }

    /// Whether there are so many that what the writer knows of each does not stay in its cache.
    pub(crate) fn has_many_subpartitions(&self) -> bool {
        self.subpartitions > 256
    }
}
