//! Checkpoints and time, when a channel is added or replaced.

use tidegate::{AbortReason, ErrorKind, Event, InputEvent, Resume};

use crate::common::on_every_transport;
use crate::rig::{Rig, barrier, unaligned};

#[test]
fn a_channel_that_joins_during_a_capture_is_part_of_the_state() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| unaligned(input).debloat(std::time::Duration::from_secs(1)));
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        assert_eq!(rig.add(pair), 2);
        rig.emit(1, barrier(1));
        rig.write(2, 5);
        rig.read_all();
        rig.emit(2, barrier(1));
        let state = rig.expect_completed(1).into_state();
        let mut restored = Rig::new(pair, 3, |input| unaligned(input).restore(state));
        restored.read_until(|rig| rig.read == [0, 0, 5]);
    });
}

#[test]
fn checkpoints_and_time_go_on_once_a_failed_channel_is_replaced() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, |input| input);
        rig.write(1, 3);
        rig.emit(1, Event::Watermark(10));
        rig.emit(1, Event::Idle);
        rig.emit(0, Event::Watermark(10));
        assert_eq!(rig.event(), InputEvent::Watermark(10));
        drop(rig.take_partition(1).fail("gone"));
        assert_eq!(rig.error().kind(), ErrorKind::ProducerFailed);
        rig.emit(0, Event::Watermark(50));
        assert_eq!(rig.replace(pair, 1, Resume::At(2)).unwrap_err().kind(), ErrorKind::InvalidState);
        rig.emit(0, barrier(1));
        rig.expect_aborted(1, AbortReason::ChannelFailed { channel: 1 });

        rig.replace(pair, 1, Resume::At(3)).unwrap();
        rig.write(1, 3);
        rig.emit(1, Event::Watermark(20));
        assert_eq!((rig.event(), rig.read[1]), (InputEvent::Watermark(20), 6));
        (0..2).for_each(|channel| rig.emit(channel, barrier(2)));
        rig.expect_checkpoint(2);
    });
}

#[test]
fn a_replacement_that_comes_before_the_error_is_read_follows_it() {
    on_every_transport(|pair| {
        let mut rig = Rig::new(pair, 2, unaligned);
        rig.write(1, 1);
        rig.read_all();
        rig.input.hold_records(true);
        rig.write(1, 9);
        rig.emit(0, barrier(1));
        rig.expect_snapshot(1);
        drop(rig.take_partition(1).fail("gone"));
        rig.expect_aborted(1, AbortReason::ChannelFailed { channel: 1 });
        rig.replace(pair, 1, Resume::At(10)).unwrap();
        rig.write(1, 5);
        for event in [Event::Watermark(8), barrier(2)] {
            (0..2).for_each(|channel| rig.emit(channel, event.clone()));
        }
        assert_eq!(rig.expect_checkpoint(2).state().records(), 14);
        rig.input.hold_records(false);
        assert_eq!((rig.error().reason(), rig.read[1]), (Some("gone"), 10));
        assert_eq!((rig.event(), rig.read[1]), (InputEvent::Watermark(8), 15));
    });
}
