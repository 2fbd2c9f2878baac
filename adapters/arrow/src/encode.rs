//! Turns batches into records, each as a list of buffers to write end to end.
//!
//! ```text
//! record = [schema message] dictionary message* batch message
//! ```
//!
//! A schema message starts a new IPC stream. A dictionary is sent again only when it changes.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::root_as_message;
use arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions, StreamEncoder};

use crate::trim::Trimmer;

/// The schema and the dictionaries that one subpartition's reader already has.
pub struct Encoder {
    schema: SchemaRef,
    stream: StreamEncoder,
    trimmer: Trimmer,
}

impl Encoder {
    /// Encodes `batch` as the next one after `previous`, or as the start of a new stream.
    ///
    /// The buffers share the batch's memory. The returned encoder assumes that the reader gets
    /// them, so it must be dropped if they are not written.
    pub fn encode(previous: Option<Self>, batch: &RecordBatch) -> Result<(Self, Vec<Buffer>), ArrowError> {
        let mut encoder = match previous {
            Some(encoder) if encoder.schema == *batch.schema_ref() => encoder,
            _ => Self::new(batch.schema())?,
        };
        let buffers = encoder.stream.encode(&encoder.trimmer.batch(batch)?)?;
        Ok((encoder, buffers))
    }

    fn new(schema: SchemaRef) -> Result<Self, ArrowError> {
        let stream = StreamEncoder::try_new(&schema)?;
        check_readable(&schema)?;
        Ok(Self { schema, stream, trimmer: Trimmer::default() })
    }
}

/// Arrow writes a schema of any depth, but reads only about 60 levels.
fn check_readable(schema: &Schema) -> Result<(), ArrowError> {
    let (mut dictionaries, options) = (DictionaryTracker::new(false), IpcWriteOptions::default());
    let message = IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(
        schema,
        &mut dictionaries,
        &options,
    );
    root_as_message(&message.ipc_message)
        .map(drop)
        .map_err(|fault| ArrowError::IpcError(format!("no reader would accept its schema: {fault}")))
}
