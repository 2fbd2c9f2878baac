//! Moving whole channels to another number of consumers, whose producers keep their subpartitions.

use std::collections::HashMap;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use super::redistribute::check_complete;
use super::saved_channel::SavedChannel;
use super::state::{Dealt, InputState};
use super::unsent::{SavedOutput, Unsent};
use crate::{Event, KeyGroups};

impl InputState {
    /// Deals the states of all consumers of one checkpoint out to `consumers` new ones, by subpartition. The
    /// producers keep their number of subpartitions, so stored ones can run on meanwhile.
    ///
    /// New consumer `i` reads the subpartitions `KeyGroups::with_groups(consumers, subpartitions)?.owned_by(i)`
    /// of every producer, in any order. Each channel takes along its position, its records in flight, its
    /// watermark, its idleness and its end. Queued output goes from old consumer `i` to new one `i % consumers`.
    /// Each new state starts at the least of the old watermarks.
    ///
    /// It is refused with [`InvalidState`](ErrorKind::InvalidState) unless `states` has each consumer's state
    /// once, no two of them read the same subpartition, and there is a subpartition for each new consumer.
    ///
    /// ```
    /// use tidegate::{Input, InputState, KeyGroups, Node};
    ///
    /// fn worker(node: &Node, index: usize, old: &[InputState]) -> tidegate::Result<Input> {
    ///     let own = KeyGroups::with_groups(3, 12)?.owned_by(index);
    ///     let gate = own.fold(node.gate(), |gate, number| gate.channel("source:7000", "clicks", number));
    ///     Input::builder(gate.open()?).restore(InputState::rescale(old, 3)?.swap_remove(index)).open()
    /// }
    /// ```
    pub fn rescale(states: &[Self], consumers: usize) -> Result<Vec<Self>> {
        let id = check_complete(states, consumers)?;
        let refusal =
            |cause| Error::new(ErrorKind::InvalidState, format!("cannot rescale checkpoint {id}: {cause}"));
        let channels = || states.iter().flat_map(|state| &state.channels);
        let subpartitions = channels().map(|channel| channel.subpartition() + 1).max().unwrap_or(0);
        find_misfit(states).map_or(Ok(()), |cause| Err(refusal(cause)))?;
        let owners = KeyGroups::with_groups(consumers, subpartitions).map_err(|_| {
            refusal(format!("its {subpartitions} subpartitions do not suit {consumers} consumers"))
        })?;

        let watermark = states.iter().map(|state| state.watermark).fold(i64::MAX, i64::min);
        let has_data_ended = states.iter().all(Self::has_data_ended);
        let mut shares = vec![Vec::new(); consumers];
        for channel in channels() {
            let owner = owners.owner(channel.subpartition()).expect("it is not above the highest");
            shares[owner].push(if has_data_ended { channel.clone() } else { channel.moved_to(watermark) });
        }
        let key_groups = states.iter().filter_map(|state| state.key_groups).min();
        let state = |(index, channels)| {
            let mut state = Self::new(id, watermark, Some(consumers), channels);
            state.set_outputs(join_outputs(states.iter().skip(index).step_by(consumers)));
            Self { dealt: Dealt::ByChannel, key_groups, ..state }
        };
        Ok(shares.into_iter().enumerate().map(state).collect())
    }
}

/// Why the channels of `states` cannot be told apart by name and subpartition, if they cannot.
fn find_misfit(states: &[InputState]) -> Option<String> {
    let mut readers = HashMap::new();
    states.iter().enumerate().find_map(|(index, state)| {
        if matches!(state.dealt, Dealt::ByRecord { .. })
            || state.channels.iter().any(|it| it.partition().is_empty())
        {
            return Some(format!(
                "state {index} does not name its channels; restore it, and take another checkpoint"
            ));
        }
        state.channels.iter().find_map(|SavedChannel { feed, .. }| {
            let other = readers.insert(feed.key(), index).filter(|&other| other != index)?;
            Some(format!("states {other} and {index} both read {feed}"))
        })
    })
}

/// The queued records and user events of `states`. Their other events spoke for the old consumers.
fn join_outputs<'a>(states: impl Iterator<Item = &'a InputState>) -> Vec<SavedOutput> {
    let mut joined = Vec::<SavedOutput>::new();
    for (index, output) in states.flat_map(|state| state.outputs.iter().enumerate()) {
        joined.resize_with(joined.len().max(index + 1), SavedOutput::default);
        let is_data =
            |entry: &&Unsent| matches!(entry, Unsent::Records(_) | Unsent::Event(_, Event::User(_)));
        joined[index].entries.extend(output.entries.iter().filter(is_data).cloned());
        joined[index].subpartitions = output.subpartitions;
    }
    joined
}
