//! The input's core: feeds the gate's steps to the rules, and does what they decide.
//!
//! Two things hold throughout. A channel's replay queue is served before anything newer of that
//! channel. And when a snapshot is taken, all that the queues hold lies before its barriers,
//! because no channel is read past a barrier until then.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::Instant;

use tidegate_transport::{Error, Result};

use super::aligner::{Aligner, Decision, Flow};
use super::debloat::Debloater;
use super::item::{AbortReason, Checkpoint, InputEvent, InputItem};
use super::progress::Progress;
use super::replay::{Replay, Replayed};
use super::settings::{CheckpointMode, Settings};
use super::state::{InFlight, InputState, Layout, SavedRun};
use crate::gate::{Run, Step};
use crate::{Event, Gate};

/// What the application gets next. It borrows nothing.
pub(super) enum InputTurn {
    /// Those that the reader has lent.
    Records,
    Event(InputEvent),
}

/// The run that the application was given last.
struct Lent {
    channel: usize,
    size_bytes: usize,
    /// `None` for the gate's own.
    replayed: Option<Run>,
}

/// The state of a checkpoint between its snapshot and its outcome.
struct Capture {
    state: InputState,
    size_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Valve {
    /// Paused because it has records that the application must not get yet.
    withheld: bool,
    limit_bytes: Option<usize>,
}

pub(super) struct InputReader {
    pub gate: Gate,
    pub progress: Progress,
    pub held: bool,
    aligner: Aligner,
    replay: Replay,
    /// The gate has just had a turn, and a flood of its events must not starve the queues.
    replay_is_due: bool,
    debloater: Option<Debloater>,
    capture: Option<Capture>,
    max_state_bytes: usize,
    layout: Layout,
    events: VecDeque<InputEvent>,
    lent: Option<Lent>,
    valves: Vec<Valve>,
    /// In the order of their turns, which they get back in that order.
    withheld: Vec<usize>,
}

impl InputReader {
    pub fn new(mut gate: Gate, settings: &Settings, state: InputState) -> Self {
        let channels = gate.channels();
        if settings.mode == CheckpointMode::Unaligned {
            gate.announce_barriers();
        }
        (0..channels).for_each(|channel| gate.set_limit(channel, None));
        let mut reader = Self {
            gate,
            progress: Progress::new(&state.progress),
            held: false,
            aligner: Aligner::new(
                channels,
                settings.mode,
                settings.aligned_first,
                settings.alignment_timeout,
            ),
            replay: Replay::new(state.in_flight),
            replay_is_due: false,
            debloater: settings.debloat_target.map(|target| Debloater::new(channels, target, Instant::now())),
            capture: None,
            max_state_bytes: settings.max_state_bytes,
            layout: state.layout,
            events: VecDeque::new(),
            lent: None,
            valves: vec![Valve::default(); channels],
            withheld: Vec::new(),
        };
        reader.steer_all();
        reader
    }

    /// The next turn, without waiting. The gate goes first, so that an announcement never waits
    /// behind the replay queues. A caller that `will_wait` leaves the I/O to its wait.
    #[inline]
    pub fn advance(&mut self, will_wait: bool) -> Poll<Result<Option<InputTurn>>> {
        self.take_back();
        loop {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(Ok(Some(InputTurn::Event(event))));
            }
            if self.aligner.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                self.decide();
                continue;
            }
            if !self.withheld.is_empty() && !self.withholds() {
                self.release_withheld();
            }
            let step = if std::mem::take(&mut self.replay_is_due) && !self.held {
                Poll::Pending
            } else if will_wait && self.replay.is_empty() {
                self.gate.advance()
            } else {
                self.gate.advance_now()
            };
            let lent = match step {
                Poll::Ready(Ok(Some(step))) => self.on_step(step),
                Poll::Ready(Err(error)) => self.on_failure(error).map(|()| None)?,
                Poll::Ready(Ok(None)) if self.replay.is_empty() => return Poll::Ready(Ok(None)),
                _ if self.held || self.replay.is_empty() => return Poll::Pending,
                _ => self.replay_next()?,
            };
            if lent.is_some() {
                self.lent = lent;
                return Poll::Ready(Ok(Some(InputTurn::Records)));
            }
        }
    }

    #[inline]
    pub fn item(&mut self, turn: InputTurn) -> InputItem<'_> {
        match (turn, &self.lent) {
            (InputTurn::Event(event), _) => InputItem::Event(event),
            (InputTurn::Records, Some(Lent { channel, replayed: Some(run), .. })) => {
                InputItem::Records(self.gate.lend(*channel, run))
            }
            (InputTurn::Records, _) => InputItem::Records(self.gate.records()),
        }
    }

    /// Blocks until a turn may be ready. False once `deadline` has passed.
    pub fn idle(&mut self, deadline: Option<Instant>) -> bool {
        let own = self.aligner.deadline().filter(|&own| deadline.is_none_or(|deadline| own < deadline));
        self.gate.idle(own.or(deadline)) || own.is_some()
    }

    /// For a caller that waits elsewhere: has the gate wake it when a checkpoint's time is up.
    pub fn set_alarm(&mut self) {
        if let Some(deadline) = self.aligner.deadline() {
            self.gate.wake_at(deadline);
        }
    }

    pub fn is_aligning(&self, channel: usize) -> bool {
        self.gate.is_open(channel) && self.aligner.flow(channel) == Flow::Blocked
    }

    /// Accounts for what the application read of its last run.
    #[inline]
    fn take_back(&mut self) {
        let Some(Lent { channel, size_bytes, replayed }) = self.lent.take() else { return };
        if let Some(run) = &replayed {
            self.replay.give_back(run);
            self.steer(channel);
        }
        if let Some(debloater) = &mut self.debloater {
            let unread_bytes = replayed.map_or_else(|| self.gate.unread_bytes(), |run| run.unread_bytes());
            debloater.consumed(channel, size_bytes - unread_bytes);
            if debloater.sample(Instant::now()) {
                self.steer_all();
            }
        }
    }

    #[inline]
    fn on_step(&mut self, step: Step) -> Option<Lent> {
        match step {
            Step::Records { channel } if self.aligner.flow(channel) == Flow::Captured => {
                self.capture_run(channel)
            }
            Step::Records { channel } if self.withholds() => {
                self.valves[channel].withheld = true;
                self.withheld.push(channel);
                self.steer(channel);
            }
            Step::Records { channel } => {
                return Some(Lent { channel, size_bytes: self.gate.unread_bytes(), replayed: None });
            }
            Step::Event { channel, event } => self.on_event(channel, event),
            Step::Announced(barrier) => {
                self.aligner.announce(barrier);
                self.decide();
            }
        }
        None
    }

    fn on_event(&mut self, channel: usize, event: Event) {
        match event {
            Event::Barrier(barrier) => self.aligner.tracker().barrier(channel, &barrier, Instant::now()),
            Event::CancelCheckpoint(id) => self.aligner.tracker().cancel(id, Instant::now()),
            Event::End => {
                self.pass_on(channel, event);
                self.aligner.tracker().finish(channel);
            }
            _ => return self.pass_on(channel, event),
        }
        self.decide();
        self.steer(channel);
    }

    fn pass_on(&mut self, channel: usize, event: Event) {
        if self.aligner.flow(channel) == Flow::Captured {
            let entry = InFlight::Event(event);
            self.abort_unless_it_fits(entry.size_bytes());
            self.overtake(channel, entry);
        } else {
            self.replay_is_due = !self.replay.is_empty();
            self.progress.reach(channel, event, &mut self.events);
        }
    }

    /// The error follows the records that came before it, through the replay queue if need be.
    fn on_failure(&mut self, error: Error) -> Result<()> {
        let channel = error.channel().expect("a gate's error names its channel");
        self.aligner.tracker().fail(channel);
        self.decide();
        if self.replay.holds(channel) {
            self.replay.push_failure(channel, error);
            return Ok(());
        }
        self.progress.fail(channel);
        Err(error)
    }

    fn replay_next(&mut self) -> Result<Option<Lent>> {
        let Some((channel, replayed)) = self.replay.next() else { return Ok(None) };
        match replayed {
            Replayed::Records(run) => {
                return Ok(Some(Lent { channel, size_bytes: run.unread_bytes(), replayed: Some(run) }));
            }
            Replayed::Event(event) => self.progress.reach(channel, event, &mut self.events),
            Replayed::Failure(error) => {
                self.progress.fail(channel);
                return Err(error);
            }
        }
        self.steer(channel);
        Ok(None)
    }

    /// Copies the gate's run, so that its buffer goes back and the barrier behind it comes closer.
    fn capture_run(&mut self, channel: usize) {
        if self.abort_unless_it_fits(size_of::<InFlight>() + self.gate.unread_bytes()) {
            let (framed, records, alignment) = self.gate.copy_run();
            self.overtake(channel, InFlight::Records(SavedRun { framed, records, alignment }));
        }
    }

    fn abort_unless_it_fits(&mut self, more_bytes: usize) -> bool {
        let limit_bytes = self.max_state_bytes;
        let fits =
            self.capture.as_ref().is_some_and(|capture| capture.size_bytes + more_bytes <= limit_bytes);
        if !fits {
            self.aligner.tracker().abort_all(AbortReason::StateTooLarge { limit_bytes });
            self.decide();
        }
        fits
    }

    fn overtake(&mut self, channel: usize, entry: InFlight) {
        if let Some(capture) = &mut self.capture {
            capture.size_bytes += entry.size_bytes();
            capture.state.in_flight[channel].push(entry.saved());
        }
        self.replay.push(channel, entry);
        self.steer(channel);
    }

    fn decide(&mut self) {
        let (now, events_before) = (Instant::now(), self.events.len());
        while let Some(decision) = self.aligner.next_decision(now) {
            let capture = self.capture.take();
            let event = match decision {
                Decision::Snapshot(barrier) => {
                    self.capture = Some(self.snapshot(barrier.id()));
                    InputEvent::Snapshot(barrier)
                }
                Decision::Complete { alignment, unaligned, .. } => {
                    let state = capture.expect("a snapshot comes before a completion").state;
                    InputEvent::Completed(Checkpoint { alignment, unaligned, state })
                }
                Decision::Aborted { id, reason, alignment } => InputEvent::Aborted { id, reason, alignment },
            };
            self.events.push_back(event);
        }
        self.gate.set_aligning(self.aligner.is_pending(), now);
        if self.events.len() > events_before {
            self.steer_all();
        }
    }

    fn snapshot(&self, checkpoint_id: u64) -> Capture {
        let (layout, progress) = (self.layout.clone(), self.progress.save());
        let state = InputState { checkpoint_id, layout, progress, in_flight: self.replay.save() };
        Capture { size_bytes: state.size_bytes(), state }
    }

    /// Whether the gate's records must wait: for the application, or behind the replay queues.
    #[inline]
    fn withholds(&self) -> bool {
        self.held || !self.replay.is_empty()
    }

    fn release_withheld(&mut self) {
        let mut withheld = std::mem::take(&mut self.withheld);
        for channel in withheld.drain(..) {
            self.valves[channel].withheld = false;
            self.steer(channel);
        }
        self.withheld = withheld;
    }

    fn steer_all(&mut self) {
        (0..self.valves.len()).for_each(|channel| self.steer(channel));
    }

    /// Sets the channel's pause and limit from all that bears on them.
    fn steer(&mut self, channel: usize) {
        let (valve, queued) = (&mut self.valves[channel], self.replay.holds(channel));
        let paused = match self.aligner.flow(channel) {
            Flow::Free => queued || valve.withheld,
            Flow::Blocked => true,
            Flow::Captured => false,
        };
        self.gate.set_paused(channel, paused);

        // A queue is data in flight too. If the producer refilled its buffers behind it, each
        // checkpoint would add them to the queue.
        let debloated = self.debloater.as_ref().map(|debloater| debloater.limit_bytes(channel));
        let limit_bytes = if queued { Some(0) } else { debloated };
        if std::mem::replace(&mut valve.limit_bytes, limit_bytes) != limit_bytes {
            self.gate.set_limit(channel, limit_bytes);
        }
    }
}
