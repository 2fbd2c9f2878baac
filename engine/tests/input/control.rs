//! Pausing, cancelling and giving up an input.

use std::os::fd::AsFd;
use std::task::{Context, Waker};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use tidegate::{AbortReason, CheckpointMode, ErrorKind, Event, Input, InputEvent, InputItem};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain, on_every_transport};
use crate::rig::{
    MOST_UNREAD_RECORDS, POOL_BYTES, Rig, barrier, on_every_transport_with_small_windows, unaligned,
    unique_name,
};

const MODES: [CheckpointMode; 3] =
    [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned];

#[test]
fn a_join_reads_its_build_side_first_while_checkpoints_go_on() {
    on_every_transport_with_small_windows(|pair| {
        for mode in MODES {
            let mut rig = Rig::new(pair, 2, |input| input.mode(mode).consumers(1));
            rig.input.pause(1).unwrap();
            let mut state = None;
            for id in 1..=20 {
                rig.write(0, 10);
                rig.read_until(|rig| rig.read[0] == rig.written[0]);
                rig.flood(1);
                (0..2).for_each(|channel| rig.emit(channel, barrier(id)));
                let checkpoint = rig.expect_checkpoint(id);
                assert_eq!((rig.read[1], checkpoint.state().records()), (0, rig.written[1]), "{mode:?}");
                state = Some(checkpoint.into_state());
            }
            assert!(rig.written[1] <= MOST_UNREAD_RECORDS, "{mode:?}: {:?}", rig.written);
            rig.input.resume(1).unwrap();
            rig.read_all();

            // Restored records come before new ones, but not those of a paused channel.
            let mut restored = Rig::new(pair, 2, |input| input.consumers(1).restore(state.unwrap()));
            restored.input.pause(1).unwrap();
            restored.write(0, 1);
            restored.read_until(|rig| rig.read[0] == 1);
            assert_eq!(restored.read[1], 0);
            restored.input.resume(1).unwrap();
            restored.read_until(|restored| restored.read[1] == rig.written[1]);
        }
    });
}

#[test]
fn a_channel_that_runs_ahead_in_time_is_held_back_and_its_barrier_still_counts() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        rig.emit(0, Event::Watermark(100));
        rig.emit(1, Event::Watermark(10));
        assert_eq!(rig.event(), InputEvent::Watermark(10));
        assert_eq!(
            [0, 1, 2].map(|channel| rig.input.channel_watermark(channel)),
            [Some(100), Some(10), None]
        );
        rig.input.pause(0).unwrap();
        rig.emit(0, Event::Watermark(200));
        rig.emit(0, barrier(1));
        // The paused channel is the only one that is left.
        drop(rig.take_partition(1).finish());
        let mut events = [(); 4].map(|()| rig.event()).to_vec();
        events.retain(|event| matches!(event, InputEvent::Completed(_) | InputEvent::Watermark(_)));
        assert!(matches!(&events[..], [InputEvent::Watermark(100), InputEvent::Completed(done)]
            if done.state().watermark() == Some(100)));
        rig.input.resume(0).unwrap();
        assert_eq!(rig.event(), InputEvent::Watermark(200));
    });
}

#[test]
fn a_paused_channel_past_the_states_bound_aborts_the_checkpoint_and_loses_nothing() {
    on_every_transport(|pair| {
        let limit_bytes = POOL_BYTES / 2;
        let mut rig = Rig::new(pair, 1, |input| input.max_state_bytes(limit_bytes));
        rig.input.pause(0).unwrap();
        rig.flood(0);
        rig.emit(0, barrier(1));
        rig.expect_aborted(1, AbortReason::StateTooLarge { limit_bytes });
        rig.input.resume(0).unwrap();
        rig.read_all();
    });
}

#[test]
fn a_gates_pause_and_limit_outlast_the_input() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").subpartitions(2).open().unwrap();
        let mut gate = pair.gate("p", 2);
        gate.pause(1).unwrap();
        gate.limit_in_flight(0, Some(0)).unwrap();
        partition.write(1, "paused").unwrap();
        partition.emit(&Event::User("note".into())).unwrap();
        let mut input = Input::builder(gate).open().unwrap();
        assert!(matches!(input.next(), Ok(Some(InputItem::Event(InputEvent::User { channel: 0, .. })))));
        while partition.has_room(0) {
            assert!(input.next_timeout(Duration::from_millis(1)).is_pending());
        }
        assert!(input.next_timeout(Duration::from_millis(20)).is_pending());
        let mut gate = input.into_gate();
        assert!(gate.try_next().is_pending());
        gate.resume(1).unwrap();
        let _finish = partition.finish();
        assert_eq!(drain(&mut gate)[1][0], Got::record("paused"));
    });
}

#[test]
fn a_refusal_hands_the_gate_back_and_its_producer_goes_on() {
    on_every_transport(|pair| {
        let mut partition = pair.producer.partition("p").open().unwrap();
        partition.write(0, "kept").unwrap();
        let refused =
            Input::builder(pair.gate("p", 1)).mode(CheckpointMode::Unaligned).try_open().unwrap_err();
        assert_eq!(refused.error().kind(), ErrorKind::InvalidArgument);
        let finish = partition.finish();
        assert_eq!(drain(&mut refused.into_builder().into_gate()), [[Got::record("kept"), Got::END]]);
        finish.wait().unwrap();
    });
}

#[test]
fn a_cancelled_channel_counts_as_finished_but_not_for_a_snapshot_from_before() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.write(1, 1);
        rig.read_all();
        rig.emit(0, Event::Watermark(7));
        rig.input.hold_records(true);
        rig.write(1, 10);
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        rig.read_until(|rig| rig.input.handle().metrics().channels[1].records == 11);
        rig.input.cancel(1).unwrap();
        rig.input.hold_records(false);
        let events = [rig.event(), rig.event()];
        let reason = AbortReason::ChannelCancelled { channel: 1 };
        assert!(
            events
                .iter()
                .any(|event| matches!(event, InputEvent::Aborted { reason: got, .. } if *got == reason))
        );
        assert!(events.contains(&InputEvent::Watermark(7)));
        rig.emit(0, barrier(2));
        assert_eq!((rig.expect_checkpoint(2).state().records(), rig.read[1]), (0, 1));
        assert_eq!(rig.take_partition(1).finish().wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(rig.input.cancel(2).unwrap_err().kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn the_gate_goes_on_with_what_a_checkpoint_had_overtaken() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 3, unaligned);
        (0..3).for_each(|channel| rig.write(channel, 1));
        rig.read_all();
        rig.input.hold_records(true);
        (0..3).for_each(|channel| _ = rig.flood(channel));
        rig.emit(0, Event::Watermark(5));
        rig.emit(0, barrier(1));
        let finished = rig.take_partition(1).finish();
        rig.expect_snapshot(1);
        rig.read_until(|rig| rig.input.handle().metrics().channels[1].ended);
        drop(rig.take_partition(2).fail("gone"));
        rig.expect_aborted(1, AbortReason::ChannelFailed { channel: 2 });
        rig.input.hold_records(false);
        rig.step(3).unwrap();

        let _finish = rig.take_partition(0).finish();
        let got = drain(&mut rig.input.into_gate());
        for (channel, last) in [Got::END, Got::END, Got::Failed("gone".into())].into_iter().enumerate() {
            let number =
                |got: &Got| if let Got::Record(bytes) = got { bytes.first_chunk().copied() } else { None };
            let numbers = got[channel].iter().map_while(number).map(u64::from_le_bytes);
            assert!(numbers.eq(rig.read[channel]..rig.written[channel]));
            assert_eq!(got[channel].last(), Some(&last));
        }
        assert!(got[0].contains(&Got::Event(Event::Watermark(5))));
        finished.wait().unwrap();
    });
}

#[test]
fn resuming_a_channel_that_has_left_the_gate_makes_the_descriptor_readable() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = Rig::new(&pair, 2, unaligned);
    let ready = rig.input.readiness_fd().unwrap();
    let is_readable = || poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], 20u8).unwrap() > 0;
    rig.input.pause(1).unwrap();
    rig.write(1, 10);
    rig.emit(0, barrier(1));
    let _finishes = [0, 1].map(|channel| rig.take_partition(channel).finish());
    rig.expect_snapshot(1);
    while !rig.input.handle().metrics().channels.iter().all(|channel| channel.ended) || is_readable() {
        while rig.input.try_next().is_ready() {}
    }
    rig.input.resume(1).unwrap();
    assert!(is_readable());
    rig.read_all();
}

#[test]
fn an_input_reports_the_end_that_its_gate_held_back_for_the_acknowledgement() {
    let (pair, _deadline) = (Pair::new(Via::Poll), deadline());
    // An attempt misses if the acknowledgement leaves within the read that finds the end.
    let held_back = || {
        let name = unique_name();
        let (finish, mut gate) =
            (pair.producer.partition(&name).open().unwrap().finish(), pair.gate(&name, 1));
        while gate.poll_next(&mut Context::from_waker(Waker::noop())).is_pending() {
            if gate.metrics().channels[0].ended {
                return Some((finish, gate));
            }
            std::thread::yield_now();
        }
        None
    };
    let (finish, gate) = std::iter::repeat_with(held_back).flatten().next().unwrap();
    let (mut input, mut events) = (Input::builder(gate).open().unwrap(), Vec::new());
    while let Some(InputItem::Event(event)) = input.next().unwrap() {
        events.push(event);
    }
    assert!(
        matches!(events[..], [.., InputEvent::EndOfData, InputEvent::Finished { channel: 0 }]),
        "{events:?}"
    );
    finish.wait().unwrap();
}
