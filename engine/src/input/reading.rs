//! The input's read loop: it takes steps from the gate and from the replay queues, and passes them
//! to the application or to the rules for barriers and time.
//!
//! Two things hold throughout. A channel's replay queue is served before anything newer of that
//! channel. And when a snapshot is taken, all that the queues hold lies before its barriers,
//! because no channel is read past a barrier until then.

use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;
use std::time::Instant;

use tidegate_transport::{Error, ErrorExt, Result};

use super::aligner::Aligner;
use super::debloat::Debloater;
use super::item::{InputEvent, InputItem};
use super::progress::Progress;
use super::reader::{ChannelControl, InputReader, Lent};
use super::replay::{Replay, Replayed};
use super::restart::{RestartCheck, Verdict};
use super::settings::Settings;
use super::state::{InFlight, InputState};
use crate::gate::Step;
use crate::{Event, Gate, Records};

/// What the application gets next. It borrows nothing.
pub(crate) enum InputStep {
    /// [`InputReader::records`] lends them.
    Records,
    Event(InputEvent),
}

impl InputReader {
    pub(super) fn new(gate: Gate, settings: Settings, state: InputState) -> Self {
        let count = gate.admitted_channels();
        let control = |channel| ChannelControl {
            limit_bytes: gate.limit(channel),
            end_of_data_taken: state.has_end_of_data(channel),
            ..ChannelControl::default()
        };
        let restart_check = |channel| {
            let (asked, is_partial) = (gate.position(channel), settings.first_barrier_id.is_some());
            let check =
                RestartCheck::new(settings.restored_id?, asked, is_partial, state.has_end_of_data(channel));
            Some((channel, check?))
        };
        let mut reader = Self {
            restart_checks: (0..count).filter_map(restart_check).collect(),
            channels: (0..count).map(control).collect(),
            gate,
            held: false,
            progress: Progress::new(&state.progress),
            aligner: Aligner::new(count, settings.mode, settings.aligned_first, settings.alignment_timeout),
            replay: Replay::new(state.in_flight),
            debloater: settings.debloat_target.map(|target| Debloater::new(count, target, Instant::now())),
            settings,
            capture: None,
            layout: state.layout,
            events: VecDeque::new(),
            paused: BTreeSet::new(),
            withheld: Vec::new(),
            replay_is_due: false,
            lent: None,
        };
        (0..count).for_each(|channel| reader.set_paused(channel, reader.gate.is_paused(channel)));
        if let Some(first_id) = settings.first_barrier_id {
            reader.aligner.tracker().ignore_below(first_id);
            // Restarted consumers take this stage for active, so it has to pass its idleness on again.
            reader.events.extend(reader.progress.is_idle().then_some(InputEvent::Idle));
        }
        reader
    }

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
                if step.is_pending() && self.gate.only_acknowledges() {
                    return Poll::Pending;
                }
            }
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Ok(Some(InputStep::Event(event))));
            }
            if self.aligner.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                self.decide();
                continue;
            }
            if !self.withheld.is_empty() && !self.withholds() {
                self.release_withheld();
            }
            let can_replay = self.replay.has_next() && !self.held;
            let step = if std::mem::take(&mut self.replay_is_due) && can_replay {
                Poll::Pending
            } else if will_wait && self.replay.is_empty() {
                self.gate.advance()
            } else {
                self.gate.advance_now()
            };
            let step = match step {
                Poll::Ready(Ok(Some(step))) if !self.restart_checks.is_empty() => {
                    Poll::Ready(self.check_restart(step).map(Some))
                }
                other => other,
            };
            let lent = match step {
                Poll::Ready(Ok(Some(step))) => self.on_step(step),
                Poll::Ready(Err(error)) => self.on_failure(error).map(|()| None)?,
                Poll::Ready(Ok(None)) if self.replay.is_empty() => return Poll::Ready(Ok(None)),
                _ if can_replay => self.replay_next()?,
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

    #[inline]
    pub(super) fn item(&mut self, step: InputStep) -> InputItem<'_> {
        match step {
            InputStep::Event(event) => InputItem::Event(event),
            InputStep::Records => InputItem::Records(self.records()),
        }
    }

    /// Lends the run that the last step reported.
    #[inline]
    pub(crate) fn records(&mut self) -> Records<'_> {
        match &self.lent {
            Some(Lent { channel, replayed: Some(run), .. }) => self.gate.lend(*channel, run),
            _ => self.gate.records(),
        }
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub(crate) fn wait_until(&mut self, deadline: Option<Instant>) -> bool {
        let own = self.aligner.deadline().filter(|&own| deadline.is_none_or(|deadline| own < deadline));
        self.gate.wait_until(own.or(deadline)) || own.is_some()
    }

    /// For a caller that waits elsewhere: has the gate wake it when a checkpoint's time is up, or
    /// at `deadline` if that is earlier.
    pub(crate) fn set_alarm(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = self.aligner.deadline().into_iter().chain(deadline).min() {
            self.gate.wake_at(deadline);
        }
    }

    /// Whether any channel's data has not ended.
    pub(crate) fn may_bring_records(&self) -> bool {
        self.progress.has_data_left()
    }

    /// The next step, if that is a channel's `Finished`.
    pub(crate) fn take_finished(&mut self) -> Option<InputEvent> {
        let is_next = matches!(self.events.front()?, InputEvent::Finished { .. });
        is_next.then(|| self.events.pop_front())?
    }

    /// The first channel that has failed and was not replaced.
    pub(crate) fn failed_channel(&mut self) -> Option<usize> {
        self.aligner.tracker().first_failed()
    }

    /// Accounts for what the application read of its last run.
    #[inline]
    pub(super) fn take_back(&mut self) {
        let Some(Lent { channel, size_bytes, replayed }) = self.lent.take() else { return };
        if let Some(run) = &replayed {
            self.replay.remove_read(run);
            self.after_replay(channel);
        }
        if let Some(debloater) = &mut self.debloater {
            let unread_bytes = replayed.map_or_else(|| self.gate.unread_bytes(), |run| run.unread_bytes());
            debloater.consumed(channel, size_bytes - unread_bytes);
            if debloater.sample(Instant::now()) {
                self.update_all_flows();
            }
        }
    }

    /// Ends the step's channel with an error if the step shows that it has started in the wrong place.
    #[cold]
    fn check_restart(&mut self, step: Step) -> Result<Step> {
        let (Step::Records { channel } | Step::Event { channel, .. } | Step::Announced { channel, .. }) =
            step;
        let Some(check) = self.restart_checks.get_mut(&channel) else { return Ok(step) };
        match check.judge(&step, self.gate.position(channel).is_some()) {
            Verdict::Open if !matches!(step, Step::Event { event: Event::End, .. }) => {}
            Verdict::Open | Verdict::Right => _ = self.restart_checks.remove(&channel),
            Verdict::Wrong(error) => {
                self.restart_checks.remove(&channel);
                self.gate.cancel_channel(channel);
                return Err(error.on_channel(channel));
            }
        }
        Ok(step)
    }

    #[inline]
    fn on_step(&mut self, step: Step) -> Option<Lent> {
        match step {
            Step::Records { channel } if self.is_captured(channel) => self.capture_run(channel),
            Step::Records { channel } if self.withholds() => self.withhold(channel),
            Step::Records { channel } => {
                self.replay_is_due = true;
                return Some(Lent { channel, size_bytes: self.gate.unread_bytes(), replayed: None });
            }
            Step::Event { channel, event } => self.on_event(channel, event),
            Step::Announced { channel, barrier, follows_end_of_data } => {
                self.on_announcement(channel, barrier, follows_end_of_data)
            }
        }
        None
    }

    fn on_event(&mut self, channel: usize, event: Event) {
        match event {
            Event::Barrier(barrier) => self.on_barrier(channel, &barrier),
            Event::CancelCheckpoint(id) => self.aligner.tracker().cancel(id, Instant::now()),
            Event::End => {
                self.pass_on(channel, event);
                self.aligner.tracker().finish(channel);
            }
            Event::EndOfData => {
                self.channels[channel].end_of_data_taken = true;
                self.pass_on(channel, event);
            }
            _ => return self.pass_on(channel, event),
        }
        self.decide();
        self.update_flow(channel);
    }

    /// Gives `event` to the application, or queues it behind the channel's overtaken records.
    fn pass_on(&mut self, channel: usize, event: Event) {
        if self.is_captured(channel) {
            self.capture_event(channel, event);
        } else {
            self.replay_is_due = true;
            self.reach(channel, event);
        }
    }

    /// The application has processed everything before `event` on its channel.
    fn reach(&mut self, channel: usize, event: Event) {
        if matches!(event, Event::EndOfData | Event::End) {
            self.aligner.overtaking().forget(channel);
        }
        if event == Event::End {
            self.gate.acknowledge_end(channel, false);
        }
        self.progress.reach(channel, event, &mut self.events);
    }

    /// The error follows the records that came before it, through the replay queue if need be.
    fn on_failure(&mut self, error: Error) -> Result<()> {
        let channel = error.channel().expect("a gate's error names its channel");
        if self.gate.is_open(channel) {
            // It was replaced under an earlier input, which handed the error back to the gate.
            return Err(error);
        }
        self.aligner.tracker().fail(channel);
        self.aligner.overtaking().forget(channel);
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
            Replayed::Records(run) => {
                return Ok(Some(Lent { channel, size_bytes: run.unread_bytes(), replayed: Some(run) }));
            }
            Replayed::Event(event) => {
                self.reach(channel, event);
                Ok(None)
            }
            Replayed::Failure(error) => {
                if self.aligner.tracker().has_failed(channel) {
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
        if self.aligner.is_pending() && self.capture.is_none() {
            self.decide();
        }
        self.update_flow(channel);
    }

    /// Queues `entry` for the application, and adds it to the state that is being captured.
    pub(super) fn enqueue(&mut self, channel: usize, entry: InFlight) {
        self.capture.iter_mut().for_each(|capture| capture.add(channel, &entry));
        self.replay.push(channel, Ok(entry));
        self.update_flow(channel);
    }
}
