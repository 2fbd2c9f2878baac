//! What a stage's barriers overtake, and what they wait for.

use std::task::Poll;
use std::time::{Duration, Instant};

use tidegate::{Destination, ErrorKind, Event, Input, InputEvent, Item, Stage, StageItem};
use tidegate_testkit::deadline;

use super::{BURST, RESULT_BYTES, StageRig, write_results};
use crate::common::{Pair, Via, on_every_transport, pattern};
use crate::rig::{POOL_BYTES, aligned_barrier, barrier, stored, unaligned, unique_name};

/// A stage that has closed a window of 10 MB at watermark 1, against a sink that does not read.
fn stalled(pair: &Pair) -> StageRig {
    let mut rig = StageRig::new(pair, unaligned);
    rig.emit(&Event::Watermark(1));
    assert_eq!(rig.event(), InputEvent::Watermark(1));
    write_results(&mut rig.stage.outputs()[0], 0..BURST).unwrap();
    rig
}

#[test]
fn neither_watermarks_nor_a_large_window_delay_a_snapshot_against_a_stalled_sink() {
    on_every_transport(|pair| {
        let mut rig = stalled(pair);
        (2..=1000).for_each(|time| rig.emit(&Event::Watermark(time)));
        // Watermarks that the barrier overtook would be replayed one by one.
        while rig.stage.input().watermark() != Some(1000) {
            assert_eq!(rig.step(), None);
        }
        rig.emit(&barrier(1));
        let checkpoint = rig.expect_checkpoint();
        assert!(checkpoint.is_unaligned());
        assert!(checkpoint.state().size_bytes() < BURST as usize * (RESULT_BYTES + 32));

        // Each result is either ahead of the barrier, or in the state.
        let mut reported = Vec::new();
        assert_eq!(rig.sink_event(&mut reported), barrier(1));
        let ahead = rig.sink.read;
        assert_eq!(ahead + checkpoint.state().records(), BURST);
        let mut restored = StageRig::new(pair, |input| unaligned(input).restore(stored(checkpoint.state())));
        restored.sink.read = ahead;

        // Both go on alike. The watermarks that waited for room come as one.
        for (mut rig, mut reported) in [(rig, reported), (restored, Vec::new())] {
            assert_eq!((rig.sink_event(&mut reported), rig.sink.read), (Event::Watermark(1), BURST));
            while rig.sink_event(&mut reported) != Event::Watermark(1000) {}
            assert!(
                reported.len() <= 2 && reported.ends_with(&[InputEvent::Watermark(1000)]),
                "{reported:?}"
            );
        }
    });
}

#[test]
fn a_barrier_overtakes_watermarks_that_wait_behind_a_held_record() {
    on_every_transport(|pair| {
        let mut rig = stalled(pair);
        rig.source.write(0, "held").unwrap();
        (2..=50).for_each(|time| rig.emit(&Event::Watermark(time)));
        rig.emit(&barrier(1));
        assert_eq!(rig.expect_checkpoint().state().watermark(), Some(1));
        assert_eq!(rig.sink_event(&mut Vec::new()), barrier(1));
    });
}

#[test]
fn a_stage_takes_no_record_and_no_timer_until_its_output_is_sent() {
    on_every_transport(|pair| {
        let mut rig = stalled(pair);
        rig.stage.set_timer(Instant::now());
        rig.source.write(0, "held").unwrap();
        for id in 1..=30 {
            rig.emit(&barrier(id));
            assert!(rig.expect_checkpoint().state().records() > 1);
        }
        let (mut has_record, mut has_timer, mut barriers) = (false, false, Vec::new());
        while !(has_record && has_timer && barriers.len() == 30) {
            barriers.extend(rig.sink.step(Duration::ZERO).filter(|event| matches!(event, Event::Barrier(_))));
            if let Poll::Ready(next) = rig.stage.next_timeout(Duration::from_millis(1)) {
                let (item, outputs) = next.unwrap().unwrap();
                assert_eq!(outputs[0].queued_bytes(), 0);
                has_record |= matches!(item, StageItem::Records(_));
                has_timer |= matches!(item, StageItem::Timer);
            }
        }
        assert!(barriers.into_iter().eq((1..=30).map(barrier)));
    });
}

#[test]
fn an_aligned_or_final_barrier_follows_the_queued_output() {
    on_every_transport(|pair| {
        for events in [&[aligned_barrier(1)][..], &[Event::EndOfData, barrier(1)]] {
            let mut rig = stalled(pair);
            events.iter().for_each(|event| rig.source.emit(event).unwrap());
            if events.len() == 2 {
                assert_eq!(
                    [rig.event(), rig.event()],
                    [InputEvent::Watermark(i64::MAX), InputEvent::EndOfData]
                );
            }
            let checkpoint = rig.expect_checkpoint();
            assert!(!checkpoint.is_unaligned() && checkpoint.state().size_bytes() == 0);
            while Some(&rig.sink_event(&mut Vec::new())) != events.last() {}
            assert_eq!(rig.sink.read, BURST);
        }
    });
}

#[test]
fn a_record_that_is_half_sent_comes_once_after_the_barrier() {
    on_every_transport(|pair| {
        let (mut rig, large) = (StageRig::new(pair, unaligned), pattern(1, 80 * POOL_BYTES));
        rig.stage.outputs()[0].send(0, &large).unwrap();
        rig.emit(&barrier(1));
        assert_eq!(rig.expect_checkpoint().state().records(), 1);
        assert_eq!(rig.sink_event(&mut Vec::new()), barrier(1));
        loop {
            assert_eq!(rig.step(), None);
            if let Poll::Ready(item) = rig.sink.gate.try_next() {
                let Some(Item::Records(records)) = item.unwrap() else { panic!("no records") };
                break assert!(records.eq([&large[..]]));
            }
        }
        assert_eq!(rig.stage.outputs()[0].queued_bytes(), 0);
    });
}

#[test]
fn a_restored_stage_is_active_after_the_idleness_that_it_had_queued() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = stalled(&pair);
    rig.emit(&Event::Idle);
    assert_eq!(rig.event(), InputEvent::Idle);
    rig.emit(&barrier(1));
    let state = stored(rig.expect_checkpoint().state());
    let mut rig = StageRig::new(&pair, |input| unaligned(input).restore(state.clone()));
    rig.sink.read = BURST - state.records();
    let events = [(); 3].map(|()| rig.sink_event(&mut Vec::new()));
    assert_eq!(events, [Event::Watermark(1), Event::Idle, Event::Active]);
}

#[test]
fn queued_output_is_restored_only_to_outputs_like_its_own() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = stalled(&pair);
    rig.emit(&barrier(1));
    let state = rig.expect_checkpoint().into_state();
    let refused = unaligned(Input::builder(pair.gate("p", 1))).restore(state).try_open().unwrap_err();
    assert!(refused.to_string().contains("output 0, which is missing"), "{refused}");
    let wider = pair.producer.partition(unique_name()).subpartitions(2).open().unwrap();
    let refused = Stage::open(refused.into_builder(), [wider]).unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::InvalidState);
    assert!(refused.to_string().contains("had 1 subpartitions, and now has 2"), "{refused}");
}

#[test]
fn a_write_past_the_queues_bound_or_one_that_can_never_work_is_refused() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let limit_bytes = 1 << 20;
    let mut rig = StageRig::new(&pair, |input| unaligned(input).max_state_bytes(limit_bytes));
    let output = &mut rig.stage.outputs()[0];
    assert_eq!(write_results(output, 0..BURST).unwrap_err().kind(), ErrorKind::Full);
    assert!(output.queued_bytes().abs_diff(limit_bytes) < 2 * RESULT_BYTES);
    assert_eq!(output.send(1, "x").unwrap_err().kind(), ErrorKind::InvalidArgument);
    for event in [barrier(1), Event::End] {
        assert_eq!(output.send(Destination::All, &event).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    // A full queue still lets a checkpoint through.
    rig.emit(&barrier(1));
    let queued = rig.expect_checkpoint().state().records();
    assert_eq!(rig.sink_event(&mut Vec::new()), barrier(1));
    assert!(pair.producer.metrics().copied_bytes >= queued * RESULT_BYTES as u64);
}
