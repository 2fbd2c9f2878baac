//! Rows go where `write_keyed` sends their keys.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::*;
use fastrand::Rng;
use tidegate::{Key, KeyGroups};
use tidegate_arrow::{Decoder, EncodedBatch, Error, Received, split_by_key};

use crate::generate::{seeds, stream};
use crate::slices::rows;
use crate::{on_each_transport, single};

fn with_column(batch: &RecordBatch, name: &str, column: impl Array + 'static) -> RecordBatch {
    let mut fields = batch.schema().fields().to_vec();
    fields.push(Field::new(name, column.data_type().clone(), true).into());
    let columns = batch.columns().iter().cloned().chain([Arc::new(column) as _]).collect();
    RecordBatch::try_new(Schema::new(fields).into(), columns).unwrap()
}

fn assert_owners<K: Key>(batch: &RecordBatch, columns: &[&str], keys: impl IntoIterator<Item = K>) {
    let groups = KeyGroups::new(7).unwrap();
    let numbered = with_column(batch, "row", UInt32Array::from_iter_values(0..batch.num_rows() as u32));
    let mut owners = vec![None; batch.num_rows()];
    for (owner, share) in split_by_key(&numbered, columns, groups).unwrap().iter().enumerate() {
        let numbers = share["row"].as_primitive::<UInt32Type>().values();
        assert!(numbers.is_sorted());
        numbers.iter().for_each(|&row| assert!(owners[row as usize].replace(owner).is_none()));
    }
    let expected = Vec::from_iter(keys.into_iter().map(|key| Some(groups.subpartition(key))));
    assert_eq!(owners, expected, "{}", batch.schema());
}

#[test]
fn each_kind_of_key_goes_where_its_value_would() {
    let numbers = || (-50..50_i64).map(|number| (number % 9 != 0).then_some(number));
    let texts = || numbers().map(|number| number.map(|number| format!("Zürich, platform {number}")));
    let bytes = || texts().map(|text| text.map(String::into_bytes));
    let (integers, strings) = (Int64Array::from_iter(numbers()), StringArray::from_iter(texts()));
    let cast = |array: &dyn Array, to| single(arrow::compute::cast(array, &to).unwrap());
    let coded = |values| DataType::Dictionary(DataType::Int16.into(), Box::new(values));
    for kind in [DataType::Int8, DataType::Int32, DataType::Date64, coded(DataType::Int64)] {
        assert_owners(&cast(&integers, kind), &["column"], numbers());
    }
    for kind in [DataType::Utf8, DataType::LargeUtf8, DataType::Utf8View, coded(DataType::Utf8)] {
        assert_owners(&cast(&strings, kind), &["column"], texts());
    }
    assert_owners(&cast(&strings, DataType::Binary), &["column"], bytes());
    let large = || (0..50).map(|number| u64::MAX - number);
    assert_owners(&single(UInt64Array::from_iter_values(large())), &["column"], large());
    let both = with_column(&single(integers), "text", strings).slice(3, 90);
    assert_owners(&both, &["text", "column"], texts().zip(numbers()).skip(3).take(90));
}

#[test]
fn columns_of_any_type_keep_their_rows() {
    let groups = KeyGroups::new(3).unwrap();
    for seed in seeds() {
        for batch in stream(seed, &mut Rng::with_seed(seed)) {
            let keyed = with_column(&batch, "key", Int64Array::from_iter_values(0..batch.num_rows() as i64));
            let case = format!("seed {seed}: {}", batch.schema());
            let shares = split_by_key(&keyed, &["key"], groups);
            for (owner, share) in
                shares.unwrap_or_else(|error| panic!("{case}: {error}")).into_iter().enumerate()
            {
                let record = EncodedBatch::new(&share).unwrap().parts().concat();
                let received = Decoder::default().decode(&record.into()).unwrap();
                let owned = (0_i64..).zip(rows(&batch)).filter(|(key, _)| groups.subpartition(key) == owner);
                assert_eq!(rows(&received), Vec::from_iter(owned.map(|(_, row)| row)), "{case}");
            }
        }
    }
}

#[test]
fn a_consumer_with_no_rows_learns_the_schema_and_may_end() {
    on_each_transport(|mut link| {
        let batch = single(Int64Array::from(vec![7, 7]));
        let owner = link.writer.partition_mut().key_groups().subpartition(7_i64);
        link.writer.write_keyed(&batch, &["column"]).unwrap();
        link.writer.partition_mut().finish_subpartition(1 - owner).unwrap();
        link.writer.write_keyed(&batch, &["column"]).unwrap();
        let _finish = link.writer.finish();
        let mut received = [Vec::new(), Vec::new()];
        for item in link.reader {
            if let Received::Batch { channel, batch } = item.unwrap() {
                received[channel].push(batch);
            }
        }
        assert_eq!(received[1 - owner], [batch.slice(0, 0)]);
        assert_eq!(received[owner], [batch.clone(), batch]);
    });
}

#[test]
fn a_column_that_is_missing_or_no_key_is_named() {
    let (batch, groups) = (single(Float64Array::from(vec![1.5])), KeyGroups::new(2).unwrap());
    for (columns, words) in [(&["column"][..], "Float64"), (&["other"], "other"), (&[], "no column")] {
        let refusal = split_by_key(&batch, columns, groups);
        assert!(matches!(refusal, Err(Error::Key(message)) if message.contains(words)));
    }
}
