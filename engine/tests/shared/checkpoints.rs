//! An input over a subscriber.

use tidegate::{
    AbortReason, Barrier, CheckpointMode, ErrorKind, Event, Input, InputEvent, InputItem, Partition,
    Position, WhenBehind,
};

use crate::common::on_every_transport;
use crate::{join, open_feed, subscriber, write};

fn barrier(id: u64, partitions: [&mut Partition; 2]) {
    partitions
        .into_iter()
        .for_each(|partition| partition.emit(&Event::Barrier(Barrier::new(id, 0))).unwrap());
}

/// The next gap, or outcome of a checkpoint.
fn next_outcome(input: &mut Input) -> InputEvent {
    loop {
        if let InputItem::Event(
            event @ (InputEvent::Gap { .. } | InputEvent::Completed(_) | InputEvent::Aborted { .. }),
        ) = input.next().unwrap().unwrap()
        {
            return event;
        }
    }
}

#[test]
fn no_checkpoint_completes_across_a_gap_until_it_is_accepted() {
    for mode in [CheckpointMode::ExactlyOnce, CheckpointMode::AtLeastOnce, CheckpointMode::Unaligned] {
        on_every_transport(|pair| {
            let (mut feed, mut other) = (open_feed(pair), pair.producer.partition("other").open().unwrap());
            let gate = join(subscriber(pair, WhenBehind::Skip).channel(&pair.address, "other", 0));
            let mut input = Input::builder(gate).mode(mode).consumers(1).open().unwrap();
            // The feed's first barrier lies in the gap. Accepting a gap ahead of time does nothing.
            write(&mut feed, 0..30_000, 1000);
            barrier(1, [&mut feed, &mut other]);
            write(&mut feed, 30_000..31_000, 1000);
            input.accept_gap(0).unwrap();
            let outcomes = [next_outcome(&mut input), next_outcome(&mut input)];
            assert!(
                outcomes.iter().any(|it| matches!(it, InputEvent::Aborted { id: 1, .. })),
                "{outcomes:?}"
            );
            assert!(outcomes.iter().any(|it| matches!(it, InputEvent::Gap { channel: 0, records: 1.. })));

            barrier(2, [&mut feed, &mut other]);
            let reason = AbortReason::Gap { channel: 0 };
            assert!(
                matches!(next_outcome(&mut input), InputEvent::Aborted { id: 2, reason: it, .. } if it == reason)
            );
            input.accept_gap(0).unwrap();
            barrier(3, [&mut feed, &mut other]);
            assert!(matches!(next_outcome(&mut input), InputEvent::Completed(done) if done.id() == 3));
        });
    }
}

#[test]
fn an_unaligned_checkpoint_keeps_the_records_that_it_overtakes_and_a_restore_must_name_its_barrier() {
    on_every_transport(|pair| {
        let mut feed = open_feed(pair);
        let restored = |gate| Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1);
        let mut input = restored(join(subscriber(pair, WhenBehind::Wait))).open().unwrap();
        input.hold_records(true);
        write(&mut feed, 0..3, 8);
        feed.emit(&Event::Barrier(Barrier::new(1, 0))).unwrap();
        let InputEvent::Completed(checkpoint) = next_outcome(&mut input) else {
            panic!("nothing was missed")
        };
        drop(input);
        write(&mut feed, 3..5, 8);
        let _finish = feed.finish();

        let count = |gate: tidegate::GateBuilder| {
            let (mut input, mut count) =
                (restored(gate.open()?).restore(checkpoint.state().clone()).open()?, 0);
            while let Some(item) = input.next()? {
                count += if let InputItem::Records(records) = item { records.len() } else { 0 };
            }
            Ok::<_, tidegate::Error>(count)
        };
        assert_eq!(
            count(subscriber(pair, WhenBehind::Wait).starting_at(Position::after_barrier(1))).unwrap(),
            5
        );
        assert_eq!(count(subscriber(pair, WhenBehind::Wait)).unwrap_err().kind(), ErrorKind::InvalidState);
    });
}
