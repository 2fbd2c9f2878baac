//! How large a partition's pool is, and how it is cut into buffers.

use tidegate_shm::{
    BUSY_BUFFERS, HUGE_PAGE_BYTES, MAX_SLOTS, MIN_PART_BYTES, PAGE_BYTES, SLOT_BYTES, UNIT_BYTES,
};
use tidegate_shm::{FlushMode, PoolConfig, PoolLoan, PoolTerms, Writer, max_file_bytes};

use crate::{Error, ErrorExt, NodeState, Result, limits};

/// The slots of a ring that are part of the minimum.
const MIN_SLOTS: usize = 128;
const RESERVED_SLOTS: usize = 16;
/// The writer's private account of one subpartition.
const ACCOUNT_BYTES: usize = 1536;
/// What one with subscribers takes besides, for the sums of what it has dropped.
const SHARED_ACCOUNT_BYTES: usize = 640;
/// The most by which a pool grows for the buffers that lapped subscribers hold.
const MAX_STRANDED_BYTES: usize = 1 << 30;
/// The default size of a pool: this much for each subpartition, but at least what one busy channel needs.
const POOL_BYTES_PER_SUBPARTITION: usize = 24 << 10;
pub(crate) const DEFAULT_POOL_BYTES: std::ops::RangeInclusive<usize> = 4 << 20..=64 << 20;

/// What a partition asks of the budget. `tidegate::PartitionBuilder` documents each field.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PoolRequest {
    pub subpartitions: usize,
    pub shared: bool,
    pub stored: bool,
    pub alignment: usize,
    pub pool_bytes: Option<usize>,
    pub max_claim_bytes: usize,
    pub overdraft_bytes: usize,
}

impl PoolRequest {
    /// Reserves the minimum, and creates a pool that borrows floating memory as it grows. What `pool_bytes`
    /// asks for is borrowed at once, as far as it is lent on trust.
    pub(crate) fn open(
        &self,
        node: &NodeState,
        name: &str,
        huge_pages: bool,
        mode: FlushMode,
    ) -> Result<Writer> {
        let (lender, count) = (&node.lender, self.subpartitions);
        // A pool of huge pages cannot grow around a subscriber that has stalled.
        let huge_pages = huge_pages && !self.has_subscribers();
        // With an overdraft, the minimum also covers one small floating buffer for each subpartition.
        let base_bytes = if self.overdraft_bytes > 0 { (count + 1) * UNIT_BYTES } else { 0 };
        let smallest = self.layout(0, 0);
        let account_bytes = ACCOUNT_BYTES + if self.has_subscribers() { SHARED_ACCOUNT_BYTES } else { 0 };
        let minimum_bytes = smallest.size_bytes() + count * account_bytes + base_bytes + PAGE_BYTES;
        let what = format!("partition \"{name}\" with {count} subpartitions");
        let loan = node.reserve_for_partition(minimum_bytes, &what)?;

        let default_bytes = (count * POOL_BYTES_PER_SUBPARTITION)
            .clamp(*DEFAULT_POOL_BYTES.start(), *DEFAULT_POOL_BYTES.end());
        let takers = self
            .pool_bytes
            .map_or(default_bytes / DEFAULT_POOL_BYTES.start() * 3 / 2, |bytes| lender.takers_for(bytes));
        // The region is rounded up to whole pages, and must then still be within `ulimit -f`.
        let fixed_bytes = smallest.payload_bytes() + base_bytes;
        let region_bytes = max_file_bytes().saturating_sub(fixed_bytes + PAGE_BYTES);
        // A region cannot be enlarged later, so it is laid out for what the pool could have on an empty node.
        let most_bytes = lender.allowance(lender.used_bytes(), usize::MAX, takers).min(region_bytes);
        let wanted_bytes = self.pool_bytes.unwrap_or(default_bytes).min(most_bytes);
        let now_bytes = wanted_bytes.min(lender.allowance(0, 0, takers));
        let slots =
            Some(self.slots(now_bytes)).filter(|slots| loan.grow((slots - MIN_SLOTS) * SLOT_BYTES * count));

        let is_paid = self.pool_bytes.is_some() || (huge_pages && now_bytes >= *DEFAULT_POOL_BYTES.start());
        let paid_bytes = if is_paid && loan.grow(now_bytes) { now_bytes } else { 0 };
        // Huge pages are committed at once, so the region is rounded down to stay within the charge.
        let huge_pages = huge_pages && paid_bytes >= *DEFAULT_POOL_BYTES.start();
        let floating_bytes =
            if huge_pages { paid_bytes - (fixed_bytes + paid_bytes) % HUGE_PAGE_BYTES } else { wanted_bytes };
        let mut config = PoolConfig {
            slots: slots.unwrap_or(MIN_SLOTS),
            huge_pages,
            ..self.layout(floating_bytes, base_bytes)
        };
        let size_bytes = config.buffers * config.buffer_bytes;
        let large_bytes = (lender.total_bytes() / 8 + PAGE_BYTES).min(Writer::MAX_CLAIM_BYTES);
        if !huge_pages {
            // Room to grow for large records and stranded buffers. It costs only address space.
            let stranded_bytes =
                if self.has_subscribers() { lender.total_bytes().min(MAX_STRANDED_BYTES) } else { 0 };
            config.buffers += (3 * large_bytes).max(stranded_bytes).min(region_bytes - floating_bytes)
                / config.buffer_bytes;
        }
        let terms = PoolTerms {
            wanted_bytes: size_bytes,
            base_bytes,
            paid_bytes: base_bytes + paid_bytes,
            takers,
            large_record_bytes: if self.pool_bytes.is_none() && !huge_pages { large_bytes } else { 0 },
        };
        Writer::with_loan(config, mode, PoolLoan::new(loan, terms))
            .map_err(|error| Error::os(format_args!("open partition \"{name}\""), &error))
    }

    /// Those of a stored partition are its live consumers.
    fn has_subscribers(&self) -> bool {
        self.shared || self.stored
    }

    fn slots(&self, floating_bytes: usize) -> usize {
        let slots = self.layout(floating_bytes, 0).backlog_bytes / MIN_PART_BYTES;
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
            // Their words take a quarter of a kibibyte each, and must stay well within `ulimit -f`.
            subscribers: if self.has_subscribers() {
                2 * (max_file_bytes() / 2048).clamp(1, limits::SUBSCRIBERS)
            } else {
                0
            },
            is_shared: self.shared && !self.stored,
            slots: MIN_SLOTS,
            reserved_slots: RESERVED_SLOTS,
            buffer_bytes,
            buffers: (floating_bytes + base_bytes) / buffer_bytes,
            max_claim_bytes: self.max_claim_bytes,
            // Records seldom fill a buffer to its end.
            backlog_bytes: backlog_buffers.max(BUSY_BUFFERS) * (buffer_bytes / 4096 * 4096),
            overdraft_bytes: self.overdraft_bytes,
            alignment: self.alignment,
            huge_pages: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::Arc;

    use tidegate_shm::{Lender, Target};

    use super::*;
    use crate::Config;

    const DEFAULT: PoolRequest = PoolRequest {
        subpartitions: 1,
        shared: false,
        stored: false,
        alignment: 4,
        pool_bytes: None,
        max_claim_bytes: 65_536,
        overdraft_bytes: 0,
    };

    fn open(request: PoolRequest, budget_bytes: usize, huge_pages: bool) -> (Writer, Arc<Lender>) {
        let node = NodeState::new(Config { budget_bytes, ..Config::default() }, 0, |_| Vec::new()).unwrap();
        (request.open(&node, "p", huge_pages, FlushMode::Manual).unwrap(), node.lender.clone())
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
                let budget_bytes = if subpartitions > 64 { 32 << 20 } else { 256 << 20 };
                let request = PoolRequest { subpartitions, overdraft_bytes, ..DEFAULT };
                let (mut writer, budget) = open(request, budget_bytes, huge_pages);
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
        let (mut writer, budget) =
            open(PoolRequest { pool_bytes: Some(32 << 20), ..DEFAULT }, 256 << 20, false);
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
            let request = PoolRequest { subpartitions, overdraft_bytes, pool_bytes: Some(0), ..DEFAULT };
            let (_writer, budget) = open(request, 256 << 20, false);
            assert!(budget.used_bytes() <= most_bytes, "{request:?}: {}", budget.used_bytes());
        }
    }

    #[test]
    fn the_largest_pool_has_slots_for_all_its_buffers() {
        let config = DEFAULT.layout(2 << 30, 0);
        assert!(config.buffers + RESERVED_SLOTS < DEFAULT.slots(2 << 30));
    }
}
