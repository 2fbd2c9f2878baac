//! The stored form of an input's state, and what a restore refuses.

use tidegate::{ErrorKind, Event, Flush, Input, InputEvent, InputItem, InputState, Message, Record};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via};
use crate::rig::{Rig, barrier, unaligned};
use crate::stage::StageRig;

/// Every later release must read these files. `docs/state-format.md` walks through them.
const VERSION_1: &[u8] = include_bytes!("data/state-v1.bin");
const VERSION_2: &[u8] = include_bytes!("data/state-v2.bin");
const VERSION_3: &[u8] = include_bytes!("data/state-v3.bin");

/// Takes the checkpoint that the fixture holds.
fn take_checkpoint(pair: &Pair) -> InputState {
    let mut rig = Rig::with(pair, 2, |partition| partition.alignment(64).flush(Flush::Manual), unaligned);
    rig.emit(0, Event::Watermark(10));
    rig.emit(1, Event::Idle);
    assert_eq!(rig.event(), InputEvent::Watermark(10));
    rig.input.hold_records(true);
    rig.partition(0).write(0, b"tide").unwrap();
    rig.partition(0).write(0, Record::new(b"gate").with_timestamp(15)).unwrap();
    let user = Event::User("note".into());
    for event in [Event::Watermark(20), Event::Idle, Event::Active, user] {
        rig.emit(0, event);
    }
    drop(rig.take_partition(0).finish());
    rig.emit(1, barrier(7));
    rig.expect_checkpoint(7).into_state()
}

fn refusal(bytes: &[u8]) -> String {
    let error = InputState::from_bytes(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidState);
    error.to_string()
}

#[test]
fn every_state_is_written_as_version_3_which_only_adds_to_the_others() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let written = |bytes| InputState::from_bytes(bytes).unwrap().to_bytes();
    for (new, old) in [
        (take_checkpoint(&pair).to_bytes(), VERSION_1),
        (written(VERSION_1), VERSION_1),
        (written(VERSION_2), VERSION_2),
    ] {
        assert!(new[8] == 3 && new[12..].starts_with(&old[12..old.len() - 4]));
    }
    assert_eq!(written(VERSION_3), VERSION_3);
    let state = InputState::from_bytes(VERSION_3).unwrap();
    let channel = &state.channels()[0];
    assert_eq!((channel.partition(), channel.position()), ("words", "7+2@00000000000000ab".parse().ok()));
}

#[test]
fn an_old_state_with_records_is_not_redistributed_twice() {
    // Without its number of consumers, it may be one of any number.
    let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
    bytes[28] = 0;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    let twice = [(); 2].map(|()| InputState::from_bytes(&bytes).unwrap());
    let error = InputState::redistribute(&twice, 1, |record| [(0, record.place)]).unwrap_err();
    assert!(error.to_string().contains("same consumer"), "{error}");
}

#[test]
fn version_1_restores() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let state = InputState::from_bytes(VERSION_1).unwrap();
    assert_eq!((state.checkpoint_id(), state.records()), (7, 2));
    let mut rig = Rig::new(&pair, 2, |input| input.consumers(1).restore(state));
    let Some(InputItem::Records(records)) = rig.input.next().unwrap() else { panic!("no records") };
    assert!(records.timestamped().eq([(None, &b"tide"[..]), (Some(15), b"gate")]));
    assert!(records.iter().all(|record| record.as_ptr().addr().is_multiple_of(64)));
    let user = InputEvent::User { channel: 0, payload: "note".into() };
    assert_eq!([rig.event(), rig.event()], [InputEvent::Watermark(20), user]);
    rig.emit(1, Event::Idle);
    assert_eq!(rig.event(), InputEvent::Idle);
}

#[test]
fn version_2_restores_a_stages_output() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let state = InputState::from_bytes(VERSION_2).unwrap();
    assert_eq!(state.records(), 2);
    let mut rig = StageRig::new(&pair, |input| unaligned(input).restore(state));
    assert_eq!(rig.event(), InputEvent::Watermark(10));
    let messages = [(); 3].map(|()| match rig.sink.gate.next_message().unwrap().unwrap() {
        Message::Record { bytes, timestamp, .. } => Ok((bytes, timestamp)),
        other => Err(other),
    });
    let watermark = Message::Event { channel: 0, event: Event::Watermark(10) };
    assert_eq!(messages, [Ok(("tide".into(), None)), Ok(("gate".into(), Some(15))), Err(watermark)]);
}

#[test]
fn a_channel_that_was_idle_at_the_checkpoint_moves_time_after_the_restart() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    for in_flight in [false, true] {
        let mut rig = Rig::new(&pair, 1, unaligned);
        if in_flight {
            rig.input.hold_records(true);
            rig.write(0, 1);
        }
        rig.emit(0, Event::Idle);
        if !in_flight {
            assert_eq!(rig.event(), InputEvent::Idle);
        }
        rig.emit(0, barrier(1));
        let state = rig.expect_checkpoint(1).into_state();

        let mut rig = Rig::new(&pair, 1, |input| unaligned(input).restore(state));
        rig.emit(0, Event::Watermark(5));
        rig.emit(0, Event::Idle);
        let replayed = if in_flight { &[InputEvent::Idle, InputEvent::Active][..] } else { &[] };
        for event in [replayed, &[InputEvent::Watermark(5), InputEvent::Idle]].concat() {
            assert_eq!(rig.event(), event);
        }
    }
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    (0..VERSION_1.len()).for_each(|len| drop(refusal(&VERSION_1[..len])));
    for bit in 0..VERSION_1.len() * 8 {
        let mut damaged = VERSION_1.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let cause = match bit / 8 {
            0..8 => "does not start as",
            8..12 if damaged[8..12] != VERSION_3[8..12] => "format version",
            _ => "checksum",
        };
        assert!(refusal(&damaged).contains(cause));
    }
    assert!(refusal(&[VERSION_1, b"\n"].concat()).contains("checksum"));
}

#[test]
fn nonsense_under_a_good_checksum_is_refused_or_read_exactly() {
    [VERSION_1, VERSION_2, VERSION_3].iter().for_each(|stored| change_each_byte(&stored[..stored.len() - 4]));
}

fn change_each_byte(body: &[u8]) {
    for (index, value) in (12..body.len()).flat_map(|index| [0, 1, 5, 0x80, 0xff].map(|value| (index, value)))
    {
        let mut bytes = body.to_vec();
        bytes[index] = value;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        match InputState::from_bytes(&bytes) {
            Ok(state) => assert!(state.to_bytes()[12..].starts_with(&bytes[12..body.len()])),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidState),
        }
    }
}

#[test]
fn records_in_flight_are_not_restored_at_another_scale() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    for (consumers, subpartitions, cause) in [
        (2, &[0, 0][..], "`consumers` 1, which is now 2"),
        (1, &[0, 0, 0], "2 channels, and this gate has 3"),
        (1, &[0, 1], "subpartition 0 on channel 1, which now reads 1"),
    ] {
        let gate =
            subpartitions.iter().fold(pair.consumer.gate(), |gate, &index| gate.unknown_channel("p", index));
        let state = InputState::from_bytes(VERSION_1).unwrap();
        let error =
            Input::builder(gate.open().unwrap()).consumers(consumers).restore(state).open().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidState && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_aligned_checkpoint_restores_at_any_scale_with_its_watermark() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = Rig::new(&pair, 1, |input| input);
    rig.emit(0, Event::Watermark(10));
    rig.emit(0, barrier(1));
    assert_eq!(rig.event(), InputEvent::Watermark(10));
    let state = rig.expect_checkpoint(1).into_state();

    let mut rig = Rig::new(&pair, 2, |input| input.consumers(3).restore(state));
    for (channel, watermark) in [(0, 30), (1, 5), (1, 20)] {
        rig.emit(channel, Event::Watermark(watermark));
    }
    assert_eq!(rig.event(), InputEvent::Watermark(20));
}

#[test]
fn records_in_flight_are_not_restored_to_channels_that_have_changed_places() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let input = |names: [&str; 2]| {
        let gate =
            names.iter().fold(pair.consumer.gate(), |gate, name| gate.channel(&pair.address, *name, 0));
        unaligned(Input::builder(gate.open().unwrap()))
    };
    let mut sides = ["build", "probe"].map(|name| pair.producer.partition(name).open().unwrap());
    sides[0].write(0, "in flight").unwrap();
    sides.iter_mut().for_each(|side| side.emit(&barrier(1)).unwrap());
    let mut join = input(["build", "probe"]).open().unwrap();
    join.hold_records(true);
    let state = loop {
        if let Some(InputItem::Event(InputEvent::Completed(done))) = join.next().unwrap() {
            break crate::rig::stored(done.state());
        }
    };
    for names in [["build", "probe"], ["build-2", "probe-2"]] {
        input(names).restore(state.clone()).open().unwrap();
    }
    let error = input(["probe", "build"]).restore(state).open().unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidState && error.to_string().contains("another order"),
        "{error}"
    );
}
