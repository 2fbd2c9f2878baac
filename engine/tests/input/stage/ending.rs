//! No record of a stage follows its `EndOfData`, so the final checkpoint covers them all.

use std::time::{Duration, Instant};

use tidegate::{Destination, ErrorKind, Event, InputEvent, StageItem};
use tidegate_testkit::deadline;

use super::{BURST, StageRig, write_results};
use crate::common::{Pair, Via};
use crate::rig::{barrier, unaligned};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_pending_timer_comes_before_the_end_of_time_and_of_the_data() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    for (has_time, queued) in [(false, 0), (true, 0), (true, BURST)] {
        let mut rig = StageRig::new(&pair, unaligned);
        if has_time {
            rig.emit(&Event::Watermark(1));
            assert_eq!(rig.sink_event(&mut Vec::new()), Event::Watermark(1));
        }
        write_results(&mut rig.stage.outputs()[0], 0..queued).unwrap();
        rig.stage.set_timer(Instant::now() + HOUR);
        [Event::EndOfData, barrier(1)].iter().for_each(|event| rig.source.emit(event).unwrap());
        let (item, outputs) = rig.stage.next().unwrap().unwrap();
        assert!(matches!(item, StageItem::Timer), "{item:?}");
        write_results(&mut outputs[0], queued..queued + 1).unwrap();

        // A timer that repeats does not keep the data from ending.
        rig.stage.set_timer(Instant::now() + HOUR);
        let end = if has_time { Event::Watermark(i64::MAX) } else { Event::EndOfData };
        assert_eq!((rig.sink_event(&mut Vec::new()), rig.sink.read), (end, queued + 1));
        while rig.sink_event(&mut Vec::new()) != barrier(1) {}
    }
}

#[test]
fn the_last_results_can_be_written_at_any_item_that_the_end_brings() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let StageRig { source, mut stage, mut sink } = StageRig::new(&pair, unaligned);
    let _finish = source.finish();
    let sink = std::thread::spawn(move || {
        let first = (sink.step(HOUR), sink.read);
        (first, sink.step(HOUR))
    });
    let mut written = 0;
    while let Some((item, outputs)) = stage.next().unwrap() {
        write_results(&mut outputs[0], written..written + 1).unwrap();
        written += 1;
        if matches!(item, StageItem::Event(InputEvent::EndOfData)) {
            stage.set_timer(Instant::now() + HOUR);
        }
    }
    // One each for `EndOfData`, the timer and `Finished`.
    assert_eq!(sink.join().unwrap(), ((Some(Event::EndOfData), 3), Some(Event::End)));
}

#[test]
fn a_record_after_the_end_of_the_data_is_refused() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut passed_on = StageRig::new(&pair, unaligned);
    [Event::EndOfData, barrier(1)].iter().for_each(|event| passed_on.emit(event));
    assert_eq!(passed_on.event(), InputEvent::EndOfData);
    let state = passed_on.expect_checkpoint().into_state();
    let restored = StageRig::new(&pair, |input| unaligned(input).restore(state));
    let mut own = StageRig::new(&pair, unaligned);
    own.stage.outputs()[0].send(0, &Event::EndOfData).unwrap();

    for mut rig in [passed_on, restored, own] {
        let output = &mut rig.stage.outputs()[0];
        for to in [Destination::from(0), Destination::All] {
            let error = output.send(to, "late").unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("EndOfData"));
        }
        output.send(0, &Event::User("no record".into())).unwrap();
    }
}

#[test]
fn a_channel_that_is_added_after_the_end_lets_the_stage_write_again() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = StageRig::new(&pair, unaligned);
    rig.emit(&Event::EndOfData);
    assert_eq!(rig.sink_event(&mut Vec::new()), Event::EndOfData);
    let mut late = pair.producer.partition("late").open().unwrap();
    late.write(0, "more").unwrap();
    late.flush();
    rig.stage.input().handle().add_channel(&pair.address, "late", 0).unwrap();
    let (_, outputs) = rig.stage.next().unwrap().unwrap();
    write_results(&mut outputs[0], 0..1).unwrap();
}

#[test]
fn a_source_whose_timer_is_always_due_ends_with_its_input() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let StageRig { source, mut stage, mut sink } = StageRig::new(&pair, unaligned);
    let (_finish, mut written) = (source.finish(), 0);
    let sink = std::thread::spawn(move || ([sink.step(HOUR), sink.step(HOUR)], sink.read));
    stage.set_timer(Instant::now());
    while let Some((item, outputs)) = stage.next().unwrap() {
        if matches!(item, StageItem::Timer) {
            write_results(&mut outputs[0], written..written + 1).unwrap();
            written += 1;
            stage.set_timer(Instant::now());
        }
    }
    assert_eq!(sink.join().unwrap(), ([Some(Event::EndOfData), Some(Event::End)], written));
}
