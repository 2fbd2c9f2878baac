//! Decides which channel is read next. The *active* channels take turns in rounds, one chunk each.
//!
//! A ring stays active while it is empty, and is polled: that sees its next flush soonest, and saves its
//! writer a signal. After some rounds of that it is asked for a signal instead. Any other channel is
//! active from its signal until it is empty.

use super::channel::Channel;
use super::channels::Channels;
use super::signals::Signals;

/// Up to this many active channels are few: polling them costs nothing unless another has data.
const FEW_CHANNELS: usize = 8;
/// Polling an empty ring for this many rounds costs about as much as a signal does.
const IDLE_ROUNDS: u32 = 64;

#[derive(Default)]
pub(super) struct Scheduler {
    /// A round goes from the last to the first. So channels that have just joined go first.
    active: Vec<u32>,
    /// The turns that are left in this round. Between turns it is the place of the last one's channel.
    turns_left: usize,
    /// What that was at the last turn that gave something.
    last_served: usize,
    /// Counts the rounds that make an empty ring older, and wraps.
    round: u32,
    /// A channel has given something in this round.
    is_busy: bool,
    /// Nothing has happened since this round began. If that holds to its end, the gate is empty.
    is_settled: bool,
    /// The channels that join the next round.
    joining: Vec<u32>,
    /// Some channel is joining, or is new.
    has_newcomers: bool,
    /// Whether each channel is active or joining. Channels beyond it are new, and join the next round.
    is_active: Vec<bool>,
    /// The place that a waiting gate has polled last.
    polled: usize,
}

impl Scheduler {
    pub(super) fn new() -> Self {
        Self { round: IDLE_ROUNDS, has_newcomers: true, ..Self::default() }
    }

    /// A read begins. It goes on where the last one stopped, so that no channel is always first.
    #[inline(always)]
    pub(super) fn begin(&mut self) {
        self.is_settled = false;
    }

    /// The channel whose turn it is. `None` once a whole round has found all of them empty.
    #[inline(always)]
    pub(super) fn next(&mut self, signals: &Signals, channels: &mut Channels) -> Option<usize> {
        if self.turns_left == 0 {
            if self.is_settled {
                self.turns_left = self.last_served.min(self.active.len());
                return None;
            }
            if signals.has_any() || self.has_newcomers {
                self.take_in(signals, channels);
            }
            (self.turns_left, self.is_settled) = (self.active.len(), true);
            let ages = std::mem::take(&mut self.is_busy) | (self.turns_left > FEW_CHANNELS);
            self.round = self.round.wrapping_add(ages.into());
        }
        self.turns_left = self.turns_left.checked_sub(1)?;
        if self.turns_left >= FEW_CHANNELS {
            self.warm(channels);
        }
        Some(self.active[self.turns_left] as usize)
    }

    /// With thousands of channels, the next ones are not in the cache.
    #[cold]
    fn warm(&self, channels: &Channels) {
        let ahead = |turns: usize| &channels[self.active[self.turns_left - turns] as usize];
        ahead(FEW_CHANNELS).prefetch();
        ahead(FEW_CHANNELS / 4).warm();
    }

    #[cold]
    fn take_in(&mut self, signals: &Signals, channels: &mut Channels) {
        // Every channel starts with a turn, as it may have been signalled before the gate knew of it.
        self.joining.reserve(channels.len() - self.joining.len());
        self.active.reserve(channels.len() - self.active.len());
        self.joining.extend(self.is_active.len() as u32..channels.len() as u32);
        self.is_active.resize(channels.len(), true);
        signals.collect(|channel| {
            if channel < channels.len() {
                channels.reading(channel).on_signal();
                self.activate(channel);
            }
        });
        self.active.extend(self.joining.drain(..).rev());
        self.has_newcomers = false;
    }

    /// Makes sure that `channel` gets a turn.
    pub(super) fn activate(&mut self, channel: usize) {
        (self.is_settled, self.has_newcomers) = (false, true);
        if self.is_active.get_mut(channel).is_some_and(|is_active| !std::mem::replace(is_active, true)) {
            self.joining.push(channel as u32);
        }
    }

    /// The last turn has given something of `channel`.
    #[inline(always)]
    pub(super) fn on_progress(&mut self, channel: &mut Channel) {
        (channel.busy_round, self.is_busy, self.last_served) = (self.round, true, self.turns_left);
        self.begin();
    }

    /// The last turn has found `channel` empty.
    #[inline(always)]
    pub(super) fn on_empty(&mut self, channel: &Channel) {
        if !channel.is_polled() || self.is_idle(channel) {
            self.deactivate(channel);
        }
    }

    #[inline(always)]
    fn is_idle(&self, channel: &Channel) -> bool {
        self.round.wrapping_sub(channel.busy_round) >= IDLE_ROUNDS
    }

    /// The last channel takes its place. That one has had its turn in this round.
    #[cold]
    fn deactivate(&mut self, channel: &Channel) {
        if !channel.is_polled() || channel.want_signal() {
            self.is_active[self.active.swap_remove(self.turns_left) as usize] = false;
        } else {
            self.begin();
        }
    }

    /// For a gate that waits: looks at rings for a moment. True if a read has something to do, and then
    /// the ring that has it goes first.
    #[inline]
    pub(super) fn poll(&mut self, signals: &Signals, channels: &Channels) -> bool {
        self.poll_rings(IDLE_ROUNDS as usize / 2, signals, channels)
    }

    /// [`Scheduler::poll`], for every active ring. After false, the next flush of each rings the doorbell,
    /// which must be prepared before.
    pub(super) fn poll_all(&mut self, signals: &Signals, channels: &Channels) -> bool {
        self.polled = 0;
        self.poll_rings(self.active.len(), signals, channels)
            || !self.active.iter().all(|&channel| channels[channel as usize].want_wake_up())
    }

    #[inline(always)]
    fn poll_rings(&mut self, count: usize, signals: &Signals, channels: &Channels) -> bool {
        if !self.is_settled || signals.has_any() {
            return true;
        }
        for _ in 0..count {
            let is_many = self.active.len() > FEW_CHANNELS;
            if !(1..=self.active.len()).contains(&self.polled) {
                (self.polled, self.round) = (self.active.len(), self.round.wrapping_add(is_many.into()));
            }
            let Some(place) = self.polled.checked_sub(1) else { break };
            let channel = &channels[self.active[place] as usize];
            self.polled = place;
            if channel.has_news(!is_many) || (is_many && self.is_idle(channel)) {
                (self.turns_left, self.is_settled) = (place + 1, false);
                return true;
            }
        }
        false
    }
}
