//! How far the application has got, in event time and towards the end of its data, and the events
//! that wait for it.

use std::collections::VecDeque;

use super::by_channel::put;
use super::item::InputEvent;
use super::saved_channel::{Feed, InFlight, SavedChannel};
use super::state::InputState;
use super::time::NO_TIME;
use super::watermarks::WatermarkMerge;
use crate::Event;

pub(super) struct Progress {
    merge: WatermarkMerge,
    data_ended: Vec<bool>,
    channels_with_data: usize,
    /// What the application gets before anything else.
    events: VecDeque<InputEvent>,
}

impl Progress {
    pub fn new(saved: &InputState) -> Self {
        let times = saved.channels.iter().map(|channel| channel.time).collect();
        let data_ended: Vec<_> = saved.channels.iter().map(|channel| channel.data_ended).collect();
        Self {
            merge: WatermarkMerge::new(saved.watermark, times),
            channels_with_data: data_ended.iter().filter(|&&ended| !ended).count(),
            data_ended,
            events: VecDeque::new(),
        }
    }

    /// Queues `event` for the application.
    pub fn report(&mut self, event: InputEvent) {
        self.events.push_back(event);
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<InputEvent> {
        self.events.pop_front()
    }

    /// The next event, if that is a channel's `Finished`.
    pub fn take_finished(&mut self) -> Option<InputEvent> {
        let is_next = matches!(self.events.front()?, InputEvent::Finished { .. });
        is_next.then(|| self.events.pop_front())?
    }

    pub fn save(&self, channel: usize, feed: Feed, in_flight: Vec<InFlight>) -> SavedChannel {
        SavedChannel {
            feed,
            time: self.merge.channel(channel),
            data_ended: self.data_ended[channel],
            in_flight,
        }
    }

    pub fn watermark(&self) -> Option<i64> {
        Some(self.merge.output()).filter(|&watermark| watermark != NO_TIME)
    }

    pub fn is_idle(&self) -> bool {
        self.merge.is_idle()
    }

    /// The application has processed everything before `event` on its channel.
    pub fn reach(&mut self, channel: usize, event: Event) {
        match event {
            Event::Watermark(watermark) => self.merge.watermark(channel, watermark, &mut self.events),
            Event::Idle => self.merge.set_idle(channel, true, &mut self.events),
            Event::Active => self.merge.set_idle(channel, false, &mut self.events),
            Event::User(payload) => self.events.push_back(InputEvent::User { channel, payload }),
            Event::Gap(records) => self.events.push_back(InputEvent::Gap { channel, records }),
            Event::EndOfData => self.end_data(channel),
            Event::End => {
                self.end_data(channel);
                self.events.push_back(InputEvent::Finished { channel });
            }
            Event::Barrier(_) | Event::CancelCheckpoint(_) => unreachable!("those go to the aligner"),
        }
    }

    pub fn channel_watermark(&self, channel: usize) -> Option<i64> {
        self.data_ended.get(channel)?;
        Some(self.merge.channel(channel).watermark).filter(|&watermark| watermark != NO_TIME)
    }

    pub fn has_data_left(&self) -> bool {
        self.channels_with_data > 0
    }

    pub fn add_channel(&mut self, channel: usize) {
        put(&mut self.data_ended, channel, false);
        self.channels_with_data += 1;
        self.merge.add_channel(channel, &mut self.events);
    }

    /// Undoes [`Progress::fail`].
    pub fn recover(&mut self, channel: usize) {
        self.merge.recover(channel, &mut self.events);
    }

    pub fn fail(&mut self, channel: usize) {
        self.merge.fail(channel);
    }

    fn end_data(&mut self, channel: usize) {
        if !std::mem::replace(&mut self.data_ended[channel], true) {
            self.merge.finish(channel, &mut self.events);
            self.channels_with_data -= 1;
            self.events.extend((self.channels_with_data == 0).then_some(InputEvent::EndOfData));
        }
    }
}
