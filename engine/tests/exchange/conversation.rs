//! Records that are flushed one at a time to a gate that has run dry. They take the gate's short turn.

use std::task::Poll;

use tidegate_testkit::deadline;

use tidegate::*;

use crate::common::{Pair, Via};

/// Runs `test` on two local channels. Each has carried a record, and channel 1 ran dry last.
fn on_dry_gates(test: impl Fn(&mut Partition, &mut Gate)) {
    let _deadline = deadline();
    for via in [Via::Thread, Via::Shm] {
        let pair = Pair::new(via);
        let mut partition =
            pair.producer.partition("p").subpartitions(2).flush(Flush::Manual).open().unwrap();
        let mut gate = pair.gate("p", 2);
        for channel in [0, 1] {
            send(&mut partition, channel, "first");
            assert_eq!(run(&mut gate).count(), 1);
            assert!(gate.try_next().is_pending());
        }
        test(&mut partition, &mut gate);
    }
}

fn send(partition: &mut Partition, subpartition: usize, record: &str) {
    partition.write(subpartition, record).unwrap();
    partition.flush();
}

fn run(gate: &mut Gate) -> Records<'_> {
    match gate.next().unwrap() {
        Some(Item::Records(records)) => records,
        other => panic!("expected records, and got {other:?}"),
    }
}

#[test]
fn a_paused_channel_gives_nothing() {
    on_dry_gates(|partition, gate| {
        gate.pause(1).unwrap();
        send(partition, 1, "held");
        assert!(gate.try_next().is_pending());
        gate.resume(1).unwrap();
        assert!(run(gate).eq([b"held"]));
    });
}

#[test]
fn a_run_that_is_put_back_comes_again_before_what_follows() {
    on_dry_gates(|partition, gate| {
        send(partition, 1, "one");
        run(gate).put_back();
        send(partition, 1, "two");
        assert!(run(gate).eq([b"one"]));
        assert!(run(gate).eq([b"two"]));
    });
}

#[test]
fn a_record_is_kept_in_place_and_counted_once() {
    on_dry_gates(|partition, gate| {
        send(partition, 1, "kept");
        let mut records = run(gate);
        let record = records.next().unwrap();
        assert_eq!(records.keep(record).as_ptr(), record.as_ptr());
        assert!(gate.try_next().is_pending());
        assert_eq!(gate.metrics().channels[1].records, 2);
    });
}

#[test]
fn a_channel_that_always_has_more_does_not_shut_out_its_sibling() {
    on_dry_gates(|partition, gate| {
        send(partition, 0, "quiet");
        let channels = [(); 2].map(|()| {
            send(partition, 1, "busy");
            run(gate).channel()
        });
        assert!(channels.contains(&0), "{channels:?}");
    });
}

#[test]
fn events_and_new_buffers_keep_their_place() {
    on_dry_gates(|partition, gate| {
        for number in 0..20_000 {
            let record = format!("{number:0100}");
            send(partition, 1, &record);
            let has_event = number % 5000 == 7;
            if has_event {
                partition.emit_to(1, &Event::Watermark(number)).unwrap();
            }
            assert!(run(gate).eq([record.as_bytes()]));
            match gate.try_next() {
                Poll::Ready(Ok(Some(Item::Event { event, .. }))) if has_event => {
                    assert_eq!(event, Event::Watermark(number));
                }
                other => assert!(other.is_pending() && !has_event, "{other:?}"),
            }
        }
    });
}
