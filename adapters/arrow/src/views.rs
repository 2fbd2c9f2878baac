//! Checks the UTF-8 of received string views in bulk.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BinaryViewArray, RecordBatch, RecordBatchOptions, StringViewArray};
use arrow_data::MAX_INLINE_VIEW_LEN;
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};

/// `schema` with its string view columns declared as binary views.
///
/// Arrow checks a string view column's UTF-8 one value at a time, which costs more than moving
/// it. For a binary column Arrow checks only the views, and [`restore_strings`] then checks
/// the text in bulk.
pub(crate) fn strings_as_binary(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Utf8View => Arc::new(Field::clone(field).with_data_type(DataType::BinaryView)),
        _ => Arc::clone(field),
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Gives a batch that was decoded under [`strings_as_binary`] its real schema.
pub(crate) fn restore_strings(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| match field.data_type() {
        DataType::Utf8View => Ok(Arc::new(to_strings(column.as_binary_view().clone())?) as _),
        _ => Ok(Arc::clone(column)),
    });
    let columns = columns.collect::<Result<_, ArrowError>>()?;
    assemble(Arc::clone(schema), columns, batch.num_rows())
}

fn to_strings(column: BinaryViewArray) -> Result<StringViewArray, ArrowError> {
    if !is_ascii(&column) {
        return column.to_string_view();
    }
    // SAFETY: every byte that a view holds or can point at is ASCII, and any run of ASCII bytes
    // is UTF-8.
    Ok(unsafe { column.to_string_view_unchecked() })
}

fn is_ascii(column: &BinaryViewArray) -> bool {
    /// The top bit of each of the twelve bytes that follow a view's length.
    const INLINE_TOP_BITS: u128 = 0x8080_8080_8080_8080_8080_8080 << 32;
    let inline_bits = column.views().iter().fold(0, |bits, &view| {
        let is_inline = view as u32 <= MAX_INLINE_VIEW_LEN;
        bits | if is_inline { view } else { 0 }
    });
    inline_bits & INLINE_TOP_BITS == 0 && column.data_buffers().iter().all(|data| data.is_ascii())
}

/// Makes a batch. The number of rows is explicit, because a batch may have rows and no columns.
pub(crate) fn assemble(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &options)
}
