//! Cuts arrays down to what their rows use, before Arrow's IPC writer sees them.
//!
//! That writer has two faults with slices. It sends the wrong rows of a union or a run-end array
//! that it has to slice itself, such as the child of a sliced list. And it sends all the strings,
//! children or dictionary values of the array that a slice came from. After [`batch`] it
//! has nothing left to slice. Values are shared with the original, unless they are compacted.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteViewType, Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, GenericByteViewArray, GenericListArray, GenericListViewArray,
    MapArray, OffsetSizeTrait, PrimitiveArray, RecordBatch, RunArray, StructArray, UnionArray, make_array,
};
use arrow_buffer::{OffsetBuffer, ScalarBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field};
use arrow_select::dictionary::garbage_collect_any_dictionary;

use crate::views::assemble;

type Result<T> = std::result::Result<T, ArrowError>;

/// A dictionary up to this size always travels whole.
const SMALL_DICTIONARY_BYTES: usize = 4 << 10;

/// A batch with the same schema and rows.
pub(crate) fn batch(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(batch.schema_ref().fields());
    let columns = columns
        .map(|(column, field)| Trimmer { keeps_dictionaries: has_ordered_dictionary(field) }.array(column));
    assemble(batch.schema(), columns.collect::<Result<_>>()?, batch.num_rows())
}

/// Only a field says that its dictionary is ordered. The array does not.
fn has_ordered_dictionary(field: &Field) -> bool {
    let data_type = match field.data_type() {
        DataType::Dictionary(..) if field.dict_is_ordered() == Some(true) => return true,
        DataType::Dictionary(_, values) => values,
        other => other,
    };
    match data_type {
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _)
        | DataType::RunEndEncoded(_, child) => has_ordered_dictionary(child),
        DataType::Struct(children) => children.iter().any(|child| has_ordered_dictionary(child)),
        DataType::Union(children, _) => children.iter().any(|(_, child)| has_ordered_dictionary(child)),
        _ => false,
    }
}

/// Trims one column.
struct Trimmer {
    /// Rows of an ordered dictionary compare by their codes, also across batches, so no value may be left out.
    keeps_dictionaries: bool,
}

impl Trimmer {
    fn arrays(&self, arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        arrays.iter().map(|array| self.array(array)).collect()
    }

    fn array(&self, array: &ArrayRef) -> Result<ArrayRef> {
        Ok(match array.data_type() {
            DataType::Utf8View => compact_views(array.as_string_view()).unwrap_or_else(|| Arc::clone(array)),
            DataType::BinaryView => {
                compact_views(array.as_binary_view()).unwrap_or_else(|| Arc::clone(array))
            }
            DataType::List(_) => self.list(array.as_list::<i32>())?,
            DataType::LargeList(_) => self.list(array.as_list::<i64>())?,
            DataType::ListView(_) => self.list_view(array.as_list_view::<i32>())?,
            DataType::LargeListView(_) => self.list_view(array.as_list_view::<i64>())?,
            DataType::FixedSizeList(..) => {
                let (field, size, values, nulls) = array.as_fixed_size_list().clone().into_parts();
                let values = self.array(&values)?;
                Arc::new(FixedSizeListArray::try_new_with_length(field, size, values, nulls, array.len())?)
            }
            DataType::Struct(_) => {
                let (fields, columns, nulls) = array.as_struct().clone().into_parts();
                Arc::new(StructArray::try_new_with_length(
                    fields,
                    self.arrays(&columns)?,
                    nulls,
                    array.len(),
                )?)
            }
            DataType::Map(..) => {
                let (field, offsets, entries, nulls, sorted) = array.as_map().clone().into_parts();
                let (offsets, entries) = self.list_parts(offsets, &entries)?;
                Arc::new(MapArray::try_new(field, offsets, entries.as_struct().clone(), nulls, sorted)?)
            }
            DataType::Union(..) => self.union(array.as_union())?,
            DataType::RunEndEncoded(ends, _) => match ends.data_type() {
                DataType::Int16 => self.runs(array.as_run::<Int16Type>())?,
                DataType::Int32 => self.runs(array.as_run::<Int32Type>())?,
                _ => self.runs(array.as_run::<Int64Type>())?,
            },
            DataType::Dictionary(..) => self.dictionary(array)?,
            _ => Arc::clone(array),
        })
    }

    fn part(&self, array: &dyn Array, rows: Range<usize>) -> Result<ArrayRef> {
        self.array(&array.slice(rows.start, rows.len()))
    }

    fn list<O: OffsetSizeTrait>(&self, list: &GenericListArray<O>) -> Result<ArrayRef> {
        let (field, offsets, values, nulls) = list.clone().into_parts();
        let (offsets, values) = self.list_parts(offsets, &values)?;
        Ok(Arc::new(GenericListArray::try_new(field, offsets, values, nulls)?))
    }

    /// Offsets that start at zero, and just the values that they span.
    fn list_parts<O: OffsetSizeTrait>(
        &self,
        offsets: OffsetBuffer<O>,
        values: &dyn Array,
    ) -> Result<(OffsetBuffer<O>, ArrayRef)> {
        let used = offsets[0].as_usize()..offsets[offsets.len() - 1].as_usize();
        let offsets = if used.start == 0 { offsets } else { OffsetBuffer::from_lengths(offsets.lengths()) };
        Ok((offsets, self.part(values, used)?))
    }

    fn list_view<O: OffsetSizeTrait>(&self, list: &GenericListViewArray<O>) -> Result<ArrayRef> {
        let (field, mut offsets, sizes, values, nulls) = list.clone().into_parts();
        let rows =
            offsets.iter().zip(&sizes).map(|(&start, &size)| start.as_usize()..(start + size).as_usize());
        let used = rows.reduce(span).unwrap_or_default();
        if used.start > 0 {
            offsets = offsets.iter().map(|&offset| offset - O::usize_as(used.start)).collect();
        }
        Ok(Arc::new(GenericListViewArray::try_new(field, offsets, sizes, self.part(&values, used)?, nulls)?))
    }

    fn union(&self, union: &UnionArray) -> Result<ArrayRef> {
        let (fields, type_ids, offsets, children) = union.clone().into_parts();
        // A sparse union has no offsets, and its children were sliced with it.
        let Some(offsets) = offsets else {
            return Ok(Arc::new(UnionArray::try_new(fields, type_ids, None, self.arrays(&children)?)?));
        };
        let rows = || type_ids.iter().zip(&offsets).map(|(&id, &offset)| (id as usize, offset as usize));
        let mut used: [Option<Range<usize>>; i8::MAX as usize + 1] = std::array::from_fn(|_| None);
        for (id, offset) in rows() {
            used[id] = used[id].take().into_iter().chain(Some(offset..offset + 1)).reduce(span);
        }
        let used = used.map(Option::unwrap_or_default);
        let offsets: ScalarBuffer<i32> =
            rows().map(|(id, offset)| (offset - used[id].start) as i32).collect();
        let children =
            fields.iter().zip(&children).map(|((id, _), child)| self.part(child, used[id as usize].clone()));
        let children = children.collect::<Result<_>>()?;
        Ok(Arc::new(UnionArray::try_new(fields, type_ids, Some(offsets), children)?))
    }

    fn runs<R: RunEndIndexType>(&self, runs: &RunArray<R>) -> Result<ArrayRef> {
        let ends = PrimitiveArray::<R>::from_iter_values(runs.run_ends().sliced_values());
        let children = vec![ends.into_data(), self.array(&runs.values_slice())?.to_data()];
        // `RunArray::try_new` would replace the type's field names.
        let data = ArrayData::builder(runs.data_type().clone()).len(runs.len()).child_data(children);
        Ok(make_array(data.build()?))
    }

    fn dictionary(&self, array: &ArrayRef) -> Result<ArrayRef> {
        let dictionary = array.as_any_dictionary();
        let values = dictionary.values();
        // Nested values stay whole, as a subset of them could still hold all of their children.
        let stays_whole = self.keeps_dictionaries
            || values.get_buffer_memory_size() <= SMALL_DICTIONARY_BYTES
            || !values.to_data().child_data().is_empty();
        let array = if stays_whole { Arc::clone(array) } else { garbage_collect_any_dictionary(dictionary)? };
        let dictionary = array.as_any_dictionary();
        Ok(dictionary.with_values(self.array(dictionary.values())?))
    }
}

/// The shortest range that covers both.
fn span(one: Range<usize>, other: Range<usize>) -> Range<usize> {
    one.start.min(other.start)..one.end.max(other.end)
}

/// Compacting is a copy, so it pays only where at least a third of the bytes are unused.
fn compact_views<T: ByteViewType>(views: &GenericByteViewArray<T>) -> Option<ArrayRef> {
    let held_bytes: usize = views.data_buffers().iter().map(|data| data.len()).sum();
    (held_bytes > 0 && held_bytes >= views.total_buffer_bytes_used() * 3 / 2)
        .then(|| Arc::new(views.gc()) as ArrayRef)
}
