//! Merges the channels' watermarks and idleness into one clock.

use std::collections::{BTreeMap, VecDeque};

use super::by_channel::put;
use super::item::InputEvent;
use super::time::{ChannelTime, END_OF_TIME, NO_TIME};

/// The output is the least watermark among the active channels that have caught up with it.
#[derive(Debug)]
pub(super) struct WatermarkMerge {
    channels: Vec<ChannelTime>,
    /// Each channel's watermark while it takes part in the minimum, else [`END_OF_TIME`].
    limits: MinTree,
    output: i64,
    idle: bool,
    active_channels: usize,
    /// Whether any watermark has come. A stream without one gets no final watermark either.
    has_time: bool,
    /// The last watermark of each failed channel. Its lost records may be as old as that.
    failed: BTreeMap<usize, i64>,
}

impl WatermarkMerge {
    /// A merge that has already put out `output`, and whose channels stand at `channels`.
    pub fn new(output: i64, channels: Vec<ChannelTime>) -> Self {
        let active_channels = channels.iter().filter(|time| time.is_active()).count();
        let mut merge = Self {
            limits: MinTree::new(channels.len()),
            output,
            idle: active_channels == 0 && !channels.iter().all(|time| time.has_left()),
            active_channels,
            has_time: output != NO_TIME
                || channels.iter().any(|time| time.watermark != NO_TIME && !time.has_left()),
            failed: BTreeMap::new(),
            channels,
        };
        (0..merge.channels.len()).for_each(|channel| merge.rank(channel));
        merge
    }

    pub fn output(&self) -> i64 {
        self.output
    }

    pub fn is_idle(&self) -> bool {
        self.idle
    }

    pub fn channel(&self, channel: usize) -> ChannelTime {
        self.channels[channel]
    }

    /// An idle channel's watermarks do not count, except the one that ends its time.
    pub fn watermark(&mut self, channel: usize, watermark: i64, out: &mut VecDeque<InputEvent>) {
        let time = self.channels[channel];
        if watermark > time.watermark && (!time.idle || watermark == END_OF_TIME) {
            self.has_time = true;
            self.update(channel, ChannelTime { watermark, ..time }, out);
        }
    }

    pub fn set_idle(&mut self, channel: usize, idle: bool, out: &mut VecDeque<InputEvent>) {
        let time = self.channels[channel];
        self.update(channel, ChannelTime { idle, ..time }, out);
    }

    /// The channel has no more records, and leaves the merge.
    pub fn finish(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        self.update(channel, ChannelTime { watermark: END_OF_TIME, idle: false }, out);
    }

    /// From now on the output neither passes this channel's watermark nor goes idle.
    pub fn fail(&mut self, channel: usize) {
        let time = self.channels[channel];
        if !time.has_left() {
            self.failed.insert(channel, time.watermark);
        }
    }

    /// Undoes [`WatermarkMerge::fail`].
    pub fn recover(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        if self.failed.remove(&channel).is_some() {
            self.update(channel, self.channels[channel], out);
        }
    }

    /// A new channel is active and stands at the output, so it holds time back from the start.
    pub fn add_channel(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        put(&mut self.channels, channel, ChannelTime { watermark: END_OF_TIME, idle: false });
        self.limits.grow_to(channel + 1);
        self.update(channel, ChannelTime { watermark: self.output, idle: false }, out);
    }

    fn update(&mut self, channel: usize, time: ChannelTime, out: &mut VecDeque<InputEvent>) {
        let before = std::mem::replace(&mut self.channels[channel], time);
        self.active_channels += usize::from(time.is_active());
        self.active_channels -= usize::from(before.is_active());
        self.rank(channel);

        if self.active_channels > 0 {
            self.report_idle(false, out);
            if self.limits.min() != END_OF_TIME {
                self.raise(self.limits.min(), out);
            }
        } else if let Some(greatest) = self.greatest_idle_watermark() {
            self.raise(greatest, out);
            self.report_idle(self.idle || self.failed.is_empty(), out);
        } else if self.has_time {
            self.report_idle(false, out);
            self.raise(END_OF_TIME, out);
        }
    }

    fn greatest_idle_watermark(&self) -> Option<i64> {
        let remaining = self.channels.iter().filter(|time| !time.has_left());
        remaining.map(|time| time.watermark).max()
    }

    /// Enters the channel's watermark in the minimum, or takes it out.
    fn rank(&mut self, channel: usize) {
        let time = self.channels[channel];
        let counts = !time.idle && time.watermark >= self.output;
        self.limits.set(channel, if counts { time.watermark } else { END_OF_TIME });
    }

    fn raise(&mut self, to: i64, out: &mut VecDeque<InputEvent>) {
        let to = self.failed.values().fold(to, |to, &failed| to.min(failed));
        if to > self.output {
            self.output = to;
            out.push_back(InputEvent::Watermark(to));
        }
    }

    fn report_idle(&mut self, idle: bool, out: &mut VecDeque<InputEvent>) {
        if std::mem::replace(&mut self.idle, idle) != idle {
            out.push_back(if idle { InputEvent::Idle } else { InputEvent::Active });
        }
    }
}

/// The least of `n` values, updated in `log n` steps. Node `i` holds the lesser of nodes `2i` and
/// `2i + 1`, and the values are the second half.
#[derive(Debug)]
struct MinTree(Vec<i64>);

impl MinTree {
    fn new(len: usize) -> Self {
        Self(vec![END_OF_TIME; 2 * len.max(1)])
    }

    /// Makes room for `len` values. It doubles, so that adding one at a time is not quadratic.
    fn grow_to(&mut self, len: usize) {
        let values = &self.0[self.0.len() / 2..];
        if len > values.len() {
            let mut grown = Self::new(2 * len);
            values.iter().enumerate().for_each(|(index, &value)| grown.set(index, value));
            *self = grown;
        }
    }

    fn min(&self) -> i64 {
        self.0[1]
    }

    fn set(&mut self, index: usize, value: i64) {
        let mut node = self.0.len() / 2 + index;
        self.0[node] = value;
        while node > 1 {
            node /= 2;
            self.0[node] = self.0[2 * node].min(self.0[2 * node + 1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::InputEvent::{Active, Idle, Watermark};
    use super::*;

    /// A merge whose channels have sent these watermarks.
    fn merge_at(watermarks: &[i64]) -> (WatermarkMerge, VecDeque<InputEvent>) {
        let times = watermarks.iter().map(|&watermark| ChannelTime { watermark, idle: false });
        let output = *watermarks.iter().min().unwrap();
        (WatermarkMerge::new(output, times.collect()), VecDeque::new())
    }

    #[test]
    fn the_last_idle_channel_raises_time_to_the_greatest_watermark() {
        let (mut merge, mut out) = merge_at(&[20, 5]);
        merge.set_idle(0, true, &mut out);
        merge.set_idle(1, true, &mut out);
        assert_eq!(out, [Watermark(20), Idle]);
    }

    #[test]
    fn a_channel_that_resumes_ahead_advances_time_at_once() {
        let (mut merge, mut out) = merge_at(&[20, 5, 1]);
        merge.set_idle(2, true, &mut out);
        merge.set_idle(2, false, &mut out);
        merge.set_idle(0, true, &mut out);
        merge.set_idle(1, true, &mut out);
        assert_eq!(out, [Watermark(5)]);
        merge.set_idle(0, false, &mut out);
        assert_eq!(out, [Watermark(5), Watermark(20)]);
    }

    #[test]
    fn the_greatest_watermark_does_not_end_time_for_an_idle_sibling() {
        let (mut merge, mut out) = merge_at(&[7, 5]);
        merge.set_idle(0, true, &mut out);
        merge.watermark(1, END_OF_TIME, &mut out);
        merge.set_idle(0, false, &mut out);
        merge.finish(0, &mut out);
        assert_eq!(out, [Watermark(7), Idle, Active, Watermark(END_OF_TIME)]);
    }

    #[test]
    fn a_stream_without_watermarks_ends_without_one() {
        let (mut merge, mut out) = merge_at(&[NO_TIME, NO_TIME]);
        merge.finish(0, &mut out);
        merge.finish(1, &mut out);
        assert_eq!(out, []);
    }

    #[test]
    fn a_failed_channel_holds_time_even_if_it_was_idle() {
        let (mut merge, mut out) = merge_at(&[9, 5]);
        merge.set_idle(0, true, &mut out);
        merge.fail(0);
        merge.watermark(1, 30, &mut out);
        merge.set_idle(1, true, &mut out);
        merge.finish(1, &mut out);
        assert_eq!(out, [Watermark(9)]);
    }

    #[test]
    fn the_tree_finds_the_least_for_every_size() {
        for len in 1..20 {
            let mut tree = MinTree::new(len);
            let mut values = vec![END_OF_TIME; len];
            for step in 0..100 {
                let (index, value) = (step * 7 % len, (step * 31 % 17) as i64);
                values[index] = value;
                tree.set(index, value);
                assert_eq!(Some(&tree.min()), values.iter().min());
            }
        }
    }
}
