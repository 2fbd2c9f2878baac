//! Splits a batch among the owners of its rows' keys.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, RecordBatch, UInt64Array, downcast_integer_array, downcast_temporal_array, make_array,
};
use arrow_buffer::ArrowNativeType;
use arrow_data::transform::MutableArrayData;
use arrow_schema::{ArrowError, DataType};
use tidegate::{Key, KeyGroups};

use crate::Error;
use crate::views::assemble;

/// The rows of `batch` for each subpartition, in their order. Write the empty ones too: they give the schema to a
/// consumer that gets no row, wherever it starts to read.
///
/// A row goes where [`Partition::write_keyed`](tidegate::Partition::write_keyed) sends its key:
///
/// | Column | Key |
/// | --- | --- |
/// | An integer of any width, a boolean, a date, a time, a timestamp or a duration | Its number, as an `i64` |
/// | Text; binary | `str`; `[u8]` |
/// | A dictionary | Its value |
/// | A null | `None` |
/// | Several columns | The tuple `((a, b), c)` |
///
/// So widen an `i32` key to `i64` where it must meet a column's. The two differ for negative numbers.
pub fn split_by_key(
    batch: &RecordBatch,
    columns: &[&str],
    groups: KeyGroups,
) -> Result<Vec<RecordBatch>, Error> {
    let mut rows = vec![Vec::new(); groups.consumers()];
    for (row, code) in hash_codes(batch, columns)?.into_iter().enumerate() {
        rows[groups.subpartition(code)].push(row as u64);
    }
    rows.into_iter().map(|rows| take(batch, rows).map_err(Error::Encode)).collect()
}

fn take(batch: &RecordBatch, rows: Vec<u64>) -> Result<RecordBatch, ArrowError> {
    let count = rows.len();
    if count == batch.num_rows() {
        return Ok(batch.clone());
    }
    let rows = UInt64Array::from(rows);
    let take_all = || batch.columns().iter().map(|column| take_column(column, &rows)).collect();
    // Arrow answers an array that it has no kernel for with a panic.
    let columns = catch_unwind(AssertUnwindSafe(take_all))
        .unwrap_or_else(|_| Err(ArrowError::NotYetImplemented("taking rows of such a column".into())))?;
    assemble(batch.schema(), columns, count)
}

fn take_column(column: &ArrayRef, rows: &UInt64Array) -> Result<ArrayRef, ArrowError> {
    if !column.data_type().is_nested() {
        return arrow_select::take::take(column, rows, None);
    }
    // That kernel loses the length of a list of size 0, at any depth.
    let data = column.to_data();
    let mut taken = MutableArrayData::new(vec![&data], false, rows.len());
    for run in rows.values().chunk_by(|row, next| row + 1 == *next) {
        taken.try_extend(0, run[0] as usize, run[0] as usize + run.len())?;
    }
    Ok(make_array(taken.freeze()))
}

fn hash_codes(batch: &RecordBatch, columns: &[&str]) -> Result<Vec<i32>, Error> {
    let mut columns = columns.iter().map(|&name| {
        let column =
            batch.column_by_name(name).ok_or_else(|| Error::Key(format!("there is no column {name:?}")))?;
        codes_of(column).ok_or_else(|| {
            let wanted = "an integer, a boolean, a time, text or bytes";
            Error::Key(format!("column {name:?} is {}, and a key is {wanted}", column.data_type()))
        })
    });
    let mut codes = columns.next().ok_or_else(|| Error::Key("no column is named".into()))??;
    for column in columns {
        codes.iter_mut().zip(column?).for_each(|(code, next)| *code = (*code, next).hash_code());
    }
    Ok(codes)
}

/// `None` for a type that is no key.
fn codes_of(column: &dyn Array) -> Option<Vec<i32>> {
    fn all<K: Key>(keys: impl IntoIterator<Item = Option<K>>) -> Option<Vec<i32>> {
        Some(keys.into_iter().map(|key| key.hash_code()).collect())
    }
    fn numbers<N: ArrowNativeType>(values: impl IntoIterator<Item = Option<N>>) -> Option<Vec<i32>> {
        // Only a `u64` can be out of range, and it counts by its bits.
        all(values
            .into_iter()
            .map(|value| value.map(|it| it.to_i64().unwrap_or_else(|| it.as_usize() as i64))))
    }
    match column.data_type() {
        DataType::Null => all(vec![None::<i64>; column.len()]),
        DataType::Boolean => all(column.as_boolean().iter().map(|value| value.map(i64::from))),
        DataType::Utf8 => all(column.as_string::<i32>()),
        DataType::LargeUtf8 => all(column.as_string::<i64>()),
        DataType::Utf8View => all(column.as_string_view()),
        DataType::Binary => all(column.as_binary::<i32>()),
        DataType::LargeBinary => all(column.as_binary::<i64>()),
        DataType::BinaryView => all(column.as_binary_view()),
        DataType::FixedSizeBinary(_) => all(column.as_fixed_size_binary()),
        DataType::Dictionary(..) => {
            let dictionary = column.as_any_dictionary();
            let (codes, keys) = (codes_of(dictionary.values())?, dictionary.keys());
            downcast_integer_array!(
                keys => all(keys.iter().map(|key| codes.get(key?.as_usize()))),
                _ => None
            )
        }
        DataType::Interval(_) => None,
        data_type if data_type.is_integer() => downcast_integer_array!(column => numbers(column), _ => None),
        _ => downcast_temporal_array!(column => numbers(column), _ => None),
    }
}
