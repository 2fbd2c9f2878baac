//! `recv --store`: copies what arrives into a stored partition, with its timestamps and events.

use std::task::Poll;

use anyhow::{Result, ensure};
use tidegate::{Event, Gate, Input, InputEvent, InputItem, Item, Partition, Record, StoredPartition};

use super::senders::Senders;
use crate::format::Framing;
use crate::progress::Progress;
use crate::store;

/// What is recorded. The events of several senders mean nothing side by side, so an input aligns their
/// barriers and merges their watermarks.
enum Source {
    One(Box<Gate>),
    Merged(Box<Input>),
}

impl Source {
    /// `Pending` stands for an event that has no place in the recording.
    fn next(&mut self) -> tidegate::Result<Poll<Option<Item<'_>>>> {
        let input = match self {
            Self::One(gate) => return gate.next().map(Poll::Ready),
            Self::Merged(input) => input,
        };
        let (channel, event) = match input.next()? {
            None => return Ok(Poll::Ready(None)),
            Some(InputItem::Records(records)) => return Ok(Poll::Ready(Some(Item::Records(records)))),
            Some(InputItem::Event(InputEvent::User { channel, payload })) => {
                (channel, Some(Event::User(payload)))
            }
            Some(InputItem::Event(InputEvent::Finished { channel })) => (channel, Some(Event::End)),
            Some(InputItem::Event(InputEvent::Reconnecting { channel })) => {
                return Ok(Poll::Ready(Some(Item::Reconnecting { channel })));
            }
            Some(InputItem::Event(InputEvent::Reconnected { channel })) => {
                return Ok(Poll::Ready(Some(Item::Reconnected { channel })));
            }
            Some(InputItem::Event(InputEvent::Gap { channel, records })) => {
                (channel, Some(Event::Gap(records)))
            }
            Some(InputItem::Event(event)) => (0, event.downstream()),
        };
        Ok(event.map_or(Poll::Pending, |event| Poll::Ready(Some(Item::Event { channel, event }))))
    }

    fn accept_gap(&mut self, channel: usize) -> tidegate::Result<()> {
        if let Self::Merged(input) = self { input.accept_gap(channel) } else { Ok(()) }
    }

    fn acknowledge(&mut self) -> tidegate::Result<()> {
        match self {
            Self::One(gate) => gate.acknowledge(),
            Self::Merged(input) => input.acknowledge(),
        }
    }
}

/// Records until the senders end. If one fails, so does the recording, after all that arrived.
pub fn record(
    gate: Gate,
    senders: &mut Senders<'_>,
    mut partition: Partition,
    stored: &StoredPartition,
) -> Result<()> {
    let open_senders = gate.channels();
    let mut source = match gate.channels() {
        1 => Source::One(gate.into()),
        _ => Source::Merged(Input::builder(gate).open()?.into()),
    };
    let outcome = copy(&mut source, open_senders, senders, &mut partition, stored);
    let failure = outcome.as_ref().err().map(crate::failure::describe).or(senders.failure.clone());
    let durable = match failure {
        Some(reason) => partition.fail(reason).wait(),
        None => partition.finish().wait(),
    };
    outcome?;
    Ok(durable.and_then(|()| source.acknowledge())?)
}

fn copy(
    source: &mut Source,
    mut open_senders: usize,
    senders: &mut Senders<'_>,
    partition: &mut Partition,
    stored: &StoredPartition,
) -> Result<()> {
    let (progress, mut recorded_framing) = (Progress::start("stored", false, None), None);
    store::announce_append(partition);
    let appends = store::earlier_records(partition) > 0;
    senders.skips_header = appends;
    while senders.wanted > 0 {
        match source.next() {
            Ok(Poll::Ready(Some(Item::Records(records)))) => {
                let framing = senders.framing(records.channel())?;
                match recorded_framing.replace(framing) {
                    None => framing.event(appends).map_or(Ok(()), |event| partition.emit(&event))?,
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
            Ok(Poll::Ready(Some(Item::Event { event: Event::End, .. }))) => {
                // The last sender's end is acknowledged with the recording's. The others need not wait for it.
                open_senders -= 1;
                if open_senders > 0 {
                    partition.flush();
                    stored.sync()?;
                    source.acknowledge()?;
                }
            }
            Ok(Poll::Ready(Some(Item::Event { channel, event: Event::Gap(records) }))) => {
                senders.on_gap(channel, records);
                source.accept_gap(channel)?;
            }
            Ok(Poll::Ready(Some(Item::Event { channel, event }))) => match Framing::of(&event) {
                Some(framing) => senders.on_framing(channel, framing)?,
                None => partition.emit(&event)?,
            },
            Ok(Poll::Ready(None)) => break,
            Ok(Poll::Ready(Some(other))) => senders.on_connection(&other),
            Ok(Poll::Pending) => {}
            Err(error) => senders.on_error(error)?,
        }
    }
    Ok(())
}
