//! How a stage waits, in each form of read, and how it ends.

use std::os::fd::AsFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tidegate::{Destination, ErrorKind, Event, InputEvent, Output, Stage, StageItem};
use tidegate_testkit::deadline;

use super::{BURST, StageRig, write_results};
use crate::common::{Got, Pair, Via, drain, on_every_transport};
use crate::rig::{barrier, unaligned};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
enum Form {
    Blocking,
    Timed,
    Descriptor,
    Task,
}

impl Form {
    /// Waits for the next item, and gives it to `handle`. `None` once the stage is done.
    fn read<T>(self, stage: &mut Stage, handle: impl FnOnce(StageItem<'_>, &mut [Output]) -> T) -> Option<T> {
        let next = match self {
            Self::Blocking => stage.next(),
            Self::Task => futures_executor::block_on(stage.next_async()),
            Self::Timed => match stage.next_timeout(HOUR) {
                Poll::Ready(next) => next,
                Poll::Pending => panic!("it gave up early"),
            },
            Self::Descriptor => {
                let ready = stage.readiness_fd().unwrap();
                loop {
                    if let Poll::Ready(next) = stage.try_next() {
                        return next.unwrap().map(|(item, outputs)| handle(item, outputs));
                    }
                    poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
                }
            }
        };
        next.unwrap().map(|(item, outputs)| handle(item, outputs))
    }
}

#[test]
fn every_form_of_read_wakes_for_the_timer_for_a_barrier_for_room_and_for_the_end() {
    on_every_transport(|pair| {
        for form in [Form::Blocking, Form::Timed, Form::Descriptor, Form::Task] {
            let StageRig { mut source, mut stage, mut sink } = StageRig::new(pair, unaligned);
            let due = Instant::now() + Duration::from_millis(5);
            stage.set_timer(due);
            form.read(&mut stage, |item, outputs| {
                assert!(matches!(item, StageItem::Timer) && Instant::now() >= due, "{form:?}");
                write_results(&mut outputs[0], 0..BURST).unwrap();
            });
            let (completed, completion) = std::sync::mpsc::channel();
            let neighbours = std::thread::spawn(move || {
                source.write(0, "waits for room").unwrap();
                source.emit(&barrier(1)).unwrap();
                completion.recv().unwrap();
                let _finish = source.finish();
                while sink.step(HOUR) != Some(Event::End) {}
                sink.read
            });
            let mut records = 0;
            let mut handle = |item: StageItem<'_>, outputs: &mut [Output]| match item {
                StageItem::Event(InputEvent::Completed(_)) => completed.send(()).unwrap(),
                StageItem::Records(run) => {
                    records += run.count();
                    write_results(&mut outputs[0], BURST..2 * BURST).unwrap();
                }
                _ => {}
            };
            while form.read(&mut stage, &mut handle).is_some() {}
            assert_eq!((records, neighbours.join().unwrap()), (1, 2 * BURST), "{form:?}");
        }
    });
}

#[test]
fn the_descriptor_of_a_stage_that_waits_for_room_is_not_readable() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = StageRig::new(&pair, unaligned);
    let ready = rig.stage.readiness_fd().unwrap();
    let is_readable = || poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], 20u8).unwrap() > 0;
    write_results(&mut rig.stage.outputs()[0], 0..BURST).unwrap();
    rig.stage.set_timer(Instant::now());
    let _finish = rig.source.finish();
    while is_readable() {
        while rig.stage.try_next().is_ready() {}
    }
    while !is_readable() {
        rig.sink.step(Duration::ZERO);
    }
}

#[test]
fn a_slow_application_gets_short_runs_and_every_record_once() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = StageRig::new(&pair, unaligned);
    (0..100u8).for_each(|number| rig.source.write(0, &[number]).unwrap());
    rig.source.flush();
    let mut numbers = Vec::new();
    while numbers.len() < 100 {
        let Some((StageItem::Records(mut records), _)) = rig.stage.next().unwrap() else {
            panic!("no records")
        };
        assert!(records.len() <= if numbers.is_empty() { 8 } else { 4 });
        std::thread::sleep(Duration::from_micros(250) * records.len() as u32);
        numbers.extend(records.by_ref().take(3).map(|record| record[0]));
        records.put_back();
    }
    assert!(numbers.into_iter().eq(0..100));
}

#[test]
fn a_timer_that_is_always_due_and_the_input_take_turns() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut rig = StageRig::new(&pair, unaligned);
    rig.stage.pass_time_on(false);
    (1..=20).for_each(|time| rig.source.emit(&Event::Watermark(time)).unwrap());
    let mut timers = Vec::new();
    while rig.stage.input().watermark() != Some(20) {
        rig.stage.set_timer(Instant::now());
        timers.push(matches!(rig.stage.next().unwrap(), Some((StageItem::Timer, _))));
    }
    assert!(timers.windows(2).skip_while(|pair| pair[0]).all(|pair| pair[0] != pair[1]), "{timers:?}");
    rig.stage.outputs()[0].send(Destination::All, &Event::Watermark(7)).unwrap();
    assert_eq!(rig.sink.step(HOUR), Some(Event::Watermark(7)));
}

#[test]
fn a_stage_whose_input_was_cut_fails_its_outputs() {
    on_every_transport(|pair| {
        let StageRig { source, mut stage, mut sink } = StageRig::new(pair, unaligned);
        drop(source.fail("gone"));
        assert_eq!(stage.next().unwrap_err().channel(), Some(0));
        let sink = std::thread::spawn(move || drain(&mut sink.gate));
        assert!(stage.next().unwrap().is_none());
        assert_eq!(sink.join().unwrap(), [[Got::Failed("channel 0 of its input failed".into())]]);
    });
}

#[test]
fn a_queued_write_whose_consumer_has_left_names_its_output() {
    on_every_transport(|pair| {
        let mut rig = StageRig::new(pair, unaligned);
        write_results(&mut rig.stage.outputs()[0], 0..BURST).unwrap();
        while rig.sink.read == 0 {
            rig.sink.step(Duration::ZERO);
        }
        write_results(&mut rig.stage.outputs()[0], BURST..2 * BURST).unwrap();
        drop(rig.sink);
        let error = rig.stage.next().unwrap_err();
        assert_eq!((error.kind(), error.channel()), (ErrorKind::Cancelled, None));
        assert!(error.to_string().starts_with("output 0: subpartition 0"), "{error}");
    });
}

#[test]
fn a_stage_that_waits_for_its_consumer_sleeps_again_after_a_late_change_to_its_input() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let StageRig { source, mut stage, mut sink } = StageRig::new(&pair, unaligned);
    let (ready, handle) = (stage.readiness_fd().unwrap(), stage.input().handle());
    let is_readable = || poll(&mut [PollFd::new(ready.as_fd(), PollFlags::POLLIN)], 0u8).unwrap() > 0;
    let expect_sleep = |stage: &mut Stage, after: &str| {
        let sleeps = (0..100).any(|_| stage.try_next().is_pending() && !is_readable());
        assert!(sleeps, "it spins after {after}");
    };
    let _finish = source.finish();
    while !stage.outputs().is_empty() {
        let _ = stage.try_next();
    }
    expect_sleep(&mut stage, "its input's end");
    handle.keep_open(true);
    expect_sleep(&mut stage, "keep_open");
    stage.pause(0).unwrap();
    expect_sleep(&mut stage, "a pause");

    // A call that names a channel admits the new one before the stage's next read does.
    for (name, is_named) in [("late", false), ("named", true)] {
        let mut late = pair.producer.partition(name).open().unwrap();
        late.write(0, "too late").unwrap();
        let channel = handle.add_channel(&pair.address, name, 0).unwrap();
        if is_named {
            stage.resume(channel).unwrap();
        }
        assert!(stage.try_next().is_pending());
        assert_eq!(late.finish().wait().unwrap_err().kind(), ErrorKind::Cancelled);
        expect_sleep(&mut stage, name);
    }
    while sink.step(HOUR) != Some(Event::End) {}
    assert!(stage.next().unwrap().is_none());
}
