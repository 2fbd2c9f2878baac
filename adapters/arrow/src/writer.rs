//! The producer's side.

use arrow::array::RecordBatch;
use tidegate::{Finish, Partition, Record};

use crate::Error;
use crate::encode::EncodedBatch;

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

    /// The partition, for its events, flushes and metrics.
    pub fn partition_mut(&mut self) -> &mut Partition {
        &mut self.partition
    }

    /// Ends every channel, as [`Partition::finish`] does.
    pub fn finish(self) -> Finish {
        self.partition.finish()
    }
}
