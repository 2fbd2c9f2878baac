//! A gate's channels, and how many of them have yet to end.

use std::ops::Index;

use super::channel::Channel;

#[derive(Default)]
pub(super) struct Channels {
    all: Vec<Channel>,
    open: usize,
    /// Those of the open ones that only wait for their acknowledgement to leave.
    acknowledging: usize,
}

impl Channels {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, index: usize) -> Option<&Channel> {
        self.all.get(index)
    }

    #[inline(always)]
    pub(super) fn have_ended(&self) -> bool {
        self.open == 0
    }

    /// Whether all that is left to wait for is that acknowledgements leave the process.
    #[inline]
    pub(super) fn only_acknowledge(&self) -> bool {
        self.acknowledging > 0 && self.acknowledging == self.open
    }

    /// Makes `channel`, which is open, number `index`. That is the next one, or one that has ended.
    pub(super) fn put(&mut self, index: usize, channel: Channel) {
        if index < self.len() {
            return self.change(index, |ended| *ended = channel);
        }
        self.all.push(channel);
        self.open += 1;
    }

    /// For calls that neither open nor end the channel.
    #[inline(always)]
    pub(super) fn reading(&mut self, index: usize) -> &mut Channel {
        &mut self.all[index]
    }

    /// For any other call.
    pub(super) fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut Channel) -> T) -> T {
        let counts = |channel: &Channel| [channel.is_open(), channel.is_acknowledging()].map(usize::from);
        let channel = &mut self.all[index];
        let (before, outcome, after) = (counts(channel), change(channel), counts(channel));
        self.open = self.open + after[0] - before[0];
        self.acknowledging = self.acknowledging + after[1] - before[1];
        outcome
    }

    pub(super) fn join(self, right: Self) -> Self {
        Self {
            all: super::union::concat(self.all.into(), right.all.into()).into(),
            open: self.open + right.open,
            acknowledging: self.acknowledging + right.acknowledging,
        }
    }
}

impl Index<usize> for Channels {
    type Output = Channel;

    #[inline(always)]
    fn index(&self, index: usize) -> &Channel {
        &self.all[index]
    }
}
