//! Turns a stored checkpoint into one for another number of window workers.

use tidegate::{InFlightRecord, InputState, KeyGroups, Place};

use super::source::SOURCES;
use super::store::StoredCheckpoint;
use super::window::Windows;
use crate::worker::Result;

/// It stays the same for the job's life, so a key never changes its group.
pub const KEY_GROUPS: usize = 128;

pub fn rescale(old: &StoredCheckpoint, workers: usize) -> Result<StoredCheckpoint> {
    let new = StoredCheckpoint { workers, ..old.clone() };
    let groups = KeyGroups::with_groups(workers, KEY_GROUPS)?;
    let owner = |event: &InFlightRecord<'_>| {
        groups.subpartition(u64::from_le_bytes(event.bytes.try_into().expect("an event is its key")))
    };

    // A source keeps its queued events, but sends them to their new owners.
    let (offsets, states): (Vec<u64>, Vec<_>) =
        (0..SOURCES).map(|index| old.load::<u64>("source", index)).collect::<Result<_>>()?;
    let route = |event: &InFlightRecord<'_>| {
        [(event.state, Place::Output { output: 0, subpartition: Some(owner(event)) })]
    };
    for (index, state) in InputState::redistribute(&states, SOURCES, route)?.iter().enumerate() {
        new.save("source", index, &offsets[index], state)?;
    }

    // Counts and unread events go to the owners of their keys. Any worker can send a queued result.
    let (snapshots, states): (Vec<Windows>, Vec<_>) =
        (0..old.workers).map(|index| old.load::<Windows>("window", index)).collect::<Result<_>>()?;
    let mut shares = vec![Windows::new(); workers];
    for (start, counts) in snapshots.into_iter().flatten() {
        for (key, count) in counts {
            shares[groups.subpartition(key)].entry(start).or_default().insert(key, count);
        }
    }
    let route = |record: &InFlightRecord<'_>| match record.place {
        Place::Channel(_) => [(owner(record), record.place)],
        Place::Output { .. } => [(record.state % workers, record.place)],
    };
    for (index, state) in InputState::redistribute(&states, workers, route)?.iter().enumerate() {
        new.save("window", index, &shares[index], state)?;
    }

    // The sink has a channel for each worker. Channel 0 exists at every scale.
    let (size_bytes, state): (u64, _) = old.load("sink", 0)?;
    let states = InputState::redistribute(&[state], 1, |_| [(0, Place::Channel(0))])?;
    new.save("sink", 0, &size_bytes, &states[0])?;
    Ok(new)
}
