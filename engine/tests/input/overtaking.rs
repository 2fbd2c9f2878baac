//! The barriers that never overtake: aligned ones, and those that follow the end of the data.

use tidegate::{AbortReason, CheckpointMode, Event, InputEvent, InputState};

use crate::common::{Pair, on_every_transport};
use crate::rig::{Rig, aligned_barrier, barrier, unaligned};

/// Reads until the input's first checkpoint has begun, which no event shows.
fn await_announcement(rig: &mut Rig) {
    rig.read_until(|rig| !rig.input.handle().metrics().alignment.is_zero());
}

/// A channel whose barrier is announced behind records that are held. Over TCP they have no credit.
fn announced_behind_a_backlog(pair: &Pair, events: &[Event]) -> Rig {
    let mut rig = Rig::new(pair, 1, unaligned);
    rig.input.hold_records(true);
    rig.write(0, 500);
    events.iter().for_each(|event| rig.emit(0, event.clone()));
    await_announcement(&mut rig);
    assert_eq!(rig.step(0).unwrap(), None);
    rig.input.hold_records(false);
    rig
}

fn expect_nothing_overtaken(rig: &mut Rig, id: u64) -> InputState {
    rig.expect_snapshot(id);
    assert_eq!(rig.read, rig.written);
    let checkpoint = rig.expect_completed(id);
    assert!(!checkpoint.is_unaligned() && checkpoint.state().size_bytes() == 0);
    checkpoint.into_state()
}

#[test]
fn the_final_checkpoint_comes_after_every_record_also_while_they_are_held() {
    on_every_transport(|pair| {
        let mut rig = announced_behind_a_backlog(pair, &[Event::EndOfData, barrier(1)]);
        let _finish = rig.take_partition(0).finish();
        assert_eq!(rig.event(), InputEvent::EndOfData);
        assert!(expect_nothing_overtaken(&mut rig, 1).has_data_ended());
    });
}

#[test]
fn the_final_checkpoint_waits_for_what_an_earlier_one_overtook() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 1, unaligned);
        rig.input.hold_records(true);
        rig.write(0, 100);
        [barrier(1), Event::EndOfData, barrier(2)].into_iter().for_each(|event| rig.emit(0, event));
        let state = rig.expect_checkpoint(1).into_state();
        assert!(state.records() == 100 && !state.has_data_ended());
        rig.input.hold_records(false);
        assert_eq!(rig.event(), InputEvent::EndOfData);
        expect_nothing_overtaken(&mut rig, 2);
    });
}

#[test]
fn an_aligned_barrier_waits_for_held_records_and_the_next_one_overtakes_again() {
    on_every_transport(|pair| {
        let mut rig = announced_behind_a_backlog(pair, &[aligned_barrier(1)]);
        let InputEvent::Snapshot(snapshot) = rig.event() else { panic!("no snapshot") };
        assert!(snapshot.is_aligned() && rig.read == rig.written);
        assert_eq!(rig.expect_completed(1).state().size_bytes(), 0);

        rig.input.hold_records(true);
        rig.write(0, 10);
        rig.emit(0, barrier(2));
        assert_eq!(rig.expect_checkpoint(2).state().records(), 10);
    });
}

#[test]
fn an_aligned_barrier_pauses_its_channel_in_every_mode() {
    on_every_transport(|pair| {
        for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned] {
            let mut rig = Rig::new(pair, 2, |input| input.mode(mode).consumers(1));
            rig.emit(0, aligned_barrier(1));
            rig.write(0, 5);
            rig.read_until(|rig| rig.input.is_aligning(0));
            rig.write(1, 100);
            rig.emit(1, aligned_barrier(1));
            rig.expect_snapshot(1);
            assert_eq!(rig.read, [0, 100], "{mode:?}");
            assert_eq!(rig.expect_completed(1).state().size_bytes(), 0);
            rig.read_all();
        }
    });
}

/// The snapshot of checkpoint 1, while channel 1 has ten records that are held and no barrier.
fn snapshot_ahead_of_channel_1(pair: &Pair) -> Rig {
    let mut rig = Rig::new(pair, 2, unaligned);
    rig.input.hold_records(true);
    rig.write(1, 10);
    rig.emit(0, barrier(1));
    rig.expect_snapshot(1);
    rig
}

#[test]
fn a_snapshot_that_was_taken_ahead_of_an_aligned_barrier_is_aborted() {
    on_every_transport(|pair| {
        let mut rig = snapshot_ahead_of_channel_1(pair);
        rig.emit(1, aligned_barrier(1));
        rig.expect_aborted(1, AbortReason::MustNotOvertake { channel: 1 });
        rig.input.hold_records(false);
        rig.read_all();
        (0..2).for_each(|channel| rig.emit(channel, barrier(2)));
        assert_eq!(rig.expect_checkpoint(2).state().records(), 0);
    });
}

#[test]
fn a_source_that_has_ended_early_is_overtaken_like_any_other() {
    on_every_transport(|pair| {
        let mut rig = snapshot_ahead_of_channel_1(pair);
        [Event::EndOfData, barrier(1)].into_iter().for_each(|event| rig.emit(1, event));
        assert_eq!(rig.expect_completed(1).state().records(), 10);
        [1, 0].into_iter().for_each(|channel| rig.emit(channel, barrier(2)));
        assert_eq!(rig.expect_checkpoint(2).state().records(), 10);
    });
}
