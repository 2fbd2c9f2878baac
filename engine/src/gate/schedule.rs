//! Whose turn it is. Channels with data take turns, one buffer each.
//!
//! A ring that runs dry is polled for a while, which is the fastest way to see its next flush and
//! spares its writer a signal. When more need polling, or the gate sleeps, it asks for a signal.

use std::collections::VecDeque;

use super::channel::Channel;
use super::signals::Signals;

const POLLED_CHANNELS: usize = 8;
/// Looks at the likeliest ring for each look at everything else.
const WATCH_POLLS: usize = 4;

pub(super) struct Schedule {
    queue: VecDeque<usize>,
    queued: Vec<bool>,
    /// Turns until signals are collected again.
    round: usize,
    /// Oldest first.
    polled: Vec<usize>,
}

impl Schedule {
    /// Every channel starts with a turn, whatever signals it has had.
    pub(super) fn new(channels: usize) -> Self {
        Self {
            queue: (0..channels).collect(),
            queued: vec![true; channels],
            round: 0,
            polled: Vec::with_capacity(POLLED_CHANNELS),
        }
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Gives `channel` a turn after the others.
    #[inline]
    pub(super) fn push(&mut self, channel: usize) {
        if !std::mem::replace(&mut self.queued[channel], true) {
            self.queue.push_back(channel);
        }
    }

    #[inline]
    pub(super) fn next(&mut self, signals: &Signals, channels: &[Channel]) -> Option<usize> {
        if self.round == 0 {
            self.collect(signals, channels);
        }
        let channel = self.queue.pop_front()?;
        (self.round, self.queued[channel]) = (self.round - 1, false);
        // With thousands of channels nothing of the next ones is in the cache. Their own state is
        // fetched first, and a turn later what it points to.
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
    pub(super) fn collect(&mut self, signals: &Signals, channels: &[Channel]) -> bool {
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

    /// Watches the ring that ran dry last, in a loop tight enough to see its flush at once.
    #[inline]
    pub(super) fn watch(&mut self, channels: &[Channel]) -> bool {
        let Some(&channel) = self.polled.last() else { return false };
        let Some(reader) = &channels[channel].reader else { return false };
        let news = (0..WATCH_POLLS).any(|_| reader.has_news());
        if news {
            self.polled.pop();
            self.push(channel);
            self.round = self.queue.len();
        }
        news
    }

    /// `channel` has run dry.
    pub(super) fn rest(&mut self, channel: usize, channels: &[Channel]) {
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
    pub(super) fn stop_polling(&mut self, channels: &[Channel]) {
        while let Some(channel) = self.polled.pop() {
            self.ask_for_signal(channel, channels);
        }
    }

    fn ask_for_signal(&mut self, channel: usize, channels: &[Channel]) {
        if channels[channel].reader.as_ref().is_some_and(|reader| !reader.want_signal()) {
            self.push(channel);
        }
    }
}
