//! Dealing the states of one checkpoint out to another number of consumers.

use std::collections::HashMap;
use std::sync::Arc;

use tidegate_transport::record::DEFAULT_ALIGNMENT;
use tidegate_transport::{Error, ErrorExt, ErrorKind, Result, limits};

use super::output_queue::{BLOCK_BYTES, OutputQueue};
use super::saved_channel::{Feed, InFlight, SavedChannel};
use super::state::{Dealt, InputState};
use super::unsent::{SavedOutput, Unsent};
use crate::gate::{SavedRun, aligned_copy};
use crate::{Event, Record};

/// Where something in flight waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On this channel of the input, to be read.
    Channel(usize),
    /// In an [`Output`](crate::Output) of a stage, to be written.
    Output {
        /// The output's number.
        output: usize,
        /// Its destination there. `None` is every subpartition.
        subpartition: Option<usize>,
    },
}

/// A record in flight, as [`InputState::redistribute`] shows it to the caller's function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct InFlightRecord<'a> {
    /// The index of the state that holds it.
    pub state: usize,
    /// Where it waits there.
    pub place: Place,
    /// Its payload.
    pub bytes: &'a [u8],
    /// Its timestamp, if it has one.
    pub timestamp: Option<i64>,
    /// It is not a record but an [`Event::User`], which needs a new owner too.
    pub is_user_event: bool,
}

impl InputState {
    /// Deals the states of all consumers of one checkpoint out to `consumers` new ones.
    ///
    /// For each record in flight, `route` gives the new consumers that get it, each with the place
    /// where it waits there. That is usually one: the owner of its key, and its old place. Records
    /// that stay together keep their order. User events are dealt out like records.
    ///
    /// The new states fit any gate and any partitions that have the places that were named. Their
    /// watermark is the least of the old ones, and watermarks and idleness in flight are dropped. A stored
    /// channel is not dealt out: whichever new consumer reads its subpartition goes on at its position, and with
    /// its idleness or its end, after [`partial_restart`](super::InputBuilder::partial_restart).
    ///
    /// It is refused with [`InvalidState`](ErrorKind::InvalidState) unless `states` has each consumer's state
    /// once, or if keys would [change their groups](Self::with_key_groups) at the new scale.
    ///
    /// ```
    /// use tidegate::{InputState, KeyGroups};
    ///
    /// fn from_two_to_three(old: [InputState; 2]) -> tidegate::Result<Vec<InputState>> {
    ///     let groups = KeyGroups::with_groups(3, 128)?;
    ///     InputState::redistribute(&old, 3, |record| [(groups.subpartition(record.bytes), record.place)])
    /// }
    /// ```
    pub fn redistribute<Owners: IntoIterator<Item = (usize, Place)>>(
        states: &[Self],
        consumers: usize,
        mut route: impl FnMut(&InFlightRecord<'_>) -> Owners,
    ) -> Result<Vec<Self>> {
        let checkpoint_id = check_complete(states, consumers)?;
        // A state whose channels had all ended knows no key groups, so one that does speaks for all.
        let informed = states.iter().find(|state| state.key_groups.is_some()).unwrap_or(&states[0]);
        let logs =
            informed.key_group_change(states.len(), consumers).map_or_else(|| stored_channels(states), Err);
        let logs = logs.map_err(|fault| refusal(checkpoint_id, &fault))?;
        let outputs = states.iter().map(|state| state.outputs.len()).max().unwrap_or(0);
        let mut shares = Vec::from_iter((0..consumers).map(|_| Share::new(outputs)));
        for (index, state) in states.iter().enumerate() {
            state.try_for_each_record(index, |record, alignment| {
                route(record).into_iter().try_for_each(|(consumer, place)| {
                    let missing = || format!("`route` names consumer {consumer}, and there are {consumers}");
                    shares
                        .get_mut(consumer)
                        .ok_or_else(|| Error::invalid(missing()))?
                        .add(place, record, alignment)
                })
            })?;
        }
        let watermark = states.iter().map(|state| state.watermark).fold(i64::MAX, i64::min);
        let key_groups = states.iter().filter_map(|state| state.key_groups).min();
        let into_state = |share: Share| Self {
            key_groups,
            dealt: Dealt::ByRecord { logs: logs.clone() },
            ..share.into_state(checkpoint_id, watermark, consumers)
        };
        Ok(shares.into_iter().map(into_state).collect())
    }

    /// Calls `visit` with each record and user event in flight, and its alignment.
    fn try_for_each_record(
        &self,
        state: usize,
        mut visit: impl FnMut(&InFlightRecord<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        let mut visit = |place, (timestamp, bytes): (_, &[u8]), is_user_event, alignment| {
            visit(&InFlightRecord { state, place, bytes, timestamp, is_user_event }, alignment)
        };
        for (channel, SavedChannel { in_flight: entries, .. }) in self.channels.iter().enumerate() {
            let place = Place::Channel(channel);
            entries.iter().try_for_each(|entry| match entry {
                InFlight::Records(run) => {
                    run.iter().try_for_each(|record| visit(place, record, false, run.alignment))
                }
                InFlight::Event(Event::User(payload)) => {
                    visit(place, (None, payload), true, DEFAULT_ALIGNMENT)
                }
                InFlight::Event(_) => Ok(()),
            })?;
        }
        for (output, saved) in self.outputs.iter().enumerate() {
            let place = |subpartition| Place::Output { output, subpartition };
            saved.entries.iter().try_for_each(|entry| match entry {
                Unsent::Event(to, Event::User(payload)) => {
                    visit(place(*to), (None, payload), true, DEFAULT_ALIGNMENT)
                }
                _ => entry.records().try_for_each(|record| {
                    visit(place(record.to), (record.timestamp, record.payload), false, DEFAULT_ALIGNMENT)
                }),
            })?;
        }
        Ok(())
    }
}

/// The stored channels of `states`, without their records and user events.
fn stored_channels(states: &[InputState]) -> Result<Arc<[SavedChannel]>, String> {
    let (mut readers, mut logs) = (HashMap::new(), Vec::new());
    for (index, state) in states.iter().enumerate() {
        let channels = if let Dealt::ByRecord { logs } = &state.dealt { &logs[..] } else { &state.channels };
        for channel in channels.iter().filter(|channel| channel.feed.log.is_some()) {
            let (reader, first) = *readers.entry(channel.feed.key()).or_insert((index, &channel.feed));
            if reader == index {
                let mut log = channel.clone();
                log.in_flight
                    .retain(|entry| !matches!(entry, InFlight::Records(_) | InFlight::Event(Event::User(_))));
                logs.push(log);
            } else if *first != channel.feed && (first.is_behind() || channel.feed.is_behind()) {
                return Err(format!("states {reader} and {index} stand at different positions in {first}"));
            }
        }
    }
    Ok(logs.into())
}

fn refusal(id: u64, fault: &str) -> Error {
    Error::new(ErrorKind::InvalidState, format!("cannot deal out checkpoint {id}: {fault}"))
}

/// Checks that `states` are those of every consumer of one checkpoint. Returns its id.
pub(super) fn check_complete(states: &[InputState], consumers: usize) -> Result<u64> {
    let most = limits::SUBPARTITIONS;
    let (Some(first), true) = (states.first(), (1..=most).contains(&consumers)) else {
        return Err(Error::invalid(format!(
            "dealing out takes at least one state, and 1 to {most} consumers"
        )));
    };
    let (id, count) = (first.checkpoint_id, states.len());
    let fault = |state: &InputState| match (state.checkpoint_id, state.consumers) {
        (other, _) if other != id => Some(format!("one of the states is of checkpoint {other}")),
        (_, Some(all)) if all != count => {
            Some(format!("it had {all} consumers, and the states given are {count}"))
        }
        _ => None,
    };
    let fault = states.iter().find_map(fault).or_else(|| find_repeat(states));
    fault.map_or(Ok(id), |fault| Err(refusal(id, &fault)))
}

/// Names two of `states` that are one consumer's, so that another's is missing.
fn find_repeat(states: &[InputState]) -> Option<String> {
    let mut seen = HashMap::new();
    let (first, second) = states.iter().enumerate().find_map(|(index, state)| {
        let earlier = match state.id {
            Some(id) => seen.insert(id, index),
            // Consumers of different partitions can have equal states, but hardly equal data in flight.
            None if state.size_bytes() > 0 => states[..index].iter().position(|other| other == state),
            None => None,
        };
        Some((earlier?, index))
    })?;
    Some(format!("states {first} and {second} are of the same consumer"))
}

/// What one new consumer gets.
struct Share {
    channels: Vec<ChannelShare>,
    outputs: Vec<OutputQueue>,
}

impl Share {
    fn new(outputs: usize) -> Self {
        Self { channels: Vec::new(), outputs: (0..outputs).map(|_| OutputQueue::default()).collect() }
    }

    fn add(&mut self, place: Place, record: &InFlightRecord<'_>, alignment: usize) -> Result<()> {
        match place {
            Place::Channel(channel) if channel < limits::GATE_CHANNELS => {
                self.channels.resize_with(self.channels.len().max(channel + 1), ChannelShare::default);
                self.channels[channel].add(record, alignment);
            }
            Place::Output { output, subpartition }
                if output < self.outputs.len() && subpartition < Some(limits::SUBPARTITIONS) =>
            {
                let queue = &mut self.outputs[output];
                if record.is_user_event {
                    queue.push(Unsent::Event(subpartition, record.user_event()));
                } else {
                    queue.push_record(subpartition, &record.record());
                }
            }
            _ => return Err(Error::invalid(format!("`route` names a place that cannot be: {place:?}"))),
        }
        Ok(())
    }

    fn into_state(mut self, checkpoint_id: u64, watermark: i64, consumers: usize) -> InputState {
        self.channels.iter_mut().for_each(ChannelShare::close_run);
        let channel = |share: ChannelShare| SavedChannel {
            in_flight: share.entries,
            ..SavedChannel::at(watermark, Feed::default())
        };
        let channels = self.channels.into_iter().map(channel).collect();
        let mut state = InputState::new(checkpoint_id, watermark, Some(consumers), channels);
        let saved = |queue: OutputQueue| SavedOutput { subpartitions: 0, entries: queue.into_entries() };
        state.set_outputs(self.outputs.into_iter().map(saved).collect());
        state
    }
}

impl InFlightRecord<'_> {
    fn user_event(&self) -> Event {
        Event::User(self.bytes.to_vec().into())
    }

    fn record(&self) -> Record<'_> {
        Record::new(self.bytes).with_optional_timestamp(self.timestamp)
    }
}

#[derive(Default)]
struct ChannelShare {
    entries: Vec<InFlight>,
    /// The run that is being filled.
    framed: Vec<u8>,
    records: u32,
    alignment: usize,
}

impl ChannelShare {
    fn add(&mut self, record: &InFlightRecord<'_>, alignment: usize) {
        if record.is_user_event || alignment != self.alignment || self.framed.len() >= BLOCK_BYTES {
            self.close_run();
        }
        if record.is_user_event {
            return self.entries.push(InFlight::Event(record.user_event()));
        }
        record.record().append_to(&mut self.framed, alignment);
        (self.records, self.alignment) = (self.records + 1, alignment);
    }

    fn close_run(&mut self) {
        let (records, alignment) = (std::mem::take(&mut self.records), self.alignment);
        if records > 0 {
            let framed = aligned_copy(&std::mem::take(&mut self.framed), alignment);
            self.entries.push(InFlight::Records(SavedRun { framed, records, alignment }));
        }
    }
}
