//! An input that restarts while its producers run on, and reads their output again.

use tidegate::{CheckpointMode, ErrorKind, Event, Input, InputEvent, InputState};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, on_every_transport};
use crate::rig::{Rig, aligned_barrier, barrier, stored, unaligned};

/// Checkpoint 1 of two channels, whose producers have sent these events.
fn first_checkpoint(pair: &Pair, events: [&[Event]; 2]) -> InputState {
    let mut rig = Rig::new(pair, 2, |input| input);
    for (channel, events) in events.into_iter().enumerate() {
        events.iter().chain([&barrier(1)]).for_each(|event| rig.emit(channel, event.clone()));
    }
    loop {
        if let InputEvent::Completed(checkpoint) = rig.event() {
            return stored(checkpoint.state());
        }
    }
}

#[test]
fn the_barriers_of_the_abandoned_attempt_begin_nothing_and_pause_nothing() {
    on_every_transport(|pair| {
        for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned] {
            let state = first_checkpoint(pair, [&[], &[]]);
            let mut rig =
                Rig::new(pair, 2, |input| input.mode(mode).consumers(1).restore(state).partial_restart(6));
            // Checkpoint 2 had reached both producers, and the others only one.
            rig.emit(1, barrier(2));
            for event in [barrier(2), aligned_barrier(3), Event::CancelCheckpoint(4), barrier(5)] {
                rig.emit(0, event);
                rig.write(0, 10);
            }
            rig.read_all();
            (0..2).for_each(|channel| rig.emit(channel, barrier(6)));
            assert_eq!(rig.expect_checkpoint(6).state().records(), 0);
        }
    });
}

#[test]
fn a_new_barrier_overtakes_the_replay_and_the_old_barriers_in_it() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 1, |input| unaligned(input).partial_restart(3));
        rig.input.hold_records(true);
        for event in [aligned_barrier(1), barrier(2), barrier(3)] {
            rig.write(0, 10);
            rig.emit(0, event);
        }
        assert_eq!(stored(rig.expect_checkpoint(3).state()).records(), 30);
        rig.input.hold_records(false);
        rig.read_all();
    });
}

#[test]
fn a_producer_that_was_idle_at_the_checkpoint_stays_idle() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let state = first_checkpoint(&pair, [&[], &[Event::Idle]]);
    let mut rig = Rig::new(&pair, 2, |input| input.restore(state).partial_restart(2));
    rig.emit(0, Event::Watermark(5));
    assert_eq!(rig.event(), InputEvent::Watermark(5));

    let state = first_checkpoint(&pair, [&[Event::Idle], &[Event::Idle]]);
    let mut rig = Rig::new(&pair, 2, |input| input.restore(state).partial_restart(2));
    rig.emit(1, Event::Active);
    assert_eq!([rig.event(), rig.event()], [InputEvent::Idle, InputEvent::Active]);
}

#[test]
fn the_first_id_must_follow_the_restored_checkpoint() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let state = first_checkpoint(&pair, [&[], &[]]);
    let error = Input::builder(pair.gate("p", 2)).restore(state).partial_restart(1).open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("checkpoint, 1, and not 1"), "{error}");
}
