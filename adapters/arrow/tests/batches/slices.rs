//! Slices and nested arrays arrive with their own rows, and without the bytes of the others.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::*;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use fastrand::Rng;
use tidegate_arrow::{Error, Received};

use crate::generate::{Generator, field};
use crate::{Link, on_each_transport, single};

/// The rows as text. Unlike `==`, this reads through the typed arrays, as a user does.
fn rows(batch: &RecordBatch) -> Vec<String> {
    let formatter =
        ArrayFormatter::try_new(batch.column(0), &FormatOptions::new().with_null("null")).unwrap();
    (0..batch.num_rows()).map(|row| formatter.value(row).to_string()).collect()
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
    assert_eq!(batch.schema(), sent.schema(), "{case}");
    assert_eq!(rows(&batch), rows(sent), "{case}");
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

/// `TIDEGATE_SEEDS=N` tries the first N seeds.
#[test]
fn any_type_arrives_as_it_was_sent() {
    on_each_transport(|mut link| {
        for seed in 0..std::env::var("TIDEGATE_SEEDS").map_or(150, |count| count.parse().unwrap()) {
            let mut data = Rng::with_seed(!seed);
            // Batches of one type share a stream, and so its dictionaries.
            for rows in [9, 4, 0] {
                let batch = single(Generator { shape: Rng::with_seed(seed), data: &mut data }.array(3, rows));
                let start = data.usize(..=rows);
                for batch in [batch.slice(start, data.usize(..=rows - start)), batch] {
                    send(&mut link, 0, &batch, &format!("seed {seed}"));
                }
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
fn a_dictionary_that_many_batches_share_stops_travelling() {
    on_each_transport(|mut link| {
        let batch = single(dictionary_of(Arc::new(StringArray::from_iter_values(long_texts()))));
        let mut send_all = || -> u64 {
            (0..16).map(|part| send(&mut link, 0, &batch.slice(part * 1_000, 1_000), "a sixteenth")).sum()
        };
        let [first, second, third] = [(); 3].map(|()| send_all());
        assert!(first + second < 2_500_000 && third < 100_000, "{first}, {second} and {third} bytes");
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
