//! Checkpoints and event time, as a layer above a gate.
//!
//! The rules are state machines that do no I/O and take the time as an argument: [`tracker`],
//! [`aligner`] for barriers, [`watermarks`] and [`progress`] for time, and
//! [`debloat`] for the data in flight. [`checkpoints`] builds a checkpoint's state, [`flow`] pauses and
//! limits the channels, and [`reading`] runs them all over a gate. [`deadlock`] keeps a checkpoint and a pause
//! from waiting for each other, and a checkpoint that is [`unsynced`] waits for the disk.
//!
//! Of a stored channel, a checkpoint keeps only one of the [`log_positions`].
//! What a barrier overtakes elsewhere waits in the [`replay`] queues, and is part of the checkpoint's [`state`],
//! which has a [`saved_channel`] for each channel and a stored [`format`]. A state also holds what is [`unsent`]
//! in a stage's [`output_queue`]. [`rescale`] and [`redistribute`] deal states out to another number of
//! consumers. [`fit`] matches a restored state with the gate, and [`restart`] starts the channels in the right place.

mod aligner;
mod builder;
mod by_channel;
mod checkpoints;
mod deadlock;
mod debloat;
mod fit;
mod flow;
mod format;
mod item;
mod log_positions;
mod output_queue;
mod progress;
mod reading;
mod redistribute;
mod replay;
mod rescale;
mod restart;
mod saved_channel;
mod settings;
mod state;
mod time;
mod tracker;
mod unsent;
mod unsynced;
mod watermarks;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tidegate_transport::Result;

pub use builder::{InputBuilder, RefusedInput};
pub use item::{AbortReason, Checkpoint, InputEvent, InputItem};
pub use redistribute::{InFlightRecord, Place};
pub use saved_channel::SavedChannel;
pub use settings::CheckpointMode;
pub use state::InputState;

use crate::wait::deadline_after;
use crate::{Event, Gate, GateHandle};
use checkpoints::Checkpoints;
use flow::FlowControl;
pub(crate) use output_queue::OutputQueue;
use progress::Progress;
pub(crate) use reading::InputStep;
use reading::Lent;
use replay::ReplayQueues;
use restart::RestartChecks;
use settings::Settings;
pub(crate) use unsent::{Recipient, SavedOutput, Unsent, UnsentRecord};

/// A [`Gate`] whose barriers become checkpoints, and whose watermarks become one clock.
///
/// The application sees the same steps in every [`CheckpointMode`]: it takes its snapshot at
/// [`InputEvent::Snapshot`], and stores that with the input's state at [`InputEvent::Completed`].
/// Every checkpoint that begins is either completed or aborted, once, in the order of the ids.
///
/// An error belongs to one channel, and the others go on. But records were lost, so no checkpoint
/// completes, and time does not pass that channel's last watermark, until the channel is
/// [replaced](GateHandle::replace_channel) or [cancelled](Input::cancel).
///
/// ```
/// use tidegate::{Address, Barrier, Event, Input, InputEvent, InputItem, Node};
///
/// let node = Node::builder().start()?;
/// let mut gate = node.gate();
/// let mut endings = Vec::new();
/// for name in ["left", "right"] {
///     let mut partition = node.partition(name).open()?;
///     partition.write(0, b"before")?;
///     partition.emit(&Event::Barrier(Barrier::new(1, 0)))?;
///     partition.write(0, b"after")?;
///     endings.push(partition.finish());
///     gate = gate.channel(Address::this_node(), name, 0);
/// }
///
/// let mut input = Input::builder(gate.open()?).open()?;
/// let (mut count, mut snapshot, mut stored) = (0, 0, None);
/// while let Some(item) = input.next()? {
///     match item {
///         InputItem::Records(records) => count += records.len(),
///         InputItem::Event(InputEvent::Snapshot(_)) => snapshot = count,
///         InputItem::Event(InputEvent::Completed(checkpoint)) => {
///             stored = Some((snapshot, checkpoint.state().to_bytes()));
///         }
///         InputItem::Event(_) => {}
///     }
/// }
/// assert_eq!((stored.unwrap().0, count), (2, 4));
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Input {
    gate: Gate,
    replay: ReplayQueues,
    progress: Progress,
    checkpoints: Checkpoints,
    flow: FlowControl,
    restart_checks: RestartChecks,
    /// The application takes no records for now.
    held: bool,
    /// The gate had the last turn, so the replay queues get the next.
    replay_is_due: bool,
    /// Every channel has ended, and all is read. Only a checkpoint's outcome may still come.
    is_drained: bool,
    lent: Option<Lent>,
}

impl Input {
    fn new(mut gate: Gate, settings: &Settings, state: InputState) -> Self {
        let count = gate.admitted_channels();
        let mut input = Self {
            progress: Progress::new(&state),
            checkpoints: Checkpoints::new(count, settings, &state),
            flow: FlowControl::new(&gate, settings),
            restart_checks: RestartChecks::start(&mut gate, settings, &state),
            replay: ReplayQueues::new(state.channels.into_iter().map(|channel| channel.in_flight)),
            gate,
            held: false,
            replay_is_due: false,
            is_drained: false,
            lent: None,
        };
        (0..count).for_each(|channel| input.set_paused(channel, input.gate.is_paused(channel)));
        if input.progress.is_idle() {
            // Restarted consumers take this stage for active, so it has to pass its idleness on again.
            input.progress.report(InputEvent::Idle);
        }
        input
    }

    /// Takes over `gate`. Its paused channels stay paused, and their limits stay in force.
    pub fn builder(gate: Gate) -> InputBuilder {
        InputBuilder::new(gate)
    }

    /// Blocks until there is something to read. `None` once every channel has ended.
    #[allow(clippy::should_implement_trait, reason = "an item borrows from the input")]
    #[inline]
    pub fn next(&mut self) -> Result<Option<InputItem<'_>>> {
        let Poll::Ready(outcome) = self.next_before(None) else { unreachable!("there is no deadline") };
        outcome
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Result<Option<InputItem<'_>>>> {
        self.next_before(deadline_after(timeout))
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing now.
    pub fn try_next(&mut self) -> Poll<Result<Option<InputItem<'_>>>> {
        let step = self.advance(false);
        if step.is_pending() {
            self.set_alarm(None);
        }
        self.item(step)
    }

    /// Like [`try_next`](Self::try_next), and after `Pending` the task is woken when there is more.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<InputItem<'_>>>> {
        let step = self.poll_advance(cx);
        self.item(step)
    }

    /// [`next`](Self::next) for a task, on any executor. Dropping the future loses nothing.
    pub async fn next_async(&mut self) -> Result<Option<InputItem<'_>>> {
        let step = poll_fn(|cx| self.poll_advance(cx)).await?;
        Ok(step.map(|step| self.lend(step)))
    }

    /// As [`Gate::readiness_fd`]. It also becomes readable when a checkpoint's time is up.
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.gate.readiness_fd()
    }

    /// While held, reads give no records and nothing that is queued behind one, but unaligned
    /// checkpoints go on. A [`Stage`](crate::Stage) does this while its output is full, and so stays
    /// free for a barrier. Use a read that does not block for ever, and read again after letting go.
    #[inline]
    pub fn hold_records(&mut self, held: bool) {
        self.held = held;
    }

    /// Gives no more of `channel` until it is resumed. Its producer is held back once its buffers
    /// are full, and so is the merged watermark.
    ///
    /// Checkpoints go on in every mode, and what they overtake on this channel becomes part of their
    /// state. One that must not overtake waits for the channel while that blocks no other channel's records.
    /// Otherwise it aborts with [`ChannelPaused`](AbortReason::ChannelPaused).
    ///
    /// This and the two calls below fail only if there is no such channel.
    pub fn pause(&mut self, channel: usize) -> Result<()> {
        self.control(channel, |input| {
            input.set_paused(channel, true);
            input.decide();
        })
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, channel: usize) -> Result<()> {
        self.control(channel, |input| input.set_paused(channel, false))
    }

    /// Ends `channel` now and drops its unread records. Its producer is told. For checkpoints and
    /// watermarks it counts as finished, even if it had failed.
    pub fn cancel(&mut self, channel: usize) -> Result<()> {
        self.control(channel, |input| input.cancel_channel(channel))
    }

    /// Lets checkpoints complete again after the [gaps](InputEvent::Gap) that `channel` has reported. Their
    /// snapshots then lack the records that it missed, for good.
    pub fn accept_gap(&mut self, channel: usize) -> Result<()> {
        self.control(channel, |input| input.checkpoints.tracker().accept_gaps(channel))
    }

    /// The gate, which goes on with the first record that the application has not read. Checkpoints
    /// that are under way get no outcome, and the barriers that they have taken do not come again.
    pub fn into_gate(mut self) -> Gate {
        if self.gate.check_origin().is_err() {
            return self.gate;
        }
        self.take_back();
        self.admit_channels();
        self.flow.hand_back(self.replay, &mut self.gate);
        self.gate.set_checkpoint(None);
        self.gate.set_layered(false);
        self.gate
    }

    /// The last watermark that the application has reached on `channel`, if there is one. It is
    /// [`i64::MAX`] once the channel's data has ended.
    pub fn channel_watermark(&self, channel: usize) -> Option<i64> {
        self.progress.channel_watermark(channel)
    }

    /// The number of channels, ended ones included.
    pub fn channels(&self) -> usize {
        self.gate.channels()
    }

    /// The merged watermark, once there is one. After a restore it starts at the checkpoint's.
    pub fn watermark(&self) -> Option<i64> {
        self.progress.watermark()
    }

    /// Whether `channel` is paused at a barrier, waiting for the other channels.
    pub fn is_aligning(&self, channel: usize) -> bool {
        self.gate.is_open(channel) && self.flow.is_blocked(channel, self.checkpoints.aligner())
    }

    /// As [`Gate::acknowledge`], for the channels that the application has read to their end.
    pub fn acknowledge(&mut self) -> Result<()> {
        self.gate.acknowledge()
    }

    /// As [`Gate::handle`].
    pub fn handle(&self) -> GateHandle {
        self.gate.handle()
    }

    fn control(&mut self, channel: usize, change: impl FnOnce(&mut Self)) -> Result<()> {
        self.gate.check_origin()?;
        self.take_back();
        self.admit_channels();
        self.gate.check_channel(channel)?;
        change(self);
        self.gate.wake();
        Ok(())
    }

    /// Ends the channel as if it had finished, and drops what is queued of it.
    fn cancel_channel(&mut self, channel: usize) {
        self.checkpoints.before_cancel(channel, &self.gate);
        let position = self.gate.log_position(channel);
        self.gate.cancel_channel(channel);
        self.replay.take(channel);
        self.set_paused(channel, false);
        self.checkpoints.tracker().recover(channel);
        self.checkpoints.tracker().forget_gaps(channel);
        self.checkpoints.on_end(channel, position);
        self.checkpoints.lose(channel);
        self.progress.reach(channel, Event::EndOfData);
        self.progress.recover(channel);
        self.decide();
    }

    #[inline]
    fn next_before(&mut self, deadline: Option<Instant>) -> Poll<Result<Option<InputItem<'_>>>> {
        let mut step = self.advance(true);
        while step.is_pending() && self.wait_until(deadline) {
            step = self.advance(true);
        }
        self.item(step)
    }

    fn poll_advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<InputStep>>> {
        let step = self.advance(true);
        if step.is_pending() {
            self.register(cx, None);
        }
        step
    }

    #[inline]
    fn item(&mut self, step: Poll<Result<Option<InputStep>>>) -> Poll<Result<Option<InputItem<'_>>>> {
        step.map_ok(|step| step.map(|step| self.lend(step)))
    }

    #[inline]
    fn lend(&mut self, step: InputStep) -> InputItem<'_> {
        match step {
            InputStep::Event(event) => InputItem::Event(event),
            InputStep::Records => InputItem::Records(self.records()),
        }
    }

    /// For a caller that waits elsewhere: has the gate wake it when a checkpoint's time is up, or
    /// at `deadline` if that is earlier.
    fn set_alarm(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = self.deadline().into_iter().chain(deadline).min() {
            self.gate.wake_at(deadline);
        }
    }
}

// What a stage needs besides `advance` and `records`.
impl Input {
    /// Call it before polling what [`Input::waker`] was given to. It fails in a forked child.
    #[inline]
    pub(crate) fn clear_wake_ups(&self) -> Result<()> {
        self.gate.check_origin().map(|()| self.gate.clear_wake_ups())
    }

    /// From now on no checkpoint completes before [`Input::on_outputs_synced`] has named it.
    pub(crate) fn await_outputs(&mut self) {
        self.checkpoints.synced_outputs = Some(None);
    }

    /// The barrier of `id` is durable in the stored outputs, or the output of that number has failed to sync it.
    pub(crate) fn on_outputs_synced(&mut self, id: u64, outcome: Result<(), usize>) {
        self.checkpoints.synced_outputs = Some(Some((id, outcome)));
    }

    /// A waker that ends every kind of wait on the input.
    pub(crate) fn waker(&mut self) -> Waker {
        self.gate.waker()
    }

    /// Blocks until a step may be ready. False once `deadline` has passed.
    pub(crate) fn wait_until(&mut self, deadline: Option<Instant>) -> bool {
        let own = self.deadline();
        let own = own.filter(|&own| deadline.is_none_or(|deadline| own < deadline));
        self.gate.wait_until(own.or(deadline)) || own.is_some()
    }

    /// Wakes the task when a step may be ready, and at `deadline`.
    pub(crate) fn register(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) {
        self.gate.register(cx);
        self.set_alarm(deadline);
    }

    /// Makes the readiness descriptor readable when a step may be ready, and at `deadline`.
    pub(crate) fn arm_descriptor(&mut self, deadline: Option<Instant>) {
        self.gate.arm_descriptor();
        self.set_alarm(deadline);
    }

    #[inline]
    pub(crate) fn holds_records(&self) -> bool {
        self.held
    }

    /// Whether any channel's data has not ended.
    pub(crate) fn may_bring_records(&self) -> bool {
        self.progress.has_data_left()
    }

    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained
    }

    /// The next step, if that is a channel's `Finished`.
    pub(crate) fn take_finished(&mut self) -> Option<InputEvent> {
        self.progress.take_finished()
    }

    /// Takes the place of a read once the input has ended for good. It cancels the channels that have
    /// joined since, and takes in late signals, which would otherwise end every wait at once.
    pub(crate) fn discard_late(&mut self) {
        self.admit_channels();
        for channel in 0..self.gate.admitted_channels() {
            if self.gate.is_open(channel) {
                self.cancel_channel(channel);
            }
        }
        while self.progress.next_event().is_some() {}
        let _ = self.gate.advance();
    }

    /// The first channel that has failed and was not replaced.
    pub(crate) fn failed_channel(&mut self) -> Option<usize> {
        self.checkpoints.tracker().first_failed()
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").field("gate", &self.gate).finish_non_exhaustive()
    }
}
