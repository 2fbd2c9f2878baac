//! The sizes and counts from which a partition's pool and rings are laid out.

/// The dimensions of a writer's memory.
#[derive(Clone, Copy, Debug)]
pub struct PoolConfig {
    /// The number of subpartitions.
    pub subpartitions: usize,
    /// Slots in each ring, a power of two.
    pub slots: usize,
    /// Slots that data leaves free for events.
    pub reserved_slots: usize,
    /// The size of a floating buffer, a multiple of 64.
    pub buffer_bytes: usize,
    /// The number of floating buffers.
    pub buffers: usize,
    /// The largest claim that is sure to succeed once readers catch up.
    pub max_claim_bytes: usize,
    /// Sealed bytes at which a subpartition has no more room.
    pub backlog_bytes: usize,
    /// What a subpartition may still write after that.
    pub overdraft_bytes: usize,
    /// Passed on to readers. Buffers start at multiples of 64, so any power of two up to that works.
    pub alignment: usize,
    /// Whether to try for huge pages.
    pub huge_pages: bool,
}
