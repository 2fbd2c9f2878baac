//! What a store takes of its node's budget.

use tidegate_shm::Loan;

use super::format::CHUNK_BYTES;
use super::log::Log;
use super::staging::MIN_STAGING_BYTES;
use crate::{Compression, NodeState, Result};

/// A batch has this much for each subpartition, so that a consumer reads its runs in useful sizes.
const BATCH_BYTES_PER_SUBPARTITION: usize = 16 << 10;
const BATCH_BYTES: std::ops::RangeInclusive<usize> = 1 << 20..=16 << 20;
/// The marks, index entry and reader of one subpartition, while it is written and after that.
const WRITING_ACCOUNT_BYTES: usize = 640;
const SERVING_ACCOUNT_BYTES: usize = 80;

/// The least that a store needs, which is more while it `is_written`.
pub(crate) fn reserve(
    node: &NodeState,
    name: &str,
    subpartitions: usize,
    compression: Compression,
    is_written: bool,
) -> Result<Loan> {
    let serving_bytes = copies(compression) * CHUNK_BYTES + subpartitions * SERVING_ACCOUNT_BYTES;
    let bytes = serving_bytes + if is_written { writing_bytes(subpartitions, compression) } else { 0 };
    node.reserve_for_partition(bytes, &format!("the store of partition \"{name}\""))
}

/// Takes the part for writing off that `minimum`, and borrows for larger batches. Returns the loan for both,
/// and the size of a batch.
pub(super) fn for_writing(minimum: &Loan, log: &Log) -> (Loan, usize) {
    let (count, copies, lender) =
        (log.header.subpartitions, copies(log.header.compression), minimum.lender());
    let loan = minimum.split_off(writing_bytes(count, log.header.compression));
    let wanted_bytes = (count * BATCH_BYTES_PER_SUBPARTITION).clamp(*BATCH_BYTES.start(), *BATCH_BYTES.end());
    let more_bytes =
        copies * wanted_bytes.min(log.segment_bytes() as usize).saturating_sub(MIN_STAGING_BYTES);
    let more_bytes = more_bytes.min(lender.allowance(0, more_bytes, lender.takers_for(more_bytes)));
    let batch_bytes = MIN_STAGING_BYTES + if loan.grow(more_bytes) { more_bytes / copies } else { 0 };
    (loan, batch_bytes)
}

/// A packed chunk or batch lies beside the one that it stands for.
fn copies(compression: Compression) -> usize {
    if compression == Compression::None { 1 } else { 2 }
}

fn writing_bytes(subpartitions: usize, compression: Compression) -> usize {
    copies(compression) * MIN_STAGING_BYTES + subpartitions * WRITING_ACCOUNT_BYTES
}
