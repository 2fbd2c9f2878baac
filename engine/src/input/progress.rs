//! How far the application has got, in event time and towards the end of its data.

use std::collections::VecDeque;

use super::by_channel::put;
use super::item::InputEvent;
use super::state::{ChannelProgress, SavedProgress};
use super::time::NO_TIME;
use super::watermarks::WatermarkMerge;
use crate::Event;

pub(super) struct Progress {
    merge: WatermarkMerge,
    data_ended: Vec<bool>,
    channels_with_data: usize,
}

impl Progress {
    pub fn new(saved: &SavedProgress) -> Self {
        let times = saved.channels.iter().map(|channel| channel.time).collect();
        let data_ended: Vec<_> = saved.channels.iter().map(|channel| channel.data_ended).collect();
        Self {
            merge: WatermarkMerge::new(saved.watermark, times),
            channels_with_data: data_ended.iter().filter(|&&ended| !ended).count(),
            data_ended,
        }
    }

    pub fn save(&self) -> SavedProgress {
        let channel = |(index, &data_ended)| ChannelProgress { time: self.merge.channel(index), data_ended };
        let channels = self.data_ended.iter().enumerate().map(channel).collect();
        SavedProgress { watermark: self.merge.output(), channels }
    }

    pub fn watermark(&self) -> Option<i64> {
        Some(self.merge.output()).filter(|&watermark| watermark != NO_TIME)
    }

    pub fn is_idle(&self) -> bool {
        self.merge.is_idle()
    }

    /// The application has processed everything before `event` on its channel.
    pub fn reach(&mut self, channel: usize, event: Event, out: &mut VecDeque<InputEvent>) {
        match event {
            Event::Watermark(watermark) => self.merge.watermark(channel, watermark, out),
            Event::Idle => self.merge.set_idle(channel, true, out),
            Event::Active => self.merge.set_idle(channel, false, out),
            Event::User(payload) => out.push_back(InputEvent::User { channel, payload }),
            Event::EndOfData => self.end_data(channel, out),
            Event::End => {
                self.end_data(channel, out);
                out.push_back(InputEvent::Finished { channel });
            }
            Event::Barrier(_) | Event::CancelCheckpoint(_) => unreachable!("those go to the aligner"),
        }
    }

    pub fn channel_watermark(&self, channel: usize) -> Option<i64> {
        self.data_ended.get(channel)?;
        Some(self.merge.channel(channel).watermark).filter(|&watermark| watermark != NO_TIME)
    }

    pub fn has_data_ended(&self, channel: usize) -> bool {
        self.data_ended[channel]
    }

    pub fn has_data_left(&self) -> bool {
        self.channels_with_data > 0
    }

    pub fn add_channel(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        put(&mut self.data_ended, channel, false);
        self.channels_with_data += 1;
        self.merge.add_channel(channel, out);
    }

    /// Undoes [`Progress::fail`].
    pub fn recover(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        self.merge.recover(channel, out);
    }

    pub fn fail(&mut self, channel: usize) {
        self.merge.fail(channel);
    }

    fn end_data(&mut self, channel: usize, out: &mut VecDeque<InputEvent>) {
        if !std::mem::replace(&mut self.data_ended[channel], true) {
            self.merge.finish(channel, out);
            self.channels_with_data -= 1;
            out.extend((self.channels_with_data == 0).then_some(InputEvent::EndOfData));
        }
    }
}
