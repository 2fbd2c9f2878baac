//! Checkpoints that overtake stored channels, and stages that append to their logs.

use std::ops::Range;
use std::path::Path;

use tidegate::{
    AbortReason, CheckpointMode, ErrorKind, Event, Input, InputBuilder, InputEvent, InputItem, InputState,
    Partition, PartitionBuilder, Stage, StageItem, Store,
};

use crate::common::{Got, Pair, Via, deadline, drain};
use crate::rig::{aligned_barrier, barrier, stored, unaligned};

/// More records than a consumer's ring and window hold.
const BACKLOG: u64 = 3000;

fn on_each_distance(test: impl Fn(&Pair, &Path)) {
    for via in [Via::Thread, Via::Shm, Via::Poll] {
        let (_deadline, folder) = (deadline(), tempfile::tempdir().unwrap());
        test(&Pair::with(via, |node| node.max_window_bytes(128 << 10)), folder.path());
    }
}

fn log(pair: &Pair, folder: &Path) -> PartitionBuilder {
    pair.producer.partition("log").store(Store::new(folder).segment_bytes(1 << 20))
}

fn write(partition: &mut Partition, numbers: Range<u64>) {
    let mut record = [0; 3000];
    for number in numbers {
        record[..8].copy_from_slice(&number.to_le_bytes());
        partition.write(0, &record).unwrap();
    }
}

fn input(pair: &Pair, names: &[&str]) -> InputBuilder {
    let gate = names.iter().fold(pair.consumer.gate(), |gate, name| gate.channel(&pair.address, *name, 0));
    Input::builder(gate.open().unwrap())
}

/// Reads exactly these numbers.
fn read(input: &mut Input, mut numbers: Range<u64>) {
    while !numbers.is_empty() {
        if let Some(InputItem::Records(mut records)) = input.next().unwrap() {
            records
                .by_ref()
                .take((numbers.end - numbers.start) as usize)
                .zip(numbers.by_ref())
                .for_each(|(record, number)| assert_eq!(record[..8], number.to_le_bytes()));
            records.put_back();
        }
    }
}

/// The next outcome. No record may come before it.
fn outcome(input: &mut Input) -> Result<InputState, AbortReason> {
    loop {
        match input.next().unwrap().unwrap() {
            InputItem::Event(InputEvent::Completed(done)) => return Ok(stored(done.state())),
            InputItem::Event(InputEvent::Aborted { reason, .. }) => return Err(reason),
            InputItem::Event(_) => {}
            InputItem::Records(_) => panic!("a record came first"),
        }
    }
}

#[test]
fn a_checkpoint_far_behind_its_barrier_copies_nothing_and_survives_the_freeing() {
    on_each_distance(|pair, folder| {
        let mut writer = log(pair, folder).open().unwrap();
        let mut first = unaligned(input(pair, &["log"])).open().unwrap();
        write(&mut writer, 0..2 * BACKLOG);
        read(&mut first, 0..BACKLOG);
        first.hold_records(true);
        writer.emit(&barrier(1)).unwrap();
        let state = outcome(&mut first).unwrap();
        assert_eq!(
            (state.size_bytes(), state.channels()[0].position().unwrap().records()),
            (0, Some(BACKLOG))
        );
        drop(first);

        let log = pair.producer.stored("log").unwrap();
        log.free_before_checkpoint(1).unwrap();
        let error = input(pair, &["log"]).open().unwrap().next().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoSuchPosition);
        let mut second = unaligned(input(pair, &["log"])).restore(state).open().unwrap();
        read(&mut second, BACKLOG..2 * BACKLOG);

        writer.emit(&barrier(2)).unwrap();
        outcome(&mut second).unwrap();
        let files = log.metrics().files;
        log.free_before_checkpoint(2).unwrap();
        assert!(log.metrics().files < files);
    });
}

#[test]
fn a_cancel_marker_is_announced_however_far_ahead_it_is() {
    on_each_distance(|pair, folder| {
        let (mut writer, mut other) =
            (log(pair, folder).open().unwrap(), pair.producer.partition("other").open().unwrap());
        let mut input = unaligned(input(pair, &["log", "other"])).open().unwrap();
        input.hold_records(true);
        write(&mut writer, 0..BACKLOG);
        other.emit(&barrier(1)).unwrap();
        writer.emit(&Event::CancelCheckpoint(1)).unwrap();
        assert_eq!(outcome(&mut input), Err(AbortReason::Cancelled));
        // Nor does a checkpoint complete whose barrier never reaches the log.
        other.emit(&barrier(2)).unwrap();
        drop(writer.fail("it is killed"));
        assert_eq!(outcome(&mut input), Err(AbortReason::NotDurable { channel: 0 }));
    });
}

#[test]
fn cancelling_a_stored_channel_ahead_of_its_barrier_aborts_the_checkpoint() {
    on_each_distance(|pair, folder| {
        let (mut writer, mut other) =
            (log(pair, folder).open().unwrap(), pair.producer.partition("other").open().unwrap());
        let mut input = unaligned(input(pair, &["log", "other"])).open().unwrap();
        write(&mut writer, 0..1);
        read(&mut input, 0..1);
        other.emit(&barrier(1)).unwrap();
        assert!(matches!(input.next().unwrap(), Some(InputItem::Event(InputEvent::Snapshot(_)))));
        input.cancel(0).unwrap();
        assert_eq!(outcome(&mut input), Err(AbortReason::ChannelCancelled { channel: 0 }));
    });
}

#[test]
fn a_join_takes_every_checkpoint_while_its_stored_probe_side_is_paused() {
    for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned] {
        let (pair, _deadline, folder) = (Pair::new(Via::Poll), deadline(), tempfile::tempdir().unwrap());
        let mut sides =
            [pair.producer.partition("build"), log(&pair, folder.path())].map(|side| side.open().unwrap());
        let open = |state: Option<InputState>| {
            let join = input(&pair, &["build", "log"]).mode(mode).consumers(1);
            state.into_iter().fold(join, InputBuilder::restore).open().unwrap()
        };
        let (mut join, mut state) = (open(None), None);
        join.pause(1).unwrap();
        for id in 1..=4 {
            write(&mut sides[1], (id - 1) * BACKLOG..id * BACKLOG);
            sides.iter_mut().for_each(|side| side.emit(&barrier(id)).unwrap());
            state = Some(outcome(&mut join).unwrap());
        }
        sides.iter_mut().for_each(|side| side.emit(&aligned_barrier(5)).unwrap());
        assert_eq!(outcome(&mut join), Err(AbortReason::ChannelPaused { channel: 1 }));
        assert_eq!(state.as_ref().unwrap().size_bytes(), 0);
        let mut restored = open(state);
        restored.cancel(0).unwrap();
        read(&mut restored, 0..4 * BACKLOG);
    }
}

#[test]
fn a_restored_stage_appends_after_its_barrier_and_is_refused_anywhere_else() {
    let (_deadline, folder) = (deadline(), tempfile::tempdir().unwrap());
    // Passes the events on to the log. Returns the state of checkpoint 1, and what the log holds then.
    let run = |state: Option<InputState>, events: &[Event]| {
        let pair = Pair::new(Via::Thread);
        let mut source = pair.producer.partition("source").open().unwrap();
        events.iter().for_each(|event| source.emit(event).unwrap());
        let (_finish, mut first) = (source.finish(), None);
        let input = state.into_iter().fold(input(&pair, &["source"]), InputBuilder::restore);
        let mut stage = Stage::build(input, [log(&pair, folder.path())]).unwrap();
        while let Some((item, outputs)) = stage.next().unwrap() {
            match item {
                StageItem::Event(InputEvent::User { payload, .. }) => {
                    outputs[0].send(0, &payload[..]).unwrap()
                }
                StageItem::Event(InputEvent::Completed(done)) => _ = first.get_or_insert(done.into_state()),
                _ => {}
            }
        }
        (first, drain(&mut pair.gate("log", 1)).remove(0))
    };
    let user = |text: &'static str| Event::User(text.into());
    let (state, _) = run(None, &[user("kept"), Event::Idle, barrier(1), user("abandoned"), barrier(2)]);

    let pair = Pair::new(Via::Thread);
    let appended =
        pair.producer.partition("log").store(Store::new(folder.path()).append(true)).open().unwrap();
    let refused =
        Stage::open(input(&pair, &["source"]).restore(state.clone().unwrap()), [appended]).unwrap_err();
    assert!(
        refused.error().kind() == ErrorKind::InvalidState && refused.to_string().contains("output 0"),
        "{refused}"
    );
    drop((refused, pair));

    let [idle, first, active] = [Event::Idle, barrier(1), Event::Active].map(Got::Event);
    let expected = [
        Got::record("kept"),
        idle,
        first,
        active,
        Got::record("new"),
        Got::Event(Event::EndOfData),
        Got::END,
    ];
    assert_eq!(run(state, &[user("new")]).1, expected);
}
