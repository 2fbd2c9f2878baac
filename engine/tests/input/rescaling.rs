//! Dealing states out while their stored sources run on.

use tidegate::{
    ErrorKind, Event, Input, InputBuilder, InputEvent, InputItem, InputState, KeyGroups, Partition,
};
use tidegate_testkit::deadline;

use crate::common::{Pair, Via};
use crate::rig::{barrier, stored};

const SOURCES: [&str; 3] = ["busy", "idle", "ended"];
const SUBPARTITIONS: usize = 4;

fn worker(pair: &Pair, index: usize, count: usize) -> InputBuilder {
    let own = KeyGroups::with_groups(count, SUBPARTITIONS).unwrap().owned_by(index);
    let channels = SOURCES.iter().flat_map(|name| own.clone().map(move |subpartition| (*name, subpartition)));
    let gate =
        channels.fold(pair.consumer.gate(), |gate, (name, number)| gate.channel(&pair.address, name, number));
    Input::builder(gate.open().unwrap()).consumers(count)
}

/// Reads until `pick` gives something. Returns that, and the first bytes of the records before it.
fn read_until<T>(input: InputBuilder, pick: impl Fn(InputEvent) -> Option<T>) -> (T, Vec<u8>) {
    let (mut input, mut read) = (input.open().unwrap(), Vec::new());
    loop {
        match input.next().unwrap().unwrap() {
            InputItem::Records(records) => read.extend(records.map(|record| record[0])),
            InputItem::Event(event) => {
                if let Some(picked) = pick(event) {
                    return (picked, read);
                }
            }
        }
    }
}

/// The sources, and the states of two workers at checkpoint 1. After that the busy source writes each
/// subpartition's number to it, and moves time to 20.
fn checkpoint(pair: &Pair, folder: &std::path::Path) -> ([Partition; 3], Vec<InputState>) {
    let mut sources = SOURCES
        .map(|name| pair.producer.partition(name).subpartitions(SUBPARTITIONS).store(folder).open().unwrap());
    for (source, event) in sources.iter_mut().zip([Event::Watermark(10), Event::Idle, Event::EndOfData]) {
        (0..SUBPARTITIONS).for_each(|subpartition| source.write(subpartition, &[99]).unwrap());
        [event, barrier(1)].iter().for_each(|event| source.emit(event).unwrap());
    }
    (0..SUBPARTITIONS)
        .for_each(|subpartition| sources[0].write(subpartition, &[subpartition as u8]).unwrap());
    sources[0].emit(&Event::Watermark(20)).unwrap();
    let completed =
        |event| if let InputEvent::Completed(done) = event { Some(stored(done.state())) } else { None };
    (sources, (0..2).map(|index| read_until(worker(pair, index, 2), completed).0).collect())
}

#[test]
fn positions_idleness_and_ended_data_move_with_their_subpartitions() {
    for via in [Via::Thread, Via::Poll] {
        let (pair, _deadline, folder) = (Pair::new(via), deadline(), tempfile::tempdir().unwrap());
        let (_sources, old) = checkpoint(&pair, folder.path());
        for count in [1, 2, 3, 4] {
            let redistributed = InputState::redistribute(&old, count, |record| [(0, record.place)]).unwrap();
            for (states, is_partial) in
                [(InputState::rescale(&old, count).unwrap(), false), (redistributed, true)]
            {
                let mut read = Vec::new();
                for (index, state) in states.iter().enumerate() {
                    assert_eq!(stored(state), *state);
                    let input = worker(&pair, index, count).restore(stored(state));
                    let input = if is_partial { input.partial_restart(2) } else { input };
                    read.extend(
                        read_until(input, |event| (event == InputEvent::Watermark(20)).then_some(())).1,
                    );
                }
                read.sort();
                assert_eq!(read, [0, 1, 2, 3]);
            }
        }
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let (pair, _deadline, folder) = (Pair::new(Via::Thread), deadline(), tempfile::tempdir().unwrap());
    let (_sources, old) = checkpoint(&pair, folder.path());
    let [one, two] = [1, 2].map(|count| InputState::rescale(&old, count).unwrap().remove(0));
    let other_run = checkpoint(&Pair::new(Via::Thread), &folder.path().join("other")).1;
    for (outcome, cause) in [
        (InputState::rescale(&old, 5).map(drop), "its 4 subpartitions do not suit 5 consumers"),
        (InputState::rescale(&old[..1], 1).map(drop), "it had 2 consumers"),
        (
            InputState::rescale(&[old[0].clone(), other_run[0].clone()], 1).map(drop),
            "both read subpartition 0 of \"busy\"",
        ),
        (
            worker(&pair, 1, 2).restore(two.clone()).open().map(drop),
            "channel 0 reads subpartition 2 of \"busy\"",
        ),
        (
            worker(&pair, 0, 4).consumers(1).restore(one).open().map(drop),
            "no channel reads its subpartition 1 of \"busy\"",
        ),
        (worker(&pair, 0, 3).restore(two).open().map(drop), "`consumers` 2, which is now 3"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidState && error.to_string().contains(cause), "{error}");
    }
}
