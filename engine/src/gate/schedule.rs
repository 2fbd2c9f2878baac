//! Decides which channel is read next. Channels with data take turns, one buffer each.
//!
//! The rings that became empty last are polled, which sees their next flush soonest and saves their
//! writers a signal. Any other empty ring is asked to signal, and so are all before the gate sleeps.

use std::collections::VecDeque;

use super::channel::Channel;
use super::signals::Signals;

const POLLED_CHANNELS: usize = 8;
/// How often a spinning gate polls the ring that became empty last, for each check of all the rest.
const LATEST_POLLS: usize = 32;

#[derive(Default)]
pub(super) struct Schedule {
    queue: VecDeque<usize>,
    /// Whether each channel is in `queue`. Channels beyond it are new, and join the next round.
    queued: Vec<bool>,
    /// The turns that are left until signals are collected again.
    round: usize,
    /// The empty rings that are polled, oldest first.
    polled: Vec<usize>,
}

impl Schedule {
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Gives `channel` a turn after the others.
    #[inline]
    pub(super) fn push(&mut self, channel: usize) {
        if self.queued.get_mut(channel).is_some_and(|queued| !std::mem::replace(queued, true)) {
            self.queue.push_back(channel);
        }
    }

    #[inline]
    pub(super) fn next(&mut self, signals: &Signals, channels: &VecDeque<Channel>) -> Option<usize> {
        if self.round == 0 {
            self.collect(signals, channels);
        }
        let channel = self.queue.pop_front()?;
        (self.round, self.queued[channel]) = (self.round - 1, false);
        // With thousands of channels, the next ones are not in the cache. Prefetch a channel's own
        // fields two turns ahead, and its ring one turn ahead.
        if let (Some(&next), Some(&after)) = (self.queue.front(), self.queue.get(1)) {
            let state = (&raw const channels[after]).cast::<u8>();
            (0..size_of::<Channel>())
                .step_by(64)
                .for_each(|offset| tidegate_shm::prefetch(state.wrapping_add(offset)));
            channels[next].reader.iter().for_each(|reader| reader.warm());
        }
        Some(channel)
    }

    /// Starts a round. Channels that were quiet go first, so that none waits out two rounds.
    #[inline]
    pub(super) fn collect(&mut self, signals: &Signals, channels: &VecDeque<Channel>) -> bool {
        if self.queued.len() < channels.len() {
            self.add_new_channels(channels.len());
        }
        let Self { queue, queued, polled, .. } = self;
        let mut found = |channel: usize| {
            if !std::mem::replace(&mut queued[channel], true) {
                queue.push_front(channel);
            }
        };
        polled.retain(|&channel| {
            let Some(reader) = &channels[channel].reader else { return false };
            let news = reader.has_news();
            if news {
                found(channel);
            }
            !news
        });
        signals.collect(&mut found);
        self.round = self.queue.len();
        self.has_work()
    }

    /// Every channel starts with a turn, as it may have been signalled before the gate knew of it.
    #[cold]
    fn add_new_channels(&mut self, channels: usize) {
        self.queue.extend(self.queued.len()..channels);
        self.queued.resize(channels, true);
        self.polled.reserve(POLLED_CHANNELS - self.polled.len());
    }

    /// The ring that became empty last, unless some channel waits for its turn.
    #[inline(always)]
    pub(super) fn latest_when_idle(&self) -> Option<usize> {
        self.polled.last().copied().filter(|_| !self.has_work())
    }

    /// Polls the ring that became empty last, in a loop tight enough to see its flush at once.
    #[inline]
    pub(super) fn poll_latest(&self, channels: &VecDeque<Channel>) -> bool {
        let Some(&channel) = self.polled.last() else { return false };
        let Some(reader) = &channels[channel].reader else { return false };
        (0..LATEST_POLLS).any(|_| reader.has_news())
    }

    /// Starts to poll `channel`, which is empty, if it is a ring. Other channels always signal.
    pub(super) fn poll_when_empty(&mut self, channel: usize, channels: &VecDeque<Channel>) {
        if !channels[channel].reader.as_ref().is_some_and(|reader| reader.is_local())
            || self.polled.contains(&channel)
        {
            return;
        }
        if self.polled.len() == POLLED_CHANNELS {
            let oldest = self.polled.remove(0);
            self.ask_for_signal(oldest, channels);
        }
        self.polled.push(channel);
    }

    /// Before a sleep: asks every polled ring for a signal.
    pub(super) fn stop_polling(&mut self, channels: &VecDeque<Channel>) {
        while let Some(channel) = self.polled.pop() {
            self.ask_for_signal(channel, channels);
        }
    }

    fn ask_for_signal(&mut self, channel: usize, channels: &VecDeque<Channel>) {
        if channels[channel].reader.as_ref().is_some_and(|reader| !reader.want_signal()) {
            self.push(channel);
        }
    }
}
