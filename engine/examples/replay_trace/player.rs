//! Plays one trace, a step at a time.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use tidegate::{Address, Event, Input, InputEvent, InputItem, Node, Partition};

use super::trace::Trace;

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
        let sent = player.send(step.channel, &step.event);
        sent.map_err(|error| format!("{}: {error}", step.text))?;
        step.outcomes = player.settle()?;
    }
    Ok(trace)
}

/// Each step is followed by a user event, or is the channel's end. When that receipt comes out of
/// the input, so has everything that the step caused. A step on a paused channel waits there, and
/// its outcomes show at the step that resumes the channel.
struct Player {
    input: Input,
    partitions: Vec<Option<Partition>>,
    receipts_due: Vec<usize>,
}

impl Player {
    fn open(
        trace: &Trace,
        producer: &Node,
        consumer: &Node,
        address: &Address,
    ) -> Result<Self, Box<dyn Error>> {
        static PARTITIONS_OPENED: AtomicU64 = AtomicU64::new(0);
        let mut gate = consumer.gate();
        let mut partitions = Vec::new();
        for _ in 0..trace.channels {
            let name = format!("trace-{}", PARTITIONS_OPENED.fetch_add(1, Ordering::Relaxed));
            let partition = producer.partition(&name).pool_bytes(POOL_BYTES).max_reserve_bytes(64);
            partitions.push(Some(partition.open()?));
            gate = gate.channel(address, &name, 0);
        }
        let input = Input::builder(gate.open()?).mode(trace.mode).open()?;
        Ok(Self { input, partitions, receipts_due: vec![0; trace.channels] })
    }

    fn send(&mut self, channel: usize, event: &Event) -> Result<(), Box<dyn Error>> {
        let mut partition = self.partitions[channel].take().ok_or("the channel has finished")?;
        self.receipts_due[channel] += 1;
        if *event == Event::End {
            drop(partition.finish());
            return Ok(());
        }
        for event in [event, &Event::User(Default::default())] {
            if self.input.is_aligning(channel) {
                let sent = partition.try_emit(event);
                sent.map_err(|error| format!("the channel is paused at a barrier: {error}"))?;
            } else {
                partition.emit(event)?;
            }
        }
        partition.flush();
        self.partitions[channel] = Some(partition);
        Ok(())
    }

    /// Reads until every channel has caught up or is paused.
    fn settle(&mut self) -> Result<Vec<InputEvent>, Box<dyn Error>> {
        let mut outcomes = Vec::new();
        loop {
            let settled = self.is_settled();
            let item = if settled { self.input.try_next() } else { self.input.next_timeout(LOOK_INTERVAL) };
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
