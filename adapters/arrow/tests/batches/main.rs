//! Batches between two nodes, over shared memory and over TCP.

mod generate;
mod keyed;
mod slices;
mod stored;

use std::sync::Arc;
use std::task::{Context, Waker};

use arrow::array::*;
use arrow::datatypes::*;
use tidegate::{ErrorKind, Event, Item, Node, Transport};
use tidegate_arrow::{ALIGNMENT_BYTES, BatchReader, BatchWriter, EncodedBatch, Error, Received};
use tidegate_testkit::deadline;

const POOL_BYTES: usize = 1 << 20;

/// A partition with two channels, and a gate on another node that reads both.
struct Link {
    writer: BatchWriter,
    reader: BatchReader,
    transport: Transport,
    _nodes: [Node; 2],
}

/// Runs `test` on a link over each transport, under a deadline.
fn on_each_transport(test: fn(Link)) {
    for transport in [Transport::Shm, Transport::Tcp] {
        let _deadline = deadline();
        println!("over {transport}");
        let producer = Node::builder().listen("127.0.0.1:0").start().unwrap();
        let consumer = Node::builder().start().unwrap();
        let partition = producer.partition("batches").subpartitions(2);
        let partition = partition.alignment(ALIGNMENT_BYTES).pool_bytes(POOL_BYTES);
        let mut address = producer.addresses()[0].clone();
        if transport == Transport::Tcp {
            address = address.tcp_only();
        }
        let gate = consumer.gate().channel(&address, "batches", 0);
        test(Link {
            writer: BatchWriter::new(partition.open().unwrap()),
            reader: BatchReader::new(gate.channel(&address, "batches", 1).open().unwrap()),
            transport,
            _nodes: [producer, consumer],
        });
    }
}

fn batches(reader: BatchReader) -> Vec<RecordBatch> {
    let batches = reader.filter_map(|received| match received.unwrap() {
        Received::Batch { batch, .. } => Some(batch),
        Received::Event { .. } => None,
    });
    batches.collect()
}

/// Sends `sent` on channel 0, and checks that a reader that keeps everything gets the same.
fn round_trip(link: Link, sent: &[RecordBatch]) -> Vec<RecordBatch> {
    let mut writer = link.writer;
    let received = std::thread::scope(|scope| {
        scope.spawn(move || {
            sent.iter().for_each(|batch| writer.write(0, batch).unwrap());
            writer.finish().wait().unwrap();
        });
        batches(link.reader)
    });
    assert!(received == sent);
    received
}

fn single(column: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("column", Arc::new(column) as ArrayRef)]).unwrap()
}

fn words(words: &[&str]) -> RecordBatch {
    single(words.iter().copied().collect::<DictionaryArray<Int8Type>>())
}

fn every_layout(rows: i32) -> RecordBatch {
    let numbers = || (0..rows).map(|row| (row % 7 != 3).then_some(row));
    let texts = || numbers().map(|row| row.map(|row| "tide ".repeat(row as usize % 6)));
    let accents = || texts().map(|text| text.map(|text| text.replace('e', "é")));
    let lists = || numbers().map(|row| row.map(|row| (0..row % 4).map(Some)));
    let decimals = Decimal128Array::from_iter(numbers().map(|row| row.map(i128::from)));
    let wide = Decimal256Array::from_iter(numbers().map(|row| row.map(i256::from)));
    let mut dictionary = StringDictionaryBuilder::<Int16Type>::new();
    dictionary.extend(texts());
    let dictionary: ArrayRef = Arc::new(dictionary.finish());
    let views: ArrayRef = Arc::new(StringViewArray::from_iter(texts()));
    let nested = vec![("word", dictionary.clone()), ("view", views.clone())];
    let mut map = MapBuilder::new(None, StringBuilder::new(), Int32Builder::new());
    for row in numbers() {
        map.keys().append_value("key");
        map.values().append_option(row);
        map.append(true).unwrap();
    }
    let flags = BooleanArray::from_iter(numbers().map(|row| row.map(|row| row % 3 == 0)));
    let columns: [(_, ArrayRef); 13] = [
        ("number", Arc::new(Int32Array::from_iter(numbers()))),
        ("flag", Arc::new(flags)),
        ("decimal", Arc::new(decimals.with_precision_and_scale(15, 2).unwrap())),
        ("wide", Arc::new(wide)),
        ("text", Arc::new(StringArray::from_iter(texts()))),
        ("view", views),
        ("accents", Arc::new(StringViewArray::from_iter(accents()))),
        ("binary", Arc::new(BinaryViewArray::from_iter(accents()))),
        ("dictionary", dictionary),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists()))),
        ("struct", Arc::new(StructArray::try_from(nested).unwrap())),
        ("map", Arc::new(map.finish())),
        ("null", Arc::new(NullArray::new(rows as usize))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

#[test]
fn every_layout_arrives_whole_sliced_and_empty() {
    on_each_transport(|link| {
        let batch = every_layout(100);
        let rows_only = batch.project(&[]).unwrap();
        let [middle, last, none] = [(13, 41), (99, 1), (50, 0)].map(|(at, rows)| batch.slice(at, rows));
        round_trip(link, &[batch, middle, last, none, every_layout(0), rows_only]);
    });
}

#[test]
fn dictionaries_and_schemas_may_change() {
    on_each_transport(|link| {
        let (first, second) = (words(&["ebb", "flood", "ebb"]), words(&["neap", "spring"]));
        round_trip(link, &[first.clone(), first.clone(), second, every_layout(5), first]);
    });
}

/// Every buffer of `data` that has bytes.
fn buffer_addresses(data: &ArrayData) -> Vec<usize> {
    let buffers = data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer()));
    let own = buffers.filter(|buffer| !buffer.is_empty()).map(|buffer| buffer.as_ptr().addr());
    own.chain(data.child_data().iter().flat_map(buffer_addresses)).collect()
}

/// Whether `address` lies in a partition's shared pool, as the kernel lists them.
fn is_in_a_shared_pool(address: usize) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("/memfd:tidegate-payload")).any(|line| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (bounds.next().unwrap()..bounds.next().unwrap()).contains(&address)
    })
}

#[test]
fn arrays_point_into_the_pool_even_after_both_nodes_are_gone() {
    on_each_transport(|mut link| {
        link.writer.write(0, &every_layout(100)).unwrap();
        let Ok(Some(Item::Records(records))) = link.reader.gate_mut().next() else { panic!("no record") };
        let record = records.iter().next().unwrap().as_ptr_range();
        let record = record.start.addr()..record.end.addr();
        records.put_back();
        let Some(Ok(Received::Batch { batch, .. })) = link.reader.next() else { panic!("no batch") };
        let transport = link.transport;
        assert_eq!(link.reader.gate_mut().metrics().channels[0].transport, Some(transport));
        drop(link);

        let addresses = buffer_addresses(&StructArray::from(batch.clone()).to_data());
        assert!(addresses.len() > 30 && addresses.iter().all(|address| record.contains(address)));
        assert_eq!(is_in_a_shared_pool(record.start), transport == Transport::Shm);
        assert_eq!(batch, every_layout(100));
    });
}

#[test]
fn a_batch_larger_than_the_pool_arrives_as_one_batch() {
    on_each_transport(|link| {
        let large = every_layout(30_000);
        assert!(encoded(&large).len() > 3 * POOL_BYTES);
        round_trip(link, &[every_layout(3), large, every_layout(4)]);
    });
}

#[test]
fn a_reader_may_keep_many_times_the_pool() {
    on_each_transport(|link| {
        let batch = |at| single(Int64Array::from_iter_values(at..at + 5000));
        round_trip(link, &(0..500).map(batch).collect::<Vec<_>>());
    });
}

#[test]
fn a_slice_of_views_leaves_the_other_strings_behind() {
    on_each_transport(|link| {
        let texts = (0..10_000).map(|row| format!("the tide table, line {row}"));
        let slice = single(StringViewArray::from_iter_values(texts)).slice(70, 2);
        let received = round_trip(link, &[slice]).remove(0);
        let data = received.column(0).as_string_view().data_buffers();
        assert_eq!(data.iter().map(|data| data.len()).sum::<usize>(), 2 * 23);
    });
}

#[test]
fn events_keep_their_place_and_each_channel_has_its_own_dictionaries() {
    on_each_transport(|mut link| {
        let sent = [words(&["ebb"]), words(&["flood"])];
        for time in 0..2 {
            link.writer.write(0, &sent[0]).unwrap();
            link.writer.write(1, &sent[1]).unwrap();
            link.writer.partition_mut().emit(&Event::Watermark(time)).unwrap();
        }
        let _finish = link.writer.finish();
        let mut seen = [String::new(), String::new()];
        for received in link.reader {
            match received.unwrap() {
                Received::Batch { channel, batch } => {
                    assert_eq!(batch, sent[channel]);
                    seen[channel] += "batch ";
                }
                Received::Event { channel, event } => seen[channel] += &format!("{event:?} "),
            }
        }
        assert_eq!(seen, ["batch Watermark(0) batch Watermark(1) End "; 2]);
    });
}

#[test]
fn a_dropped_write_never_arrives_and_the_next_one_does() {
    on_each_transport(|link| {
        let mut writer = link.writer;
        // Nobody reads yet, so some write must wait.
        let batch = |number: usize| words(&[&number.to_string().repeat(20_000)]);
        let waits = |writer: &mut BatchWriter, number| {
            let batch = batch(number);
            let write = std::pin::pin!(writer.write_async(0, &batch));
            write.poll(&mut Context::from_waker(Waker::noop())).map(Result::unwrap).is_pending()
        };
        let dropped = (0..10_000).find(|&number| waits(&mut writer, number)).unwrap();

        let reader = std::thread::spawn(|| batches(link.reader));
        writer.write(0, &batch(dropped)).unwrap();
        writer.finish().wait().unwrap();
        assert!(reader.join().unwrap() == (0..=dropped).map(batch).collect::<Vec<_>>());
    });
}

fn encoded(batch: &RecordBatch) -> Vec<u8> {
    EncodedBatch::new(batch).unwrap().parts().concat()
}

/// Checks that `record` fails its own channel with `complaint`, and no other channel.
fn refuse(mut link: Link, record: &[u8], complaint: &str) {
    link.writer.partition_mut().write(0, record).unwrap();
    link.writer.write(1, &words(&["ebb"])).unwrap();
    let _finish = link.writer.finish();
    let (mut errors, mut batches) = (Vec::new(), Vec::new());
    for received in link.reader {
        match received {
            Ok(Received::Batch { batch, .. }) => batches.push(batch),
            Ok(Received::Event { .. }) => {}
            Err(Error::Decode { channel, cause }) => errors.push((channel, cause.to_string())),
            Err(error) => panic!("{error}"),
        }
    }
    assert_eq!(batches, [words(&["ebb"])]);
    assert!(matches!(&errors[..], [(0, cause)] if cause.contains(complaint)), "{errors:?}");
}

/// A record of one string view, with the string's last byte made invalid.
fn invalid_text(text: &str) -> Vec<u8> {
    let mut record = encoded(&single(StringViewArray::from(vec![text])));
    let start = record.windows(text.len()).position(|bytes| bytes == text.as_bytes());
    record[start.unwrap() + text.len() - 1] = 0xff;
    record
}

#[test]
fn a_record_that_is_no_batch_fails_its_channel_alone() {
    on_each_transport(|link| refuse(link, b"high water", "continuation marker"));
    on_each_transport(|link| refuse(link, b"", "ends before"));
    on_each_transport(|link| {
        let record = encoded(&every_layout(9));
        refuse(link, &record[..record.len() / 2], "ends before");
    });
    on_each_transport(|link| refuse(link, &encoded(&words(&["ebb"])).repeat(2), "goes on"));
}

#[test]
fn a_damaged_record_is_refused_or_gives_valid_arrays() {
    let (whole, mut refused) = (encoded(&every_layout(9)), 0);
    for seed in generate::seeds() {
        let (mut rng, mut record) = (fastrand::Rng::with_seed(seed), whole.clone());
        for _ in 0..rng.usize(1..4) {
            record[rng.usize(..whole.len())] = [0, 1, 0x7f, 0xff, rng.u8(..)][rng.usize(..5)];
        }
        match tidegate_arrow::Decoder::default().decode(&arrow::buffer::Buffer::from_slice_ref(&record)) {
            Ok(batch) => {
                let mut checks = batch.columns().iter().map(|column| column.to_data().validate_full());
                assert!(checks.all(|check| check.is_ok()), "seed {seed}");
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 0);
}

#[test]
fn text_that_is_not_utf8_is_refused() {
    on_each_transport(|link| refuse(link, &invalid_text("twelve bytes"), "UTF-8"));
    on_each_transport(|link| refuse(link, &invalid_text("more than twelve bytes"), "UTF-8"));
}

#[test]
fn a_dropped_writer_is_an_error_to_an_async_reader() {
    on_each_transport(|mut link| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            link.writer.write_async(0, &words(&["ebb"])).await.unwrap();
            assert!(matches!(link.reader.next_async().await, Some(Ok(Received::Batch { .. }))));
            drop(link.writer);
            let Some(Err(Error::Channel(error))) = link.reader.next_async().await else {
                panic!("the cut stream looks finished");
            };
            assert_eq!(error.kind(), ErrorKind::ProducerFailed, "{error}");
        });
    });
}
