//! How an input acts on barriers: it feeds them to the aligner, turns the aligner's decisions into
//! events, and captures the data that a checkpoint overtakes.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::aligner::{Aligner, Decision};
use super::by_channel::put;
use super::item::{AbortReason, Checkpoint, InputEvent};
use super::log_positions::LogPositions;
use super::progress::Progress;
use super::replay::ReplayQueues;
use super::saved_channel::{Feed, InFlight, LogPosition, SavedChannel};
use super::settings::Settings;
use super::state::InputState;
use super::time::NO_TIME;
use super::tracker::Tracker;
use super::unsynced::{SyncedOutputs, UnsyncedCheckpoint};
use crate::{Barrier, Event, Gate, Position};

/// The state of a checkpoint between its snapshot and its outcome.
struct Capture {
    state: InputState,
    size_bytes: usize,
}

/// An input's checkpoints. Tell it what the channels deliver, and then call [`Checkpoints::decide`].
#[derive(Default)]
pub(super) struct Checkpoints {
    aligner: Aligner,
    capture: Option<Capture>,
    unsynced: Option<Box<UnsyncedCheckpoint>>,
    pub synced_outputs: SyncedOutputs,
    timeout: Option<Duration>,
    consumers: Option<usize>,
    /// For each channel. Only one that has finished has its position here.
    feeds: Vec<Feed>,
    positions: LogPositions,
    /// For each channel, whether its `EndOfData` has left the gate. It may still be in the replay queue.
    end_of_data_taken: Vec<bool>,
    /// For the channels whose data has ended: the newest checkpoint whose barrier came before that, if it was
    /// pending. While a restored channel repeats its records, every checkpoint is.
    ends_after: BTreeMap<usize, u64>,
    /// The newest checkpoint that is not the final one, and the first channel that has said so.
    not_final: Option<(u64, usize)>,
    max_state_bytes: usize,
    /// The id and the beginning of the oldest pending checkpoint, as the metrics have them.
    shown: Option<(u64, Instant)>,
}

impl Checkpoints {
    pub fn new(channels: usize, settings: &Settings, state: &InputState) -> Self {
        let mut aligner = Aligner::new(channels, settings);
        if let Some(first_id) = settings.first_barrier_id {
            aligner.tracker().ignore_below(first_id);
        }
        if state.channels.iter().any(|channel| channel.feed.log.is_some()) {
            // A log that is read from before the restored checkpoint's barrier brings that one again.
            aligner.tracker().ignore_below(state.checkpoint_id.saturating_add(1));
        }
        let feed = |SavedChannel { feed, .. }: &SavedChannel| match feed.log {
            Some(_) if feed.finished => feed.clone(),
            _ => Feed { finished: false, log: None, ..feed.clone() },
        };
        Self {
            aligner,
            timeout: settings.alignment_timeout,
            consumers: state.consumers,
            feeds: state.channels.iter().map(feed).collect(),
            end_of_data_taken: state.channels.iter().map(SavedChannel::has_end_of_data).collect(),
            ends_after: Iterator::zip(0.., &state.channels)
                .filter_map(|(channel, saved)| saved.feed.repeats.then_some((channel, u64::MAX)))
                .collect(),
            max_state_bytes: settings.max_state_bytes,
            ..Self::default()
        }
    }

    #[inline]
    pub fn aligner(&self) -> &Aligner {
        &self.aligner
    }

    pub fn aligner_mut(&mut self) -> &mut Aligner {
        &mut self.aligner
    }

    /// Takes the channels' ends and failures.
    pub fn tracker(&mut self) -> &mut Tracker {
        self.aligner.tracker()
    }

    /// When time alone will bring the next decision.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.unsynced.as_ref().map_or_else(|| self.aligner.deadline(), |unsynced| unsynced.deadline)
    }

    /// While a checkpoint waits for the disk, nothing is decided about the next.
    pub fn awaits_disk(&self) -> bool {
        self.unsynced.is_some()
    }

    /// Lets a pending checkpoint overtake the stored `channel`, which is at `position`.
    pub fn overtake_log(&mut self, channel: usize, position: Position, gate: &Gate) {
        // A channel has one hold at a time, and the checkpoint before may still wait for its own.
        if !self.awaits_disk() {
            self.positions.overtake(channel, position, &self.aligner, gate);
        }
    }

    /// Takes the answers of the stores of overtaken channels, and says if there was one that counts.
    pub fn take_store_news(&mut self, gate: &Gate, is_paused: impl Fn(usize) -> bool) -> bool {
        self.positions.take_news(&mut self.aligner, gate, is_paused)
    }

    /// Whether a checkpoint that waited for a disk can go on now.
    #[inline]
    pub fn has_synced(&mut self, gate: &Gate) -> bool {
        self.unsynced.as_mut().is_some_and(|unsynced| unsynced.update(gate, self.synced_outputs))
            || self.positions.has_news(gate)
    }

    /// The channel has failed or is being cancelled.
    pub fn lose(&mut self, channel: usize) {
        self.unsynced.iter_mut().for_each(|unsynced| unsynced.lose(channel));
    }

    /// Aborts a checkpoint whose snapshot has `channel` as open, unless that has nothing more to give to it.
    pub fn before_cancel(&mut self, channel: usize, gate: &Gate) {
        let Some(oldest) = self.aligner.oldest().filter(|_| self.is_capturing()) else { return };
        let reason = if oldest.awaits(channel) {
            AbortReason::ChannelCancelled { channel }
        } else if gate.is_durable(channel, oldest.barrier.id()) != Poll::Ready(true) {
            AbortReason::NotDurable { channel }
        } else {
            return;
        };
        self.aligner.tracker().abort_all(reason);
    }

    /// Whether the oldest checkpoint waits for the channel: for its barrier, its queue or its disk.
    pub fn waits_for(&self, channel: usize, has_queue: bool) -> bool {
        match &self.unsynced {
            Some(unsynced) => unsynced.waits_for(channel),
            None => self.aligner.waits_for(channel, has_queue),
        }
    }

    /// Whether a checkpoint is between its snapshot and its last barrier.
    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn add_channel(&mut self, channel: usize, feed: Feed) {
        if let Some(Capture { state, .. }) = &mut self.capture {
            put(&mut state.channels, channel, SavedChannel::at(state.watermark, feed.clone()));
        }
        put(&mut self.end_of_data_taken, channel, false);
        self.ends_after.remove(&channel);
        put(&mut self.feeds, channel, feed);
        self.aligner.tracker().add_channel(channel);
    }

    pub fn replace_channel(&mut self, channel: usize, feed: Feed) {
        self.feeds[channel] = feed;
        self.aligner.tracker().recover(channel);
    }

    /// The channel has finished or was cancelled, at `position` if it is stored.
    pub fn on_end(&mut self, channel: usize, position: Option<Position>) {
        self.note_end(channel);
        let feed = &mut self.feeds[channel];
        feed.finished = true;
        feed.log = feed.log.or(position.map(|position| LogPosition { position, is_behind: false }));
        if let Some(Capture { state, .. }) = &mut self.capture
            && self.aligner.oldest().is_some_and(|oldest| oldest.awaits(channel))
            && !self.positions.has(state.checkpoint_id, channel)
        {
            state.channels[channel].feed = feed.clone();
        }
        self.aligner.tracker().finish(channel);
    }

    pub fn on_end_of_data(&mut self, channel: usize) {
        self.note_end(channel);
        self.end_of_data_taken[channel] = true;
    }

    /// The channel's data ends here, unless it had before.
    fn note_end(&mut self, channel: usize) {
        let was_repeating = self.ends_after.get(&channel) == Some(&u64::MAX);
        if was_repeating || !self.end_of_data_taken[channel] {
            self.ends_after.remove(&channel);
            let passed = self.aligner.tracker().pending().rfind(|pending| !pending.awaits(channel));
            self.ends_after.extend(passed.map(|pending| (channel, pending.barrier.id())));
        }
    }

    /// Whether the channel has ended its data, or has finished without saying that.
    pub fn has_no_more_records(&self, channel: usize) -> bool {
        self.end_of_data_taken[channel] || self.feeds[channel].finished
    }

    pub fn on_announcement(&mut self, channel: usize, event: Event, follows_end_of_data: bool) {
        match event {
            Event::Barrier(barrier) => {
                self.observe(channel, &barrier, follows_end_of_data);
                self.aligner.announce(barrier, Instant::now());
            }
            Event::CancelCheckpoint(id) => self.aligner.announce_cancel(id),
            other => unreachable!("{other:?} is not announced"),
        }
    }

    /// `position` is the one after the barrier, if the channel is stored.
    pub fn on_barrier(&mut self, channel: usize, barrier: &Barrier, position: Option<Position>) {
        self.observe(channel, barrier, false);
        position.into_iter().for_each(|position| self.positions.note(barrier.id(), channel, position, false));
        self.aligner.tracker().barrier(channel, barrier, Instant::now());
    }

    pub fn on_cancel(&mut self, channel: usize, id: u64) {
        self.aligner.tracker().cancel(id, Instant::now());
        self.aligner.tracker().pass(channel, id);
    }

    /// Notes whether `barrier` may overtake. If the snapshot was brought forward, the checkpoint cannot be saved
    /// once a barrier asks to be aligned, or turns out to follow an `EndOfData` that its announcement left out.
    fn observe(&mut self, channel: usize, barrier: &Barrier, follows_end_of_data: bool) {
        let (id, has_ended) = (barrier.id(), follows_end_of_data || self.end_of_data_taken[channel]);
        if !has_ended && self.not_final.is_none_or(|(newest, _)| newest < id) {
            self.not_final = Some((id, channel));
            self.aligner.set_not_final(id);
        }
        let must_not_overtake = barrier.is_aligned() || (has_ended && self.not_final == Some((id, channel)));
        if must_not_overtake && self.capture.as_ref().is_some_and(|capture| capture.state.checkpoint_id == id)
        {
            self.aligner.tracker().abort_all(AbortReason::MustNotOvertake { channel });
        }
    }

    /// Adds `entry` to the state that is being captured, if there is one.
    pub fn capture(&mut self, channel: usize, entry: &InFlight) {
        if let Some(capture) = &mut self.capture {
            capture.size_bytes += entry.size_bytes();
            capture.state.channels[channel].in_flight.push(entry.saved());
        }
    }

    /// Aborts the pending checkpoints unless the state has room for `more_bytes`, and says if it has.
    pub fn abort_unless_it_fits(&mut self, more_bytes: usize, replay: &ReplayQueues) -> bool {
        // Before the snapshot, all that is queued will be part of the state.
        let size_bytes = self.capture.as_ref().map_or(replay.size_bytes(), |capture| capture.size_bytes);
        let limit_bytes = self.max_state_bytes;
        let fits = size_bytes + more_bytes <= limit_bytes;
        if !fits {
            self.aligner.tracker().abort_all(AbortReason::StateTooLarge { limit_bytes });
            self.aligner.tracker().forget_aborted();
        }
        fits
    }

    /// Takes all of the aligner's decisions, and queues their events for the application. False if no
    /// channel's flow can have changed by that.
    pub fn decide(&mut self, replay: &mut ReplayQueues, progress: &mut Progress, gate: &mut Gate) -> bool {
        let (now, mut has_decided) = (Instant::now(), false);
        self.aligner.set_has_queued_data(!replay.is_empty());
        loop {
            if let Some(synced) = self.unsynced.take_if(|unsynced| unsynced.update(gate, self.synced_outputs))
            {
                progress.report(synced.into_outcome());
                has_decided = true;
            }
            let Some(decision) = self.unsynced.is_none().then(|| self.aligner.next_decision(now)).flatten()
            else {
                break;
            };
            has_decided = true;
            let capture = self.capture.take();
            if !matches!(decision, Decision::Snapshot(_)) {
                replay.next_round();
            }
            let event = match decision {
                Decision::Snapshot(barrier) => {
                    let save = |(channel, feed): (usize, &Feed)| {
                        let repeats = self.ends_after.get(&channel) >= Some(&barrier.id());
                        progress.save(channel, Feed { repeats, ..feed.clone() }, replay.save(channel))
                    };
                    let channels = self.feeds.iter().enumerate().map(save).collect();
                    let watermark = progress.watermark().unwrap_or(NO_TIME);
                    let state = InputState::new(barrier.id(), watermark, self.consumers, channels);
                    self.capture = Some(Capture { size_bytes: state.size_bytes(), state });
                    InputEvent::Snapshot(barrier)
                }
                Decision::Complete { alignment, unaligned, .. } => {
                    let mut state = capture.expect("a snapshot comes before a completion").state;
                    self.positions.save(state.checkpoint_id, &mut state.channels);
                    let known =
                        (0..self.end_of_data_taken.len()).filter_map(|channel| gate.key_groups(channel));
                    state.key_groups = known.map(|groups| groups.groups()).min();
                    let checkpoint = Checkpoint { alignment, unaligned, state: state.into() };
                    self.unsynced = Some(UnsyncedCheckpoint::new(checkpoint, gate, self.timeout, now).into());
                    continue;
                }
                Decision::Aborted { id, reason, alignment } => InputEvent::Aborted { id, reason, alignment },
            };
            progress.report(event);
        }
        if self.unsynced.is_some() {
            // Barriers and cancel markers still change which channels are read.
            has_decided = true;
        } else if self.capture.is_none() {
            // A state that is being captured may hold records of a channel that has ended since.
            gate.free_numbers();
        }
        self.positions.forget_concluded(&self.aligner);
        let oldest = self.aligner.oldest().map(|oldest| (oldest.barrier.id(), oldest.began));
        let oldest = self.unsynced.as_ref().map(|unsynced| unsynced.id_and_beginning()).or(oldest);
        if std::mem::replace(&mut self.shown, oldest) != oldest {
            gate.set_checkpoint(oldest);
            return true;
        }
        has_decided
    }
}
