//! Turns records back into batches whose arrays point into them. `encode.rs` has the layout.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::convert::fb_to_schema;
use arrow_ipc::reader::{read_dictionary, read_record_batch};
use arrow_ipc::{Message, root_as_message};
use arrow_schema::{ArrowError, SchemaRef};

use crate::views;

const CONTINUATION_MARKER: [u8; 4] = [0xff; 4];
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// Decodes one channel's records.
#[derive(Default)]
pub struct Decoder {
    /// The last schema. Most records repeat it, and comparing its bytes costs less than parsing them.
    last_schema: Option<Arc<ParsedSchema>>,
    /// The stream of the last record that had no end-of-stream marker. Version 0.1.0 stored such records, and
    /// left out a schema or a dictionary that an earlier one had.
    open_stream: Option<IpcStream>,
}

struct ParsedSchema {
    /// A copy, so that it holds no buffer of the pool.
    message: Vec<u8>,
    schema: SchemaRef,
    binary_schema: SchemaRef,
}

/// A schema, and the dictionaries that have arrived since.
struct IpcStream {
    parsed: Arc<ParsedSchema>,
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
        let mut stream;
        let mut offset = match self.schema_of(record)? {
            Some(parsed) => {
                stream = IpcStream { parsed, dictionaries: HashMap::new() };
                stream.parsed.message.len()
            }
            None => {
                stream = self.open_stream.take().ok_or_else(|| {
                    malformed("the record has no schema; read what version 0.1.0 stored from its start")
                })?;
                0
            }
        };
        let batch = stream.next_batch(record, &mut offset)?;
        match &record[offset..] {
            [] => self.open_stream = Some(stream),
            rest if rest == END_OF_STREAM => {}
            _ => return Err(malformed("the record goes on after its batch")),
        }
        Ok(batch)
    }

    /// The schema that `record` begins with, if any.
    fn schema_of(&mut self, record: &Buffer) -> Result<Option<Arc<ParsedSchema>>, ArrowError> {
        if !self.last_schema.as_ref().is_some_and(|last| record.starts_with(&last.message)) {
            let mut end = 0;
            let Some(schema) = next_message(record, &mut end)?.0.header_as_schema() else { return Ok(None) };
            let schema = Arc::new(fb_to_schema(schema));
            let (message, binary_schema) = (record[..end].to_vec(), views::strings_as_binary(&schema));
            self.last_schema = Some(Arc::new(ParsedSchema { message, schema, binary_schema }));
        }
        Ok(self.last_schema.clone())
    }
}

impl IpcStream {
    /// Reads the dictionaries at `offset` and the batch after them, and moves `offset` past that.
    fn next_batch(&mut self, record: &Buffer, offset: &mut usize) -> Result<RecordBatch, ArrowError> {
        let ParsedSchema { schema, binary_schema, .. } = &*self.parsed;
        loop {
            let (message, body) = next_message(record, offset)?;
            let version = message.version();
            if let Some(dictionary) = message.header_as_dictionary_batch() {
                read_dictionary(&body, dictionary, schema, &mut self.dictionaries, &version)?;
                continue;
            }
            let Some(batch) = message.header_as_record_batch() else {
                return Err(malformed("a message after the schema is no dictionary or batch"));
            };
            let binary_schema = Arc::clone(binary_schema);
            let batch = read_record_batch(&body, batch, binary_schema, &self.dictionaries, None, &version)?;
            return views::restore_strings(&batch, schema);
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
