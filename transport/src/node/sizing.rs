//! How large a partition's pool is, and how it is cut into buffers.

use std::sync::Arc;

use tidegate_shm::PoolConfig;

use crate::node::budget::Use;
use crate::{Budget, Charge, Result};

const SLOTS: usize = 128;
const RESERVED_SLOTS: usize = 16;
/// The writer's private account of one subpartition.
const LEDGER_BYTES: usize = SLOTS * 12;
const SMALLEST_BUFFER_BYTES: usize = 4 << 10;
/// Added to each buffer. It makes room for the headers of power-of-two payloads, and as an odd
/// number of cache lines it keeps the buffers of many channels out of each other's cache sets.
const STAGGER_BYTES: usize = 5 * 64;
/// About what one busy channel needs in flight.
const BASE_POOL_BYTES: usize = 4 << 20;
const POOL_BYTES_PER_SUBPARTITION: usize = 24 << 10;
const LARGEST_DEFAULT_POOL_BYTES: usize = 64 << 20;

/// What a partition asks of the budget. `tidegate::PartitionBuilder` documents each field.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PoolRequest {
    pub subpartitions: usize,
    pub alignment: usize,
    pub pool_bytes: Option<usize>,
    pub max_claim_bytes: usize,
    pub overdraft_bytes: usize,
}

impl PoolRequest {
    /// Reserves the minimum, takes what floating memory can be had, and shapes the two.
    pub(crate) fn grant(
        &self,
        budget: &Arc<Budget>,
        name: &str,
        huge_pages: bool,
    ) -> Result<(PoolConfig, [Charge; 2])> {
        let mut config = PoolConfig {
            subpartitions: self.subpartitions,
            slots: SLOTS,
            reserved_slots: RESERVED_SLOTS,
            buffer_bytes: SMALLEST_BUFFER_BYTES + STAGGER_BYTES,
            buffers: 0,
            max_claim_bytes: self.max_claim_bytes,
            backlog_bytes: 0,
            overdraft_bytes: self.overdraft_bytes,
            alignment: self.alignment,
            huge_pages: false,
        };
        // An overdraft is a promise, so a buffer for each subpartition to have open is part of the minimum.
        let promised_bytes = match self.overdraft_bytes {
            0 => 0,
            _ => (self.subpartitions + 1) * config.buffer_bytes,
        };
        let minimum_bytes = config.size_bytes() + self.subpartitions * LEDGER_BYTES + promised_bytes + 4096;
        let what = format!("partition \"{name}\" with {} subpartitions", self.subpartitions);
        let minimum = budget.reserve(Use::PartitionMinimum, minimum_bytes, &what)?;
        let floating = budget.charge(Use::PartitionFloating, |free_bytes| match self.pool_bytes {
            Some(bytes) => bytes,
            // Leave most of the rest to the partitions that open later.
            None => {
                let wanted_bytes = (self.subpartitions * POOL_BYTES_PER_SUBPARTITION)
                    .clamp(BASE_POOL_BYTES, LARGEST_DEFAULT_POOL_BYTES);
                let eighths = match self.subpartitions {
                    ..=256 => 1,
                    257..=4096 => 4,
                    _ => 7,
                };
                wanted_bytes.min(free_bytes / 8 * eighths)
            }
        });

        let mut pool_bytes = floating.bytes() + promised_bytes;
        // Rounding up to whole huge pages must stay within what was charged.
        if huge_pages && floating.bytes() >= BASE_POOL_BYTES {
            pool_bytes -= (config.payload_bytes() + pool_bytes) % (2 << 20);
            config.huge_pages = true;
        }
        config.buffer_bytes = PoolConfig::buffer_bytes_for(floating.bytes(), self.subpartitions);
        config.buffers = pool_bytes / config.buffer_bytes;
        // A stalled reader may hold twice its even share, but never more than half of a shared pool.
        let subpartition_buffers = match self.subpartitions {
            1 => (floating.bytes() / config.buffer_bytes).saturating_sub(1),
            subpartitions => floating.bytes() / config.buffer_bytes * 2 / subpartitions.max(4),
        };
        config.backlog_bytes = subpartition_buffers.max(4) * (config.buffer_bytes / 4096 * 4096);
        Ok((config, [minimum, floating]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_never_allocates_more_than_it_was_charged() {
        for subpartitions in [1, 2, 7, 64, 1000, 10_000] {
            for (overdraft_bytes, huge_pages) in [(0, false), (0, true), (100_000, false)] {
                let budget = Budget::new(512 << 20);
                let request = PoolRequest {
                    subpartitions,
                    alignment: 4,
                    pool_bytes: None,
                    max_claim_bytes: 65_536,
                    overdraft_bytes,
                };
                let (config, _charges) = request.grant(&budget, "p", huge_pages).unwrap();
                assert!(config.size_bytes() <= budget.used_bytes(), "{config:?}");
            }
        }
    }

    #[test]
    fn a_channel_adds_at_most_8_kib_to_the_minimum() {
        let minimum_bytes = |subpartitions| {
            let request = PoolRequest {
                subpartitions,
                alignment: 4,
                pool_bytes: Some(0),
                max_claim_bytes: 64,
                overdraft_bytes: 0,
            };
            request.grant(&Budget::new(256 << 20), "p", false).unwrap().1[0].bytes()
        };
        assert!(minimum_bytes(10_000) - minimum_bytes(1) <= 9_999 * 8192);
    }
}
