//! Plays one trace, a step at a time.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use tidegate::{Address, ErrorKind, Event, Input, InputEvent, InputItem, Node, Partition, Resume};

use super::trace::{Action, Trace};

/// A channel that pauses says nothing, so the player has to look now and then.
const LOOK_INTERVAL: Duration = Duration::from_micros(100);
const POOL_BYTES: usize = 64 << 10;

/// Plays `line` from partitions of `producer`, which is at `address`, to a gate of `consumer`.
pub fn replay<'a>(
    line: &'a str,
    producer: &Node,
    consumer: &Node,
    address: &Address,
) -> Result<Trace<'a>, Box<dyn Error>> {
    let mut trace = Trace::parse(line)?;
    let mut player = Player::open(&trace, producer, consumer, address)?;
    for step in &mut trace.steps {
        let sent = player.play(step.channel, &step.action);
        sent.map_err(|error| format!("{}: {error}", step.text))?;
        step.outcomes = player.settle()?;
    }
    Ok(trace)
}

/// Each step is followed by a user event, or is the channel's end or failure. When that receipt comes out of
/// the input, so has everything that the step caused. A step on a paused channel waits there, and
/// its outcomes show at the step that resumes the channel.
struct Player<'a> {
    producer: &'a Node,
    address: &'a Address,
    input: Input,
    partitions: Vec<Option<Partition>>,
    receipts_due: Vec<usize>,
}

fn open_partition(producer: &Node) -> tidegate::Result<(String, Partition)> {
    static PARTITIONS_OPENED: AtomicU64 = AtomicU64::new(0);
    let name = format!("trace-{}", PARTITIONS_OPENED.fetch_add(1, Ordering::Relaxed));
    let partition = producer.partition(&name).pool_bytes(POOL_BYTES).max_reserve_bytes(64).open()?;
    Ok((name, partition))
}

impl<'a> Player<'a> {
    fn open(
        trace: &Trace,
        producer: &'a Node,
        consumer: &Node,
        address: &'a Address,
    ) -> Result<Self, Box<dyn Error>> {
        let mut gate = consumer.gate();
        let mut partitions = Vec::new();
        for _ in 0..trace.channels {
            let (name, partition) = open_partition(producer)?;
            partitions.push(Some(partition));
            gate = gate.channel(address, name, 0);
        }
        let input = Input::builder(gate.open()?).mode(trace.mode).open()?;
        Ok(Self { producer, address, input, partitions, receipts_due: vec![0; trace.channels] })
    }

    fn play(&mut self, channel: usize, action: &Action) -> Result<(), Box<dyn Error>> {
        if *action == Action::Join {
            self.partitions.push(None);
            self.receipts_due.push(0);
        }
        self.receipts_due[channel] += 1;
        match action {
            Action::Emit(Event::End) => return self.take(channel).map(|partition| drop(partition.finish())),
            Action::Fail => {
                return self.take(channel).map(|partition| drop(partition.fail("the trace says so")));
            }
            Action::Emit(event) => self.emit(channel, event)?,
            Action::Join | Action::Replace => {
                let ((name, partition), handle) = (open_partition(self.producer)?, self.input.handle());
                self.partitions[channel] = Some(partition);
                match action {
                    Action::Join => _ = handle.add_channel(self.address, name, 0)?,
                    _ => handle.replace_channel(channel, self.address, name, 0, Resume::At(0))?,
                }
            }
        }
        self.emit(channel, &Event::User(Default::default()))
    }

    fn take(&mut self, channel: usize) -> Result<Partition, Box<dyn Error>> {
        Ok(self.partitions[channel].take().ok_or("the channel has finished or failed")?)
    }

    fn emit(&mut self, channel: usize, event: &Event) -> Result<(), Box<dyn Error>> {
        let partition = self.take(channel)?;
        let partition = self.partitions[channel].insert(partition);
        if self.input.is_aligning(channel) {
            let sent = partition.try_emit(event);
            return Ok(sent.map_err(|error| format!("the channel is paused at a barrier: {error}"))?);
        }
        Ok(partition.emit(event)?)
    }

    /// Reads until every channel has caught up or is paused.
    fn settle(&mut self) -> Result<Vec<InputEvent>, Box<dyn Error>> {
        let mut outcomes = Vec::new();
        loop {
            let settled = self.is_settled();
            let item = if settled { self.input.try_next() } else { self.input.next_timeout(LOOK_INTERVAL) };
            if let Poll::Ready(Err(error)) = &item
                && let (ErrorKind::ProducerFailed, Some(channel)) = (error.kind(), error.channel())
            {
                self.receipts_due[channel] -= 1;
                continue;
            }
            match item? {
                Poll::Ready(Some(InputItem::Event(event))) => match event {
                    InputEvent::User { channel, .. } | InputEvent::Finished { channel } => {
                        self.receipts_due[channel] -= 1;
                    }
                    outcome => outcomes.push(outcome),
                },
                Poll::Ready(Some(InputItem::Records(_))) => return Err("a record that nobody sent".into()),
                Poll::Ready(None) => return Ok(outcomes),
                Poll::Pending if settled => return Ok(outcomes),
                Poll::Pending => {}
            }
        }
    }

    fn is_settled(&self) -> bool {
        let mut due = self.receipts_due.iter().enumerate();
        due.all(|(channel, &count)| count == 0 || self.input.is_aligning(channel))
    }
}
