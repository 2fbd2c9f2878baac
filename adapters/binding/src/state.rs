//! Checkpoint states in their stored form.

use serde_json::json;
use tidegate::{InFlightRecord, InputState, Place, Result};

fn parse(states: &[&[u8]], key_groups: Option<usize>) -> Result<Vec<InputState>> {
    let parse =
        |bytes| Ok(key_groups.into_iter().fold(InputState::from_bytes(bytes)?, InputState::with_key_groups));
    states.iter().copied().map(parse).collect()
}

fn store(states: Vec<InputState>) -> Vec<Vec<u8>> {
    states.into_iter().map(|state| state.to_bytes()).collect()
}

/// [`InputState::rescale`].
pub fn rescale(states: &[&[u8]], consumers: usize) -> Result<Vec<Vec<u8>>> {
    InputState::rescale(&parse(states, None)?, consumers).map(store)
}

/// [`InputState::redistribute`], after [`InputState::with_key_groups`] if `key_groups` is given.
pub fn redistribute(
    states: &[&[u8]],
    consumers: usize,
    key_groups: Option<usize>,
    route: impl FnMut(&InFlightRecord<'_>) -> Vec<(usize, Place)>,
) -> Result<Vec<Vec<u8>>> {
    InputState::redistribute(&parse(states, key_groups)?, consumers, route).map(store)
}

/// What a state knows of its checkpoint and its channels, as JSON.
pub fn describe(state: &[u8]) -> Result<String> {
    let state = InputState::from_bytes(state)?;
    let channels = state.channels().iter().map(|channel| {
        json!({
            "partition": channel.partition(),
            "subpartition": channel.subpartition(),
            "position": channel.position().map(|position| position.to_string()),
            "has_finished": channel.has_finished(),
            "is_idle": channel.is_idle(),
        })
    });
    let description = json!({
        "checkpoint_id": state.checkpoint_id(),
        "watermark": state.watermark(),
        "has_data_ended": state.has_data_ended(),
        "records": state.records(),
        "channels": Vec::from_iter(channels),
    });
    Ok(description.to_string())
}
