//! Turns a batch into a record, which is a whole IPC stream.
//!
//! ```text
//! record = schema message, dictionary message*, batch message, end-of-stream marker
//! ```
//!
//! No record relies on an earlier one. A writer cannot know where its reader will start, or whether a relay will
//! merge its records with another writer's. Nor can it tell that a dictionary is unchanged from its address, as
//! the owner may have refilled the memory.

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::root_as_message;
use arrow_ipc::writer::StreamEncoder;
use arrow_schema::ArrowError;

use crate::trim;

/// A batch as one record. It shares the batch's memory.
pub struct EncodedBatch(Vec<Buffer>);

impl EncodedBatch {
    /// Fails for a type that Arrow's IPC format cannot hold.
    pub fn new(batch: &RecordBatch) -> Result<Self, ArrowError> {
        let mut stream = StreamEncoder::try_new(batch.schema_ref())?;
        let mut buffers = stream.encode(&trim::batch(batch)?)?;
        buffers.extend(stream.finish()?);
        // Arrow writes a schema of any depth, but reads only about 60 levels. The schema follows its length.
        root_as_message(&buffers[1])
            .map_err(|fault| ArrowError::IpcError(format!("no reader would accept its schema: {fault}")))?;
        Ok(Self(buffers))
    }

    /// The record's bytes, for [`Record::vectored`](tidegate::Record::vectored).
    pub fn parts(&self) -> Vec<&[u8]> {
        self.0.iter().map(Buffer::as_slice).collect()
    }
}
