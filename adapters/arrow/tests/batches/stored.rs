//! Batches in stored partitions: merged, read from the middle, and as version 0.1.0 stored them.

use std::path::Path;
use std::sync::Arc;

use arrow::array::*;
use fastrand::Rng;
use tidegate::{Address, Event, Gate, Message, Node, Position};
use tidegate_arrow::{ALIGNMENT_BYTES, BatchReader, BatchWriter, Error, Received};
use tidegate_testkit::deadline;

use crate::generate::{seeds, stream};
use crate::slices::assert_same;
use crate::{batches, single, words};

fn gate(node: &Node, partition: &str, position: Position) -> Gate {
    node.gate().channel(Address::this_node(), partition, 0).starting_at(position).open().unwrap()
}

/// The records of a partition, as a program that knows nothing of Arrow reads them.
fn records(node: &Node, partition: &str) -> Vec<Vec<u8>> {
    let mut gate = node.gate().channel(Address::this_node(), partition, 0).open().unwrap();
    let messages = std::iter::from_fn(|| gate.next_message().unwrap());
    let records = messages.filter_map(|message| match message {
        Message::Record { bytes, .. } => Some(bytes.to_vec()),
        _ => None,
    });
    records.collect()
}

/// The records that a writer of its own makes of `batches`.
fn written(node: &Node, name: &str, batches: &[RecordBatch]) -> Vec<Vec<u8>> {
    let mut writer = BatchWriter::new(node.partition(name).open().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            batches.iter().for_each(|batch| writer.write(0, batch).unwrap());
            writer.finish().wait().unwrap();
        });
        records(node, name)
    })
}

fn store(node: &Node, folder: &Path, name: &str, records: impl IntoIterator<Item: AsRef<[u8]>>) {
    let mut log = node.partition(name).alignment(ALIGNMENT_BYTES).store(folder).open().unwrap();
    records.into_iter().for_each(|record| log.write(0, record.as_ref()).unwrap());
    log.finish().wait().unwrap();
}

/// This is what `tidegate recv A B --store` does to the records of A and B.
#[test]
fn merged_streams_arrive_as_they_were_sent_from_any_position() {
    let _deadline = deadline();
    let (node, folder) = (Node::builder().start().unwrap(), tempfile::tempdir().unwrap());
    let mut merged = Vec::new();
    for seed in seeds() {
        let mut data = Rng::with_seed(!seed);
        // Two streams have one type, and differ only in their data. The third has another type.
        let streams = [seed, seed, seed + 1].into_iter().enumerate().map(|(index, shape)| {
            let batches = stream(shape, &mut data);
            written(&node, &format!("{seed}-{index}"), &batches).into_iter().zip(batches)
        });
        let mut streams = Vec::from_iter(streams);
        while !streams.is_empty() {
            let turn = data.usize(..streams.len());
            match streams[turn].next() {
                Some((record, batch)) => merged.push((record, batch, seed)),
                None => drop(streams.remove(turn)),
            }
        }
    }
    store(&node, folder.path(), "log", merged.iter().map(|(record, ..)| record));
    for skipped in [0, merged.len() - 20, merged.len() - 1] {
        let position = Position::after_records(skipped as u64);
        let received = batches(BatchReader::new(gate(&node, "log", position)));
        assert_eq!(received.len(), merged.len() - skipped);
        for (received, (_, sent, seed)) in received.iter().zip(&merged[skipped..]) {
            assert_same(received, sent, &format!("seed {seed}"));
        }
    }
}

/// Serves a copy of the partition "batches", which version 0.1.0 stored. It sent a schema or a dictionary only
/// when that had changed.
fn serve_recording() -> (Node, tempfile::TempDir) {
    let (node, folder) = (Node::builder().start().unwrap(), tempfile::tempdir().unwrap());
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/version-0.1.0").read_dir().unwrap() {
        let file = file.unwrap();
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    node.serve(folder.path()).unwrap();
    (node, folder)
}

/// What the recording holds. Barrier 1 follows the second batch.
fn recorded() -> [RecordBatch; 7] {
    let cities = |values: &[&str], keys: &[Option<i8>], first: i32| {
        let numbers: ArrayRef = Arc::new(Int32Array::from_iter_values(first..first + keys.len() as i32));
        let values = Arc::new(StringArray::from(values.to_vec()));
        let cities: ArrayRef = Arc::new(DictionaryArray::new(Int8Array::from(keys.to_vec()), values));
        RecordBatch::try_from_iter_with_nullable([("n", numbers, true), ("city", cities, true)]).unwrap()
    };
    let note = |text| {
        let notes: ArrayRef = Arc::new(StringViewArray::from(vec![text]));
        RecordBatch::try_from_iter_with_nullable([("note", notes, true)]).unwrap()
    };
    let (first, second) = (["Oslo", "Lima"], ["Pune", "Graz", "Oslo"]);
    [
        cities(&first, &[Some(0), Some(1), Some(0)], 0),
        cities(&first, &[Some(1), None], 3),
        cities(&first, &[Some(0)], 5),
        cities(&second, &[Some(0), Some(1), Some(2)], 6),
        cities(&second, &[Some(1)], 9),
        note("a new schema, and a long view"),
        note("ebb"),
    ]
}

#[test]
fn a_stream_that_version_0_1_0_stored_opens_whole() {
    let _deadline = deadline();
    let (node, _folder) = serve_recording();
    let (mut batches, mut barriers) = (Vec::new(), Vec::new());
    for received in BatchReader::new(gate(&node, "batches", Position::START)) {
        match received.unwrap() {
            Received::Batch { batch, .. } => batches.push(batch),
            Received::Event { event: Event::Barrier(barrier), .. } => {
                barriers.push((barrier.id(), batches.len()));
            }
            Received::Event { .. } => {}
        }
    }
    assert_eq!(batches, recorded());
    assert_eq!(barriers, [(1, 2)]);
}

#[test]
fn a_record_that_continues_a_stream_never_borrows_from_another() {
    let _deadline = deadline();
    let (node, folder) = serve_recording();
    let (old, old_batches) = (records(&node, "batches"), recorded());
    let new_batches = [old_batches[3].clone(), words(&["ebb"]), single(Int32Array::from(vec![1]))];
    let new = written(&node, "new", &new_batches);

    store(&node, folder.path(), "mixed", [&old[0], &new[0], &old[1], &new[1], &new[2], &old[2]]);
    let ([a, b, c, ..], [x, y, z]) = (old_batches, new_batches);
    assert_eq!(batches(BatchReader::new(gate(&node, "mixed", Position::START))), [a, x, b, y, z, c]);

    let mut without_its_start = BatchReader::new(gate(&node, "mixed", Position::after_records(1)));
    assert!(matches!(without_its_start.next(), Some(Ok(Received::Batch { .. }))));
    let Some(Err(Error::Decode { cause, .. })) = without_its_start.next() else { panic!("it was decoded") };
    assert!(cause.to_string().contains("from its start"), "{cause}");
}
