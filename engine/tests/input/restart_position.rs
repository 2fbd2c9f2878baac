//! Where the stored channels of a restored input start.

use tidegate::{
    CheckpointMode, ErrorKind, Event, Input, InputBuilder, InputEvent, InputItem, InputState, Position, Store,
};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via};
use crate::rig::{barrier, stored};

/// Stores the numbers 1 to 10, with barrier 1 after 5 and barrier 2 after 10, as the partition `sums`.
/// The partition `early` has the number 100, and ends before any barrier.
fn store(pair: &Pair) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let [mut sums, mut early] =
        ["sums", "early"].map(|name| pair.producer.partition(name).store(folder.path()).open().unwrap());
    for number in 1..=10u8 {
        sums.write(0, &[number]).unwrap();
        if number % 5 == 0 {
            sums.emit(&barrier((number / 5).into())).unwrap();
        }
    }
    early.write(0, &[100]).unwrap();
    early.emit(&Event::EndOfData).unwrap();
    [sums, early].into_iter().for_each(|partition| partition.finish().wait().unwrap());
    folder
}

fn input(pair: &Pair, channels: &[(&str, Position)]) -> InputBuilder {
    let gate = channels.iter().fold(pair.consumer.gate(), |gate, &(name, position)| {
        gate.channel(&pair.address, name, 0).starting_at(position)
    });
    Input::builder(gate.open().unwrap()).consumers(1)
}

/// Adds the records to `sum` up to the snapshot of checkpoint `id`. After an error none may complete.
fn sum_up_to(id: u64, input: InputBuilder, mut sum: u8) -> tidegate::Result<(u8, InputState)> {
    let (mut input, mut failure) = (input.open()?, None);
    loop {
        match input.next() {
            Ok(Some(InputItem::Records(records))) => {
                sum = records.fold(sum, |sum, record| sum.saturating_add(record[0]))
            }
            Ok(Some(InputItem::Event(InputEvent::Completed(done)))) if done.id() == id => {
                assert!(failure.is_none());
                return Ok((sum, stored(done.state())));
            }
            Ok(Some(_)) => {}
            Ok(None) => return Err(failure.expect("the checkpoint never came")),
            Err(error) => failure = Some(error),
        }
    }
}

#[track_caller]
fn assert_refused(outcome: tidegate::Result<(u8, InputState)>, channel: usize, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.channel()), (ErrorKind::InvalidState, Some(channel)), "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

/// `state` as version 2 had it, without positions. It has no outputs and nothing in flight.
fn as_version_2(state: &InputState) -> InputState {
    let mut bytes = state.to_bytes()[..36 + 21 * state.channels().len() + 5].to_vec();
    bytes[8] = 2;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    InputState::from_bytes(&bytes).unwrap()
}

#[test]
fn a_state_starts_its_channels_wherever_the_gate_was_to_start_them() {
    for via in [Via::Thread, Via::Poll] {
        let (pair, _deadline) = (Pair::new(via), deadline());
        let _folder = store(&pair);
        let both = |position| input(&pair, &[("sums", position), ("early", position)]);
        let (sum, state) = sum_up_to(1, both(Position::START), 0).unwrap();
        assert!(state.channels().iter().map(|channel| channel.has_finished()).eq([false, true]));
        let [after_1, after_2] = [1, 2].map(Position::after_barrier);
        for position in [Position::START, Position::OLDEST, Position::after_records(4), after_1, after_2] {
            let restored = || both(position).restore(state.clone());
            for input in [restored(), restored().partial_restart(2)] {
                let (sum, next) = sum_up_to(2, input, sum).unwrap();
                assert!(sum == 155 && next.channels()[1].position() == state.channels()[1].position());
            }
        }
    }
}

#[test]
fn a_restore_needs_neither_freed_files_nor_the_log_of_a_finished_channel() {
    let (pair, _deadline, folder) = (Pair::new(Via::Poll), deadline(), tempfile::tempdir().unwrap());
    let store = Store::new(folder.path()).segment_bytes(64 << 10);
    let [mut sums, early] =
        ["sums", "early"].map(|name| pair.producer.partition(name).store(store.clone()).open().unwrap());
    early.finish().wait().unwrap();
    (0..5000).for_each(|_| sums.write(0, &[0; 1000]).unwrap());
    sums.emit(&barrier(1)).unwrap();
    let both = || input(&pair, &[("sums", Position::START), ("early", Position::START)]);
    let (_, state) = sum_up_to(1, both(), 0).unwrap();
    pair.producer.stored("sums").unwrap().free_before_checkpoint(1).unwrap();
    pair.producer.stored("early").unwrap().delete().unwrap();
    assert_eq!(
        sum_up_to(1, input(&pair, &[("sums", Position::START)]), 0).unwrap_err().kind(),
        ErrorKind::NoSuchPosition
    );
    sums.write(0, &[7]).unwrap();
    sums.emit(&barrier(2)).unwrap();
    assert_eq!(sum_up_to(2, both().restore(state), 0).unwrap().0, 7);
}

#[test]
fn a_producer_that_was_read_up_to_its_barrier_may_restart_without_its_log() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let _folder = store(&pair);
    let (sum, state) = sum_up_to(1, input(&pair, &[("sums", Position::START)]), 0).unwrap();
    for is_stored in [false, true] {
        let (pair, folder) = (Pair::new(Via::Poll), tempfile::tempdir().unwrap());
        let sums = pair.producer.partition("sums");
        let mut sums = if is_stored { sums.store(folder.path()) } else { sums }.open().unwrap();
        sums.write(0, &[40]).unwrap();
        sums.emit(&barrier(2)).unwrap();
        let restored = || input(&pair, &[("sums", Position::START)]).restore(state.clone());
        assert_eq!(sum_up_to(2, restored(), sum).unwrap().0, 55);
        if is_stored {
            let error = sum_up_to(2, restored().partial_restart(2), sum).unwrap_err();
            assert_eq!((error.kind(), error.channel()), (ErrorKind::NoSuchPosition, Some(0)));
        }
    }
}

#[test]
fn an_old_state_gives_the_right_sum_or_is_refused() {
    for via in [Via::Thread, Via::Poll] {
        let (pair, _deadline) = (Pair::new(via), deadline());
        let _folder = store(&pair);
        let (sum, state) = sum_up_to(1, input(&pair, &[("sums", Position::START)]), 0).unwrap();
        let restored = |position| input(&pair, &[("sums", position)]).restore(as_version_2(&state));
        for position in [Position::after_barrier(1), Position::after_records(5)] {
            assert_eq!(sum_up_to(2, restored(position).partial_restart(2), sum).unwrap().0, 55);
        }
        for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::Unaligned] {
            for position in
                [Position::START, Position::OLDEST, Position::after_records(4), Position::after_barrier(2)]
            {
                let restored = || restored(position).mode(mode);
                assert_refused(sum_up_to(2, restored().partial_restart(2), sum), 0, "barrier:1");
                assert_refused(sum_up_to(2, restored(), sum), 0, "barrier:1");
            }
        }
    }
}

#[test]
fn a_forgotten_position_of_an_old_state_is_refused_before_any_record() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let _folder = store(&pair);
    let from_the_start = || input(&pair, &[("sums", Position::START)]);
    let (_, state) = sum_up_to(1, from_the_start(), 0).unwrap();
    let mut input = from_the_start().restore(as_version_2(&state)).partial_restart(2).open().unwrap();
    assert_eq!(input.next().unwrap_err().kind(), ErrorKind::InvalidState);
}

#[test]
fn a_channel_that_had_ended_before_an_old_state_is_not_read_again() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let _folder = store(&pair);
    let both = |sums, early| input(&pair, &[("sums", sums), ("early", early)]);
    let (sum, state) = sum_up_to(1, both(Position::START, Position::START), 0).unwrap();
    let restart = |early| {
        sum_up_to(
            2,
            both(Position::after_barrier(1), early).restore(as_version_2(&state)).partial_restart(2),
            sum,
        )
    };
    assert_eq!(restart(Position::after_records(1)).unwrap().0, 155);
    assert_refused(restart(Position::START), 1, "had ended");
}

#[test]
fn a_position_that_was_freed_fails_a_channel_that_asked_for_the_oldest() {
    let (pair, _deadline, folder) = (Pair::new(Via::Thread), deadline(), tempfile::tempdir().unwrap());
    let store = Store::new(folder.path()).segment_bytes(64 << 10);
    let mut sums = pair.producer.partition("sums").store(store).open().unwrap();
    let oldest = || input(&pair, &[("sums", Position::OLDEST)]);
    sums.emit(&barrier(1)).unwrap();
    let (_, state) = sum_up_to(1, oldest(), 0).unwrap();
    (0..5000).for_each(|_| sums.write(0, &[0; 1000]).unwrap());
    sums.emit(&barrier(2)).unwrap();
    pair.producer.stored("sums").unwrap().free_before_checkpoint(2).unwrap();
    assert_eq!(sum_up_to(2, oldest().restore(state), 0).unwrap_err().kind(), ErrorKind::NoSuchPosition);
}

#[test]
fn another_partition_in_the_place_of_a_finished_one_is_read() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let folder = store(&pair);
    let with = |name| input(&pair, &[("sums", Position::START), (name, Position::START)]);
    let (sum, state) = sum_up_to(1, with("early"), 0).unwrap();
    let mut next = pair.producer.partition("next").store(folder.path()).open().unwrap();
    next.write(0, &[50]).unwrap();
    next.emit(&barrier(2)).unwrap();
    assert_eq!(sum_up_to(2, with("next").restore(state), sum).unwrap().0, 205);
}

#[test]
fn at_least_once_drops_only_the_repeats_of_a_channel_that_ended_after_its_barrier() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let open = |names: [&str; 2]| names.map(|name| pair.producer.partition(name).open().unwrap());
    let input = |names: [&str; 2]| {
        input(&pair, &names.map(|name| (name, Position::START))).mode(CheckpointMode::AtLeastOnce)
    };
    for (run, (events, expected)) in
        [([Event::EndOfData, barrier(1)], 7), ([barrier(1), Event::EndOfData], 0)].into_iter().enumerate()
    {
        let names = ["a", "b", "c", "d"].map(|name| format!("{name}{run}"));
        let (before, after) = ([&*names[0], &*names[1]], [&*names[2], &*names[3]]);
        let ([mut ended, mut slow], mut first) = (open(before), input(before).open().unwrap());
        events.iter().chain([&Event::User("read".into())]).for_each(|event| ended.emit(event).unwrap());
        let state = loop {
            match first.next().unwrap().unwrap() {
                InputItem::Event(InputEvent::User { .. }) => slow.emit(&barrier(1)).unwrap(),
                InputItem::Event(InputEvent::Completed(done)) => break stored(done.state()),
                _ => {}
            }
        };
        let mut restarted = open(after);
        restarted[0].write(0, &[7]).unwrap();
        restarted.iter_mut().for_each(|partition| partition.emit(&barrier(2)).unwrap());
        assert_eq!(sum_up_to(2, input(after).restore(state), 0).unwrap().0, expected);
    }
}
