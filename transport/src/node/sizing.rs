//! How large a partition's pool is, and how it is cut into buffers.

use std::sync::Arc;

use tidegate_shm::{FlushMode, PoolConfig, SLOT_BYTES, UNIT_BYTES, Writer, max_file_bytes};

use super::budget::{Budget, Use};
use super::pool_share::{PoolCharges, PoolPlan, PoolShare, Pools, ShareRule};
use crate::{Error, ErrorExt, Result};

/// The slots of a ring that are part of the minimum.
const MIN_SLOTS: usize = 128;
/// The most that readers of format 1 accept.
pub(crate) const MAX_SLOTS: usize = 4096;
const RESERVED_SLOTS: usize = 16;
/// A ring has a slot for this much of its backlog. Each event takes one, and so does the data before it.
const BACKLOG_BYTES_PER_SLOT: usize = 1024;
/// The writer's private account of one subpartition.
const ACCOUNT_BYTES: usize = 1536;
const PAGE_BYTES: usize = 4096;
const HUGE_PAGE_BYTES: usize = 2 << 20;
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
    /// Reserves the minimum, and creates a pool that is charged for floating memory as it grows. What
    /// `pool_bytes` asks for is reserved at once, as far as it is free. So is the default size, while
    /// the node has lent less than a quarter of its floating memory.
    pub(crate) fn open(
        &self,
        budget: &Arc<Budget>,
        pools: &Arc<Pools>,
        name: &str,
        huge_pages: bool,
        mode: FlushMode,
    ) -> Result<Writer> {
        // With an overdraft, the minimum also covers one small floating buffer for each subpartition.
        let base_bytes = if self.overdraft_bytes > 0 { (self.subpartitions + 1) * UNIT_BYTES } else { 0 };
        let smallest = self.layout(0, 0);
        let minimum_bytes =
            smallest.size_bytes() + self.subpartitions * ACCOUNT_BYTES + base_bytes + PAGE_BYTES;
        let what = format!("partition \"{name}\" with {} subpartitions", self.subpartitions);
        let minimum = budget.reserve(Use::PartitionMinimum, minimum_bytes, &what)?;

        let rule = ShareRule { eighths: self.eighths(), ceiling_bytes: budget.floating_ceiling_bytes() };
        let mut plan = PoolPlan { config: smallest, base_bytes, ring_bytes: 0, reserved_bytes: 0 };
        let floating = budget.charge(Use::PartitionFloating, |free_bytes| {
            plan = self.plan(rule, free_bytes, base_bytes, huge_pages);
            plan.ring_bytes + plan.reserved_bytes
        });
        let share = PoolShare::new(budget, pools, rule, plan, PoolCharges { minimum, floating });
        let writer = Writer::with_budget(plan.config, mode, Arc::new(share))
            .map_err(|error| Error::os(format_args!("open partition \"{name}\""), &error))?;
        pools.add(writer.shared());
        Ok(writer)
    }

    /// Lays the pool out while `free_bytes` of the node's floating memory are free. A region cannot be
    /// enlarged later, so it is sized for what the partition could have on an empty node.
    fn plan(&self, rule: ShareRule, free_bytes: usize, base_bytes: usize, huge_pages: bool) -> PoolPlan {
        let (wanted_bytes, now_bytes, most_bytes) = match self.pool_bytes {
            Some(bytes) => (bytes, free_bytes, rule.ceiling_bytes),
            None => (
                self.default_pool_bytes(),
                rule.allowed_bytes(free_bytes, 0),
                rule.allowed_bytes(rule.ceiling_bytes, usize::MAX),
            ),
        };
        let fixed_bytes = self.layout(0, 0).payload_bytes() + base_bytes;
        // The region is rounded up to whole pages, and must then still be within `ulimit -f`.
        let wanted_bytes = wanted_bytes.min(max_file_bytes().saturating_sub(fixed_bytes + PAGE_BYTES));
        let slots = self.slots(wanted_bytes.min(now_bytes));
        let ring_bytes = (slots - MIN_SLOTS) * SLOT_BYTES * self.subpartitions;
        let within = |bytes: usize| wanted_bytes.min(bytes.saturating_sub(ring_bytes));
        // Huge pages are committed at once, so the region is rounded down to stay within the charge.
        let huge_pages = huge_pages && within(now_bytes) >= BASE_POOL_BYTES;
        let floating_bytes = match huge_pages {
            true => within(now_bytes) - (fixed_bytes + within(now_bytes)) % HUGE_PAGE_BYTES,
            false => within(most_bytes),
        };
        let is_reserved = huge_pages || self.pool_bytes.is_some() || free_bytes > rule.ceiling_bytes / 4 * 3;
        PoolPlan {
            config: PoolConfig { slots, huge_pages, ..self.layout(floating_bytes, base_bytes) },
            base_bytes,
            ring_bytes,
            reserved_bytes: if is_reserved { within(now_bytes) } else { 0 },
        }
    }

    fn default_pool_bytes(&self) -> usize {
        (self.subpartitions * POOL_BYTES_PER_SUBPARTITION).clamp(BASE_POOL_BYTES, LARGEST_DEFAULT_POOL_BYTES)
    }

    /// The eighths of the free floating memory that it may take. A small partition leaves most to others.
    fn eighths(&self) -> usize {
        match (self.pool_bytes, self.subpartitions) {
            (None, ..=256) => 1,
            (None, 257..=4096) => 4,
            _ => 7,
        }
    }

    fn slots(&self, floating_bytes: usize) -> usize {
        let slots = self.layout(floating_bytes, 0).backlog_bytes / BACKLOG_BYTES_PER_SLOT;
        slots.next_power_of_two().clamp(MIN_SLOTS, MAX_SLOTS)
    }

    /// Cuts `floating_bytes`, and the `base_bytes` that the minimum pays for, into buffers.
    fn layout(&self, floating_bytes: usize, base_bytes: usize) -> PoolConfig {
        // Whole buffers of the largest pool must not run out of slots.
        let least_units = (floating_bytes / (MAX_SLOTS - MIN_SLOTS)).div_ceil(UNIT_BYTES);
        let buffer_bytes =
            PoolConfig::buffer_bytes_for(floating_bytes, self.subpartitions).max(least_units * UNIT_BYTES);
        // A stalled reader may hold twice its even share, but never more than half of a shared pool.
        let backlog_buffers = match self.subpartitions {
            1 => (floating_bytes / buffer_bytes).saturating_sub(1),
            subpartitions => floating_bytes / buffer_bytes * 2 / subpartitions.max(4),
        };
        PoolConfig {
            subpartitions: self.subpartitions,
            slots: MIN_SLOTS,
            reserved_slots: RESERVED_SLOTS,
            buffer_bytes,
            buffers: (floating_bytes + base_bytes) / buffer_bytes,
            max_claim_bytes: self.max_claim_bytes,
            // Records seldom fill a buffer to its end.
            backlog_bytes: backlog_buffers.max(4) * (buffer_bytes / 4096 * 4096),
            overdraft_bytes: self.overdraft_bytes,
            alignment: self.alignment,
            huge_pages: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tidegate_shm::Target;

    use super::*;

    const DEFAULT: PoolRequest = PoolRequest {
        subpartitions: 1,
        alignment: 4,
        pool_bytes: None,
        max_claim_bytes: 65_536,
        overdraft_bytes: 0,
    };

    fn open(request: PoolRequest, budget: &Arc<Budget>, huge_pages: bool) -> Writer {
        request.open(budget, &Arc::default(), "p", huge_pages, FlushMode::Manual).unwrap()
    }

    /// What the kernel has allocated for the writer's regions.
    fn committed_bytes(writer: &Writer) -> usize {
        let [control, payload, _] = writer.shared().descriptors().map(|fd| fd.try_clone_to_owned().unwrap());
        [control, payload]
            .map(|fd| std::fs::File::from(fd).metadata().unwrap().blocks() as usize * 512)
            .iter()
            .sum()
    }

    #[test]
    fn a_partition_never_commits_more_than_it_was_charged() {
        for subpartitions in [1, 2, 7, 64, 1000] {
            for (overdraft_bytes, huge_pages) in [(0, false), (0, true), (100_000, false)] {
                let budget = Budget::new(if subpartitions > 64 { 32 << 20 } else { 256 << 20 });
                let request = PoolRequest { subpartitions, overdraft_bytes, ..DEFAULT };
                let mut writer = open(request, &budget, huge_pages);
                for (subpartition, len) in (0..subpartitions).zip([60_000, 4000].into_iter().cycle()) {
                    let _ = writer.room(subpartition);
                    while writer
                        .claim(Target::Subpartition(subpartition), len)
                        .map(|claim| claim.commit())
                        .is_ok()
                    {}
                    assert!(committed_bytes(&writer) <= budget.used_bytes(), "{request:?}");
                }
                writer.finish();
                assert!(committed_bytes(&writer) <= budget.used_bytes(), "{request:?}");
                drop(writer);
                assert_eq!(budget.used_bytes(), 0);
            }
        }
    }

    #[test]
    fn one_record_commits_one_buffer_and_the_rest_returns_at_the_end() {
        let budget = Budget::new(256 << 20);
        let mut writer = open(PoolRequest { pool_bytes: Some(32 << 20), ..DEFAULT }, &budget, false);
        writer.claim(Target::Subpartition(0), 64).unwrap().commit();
        assert!(writer.shared().capacity_bytes().min(budget.used_bytes()) > 31 << 20);
        assert!(committed_bytes(&writer) < 256 << 10);
        writer.finish();
        assert!(budget.used_bytes() < 256 << 10);
    }

    #[test]
    fn the_minimum_is_8_kib_a_subpartition_and_what_the_settings_promise() {
        for (subpartitions, overdraft_bytes, most_bytes) in
            [(1, 0, 157_184), (10_000, 0, 81_428_480), (1, 1000, 172_432), (100, 196_608, 1_804_160)]
        {
            let budget = Budget::new(256 << 20);
            let request = PoolRequest { subpartitions, overdraft_bytes, pool_bytes: Some(0), ..DEFAULT };
            let _writer = open(request, &budget, false);
            assert!(budget.used_bytes() <= most_bytes, "{request:?}: {}", budget.used_bytes());
        }
    }

    #[test]
    fn the_largest_pool_has_slots_for_all_its_buffers() {
        let config = DEFAULT.layout(2 << 30, 0);
        assert!(config.buffers + RESERVED_SLOTS < DEFAULT.slots(2 << 30));
    }
}
