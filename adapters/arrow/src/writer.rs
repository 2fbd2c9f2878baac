//! The producer's side.

use arrow_array::RecordBatch;
use tidegate::{Finish, Partition, Record};

use crate::encode::EncodedBatch;
use crate::{Error, split_by_key};

/// Writes record batches to a partition, one record each.
///
/// The schema may change from one batch to the next. A batch that is too large for the pool still
/// arrives whole, at the price of a copy.
pub struct BatchWriter {
    partition: Partition,
}

impl BatchWriter {
    /// Takes a partition that was opened with [`ALIGNMENT_BYTES`](crate::ALIGNMENT_BYTES).
    pub fn new(partition: Partition) -> Self {
        Self { partition }
    }

    /// Writes `batch`, waiting under backpressure.
    pub fn write(&mut self, subpartition: usize, batch: &RecordBatch) -> Result<(), Error> {
        let record = EncodedBatch::new(batch).map_err(Error::Encode)?;
        Ok(self.partition.write(subpartition, Record::vectored(&record.parts()))?)
    }

    /// Writes `batch`. If the future is dropped before it is ready, the batch never arrives.
    pub async fn write_async(&mut self, subpartition: usize, batch: &RecordBatch) -> Result<(), Error> {
        let record = EncodedBatch::new(batch).map_err(Error::Encode)?;
        Ok(self.partition.write_async(subpartition, Record::vectored(&record.parts())).await?)
    }

    /// Writes each row to the owner of its key in `columns`, as [`split_by_key`] says. Every consumer learns the
    /// schema, also one that gets no row. If a subpartition fails, the others still get their rows, and the
    /// first error is returned.
    pub fn write_keyed(&mut self, batch: &RecordBatch, columns: &[&str]) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (owner, rows) in split_by_key(batch, columns, self.partition.key_groups())?.iter().enumerate() {
            outcome = outcome.and(unless_needless(rows, self.write(owner, rows)));
        }
        outcome
    }

    /// [`write_keyed`](Self::write_keyed) for a task. If the future is dropped, some owners may have their rows.
    pub async fn write_keyed_async(&mut self, batch: &RecordBatch, columns: &[&str]) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (owner, rows) in split_by_key(batch, columns, self.partition.key_groups())?.iter().enumerate() {
            outcome = outcome.and(unless_needless(rows, self.write_async(owner, rows).await));
        }
        outcome
    }

    /// The partition, for its events, flushes and metrics.
    pub fn partition_mut(&mut self) -> &mut Partition {
        &mut self.partition
    }

    /// Ends every channel, as [`Partition::finish`] does.
    pub fn finish(self) -> Finish {
        self.partition.finish()
    }
}

/// A subpartition that has ended, and owns none of the rows, fails no keyed write.
fn unless_needless(rows: &RecordBatch, written: Result<(), Error>) -> Result<(), Error> {
    match written {
        Err(Error::Channel(error)) if rows.num_rows() == 0 && error.channel().is_some() => Ok(()),
        written => written,
    }
}
