//! Turns batches into the pieces of their records.
//!
//! ```text
//! record = [schema message] dictionary message* batch message
//! ```
//!
//! A schema message starts a new IPC stream. A dictionary is sent again only when it changes.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamEncoder;

use crate::views;

/// What one subpartition's reader has been told: a schema and its dictionaries.
pub(crate) struct Encoder {
    schema: SchemaRef,
    stream: StreamEncoder,
}

impl Encoder {
    /// Encodes `batch` as the next one after `previous`, or as the start of a new stream.
    ///
    /// The pieces share the batch's memory. The encoder that comes back with them is good only
    /// if the reader gets them.
    pub(crate) fn encode(
        previous: Option<Self>,
        batch: &RecordBatch,
    ) -> Result<(Self, Vec<Buffer>), ArrowError> {
        let mut encoder = match previous {
            Some(encoder) if encoder.schema == *batch.schema_ref() => encoder,
            _ => Self { schema: batch.schema(), stream: StreamEncoder::try_new(batch.schema_ref())? },
        };
        let pieces = encoder.stream.encode(&views::compact(batch)?)?;
        Ok((encoder, pieces))
    }
}
