//! What has left the gate ahead of the application: overtaken by a barrier, or restored.

use std::collections::VecDeque;

use bytes::Buf;
use tidegate_transport::Error;

use super::state::InFlight;
use crate::Event;
use crate::gate::Run;

/// The oldest thing in a channel's queue.
pub(super) enum Replayed {
    /// They stay in the queue until [`Replay::give_back`].
    Records(Run),
    Event(Event),
    Failure(Error),
}

#[derive(Default)]
struct RemoteQueue {
    entries: VecDeque<InFlight>,
    /// It comes after the entries.
    failure: Option<Error>,
}

/// A queue for each channel. Those that hold something take turns.
pub(super) struct Replay {
    queues: Vec<RemoteQueue>,
    turns: VecDeque<usize>,
}

impl Replay {
    pub fn new(in_flight: Vec<Vec<InFlight>>) -> Self {
        let turns = (0..in_flight.len()).filter(|&channel| !in_flight[channel].is_empty()).collect();
        let queue = |entries: Vec<_>| RemoteQueue { entries: entries.into(), failure: None };
        Self { queues: in_flight.into_iter().map(queue).collect(), turns }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn holds(&self, channel: usize) -> bool {
        let queue = &self.queues[channel];
        !queue.entries.is_empty() || queue.failure.is_some()
    }

    pub fn save(&self) -> Vec<Vec<InFlight>> {
        self.queues.iter().map(|queue| queue.entries.iter().map(InFlight::saved).collect()).collect()
    }

    pub fn push(&mut self, channel: usize, entry: InFlight) {
        self.queue_for_more(channel).entries.push_back(entry);
    }

    pub fn push_failure(&mut self, channel: usize, error: Error) {
        self.queue_for_more(channel).failure = Some(error);
    }

    pub fn next(&mut self) -> Option<(usize, Replayed)> {
        let channel = *self.turns.front()?;
        let queue = &mut self.queues[channel];
        let replayed = match queue.entries.front() {
            Some(InFlight::Records(run)) => {
                return Some((
                    channel,
                    Replayed::Records(Run::owned(run.framed.clone(), run.records, run.alignment)),
                ));
            }
            Some(InFlight::Event(event)) => Replayed::Event(event.clone()),
            None => Replayed::Failure(queue.failure.take().expect("a queue with a turn holds something")),
        };
        queue.entries.pop_front();
        self.end_turn();
        Some((channel, replayed))
    }

    /// Drops what was read of the run that [`Replay::next`] gave last.
    pub fn give_back(&mut self, lent: &Run) {
        let entries = &mut self.queues[self.turns[0]].entries;
        match entries.front_mut() {
            // The rest of a malformed run cannot be read. Its channel's error is queued behind it.
            Some(InFlight::Records(run)) if lent.unread_bytes() > 0 && !lent.is_malformed() => {
                run.framed.advance(run.framed.len() - lent.unread_bytes());
                run.records = lent.unread_records();
            }
            _ => drop(entries.pop_front()),
        }
        self.end_turn();
    }

    fn queue_for_more(&mut self, channel: usize) -> &mut RemoteQueue {
        if !self.holds(channel) {
            self.turns.push_back(channel);
        }
        &mut self.queues[channel]
    }

    fn end_turn(&mut self) {
        let again = self.turns.pop_front().filter(|&channel| self.holds(channel));
        self.turns.extend(again);
    }
}
