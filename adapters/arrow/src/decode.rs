//! Turns records back into batches whose arrays point into them. `encode.rs` has the layout.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{Message, root_as_message};

use crate::views;

const CONTINUATION_MARKER: [u8; 4] = [0xff; 4];

/// Decodes one channel's records.
#[derive(Default)]
pub struct Decoder {
    stream: Option<IpcStream>,
}

/// The current schema, and the dictionaries that have arrived since.
struct IpcStream {
    schema: SchemaRef,
    binary_schema: SchemaRef,
    dictionaries: HashMap<i64, ArrayRef>,
}

impl Decoder {
    /// Checks every offset, key and string of `record`, and copies none of them.
    pub fn decode(&mut self, record: &Buffer) -> Result<RecordBatch, ArrowError> {
        // Arrow answers some malformed messages with a panic.
        catch_unwind(AssertUnwindSafe(|| self.decode_messages(record)))
            .unwrap_or_else(|_| Err(malformed("a message contradicts itself or its schema")))
    }

    fn decode_messages(&mut self, record: &Buffer) -> Result<RecordBatch, ArrowError> {
        let mut offset = 0;
        loop {
            let (message, body) = next_message(record, &mut offset)?;
            if let Some(schema) = message.header_as_schema() {
                let schema = Arc::new(fb_to_schema(schema));
                self.stream = Some(IpcStream {
                    binary_schema: views::strings_as_binary(&schema),
                    schema,
                    dictionaries: HashMap::new(),
                });
                continue;
            }
            let Some(stream) = &mut self.stream else {
                return Err(malformed("the first message is not a schema"));
            };
            let version = message.version();
            if let Some(dictionary) = message.header_as_dictionary_batch() {
                let known = &mut stream.dictionaries;
                read_dictionary(&body, dictionary, &stream.schema, known, &version)?;
                continue;
            }
            let Some(batch) = message.header_as_record_batch() else {
                return Err(malformed("a message is no schema, dictionary or batch"));
            };
            if offset != record.len() {
                return Err(malformed("the record goes on after its batch"));
            }
            let schema = Arc::clone(&stream.binary_schema);
            let batch = read_record_batch(&body, batch, schema, &stream.dictionaries, None, &version)?;
            return views::restore_strings(&batch, &stream.schema);
        }
    }
}

/// Reads the message at `offset` and moves `offset` past its body.
fn next_message<'a>(record: &'a Buffer, offset: &mut usize) -> Result<(Message<'a>, Buffer), ArrowError> {
    let cut_short = || malformed("the record ends before its batch does");
    let rest = &record[*offset..];
    let (marker, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    if *marker != CONTINUATION_MARKER {
        return Err(malformed("a message lacks the IPC continuation marker"));
    }
    let (header_bytes, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    let header_bytes = u32::from_le_bytes(*header_bytes) as usize;
    let (header, rest) = rest.split_at_checked(header_bytes).ok_or_else(cut_short)?;
    let message = root_as_message(header).map_err(|error| malformed(&error.to_string()))?;
    let body_bytes = usize::try_from(message.bodyLength())
        .ok()
        .filter(|&body_bytes| body_bytes <= rest.len())
        .ok_or_else(cut_short)?;
    let body_offset = record.len() - rest.len();
    *offset = body_offset + body_bytes;
    Ok((message, record.slice_with_length(body_offset, body_bytes)))
}

fn malformed(what: &str) -> ArrowError {
    ArrowError::IpcError(what.to_owned())
}
