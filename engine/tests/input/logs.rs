//! Checkpoints that overtake stored channels, and stages that append to their logs.

use std::ops::Range;
use std::path::Path;

use tidegate::{
    AbortReason, CheckpointMode, ErrorKind, Event, Input, InputBuilder, InputEvent, InputItem, InputState,
    Item, Partition, PartitionBuilder, Position, Stage, StageItem, Store,
};
use tidegate_testkit::deadline;

use crate::common::{Got, Pair, Via, drain};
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

/// The state of checkpoint 1 of an unaligned input that has read none of its records.
fn overtake(input: InputBuilder) -> InputState {
    let mut input = input.mode(CheckpointMode::Unaligned).open().unwrap();
    input.hold_records(true);
    outcome(&mut input).unwrap()
}

#[test]
fn a_node_that_serves_the_log_later_keeps_what_a_checkpoint_has_left_in_it() {
    let (pair, _deadline, folder) = (Pair::new(Via::Thread), deadline(), tempfile::tempdir().unwrap());
    let mut writer = log(&pair, folder.path()).open().unwrap();
    write(&mut writer, 0..BACKLOG);
    writer.emit(&barrier(1)).unwrap();
    let state = overtake(input(&pair, &["log"]).consumers(1));
    writer.finish().wait().unwrap();
    pair.producer.stored("log").unwrap().close().unwrap();

    let pair = Pair::new(Via::Thread);
    pair.producer.serve(folder.path()).unwrap()[0].free_before_checkpoint(1).unwrap();
    read(&mut unaligned(input(&pair, &["log"])).restore(state).open().unwrap(), 0..BACKLOG);
}

#[test]
fn a_new_log_is_refused_if_another_consumer_had_unread_records_in_the_old_one() {
    let (pair, _deadline, folder) = (Pair::new(Via::Thread), deadline(), tempfile::tempdir().unwrap());
    let consumer =
        |index| Input::builder(pair.consumer.gate().channel(&pair.address, "log", index).open().unwrap());
    let mut writer = log(&pair, folder.path()).subpartitions(2).open().unwrap();
    writer.write(1, "unread").unwrap();
    writer.emit(&barrier(1)).unwrap();
    let states =
        [outcome(&mut consumer(0).consumers(2).open().unwrap()).unwrap(), overtake(consumer(1).consumers(2))];
    let state = InputState::redistribute(&states, 1, |record| [(0, record.place)]).unwrap().remove(0);
    pair.producer.stored("log").unwrap().delete().unwrap();

    let mut writer = log(&pair, folder.path()).open().unwrap();
    writer.emit(&barrier(2)).unwrap();
    let error = consumer(0).consumers(1).restore(state).open().unwrap().next().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoSuchPosition);
}

#[test]
fn an_ordinary_channel_starts_active_beside_a_log_whose_producer_runs_on() {
    let (pair, _deadline, folder) = (Pair::new(Via::Thread), deadline(), tempfile::tempdir().unwrap());
    let [mut writer, mut idle, mut restarted] =
        [log(&pair, folder.path()), pair.producer.partition("idle"), pair.producer.partition("restarted")]
            .map(|partition| partition.open().unwrap());
    [Event::Idle, barrier(1)].iter().for_each(|event| idle.emit(event).unwrap());
    [barrier(1), Event::Watermark(9)].iter().for_each(|event| writer.emit(event).unwrap());
    let state = outcome(&mut input(&pair, &["log", "idle"]).open().unwrap()).unwrap();
    restarted.emit(&Event::Watermark(5)).unwrap();
    let mut input = input(&pair, &["log", "restarted"]).restore(state).partial_restart(2).open().unwrap();
    assert!(matches!(input.next().unwrap(), Some(InputItem::Event(InputEvent::Watermark(5)))));
}

#[test]
fn a_subscriber_that_has_not_joined_yet_is_not_taken_for_a_log() {
    let (pair, _deadline) = (Pair::new(Via::Thread), deadline());
    let mut feed = pair.producer.partition("feed").shared(true).open().unwrap();
    write(&mut feed, 0..1);
    feed.flush();
    let subscribe = || pair.consumer.gate().channel(&pair.address, "feed", 0);
    let mut first = subscribe().starting_at(Position::OLDEST).open().unwrap();
    let Some(Item::Records(records)) = first.next().unwrap() else { panic!("the record is kept") };
    assert_eq!(records.count(), 1);
    let position = first.position(0).unwrap();

    let mut other = pair.producer.partition("other").open().unwrap();
    let gate = pair.consumer.gate().channel(&pair.address, "other", 0).unknown_channel("feed", 0);
    let mut input = unaligned(Input::builder(gate.starting_at(position).open().unwrap())).open().unwrap();
    other.emit(&barrier(1)).unwrap();
    assert!(matches!(input.next().unwrap(), Some(InputItem::Event(InputEvent::Snapshot(_)))));
    input.hold_records(true);
    input.handle().locate(1, &pair.address).unwrap();
    write(&mut feed, 1..3);
    feed.emit(&barrier(1)).unwrap();
    assert_eq!(outcome(&mut input).unwrap().records(), 2);
}
