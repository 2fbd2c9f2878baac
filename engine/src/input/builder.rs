//! Opens an [`Input`], fresh or from a checkpoint.

use std::fmt;
use std::time::Duration;

use tidegate_transport::{Error, ErrorExt, Result, limits};

use super::Input;
use super::fit::Layout;
use super::saved_channel::Feed;
use super::settings::{CheckpointMode, Settings};
use super::state::{Dealt, InputState};
use crate::{Gate, Position};

/// Sets up an [`Input`].
#[derive(Debug)]
#[must_use]
pub struct InputBuilder {
    gate: Gate,
    settings: Settings,
    consumers: Option<usize>,
    restored: Option<InputState>,
}

impl InputBuilder {
    pub(super) fn new(gate: Gate) -> Self {
        Self { gate, settings: Settings::default(), consumers: None, restored: None }
    }

    /// How checkpoints are taken: exactly once, aligned, by default.
    pub fn mode(mut self, mode: CheckpointMode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Aborts a checkpoint whose last barrier is not in this long after it began here. The default
    /// is ten minutes, except for a final checkpoint while no channel is paused. [`Duration::MAX`] waits for ever.
    pub fn alignment_timeout(mut self, timeout: Duration) -> Self {
        self.settings.alignment_timeout = Some(timeout);
        self
    }

    /// In [`Unaligned`](CheckpointMode::Unaligned) mode, lets a checkpoint try to align for this
    /// long first, so that it stores records only under backpressure. The default is no time.
    pub fn aligned_first(mut self, time: Duration) -> Self {
        self.settings.aligned_first = time;
        self
    }

    /// Aborts an unaligned checkpoint that finds more than this in flight: 256 MiB by default.
    /// That data is copied to the heap, outside the node's budget. It also bounds the queue of each
    /// [`Output`](crate::Output) of a stage.
    pub fn max_state_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_state_bytes = bytes;
        self
    }

    /// How many consumers share these producers' output, this one included. Checkpoints record it,
    /// so that records in flight are never restored to a consumer that no longer owns their keys.
    pub fn consumers(mut self, count: usize) -> Self {
        self.consumers = Some(count);
        self
    }

    /// Keeps only as much data in flight as the application reads in `target`, which is then about
    /// how long an aligned barrier waits. Choose well above the channels' round trip time, or the limit
    /// throttles them.
    ///
    /// Each channel gets what is read of it in that time, or an even share of the total if that is more. The rate is
    /// averaged over about twice the target, and 400 ms at most. Limits start at 2 KiB, and one record of any size
    /// always gets through. What a producer wrote before its consumer connected or slowed down is not called back.
    pub fn debloat(mut self, target: Duration) -> Self {
        self.settings.debloat_target = Some(target);
        self
    }

    /// Starts from a checkpoint: its records in flight come first, and time goes on from its watermark.
    ///
    /// A stored channel goes on at the position that the state has for it, wherever the gate was to start
    /// it, and stays idle if it was. One that had finished is not read. If the log lacks what the checkpoint
    /// needs, the channel fails, and no checkpoint completes.
    ///
    /// The producer of any other channel must start again from that checkpoint's barrier, and counts as
    /// active until it says otherwise.
    pub fn restore(mut self, state: InputState) -> Self {
        self.settings.restored_id = Some(state.checkpoint_id);
        self.settings.lacks_positions = state.id.is_none();
        self.restored = Some(state);
        self
    }

    /// For a stage that restarts while its producers run on. Their logs hold the barriers and cancel
    /// markers of the abandoned attempt, and this ignores those with an id below `first_barrier_id`. Without
    /// it, the input takes those checkpoints again.
    ///
    /// A state of version 1 or 2 has no positions, so with one of those open each channel at
    /// [`Position::after_barrier`].
    pub fn partial_restart(mut self, first_barrier_id: u64) -> Self {
        self.settings.first_barrier_id = Some(first_barrier_id);
        self
    }

    /// Opens the input. It is refused with [`InvalidState`](crate::ErrorKind::InvalidState) if the
    /// restored data in flight was taken with other channels or another number of consumers.
    ///
    /// A refusal drops the gate, which cancels its channels. [`try_open`](Self::try_open) keeps them.
    pub fn open(self) -> Result<Input> {
        Ok(self.try_open()?)
    }

    /// Like [`open`](Self::open), but a refusal hands the builder back with its gate untouched.
    ///
    /// ```
    /// # use tidegate::{CheckpointMode, Input, Node};
    /// # let node = Node::builder().start()?;
    /// # let gate = node.gate().unknown_channel("p", 0).open()?;
    /// let refused = Input::builder(gate).mode(CheckpointMode::Unaligned).try_open().unwrap_err();
    /// assert!(refused.error().to_string().contains("consumers"));
    /// let input = refused.into_builder().consumers(1).open()?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn try_open(mut self) -> Result<Input, RefusedInput> {
        match self.first_state(&[]) {
            Ok(state) => Ok(self.start(state)),
            Err(error) => Err(self.refuse(error)),
        }
    }

    /// The gate, as it was given.
    pub fn into_gate(self) -> Gate {
        self.gate
    }

    /// Refuses what neither an input nor a stage would open with, for a caller that opens it later.
    #[doc(hidden)]
    pub fn check(&mut self) -> Result<()> {
        if self.restored.as_ref().is_some_and(|state| !state.outputs.is_empty()) {
            return self.check_settings();
        }
        self.first_state(&[]).map(drop)
    }

    pub(crate) fn settings(&self) -> Settings {
        self.settings
    }

    /// The barrier after which the outputs of its stage go on, if they go on from those of an earlier stage.
    pub(crate) fn output_barrier(&self) -> Option<u64> {
        self.restored.as_ref().filter(|state| state.dealt != Dealt::ByChannel).map(InputState::checkpoint_id)
    }

    pub(crate) fn start(mut self, state: InputState) -> Input {
        self.gate.set_layered(true);
        Input::new(self.gate, &self.settings, state)
    }

    pub(crate) fn refuse(self, error: Error) -> RefusedInput {
        RefusedInput { error, builder: Box::new(self) }
    }

    /// Checks the gate and the settings, and returns the state that the input starts from.
    /// `outputs` has the number of subpartitions of each output of its stage.
    pub(crate) fn first_state(&mut self, outputs: &[usize]) -> Result<InputState> {
        self.gate.check_origin()?;
        self.gate.admit_all();
        let mut channels = self.gate.metrics().channels;
        channels.truncate(self.gate.admitted_channels());
        if let Some(ended) = channels.iter().find(|channel| !self.gate.is_open(channel.index)) {
            let message = "it has ended already, and an input must see how each channel ends";
            return Err(Error::invalid(message).on_channel(ended.index));
        }
        self.check_settings()?;
        let is_partial = self.settings.first_barrier_id.is_some();
        let at_barrier = self.settings.restored_id.map(Position::after_barrier);
        let layout = Layout {
            consumers: self.consumers,
            feeds: channels
                .iter()
                .map(|channel| Feed::new(&channel.partition, channel.subpartition))
                .collect(),
            outputs,
            keeps_logs: is_partial
                || channels.iter().any(|channel| self.gate.position(channel.index) == at_barrier),
        };
        let Some(restored) = &self.restored else { return Ok(layout.fresh()) };
        let mut state = layout.fit(restored)?;
        // The producers that have run on are the stored ones, if the state names any.
        let has_run_on = is_partial && state.channels.iter().all(|channel| channel.feed.log.is_none());
        let restarted = state.channels.iter_mut().filter(|channel| !has_run_on && channel.feed.log.is_none());
        restarted.for_each(|channel| channel.activate());
        state.activate_outputs();
        Ok(state)
    }

    fn check_settings(&self) -> Result<()> {
        let unaligned = self.settings.mode == CheckpointMode::Unaligned;
        let most = limits::SUBPARTITIONS;
        if self.consumers.is_some_and(|count| !(1..=most).contains(&count)) {
            Err(Error::invalid(format!("`consumers` must be from 1 to {most}")))
        } else if unaligned && self.consumers.is_none() {
            Err(Error::invalid(
                "unaligned checkpoints need `consumers`, to notice a restore at another scale",
            ))
        } else if !unaligned && !self.settings.aligned_first.is_zero() {
            Err(Error::invalid("`aligned_first` needs `mode(CheckpointMode::Unaligned)`"))
        } else if self.settings.debloat_target.is_some_and(|target| target.is_zero()) {
            Err(Error::invalid("the target of `debloat` must be above zero"))
        } else if let Some((first_id, state)) = self.settings.first_barrier_id.zip(self.restored.as_ref())
            && first_id <= state.checkpoint_id
        {
            Err(Error::invalid(format!(
                "`partial_restart` needs an id above that of the restored checkpoint, {}, and not {first_id}",
                state.checkpoint_id
            )))
        } else {
            Ok(())
        }
    }
}

/// Why an input was not opened, and its builder. `?` turns it into the [`Error`].
#[derive(Debug)]
pub struct RefusedInput {
    error: Error,
    builder: Box<InputBuilder>,
}

impl RefusedInput {
    /// The reason.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The builder, to correct its settings or to take its gate.
    pub fn into_builder(self) -> InputBuilder {
        *self.builder
    }
}

impl From<RefusedInput> for Error {
    fn from(refused: RefusedInput) -> Self {
        refused.error
    }
}

impl fmt::Display for RefusedInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for RefusedInput {}
