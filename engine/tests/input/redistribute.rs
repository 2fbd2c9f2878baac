//! Dealing states with records in flight out to another number of consumers.

use tidegate::{
    ErrorKind, Event, InFlightRecord, Input, InputEvent, InputItem, InputState, PartitionBuilder, Place,
    Record,
};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via};
use crate::rig::{Rig, barrier, stored, unaligned};

/// The state of one of two consumers, at `watermark`, with the numbers in flight on channel 1.
fn state_of(pair: &Pair, id: u64, watermark: i64, numbers: std::ops::Range<u8>) -> InputState {
    let mut rig =
        Rig::with(pair, 2, |partition| partition.alignment(64), |input| unaligned(input).consumers(2));
    (0..2).for_each(|channel| rig.emit(channel, Event::Watermark(watermark)));
    assert_eq!(rig.event(), InputEvent::Watermark(watermark));
    rig.input.hold_records(true);
    for number in numbers.clone() {
        rig.partition(1).write(0, Record::new(&[number]).with_timestamp(number.into())).unwrap();
    }
    for event in [Event::Watermark(99), Event::User(vec![numbers.start].into()), barrier(id)] {
        rig.emit(1, event);
    }
    rig.emit(0, barrier(id));
    stored(rig.expect_checkpoint(id).state())
}

fn by_number(record: &InFlightRecord<'_>) -> [(usize, Place); 1] {
    [(usize::from(record.bytes[0] % 3), record.place)]
}

#[test]
fn each_record_and_user_event_reaches_its_new_owner_in_order_at_the_least_watermark() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let old = [state_of(&pair, 7, 20, 0..100), state_of(&pair, 7, 10, 100..200)];
    for (owner, state) in (0..).zip(InputState::redistribute(&old, 3, by_number).unwrap()) {
        assert_eq!((state.checkpoint_id(), state.watermark()), (7, Some(10)));
        assert_eq!(stored(&state), state);
        let mut rig = Rig::new(&pair, 3, |input| unaligned(input).consumers(3).restore(stored(&state)));
        let mut got = Vec::new();
        while let std::task::Poll::Ready(item) = rig.input.try_next() {
            match item.unwrap().unwrap() {
                InputItem::Records(records) => {
                    assert!(records.channel() == 1 && records.iter().all(|it| it.as_ptr().addr() % 64 == 0));
                    got.extend(records.timestamped().map(|(timestamp, record)| (timestamp, record[0])));
                }
                InputItem::Event(InputEvent::User { channel: 1, payload }) => got.push((None, payload[0])),
                other => panic!("{other:?}"),
            }
        }
        let sent = |start: u8| {
            (start..start + 100).map(|number| (Some(number.into()), number)).chain([(None, start)])
        };
        assert_eq!(got, Vec::from_iter(sent(0).chain(sent(100)).filter(|(_, number)| number % 3 == owner)));

        // Its next checkpoint is an ordinary one.
        (0..3).for_each(|channel| rig.emit(channel, barrier(8)));
        // The flag follows a header of 36 bytes, and three empty channels of 21.
        assert_eq!(rig.expect_checkpoint(8).state().to_bytes()[36 + 3 * 21], 0);
    }
}

#[test]
fn a_record_can_go_to_every_consumer_or_to_none() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let old = [state_of(&pair, 7, 0, 0..10), state_of(&pair, 7, 0, 0..10)];
    // Both consumers hold the same broadcast records, so one copy of them serves all.
    let from_the_first = |record: &InFlightRecord<'_>| {
        let place = record.place;
        (0..if record.state == 0 && !record.is_user_event { 3 } else { 0 })
            .map(move |consumer| (consumer, place))
    };
    let new = InputState::redistribute(&old, 3, from_the_first).unwrap();
    assert!(new.iter().map(InputState::records).eq([10; 3]));
}

#[test]
fn what_would_lose_records_is_refused() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let [first, second, later] = [7, 7, 8].map(|id| state_of(&pair, id, 0, 0..10));
    let both = [first.clone(), second];
    let to = |place| InputState::redistribute(&both, 1, |_| [(0, place)]);
    for (outcome, cause) in [
        (
            InputState::redistribute(&both[..1], 3, by_number),
            "it had 2 consumers, and the states given are 1",
        ),
        (InputState::redistribute(&[first, later], 3, by_number), "is of checkpoint 8"),
        (InputState::redistribute(&[], 3, by_number), "at least one state"),
        (InputState::redistribute(&both, 0, by_number), "1 to 10000 consumers"),
        (InputState::redistribute(&both, 2, by_number), "consumer 2, and there are 2"),
        (to(Place::Channel(usize::MAX)), "cannot be"),
        (to(Place::Output { output: 0, subpartition: None }), "cannot be"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let state = InputState::redistribute(&both, 3, by_number).unwrap().remove(0);
    for (channels, consumers, cause) in [(1, 3, "2 channels, and this gate has 1"), (2, 2, "`consumers` 3")] {
        let error = Input::builder(pair.gate("p", channels))
            .consumers(consumers)
            .restore(state.clone())
            .open()
            .unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidState && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn one_consumers_state_cannot_stand_for_two() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = Rig::new(&pair, 1, |input| input);
    rig.emit(0, barrier(7));
    let (empty, filled) = (rig.expect_checkpoint(7).into_state(), state_of(&pair, 7, 0, 0..10));
    let dealt = InputState::redistribute(std::slice::from_ref(&empty), 2, by_number).unwrap();
    InputState::redistribute(&dealt, 3, by_number).unwrap();
    for state in [&empty, &filled, &dealt[0]] {
        let error = InputState::redistribute(&[state.clone(), stored(state)], 3, by_number).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidState);
        assert!(error.to_string().contains("states 0 and 1 are of the same consumer"), "{error}");
    }
}

/// The states of 85 consumers, whose producers have set their number of key groups or not.
fn states_of_85(pair: &Pair, key_groups: Option<usize>) -> Vec<InputState> {
    let name = crate::rig::unique_name();
    let builder = pair.producer.partition(&name).subpartitions(85);
    let mut partition = key_groups.into_iter().fold(builder, PartitionBuilder::key_groups).open().unwrap();
    partition.emit(&barrier(1)).unwrap();
    let state = |index| {
        let gate = pair.consumer.gate().channel(&pair.address, &name, index).open().unwrap();
        let mut input = Input::builder(gate).consumers(85).open().unwrap();
        loop {
            if let Some(InputItem::Event(InputEvent::Completed(done))) = input.next().unwrap() {
                return stored(done.state());
            }
        }
    };
    (0..85).map(state).collect()
}

#[test]
fn a_rescale_that_changes_the_key_groups_is_refused() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let (default, fixed) = (states_of_85(&pair, None), states_of_85(&pair, Some(128)));
    let rescale = |states: &[InputState], consumers| {
        let restored = Input::builder(pair.gate("p", 1)).consumers(consumers).restore(states[0].clone());
        [InputState::redistribute(states, consumers, by_number).map(drop), restored.open().map(drop)]
    };
    let named = Vec::from_iter(default.iter().map(|state| state.clone().with_key_groups(128)));
    for (states, consumers) in [(&default, 84), (&fixed, 86), (&named, 86)] {
        rescale(states, consumers).into_iter().for_each(Result::unwrap);
    }
    for (states, consumers, cause) in [(&default, 86, "from 128 to 256"), (&fixed, 129, "128 key groups")] {
        for error in rescale(states, consumers).map(Result::unwrap_err) {
            assert!(error.kind() == ErrorKind::InvalidState && error.to_string().contains(cause), "{error}");
        }
    }
}
