//! One partition for each channel of an input, and ways to drive both from one thread.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use tidegate::{
    AbortReason, Barrier, Checkpoint, CheckpointMode, Event, Input, InputBuilder, InputEvent, InputItem,
    InputState, Partition, PartitionBuilder, Resume,
};
use tidegate_testkit::{at_once, deadline, deadline_after};

use crate::common::{Pair, Via};

pub const RECORD_BYTES: usize = 100;
pub const POOL_BYTES: usize = 128 << 10;
/// The most that a channel of [`on_every_transport_with_small_windows`] takes while the application reads
/// none of it. Its writer fills the pool and the TCP window, and refills both once. A frame and an
/// overdraft may come on top.
pub const MOST_UNREAD_RECORDS: u64 = (5 * POOL_BYTES / RECORD_BYTES) as u64;
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// For tests that mostly wait: runs `test` on every transport, all at the same time.
pub fn on_all_transports_at_once(test: impl Fn(&Pair) + Sync) {
    let _deadline = deadline_after(Duration::from_secs(600));
    at_once(Via::ALL, |via| test(&Pair::new(via)));
}

/// Runs `test` on each transport in turn, with TCP windows no larger than a pool. By default a window
/// grows with the speed of the copying, so what fits into it depends on the machine.
pub fn on_every_transport_with_small_windows(test: impl Fn(&Pair)) {
    for via in Via::ALL {
        let _deadline = deadline();
        println!("via {via:?}");
        test(&Pair::with(via, |node| node.max_window_bytes(POOL_BYTES)));
    }
}

pub fn unique_name() -> String {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    format!("rig-{}", OPENED.fetch_add(1, Ordering::Relaxed))
}

pub fn barrier(id: u64) -> Event {
    Event::Barrier(Barrier::new(id, 0))
}

pub fn aligned_barrier(id: u64) -> Event {
    Event::Barrier(Barrier::new(id, 0).aligned())
}

/// `state`, after a trip through its stored form.
pub fn stored(state: &InputState) -> InputState {
    InputState::from_bytes(&state.to_bytes()).unwrap()
}

pub fn unaligned(input: InputBuilder) -> InputBuilder {
    input.mode(CheckpointMode::Unaligned).consumers(1)
}

/// Records are numbered on each channel, and every one that is read is checked.
pub struct Rig {
    pub input: Input,
    partitions: Vec<Option<Partition>>,
    pub written: Vec<u64>,
    pub read: Vec<u64>,
}

impl Rig {
    pub fn new(pair: &Pair, channels: usize, input: impl FnOnce(InputBuilder) -> InputBuilder) -> Self {
        Self::with(pair, channels, |partition| partition.pool_bytes(POOL_BYTES), input)
    }

    pub fn with(
        pair: &Pair,
        channels: usize,
        partition: impl Fn(PartitionBuilder) -> PartitionBuilder,
        input: impl FnOnce(InputBuilder) -> InputBuilder,
    ) -> Self {
        let (mut gate, mut partitions) = (pair.consumer.gate(), Vec::new());
        for _ in 0..channels {
            let name = unique_name();
            partitions.push(Some(
                partition(pair.producer.partition(&name).max_reserve_bytes(1024)).open().unwrap(),
            ));
            gate = gate.channel(&pair.address, &name, 0);
        }
        let input = input(Input::builder(gate.open().unwrap())).open().unwrap();
        Self { input, partitions, written: vec![0; channels], read: vec![0; channels] }
    }

    /// Adds a channel to the running input.
    pub fn add(&mut self, pair: &Pair) -> usize {
        let name = unique_name();
        self.partitions.push(Some(pair.producer.partition(&name).pool_bytes(POOL_BYTES).open().unwrap()));
        self.written.push(0);
        self.read.push(0);
        self.input.handle().add_channel(&pair.address, name, 0).unwrap()
    }

    pub fn replace(&mut self, pair: &Pair, channel: usize, resume: Resume) -> tidegate::Result<()> {
        let name = unique_name();
        self.partitions[channel] = Some(pair.producer.partition(&name).pool_bytes(POOL_BYTES).open()?);
        self.input.handle().replace_channel(channel, &pair.address, name, 0, resume)
    }

    pub fn partition(&mut self, channel: usize) -> &mut Partition {
        self.partitions[channel].as_mut().unwrap()
    }

    pub fn take_partition(&mut self, channel: usize) -> Partition {
        self.partitions[channel].take().unwrap()
    }

    pub fn emit(&mut self, channel: usize, event: Event) {
        self.partition(channel).emit(&event).unwrap();
    }

    fn next_record(&self, channel: usize) -> [u8; RECORD_BYTES] {
        let mut record = [0; RECORD_BYTES];
        record[..8].copy_from_slice(&self.written[channel].to_le_bytes());
        record
    }

    /// Writes the channel's next record if there is room.
    pub fn try_write(&mut self, channel: usize) -> bool {
        let record = self.next_record(channel);
        let fits = self.partition(channel).try_write(0, &record).is_ok();
        self.written[channel] += u64::from(fits);
        fits
    }

    /// Writes `count` records, which must fit while nothing is read. It may have to wait: over TCP a buffer
    /// is free when its send returns, and the consumer can have its records before that.
    pub fn write(&mut self, channel: usize, count: usize) {
        for _ in 0..count {
            let record = self.next_record(channel);
            self.partition(channel).write(0, &record).unwrap();
            self.written[channel] += 1;
        }
        self.partition(channel).flush();
    }

    /// Writes until there is no room, and says how many records that took.
    pub fn flood(&mut self, channel: usize) -> usize {
        std::iter::repeat_with(|| self.try_write(channel)).take_while(|&fits| fits).count()
    }

    /// Reads an event, or up to `most` records, or gives up after a moment.
    pub fn step(&mut self, most: usize) -> tidegate::Result<Option<InputEvent>> {
        let Poll::Ready(item) = self.input.next_timeout(LOOK_INTERVAL) else { return Ok(None) };
        match item?.expect("the input has ended") {
            InputItem::Event(event) => Ok(Some(event)),
            InputItem::Records(mut records) => {
                let read = &mut self.read[records.channel()];
                for record in records.by_ref().take(most) {
                    assert_eq!(record[..8], read.to_le_bytes());
                    *read += 1;
                }
                records.put_back();
                Ok(None)
            }
        }
    }

    /// Reads records until `done`. No event may come meanwhile.
    pub fn read_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            assert_eq!(self.step(usize::MAX).unwrap(), None);
        }
    }

    pub fn read_all(&mut self) {
        self.read_until(|rig| rig.read == rig.written);
    }

    /// Reads records up to the next event.
    pub fn event(&mut self) -> InputEvent {
        std::iter::repeat_with(|| self.step(usize::MAX).unwrap()).flatten().next().unwrap()
    }

    pub fn error(&mut self) -> tidegate::Error {
        std::iter::repeat_with(|| self.step(usize::MAX))
            .find_map(|step| step.inspect(|event| assert_eq!(*event, None)).err())
            .unwrap()
    }

    #[track_caller]
    pub fn expect_snapshot(&mut self, id: u64) {
        match self.event() {
            InputEvent::Snapshot(barrier) => assert_eq!(barrier.id(), id),
            other => panic!("{other:?} is no snapshot"),
        }
    }

    #[track_caller]
    pub fn expect_completed(&mut self, id: u64) -> Checkpoint {
        match self.event() {
            InputEvent::Completed(checkpoint) if checkpoint.id() == id => checkpoint,
            other => panic!("{other:?} does not complete {id}"),
        }
    }

    #[track_caller]
    pub fn expect_checkpoint(&mut self, id: u64) -> Checkpoint {
        self.expect_snapshot(id);
        self.expect_completed(id)
    }

    #[track_caller]
    pub fn expect_aborted(&mut self, expected_id: u64, expected_reason: AbortReason) {
        match self.event() {
            InputEvent::Aborted { id, reason, .. } => {
                assert_eq!((id, reason), (expected_id, expected_reason))
            }
            other => panic!("{other:?} is no abort"),
        }
    }
}
