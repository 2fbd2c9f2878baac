//! The input's read loop: it takes steps from the gate and from the replay queues, and passes them
//! to the application or to the rules for barriers and time.
//!
//! Two things hold throughout. A channel's replay queue is served before anything newer of that
//! channel. And when a snapshot is taken, all that the queues hold lies before its barriers,
//! because no channel is read past a barrier until then.

use std::task::Poll;
use std::time::Instant;

use tidegate_transport::{Error, Result};

use super::Input;
use super::aligner::Flow;
use super::item::InputEvent;
use super::saved_channel::{Feed, InFlight};
use crate::gate::{Admitted, Returned, Run, Step};
use crate::{Event, Records};

/// What the application gets next. It borrows nothing.
pub(crate) enum InputStep {
    /// [`Input::records`] lends them.
    Records,
    Event(InputEvent),
}

/// The run that the application was given last.
pub(super) struct Lent {
    channel: usize,
    size_bytes: usize,
    /// `None` if the run is the gate's.
    replayed: Option<Run>,
}

impl Input {
    /// The next step, without waiting. The gate and the replay queues take turns, so neither an
    /// announcement nor another channel's record waits behind a long queue.
    ///
    /// A caller that `will_wait` leaves the I/O of a caller-driven node to that wait.
    #[inline]
    pub(crate) fn advance(&mut self, will_wait: bool) -> Poll<Result<Option<InputStep>>> {
        self.gate.check_origin()?;
        self.take_back();
        loop {
            self.admit_channels();
            // The application may exit at the last `Finished`, so that waits for the acknowledgements.
            if self.gate.only_acknowledges() && self.replay.is_empty() {
                let step = if will_wait { self.gate.advance() } else { self.gate.advance_now() };
                if let Poll::Ready(Ok(Some(step))) = step {
                    self.on_held_end(step)?;
                    continue;
                }
                if step.is_pending() && self.gate.only_acknowledges() {
                    return Poll::Pending;
                }
            }
            if let Some(event) = self.progress.next_event() {
                if let InputEvent::Gap { channel, .. } = event {
                    self.checkpoints.tracker().report_gap(channel);
                }
                return Poll::Ready(Ok(Some(InputStep::Event(event))));
            }
            if self.deadline().is_some_and(|deadline| deadline <= Instant::now())
                || self.checkpoints.has_synced(&self.gate)
            {
                self.on_deadline();
                continue;
            }
            if self.flow.has_withheld() && !self.withholds() {
                self.flow.release_withheld(self.checkpoints.aligner(), &self.replay, &mut self.gate);
            }
            let can_replay = self.replay.has_next() && !self.held;
            let step = if std::mem::take(&mut self.replay_is_due) && can_replay {
                Poll::Pending
            } else if will_wait && self.replay.is_empty() {
                self.gate.advance()
            } else {
                self.gate.advance_now()
            };
            let step = match step.map(Result::transpose) {
                Poll::Ready(Some(step)) if !self.restart_checks.is_empty() => {
                    match self.check_restart(step) {
                        Some(step) => Poll::Ready(step.map(Some)),
                        None => continue,
                    }
                }
                other => other.map(Option::transpose),
            };
            self.is_drained = matches!(step, Poll::Ready(Ok(None))) && self.replay.is_empty();
            let lent = match step {
                Poll::Ready(Ok(Some(step))) => self.on_step(step),
                Poll::Ready(Err(error)) => self.on_failure(error).map(|()| None)?,
                // The gate may just have taken the signal that came with the news.
                _ if self.checkpoints.has_synced(&self.gate) => None,
                _ if self.is_drained && !self.checkpoints.awaits_disk() => {
                    return Poll::Ready(Ok(None));
                }
                _ if can_replay => self.replay_next()?,
                _ if !self.flow.paused().is_empty() && self.end_deadlock() => None,
                Poll::Ready(Ok(None)) if !will_wait => {
                    // The gate has ended, so it has not armed its descriptor.
                    self.gate.arm_descriptor();
                    return Poll::Pending;
                }
                _ => return Poll::Pending,
            };
            if lent.is_some() {
                self.lent = lent;
                return Poll::Ready(Ok(Some(InputStep::Records)));
            }
        }
    }

    /// Lends the run that the last step reported.
    #[inline]
    pub(crate) fn records(&mut self) -> Records<'_> {
        match &mut self.lent {
            Some(Lent { channel, replayed: Some(run), .. }) => self.gate.lend(*channel, run),
            _ => self.gate.records(),
        }
    }

    /// Accounts for what the application read of its last run.
    #[inline]
    pub(super) fn take_back(&mut self) {
        let Some(Lent { channel, size_bytes, replayed }) = self.lent.take() else { return };
        if let Some(run) = &replayed {
            self.replay.remove_read(run);
            self.after_replay(channel);
        }
        let unread_bytes = || replayed.map_or_else(|| self.gate.unread_bytes(), |run| run.unread_bytes());
        if self.flow.consumed(channel, || size_bytes - unread_bytes()) {
            self.flow.apply_to_all(self.checkpoints.aligner(), &self.replay, &mut self.gate);
        }
    }

    #[inline]
    fn on_step(&mut self, step: Step) -> Option<Lent> {
        if let Step::Records { channel } | Step::Event { channel, event: Event::User(_) } = step
            && let Some(paused) = self.flow.reads_past(channel, self.checkpoints.aligner())
        {
            // It follows the barrier, so no snapshot may include it.
            self.abort_for_pause(paused);
            if let Step::Records { .. } = step {
                return None;
            }
        }
        let channel = step.channel();
        if matches!(step, Step::Records { .. }) && self.is_captured(channel) && self.overtake_log(channel) {
            self.update_flow(channel);
            return None;
        }
        match step {
            Step::Records { channel } if self.is_captured(channel) => self.capture_run(channel),
            Step::Records { channel } if self.withholds() => {
                self.flow.withhold(channel);
                self.update_flow(channel);
            }
            Step::Records { channel } => {
                self.replay_is_due = true;
                return Some(Lent { channel, size_bytes: self.gate.unread_bytes(), replayed: None });
            }
            Step::Event { channel, event } => self.on_event(channel, event),
            Step::Connection { channel, is_up: false } => {
                self.progress.report(InputEvent::Reconnecting { channel })
            }
            Step::Connection { channel, is_up: true } => {
                self.progress.report(InputEvent::Reconnected { channel })
            }
            Step::Announced { channel, event, follows_end_of_data } => {
                self.checkpoints.on_announcement(channel, event, follows_end_of_data);
                self.decide();
            }
        }
        // Only a step tells that a channel has opened, and so whether it is stored.
        if self.is_captured(channel) && self.overtake_log(channel) {
            self.update_flow(channel);
        }
        None
    }

    /// Takes an end that the gate had read before it got this input, and held back for its acknowledgement.
    #[cold]
    fn on_held_end(&mut self, step: Step) -> Result<()> {
        match self.check_restart(Ok(step)) {
            Some(Ok(step)) => _ = self.on_step(step),
            Some(Err(error)) => self.on_failure(error)?,
            None => {}
        }
        Ok(())
    }

    fn on_event(&mut self, channel: usize, event: Event) {
        // A channel that was added before this event was sent counts for the checkpoint that the event completes.
        self.admit_channels();
        match event {
            Event::Barrier(barrier) => {
                self.checkpoints.on_barrier(channel, &barrier, self.gate.log_position(channel))
            }
            Event::CancelCheckpoint(id) => self.checkpoints.on_cancel(channel, id),
            Event::End => {
                self.pass_on(channel, event);
                self.checkpoints.on_end(channel, self.gate.log_position(channel));
            }
            Event::EndOfData => {
                self.checkpoints.on_end_of_data(channel);
                self.pass_on(channel, event);
            }
            Event::Gap(_) => {
                self.checkpoints.tracker().skip(channel);
                // No state may hold a gap, so the capture ends first.
                self.decide();
                if self.replay.holds(channel) {
                    self.replay.push(channel, Ok(InFlight::Event(event)));
                } else {
                    self.reach(channel, event);
                }
            }
            _ => return self.pass_on(channel, event),
        }
        self.decide();
        self.update_flow(channel);
    }

    /// Gives `event` to the application, or queues it behind the channel's overtaken records.
    fn pass_on(&mut self, channel: usize, event: Event) {
        if self.is_captured(channel) {
            // An event cannot be put back into the gate, so it is queued even if it aborts the checkpoint.
            self.enqueue(channel, InFlight::Event(event));
            if !self.checkpoints.abort_unless_it_fits(0, &self.replay) {
                self.decide();
            }
        } else {
            self.replay_is_due = true;
            self.reach(channel, event);
        }
    }

    /// The application has processed everything before `event` on its channel.
    fn reach(&mut self, channel: usize, event: Event) {
        if event == Event::End {
            self.gate.acknowledge_end(channel, false);
        }
        self.progress.reach(channel, event);
    }

    /// The error follows the records that came before it, through the replay queue if need be.
    fn on_failure(&mut self, error: Error) -> Result<()> {
        let channel = error.channel().expect("a gate's error names its channel");
        if self.gate.is_open(channel) {
            // It was replaced under an earlier input, which handed the error back to the gate.
            return Err(error);
        }
        self.checkpoints.tracker().fail(channel);
        self.checkpoints.lose(channel);
        self.decide();
        if self.replay.holds(channel) {
            self.replay.push(channel, Err(error));
            return Ok(());
        }
        self.progress.fail(channel);
        Err(error)
    }

    fn replay_next(&mut self) -> Result<Option<Lent>> {
        let Some((channel, replayed)) = self.replay.next() else { return Ok(None) };
        let outcome = match replayed {
            Returned::Records(run) => {
                return Ok(Some(Lent { channel, size_bytes: run.unread_bytes(), replayed: Some(run) }));
            }
            Returned::Event(event) => {
                self.reach(channel, event);
                Ok(None)
            }
            Returned::Error(error) | Returned::EarlierError(error) => {
                if self.checkpoints.tracker().has_failed(channel) {
                    self.progress.fail(channel);
                }
                Err(error)
            }
        };
        self.after_replay(channel);
        outcome
    }

    /// A checkpoint that must not overtake may have been waiting for this queue.
    fn after_replay(&mut self, channel: usize) {
        self.flow.on_replayed(channel);
        if self.checkpoints.aligner().oldest().is_some() && !self.checkpoints.is_capturing() {
            self.decide();
        }
        self.update_flow(channel);
    }

    /// Queues `entry` for the application, and adds it to the state that is being captured.
    fn enqueue(&mut self, channel: usize, entry: InFlight) {
        self.checkpoints.capture(channel, &entry);
        self.replay.push(channel, Ok(entry));
        self.update_flow(channel);
    }

    /// Copies the gate's run, so that its buffer goes back and the barrier behind it comes closer.
    fn capture_run(&mut self, channel: usize) {
        let size_bytes = size_of::<InFlight>() + self.gate.unread_bytes();
        if self.checkpoints.abort_unless_it_fits(size_bytes, &self.replay) {
            let run = self.gate.copy_run();
            self.enqueue(channel, InFlight::Records(run));
        } else {
            self.decide();
            self.update_flow(channel);
        }
    }

    /// When time alone will bring a step.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.checkpoints.deadline().into_iter().chain(self.flow.deadline()).min()
    }

    #[cold]
    fn on_deadline(&mut self) {
        if self.flow.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.flow.find_stalls(self.checkpoints.aligner(), &self.replay, &mut self.gate);
        }
        let has_news =
            self.checkpoints.take_store_news(&self.gate, |channel| self.flow.paused().contains(&channel));
        self.decide();
        if has_news {
            self.update_all_flows();
        }
    }

    /// Acts on what the checkpoints have been told.
    pub(super) fn decide(&mut self) {
        if self.checkpoints.decide(&mut self.replay, &mut self.progress, &mut self.gate) {
            self.update_all_flows();
        } else {
            // A checkpoint that has just begun must get past the paused channels' data.
            for channel in self.flow.paused().clone() {
                self.overtake_log(channel);
                self.update_flow(channel);
            }
        }
    }

    fn update_all_flows(&mut self) {
        for channel in 0..self.gate.admitted_channels() {
            self.overtake_log(channel);
            self.update_flow(channel);
        }
    }

    /// If a checkpoint overtakes the channel and that is stored, its records stay in the log. False if not.
    fn overtake_log(&mut self, channel: usize) -> bool {
        let is_overtaken = self.flow.is_overtaken(channel, self.checkpoints.aligner())
            && !self.restart_checks.doubts(channel)
            && !self.gate.lacks_place(channel);
        let Some(position) = is_overtaken.then(|| self.gate.log_position(channel)).flatten() else {
            return false;
        };
        self.flow.set_stored(channel, true);
        self.checkpoints.overtake_log(channel, position, &self.gate);
        true
    }

    /// Whether what the channel gives goes to its replay queue.
    #[inline]
    pub(super) fn is_captured(&self, channel: usize) -> bool {
        self.flow.of(channel, self.checkpoints.aligner()) == Flow::Captured
    }

    /// Whether the gate's records must wait: for the application, or behind restored records.
    #[inline]
    fn withholds(&self) -> bool {
        self.held || self.replay.is_restoring()
    }

    /// The application pauses or resumes the channel.
    pub(super) fn set_paused(&mut self, channel: usize, paused: bool) {
        self.replay.set_paused(channel, paused);
        self.flow.set_paused(channel, paused);
        self.checkpoints.aligner_mut().set_has_paused_channels(!self.flow.paused().is_empty());
        self.update_flow(channel);
    }

    pub(super) fn update_flow(&mut self, channel: usize) {
        self.flow.apply(channel, self.checkpoints.aligner(), &self.replay, &mut self.gate);
        self.gate.set_awaited(channel, self.checkpoints.waits_for(channel, self.replay.holds(channel)));
    }

    /// Takes in the channels that handles have added or replaced.
    #[inline]
    pub(super) fn admit_channels(&mut self) {
        while self.gate.has_changes()
            && let Some(Admitted { channel, partition, subpartition, replaces }) = self.gate.admit()
        {
            let feed = Feed::new(&partition, subpartition);
            if replaces {
                self.replace_channel(channel, feed);
            } else {
                self.add_channel(channel, feed);
            }
        }
    }

    /// `channel` is the next number, or one that was freed.
    #[cold]
    fn add_channel(&mut self, channel: usize, feed: Feed) {
        self.flow.add_channel(channel);
        self.replay.add_channel(channel);
        self.checkpoints.add_channel(channel, feed);
        self.progress.add_channel(channel);
        self.set_paused(channel, false);
    }

    #[cold]
    fn replace_channel(&mut self, channel: usize, feed: Feed) {
        // The gate has checked where the replacement starts.
        self.restart_checks.remove(channel);
        self.flow.set_stored(channel, false);
        self.checkpoints.replace_channel(channel, feed);
        self.activate(channel);
        self.progress.recover(channel);
    }

    /// A new producer starts active without sending `Active`, and the one before may have been idle.
    pub(super) fn activate(&mut self, channel: usize) {
        if self.replay.holds(channel) {
            self.enqueue(channel, InFlight::Event(Event::Active));
        } else {
            self.checkpoints.capture(channel, &InFlight::Event(Event::Active));
            self.progress.reach(channel, Event::Active);
        }
    }
}
