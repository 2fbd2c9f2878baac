//! Mixes of features in which a checkpoint and the records could wait for each other.

use std::thread;
use std::time::Duration;

use tidegate::{
    AbortReason, CheckpointMode, Event, Input, InputBuilder, InputEvent, InputItem, Stage, StageItem,
};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via, on_every_transport};
use crate::rig::{POOL_BYTES, Rig, aligned_barrier, barrier, unaligned};

const MODES: [CheckpointMode; 3] =
    [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned];

/// `fast` and `late` feed an unaligned stage, and an aligning sink reads that stage and `late`. Returns what
/// became of the checkpoint at the sink, once all records are there.
fn diamond(via: Via, stage: impl FnOnce(InputBuilder) -> InputBuilder) -> InputEvent {
    const RECORDS: usize = 20_000;
    let (pair, _deadline) = (Pair::with(via, |node| node.max_window_bytes(POOL_BYTES)), deadline());
    let [mut fast, mut late, middle] = [("fast", 1), ("late", 2), ("middle", 1)].map(|(name, count)| {
        pair.producer.partition(name).subpartitions(count).pool_bytes(POOL_BYTES).open().unwrap()
    });
    let input = |first, late| {
        let gate = pair.consumer.gate().channel(&pair.address, first, 0).channel(&pair.address, "late", late);
        Input::builder(gate.open().unwrap())
    };
    let mut stage = Stage::open(stage(unaligned(input("fast", 0))), [middle]).unwrap();
    let mut sink = input("middle", 1).open().unwrap();
    fast.emit(&barrier(1)).unwrap();
    let _fast = fast.finish();
    thread::scope(|scope| {
        scope.spawn(move || {
            (0..RECORDS).for_each(|_| late.write(0, &[0; 1000]).unwrap());
            late.emit(&barrier(1)).unwrap();
            late.finish().wait().unwrap();
        });
        scope.spawn(move || {
            while let Some((item, outputs)) = stage.next().unwrap() {
                if let StageItem::Records(records) = item {
                    records.for_each(|record| outputs[0].send(0, record).unwrap());
                }
            }
        });
        let (mut count, mut outcomes) = (0, Vec::new());
        while let Some(item) = sink.next().unwrap() {
            match item {
                InputItem::Records(records) => count += records.count(),
                InputItem::Event(event @ (InputEvent::Completed(_) | InputEvent::Aborted { .. })) => {
                    outcomes.push(event)
                }
                InputItem::Event(_) => {}
            }
        }
        assert_eq!((count, outcomes.len()), (RECORDS, 1));
        outcomes.remove(0)
    })
}

#[test]
fn an_aligning_sink_behind_an_unaligned_stage_gets_the_barrier_of_a_late_source() {
    for via in [Via::Thread, Via::Poll] {
        let outcome = diamond(via, |stage| stage.max_state_bytes(24 << 20));
        assert!(matches!(outcome, InputEvent::Completed(_)), "{outcome:?}");
        for outcome in [
            diamond(via, |stage| stage.max_state_bytes(2 << 20)),
            diamond(via, |stage| stage.alignment_timeout(Duration::from_micros(200))),
        ] {
            assert!(
                matches!(outcome, InputEvent::Aborted { reason: AbortReason::Cancelled, .. }),
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_cancel_marker_reaches_an_input_that_has_blocked_its_channel() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        rig.emit(0, barrier(1));
        rig.flood(0);
        rig.emit(0, Event::CancelCheckpoint(1));
        rig.expect_aborted(1, AbortReason::Cancelled);
        rig.read_all();
    });
}

/// Reads as a join does: channel 1 is paused until channel 0 has finished. Returns the checkpoint's outcome.
fn join(rig: &mut Rig) -> InputEvent {
    let (mut outcome, mut is_resumed) = (None, false);
    while outcome.is_none() || !is_resumed {
        match rig.event() {
            InputEvent::Finished { channel: 0 } => {
                assert_eq!(rig.read, [rig.written[0], 0]);
                rig.input.resume(1).unwrap();
                is_resumed = true;
            }
            event @ (InputEvent::Completed(_) | InputEvent::Aborted { .. }) => outcome = Some(event),
            _ => {}
        }
    }
    outcome.unwrap()
}

fn paused_probe(pair: &Pair, mode: CheckpointMode) -> Rig {
    let mut rig = Rig::new(pair, 2, |input| input.mode(mode).consumers(1));
    rig.input.pause(1).unwrap();
    (0..2).for_each(|channel| rig.write(channel, 1));
    rig
}

#[test]
fn the_final_checkpoint_of_a_join_completes() {
    on_every_transport(|pair| {
        for mode in MODES {
            let mut rig = paused_probe(pair, mode);
            let _finishes = [0, 1].map(|channel| {
                [Event::EndOfData, barrier(1)].into_iter().for_each(|event| rig.emit(channel, event));
                rig.take_partition(channel).finish()
            });
            let InputEvent::Completed(done) = join(&mut rig) else { panic!("aborted in {mode:?}") };
            assert!(done.state().has_data_ended() && rig.read == [1, 1]);
        }
    });
}

/// Such a channel counts as open until its end is acknowledged, and has no record that the checkpoint could block.
#[test]
fn the_final_checkpoint_waits_for_a_pause_beside_a_channel_that_has_finished_without_an_end_of_data() {
    on_every_transport(|pair| {
        for _ in 0..20 {
            let mut rig = Rig::new(pair, 2, |input| input);
            rig.input.pause(1).unwrap();
            rig.write(1, 1);
            [Event::EndOfData, barrier(1)].into_iter().for_each(|event| rig.emit(1, event));
            let _finish = rig.take_partition(0).finish();
            assert_eq!(rig.event(), InputEvent::Finished { channel: 0 });
            for _ in 0..100 {
                assert!(rig.input.try_next().is_pending());
            }
            rig.input.resume(1).unwrap();
            while !matches!(rig.event(), InputEvent::Completed(_)) {}
        }
    });
}

#[test]
fn a_savepoint_that_would_block_the_build_side_of_a_join_aborts_at_once() {
    on_every_transport(|pair| {
        for mode in MODES {
            let mut rig = paused_probe(pair, mode);
            (0..2).for_each(|channel| rig.emit(channel, aligned_barrier(1)));
            rig.write(0, 1);
            let _finish = rig.take_partition(0).finish();
            let reason = AbortReason::ChannelPaused { channel: 1 };
            assert!(matches!(join(&mut rig), InputEvent::Aborted { reason: got, .. } if got == reason));
            rig.read_all();
        }
    });
}

#[test]
fn the_build_side_of_a_join_does_not_wait_for_the_barrier_of_the_probe_side() {
    on_every_transport(|pair| {
        let mut rig = paused_probe(pair, CheckpointMode::ExactlyOnce);
        rig.emit(0, barrier(1));
        rig.write(0, 1);
        rig.expect_snapshot(1);
        assert_eq!(rig.read, [1, 0]);
        rig.read_until(|rig| rig.read[0] == 2);
        rig.emit(1, barrier(1));
        assert_eq!(rig.expect_completed(1).state().records(), 1);
    });
}

#[test]
fn the_producer_of_a_paused_channel_gets_to_each_barrier() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    for mode in MODES {
        let mut rig = paused_probe(&pair, mode);
        rig.read_until(|rig| rig.read[0] == 1);
        let mut probe = rig.take_partition(1);
        let writer = thread::spawn(move || {
            for id in 1..=3 {
                (0..1000).for_each(|_| probe.write(0, &[0; 1000]).unwrap());
                probe.emit(&barrier(id)).unwrap();
            }
            probe
        });
        for id in 1..=2 {
            rig.emit(0, barrier(id));
            assert_eq!(rig.expect_checkpoint(id).state().records(), 1 + id * 1000);
        }
        // The producer's other consumers would wait for this barrier.
        rig.emit(0, Event::CancelCheckpoint(3));
        rig.expect_aborted(3, AbortReason::Cancelled);
        rig.read_until(|_| writer.is_finished());
    }
}

#[test]
fn the_metrics_name_the_channel_that_a_checkpoint_waits_for() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = Rig::new(&pair, 3, |input| input);
    let waits = |rig: &Rig| {
        let gate = rig.input.handle().metrics();
        (gate.pending_checkpoint, Vec::from_iter(gate.channels.iter().map(|channel| channel.checkpoint_wait)))
    };
    [0, 2].into_iter().for_each(|channel| rig.emit(channel, barrier(7)));
    rig.read_until(|rig| rig.input.is_aligning(0) && rig.input.is_aligning(2));
    let ((id, first), (_, second)) = (waits(&rig), waits(&rig));
    assert!(id == Some(7) && first[0].is_zero() && first[2].is_zero(), "{first:?}");
    assert!(Duration::ZERO < first[1] && first[1] <= second[1]);
    rig.emit(1, barrier(7));
    rig.expect_checkpoint(7);
    assert_eq!(waits(&rig), (None, vec![Duration::ZERO; 3]));
}
