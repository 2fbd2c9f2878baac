//! One step of a stage's loop, which never waits: pass on the last event, send what is queued, and
//! then take the timer or the input's next step.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use tidegate_transport::{Error, ErrorExt, Result};

use super::output::Output;
use super::run_size::RunSizer;
use super::syncing::OutputSync;
use crate::input::{InputStep, SavedOutput};
use crate::wait::BUSY_TURNS;
use crate::{CheckpointMode, Event, Finish, Input, InputBuilder, InputEvent, InputState, Partition};

/// What the application gets next. It borrows nothing.
pub(super) enum StageStep {
    Records,
    Event(InputEvent),
    Timer,
}

type Advanced = Poll<Result<Option<StageStep>>>;

/// The state behind a [`Stage`](super::Stage).
pub(super) struct StageLoop {
    pub input: Input,
    pub outputs: Vec<Output>,
    pub run_sizer: RunSizer,
    pub timer: Option<Instant>,
    pub passes_time_on: bool,
    /// Barriers may overtake what is queued in the outputs.
    is_unaligned: bool,
    /// The last item was the timer's, so the input goes first.
    timer_was_last: bool,
    /// The timer that the application set while it handled one that was brought forward. It keeps its
    /// time, or else a timer that repeats would never let the data end.
    repeated_timer: Option<Instant>,
    /// The last item was a timer that was brought forward.
    timer_was_early: bool,
    /// The end of time or of the data, which comes right after that timer.
    after_timer: Option<InputEvent>,
    /// The outputs refuse records, as they have been sent the input's `EndOfData`.
    has_data_ended: bool,
    /// The input's watermark, if the application has not got it. It waits for room in the outputs, as
    /// it may close windows. A snapshot can pass it, because a restored stage reports it again.
    late_watermark: Option<i64>,
    /// An event that may not pass `late_watermark`, and comes right after it.
    next_event: Option<InputEvent>,
    /// The event to pass on, once the application has handled the item that it came with.
    downstream: Option<Event>,
    /// What the barrier of the last snapshot overtook in each output.
    overtaken: Vec<SavedOutput>,
    /// The last barrier, until it is durable in the stored outputs.
    syncing: Option<OutputSync>,
    /// Set when the input has ended: the outputs that wait for their consumers, with their numbers.
    finishing: Option<Vec<(usize, Finish)>>,
}

/// Names the output in `error`. It drops the error's channel number, which a caller would take for one
/// of the input's channels.
pub(super) fn of_output(index: usize, error: Error) -> Error {
    let text = error.to_string();
    let text = if error.channel().is_some() { text.replacen("channel", "subpartition", 1) } else { text };
    Error::new(error.kind(), format!("output {index}: {text}"))
}

impl StageLoop {
    pub fn new(input: InputBuilder, mut state: InputState, partitions: Vec<Partition>) -> Self {
        let (restored, data_ended) = (state.take_outputs(), state.has_data_ended());
        let (settings, input) = (input.settings(), input.start(state));
        let (mut restored, max_bytes) = (restored.into_iter(), settings.max_state_bytes);
        let output =
            |partition| Output::new(partition, restored.next().unwrap_or_default().entries, max_bytes);
        let mut this = Self {
            outputs: partitions.into_iter().map(output).collect(),
            run_sizer: RunSizer::new(),
            timer: None,
            passes_time_on: true,
            is_unaligned: settings.mode == CheckpointMode::Unaligned,
            timer_was_last: false,
            repeated_timer: None,
            timer_was_early: false,
            after_timer: None,
            has_data_ended: false,
            late_watermark: input.watermark(),
            next_event: None,
            // A restored input does not report `EndOfData` again, but a rescaled consumer needs it.
            downstream: data_ended.then_some(Event::EndOfData),
            overtaken: Vec::new(),
            syncing: None,
            finishing: None,
            input,
        };
        this.set_data_ended(data_ended);
        if this.outputs.iter().any(|output| output.store().is_some()) {
            this.input.await_outputs();
        }
        this
    }

    /// After `Pending`, room in an output wakes `task`, or without one ends the gate's wait.
    #[inline]
    pub fn advance(&mut self, task: Option<&Waker>, will_wait: bool) -> Advanced {
        self.input.clear_wake_ups()?;
        self.run_sizer.end(Instant::now);
        if std::mem::take(&mut self.timer_was_early) {
            self.repeated_timer = self.timer;
        }
        if let Some(event) = self.after_timer.take() {
            return self.report(event);
        }
        if let Some(event) = self.downstream.take() {
            if let Some(step) = self.step_before(&event) {
                self.downstream = Some(event);
                return Poll::Ready(Ok(Some(step)));
            }
            self.pass_on(&event)?;
        }
        if self.finishing.is_some() {
            self.input.discard_late();
            return self.poll_finished(task).map_ok(|()| None);
        }
        let held = self.outputs.iter().any(Output::is_backed_up) && self.poll_sent(task)?.is_pending();
        self.input.hold_records(held);
        if self.syncing.is_some() {
            self.poll_synced();
        }
        if let Some(event) = self.next_event.take() {
            return self.report(event);
        }
        if let Some(time) = self.late_watermark.take_if(|_| !held) {
            return self.report(InputEvent::Watermark(time));
        }

        // The timer and the input take turns while both have something. After the end of the data the input
        // goes first, so that a source which is told to finish gets no timer at which it cannot write.
        let timer_is_due = self.live_timer().is_some_and(|timer| timer <= Instant::now());
        let step = if timer_is_due && !self.timer_was_last && !self.has_data_ended {
            Poll::Pending
        } else {
            self.read(task, will_wait && !timer_is_due)
        };
        self.timer_was_last = timer_is_due && step.is_pending() && self.live_timer().is_some();
        if self.timer_was_last {
            self.timer = None;
            return Poll::Ready(Ok(Some(StageStep::Timer)));
        }
        step
    }

    /// [`StageLoop::advance`] for an event loop.
    pub fn try_advance(&mut self) -> Advanced {
        let step = self.advance(None, false);
        if step.is_pending() {
            self.input.arm_descriptor(self.live_timer());
        }
        step
    }

    /// [`StageLoop::advance`] for a task.
    #[inline]
    pub fn poll_advance(&mut self, cx: &mut Context<'_>) -> Advanced {
        let step = self.advance(Some(cx.waker()), true);
        if step.is_pending() {
            self.input.register(cx, self.live_timer());
        }
        step
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub fn wait_until(&mut self, deadline: Option<Instant>) -> bool {
        let timer = self.live_timer().filter(|&timer| deadline.is_none_or(|deadline| timer < deadline));
        self.input.wait_until(timer.or(deadline)) || timer.is_some()
    }

    /// The timer, unless it has to wait for room, or every channel has ended.
    #[inline]
    fn live_timer(&self) -> Option<Instant> {
        self.timer.filter(|_| !self.input.holds_records() && !self.input.is_drained())
    }

    #[inline]
    fn read(&mut self, task: Option<&Waker>, will_wait: bool) -> Advanced {
        let held = self.input.holds_records();
        for _ in 0..BUSY_TURNS {
            let step = ready!(self.input.advance(will_wait))?;
            if self.has_data_ended && self.input.may_bring_records() {
                self.set_data_ended(false);
            }
            match step {
                Some(InputStep::Records) => return Poll::Ready(Ok(Some(StageStep::Records))),
                Some(InputStep::Event(InputEvent::Watermark(time))) if held => {
                    self.late_watermark = Some(time)
                }
                Some(InputStep::Event(event)) => return self.report_in_order(event),
                None if held => return Poll::Pending,
                None => {
                    self.finish_outputs();
                    return self.poll_finished(task).map_ok(|()| None);
                }
            }
        }
        self.waker(task).wake();
        Poll::Pending
    }

    /// Only a checkpoint's events pass a watermark that waits for room.
    fn report_in_order(&mut self, event: InputEvent) -> Advanced {
        let passes =
            matches!(event, InputEvent::Snapshot(_) | InputEvent::Completed(_) | InputEvent::Aborted { .. });
        let Some(time) = self.late_watermark.take_if(|_| !passes) else { return self.report(event) };
        self.next_event = Some(event);
        self.report(InputEvent::Watermark(time))
    }

    fn report(&mut self, mut event: InputEvent) -> Advanced {
        let downstream = event.downstream();
        if downstream.as_ref().is_some_and(|event| self.brings_timer_forward(event)) {
            self.after_timer = Some(event);
            return Poll::Ready(Ok(Some(StageStep::Timer)));
        }
        match &mut event {
            InputEvent::Completed(checkpoint) => checkpoint.set_outputs(std::mem::take(&mut self.overtaken)),
            InputEvent::Aborted { .. } => self.overtaken.clear(),
            _ => {}
        }
        self.downstream = downstream;
        Poll::Ready(Ok(Some(StageStep::Event(event))))
    }

    /// Whether the timer must come now, because `event` tells consumers that no record follows.
    fn brings_timer_forward(&mut self, event: &Event) -> bool {
        let is_end = matches!(event, Event::EndOfData | Event::Watermark(i64::MAX)) && !self.has_data_ended;
        self.timer_was_early =
            is_end && self.timer.take_if(|&mut timer| Some(timer) != self.repeated_timer).is_some();
        self.timer_was_early
    }

    /// An item whose results must go ahead of `event`: a timer that was set since the event was reported, or
    /// the `Finished` of the channel whose end has ended the data.
    fn step_before(&mut self, event: &Event) -> Option<StageStep> {
        if self.brings_timer_forward(event) {
            return Some(StageStep::Timer);
        }
        (*event == Event::EndOfData).then(|| self.input.take_finished()).flatten().map(StageStep::Event)
    }

    fn set_data_ended(&mut self, has_ended: bool) {
        self.has_data_ended = has_ended;
        self.outputs.iter_mut().for_each(|output| output.set_data_ended(has_ended));
    }

    /// Every output gets `event`, even if one fails.
    fn pass_on(&mut self, event: &Event) -> Result<()> {
        if !self.passes_time_on && matches!(event, Event::Watermark(_) | Event::Idle | Event::Active) {
            return Ok(());
        }
        if *event == Event::EndOfData {
            self.set_data_ended(true);
        }
        let barrier = if let Event::Barrier(barrier) = event { Some(barrier) } else { None };
        if let Some(barrier) = barrier {
            self.syncing = OutputSync::new(barrier.id(), &self.outputs);
        }
        let may_overtake = self.is_unaligned && barrier.is_some_and(|barrier| !barrier.is_aligned());
        let mut outcome = Ok(());
        for (index, output) in self.outputs.iter_mut().enumerate() {
            let overtaken = output.pass_on(event, may_overtake);
            if barrier.is_some() {
                self.overtaken.push(overtaken.clone().unwrap_or_default());
            }
            outcome = outcome.and(overtaken.map(drop).map_err(|error| of_output(index, error)));
        }
        outcome
    }

    /// Tells the input once the stored outputs have synced the last barrier, or one has failed to.
    #[cold]
    fn poll_synced(&mut self) {
        let Some(syncing) = &mut self.syncing else { return };
        if let Poll::Ready(outcome) = syncing.poll(&self.outputs, &self.input.waker()) {
            self.input.on_outputs_synced(syncing.id, outcome);
            self.syncing = None;
        }
    }

    fn waker(&mut self, task: Option<&Waker>) -> Waker {
        task.cloned().unwrap_or_else(|| self.input.waker())
    }

    /// `Ready` once no output has anything queued.
    fn poll_sent(&mut self, task: Option<&Waker>) -> Poll<Result<()>> {
        let (waker, mut all_sent) = (self.waker(task), Poll::Ready(Ok(())));
        for (index, output) in self.outputs.iter_mut().enumerate() {
            if output.poll_sent(&waker).map_err(|error| of_output(index, error))?.is_pending() {
                all_sent = Poll::Pending;
            }
        }
        all_sent
    }

    /// A stream that was cut must not look finished downstream.
    fn finish_outputs(&mut self) {
        let failed = self.input.failed_channel();
        let end = |output: Output| match failed {
            Some(channel) => output.into_partition().fail(format!("channel {channel} of its input failed")),
            None => output.into_partition().finish(),
        };
        self.finishing =
            Some(self.outputs.drain(..).map(end).map(Finish::and_consumers).enumerate().collect());
    }

    fn poll_finished(&mut self, task: Option<&Waker>) -> Poll<Result<()>> {
        let waker = self.waker(task);
        let finishing = self.finishing.get_or_insert_default();
        while let Some((index, finish)) = finishing.last_mut() {
            let (index, outcome) = (*index, ready!(Pin::new(finish).poll(&mut Context::from_waker(&waker))));
            finishing.pop();
            outcome.map_err(|error| of_output(index, error))?;
        }
        Poll::Ready(Ok(()))
    }
}
