//! Whether a state fits the input that restores it, and which of its channels is which of the gate's.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

use super::saved_channel::{Feed, InFlight, SavedChannel};
use super::state::{Dealt, InputState};
use super::time::NO_TIME;
use crate::Event;

/// What is being opened.
pub(super) struct Layout<'a> {
    pub consumers: Option<usize>,
    /// For each channel of the gate.
    pub feeds: Vec<Feed>,
    /// The number of subpartitions of each output of the stage.
    pub outputs: &'a [usize],
    /// The application has said that stored producers have kept their logs.
    pub keeps_logs: bool,
}

/// Saved channels that the gate's channels claim by name and subpartition. Equal ones keep their order.
struct Unclaimed<'a>(BTreeMap<(Arc<str>, usize), VecDeque<&'a SavedChannel>>);

impl<'a> Unclaimed<'a> {
    fn new(channels: impl IntoIterator<Item = &'a SavedChannel>) -> Self {
        let mut by_key = BTreeMap::<_, VecDeque<_>>::new();
        channels
            .into_iter()
            .for_each(|channel| by_key.entry(channel.feed.key()).or_default().push_back(channel));
        Self(by_key)
    }

    fn claim(&mut self, feed: &Feed) -> Option<&'a SavedChannel> {
        self.0.get_mut(&feed.key())?.pop_front()
    }

    fn rest(self) -> impl Iterator<Item = &'a Feed> {
        self.0.into_values().flatten().map(|channel| &channel.feed)
    }
}

impl Layout<'_> {
    /// The state of an input that restores none.
    pub fn fresh(self) -> InputState {
        let channels = self.feeds.into_iter().map(|feed| SavedChannel::at(NO_TIME, feed));
        InputState::new(0, NO_TIME, self.consumers, channels.collect())
    }

    /// `state`, with exactly the gate's channels.
    pub fn fit(self, state: &InputState) -> Result<InputState> {
        let mut channels = self.match_channels(state).map_err(|cause| {
            Error::new(
                ErrorKind::InvalidState,
                format!("cannot restore checkpoint {}: {cause}", state.checkpoint_id),
            )
        })?;
        for (channel, feed) in channels.iter_mut().zip(self.feeds) {
            if channel.feed.finished && channel.feed.log.is_some() && channel.feed.partition != feed.partition
            {
                // Another partition has taken the place of a log that had finished, and must be read.
                channel.in_flight.retain(|entry| *entry != InFlight::Event(Event::EndOfData));
                let in_flight = std::mem::take(&mut channel.in_flight);
                *channel = SavedChannel { in_flight, ..SavedChannel::at(state.watermark, Feed::default()) };
            }
            (channel.feed.partition, channel.feed.subpartition) = (feed.partition, feed.subpartition);
        }
        let mut fitted = InputState::new(state.checkpoint_id, state.watermark, self.consumers, channels);
        fitted.outputs = state.outputs.clone();
        Ok(fitted)
    }

    fn match_channels(&self, state: &InputState) -> Result<Vec<SavedChannel>, String> {
        let difference = self.difference(state).or_else(|| self.output_difference(state));
        let holds_nothing = state.unread().next().is_none() && state.outputs.is_empty();
        match (&state.dealt, difference) {
            (Dealt::Not, None) => Ok(state.channels.clone()),
            (Dealt::ByChannel, None) => self.permute(state),
            (Dealt::ByChannel, Some(difference)) => Err(format!("it {difference}")),
            (Dealt::ByRecord { logs }, None) => self.spread(state, &state.channels, logs),
            (dealt, Some(_)) if holds_nothing => {
                let scales = state.consumers.zip(self.consumers);
                scales.and_then(|(then, now)| state.key_group_change(then, now)).map_or(Ok(()), Err)?;
                self.spread(
                    state,
                    &[],
                    if let Dealt::ByRecord { logs } = dealt { logs } else { &state.channels },
                )
            }
            (_, Some(difference)) => Err(format!(
                "it {difference}, so its data in flight would reach the wrong place; restore it as it was \
                 taken, or deal it out with `InputState::rescale` or `InputState::redistribute`"
            )),
        }
    }

    /// The state's channels, in the gate's order.
    fn permute(&self, state: &InputState) -> Result<Vec<SavedChannel>, String> {
        let mut unclaimed = Unclaimed::new(&state.channels);
        let claim = |(index, feed)| {
            let foreign = || format!("channel {index} reads {feed}, which is not this consumer's");
            unclaimed.claim(feed).cloned().ok_or_else(foreign)
        };
        let channels = self.feeds.iter().enumerate().map(claim).collect::<Result<_, _>>()?;
        unclaimed.rest().next().map_or(Ok(channels), |feed| Err(format!("no channel reads its {feed}")))
    }

    /// Channels at the merged watermark, with the records of `routed`. Those that read one of the stored
    /// channels in `old` go on at its position. Its time and its end count only if the logs are known to be the same.
    fn spread(
        &self,
        state: &InputState,
        routed: &[SavedChannel],
        old: &[SavedChannel],
    ) -> Result<Vec<SavedChannel>, String> {
        let needed =
            BTreeSet::from_iter(old.iter().filter(|it| it.feed.is_behind()).map(|it| &it.feed.partition));
        let keeps_logs = self.keeps_logs || !needed.is_empty();
        let mut logs = Unclaimed::new(old.iter().filter(|channel| channel.feed.log.is_some()));
        let channel = |(index, feed): (usize, &Feed)| {
            let mut channel = match logs.claim(feed) {
                Some(log) if keeps_logs => log.moved_to(state.watermark),
                Some(log) => SavedChannel::at(state.watermark, Feed { finished: false, ..log.feed.clone() }),
                None => SavedChannel::at(state.watermark, feed.clone()),
            };
            // A log that has unread records of any consumer must not have been begun anew.
            channel.feed.log.iter_mut().for_each(|log| log.is_behind |= needed.contains(&feed.partition));
            let records = routed.get(index).into_iter().flat_map(|routed| routed.in_flight.iter().cloned());
            channel.in_flight.splice(..0, records);
            channel
        };
        let channels = Vec::from_iter(self.feeds.iter().enumerate().map(channel));

        // A redistributed state also lists the channels of the other consumers.
        let own = BTreeSet::from_iter(self.feeds.iter().map(|feed| feed.subpartition));
        let reads_no_log = channels.iter().all(|channel| channel.feed.log.is_none());
        let is_own =
            |feed: &Feed| state.dealt == Dealt::Not || reads_no_log || own.contains(&feed.subpartition);
        match logs.rest().find(|feed| feed.is_behind() && is_own(feed)) {
            Some(feed) => Err(format!("it has unread records in the log of {feed}, which no channel reads")),
            None => Ok(channels),
        }
    }

    fn difference(&self, state: &InputState) -> Option<String> {
        if state.consumers != self.consumers && (state.dealt == Dealt::Not || self.consumers.is_some()) {
            let [then, now] = [state.consumers, self.consumers]
                .map(|count| count.map_or("unset".into(), |n| n.to_string()));
            return Some(format!("was taken with `consumers` {then}, which is now {now}"));
        }
        let (then, now) = (Vec::from_iter(state.channels.iter().map(|channel| &channel.feed)), &self.feeds);
        match state.dealt {
            Dealt::ByChannel => return None,
            Dealt::ByRecord { .. } if then.len() <= now.len() => return None,
            _ if then.len() != now.len() => {
                return Some(format!(
                    "was taken with {} channels, and this gate has {}",
                    then.len(),
                    now.len()
                ));
            }
            _ => {}
        }
        // Restarted producers may take new names, so only the same names in another order are a difference.
        let names = |feeds: &mut dyn Iterator<Item = &Feed>| {
            let mut names = Vec::from_iter(feeds.map(|feed| feed.partition.clone()));
            names.sort_unstable();
            names
        };
        let pairs = || then.iter().zip(now);
        if let Some(channel) = pairs().position(|(then, now)| then.partition != now.partition)
            && names(&mut then.iter().copied()) == names(&mut now.iter())
        {
            return Some(format!("read the same partitions in another order, from channel {channel} on"));
        }
        let channel = pairs().position(|(then, now)| then.subpartition != now.subpartition)?;
        Some(format!(
            "read subpartition {} on channel {channel}, which now reads {}",
            then[channel].subpartition, now[channel].subpartition
        ))
    }

    fn output_difference(&self, state: &InputState) -> Option<String> {
        let mut filled = state.outputs.iter().enumerate().filter(|(_, saved)| !saved.entries.is_empty());
        filled.find_map(|(index, saved)| {
            let misfit = match self.outputs.get(index) {
                Some(&subpartitions) => saved.misfit(subpartitions)?,
                None => "is missing".into(),
            };
            Some(format!("holds data for a stage's output {index}, which {misfit}"))
        })
    }
}
