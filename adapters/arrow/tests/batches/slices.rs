//! Slices and nested arrays arrive with their own rows, and without the bytes of the others.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use fastrand::Rng;
use tidegate_arrow::{Error, Received};

use crate::generate::{field, seeds, stream};
use crate::{Link, on_each_transport, single};

/// The rows as text. Unlike `==`, this reads through the typed arrays, as a user does.
pub fn rows(batch: &RecordBatch) -> Vec<String> {
    let formatter =
        ArrayFormatter::try_new(batch.column(0), &FormatOptions::new().with_null("null")).unwrap();
    (0..batch.num_rows()).map(|row| formatter.value(row).to_string()).collect()
}

/// The codes that the rows of `array` have in each ordered dictionary, and all the values of those dictionaries.
fn ordered_codes(field: &Field, array: &ArrayRef, found: &mut Vec<String>) {
    let mut rows_of = |field: &Field, rows: &mut dyn Iterator<Item = Option<ArrayRef>>| {
        rows.flatten().for_each(|row| ordered_codes(field, &row, found));
    };
    match field.data_type() {
        DataType::Dictionary(..) if field.dict_is_ordered() == Some(true) => {
            let dictionary = array.as_any_dictionary();
            let (codes, values) = (dictionary.keys().slice(0, array.len()), dictionary.values().clone());
            found.extend(rows(&single(codes)).into_iter().chain(rows(&single(values))));
        }
        DataType::List(item) => rows_of(item, &mut array.as_list::<i32>().iter()),
        DataType::LargeList(item) => rows_of(item, &mut array.as_list::<i64>().iter()),
        DataType::ListView(item) => rows_of(item, &mut array.as_list_view::<i32>().iter()),
        DataType::LargeListView(item) => rows_of(item, &mut array.as_list_view::<i64>().iter()),
        DataType::FixedSizeList(item, _) => rows_of(item, &mut array.as_fixed_size_list().iter()),
        DataType::Map(entries, _) => {
            rows_of(entries, &mut array.as_map().iter().map(|row| row.map(|row| Arc::new(row) as _)));
        }
        DataType::Struct(fields) => {
            fields
                .iter()
                .zip(array.as_struct().columns())
                .for_each(|(field, column)| ordered_codes(field, column, found));
        }
        DataType::Union(fields, _) => {
            let union = array.as_union();
            for row in 0..union.len() {
                let (_, field) = fields.iter().find(|(id, _)| *id == union.type_id(row)).unwrap();
                ordered_codes(field, &union.value(row), found);
            }
        }
        _ => {}
    }
}

pub fn assert_same(received: &RecordBatch, sent: &RecordBatch, case: &str) {
    assert_eq!(received.schema(), sent.schema(), "{case}");
    // That comparison ignores whether a dictionary is ordered.
    let ordered = |batch: &RecordBatch| {
        Vec::from_iter(batch.schema().flattened_fields().iter().map(|field| field.dict_is_ordered()))
    };
    assert_eq!(ordered(received), ordered(sent), "{case}");
    assert_eq!(rows(received), rows(sent), "{case}");
    let [received, sent] = [received, sent].map(|batch| {
        let mut found = Vec::new();
        ordered_codes(batch.schema_ref().field(0), batch.column(0), &mut found);
        found
    });
    assert!(received == sent, "{case}: an ordered dictionary has changed");
}

/// Checks that `sent` arrives on `channel`, and returns how many bytes that took.
fn send(link: &mut Link, channel: usize, sent: &RecordBatch, case: &str) -> u64 {
    let before = link.reader.gate_mut().metrics().channels[channel].bytes;
    let case = format!("{case}: {}", sent.column(0).data_type());
    let received = std::thread::scope(|scope| {
        let (writer, case) = (&mut link.writer, &case);
        scope.spawn(move || {
            writer.write(channel, sent).unwrap_or_else(|error| panic!("{case}: {error}"));
            writer.partition_mut().flush();
        });
        link.reader.next()
    });
    let Some(Ok(Received::Batch { batch, .. })) = received else { panic!("{case}: {received:?}") };
    assert_same(&batch, sent, &case);
    link.reader.gate_mut().metrics().channels[channel].bytes - before
}

fn list_of(values: ArrayRef) -> ArrayRef {
    let offsets = OffsetBuffer::from_lengths(vec![1; values.len()]);
    Arc::new(ListArray::new(field("item", &values), offsets, values, None))
}

fn dense_union_of(values: ArrayRef) -> ArrayRef {
    let fields = UnionFields::try_new([0], [field("only", &values)]).unwrap();
    let (type_ids, offsets) = (vec![0; values.len()].into(), (0..values.len() as i32).collect());
    Arc::new(UnionArray::try_new(fields, type_ids, Some(offsets), vec![values]).unwrap())
}

/// About 1 MB.
fn long_texts() -> impl Iterator<Item = String> {
    (0..16_000).map(|row| format!("{row:060}"))
}

fn dictionary_of(values: ArrayRef) -> ArrayRef {
    Arc::new(DictionaryArray::new(Int32Array::from_iter_values(0..values.len() as i32), values))
}

#[test]
fn a_slice_of_a_list_of_unions_brings_its_own_rows() {
    on_each_transport(|mut link| {
        let list = list_of(dense_union_of(Arc::new(Int32Array::from_iter_values(0..10))));
        send(&mut link, 0, &single(list).slice(3, 5), "rows 3 to 7");
    });
}

#[test]
fn any_type_arrives_as_it_was_sent() {
    on_each_transport(|mut link| {
        for seed in seeds() {
            for batch in stream(seed, &mut Rng::with_seed(!seed)) {
                send(&mut link, 0, &batch, &format!("seed {seed}"));
            }
        }
    });
}

#[test]
fn a_slice_leaves_the_other_rows_bytes_behind() {
    on_each_transport(|mut link| {
        let texts: ArrayRef = Arc::new(StringArray::from_iter_values(long_texts()));
        let views: ArrayRef = Arc::new(StringViewArray::from_iter_values(long_texts()));
        let list_view = Arc::new(ListViewArray::from(list_of(texts.clone()).as_list::<i32>().clone()));
        for column in [
            dictionary_of(texts.clone()),
            dictionary_of(views.clone()),
            list_of(dictionary_of(texts.clone())),
            list_of(views),
            dense_union_of(texts),
            list_view,
        ] {
            let bytes = send(&mut link, 0, &single(column.slice(5_000, 1_000)), "a sixteenth");
            assert!(bytes < 100_000, "{bytes} bytes for {}", column.data_type());
        }
    });
}

#[test]
fn batches_that_share_a_large_dictionary_bring_only_their_own_values() {
    on_each_transport(|mut link| {
        let batch = single(dictionary_of(Arc::new(StringArray::from_iter_values(long_texts()))));
        for part in (0..16).cycle().take(32) {
            let bytes = send(&mut link, 0, &batch.slice(part * 1_000, 1_000), "a sixteenth");
            assert!(bytes < 100_000, "{bytes} bytes");
        }
    });
}

#[test]
fn a_type_that_ipc_cannot_hold_is_refused_by_the_writer() {
    on_each_transport(|mut link| {
        let numbers: ArrayRef = Arc::new(Int32Array::from(vec![1]));
        let nested = |depth| (0..depth).fold(numbers.clone(), |values, _| list_of(values));
        for column in [dictionary_of(dictionary_of(numbers.clone())), nested(64)] {
            assert!(matches!(link.writer.write(0, &single(column)), Err(Error::Encode(_))));
        }
        send(&mut link, 0, &single(nested(30)), "after the refusals");
    });
}
