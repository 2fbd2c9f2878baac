//! A stage between one producer and one consumer, all driven from the test's thread.

mod checkpoints;
mod ending;
mod waiting;

use std::task::Poll;
use std::time::Duration;

use tidegate::{
    Checkpoint, Event, Gate, Input, InputBuilder, InputEvent, Item, Output, Partition, Record, Stage,
    StageItem,
};

use crate::common::Pair;
use crate::rig::{POOL_BYTES, unique_name};

const LOOK_INTERVAL: Duration = Duration::from_millis(1);
pub const RESULT_BYTES: usize = 1000;
/// More results than a pool and a remote consumer's credit hold.
pub const BURST: u64 = 10_000;

pub struct StageRig {
    pub source: Partition,
    pub stage: Stage,
    pub sink: Sink,
}

/// Reads numbered results, and checks each.
pub struct Sink {
    pub gate: Gate,
    pub read: u64,
}

/// Writes the results of these numbers. Each has its number as its timestamp.
pub fn write_results(output: &mut Output, numbers: std::ops::Range<u64>) -> tidegate::Result<()> {
    numbers.into_iter().try_for_each(|number| {
        output.send(0, Record::new(&[number as u8; RESULT_BYTES]).with_timestamp(number as i64))
    })
}

impl StageRig {
    pub fn new(pair: &Pair, input: impl FnOnce(InputBuilder) -> InputBuilder) -> Self {
        let [(source, gate), (output, sink)] = [(); 2].map(|()| {
            let name = unique_name();
            let partition = pair.producer.partition(&name).pool_bytes(POOL_BYTES).max_reserve_bytes(2048);
            (partition.open().unwrap(), pair.gate(&name, 1))
        });
        let stage = Stage::open(input(Input::builder(gate)), [output]).unwrap();
        Self { source, stage, sink: Sink { gate: sink, read: 0 } }
    }

    /// The stage's next event, unless none comes for a moment.
    pub fn step(&mut self) -> Option<InputEvent> {
        match self.stage.next_timeout(LOOK_INTERVAL) {
            Poll::Pending => None,
            Poll::Ready(Ok(Some((StageItem::Event(event), _)))) => Some(event),
            other => panic!("{other:?} is no event"),
        }
    }

    pub fn event(&mut self) -> InputEvent {
        std::iter::repeat_with(|| self.step()).flatten().next().unwrap()
    }

    /// Sends `event` to the stage, which may report nothing meanwhile.
    pub fn emit(&mut self, event: &Event) {
        while self.source.try_emit(event).is_err() {
            assert_eq!(self.step(), None);
        }
    }

    #[track_caller]
    pub fn expect_checkpoint(&mut self) -> Checkpoint {
        match [self.event(), self.event()] {
            [InputEvent::Snapshot(_), InputEvent::Completed(checkpoint)] => checkpoint,
            other => panic!("{other:?} is no checkpoint"),
        }
    }

    /// Lets the stage send and the sink read, up to the sink's next event. The stage's events are
    /// added to `reported`.
    pub fn sink_event(&mut self, reported: &mut Vec<InputEvent>) -> Event {
        loop {
            if let Some(event) = self.sink.step(Duration::ZERO) {
                return event;
            }
            reported.extend(self.step());
        }
    }
}

impl Sink {
    /// Reads records until an event comes, or nothing does for `timeout`.
    pub fn step(&mut self, timeout: Duration) -> Option<Event> {
        loop {
            match self.gate.next_timeout(timeout).map(Result::unwrap) {
                Poll::Ready(Some(Item::Event { event, .. })) => return Some(event),
                Poll::Ready(Some(Item::Records(records))) => {
                    for result in records.timestamped() {
                        assert!(
                            result == (Some(self.read as i64), &[self.read as u8; RESULT_BYTES]),
                            "{}",
                            self.read
                        );
                        self.read += 1;
                    }
                }
                _ => return None,
            }
        }
    }
}
