//! Typed records.

use tidegate::{Codec, ErrorKind, Item, Partition, PodCodec};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, on_every_transport};

/// Decodes all that `write` sends on channel 1.
fn exchange<C: Codec, T>(
    pair: &Pair,
    alignment: usize,
    mut codec: C,
    write: impl FnOnce(&mut Partition, &mut C),
    own: impl Fn(C::Decoded<'_>) -> T,
) -> Vec<Result<T, String>> {
    let mut partition =
        pair.producer.partition("typed").subpartitions(2).alignment(alignment).open().unwrap();
    write(&mut partition, &mut codec);
    let (ending, mut gate, mut values) = (partition.finish(), pair.gate("typed", 2), Vec::new());
    while let Some(item) = gate.next().unwrap() {
        if let Item::Records(records) = item {
            values.extend(records.decode(&codec).map(|value| {
                value.map(&own).map_err(|error| {
                    assert_eq!((error.kind(), error.channel()), (ErrorKind::Codec, Some(1)));
                    error.to_string()
                })
            }));
        }
    }
    ending.wait().unwrap();
    values
}

#[test]
fn plain_data_is_read_in_place_and_a_bad_record_does_not_stop_the_stream() {
    on_every_transport(|pair| {
        let write = |partition: &mut Partition, codec: &mut PodCodec<u128>| {
            partition.write_value(1, codec, &7).unwrap();
            partition.write(1, b"short").unwrap();
            partition.write_value(1, codec, &u128::MAX).unwrap();
        };
        let cause = "channel 1: cannot decode a record: `u128` has 16 bytes, and the record has 5";
        let values = exchange(pair, 16, PodCodec::new(), write, |value: &u128| *value);
        assert_eq!(values, [Ok(7), Err(cause.into()), Ok(u128::MAX)]);
    });
}

#[test]
fn a_misaligned_record_names_the_setting() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let write =
        |partition: &mut Partition, codec: &mut PodCodec<u64>| partition.write_value(1, codec, &7).unwrap();
    let values = exchange(&pair, 4, PodCodec::new(), write, |value: &u64| *value);
    assert!(values[0].as_ref().unwrap_err().contains("`alignment(8)`"), "{values:?}");
}

#[cfg(feature = "serde")]
#[test]
fn serde_values_arrive_and_a_bad_record_does_not_stop_the_stream() {
    type Value = (String, Option<i64>);
    on_every_transport(|pair| {
        let [first, last]: [Value; 2] = [("tide".into(), Some(-3)), (String::new(), None)];
        let write = |partition: &mut Partition, codec: &mut tidegate::SerdeCodec<Value>| {
            partition.write_value(1, codec, &first).unwrap();
            partition.write(1, b"\x09cut").unwrap();
            partition.write(1, b"\0\0more").unwrap();
            partition.write_value(1, codec, &last).unwrap();
        };
        let values = exchange(pair, 4, tidegate::SerdeCodec::new(), write, |value| value);
        assert!(values[1].is_err() && values[2].as_ref().unwrap_err().contains("4 bytes follow"));
        assert_eq!([&values[0], &values[3]], [&Ok(first), &Ok(last)]);
    });
}

#[cfg(feature = "serde")]
#[test]
fn every_event_can_be_stored() {
    use tidegate::{Barrier, Event};
    let events = vec![
        Event::Barrier(Barrier::new(7, -1).with_payload("where")),
        Event::CancelCheckpoint(7),
        Event::Watermark(i64::MIN),
        Event::Idle,
        Event::Active,
        Event::EndOfData,
        Event::User(vec![0, 255].into()),
        Event::End,
    ];
    let mut codec = tidegate::SerdeCodec::<Vec<Event>>::new();
    let record = codec.encode(&events).unwrap().to_vec();
    assert_eq!(codec.decode(&record).unwrap(), events);
    let json = serde_json::to_string(&events).unwrap();
    assert_eq!(serde_json::from_str::<Vec<Event>>(&json).unwrap(), events);
}
