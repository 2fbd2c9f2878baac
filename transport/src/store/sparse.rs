//! Which small batches hold which subpartitions, in memory.
//!
//! A log that was written slowly has many batches, each with few of its subpartitions. Without this index
//! every consumer would look into every batch. It is filled as consumers come to the batches, for as long as
//! the budget lends it memory.

use std::collections::BTreeMap;

use tidegate_shm::Loan;

use super::format::{BATCH_HEADER_BYTES, BatchHeader, ENTRY_BYTES, Location};
use super::log::{INDEX_READ_BYTES, Log, entry_location};
use crate::{Result, limits};

/// A batch is indexed if it holds at most one in this many subpartitions.
const SPARSENESS: usize = 16;
/// A stretch ends at the batch that takes it to this many runs, so that reading one takes milliseconds.
const STRETCH_RUNS: usize = 4096;
/// The most that a stretch takes.
const STRETCH_BYTES: usize = Stretch::size_for(STRETCH_RUNS + limits::SUBPARTITIONS / SPARSENESS);

/// Adjacent batches of one segment.
struct Stretch {
    /// The offset after the last.
    end: u64,
    /// Each run's subpartition, and the distance of its batch from the first.
    runs: Vec<(u32, u32)>,
}

impl Stretch {
    const fn size_for(runs: usize) -> usize {
        2 * size_of::<(Location, Self)>() + runs * size_of::<(u32, u32)>()
    }
}

#[derive(Default)]
pub(super) struct SparseIndex {
    /// By their first batches.
    stretches: BTreeMap<Location, Stretch>,
    size_bytes: usize,
    loan: Option<Loan>,
}

impl SparseIndex {
    pub(super) fn new(loan: Loan) -> Self {
        Self { loan: Some(loan), ..Self::default() }
    }

    /// If a stretch has the batch at `at`: the offset of its next batch with `subpartition`, or else its end.
    fn find(&self, at: Location, subpartition: usize) -> Option<u64> {
        let (start, stretch) = self.stretches.range(..=at).next_back()?;
        (start.segment == at.segment && at.offset < stretch.end).then(|| {
            let from = (subpartition as u32, u32::try_from(at.offset - start.offset).unwrap_or(u32::MAX));
            let run = stretch.runs.get(stretch.runs.partition_point(|run| *run < from));
            run.filter(|run| run.0 == from.0).map_or(stretch.end, |run| start.offset + u64::from(run.1))
        })
    }

    /// Whether a stretch starts at `at`.
    fn has(&self, at: Location) -> bool {
        self.stretches.contains_key(&at)
    }

    /// Forgets the segments before `oldest`, and borrows room for one more stretch. False if there is none.
    fn make_room(&mut self, oldest: u64) -> bool {
        while let Some(freed) = self.stretches.first_entry().filter(|first| first.key().segment < oldest) {
            self.size_bytes -= Stretch::size_for(freed.remove().runs.len());
        }
        let bytes = self.size_bytes + STRETCH_BYTES;
        let lends =
            |loan: &Loan| bytes <= loan.lender().allowance(loan.bytes(), bytes, 1) && loan.resize(bytes);
        self.loan.as_ref().is_some_and(lends)
    }

    fn insert(&mut self, start: Location, mut stretch: Stretch) {
        stretch.runs.sort_unstable();
        stretch.runs.shrink_to_fit();
        self.size_bytes += Stretch::size_for(stretch.runs.len());
        self.stretches.insert(start, stretch);
    }
}

/// The offset of the batch at `at` or a later one. None of those in between holds `subpartition`.
pub(super) fn next_batch_with(log: &mut Log, at: Location, subpartition: usize) -> u64 {
    if let Some(offset) = log.sparse.find(at, subpartition) {
        return offset;
    }
    let most_entries = log.header.subpartitions / SPARSENESS;
    let is_sparse = |batch: &BatchHeader| (1..=most_entries).contains(&batch.entries);
    if !log.batch(at).is_ok_and(|batch| is_sparse(&batch))
        || !log.sparse.make_room(log.segments.oldest().number)
    {
        return at.offset;
    }
    let (mut next, mut runs) = (at, Vec::new());
    // Damage only ends the stretch. The cursor that comes to it reports it.
    while runs.len() < STRETCH_RUNS
        && !log.sparse.has(next)
        && let Ok(distance) = u32::try_from(next.offset - at.offset)
        && log.read(next, BATCH_HEADER_BYTES, next.offset + INDEX_READ_BYTES).is_ok()
        && let Some(batch) = log.batch(next).ok().filter(is_sparse)
        && log.read(entry_location(next, 0), batch.entries * ENTRY_BYTES, 0).is_ok()
        && log.check_range(next.segment, next.offset..next.offset + batch.len).is_ok()
        && let Ok(entries) =
            Result::<Vec<_>>::from_iter((0..batch.entries).map(|index| log.entry(next, batch, index)))
    {
        runs.extend(entries.iter().map(|entry| (entry.subpartition, distance)));
        next.offset += batch.len;
    }
    if next > at {
        log.sparse.insert(at, Stretch { end: next.offset, runs });
    }
    log.sparse.find(at, subpartition).unwrap_or(at.offset)
}
