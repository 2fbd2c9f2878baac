//! Barriers that overtake, and restoring what they overtook.

use std::task::{Context, Waker};
use std::time::Duration;

use tidegate::{AbortReason, ErrorKind, Event, InputEvent, InputItem};

use crate::common::{on_every_transport, pattern};
use crate::rig::{
    MOST_UNREAD_RECORDS, POOL_BYTES, RECORD_BYTES, Rig, barrier, on_every_transport_with_small_windows,
    stored, unaligned,
};

#[test]
fn the_state_is_what_lay_between_the_snapshot_and_each_barrier() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.flood(0);
        rig.write(1, 10);
        // Stop in the middle of a run.
        while rig.read[0] == 0 {
            rig.step(3).unwrap();
        }
        rig.input.hold_records(true);
        rig.flood(0);
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        let (at_snapshot, first_barrier) = (rig.read.clone(), rig.written[0]);

        // The application goes on, also past the first barrier. The second comes later.
        rig.input.hold_records(false);
        rig.read_all();
        for channel in [0, 1] {
            while !rig.try_write(channel) {
                rig.step(0).unwrap();
            }
        }
        rig.read_all();
        rig.emit(1, barrier(1));
        let checkpoint = rig.expect_completed(1);
        let barriers = vec![first_barrier, rig.written[1]];
        assert!(checkpoint.is_unaligned());
        assert_eq!(checkpoint.state().records(), barriers[0] + barriers[1] - at_snapshot[0] - at_snapshot[1]);

        let mut restored = Rig::new(pair, 2, |input| unaligned(input).restore(stored(checkpoint.state())));
        (restored.read, restored.written) = (at_snapshot, barriers.clone());
        restored.try_write(1);
        while restored.read[0] < barriers[0] {
            restored.step(7).unwrap();
            assert!(restored.read[1] <= barriers[1], "a new record came before the replay's end");
        }
        restored.read_all();
    });
}

#[test]
fn a_record_half_way_across_buffers_is_in_the_state_whole() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        let large = pattern(1, 4 * POOL_BYTES);
        let mut partition = rig.take_partition(0);
        {
            let mut write = std::pin::pin!(partition.write_async(0, &large));
            let mut is_written = || {
                write.as_mut().poll(&mut Context::from_waker(Waker::noop())).map(Result::unwrap).is_ready()
            };
            assert!(!is_written());
            rig.input.hold_records(true);
            rig.read_until(|rig| rig.input.handle().metrics().channels[0].bytes > 0);
            rig.emit(1, barrier(1));
            rig.expect_snapshot(1);
            while !is_written() {
                assert_eq!(rig.step(0).unwrap(), None);
            }
        }
        partition.emit(&barrier(1)).unwrap();
        let checkpoint = rig.expect_completed(1);
        let mut restored = Rig::new(pair, 2, |input| unaligned(input).restore(stored(checkpoint.state())));
        let Some(InputItem::Records(records)) = restored.input.next().unwrap() else { panic!("no records") };
        assert!(records.eq([&large[..]]));
    });
}

#[test]
fn events_are_replayed_in_their_places_and_time_does_not_go_back() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 1, unaligned);
        rig.emit(0, Event::Watermark(10));
        assert_eq!(rig.event(), InputEvent::Watermark(10));
        rig.input.hold_records(true);
        for event in [Event::Watermark(7), Event::Watermark(20), Event::User("note".into())] {
            rig.write(0, 2);
            rig.emit(0, event);
        }
        rig.emit(0, barrier(1));
        let state = stored(rig.expect_checkpoint(1).state());
        rig.input.hold_records(false);

        let restored = Rig::new(pair, 1, |input| unaligned(input).restore(state));
        for mut rig in [rig, restored] {
            assert_eq!(rig.input.watermark(), Some(10));
            assert_eq!((rig.event(), rig.read[0]), (InputEvent::Watermark(20), 4));
            assert_eq!(
                (rig.event(), rig.read[0]),
                (InputEvent::User { channel: 0, payload: "note".into() }, 6)
            );
        }
    });
}

#[test]
fn a_channel_that_finishes_behind_its_backlog_completes_the_checkpoint() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.input.hold_records(true);
        rig.flood(1);
        let mut ending = rig.take_partition(1).finish();
        rig.emit(0, barrier(1));
        let state = stored(rig.expect_checkpoint(1).state());
        assert_eq!(state.records(), rig.written[1]);
        // The records are only copied, so the producer must not hear that they were read.
        assert_eq!(ending.wait_timeout(Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::TimedOut);
        rig.input.hold_records(false);
        assert_eq!(rig.event(), InputEvent::Finished { channel: 1 });
        assert_eq!(rig.read, rig.written);
        ending.wait().unwrap();
    });
}

#[test]
fn an_input_that_is_dropped_before_it_reads_a_copied_channel_has_cancelled_it() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.input.hold_records(true);
        rig.write(1, 10);
        let ending = rig.take_partition(1).finish();
        rig.emit(0, barrier(1));
        rig.expect_checkpoint(1);
        drop(rig);
        assert_eq!(ending.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn a_new_record_does_not_wait_for_another_channels_overtaken_ones() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.input.hold_records(true);
        rig.flood(0);
        (0..2).for_each(|channel| rig.emit(channel, barrier(1)));
        rig.expect_checkpoint(1);
        rig.write(1, 1);
        rig.read_until(|rig| rig.input.handle().metrics().channels[1].records == 1);
        rig.input.hold_records(false);
        while rig.read[1] == 0 {
            rig.step(1).unwrap();
        }
        assert!(rig.read[0] <= 1, "{} records came first", rig.read[0]);
    });
}

#[test]
fn a_checkpoint_does_not_stop_a_writer_whose_pool_is_empty() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 1, unaligned);
        rig.input.hold_records(true);
        // Neither several small queues stop it, nor one large one.
        for id in 1..=3 {
            rig.write(0, 1);
            rig.emit(0, barrier(id));
            rig.expect_checkpoint(id);
        }
        rig.write(0, POOL_BYTES / RECORD_BYTES / 2);
        rig.input.hold_records(false);
        rig.read_all();

        rig.input.hold_records(true);
        rig.flood(0);
        rig.emit(0, barrier(4));
        rig.expect_checkpoint(4);
        rig.write(0, 100);
    });
}

#[test]
fn the_state_does_not_grow_from_checkpoint_to_checkpoint() {
    for overdraft_bytes in [0, 16 << 10] {
        on_every_transport_with_small_windows(|pair| {
            let partition = |partition: tidegate::PartitionBuilder| {
                partition.pool_bytes(POOL_BYTES).overdraft_bytes(overdraft_bytes)
            };
            let mut rig = Rig::with(pair, 1, partition, unaligned);
            rig.input.hold_records(true);
            let mut sizes = Vec::new();
            for id in 1..=40 {
                rig.flood(0);
                rig.emit(0, barrier(id));
                sizes.push(rig.expect_checkpoint(id).state().records());
            }
            assert!(sizes[39] <= MOST_UNREAD_RECORDS, "{sizes:?}");
            assert_eq!(sizes[39], rig.written[0]);
            rig.input.hold_records(false);
            rig.read_all();
            while !rig.try_write(0) {
                rig.step(0).unwrap();
            }
        });
    }
}

#[test]
fn a_state_past_its_bound_aborts_the_checkpoint_and_loses_nothing() {
    on_every_transport(|pair| {
        let limit_bytes = POOL_BYTES / 2;
        let mut rig = Rig::new(pair, 1, |input| unaligned(input).max_state_bytes(limit_bytes));
        rig.input.hold_records(true);
        rig.flood(0);
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        rig.expect_aborted(1, AbortReason::StateTooLarge { limit_bytes });
        rig.input.hold_records(false);
        rig.read_all();
        rig.emit(0, barrier(2));
        assert_eq!(rig.expect_checkpoint(2).state().records(), 0);
    });
}

#[test]
fn a_cancel_marker_ends_a_capture_and_loses_nothing() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.input.hold_records(true);
        (0..2).for_each(|channel| _ = rig.flood(channel));
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        rig.emit(1, Event::CancelCheckpoint(1));
        rig.expect_aborted(1, AbortReason::Cancelled);
        rig.input.hold_records(false);
        rig.read_all();
    });
}

#[test]
fn a_failure_comes_after_the_records_that_were_captured() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        // The channel must be open: a failed partition keeps no records for a consumer still to come.
        rig.write(1, 1);
        rig.read_all();
        rig.input.hold_records(true);
        rig.flood(1);
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        drop(rig.take_partition(1).fail("gone"));
        rig.expect_aborted(1, AbortReason::ChannelFailed { channel: 1 });
        rig.input.hold_records(false);
        assert_eq!(rig.error().kind(), ErrorKind::ProducerFailed);
        assert_eq!(rig.read, rig.written);
    });
}

#[test]
fn aligned_first_stays_aligned_for_a_consumer_that_keeps_up() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| unaligned(input).aligned_first(Duration::from_secs(3600)));
        for channel in [0, 1] {
            rig.flood(channel);
            rig.emit(channel, barrier(1));
        }
        let checkpoint = rig.expect_checkpoint(1);
        assert!(!checkpoint.is_unaligned() && checkpoint.state().records() == 0);
        assert_eq!(rig.read, rig.written);
    });
}

#[test]
fn aligned_first_turns_unaligned_for_one_that_does_not() {
    const ALIGNED: Duration = Duration::from_millis(20);
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| unaligned(input).aligned_first(ALIGNED));
        rig.input.hold_records(true);
        rig.emit(0, barrier(1));
        rig.write(0, 5);
        rig.flood(1);
        rig.emit(1, barrier(1));
        let checkpoint = rig.expect_checkpoint(1);
        assert!(checkpoint.is_unaligned() && checkpoint.alignment() >= ALIGNED);
        assert_eq!(checkpoint.state().records(), rig.written[1]);
        rig.input.hold_records(false);
        rig.read_all();
    });
}

#[test]
fn holding_between_runs_starves_no_channel() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 3, unaligned);
        (0..3).for_each(|channel| _ = rig.flood(channel));
        while rig.input.handle().metrics().channels.iter().any(|channel| channel.bytes == 0) {
            rig.step(0).unwrap();
        }
        for _ in 0..30 {
            for held in [true, false] {
                rig.input.hold_records(held);
                rig.step(1).unwrap();
            }
        }
        assert!(rig.read.iter().all(|&read| read >= 5), "{:?}", rig.read);
    });
}
