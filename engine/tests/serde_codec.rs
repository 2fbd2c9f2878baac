//! `SerdeCodec` gives back the value that was sent, or refuses it when writing.

#![cfg(feature = "serde")]

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use tidegate::{Codec, SerdeCodec};

trait Value: Serialize + DeserializeOwned + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Value for T {}

fn round_trip<T: Value>(codec: &mut SerdeCodec<T>, value: &T) {
    let record = codec.encode(value).unwrap().to_vec();
    assert_eq!(record, postcard::to_stdvec(value).unwrap(), "the format is plain postcard");
    assert_eq!(&codec.decode(&record).unwrap(), value);
}

/// Checks that `bad` is refused every time, also by a codec that has accepted `good`.
fn refused<T: Value>(good: T, bad: T, complaint: &str) {
    let mut codec = SerdeCodec::new();
    for _ in 0..2 {
        let error = codec.encode(&bad).expect_err("it was accepted").to_string();
        assert!(error.contains(complaint), "{error}");
        round_trip(&mut codec, &good);
    }
}

/// [`refused`] for a type with no good values, in each kind of container.
fn always_refused<T: Value + Clone>(bad: T, complaint: &str) {
    refused(None, Some(bad.clone()), complaint);
    refused(vec![Ok(1), Ok(2)], vec![Ok(1), Err(bad.clone()), Ok(2)], complaint);
    refused((1, BTreeMap::new()), (1, BTreeMap::from([(1, bad)])), complaint);
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
enum Ordinary {
    Unit,
    Newtype(Box<Ordinary>),
    Tuple(u128, f32, char),
    Struct {
        address: IpAddr,
        #[serde(default, rename = "names")]
        map: HashMap<String, Option<Ordinary>>,
        #[serde(skip)]
        cache: u8,
    },
}

#[test]
fn ordinary_types_keep_their_format() {
    let map = (0..50).map(|key| (key.to_string(), (key % 3 == 0).then_some(Ordinary::Unit))).collect();
    let mut codec = SerdeCodec::new();
    for value in [
        Ordinary::Newtype(Box::new(Ordinary::Unit)),
        Ordinary::Tuple(u128::MAX, 0.5, 'é'),
        Ordinary::Struct { address: [127, 0, 0, 1].into(), map, cache: 0 },
    ] {
        round_trip(&mut codec, &value);
    }
}

#[test]
fn a_field_that_is_sometimes_skipped_is_refused_when_it_is() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Named {
        #[serde(skip_serializing_if = "Option::is_none")]
        first: Option<u8>,
        second: u8,
        rest: Vec<u8>,
    }
    let named = |first| Named { first, second: 1, rest: vec![2, 1, 9] };
    refused(named(Some(3)), named(None), "the field `first` is skipped");

    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Unnamed(#[serde(skip_serializing_if = "Option::is_none")] Option<u8>, u8, Vec<u8>);
    refused(Unnamed(Some(3), 1, vec![2, 1, 9]), Unnamed(None, 1, vec![2, 1, 9]), "other fields");
}

#[test]
fn skipping_in_one_direction_is_refused() {
    #[derive(Clone, Serialize, Deserialize, PartialEq, Debug)]
    struct NotWritten(#[serde(skip_serializing)] u8, u8);
    always_refused(NotWritten(1, 2), "would not decode");

    #[derive(Clone, Serialize, Deserialize, PartialEq, Debug)]
    struct NotRead(#[serde(skip_deserializing)] u8, u8);
    always_refused(NotRead(1, 2), "would not decode");
}

#[test]
fn a_variant_after_a_skipped_one_is_refused() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    enum Level {
        Low,
        #[serde(skip)]
        _Internal,
        High,
        Highest,
    }
    refused(Level::Low, Level::High, "other fields or variants");
    refused(vec![Level::Low], vec![Level::Low, Level::High, Level::Low], "other fields or variants");
}

#[test]
fn types_that_need_a_self_describing_format_are_refused() {
    #[derive(Clone, Serialize, Deserialize, PartialEq, Debug)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
    }
    always_refused(Untagged::Number(1), "self-describing");

    #[derive(Clone, Serialize, Deserialize, PartialEq, Debug)]
    #[serde(tag = "type")]
    enum Tagged {
        Click { x: u8 },
    }
    always_refused(Tagged::Click { x: 1 }, "self-describing");

    #[derive(Clone, Serialize, Deserialize, PartialEq, Debug)]
    struct Flattened {
        #[serde(flatten)]
        rest: BTreeMap<String, u8>,
    }
    always_refused(Flattened { rest: BTreeMap::new() }, "`flatten`");
    always_refused(serde_json::json!({"x": 1}), "self-describing");
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
enum Tree {
    Leaf,
    Newtype(Box<Tree>),
    Optional(Option<Box<Tree>>),
    Tuple(Box<Tree>, ()),
    Struct { child: Box<Tree> },
    Sequence(Vec<Tree>),
    Map(BTreeMap<(), Tree>),
}

#[test]
fn depth_is_bounded_in_both_directions() {
    let chain = |depth| (0..depth).fold(Tree::Leaf, |tree, _| Tree::Struct { child: Box::new(tree) });
    refused(chain(512), chain(513), "more than 512 levels");
    round_trip(&mut SerdeCodec::new().with_max_depth(600), &chain(600));

    for level in [&[1][..], &[2, 1], &[3], &[4], &[5, 1], &[6, 1]] {
        let error = SerdeCodec::<Tree>::new().decode(&level.repeat(1_000_000)).unwrap_err();
        assert!(error.to_string().contains("more than 512 levels"), "{level:?}: {error}");
    }
}

#[test]
fn only_a_value_with_a_new_part_is_decoded_on_trial() {
    thread_local!(static TRIALS: Cell<usize> = const { Cell::new(0) });
    fn count<'de, D: Deserializer<'de>>(reader: D) -> Result<(), D::Error> {
        TRIALS.set(TRIALS.get() + 1);
        Deserialize::deserialize(reader)
    }
    #[derive(Serialize, Deserialize)]
    struct Counted(#[serde(deserialize_with = "count")] (), [Option<u8>; 8], Vec<Result<String, u8>>);

    let (mut codec, mut random) = (SerdeCodec::new(), fastrand::Rng::with_seed(1));
    for _ in 0..1_000 {
        let options = std::array::from_fn(|_| random.bool().then_some(1));
        let results = (0..random.u8(..20)).map(|n| if random.bool() { Ok(n.to_string()) } else { Err(n) });
        codec.encode(&Counted((), options, results.collect())).unwrap();
    }
    // Each trial learns at least one of the 18 choices.
    assert!((1..=18).contains(&TRIALS.get()), "{} trials", TRIALS.get());
}
