//! The producer's side.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use tidegate::{Finish, Partition, Record};

use crate::Error;
use crate::encode::Encoder;

/// Writes record batches to a partition, one record each.
///
/// The schema may change from one batch to the next. A batch that is too large for the pool still
/// arrives whole, at the price of a copy.
pub struct BatchWriter {
    partition: Partition,
    /// An encoder is out of this map while its record is being written. So after a write that
    /// failed or was dropped, the next one sends its schema and dictionaries afresh.
    encoders: HashMap<usize, Encoder>,
}

impl BatchWriter {
    /// Takes a partition that was opened with [`ALIGNMENT_BYTES`](crate::ALIGNMENT_BYTES).
    pub fn new(partition: Partition) -> Self {
        Self { partition, encoders: HashMap::new() }
    }

    /// Writes `batch`, waiting under backpressure.
    pub fn write(&mut self, subpartition: usize, batch: &RecordBatch) -> Result<(), Error> {
        let (encoder, buffers) = self.encode(subpartition, batch)?;
        self.partition.write(subpartition, Record::vectored(&slices(&buffers)))?;
        self.encoders.insert(subpartition, encoder);
        Ok(())
    }

    /// Writes `batch`. If the future is dropped before it is ready, the batch never arrives.
    pub async fn write_async(&mut self, subpartition: usize, batch: &RecordBatch) -> Result<(), Error> {
        let (encoder, buffers) = self.encode(subpartition, batch)?;
        self.partition.write_async(subpartition, Record::vectored(&slices(&buffers))).await?;
        self.encoders.insert(subpartition, encoder);
        Ok(())
    }

    /// The partition, for its events, flushes and metrics.
    pub fn partition_mut(&mut self) -> &mut Partition {
        &mut self.partition
    }

    /// Ends every channel, as [`Partition::finish`] does.
    pub fn finish(self) -> Finish {
        self.partition.finish()
    }

    fn encode(&mut self, subpartition: usize, batch: &RecordBatch) -> Result<(Encoder, Vec<Buffer>), Error> {
        Encoder::encode(self.encoders.remove(&subpartition), batch).map_err(Error::Encode)
    }
}

fn slices(buffers: &[Buffer]) -> Vec<&[u8]> {
    buffers.iter().map(Buffer::as_slice).collect()
}
