//! Seeded arrays of any type, nested in any way, and sliced at every level.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::*;
use fastrand::Rng;

/// `TIDEGATE_SEEDS=N` tries the first N seeds.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TIDEGATE_SEEDS").map_or(150, |count| count.parse().unwrap())
}

/// Batches of one column, whose type `shape` chooses. Their dictionaries are reused, replaced and taken up again.
pub fn stream(shape: u64, data: &mut Rng) -> Vec<RecordBatch> {
    let mut batches = Vec::new();
    for rows in [9, 4, 0] {
        let mut generator = Generator { shape: Rng::with_seed(shape), data };
        // Left to chance, few columns would be a large dictionary.
        let column = if shape.is_multiple_of(5) {
            generator.dictionary(0, rows, None)
        } else {
            generator.array(3, rows)
        };
        let schema = Schema::new([generator.field("column", &column)]);
        let batch = RecordBatch::try_new(Arc::new(schema), vec![column]).unwrap();
        let start = data.usize(..=rows);
        batches.extend([batch.slice(start, data.usize(..=rows - start)), batch]);
    }
    batches.push(batches[1].clone());
    batches
}

/// Makes arrays. The same `shape` gives the same type, and `data` chooses the contents.
struct Generator<'a> {
    shape: Rng,
    data: &'a mut Rng,
}

impl Generator<'_> {
    /// `rows` rows with up to `depth` levels of nesting, often cut from a longer array.
    fn array(&mut self, depth: usize, rows: usize) -> ArrayRef {
        let [before, after] = [(); 2].map(|()| self.data.usize(..6).saturating_sub(2));
        let all = before + rows + after;
        let array =
            if depth == 0 || self.shape.u8(..6) == 0 { self.flat(all) } else { self.nested(depth - 1, all) };
        array.slice(before, rows)
    }

    /// A field for `array`. Half of the dictionaries are ordered.
    fn field(&mut self, name: &str, array: &ArrayRef) -> FieldRef {
        Arc::new(Field::clone(&field(name, array)).with_dict_is_ordered(self.shape.bool()))
    }

    fn flat(&mut self, rows: usize) -> ArrayRef {
        let numbers = Vec::from_iter((0..rows).map(|_| (self.data.u8(..5) > 0).then(|| self.data.u16(..))));
        let numbers = numbers.into_iter();
        let texts = numbers.clone().map(|row| row.map(|row| format!("é{row}").repeat(usize::from(row % 5))));
        match self.shape.u8(..9) {
            0 => Arc::new(NullArray::new(rows)),
            1 => Arc::new(BooleanArray::from_iter(numbers.map(|row| row.map(|row| row % 2 == 0)))),
            2 => Arc::new(UInt16Array::from_iter(numbers)),
            3 => Arc::new(Decimal128Array::from_iter(numbers.map(|row| row.map(i128::from)))),
            4 => Arc::new(StringArray::from_iter(texts)),
            5 => Arc::new(LargeBinaryArray::from_iter(texts)),
            6 => Arc::new(StringViewArray::from_iter(texts)),
            7 => Arc::new(BinaryViewArray::from_iter(texts)),
            _ => {
                let pairs = numbers.map(|row| row.map(u16::to_le_bytes));
                Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(pairs, 2).unwrap())
            }
        }
    }

    fn nested(&mut self, depth: usize, rows: usize) -> ArrayRef {
        let nulls = self.data.bool().then(|| NullBuffer::from_iter((0..rows).map(|_| self.data.u8(..4) > 0)));
        match self.shape.u8(..11) {
            0 => self.list::<i32>(depth, rows, nulls),
            1 => self.list::<i64>(depth, rows, nulls),
            2 => self.list_view::<i32>(depth, rows, nulls),
            3 => self.list_view::<i64>(depth, rows, nulls),
            4 => {
                let size = self.shape.usize(..3);
                let values = self.array(depth, rows * size);
                let field = self.field("item", &values);
                Arc::new(
                    FixedSizeListArray::try_new_with_length(field, size as i32, values, nulls, rows).unwrap(),
                )
            }
            5 => {
                let columns = Vec::from_iter((0..self.shape.u8(..3)).map(|_| self.array(depth, rows)));
                let fields =
                    columns.iter().zip(["a", "b"]).map(|(column, name)| self.field(name, column)).collect();
                Arc::new(StructArray::try_new_with_length(fields, columns, nulls, rows).unwrap())
            }
            6 => self.map(depth, rows, nulls),
            7 => self.union(depth, rows, UnionMode::Sparse),
            8 => self.union(depth, rows, UnionMode::Dense),
            9 => self.runs(depth, rows),
            _ => self.dictionary(depth, rows, nulls),
        }
    }

    fn offsets<O: OffsetSizeTrait>(&mut self, rows: usize) -> (OffsetBuffer<O>, usize) {
        let offsets = OffsetBuffer::<O>::from_lengths((0..rows).map(|_| self.data.usize(..3)));
        let children = offsets[rows].as_usize() + self.data.usize(..2);
        (offsets, children)
    }

    fn list<O: OffsetSizeTrait>(&mut self, depth: usize, rows: usize, nulls: Option<NullBuffer>) -> ArrayRef {
        let (offsets, children) = self.offsets::<O>(rows);
        let values = self.array(depth, children);
        Arc::new(GenericListArray::new(self.field("item", &values), offsets, values, nulls))
    }

    fn list_view<O: OffsetSizeTrait>(
        &mut self,
        depth: usize,
        rows: usize,
        nulls: Option<NullBuffer>,
    ) -> ArrayRef {
        let values = self.array(depth, rows + 4);
        let offsets = (0..rows).map(|_| O::usize_as(self.data.usize(..=rows + 2))).collect();
        let sizes = (0..rows).map(|_| O::usize_as(self.data.usize(..=2))).collect();
        Arc::new(GenericListViewArray::new(self.field("item", &values), offsets, sizes, values, nulls))
    }

    fn map(&mut self, depth: usize, rows: usize, nulls: Option<NullBuffer>) -> ArrayRef {
        let (offsets, children) = self.offsets(rows);
        let keys: ArrayRef = Arc::new(Int32Array::from_iter_values(0..children as i32));
        let values = self.array(depth, children);
        let key_field = Arc::new(Field::new("key", DataType::Int32, false));
        let entries = StructArray::from(vec![(key_field, keys), (self.field("value", &values), values)]);
        let field = Arc::new(Field::new("entries", entries.data_type().clone(), false));
        Arc::new(MapArray::new(field, offsets, entries, nulls, self.shape.bool()))
    }

    fn union(&mut self, depth: usize, rows: usize, mode: UnionMode) -> ArrayRef {
        const TYPE_IDS: [i8; 2] = [5, 2];
        let choices = Vec::from_iter((0..rows).map(|_| self.data.usize(..2)));
        let mut lengths = [0; 2];
        let offsets = choices.iter().map(|&choice| {
            lengths[choice] += self.data.usize(1..3);
            lengths[choice] as i32 - 1
        });
        let offsets = (mode == UnionMode::Dense).then(|| offsets.collect());
        let children = lengths.map(|len| self.array(depth, if offsets.is_some() { len } else { rows }));
        let fields =
            UnionFields::try_new(TYPE_IDS, [self.field("a", &children[0]), self.field("b", &children[1])])
                .unwrap();
        let type_ids = choices.iter().map(|&choice| TYPE_IDS[choice]).collect();
        Arc::new(UnionArray::try_new(fields, type_ids, offsets, children.into()).unwrap())
    }

    fn runs(&mut self, depth: usize, rows: usize) -> ArrayRef {
        let ends = Int16Array::from_iter_values(
            (1..=rows).filter(|&end| end == rows || self.data.bool()).map(|end| end as i16),
        );
        Arc::new(RunArray::try_new(&ends, &self.array(depth, ends.len())).unwrap())
    }

    fn dictionary(&mut self, depth: usize, rows: usize, nulls: Option<NullBuffer>) -> ArrayRef {
        // Only a large dictionary loses its unused values.
        let count = if depth == 0 && self.data.bool() { 1_000 } else { 3 };
        let mut values = self.array(depth, count);
        // IPC has no dictionary whose values are directly a dictionary.
        if let DataType::Dictionary(..) = values.data_type() {
            values = Arc::new(StructArray::from(vec![(self.field("inner", &values), values)]));
        }
        let keys = Int16Array::new((0..rows).map(|_| self.data.i16(0..count as i16)).collect(), nulls);
        Arc::new(DictionaryArray::new(keys, values))
    }
}

pub fn field(name: &str, array: &ArrayRef) -> FieldRef {
    Arc::new(Field::new(name, array.data_type().clone(), true))
}
