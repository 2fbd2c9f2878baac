//! Checkpoints and event time, as a layer above a gate.
//!
//! The rules are state machines that do no I/O and take the time as an argument: [`tracker`] and
//! [`aligner`] for barriers, [`watermarks`] and [`progress`] for time, and [`debloat`] for the data
//! in flight. [`reading`] runs them over a gate. What a barrier overtakes waits in [`replay`], and
//! leaves as a [`state`] in the stored [`format`].

mod aligner;
mod builder;
mod debloat;
mod format;
mod item;
mod progress;
mod reading;
mod replay;
mod settings;
mod state;
mod tracker;
mod watermarks;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tidegate_transport::Result;

pub use builder::InputBuilder;
pub use item::{AbortReason, Checkpoint, InputEvent, InputItem};
pub use settings::CheckpointMode;
pub use state::InputState;

use crate::wait::deadline_after;
use crate::{Gate, GateHandle};
use reading::{InputReader, InputTurn};

/// A [`Gate`] whose barriers become checkpoints, and whose watermarks become one clock.
///
/// The application sees the same steps in every [`CheckpointMode`]: it takes its snapshot at
/// [`InputEvent::Snapshot`], and stores that with the input's state at [`InputEvent::Completed`].
/// Every checkpoint that begins is either completed or aborted, once, in the order of the ids.
///
/// An error belongs to one channel, and the others go on. But records were lost, so no checkpoint
/// completes after it, and time never passes that channel's last watermark.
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
pub struct Input(InputReader);

impl Input {
    /// Takes over `gate`, with the pausing and the limits of its channels.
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
        let turn = self.0.advance(false);
        if turn.is_pending() {
            self.0.set_alarm();
        }
        self.item(turn)
    }

    /// Like [`try_next`](Self::try_next), and after `Pending` the task is woken when there is more.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<InputItem<'_>>>> {
        let turn = self.poll_advance(cx);
        self.item(turn)
    }

    /// [`next`](Self::next) for a task, on any executor. Dropping the future loses nothing.
    pub async fn next_async(&mut self) -> Result<Option<InputItem<'_>>> {
        let turn = poll_fn(|cx| self.poll_advance(cx)).await?;
        Ok(turn.map(|turn| self.0.item(turn)))
    }

    /// As [`Gate::readiness_fd`]. It also becomes readable when a checkpoint's time is up.
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.0.gate.readiness_fd()
    }

    /// While held, reads give no records and nothing that is queued behind one, but unaligned
    /// checkpoints go on. A stage whose output is full holds its records, and so stays free for a
    /// barrier. Use a read that does not block for ever, and read again after letting go.
    #[inline]
    pub fn hold_records(&mut self, held: bool) {
        self.0.held = held;
    }

    /// The number of channels, ended ones included.
    pub fn channels(&self) -> usize {
        self.0.gate.channels()
    }

    /// The merged watermark, once there is one. After a restore it starts at the checkpoint's.
    pub fn watermark(&self) -> Option<i64> {
        self.0.progress.watermark()
    }

    /// Whether `channel` is paused at a barrier, waiting for the other channels.
    pub fn is_aligning(&self, channel: usize) -> bool {
        self.0.is_aligning(channel)
    }

    /// The gate for other threads: late addresses, task events and metrics.
    pub fn handle(&self) -> GateHandle {
        self.0.gate.handle()
    }

    #[inline]
    fn next_before(&mut self, deadline: Option<Instant>) -> Poll<Result<Option<InputItem<'_>>>> {
        let mut turn = self.0.advance(true);
        while turn.is_pending() && self.0.idle(deadline) {
            turn = self.0.advance(true);
        }
        self.item(turn)
    }

    fn poll_advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<InputTurn>>> {
        let turn = self.0.advance(true);
        if turn.is_pending() {
            self.0.gate.register(cx);
            self.0.set_alarm();
        }
        turn
    }

    #[inline]
    fn item(&mut self, turn: Poll<Result<Option<InputTurn>>>) -> Poll<Result<Option<InputItem<'_>>>> {
        turn.map_ok(|turn| turn.map(|turn| self.0.item(turn)))
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").field("gate", &self.0.gate).finish_non_exhaustive()
    }
}
