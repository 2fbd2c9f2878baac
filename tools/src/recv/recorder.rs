//! `recv --store`: copies what arrives into a stored partition, with its timestamps and events.

use anyhow::{Result, ensure};
use tidegate::{Event, Gate, Input, InputEvent, InputItem, Item, Partition, Record};

use super::senders::Senders;
use crate::format::Framing;
use crate::progress::Progress;

/// What is recorded. The events of several senders mean nothing side by side, so an input aligns their
/// barriers and merges their watermarks.
enum Source {
    One(Box<Gate>),
    Merged(Box<Input>),
}

impl Source {
    /// An event that has no place in the recording comes as [`Event::End`].
    fn next(&mut self) -> tidegate::Result<Option<Item<'_>>> {
        let input = match self {
            Self::One(gate) => return gate.next(),
            Self::Merged(input) => input,
        };
        Ok(input.next()?.map(|item| match item {
            InputItem::Records(records) => Item::Records(records),
            InputItem::Event(InputEvent::User { channel, payload }) => {
                Item::Event { channel, event: Event::User(payload) }
            }
            InputItem::Event(event) => {
                Item::Event { channel: 0, event: event.downstream().unwrap_or(Event::End) }
            }
        }))
    }
}

/// Records until the senders end. If one fails, so does the recording, after all that arrived.
pub fn record(gate: Gate, senders: &mut Senders<'_>, mut partition: Partition) -> Result<()> {
    let mut source = match gate.channels() {
        1 => Source::One(gate.into()),
        _ => Source::Merged(Input::builder(gate).open()?.into()),
    };
    let outcome = copy(&mut source, senders, &mut partition);
    let failure = outcome.as_ref().err().map(crate::failure::describe).or(senders.failure.clone());
    let stored = match failure {
        Some(reason) => partition.fail(reason).wait(),
        None => partition.finish().wait(),
    };
    outcome.and(stored.map_err(Into::into))
}

fn copy(source: &mut Source, senders: &mut Senders<'_>, partition: &mut Partition) -> Result<()> {
    let (progress, mut recorded_framing) = (Progress::start("stored", false, None), None);
    while senders.wanted > 0 {
        match source.next() {
            Ok(Some(Item::Records(records))) => {
                let framing = senders.framing(records.channel())?;
                match recorded_framing.replace(framing) {
                    None => framing.event().map_or(Ok(()), |event| partition.emit(&event))?,
                    Some(first) => {
                        ensure!(first == framing, "senders of different formats cannot be stored as one")
                    }
                }
                let (wanted, mut size_bytes) = (senders.select(&records)?, 0);
                for (timestamp, bytes) in records.timestamped().take(wanted.end).skip(wanted.start) {
                    partition
                        .write(0, timestamp.into_iter().fold(Record::new(bytes), Record::with_timestamp))?;
                    size_bytes += bytes.len();
                }
                progress.add(wanted.len() as u64, size_bytes);
                if wanted.end < records.len() {
                    records.put_back();
                }
            }
            Ok(Some(Item::Event { channel, event })) => match Framing::of(&event) {
                Some(framing) => senders.on_framing(channel, framing)?,
                None if event == Event::End => {}
                None => partition.emit(&event)?,
            },
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(error) => senders.on_error(error)?,
        }
    }
    Ok(())
}
