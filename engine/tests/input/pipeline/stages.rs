//! What each process of the pipeline does.

use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::task::Poll;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate::{
    Address, Barrier, CheckpointMode, Event, Input, InputEvent, InputItem, InputState, Node, Partition,
    Record,
};

use super::{RELAYS, SOURCES};
use crate::worker::{self, Result, report};

const PARTITION: &str = "out";
const POOL_BYTES: usize = 64 << 10;
/// How often a stage whose output is full looks again.
const LOOK_INTERVAL: Duration = Duration::from_micros(500);

/// Record `number` of `source` goes through relay `number % RELAYS`. Some are larger than a pool.
fn record(source: usize, number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number << 8 | source as u64);
    let largest = match random.u32(..200) {
        0 => 2 * POOL_BYTES,
        1..10 => 10_000,
        _ => 300,
    };
    let mut record = vec![0; random.usize(1..largest)];
    random.fill(&mut record);
    record[0] = source as u8;
    record
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    /// Records seen from each source through each relay.
    seen: [[u64; RELAYS]; SOURCES],
    total: u64,
    watermark: Option<i64>,
}

impl Progress {
    /// A record's timestamp is its number.
    fn check(&mut self, relay: usize, timestamp: Option<i64>, bytes: &[u8]) {
        let source = usize::from(bytes[0]);
        let number = self.seen[source][relay] * RELAYS as u64 + relay as u64;
        assert_eq!(timestamp, Some(number as i64), "source {source}, relay {relay}");
        assert!(bytes == record(source, number), "record {number} has changed");
        assert!(timestamp > self.watermark, "record {number} is behind the watermark");
        self.seen[source][relay] += 1;
        self.total += 1;
    }
}

struct Stage {
    name: String,
    index: usize,
    folder: PathBuf,
    node: Node,
    progress: Progress,
}

pub fn run(role: &[String]) {
    std::panic::set_hook(Box::new(|panic| {
        report(format_args!("wrong: {}", panic.to_string().replace('\n', " ")));
    }));
    // Errors are expected once a neighbour is killed. At any other time this report fails the test.
    if let Err(error) = try_run(role) {
        report(format_args!("failed: {error}"));
    }
}

fn try_run(role: &[String]) -> Result<()> {
    let [name, index, folder, checkpoint, upstream] = role else { panic!("bad role {role:?}") };
    let orders = worker::orders();
    let mut stage = Stage {
        name: name.clone(),
        index: index.parse()?,
        folder: folder.into(),
        node: Node::builder().listen("127.0.0.1:0").start()?,
        progress: Progress::default(),
    };
    report(format_args!("at {}", stage.node.addresses()[0]));
    let state = stage.load(checkpoint.parse()?)?;
    report(format_args!("restored {}", state.as_ref().map_or(0, InputState::records)));
    if name == "source" {
        stage.produce(&orders)?;
    } else {
        stage.consume(stage.input(upstream, state)?)?;
    }
    let total = stage.progress.total;
    drop(stage);
    report(format_args!("total {total}"));
    Ok(())
}

impl Stage {
    fn path(&self, checkpoint: u64, part: &str) -> PathBuf {
        self.folder.join(format!("{checkpoint}-{}-{}.{part}", self.name, self.index))
    }

    fn load(&mut self, checkpoint: u64) -> Result<Option<InputState>> {
        if checkpoint == 0 {
            return Ok(None);
        }
        self.progress = serde_json::from_slice(&std::fs::read(self.path(checkpoint, "json"))?)?;
        if self.name == "source" {
            return Ok(None);
        }
        Ok(Some(InputState::from_bytes(&std::fs::read(self.path(checkpoint, "input"))?)?))
    }

    fn snapshot(&self, checkpoint: u64) -> Result<()> {
        Ok(std::fs::write(self.path(checkpoint, "json"), serde_json::to_vec(&self.progress)?)?)
    }

    fn output(&self, subpartitions: usize) -> Result<Partition> {
        let partition = self.node.partition(PARTITION).subpartitions(subpartitions);
        Ok(partition.pool_bytes(POOL_BYTES).max_reserve_bytes(1024).open()?)
    }

    fn produce(&mut self, orders: &Receiver<String>) -> Result<()> {
        let mut output = self.output(RELAYS)?;
        loop {
            let number = self.progress.total;
            let relay = number as usize % RELAYS;
            let has_room = output.has_room(relay);
            let order =
                if has_room { orders.try_recv().ok() } else { orders.recv_timeout(LOOK_INTERVAL).ok() };
            match order.as_deref() {
                Some("finish") => return Ok(output.finish().wait()?),
                Some(id) => {
                    self.snapshot(id.parse()?)?;
                    output.emit(&Event::Barrier(Barrier::new(id.parse()?, 0)))?;
                    report(format_args!("stored {id}"));
                }
                None if has_room => {
                    let bytes = record(self.index, number);
                    output.write(relay, Record::new(&bytes).with_timestamp(number as i64))?;
                    self.progress.total += 1;
                    if number.is_multiple_of(40) {
                        output.emit(&Event::Watermark(number as i64))?;
                    }
                }
                None => {}
            }
        }
    }

    fn input(&self, upstream: &str, state: Option<InputState>) -> Result<Input> {
        let mut gate = self.node.gate();
        for (channel, address) in upstream.split(' ').enumerate() {
            let address: Address = address.parse()?;
            let address = if channel == self.index { address.tcp_only() } else { address };
            gate = gate.channel(address, PARTITION, self.index);
        }
        let mut input = Input::builder(gate.open()?)
            .mode(CheckpointMode::Unaligned)
            .consumers(if self.name == "relay" { RELAYS } else { 1 })
            .aligned_first(Duration::from_millis(fastrand::choice([0, 0, 2]).unwrap()));
        if fastrand::u8(..4) == 0 {
            input = input.debloat(Duration::from_millis(20));
        }
        if let Some(state) = state {
            input = input.restore(state);
        }
        Ok(input.open()?)
    }

    fn consume(&mut self, mut input: Input) -> Result<()> {
        let mut output = if self.name == "relay" { Some(self.output(1)?) } else { None };
        assert_eq!(input.watermark(), self.progress.watermark);
        loop {
            input.hold_records(output.as_mut().is_some_and(|output| !output.has_room(0)));
            let Poll::Ready(item) = input.next_timeout(LOOK_INTERVAL) else { continue };
            match item? {
                Some(InputItem::Records(mut records)) => {
                    let relay = if output.is_some() { self.index } else { records.channel() };
                    let turn = std::iter::from_fn(|| records.next_timestamped());
                    for (timestamp, bytes) in turn.take(fastrand::usize(1..20)) {
                        self.progress.check(relay, timestamp, bytes);
                        if let Some(output) = &mut output {
                            output.write(0, Record::new(bytes).with_timestamp(timestamp.unwrap()))?;
                        }
                    }
                    records.put_back();
                    if output.is_none() {
                        // The sink is the bottleneck, so every channel has a backlog.
                        std::thread::sleep(Duration::from_micros(100));
                    }
                }
                Some(InputItem::Event(event)) => {
                    self.react(&event)?;
                    if let (Some(output), Some(event)) = (&mut output, event.downstream()) {
                        output.emit(&event)?;
                    }
                }
                None => return Ok(output.map_or(Ok(()), |output| output.finish().wait())?),
            }
        }
    }

    fn react(&mut self, event: &InputEvent) -> Result<()> {
        match event {
            InputEvent::Watermark(time) => {
                assert!(self.progress.watermark.replace(*time) < Some(*time), "time went back");
            }
            InputEvent::Snapshot(barrier) => self.snapshot(barrier.id())?,
            InputEvent::Completed(checkpoint) => {
                std::fs::write(self.path(checkpoint.id(), "input"), checkpoint.state().to_bytes())?;
                report(format_args!("stored {}", checkpoint.id()));
            }
            InputEvent::Aborted { id, reason, .. } => report(format_args!("aborted {id}: {reason}")),
            _ => {}
        }
        Ok(())
    }
}
